"""The settings that an export carries for us, under a key that transformers does not read."""

from typing import Any

from mingpt.config import Config, DataConfig, SampleConfig

OWN_SETTINGS = "mingpt"  # the key in config.json
# How the model's prompts are framed. Nothing here can name a file or a class.
DATA_KEYS = {
    *("format", "template", "chat_template", "system_prompt"),
    *("text_field", "prompt_field", "response_field", "messages_field"),
}


def own_settings(config: Config) -> dict[str, Any]:
    data = config.data.model_dump(include=DATA_KEYS, exclude_defaults=True)
    if config.data.version == 1 and "template" in data:
        data["template"] = config.data.prompt_only_template()
    return {"data": data, "sample": config.sample.model_dump(exclude_defaults=True)}


def read_own_settings(settings: dict[str, Any]) -> tuple[DataConfig, SampleConfig]:
    """From the content of a config.json. Other people's models get the defaults."""
    own = settings.get(OWN_SETTINGS, {})
    data = {key: value for key, value in own.get("data", {}).items() if key in DATA_KEYS}
    return DataConfig.model_validate(data), SampleConfig.model_validate(own.get("sample", {}))
