"""The way that we frame a model's prompts, as a chat template for other programs."""

import json

from mingpt.config import DataConfig
from mingpt.data import BOUNDARY, Tokenizer
from mingpt.data.framing import models_template


def exported_template(data: DataConfig, tokenizer: Tokenizer, end: str) -> str | None:
    """What `prompts.encode_chat` does. `end` is how the tokenizer spells the boundary."""
    with_system = default_system_turn(data.system_prompt)
    if own := models_template(data, tokenizer):
        return with_system + own.source
    start = f"{{{{ {_literal(_spelled_start(tokenizer))} }}}}" * bool(tokenizer.start)
    if data.format == "pairs":
        around = [text.replace(BOUNDARY, end) for text in data.pair_template().around_prompt()]
        return (
            f"{start}{{% for message in messages %}}{{% if message.role == 'user' %}}"
            f"{{{{ {_literal(around)} | join(message.content) }}}}"
            f"{{% elif message.role == 'assistant' %}}{{{{ message.content + {_literal(end)} }}}}"
            "{% else %}{{ raise_exception('A model trained on pairs has no such role.') }}"
            "{% endif %}{% endfor %}"
        )
    if data.format != "chat":
        return None
    return (
        f"{with_system}{start}{{% for message in messages %}}"
        f"{{% if {_literal(end)} in message.content %}}"
        "{{ raise_exception('A message spells the token that ends a turn.') }}{% endif %}"
        f"{{{{ {_literal(data.turn_heading('{role}').split('{role}'))} | join(message.role) }}}}"
        f"{{{{ message.content + {_literal(end)} }}}}"
        "{% endfor %}{% if add_generation_prompt %}"
        f"{{{{ {_literal(data.turn_heading('assistant'))} }}}}"
        "{% endif %}"
    )


def default_system_turn(content: str) -> str:
    """The start of a template that gives a conversation this system turn, unless it has one."""
    return (
        "{%- if messages[0]['role'] != 'system' -%}"
        f"{{%- set messages = [{_literal({'role': 'system', 'content': content})}] + messages -%}}"
        "{%- endif -%}"
    ) * bool(content)


def _spelled_start(tokenizer: Tokenizer) -> str:
    """Some tokenizers put a space before a text, but not once its start is spelled out."""
    start = tokenizer.decode(tokenizer.start)
    expected = [*tokenizer.start, *tokenizer.encode("a")]
    is_exact = not start or tokenizer.encode(f"{start}a") == expected
    return start if is_exact else f"{start} "


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
