"""One of our checkpoints as a folder that `transformers` loads. It is exact, or it is refused."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from mingpt.config import Config, DataConfig, ModelConfig
from mingpt.data.tokenizers import BOUNDARY, BPETokenizer, CharTokenizer
from mingpt.errors import UserError
from mingpt.hub import ACTIVATIONS, is_stored_transposed, lfm2, llama
from mingpt.hub.own_settings import OWN_SETTINGS, own_settings
from mingpt.hub.staging import whole_folder
from mingpt.storage.checkpoint import Checkpoint
from mingpt.support.files import replacing

Weights = dict[str, Tensor]


def export(checkpoint: Checkpoint, folder: Path) -> None:
    """`checkpoint` has its adapters merged. The folder appears whole, or not at all."""
    with whole_folder(folder) as staged:
        documents, weights = _contents(checkpoint)
        for name, content in documents.items():
            (staged / name).write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
        with replacing(staged / "model.safetensors") as partial:
            copies = {n: t.clone(memory_format=torch.contiguous_format) for n, t in weights.items()}
            save_file(copies, partial, {"format": "pt"})


def _contents(checkpoint: Checkpoint) -> tuple[dict[str, Any], Weights]:
    """The JSON documents by their file names, and the weights under transformers' names."""
    model = checkpoint.config.model
    _require_expressible(model)
    weights = _with_absent_parts(model, checkpoint.weights)
    if model.position == "rope":
        family = lfm2 if model.qk_norm else llama
        settings, weights = family.settings_of(model), family.their_weights(model, weights)
    else:
        settings, weights = _as_gpt2(model, weights)
    boundary = checkpoint.tokenizer.boundary
    token_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), boundary)
    settings |= {"vocab_size": model.vocab_size, "tie_word_embeddings": model.tie_head}
    settings[OWN_SETTINGS] = own_settings(checkpoint.config)
    generation = token_ids | _generation_settings(checkpoint.config)
    documents = _tokenizer_files(checkpoint) | {
        "config.json": settings | token_ids | {"pad_token_id": None, "dtype": "float32"},
        "generation_config.json": generation,
    }
    return documents, weights


def _generation_settings(config: Config) -> dict[str, Any]:
    """Our sampling defaults, under transformers' names."""
    sample = config.sample
    # A pipeline would otherwise write on past the last position.
    settings = {
        "max_length": config.model.block_size,
        "repetition_penalty": sample.repetition_penalty,
    }
    if not sample.temperature:
        return settings | {"do_sample": False}
    settings |= {"do_sample": True, "temperature": sample.temperature, "top_k": sample.top_k or 0}
    return settings | {"top_p": sample.top_p} | ({"min_p": sample.min_p} if sample.min_p else {})


def _require_expressible(model: ModelConfig) -> None:
    allowed: dict[str, tuple[Any, ...]] = {
        "class_": (None,),
        "block_class": (None,),
        "attention_class": (None,),
        "position": ("learned", "rope"),
        "embedding_norm": (False,),
        "final_norm": (True,),
        "qk_norm": (False,),
        "token_shift": (False,),
        "layer_pattern": ("a" * len(model.layer_pattern),),
    }
    if model.position == "rope" and model.qk_norm:
        family = "LFM2"
        del allowed["qk_norm"], allowed["layer_pattern"]
        allowed |= {"norm": ("rmsnorm",), "norm_gain": (True,), "activation": ("swiglu",)}
        allowed |= {"bias": (False,), "window": (None,)}
    elif model.position == "rope":
        family = "Llama"
        allowed |= {"norm": ("rmsnorm",), "activation": ("swiglu",)}
        allowed |= {"window": (None,)} if model.bias else {}  # Mistral has a window, but no biases
    else:
        family = "GPT-2"
        allowed |= {"norm": ("layernorm",), "activation": tuple(ACTIVATIONS.values())}
        allowed |= {"n_kv_head": (None, model.n_head), "window": (None,)}
    misfits = [name for name, values in allowed.items() if getattr(model, name) not in values]
    if misfits:
        values = {name.rstrip("_"): getattr(model, name) for name in misfits}
        fields = ", ".join(f"model.{name}={getattr(v, 'path', v)}" for name, v in values.items())
        raise UserError(
            f"This {model.arch} model cannot be exported: the nearest class in transformers, "
            f"{family}, has no {fields}. Plain models of arch gpt2, llama and hybrid can be."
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

    if tokenizer.nfc:
        stages["normalizer"] = {"type": "NFC"}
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
    if data.has_responses:
        settings["chat_template"] = _jinja_template(data)
    model = {"type": "BPE", "vocab": vocab, "merges": [merge.split(" ") for merge in merges]}
    return {
        "tokenizer.json": {"version": "1.0", "added_tokens": added, **stages, "model": model},
        "tokenizer_config.json": settings,
    }


def _jinja_template(data: DataConfig) -> str:
    """What `prompts.encode` and `prompts.encode_chat` do, for `apply_chat_template`."""

    def literal(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    if data.format == "pairs":
        return (
            "{% if messages | length != 1 %}"
            "{{ raise_exception('This model was trained on pairs, and reads one message.') }}"
            "{% endif %}"
            f"{{{{ {literal(data.pair_template().around_prompt())} | join(messages[0].content) }}}}"
        )
    default_system = data.turn_heading("system") + data.system_prompt + BOUNDARY
    return (
        "{% if messages[0].role != 'system' %}"
        f"{{{{ {literal(default_system if data.system_prompt else '')} }}}}"
        "{% endif %}{% for message in messages %}"
        f"{{% if {literal(BOUNDARY)} in message.content %}}"
        "{{ raise_exception('A message spells the token that ends a turn.') }}{% endif %}"
        f"{{{{ {literal(data.turn_heading('{role}').split('{role}'))} | join(message.role) }}}}"
        f"{{{{ message.content + {literal(BOUNDARY)} }}}}"
        "{% endfor %}{% if add_generation_prompt %}"
        f"{{{{ {literal(data.turn_heading('assistant'))} }}}}"
        "{% endif %}"
    )
