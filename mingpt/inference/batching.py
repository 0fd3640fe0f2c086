"""The loop of sampling.py for many texts at once. A text is the same in a batch as alone."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from mingpt.sampling import Sampler, decode, prefill, slide


@dataclass(eq=False)
class Row:
    ids: list[int]  # the prompt, and then each new token
    sampler: Sampler
    is_done: bool = False  # the caller sets this to take the row out of the batch


@torch.inference_mode()
def generate_batch(
    model: nn.Module, rows: list[Row], block_size: int
) -> Iterator[list[tuple[Row, int]]]:
    """Yield the next token of each row that is not done, until all are."""
    options = rows[0].sampler.options
    contexts = [row.ids[-block_size:] for row in rows]
    logits, cache = prefill(model, contexts, block_size, options)  # [rows, V]
    for _ in range(options.max_new_tokens):
        for row, context, row_logits in zip(rows, contexts, logits, strict=True):
            row.ids.append(row.sampler.draw(row_logits, row.ids))
            context.append(row.ids[-1])
        yield [(row, row.ids[-1]) for row in rows]

        live = [place for place, row in enumerate(rows) if not row.is_done]
        if not live:
            return
        if cache and len(live) < len(rows):
            cache.keep_rows(live)
        rows, contexts = [rows[place] for place in live], [contexts[place] for place in live]
        full = [place for place, context in enumerate(contexts) if len(context) > block_size]
        contexts = [slide(context, block_size, options) for context in contexts]
        if cache is None or len(full) == len(rows):
            logits, cache = prefill(model, contexts, block_size, options)
            continue
        if full:  # these have no room for another token, and their result is replaced below
            cache.set_lengths([0 if i in full else n for i, n in enumerate(cache.lengths)])
        logits = decode(model, [row.ids[-1] for row in rows], cache)
        if full:
            logits[full], fresh = prefill(model, [contexts[i] for i in full], block_size, options)
            assert fresh
            cache.replace_rows(full, fresh)
