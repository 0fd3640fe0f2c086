"""Writing files so that a crash leaves the old one or the new one, and the user's cache folder."""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

PARTIAL_SUFFIX = ".partial"
WINDOWS_TRIES = 60  # it cannot replace a file while another process, such as `sample`, reads it


def cache_folder() -> Path:
    return Path(os.environ.get("MINGPT_CACHE_DIR") or platformdirs.user_cache_dir("mingpt"))


def digest(*values: object) -> str:
    """A short, stable name for values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a file to write, which takes the place of `path` once it is whole.

    A `durable` one is on the disk by then, so that it also survives a power cut.
    """
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        partial.touch()
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # safetensors makes its files private, whatever the umask
        if durable:
            flush_to_disk(partial)
        for tries_left in reversed(range(WINDOWS_TRIES if os.name == "nt" else 1)):
            try:
                partial.replace(path)
                break
            except PermissionError:
                if not tries_left:
                    raise
                time.sleep(0.5)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")
