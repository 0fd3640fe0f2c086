"""Where tokens stand, and how far apart. In each function, `x` is any tensor of [B, T, ...]."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mingpt.layers.kv_cache import KVCache


def positions(x: Tensor, cache: KVCache | None, limit: float = math.inf) -> Tensor:
    """[B, T]: the position of each token, after those in the cache. B is 1 if all rows agree."""
    T = x.shape[1]
    if (S := T + (cache.longest if cache else 0)) > limit:
        raise ValueError(f"{S} positions do not fit a block_size of {limit}")
    return cache.positions(T, x.device) if cache else torch.arange(T, device=x.device)[None]


def distances(x: Tensor, cache: KVCache | None) -> Tensor:
    """[B, 1, T, S]: how far each key lies before each query. A later key has a negative one."""
    S = x.shape[1] + (cache.longest if cache else 0)
    return positions(x, cache)[:, None, :, None] - torch.arange(S, device=x.device)


def key_mask(x: Tensor, cache: KVCache | None, window: int | None) -> Tensor | float:
    """-inf for the keys that a query must not see although the causal mask lets it, or else 0.

    These are the keys before a sliding `window`, and those past the end of a short row in a cache.
    """
    if not window and not (cache and cache.is_ragged):
        return 0.0

    def compute() -> Tensor:
        distance = distances(x, cache)
        return torch.where((distance < 0) | (distance >= (window or math.inf)), -math.inf, 0.0)

    return cache.shared(("mask", x.shape[1], window), compute) if cache else compute()


def delayed(x: Tensor, count: int, cache: KVCache | None, layer: nn.Module) -> list[Tensor]:
    """[B, T, C] as it was `count` positions earlier, and so on down to 1. It starts with zeros."""
    T = x.shape[1]
    history = cache.update(layer, x[:, None])[0][:, 0] if cache else x  # [B, S, C]
    if cache and cache.is_ragged:
        padded, places = F.pad(history, (0, 0, count, 0)), positions(x, cache)[:, :, None]
        return [padded.take_along_dim(places + start, dim=1) for start in range(count)]
    if (missing := T + count - history.shape[1]) > 0:
        history = F.pad(history, (0, 0, missing, 0))
    return [history[:, -T - delay : -delay] for delay in range(count, 0, -1)]
