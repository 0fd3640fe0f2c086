"""A GPT-2 or an export of ours, from the hub or a folder, as one of our checkpoints."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from mingpt.config import Config, ModelConfig
from mingpt.data.download import model_file
from mingpt.data.tokenizers import BOUNDARY, BPETokenizer, CharTokenizer, Tokenizer
from mingpt.errors import UserError
from mingpt.hardware import memory
from mingpt.hub import ACTIVATIONS, is_stored_transposed, lfm2, llama
from mingpt.hub.own_settings import OWN_SETTINGS, read_own_settings
from mingpt.storage.checkpoint import Checkpoint
from mingpt.support.terminal import note

GPT2_VOCAB_SIZE = 50257
OWN_EXPORTS = {"llama": llama, "mistral": llama, "lfm2": lfm2}
# The settings that change the maths, each with the one value that our GPT computes.
REQUIRED_SETTINGS: dict[str, Any] = {
    "model_type": "gpt2",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "quantization_config": None,
}


def import_gpt2(name: str) -> Checkpoint:
    config_file = model_file(name, "config.json")
    if config_file is None:
        raise UserError(
            f"Could not get '{name}' from Hugging Face. Check the id and the network; a private "
            "or gated model also needs `hf auth login`."
        )
    try:
        settings = json.loads(config_file.read_bytes())
        model = _model_config(name, settings)
        data, sample = read_own_settings(settings)
        blocks = model.n_layer * model.n_embd * (4 * model.n_embd + 2 * model.mlp_width)
        size = blocks + model.vocab_size * model.n_embd
        memory.require_memory(4 * size, torch.device("cpu"), name, "Choose a smaller model.")
        tokenizer = _tokenizer(name, model.vocab_size)
        weights = _weights(name, model, tokenizer.vocab_size)
    except (ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
        raise UserError(f"Cannot import {name}: {type(error).__name__}: {error}") from error
    kind: Any = "gpt2" if tokenizer.vocab_size == GPT2_VOCAB_SIZE else tokenizer.to_dict()["kind"]
    model = model.model_copy(update={"vocab_size": tokenizer.vocab_size})
    data = data.model_copy(update={"tokenizer": kind})
    config = Config(name=Path(name).name, model=model, data=data, sample=sample)
    return Checkpoint(config, tokenizer, weights)


def _model_config(name: str, settings: dict[str, Any]) -> ModelConfig:
    family = OWN_EXPORTS.get(settings.get("model_type", ""))
    if family and OWN_SETTINGS in settings:
        return family.model_config(settings).model_copy(update={"init_from": name})
    activation = settings.get("activation_function", "gelu_new")
    refused = [key for key, value in REQUIRED_SETTINGS.items() if settings.get(key, value) != value]
    refused += [] if activation in ACTIVATIONS else ["activation_function"]
    if refused:
        found = ", ".join(f"{key}={settings[key]}" for key in refused)
        raise UserError(f"Cannot import {name}: mingpt computes plain GPT-2, and it has {found}.")
    width = settings.get("n_embd", 768)
    return ModelConfig.model_validate(
        {
            "n_layer": settings.get("n_layer", 12),
            "n_head": settings.get("n_head", 12),
            "n_embd": width,
            "block_size": settings.get("n_positions", 1024),
            "vocab_size": settings.get("vocab_size", GPT2_VOCAB_SIZE),
            "mlp_ratio": (settings.get("n_inner") or 4 * width) / width,
            "activation": ACTIVATIONS[activation],
            "norm_eps": settings.get("layer_norm_epsilon", 1e-5),
            "tie_head": settings.get("tie_word_embeddings", True),
            "dropout": settings.get("resid_pdrop", 0.1),
            "init_from": name,
        }
    )


def _tokenizer(name: str, rows: int) -> Tokenizer:
    path = model_file(name, "tokenizer.json", "vocab.json")
    if path is None:
        # `save_pretrained` on a model alone leaves a folder without its tokenizer.
        if not Path(name).is_dir() or not 0 <= rows - GPT2_VOCAB_SIZE < 128:
            raise UserError(f"Could not find a tokenizer.json or vocab.json in {name}.")
        note(f"{name} has no tokenizer files, so it gets GPT-2's.")
        return BPETokenizer.gpt2()
    content = json.loads(path.read_bytes())
    if path.name == "tokenizer.json":
        return _from_tokenizer_file(content)
    merges, added = model_file(name, "merges.txt"), path.with_name("added_tokens.json")
    if merges is None:
        raise UserError(f"{name} has a vocab.json without its merges.txt.")
    content |= json.loads(added.read_bytes()) if added.exists() else {}
    return BPETokenizer.from_vocab(content, merges.read_text("utf-8").split("\n"))


def _from_tokenizer_file(content: dict[str, Any]) -> Tokenizer:
    added = {token["content"]: token["id"] for token in content["added_tokens"]}
    vocab, merges = content["model"]["vocab"] | added, content["model"].get("merges")
    splitter = content.get("pre_tokenizer") or {}
    nfc = content.get("normalizer") == {"type": "NFC"}
    if nfc or not content.get("normalizer"):
        if splitter.get("type") == "ByteLevel" and not splitter.get("add_prefix_space"):
            return BPETokenizer.from_vocab(vocab, merges, nfc)
        tokens = sorted(vocab, key=vocab.get)
        is_by_character = all(len(token) == 1 or token == BOUNDARY for token in tokens)
        has_no_gaps = sorted(vocab.values()) == list(range(len(vocab)))
        if not splitter and not merges and is_by_character and has_no_gaps:
            return CharTokenizer("", nfc=nfc, added=tokens)
    raise ValueError("its tokenizer is neither GPT-2's kind of byte pairs nor one of characters")


def _weights(name: str, model: ModelConfig, vocab_size: int) -> dict[str, Tensor]:
    first = model_file(name, "model.safetensors", "model.safetensors.index.json")
    if first is None:
        raise UserError(
            f"Could not get the model.safetensors of {name}. Check the network. Weights in a "
            "pytorch_model.bin are a pickle, which could run code, so they are not read."
        )
    files = [first]
    if first.suffix == ".json":
        files = []
        for shard in sorted(set(json.loads(first.read_bytes())["weight_map"].values())):
            path = model_file(name, shard) if Path(shard).name == shard else None
            if path is None:
                raise UserError(f"The shard '{shard}' is not among the files of {name}.")
            files.append(path)

    weights = {}
    for path in files:
        for key, tensor in load_file(path).items():
            key = key.removeprefix("transformer.")
            is_mask = key.endswith((".attn.bias", ".attn.masked_bias"))
            if is_mask or (key == "lm_head.weight" and model.tie_head):
                continue
            if key in ("wte.weight", "lm_head.weight"):
                tensor = tensor[:vocab_size]  # further rows are padding, which no text has
            weights[key] = tensor.T if is_stored_transposed(key) else tensor
    if model.position == "rope":
        return (lfm2 if model.qk_norm else llama).our_weights(model, weights)
    return weights
