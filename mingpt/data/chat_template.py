"""An imported model's chat template: a Jinja program, which runs in Jinja's sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

from mingpt.errors import UserError

# transformers has a tag of its own, which only marks the assistant's text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class Turn(NamedTuple):
    role: str
    content: str
    is_trained: bool = False


class BadConversation(ValueError):
    pass


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source, self.special_tokens = source, special_tokens

    def __reduce__(self) -> Any:
        return ChatTemplate, (self.source, self.special_tokens)  # a compiled one cannot be copied

    @cached_property
    def _compiled(self) -> Any:
        """With the settings and the helpers that templates have in `transformers`."""
        from jinja2 import TemplateSyntaxError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        source = _GENERATION_TAG.sub(
            lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", self.source
        )
        try:
            return sandbox.from_string(source, {"raise_exception": _refuse})
        except TemplateSyntaxError as error:
            raise UserError(f"The model's chat template is not valid Jinja: {error}") from error

    def render(self, turns: Sequence[Turn], opens_answer: bool, now: datetime) -> str:
        """With `opens_answer`, the text ends where the assistant's next turn begins."""
        template = self._compiled
        try:
            return template.render(
                messages=[{"role": turn.role, "content": turn.content} for turn in turns],
                add_generation_prompt=opens_answer,
                tools=None,
                documents=None,
                strftime_now=now.strftime,
                **self.special_tokens,
            )
        except Exception as error:  # it is someone else's program, and may fail in any way
            raise BadConversation(f"the model's chat template says: {error}") from error


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    options.setdefault("ensure_ascii", False)
    return json.dumps(value, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message.rstrip("."))
