"""A prompt is framed as the examples were in training."""

from collections.abc import Mapping, Sequence
from typing import Any

from mingpt.config import Config
from mingpt.data import chat
from mingpt.data.tokenizers import CharTokenizer, IdTokenizer, Tokenizer
from mingpt.errors import UserError


def encode(prompt: str, config: Config, tokenizer: Tokenizer) -> list[int]:
    """What the model reads for a prompt. It is never empty."""
    data = config.data
    if data.format == "chat":
        return encode_chat([{"role": "user", "content": prompt}], config, tokenizer)
    ids = tokenizer.encode(framed(prompt, config))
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


def encode_chat(
    messages: Sequence[Mapping[str, Any]], config: Config, tokenizer: Tokenizer
) -> list[int]:
    """What a chat model reads before its next turn. A message has a `role` and its `content`."""
    return [token for text in _chat_segments(messages, config) for token in tokenizer.encode(text)]


def _chat_segments(messages: Sequence[Mapping[str, Any]], config: Config) -> list[str]:
    try:
        segments = chat.segments(chat.read_turns(messages), config.data)
    except chat.BadConversation as error:
        raise UserError(f"Cannot read the conversation: {error}.") from error
    segments[-1] += config.data.turn_heading("assistant")
    return segments


def framed(prompt: str, config: Config) -> str:
    """A prompt with the template around it, if the model has one."""
    if config.data.format == "chat":
        return "".join(_chat_segments([{"role": "user", "content": prompt}], config))
    return config.data.pair_template().frame(prompt) if config.data.format == "pairs" else prompt


def echo(prompt: str, config: Config) -> str:
    """What is shown before a continuation: the prompt, unless the model answers it."""
    return "" if config.data.has_responses else prompt
