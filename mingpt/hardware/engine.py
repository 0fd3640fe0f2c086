"""How a training step runs on this machine: device, precision, kernels and ranks."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mingpt.config import Config
from mingpt.data.batches import Batch
from mingpt.errors import UserError
from mingpt.hardware import devices, processor
from mingpt.hardware.kernels import choose_kernels
from mingpt.hardware.kernels.head import can_fuse_head, fused_head
from mingpt.hardware.memory import TRAINING_ADVICE, explaining_out_of_memory
from mingpt.hardware.neighbours import yielding_to_busy_neighbours
from mingpt.hardware.ranks import Ranks
from mingpt.hardware.recomputation import recompute_blocks
from mingpt.hardware.runtime import Runtime, evaluating
from mingpt.model import IGNORED
from mingpt.support.randomness import derive_seed, generators_preserved

MAX_OVERFLOWS = 16  # each halves float16's loss scale, which starts at 2**16


class Engine:
    """Moves the model to its device, and runs its forward passes there."""

    def __init__(self, model: nn.Module, config: Config) -> None:
        self.model, self.config = model, config
        settings = config.trainer
        device = devices.choose_device(settings.device)
        size = devices.count_parameters(model)
        self.runtime = Runtime(device, devices.choose_precision(settings.precision, device, size))
        self.ranks = Ranks(device)
        if settings.batch_size < self.ranks.count:
            raise UserError(f"trainer.batch_size must be at least the {self.ranks.count} ranks.")
        # float16 has a narrow range, so the loss is scaled up to let small gradients survive.
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.runtime.precision == "float16")
        self.has_overflowed = False  # the latest step was dropped, to try a lower scale

        self._adapt_model(True)
        with explaining_out_of_memory("Choose a smaller model, or trainer.device=cpu."):
            self._wrapped: Any = self.ranks.wrap(model.to(device))
        if settings.compile:
            self._wrapped = torch.compile(self._wrapped)

    def attach(self, optimizer: torch.optim.Optimizer) -> None:
        def drop_overflowed_step(*_: Any) -> None:
            if self.has_overflowed:
                optimizer.zero_grad()  # an optimiser skips the parameters that have no gradient

        self.optimizer = optimizer
        optimizer.register_step_pre_hook(drop_overflowed_step)

    @contextmanager
    def session(self) -> Iterator[None]:
        """Surrounds a run, and leaves the user's modules and process as they were."""
        self._adapt_model(True)
        try:
            with (
                generators_preserved(self.runtime.device),
                explaining_out_of_memory(TRAINING_ADVICE),
                yielding_to_busy_neighbours(),
            ):
                yield
        finally:
            self._adapt_model(False)

    def _adapt_model(self, enabled: bool) -> None:
        plain = self.config.with_values("trainer", kernels="plain")
        recompute_blocks(self.model, False)
        choose_kernels(self.model, self.config if enabled else plain)
        recompute_blocks(self.model, enabled and self.config.trainer.activation_checkpointing)
        processor.keep_freed_memory(enabled)

    def micro_batches(self, batch: Batch, step: int) -> Iterator[tuple[Tensor, Tensor, float]]:
        """This rank's parts of a batch: x, y, and their share of all the batch's targets.

        When the loop over them ends, the gradients are those of the whole batch, on every rank.
        """
        # Seeded at each step, dropout is the same after a resume and whatever ran in between.
        self.runtime.seed(derive_seed(self.config.seed, step, self.ranks.index))
        parts = self._parts(batch)
        for part, share in parts:
            with self.ranks.averaging(self._wrapped, enabled=part is parts[-1][0]):
                yield self.runtime.to_device(part.x), self.runtime.to_device(part.y), share
        if self.scaler.is_enabled() and parts:
            scale = self.scaler.get_scale()
            self.scaler.unscale_(self.optimizer)
            self.scaler.update()
            self.has_overflowed = self.scaler.get_scale() < scale

    @property
    def fuses_head(self) -> bool:
        settings = self.config.trainer
        # In float16, the gradient must be scaled before it is computed, or small parts are lost.
        is_suited = not settings.compile and not self.scaler.is_enabled()
        return settings.kernels == "auto" and is_suited and can_fuse_head(self.model)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """The loss of `model(x, y)`, computed in the run's precision."""
        with self.runtime.autocast(), fused_head(self.model) if self.fuses_head else nullcontext():
            loss = self._wrapped(x, y)[1]
        if self.ranks.count > 1 or self.scaler.is_enabled():
            # The ranks' gradients are averaged, whereas their shares of the batch must be summed.
            loss.register_hook(lambda grad: self.scaler.scale(grad * self.ranks.count))
        return loss

    def loss_without_training(self, batch: Batch) -> float:
        total = torch.zeros((), device=self.runtime.device)
        with evaluating(self.model), self.runtime.autocast():
            for part, share in self._parts(batch):
                total += share * self.model(*map(self.runtime.to_device, (part.x, part.y)))[1]
        return self.ranks.sum(total).item()

    def _parts(self, batch: Batch) -> list[tuple[Batch, float]]:
        size, total = self.config.trainer.micro_batch_size, batch.target_count
        parts = batch.parts(size, self.ranks.index, self.ranks.count)
        shares = [(part, count / total) for part in parts if (count := part.target_count)]
        if total and not shares:  # a rank with no targets must still join in the averaging
            row = (batch.y != IGNORED).view(len(batch.y), -1).any(dim=1).nonzero()[0]
            return [(batch.rows(np.array(row.tolist())), 0.0)]
        return shares
