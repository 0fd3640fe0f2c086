"""One HTML file that opens a model up on one prompt."""

import base64
import json
from importlib import resources
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mingpt.data.tokenizers import Tokenizer
from mingpt.errors import UserError
from mingpt.hardware.devices import count_parameters
from mingpt.hardware.kernels import explicit_attention
from mingpt.hardware.runtime import evaluating
from mingpt.inference.language_model import LanguageModel
from mingpt.inspection.probes import attention_cores, attention_layers, blocks_of, outputs_of
from mingpt.model import GPT
from mingpt.sampling import apply_repetition_penalty

MAX_TOKENS = 256  # the attention weights grow with its square
EXACT_TOKENS = 256  # of each next-token distribution. The less likely ones are kept in groups.
TAIL_GROUPS = 512
LENS_TOKENS = 5


def explain(lm: LanguageModel, prompt: str, title: str) -> str:
    ids = lm.prompt_ids(prompt)
    limit = min(MAX_TOKENS, lm.config.model.block_size)
    if len(ids) > limit:
        raise UserError(f"The prompt has {len(ids)} tokens, and this model's page holds {limit}.")
    data = _measure(lm, ids) | {
        "title": title,
        "parameters": count_parameters(lm.model),
        "tokens": _describe_tokens(ids, lm.tokenizer),
        "defaults": lm.options().model_dump(include={"temperature", "top_k", "top_p", "min_p"}),
    }
    assets = resources.files("mingpt.inspection") / "page"
    page = (assets / "page.html").read_text("utf-8")
    for name in ("page.css", "page.js"):
        page = page.replace(f"/* {name} */", (assets / name).read_text("utf-8"))
    # With no '<' in it, nothing in the user's text can end the script element.
    content = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return page.replace("/* data */", content)


def _measure(lm: LanguageModel, ids: list[int]) -> dict[str, Any]:
    model, size = lm.fast_model(), lm.tokenizer.vocab_size
    x = torch.tensor([ids], device=next(model.parameters()).device)
    softmaxes: list[nn.Module] = [core.softmax for core in attention_cores(model)]
    with evaluating(lm.model), explicit_attention(model):
        with outputs_of(blocks_of(model)) as streams, outputs_of(softmaxes) as weights:
            logits = model(x, None)[0][0, :, :size].float().cpu()  # [T, V]
        # What each layer would have predicted: its output, sent straight to the head.
        lens = []
        if isinstance(model, GPT):
            guesses = (model.lm_head(model.ln_f(stream))[0] for stream in streams)  # [T, V]
            lens = [guess.softmax(-1).topk(min(LENS_TOKENS, size)) for guess in guesses]
    losses = nn.functional.cross_entropy(logits[:-1], x[0, 1:].cpu(), reduction="none")
    options = lm.options()
    distributions = [
        _distribution(apply_repetition_penalty(row.numpy(), options, ids[: place + 1]))
        for place, row in enumerate(logits)
    ]
    named = {token for entry in distributions for token in entry["ids"]}
    named |= {token for top in lens for token in top.indices.flatten().tolist()} | set(ids)
    return {
        "losses": _rounded(losses),
        "next": distributions,
        "lens": [{"ids": top.indices.tolist(), "p": _rounded(top.values)} for top in lens],
        "attention": [
            {"block": block, "heads": w.shape[1], "weights": _triangles(w[0])}
            for block, w in zip(attention_layers(model), weights, strict=False)
        ],
        "labels": {token: lm.tokenizer.label(token) for token in named},
        "vocabulary": size,
    }


def _rounded(tensor: Tensor) -> Any:
    return tensor.cpu().double().round(decimals=5).tolist()


def _triangles(weights: Tensor) -> str:
    """The visible half of [H, T, T], row after row, as 16-bit fractions in base64."""
    rows, columns = torch.tril_indices(*weights.shape[1:])
    fractions = (weights.float().cpu()[:, rows, columns] * 65535).round().numpy()
    return base64.b64encode(fractions.astype("<u2").tobytes()).decode()


def _distribution(logits: Any) -> dict[str, Any]:
    """Logits from the highest down. In the tail, one mean stands for `counts` close neighbours."""
    order = np.argsort(-logits, stable=True)
    ranked = logits[order] - logits.max()
    exact = min(EXACT_TOKENS, len(ranked))
    starts = np.unique(np.r_[:exact, np.geomspace(exact, len(ranked), TAIL_GROUPS).astype(int)])
    starts = starts[starts < len(ranked)]
    counts = np.diff(starts, append=len(ranked))
    means = np.add.reduceat(ranked, starts) / counts
    return {
        "ids": order[:20].tolist(),
        "logits": means.round(5).tolist(),
        "counts": counts.tolist(),
    }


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
        size = len(text[-1].encode())
        part = f"{size - (last - end)}/{size}" if last - first > len(piece) else ""
        tokens.append({"id": token, "text": text, "part": part})
    return tokens
