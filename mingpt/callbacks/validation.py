"""Scoring `trainer.val_dataset`, and stopping when that no longer improves."""

import math
from typing import Any

from mingpt.data.tokenizers import Ids
from mingpt.errors import Diverged, UserError
from mingpt.scoring import fixed_subset, score
from mingpt.trainer import Callback, Trainer


class Evaluation(Callback):
    """Logs `val_loss` on one fixed subset, and `val_loss_full` at the end if there is more."""

    bytes_per_token = 0.0  # of the validation text: it turns a loss into bits per byte

    def on_start(self, trainer: Trainer) -> None:
        if trainer.val_dataset is None:
            raise UserError("Evaluation needs Trainer(..., val_dataset=...).")
        self.subset = fixed_subset(trainer.val_dataset, trainer.settings.eval_tokens)

    def on_measure(self, trainer: Trainer) -> None:
        if trainer.is_due(trainer.settings.eval_interval):
            trainer.end_evaluation(val_loss=self._loss(trainer, self.subset))
        if trainer.is_last_step and len(self.subset) < len(trainer.val_dataset):
            trainer.log(val_loss_full=self._loss(trainer, None))

    def _loss(self, trainer: Trainer, indices: Ids | None) -> float:
        trainer.require_finite()
        result = score(
            trainer.model,
            trainer.val_dataset,
            trainer.runtime.for_scoring(),
            indices=indices,
            batch_size=trainer.settings.micro_batch_size,
            tokenizer=trainer.tokenizer,
            ranks=trainer.ranks,
        )
        loss, self.bytes_per_token = result.loss, result.bytes / max(1, result.tokens)
        if not math.isfinite(loss):
            raise Diverged(trainer.step)
        return loss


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
