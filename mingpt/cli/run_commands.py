"""Commands that make, carry on and compare runs."""

import json
import os
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from mingpt.cli.common import Json, report, split_words, words
from mingpt.config import load_config
from mingpt.config.data import as_list
from mingpt.config.loader import DEFAULT_CONFIG
from mingpt.config.usercode import map_paths
from mingpt.errors import UserError
from mingpt.storage.catalogue import RUNS, find_run, runs_under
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


def sweep(
    given: Annotated[
        list[str],
        Argument(metavar="CONFIG KEY=A,B", help="A config, and then axes such as seed=1,2,3."),
    ],
    as_json: Json = False,
) -> None:
    """Train a grid of runs and rank them."""
    name, axes = split_words(given)

    from mingpt.experiment.sweep import sweep as run_sweep

    _report_table(run_sweep(name or DEFAULT_CONFIG, axes), as_json, ranked=True)


def runs(
    folder: Annotated[Path, Argument(help="Where to look.")] = RUNS, as_json: Json = False
) -> None:
    """List runs, with the keys in which they differ."""
    _report_table(runs_under(folder), as_json)


def _settings_of(run: Run) -> dict[str, Any]:
    """Code is named from the run's folder, so that equal copies in two runs compare as equal."""
    folder = f"{run.folder.absolute()}{os.sep}"
    return map_paths(load_config(run.config_file), lambda path: path.removeprefix(folder)).flat()


def _cell(key: str, value: Any) -> str:
    if key in ("data.source", "data.val_source", "model.init_from") and value:
        value = ", ".join(path.removeprefix(str(Path.cwd()) + os.sep) for path in as_list(value))
    if isinstance(value, dict) and "path" in value and not value.get("args"):
        value = value["path"].removeprefix("code/")
    text = json.dumps(value, ensure_ascii=False).replace('"', "")
    return text if len(text) <= 28 else f"{text[:13]}…{text[-14:]}"


def _report_table(found: list[Run], as_json: bool, ranked: bool = False) -> None:
    configs: list[dict[str, Any]] = []
    for run in found:
        try:
            configs.append(_settings_of(run))
        except UserError as error:
            note(str(error))
            configs.append({})
    readable = [config for config in configs if config]
    keys = [k for k in (readable or [{}])[0] if any(c[k] != readable[0][k] for c in readable)]
    keys = [key for key in keys if key != "name"]
    rows: list[dict[str, Any]] = [
        run.summary() | {"config": {key: config.get(key) for key in keys}}
        for run, config in zip(found, configs, strict=True)
    ]
    # Losses per token can only be compared under one tokenizer.
    is_mixed = {"data.tokenizer", "model.vocab_size"} & set(keys)
    scores = ["best_val_loss", "bits_per_byte"] if is_mixed else ["best_val_loss"]
    if ranked:
        rows.sort(key=lambda row: (row["status"] == "diverged", row[scores[-1]] or 0))
    shown = keys[:6]
    lines = [["run", "status", "step", *scores, *(key.split(".")[-1] for key in shown)]]
    for row in rows:
        figures = ("" if row[score] is None else f"{row[score]:.4f}" for score in scores)
        values = (_cell(key, row["config"][key]) for key in shown)
        lines.append([row["run"], row["status"], str(row["step"]), *figures, *values])
    report(rows, align(lines, right=(2, 3)) if rows else "There are no runs yet.", as_json)
    if len(keys) > len(shown) and not as_json:
        note(f"They differ in {len(keys) - len(shown)} more keys: see --json, or name one folder.")
