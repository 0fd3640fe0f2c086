"""The training loop. Evaluation, logging and checkpoints are callbacks: see callbacks/."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

from mingpt import optim
from mingpt.config import Config
from mingpt.data.batches import Batches
from mingpt.data.tokenizers import Tokenizer
from mingpt.hardware.engine import Engine
from mingpt.loop.defaults import with_defaults
from mingpt.loop.events import require_known_events
from mingpt.loop.meter import Meter
from mingpt.loop.scheduler import Scheduler
from mingpt.loop.stopping import Stopping


class Trainer:
    """Trains any module whose `forward(x, y)` returns (logits, loss), on a Dataset of (x, y)."""

    def __init__(
        self,
        model: nn.Module,
        dataset: Any,
        config: Config | Mapping[str, Any],
        callbacks: Iterable["Callback"] = (),
        val_dataset: Any = None,  # only callbacks use these two
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self.model, self.dataset, self.callbacks = model, dataset, list(callbacks)
        self.val_dataset, self.tokenizer = val_dataset, tokenizer
        config = Config.model_validate(config).describing(model, dataset)
        self.config = config = with_defaults(config, model)  # such as a rate that suits the model
        self.settings = settings = config.trainer
        self.batches = Batches(dataset, settings.batch_size, config.seed, settings.token_noise)

        # The engine knows the hardware. With several GPUs, each has a process, called a rank.
        self.engine = Engine(model, config)
        self.runtime, self.ranks = self.engine.runtime, self.engine.ranks

        # By default these are AdamW, and a learning rate that warms up and then follows a cosine.
        self.optimizer = optim.make_optimizer(model, config.optimizer, self.runtime.precision)
        self.scheduler = Scheduler(self.optimizer, optim.make_schedule(config))
        self.engine.attach(self.optimizer)

        self.meter = Meter(self.runtime)  # the mean loss, the speed and the watch for NaN
        self.stopping = Stopping(self.ranks)  # Ctrl-C, or a callback's `stop()`
        self.step = 0  # the number of finished steps
        self.recorded_step = -1  # the latest step that was evaluated and logged
        self.loss = self.grad_norm = torch.zeros(())  # those of the latest step
        self.metrics: dict[str, float] = {}  # what is logged for the latest step

    def train_step(self) -> None:
        self.model.train()
        self.optimizer.zero_grad()
        self.scheduler.set_rate(self.step)  # the learning rate of this step
        self.batch = self.batches[self.step]

        # Gradient accumulation: a batch that is too large for memory runs as several
        # micro-batches, whose gradients add up. Each counts by its share of the batch's targets.
        batch_loss = torch.zeros((), device=self.runtime.device)
        for x, y, share in self.engine.micro_batches(self.batch, self.step):
            loss = share * self.engine.forward(x, y)  # model(x, y)
            loss.backward()
            batch_loss += loss.detach()
        self.loss = self.ranks.sum(batch_loss)  # over all ranks

        # Gradient clipping: all gradients count as one long vector, whose length is limited.
        max_norm = self.settings.grad_norm_clip or math.inf
        self.grad_norm = clip_grad_norm_(self.model.parameters(), max_norm)
        self.emit("on_before_step")
        self.optimizer.step()
        self.step += 1

    def run(self) -> "Trainer":
        with self.engine.session():
            try:
                self.emit("on_start")
                if self.recorded_step < self.step:  # such as step 0, the untrained model
                    self.record()
                while not self.is_last_step and not self.stopping.signal:
                    self.metrics = {}
                    self.meter.start_step()
                    self.train_step()
                    self.meter.end_step(self.loss, self.grad_norm, self.scheduler.used, self.batch)
                    self._log_if_due()
                    self.emit("on_step_end")
                    self.record()
                if not self.stopping.signal:
                    self.emit("on_train_end")
            finally:
                self.emit("on_finish")
        return self

    def record(self) -> None:
        """Let the callbacks evaluate the model, and then write logs and checkpoints."""
        if self.step == 0:
            self.log(train_loss=self.engine.loss_without_training(self.batches[0]))
        self.stopping.agree()  # all ranks must stop at the same step
        self.emit("on_measure")
        self._log_if_due()  # a callback may just have made this step the last
        self.recorded_step = self.step
        self.emit("on_record")

    def emit(self, event: str) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(self)

    def log(self, **values: float) -> None:
        """Add values to this step's line in metrics.jsonl and to TensorBoard."""
        self.metrics |= {name: float(value) for name, value in values.items()}

    def stop(self, reason: str = "a callback asked to") -> None:
        """End the run with this step. Called from `on_record`, it ends one step later."""
        self.stopping.requested_reason = reason

    @property
    def is_last_step(self) -> bool:
        return self.step >= self.settings.max_iters or self.stopping.reason is not None

    def is_due(self, interval: int) -> bool:
        return self.step % interval == 0 or self.is_last_step

    def _log_if_due(self) -> None:
        if self.is_due(self.settings.log_interval):
            self.log(**self.meter.report())


class Callback:
    """Override any of these. They run on every rank, in the order of the trainer's list."""

    def __init_subclass__(cls) -> None:
        require_known_events(cls, Callback)

    def on_start(self, trainer: Trainer) -> None:
        """Before the first step, also of a resumed run."""

    def on_before_step(self, trainer: Trainer) -> None:
        """The gradients are accumulated and clipped, and the weights are about to be updated."""

    def on_step_end(self, trainer: Trainer) -> None:
        """The weights are updated, and `trainer.step` counts this step."""

    def on_measure(self, trainer: Trainer) -> None:
        """The moment to evaluate: at step 0 and after each step, when `is_last_step` is known."""

    def on_eval_end(self, trainer: Trainer) -> None:
        """`trainer.metrics` holds a new `val_loss`."""

    def on_record(self, trainer: Trainer) -> None:
        """The moment to write logs and files: `trainer.metrics` is complete for this step."""

    def on_train_end(self, trainer: Trainer) -> None:
        """The moment for slow, optional work: the last step is recorded and saved."""

    def on_finish(self, trainer: Trainer) -> None:
        """The run is over, however it ended."""

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run must get back: numbers, text, tensors, and lists or dicts of them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called before `on_start` when a run resumes."""
