"""Commands that make runs and carry them on."""

import time
from typing import Annotated

from mingpt.cli.common import Json, report, split_words, words
from mingpt.config import load_config
from mingpt.config.loader import DEFAULT_CONFIG
from mingpt.storage.catalogue import RUNS, find_run
from mingpt.storage.runs import Run
from mingpt.support.terminal import align, command_prefix, note


def train(
    given: Annotated[
        list[str] | None,
        words("CONFIG", "A file, a project's folder or a shipped name. Default: quickstart."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Train a config in a new run folder."""
    started = time.monotonic()
    name, overrides = split_words(given)
    load_config(name or DEFAULT_CONFIG, overrides)  # report mistakes before importing torch

    from mingpt.experiment import training

    _report_run(training.train(name or DEFAULT_CONFIG, overrides, started=started), as_json)


def resume(
    given: Annotated[
        list[str] | None, words("RUN", "A run's folder. Default: the newest run.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Carry on from a run's last checkpoint."""
    name, overrides = split_words(given)
    run = find_run(name)
    load_config(run.config_file, overrides)

    from mingpt.experiment import training

    _report_run(training.resume(run, overrides), as_json)


def _report_run(run: Run, as_json: bool) -> None:
    summary = run.summary()
    text = f"{run}: step {summary['step']}"
    names = {"val_loss": "val_loss", "best_val_loss": "best", "val_loss_full": "whole split"}
    text += "".join(f", {n} {summary[key]:.4f}" for key, n in names.items() if summary[key])
    report(summary, text, as_json)
    config = load_config(run.config_file)
    trusting = f"{run.quoted} --config {run.quoted}"
    model = trusting if config.model.has_own_code else run.quoted
    traced = trusting if config.optimizer.class_ or config.optimizer.has_own_schedule else model
    prefix, logs = command_prefix(), "runs" if run.folder.is_relative_to(RUNS) else run.quoted
    lines = [
        [f"  {prefix}mingpt sample {model}", "write text"],
        [f"  {prefix}mingpt trace {traced}", "follow every tensor of a step"],
        [
            f"  {prefix}tensorboard --logdir {logs}",
            "see the curves: http://localhost:6006/?smoothing=0",
        ],
        [f"  {prefix}mingpt explain {model} --live", "look inside, and watch it learn"],
        [f"  {prefix}mingpt new NAME --data FILE", "train on your own text"],
    ]
    if config.data.has_responses and not config.data.dataset:
        lines[:1] = [
            [f"  {prefix}mingpt chat {model}", "talk with it"],
            [f"  {prefix}mingpt eval {model} --answers", "count its right answers"],
        ]
    note(f"Next:\n{align(lines)}")
