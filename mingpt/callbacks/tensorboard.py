"""Curves, samples, the config and the first batch's shapes, for TensorBoard."""

import math
import os
import textwrap
import time
from pathlib import Path
from typing import Any

from mingpt.config import dump_config
from mingpt.inspection.recorder import trace_forward
from mingpt.inspection.report import shape_table
from mingpt.scoring import evaluating, perplexity
from mingpt.support.terminal import printable
from mingpt.trainer import Callback, Trainer

FLUSH_SECONDS = 3


class EventFile:
    """TensorBoard's writer without its thread, so that a failed write is the trainer's error."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a folder's files in the order of their names.
        name = f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"
        self.records = RecordWriter((folder / name).open("wb"))
        self.write(0, file_version="brain.Event:2")
        # Readers hide what earlier files hold from this step on.
        self.write(first_step, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self.records.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())

    def scalars(self, step: int, values: dict[str, float]) -> None:
        entries = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
        self.write(step, summary={"value": entries})

    def text(self, step: int, tag: str, text: str) -> None:
        # TensorBoard renders Markdown, in which only an indented block is left as it is.
        block = textwrap.indent(printable(text), "    ", predicate=lambda line: True)
        entry = {
            "tag": f"{tag}/text_summary",
            "metadata": {"plugin_data": {"plugin_name": "text"}},
            "tensor": {"dtype": "DT_STRING", "string_val": [block.encode()]},
        }
        self.write(step, summary={"value": [entry]})


class TensorBoard(Callback):
    """Validation is a run of its own, `val`, with the same tags: so both share one chart.

    Charts are listed alphabetically, and the tags are named so that `loss` comes first.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.files: dict[str, EventFile] = {}
        self.best_loss = math.inf
        self.last_flush = 0.0

    def on_start(self, trainer: Trainer) -> None:
        if not trainer.ranks.is_first:
            return
        self.files["train"] = EventFile(self.folder, trainer.first_new_step)
        self.files["val"] = EventFile(self.folder / "val", trainer.first_new_step)
        self.files["train"].text(trainer.first_new_step, "config", dump_config(trainer.config))
        self._write_hyperparameters(trainer)
        if trainer.first_new_step == 0:
            size, ranks = trainer.settings.micro_batch_size, trainer.ranks.count
            part = trainer.batch_for(0).parts(size, 0, ranks)[0]
            with evaluating(trainer.model):
                rows = trace_forward(trainer.model, part, trainer.runtime)
            self.files["train"].text(0, "shapes", shape_table(rows))

    def _write_hyperparameters(self, trainer: Trainer) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        values = {
            key: value if isinstance(value, int | float | str) else str(value)
            for key, value in trainer.config.flat().items()
        }
        summary = hparams_pb(values, trial_id=str(self.folder))
        self.files["train"].write(trainer.first_new_step, summary=summary)

    def on_record(self, trainer: Trainer) -> None:
        if not self.files:
            return
        values: dict[str, dict[str, float]] = {"train": {}, "val": {}}
        for name, value in trainer.metrics.items():
            side = name.removesuffix("_loss")
            if name in ("train_loss", "val_loss"):
                values[side] |= {"loss": value, "perplexity": min(perplexity(value), 1e30)}
            elif name == "grad_norm":
                clipped = min(value, trainer.settings.grad_norm_clip or math.inf)
                values["train"]["optimizer/grad_norm_before_clip"] = value
                values["train"]["optimizer/grad_norm_after_clip"] = clipped
            else:
                values["train"][name] = value
        if values["val"]:
            self.best_loss = min(self.best_loss, values["val"]["loss"])
            values["train"]["loss/best_val"] = self.best_loss
        for side, file in self.files.items():
            if values[side]:
                file.scalars(trainer.step, values[side])
        if trainer.will_save or time.monotonic() - self.last_flush > FLUSH_SECONDS:
            self.last_flush = time.monotonic()
            for file in self.files.values():
                file.records.flush()

    def show_sample(self, step: int, text: str) -> None:
        self.files["train"].text(step, "samples", text)

    def on_finish(self, trainer: Trainer) -> None:
        while self.files:
            self.files.popitem()[1].records.close()

    def state_dict(self) -> dict[str, Any]:
        return {"best_loss": self.best_loss}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_loss = state["best_loss"]
