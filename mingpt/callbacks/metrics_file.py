"""metrics.jsonl, with one line for each step that logs anything."""

import json
import math
from typing import Any

from mingpt.storage.runs import Run
from mingpt.support.files import flush_to_disk
from mingpt.trainer import Callback, Trainer


class MetricsFile(Callback):
    def __init__(self, run: Run) -> None:
        self.run = run

    def on_start(self, trainer: Trainer) -> None:
        """Forget the steps after the checkpoint, which are about to be trained again."""
        lines = self.run.metrics()
        self.run.write_metrics([line for line in lines if line["step"] <= trainer.recorded_step])

    def on_record(self, trainer: Trainer) -> None:
        if trainer.metrics:
            with self.run.metrics_file.open("a", encoding="utf-8", newline="\n") as file:
                file.write(json.dumps(_line(trainer)) + "\n")

    def on_train_end(self, trainer: Trainer) -> None:
        """What the closing work has logged joins the last step's line."""
        lines = self.run.metrics()
        final = lines.pop() if lines and lines[-1]["step"] == trainer.step else {}
        self.run.write_metrics([*lines, final | _line(trainer)])

    def flush(self) -> None:
        flush_to_disk(self.run.metrics_file)


def _line(trainer: Trainer) -> dict[str, Any]:
    values = {name: v if math.isfinite(v) else None for name, v in trainer.metrics.items()}
    return {"step": trainer.step} | values
