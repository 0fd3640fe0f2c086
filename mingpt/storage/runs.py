"""A run's folder, and what it holds."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from mingpt.errors import UserError
from mingpt.storage.step_log import StepLog, number_in
from mingpt.support.files import PARTIAL_SUFFIX, write_text
from mingpt.support.formats import RUN_CONFIG_HEADER
from mingpt.support.terminal import command_prefix, quote

METADATA_KEY = "mingpt"
ENDED = ("finished", "stopped")  # the other statuses are "unfinished" and "diverged"


@dataclass(frozen=True)
class Saved:
    """What a checkpoint's header says of its weights."""

    path: Path
    step: int
    val_loss: float | None
    data_fingerprint: str | None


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
    def metrics_log(self) -> StepLog:
        return StepLog(self.folder / "metrics.jsonl")

    @property
    def times_log(self) -> StepLog:
        """It is kept apart from the metrics, which repeat from run to run."""
        return StepLog(self.folder / "times.jsonl")

    def checkpoint(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def exists(self) -> bool:
        with suppress(OSError, ValueError), self.config_file.open("rb") as file:
            if RUN_CONFIG_HEADER.strip().encode() in file.readline(100):
                return True
        return any(os.path.exists(self.checkpoint(name)) for name in ("best", "last"))

    def saved(self, name: str) -> Saved | None:
        """None if that checkpoint is missing or damaged."""
        path = self.checkpoint(name)
        with (
            suppress(OSError, SafetensorError, ValueError, LookupError, TypeError),
            safe_open(path, "numpy") as file,
        ):
            text = file.metadata()[METADATA_KEY]
            start = text.rfind('"step": ')  # the tokenizer before it can take megabytes
            header = json.loads("{" + text[start:])
            loss = None if header["val_loss"] is None else float(header["val_loss"])
            return Saved(path, int(header["step"]), loss, header["data_fingerprint"])
        return None

    def best_weights(self) -> Saved | None:
        """What the run's name stands for: its best trained weights so far.

        These have the lowest validation loss, or are the latest if none have been evaluated.
        """
        trained = [s for name in ("best", "last") if (s := self.saved(name)) and s.step > 0]
        return min(
            trained, key=lambda s: math.inf if s.val_loss is None else s.val_loss, default=None
        )

    def model_file(self) -> Path | None:
        """The file of `best_weights`, or a damaged one that may have held them."""
        damaged = [n for n in ("best", "last") if self.checkpoint(n).exists() and not self.saved(n)]
        best = self.best_weights()
        if "best" in damaged or (damaged and not best):
            return self.checkpoint(damaged[0])
        return best.path if best else None

    def write_config(self, text: str) -> None:
        history = [f"# From step {c['step']} on, {describe(c)}\n" for c in self.changes()]
        write_text(self.config_file, "".join([RUN_CONFIG_HEADER, *history, text]))

    def notes(self) -> dict[str, Any]:
        """run.json, which docs/checkpoints.md describes."""
        with suppress(OSError, ValueError, AttributeError):
            notes = json.loads((self.folder / "run.json").read_bytes())
            return {key: value for key, value in notes.items() if value is not None}
        return {}

    def update_notes(self, **values: Any) -> None:
        write_text(self.folder / "run.json", json.dumps(self.notes() | values) + "\n")

    def note_whole_split(self, step: int, bits_per_byte: float) -> None:
        self.update_notes(whole_split={"step": step, "bits_per_byte": bits_per_byte})

    def changes(self) -> list[dict[str, Any]]:
        """Each key that was changed on resuming, in order: its step, key, old and new value."""
        return self.notes().get("changes", [])

    def metrics(self) -> list[dict[str, Any]]:
        return self.metrics_log.lines()

    def summary(self) -> dict[str, Any]:
        """The latest logged step, and the figures of the weights that the run's name stands for."""
        return self.summary_of(self.notes(), self.best_weights())

    def summary_of(self, notes: dict[str, Any], best: Saved | None) -> dict[str, Any]:
        final, timed = self.metrics_log.last(), self.times_log.last()
        loss = best.val_loss if best else None
        return {
            "run": str(self.folder),
            "status": notes.get("status", "unfinished"),
            "step": max(final.get("step", 0), timed.get("step", 0)),  # a pause is timed too
            "best_step": best.step if best else None,
            "best_val_loss": loss,
            "bits_per_byte": in_bits_per_byte(loss, notes),
            **{key: number_in(final, key) for key in ("train_loss", "val_loss", "val_loss_full")},
            "parameters": number_in(notes, "parameters") or (best and _count_weights(best.path)),
            "seconds": number_in(timed, "seconds"),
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
                if path.is_file():
                    path.unlink()


def in_bits_per_byte(val_loss: float | None, notes: dict[str, Any]) -> float | None:
    size = number_in(notes, "bytes_per_token")
    return None if val_loss is None or not size else val_loss / math.log(2) / size


def _count_weights(path: Path) -> int:
    with safe_open(path, "numpy") as file:
        names = [name for name in file.keys() if name.startswith("model/")]  # noqa: SIM118
        return sum(math.prod(file.get_slice(name).get_shape()) for name in names)


def describe(change: dict[str, Any]) -> str:
    old, new = (json.dumps(change[side]) for side in ("old", "new"))
    return f"{change['key']}: {old} -> {new}"
