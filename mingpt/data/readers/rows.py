"""A batch of a table's rows, whichever kind of file they came from."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from mingpt.config import DataConfig, field_names
from mingpt.config.field_names import folded

Item = TypeVar("Item")
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON can spell half a surrogate pair


@dataclass
class Rows:
    """Values are taken a column at a time, which in Python is much faster than row by row."""

    path: Path
    names: list[str]
    column: Callable[[str], list[Any]]  # takes one of `names`
    numbers: Sequence[int]  # of each row: its line, unless `unit` says otherwise
    unit: str = ""  # "item " in a JSON array, "row " in Parquet
    problems: dict[int, str] = field(default_factory=dict)  # why a row is skipped, by its index
    _texts: dict[str, list[str]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.numbers)

    def place(self, index: int) -> str:
        return f"{self.unit}{self.numbers[index]}"

    def find(self, candidates: Iterable[str]) -> str | None:
        """The first of these fields that the rows have, as they spell it."""
        for candidate in candidates:
            if spellings := self._spellings(candidate):
                return spellings[0]
            if "." in candidate and any(value is not None for value in self.values(candidate)):
                return candidate
        return None

    def _spellings(self, name: str) -> list[str]:
        alike = [own for own in self.names if folded(own) == folded(name)]
        return sorted(alike, key=lambda own: own != name)

    def values(self, name: str) -> list[Any]:
        """A field's value in each row, or None. In 'answers.text.0', dots lead into the value."""
        columns = [self.column(spelling) for spelling in self._spellings(name)]
        if len(columns) == 1:
            return columns[0]
        if columns:
            rows = zip(*columns, strict=True)
            return [next((value for value in row if value is not None), None) for row in rows]
        outer, dot, key = name.rpartition(".")
        return [_inside(value, key) for value in self.values(outer)] if dot else [None] * len(self)

    def texts(self, name: str, required: bool = False) -> list[str]:
        """A field as text, which is empty where the value is missing."""
        if name not in self._texts:
            texts = [value if type(value) is str else as_text(value) for value in self.values(name)]
            joined = "".join(texts)
            self._texts[name] = list(map(plain_newlines, texts)) if "\r" in joined else texts
            if not is_valid_unicode(joined):
                self.skip(
                    f"'{name}' is not valid Unicode", (not is_valid_unicode(t) for t in texts)
                )
        if required and not all(map(str.strip, self._texts[name])):
            self.skip(f"'{name}' is empty", (not text.strip() for text in self._texts[name]))
        return self._texts[name]

    def skip(self, reason: str, where: Iterable[bool]) -> None:
        for index, is_skipped in enumerate(where):
            if is_skipped:
                self.problems.setdefault(index, reason)

    def without_skipped(self, items: list[Item]) -> list[Item]:
        if not self.problems:
            return items
        return [item for index, item in enumerate(items) if index not in self.problems]


def _inside(value: Any, key: str) -> Any:
    if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
        return value[int(key)]
    return value.get(key) if isinstance(value, dict) else None


def as_text(value: Any) -> str:
    """A list of texts gives a line each, and anything else that is nested gives JSON."""
    if value is None or isinstance(value, bytes) or value != value:  # pandas writes NaN for None
        return ""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def is_valid_unicode(text: str) -> bool:
    return text.isascii() or not _HALF_A_CHARACTER.search(text)


def expected_names(config: DataConfig) -> frozenset[str]:
    """The field names by which a reader can tell a header from a title, or a row from a wrapper."""
    own = (config.text_field, config.prompt_field, config.response_field, config.messages_field)
    return field_names.USUAL | {folded(name) for name in (*own, *config.pair_template().fields)}
