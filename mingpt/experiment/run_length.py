"""How long a new project trains, and how its rate and its evaluations are spread over that."""

from mingpt.errors import UserError
from mingpt.experiment.plan import Plan
from mingpt.support.terminal import duration, note

DEFAULT_MINUTES = 3


def choose_length(
    plan: Plan, affordable: int, steps_per_pass: float, max_passes: float, min_steps: int
) -> int:
    """Return the number of steps, or the `affordable` estimate if the run is to measure it."""
    config = plan.config(is_draft=True)
    minutes = config.trainer.minutes or DEFAULT_MINUTES
    if "trainer.max_iters" in plan.given:
        return config.trainer.max_iters
    enough = max(min_steps, int(round(max_passes * steps_per_pass, -1)))
    if "optimizer.warmup_iters" in plan.given:
        enough = max(enough, 2 * config.optimizer.warmup_iters)
    if affordable < 1.3 * enough:  # the margin is for dropout and for padding
        passes = round(affordable / steps_per_pass, 2)
        plan.choices["trainer.minutes"] = minutes, f"about {passes:g} passes over the data"
        return affordable
    passes = enough / steps_per_pass
    if plan.choices.pop("trainer.minutes", None):
        note(
            f"So little text needs less time than {duration(60 * minutes)}. The run ends "
            f"after {passes:.0f} passes over it, because more would only overfit."
        )
    return plan.choose("trainer.max_iters", enough, f"{round(passes, 2):g} passes over the data")


def choose_schedule(plan: Plan, steps: int, evaluations: int, warmup_share: float = 0.2) -> None:
    plan.choose("optimizer.schedule", "wsd")
    plan.choose("optimizer.decay_fraction", 0.7)
    plan.choose("optimizer.min_lr_fraction", 0)
    warmup = plan.choose("optimizer.warmup_iters", min(20, int(warmup_share * steps)))
    if 2 * warmup > steps:
        raise UserError(f"optimizer.warmup_iters ({warmup}) is more than half of {steps} steps.")
    interval = max(10, int(round(steps / evaluations, -1)))
    plan.choose("trainer.eval_interval", interval, "`best` keeps the best evaluation")
