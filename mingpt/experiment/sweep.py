"""A grid of runs, which picks up where it left off."""

import itertools
import math
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mingpt.comparison.ranking import rank
from mingpt.comparison.records import Record
from mingpt.config import Config, load_config
from mingpt.config.loader import find_config
from mingpt.errors import Diverged, UserError
from mingpt.storage.runs import ENDED, Run
from mingpt.support.files import digest
from mingpt.support.terminal import note

MAX_POINTS = 1000
PATH_KEYS = ("data.source", "data.val_source", "model.init_from")
MAX_SUBSETS = 50  # a split that is this many times its subset takes too long to score whole
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[{]*[\]}])")


def grid(configs: Sequence[str], axes: Sequence[str]) -> list[tuple[str, list[str], Config]]:
    """Each point's file, overrides and config. All are checked before the first one trains."""
    choices = [list(dict.fromkeys(configs))]
    for axis in axes:
        key, equals, values = axis.partition("=")
        options = dict.fromkeys(_COMMA_OUTSIDE_BRACKETS.split(values))
        choices.append([key + equals + value for value in options])
    if (size := math.prod(map(len, choices))) > MAX_POINTS:
        raise UserError(f"This grid has {size:,} points, and a sweep takes at most {MAX_POINTS:,}.")
    points = [(file, keys, load_config(file, keys)) for file, *keys in itertools.product(*choices)]
    if any(point.out_dir for *_, point in points):
        raise UserError("Each point needs a folder of its own: set name=... in place of out_dir.")
    return points


def sweep(configs: Sequence[str], axes: Sequence[str]) -> list[Run]:
    """Train each point of a grid such as ['model.n_layer=2,4'], unless it has been already."""
    points = grid(configs, axes)

    from mingpt.experiment import training
    from mingpt.experiment.building import build, settle
    from mingpt.storage.code_copies import as_stored

    finished = []
    for number, (file, keys, point) in enumerate(points, 1):
        note(f"Point {number} of {len(points)}: {' '.join([file, *keys])}")
        started, parts = time.monotonic(), build(point)
        # All that decides the result: the keys, the user's code, the data and the first weights.
        settings = as_stored(parts.config).flat()
        paths = [settings.pop(key) for key in PATH_KEYS]
        tag = digest("sweep", settings, parts.data.fingerprint, parts.base)
        run = training.find_tagged(point, tag)
        try:
            if run is None or not _is_usable(run, paths):
                training.start(settle(parts, started), find_config(file), tag)
            elif run.notes().get("status") == "unfinished":
                training.resume(run)
            else:
                note(f"Already in {run}")
        except Diverged as error:
            note(str(error))
        run = training.find_tagged(point, tag)
        assert run
        finished.append(run)
    runs = list(dict.fromkeys(finished))
    _score_whole_splits(runs)
    return runs


def _is_usable(run: Run, paths: list[Any]) -> bool:
    """A run that has ended counts wherever its files lie now. To go on, it must find them."""
    status = run.notes().get("status")
    if run.changes() or (status in ENDED and not run.best_weights()):
        return False
    return status != "unfinished" or paths == [*map(Record(run).settings.get, PATH_KEYS)]


def _score_whole_splits(runs: list[Run]) -> None:
    """Other tokens or windows give `val_loss` another subset. Then only all of the text is fair."""
    from mingpt.evaluation import evaluate
    from mingpt.inference.loading import load

    for ranking in rank(map(Record, runs)):
        records = [record for group in ranking.ranked for record in group.seeds]
        is_affordable = all(r.notes.get("val_share", 0) * MAX_SUBSETS >= 1 for r in records)
        if is_affordable and any(group.verdict == "other subsets" for group in ranking.ranked):
            for record in (record for record in records if record.on_whole_split is None):
                run, device = record.run, record.settings["trainer.device"]
                with suppress(UserError):  # if its data has moved, the table says what is missing
                    lm = load(run, device, config=run.folder)
                    run.note_whole_split(lm.step, evaluate(lm, config=run.folder).bits_per_byte)
