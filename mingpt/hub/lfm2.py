"""Our hybrids under the names of transformers' LFM2, and our own exports of them back."""

from typing import Any

from torch import Tensor

from mingpt.config import ModelConfig
from mingpt.hub.renaming import Parts, split_into_theirs, stack_into_ours
from mingpt.layers.short_convolution import TAPS

LAYER_TYPES = {"a": "full_attention", "c": "conv"}


def settings_of(model: ModelConfig) -> dict[str, Any]:
    return {
        "model_type": "lfm2",
        "architectures": ["Lfm2ForCausalLM"],
        "num_hidden_layers": model.n_layer,
        "layer_types": [LAYER_TYPES["ca"[model.has_attention(i)]] for i in range(model.n_layer)],
        "num_attention_heads": model.n_head,
        "num_key_value_heads": model.kv_heads,
        "hidden_size": model.n_embd,
        "intermediate_size": model.mlp_width,
        "block_auto_adjust_ff_dim": False,  # or it would change the MLP's width
        "conv_L_cache": TAPS,
        "conv_bias": False,
        "max_position_embeddings": model.block_size,
        "norm_eps": model.norm_eps,
        "rope_theta": model.rope_base,
    }


def model_config(settings: dict[str, Any]) -> ModelConfig:
    """The inverse of `settings_of`."""
    letters = {name: letter for letter, name in LAYER_TYPES.items()}
    return ModelConfig(
        arch="hybrid",
        n_layer=settings["num_hidden_layers"],
        layer_pattern="".join(letters[name] for name in settings["layer_types"]),
        n_head=settings["num_attention_heads"],
        n_kv_head=settings["num_key_value_heads"],
        n_embd=settings["hidden_size"],
        mlp_ratio=settings["intermediate_size"] / settings["hidden_size"],
        block_size=settings["max_position_embeddings"],
        vocab_size=settings["vocab_size"],
        norm_eps=settings["norm_eps"],
        rope_base=settings.get("rope_parameters", settings)["rope_theta"],
        tie_head=settings["tie_word_embeddings"],
    )


def their_weights(model: ModelConfig, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    taps = _taps(model)
    kernels = {
        taps[n]: w.view(TAPS, 1, -1).permute(2, 1, 0) for n, w in weights.items() if n in taps
    }
    others = {name: tensor for name, tensor in weights.items() if name not in taps}
    return split_into_theirs(_parts(model), others) | kernels


def our_weights(model: ModelConfig, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    taps = {
        ours: weights[theirs].permute(2, 1, 0).flatten() for ours, theirs in _taps(model).items()
    }
    return stack_into_ours(_parts(model), weights) | taps


def _taps(model: ModelConfig) -> dict[str, str]:
    """Our flat [TAPS, C] is their Conv1d's [C, 1, TAPS]."""
    blocks = (i for i in range(model.n_layer) if not model.has_attention(i))
    return {f"h.{i}.conv.taps": f"model.layers.{i}.conv.conv.weight" for i in blocks}


def _parts(model: ModelConfig) -> Parts:
    C, V = model.n_embd, model.vocab_size
    parts = {
        "wte": {"model.embed_tokens": V},
        "ln_f": {"model.embedding_norm": C},  # despite its name, it comes last
        "lm_head": {"lm_head": V},
    }
    projections = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    in_block = {
        "ln_1": {"operator_norm": C},
        "ln_2": {"ffn_norm": C},
        "attn.c_attn": dict(zip(projections, model.qkv_widths, strict=True)),
        "attn.q_norm": {"self_attn.q_layernorm": model.head_size},
        "attn.k_norm": {"self_attn.k_layernorm": model.head_size},
        "attn.c_proj": {"self_attn.out_proj": C},
        "conv.c_in": {"conv.in_proj": 3 * C},
        "conv.c_proj": {"conv.out_proj": C},
        "mlp.c_fc": {"feed_forward.w1": model.mlp_width, "feed_forward.w3": model.mlp_width},
        "mlp.c_proj": {"feed_forward.w2": C},
    }
    for i in range(model.n_layer):
        for ours, theirs in in_block.items():
            parts[f"h.{i}.{ours}"] = {f"model.layers.{i}.{n}": rows for n, rows in theirs.items()}
    return parts
