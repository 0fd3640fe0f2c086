"""Where a run goes on from, and which changes it can take. Nothing here writes to its folder."""

from typing import Any

from mingpt.config import Config, load_config
from mingpt.data.tokenizers import UnknownCharacters
from mingpt.errors import UserError
from mingpt.experiment.building import Experiment, build
from mingpt.storage import checkpoint
from mingpt.storage.checkpoint import Checkpoint
from mingpt.storage.code_copies import as_stored
from mingpt.storage.runs import ENDED, Run, describe
from mingpt.support.terminal import quote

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
    before = (earlier.config if earlier else as_stored(load_config(run.config_file))).flat()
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
    source = config.data.dataset.path if config.data.dataset else config.data.source
    data_changed = UserError(f"The data ({source}) has changed since {run} began. {_advice(run)}")
    try:
        experiment = build(config, saved)
    except UnknownCharacters as error:
        raise data_changed from error
    if experiment.data.fingerprint != earlier.data_fingerprint:
        raise data_changed
    return experiment, changes


def _is_fixed(change: dict[str, Any]) -> bool:
    key = change["key"]
    if key == "optimizer.class":  # another optimiser could not read this one's state
        names = [own and own["path"].rpartition(":")[2] for own in (change["old"], change["new"])]
        return names[0] != names[1]
    return key.startswith(FIXED_KEYS) and key.removeprefix("model.") not in FREE_MODEL_KEYS


def _advice(run: Run) -> str:
    setting = quote(f"model.init_from={run.folder.as_posix()}")
    return f"To build on its weights in a new run: mingpt train CONFIG {setting}"
