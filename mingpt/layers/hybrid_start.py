"""A hybrid's first weights, with which it learns sooner than with random ones.

Much of a short run goes into learning to copy: having seen "A B", to predict B after the next A.
That takes one layer that gives each position the token before it, and an attention that looks for
the present token among those. Both are wired up here, and training takes it from there.
"""

import math
from typing import Any

import torch
from torch import nn

from mingpt.config import ModelConfig
from mingpt.layers.short_convolution import EMBEDDING_OFFSET, TAPS, ConvolutionBlock

PREVIOUS_TOKEN_SHARE = 0.8  # its size in the residual stream, beside the present token's


@torch.no_grad()
def start_hybrid(model: Any, config: ModelConfig) -> None:
    table = getattr(model, "wte", None)
    # A model that is only measured has no numbers, and arithmetic on it takes a second to import.
    if not isinstance(table, nn.Embedding) or table.weight.is_meta:
        return
    model.wte.weight.add_(EMBEDDING_OFFSET * config.std_of("wte"))
    first, second, *_ = list(getattr(model, "h", [])) + [None, None]
    c_attn = getattr(getattr(second, "attn", None), "c_attn", None)
    if not isinstance(first, ConvolutionBlock) or c_attn is None or config.attention_class:
        return

    C, D = config.n_embd, config.head_size
    centre = torch.eye(C) - 1 / C  # takes the offset out again
    # The previous token is stored with its channels moved on by one, so the two do not mix.
    convolution, size = first.conv, PREVIOUS_TOKEN_SHARE * config.std_of("wte")
    convolution.c_in.weight[2 * C :] = centre
    convolution.taps.view(TAPS, C)[-2] = 1
    convolution.c_proj.weight.copy_(size * centre.roll(1, dims=0))

    # A query reads the present token, and a key reads the previous one.
    q, k, _ = (part.view(-1, D, C) for part in c_attn.weight.split(config.qkv_widths))
    channels = torch.arange(len(k) * D) % C
    reads = config.init_std * math.sqrt(C) * centre[channels].view(-1, D, C)
    q[:: len(q) // len(k)], k[:] = reads, reads.roll(1, dims=2)
