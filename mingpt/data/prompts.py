"""A prompt is framed as the examples were in training."""

import os
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

from mingpt.config import Config
from mingpt.data import chat, framing
from mingpt.data.chat_template import BadConversation
from mingpt.data.framing import MARKER
from mingpt.data.imported_tokenizer import BREAK
from mingpt.data.tokenizers import CharTokenizer, IdTokenizer, Tokenizer, to_nfc
from mingpt.errors import UserError
from mingpt.support.terminal import note

Messages = Sequence[Mapping[str, Any]]  # each has a `role` and its `content`
# A full conversation is cut to this share of the room, so the next turns can reuse the cache.
SHARE_AFTER_DROPPING = 0.75


def encode(prompt: str, config: Config, tokenizer: Tokenizer) -> list[int]:
    """What the model reads for a prompt. It is never empty."""
    data = config.data
    if data.format == "chat":
        return encode_chat([{"role": "user", "content": prompt}], config, tokenizer)
    ids = [*tokenizer.start, *tokenizer.encode(framed(prompt, config, tokenizer))]
    if tokenizer.boundary is not None and data.format == "lines" and not tokenizer.start:
        return [tokenizer.boundary, *ids]
    if ids:
        return ids
    # Every byte-pair vocabulary has a boundary, but running text may never have used it.
    knows_boundary = isinstance(tokenizer, CharTokenizer) or config.model.init_from
    if tokenizer.boundary is not None and (knows_boundary or data.format == "pairs"):
        return [tokenizer.boundary]
    has_newline = b"\n" in tokenizer.token_bytes and not isinstance(tokenizer, IdTokenizer)
    return tokenizer.encode("\n") if has_newline else [0]


def require_chat_model(config: Config, tokenizer: Tokenizer) -> None:
    if not config.data.has_responses and not framing.models_template(config.data, tokenizer):
        raise UserError(
            "This model continues text, and has no chat template. Use `mingpt sample`, or "
            "fine-tune it on pairs or conversations with `mingpt new NAME --data F --from MODEL`."
        )


def encode_chat(messages: Messages, config: Config, tokenizer: Tokenizer) -> list[int]:
    """What the model reads before its next turn."""
    require_chat_model(config, tokenizer)
    segments = _chat_segments(messages, config, tokenizer)
    segments = list(map(to_nfc, segments)) if tokenizer.nfc else segments
    with_start = not framing.models_template(config.data, tokenizer)
    ids = tokenizer.encode_segments([segments], with_start)[0].tolist()
    return ids or encode("", config, tokenizer)


def fit_chat(
    messages: Messages, config: Config, tokenizer: Tokenizer, new_tokens: int
) -> tuple[Messages, list[int]]:
    """The messages that leave the context room for an answer, and their ids.

    The oldest exchanges are dropped. The system turn and the last message always stay.
    """
    block_size = config.model.block_size
    room = block_size - min(new_tokens, block_size // 4)
    ids = encode_chat(messages, config, tokenizer)
    if len(ids) <= room:
        return messages, ids
    questions = [i for i, each in enumerate(messages) if chat.read_turns([each])[0].role == "user"]

    def since(question: int) -> Messages:
        return [*messages[: questions[0]], *messages[question:]]

    def fits(question: int) -> bool:
        return len(encode_chat(since(question), config, tokenizer)) <= SHARE_AFTER_DROPPING * room

    if len(questions) > 1 and config.data.format != "pairs":
        kept = since(questions[bisect_left(questions[:-1], True, key=fits)])
        note(f"The context is full, so the oldest {len(messages) - len(kept)} turns are dropped.")
        messages, ids = kept, encode_chat(kept, config, tokenizer)
    if len(ids) > block_size:
        note(f"The prompt has {len(ids):,} tokens. This model reads only the last {block_size:,}.")
    return messages, ids


def _chat_segments(messages: Messages, config: Config, tokenizer: Tokenizer) -> list[str]:
    try:
        if not (turns := chat.read_turns(messages)):
            raise BadConversation("it has no message")
        return framing.prompt_segments(turns, config.data, tokenizer)
    except BadConversation as error:
        raise UserError(f"Cannot read the conversation: {error}.") from error


def framed(prompt: str, config: Config, tokenizer: Tokenizer) -> str:
    """A prompt with the template around it, if the model has one."""
    if config.data.format == "chat":
        segments = _chat_segments([{"role": "user", "content": prompt}], config, tokenizer)
        return "".join(segments).replace(BREAK, "")
    return config.data.pair_template().frame(prompt) if config.data.format == "pairs" else prompt


def unframed(text: str, config: Config, tokenizer: Tokenizer) -> str | None:
    """The last prompt in text that the model reads. None if the template has other fields."""
    before, _, after = framed(MARKER, config, tokenizer).partition(MARKER)
    if config.data.format == "chat":  # what stands before any question, whatever came earlier
        said = zip(("user", "assistant", "user"), ("a", "b", MARKER), strict=True)
        messages = [{"role": role, "content": content} for role, content in said]
        later = "".join(_chat_segments(messages, config, tokenizer)).partition(MARKER)[0]
        before = os.path.commonprefix([before[::-1], later[::-1]])[::-1]
        before, after = (tokenizer.decode(tokenizer.encode_array(t)) for t in (before, after))
    if not text.endswith(after):
        return None
    return text.removesuffix(after).rpartition(before)[2] if before else text.removesuffix(after)


def echo(prompt: str, config: Config) -> str:
    """What is shown before a continuation: the prompt, unless the model answers it."""
    return "" if config.data.has_responses else prompt


def encode_continuation(text: str, tokenizer: Tokenizer) -> list[int]:
    """Text that goes on from a prompt. It is tokenised apart, as the model would write it."""
    text = to_nfc(text) if tokenizer.nfc else text
    if not tokenizer.adds_first_space:
        return tokenizer.encode(text)
    ids, lengths = tokenizer.encode_segments([["a", text]], with_start=False)
    return ids[lengths[0] :].tolist()
