"""metrics.jsonl and times.jsonl, with a line for each step that logs anything."""

import math
import time

from mingpt.storage.runs import Run
from mingpt.storage.step_log import Line, number_in
from mingpt.support.files import flush_to_disk
from mingpt.trainer import Callback, Trainer


class MetricsFile(Callback):
    def __init__(self, run: Run) -> None:
        self.metrics, self.times = run.metrics_log, run.times_log

    def on_start(self, trainer: Trainer) -> None:
        self.metrics.keep_until(trainer.recorded_step)
        times = self.times.keep_until(trainer.recorded_step)
        spent = number_in(times[-1], "seconds") if times else None
        self.is_timed = spent is not None or trainer.step == 0  # or the time so far is not known
        self.started = time.monotonic() - (spent or 0)

    def on_record(self, trainer: Trainer) -> None:
        if trainer.metrics:
            self.metrics.append(_line(trainer))
        if self.is_timed and (trainer.metrics or trainer.stopping.signal):
            seconds = round(time.monotonic() - self.started, 3)
            self.times.append({"step": trainer.step, "seconds": seconds})

    def on_train_end(self, trainer: Trainer) -> None:
        """What the closing work has logged joins the last step's line."""
        lines = self.metrics.lines()
        final = lines.pop() if lines and lines[-1]["step"] == trainer.step else {}
        self.metrics.write([*lines, final | _line(trainer)])

    def flush(self) -> None:
        flush_to_disk(self.metrics.path)


def _line(trainer: Trainer) -> Line:
    values = {name: v if math.isfinite(v) else None for name, v in trainer.metrics.items()}
    return {"step": trainer.step} | values
