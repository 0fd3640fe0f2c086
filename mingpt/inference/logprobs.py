"""How likely a model finds given continuations of prompts."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mingpt.data import ExampleDataset
from mingpt.data.tokenizers import Ids, Tokenizer
from mingpt.errors import UserError
from mingpt.model import IGNORED

BATCH_TOKENS = 2**10
Texts = str | Sequence[str]
Example = tuple[list[int], list[int]]  # the ids that are given, and those that are scored


def paired(prompts: Texts, continuations: Texts) -> list[tuple[str, str]]:
    """A single text on one side goes with each text on the other."""
    given = [_as_list(prompts), _as_list(continuations)]
    if not all(isinstance(text, str) for side in given for text in side):
        raise UserError("Prompts and continuations are strings, or lists of strings.")
    sides = [
        given[0] * len(given[1]) if isinstance(prompts, str) else given[0],
        given[1] * len(given[0]) if isinstance(continuations, str) else given[1],
    ]
    if len(sides[0]) != len(sides[1]):
        raise UserError(f"There are {len(sides[0])} prompts but {len(sides[1])} continuations.")
    return list(zip(*sides, strict=True))


def _as_list(texts: Texts) -> list[str]:
    return list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]


def log_probabilities(
    model: nn.Module, examples: list[Example], tokenizer: Tokenizer, block_size: int
) -> list[float]:
    """The sum of ln p over each example's scored tokens. A long one is read as `eval` reads it."""
    totals = np.zeros(len(examples))
    scored = np.flatnonzero([len(continuation) for _, continuation in examples])
    if not len(scored):
        return totals.tolist()
    lengths = np.array([[len(part) for part in examples[number]] for number in scored])
    ends = lengths.sum(1).cumsum()
    index = np.stack([ends - lengths.sum(1), ends - lengths[:, 1], ends], axis=1)
    ids = np.concatenate([part for number in scored for part in examples[number]])
    dataset = ExampleDataset(ids, index, tokenizer, block_size)

    device = next(model.parameters()).device
    starts, _, window_ends = dataset.spans(np.arange(len(dataset)))
    owners = scored[ends.searchsorted(window_ends)]  # the example that each window is part of
    for windows, inputs, rows in _batches(dataset, starts, window_ends):
        x, y = dataset.batch(inputs)[0], dataset.batch(windows)[1]
        logits = model(x.to(device), None)[0][..., : tokenizer.vocab_size]  # [B, T, V]
        sums = _sums(logits, torch.from_numpy(rows).to(device), y.to(device))
        np.add.at(totals, owners[windows], sums)
    return totals.tolist()


def _batches(dataset: ExampleDataset, starts: Ids, ends: Ids) -> Iterator[tuple[Ids, Ids, Ids]]:
    """The windows to score, those that the model reads for them, and the row of each among those.

    What fits one batch runs as it was given. Otherwise windows of like length go together, and
    those with the same input, such as one prompt before several single tokens, share a row.
    """
    everything, lengths = np.arange(len(starts)), ends - starts - 1
    if len(starts) * lengths.max() <= BATCH_TOKENS:
        yield everything, everything, everything
        return
    alike: dict[bytes, list[int]] = {}
    for window in (-lengths).argsort(stable=True):
        alike.setdefault(dataset.ids[starts[window] : ends[window] - 1].tobytes(), []).append(
            window
        )
    groups, first = list(alike.values()), 0
    while first < len(groups):
        batch = groups[first : first + max(1, BATCH_TOKENS // lengths[groups[first][0]])]
        rows = np.repeat(np.arange(len(batch)), [len(group) for group in batch])
        yield np.concatenate(batch), np.array([group[0] for group in batch]), rows
        first += len(batch)


def _sums(logits: Tensor, rows: Tensor, y: Tensor) -> list[float]:
    """Row i of `y` holds targets for row `rows[i]` of `logits`."""
    window, position = (y != IGNORED).nonzero().T
    needed, place = (rows[window] * logits.shape[1] + position).unique(return_inverse=True)
    log_p = logits.flatten(0, 1)[needed].float().log_softmax(-1)[place, y[window, position]]
    return torch.zeros(len(y)).double().index_add(0, window.cpu(), log_p.cpu().double()).tolist()
