"""The training loop. It knows nothing of GPT: all that is not a step happens in callbacks."""

import time
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mingpt.config import Config
from mingpt.data.batches import Batch, batch_indices, collate, derive_seed
from mingpt.data.tokenizers import Tokenizer
from mingpt.errors import Diverged, UserError, did_you_mean
from mingpt.hardware import devices, memory
from mingpt.hardware.ranks import Ranks
from mingpt.hardware.runtime import Runtime
from mingpt.optim import Optimizer, learning_rate_factor, peak_learning_rate

MEMORY_ADVICE = "Lower trainer.micro_batch_size: the batch then runs in parts, to the same result."


class Callback:
    """Override any of these. They run on every rank, in the order of the trainer's list."""

    def __init_subclass__(cls) -> None:
        events = [name for name in vars(Callback) if name.startswith("on_")]
        for name, member in vars(cls).items():
            if name.startswith("on_") and callable(member) and name not in events:
                raise UserError(
                    f"{cls.__name__}.{name} would never be called.{did_you_mean(name, events)} "
                    f"The events are {', '.join(events)}."
                )

    def on_start(self, trainer: "Trainer") -> None:
        """Before the first step, also of a resumed run."""

    def on_before_step(self, trainer: "Trainer") -> None:
        """The gradients are summed and clipped, and the weights are about to move."""

    def on_step_end(self, trainer: "Trainer") -> None:
        """The weights have moved, and `trainer.step` counts this step."""

    def on_measure(self, trainer: "Trainer") -> None:
        """At step 0 and after each step, once it is known whether that was the last."""

    def on_eval_end(self, trainer: "Trainer") -> None:
        """`trainer.metrics` holds a new `val_loss`."""

    def on_record(self, trainer: "Trainer") -> None:
        """`trainer.metrics` is complete for this step: the moment to write logs and files."""

    def on_finish(self, trainer: "Trainer") -> None:
        """The run is over, however it ended."""

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run must get back: numbers, text, tensors, and lists or dicts of them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called before `on_start` when a run resumes."""


class Trainer:
    """Trains a module whose `forward(x, y)` returns (logits, loss) on a Dataset of (x, y)."""

    def __init__(
        self,
        model: nn.Module,
        dataset: Any,
        config: Config | Mapping[str, Any],
        callbacks: Iterable[Callback] = (),
        val_dataset: Any = None,  # these two are only kept for the callbacks
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self.config = Config.model_validate(config)
        self.settings = settings = self.config.trainer
        device = devices.choose_device(settings.device)
        size = devices.count_parameters(model)
        precision = devices.choose_precision(settings.precision, device, size)
        self.runtime = Runtime(device, precision)
        self.ranks = Ranks(device)
        if not len(dataset):
            raise UserError("The training dataset is empty.")
        if settings.batch_size < self.ranks.count:
            raise UserError(f"trainer.batch_size must be at least the {self.ranks.count} ranks.")

        self.model = model.to(device)
        self.dataset, self.val_dataset, self.tokenizer = dataset, val_dataset, tokenizer
        self.callbacks = list(callbacks)
        muon_dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        self.optimizer = Optimizer(model, self.config.optimizer, muon_dtype)
        self.peak_rate = peak_learning_rate(model, self.config)
        # float16 has a narrow range: the loss is scaled up so that small gradients survive.
        self.scaler = torch.amp.GradScaler(device.type, enabled=precision == "float16")
        if settings.activation_checkpointing:
            recompute_blocks_in_backward(model)
        self._wrapped: Any = self.ranks.wrap(model)
        if settings.compile:
            self._wrapped = torch.compile(self._wrapped)

        self.step = 0  # finished optimiser steps
        self.learning_rate = 0.0
        self.first_new_step = 0  # the first that this process logs: after a resume, not 0
        self.metrics: dict[str, float] = {}  # what is logged for this step
        self.stop_reason: str | None = None
        self.interrupted_by: int | None = None  # a signal's number
        # These stay on the device, since reading one makes the host wait for it.
        self.loss = self.grad_norm = torch.zeros((), device=device)  # of the latest step
        self._loss_sum = torch.zeros((), device=device)  # since the last logged step
        self._first_bad_step = torch.zeros((), dtype=torch.int64, device=device)
        self._last_logged_step = 0
        self._asked_to_stop: str | None = None
        self._signal: int | None = None
        self._tokens, self._seconds = 0, 0.0

    @property
    def is_last_step(self) -> bool:
        return self.step >= self.settings.max_iters or self.stop_reason is not None

    @property
    def will_save(self) -> bool:
        """Whether `last` is due at this step."""
        is_due = self.step > 0 and self.is_due(self.settings.checkpoint_interval)
        return is_due or self.interrupted_by is not None

    def is_due(self, interval: int) -> bool:
        return self.step % interval == 0 or self.is_last_step

    def log(self, **values: float) -> None:
        """Add values to this step's line in metrics.jsonl and to TensorBoard."""
        self.metrics |= {name: float(value) for name, value in values.items()}

    def stop(self, reason: str = "a callback asked to") -> None:
        """End the run with this step (from `on_record`, the next), evaluated and saved as usual."""
        self._asked_to_stop = reason

    def emit(self, event: str) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(self)

    def run(self) -> "Trainer":
        try:
            with memory.explaining_out_of_memory(MEMORY_ADVICE):
                self.emit("on_start")
                if self.step == self.first_new_step == 0:
                    self._log_first_loss()
                    self._close_step()
                while not self.is_last_step and self.interrupted_by is None:
                    self.train_step()
                    self.emit("on_step_end")
                    self._close_step()
        finally:
            self.emit("on_finish")
        return self

    def train_step(self) -> None:
        started = time.perf_counter()
        self.metrics = {}
        self.model.train()
        factor = learning_rate_factor(self.step, self.config.optimizer, self.settings.max_iters)
        self.learning_rate = self.peak_rate * factor
        self.optimizer.set_learning_rate(self.learning_rate)
        self.optimizer.zero_grad()

        batch = self.batch_for(self.step)
        self.loss = self._accumulate(batch, self._wrapped)
        self.scaler.unscale_(self.optimizer)  # type: ignore[arg-type]
        self.grad_norm = self._clip_gradients()
        self.emit("on_before_step")
        self.scaler.step(self.optimizer)  # type: ignore[arg-type]
        self.scaler.update()
        self.step += 1

        # The scaler overflows gradients now and then on purpose, and skips those steps.
        watched = self.loss if self.scaler.is_enabled() else self.loss + self.grad_norm
        self._first_bad_step += (~watched.isfinite() & (self._first_bad_step == 0)) * self.step
        self._loss_sum += self.loss
        self._tokens += batch.token_count
        if self.is_due(self.settings.log_interval):
            self.runtime.synchronize()
        self._seconds += time.perf_counter() - started
        if self.is_due(self.settings.log_interval):
            self._log_training()

    def batch_for(self, step: int) -> Batch:
        seed = self.config.seed
        indices = batch_indices(len(self.dataset), self.settings.batch_size, seed, step)
        return collate(self.dataset, indices, derive_seed(seed, step))

    def _accumulate(self, batch: Batch, model: Any) -> Tensor:
        """The mean loss over all the batch's targets, with its gradient if that is enabled."""
        ranks = self.ranks
        # Seeded afresh, dropout is the same after a resume and whatever ran between the steps.
        self.runtime.seed(derive_seed(self.config.seed, self.step, ranks.index))
        parts = batch.parts(self.settings.micro_batch_size, ranks.index, ranks.count)
        targets = max(1, batch.target_count)
        total = torch.zeros((), device=self.runtime.device)
        for part in parts:
            with ranks.averaging(self._wrapped, enabled=part is parts[-1]):
                with self.runtime.autocast():
                    loss = model(self.runtime.put(part.x), self.runtime.put(part.y))[1]
                share = part.target_count / targets
                loss = loss * share if share else loss.nan_to_num() * 0
                if torch.is_grad_enabled():
                    # The ranks' gradients are averaged, where these shares should be summed.
                    self.scaler.scale(loss * ranks.count).backward()
            total += loss.detach()
        return ranks.sum(total)

    def _clip_gradients(self) -> Tensor:
        """Shorten the gradient, as one long vector, to `grad_norm_clip`. Return its old length."""
        parameters = list(self.model.parameters())
        norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        if self.settings.grad_norm_clip:
            nn.utils.clip_grads_with_norm_(parameters, self.settings.grad_norm_clip, norm)
        return norm

    def _log_first_loss(self) -> None:
        self.model.eval()
        with torch.no_grad():
            self.log(train_loss=self._accumulate(self.batch_for(0), self.model).item())

    def _log_training(self) -> None:
        self.require_finite()
        self.log(
            train_loss=self._loss_sum.item() / (self.step - self._last_logged_step),
            lr=self.learning_rate,
            grad_norm=self.grad_norm.item(),
            tokens_per_second=self._tokens / self._seconds,
        )
        self._loss_sum.zero_()
        self._last_logged_step, self._tokens, self._seconds = self.step, 0, 0.0

    def _close_step(self) -> None:
        self._agree_on_stopping()
        self.emit("on_measure")
        if self.stop_reason and self._tokens:
            self._log_training()
        self.emit("on_record")

    def end_evaluation(self, **values: float) -> None:
        """Log the results of an evaluation, and let the callbacks react."""
        self.log(**values)
        self.emit("on_eval_end")
        self._agree_on_stopping()

    def interrupt(self, signal_number: int) -> None:
        """Pause the run after this step, so that `resume` carries on as if it never had."""
        self._signal = signal_number

    def _agree_on_stopping(self) -> None:
        """A wish to stop can come at any moment, and to one rank. It takes effect here, on all."""
        wish = self._asked_to_stop, self._signal
        agreed = self.ranks.agree(wish if any(wish) else None)
        self.stop_reason, self.interrupted_by = agreed or (None, None)

    def require_finite(self) -> None:
        if bad_step := int(self._first_bad_step):
            raise Diverged(bad_step)

    def _callbacks_by_name(self) -> dict[str, Callback]:
        """Keyed by class and not by place, so that a resumed run can have more or fewer."""
        names = [type(callback).__name__ for callback in self.callbacks]
        return {
            f"{name}.{names[:place].count(name)}": callback
            for place, (name, callback) in enumerate(zip(names, self.callbacks, strict=True))
        }

    def state_dict(self) -> dict[str, Any]:
        """All that resuming needs besides the weights."""
        states = {name: c.state_dict() for name, c in self._callbacks_by_name().items()}
        return {
            "step": self.step,
            "last_logged_step": self._last_logged_step,
            "loss_sum": self._loss_sum,
            "stop_reason": self.stop_reason,
            "optimizer": self.optimizer.state,
            "scaler": self.scaler.state_dict(),
            "callbacks": {name: state for name, state in states.items() if state},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.first_new_step = state["step"] + 1
        self.step, self._last_logged_step = state["step"], state["last_logged_step"]
        self.stop_reason = state["stop_reason"]
        self._loss_sum.copy_(state["loss_sum"])
        self.optimizer.load_state(state["optimizer"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        for name, callback in self._callbacks_by_name().items():
            if name in state["callbacks"]:
                callback.load_state_dict(state["callbacks"][name])


def recompute_blocks_in_backward(model: nn.Module) -> None:
    """Keep only the input of each member of a ModuleList, and run it again for its gradient."""
    from torch.utils.checkpoint import checkpoint

    for blocks in model.modules():
        if isinstance(blocks, nn.ModuleList):
            for block in blocks:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
