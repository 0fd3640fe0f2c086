"""A reading: all that the page shows of one model on one text, as JSON values."""

import base64
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mingpt.data.tokenizers import Ids, Tokenizer
from mingpt.errors import RunFailed
from mingpt.inference.detokenizer import Sample
from mingpt.inference.language_model import LanguageModel
from mingpt.model import GPT
from mingpt.sampling import Floats, apply_repetition_penalty
from mingpt.tensors.holding import holding
from mingpt.tensors.sites import attention_sites, sites_of

EXACT_TOKENS = 256  # of each next-token distribution. The less likely ones are kept in groups.
TAIL_GROUPS = 512
LISTED_TOKENS, LENS_TOKENS = 12, 5
LENS_POSITIONS = 128
SAMPLE_TOKENS, SAMPLE_ITEMS = 80, 6


def read(
    lm: LanguageModel, ids: list[int], off: Sequence[str], with_sample: bool
) -> dict[str, Any]:
    """`off` names the heads and sublayers that are zeroed."""
    model, tokenizer = lm.fast_model(), lm.tokenizer
    x = torch.tensor([ids], device=next(model.parameters()).device)
    attention = attention_sites(model, "weights")
    streams = [site for site in sites_of(model) if site.role == "block"]
    with lm.evaluating():
        with lm.ablate(*off), holding(model, [*attention.values(), *streams]) as held:
            logits = _logits(model, x, tokenizer)  # [T, V]
        lens = _lens(model, [held[site] for site in streams if site in held], tokenizer)
        intact = _penalised(_logits(model, x, tokenizer), lm, ids) if off else None

    losses = nn.functional.cross_entropy(logits[:-1], x[0, 1:].cpu(), reduction="none")
    scores = _penalised(logits, lm, ids)
    listed = torch.from_numpy(scores).topk(min(LISTED_TOKENS, tokenizer.vocab_size)).indices.numpy()
    named = {*ids, *listed.flat, *(token for layer in lens for token in np.ravel(layer["ids"]))}
    reading = {
        "step": lm.step,
        "off": list(off),
        "tokens": _describe_tokens(ids, tokenizer),
        "losses": _rounded(losses),
        "next": {"ids": listed.tolist(), "logits": _grouped(scores)},
        "lens": lens,
        "attention": [
            {"block": block, "heads": held[site].shape[1], "weights": _triangles(held[site][0])}
            for block, site in attention.items()
            if site in held
        ],
    }
    if intact is not None:  # to show how far the prediction has moved
        listed_logits = np.take_along_axis(intact, listed, axis=1).astype(np.float32)
        likeliest = intact.argmax(axis=1)
        named |= {*likeliest}
        reading["intact"] = {
            "logits": _grouped(intact),
            "listed": _base64(listed_logits.astype("<f4")),
            "likeliest": likeliest.tolist(),
        }
    if with_sample:
        with lm.ablate(*off):
            reading["sample"] = _sample(lm, ids)
    return reading | {"labels": {int(token): tokenizer.label(token) for token in named}}


def _logits(model: nn.Module, x: Tensor, tokenizer: Tokenizer) -> Tensor:
    logits = model(x, None)[0][0, :, : tokenizer.vocab_size].float().cpu()
    if not logits.amax(dim=1).isfinite().all():
        raise RunFailed("The model's logits are not finite, so there is nothing to show.")
    return logits


def _lens(model: nn.Module, streams: list[Tensor], tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """What each block would have predicted: its output, sent straight to the head."""
    if not isinstance(model, GPT):
        return []
    size = tokenizer.vocab_size
    guesses: list[Any] = []
    # Several blocks share one product, so that the head's matrix is seldom read from memory.
    for together in torch.cat(streams).split(max(1, LENS_POSITIONS // streams[0].shape[1])):
        logits = model.lm_head(model.ln_f(together))[..., :size]  # [blocks, T, V]
        top = logits.topk(min(LENS_TOKENS, size))
        best = top.values[..., :1]
        chances = (top.values - best).exp() / logits.sub_(best).exp_().sum(-1, keepdim=True)
        guesses += zip(top.indices.tolist(), _rounded(chances), strict=True)
    return [{"ids": ids, "p": chances} for ids, chances in guesses]


def _penalised(logits: Tensor, lm: LanguageModel, ids: list[int]) -> Floats:
    """As the sampler sees them, and with each position's highest at 0."""
    options = lm.options()
    rows = (
        apply_repetition_penalty(row, options, ids[: n + 1]) for n, row in enumerate(logits.numpy())
    )
    return np.stack([(row - row.max()).astype(np.float32) for row in rows])


def group_sizes(vocab_size: int) -> Ids:
    """How many tokens each number of `_grouped` stands for."""
    exact = min(EXACT_TOKENS, vocab_size)
    starts = np.unique(np.r_[:exact, np.geomspace(exact, vocab_size, TAIL_GROUPS).astype(int)])
    return np.diff(starts[starts < vocab_size], append=vocab_size)


def _grouped(logits: Floats) -> str:
    """Each row from its highest logit down. In the tail, a mean stands for close neighbours."""
    sizes, ranked = group_sizes(logits.shape[1]), np.sort(logits, axis=1)[:, ::-1]
    sums = np.add.reduceat(ranked, sizes.cumsum() - sizes, axis=1, dtype=np.float64)
    return _base64((sums / sizes).astype("<f4"))


def _triangles(weights: Tensor) -> str:
    """The visible half of [H, T, T], row after row, as 16-bit fractions."""
    rows, columns = torch.tril_indices(*weights.shape[1:])
    return _base64((weights.float().cpu()[:, rows, columns] * 65535).round().numpy().astype("<u2"))


def _base64(array: NDArray[Any]) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _rounded(tensor: Tensor) -> Any:
    return tensor.cpu().double().nan_to_num().round(decimals=5).tolist()


def _sample(lm: LanguageModel, ids: list[int]) -> str:
    """It goes on from the text, or for a list has new items. Each step draws the same numbers."""
    options = lm.options(seed=0, max_new_tokens=min(SAMPLE_TOKENS, lm.config.sample.max_new_tokens))
    samples = [Sample("…", prompt_ids=ids)]
    if lm.config.data.format == "lines":
        samples = [Sample("") for _ in range(SAMPLE_ITEMS)]
    for _ in lm.write(samples, options):
        pass
    return "\n".join(sample.prompt + sample.text for sample in samples)


def _describe_tokens(ids: list[int], tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """A token that holds part of a character shows it whole, with the bytes read so far: 2/3."""
    pieces = [tokenizer.token_bytes[token] for token in ids]
    content = b"".join(pieces) + b" "
    tokens = []
    for token, piece, end in zip(ids, pieces, accumulate(map(len, pieces)), strict=True):
        first, last = end - len(piece), end
        while first > 0 and content[first] & 0xC0 == 0x80:  # UTF-8's continuation bytes
            first -= 1
        while content[last] & 0xC0 == 0x80:
            last += 1
        text = content[first:last].decode(errors="replace")
        is_part = last - first > len(piece) and "\ufffd" not in text
        size = len(text[-1:].encode())
        part = f"{size - (last - end)}/{size}" if is_part else ""
        tokens.append({"id": token, "text": text, "part": part})
    return tokens
