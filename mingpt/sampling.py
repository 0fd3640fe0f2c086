"""From ids to more ids: the filters, the draw, and the window that moves on past the context."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mingpt.config import SampleConfig
from mingpt.errors import RunFailed
from mingpt.model import KVCache

Floats = NDArray[np.floating[Any]]


def penalised(logits: Floats, options: SampleConfig, history: Sequence[int]) -> Floats:
    """A copy of [V] logits in which the tokens of `history` are less likely."""
    logits = logits.astype(np.float64)
    if (penalty := options.repetition_penalty) != 1:
        seen = list(set(history))
        logits[seen] *= np.where(logits[seen] < 0, penalty, 1 / penalty)
    return logits


def next_token_probabilities(
    logits: Floats, options: SampleConfig, history: Sequence[int] = ()
) -> Floats:
    """[V] logits through the repetition penalty, temperature, top-k, top-p and min-p, in turn."""
    logits = penalised(logits, options, history)
    best = logits.argmax()
    if not np.isfinite(logits[best]):
        raise RunFailed("The model's logits are not finite, so no token can be drawn.")
    if options.temperature == 0 or options.top_k == 1:
        return (np.arange(len(logits)) == best).astype(np.float64)

    with np.errstate(over="ignore"):
        weights = np.exp((logits - logits[best]) / options.temperature)  # the likeliest has 1
    if options.top_k and options.top_k < len(weights):
        weights *= logits >= np.partition(logits, -options.top_k)[-options.top_k]
    if options.top_p < 1:
        total = weights.sum()
        # Together, the tokens below this floor hold less than top-p drops, so they need no sorting.
        floor = min(1.0, (1 - options.top_p) * total / len(weights))
        ranked = np.sort(weights[weights >= floor])[::-1]
        last = min(int(ranked.cumsum().searchsorted(options.top_p * total)), len(ranked) - 1)
        weights *= weights >= ranked[last]
    if options.min_p:
        weights *= weights >= options.min_p
    return weights / weights.sum()


@dataclass
class Row:
    """One text being written. It owns its window and its draws, so its batch cannot affect it."""

    ids: list[int]
    generator: np.random.Generator = field(default_factory=np.random.default_rng)
    start: int = 0  # where the window begins
    is_done: bool = False

    def draw(self, logits: Floats, options: SampleConfig) -> int:
        chances = next_token_probabilities(logits, options, self.ids)
        candidates = np.flatnonzero(chances > 0)  # after the filters, often few
        cumulative = chances[candidates].cumsum()
        place = cumulative.searchsorted(self.generator.random() * cumulative[-1], "right")
        return int(candidates[place])


def takes_cache(model: nn.Module) -> bool:
    """A user's own module need only have `forward(x, y=None)`."""
    return {"cache", "logits_at"} <= inspect.signature(model.forward).parameters.keys()


class Decoder:
    """The next token's logits for a batch of rows, which grow by one token between calls."""

    def __init__(
        self, model: nn.Module, rows: list[Row], block_size: int, options: SampleConfig
    ) -> None:
        self.model, self.rows, self.block_size = model, rows, block_size
        self.device = next(model.parameters()).device
        self.stride = min(options.context_stride or max(1, block_size // 2), block_size)
        self.capacity = min(block_size, max(len(row.ids) for row in rows) + options.max_new_tokens)
        self.is_gpt_like = takes_cache(model)
        self.uses_cache = options.cache and self.is_gpt_like
        self.cache: KVCache | None = None
        for row in rows:
            row.start = max(0, len(row.ids) - block_size)

    @torch.inference_mode()
    def drop_finished_rows(self) -> None:
        live = [place for place, row in enumerate(self.rows) if not row.is_done]
        if len(live) < len(self.rows):
            self.rows = [self.rows[place] for place in live]
            if self.cache:
                self.cache.keep_rows(live)

    @torch.inference_mode()
    def next_logits(self) -> Floats:
        """[rows, V]. A full window moves on by a stride, and is then encoded afresh."""
        rows = self.rows
        moved = [i for i, row in enumerate(rows) if len(row.ids) - row.start > self.block_size]
        for place in moved:
            rows[place].start += self.stride
        if self.cache is None or len(moved) == len(rows):
            logits, self.cache = self._encode(rows)
        else:
            for place in moved:
                self.cache.lengths[place] = 0  # makes room: this row's result is replaced below
            newest = torch.tensor([row.ids[-1:] for row in rows], device=self.device)
            logits = self.model(newest, cache=self.cache)[0][:, 0]
            if moved:
                logits[moved], fresh = self._encode([rows[place] for place in moved])
                assert fresh
                self.cache.replace_rows(moved, fresh)
        return logits.float().cpu().numpy()

    def _encode(self, rows: list[Row]) -> tuple[Tensor, KVCache | None]:
        """Whole windows, padded on the right, where the causal mask hides the padding."""
        windows = [row.ids[row.start :] for row in rows]
        lengths = [len(window) for window in windows]
        padded = [window + [0] * (max(lengths) - len(window)) for window in windows]
        ids = torch.tensor(padded, device=self.device)
        last = torch.tensor(lengths, device=self.device) - 1
        if not self.is_gpt_like:
            return self.model(ids, None)[0][range(len(rows)), last], None
        cache = KVCache(len(rows), self.capacity) if self.uses_cache else None
        logits = self.model(ids, cache=cache, logits_at=last)[0][:, 0]
        if cache:
            cache.lengths = lengths
        return logits, cache
