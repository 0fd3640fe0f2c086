"""Our RoPE models under the names of transformers' Llama, and our own exports of them back."""

from typing import Any

from torch import Tensor

from mingpt.config import ModelConfig
from mingpt.hub.renaming import Parts, split_into_theirs, stack_into_ours


def settings_of(model: ModelConfig) -> dict[str, Any]:
    family = "Mistral" if model.window else "Llama"
    return {
        "model_type": family.lower(),
        "architectures": [f"{family}ForCausalLM"],
        "num_hidden_layers": model.n_layer,
        "num_attention_heads": model.n_head,
        "num_key_value_heads": model.kv_heads,
        "hidden_size": model.n_embd,
        "head_dim": model.head_size,
        "intermediate_size": model.mlp_width,
        "max_position_embeddings": model.block_size,
        "hidden_act": "silu",
        "rms_norm_eps": model.norm_eps,
        "rope_theta": model.rope_base,
        "attention_dropout": model.dropout,
        "attention_bias": model.bias,
        "mlp_bias": model.bias,
        "sliding_window": model.window,
    }


def model_config(settings: dict[str, Any]) -> ModelConfig:
    """The inverse of `settings_of`. transformers nests `rope_theta` when it saves a model again."""
    return ModelConfig(
        arch="llama",
        n_layer=settings["num_hidden_layers"],
        n_head=settings["num_attention_heads"],
        n_kv_head=settings["num_key_value_heads"],
        n_embd=settings["hidden_size"],
        mlp_ratio=settings["intermediate_size"] / settings["hidden_size"],
        block_size=settings["max_position_embeddings"],
        vocab_size=settings["vocab_size"],
        norm_eps=settings["rms_norm_eps"],
        rope_base=settings.get("rope_parameters", settings)["rope_theta"],
        dropout=settings["attention_dropout"],
        bias=settings["attention_bias"],
        window=settings.get("sliding_window"),
        tie_head=settings["tie_word_embeddings"],
    )


def their_weights(model: ModelConfig, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return split_into_theirs(_parts(model), weights)


def our_weights(model: ModelConfig, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return stack_into_ours(_parts(model), weights)


def _parts(model: ModelConfig) -> Parts:
    kv_width = model.kv_heads * model.head_size
    parts = {
        "wte": {"model.embed_tokens": model.vocab_size},
        "ln_f": {"model.norm": model.n_embd},
        "lm_head": {"lm_head": model.vocab_size},
    }
    in_block = {
        "ln_1": {"input_layernorm": model.n_embd},
        "ln_2": {"post_attention_layernorm": model.n_embd},
        "attn.c_attn": {
            "self_attn.q_proj": model.n_embd,
            "self_attn.k_proj": kv_width,
            "self_attn.v_proj": kv_width,
        },
        "attn.c_proj": {"self_attn.o_proj": model.n_embd},
        "mlp.c_fc": {"mlp.gate_proj": model.mlp_width, "mlp.up_proj": model.mlp_width},
        "mlp.c_proj": {"mlp.down_proj": model.n_embd},
    }
    for i in range(model.n_layer):
        for ours, theirs in in_block.items():
            parts[f"h.{i}.{ours}"] = {f"model.layers.{i}.{n}": rows for n, rows in theirs.items()}
    return parts
