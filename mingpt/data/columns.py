"""Which of a table's columns hold the text, the prompt and response, or the conversation."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from mingpt.config import DataConfig, field_names
from mingpt.config.field_names import folded
from mingpt.config.template import Template
from mingpt.data.chat import as_dialogue, as_messages
from mingpt.data.readers.rows import Rows, as_text
from mingpt.errors import UserError, did_you_mean

_IDENTIFIER = re.compile(r"|(.*[ _])?(id|idx|index|uuid)|unnamed: \d+|n[or]\.?|#")
_CHOICE = re.compile(r"[a-e]|(op|option|choice)[ _]?[a-e0-9]")


class MissingField(UserError):
    def __init__(self, rows: Rows, field: str, key: str) -> None:
        names = ", ".join(repr(name[:40]) for name in rows.names[:10]) or "nothing"
        super().__init__(
            f"{rows.path}: the rows have no '{field}', only {names}."
            f"{did_you_mean(field, rows.names)} Name the field in data.{key}, choose another "
            "data.format, or let `mingpt new` choose both."
        )


def is_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(folded(name)))


def _find(rows: Rows, config: DataConfig, key: str, usual: Sequence[str]) -> str | None:
    """The field that the config names. Where that is the default, any of the usual ones will do."""
    field = getattr(config, key)
    return rows.find(usual if field == usual[0] else [field])


def text_column(rows: Rows, config: DataConfig) -> str:
    if found := _find(rows, config, "text_field", field_names.TEXT):
        return found
    others = [name for name in rows.names if not is_identifier(name)]
    is_only_field = config.text_field == "text" and len(others) == 1
    if is_only_field and all(isinstance(value, str | None) for value in rows.values(others[0])):
        return others[0]
    raise MissingField(rows, config.text_field, "text_field")


def messages_column(rows: Rows, config: DataConfig) -> str | None:
    """None if the rows are prompts with responses, which can be read as conversations too."""
    found = _find(rows, config, "messages_field", field_names.MESSAGES)
    if config.messages_field != "messages" and not found:
        raise MissingField(rows, config.messages_field, "messages_field")
    return found if found and any(map(as_dialogue, rows.values(found))) else None


def holds_messages(rows: Rows, name: str) -> bool:
    return any(as_messages(value) for value in rows.values(name))


@dataclass(frozen=True)
class PairColumns:
    prompt: str
    response: str

    @staticmethod
    def find(rows: Rows, config: DataConfig) -> "PairColumns":
        # Beside a column B, the column A is an option of a multiple choice, and not the answer.
        usual = [name for name in field_names.RESPONSE if name != "a" or not rows.find(["b"])]
        response = _find(rows, config, "response_field", usual)
        if not response:
            key = "messages_field" if config.format == "chat" else "response_field"
            raise MissingField(rows, getattr(config, key), key)
        if (in_template := config.pair_template().prompt_field) != "prompt":
            if not (prompt := rows.find([in_template])):
                raise MissingField(rows, in_template, "template")
            return PairColumns(prompt, response)
        usual = [name for name in field_names.PROMPT if name != folded(response)]
        if not (prompt := _find(rows, config, "prompt_field", usual)):
            raise MissingField(rows, config.prompt_field, "prompt_field")
        return PairColumns(prompt, response)

    def prompt_parts(self, rows: Rows) -> list[str]:
        """The prompt's own column, among the others that usually belong to a prompt."""
        # In a template, {prompt} is the chosen column, so it cannot also be another of that name.
        names = [n for n in field_names.PROMPT_PARTS if n != "prompt" or n == folded(self.prompt)]
        found = (rows.find([name]) for name in names)
        parts = [name for name in found if name and folded(name) != folded(self.response)]
        parts = [self.prompt if folded(name) == folded(self.prompt) else name for name in parts]
        if self.prompt not in parts:
            following = [name for name in parts if folded(name) in ("input", "options", "choices")]
            parts.insert(len(parts) - len(following), self.prompt)
        choices = [name for name in rows.names if _CHOICE.fullmatch(folded(name))]
        is_multiple_choice = len(choices) > 1 and not {self.prompt, self.response} & set(choices)
        return parts + (choices if is_multiple_choice else [])

    def default_template(self, rows: Rows) -> str:
        parts = ("prompt" if name == self.prompt else name for name in self.prompt_parts(rows))
        return "".join(f"{{{name}}}\n" for name in parts)

    def prompts(self, rows: Rows, template: Template) -> list[str]:
        """Each row's fields, filled into the template."""
        columns = {
            field: rows.texts(field) for field in set(template.fields) - {template.prompt_field}
        }
        return template.fill(columns | {template.prompt_field: rows.texts(self.prompt, True)})


def messages_of(rows: Rows, first_rows: Rows, config: DataConfig) -> Iterator[list[Any]]:
    """Each row's messages, after a system message for the fields `system` and `tools`."""
    if name := messages_column(first_rows, config):
        conversations = [as_dialogue(value) or [] for value in rows.values(name)]
    else:
        conversations = _pairs_as_messages(rows, PairColumns.find(first_rows, config))
    preambles = [rows.texts(name) for name in (*field_names.SYSTEM, "tools") if rows.find([name])]
    for messages, *texts in zip(conversations, *preambles, strict=True):
        yield [*({"role": "system", "content": text} for text in texts if text), *messages]


def _pairs_as_messages(rows: Rows, columns: PairColumns) -> list[list[Any]]:
    """The prompt and the response are each a text, or messages as in TRL's datasets."""
    parts = [n for n in columns.prompt_parts(rows) if n.lower() not in field_names.SYSTEM]
    texts = zip(*map(rows.texts, parts), strict=True)
    values = zip(*map(rows.values, ("history", columns.prompt, columns.response)), strict=True)
    conversations = []
    for prompt_parts, (history, prompt, response) in zip(texts, values, strict=True):
        # Alpaca's `history` is a list of [prompt, response].
        pairs = history if isinstance(history, list) else []
        earlier = chain.from_iterable(as_dialogue(pair) or [] for pair in pairs)
        question = {"role": "user", "content": "\n".join(filter(None, prompt_parts))}
        asked = as_messages(prompt) or [question]
        answer = {"role": "assistant", "content": as_text(response)}
        answered = as_messages(response) or [answer]
        repeats_prompt = answered[: len(asked)] == asked
        conversations.append([*earlier, *([] if repeats_prompt else asked), *answered])
    return conversations
