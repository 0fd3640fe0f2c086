"""Someone else's model, or an export of ours, as one of our checkpoints."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError

from mingpt.config import Config, ModelConfig
from mingpt.data.download import model_file
from mingpt.errors import UserError
from mingpt.hardware.allocation import skeleton
from mingpt.hub import nanogpt, own_settings
from mingpt.hub.families import FAMILIES
from mingpt.hub.family import Family, Settings, Source, Unsupported, Weights, read_json
from mingpt.hub.tokenizer_files import kind_of, read_tokenizer
from mingpt.hub.weight_files import read_weights
from mingpt.storage.checkpoint import Checkpoint, require_fit

SUFFIXES = (".gguf", ".pt", ".pth", ".bin")  # of the files that are models of others' formats
MAX_SCORING_WINDOW = 2048  # for `eval`, by default. A whole context's logits can take 60 GB.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, SafetensorError)


@dataclass(frozen=True)
class Repository:
    """A model on the hub, or in a folder."""

    name: str

    def text(self, file: str) -> str | None:
        path = model_file(self.name, file)
        return path.read_text("utf-8-sig") if path else None

    def weights(self, family: Family, model: ModelConfig) -> Weights:
        return read_weights(self.name)


def import_model(name: str, require_room: Callable[[ModelConfig], None]) -> Checkpoint:
    """`require_room` is asked before any weights are downloaded."""
    try:
        if not Path(name).is_file():
            saved = _import(Repository(name), name, require_room)
        elif name.lower().endswith(".gguf"):
            from mingpt.hub.gguf_file import ExportedFile

            saved = _import(ExportedFile(Path(name)), name, require_room)
        else:
            saved = nanogpt.import_nanogpt(Path(name), require_room)
        require_fit(skeleton(saved.config.model), saved.weights)
        return saved
    except Unsupported as error:
        raise UserError(
            f"Cannot import {name}: its config.json has {error}, which mingpt does not compute. "
            f"It reads {', '.join(family.name for family in FAMILIES.values())} and nanoGPT."
        ) from error
    except _MALFORMED as error:
        raise UserError(f"Cannot import {name}: {type(error).__name__}: {error}") from error


def _import(source: Source, name: str, require_room: Callable[[ModelConfig], None]) -> Checkpoint:
    if not (content := read_json(source, "config.json")):
        raise UserError(
            f"Could not get '{name}' from Hugging Face. Check the id and the network; a private "
            "or gated model also needs `hf auth login`."
        )
    settings = {"model_type": "gpt2"} | content
    family = _family(settings)
    settings = family.defaults | settings
    common = {"vocab_size": settings["vocab_size"], "tie_head": settings["tie_word_embeddings"]}
    model = ModelConfig.model_validate(common | family.model_fields(settings) | {"init_from": name})
    require_room(model)

    generation = read_json(source, "generation_config.json")
    data, sample = own_settings.read(settings, generation)
    tokenizer = read_tokenizer(source, settings, generation)
    weights, is_tied = _with_head_settled(source.weights(family, model), family, model)
    weights = family.our_weights(model, weights)
    for table in weights.keys() & {"wte.weight", "lm_head.weight"}:
        weights[table] = weights[table][: tokenizer.vocab_size]  # further rows are padding
    model = model.model_copy(update={"vocab_size": tokenizer.vocab_size, "tie_head": is_tied})
    data = data.model_copy(update={"tokenizer": kind_of(tokenizer)})
    config = Config(name=Path(name).name, model=model, data=data, sample=sample)
    if model.block_size > MAX_SCORING_WINDOW:
        config = config.with_values("trainer", sequence_length=MAX_SCORING_WINDOW)
    return Checkpoint(config, tokenizer, weights)


def _family(settings: Settings) -> Family:
    if not (family := FAMILIES.get(settings["model_type"])):
        raise Unsupported(settings, "model_type")
    supported = family.supported | {"quantization_config": (None,), "is_causal": (True,)}
    if refused := [
        k for k, values in supported.items() if settings.get(k, values[0]) not in values
    ]:
        raise Unsupported(settings, *refused)
    return family


def _with_head_settled(
    weights: Weights, family: Family, model: ModelConfig
) -> tuple[Weights, bool]:
    """The weights under their full names, with a tied matrix once, and whether it is tied."""
    head, table = "lm_head.weight", family.body + family.embeddings
    weights = {
        name if name == head else family.body + name.removeprefix(family.body): tensor
        for name, tensor in weights.items()
    }
    if not model.tie_head or head not in weights:
        return weights, model.tie_head
    # A file may keep a tied matrix under either name. If it has two that differ, both count.
    if is_tied := torch.equal(weights.setdefault(table, weights[head]), weights[head]):
        del weights[head]
    return weights, is_tied
