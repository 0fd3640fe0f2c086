"""A callback that breaks runs on request, and ways to compare what runs have left."""

import math
import os
import signal
from pathlib import Path

from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mingpt.trainer import Callback

WITH_FAULTS = [f"callbacks=[{{path: '{Path(__file__)}:Fault'}}]"]


class Fault(Callback):
    def __init__(self):
        self.steps_seen = 0

    def on_step_end(self, trainer):
        self.steps_seen += 1
        trainer.log(steps_seen=self.steps_seen)
        kind, _, step = os.environ.get("FAULT", "").partition("@")
        if step == str(trainer.step):
            if kind == "crash":
                raise ZeroDivisionError
            if kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if kind == "nan":
                trainer.model.wte.weight.data[:] = math.nan
            for _ in range({"ctrl-c": 1, "twice": 2}.get(kind, 0)):
                signal.raise_signal(signal.SIGINT)

    def state_dict(self):
        return {"steps_seen": self.steps_seen}

    def load_state_dict(self, state):
        self.steps_seen = state["steps_seen"]


def last_weights(run):
    tensors = load_file(Path(run, "last.safetensors"))
    return {
        n.removeprefix("model/"): t.clone() for n, t in tensors.items() if n.startswith("model/")
    }


def contents(run):
    return {path: path.read_bytes() for path in Path(run).rglob("*") if path.is_file()}


def untimed_metrics(run):
    return [line | {"tokens_per_second": 0} for line in run.metrics()]


def curve(folder, tag="loss"):
    return [(p.step, p.value) for p in EventAccumulator(str(folder)).Reload().Scalars(tag)]
