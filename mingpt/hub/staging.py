"""Writing a folder or a file that appears whole or not at all, even if the process is killed."""

import os
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from mingpt.errors import UserError
from mingpt.support.files import PARTIAL_SUFFIX, cache_folder, flush_to_disk

_PREFIX = ".mingpt-export-"


@contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """Yield a folder to fill, which then takes the place of the absent or empty `folder`."""
    target = folder.resolve()
    _remove_leftovers(target)
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{folder} is not an empty folder. Choose another, or delete it first.")
    # Some folders cannot be replaced, and a shell would be left standing in a deleted one.
    must_stay = target.exists() and (
        target == Path.cwd() or os.path.ismount(target) or not os.access(target.parent, os.W_OK)
    )
    with _staging_folder(target if must_stay else target.parent) as staged:
        yield staged
        for path in staged.iterdir():
            flush_to_disk(path)
        if must_stay:  # config.json goes last, since it is what marks a model's folder
            for path in sorted(staged.iterdir(), key=lambda path: path.name == "config.json"):
                path.rename(target / path.name)
        else:
            if target.exists():
                shutil.copymode(target, staged)
                target.rmdir()
            staged.rename(target)


@contextmanager
def whole_file(file: Path) -> Iterator[Path]:
    """Yield a file to write, which then takes the place of the absent `file`."""
    if file.exists():
        raise UserError(f"{file} exists already. Choose another name, or delete it first.")
    with _staging_folder(file.absolute().parent) as staged:
        yield staged / file.name
        flush_to_disk(staged / file.name)
        (staged / file.name).rename(file)


@contextmanager
def _staging_folder(place: Path) -> Iterator[Path]:
    """A new folder on the same disk as `place`. Whatever is left in it is deleted afterwards."""
    out_of_sight = cache_folder() / "exports"
    _remove_leftovers(place)
    _remove_leftovers(out_of_sight)
    place.mkdir(parents=True, exist_ok=True)
    staged = place / f"{_PREFIX}{threading.get_native_id()}-{os.getpid()}{PARTIAL_SUFFIX}"
    with _unwinding_on_sigterm():
        try:
            staged.mkdir()
            # If the cache is on the same disk, what `kill -9` leaves behind lies there instead.
            with suppress(OSError):
                out_of_sight.mkdir(parents=True, exist_ok=True)
                staged = staged.rename(out_of_sight / staged.name)
            yield staged
        finally:
            shutil.rmtree(staged, ignore_errors=True)


def _remove_leftovers(place: Path) -> None:
    with suppress(OSError):
        for leftover in place.glob(f"{_PREFIX}*{PARTIAL_SUFFIX}"):
            process = leftover.stem.rpartition("-")[2]
            if process.isdecimal() and not psutil.pid_exists(int(process)):
                shutil.rmtree(leftover)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """By default SIGTERM ends Python on the spot, without running any `finally`."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def unwind(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
