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
_HAS_ROPE = Condition(
    ("model.position", "model.arch"),
    lambda c: c.model.position == "rope" or bool(c.model.init_from) or c.model.has_own_code,
    "model.position is rope",
)


def _format_is(*formats: str) -> Condition:
    def holds(config: Config) -> bool:
        may_be_inherited = config.model.init_from and "format" not in config.data.model_fields_set
        # A Dataset class is handed the config, and may read any of its keys.
        return bool(config.data.format in formats or may_be_inherited or config.data.dataset)

    return Condition(("data.format",), holds, f"data.format is {' or '.join(formats)}")


CONDITIONS = {
    "data.vocab_size": Condition(
        ("data.tokenizer", "model.init_from"),
        lambda c: (c.data.tokenizer == "bpe" and not c.model.init_from) or bool(c.data.dataset),
        "data.tokenizer is bpe, and no model.init_from supplies the tokenizer",
    ),
    "data.val_fraction": Condition(
        ("data.val_source",),
        lambda c: not c.data.val_source or bool(c.data.dataset),
        "data.val_source is null",
    ),
    "data.text_field": _format_is("text", "lines"),
    "data.prompt_field": _format_is("pairs", "chat"),
    "data.response_field": _format_is("pairs", "chat"),
    "data.template": _format_is("pairs"),
    "data.messages_field": _format_is("chat"),
    "data.chat_template": _format_is("chat"),
    "data.system_prompt": _format_is("chat"),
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
    "model.rope_base": _HAS_ROPE,
    "model.rope_scaling": _HAS_ROPE,
    "trainer.sequence_length": Condition(
        ("model.block_size",),
        lambda c: c.sequence_length == c.trainer.sequence_length or bool(c.model.init_from),
        "it is at most model.block_size",
    ),
    "model.qk_gain": Condition(
        ("model.qk_norm", "model.norm_gain", "model.arch"),
        lambda c: c.model.qk_norm and c.model.norm_gain,
        "model.qk_norm and model.norm_gain are true",
    ),
    "model.embedding_std": Condition(
        ("model.tie_head", "model.arch"), lambda c: not c.model.tie_head, "model.tie_head is false"
    ),
    "model.embedding_init": Condition(
        ("model.tie_head", "model.arch", "model.class", "data.dataset"),
        lambda c: c.can_start_from_counts,
        "model.tie_head is false, and neither the model nor the data comes from a class",
    ),
    "trainer.minutes": Condition(
        ("trainer.max_iters",), lambda c: c.trainer.is_length_open, "trainer.max_iters is left out"
    ),
    "model.block_class": _IS_OUR_GPT,
    "model.attention_class": _IS_OUR_GPT,
}
