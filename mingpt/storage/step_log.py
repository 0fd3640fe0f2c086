"""A file with one JSON object a line, each about one step of a run."""

import json
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mingpt.support.files import write_text

Line = dict[str, Any]
TAIL_BYTES = 2048


@dataclass(frozen=True)
class StepLog:
    path: Path

    def lines(self) -> list[Line]:
        """Without those that a crash or an editor has broken."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            return [line for text in file if (line := _parsed(text))]
        return []

    def last(self) -> Line:
        """It is empty if there is no line. Usually only the file's end is read."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            if line := _parsed(file.read().rstrip().rpartition(b"\n")[2]):
                return line
        return next(reversed(self.lines()), {})

    def append(self, line: Line) -> None:
        with self.path.open("a", encoding="utf-8", newline="\n") as file:
            file.write(json.dumps(line) + "\n")

    def write(self, lines: list[Line]) -> None:
        write_text(self.path, "".join(json.dumps(line) + "\n" for line in lines))

    def keep_until(self, step: int) -> list[Line]:
        """Forget the later steps, which a resumed run is about to train again."""
        kept = [line for line in self.lines() if line["step"] <= step]
        self.write(kept)
        return kept


def _parsed(text: bytes) -> Line | None:
    # A line can follow a torn one without a newline between them.
    for candidate in (text, text[text.rfind(b'{"step"') :]):
        with suppress(ValueError, LookupError, TypeError):
            if isinstance((line := json.loads(candidate))["step"], int):
                return line
    return None


def number_in(line: Line, key: str) -> float | None:
    value = line.get(key)
    return value if isinstance(value, int | float) and math.isfinite(value) else None
