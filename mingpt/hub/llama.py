"""Llama, which SmolLM2 is too, and Mistral, which adds a sliding window."""

from typing import Any

import torch
from torch import Tensor

from mingpt.config import ModelConfig
from mingpt.hub.family import Choices, Family, Settings, Unsupported, Weights
from mingpt.layers.rope import rope_frequencies


class Llama(Family):
    name, model_type, architecture = "Llama", "llama", "LlamaForCausalLM"
    gguf_architecture = "llama"
    body, embeddings = "model.", "embed_tokens.weight"
    defaults = {
        "num_key_value_heads": None,
        "head_dim": None,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "eos_token_id": 2,
    }
    supported = {
        "hidden_act": ("silu", "swish"),
        "partial_rotary_factor": (None, 1),
        "rope_interleaved": (False,),
    }

    def model_fields(self, settings: Settings) -> dict[str, Any]:
        width, heads = settings["hidden_size"], settings["num_attention_heads"]
        return {
            "arch": "llama",
            "n_layer": settings["num_hidden_layers"],
            "n_head": heads,
            "n_kv_head": settings["num_key_value_heads"],
            "n_embd": width,
            "head_dim": None if settings["head_dim"] == width // heads else settings["head_dim"],
            "mlp_ratio": settings["intermediate_size"] / width,
            "block_size": settings["max_position_embeddings"],
            "norm_eps": settings["rms_norm_eps"],
            **_rope_fields(settings),
            **self.own_fields(settings),
        }

    def own_fields(self, settings: Settings) -> dict[str, Any]:
        """Those in which the families that descend from Llama differ."""
        return {"bias": bool(settings.get("attention_bias") or settings.get("mlp_bias"))}

    def settings_of(self, model: ModelConfig) -> Settings:
        scaling = model.rope_scaling and model.rope_scaling.model_dump()
        if scaling:
            scaling["original_max_position_embeddings"] = scaling.pop("original_block_size")
            scaling["rope_type"] = "llama3"
        return {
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
            "rope_scaling": scaling,
            **self.own_settings(model),
        }

    def own_settings(self, model: ModelConfig) -> Settings:
        return {"attention_bias": model.bias, "mlp_bias": model.bias}

    def expressible(self, model: ModelConfig) -> Choices:
        return {
            "position": ("rope",),
            "norm": ("rmsnorm",),
            "activation": ("swiglu",),
            "qk_norm": (False,),
            "qkv_bias": (False, model.bias),
            "layer_pattern": ("a", "a" * len(model.layer_pattern)),
            "window": (None,),
        }

    def layer_names(self) -> dict[str, str]:
        """By our layer, their layers."""
        return {
            "wte": "embed_tokens",
            "ln_f": "norm",
            "h.ln_1": "input_layernorm",
            "h.ln_2": "post_attention_layernorm",
            "h.attn.c_attn": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
            "h.attn.q_norm": "self_attn.q_norm",
            "h.attn.k_norm": "self_attn.k_norm",
            "h.attn.c_proj": "self_attn.o_proj",
            "h.mlp.c_fc": "mlp.gate_proj mlp.up_proj",
            "h.mlp.c_proj": "mlp.down_proj",
        }

    def _parts(self, model: ModelConfig) -> dict[str, list[str]]:
        """The same with the blocks' numbers."""
        parts = {"lm_head": ["lm_head"]}
        for ours, theirs in self.layer_names().items():
            if not ours.startswith("h."):
                parts[ours] = [self.body + theirs]
                continue
            for i in range(model.n_layer):
                parts[f"h.{i}{ours[1:]}"] = [f"{self.body}layers.{i}.{n}" for n in theirs.split()]
        return parts

    def our_weights(self, model: ModelConfig, weights: Weights) -> Weights:
        """They keep q, k and v, and SwiGLU's halves, in separate layers. We stack them."""
        left = {name: w for name, w in weights.items() if not name.endswith(".inv_freq")}
        ours = {}
        for layer, names in self._parts(model).items():
            for kind in ("weight", "bias"):
                if all(f"{name}.{kind}" in left for name in names):
                    pieces = [left.pop(f"{name}.{kind}") for name in names]
                    ours[f"{layer}.{kind}"] = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
            matrix = ours.get(f"{layer}.weight", torch.empty(0))
            if model.bias and layer.startswith("h.") and matrix.dim() == 2:
                # Llama can have biases in its attention alone, or in its MLP alone.
                ours.setdefault(f"{layer}.bias", torch.zeros(len(matrix)))
        return ours | left

    def their_weights(self, model: ModelConfig, weights: Weights) -> Weights:
        parts = self._parts(model)
        theirs: Weights = {}
        for name, tensor in weights.items():
            layer, _, kind = name.rpartition(".")
            is_qkv = layer.endswith("c_attn")
            pieces = tensor.split(model.qkv_widths) if is_qkv else tensor.chunk(len(parts[layer]))
            theirs |= {f"{n}.{kind}": p for n, p in zip(parts[layer], pieces, strict=True)}
        return theirs

    def expressible_in_gguf(self, model: ModelConfig) -> Choices:
        """llama.cpp has no window for these families. One that spans the context is none."""
        choices: Choices = {"window": (None, max(model.window or 0, model.block_size))}
        return choices | ({} if self.gguf_architecture == "llama" else {"rope_scaling": (None,)})

    def describe_in_gguf(self, writer: Any, model: ModelConfig) -> None:
        writer.add_head_count_kv(self.kv_heads_in_gguf(model))
        writer.add_key_length(model.head_size)
        writer.add_value_length(model.head_size)
        writer.add_rope_dimension_count(model.head_size)
        writer.add_rope_freq_base(model.rope_base)
        writer.add_layer_norm_rms_eps(model.norm_eps)
        if model.rope_scaling:  # llama.cpp divides each frequency by a stored factor
            plain = model.model_copy(update={"rope_scaling": None})
            slow, fast = (rope_frequencies(each, model.head_size) for each in (model, plain))
            writer.add_tensor("rope_freqs.weight", (fast / slow).numpy())

    def kv_heads_in_gguf(self, model: ModelConfig) -> int | list[int]:
        return model.kv_heads

    def gguf_layout(self, model: ModelConfig, name: str, weight: Tensor) -> Tensor:
        """llama.cpp's Llama rotates channels 2i and 2i + 1 together, and we i and i + D/2."""
        if self.gguf_architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            return weight.unflatten(0, (-1, 2, model.head_size // 2)).transpose(1, 2).flatten(0, 2)
        return weight


class Mistral(Llama):
    name, model_type, architecture = "Mistral", "mistral", "MistralForCausalLM"
    defaults = Llama.defaults | {
        "num_key_value_heads": 8,
        "max_position_embeddings": 2**17,
        "sliding_window": 4096,
    }
    supported = Llama.supported | {"layer_types": (None,)}

    def own_fields(self, settings: Settings) -> dict[str, Any]:
        return {"window": settings["sliding_window"]}

    def own_settings(self, model: ModelConfig) -> Settings:
        return {"sliding_window": model.window}

    def expressible(self, model: ModelConfig) -> Choices:
        return super().expressible(model) | {"window": (model.window,), "bias": (False,)}


def _rope_fields(settings: Settings) -> dict[str, Any]:
    """transformers 4 writes `rope_theta` and `rope_scaling`. Version 5 has `rope_parameters`."""
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = settings.get(key) or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3") or rope.get("partial_rotary_factor", 1) != 1:
        raise Unsupported(settings, key)
    fields = {"rope_base": rope.get("rope_theta", settings["rope_theta"])}
    if kind == "llama3":
        factors = {name: rope[name] for name in ("factor", "low_freq_factor", "high_freq_factor")}
        original = rope.get("original_max_position_embeddings", settings["max_position_embeddings"])
        fields["rope_scaling"] = factors | {"original_block_size": original}
    return fields
