"""How a model is prompted and sampled, as an export says it to transformers and to us."""

from typing import Any

from mingpt.config import Config, DataConfig, SampleConfig
from mingpt.hub.family import Settings

KEY = "mingpt"  # in config.json. transformers does not read it.
# Nothing here can name a file or a class.
DATA_KEYS = {
    *("format", "tokenizer", "template", "chat_template", "system_prompt"),
    *("text_field", "prompt_field", "response_field", "messages_field"),
}
SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p")


def for_config_file(config: Config) -> Settings:
    data = config.data.model_dump(include=DATA_KEYS, exclude_defaults=True)
    if config.data.version == 1 and "template" in data:
        data["template"] = config.data.prompt_only_template()
    # `mingpt new` takes such a model's prompt from its training data, which may be private.
    private = {"prompt"} if config.data.has_responses else set()
    sample = config.sample.model_dump(exclude=private, exclude_defaults=True)
    return {KEY: {"data": data, "sample": sample}}


def for_generation_file(config: Config) -> Settings:
    sample = config.sample
    settings: dict[str, Any] = {
        "max_length": config.model.block_size,  # or a pipeline writes on past the last position
        "repetition_penalty": sample.repetition_penalty,
        "do_sample": bool(sample.temperature),
    }
    if not sample.temperature:
        return settings
    settings |= {"temperature": sample.temperature, "top_k": sample.top_k or 0}
    return settings | {"top_p": sample.top_p} | ({"min_p": sample.min_p} if sample.min_p else {})


def read(settings: Settings, generation: Settings) -> tuple[DataConfig, SampleConfig]:
    """From a config.json and a generation_config.json."""
    keys = ("repetition_penalty", *(SAMPLING_KEYS if generation.get("do_sample") else ()))
    recommended = {key: generation[key] for key in keys if (generation.get(key) or 0) > 0}
    own = settings.get(KEY, {"sample": recommended})
    data = {key: value for key, value in own.get("data", {}).items() if key in DATA_KEYS}
    return DataConfig.model_validate(data), SampleConfig.model_validate(own.get("sample", {}))
