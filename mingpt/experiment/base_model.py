"""`model.init_from`: what a new run takes over from the model that it starts from."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mingpt.config import Config, DataConfig, SampleConfig
from mingpt.config.presets import KEPT_BY_INIT_FROM
from mingpt.config.usercode import MODEL_KEYS
from mingpt.data.corpus import extended_for
from mingpt.data.guessing import can_read
from mingpt.data.tokenizers import CharTokenizer
from mingpt.errors import UserError
from mingpt.hardware import devices, memory
from mingpt.inference import loading
from mingpt.storage.checkpoint import Checkpoint
from mingpt.support.terminal import note

IGNORED_BY_TRAINED_WEIGHTS = {
    "size",
    "init_from",
    "init_std",
    "embedding_std",
    "embedding_init",
    "qk_gain",
    "output_init",
}
FIELD_KEYS = ("text_field", "prompt_field", "response_field", "messages_field")


def read_base_model(config: Config, copies: int) -> Checkpoint:
    """One that could not be trained here, in this many copies of its weights, is not downloaded."""
    device = devices.choose_device(config.trainer.device)
    require_room = partial(memory.require_room_to_train, copies=copies, device=device)
    return loading.read_model(config.model.init_from, require_room)


def adopt_base_model(
    config: Config, base: Checkpoint | None = None
) -> tuple[Config, Checkpoint | None]:
    """The config with what `init_from` supplies, and the checkpoint to start from."""
    if not config.model.init_from:
        return config, None
    place = loading.locate(config.model.init_from)
    base = base or read_base_model(config, memory.copies_to_train(config))
    if config.data.version > 1:
        config = _with_defaults_of(base.config, config)
        base = _with_vocabulary_for(config.data, base)
    own, theirs = config.model, base.config.model
    block_size = own.block_size if "block_size" in own.model_fields_set else theirs.block_size
    _refuse_clashes(config, base.config, block_size)

    exact_place = str(place.absolute()) if isinstance(place, Path) else place
    fields = {name: getattr(own, name) for name in KEPT_BY_INIT_FROM}
    model = theirs.model_copy(update=fields | {"block_size": block_size, "init_from": exact_place})
    weights = dict(base.weights)
    if "wpe.weight" in weights:
        weights["wpe.weight"] = weights["wpe.weight"][:block_size]
    config = config.model_copy(update={"model": model})
    config = config.with_values("data", tokenizer=base.config.data.tokenizer)
    return config, replace(base, weights=weights)


def _refuse_clashes(config: Config, base: Config, context: int) -> None:
    own, theirs = config.model, base.model
    written = own.model_fields_set - KEPT_BY_INIT_FROM - IGNORED_BY_TRAINED_WEIGHTS
    if own.block_size <= theirs.block_size or theirs.position == "rope":
        written -= {"block_size"}
    clashes = [
        f"model.{name} is {getattr(own, name)}, not {getattr(theirs, name)}"
        for name in sorted(written)
        if getattr(own, name) != getattr(theirs, name)
    ]
    tokenizer = base.data.tokenizer
    if "tokenizer" in config.data.model_fields_set and config.data.tokenizer != tokenizer:
        clashes.append(f"data.tokenizer is {config.data.tokenizer}, not {tokenizer}")
    if (length := config.trainer.sequence_length or 0) > context:
        clashes.append(f"trainer.sequence_length is {length}, and the context only {context}")
    if clashes:
        raise UserError(
            f"The config does not fit the weights of init_from ({own.init_from}): "
            f"{'; '.join(clashes)}. init_from supplies these keys, so you can leave them out."
        )
    for name in MODEL_KEYS:
        if (code := getattr(theirs, name)) and not getattr(own, name):
            raise UserError(
                f"model.{name.rstrip('_')} is missing. init_from ({own.init_from}) was trained "
                f"with {code.path.rpartition(':')[2]}, and a checkpoint never runs code, so this "
                "config must name that class."
            )


def _with_defaults_of(base: Config, config: Config) -> Config:
    """The base's format, template and sampling defaults, wherever the config has not set them."""
    data = _data_read_like(base.data, config.data)
    if data.format != base.data.format:
        return config
    if data.format != config.data.format:
        note(f"data.format is {data.format}, like that of init_from.")
    # They do not count as written, so a default that is fitted to the data can still replace one.
    written = config.sample.model_fields_set
    values = dict(base.sample) | {key: getattr(config.sample, key) for key in written}
    sample = SampleConfig.model_construct(set(written), **values)
    return config.model_copy(update={"data": data, "sample": sample})


def _data_read_like(base: DataConfig, data: DataConfig) -> DataConfig:
    written = data.model_fields_set
    if base.format == "text" or ("format" in written and data.format != base.format):
        return data

    def inheriting(**values: Any) -> DataConfig:
        return data.model_copy(update={k: v for k, v in values.items() if k not in written})

    framing: dict[str, Any] = {"format": base.format}
    framing |= {"chat_template": base.chat_template, "system_prompt": base.system_prompt}
    fields = {key: getattr(base, key) for key in FIELD_KEYS}
    # For rows with other fields than the base's, the template keeps only its {prompt}.
    templates: list[str | None] = [None]
    if base.template is not None:
        prompt_only = base.prompt_only_template()
        templates = [base.template, prompt_only] if base.version > 1 else [prompt_only]
    candidates = [
        inheriting(**framing, **names, template=template)
        for template in templates
        for names in (fields, {})
    ]
    fallback = candidates[-1] if "format" in written else data
    return fallback if data.dataset else next(filter(can_read, candidates), fallback)


def _with_vocabulary_for(data: DataConfig, base: Checkpoint) -> Checkpoint:
    """A character model gains the tokens that the new data needs. The old ones keep their rows."""
    if (
        data.dataset
        or not isinstance(base.tokenizer, CharTokenizer)
        or "wte.weight" not in base.weights
    ):
        return base
    tokenizer = extended_for(data, base.tokenizer)
    added = tokenizer.tokens[base.tokenizer.vocab_size :]
    if not added:
        return base
    more = f" and {len(added) - 20:,} more" if len(added) > 20 else ""
    note(f"The vocabulary grows by {', '.join(map(repr, added[:20]))}{more}.")
    weights = dict(base.weights)
    for name in weights.keys() & {"wte.weight", "lm_head.weight", "lm_head.bias"}:
        # A mean row gives a mean logit, so the new tokens hardly disturb the old predictions.
        rows = weights[name]
        weights[name] = torch.cat([rows, *[rows.mean(0, keepdim=True)] * len(added)])
    config = base.config.with_values("model", vocab_size=tokenizer.vocab_size)
    return replace(base, config=config, tokenizer=tokenizer, weights=weights)
