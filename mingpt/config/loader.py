"""A config file, its ancestors and the overrides become one validated Config, and back."""

import glob
import os
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from mingpt.config import parser
from mingpt.config.dependent_keys import CONDITIONS
from mingpt.config.parser import SOURCE_KEYS, Key, Layer, Setting
from mingpt.config.presets import DATASET_NAMES, HUB_ALIASES, KEPT_BY_INIT_FROM, PRESETS
from mingpt.config.schema import SCHEDULES, Config, ModelConfig
from mingpt.config.section import Conflicts
from mingpt.errors import UserError, did_you_mean
from mingpt.support.formats import FORMAT_1_SETTINGS

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the shipped configs inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
DEFAULT_CONFIG = "quickstart"

_DATA_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".parquet", ".gz")
_PATTERN_HINTS = {
    "path": "should look like file.py:ClassName",
    "schedule": f"should be {', '.join(map(repr, SCHEDULES))} or file.py:function",
    "device": "should be auto, cpu, mps, cuda or cuda:N",
    "layer_pattern": "should be letters such as ca: a for attention, c for a convolution",
    "name": "should be the name of one folder",
}


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def find_config(name: str | Path, folder: Path = Path(), origin: str = "") -> Path:
    """A file, a folder's config.yaml, or the shipped config of that name."""
    path = folder / os.path.expanduser(name)
    if path.suffix.lower() in _DATA_SUFFIXES:
        raise UserError(f"{origin}{name} is data, not a config. Try: mingpt new NAME --data {name}")
    for candidate in (path, path / "config.yaml"):
        if os.path.isfile(candidate):
            return candidate
    stem = str(name).removeprefix("configs/").removesuffix(".yaml")
    if stem in shipped_names():
        return SHIPPED / f"{stem}.yaml"
    projects = [file.parent.as_posix() for file in Path().glob("projects/*/config.yaml")]
    hint = did_you_mean(stem, shipped_names()) or did_you_mean(f"projects/{stem}", projects)
    raise UserError(
        f"{origin}There is no config '{name}'.{hint} "
        f"Give a path, or one of: {', '.join(shipped_names())}."
    )


def load_config(
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    overrides: Sequence[str] = (),
    is_draft: bool = False,
) -> Config:
    """Read a file or a dict, or with None start from the defaults. All mistakes come at once.

    A draft may hold keys that have no effect until further keys are set.
    """
    file = None if isinstance(config, Mapping) or not config else find_config(os.fspath(config))
    if isinstance(config, Mapping):
        own = parser.read_mapping(config)
    else:
        own = parser.read_file(file) if file else Layer(None)
    stack = [*_ancestry(own), parser.read_overrides(overrides)]
    settings: dict[Key, Setting] = {}
    for layer in stack:
        _merge(settings, layer)
    if file and ("name",) not in own.settings | stack[-1].settings:
        name = file.absolute().parent.name if file.stem == "config" else file.stem
        settings["name",] = Setting(name or None, str(file))

    problems = [problem for layer in stack for problem in layer.problems]
    refused: list[Key] = []
    while True:
        try:
            result = Config.model_validate(_nested(settings, refused))
            break
        except ValidationError as error:
            # Keys are only compared with each other once they are valid, so look again without
            # the ones just refused.
            found = [p for detail in error.errors() for p in _explain(detail, settings, refused)]
            problems += [message for _, message in found]
            newly_refused = [key for key, _ in found if key not in refused]
            if not newly_refused:
                break
            refused += newly_refused
    if not problems and not is_draft:
        problems += _without_effect(result, stack)
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))
    return result


def _without_effect(config: Config, stack: list[Layer]) -> Iterator[str]:
    """Name the keys that would be ignored. Changing a choice also drops what was set for it."""
    depths = {".".join(key[:2]): i for i, layer in enumerate(stack) for key in layer.settings}
    values, defaults = config.flat(), Config().flat()
    for name, condition in CONDITIONS.items():
        if name not in depths or values[name] == defaults[name] or condition.holds(config):
            continue
        layer = stack[depths[name]]
        is_superseded = any(depths.get(key, -1) > depths[name] for key in condition.keys)
        if not is_superseded and not layer.is_resolved:
            origin = _origin([tuple(name.split("."))], layer.settings)
            yield f"{origin}: {name} has no effect unless {condition.wording}."


def _ancestry(layer: Layer) -> list[Layer]:
    """The layer, after those that it extends."""
    chain = [layer]
    visited = [layer.file.resolve()] if layer.file else []
    while (parent := chain[0].settings.pop(("extends",), None)) and parent.value is not None:
        if not isinstance(parent.value, str):
            raise UserError(f"{parent.origin}: extends takes one name or path.")
        folder = chain[0].file.parent if chain[0].file else Path()
        path = find_config(parent.value, folder, f"{parent.origin}: ")
        if path.resolve() in visited:
            circle = " -> ".join(file.name for file in (*visited, path))
            raise UserError(f"{parent.origin}: extends goes in a circle: {circle}.")
        visited.append(path.resolve())
        chain.insert(0, parser.read_file(path))
    for resolved in (layer for layer in chain if layer.is_resolved):
        for key, value in FORMAT_1_SETTINGS.items():
            resolved.settings.setdefault(tuple(key.split(".")), Setting(value, str(resolved.file)))
    return chain


def _merge(settings: dict[Key, Setting], layer: Layer) -> None:
    for key in _reset_by(layer, settings):
        settings.pop(key, None)
    folder = layer.file.absolute().parent if layer.file else Path.cwd()
    for key, setting in layer.settings.items():
        for old in list(settings):
            is_replaced = old[: len(key)] == key and (old == key or setting.value != {})
            was_null = old == key[: len(old)] and settings[old].value != {}
            if is_replaced or was_null:
                del settings[old]
        settings[key] = replace(setting, value=_anchored(key, setting.value, folder))


def _reset_by(layer: Layer, inherited: dict[Key, Setting]) -> Iterator[Key]:
    """The inherited keys that this layer's `arch`, `size`, `init_from` and length cover."""
    for own, other in (("minutes", "max_iters"), ("max_iters", "minutes")):
        if (length := layer.settings.get(("trainer", own))) and length.value is not None:
            yield "trainer", other
    for key, presets in PRESETS.items():
        if chosen := layer.settings.get(("model", key)):
            yield from (("model", name) for name in presets.get(str(chosen.value), ()))
    if (base := layer.settings.get(("model", "init_from"))) and base.value is not None:
        yield "data", "tokenizer"
        # A context that was chosen for fine-tuning one model also holds for another.
        earlier_base = inherited.get(("model", "init_from"))
        kept = KEPT_BY_INIT_FROM | (
            {"block_size"} if earlier_base and earlier_base.value else set()
        )
        for name, info in ModelConfig.model_fields.items():
            if name not in kept:
                yield "model", info.alias or name


def _anchored(key: Key, value: Any, folder: Path) -> Any:
    """Make input paths absolute, so that they mean the same from any working folder."""
    if key == ("callbacks",):
        return [
            item | {"path": _anchored(("callbacks", "path"), item["path"], folder)}
            if isinstance(item, dict) and "path" in item
            else item
            for item in value
        ]
    if key in SOURCE_KEYS and isinstance(value, list):
        return [_anchored(key, item, folder) for item in value]
    if not value or not isinstance(value, str) or "\0" in value or "args" in key:
        return value
    path = os.path.normpath(folder / os.path.expanduser(value))
    if key in SOURCE_KEYS and value not in DATASET_NAMES:
        if os.path.exists(path) or not glob.has_magic(value):
            return path
        return os.path.join(glob.escape(str(folder)), os.path.expanduser(value))
    if key == ("model", "init_from") and value not in HUB_ALIASES:
        return path if os.path.exists(path) else value
    names_a_file = key[-1] in ("path", "schedule") and ".py:" in value
    return path if names_a_file else value


def _nested(settings: dict[Key, Setting], without: list[Key]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, setting in settings.items():
        if not any(key[: len(refused)] == refused for refused in without):
            branch = tree
            for name in key[:-1]:
                branch = branch.setdefault(name, {})
            if setting.value == {}:
                branch.setdefault(key[-1], {})
            else:
                branch[key[-1]] = setting.value
    return tree


def _explain(
    detail: ErrorDetails, settings: dict[Key, Setting], refused: list[Key]
) -> Iterator[tuple[Key, str]]:
    """Pydantic's complaint as (the key to blame, a message with its file and line)."""
    location = tuple(str(part) for part in detail["loc"] if part != "[key]")
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, Conflicts):
        for names, message in cause.conflicts:
            keys = [(*location, name) for name in names]
            if not any(key in refused for key in keys):
                yield location, f"{_origin(keys, settings)}: {'.'.join(location)}: {message}."
    elif location not in refused:
        message = describe(detail)
        key = next((key for key in reversed(settings) if key == location), None) or max(
            (key for key in settings if key == location[: len(key)]), key=len, default=location
        )
        yield key, f"{_origin([key], settings)}: {'.'.join(location)[:80]} {message}"


def _origin(keys: list[Key], settings: dict[Key, Setting]) -> str:
    """Where the last of these keys was written, or failing that something in their section."""
    for prefixes in (keys, [key[:-1] for key in keys]):
        for key in reversed(settings):
            if any(key[: len(prefix)] == prefix for prefix in prefixes):
                return settings[key].origin
    return "config"


def describe(detail: ErrorDetails) -> str:
    """The end of a sentence that starts with the name of the key or option."""
    name, kind = str(detail["loc"][-1]), detail["type"]
    if kind == "missing":
        return "is missing."
    if kind == "extra_forbidden":
        return "is not a known key."
    wanted = re.sub(r"^(Value error,|Input|String|List|Tuple) ", "", detail["msg"])
    if kind == "string_pattern_mismatch":
        wanted = _PATTERN_HINTS.get(name, "should be a name or a path")
    elif kind == "model_type":
        wanted = "should hold 'key: value' lines"
        wanted += " (such as model.lora.rank=8)" if name == "lora" else ""
    hint = did_you_mean(str(detail["input"])[:80], re.findall(r"'(.*?)'", wanted))
    return f"{wanted.split(', unable')[0]}, not {reprlib.repr(detail['input'])}.{hint}"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        is_ambiguous = text in parser.NULLS or parser.guess_type(text) != text
        style = '"' if is_ambiguous or not text.isprintable() else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def dump_value(value: Any) -> str:
    """One value as one line of YAML."""
    options: dict[str, Any] = {"default_flow_style": True, "allow_unicode": True, "width": 2**31}
    return yaml.dump([value], Dumper=_Dumper, **options).strip()[1:-1]


def dump_config(config: Config) -> str:
    """YAML with every field spelled out, which `load_config` reads back as the same config."""
    values = config.model_dump(mode="json")
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
