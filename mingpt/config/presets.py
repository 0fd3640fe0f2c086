"""Names that a config can use: architectures, sizes, datasets and pretrained models."""

from typing import Any

_GPT2: dict[str, Any] = {
    "position": "learned",
    "norm": "layernorm",
    "norm_gain": True,
    "embedding_norm": False,
    "final_norm": True,
    "qk_norm": False,
    "qk_gain": 1.0,
    "token_shift": False,
    "layer_pattern": "a",
    "activation": "gelu_tanh",
    "mlp_ratio": 4.0,
    "bias": True,
    "tie_head": True,
    "init_std": 0.02,
    "embedding_std": None,
    "output_init": "scaled",
}
_PLAIN = _GPT2 | {"norm": "rmsnorm", "bias": False, "tie_head": False}

ARCHITECTURES: dict[str, dict[str, Any]] = {
    "gpt2": _GPT2,
    "microgpt": _PLAIN
    | {
        "norm_gain": False,
        "embedding_norm": True,
        "final_norm": False,
        "activation": "relu",
        "init_std": 0.08,
        "output_init": "normal",
    },
    # SwiGLU has three matrices where the others have two: 8/3 keeps the parameter count.
    "llama": _PLAIN | {"position": "rope", "activation": "swiglu", "mlp_ratio": 8 / 3},
    # The layout of LFM2: Llama with normalised queries and keys, and convolutions in some blocks.
    "hybrid": _PLAIN
    | {
        "position": "rope",
        "qk_norm": True,
        "qk_gain": 1.5,
        "rope_base": 1e6,
        "layer_pattern": "ca",
        "activation": "swiglu",
        "mlp_ratio": 1.0,
        "init_std": 0.06,
        "embedding_std": 0.2,
        "output_init": "zero",
    },
    "modern": _PLAIN
    | {
        "position": "rope",
        "norm": "layernorm",  # on a CPU it is one kernel, and RMSNorm is several
        "norm_gain": False,
        "embedding_norm": True,
        "qk_norm": True,
        "token_shift": True,
        "activation": "relu2",
        "mlp_ratio": 3.0,
        "init_std": 0.06,
        "output_init": "zero",
    },
}

SIZES: dict[str, dict[str, Any]] = {
    "gpt-nano": {"n_layer": 3, "n_head": 3, "n_embd": 48},
    "gpt-micro": {"n_layer": 4, "n_head": 4, "n_embd": 128},
    "gpt-mini": {"n_layer": 6, "n_head": 6, "n_embd": 192},
    "gpt2": {"n_layer": 12, "n_head": 12, "n_embd": 768, "block_size": 1024},
    "gpt2-medium": {"n_layer": 24, "n_head": 16, "n_embd": 1024, "block_size": 1024},
    "gpt2-large": {"n_layer": 36, "n_head": 20, "n_embd": 1280, "block_size": 1024},
    "gpt2-xl": {"n_layer": 48, "n_head": 25, "n_embd": 1600, "block_size": 1024},
}

PRESETS = {"arch": ARCHITECTURES, "size": SIZES}

# The fields that stay the config's own when `init_from` supplies the rest.
KEPT_BY_INIT_FROM = frozenset(
    {"dropout", "attention", "lora", "class_", "block_class", "attention_class"}
)

PYTHON_REFERENCE = "python-reference"  # ships with the interpreter, so there is nothing to fetch
DATASET_NAMES = ("tinyshakespeare", "names", PYTHON_REFERENCE)

# Short and full ids have separate caches on the hub, so only the full ones are used.
HUB_ALIASES = {
    "distilgpt2": "distilbert/distilgpt2",
    **{
        name: f"openai-community/{name}"
        for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
    },
}
