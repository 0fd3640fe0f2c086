"""Qwen2 is Llama with biases on queries, keys and values. Qwen3 has QK-norm in their place."""

from typing import Any

from mingpt.config import ModelConfig
from mingpt.hub.family import Choices, Settings, Unsupported
from mingpt.hub.llama import Llama


class Qwen2(Llama):
    name, model_type, architecture = "Qwen2", "qwen2", "Qwen2ForCausalLM"
    gguf_architecture = "qwen2"
    defaults = Llama.defaults | {
        "num_key_value_heads": 32,
        "max_position_embeddings": 2**15,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "eos_token_id": None,
    }
    supported = Llama.supported | {"dual_chunk_attention_config": (None,)}

    def own_fields(self, settings: Settings) -> dict[str, Any]:
        return {"qkv_bias": True, "window": _window(settings)}

    def own_settings(self, model: ModelConfig) -> Settings:
        window = {"sliding_window": model.window, "max_window_layers": 0}
        return {"use_sliding_window": bool(model.window)} | (window if model.window else {})

    def expressible(self, model: ModelConfig) -> Choices:
        own = {"qkv_bias": (True,), "bias": (False,), "window": (model.window,)}
        return super().expressible(model) | own

    def expressible_in_gguf(self, model: ModelConfig) -> Choices:
        head_dims = (None, model.n_embd // model.n_head) if model.qkv_bias else (model.head_dim,)
        return super().expressible_in_gguf(model) | {"head_dim": head_dims}


class Qwen3(Qwen2):
    name, model_type, architecture = "Qwen3", "qwen3", "Qwen3ForCausalLM"
    gguf_architecture = "qwen3"
    defaults = Qwen2.defaults | {"head_dim": 128}
    supported = Qwen2.supported | {"attention_bias": (False,)}

    def own_fields(self, settings: Settings) -> dict[str, Any]:
        return {"qk_norm": True, "window": _window(settings)}

    def expressible(self, model: ModelConfig) -> Choices:
        own = {"qkv_bias": (False,), "qk_norm": (True,), "norm_gain": (True,)}
        return super().expressible(model) | own


def _window(settings: Settings) -> int | None:
    """We have one window for all layers, where Qwen can give it to the later ones alone."""
    if not settings["use_sliding_window"] or not settings["sliding_window"]:
        return None
    key, layers = "max_window_layers", range(settings["num_hidden_layers"])
    slides = {layer >= settings[key] for layer in layers}
    if settings.get("layer_types"):
        key, slides = "layer_types", {t == "sliding_attention" for t in settings["layer_types"]}
    if len(slides) > 1:
        raise Unsupported(settings, "use_sliding_window", key)
    return settings["sliding_window"] if slides.pop() else None
