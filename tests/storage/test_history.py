"""The earlier weights that a run keeps, and `mingpt.history`."""

import shutil

import pytest
from conftest import assert_same_weights, write

import mingpt
from mingpt.errors import Interrupted
from mingpt.evaluation import evaluate
from mingpt.storage import history

PAUSE = """
import os, signal
from mingpt.trainer import Callback

class Pause(Callback):
    def on_step_end(self, trainer):
        if trainer.step == 30 and not os.path.exists("paused"):
            open("paused", "w").close()
            signal.raise_signal(signal.SIGINT)
"""
LONGER = ["trainer.max_iters=64", "trainer.eval_interval=1", "model.dropout=0.1"]


def contents(run):
    return {step: path.read_bytes() for step, path in history.copies(run).items()}


def last_weights(run):
    return mingpt.load(run.checkpoint("last")).model.state_dict()


def test_each_step_is_the_model_as_it_was_and_training_is_unchanged():
    run = mingpt.train("tiny.yaml", LONGER)
    without = mingpt.train("tiny.yaml", [*LONGER, "trainer.history_mb=0"])
    assert_same_weights(last_weights(run), last_weights(without))
    assert not (without.folder / "history").exists() and len(mingpt.history(without)) == 1
    assert list(history.copies(run)) == [0, 2, 6, 12, 21, 33, 48, 64]
    logged = {line["step"]: line["val_loss"] for line in run.metrics()}
    for step, lm in mingpt.history(run).items():
        assert lm.step == step and evaluate(lm).loss == pytest.approx(logged[step], abs=2e-4)


def test_it_survives_a_pause_and_a_crash():
    write("pause.py", PAUSE)
    expected = contents(mingpt.train("tiny.yaml", LONGER))
    with pytest.raises(Interrupted):
        mingpt.train("tiny.yaml", [*LONGER, "callbacks=[{path: 'pause.py:Pause'}]", "out_dir=run"])
    write("run/history/step-31.safetensors", "of steps that were lost in a crash")
    assert contents(mingpt.resume("run")) == expected


@pytest.mark.slow
def test_it_stays_within_its_size_when_a_run_is_made_longer():
    run = mingpt.train("tiny.yaml", [*LONGER, "trainer.history_mb=0.15"])
    for steps in (64, 130, 140):
        kept = contents(mingpt.resume(run, [f"trainer.max_iters={steps}"]))
        assert 0.12e6 < sum(map(len, kept.values())) <= 0.15e6
        assert min(kept) == 0 and max(kept) == steps
    assert not contents(mingpt.train("tiny.yaml", ["trainer.history_mb=0.05"]))


def test_snapshots_count_and_adapters_are_merged(trained):
    keys = [f"model.init_from={trained}", "model.lora.rank=2", "model.lora.alpha=50"]
    run = mingpt.train("tiny.yaml", [*keys, "trainer.snapshots=2", "trainer.eval_interval=1"])
    logged = {line["step"]: line["val_loss"] for line in run.metrics()}
    losses = {step: evaluate(lm).loss for step, lm in mingpt.history(run).items()}
    assert {0, 10, 20} < losses.keys()
    assert losses == pytest.approx({step: logged[step] for step in losses}, abs=5e-4)


def test_a_damaged_step_is_named_and_left_out(trained, command):
    shutil.copytree(trained, "run")
    write("run/history/step-0.safetensors", b"\0" * 100)
    result = command("explain", "run", "--prompt=the")
    assert result.code == 0 and "Step 0 is left out" in result.err and "damaged" in result.err
