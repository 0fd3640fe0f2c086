"""LFM2, whose layout `arch: hybrid` has: Qwen3, with short convolutions in some blocks."""

import math
from typing import Any

from torch import Tensor

from mingpt.config import ModelConfig
from mingpt.hub.family import Choices, Settings, Weights
from mingpt.hub.llama import Llama
from mingpt.layers.short_convolution import TAPS

LAYER_TYPES = {"a": "full_attention", "c": "conv"}


class LFM2(Llama):
    name, model_type, architecture, gguf_architecture = "LFM2", "lfm2", "Lfm2ForCausalLM", "lfm2"
    defaults = Llama.defaults | {
        "num_key_value_heads": 8,
        "intermediate_size": 12288,
        "max_position_embeddings": 128_000,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    }
    supported = Llama.supported | {"conv_bias": (False,), "conv_L_cache": (TAPS,)}

    def own_fields(self, settings: Settings) -> dict[str, Any]:
        letters = {name: letter for letter, name in LAYER_TYPES.items()}
        layers = range(settings["num_hidden_layers"])
        with_attention = settings.get("full_attn_idxs")
        pattern = ["ca"[with_attention is None or i in with_attention] for i in layers]
        if settings.get("layer_types"):
            pattern = [letters[name] for name in settings["layer_types"]]
        return {
            "arch": "hybrid",
            "layer_pattern": "".join(pattern),
            "mlp_ratio": _mlp_width(settings) / settings["hidden_size"],
            "norm_eps": settings["norm_eps"],
            "tie_head": settings.get("tie_embedding", settings["tie_word_embeddings"]),
        }

    def own_settings(self, model: ModelConfig) -> Settings:
        return {
            "layer_types": [
                LAYER_TYPES["ca"[model.has_attention(i)]] for i in range(model.n_layer)
            ],
            "block_auto_adjust_ff_dim": False,
            "conv_L_cache": TAPS,
            "conv_bias": False,
            "norm_eps": model.norm_eps,
        }

    def expressible(self, model: ModelConfig) -> Choices:
        return super().expressible(model) | {
            "qk_norm": (True,),
            "norm_gain": (True,),
            "bias": (False,),
            "layer_pattern": (model.layer_pattern,),
        }

    def layer_names(self) -> dict[str, str]:
        return super().layer_names() | {
            "ln_f": "embedding_norm",  # despite its name, it comes last
            "h.ln_1": "operator_norm",
            "h.ln_2": "ffn_norm",
            "h.attn.q_norm": "self_attn.q_layernorm",
            "h.attn.k_norm": "self_attn.k_layernorm",
            "h.attn.c_proj": "self_attn.out_proj",
            "h.conv.c_in": "conv.in_proj",
            "h.conv.taps": "conv.conv",
            "h.conv.c_proj": "conv.out_proj",
            "h.mlp.c_fc": "feed_forward.w1 feed_forward.w3",
            "h.mlp.c_proj": "feed_forward.w2",
        }

    def our_weights(self, model: ModelConfig, weights: Weights) -> Weights:
        """Their Conv1d's [C, 1, TAPS] is our flat [TAPS, C]."""
        ours = super().our_weights(model, weights)
        for name in [name for name in ours if name.endswith(".taps.weight")]:
            ours[name.removesuffix(".weight")] = ours.pop(name).permute(2, 1, 0).flatten()
        return ours

    def their_weights(self, model: ModelConfig, weights: Weights) -> Weights:
        ours = dict(weights)
        for name in [name for name in ours if name.endswith(".taps")]:
            ours[f"{name}.weight"] = ours.pop(name).view(TAPS, 1, -1).permute(2, 1, 0)
        return super().their_weights(model, ours)

    def expressible_in_gguf(self, model: ModelConfig) -> Choices:
        attends = any(map(model.has_attention, range(model.n_layer)))  # or llama.cpp crashes
        patterns = (model.layer_pattern if attends else "ac",)
        return super().expressible_in_gguf(model) | {"layer_pattern": patterns}

    def describe_in_gguf(self, writer: Any, model: ModelConfig) -> None:
        super().describe_in_gguf(writer, model)
        writer.add_shortconv_l_cache(TAPS)

    def kv_heads_in_gguf(self, model: ModelConfig) -> list[int]:
        """llama.cpp knows a convolution by its having none."""
        return [model.kv_heads * model.has_attention(i) for i in range(model.n_layer)]

    def gguf_layout(self, model: ModelConfig, name: str, weight: Tensor) -> Tensor:
        return weight[:, 0] if name.endswith("conv.conv.weight") else weight


def _mlp_width(settings: Settings) -> int:
    width = settings.get("block_ff_dim") or settings["intermediate_size"]
    if not settings["block_auto_adjust_ff_dim"]:
        return width
    width, multiple = int(2 * width / 3), settings["block_multiple_of"]
    if (factor := settings["block_ffn_dim_multiplier"]) is None:
        return width
    return multiple * math.ceil(int(factor * width) / multiple)
