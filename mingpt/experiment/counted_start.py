"""`model.embedding_init: counts`: the embeddings and the head start from a table of counts.

A model's first hundreds of steps mostly learn which token tends to follow which. Counting finds
that out in a fraction of a second, and a matrix factorisation turns the table into vectors.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mingpt.data.tokenizers import Ids

MAX_TOKENS, PIECES = 2**22, 256  # counted at most, in this many pieces from all over the data
MAX_TYPES = 4096  # the table grows with the square of this. Rarer tokens keep their random rows.
SKIP_WEIGHT = 0.5  # of the token after the next, beside the next
SMOOTHING = 30  # imagined counts in each row, spread as the tokens are overall
TRUST = 0.7  # the head starts with this share of what the table says


@torch.no_grad()
def start_from_counts(model: Any, ids: Ids) -> None:
    embeddings, head = model.wte.weight, model.lm_head.weight  # each [V, C]
    if len(ids) > MAX_TOKENS:
        pieces = np.array_split(ids, PIECES)
        ids = np.concatenate([piece[: MAX_TOKENS // PIECES] for piece in pieces])
    tokens = torch.from_numpy(ids.astype(np.int64))
    occurrences = torch.bincount(tokens, minlength=len(head)) + 1
    shares = occurrences / occurrences.sum()
    common = occurrences.argsort(descending=True, stable=True)[:MAX_TYPES]
    share = shares[common, None]  # [N, 1]

    # How much likelier than usual each token is after each other one: their mutual information.
    counts = _pair_counts(tokens, common, len(head))  # [N, N]
    chances = (counts + SMOOTHING * share.T) / (counts.sum(1, keepdim=True) + SMOOTHING)
    table = chances.div_(share.T).log_()
    table -= share.T @ table

    # Tokens with like rows get like embeddings. Common tokens count for more.
    weight, width = share**0.25, embeddings.shape[1]
    rows, strengths, _ = torch.svd_lowrank(weight * table * weight.T, min(width, len(table)))
    rotation = torch.nn.init.orthogonal_(torch.empty(len(strengths), width))  # over all channels
    vectors = (rows / weight * strengths**0.1) @ rotation  # [N, C]
    size = (share * vectors.square()).sum().div(width).sqrt().clamp(min=1e-12)
    embeddings[common] = embeddings.mean() + embeddings.std() * vectors / size

    # The head is the least-squares fit from those embeddings to the logits that the table gives.
    inputs = model.ln_f(model.ln_e(embeddings[common]))  # [N, C]
    weighted = (share * inputs).T
    inverse = torch.linalg.inv(weighted @ inputs + 0.01 * torch.eye(width))
    usual = shares.log() - shares @ shares.log()  # [V]: the logits that know no context
    head.copy_(torch.outer(usual, inverse @ weighted.sum(1)))
    head[common] += TRUST * (inverse @ weighted @ table).T


def _pair_counts(tokens: Tensor, common: Tensor, vocab_size: int) -> Tensor:
    """How often each of the `common` tokens is followed by each."""
    size = len(common) + 1  # the last place stands for all the others
    places = torch.full([vocab_size], size - 1).index_put_([common], torch.arange(size - 1))[tokens]
    counts = torch.zeros(size * size)
    for distance, weight in ((1, 1.0), (2, SKIP_WEIGHT)):
        pairs = places[:-distance] * size + places[distance:]
        counts.index_add_(0, pairs, torch.full([len(pairs)], weight))
    return counts.view(size, size)[:-1, :-1]
