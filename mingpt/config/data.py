"""The keys of the `data` section."""

import io
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationError, WrapValidator

from mingpt.config.field_names import folded
from mingpt.config.section import Component, Conflict, Count, Name, Section
from mingpt.config.template import Template, escape_braces


def _text_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding=name)
    except (LookupError, ValueError):
        raise ValueError("should be an encoding, such as utf-8, utf-16, cp949 or latin-1") from None
    return name


def _one_message(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Pydantic would complain once for each type of the union."""
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("should be a name or a path, or a list of them") from None


Sources = Annotated[
    Name | Annotated[list[Name], Field(min_length=1)] | None, WrapValidator(_one_message)
]


class DataConfig(Section):
    """What to learn from."""

    source: Sources = None
    """Files, folders or globs, or `tinyshakespeare`, `names` or `python-reference`."""
    format: Literal["text", "lines", "pairs", "chat"] = "text"
    """Running text, one example a line, prompts with responses, or conversations."""
    tokenizer: Literal["char", "gpt2", "bpe", "imported"] = "char"
    """Characters, GPT-2's tokens, byte pairs learned from the data, or those of `init_from`."""
    vocab_size: Annotated[Count, Field(ge=258, le=2**20)] = 2048
    """How many tokens `bpe` learns, at most."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of the data that is held out for validation."""
    val_source: Sources = None
    """Validation data of its own. All of `source` is then trained on."""
    encoding: Annotated[str, AfterValidator(_text_encoding)] = "utf-8"
    """The encoding of text files that have no byte-order mark."""
    header: bool = True
    """Whether CSV and TSV files name their columns. If not, the fields are `1`, `2` and so on."""
    text_field: str = "text"
    """The field that holds a row's text. Left as it is, the other usual names count too."""
    prompt_field: str = "prompt"
    """The field that holds a pair's prompt, likewise."""
    response_field: str = "response"
    """The field that holds a pair's response, likewise."""
    messages_field: str = "messages"
    """The field that holds a conversation, likewise."""
    template: str | None = None
    """What the model reads before a response, with any `{field}`. Null: the prompt's fields."""
    chat_template: str | None = None
    """One turn, before its end token. Null: that of `init_from`, or `{role}:\\n{content}`."""
    system_prompt: str = ""
    """The system turn of conversations that have none, in training and when sampling."""
    dataset: Component | None = None
    """Your own Dataset class, in place of `source`."""
    version: Annotated[Count, Field(le=2)] = 2
    """The rules for reading and splitting. Runs of mingpt 0.1 have 1, and so keep their data."""

    def conflicts(self) -> Iterator[Conflict]:
        fields = [folded(field) for field in self.pair_template().fields]
        if not fields:
            yield ("template",), "template needs {prompt}, or another field of the row"
        elif {"response", folded(self.response_field)} & (set(fields) - {"prompt"}):
            yield ("template",), "the response can only stand at the end of template"
        turn = self.chat_template
        before, _, after = (turn or "").partition("{content}")
        if turn is not None and ("{role}" not in before or after or before == turn):
            yield ("chat_template",), "chat_template needs {role}, and {content} at its end"

    @property
    def has_responses(self) -> bool:
        """Whether the model answers a prompt, instead of continuing it."""
        return self.format in ("pairs", "chat")

    @property
    def source_name(self) -> str:
        """`source`, as a message names it."""
        return ", ".join(as_list(self.source))

    def pair_template(self) -> Template:
        text = "{prompt}\n" if self.template is None else self.template
        if self.version == 1:  # {prompt} was the only field, and other braces were text
            parts = text.removesuffix("{response}").split("{prompt}")
            return Template("{prompt}".join(map(escape_braces, parts)))
        for response in {"response", self.response_field} - {"prompt"}:
            text = text.removesuffix(f"{{{response}}}")
        return Template(text, self.prompt_field)

    def prompt_only_template(self) -> str:
        """`template` for rows that have none of its fields but the prompt."""
        return "{prompt}".join(map(escape_braces, self.pair_template().around_prompt()))

    def turn_heading(self, role: str) -> str:
        """What stands before the content of a conversation's turn."""
        turn = self.chat_template or "{role}:\n{content}"
        return turn.removesuffix("{content}").replace("{role}", role)


def as_list(sources: str | list[str] | None) -> list[str]:
    return [sources] if isinstance(sources, str) else sources or []
