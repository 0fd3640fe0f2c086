"""A MODEL, wherever it is kept, becomes something to generate with and to score."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from mingpt.config import Config, ModelConfig, load_config
from mingpt.config.presets import HUB_ALIASES
from mingpt.errors import UserError, did_you_mean
from mingpt.hardware import devices, memory
from mingpt.hub import importing, nanogpt
from mingpt.inference.language_model import LanguageModel
from mingpt.inference.low_precision import load_packed
from mingpt.inference.network import build_model
from mingpt.layers import lora
from mingpt.storage import catalogue, checkpoint
from mingpt.storage.checkpoint import Checkpoint
from mingpt.storage.code_copies import with_trusted_code
from mingpt.storage.runs import Run
from mingpt.support.randomness import generators_preserved
from mingpt.support.terminal import note

ModelName = str | os.PathLike[str] | None


def locate(model: ModelName) -> Path | str:
    """One of our checkpoint files as a Path, or as a str the id, folder or file of another's."""
    name = None if model is None else os.path.expanduser(model)
    is_config = name is not None and name.endswith((".yaml", ".yml")) and os.path.isfile(name)
    if name is not None and os.path.isfile(name) and not is_config:
        return os.path.abspath(name) if name.lower().endswith(importing.SUFFIXES) else Path(name)
    if name is not None and os.path.isfile(os.path.join(name, nanogpt.CHECKPOINT)):
        return os.path.abspath(os.path.join(name, nanogpt.CHECKPOINT))
    if name is not None and os.path.isfile(os.path.join(name, "config.json")):
        return os.path.abspath(name)
    if name is not None and os.path.isfile(os.path.join(name, "adapter_config.json")):
        raise UserError(
            f"{name} holds only adapters. Save their model after peft's merge_and_unload()."
        )
    if name in HUB_ALIASES and not catalogue.runs_under(Path(name)):
        return HUB_ALIASES[name]
    if name is None or os.path.isdir(name) or is_config:
        file = catalogue.find_run(name, with_model=True).model_file()
        assert file
        return file
    owner = name.partition("/")[0]
    is_file = name.endswith((".safetensors", *importing.SUFFIXES))
    is_local = owner == catalogue.RUNS.name or os.path.isdir(owner) or is_file
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not is_local:
        return name
    folders = [path for run in catalogue.runs_under() for path in (run.folder.parent, run.folder)]
    hint = did_you_mean(name, [*HUB_ALIASES, *map(Path.as_posix, folders)])
    hint = hint or (" Text to continue goes in --prompt." if " " in name or ":" in name else "")
    raise UserError(
        f"There is no model '{name}'.{hint} Give a checkpoint, a run folder, gpt2, or a Hugging "
        "Face id such as distilbert/distilgpt2."
    )


def read_model(
    model: ModelName, require_room: Callable[[ModelConfig], None] = memory.require_room_to_load
) -> Checkpoint:
    """Any MODEL's weights, config and tokenizer, with adapters merged. It names what it reads."""
    place = locate(model)
    if not isinstance(place, Path):
        imported = importing.import_model(place, require_room)
        note(f"Opened {place}")
        return imported
    saved = checkpoint.read(place)
    require_room(saved.config.model)
    loss = "" if saved.val_loss is None else f", val_loss {saved.val_loss:.4f}"
    merging = ", with its adapters merged into the weights" if saved.config.model.lora else ""
    note(f"Opened {place}: step {saved.step}{loss}{merging}")
    config = _with_later_changes(saved.config, Run(place.parent))
    if adapters := config.model.lora:
        saved = replace(saved, weights=lora.merged(saved.weights, adapters))
        config = config.with_values("model", lora=None)
    return replace(saved, config=config)


def _with_later_changes(config: Config, run: Run) -> Config:
    """Where the data lies and how to sample can change in a run after its checkpoint was saved."""
    values = config.model_dump(mode="json")
    try:
        changes = [c for c in run.changes() if c["key"].startswith(("sample.", "data."))]
        for change in changes:
            section, name = change["key"].split(".")
            values[section][name] = change["new"]
        return Config.model_validate(values) if changes else config
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"The list of changes in {run}/run.json is damaged.") from error


@generators_preserved()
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
    place = locate(model)
    saved = read_model(place, partial(memory.require_room_to_load, precision=precision))
    trusted = load_config(config) if config else None
    settings = with_trusted_code(saved.config, trusted, Path(place).parent)
    network = build_model(settings.model, initialise=False)
    is_packed = precision in ("int8", "float16", "bfloat16") and not settings.model.has_own_code
    with memory.explaining_out_of_memory("Try --device cpu."):
        if is_packed:
            load_packed(network, saved.weights, target, precision)
        else:
            checkpoint.load_weights(network, saved.weights)
        network.to(target).eval()
    lm = LanguageModel(
        network, saved.tokenizer, settings, precision, saved.known_items, saved.data_fingerprint
    )
    lm.step = saved.step
    lm.lacks_own_optimizer = (settings.optimizer != saved.config.optimizer) and not trusted
    if is_packed:
        exact = place.absolute() if isinstance(place, Path) else place
        lm.read_full_model = partial(_load_again, exact, _version_of(exact), device)
    return lm


def _version_of(place: Path | str) -> int | None:
    return place.stat().st_mtime_ns if isinstance(place, Path) and place.exists() else None


def _load_again(place: Path | str, version: int | None, device: str) -> nn.Module:
    if _version_of(place) != version:
        raise UserError(f"{place} has changed since it was opened. Load it again.")
    return load(place, device).model
