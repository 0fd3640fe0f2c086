"""`data.template`: text with {fields}, which becomes what the model reads before a response."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from mingpt.config import field_names
from mingpt.config.field_names import folded

# As in Python, {{ and }} stand for braces. So does a brace that holds no name, as in JSON.
_PLACEHOLDER = re.compile(r"""\{\{|\}\}|\{([^\s{}"'][^{}"\n]*)\}""")


def escape_braces(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


@dataclass(frozen=True)
class _Line:
    pattern: str  # for str.format, with a {} for each field
    fields: tuple[str, ...]


class Template:
    """One field holds the prompt. A line with only other fields is left out if they are empty."""

    def __init__(self, text: str, prompt_field: str = "prompt") -> None:
        self.lines = [_parse_line(line) for line in text.splitlines(keepends=True)]
        self.fields = list(dict.fromkeys(field for line in self.lines for field in line.fields))
        preferred = ("prompt", folded(prompt_field), *field_names.PROMPT)
        usual = (field for name in preferred for field in self.fields if folded(field) == name)
        self.prompt_field = next(usual, self.fields[0] if self.fields else "prompt")

    def fill(self, columns: Mapping[str, Sequence[str]]) -> list[str]:
        """The text of many rows at once. `columns` has the values of each field."""
        count = len(columns[self.prompt_field])
        filled: list[Iterable[str]] = []
        for line in self.lines:
            values = [columns[field] for field in line.fields]
            if not values:
                filled.append([line.pattern.format()] * count)
            elif self.prompt_field in line.fields:
                filled.append(map(line.pattern.format, *values))
            else:
                rows = zip(*values, strict=True)
                filled.append([line.pattern.format(*r) if "".join(r).strip() else "" for r in rows])
        return list(filled[0] if len(filled) == 1 else map("".join, zip(*filled, strict=True)))

    def frame(self, prompt: str) -> str:
        """The text for a prompt that comes without a row, so that the other fields are empty."""
        return self.fill({field: [""] for field in self.fields} | {self.prompt_field: [prompt]})[0]

    def around_prompt(self) -> list[str]:
        """The text before and after the prompt, and between its repeats."""
        marker = "\ud800"  # half a surrogate pair, which no text holds
        return self.frame(marker).split(marker)


def _parse_line(line: str) -> _Line:
    pattern, fields, position = "", [], 0
    for match in _PLACEHOLDER.finditer(line):
        pattern += escape_braces(line[position : match.start()]) + ("{}" if match[1] else match[0])
        fields += [match[1]] if match[1] else []
        position = match.end()
    return _Line(pattern + escape_braces(line[position:]), tuple(fields))
