"""Run folders: making one, finding one, and what it holds."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mingpt.errors import UserError
from mingpt.support.files import PARTIAL_SUFFIX, write_text
from mingpt.support.formats import RUN_CONFIG_HEADER
from mingpt.support.terminal import command_prefix, note, quote

RUNS = Path("runs")


@dataclass(frozen=True)
class Run:
    folder: Path

    def __fspath__(self) -> str:
        return str(self.folder)

    def __str__(self) -> str:
        return str(self.folder)

    @property
    def quoted(self) -> str:
        return quote(self.folder.as_posix())

    @property
    def resume_command(self) -> str:
        return f"{command_prefix()}mingpt resume {self.quoted}"

    @property
    def config_file(self) -> Path:
        return self.folder / "config.yaml"

    @property
    def metrics_file(self) -> Path:
        return self.folder / "metrics.jsonl"

    def checkpoint(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def model_file(self) -> Path | None:
        return next((path for n in ("best", "last") if (path := self.checkpoint(n)).exists()), None)

    def exists(self) -> bool:
        with suppress(OSError, ValueError), self.config_file.open("rb") as file:
            if RUN_CONFIG_HEADER.strip().encode() in file.readline(100):
                return True
        return os.path.isdir(self.folder) and self.model_file() is not None

    def write_config(self, text: str) -> None:
        write_text(self.config_file, RUN_CONFIG_HEADER + text)

    def notes(self) -> dict[str, Any]:
        """`status`, and the `tag` by which a sweep or a torchrun launch knows its own run."""
        with suppress(OSError, ValueError):
            return json.loads((self.folder / "run.json").read_bytes())
        return {}

    def update_notes(self, **values: Any) -> None:
        write_text(self.folder / "run.json", json.dumps(self.notes() | values) + "\n")

    def metrics(self) -> list[dict[str, Any]]:
        lines = []
        with suppress(FileNotFoundError, ValueError), self.metrics_file.open("rb") as file:
            for line in file:  # after a crash, the last one may be torn
                lines.append(json.loads(line))
        return lines

    def summary(self) -> dict[str, Any]:
        metrics = self.metrics()
        final = metrics[-1] if metrics else {}
        losses = [line["val_loss"] for line in metrics if "val_loss" in line]
        notes, best = self.notes(), min(losses, default=None)
        nats_per_bit_per_byte = math.log(2) * notes.get("bytes_per_token", 0)
        return {
            "run": str(self.folder),
            "status": notes.get("status", "unfinished"),
            "step": final.get("step", 0),
            "best_val_loss": best,
            "bits_per_byte": best / nats_per_bit_per_byte
            if best and nats_per_bit_per_byte
            else None,
            **{key: final.get(key) for key in ("train_loss", "val_loss", "val_loss_full")},
        }

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer. The system frees the lock however this process ends."""
        lock = FileLock(self.folder / ".lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise UserError(
                f"Another process is training in {self}. Once it has stopped: {self.resume_command}"
            ) from None
        try:
            yield
        finally:
            lock.release()

    def remove_leftovers(self) -> None:
        """Delete the temporary files of a save that was killed, ours and safetensors'."""
        for pattern in (f".*{PARTIAL_SUFFIX}", ".tmp??????"):
            for path in self.folder.rglob(pattern):
                path.unlink()


def require_unused(folder: Path) -> None:
    run = Run(folder)
    if run.exists():
        raise UserError(
            f"{folder} already holds a run. Choose another out_dir, or carry on with: "
            f"{run.resume_command}"
        )
    if folder.exists() and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise UserError(f"{folder} is not an empty folder. Choose another out_dir.")


def make_folder(name: str, out_dir: str | None) -> Run:
    try:
        if out_dir:
            Path(out_dir).expanduser().mkdir(parents=True, exist_ok=True)
            return Run(Path(out_dir).expanduser())
        (RUNS / name).mkdir(parents=True, exist_ok=True)
        taken = [int(path.name) for path in (RUNS / name).iterdir() if path.name.isdecimal()]
        for number in count(max(taken, default=0) + 1):
            with suppress(FileExistsError):  # another process was quicker
                (RUNS / name / str(number)).mkdir()
                break
        return Run(RUNS / name / str(number))
    except OSError as error:
        raise UserError(f"Cannot make the run's folder: {error}. Set out_dir.") from error


def runs_under(folder: Path = RUNS) -> list[Run]:
    """The runs in or below a folder, by when they were started or resumed, oldest first."""
    runs = [Run(path.parent) for path in folder.glob("**/config.yaml")]
    runs = [run for run in runs if run.exists()]
    return sorted(runs, key=lambda run: (run.config_file.stat().st_mtime_ns, str(run)))


def find_run(path: str | os.PathLike[str] | None, with_model: bool = False) -> Run:
    """A run folder, the newest run of an experiment folder, or with None the newest of all."""
    folder = RUNS if path is None else Path(path).expanduser()
    if folder.name == "last.safetensors":
        folder = folder.parent
    elif Run(folder).config_file.exists() and not Run(folder).exists():
        folder = RUNS / folder.resolve().name  # a project's runs
    if Run(folder).exists() and (Run(folder).model_file() or not with_model):
        return Run(folder)
    runs = [run for run in runs_under(folder) if run.model_file() or not with_model]
    if not runs:
        what = "run with a checkpoint" if with_model else "run"
        raise UserError(f"There is no {what} in {folder}. `mingpt train` makes one.")
    note(f"Using the newest run, {runs[-1]}")
    return runs[-1]
