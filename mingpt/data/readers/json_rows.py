"""JSON files as rows: one value a line, an array, or an object around an array."""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from mingpt.config import DataConfig
from mingpt.config.field_names import ROLES, folded
from mingpt.data.readers.rows import Rows, expected_names
from mingpt.data.readers.text import PIECE_SIZE, RowTooLong, kind_of, read_pieces, row_limit
from mingpt.errors import UserError

Record = dict[str, Any]

_DECODER = json.JSONDecoder(strict=False)  # it lets a string hold a raw tab
_NEXT_VALUE = re.compile(r"[^\s,\ufeff]")  # files that were joined leave byte-order marks inside
_WRAPPER = re.compile(r'\{[^\[]*"\s*:\s*(?=\[)')  # as in {"version": 1, "data": [
_LOOKAHEAD = 64  # a value or an error this near the end of the text so far may be a cut one


class _Scanner:
    """Decodes one value after another, and holds only the text of the current one."""

    def __init__(self, path: Path, config: DataConfig) -> None:
        self.path, self.limit = path, row_limit(config)
        self.pieces = read_pieces(path, config.encoding)
        self.text, self.position, self.line = "", 0, 1
        self.reads = 0

    def read_more(self) -> bool:
        """Doubles the text, so that decoding a long value again and again takes linear time."""
        rest = self.text[self.position :]
        if more := "".join(islice(self.pieces, 1 + len(rest) // PIECE_SIZE)):
            self.text, self.position, self.reads = rest + more, 0, self.reads + 1
        return bool(more)

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def peek(self) -> str:
        """Move on to the next value, and return its first character: '' at the end of the file."""
        while not (found := _NEXT_VALUE.search(self.text, self.position)):
            self.move_to(len(self.text))
            if not self.read_more():
                return ""
        self.move_to(found.start())
        return found[0]

    def value(self, limit: int) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.position)
                problem = None
            except json.JSONDecodeError as error:
                end = len(self.text) if error.msg.startswith("Unterminated") else error.pos
                problem = self.invalid(error.msg.removesuffix(" at"), error.pos)
            except (ValueError, RecursionError) as error:
                raise self.invalid("a number or the nesting is too large", self.position) from error
            if end - self.position > limit:
                raise RowTooLong(f"{self.path}:{self.line}")
            if end < len(self.text) - _LOOKAHEAD or not self.read_more():
                break
        if problem:
            raise problem
        self.move_to(end)
        return value

    def invalid(self, reason: str, position: int) -> UserError:
        """A line that is cut short fails only on the next, so JSON Lines name the row's start."""
        is_json_lines = kind_of(self.path) != ".json"
        line = self.line + (0 if is_json_lines else self.text.count("\n", self.position, position))
        return UserError(f"{self.path}:{line}: this is not valid JSON ({reason}).")

    def items(self) -> Iterator[Any]:
        """The items of the array that starts here. Nothing but a wrapper's end may follow it."""
        self.move_to(self.position + 1)
        while self.peek() != "]":
            yield self.value(self.limit)
        self.move_to(self.position + 1)
        rest = self.peek() and self.text[self.position :]
        if rest and (rest[0] not in '"}' or "[" in rest or self.read_more()):
            raise self.invalid("more data follows the array of rows", self.position)


def read_json(path: Path, config: DataConfig) -> Iterator[Rows]:
    scanner = _Scanner(path, config)
    unit, values = _numbered_values(scanner, config)
    numbers: list[int] = []
    records: list[Record] = []
    reads = scanner.reads

    def batch() -> Rows:
        names = list(dict.fromkeys(chain.from_iterable(records)))
        return Rows(path, names, partial(_column, records), numbers, unit)

    for number, value in values:
        for record in _records(value):
            numbers.append(number)
            records.append(record)
        if scanner.reads > reads and records:
            yield batch()
            numbers, records, reads = [], [], scanner.reads
    if records:
        yield batch()


def _column(records: list[Record], name: str) -> list[Any]:
    return [record.get(name) for record in records]


def _numbered_values(
    scanner: _Scanner, config: DataConfig
) -> tuple[str, Iterator[tuple[int, Any]]]:
    """The content decides, not the suffix: many a .json file holds JSON Lines."""
    opening, first_line = scanner.peek(), scanner.line
    if not opening:
        return "", iter(())
    try:
        first = scanner.value(PIECE_SIZE if opening == "[" else scanner.limit)
    except RowTooLong:
        if opening != "[":
            wrapper = _WRAPPER.match(scanner.text, scanner.position)
            if not wrapper or kind_of(scanner.path) != ".json":
                raise
            scanner.move_to(wrapper.end())
        return "item ", enumerate(scanner.items(), 1)
    if not scanner.peek() and (inside := _rows_inside(first, config)) is not None:
        return "item ", enumerate(inside, 1)

    def lines() -> Iterator[tuple[int, Any]]:
        yield first_line, first
        while scanner.peek():
            yield scanner.line, scanner.value(scanner.limit)

    return "", lines()


def speaker_of(message: Record) -> str:
    return str(message.get("role") or message.get("from") or message.get("speaker"))


def is_conversation(value: Any) -> bool:
    """Whether this is a list of messages, of which some have a role that we know."""
    if not isinstance(value, list):
        return False
    messages = (
        {folded(k): v for k, v in item.items()} for item in value[:3] if isinstance(item, dict)
    )
    return any(folded(speaker_of(message)) in ROLES for message in messages)


def _rows_inside(value: Any, config: DataConfig) -> list[Any] | None:
    """The rows in a file's only value, or None if that value is a row itself."""
    if isinstance(value, list):
        is_one_conversation = is_conversation(value) and config.has_responses
        return None if is_one_conversation else value
    if not isinstance(value, dict):
        return None
    expected = expected_names(config)
    for name, field in value.items():
        if is_conversation(field) or (folded(name) in expected and isinstance(field, str)):
            return None
    fields = list(value.values())
    lists = [field for field in fields if isinstance(field, list) and field]
    if tables := [rows for rows in lists if isinstance(rows[0], dict | list) or len(fields) == 1]:
        return list(chain.from_iterable(tables))
    if lists and lists == fields and len(set(map(len, lists))) == 1:  # a list for each column
        return [dict(zip(value, row, strict=True)) for row in zip(*lists, strict=True)]
    if fields and all(isinstance(field, dict) for field in fields):
        if all(map(str.isdecimal, fields[0])):  # pandas: {column: {index: value}}
            return [{name: column.get(i) for name, column in value.items()} for i in fields[0]]
        return fields
    if len(fields) >= 10 and all(isinstance(field, str) for field in fields):  # a dictionary
        return [{"key": key, "value": field} for key, field in value.items()]
    return None


def _records(value: Any) -> list[Record]:
    """One row as objects. That is one object, except for SQuAD's article with its questions."""
    if isinstance(value, dict):
        if "paragraphs" not in value:
            return [value]
        try:
            paragraphs = value["paragraphs"]
            return [{"context": p["context"], **qa} for p in paragraphs for qa in p["qas"]]
        except (LookupError, TypeError):
            return [value]
    if is_conversation(value):
        return [{"messages": value}]
    if isinstance(value, list):
        if value and all(isinstance(item, dict) for item in value):  # arrays that were joined
            return value
        return [{str(column): cell for column, cell in enumerate(value, 1)}]
    return [{"text": value}]
