"""A MODEL, wherever it is kept, becomes something to generate with and to score."""

import os
import re
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from mingpt.config import ModelConfig, load_config, usercode
from mingpt.config.presets import HUB_ALIASES
from mingpt.errors import UserError, did_you_mean
from mingpt.hardware import devices, memory
from mingpt.hub.importing import import_gpt2
from mingpt.inference.language_model import LanguageModel
from mingpt.layers import lora
from mingpt.model import GPT
from mingpt.storage import checkpoint, runs
from mingpt.storage.checkpoint import Checkpoint

ModelName = str | os.PathLike[str] | None


def locate(model: ModelName) -> Path | str:
    """One of our checkpoint files as a Path, or a Hugging Face id or folder as a str."""
    name = None if model is None else os.path.expanduser(model)
    if name is not None and os.path.isfile(name):
        return Path(name)
    if name is not None and os.path.isfile(os.path.join(name, "config.json")):
        return os.path.abspath(name)
    if name in HUB_ALIASES and not runs.runs_under(Path(name)):
        return HUB_ALIASES[name]
    if name is None or os.path.isdir(name):
        file = runs.find_run(name, with_model=True).model_file()
        assert file
        return file
    owner = name.partition("/")[0]
    is_local = owner == runs.RUNS.name or os.path.isdir(owner) or name.endswith(".safetensors")
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not is_local:
        return name
    folders = [path for run in runs.runs_under() for path in (run.folder.parent, run.folder)]
    hint = did_you_mean(name, [*HUB_ALIASES, *map(Path.as_posix, folders)])
    hint = hint or (" Text to continue goes in --prompt." if " " in name or ":" in name else "")
    raise UserError(
        f"There is no model '{name}'.{hint} Give a checkpoint, a run folder, gpt2, or a Hugging "
        "Face id such as distilbert/distilgpt2."
    )


def read_model(model: ModelName) -> Checkpoint:
    """Any MODEL's weights, config and tokenizer, with adapters merged."""
    place = locate(model)
    return lora.merged(checkpoint.read(place)) if isinstance(place, Path) else import_gpt2(place)


class _SkipInitialisation(TorchFunctionMode):
    """Inside this, `nn.init` draws no random numbers: for weights that are about to be loaded."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_init = getattr(func, "__module__", "") == "torch.nn.init"
        return kwargs["tensor"] if is_init else func(*args, **kwargs or {})


def size_of(config: ModelConfig) -> int:
    """The number of a GPT's parameters, without making room for them."""
    with torch.device("meta"), _SkipInitialisation():
        return devices.count_parameters(GPT(config))


def build_model(config: ModelConfig, initialise: bool = True) -> nn.Module:
    if config.class_:
        model = usercode.construct(config.class_, config=config)
        if not isinstance(model, nn.Module):
            raise UserError(f"{config.class_.path} must be a torch.nn.Module.")
        return model
    size = size_of(config)
    what = f"A model of {size:,} parameters"
    memory.require_memory(4 * size, torch.device("cpu"), what, "Choose a smaller one.")
    with nullcontext() if initialise else _SkipInitialisation():
        return GPT(config)


def load(
    model: ModelName = None,
    device: str = "cpu",
    precision: str = "auto",
    config: str | Path | None = None,
) -> LanguageModel:
    """Open a checkpoint, a run or experiment folder, or a Hugging Face id or folder.

    A checkpoint never runs code, so a model of your own class needs the `config` that names it.
    """
    target = devices.choose_device(str(device))
    saved = read_model(model)
    if own_class := saved.config.model.class_:
        trusted = load_config(config).model.class_ if config else None
        if trusted is None:
            raise UserError(
                f"This model is a {own_class.path.rpartition(':')[2]}, and a checkpoint never runs "
                "code. Name the config that defines it: --config RUN/config.yaml"
            )
        saved = replace(saved, config=saved.config.with_values("model", class_=trusted))
    network = build_model(saved.config.model, initialise=False)
    checkpoint.load_weights(network, saved.weights)
    with memory.explaining_out_of_memory("Try --device cpu."):
        network.to(target).eval()
    return LanguageModel(
        network, saved.tokenizer, saved.config, precision, saved.known_items, saved.data_fingerprint
    )
