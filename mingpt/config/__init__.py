"""The typed configuration of a run, and its YAML form."""

from mingpt.config.data import DataConfig
from mingpt.config.loader import dump_config, load_config
from mingpt.config.schema import (
    Config,
    LoraConfig,
    ModelConfig,
    OptimizerConfig,
    SampleConfig,
    TrainerConfig,
)
from mingpt.config.section import Component

__all__ = [
    "Component",
    "Config",
    "DataConfig",
    "LoraConfig",
    "ModelConfig",
    "OptimizerConfig",
    "SampleConfig",
    "TrainerConfig",
    "dump_config",
    "load_config",
]
