"""Prompts become text: alone or in batches, each with random numbers of its own."""

import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

from mingpt.config import Config, ModelConfig, SampleConfig
from mingpt.data import prompts
from mingpt.data.splits import content_hash
from mingpt.data.tokenizers import Tokenizer
from mingpt.inference.batching import Row, generate_batch
from mingpt.inference.detokenizer import Detokenizer, Sample
from mingpt.inference.prefix_cache import PrefixCache
from mingpt.layers.kv_cache import supports_cache
from mingpt.sampling import Sampler, decode, generate, prefill

MAX_BATCH_ROWS = 512
MAX_BATCH_NUMBERS = 2**28  # in one batch's cache: a gigabyte


@dataclass
class Writer:
    model: nn.Module
    tokenizer: Tokenizer
    config: Config
    options: SampleConfig
    evaluating: Callable[[], AbstractContextManager[None]]
    kept: PrefixCache | None

    def write(self, samples: list[Sample]) -> Iterator[str]:
        rows, shape = self._rows(samples), self.config.model
        longest = max((len(row.ids) for row in rows), default=1) + self.options.max_new_tokens
        numbers_per_row = (2 * shape.n_layer + 8) * shape.n_embd * min(longest, shape.block_size)
        size = max(1, min(MAX_BATCH_ROWS, MAX_BATCH_NUMBERS // numbers_per_row))
        for first in range(0, len(rows), size):
            yield from self._write_batch(samples[first : first + size], rows[first : first + size])

    def _rows(self, samples: list[Sample]) -> list[Row]:
        """A text depends on the seed, its prompt and which repeat of that it is."""
        options, tokenizer = self.options, self.tokenizer
        seed = secrets.randbits(63) if options.seed is None else options.seed
        repeats: Counter[str] = Counter()
        rows = []
        for sample in samples:
            ids = list(sample.prompt_ids or prompts.encode(sample.prompt, self.config, tokenizer))
            generator = np.random.default_rng(
                [seed, repeats[sample.prompt], content_hash(str(ids))]
            )
            rows.append(Row(ids, Sampler(options, generator, tokenizer.vocab_size)))
            repeats[sample.prompt] += 1
        return rows

    def _write_batch(self, samples: list[Sample], rows: list[Row]) -> Iterator[str]:
        detokenizers = {}
        for row, sample in zip(rows, samples, strict=True):
            is_new_text = not prompts.echo(sample.prompt, self.config)
            detokenizers[row] = Detokenizer(sample, self.tokenizer, self.options.stop, is_new_text)
        block_size, first = self.config.model.block_size, rows[0]
        if len(rows) > 1:
            steps = generate_batch(self.model, rows, block_size)
        else:
            one_text = self.kept.generate if self.kept else partial(generate, self.model)
            steps = ([(first, t)] for t in one_text(first.ids, block_size, first.sampler))
        for remaining in reversed(range(self.options.max_new_tokens)):
            # This is entered for each token, so that it does not reach code that reads a stream.
            with self.evaluating():
                tokens = next(steps)
            for row, token in tokens:
                yield detokenizers[row].write(token, is_last=not remaining)
                row.is_done = detokenizers[row].has_stopped
            if all(row.is_done for row, _ in tokens):
                return


@torch.inference_mode()
def cache_works(model: nn.Module, config: ModelConfig, vocab_size: int) -> bool:
    """A user's layer may take the cache and not use it, and would then write the wrong text."""
    block_size, options = config.block_size, SampleConfig()
    if not config.has_own_code:
        return supports_cache(model)
    if block_size < 3 or not supports_cache(model):
        return False
    ids = [token % vocab_size for token in range(min(block_size, 48))]
    expected, _ = prefill(model, [ids], block_size, options)
    _, cache = prefill(model, [ids[:-1]], block_size, options)
    assert cache
    difference = np.abs(decode(model, ids[-1:], cache) - expected).max()
    return difference <= 1e-3 * np.abs(expected).max()
