"""A user's Python file with the files beside it that it imports, read once and run from memory."""

import ast
import hashlib
import site
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from mingpt.support.files import digest

ORIGIN_FILE = ".origin"  # in a run's copy, it names the folder that the files came from


@dataclass(frozen=True)
class Source:
    entry: Path
    files: dict[str, bytes]  # by their path from the entry's folder
    origin: Path  # `__file__` points here, so that a copy still finds the data beside the original

    @classmethod
    def read(cls, entry: Path) -> "Source":
        folder, files, waiting = entry.parent, {}, [entry.name]
        while waiting:
            name = waiting.pop()
            if name not in files and (folder / name).is_file():
                files[name] = (folder / name).read_bytes()
                waiting += _files_imported_by(name, files[name])
        marker = folder / ORIGIN_FILE
        return cls(entry, files, Path(marker.read_text("utf-8")) if marker.exists() else folder)

    @cached_property
    def label(self) -> str:
        """It changes whenever any of the files does."""
        hashes = {name: hashlib.sha256(code).hexdigest() for name, code in self.files.items()}
        return f"{self.entry.stem}-{digest(hashes)}"

    def run(self) -> ModuleType:
        """Import the entry file. It runs only once for as long as the files stay the same."""
        modules = {_module_name(file): file for file in self.files}
        packages = {".".join(n.split(".")[:i]) for n in modules for i in range(1, n.count(".") + 1)}
        modules = {name: f"{name.replace('.', '/')}/__init__.py" for name in packages} | modules
        if not _is_importable(self.entry.stem):
            del modules[self.entry.stem]
        if any(self._is_stale(name, file) for name, file in modules.items()):
            for name in modules:
                sys.modules.pop(name, None)
        unique_name = f"{self.label}-{digest(str(self.origin))}".replace(".", "_")
        for name, file in (modules | {unique_name: self.entry.name}).items():
            _IMPORTER.known[name] = self, file
        if _IMPORTER not in sys.meta_path:
            sys.meta_path.insert(0, _IMPORTER)
        if str(self.origin) not in sys.path:
            sys.path.append(str(self.origin))  # for imports whose names are computed
        return import_module(unique_name)

    def _is_stale(self, name: str, file: str) -> bool:
        """Whether Python holds another version of this module, from an earlier import."""
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec is None or file not in self.files:
            return False
        if spec.loader is _IMPORTER:
            source = spec.loader_state
            return (source.origin, source.files.get(file)) != (self.origin, self.files[file])
        with suppress(OSError):
            return Path(spec.origin or "").read_bytes() != self.files[file]
        return True


class _Importer:
    """Serves the modules of each Source to Python's `import`."""

    def __init__(self) -> None:
        self.known: dict[str, tuple[Source, str]] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.known:
            return None
        source, file = self.known[name]
        loader: Any = self
        spec = ModuleSpec(name, loader, origin=str(source.origin / file), loader_state=source)
        spec.has_location = True
        if file.endswith("/__init__.py"):
            spec.submodule_search_locations = [str((source.origin / file).parent)]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        source, file = self.known[module.__name__]
        code = compile(source.files.get(file, b""), source.entry.parent / file, "exec")
        exec(code, vars(module))


_IMPORTER = _Importer()


def _module_name(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _is_importable(name: str) -> bool:
    """A file beside the user's never hides the standard library or an installed package."""
    if name in sys.stdlib_module_names or name == "mingpt" or not name.isidentifier():
        return False
    return PathFinder.find_spec(name, site.getsitepackages()) is None


def _files_imported_by(file: str, code: bytes) -> Iterator[str]:
    """The paths at which its imports could lie, also those of imports inside functions."""
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except (SyntaxError, ValueError):
        return  # running the file will report this, with its line
    folder = PurePosixPath(file).parent.parts
    for node in nodes:
        if isinstance(node, ast.Import):
            targets = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = folder[: len(folder) - node.level + 1] if node.level else ()
            module = [*package, *(node.module.split(".") if node.module else ())]
            targets = [[*module, alias.name] for alias in node.names]
        else:
            continue
        for parts in (parts for parts in targets if _is_importable(parts[0])):
            for depth in range(1, len(parts) + 1):
                yield "/".join(parts[:depth]) + ".py"
                yield "/".join(parts[:depth]) + "/__init__.py"
