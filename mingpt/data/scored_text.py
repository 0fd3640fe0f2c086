"""Which text a run's validation loss is about. Only runs that agree in it can be ranked."""

import hashlib
from itertools import islice
from typing import Any

from mingpt.data.batches import collate, fingerprint_of, fixed_subset
from mingpt.data.datasets import ExampleDataset, TokenDataset
from mingpt.data.tokenizers import Ids, Tokenizer
from mingpt.data.training_data import Data
from mingpt.model import IGNORED
from mingpt.support.files import digest

# A long split is known by so much of its two ends, or by its first answers and their number.
MAX_BYTES, MAX_ANSWERS = 2**16, 2000


def describe_validation(data: Data, eval_tokens: int) -> dict[str, Any]:
    """The entries of run.json that docs/checkpoints.md describes."""
    subset = fixed_subset(data.val, eval_tokens)
    y = collate(data.val, subset, seed=0).y
    targets = y[y != IGNORED].numpy()
    return {
        "val_text": _identify(data.val, data.tokenizer),
        "val_subset": digest(_hash(targets.tobytes())),
        "val_share": len(subset) / len(data.val),
        "bytes_per_token": float(data.tokenizer.byte_counts[targets].sum() / max(1, len(targets))),
    }


def _identify(dataset: Any, tokenizer: Tokenizer) -> str:
    """The same text gives the same name, whatever its tokens, templates and windows."""
    if isinstance(dataset, ExampleDataset):
        answers = [_spelled(ids, tokenizer) for _, ids in islice(dataset.turns(), MAX_ANSWERS)]
        return digest(len(dataset.index), _hash(b"\n".join(answers)))
    if isinstance(dataset, TokenDataset):
        ends = dataset.ids[: 2 * MAX_BYTES], dataset.ids[-2 * MAX_BYTES :]  # with room to strip
        start, end = (_spelled(ids, tokenizer) for ids in ends)
        return digest(_hash(start[:MAX_BYTES] + end[-MAX_BYTES:]))
    return fingerprint_of(dataset)


def _spelled(ids: Ids, tokenizer: Tokenizer) -> bytes:
    """Without special tokens and outer white space, in which tokenizers and templates differ."""
    skipped, pieces = {*tokenizer.end_tokens, *tokenizer.start}, tokenizer.token_bytes
    return b"".join([pieces[token] for token in ids.tolist() if token not in skipped]).strip()


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
