"""The loss of a model over a dataset."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from mingpt.data.batches import collate, spread
from mingpt.data.tokenizers import Ids, Tokenizer
from mingpt.hardware.ranks import Ranks
from mingpt.hardware.runtime import Runtime
from mingpt.model import IGNORED

BATCH_TOKENS = 2**11  # small enough for a CPU's cache, and for GPT-2's logits on a small GPU
EXAMPLES_PER_READ = 1024  # a fixed number, so a dataset's random draws ignore the batch size


@dataclass(frozen=True)
class Score:
    nats: float
    tokens: int
    bytes: int

    @property
    def loss(self) -> float:
        return self.nats / max(1, self.tokens)

    @property
    def perplexity(self) -> float:
        return perplexity(self.loss)

    @property
    def bits_per_byte(self) -> float:
        """Unlike the loss, this can be compared between tokenizers."""
        return self.nats / math.log(2) / max(1, self.bytes)


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients, and afterwards the model is as it was."""
    was_training = model.training
    try:
        if was_training:
            model.eval()
        with torch.no_grad():
            yield
    finally:
        if was_training:
            model.train()


def fixed_subset(dataset: Any, tokens: int) -> Ids:
    """Evenly spaced examples that hold about `tokens` tokens, or all if there are no more."""
    probe = collate(dataset, spread(dataset, 64), seed=0)
    return spread(dataset, math.ceil(tokens * len(probe.x) / probe.token_count))


def score(
    model: nn.Module,
    dataset: Any,
    runtime: Runtime,
    *,
    indices: Ids | None = None,
    batch_size: int | None = None,
    tokenizer: Tokenizer | None = None,  # to count the targets' bytes
    ranks: Ranks | None = None,  # to share the work
    advance: Callable[[float], None] = lambda examples: None,
) -> Score:
    """Every target counts the same, whichever batch or rank it falls in."""
    indices = np.arange(len(dataset)) if indices is None else indices
    rank, rank_count = (ranks.index, ranks.count) if ranks else (0, 1)
    totals = torch.zeros(3, dtype=torch.float64)  # nats, tokens, bytes
    with evaluating(model), runtime.autocast():
        for start in range(0, len(indices), EXAMPLES_PER_READ):
            examples = collate(dataset, indices[start : start + EXAMPLES_PER_READ], seed=start)
            size = batch_size or max(1, BATCH_TOKENS // examples.x[0].numel())
            for part in examples.parts(size, rank, rank_count):
                if count := part.target_count:
                    loss = model(runtime.put(part.x), runtime.put(part.y))[1].item()
                    targets = part.y[part.y != IGNORED].numpy()
                    size_in_bytes = tokenizer.byte_counts[targets].sum() if tokenizer else 0
                    totals += totals.new_tensor([loss * count, count, size_in_bytes])
                advance(len(part.x) * rank_count)
    nats, tokens, size_in_bytes = (ranks.sum(totals) if ranks else totals).tolist()
    return Score(nats, int(tokens), int(size_in_bytes))
