"""A GPT, from the inside out: attention, the MLP, a block, the whole network.

B is the batch size, T the number of positions, C the width, H the number of heads, D = C / H the
size of a head and V the size of the vocabulary. Layers have the names that GPT-2's files give them.

A first reading can skip two things. `cache` is only used to generate text (see sampling.py). The
lines marked "optional" switch on parts of later architectures, and do nothing in GPT-2.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mingpt import layers
from mingpt.config import ModelConfig
from mingpt.layers import KVCache

__all__ = ["GPT", "MLP", "AttentionCore", "Block", "CausalSelfAttention", "KVCache", "TokenLoss"]


class CausalSelfAttention(nn.Module):
    """Multi-head attention in which each position sees itself and the positions before it."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        C, H, D = config.n_embd, config.n_head, config.head_size
        self.c_attn = nn.Linear(C, sum(config.qkv_widths), config.has_qkv_bias)  # C to 3C: q, k, v
        self.q_norm, self.k_norm, self.rope = layers.query_key_parts(config)  # optional
        self.core = AttentionCore(config)
        self.c_proj = nn.Linear(H * D, C, bias=config.bias)  # the output projection
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        B, T, _ = x.shape
        D = self.config.head_size
        q, k, v = self.c_attn(x).split(self.config.qkv_widths, dim=2)  # each [B, T, C]
        q, k, v = (z.view(B, T, -1, D).transpose(1, 2) for z in (q, k, v))  # each [B, H, T, D]
        q, k = layers.normalise_and_rotate(self, q, k, cache)  # optional
        if cache is not None:
            k, v = cache.update(self, k, v)  # prepend the keys and values of earlier positions
        y = self.core(q, k, v, self.score_bias(x, cache))  # [B, H, T, D]
        y = y.transpose(1, 2).reshape(B, T, -1)  # [B, T, C]: the heads side by side
        return self.dropout(self.c_proj(y))  # [B, T, C]

    def score_bias(self, x: Tensor, cache: KVCache | None) -> Tensor | float:
        """An optional term for the scores, beside AttentionCore's causal mask. It is 0 in GPT-2."""
        return layers.key_mask(x, cache, self.config.window)


class AttentionCore(nn.Module):
    """softmax(q kᵀ / √D) v. Its steps are modules so that `mingpt trace` can watch them."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.softmax = nn.Softmax(dim=-1)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | float = 0.0) -> Tensor:
        _, H, T, D = q.shape
        S = k.shape[2]  # the number of keys: T, plus any that come from the cache
        k, v = layers.repeat_shared_heads(k, v, H)  # optional
        scores = (q / math.sqrt(D)) @ k.transpose(2, 3)  # [B, H, T, S]
        # Later keys get -inf, and so a weight of 0. Without a cache S = T, and this is triu(1).
        causal_mask = scores.new_full((T, S), -math.inf).triu(S - T + 1)
        scores += causal_mask + bias
        weights = self.softmax(scores)  # [B, H, T, S], and each row sums to 1
        return self.dropout(weights) @ v  # [B, H, T, D]


class MLP(nn.Module):
    """The paper's feed-forward network, which works on each position separately."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.c_fc = nn.Linear(config.n_embd, config.fc_width, bias=config.bias)  # C to 4C
        self.activation = layers.make_activation(config)  # nn.GELU in GPT-2
        self.c_proj = nn.Linear(config.mlp_width, config.n_embd, bias=config.bias)  # 4C to C
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = self.activation(self.c_fc(x))  # [B, T, 4C]
        return self.dropout(self.c_proj(x))  # [B, T, C]


MakeModule = Callable[[ModelConfig], nn.Module]  # such as the classes of this file


class Block(nn.Module):
    """Attention and then the MLP. Unlike in the paper, each norm comes before its sublayer."""

    def __init__(self, config: ModelConfig, attention: MakeModule = CausalSelfAttention) -> None:
        super().__init__()
        self.ln_1 = layers.make_norm(config)  # nn.LayerNorm in GPT-2
        self.attn = attention(config)
        self.ln_2 = layers.make_norm(config)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        x = x + self.attn(self.ln_1(x), cache)
        return x + self.mlp(self.ln_2(x))  # [B, T, C]


class GPT(nn.Module):
    """Embeddings, a stack of blocks, and a head that scores each token as the next one."""

    def __init__(self, config: ModelConfig, block: MakeModule = Block) -> None:
        super().__init__()
        self.config = config
        C, V = config.n_embd, config.vocab_size
        self.wte = nn.Embedding(V, C)  # the token embeddings
        # The position embeddings are learned, where the paper has fixed sines and cosines.
        self.wpe = nn.Embedding(config.block_size, C) if config.position == "learned" else None
        self.ln_e = layers.make_norm(config) if config.embedding_norm else nn.Identity()  # optional
        self.dropout = nn.Dropout(config.dropout)
        self.h = nn.ModuleList(block(config) for _ in range(config.n_layer))  # the hidden layers
        self.ln_f = layers.make_norm(config) if config.final_norm else nn.Identity()  # final norm
        self.lm_head = nn.Linear(C, V, bias=False)
        self.loss = TokenLoss()
        if config.tie_head:
            self.lm_head.weight = self.wte.weight  # weight tying: the two share one matrix
        self.init_weights()
        layers.rewire_blocks(self, config, Block)  # optional

    def init_weights(self) -> None:
        """Matrices start as small random numbers, and biases at zero.

        In GPT-2 their standard deviation is 0.02. It is smaller for each `c_proj`, because all of
        their outputs add up along the residual connections.
        """
        for name, parameter in self.named_parameters():
            layer, _, kind = name.rpartition(".")
            if isinstance(self.get_submodule(layer), nn.Linear | nn.Embedding):
                nn.init.normal_(parameter, std=self.config.std_of(layer))
                if kind == "bias":
                    nn.init.zeros_(parameter)

    def forward(
        self,
        ids: Tensor,  # [B, T]
        targets: Tensor | None = None,  # [B, T]: the token that follows each of `ids`
        *,
        cache: KVCache | None = None,
        logits_at: Tensor | None = None,  # [B]: compute logits only at this position of each row
    ) -> tuple[Tensor, Tensor | None]:
        positions = layers.positions(ids, cache, self.config.block_size)  # 0, 1, ... T - 1
        x = self.wte(ids)  # [B, T, C]
        if self.wpe is not None:
            x = x + self.wpe(positions)
        x = self.dropout(self.ln_e(x))
        for block in self.h:
            x = block(x, cache)  # [B, T, C]
        if logits_at is not None:
            x = x.take_along_dim(logits_at[:, None, None], dim=1)  # [B, 1, C]
        logits = self.lm_head(self.ln_f(x))  # [B, T, V]
        if targets is None:
            return logits, None
        return logits, self.loss(logits.flatten(0, 1), targets.flatten())


IGNORED = -1  # a target that the loss leaves out, such as padding


class TokenLoss(nn.Module):
    """The mean of -ln p(target) over the targets that are not IGNORED."""

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:  # [B·T, V] and [B·T]
        total = F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")
        # PyTorch's own mean would be NaN if every target were ignored.
        return total / torch.count_nonzero(targets != IGNORED).clamp(min=1)
