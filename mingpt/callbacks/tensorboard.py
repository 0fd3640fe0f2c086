"""Curves, samples, the config and the first batch's shapes, for TensorBoard."""

import math
import os
import textwrap
import threading
from collections import Counter
from pathlib import Path
from typing import Any

from mingpt.config import dump_config
from mingpt.evaluation import perplexity
from mingpt.hardware.runtime import evaluating
from mingpt.inspection.recorder import Recorder
from mingpt.inspection.report import tree
from mingpt.storage.runs import Run
from mingpt.support.terminal import printable
from mingpt.trainer import Callback, Trainer

MAX_SHAPE_TABLES = 2


class TensorBoard(Callback):
    """Validation is a run of its own, `val`, with the same tags, so that both share one chart.

    Charts are listed alphabetically, and the tags are named so that `loss` comes first.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.writers: dict[str, Any] = {}
        self.best_loss = math.inf
        self.written: dict[str, float] = {}  # the metrics of the latest step
        self._excepthook = threading.excepthook

    def on_start(self, trainer: Trainer) -> None:
        if not trainer.ranks.is_first:
            return
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb
        from torch.utils.tensorboard import SummaryWriter

        best = Run(self.folder).best_weights()
        self.best_loss = math.inf if best is None or best.val_loss is None else best.val_loss
        self._excepthook, threading.excepthook = threading.excepthook, self._on_thread_error
        first_step = trainer.recorded_step + 1  # readers hide older files' points from here on
        for side, folder in {"train": self.folder, "val": self.folder / "val"}.items():
            # An absolute path is never taken for the address of a storage service.
            self.writers[side] = SummaryWriter(folder.absolute(), purge_step=first_step)
        self.add_text("config", dump_config(trainer.config), first_step)
        values = trainer.config.flat().items()
        hparams = {k: v if isinstance(v, int | float | str) else str(v) for k, v in values}
        # `add_hparams` would open a second event file, and readers follow only the newest.
        summary = hparams_pb(hparams, trial_id=str(self.folder))
        self.writers["train"].file_writer.add_summary(summary, first_step)
        if first_step == 0:
            self.add_text("shapes", _shapes_of_first_batch(trainer), 0)

    def on_record(self, trainer: Trainer) -> None:
        self._add_scalars(trainer, trainer.metrics)

    def on_train_end(self, trainer: Trainer) -> None:
        self._add_scalars(
            trainer, {k: v for k, v in trainer.metrics.items() if k not in self.written}
        )

    def _add_scalars(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        self.written = dict(trainer.metrics)
        points: list[tuple[str, str, float]] = []
        for name, value in metrics.items():
            if name in ("train_loss", "val_loss"):
                side = name.removesuffix("_loss")
                points += [
                    (side, "loss", value),
                    (side, "perplexity", min(perplexity(value), 1e30)),
                ]
            elif name == "grad_norm":
                clipped = min(value, trainer.settings.grad_norm_clip or math.inf)
                points.append(("train", "optimizer/grad_norm_before_clip", value))
                points.append(("train", "optimizer/grad_norm_after_clip", clipped))
            else:
                points.append(("train", name, value))
        if "val_loss" in metrics and trainer.step > 0:
            self.best_loss = min(self.best_loss, metrics["val_loss"])
            points.append(("train", "loss/best_val", self.best_loss))
        for side, tag, value in points if self.writers else ():
            self.writers[side].add_scalar(tag, value, trainer.step)

    def add_text(self, tag: str, text: str, step: int) -> None:
        # TensorBoard renders Markdown, in which only an indented block is left as it is.
        block = textwrap.indent(printable(text), "    ", predicate=lambda line: True)
        self.writers["train"].add_text(tag, block, step)

    def show_sample(self, step: int, text: str) -> None:
        self.add_text("samples", text, step)

    def flush(self) -> None:
        for writer in self.writers.values():
            writer.flush()

    def on_finish(self, trainer: Trainer) -> None:
        try:
            self.flush()
        finally:
            while self.writers:  # unlike `SummaryWriter.close`, this ends the thread after an error
                self.writers.popitem()[1].file_writer.close()
            if threading.excepthook == self._on_thread_error:
                threading.excepthook = self._excepthook

    def _on_thread_error(self, failure: threading.ExceptHookArgs) -> None:
        """If a writer's thread fails, our next call raises its error, so it needs no traceback."""
        if not type(failure.thread).__module__.startswith("tensorboard."):
            self._excepthook(failure)


def _shapes_of_first_batch(trainer: Trainer) -> str:
    """A batch that runs in parts has a table for each shape of part, the largest first."""
    batch, runtime, ranks = trainer.batches[0], trainer.runtime, trainer.ranks.count
    size = trainer.settings.micro_batch_size
    parts = [part for rank in range(ranks) for part in batch.parts(size, rank, ranks)]
    counts = Counter(part.x.shape for part in parts)
    examples = sorted({part.x.shape: part for part in parts}.values(), key=lambda p: -p.x.numel())
    sections = [f"The first batch: x is {list(batch.x.shape)}, and y is {list(batch.y.shape)}."]
    if len(parts) > 1:
        shapes = ", ".join(f"{counts[part.x.shape]} of {list(part.x.shape)}" for part in examples)
        sections[0] += f"\nIt runs as {len(parts)} micro-batches, whose gradients add up: {shapes}."
    for part in examples[:MAX_SHAPE_TABLES]:
        recorder = Recorder(trainer.model, trainer.config.model, runtime)
        with evaluating(trainer.model), runtime.autocast(), recorder.watching(forms_weights=False):
            trainer.model(runtime.to_device(part.x), runtime.to_device(part.y))
        sections.append(tree(recorder.rows, unfolded=True, with_times=False))
    return "\n\n".join(sections)
