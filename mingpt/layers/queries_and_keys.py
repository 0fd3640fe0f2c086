"""What later architectures do to queries and keys: QK-norm, RoPE and grouped-query attention."""

from typing import Any

from torch import Tensor, nn

from mingpt.config import ModelConfig
from mingpt.layers.kv_cache import KVCache
from mingpt.layers.norms import make_norm
from mingpt.layers.rope import RoPE


def query_key_parts(config: ModelConfig) -> tuple[nn.Module | None, ...]:
    """An attention layer's `q_norm`, `k_norm` and `rope`. Each is None if it is not used."""
    norms = [make_norm(config, config.head_size) if config.qk_norm else None for _ in "qk"]
    for norm in norms:
        if norm is not None and config.norm_gain:
            nn.init.constant_(norm.get_parameter("weight"), config.qk_gain)
    return *norms, RoPE(config) if config.position == "rope" else None


def normalise_and_rotate(
    attention: Any, q: Tensor, k: Tensor, cache: KVCache | None
) -> tuple[Tensor, Tensor]:
    """Apply those parts to q and k, each [B, H, T, D]."""
    if attention.q_norm is not None:  # it keeps the scores from growing as the weights do
        q, k = _normalised(q, attention.q_norm), _normalised(k, attention.k_norm)
    if attention.rope is not None:
        q, k = attention.rope(q, k, cache)
    return q, k


def _normalised(x: Tensor, norm: nn.Module) -> Tensor:
    # Under autocast x has 16 bits, and RMSNorm warns if that is not what its gains have.
    if isinstance(norm, nn.RMSNorm) and norm.weight is not None and x.dtype != norm.weight.dtype:
        return norm(x.to(norm.weight.dtype)).to(x.dtype)
    return norm(x)


def repeat_shared_heads(k: Tensor, v: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """In grouped-query attention, several query heads share one key head and one value head."""
    group = heads // k.shape[1]
    if group == 1:
        return k, v
    return k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
