"""A config becomes a model and its data. Nothing is trained here, and no run folder is made."""

from dataclasses import dataclass

import torch
from torch import nn

from mingpt.config import Config, ModelConfig
from mingpt.data.batches import derive_seed, seed_everything
from mingpt.data.tokenizers import Tokenizer
from mingpt.data.training_data import Data, load_data
from mingpt.experiment.base_model import adopt_base_model
from mingpt.hardware import devices, memory
from mingpt.hardware.ranks import count_ranks
from mingpt.inference import loading
from mingpt.inference.language_model import LanguageModel
from mingpt.layers import lora
from mingpt.optim import peak_learning_rate
from mingpt.storage.checkpoint import Checkpoint, load_weights
from mingpt.support.terminal import note, scaled
from mingpt.trainer import MEMORY_ADVICE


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
    model = loading.build_model(config.model, initialise=start is None)
    if start and not saved:
        load_weights(model, start.weights)
    if config.model.lora:
        lora.add_adapters(model, config.model.lora)
    if saved:
        load_weights(model, saved.weights)
    config = config.with_values("optimizer", learning_rate=peak_learning_rate(model, config))
    return Experiment(config, model, data)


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
    size = loading.size_of(model)
    copies = 1 if model.lora else 4 if config.optimizer.name == "adamw" else 3
    what = f"Training {scaled(size)} parameters"
    advice = "Choose a smaller model, or fine-tune with model.lora."
    memory.require_memory(4 * copies * size, device, what, advice)

    trainer = config.trainer
    if config.data.format == "text" and not config.data.dataset:
        rows = min(
            trainer.micro_batch_size or trainer.batch_size, trainer.batch_size // count_ranks()
        )
        per_layer = model.n_embd if trainer.activation_checkpointing else 16 * model.n_embd
        per_token = 2 * (model.n_layer * per_layer + 3 * model.vocab_size)
        what = f"A batch of {rows} x {model.block_size} tokens"
        needed = 4 * size + rows * model.block_size * per_token
        memory.require_memory(needed, device, what, MEMORY_ADVICE)
