"""One YAML file, or one command line, as settings that remember where they were written.

Scalars stay text here, and the schema gives them their type: YAML itself would read `3e-4` as a
string and a prompt of `no` as false.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml

from mingpt.config.schema import Config
from mingpt.config.section import Section
from mingpt.errors import UserError, did_you_mean
from mingpt.support.formats import RUN_CONFIG_HEADER

MAX_BYTES = 2**20
MAX_VALUES = 10_000  # counted with aliases expanded
MAX_DEPTH = 32
NULLS = ("", "~", "null", "Null", "NULL", "None", "none")
BOOLEANS = {"true": True, "false": False}
_INTEGER = re.compile(r"[-+]?(0|[1-9](_?[0-9]){0,30})")
_FLOAT = re.compile(r"[-+]?(?=.*[.eE])([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_NOT_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufffe\uffff]")  # unless they are escaped

Key = tuple[str, ...]
SOURCE_KEYS = (("data", "source"), ("data", "val_source"))


@dataclass(frozen=True)
class Setting:
    value: Any
    origin: str  # "file.yaml:12", or "command line"


@dataclass
class Layer:
    file: Path | None  # None for the command line and for a dict
    label: str = "command line"  # the origin of settings that come from no file
    is_resolved: bool = False  # a run's own config, which spells out every key
    settings: dict[Key, Setting] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def origin(self, node: yaml.Node) -> str:
        return f"{self.file}:{node.start_mark.line + 1}" if self.file else self.label

    def add(self, key: Key, node: yaml.Node, origin: str) -> None:
        """Record `node` under `key`. Sections and mappings are recorded entry by entry."""
        kind = _type_of(key)
        has_entries = _section_in(kind) is not None or get_origin(kind) is dict
        if kind is None:
            hint = _nearest_key(key)
            self.problems.append(f"{origin}: unknown key '{'.'.join(key)[:80]}'.{hint}")
        elif has_entries and isinstance(node, yaml.MappingNode):
            self.settings[key] = Setting({}, origin)
            self.add_entries(key, node)
        elif has_entries and _is_null(node) and type(None) not in get_args(kind):
            pass  # a heading whose lines are all commented out
        else:
            value = self.value(node, kind, untyped="args" in key)
            is_one_item = get_origin(kind) is list and not isinstance(value, list)
            if is_one_item:
                value = [] if value is None else [value]
            self.settings[key] = Setting(value, origin)

    def add_entries(self, key: Key, mapping: yaml.MappingNode) -> None:
        for name, node, origin in self.entries(mapping):
            self.add((*key, *name.split(".")), node, origin)

    def entries(self, mapping: yaml.MappingNode) -> Iterator[tuple[str, yaml.Node, str]]:
        seen: dict[str, str] = {}
        for key_node, node in mapping.value:
            name = key_node.value if isinstance(key_node, yaml.ScalarNode) else "?"
            origin = self.origin(key_node)
            if name in seen:
                self.problems.append(f"{origin}: '{name}' is given twice, first at {seen[name]}.")
            seen[name] = origin
            yield name, node, origin

    def value(self, node: yaml.Node, kind: Any = Any, untyped: bool = False) -> Any:
        if isinstance(node, yaml.SequenceNode):
            item_kind = Any if untyped else str
            return [self.value(item, item_kind, untyped) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return {
                name: self.value(item, untyped=untyped or name == "args")
                for name, item, _ in self.entries(node)
            }
        assert isinstance(node, yaml.ScalarNode)
        if node.style or kind is str:
            is_yaml = self.file or self.label != "command line"
            return "" if is_yaml and not node.style and node.value in ("~", "null") else node.value
        if node.value == "none" and "none" in get_args(kind):
            return node.value
        if _is_null(node):
            return None
        return guess_type(node.value) if untyped else node.value


def guess_type(text: str) -> Any:
    """The arguments of users' classes have no schema, so their spelling decides."""
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else BOOLEANS.get(text.lower(), text)


def read_file(path: Path) -> Layer:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is over 1 MB. Is it a config? Data goes in data.source.")
    layer = Layer(path, is_resolved=RUN_CONFIG_HEADER.strip().encode() in content[:100])
    root = _compose(content, str(path))
    if isinstance(root, yaml.MappingNode):
        layer.add_entries((), root)
    elif root is not None and not _is_null(root):
        raise UserError(
            f"{path}:1: a config holds 'key: value' lines, with a space after the colon. "
            f"To train on a text file: mingpt new NAME --data {path}"
        )
    return layer


def read_mapping(values: Mapping[str, Any]) -> Layer:
    """A dict is read as the YAML file that says the same, so the same rules hold for it."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        if hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers
            return value.tolist()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        raise UserError(f"A config holds numbers, text, paths, lists and dicts, not {value!r}.")

    layer = Layer(None, label="config")
    text = json.dumps(values, default=plain, ensure_ascii=False)
    root = _compose(_NOT_IN_YAML.sub(lambda match: json.dumps(match[0])[1:-1], text), layer.label)
    assert isinstance(root, yaml.MappingNode)
    layer.add_entries((), root)
    return layer


def read_overrides(overrides: Sequence[str]) -> Layer:
    layer = Layer(None)
    for override in overrides:
        name, equals, text = override.removeprefix("--").partition("=")
        key = tuple(name.split("."))
        if not equals or key == ("extends",):
            hint = _nearest_key(tuple(name.replace("-", "_").split(".")))
            layer.problems.append(
                f"command line: '{override}' is not a KEY=VALUE, such as seed=1.{hint}"
            )
            break  # the next word may be this one's value
        kind = _type_of(key)
        takes_yaml = _section_in(kind) or kind is Any or get_origin(kind) in (list, tuple, dict)
        if get_origin(kind) is tuple and not text.startswith("["):
            text = f"[{text}]"
        is_yaml = takes_yaml and text.startswith(("[", "{"))
        if key in SOURCE_KEYS:  # a path or a glob can start with a bracket too
            is_yaml = text.startswith("[") and text.endswith("]") and not os.path.exists(text)
        node = _compose(text, name) if is_yaml else None
        layer.add(key, node or yaml.ScalarNode("", text), "command line")
    return layer


def _compose(content: bytes | str, where: str) -> yaml.Node | None:
    too_large = f"{where}: a config holds at most {MAX_VALUES:,} values, {MAX_DEPTH} levels deep."
    try:
        root = yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if "'\\t'" in str(error.problem):
            raise UserError(f"{where}:{line}: YAML does not allow a tab. Use spaces.") from error
        raise UserError(
            f"{where}:{line}: {error.problem}. Check the indentation, and put text that holds "
            "':', '#', '*', '{' or '\\' in 'single quotes'."
        ) from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise UserError(f"{where} is not plain text in UTF-8. Save it as UTF-8.") from error
    except RecursionError:
        raise UserError(too_large) from None

    level, count = [root] if root else [], 0
    for _ in range(MAX_DEPTH):
        below: list[yaml.Node] = []
        for node in level:
            if isinstance(node, yaml.MappingNode):
                below += [value for _, value in node.value]
            elif isinstance(node, yaml.SequenceNode):
                below += node.value
            if count + len(below) > MAX_VALUES:
                raise UserError(too_large)
        level, count = below, count + len(below)
    if level:
        raise UserError(too_large)
    return root


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and node.value in NULLS


def _section_in(kind: Any) -> type[Section] | None:
    """The section that a type stands for, also where it may be null."""
    options = () if get_origin(kind) is list else (kind, *get_args(kind))
    return next((t for t in options if isinstance(t, type) and issubclass(t, Section)), None)


def fields_of(section: type[Section]) -> dict[str, Any]:
    return {info.alias or name: info.annotation for name, info in section.model_fields.items()}


def _type_of(key: Key) -> Any:
    """The declared type at a key, or None if there is no such key."""
    if key == ("extends",):
        return str | None
    kind: Any = Config
    for name in key:
        if section := _section_in(kind):
            kind = fields_of(section).get(name)
        else:
            kind = Any if get_origin(kind) is dict else None
    return kind


def _nearest_key(key: Key) -> str:
    """Suggest a close spelling in the same section, or else the same name in another one."""
    sections = {name: _section_in(kind) for name, kind in fields_of(Config).items()}
    homes = {leaf: name for name, s in sections.items() if s for leaf in fields_of(s)}
    section = _section_in(_type_of(key[:-1]))
    siblings = [*fields_of(section), "extends"] if section else []
    if key[-1] in homes:
        return f" Did you mean '{homes[key[-1]]}.{key[-1]}'?"
    return did_you_mean(key[-1][:80], siblings) or did_you_mean(
        ".".join(key)[:80], [f"{home}.{leaf}" for leaf, home in homes.items()]
    )
