"""The user's own classes, which only a config file can name."""

import importlib.util
import inspect
import sys
from pathlib import Path
from typing import Any

from mingpt.config import Component
from mingpt.errors import UserError, did_you_mean
from mingpt.support.files import digest, sha256


def load_class(component: Component) -> Any:
    file, _, name = component.path.rpartition(":")
    path = Path(file).resolve()
    if not path.is_file():
        raise UserError(f"There is no file {file}, where the config expects the class {name}.")
    module_name = f"{path.stem}_{digest(str(path), sha256(path))}".replace(".", "_")
    if module_name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # so that it can import the files beside it
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec and spec.loader
        sys.modules[module_name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[module_name])
        except BaseException:
            del sys.modules[module_name]
            raise
    members = vars(sys.modules[module_name])
    if not callable(members.get(name)):
        raise UserError(f"{file} has no class {name}.{did_you_mean(name, members)}")
    return members[name]


def takes(component: Component, parameter: str) -> bool:
    return parameter in inspect.signature(load_class(component)).parameters


def construct(component: Component, **offered: Any) -> Any:
    """Call the class with its `args`, and with those of `offered` that its constructor names."""
    cls = load_class(component)
    arguments = {name: value for name, value in offered.items() if takes(component, name)}
    arguments |= component.args
    try:
        inspect.signature(cls).bind(**arguments)
    except TypeError as error:
        raise UserError(f"{component.path}: {error}. Check its `args` in the config.") from error
    return cls(**arguments)
