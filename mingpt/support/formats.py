"""The formats of stored files, and the one place where older ones become the current one."""

from typing import Any

FORMAT_VERSION = 2
# This line tells a run's folder from a project's, whose config.yaml must never be written over.
RUN_CONFIG_HEADER = "# The resolved config of a mingpt run.\n"

# A stored config spells out every key that its format had. For the keys that came later, these
# values, in place of the defaults, describe what format 1 did.
FORMAT_1_SETTINGS: dict[str, Any] = {"data.version": 1, "trainer.kernels": "v1"}


def upgrade_config(values: dict[str, Any]) -> dict[str, Any]:
    """The config of a format 1 checkpoint, with the keys that it lacks."""
    for key, value in FORMAT_1_SETTINGS.items():
        section, name = key.split(".")
        values[section].setdefault(name, value)
    return values


def upgrade_trainer_state(state: dict[str, Any], batch_size: int) -> dict[str, Any]:
    """The trainer's state in a format 1 `last`, which counted steps but not examples."""
    names = {"mean": "exp_avg", "square_mean": "exp_avg_sq", "steps": "step"}
    moments = {
        parameter: {names[kind]: tensor for kind, tensor in tensors.items()}
        for parameter, tensors in state["optimizer"].items()
    }
    return state | {
        "examples_seen": state["step"] * batch_size,
        "optimizer": {"state": moments, "groups": []},
    }
