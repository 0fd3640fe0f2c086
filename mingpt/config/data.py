"""The keys of the `data` section."""

import io
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    Field,
)

from mingpt.config.section import (
    Component,
    Conflict,
    Count,
    Name,
    Section,
)


def _text_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding=name)
    except (LookupError, ValueError):
        raise ValueError("should be an encoding, such as utf-8, utf-16, cp949 or latin-1") from None
    return name


class DataConfig(Section):
    """What to learn from."""

    source: Name | None = None
    """A file, folder or glob, or one of `tinyshakespeare`, `names` and `python-reference`."""
    format: Literal["text", "lines", "pairs"] = "text"
    """One stream of text, one example a line, or prompts with responses."""
    tokenizer: Literal["char", "gpt2", "bpe"] = "char"
    """Characters, GPT-2's vocabulary, or a byte-level one learned from the training split."""
    vocab_size: Annotated[Count, Field(ge=258, le=2**20)] = 2048
    """How many tokens `bpe` learns, at most."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of the data that is held out for validation."""
    val_source: Name | None = None
    """Validation data of its own. All of `source` is then trained on."""
    encoding: Annotated[str, AfterValidator(_text_encoding)] = "utf-8"
    """The encoding of text files."""
    text_field: str = "text"
    """The field of a JSONL, CSV or Parquet row that holds its text."""
    prompt_field: str = "prompt"
    """The field that holds a pair's prompt."""
    response_field: str = "response"
    """The field that holds a pair's response."""
    template: str = "{prompt}\n"
    """What the model reads before a pair's response."""
    dataset: Component | None = None
    """Your own Dataset class, in place of `source`."""

    def conflicts(self) -> Iterator[Conflict]:
        lead_in = self.template.removesuffix("{response}")
        if "{prompt}" not in lead_in or "{response}" in lead_in:
            yield ("template",), "template needs {prompt}, and {response} can only stand at its end"

    def apply_template(self, prompt: str) -> str:
        return self.template.removesuffix("{response}").replace("{prompt}", prompt)
