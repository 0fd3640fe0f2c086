"""The config that `mingpt new` builds up: keys that the user gave, and choices with reasons."""

from collections.abc import Sequence
from typing import Any

from mingpt.config import Config, load_config
from mingpt.config.dependent_keys import CONDITIONS
from mingpt.config.loader import dump_value
from mingpt.config.presets import PRESETS
from mingpt.errors import UserError


class Plan:
    def __init__(self, overrides: Sequence[str]) -> None:
        values = load_config(None, overrides, is_draft=True).flat()
        keys = [override.removeprefix("--").partition("=")[0] for override in overrides]
        keys = ["model.lora" if key.startswith("model.lora.") else key for key in keys]
        if nested := [key for key in keys if key not in values]:
            raise UserError(f"Write {nested[0]} into the config once it is made.")
        # Each key's value and, where it was a choice, the reason.
        self.choices: dict[str, tuple[Any, str]] = {key: (values[key], "") for key in keys}
        # A size or an architecture that the user names decides its fields too.
        self.given = set(keys)
        for key, presets in PRESETS.items():
            if f"model.{key}" in keys:
                self.given |= {f"model.{name}" for name in presets.get(values[f"model.{key}"], ())}

    def choose(self, key: str, value: Any, reason: str = "") -> Any:
        """What the user has given wins. Return the value that stands."""
        return self.choose_together({key: (value, reason)})[key]

    def choose_together(self, choices: dict[str, tuple[Any, str]]) -> dict[str, Any]:
        """For keys that are only valid as a set. One that would have no effect is left out."""
        own = {key: choice for key, choice in choices.items() if key not in self.given}
        self.choices |= own
        config = self.config(is_draft=True)
        for key in own.keys() & CONDITIONS.keys():
            if not CONDITIONS[key].holds(config):
                del self.choices[key]
        return self.config(is_draft=True).flat()

    def config(self, is_draft: bool = False) -> Config:
        values = {key: value for key, (value, _) in self.choices.items()}
        return load_config(values, is_draft=is_draft)

    def to_yaml(self) -> str:
        lines, section = ["# docs/config-reference.md lists every key."], ""
        for key in Config().flat():
            if key in self.choices:
                (value, reason), (heading, _, name) = self.choices[key], key.rpartition(".")
                lines += [f"{heading}:"] if heading and heading != section else []
                section = heading
                line = f"{'  ' if heading else ''}{name}: {dump_value(value)}"
                lines.append(f"{line:24}  # {reason}" if reason else line)
        return "\n".join(lines) + "\n"
