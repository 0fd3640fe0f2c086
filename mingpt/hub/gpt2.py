"""GPT-2. Our layers have its names, so only the layout of its matrices differs."""

from typing import Any

import torch
from torch import Tensor

from mingpt.config import ModelConfig
from mingpt.hub.family import Choices, Family, Settings, Weights

# transformers' names for our activations. Where several fit, the first is the one exported.
ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "relu2": "relu2",
}
VOCAB_SIZE = 50257


class GPT2(Family):
    name, model_type, architecture, gguf_architecture = "GPT-2", "gpt2", "GPT2LMHeadModel", "gpt2"
    body, embeddings = "transformer.", "wte.weight"
    defaults = {
        "n_layer": 12,
        "n_head": 12,
        "n_embd": 768,
        "n_inner": None,
        "n_positions": 1024,
        "vocab_size": VOCAB_SIZE,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
        "resid_pdrop": 0.1,
        "eos_token_id": VOCAB_SIZE - 1,
    }
    supported = {
        "activation_function": tuple(ACTIVATIONS),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    }

    def model_fields(self, settings: Settings) -> dict[str, Any]:
        width = settings["n_embd"]
        return {
            "n_layer": settings["n_layer"],
            "n_head": settings["n_head"],
            "n_embd": width,
            "block_size": settings["n_positions"],
            "mlp_ratio": (settings["n_inner"] or 4 * width) / width,
            "activation": ACTIVATIONS[settings["activation_function"]],
            "norm_eps": settings["layer_norm_epsilon"],
            "dropout": settings["resid_pdrop"],
        }

    def our_weights(self, model: ModelConfig, weights: Weights) -> Weights:
        return {
            name.removeprefix(self.body): _transposed_if_in_block(name, tensor)
            for name, tensor in weights.items()
            if not name.endswith((".attn.bias", ".attn.masked_bias"))  # causal masks
        }

    def expressible(self, model: ModelConfig) -> Choices:
        return {
            "position": ("learned",),
            "norm": ("layernorm",),
            "activation": tuple(ACTIVATIONS.values()),
            "qk_norm": (False,),
            "layer_pattern": ("a", "a" * len(model.layer_pattern)),
            "n_kv_head": (None, model.n_head),
            "head_dim": (None, model.n_embd // model.n_head),
            "window": (None,),
        }

    def settings_of(self, model: ModelConfig) -> Settings:
        return {
            "n_layer": model.n_layer,
            "n_head": model.n_head,
            "n_embd": model.n_embd,
            "n_inner": model.mlp_width,
            "n_positions": model.block_size,
            "activation_function": next(k for k, v in ACTIVATIONS.items() if v == model.activation),
            "layer_norm_epsilon": model.norm_eps,
            **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), model.dropout),
        }

    def their_weights(self, model: ModelConfig, weights: Weights) -> Weights:
        """Absent biases become zeros, because transformers would draw them at random."""
        zeros = {
            name.replace(".weight", ".bias"): torch.zeros(len(tensor))
            for name, tensor in weights.items()
            if name.endswith(".weight") and name.startswith(("h.", "ln_f"))
        }
        return {
            self.body * (name != "lm_head.weight") + name: _transposed_if_in_block(name, tensor)
            for name, tensor in (zeros | weights).items()
        }

    def expressible_in_gguf(self, model: ModelConfig) -> Choices:
        # llama.cpp looks GELU up in a table of 16 bits, which is further from both than they are
        # from each other.
        return {"activation": ("gelu_tanh", "gelu")}

    def describe_in_gguf(self, writer: Any, model: ModelConfig) -> None:
        writer.add_layer_norm_eps(model.norm_eps)

    def gguf_layout(self, model: ModelConfig, name: str, weight: Tensor) -> Tensor:
        return _transposed_if_in_block(name, weight)


def _transposed_if_in_block(name: str, weight: Tensor) -> Tensor:
    """GPT-2 keeps its blocks' matrices as [in, out]. attn.c_proj is square, so go by the name."""
    is_transposed = name.endswith((".c_attn.weight", ".c_proj.weight", ".c_fc.weight"))
    return weight.T if is_transposed else weight


def has_its_vocabulary(rows: int) -> bool:
    """Whether a table has GPT-2's tokens, perhaps with padding such as nanoGPT's."""
    return 0 <= rows - VOCAB_SIZE < 128
