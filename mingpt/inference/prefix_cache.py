"""A KV cache that outlives one text. Of a text that starts like the last, only the rest is read."""

import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from mingpt.layers import KVCache
from mingpt.sampling import Floats, Sampler, generate


class PrefixCache:
    def __init__(self, model: nn.Module) -> None:
        self.model = model  # the cache knows its layers by identity, so this view must stay
        self.cache = KVCache(rows=1, capacity=0)
        self.ids: list[int] = []  # those that the cache holds

    @torch.inference_mode()
    def generate(self, prompt: list[int], block_size: int, sampler: Sampler) -> Iterator[int]:
        """What `sampling.generate` yields. That takes over once the window has to slide."""
        ids, wanted = list(prompt), len(prompt) + sampler.options.max_new_tokens
        while len(ids) < wanted and len(ids) <= block_size:
            ids.append(sampler.draw(self._logits_after(ids), ids))
            yield ids[-1]
        yield from generate(self.model, ids, block_size, sampler)

    def _logits_after(self, ids: list[int]) -> Floats:
        texts: Any = [self.ids, ids[:-1]]
        known = len(self.ids if self.ids == ids[:-1] else os.path.commonprefix(texts))
        del self.ids[known:]  # first, so that Ctrl-C at any point leaves this true
        self.cache.set_lengths([known])
        if len(ids) > self.cache.capacity:
            self.cache.grow(2 * len(ids))
        device = next(self.model.parameters()).device
        new = torch.tensor([ids[known:]], device=device)
        last = torch.tensor([new.shape[1] - 1], device=device)
        logits, _ = self.model(new, cache=self.cache, logits_at=last)
        self.ids += ids[known:]
        return logits[0, 0].float().cpu().numpy()
