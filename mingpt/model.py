"""A GPT, from the bottom up: attention, the MLP, a block, the whole network.

B is the batch, T the positions in this call, S the positions that they can look at (T, or more
with a cache), C the width, H the heads, D = C / H the size of a head and V the vocabulary.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mingpt.config import ModelConfig
from mingpt.hardware.kernels import Dropout, Linear, fused_attention_pays, summed_cross_entropy

IGNORED = -1  # a target that the loss leaves out


class KVCache:
    """What the layers have computed for earlier positions, so that a new token costs one position.

    Each row has its own length. Whatever lies beyond it is masked, and later overwritten.
    """

    def __init__(self, rows: int, capacity: int) -> None:
        self.capacity = capacity
        self.lengths = [0] * rows
        self.buffers: dict[tuple[nn.Module, str], Tensor] = {}

    def remember(self, owner: nn.Module, name: str, new: Tensor, at: "Positions") -> Tensor:
        """Store [B, H, T, D] at its positions, and return all so far, [B, H, S, D]."""
        if (owner, name) not in self.buffers:
            B, H, _, D = new.shape
            self.buffers[owner, name] = new.new_zeros(B, H, self.capacity, D)
        buffer = self.buffers[owner, name]
        buffer.scatter_(2, at.index[:, None, :, None].expand_as(new), new)
        return buffer[:, :, : at.visible.shape[-1]]

    def keep_rows(self, rows: list[int]) -> None:
        self.buffers = {key: buffer[rows] for key, buffer in self.buffers.items()}
        self.lengths = [self.lengths[row] for row in rows]

    def replace_rows(self, rows: list[int], other: "KVCache") -> None:
        for key, buffer in self.buffers.items():
            buffer[rows] = other.buffers[key]
        for row, length in zip(rows, other.lengths, strict=True):
            self.lengths[row] = length


@dataclass
class Positions:
    """Where the tokens of one call stand. It is worked out once and given to every block."""

    index: Tensor  # [B, T], or [1, T] if all rows start at 0
    visible: Tensor  # [B, 1, T, S]: may this query look at that key?
    is_triangle: bool  # `visible` is the plain causal mask, which fused kernels know by heart
    rotation: tuple[Tensor, Tensor] | None  # RoPE's cosines and sines, each [B, 1, T, D]
    cache: KVCache | None

    @classmethod
    def of(cls, ids: Tensor, config: ModelConfig, cache: KVCache | None) -> "Positions":
        T = ids.shape[1]
        S = T + (max(cache.lengths) if cache else 0)
        if config.block_size < S:
            raise ValueError(f"{S} positions do not fit a block_size of {config.block_size}")
        keys = torch.arange(S, device=ids.device)
        index = keys[None, :T]
        if cache:
            index = index + torch.tensor(cache.lengths, device=ids.device)[:, None]
            cache.lengths = [length + T for length in cache.lengths]

        queries = index[:, None, :, None]
        visible = keys <= queries
        if config.window:
            visible &= keys > queries - config.window

        rotation = None
        if config.position == "rope":
            pairs = torch.arange(0, config.head_size, 2, device=ids.device) / config.head_size
            angles = queries * config.rope_base**-pairs  # [B, 1, T, D/2]
            cos, sin = angles.cos(), angles.sin()
            rotation = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)
        return cls(index, visible, S == T and not config.window, rotation, cache)

    def rotate(self, x: Tensor) -> Tensor:
        """RoPE turns channels i and i + D/2 by the position's angle, so q·k sees the distance."""
        if self.rotation is None:
            return x
        cos, sin = (part.to(x.dtype) for part in self.rotation)
        return x * cos + x.roll(x.shape[-1] // 2, dims=-1) * sin


def make_norm(config: ModelConfig, width: int, present: bool = True) -> nn.Module:
    if not present:
        return nn.Identity()
    if config.norm == "rmsnorm":
        return nn.RMSNorm(width, config.norm_eps, config.norm_gain)
    return nn.LayerNorm(width, config.norm_eps, config.norm_gain, config.bias)


class AttentionCore(nn.Module):
    """softmax(q kᵀ / √D) v. It has no parameters, and is a module so that hooks can watch it."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.explicit = config.attention == "explicit"
        self.softmax = nn.Softmax(dim=-1)
        self.dropout = Dropout(config.dropout)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, at: Positions) -> Tensor:
        group = q.shape[1] // k.shape[1]  # query heads that share one key and value head
        dropout = self.dropout.p if self.training else 0.0
        if not self.explicit and fused_attention_pays(q, dropout):
            mask = None if at.is_triangle else at.visible
            return F.scaled_dot_product_attention(
                q, k, v, mask, dropout, is_causal=at.is_triangle, enable_gqa=group > 1
            )

        if group > 1:
            k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
        scores = (q / math.sqrt(q.shape[-1])) @ k.mT  # [B, H, T, S]
        scores = scores + torch.where(at.visible, 0.0, -math.inf).to(scores.dtype)
        weights = self.softmax(scores)  # [B, H, T, S], and each row sums to 1
        return self.dropout(weights) @ v  # [B, H, T, D]


class CausalSelfAttention(nn.Module):
    """Each position gathers from those before it what its queries ask for."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.heads = [config.n_head, config.kv_heads, config.kv_heads]  # of q, k and v
        self.c_attn = Linear(config.n_embd, sum(self.heads) * config.head_size, config.bias)
        self.q_norm = make_norm(config, config.head_size, config.qk_norm)
        self.k_norm = make_norm(config, config.head_size, config.qk_norm)
        self.core = AttentionCore(config)
        self.c_proj = Linear(config.n_embd, config.n_embd, config.bias)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, at: Positions | None = None) -> Tensor:
        B, T, C = x.shape
        at = at or Positions.of(x, self.config, cache=None)
        heads = self.c_attn(x).view(B, T, -1, self.config.head_size)  # [B, T, 3H, D]
        q, k, v = (part.transpose(1, 2) for part in heads.split(self.heads, dim=2))  # [B, H, T, D]
        q, k = at.rotate(self.q_norm(q)), at.rotate(self.k_norm(k))
        if at.cache:
            k, v = at.cache.remember(self, "k", k, at), at.cache.remember(self, "v", v, at)
        y = self.core(q, k, v, at)  # [B, H, T, D]
        y = y.transpose(1, 2).reshape(B, T, C)  # the heads side by side
        return self.dropout(self.c_proj(y))  # [B, T, C]


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, dim=-1)
    return F.silu(gate) * value


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "swiglu": swiglu,
}


class MLP(nn.Module):
    """Each position on its own: widen, bend, narrow."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        halves = 2 if config.activation == "swiglu" else 1  # a gate beside the value
        self.c_fc = Linear(config.n_embd, halves * config.mlp_width, config.bias)
        self.activation = ACTIVATIONS[config.activation]
        self.c_proj = Linear(config.mlp_width, config.n_embd, config.bias)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = self.activation(self.c_fc(x))  # [B, T, 4C]
        return self.dropout(self.c_proj(x))  # [B, T, C]


class TokenShift(nn.Module):
    """Adds a learned share of the previous position, which attention would take long to find."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.share = nn.Parameter(torch.full([config.n_embd], 0.3))

    def forward(self, x: Tensor, at: Positions) -> Tensor:
        history = at.cache.remember(self, "x", x[:, None], at)[:, 0] if at.cache else x
        previous = F.pad(history, (0, 0, 1, -1))  # [B, S, C], moved one position on
        if at.cache:
            previous = previous.take_along_dim(at.index[:, :, None], dim=1)  # [B, T, C]
        return x + self.share.to(x.dtype) * previous


class NoShift(nn.Module):
    def forward(self, x: Tensor, at: Positions) -> Tensor:
        return x


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.ln_1 = make_norm(config, config.n_embd)
        self.shift_1 = TokenShift(config) if config.token_shift else NoShift()
        self.attn = CausalSelfAttention(config)
        self.ln_2 = make_norm(config, config.n_embd)
        self.shift_2 = TokenShift(config) if config.token_shift else NoShift()
        self.mlp = MLP(config)

    def forward(self, x: Tensor, at: Positions | None = None) -> Tensor:
        at = at or Positions.of(x, self.config, cache=None)
        x = x + self.attn(self.shift_1(self.ln_1(x), at), at)
        return x + self.mlp(self.shift_2(self.ln_2(x), at))


class TokenLoss(nn.Module):
    """The mean of -ln p(target) over the targets that count, or zero if none does."""

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:  # [B·T, V] and [B·T]
        total = summed_cross_entropy(logits, targets, IGNORED)
        return total / (targets != IGNORED).sum().clamp(min=1)


class GPT(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        C, V = config.n_embd, config.vocab_size
        self.wte = nn.Embedding(V, C)
        self.wpe = nn.Embedding(config.block_size, C) if config.position == "learned" else None
        self.ln_e = make_norm(config, C, config.embedding_norm)
        self.dropout = Dropout(config.dropout)
        self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.ln_f = make_norm(config, C, config.final_norm)
        self.lm_head = Linear(C, V, bias=False)
        self.loss = TokenLoss()
        if config.tie_head:
            self.lm_head.weight = self.wte.weight
        self.initialise()

    def initialise(self) -> None:
        config = self.config
        # Every c_proj adds to the residual stream. Starting them small keeps its size in check.
        output_scale = {"normal": 1, "scaled": (2 * config.n_layer) ** -0.5, "zero": 0}
        for name, parameter in self.named_parameters():
            owner = self.get_submodule(name.rpartition(".")[0])
            if not isinstance(owner, Linear | nn.Embedding):
                continue  # norms and shifts start where their constructors put them
            scale = 1.0
            if name.endswith("c_proj.weight"):
                scale = output_scale[config.output_init]
            if name.endswith("bias") or (owner is self.lm_head and config.output_init == "zero"):
                scale = 0
            nn.init.normal_(parameter, std=config.init_std * scale)

    def forward(
        self,
        ids: Tensor,  # [B, T]
        targets: Tensor | None = None,  # [B, T]: the token that follows each of `ids`
        *,
        cache: KVCache | None = None,
        logits_at: Tensor | None = None,  # [B]: the one position of each row that needs logits
    ) -> tuple[Tensor, Tensor | None]:
        at = Positions.of(ids, self.config, cache)
        x = self.wte(ids)  # [B, T, C]
        if self.wpe is not None:
            x = x + self.wpe(at.index)
        x = self.dropout(self.ln_e(x))
        for block in self.h:
            x = block(x, at)  # [B, T, C]
        if logits_at is not None:
            x = x.take_along_dim(logits_at[:, None, None], dim=1)  # [B, 1, C]
        logits = self.lm_head(self.ln_f(x))  # [B, T, V]
        if targets is None:
            return logits, None
        return logits, self.loss(logits.flatten(0, 1), targets.flatten())
