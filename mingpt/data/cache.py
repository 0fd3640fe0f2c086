"""The user's cache of prepared data: folders named by a hash of all that went into them."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from mingpt.data.readers.text import kind_of
from mingpt.data.tokenizers import Ids
from mingpt.errors import RunFailed, UserError
from mingpt.support.files import PARTIAL_SUFFIX, cache_folder, digest, flush_to_disk, sha256

MIN_BYTES_TO_REMEMBER_HASH = 2**24


def cached(kind: str, key: str, build: Callable[[Path], object]) -> Path:
    """A cache folder that is either whole or absent. One process builds it while others wait."""
    folder = cache_folder() / kind / key
    if folder.is_dir():
        return folder
    partial = folder.with_suffix(PARTIAL_SUFFIX)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
                partial.mkdir()
                try:
                    build(partial)
                    for path in partial.iterdir():
                        flush_to_disk(path)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise RunFailed(
            f"Cannot write to the cache at {cache_folder()}: {error.strerror or error}. "
            "MINGPT_CACHE_DIR chooses another folder."
        ) from error
    return folder


def identify(files: list[Path]) -> Any:
    """The files' kinds and hashes. Those of a large source are kept until a file changes."""

    def hashes() -> list[list[str]]:
        try:
            return [[kind_of(path), sha256(path)] for path in files]
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error

    stats = [path.stat() for path in files]
    if sum(stat.st_size for stat in stats) < MIN_BYTES_TO_REMEMBER_HASH:
        return hashes()
    stamps = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in stats]
    key = digest([str(path.resolve()) for path in files], stamps)
    folder = cached("hashes", key, lambda folder: write_json(folder / "files.json", hashes()))
    return json.loads((folder / "files.json").read_bytes())


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value), encoding="ascii")


def mapped(path: Path, dtype: str) -> Ids:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)
