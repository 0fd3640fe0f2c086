"""Validation curves as a picture: a line for the mean of each group, and a band over its seeds."""

import warnings
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mingpt.comparison.differences import labels_of
from mingpt.comparison.ranking import Group, Ranking
from mingpt.comparison.table import titles_of
from mingpt.errors import UserError
from mingpt.support.files import replacing
from mingpt.support.terminal import note

MAX_LINES, MAX_PANELS = 10, 6  # with more, the colours would repeat
MAX_LABEL_CHARACTERS = 70
FONT = "DejaVu Sans"
# Names stay text: no '$' starts a formula, and an SVG holds letters and not their outlines.
STYLE: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}


def plot(rankings: list[Ranking], file: Path, by_time: bool = False) -> None:
    """One panel for each validation text."""
    panels = []
    for title, ranking in zip(titles_of(rankings), rankings, strict=True):
        if lines := _lines(ranking, by_time):
            panels.append((title, lines))
    if not panels:
        raise UserError("There is no validation curve to draw.")
    if len(panels) > MAX_PANELS:
        note(f"The picture has the newest {MAX_PANELS} of {len(panels)} texts.")
        panels = panels[-MAX_PANELS:]
    text = "".join(title + "".join(label for label, _ in lines) for title, lines in panels)
    fonts = _fonts_for(text, is_needed=file.suffix.lower() == ".png")
    with matplotlib.rc_context(STYLE | {"font.family": fonts}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = Figure(figsize=(7.5, 4.5 * len(panels)))
        for number, (title, lines) in enumerate(panels, 1):
            axes = figure.add_subplot(len(panels), 1, number)
            _draw(axes, lines)
            axes.set(title=title, ylabel="validation loss, in bits per byte")
            axes.set_xlabel("seconds of training" if by_time else "step")
        figure.subplots_adjust(hspace=0.3)
        with replacing(file) as partial:
            figure.savefig(partial, format=file.suffix[1:].lower(), dpi=130, bbox_inches="tight")


def _lines(ranking: Ranking, by_time: bool) -> list[tuple[str, list[Any]]]:
    """A label, and the [points, 2] curve of each seed."""
    lines: list[tuple[str, list[Any]]] = []
    for group, label in zip(ranking.groups, labels_of(ranking.groups), strict=True):
        if len(lines) == MAX_LINES:
            note(f"The picture has the best {MAX_LINES} of {len(ranking.groups)} rows of a table.")
            break
        if curves := _curves(group, by_time):
            status = f"{len(curves)} seed{'s' * (len(curves) > 1)}"
            status = status if group.is_ranked else group.records[0].summary["status"]
            cut = "…" * (len(label) > MAX_LABEL_CHARACTERS)
            lines.append((f"{label[:MAX_LABEL_CHARACTERS]}{cut} ({status})", curves))
    return lines


def _curves(group: Group, by_time: bool) -> list[Any]:
    curves = []
    for record in group.seeds:
        points = [(seconds if by_time else step, bits) for step, seconds, bits in record.curve()]
        if known := [point for point in points if point[0] is not None]:
            curves.append(np.array(known))
        elif points:
            note(f"{record.run} has no record of its time, so it is not in the picture.")
    return curves


def _draw(axes: Axes, lines: list[tuple[str, list[Any]]]) -> None:
    handles, later = [], []
    for _, curves in lines:
        # Seeds may be evaluated at other places, and may end sooner. Each keeps its last value.
        x = np.unique(np.concatenate([curve[:, 0] for curve in curves]))
        seeds = np.stack([np.interp(x, *curve.T) for curve in curves])  # [seeds, points]
        (line,) = axes.plot(x, seeds.mean(axis=0), marker="." if len(x) == 1 else "")
        axes.fill_between(x, seeds.min(0), seeds.max(0), color=line.get_color(), alpha=0.25, lw=0)
        handles.append(line)
        later += [curve[min(1, len(curve) - 1) :, 1] for curve in curves]
    # The loss of an untrained model would squeeze all the rest into a few pixels.
    low = min(values.min() for values in later)
    untrained = max(curve[0, 1] for _, curves in lines for curve in curves)
    high = min(untrained, max(values.max() for values in later))
    if max(map(len, later)) > 2 and high > low:
        axes.set_ylim(low - 0.05 * (high - low), high + 0.15 * (high - low))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    labels = [label for label, _ in lines]
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)


def _fonts_for(text: str, is_needed: bool) -> list[str]:
    """The usual font, and installed ones for the letters that it lacks."""
    fonts, missing = [], set(map(ord, text))
    installed = font_manager.fontManager.ttflist
    for entry in sorted(installed, key=lambda entry: (entry.name != FONT, entry.weight != 400)):
        if missing and "Last Resort" not in entry.name:
            covered = missing & font_manager.get_font(entry.fname).get_charmap().keys()
            fonts += [entry.name] * bool(covered)
            missing -= covered
    if missing and is_needed:
        letters = "".join(map(chr, sorted(missing)))[:20]
        note(f"No font here has {letters}. In an SVG, the viewer's fonts would draw them.")
    return [*fonts, "sans-serif"]
