"""Runs that differ only in their seed form a group. Groups on one text form a ranking."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

from mingpt.comparison.noise import SIGNIFICANCE, p_value, variance
from mingpt.comparison.records import Record

Verdict = Literal["clear", "within the noise", "needs more seeds", "other subsets"]


@dataclass
class Group:
    records: list[Record]
    scores: list[float] = field(default_factory=list)  # in bits per byte, one for each seed
    diverged: int = 0  # how many further seeds did
    lead: float | None = None  # over the next group
    verdict: Verdict | None = None

    @property
    def recipe(self) -> dict[str, Any]:
        return self.records[-1].recipe

    @property
    def is_ranked(self) -> bool:
        return self.records[0].is_ranked

    @property
    def seeds(self) -> list[Record]:
        """A seed that was trained again gives the same weights, so it counts only once."""
        return list({record.settings.get("seed"): record for record in self.records}.values())

    @property
    def mean(self) -> float | None:
        return fmean(self.scores) if self.scores else None

    @property
    def deviation(self) -> float | None:
        return math.sqrt(variance(self.scores)) if len(self.scores) > 1 else None

    def average(self, key: str) -> float | None:
        values = [record.summary[key] for record in self.seeds]
        return None if None in values else fmean(values)


class Ranking:
    """The best group comes first, and runs that have not ended come last."""

    def __init__(self, groups: list[Group]) -> None:
        self.ranked = [group for group in groups if group.is_ranked]
        seeds = [record for group in self.ranked for record in group.seeds]
        self.is_on_whole_split = all(record.on_whole_split is not None for record in seeds)
        for group in groups:
            group.scores = [s for record in group.seeds if (s := self.score(record)) is not None]
        self.ranked.sort(key=lambda group: fmean(group.scores))
        self.groups = self.ranked + [group for group in groups if not group.is_ranked]
        for ahead, behind in zip(self.ranked, self.ranked[1:], strict=False):
            ahead.lead = fmean(behind.scores) - fmean(ahead.scores)
            ahead.verdict = self._verdict(ahead, behind)

    def score(self, record: Record) -> float | None:
        whole = record.on_whole_split if self.is_on_whole_split else None
        return record.summary["bits_per_byte"] if whole is None else whole

    def _verdict(self, ahead: Group, behind: Group) -> Verdict:
        subsets = [{record.subset for record in group.seeds} for group in (ahead, behind)]
        if not self.is_on_whole_split and subsets[0].isdisjoint(subsets[1]):
            return "other subsets"
        if min(len(ahead.scores), len(behind.scores)) < 2:
            return "needs more seeds"
        is_clear = p_value(ahead.scores, behind.scores) < SIGNIFICANCE
        return "clear" if is_clear else "within the noise"


def rank(records: Iterable[Record]) -> list[Ranking]:
    """One ranking for each validation text. `records` go from the oldest to the newest."""
    by_text: list[tuple[set[str], list[Group]]] = []
    for group in _groups(records):
        # A group joins all the tables that share a name for their text with it.
        texts, members = {text for record in group.records for text in record.texts}, [group]
        for table in [table for table in by_text if table[0] & texts or table[0] == texts]:
            by_text.remove(table)
            texts, members = table[0] | texts, table[1] + members
        by_text.append((texts, members))
    return [Ranking(groups) for _, groups in by_text]


def _groups(records: Iterable[Record]) -> list[Group]:
    alike: dict[str, list[Record]] = defaultdict(list)
    others: list[Record] = []
    for record in records:
        (alike[record.identity] if record.is_ranked else others).append(record)
    diverged = Counter(run.identity for run in others if run.summary["status"] == "diverged")
    groups = [
        Group(members, diverged=diverged[identity])
        for identity, runs in alike.items()
        for members in _by_data(runs)
    ]
    return groups + [Group([record]) for record in others]


def _by_data(records: list[Record]) -> list[list[Record]]:
    """Runs on different data stay apart, unless a dataset class has drawn that from each seed."""
    by_data: dict[str | None, list[Record]] = defaultdict(list)
    for record in records:
        by_data[record.fingerprint].append(record)
    draws = {(record.settings["seed"], record.fingerprint) for record in records}
    is_one_to_one = len(draws) == len(by_data) == len({seed for seed, _ in draws})
    if is_one_to_one and records[0].settings["data.dataset"]:
        return [records]
    return list(by_data.values())
