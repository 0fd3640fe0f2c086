"""One of our checkpoints as a folder for `transformers`, or as a GGUF file for llama.cpp.

An export is exact, or it is refused. It appears whole, or not at all.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from mingpt.config import ModelConfig
from mingpt.errors import UserError
from mingpt.hub import own_settings
from mingpt.hub.families import family_of
from mingpt.hub.family import Family, Settings, Weights
from mingpt.hub.jinja_templates import exported_template
from mingpt.hub.staging import whole_file, whole_folder
from mingpt.hub.tokenizer_files import describe_tokenizer
from mingpt.storage.checkpoint import Checkpoint
from mingpt.support.files import replacing

FOLDER_PRECISIONS = ("float32", "float16", "bfloat16")
GGUF_PRECISIONS = ("float32", "float16", "int8")


def export(checkpoint: Checkpoint, target: Path, precision: str = "float32") -> None:
    """`checkpoint` has its adapters merged."""
    model, is_gguf = checkpoint.config.model, target.suffix.lower() == ".gguf"
    precisions = GGUF_PRECISIONS if is_gguf else FOLDER_PRECISIONS
    if precision not in precisions:
        kind = "GGUF file" if is_gguf else "folder"
        raise UserError(f"A {kind} can be in {', '.join(precisions)}, but not in '{precision}'.")
    with whole_file(target) if is_gguf else whole_folder(target) as staged:
        family = family_of(model, is_gguf)
        documents = _documents(checkpoint, family, "float32" if is_gguf else precision)
        weights = family.their_weights(model, _with_gains(model, checkpoint.weights))
        if is_gguf:
            from mingpt.hub.gguf_file import write_gguf

            write_gguf(staged, checkpoint.config, family, documents, weights, precision)
            return
        for name, content in documents.items():
            (staged / name).write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
        layout = {"dtype": getattr(torch, precision), "memory_format": torch.contiguous_format}
        with replacing(staged / "model.safetensors") as partial:
            copies = {name: tensor.to(**layout, copy=True) for name, tensor in weights.items()}
            save_file(copies, partial, {"format": "pt"})


def _documents(checkpoint: Checkpoint, family: Family, precision: str) -> dict[str, Settings]:
    """The JSON files by their names."""
    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    content, special_tokens = describe_tokenizer(tokenizer, config.data)
    options = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # any other class would rebuild the file
        "clean_up_tokenization_spaces": False,
        "model_max_length": config.model.block_size,
        "model_input_names": ["input_ids", "attention_mask"],
        **special_tokens,
    }
    if template := exported_template(config.data, tokenizer, special_tokens.get("eos_token", "")):
        options["chat_template"] = template
    ends = tokenizer.end_tokens
    token_ids = {
        "bos_token_id": tokenizer.start[0] if tokenizer.start else tokenizer.boundary,
        "eos_token_id": ends if len(ends) > 1 else tokenizer.boundary,
    }
    settings = {
        "model_type": family.model_type,
        "architectures": [family.architecture],
        "vocab_size": config.model.vocab_size,
        "tie_word_embeddings": config.model.tie_head,
        "pad_token_id": None,  # or transformers would never train that token's embedding
        "dtype": precision,
    }
    settings |= family.settings_of(config.model) | own_settings.for_config_file(config)
    generation = {"pad_token_id": tokenizer.boundary} | own_settings.for_generation_file(config)
    return {
        "config.json": settings | token_ids,
        "generation_config.json": generation | token_ids,
        "tokenizer.json": content,
        "tokenizer_config.json": options,
    }


def _with_gains(model: ModelConfig, weights: Weights) -> Weights:
    """Every family's norms have gains, so those that have none here get ones."""
    norms = ["ln_f", *(f"h.{i}.ln_{k}" for i in range(model.n_layer) for k in (1, 2))]
    return {f"{norm}.weight": torch.ones(model.n_embd) for norm in norms} | weights
