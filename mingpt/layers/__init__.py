"""What later architectures add to the GPT of model.py, and the cache that generation uses."""

from mingpt.layers.activations import make_activation
from mingpt.layers.block_variants import rewire_blocks
from mingpt.layers.kv_cache import KVCache
from mingpt.layers.norms import make_norm
from mingpt.layers.position_ids import distances, key_mask, positions
from mingpt.layers.queries_and_keys import (
    normalise_and_rotate,
    query_key_parts,
    repeat_shared_heads,
)

__all__ = [
    "KVCache",
    "distances",
    "key_mask",
    "make_activation",
    "make_norm",
    "normalise_and_rotate",
    "positions",
    "query_key_parts",
    "repeat_shared_heads",
    "rewire_blocks",
]
