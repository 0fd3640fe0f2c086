"""What a look at the data suggests."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Guess:
    format: str
    reason: str
    keys: dict[str, Any] = field(default_factory=dict)  # further keys of the data section
    doubts: list[str] = field(default_factory=list)  # other readings, each with its key
    sources: dict[str, list[str]] = field(default_factory=dict)  # if the files come as a split
