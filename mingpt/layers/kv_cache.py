"""The KV cache. Keys and values of earlier positions never change, so they are computed once."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Value = TypeVar("Value")


class KVCache:
    """What each layer has computed for the earlier positions of a batch of texts.

    The cache belongs to the caller, who calls `advance` after each forward pass. Each row has its
    own length. What lies beyond it is masked, and is overwritten later.
    """

    def __init__(self, rows: int, capacity: int) -> None:
        self.capacity = capacity
        self.buffers: dict[nn.Module, list[Tensor]] = {}  # each [B, H, capacity, D]
        self.set_lengths([0] * rows)

    def set_lengths(self, lengths: list[int]) -> None:
        self.lengths = lengths
        self.longest = max(lengths, default=0)
        self.is_ragged = len(set(lengths)) > 1
        self._shared: dict[Hashable, Any] = {}

    def advance(self, count: int) -> None:
        """Move on past the `count` positions that the model has just read."""
        self.set_lengths([length + count for length in self.lengths])

    def update(self, layer: nn.Module, *tensors: Tensor) -> list[Tensor]:
        """Store a layer's [B, H, T, D] tensors, and return each with its past, as [B, H, S, D]."""
        if layer not in self.buffers:
            shapes = [(*new.shape[:2], self.capacity, new.shape[3]) for new in tensors]
            self.buffers[layer] = [n.new_zeros(s) for n, s in zip(tensors, shapes, strict=True)]
        T = tensors[0].shape[2]
        S = self.longest + T
        for buffer, new in zip(self.buffers[layer], tensors, strict=True):
            if self.is_ragged:
                places = self.positions(T, new.device)[:, None, :, None]
                buffer.scatter_(2, places.expand_as(new), new)
            else:
                buffer[:, :, self.longest : S] = new
        return [buffer[:, :, :S] for buffer in self.buffers[layer]]

    def positions(self, count: int, device: torch.device) -> Tensor:
        """[B, T]: where the next `count` tokens of each row stand. B is 1 if all rows agree."""

        def compute() -> Tensor:
            starts = self.lengths if self.is_ragged else [self.longest]
            return torch.tensor(starts, device=device)[:, None] + torch.arange(count, device=device)

        return self.shared(("positions", count), compute)

    def shared(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """A value that depends only on the positions is computed once, for all layers."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def grow(self, capacity: int) -> None:
        for buffers in self.buffers.values():
            buffers[:] = [F.pad(each, (0, 0, 0, capacity - each.shape[2])) for each in buffers]
        self.capacity = capacity

    def keep_rows(self, rows: list[int]) -> None:
        for buffers in self.buffers.values():
            buffers[:] = [buffer[rows] for buffer in buffers]
        self.set_lengths([self.lengths[row] for row in rows])

    def replace_rows(self, rows: list[int], other: "KVCache") -> None:
        for layer, buffers in self.buffers.items():
            for buffer, replacement in zip(buffers, other.buffers[layer], strict=True):
                buffer[rows, :, : other.longest] = replacement[:, :, : other.longest]
        new_lengths = dict(zip(rows, other.lengths, strict=True))
        self.set_lengths([new_lengths.get(row, old) for row, old in enumerate(self.lengths)])


def supports_cache(model: nn.Module) -> bool:
    """A user's own model need only have `forward(x, y=None)`, and a part of one `forward(x)`."""
    takes_cache = {"cache", "logits_at"} <= inspect.signature(model.forward).parameters.keys()
    return takes_cache and not any(isinstance(m, WithoutCache) for m in model.modules())


class WithoutCache(nn.Module):
    """Comes before the class of a user's block or attention whose `forward` takes only `x`."""

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        return super().forward(x)
