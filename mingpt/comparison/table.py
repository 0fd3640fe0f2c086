"""Rankings as a table for the terminal, as Markdown, and as JSON."""

import re
from typing import Any

from mingpt.comparison.differences import (
    differing_keys,
    folders_of,
    labels_of,
    short_key,
    short_values,
    telling_keys,
)
from mingpt.comparison.ranking import Group, Ranking
from mingpt.support.terminal import align, duration

MAX_KEYS = 6  # as columns in a terminal
_NUMBERS = ("step", "seeds", "val_loss", "parameters", "time")
_MARKUP = re.compile(
    r"""[\\`*\[\]<>|&~$#!@]
    | (?<![^\W_])_ | _(?![^\W_])  # but within a word, an underscore is no emphasis
    | (?<=www)\. | :(?=\S)        # links and emoji
    | ^[-+=] | (?<=\d)[.)](?=\ )  # lists""",
    re.VERBOSE,
)
_VERDICTS = {
    "clear": "which is more than the noise of their seeds",
    "within the noise": "which is within the noise of their seeds",
    "needs more seeds": "but one seed cannot tell that from luck: sweep with seed=1,2,3",
    "other subsets": "but they were scored on different parts of the text, so that is no ranking",
}


def as_text(rankings: list[Ranking], markdown: bool = False) -> str:
    escaped = _as_markdown if markdown else str
    parts = []
    titles = titles_of(rankings)
    for ranking, title in zip(rankings, titles, strict=True):
        keys = telling_keys(ranking.groups)
        shown = keys if markdown else keys[:MAX_KEYS]
        lines = _cells(ranking.groups, shown)
        right = [place for place, name in enumerate(lines[0]) if name in _NUMBERS]
        remarks = _remarks(ranking)
        if more := len(keys) - len(shown):
            remarks.append(f"They differ in {more} more keys, which --markdown and --json show.")
        parts += [escaped(f"{title}:")] * (len(rankings) > 1)
        parts.append(_markdown_table(lines, right) if markdown else align(lines, right))
        parts += ["\n".join(map(escaped, remarks))] if remarks else []
    if len(rankings) > 1:
        parts.append(
            f"These {len(rankings)} tables were scored on different text, so runs from one "
            "cannot be ranked against runs from another."
        )
    return "\n\n".join(parts) or "There are no runs yet."


def titles_of(rankings: list[Ranking]) -> list[str]:
    """The text that each was scored on."""
    titles = []
    for ranking in rankings:
        group = ranking.groups[0]
        keys = ("data.dataset", "data.val_source", "data.source")
        key = next((key for key in keys if group.recipe.get(key)), None)
        titles.append(f"On {short_values(key, [group])[0]}" if key else "On unknown text")
    return [
        title + f", text {titles[: place + 1].count(title)}" * (titles.count(title) > 1)
        for place, title in enumerate(titles)
    ]


def _cells(groups: list[Group], keys: list[str]) -> list[list[str]]:
    def figures(key: str, spell: Any) -> list[str]:
        return ["" if (value := g.average(key)) is None else spell(value) for g in groups]

    columns = {"runs": [folders_of(group) for group in groups]}
    if not all(group.is_ranked for group in groups):
        columns["status"] = [group.records[0].summary["status"] for group in groups]
        columns["step"] = figures("step", "{:.0f}".format)
    columns["seeds"] = [_seeds(group) for group in groups]
    columns["bits per byte"] = [_mean_and_deviation(group) for group in groups]
    columns["lead over the next"] = [
        "" if group.lead is None else f"{group.lead:.3f}, {group.verdict}" for group in groups
    ]
    columns["val_loss"] = figures("best_val_loss", "{:.4f}".format)
    columns["parameters"] = figures("parameters", "{:,.0f}".format)
    columns["time"] = figures("seconds", lambda s: f"{s:.1f} s" if s < 10 else duration(s))
    named = [(name, cells) for name, cells in columns.items() if any(cells)]
    named += [(short_key(key, keys), short_values(key, groups)) for key in keys]
    return [list(line) for line in zip(*([name, *cells] for name, cells in named), strict=True)]


def _seeds(group: Group) -> str:
    count = len(group.seeds)
    return f"{count} of {count + group.diverged}" if group.diverged else str(count)


def _mean_and_deviation(group: Group) -> str:
    if group.mean is None:
        return ""
    return f"{group.mean:.3f}" + ("" if group.deviation is None else f" ± {group.deviation:.3f}")


def _remarks(ranking: Ranking) -> list[str]:
    remarks = []
    if len(ranking.ranked) > 1:
        best, (first, second, *_) = ranking.ranked[0], labels_of(ranking.ranked)
        assert best.verdict
        remarks.append(
            f"{first} leads {second} by {best.lead:.3f} bits per byte, {_VERDICTS[best.verdict]}."
        )
    if not ranking.is_on_whole_split:
        remarks.append("These figures are from the subset of the text that val_loss is taken on.")
    if any(group.verdict == "other subsets" for group in ranking.ranked):
        remarks.append("To compare those by hand, `mingpt eval RUN` scores all of the text.")
    if any(group.diverged for group in ranking.ranked):
        remarks.append("Seeds that diverged are left out of their means, which flatters those.")
    return remarks


def _as_markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text)


def _markdown_table(lines: list[list[str]], right: list[int]) -> str:
    heading, *rows = ([_as_markdown(cell) for cell in line] for line in lines)
    rule = ["---:" if place in right else "---" for place in range(len(heading))]
    return "\n".join(f"| {' | '.join(line)} |" for line in (heading, rule, *rows))


def as_json(rankings: list[Ranking]) -> list[dict[str, Any]]:
    """One object for each run, in the order of the tables."""
    groups = [group for ranking in rankings for group in ranking.groups]
    keys = differing_keys([record.settings for group in groups for record in group.records])
    rows = []
    for text, ranking in enumerate(rankings, 1):
        for place, group in enumerate(ranking.groups, 1):
            shared = {
                "text": text,
                "rank": place if group.is_ranked else None,
                "seeds": len(group.seeds),
                "mean": group.mean,
                "std": group.deviation,
                "lead": group.lead,
                "verdict": group.verdict,
            }
            for record in group.records:
                config = {key: record.settings.get(key) for key in keys}
                own = {"bits_per_byte": ranking.score(record), "config": config, "group": shared}
                rows.append(record.summary | own)
    return rows
