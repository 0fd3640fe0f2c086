"""A prompt is framed as the examples were in training."""

from mingpt.config import Config
from mingpt.data.tokenizers import CharTokenizer, IdTokenizer, Tokenizer


def encode(prompt: str, config: Config, tokenizer: Tokenizer) -> list[int]:
    """What the model reads for a prompt. It is never empty."""
    data = config.data
    ids = tokenizer.encode(data.apply_template(prompt) if data.format == "pairs" else prompt)
    if tokenizer.boundary is not None and data.format == "lines":
        return [tokenizer.boundary, *ids]
    if ids:
        return ids
    # Every byte-pair vocabulary has a boundary, but running text may never have used it.
    knows_boundary = isinstance(tokenizer, CharTokenizer) or config.model.init_from
    if tokenizer.boundary is not None and (knows_boundary or data.format == "pairs"):
        return [tokenizer.boundary]
    has_newline = b"\n" in tokenizer.token_bytes and not isinstance(tokenizer, IdTokenizer)
    return tokenizer.encode("\n") if has_newline else [0]


def framed(prompt: str, config: Config) -> str:
    """A prompt with the template around it, if the model has one."""
    return config.data.apply_template(prompt) if config.data.format == "pairs" else prompt


def echo(prompt: str, config: Config) -> str:
    """What is shown before a continuation: the prompt, unless the model answers it."""
    return "" if config.data.format == "pairs" else prompt
