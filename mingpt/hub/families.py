"""The families that we know, and which of them a model of ours belongs to."""

from typing import Any

from mingpt.config import ModelConfig
from mingpt.config.loader import dump_value
from mingpt.errors import UserError
from mingpt.hub.family import Choices, Family
from mingpt.hub.gpt2 import GPT2
from mingpt.hub.lfm2 import LFM2
from mingpt.hub.llama import Llama, Mistral
from mingpt.hub.qwen import Qwen2, Qwen3

FAMILIES = {f.model_type: f for f in (GPT2(), Llama(), Mistral(), Qwen2(), Qwen3(), LFM2())}
IN_EVERY_FAMILY: Choices = {
    "embedding_norm": (False,),
    "final_norm": (True,),
    "token_shift": (False,),
}


def family_of(model: ModelConfig, for_gguf: bool = False) -> Family:
    """The first family that computes exactly what this model does."""
    if own := model.class_ or model.block_class or model.attention_class:
        raise UserError(
            f"This model cannot be exported: it is built with {own.path.rpartition(':')[2]}, which "
            "other programs do not have. To share it, share its run's folder, which holds the code."
        )

    def misfits(family: Family) -> dict[str, Any]:
        """Each field that does not fit, with a value that would."""
        choices = IN_EVERY_FAMILY | family.expressible(model)
        choices |= family.expressible_in_gguf(model) if for_gguf else {}
        return {key: fit[0] for key, fit in choices.items() if getattr(model, key) not in fit}

    nearest = min(FAMILIES.values(), key=lambda f: ("position" in misfits(f), len(misfits(f))))
    if not (wanted := misfits(nearest)):
        return nearest
    given = {key: getattr(model, key) for key in wanted}
    message = (
        f"This model cannot be exported exactly: {nearest.name}, the nearest family in "
        f"{'llama.cpp' if for_gguf else 'transformers'}, has no {_as_overrides(given)}. "
        f"A model trained with {_as_overrides(wanted)} would export"
    )
    if for_gguf and model.window and "window" in wanted:
        message += f", and so would this one after fine-tuning at model.block_size={model.window}"
    elif len(wanted) > 2:
        message += ", and so would one of model.arch=hybrid"
    raise UserError(f"{message}.")


def _as_overrides(values: dict[str, Any]) -> str:
    plain = {k: v.model_dump() if hasattr(v, "model_dump") else v for k, v in values.items()}
    return " ".join(f"model.{key}={dump_value(value)}" for key, value in plain.items())
