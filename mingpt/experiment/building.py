"""A config becomes a model and its data. Nothing is trained here, and no run folder is made."""

import time
from dataclasses import dataclass, replace

import torch
from torch import nn

from mingpt.config import Config, usercode
from mingpt.data.tokenizers import Tokenizer
from mingpt.data.training_data import Data, load_data
from mingpt.errors import UserError
from mingpt.experiment.base_model import adopt_base_model
from mingpt.experiment.counted_start import start_from_counts
from mingpt.experiment.time_budget import with_measured_length
from mingpt.hardware import devices, memory
from mingpt.hardware.ranks import Ranks
from mingpt.inference.language_model import LanguageModel
from mingpt.inference.network import build_model
from mingpt.layers import lora
from mingpt.loop.defaults import with_defaults, with_fitting_warmup
from mingpt.optim import parameter_groups
from mingpt.storage.checkpoint import Checkpoint, load_weights
from mingpt.support.files import digest
from mingpt.support.randomness import derive_seed, generators_preserved, seed_everything
from mingpt.support.terminal import note
from mingpt.trainer import Callback


@dataclass(frozen=True)
class Experiment:
    config: Config  # resolved: nothing is left to a preset, a base model or the data
    model: nn.Module
    data: Data
    base: str | None = None  # tells the weights of `init_from` from any others

    def language_model(self) -> LanguageModel:
        data = self.data
        return LanguageModel(self.model, data.tokenizer, self.config, known_items=data.known_items)

    def own_callbacks(self) -> list[Callback]:
        """The user's callbacks. A prompt that the model cannot read is refused here as well."""
        config = self.config
        self.language_model().prompt_ids(config.sample.prompt)
        return [usercode.construct(c, must_be=Callback, config=config) for c in config.callbacks]


def assemble(config: Config, started: float | None = None) -> Experiment:
    """The start of a new run. `trainer.minutes` count from `started`, on time.monotonic()."""
    started = started or time.monotonic()
    return settle(build(config), started)


def settle(experiment: Experiment, started: float) -> Experiment:
    """Decide what only a new run can: its length, and a warm-up that fits it."""
    require_scaled_roles(experiment)
    config = experiment.config
    if config.trainer.is_length_open:
        config = with_measured_length(config, experiment.model, experiment.data, started)
    return replace(experiment, config=with_fitting_warmup(config))


@generators_preserved()
def build(config: Config, saved: Checkpoint | None = None) -> Experiment:
    """The model at step 0, or with `saved` where a run left off."""
    device = devices.choose_device(config.trainer.device)
    Ranks(device)  # they meet now, since preparing the data may outlast the rendezvous
    if config.trainer.compile:
        devices.require_compiler()
    config, start = (config, saved) if saved else adopt_base_model(config)
    data = load_data(config, start.tokenizer if start else None)
    config = _with_vocabulary(config, data.tokenizer)
    config = _with_room_for_responses(config, data)
    memory.require_room_to_train(config.model, memory.copies_to_train(config), device)
    memory.require_room_for_batch(config, device)

    seed_everything(derive_seed(config.seed))
    model = build_model(config.model, initialise=start is None)
    if config.model.embedding_init == "counts" and config.can_start_from_counts and not start:
        start_from_counts(model, data.train.ids)
    if start and not saved:
        load_weights(model, start.weights)
    if config.model.lora:
        lora.add_adapters(model, config.model.lora)
    if saved:
        load_weights(model, saved.weights)
    base = _identify(start) if start and not saved else None
    return Experiment(with_defaults(config, model), model, data, base)


def _identify(base: Checkpoint) -> str:
    """By a sample of each weight, since hashing a large model would delay its run."""
    weights = (weight for _, weight in sorted(base.weights.items()) if weight.numel())
    return digest([w.take(torch.arange(256) * w.numel() // 256).tolist() for w in weights])


def require_scaled_roles(experiment: Experiment) -> None:
    optimizer = experiment.config.optimizer
    roles = {group["role"] for group in parameter_groups(experiment.model, optimizer)}
    for role, scale in optimizer.lr_scale.items():
        if role not in roles and scale != 1:
            is_tied = role == "head" and "embedding" in roles and experiment.config.model.tie_head
            cause = "the head is tied to the embeddings" if is_tied else f"no {role} is trained"
            raise UserError(
                f"optimizer.lr_scale.{role} would have no effect, because {cause}. "
                f"Set it to 1{', or set model.tie_head=false' if is_tied else ''}."
            )


def _with_vocabulary(config: Config, tokenizer: Tokenizer) -> Config:
    size = tokenizer.vocab_size
    if "vocab_size" in config.model.model_fields_set and config.model.vocab_size != size:
        note(f"model.vocab_size follows the tokenizer: {size}, not {config.model.vocab_size}.")
    return config.with_values("model", vocab_size=size)


def _with_room_for_responses(config: Config, data: Data) -> Config:
    """Unless the config sets a limit, a sample can be as long as the longest item or response."""
    if data.longest_response is None or "max_new_tokens" in config.sample.model_fields_set:
        return config
    limit = max(config.sample.max_new_tokens, data.longest_response + 1)
    return config.with_values("sample", max_new_tokens=limit)
