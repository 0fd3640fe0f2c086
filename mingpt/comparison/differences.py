"""The keys in which runs differ, and short names for runs, keys and values."""

import json
import os
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from mingpt.comparison.ranking import Group
from mingpt.config.data import as_list
from mingpt.config.presets import PRESETS
from mingpt.support.terminal import printable

MAX_VALUE_CHARACTERS = 28
_CONTENT_OF_PATH = {
    "data.source": "data.fingerprint",
    "data.val_source": "data.fingerprint",
    "model.init_from": "base",
}
# These tell runs apart only if no other key does.
_MINOR = ("model.vocab_size", "data.fingerprint", "base", "sample.")


def differing_keys(settings: Sequence[dict[str, Any]]) -> list[str]:
    first, *others = [each for each in settings if each] or [{}]
    return [key for key in first if key != "name" and any(o[key] != first[key] for o in others)]


def telling_keys(groups: Sequence[Group]) -> list[str]:
    """Those that differ, but not the ones that only follow from an `arch` or a `size` that does."""
    recipes = [group.recipe for group in groups if group.records[0].settings]
    keys = differing_keys(recipes)
    moved = [path for path, content in _CONTENT_OF_PATH.items() if content not in keys]
    keys = [key for key in keys if key not in moved or not recipes[0][_CONTENT_OF_PATH[key]]]
    for choice, presets in PRESETS.items():
        if f"model.{choice}" in keys:
            keys = [key for key in keys if not _follows(key, recipes, f"model.{choice}", presets)]
    keys.sort(key=lambda key: not key.endswith(("class", ".arch")))  # the largest choices first
    major = [key for key in keys if not key.startswith(_MINOR)]
    ranked = [group.recipe for group in groups if group.is_ranked]

    def kinds(keys: list[str]) -> int:
        return len({repr([recipe[key] for key in ("name", *keys)]) for recipe in ranked})

    return major if kinds(major) == kinds(keys) else keys


def _follows(
    key: str, recipes: list[dict[str, Any]], choice: str, presets: dict[str, dict[str, Any]]
) -> bool:
    field = key.removeprefix("model.")
    return all(presets.get(recipe[choice], {}).get(field, ...) == recipe[key] for recipe in recipes)


def short_key(key: str, among: Sequence[str]) -> str:
    if key in ("optimizer.name", "optimizer.class"):
        return key.removesuffix(".name")
    last = key.rpartition(".")[2]
    return last if sum(other.rpartition(".")[2] == last for other in among) == 1 else key


def short_values(key: str, groups: Sequence[Group]) -> list[str]:
    """One for each group. They are shortened unless that would make different ones look alike."""
    values = [group.recipe.get(key, "") for group in groups]
    if key in ("model.lora", "model.rope_scaling"):  # of a section, only what differs, or its start
        fields = differing_keys(values)
        values = [v and " ".join(f"{k}={v[k]}" for k in fields or [*v][:1]) for v in values]
    whole = [_spelled(key, value) for value in values]
    short = list(map(_shortened, values, whole))
    return short if len(set(short)) == len(set(whole)) else whole


def _spelled(key: str, value: Any) -> str:
    if key in _CONTENT_OF_PATH and value:
        value = ", ".join(path.removeprefix(os.getcwd() + os.sep) for path in as_list(value))
    if isinstance(value, dict) and "path" in value:
        arguments = ", ".join(f"{name}={given}" for name, given in value["args"].items())
        value = value["path"].removeprefix("code/") + f"({arguments})" * bool(arguments)
    if value is None or value == []:
        return "–"
    return one_line(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _shortened(value: Any, text: str) -> str:
    if isinstance(value, dict) and "path" in value:
        text = text.removeprefix(value["path"].removeprefix("code/").rpartition(":")[0] + ":")
    half = MAX_VALUE_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[: half - 1]}…{text[-half:]}"


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def folders_of(group: Group) -> str:
    """Such as runs/names/1-3,7."""
    folders = [record.run.folder for record in group.records]
    parent: Path = folders[0].parent
    if any(folder.parent != parent for folder in folders):
        return one_line(f"{folders[0]} and {len(folders) - 1} more")
    names = [folder.name for folder in folders]
    if all(name.isdecimal() and name == str(int(name)) for name in names):
        numbers = enumerate(sorted(map(int, names)))
        spans = [[n for _, n in span] for _, span in groupby(numbers, lambda p: p[1] - p[0])]
        names = [f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans]
    return one_line(str(parent / ",".join(names)))


def labels_of(groups: Sequence[Group]) -> list[str]:
    """Each group's name, with the keys that set it apart from others of that name."""
    labels = {}
    for name in {group.recipe.get("name") for group in groups}:
        namesakes = [group for group in groups if group.recipe.get("name") == name]
        keys = telling_keys(namesakes)
        columns = [[f"{short_key(k, keys)}={v}" for v in short_values(k, namesakes)] for k in keys]
        for group, *settings in zip(namesakes, *columns, strict=True):
            labels[id(group)] = " ".join([one_line(name or "unnamed"), *settings])
    return [labels[id(group)] for group in groups]
