"""Reading the resolved configs of many runs, far sooner than the loader would one by one."""

import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from mingpt.config.loader import load_config
from mingpt.config.schema import Config
from mingpt.support.formats import upgrade_config

_SECTION_START = re.compile(r"^(?=\w)", re.MULTILINE)
_NOT_AS_WRITTEN = re.compile(r"&\w|: 0[0-9]")  # YAML expands an alias, and reads 010 as 8
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_resolved(path: Path) -> Config:
    """Such a file extends nothing. One that was edited by hand may need the loader after all."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
        text = path.read_text("utf-8-sig")
        if not _NOT_AS_WRITTEN.search(text):
            sections = map(_section, _SECTION_START.split(text))
            values = {key: _copy(value) for part in sections for key, value in part.items()}
            return Config.model_validate(upgrade_config(values))
    return load_config(path)


@lru_cache(maxsize=256)  # the runs of a sweep have most of their sections in common
def _section(text: str) -> dict[str, Any]:
    return yaml.load(text, _LOADER) or {}


def _copy(value: Any) -> Any:
    return dict(value) if isinstance(value, dict) else value
