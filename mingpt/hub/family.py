"""What each family of models says about itself, in both directions."""

import json
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from mingpt.config import ModelConfig
from mingpt.errors import UserError

if TYPE_CHECKING:
    from gguf import GGUFWriter

Settings = dict[str, Any]  # the content of a config.json
Weights = dict[str, Tensor]
Choices = dict[str, tuple[Any, ...]]  # by key, the values that are possible


class Unsupported(ValueError):
    """Keys of a config.json whose values ask for maths that we do not have."""

    def __init__(self, settings: Settings, *keys: str) -> None:
        super().__init__(", ".join(f"{key}={str(settings[key])[:200]}" for key in keys))


class Family(ABC):
    name: str
    model_type: str  # as config.json has it
    architecture: str  # transformers' class
    gguf_architecture: str
    body: str  # what the name of every weight but the head starts with
    embeddings: str
    defaults: Settings  # what transformers takes for a key that a file leaves out
    supported: Choices  # the other keys that change the maths

    @abstractmethod
    def model_fields(self, settings: Settings) -> dict[str, Any]:
        """Their config as our `model` section."""

    @abstractmethod
    def our_weights(self, model: ModelConfig, weights: Weights) -> Weights:
        """A weight that has no place here keeps its name, by which it is refused later."""

    @abstractmethod
    def expressible(self, model: ModelConfig) -> Choices:
        """The fields of our `model` section that this family restricts."""

    @abstractmethod
    def settings_of(self, model: ModelConfig) -> Settings:
        """The inverse of `model_fields`."""

    @abstractmethod
    def their_weights(self, model: ModelConfig, weights: Weights) -> Weights:
        """The inverse of `our_weights`."""

    def expressible_in_gguf(self, model: ModelConfig) -> Choices:
        """What llama.cpp restricts further."""
        return {}

    @abstractmethod
    def describe_in_gguf(self, writer: "GGUFWriter", model: ModelConfig) -> None:
        """Add what llama.cpp needs to know beyond the sizes."""

    def gguf_layout(self, model: ModelConfig, name: str, weight: Tensor) -> Tensor:
        """One of transformers' weights, with its numbers in the order that llama.cpp reads."""
        return weight


class Source(Protocol):
    """The files of a model as transformers saves it, wherever they are kept."""

    @property
    def name(self) -> str: ...

    def text(self, file: str) -> str | None:
        """The content of a file, or None if there is no such file."""

    def weights(self, family: Family, model: ModelConfig) -> Weights: ...


def read_json(source: Source, file: str) -> Settings:
    """The content of a JSON file, or nothing if there is no such file."""
    text = source.text(file)
    try:
        return {} if text is None else json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"The {file} of {source.name} is not valid JSON: {error}") from error
