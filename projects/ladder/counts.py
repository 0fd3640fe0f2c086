"""The ground below the ladder: a bigram model without training, from a table of counts."""

import math
from pathlib import Path

import torch

from mingpt.config import load_config
from mingpt.data.training_data import load_data

data = load_data(load_config(Path(__file__).with_name("bigram.yaml")))
V = data.tokenizer.vocab_size


def count_pairs(dataset) -> torch.Tensor:
    """[V, V]: how often each letter is followed by each other."""
    x, y = (torch.cat(side) for side in zip(*dataset, strict=True))
    return torch.bincount(x * V + y, minlength=V * V).view(V, V)


counts = count_pairs(data.train) + 0.5  # so that a pair that was never seen is not impossible
probabilities = counts / counts.sum(dim=1, keepdim=True)
held_out = count_pairs(data.val)
loss = float(-(held_out * probabilities.log()).sum() / held_out.sum())
print(f"loss {loss:.4f}  bits per byte {loss / math.log(2):.4f}")
