"""Conversations: from the messages of a row to turns."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from typing import Any

from mingpt.config.field_names import CONTENT, ROLES, folded
from mingpt.data.chat_template import BadConversation, Turn
from mingpt.data.readers.json_rows import is_conversation, speaker_of
from mingpt.data.readers.rows import as_text, is_valid_unicode, plain_newlines


def _parsed(value: Any) -> Any:
    """A CSV cell holds a list as JSON, or as Python wrote it for pandas."""
    if isinstance(value, str) and re.match(r"""\[\s*[{"']""", value):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return parse(value)
    return value


def as_messages(value: Any) -> list[Any] | None:
    value = _parsed(value)
    return value if is_conversation(value) else None


def as_dialogue(value: Any) -> list[Any] | None:
    """For a field that must hold turns: messages, or texts of user and assistant by turns."""
    value = _parsed(value)
    if not isinstance(value, list):
        return None
    if all(isinstance(text, str) for text in value):
        return [{"role": ("user", "assistant")[i % 2], "content": v} for i, v in enumerate(value)]
    return value


def read_turns(messages: Iterable[Any]) -> list[Turn]:
    """From messages as OpenAI, TRL and ShareGPT write them."""
    turns = []
    for message in chain.from_iterable(map(_with_roles, messages)):
        speaker = speaker_of(message)
        if not (role := ROLES.get(speaker) or ROLES.get(folded(speaker))):
            raise BadConversation(
                f"the role {speaker[:40]!r} is not system, user, assistant or tool"
            )
        content = plain_newlines(_content(message))
        if not is_valid_unicode(content):
            raise BadConversation(f"a turn of the {role} is not valid Unicode")
        # OpenAI's `weight: 0` marks an answer that is only there as context.
        turns.append(Turn(role, content, role == "assistant" and message.get("weight") != 0))
    return turns


def _with_roles(item: Any) -> list[dict[str, Any]]:
    """One message, or one for each speaker of an exchange such as {"human": ..., "gpt": ...}."""
    if isinstance(item, dict):
        if "role" in item or "from" in item:
            return [item]
        item = {folded(key): value for key, value in item.items()}
        if item.keys() & {"role", "from", "speaker"}:
            return [item]
        # ROLES has a user before an assistant.
        if speakers := [name for name in ROLES if item.get(name) is not None]:
            return [{"role": name, "content": item[name]} for name in speakers]
    raise BadConversation("a message is not an object with a role and content")


def _content(message: dict[str, Any]) -> str:
    content = next((message[key] for key in CONTENT if message.get(key) is not None), None)
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if None in parts:
            raise BadConversation("a message has a part that is not text")
        content = "\n".join(map(as_text, parts))
    text = content if type(content) is str else as_text(content)
    calls = message.get("tool_calls") or message.get("function_call")
    if not calls:
        return text
    # A call's id is random, so only its function and arguments are worth learning.
    calls = calls if isinstance(calls, list) else [calls]
    functions = [call.get("function", call) if isinstance(call, dict) else call for call in calls]
    return "\n".join(filter(None, [text, *map(as_text, functions)]))


def for_training(turns: list[Turn]) -> list[Turn]:
    """Up to the last turn that is trained on, since nothing is learned from what follows it."""
    turns = [turn for turn in turns if turn.role != "system" or turn.content.strip()]
    while turns and not turns[-1].is_trained:
        turns.pop()
    if not turns:
        raise BadConversation("the assistant has no turn")
    for turn in turns:
        if turn.role != "tool" and not turn.content.strip():
            raise BadConversation(f"a turn of the {turn.role} is empty")
    return turns
