"""Commands that compare runs."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mingpt.cli.common import Json, report, split_words
from mingpt.comparison import table
from mingpt.comparison.ranking import Ranking, rank
from mingpt.comparison.records import Record
from mingpt.config.loader import DEFAULT_CONFIG
from mingpt.errors import UserError
from mingpt.storage.catalogue import runs_under
from mingpt.support.terminal import is_first_rank, note


class Axis(StrEnum):
    step = "step"
    time = "time"


Markdown = Annotated[bool, Option("--markdown", help="Print the table as Markdown.")]
Plot = Annotated[
    Path | None, Option(metavar="FILE", help="Draw the validation curves, as .svg or .png.")
]
By = Annotated[Axis | None, Option(help="What --plot draws them by. Default: step.")]


def sweep(
    given: Annotated[
        list[str],
        Argument(metavar="CONFIG... KEY=A,B", help="Configs, and then axes such as seed=1,2,3."),
    ],
    markdown: Markdown = False,
    plot: Plot = None,
    by: By = None,
    as_json: Json = False,
) -> None:
    """Train a grid of runs and rank them."""
    _require_valid(markdown, plot, by, as_json)
    configs = [word for word in given if split_words([word])[0]]
    axes = [word for word in given if word not in configs]

    from mingpt.experiment.sweep import sweep as run_sweep

    rankings = rank(map(Record, run_sweep(configs or [DEFAULT_CONFIG], axes)))
    report(table.as_json(rankings), table.as_text(rankings, markdown), as_json)
    _draw(rankings, plot, by)


def runs(
    folders: Annotated[
        list[Path] | None, Argument(metavar="[FOLDER]...", help="Where to look. Default: runs")
    ] = None,
    markdown: Markdown = False,
    plot: Plot = None,
    by: By = None,
    as_json: Json = False,
) -> None:
    """Compare runs. Those that differ only in their seed give a mean and its spread."""
    _require_valid(markdown, plot, by, as_json)
    if missing := [folder for folder in folders or () if not folder.is_dir()]:
        raise UserError(f"There is no folder {missing[0]}.")
    found = runs_under(*folders or ())
    rankings = rank(map(Record, found))
    if as_json:
        rows = {row["run"]: row for row in table.as_json(rankings)}
        report([rows[str(run)] for run in found], "", as_json)  # the oldest comes first
    else:
        report(None, table.as_text(rankings, markdown), as_json)
    _draw(rankings, plot, by)


def _require_valid(markdown: bool, plot: Path | None, by: Axis | None, as_json: bool) -> None:
    if markdown and as_json:
        raise UserError("Give --markdown or --json, not both.")
    if by and not plot:
        raise UserError("--by goes with --plot FILE.")
    if plot and (plot.suffix.lower() not in (".svg", ".png") or not plot.parent.is_dir()):
        raise UserError(f"{plot} must be an .svg or .png file in a folder that exists.")


def _draw(rankings: list[Ranking], file: Path | None, by: Axis | None) -> None:
    if file and is_first_rank():
        from mingpt.comparison.plot import plot

        plot(rankings, file, by_time=by == Axis.time)
        note(f"The curves are in {file}")
