"""What a run keeps in its folder: metrics.jsonl and the checkpoints."""

import json
import math
from dataclasses import replace

from mingpt.errors import Diverged
from mingpt.hardware.devices import all_finite
from mingpt.storage import checkpoint
from mingpt.storage.checkpoint import Checkpoint
from mingpt.storage.runs import Run
from mingpt.support.files import write_text
from mingpt.trainer import Callback, Trainer


class MetricsFile(Callback):
    def __init__(self, run: Run) -> None:
        self.run = run

    def on_start(self, trainer: Trainer) -> None:
        """Forget the steps after the checkpoint, which are about to be trained again."""
        kept = [line for line in self.run.metrics() if line["step"] < trainer.first_new_step]
        write_text(self.run.metrics_file, "".join(json.dumps(line) + "\n" for line in kept))

    def on_record(self, trainer: Trainer) -> None:
        if trainer.metrics:
            values = {k: v if math.isfinite(v) else None for k, v in trainer.metrics.items()}
            with self.run.metrics_file.open("a", encoding="utf-8", newline="\n") as file:
                file.write(json.dumps({"step": trainer.step} | values) + "\n")


class Saving(Callback):
    """Writes `best`, `last` and the snapshots. `template` holds what they all have in common."""

    def __init__(self, run: Run, template: Checkpoint) -> None:
        self.run, self.template = run, template
        self.best_loss = math.inf

    def on_start(self, trainer: Trainer) -> None:
        checkpoint.pack(trainer.state_dict(), "trainer", {})  # fail now if a state cannot be saved
        count, steps = trainer.settings.snapshots, trainer.settings.max_iters
        self.snapshot_steps = {math.ceil(steps * number / count) for number in range(1, count + 1)}
        best = self.run.checkpoint("best")
        # After a crash `best` can be newer than `last`, so the file says what there is to beat.
        earlier = (
            checkpoint.read(best).val_loss if trainer.ranks.is_first and best.exists() else None
        )
        agreed = trainer.ranks.agree(earlier)
        self.best_loss = math.inf if agreed is None else agreed

    def on_record(self, trainer: Trainer) -> None:
        if trainer.metrics.get("val_loss", math.inf) < self.best_loss:
            self.best_loss = trainer.metrics["val_loss"]
            self._save(trainer, "best")
        if trainer.step in self.snapshot_steps:
            self._save(trainer, f"step-{trainer.step}")
        if trainer.will_save:
            self._save(trainer, "last")

    def _save(self, trainer: Trainer, name: str) -> None:
        trainer.require_finite()
        if not all_finite(trainer.model.parameters()):
            raise Diverged(trainer.step)
        if trainer.ranks.is_first:
            content = replace(
                self.template,
                weights=checkpoint.weights_of(trainer.model),
                step=trainer.step,
                val_loss=trainer.metrics.get("val_loss"),
                trainer_state=trainer.state_dict() if name == "last" else None,
            )
            checkpoint.save(content, self.run.checkpoint(name))
