"""Small copies of the weights through a run, so that `explain` can show the model learning."""

import math

from mingpt.hardware.devices import all_finite
from mingpt.storage import history
from mingpt.storage.checkpoint import weights_of
from mingpt.storage.runs import Run
from mingpt.trainer import Callback, Trainer

MIN_COPIES, MAX_COPIES = 5, 24  # a model that leaves room for fewer keeps none
STEPS_PER_COPY = 8  # on average, at least. Writing one takes less time than a step.


class HistoryKeeper(Callback):
    """Which steps it keeps depends on the run's length alone, so resuming changes nothing."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def on_start(self, trainer: Trainer) -> None:
        for step, path in history.copies(self.run).items():
            if step > trainer.recorded_step:  # it is about to be trained again
                path.unlink()
        steps, size = trainer.settings.max_iters, history.size_of_copy(weights_of(trainer.model))
        self.capacity = int(min(1e6 * trainer.settings.history_mb / size, MAX_COPIES))
        gaps = min(self.capacity, max(MIN_COPIES, steps // STEPS_PER_COPY)) - 1
        # A model changes fastest at first, so the gaps grow.
        self.steps = {math.ceil(steps * n**2 / max(1, gaps) ** 2) for n in range(gaps + 1)}

    def on_record(self, trainer: Trainer) -> None:
        is_due = trainer.step in self.steps or trainer.is_last_step
        if is_due and self.capacity >= MIN_COPIES and all_finite(trainer.model.parameters()):
            history.write_copy(self.run, trainer.step, weights_of(trainer.model))
            self._thin_out()

    def _thin_out(self) -> None:
        """A run that was made longer drops the copies that lie closest to their neighbours."""
        copies = history.copies(self.run)
        while len(copies) > self.capacity:
            steps = list(copies)
            neighbours = zip(steps, steps[1:], steps[2:], strict=False)
            _, closest = min((after**0.5 - before**0.5, step) for before, step, after in neighbours)
            copies.pop(closest).unlink()
