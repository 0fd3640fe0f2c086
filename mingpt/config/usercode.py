"""The user's own classes and functions, which only a config can name."""

import inspect
import math
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, SupportsFloat

from mingpt.config.schema import Config
from mingpt.config.section import Component
from mingpt.config.source_files import Source
from mingpt.errors import UserError, did_you_mean

MODEL_KEYS = ("class_", "block_class", "attention_class")


def source_of(path: str) -> Source | None:
    """The files behind 'file.py:Name', or None for 'module:Name'."""
    file, _, name = path.rpartition(":")
    if not file.endswith(".py"):
        return None
    if not Path(file).is_file():
        raise UserError(f"There is no file {file}, where the config expects {name}.")
    return Source.read(Path(file).resolve())


def load(path: str) -> Any:
    place, _, name = path.rpartition(":")
    try:
        module = source.run() if (source := source_of(path)) else import_module(place)
    except ModuleNotFoundError as error:
        raise UserError(f"{path}: {error}. Install it, or check the spelling.") from error
    if not callable(getattr(module, name, None)):
        raise UserError(f"{place} has no '{name}'.{did_you_mean(name, vars(module))}")
    return getattr(module, name)


def load_schedule(path: str, max_iters: int) -> Callable[[int], float]:
    function = load(path)
    try:
        inspect.signature(function).bind(0, max_iters)
    except TypeError as error:
        raise UserError(f"{path} must take (step, max_iters): {error}.") from error

    def schedule(step: int) -> float:
        share = function(min(step, max_iters - 1), max_iters)
        if not isinstance(share, SupportsFloat) or not 0 <= float(share) < math.inf:
            raise UserError(f"{path} must return a number from 0 up. At step {step}: {share!r}")
        return float(share)

    return schedule


def takes(component: Component, parameter: str) -> bool:
    return parameter in inspect.signature(load(component.path)).parameters


def construct(component: Component, *first: Any, must_be: type = object, **offered: Any) -> Any:
    """Call the class with its `args`, and with those of `offered` that its constructor names."""
    cls = load(component.path)
    signature = inspect.signature(cls)
    arguments = {name: value for name, value in offered.items() if name in signature.parameters}
    arguments |= component.args
    try:
        signature.bind(*first, **arguments)
    except TypeError as error:
        raise UserError(f"{component.path}: {error}. Check its `args` in the config.") from error
    instance = cls(*first, **arguments)
    if not isinstance(instance, must_be):
        raise UserError(f"{component.path} must be a subclass of {must_be.__name__}.")
    return instance


def map_paths(config: Config, change: Callable[[str], str]) -> Config:
    """A copy in which each path of code, wherever it stands, has gone through `change`."""

    def changed(component: Component) -> Component:
        return component.model_copy(update={"path": change(component.path)})

    keys = [("data", "dataset"), ("optimizer", "class_"), *(("model", key) for key in MODEL_KEYS)]
    for section, key in keys:
        if component := getattr(getattr(config, section), key):
            config = config.with_values(section, **{key: changed(component)})
    if config.optimizer.has_own_schedule:
        config = config.with_values("optimizer", schedule=change(config.optimizer.schedule))
    return config.model_copy(update={"callbacks": list(map(changed, config.callbacks))})
