"""A config becomes a model and its data. Nothing is trained here, and no run folder is made."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from mingpt import api, devices, lora, usercode
from mingpt.checkpoint import Checkpoint, load_weights
from mingpt.config import Config, ModelConfig
from mingpt.config.presets import KEPT_BY_INIT_FROM
from mingpt.data.batches import collate, derive_seed, fingerprint_of, seed_everything, spread
from mingpt.data.corpus import both_sides, prepare
from mingpt.data.datasets import ExampleDataset, TokenDataset
from mingpt.data.tokenizers import IdTokenizer, Tokenizer
from mingpt.errors import UserError
from mingpt.language_model import LanguageModel
from mingpt.optim import peak_learning_rate
from mingpt.ranks import count_ranks
from mingpt.terminal import note, scaled
from mingpt.trainer import MEMORY_ADVICE


@dataclass(frozen=True)
class Data:
    tokenizer: Tokenizer
    train: Any
    val: Any
    fingerprint: str
    description: str
    known_items: Tensor | None = None


@dataclass(frozen=True)
class Experiment:
    config: Config  # resolved: nothing is left to a preset, a base model or the data
    model: nn.Module
    data: Data

    def language_model(self) -> LanguageModel:
        data = self.data
        return LanguageModel(self.model, data.tokenizer, self.config, known_items=data.known_items)


def assemble(config: Config, saved: Checkpoint | None = None) -> Experiment:
    """The start of a new run, or with `saved` the point where one left off."""
    device = devices.choose_device(config.trainer.device)
    if config.trainer.compile:
        devices.require_compiler()
    config, start = (config, saved) if saved else adopt_base_model(config)
    data = load_data(config, start.tokenizer if start else None)
    config = _with_vocabulary(config, data.tokenizer)
    _require_room_to_train(config, device)

    seed_everything(derive_seed(config.seed))
    model = api.build_model(config.model, initialise=start is None)
    if start and not saved:
        load_weights(model, start.weights)
    if config.model.lora:
        lora.add_adapters(model, config.model.lora)
    if saved:
        load_weights(model, saved.weights)
    config = config.with_values("optimizer", learning_rate=peak_learning_rate(model, config))
    return Experiment(config, model, data)


def adopt_base_model(config: Config) -> tuple[Config, Checkpoint | None]:
    """Take the model's fields and tokenizer from `init_from`, unless written ones conflict."""
    if not config.model.init_from:
        return config, None
    place = api.locate(config.model.init_from)
    base = api.read_model(place)
    own = config.model
    theirs = base.config.model
    harmless = {"size", "init_from", "init_std", "output_init"}  # trained weights ignore these
    written = own.model_fields_set - KEPT_BY_INIT_FROM - harmless
    block_size = own.block_size if "block_size" in written else theirs.block_size
    if block_size <= theirs.block_size or theirs.position == "rope":
        written -= {"block_size"}
    clashes = [
        f"model.{name} is {getattr(own, name)}, not {getattr(theirs, name)}"
        for name in sorted(written)
        if getattr(own, name) != getattr(theirs, name)
    ]
    tokenizer = base.config.data.tokenizer
    if "tokenizer" in config.data.model_fields_set and config.data.tokenizer != tokenizer:
        clashes.append(f"data.tokenizer is {config.data.tokenizer}, not {tokenizer}")
    if theirs.class_ and not own.class_:
        clashes.append("model.class is missing")
    if clashes:
        raise UserError(
            f"The config does not fit the weights of init_from ({own.init_from}): "
            f"{'; '.join(clashes)}. init_from supplies these keys, so you can leave them out."
        )

    exact_place = str(place.absolute()) if isinstance(place, Path) else place
    fields = {name: getattr(own, name) for name in KEPT_BY_INIT_FROM}
    model = theirs.model_copy(update=fields | {"block_size": block_size, "init_from": exact_place})
    weights = dict(base.weights)
    if "wpe.weight" in weights:
        weights["wpe.weight"] = weights["wpe.weight"][:block_size]
    config = config.model_copy(update={"model": model}).with_values("data", tokenizer=tokenizer)
    return config, replace(base, weights=weights)


def load_data(config: Config, tokenizer: Tokenizer | None = None) -> Data:
    if config.data.dataset:
        return _own_data(config, tokenizer)
    corpus = prepare(config.data, tokenizer)
    train, val = both_sides(corpus, config.data, config.model.block_size)
    if isinstance(train, ExampleDataset):
        note_cut_examples(train, val)
        sizes = f"{len(train):,} training and {len(val):,} validation {config.data.format}"
    else:
        sizes = f"{len(train.ids):,} training and {len(val.ids):,} validation tokens"
    description = f"{sizes}, a vocabulary of {train.vocab_size:,}"
    items = None if corpus.known_items is None else torch.from_numpy(corpus.known_items)
    return Data(corpus.tokenizer, train, val, corpus.fingerprint, description, items)


def note_cut_examples(*datasets: TokenDataset) -> None:
    if count := sum(d.count_too_long() for d in datasets if isinstance(d, ExampleDataset)):
        note(
            f"{count:,} of {sum(map(len, datasets)):,} examples are longer than the block_size of "
            f"{datasets[0].block_size}. They are cut: first the prompt's start, then the end."
        )


def _own_data(config: Config, tokenizer: Tokenizer | None) -> Data:
    component = config.data.dataset
    assert component

    def construct(split: str) -> Any:
        seed_everything(derive_seed(config.seed, split == "val", 0, 0))
        block_size = config.model.block_size
        return usercode.construct(component, split=split, config=config, block_size=block_size)

    train = whole = construct("train")
    if not hasattr(whole, "__len__") or not hasattr(whole, "__getitem__") or len(whole) < 2:
        raise UserError(f"{component.path} needs __len__, __getitem__ and two or more examples.")
    if usercode.takes(component, "split"):
        val = construct("val")
    else:
        cut = max(1, min(len(whole) - 1, round(len(whole) * (1 - config.data.val_fraction))))
        train, val = Subset(whole, range(cut)), Subset(whole, range(cut, len(whole)))
    if not len(val):
        raise UserError(f"{component.path} has no examples for split='val'.")

    own = getattr(whole, "tokenizer", None)
    if own is None and (tokenizer is None or isinstance(tokenizer, IdTokenizer)):
        if not hasattr(whole, "vocab_size") and "vocab_size" not in config.model.model_fields_set:
            raise UserError(f"Give {component.path} a `tokenizer` or a `vocab_size` attribute.")
        own = IdTokenizer(getattr(whole, "vocab_size", config.model.vocab_size))
    if own and not isinstance(own, Tokenizer):
        raise UserError(f"The `tokenizer` of {component.path} must be one from mingpt.data.")
    if own and tokenizer and own.token_bytes != tokenizer.token_bytes:
        raise UserError(f"{component.path} has another tokenizer than the trained model's.")
    chosen = own or tokenizer
    assert chosen
    probe, size = collate(train, spread(train, 256), seed=0), chosen.vocab_size
    is_for_gpt = probe.x.dim() == 2 and probe.x.shape == probe.y.shape
    if not config.model.class_ and not (
        is_for_gpt
        and probe.x.shape[1] <= config.model.block_size
        and 0 <= probe.x.min() <= probe.x.max() < size
        and -1 <= probe.y.min() <= probe.y.max() < size
    ):
        raise UserError(
            f"{component.path} must give x and y of one length, at most model.block_size "
            f"({config.model.block_size}), with ids below {size}. It gives shapes up to "
            f"{list(probe.x.shape[1:])} and {list(probe.y.shape[1:])}, and ids up to "
            f"{max(probe.x.max(), probe.y.max())}."
        )
    description = f"{len(train):,} training and {len(val):,} validation examples"
    return Data(chosen, train, val, fingerprint_of(train, val), description)


def _with_vocabulary(config: Config, tokenizer: Tokenizer) -> Config:
    size = tokenizer.vocab_size
    if "vocab_size" in config.model.model_fields_set and config.model.vocab_size != size:
        note(f"model.vocab_size follows the tokenizer: {size}, not {config.model.vocab_size}.")
    return config.with_values("model", vocab_size=size)


def _require_room_to_train(config: Config, device: torch.device) -> None:
    """These are lower bounds: what passes may still not fit, but what fails never would."""
    model: ModelConfig = config.model
    if model.class_:
        return
    size = api.size_of(model)
    copies = 1 if model.lora else 4 if config.optimizer.name == "adamw" else 3
    what = f"Training {scaled(size)} parameters"
    advice = "Choose a smaller model, or fine-tune with model.lora."
    devices.require_memory(4 * copies * size, device, what, advice)

    trainer = config.trainer
    if config.data.format == "text" and not config.data.dataset:
        rows = min(
            trainer.micro_batch_size or trainer.batch_size, trainer.batch_size // count_ranks()
        )
        per_layer = model.n_embd if trainer.activation_checkpointing else 16 * model.n_embd
        per_token = 2 * (model.n_layer * per_layer + 3 * model.vocab_size)
        what = f"A batch of {rows} x {model.block_size} tokens"
        needed = 4 * size + rows * model.block_size * per_token
        devices.require_memory(needed, device, what, MEMORY_ADVICE)
