"""Turns become the text that a model reads, in our own template or in an imported model's.

The text comes in segments: what the model is given, then what it writes, and so on by turns. They
are tokenised apart. What a turn says stays text, and can never end that turn or begin another.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from mingpt.config import DataConfig
from mingpt.data.chat_template import BadConversation, ChatTemplate, Turn
from mingpt.data.imported_tokenizer import ImportedTokenizer
from mingpt.data.tokenizers import BOUNDARY, Tokenizer
from mingpt.errors import UserError

MARKER = "\ue000"  # for private use, so no template holds it
_CUT = "\udbfe"  # half a surrogate pair, which no text holds
# Some templates spell out the date. Training data must stay the same from one day to the next.
TRAINING_DATE = datetime(2025, 1, 1)


def models_template(config: DataConfig, tokenizer: Tokenizer | None) -> ChatTemplate | None:
    """The template that came with the model, unless the config frames its prompts in another."""
    is_wanted = config.chat_template is None and config.format in ("chat", "text")
    return tokenizer.chat_template if tokenizer and is_wanted else None


def training_segments(
    turns: Sequence[Turn], config: DataConfig, tokenizer: Tokenizer | None
) -> list[str]:
    """For turns whose last one is trained on."""
    turns = _prepared(turns, config, tokenizer)
    if tokenizer and (template := models_template(config, tokenizer)):
        return _cut_at_answers(turns, template, tokenizer)
    return _under_headings(turns, config)[:-1]


def prompt_segments(
    turns: Sequence[Turn], config: DataConfig, tokenizer: Tokenizer | None
) -> list[str]:
    """All that the model reads before its next turn."""
    if config.format == "pairs":  # such a model knows one message at a time
        if any(turn.role == "system" for turn in turns):
            raise BadConversation("this model was trained on pairs, which have no system turn")
        prompt = _CUT.join(_divided(_prepared(turns, config, tokenizer)[-1].content))
        return config.pair_template().frame(prompt).split(_CUT)
    turns = _prepared(turns, config, tokenizer)
    if template := models_template(config, tokenizer):
        return [template.render(turns, opens_answer=True, now=datetime.now())]
    *earlier, last = _under_headings(turns, config)
    return [*earlier, last + config.turn_heading("assistant")]


def _prepared(turns: Sequence[Turn], config: DataConfig, tokenizer: Tokenizer | None) -> list[Turn]:
    if config.system_prompt and (not turns or turns[0].role != "system"):
        turns = [Turn("system", config.system_prompt), *turns]
    if tokenizer is None:
        return list(turns)
    return [
        Turn(role, tokenizer.as_text(content, role == "assistant"), is_trained)
        for role, content, is_trained in turns
    ]


def _divided(content: str) -> list[str]:
    """Content that spells the boundary token is divided in the middle of it."""
    return content.replace(BOUNDARY, BOUNDARY[:2] + _CUT + BOUNDARY[2:]).split(_CUT)


def _under_headings(turns: Sequence[Turn], config: DataConfig) -> list[str]:
    """Every turn ends with the boundary token."""
    result = [""]
    for role, content, is_trained in turns:
        result[-1] += config.turn_heading(role)
        if is_trained:
            result.append("")
        first, *others = _divided(content)
        result[-1] += first
        for text in others:
            result += ["", text]
        result[-1] += BOUNDARY
        if is_trained:
            result.append("")
    return result


def _cut_at_answers(turns: list[Turn], template: ChatTemplate, tokenizer: Tokenizer) -> list[str]:
    """A template does not say where it puts an answer. Rendering another in its place shows it."""
    whole = template.render(turns, False, TRAINING_DATE)
    spellings = (re.escape(tokenizer.decode([token]).strip()) for token in tokenizer.end_tokens)
    end_token = re.compile(rf"\s*(?:{'|'.join(spellings)})")
    segments, done = [], 0
    for index in (index for index, turn in enumerate(turns) if turn.is_trained):
        marked = [*turns[:index], Turn("assistant", MARKER), *turns[index + 1 :]]
        other = template.render(marked, False, TRAINING_DATE)
        start = len(os.path.commonprefix([whole, other]))
        if MARKER not in other[start:]:
            raise BadConversation("the model's chat template leaves out an answer")
        end = len(whole) - len(other[start:].partition(MARKER)[2])
        closing = end_token.match(whole, end)
        ending = closing[0] if closing else BOUNDARY * (index == len(turns) - 1)
        given, written = whole[done:start], whole[start:end]
        # The model must learn to go on from just where a prompt ends, which may be before the
        # answer, or after something that only a prompt has, such as <think>.
        prompt = template.render(turns[:index], True, TRAINING_DATE)
        if whole.startswith(prompt) and done <= len(prompt) <= start:
            given, written = prompt[done:], whole[len(prompt) : end]
        elif prompt.startswith(whole[:start]) and index == len(turns) - 1:
            given, written = prompt[done:], turns[index].content.removeprefix(prompt[start:])
        segments += [given, written + ending]
        done = closing.end() if closing else end
    return segments


def end_of_turn(tokenizer: Tokenizer) -> int | None:
    """The added token that the model's own template puts after an answer, if there is one."""
    if not isinstance(tokenizer, ImportedTokenizer) or not tokenizer.chat_template:
        return None
    with suppress(BadConversation, UserError):  # that is for `chat` to report, if it is ever used
        turns = [Turn("user", "?"), Turn("assistant", MARKER)]
        after = tokenizer.chat_template.render(turns, False, TRAINING_DATE).partition(MARKER)[2]
        first = tokenizer.encode(after.lstrip())[:1]
        return next((token for token in first if token in tokenizer.added), None)
    return None
