"""Generating text: the model predicts the next token, one is drawn, and that is fed back in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from mingpt.config import SampleConfig
from mingpt.errors import RunFailed
from mingpt.layers.kv_cache import KVCache, supports_cache

Floats = NDArray[np.floating[Any]]


@torch.inference_mode()
def generate(
    model: nn.Module, prompt: list[int], block_size: int, sampler: "Sampler"
) -> Iterator[int]:
    """Yield the tokens that continue `prompt`, up to `max_new_tokens` of them."""
    options = sampler.options
    ids = list(prompt)
    context = ids[-block_size:]  # the model reads at most `block_size` tokens
    logits, cache = prefill(model, [context], block_size, options)  # [1, V]
    for _ in range(options.max_new_tokens):
        token = sampler.draw(logits[0], ids)
        yield token
        ids.append(token)
        context.append(token)
        if cache is not None and len(context) <= block_size:
            logits = decode(model, [token], cache)
        else:
            context = slide(context, block_size, options)
            logits, cache = prefill(model, [context], block_size, options)


def prefill(
    model: nn.Module, contexts: list[list[int]], block_size: int, options: SampleConfig
) -> tuple[Floats, KVCache | None]:
    """Read whole contexts. Return the logits of each one's next token, [B, V], and a cache.

    The cache holds the keys and values of every layer, so these tokens need not be read again.
    """
    device = next(model.parameters()).device
    lengths = [len(context) for context in contexts]
    # Short contexts are padded on the right, where the causal mask hides the padding.
    ids = torch.tensor([c + [0] * (max(lengths) - len(c)) for c in contexts], device=device)
    last = torch.tensor(lengths, device=device) - 1
    if not (options.cache and supports_cache(model)):
        logits = model(ids, None)[0]  # [B, T, V]
        return logits[range(len(ids)), last].float().cpu().numpy(), None
    cache = KVCache(len(ids), capacity=min(block_size, max(lengths) + options.max_new_tokens))
    logits, _ = model(ids, cache=cache, logits_at=last)  # [B, 1, V]
    cache.set_lengths(lengths)
    return logits[:, 0].float().cpu().numpy(), cache


def decode(model: nn.Module, tokens: list[int], cache: KVCache) -> Floats:
    """Read one more token in each row. Return the logits of the token after it, [B, V]."""
    ids = torch.tensor(tokens, device=next(model.parameters()).device)[:, None]  # [B, 1]
    logits, _ = model(ids, cache=cache)
    cache.advance(1)
    return logits[:, 0].float().cpu().numpy()


def slide(context: list[int], block_size: int, options: SampleConfig) -> list[int]:
    """Drop the start of a context that is too long.

    Every token then has a new position, so the cache is no longer valid and must be filled again.
    Dropping many tokens at once means that this is seldom needed.
    """
    stride = min(options.context_stride or max(1, block_size // 2), block_size)
    return context[stride:] if len(context) > block_size else context


@dataclass
class Sampler:
    """Draws the tokens of one text, with random numbers of its own."""

    options: SampleConfig
    generator: np.random.Generator
    vocab_size: int  # the tokenizer's. A model may have more logits than that.

    def draw(self, logits: Floats, history: Sequence[int]) -> int:
        probabilities = next_token_probabilities(logits[: self.vocab_size], self.options, history)
        candidates = np.flatnonzero(probabilities > 0)  # after the filters, often few
        # As in torch.multinomial: see where a random number falls in the cumulative distribution.
        cumulative = probabilities[candidates].cumsum()
        place = cumulative.searchsorted(self.generator.random() * cumulative[-1], "right")
        return int(candidates[place])


def next_token_probabilities(
    logits: Floats, options: SampleConfig, history: Sequence[int] = ()
) -> Floats:
    """[V] logits through the repetition penalty, temperature, top-k, top-p and min-p, in turn."""
    logits = apply_repetition_penalty(logits, options, history)
    best = logits.argmax()
    if not np.isfinite(logits[best]):
        raise RunFailed("The model's logits are not finite, so no token can be drawn.")
    if options.temperature == 0 or options.top_k == 1:
        return (np.arange(len(logits)) == best).astype(np.float64)

    with np.errstate(over="ignore"):  # a softmax, not yet divided by its sum
        weights = np.exp((logits - logits[best]) / options.temperature)  # the likeliest has 1
    if options.top_k and options.top_k < len(weights):  # keep the k likeliest tokens
        weights *= logits >= np.partition(logits, -options.top_k)[-options.top_k]
    if options.top_p < 1:  # keep the likeliest tokens that together have probability p
        weights *= weights >= _top_p_threshold(weights, options.top_p)
    if options.min_p:  # keep the tokens that are at least p times as likely as the likeliest
        weights *= weights >= options.min_p
    return weights / weights.sum()


def apply_repetition_penalty(
    logits: Floats, options: SampleConfig, history: Sequence[int]
) -> Floats:
    """A copy of [V] logits in which the tokens of `history` are less likely."""
    logits = logits.astype(np.float64)
    if (penalty := options.repetition_penalty) != 1:
        seen = list(set(history))
        logits[seen] *= np.where(logits[seen] < 0, penalty, 1 / penalty)
    return logits


def _top_p_threshold(weights: Floats, top_p: float) -> float:
    total = weights.sum()
    # The tokens below this floor hold less than 1 - p together, so they need no sorting.
    floor = min(1.0, (1 - top_p) * total / len(weights))
    ranked = np.sort(weights[weights >= floor])[::-1]
    return ranked[min(int(ranked.cumsum().searchsorted(top_p * total)), len(ranked) - 1)]
