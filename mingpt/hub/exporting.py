"""One of our checkpoints as a folder that `transformers` loads. It is exact, or it is refused."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from mingpt.config import ModelConfig
from mingpt.data.tokenizers import BOUNDARY, BPETokenizer, CharTokenizer
from mingpt.errors import UserError
from mingpt.hub import ACTIVATIONS, is_stored_transposed
from mingpt.storage.checkpoint import Checkpoint
from mingpt.support.files import PARTIAL_SUFFIX, replacing

Weights = dict[str, Tensor]


def export(checkpoint: Checkpoint, folder: Path) -> None:
    """`checkpoint` has its adapters merged. The folder appears whole, or not at all."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder. Choose another, or delete it first.")
    model = checkpoint.config.model
    _require_expressible(model)
    settings, weights = (_as_llama if model.position == "rope" else _as_gpt2)(
        model, _with_absent_parts(model, checkpoint.weights)
    )
    boundary = checkpoint.tokenizer.boundary
    token_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), boundary)
    settings |= {"vocab_size": model.vocab_size, "tie_word_embeddings": model.tie_head}
    documents = _tokenizer_files(checkpoint) | {
        "config.json": settings | token_ids | {"pad_token_id": None, "dtype": "float32"},
        # A pipeline would otherwise write on past the last position.
        "generation_config.json": token_ids | {"max_length": model.block_size},
    }

    target = folder.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, ".", target.parent) as scratch:
        staged = Path(scratch, "model")
        staged.mkdir()
        for name, content in documents.items():
            (staged / name).write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
        with replacing(staged / "model.safetensors") as partial:
            copies = {n: t.clone(memory_format=torch.contiguous_format) for n, t in weights.items()}
            save_file(copies, partial, {"format": "pt"})
        if target.exists():
            shutil.copytree(staged, target, dirs_exist_ok=True)
        else:
            staged.rename(target)


def _require_expressible(model: ModelConfig) -> None:
    allowed: dict[str, tuple[Any, ...]] = {
        "class_": (None,),
        "embedding_norm": (False,),
        "final_norm": (True,),
        "qk_norm": (False,),
        "token_shift": (False,),
    }
    if model.position == "rope":
        family = "Llama"
        allowed |= {"norm": ("rmsnorm",), "activation": ("swiglu",)}
        allowed |= {"window": (None,)} if model.bias else {}  # Mistral has a window, but no biases
    else:
        family = "GPT-2"
        allowed |= {"norm": ("layernorm",), "activation": tuple(ACTIVATIONS.values())}
        allowed |= {"n_kv_head": (None, model.n_head), "window": (None,)}
    misfits = [name for name, values in allowed.items() if getattr(model, name) not in values]
    if misfits:
        fields = ", ".join(f"model.{name.rstrip('_')}={getattr(model, name)}" for name in misfits)
        raise UserError(
            f"This {model.arch} model cannot be exported: the nearest class in transformers, "
            f"{family}, has no {fields}. Plain models of arch gpt2 and llama can be."
        )


def _with_absent_parts(model: ModelConfig, weights: Weights) -> Weights:
    """Gains of one, and for GPT-2 biases of zero: transformers draws missing ones at random."""
    norms = ["ln_f", *(f"h.{i}.ln_{k}" for i in range(model.n_layer) for k in (1, 2))]
    weights = {f"{norm}.weight": torch.ones(model.n_embd) for norm in norms} | weights
    if model.position == "rope":
        return weights
    layers = [n for n in weights if n.endswith(".weight") and n.startswith(("h.", "ln_f"))]
    return {n.replace(".weight", ".bias"): torch.zeros(len(weights[n])) for n in layers} | weights


def _as_gpt2(model: ModelConfig, weights: Weights) -> tuple[dict[str, Any], Weights]:
    settings = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_layer": model.n_layer,
        "n_head": model.n_head,
        "n_embd": model.n_embd,
        "n_inner": model.mlp_width,
        "n_positions": model.block_size,
        "activation_function": next(k for k, v in ACTIVATIONS.items() if v == model.activation),
        "layer_norm_epsilon": model.norm_eps,
        **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), model.dropout),
    }
    return settings, {
        name if name == "lm_head.weight" else f"transformer.{name}": (
            tensor.T if is_stored_transposed(name) else tensor
        )
        for name, tensor in weights.items()
    }


def _as_llama(model: ModelConfig, weights: Weights) -> tuple[dict[str, Any], Weights]:
    family = "Mistral" if model.window else "Llama"
    settings = {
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
    kv_width = model.kv_heads * model.head_size
    # Each of our layers, and the rows of it that make each of theirs.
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
    renamed: Weights = {}
    for name, tensor in weights.items():
        layer, _, kind = name.rpartition(".")
        pieces = tensor.split(list(parts[layer].values()))
        renamed |= {f"{n}.{kind}": piece for n, piece in zip(parts[layer], pieces, strict=True)}
    return settings, renamed


def _tokenizer_files(checkpoint: Checkpoint) -> dict[str, Any]:
    tokenizer, data = checkpoint.tokenizer, checkpoint.config.data
    boundary = tokenizer.boundary
    if isinstance(tokenizer, BPETokenizer):
        tokens, merges, special = tokenizer.tokens, tokenizer.merges, tokenizer.special
        splitter = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        stages: dict[str, Any] = {"pre_tokenizer": splitter, "decoder": splitter}
    elif isinstance(tokenizer, CharTokenizer):
        tokens, merges = [token.decode() for token in tokenizer.token_bytes], []
        special = {} if boundary is None else {BOUNDARY: boundary}
        stages = {"decoder": {"type": "Fuse"}}
    else:
        raise UserError("This model reads plain ids, so it has no tokenizer to export.")

    if data.format == "lines" and boundary is not None:  # a list's items start on the boundary
        start = {"SpecialToken": {"id": BOUNDARY, "type_id": 0}}
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        stages["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, start, second],
            "special_tokens": {BOUNDARY: {"id": BOUNDARY, "ids": [boundary], "tokens": [BOUNDARY]}},
        }
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": i, "content": token, "special": True, **flags} for token, i in special.items()]
    vocab = {token: index for index, token in enumerate(tokens)}
    settings: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_max_length": checkpoint.config.model.block_size,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    if boundary is not None:
        settings |= dict.fromkeys(("bos_token", "eos_token", "pad_token"), BOUNDARY)
    if data.format == "pairs":
        around = json.dumps(data.apply_template("{prompt}").split("{prompt}"), ensure_ascii=False)
        settings["chat_template"] = f"{{{{ {around} | join(messages[-1]['content']) }}}}"
    model = {"type": "BPE", "vocab": vocab, "merges": [merge.split(" ") for merge in merges]}
    return {
        "tokenizer.json": {"version": "1.0", "added_tokens": added, **stages, "model": model},
        "tokenizer_config.json": settings,
    }
