"""A model's loss over a dataset: what `val_loss` and `mingpt eval` report."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from mingpt.data.batches import Batch, collate
from mingpt.data.held_out import dataset_to_score
from mingpt.data.tokenizers import Ids, Tokenizer
from mingpt.hardware.memory import explaining_out_of_memory
from mingpt.hardware.neighbours import yielding_to_busy_neighbours
from mingpt.hardware.ranks import Ranks
from mingpt.hardware.runtime import Runtime, evaluating
from mingpt.inference.answers import Answer, answer_all
from mingpt.inference.language_model import LanguageModel
from mingpt.model import GPT, IGNORED
from mingpt.support.randomness import generators_preserved
from mingpt.support.terminal import progress_bar

BATCH_TOKENS = 2**11  # small enough for a CPU's cache, and for GPT-2's logits on a small GPU
EXAMPLES_PER_READ = 1024  # a fixed number, so a dataset's random draws ignore the batch size


@dataclass(frozen=True)
class Score:
    nats: float
    tokens: int
    bytes: int
    is_complete: bool = True
    answers: Sequence[Answer] = ()  # only if they were asked for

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

    @property
    def exact_match(self) -> float:
        return sum(answer.is_right for answer in self.answers) / max(1, len(self.answers))


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def score(
    model: nn.Module,
    dataset: Any,
    runtime: Runtime,
    *,
    indices: Ids | None = None,  # the examples to score, if not all
    batch_size: int | None = None,
    tokenizer: Tokenizer | None = None,  # to count the targets' bytes
    ranks: Ranks | None = None,  # to share the work
    on_progress: Callable[[float], None] = lambda examples: None,
    should_stop: Callable[[], bool] = lambda: False,
) -> Score:
    """Every target counts the same, whichever batch or rank it falls in."""
    indices = np.arange(len(dataset)) if indices is None else indices
    rank, rank_count = (ranks.index, ranks.count) if ranks else (0, 1)
    nats = tokens = size_in_bytes = has_stopped = 0.0
    with evaluating(model), runtime.autocast():
        for batch in _batches(dataset, indices, batch_size, rank, rank_count):
            if has_stopped := should_stop():
                break
            if count := batch.target_count:
                loss = model(runtime.to_device(batch.x), runtime.to_device(batch.y))[1]
                nats += loss.item() * count
                tokens += count
                if tokenizer:
                    size_in_bytes += tokenizer.byte_counts[
                        batch.y[batch.y != IGNORED].numpy()
                    ].sum()
            on_progress(len(batch.x) * rank_count)
    totals = torch.tensor([nats, tokens, size_in_bytes, has_stopped], dtype=torch.float64)
    nats, tokens, size_in_bytes, has_stopped = (ranks.sum(totals) if ranks else totals).tolist()
    return Score(nats, int(tokens), int(size_in_bytes), is_complete=not has_stopped)


def _batches(
    dataset: Any, indices: Ids, batch_size: int | None, rank: int, rank_count: int
) -> Iterator[Batch]:
    for start in range(0, len(indices), EXAMPLES_PER_READ):
        examples = collate(dataset, indices[start : start + EXAMPLES_PER_READ], seed=start)
        size = batch_size or max(1, BATCH_TOKENS // examples.x[0].numel())
        yield from examples.parts(size, rank, rank_count)


@generators_preserved()
def evaluate(
    lm: LanguageModel,
    data: str | Path | None = None,
    block_size: int | None = None,
    config: str | Path | None = None,
    encoding: str | None = None,
    answers: bool = False,  # for pairs and chats, also write each answer and compare it
) -> Score:
    """Score the model's own validation split, that of `config`, or all of `data`.

    Windows do not overlap, and every token counts but the first of a stream.
    """
    model, trained = lm.fast_model(), lm.config
    if isinstance(model, GPT) and model.wpe is None and (block_size or 0) > model.config.block_size:
        # Without a table of positions, a model can be tried on longer windows than it has seen.
        trained = trained.with_values("model", block_size=block_size)
        model = copy.copy(model)
        model.config = trained.model
    dataset, read_by = dataset_to_score(
        trained, lm.tokenizer, lm.data_fingerprint, data, block_size, config, encoding, answers
    )
    written = answer_all(lm, dataset, read_by) if answers else ()
    runtime = Runtime(next(model.parameters()).device)
    with (
        progress_bar("Scoring", len(dataset)) as advance,
        explaining_out_of_memory("Try --device cpu."),
        lm.evaluating(),
        yielding_to_busy_neighbours(),
    ):
        result = score(model, dataset, runtime, tokenizer=lm.tokenizer, on_progress=advance)
    return replace(result, answers=written)
