"""Which examples a step trains on, and how they divide over ranks and micro-batches."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mingpt.data.datasets import TokenDataset
from mingpt.data.tokenizers import Ids
from mingpt.errors import UserError
from mingpt.model import IGNORED
from mingpt.support.files import digest
from mingpt.support.randomness import derive_seed, seed_everything


@lru_cache(maxsize=4)
def _epoch_order(size: int, seed: int, epoch: int) -> tuple[int, int]:
    """The start and stride of a walk that visits each of `size` examples once.

    It needs no memory, and with a good stride any run of visits is spread evenly over the data, so
    overlapping windows cover the text before they repeat it.
    """
    generator = np.random.default_rng([seed, epoch])
    strides: list[int] = []
    while len(strides) < min(256, math.isqrt(size)):
        stride = int(generator.integers(size)) + 1
        strides += [stride] if math.gcd(stride, size) == 1 else []
    return int(generator.integers(size)), min(strides, key=lambda stride: _unevenness(size, stride))


def _unevenness(size: int, stride: int) -> int:
    """The largest term of the continued fraction of size / stride. Small terms spread best."""
    largest = 0
    while stride:
        largest, size, stride = max(largest, size // stride), stride, size % stride
    return largest


def batch_indices(size: int, batch_size: int, seed: int, step: int, offset: int = 0) -> Ids:
    """A pure function of its arguments, so resuming has no data loader to restore."""
    indices = []
    for draw in range(offset + step * batch_size, offset + (step + 1) * batch_size):
        epoch, visit = divmod(draw, size)
        start, stride = _epoch_order(size, seed, epoch)
        indices.append((start + visit * stride) % size)
    return np.array(indices)


@dataclass(frozen=True)
class Batch:
    x: Tensor
    y: Tensor
    lengths: Ids | None = None  # of each row before padding, if they differ

    @property
    def token_count(self) -> int:
        return self.x.numel() if self.lengths is None else int(self.lengths.sum())

    @cached_property
    def target_count(self) -> int:
        return self.y.numel() if self.y.is_floating_point() else int((self.y != IGNORED).sum())

    def parts(self, size: int | None, rank: int = 0, ranks: int = 1) -> list["Batch"]:
        """One rank's micro-batches. Rows of like length go together, and spare padding is cut."""
        if ranks == 1 and (size is None or size >= len(self.x)):
            return [self]
        order = (
            np.arange(len(self.x)) if self.lengths is None else self.lengths.argsort(stable=True)
        )
        order = order[rank::ranks]
        size = size or len(self.x)
        return [self.rows(order[start : start + size]) for start in range(0, len(order), size)]

    def rows(self, rows: Ids) -> "Batch":
        x, y = self.x[rows], self.y[rows]
        if self.lengths is None:
            return Batch(x, y)
        width = self.lengths[rows].max()
        return Batch(x[:, :width], y[:, :width] if y.shape == x.shape else y, self.lengths[rows])


def collate(dataset: Any, indices: Ids, seed: int) -> Batch:
    """Stack the examples at `indices`. A dataset that draws random numbers gets `seed`'s."""
    if type(dataset).__getitem__ is TokenDataset.__getitem__:
        x, y, lengths = dataset.batch(indices)
        return Batch(x, y, lengths if lengths.min() < lengths.max() else None)

    seed_everything(seed)
    return batch_of([dataset[index] for index in indices.tolist()])


def batch_of(examples: Sequence[Any]) -> Batch:
    """Pairs of x and y, padded to the longest."""
    xs, ys = ([torch.as_tensor(part) for part in parts] for parts in zip(*examples, strict=True))
    is_ragged = len({x.shape for x in xs}) > 1
    lengths = np.array([len(x) for x in xs]) if is_ragged else None
    return Batch(_stack(xs, padding=0), _stack(ys, padding=IGNORED), lengths)


class Batches:
    """The batch of each step. It depends only on the seed and on how many examples came before."""

    def __init__(self, dataset: Any, batch_size: int, seed: int, noise: float = 0.0) -> None:
        if not len(dataset):
            raise UserError("The training dataset is empty.")
        self.dataset, self.batch_size, self.seed, self.noise = dataset, batch_size, seed, noise
        self._offset = 0  # not 0 if earlier steps had another batch size

    def __getitem__(self, step: int) -> Batch:
        indices = batch_indices(len(self.dataset), self.batch_size, self.seed, step, self._offset)
        seed = derive_seed(self.seed, step)
        batch = collate(self.dataset, indices, seed)
        return _with_noise(batch, self.noise, seed) if self.noise else batch

    def examples_before(self, step: int) -> int:
        return self._offset + step * self.batch_size

    def resume(self, step: int, examples_seen: int) -> None:
        self._offset = examples_seen - step * self.batch_size


def _with_noise(batch: Batch, share: float, seed: int) -> Batch:
    """Some input tokens become others of the batch. The targets stay as they are."""
    generator = torch.Generator().manual_seed(seed)
    x = batch.x
    is_replaced = torch.rand(x.shape, generator=generator) < share
    others = x.flatten()[torch.randint(x.numel(), x.shape, generator=generator)]
    return replace(batch, x=torch.where(is_replaced, others, x))


def spread(dataset: Any, count: int) -> Ids:
    """The indices of `count` evenly spaced examples, or of all if there are no more."""
    count = min(len(dataset), count)
    return np.array([place * len(dataset) // count for place in range(count)])


def fixed_subset(dataset: Any, tokens: int) -> Ids:
    """Evenly spaced examples that hold about `tokens` tokens, or all if there are no more."""
    probe = collate(dataset, spread(dataset, 64), seed=0)
    return spread(dataset, math.ceil(tokens * len(probe.x) / probe.token_count))


def fingerprint_of(*datasets: Any) -> str:
    """Tells users' datasets apart by their lengths and a sample of their examples."""
    samples = [collate(dataset, spread(dataset, 256), seed=0) for dataset in datasets]
    contents = [
        hashlib.sha256(t.numpy().tobytes()).hexdigest() for s in samples for t in (s.x, s.y)
    ]
    return digest(list(map(len, datasets)), contents)


def _stack(rows: list[Tensor], padding: int) -> Tensor:
    rows = [row if row.is_floating_point() else row.long() for row in rows]
    if rows[0].dim() == 0:
        return torch.stack(rows)
    return pad_sequence(rows, batch_first=True, padding_value=padding)
