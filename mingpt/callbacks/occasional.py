"""Optional work, which may take only a small share of a run's time and never ends the run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from mingpt.support.terminal import note
from mingpt.trainer import Trainer


class Occasional:
    """With an `interval`, every so many steps (0: never). Without, at affordable evaluations."""

    def __init__(self, interval: int | None, share: float, expected_seconds: float) -> None:
        self.interval, self.share, self.expected_seconds = interval, share, expected_seconds
        self.started = time.monotonic()
        self.spent = 0.0

    def is_due(self, trainer: Trainer, step: int) -> bool:
        is_last = step >= trainer.settings.max_iters or trainer.is_last_step
        if self.interval is not None:
            return self.interval > 0 and (step % self.interval == 0 or is_last)
        budget = self.share * (time.monotonic() - self.started)
        is_affordable = self.spent + self.expected_seconds <= budget
        return is_affordable and (step % trainer.settings.eval_interval == 0 or is_last)

    @contextmanager
    def doing(self, what: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        except OSError:
            raise  # a full disk concerns the whole run
        except Exception as error:
            note(f"The run goes on without {what}, after {type(error).__name__}: {error}")
            self.interval = 0
        self.expected_seconds = time.monotonic() - started
        self.spent += self.expected_seconds
