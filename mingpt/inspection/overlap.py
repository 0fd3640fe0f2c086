"""How much of the validation data also stands in the training data."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mingpt.data.batches import collate, spread
from mingpt.data.datasets import TokenDataset
from mingpt.data.tokenizers import Ids
from mingpt.model import IGNORED

PROBES = 4096
MAX_TRAINING_TOKENS = 50_000_000
MAX_TRAINING_EXAMPLES = 200_000
CHUNK = 2**20


def shared_with_training(train: Any, val: Any) -> tuple[float, str]:
    """The share, from a sample of validation, and the unit that was compared."""
    if isinstance(train, TokenDataset) and train.is_stream and isinstance(val, TokenDataset):
        # Long enough that ordinary phrases do not count: about 64 characters.
        length = 64 if train.tokenizer.byte_counts[val.ids[:PROBES]].mean() < 2 else 32
        length = min(length, 2 ** (len(val.ids).bit_length() - 1))
        probes = _window_hashes(val.ids[: 16 * CHUNK], length)
        probes = np.sort(probes[spread(probes, PROBES)])
        found: set[int] = set()
        for start in range(0, min(len(train.ids), MAX_TRAINING_TOKENS), CHUNK):
            hashes = _window_hashes(train.ids[start : start + CHUNK + length], length)
            found.update(hashes[probes.take(probes.searchsorted(hashes), mode="clip") == hashes])
        limit = "" if len(train.ids) <= MAX_TRAINING_TOKENS else " (in the first 50M tokens)"
        return np.mean([probe in found for probe in probes]).item(), f"{length}-token runs{limit}"
    known = set(_example_hashes(train, MAX_TRAINING_EXAMPLES))
    limit = "" if len(train) <= MAX_TRAINING_EXAMPLES else " (in 200,000 training ones)"
    is_known = [key in known for key in _example_hashes(val, PROBES)]
    return np.mean(is_known).item(), f"examples{limit}"


def _window_hashes(ids: Ids, length: int) -> NDArray[np.uint64]:
    """One number for each run of `length` ids, a power of two, by joining halves."""
    hashes, covered = ids.astype(np.uint64), 1
    while covered < length:
        mixed = hashes * np.uint64(0x9E3779B97F4A7C15)
        hashes = (mixed ^ (mixed >> np.uint64(29)))[:-covered] + hashes[covered:]
        covered *= 2
    return hashes


def _example_hashes(dataset: Any, count: int) -> list[int]:
    indices, hashes = spread(dataset, count), []
    for start in range(0, len(indices), 1024):
        batch = collate(dataset, indices[start : start + 1024], seed=start)
        for row, (x, y) in enumerate(zip(batch.x.numpy(), batch.y.numpy(), strict=True)):
            x = x if batch.lengths is None else x[: batch.lengths[row]]
            hashes.append(hash((x.tobytes(), y[y != IGNORED].tobytes())))
    return hashes
