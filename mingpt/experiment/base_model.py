"""`model.init_from`: what a new run takes over from the model that it starts from."""

from dataclasses import replace
from pathlib import Path

from mingpt.config import Config
from mingpt.config.presets import KEPT_BY_INIT_FROM
from mingpt.errors import UserError
from mingpt.inference import loading
from mingpt.storage.checkpoint import Checkpoint


def adopt_base_model(config: Config) -> tuple[Config, Checkpoint | None]:
    """Take the model's fields and tokenizer from `init_from`, unless written ones conflict."""
    if not config.model.init_from:
        return config, None
    place = loading.locate(config.model.init_from)
    base = loading.read_model(place)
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
