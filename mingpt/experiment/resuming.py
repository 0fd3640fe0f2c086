"""Where a run goes on from, and which changes it can take. Nothing here writes to its folder."""

import os
from contextlib import suppress
from typing import Any

from mingpt.config import Config, load_config
from mingpt.config.usercode import map_paths
from mingpt.data.tokenizers import UnknownCharacters
from mingpt.errors import UserError
from mingpt.experiment.building import Experiment, build, require_scaled_roles
from mingpt.storage import checkpoint
from mingpt.storage.checkpoint import Checkpoint
from mingpt.storage.code_copies import as_stored, stored_path
from mingpt.storage.runs import ENDED, Run, describe
from mingpt.support.terminal import note, quote

# With another `eval_tokens`, `best` would compare the losses of two subsets.
FIXED_KEYS = (
    "model.",
    "optimizer.name",
    "data.format",
    "data.tokenizer",
    "data.vocab_size",
    "trainer.eval_tokens",
)
FREE_MODEL_KEYS = ("dropout", "attention", "class", "block_class", "attention_class")


def resume_point(run: Run) -> Checkpoint | None:
    """`last`, or None if the run begins again at step 0."""
    last, best = run.checkpoint("last"), run.checkpoint("best")
    if best.exists():
        checkpoint.read(best)  # if it is damaged, nobody can tell what there is to beat
    status = run.notes().get("status")
    interval = load_config(run.config_file).trainer.checkpoint_interval
    if last.exists():
        saved = checkpoint.read(last, for_resuming=True)
        if saved.trainer_state is None:
            raise UserError(f"{last} holds weights only, so it cannot resume. {_advice(run)}")
        # Just before a divergence, the weights are already spoilt. So early on, it costs little
        # to start afresh.
        return None if status == "diverged" and saved.step < interval else saved
    summary = run.summary()
    step = max(summary["step"], summary["best_step"] or 0)
    if status in ENDED or step > interval:
        raise UserError(f"{run} reached step {step}, but {last.name} is missing. {_advice(run)}")
    return None


def reassemble(
    run: Run, config: Config, saved: Checkpoint | None
) -> tuple[Experiment, list[dict[str, Any]]]:
    """The experiment where `saved` left off, and the changes that `config` makes to the run."""
    step = saved.step if saved else 0
    if step > config.trainer.max_iters:
        raise UserError(f"{run} is at step {step}, so trainer.max_iters cannot be lower.")
    files = [path for name in ("best", "last") if (path := run.checkpoint(name)).exists()]
    earlier = saved or (checkpoint.read(files[0]) if files else None)

    # A checkpoint holds the config too, so an edit of config.yaml also counts as a change.
    stored = earlier.config if earlier else load_config(run.config_file)
    with suppress(UserError):  # a run without copies of its code names the originals
        stored = map_paths(stored, lambda path: stored_path(path) if os.path.isabs(path) else path)
    before = stored.flat()
    before |= {change["key"]: change["new"] for change in run.changes()}
    changes = [
        {"step": step, "key": key, "old": before[key], "new": value}
        for key, value in as_stored(config).flat().items()
        if before[key] != value
    ]
    if earlier is None:
        return build(config), changes
    if refused := [describe(change) for change in changes if _is_fixed(change)]:
        raise UserError(f"{run} cannot resume with {', '.join(refused)}. {_advice(run)}")
    source = config.data.dataset.path if config.data.dataset else config.data.source_name
    data_changed = UserError(f"The data ({source}) has changed since {run} began. {_advice(run)}")
    try:
        experiment = build(config, saved)
    except UnknownCharacters as error:
        raise data_changed from error
    if experiment.data.fingerprint != earlier.data_fingerprint:
        raise data_changed
    if any(change["key"] == "optimizer.lr_scale" for change in changes):
        require_scaled_roles(experiment)
    if changes and (best := run.best_weights()) and best.step > step:
        note(f"`best` is from step {best.step}, before these changes. It stays until it is beaten.")
    return experiment, changes


def state_to_resume(
    run: Run, saved: Checkpoint, config: Config, changed_keys: list[str]
) -> dict[str, Any]:
    state = dict(saved.trainer_state or {})
    if any(not key.startswith(("data.", "sample.")) for key in changed_keys):
        state["stop_reason"] = None  # new settings give a stopped run another chance
    if saved.step == config.trainer.max_iters and saved.val_loss is None:
        # This step has just been made the last, so it has yet to be evaluated.
        lines = [line for line in run.metrics() if line.pop("step") == saved.step]
        logged = {
            name: value for line in lines for name, value in line.items() if value is not None
        }
        state.setdefault("unrecorded_metrics", logged)
    return state


def _is_fixed(change: dict[str, Any]) -> bool:
    key = change["key"]
    if key == "optimizer.class":  # another optimiser could not read this one's state
        names = [own and own["path"].rpartition(":")[2] for own in (change["old"], change["new"])]
        return names[0] != names[1]
    return key.startswith(FIXED_KEYS) and key.removeprefix("model.") not in FREE_MODEL_KEYS


def _advice(run: Run) -> str:
    setting = quote(f"model.init_from={run.folder.as_posix()}")
    return f"To build on its weights in a new run: mingpt train CONFIG {setting}"
