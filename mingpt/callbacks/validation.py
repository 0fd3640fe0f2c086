"""Scoring `trainer.val_dataset`, and stopping when that no longer improves."""

import math
import time
from collections.abc import Callable
from typing import Any

from mingpt.config import TrainerConfig
from mingpt.data.batches import fixed_subset
from mingpt.data.tokenizers import Ids
from mingpt.errors import Diverged, Interrupted, UserError
from mingpt.evaluation import Score, score
from mingpt.hardware.devices import count_parameters
from mingpt.support.terminal import note, progress_bar
from mingpt.trainer import Callback, Trainer

GRACE_SECONDS = 1  # after a signal, an evaluation that is this quick still finishes
# The whole split is scored if it has at most this many examples for each one that was trained on.
MAX_SCORED_PER_TRAINED, MAX_SCORED_ON_A_BUDGET = 1.5, 0.1
CHEAP_PRODUCTS = 2e10  # so is one that takes only this many multiplications, about a second


class EvaluationPaused(Interrupted):
    """A signal has cut an evaluation short. A resumed run begins with that evaluation."""


def scores_whole_split(
    settings: TrainerConfig, parameters: int, examples: int, subset: int, trained: int
) -> bool:
    """Whether a run ends with `val_loss_full`. The last three arguments count examples."""
    tokens = settings.eval_tokens * examples / subset
    is_cheap = tokens * max(parameters, 1e5) <= CHEAP_PRODUCTS
    share = MAX_SCORED_PER_TRAINED if settings.minutes is None else MAX_SCORED_ON_A_BUDGET
    return subset < examples and (is_cheap or examples <= share * trained)


class Validation(Callback):
    """Logs `val_loss` on one fixed subset, and `val_loss_full` at the end if there is more."""

    whole_split: Score | None = None

    def on_start(self, trainer: Trainer) -> None:
        if trainer.val_dataset is None:
            raise UserError("Validation needs Trainer(..., val_dataset=...).")
        self.subset = fixed_subset(trainer.val_dataset, trainer.settings.eval_tokens)

    def on_measure(self, trainer: Trainer) -> None:
        if trainer.is_due(trainer.settings.eval_interval):
            trainer.log(val_loss=self._score(trainer, self.subset).loss)
            trainer.emit("on_eval_end")
            trainer.stopping.agree()

    def on_train_end(self, trainer: Trainer) -> None:
        examples = len(trainer.val_dataset)
        size = count_parameters(trainer.model)
        trained = trainer.batches.examples_before(trainer.step)
        if len(self.subset) == examples:
            return
        if not scores_whole_split(trainer.settings, size, examples, len(self.subset), trained):
            note("The whole validation split is large for so short a run. `mingpt eval` scores it.")
            return
        note("The run is saved. Scoring the whole validation split.")
        with progress_bar("Scoring", examples) as advance:
            self.whole_split = self._score(trainer, None, advance)
        trainer.log(val_loss_full=self.whole_split.loss)

    def _score(
        self,
        trainer: Trainer,
        indices: Ids | None,
        advance: Callable[[float], None] = lambda examples: None,
    ) -> Score:
        trainer.meter.require_finite()
        stopping, deadline = trainer.stopping, time.monotonic() + GRACE_SECONDS

        def should_stop() -> bool:
            return bool(stopping.received_signal or stopping.signal) and time.monotonic() > deadline

        result = score(
            trainer.model,
            trainer.val_dataset,
            trainer.runtime.for_scoring(),
            indices=indices,
            batch_size=trainer.settings.micro_batch_size,
            tokenizer=trainer.tokenizer,
            ranks=trainer.ranks,
            on_progress=advance,
            should_stop=should_stop,
        )
        if not result.is_complete:
            stopping.agree()
            raise EvaluationPaused("A signal has paused the run.", 128 + (stopping.signal or 0))
        if not math.isfinite(result.loss):
            raise Diverged(trainer.step)
        return result


class EarlyStopping(Callback):
    """Ends the run after `trainer.patience` evaluations in a row that are no better."""

    def __init__(self) -> None:
        self.best_loss = math.inf
        self.misses = 0

    def on_eval_end(self, trainer: Trainer) -> None:
        loss, patience = trainer.metrics["val_loss"], trainer.settings.patience
        self.misses = 0 if loss < self.best_loss else self.misses + 1
        self.best_loss = min(self.best_loss, loss)
        if patience and self.misses >= patience and not trainer.is_last_step:
            trainer.stop(f"val_loss has not improved in {patience} evaluations")
            self.misses = 0  # if the run is taken further, it gets its full patience again

    def state_dict(self) -> dict[str, Any]:
        return {"best_loss": self.best_loss, "misses": self.misses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_loss, self.misses = state["best_loss"], state["misses"]
