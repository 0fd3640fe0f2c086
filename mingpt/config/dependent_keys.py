"""Keys that only have an effect under some other key's value. Elsewhere they are refused."""

from collections.abc import Callable
from dataclasses import dataclass

from mingpt.config.schema import Config


@dataclass(frozen=True)
class Condition:
    keys: tuple[str, ...]  # those that decide it
    holds: Callable[[Config], bool]
    wording: str  # it completes "... has no effect unless"


_OPTIMIZER = ("optimizer.name", "optimizer.class")
_IS_OUR_GPT = Condition(("model.class",), lambda c: not c.model.class_, "model.class is null")

CONDITIONS = {
    "optimizer.name": Condition(
        ("optimizer.class",), lambda c: not c.optimizer.class_, "optimizer.class is null"
    ),
    "optimizer.momentum": Condition(
        _OPTIMIZER,
        lambda c: c.optimizer.name == "muon" and not c.optimizer.class_,
        "optimizer.name is muon. A class of your own takes it in its args",
    ),
    "optimizer.decay_fraction": Condition(
        ("optimizer.schedule",), lambda c: c.optimizer.schedule == "wsd", "the schedule is wsd"
    ),
    "optimizer.min_lr_fraction": Condition(
        ("optimizer.schedule",),
        lambda c: c.optimizer.schedule in ("cosine", "linear", "wsd"),
        "the schedule is cosine, linear or wsd",
    ),
    "optimizer.warmup_iters": Condition(
        ("optimizer.schedule",),
        lambda c: not c.optimizer.has_own_schedule or not c.optimizer.warmup_iters,
        "the schedule is a built-in one. Your function is the whole schedule, warm-up included",
    ),
    "model.rope_base": Condition(
        ("model.position", "model.arch"),
        lambda c: c.model.position == "rope" or bool(c.model.init_from) or c.model.has_own_code,
        "model.position is rope",
    ),
    "model.block_class": _IS_OUR_GPT,
    "model.attention_class": _IS_OUR_GPT,
}
