"""A grid of runs, which picks up where it left off."""

import itertools
import math
import re
import time
from collections.abc import Sequence
from pathlib import Path

from mingpt.config import Config, load_config
from mingpt.config.loader import find_config
from mingpt.errors import Diverged, UserError
from mingpt.storage.runs import ENDED, Run
from mingpt.support.files import digest
from mingpt.support.terminal import note

MAX_POINTS = 1000
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[{]*[\]}])")


def grid(config: str | Path, axes: Sequence[str]) -> list[tuple[str, Config]]:
    """Each point's label and config. All are checked before the first one trains."""
    choices = []
    for axis in axes:
        key, equals, values = axis.partition("=")
        options = dict.fromkeys(_COMMA_OUTSIDE_BRACKETS.split(values))
        choices.append([key + equals + value for value in options])
    if (size := math.prod(map(len, choices))) > MAX_POINTS:
        raise UserError(f"This grid has {size:,} points, and a sweep takes at most {MAX_POINTS:,}.")
    points = [(" ".join(p), load_config(config, p)) for p in itertools.product(*choices)]
    if any(point.out_dir for _, point in points):
        raise UserError("Each point needs a folder of its own: set name=... in place of out_dir.")
    return points


def sweep(config: str | Path, axes: Sequence[str]) -> list[Run]:
    """Train each point of a grid such as ['model.n_layer=2,4'], unless it has been already."""
    points = grid(config, axes)

    from mingpt.experiment import training
    from mingpt.experiment.building import build, settle
    from mingpt.storage.checkpoint import checksum, weights_of
    from mingpt.storage.code_copies import as_stored

    finished = []
    for number, (label, point) in enumerate(points, 1):
        note(f"Point {number} of {len(points)}: {label}")
        started, parts = time.monotonic(), build(point)
        # All that decides the result: the keys, the user's code, the data and the first weights.
        weights = point.model.init_from and checksum({}, weights_of(parts.model))
        tag = digest("sweep", as_stored(parts.config).flat(), parts.data.fingerprint, weights)
        run = training.find_tagged(point, tag)
        status = run and run.notes().get("status")
        try:
            if run is None or run.changes() or (status in ENDED and not run.best_weights()):
                training.start(settle(parts, started), find_config(config), tag)
            elif status == "unfinished":
                training.resume(run)
            else:
                note(f"Already in {run}")
        except Diverged as error:
            note(str(error))
        run = training.find_tagged(point, tag)
        assert run
        finished.append(run)
    return finished
