"""All that a Trainer needs, besides the weights, to go on as if it had never stopped."""

from typing import Any

from torch import Tensor

from mingpt.trainer import Callback, Trainer

# A resumed run takes these entries of a parameter group from its config, which may have changed.
FROM_THE_CONFIG = {"params", "names", "role", "initial_lr", "planned_lr", "weight_decay"}


def collect(trainer: Trainer) -> dict[str, Any]:
    states = {name: callback.state_dict() for name, callback in _callbacks(trainer).items()}
    is_recorded = trainer.recorded_step == trainer.step
    return {
        "step": trainer.step,
        "examples_seen": trainer.batches.examples_before(trainer.step),
        **trainer.meter.state_dict(),
        **({} if is_recorded else {"unrecorded_metrics": trainer.metrics}),
        "stop_reason": trainer.stopping.reason,
        "optimizer": _optimizer_state(trainer),
        "scaler": trainer.engine.scaler.state_dict(),
        "callbacks": {name: state for name, state in states.items() if state},
    }


def restore(trainer: Trainer, state: dict[str, Any]) -> None:
    trainer.step = state["step"]
    trainer.recorded_step = trainer.step - ("unrecorded_metrics" in state)
    trainer.metrics = state.get("unrecorded_metrics", {})
    trainer.batches.resume(trainer.step, state["examples_seen"])
    trainer.meter.load_state_dict(state)
    trainer.stopping.requested_reason = trainer.stopping.reason = state["stop_reason"]
    _restore_optimizer(trainer, state["optimizer"])
    if state["scaler"]:
        trainer.engine.scaler.load_state_dict(state["scaler"])
    for name, callback in _callbacks(trainer).items():
        if name in state["callbacks"]:
            callback.load_state_dict(state["callbacks"][name])


def _callbacks(trainer: Trainer) -> dict[str, Callback]:
    """Keyed by class and not by place, so that a resumed run can have more or fewer."""
    names = [type(callback).__name__ for callback in trainer.callbacks]
    return {
        f"{name}.{names[:place].count(name)}": callback
        for place, (name, callback) in enumerate(zip(names, trainer.callbacks, strict=True))
    }


def _parameter_names(trainer: Trainer) -> dict[Any, Any]:
    """PyTorch keys an optimiser's state by the parameter's place. A file keys it by name."""
    names = {parameter: name for name, parameter in trainer.model.named_parameters()}
    parameters = (p for group in trainer.optimizer.param_groups for p in group["params"])
    return {place: names.get(parameter, place) for place, parameter in enumerate(parameters)}


def _optimizer_state(trainer: Trainer) -> dict[str, Any]:
    saved, names = dict(trainer.optimizer.state_dict()), _parameter_names(trainer)
    saved["state"] = {names.get(key, key): value for key, value in saved["state"].items()}

    def changed_entries(group: dict[str, Any]) -> dict[str, Any]:
        """Schedulers, and some optimisers, keep state of their own in a group."""
        expected = trainer.optimizer.defaults | {"lr": group.get("planned_lr")}
        return {
            key: value
            for key, value in group.items()
            if key not in FROM_THE_CONFIG
            and (key not in expected or isinstance(value, Tensor) or value != expected[key])
        }

    saved["groups"] = [changed_entries(group) for group in saved.pop("param_groups")]
    return saved


def _restore_optimizer(trainer: Trainer, saved: dict[str, Any]) -> None:
    places = {name: place for place, name in _parameter_names(trainer).items()}
    saved, fresh = dict(saved), trainer.optimizer.state_dict()["param_groups"]
    entries = saved.pop("groups")
    saved["state"] = {places.get(key, key): value for key, value in saved["state"].items()}
    trainer.optimizer.load_state_dict(saved | {"param_groups": fresh})
    groups = list(zip(trainer.optimizer.param_groups, entries, strict=False))
    for group, changed in groups:
        group.update(changed)
    trainer.scheduler.plan(trainer.step)
    for group, changed in groups:  # a callback had already set the rate of the next step
        group["lr"] = changed.get("lr", group["lr"])
