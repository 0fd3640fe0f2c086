"""A user's Python file with the files beside it that it imports, read once and run from memory."""

import ast
import builtins
import hashlib
import site
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from mingpt.support.files import digest
from mingpt.support.terminal import note

ORIGIN_FILE = ".origin"  # in a run's copy, it names the folder that the files came from
Files = dict[str, bytes]  # by their path from the folder of the file that the config names


@dataclass(frozen=True)
class Source:
    entry: Path
    files: Files
    origin: Path  # `__file__` points here, so that a copy still finds the data beside the original

    @classmethod
    def read(cls, entry: Path) -> "Source":
        marker = entry.with_name(ORIGIN_FILE)
        origin = Path(marker.read_text("utf-8")) if marker.exists() else entry.parent
        return cls(entry, _reachable([entry.name], _reader_of(entry.parent)), origin)

    @cached_property
    def label(self) -> str:
        """It changes whenever any of the files does."""
        return f"{self.entry.stem}-{_hash(self.files)}"

    def run(self) -> ModuleType:
        """Import the entry file. It runs only once for as long as the files stay the same."""
        if _IMPORTER not in sys.meta_path:
            sys.meta_path.insert(0, _IMPORTER)
        if str(self.origin) not in sys.path:
            sys.path.append(str(self.origin))  # for imports whose names are computed
        package = self._package_for(self.files)
        name = self.entry.stem.replace(".", "_")
        _IMPORTER.sources[package].files.setdefault(f"{name}.py", self.files[self.entry.name])
        return import_module(f"{package}.{name}")

    def _package_for(self, files: Files) -> str:
        """Each version of some files is a package of its own, so that two can be in use at once."""
        package = f"user_code_{digest(str(self.origin), _hash(files))}"
        _IMPORTER.sources.setdefault(package, Source(self.entry, dict(files), self.origin))
        return package

    def import_for_its_code(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        """What `import` does in these files: a neighbour comes from `files`, and not from disk."""
        top = name.partition(".")[0]
        package = None if level else self._packages.get(top)
        if package:
            module = builtins.__import__(f"{package}.{name}", fromlist=fromlist)
            return module if fromlist else sys.modules[f"{package}.{top}"]
        module = builtins.__import__(name, globals, locals, fromlist, level)
        if not level and top not in self._packages:
            _note_if_uncopied(getattr(sys.modules.get(top), "__file__", None))
        return module

    @cached_property
    def _packages(self) -> dict[str, str | None]:
        """For each neighbour, its package, or None if the user's program has this version."""
        packages: dict[str, str | None] = {}
        for top in filter(_is_importable, map(_top_name, self.files)):
            own = [file for file in self.files if _top_name(file) == top]
            files = _reachable(own, self.files.get)
            imported = Path(getattr(sys.modules.get(top), "__file__", None) or "")
            is_shared = any(imported == self.origin / file for file in own)
            is_shared = is_shared and files == _reachable(own, _reader_of(self.origin))
            packages[top] = None if is_shared else self._package_for(files)
        return packages


class _Importer:
    """Serves the packages of `Source._package_for` to Python's `import`."""

    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, *parts = name.split(".")
        if not (source := self.sources.get(package)):
            return None
        file = "/".join(parts) + ".py"
        is_package = file not in source.files
        if is_package:
            if parts and not any(f.startswith("/".join(parts) + "/") for f in source.files):
                return None
            file = "/".join([*parts, "__init__.py"]) if parts else ""
        loader: Any = self
        spec = ModuleSpec(name, loader, origin=str(source.origin / file), is_package=is_package)
        spec.has_location, spec.loader_state = True, (source, file)
        if is_package and parts:
            spec.submodule_search_locations = [str(source.origin.joinpath(*parts))]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        source, file = module.__spec__.loader_state
        module.__builtins__ = vars(builtins) | {"__import__": source.import_for_its_code}
        exec(compile(source.files.get(file, b""), source.entry.parent / file, "exec"), vars(module))


_IMPORTER = _Importer()


@cache
def _note_if_uncopied(file: str | None) -> None:
    installed = [sys.prefix, sys.base_prefix, site.getusersitepackages(), *site.getsitepackages()]
    installed.append(str(Path(__file__).parent.parent))
    if file and not any(Path(file).is_relative_to(folder) for folder in installed):
        note(f"A run keeps no copy of {file}, so an edit there changes old runs too.")


def _hash(files: Files) -> str:
    return digest({name: hashlib.sha256(code).hexdigest() for name, code in files.items()})


def _top_name(file: str) -> str:
    return file.partition("/")[0].removesuffix(".py")


def _reader_of(folder: Path) -> Callable[[str], bytes | None]:
    return lambda name: (folder / name).read_bytes() if (folder / name).is_file() else None


def _reachable(starts: Iterable[str], read: Callable[[str], bytes | None]) -> Files:
    """These files, those that they import, and so on."""
    files, waiting = {}, list(starts)
    while waiting:
        name = waiting.pop()
        if name not in files and (code := read(name)) is not None:
            files[name] = code
            waiting += _files_imported_by(name, code)
    return files


@cache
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
