"""A config becomes a run: a folder, a trainer and the callbacks that fill it."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from mingpt.callbacks import (
    EarlyStopping,
    Evaluation,
    Inspections,
    Interrupts,
    MetricsFile,
    Progress,
    Samples,
    Saving,
    TensorBoard,
)
from mingpt.config import Config, dump_config, load_config, usercode
from mingpt.config.loader import DEFAULT_CONFIG
from mingpt.errors import Diverged, Interrupted, RunFailed, UserError
from mingpt.experiment.building import Experiment, assemble
from mingpt.experiment.resuming import reassemble
from mingpt.hardware.devices import choose_device
from mingpt.hardware.ranks import Ranks, launch_id
from mingpt.storage import checkpoint, runs
from mingpt.storage.checkpoint import Checkpoint
from mingpt.storage.runs import Run
from mingpt.support.files import digest
from mingpt.support.terminal import is_first_rank, note
from mingpt.trainer import Callback, Trainer


def train(config: str | Path | Config = DEFAULT_CONFIG, overrides: Sequence[str] = ()) -> Run:
    """What `mingpt train` does. Overrides are strings such as 'trainer.max_iters=100'."""
    if isinstance(config, Config) and overrides:
        raise UserError("Overrides go with a config file. A Config is used as it is.")
    loaded = config if isinstance(config, Config) else load_config(config, overrides)
    launch = launch_id()
    tag = launch and digest(launch, loaded.flat())
    if tag:
        # When torchrun restarts its workers, they carry on with the run that they had begun.
        ranks = Ranks(choose_device(loaded.trainer.device))
        if begun := ranks.agree(find_tagged(loaded, tag) if ranks.is_first else None):
            return resume(begun)
    elif loaded.out_dir and is_first_rank():
        runs.require_unused(Path(loaded.out_dir).expanduser())
    return start(assemble(loaded), tag)


def find_tagged(config: Config, tag: str) -> Run | None:
    folder = Path(config.out_dir).expanduser() if config.out_dir else runs.RUNS / _name(config)
    return next((run for run in runs.runs_under(folder) if run.notes().get("tag") == tag), None)


def _name(config: Config) -> str:
    return config.name or "unnamed"


def start(experiment: Experiment, tag: str | None = None) -> Run:
    """Train in a new folder. All that can be refused is refused before it is made."""
    config = experiment.config
    trainer = _make_trainer(experiment)
    with ExitStack() as held:
        run = None
        if trainer.ranks.is_first:
            run = runs.make_folder(_name(config), config.out_dir)
            held.enter_context(run.locked())
            runs.require_unused(run.folder)
        run = trainer.ranks.agree(run)
        assert run
        return _fill(run, trainer, experiment, notes={"tag": tag})


def resume(run: str | os.PathLike[str] | None = None, overrides: Sequence[str] = ()) -> Run:
    """What `mingpt resume` does: carry on from `last`, or from step 0 if there is none yet."""
    found = runs.find_run(run)
    config = load_config(found.config_file, overrides)
    if config.out_dir:
        raise UserError("A run resumes in its own folder. To branch off, copy that folder first.")
    ranks = Ranks(choose_device(config.trainer.device))
    with ExitStack() as held:
        if ranks.is_first:
            held.enter_context(found.locked())
            found.remove_leftovers()
        last = found.checkpoint("last")
        saved = checkpoint.read(last, for_resuming=True) if last.exists() else None
        if ranks.agree(saved and saved.step) != (saved and saved.step):
            raise UserError(f"To resume on several machines, each must see the same {found}.")
        experiment = reassemble(config, saved, found)
        trainer = _make_trainer(experiment)
        state = saved and saved.trainer_state
        if state and state["stop_reason"] and overrides:
            state["stop_reason"] = None  # new settings give a stopped run another chance
        if state and (state["stop_reason"] or state["step"] >= config.trainer.max_iters):
            if ranks.is_first:  # a crash may have come between the last save and this note
                found.update_notes(status="stopped" if state["stop_reason"] else "finished")
            longer = max(config.trainer.max_iters, 2 * state["step"])
            note(
                f"{found} ended at step {state['step']}. To train it further: "
                f"{found.resume_command} trainer.max_iters={longer}"
            )
            return found
        note(f"Resuming {found} from step {saved.step if saved else 0}")
        del saved  # Windows cannot replace a file while it is mapped
        return _fill(found, trainer, experiment, state=state or None)


def _make_trainer(experiment: Experiment) -> Trainer:
    config = experiment.config
    experiment.language_model().prompt_ids(config.sample.prompt)  # it may have unknown characters
    own = [usercode.construct(component, config=config) for component in config.callbacks]
    for component, callback in zip(config.callbacks, own, strict=True):
        if not isinstance(callback, Callback):
            raise UserError(f"{component.path} must be a subclass of mingpt.trainer.Callback.")
    data = experiment.data
    return Trainer(experiment.model, data.train, config, own, data.val, data.tokenizer)


def _fill(
    run: Run,
    trainer: Trainer,
    experiment: Experiment,
    state: dict[str, Any] | None = None,
    notes: dict[str, Any] | None = None,
) -> Run:
    config, data = experiment.config.model_copy(update={"out_dir": None}), experiment.data
    is_first = trainer.ranks.is_first
    evaluation = Evaluation()
    trainer.callbacks += [Interrupts(), evaluation, EarlyStopping()]
    if is_first:
        board, progress = TensorBoard(run.folder), Progress(run, data.description)
        samples = Samples(experiment.language_model(), [progress.show_sample, board.show_sample])
        trainer.callbacks += [progress, MetricsFile(run), samples, Inspections(board), board]
    # Saving comes last, so that no log is behind the checkpoint that a run resumes from.
    template = Checkpoint(config, data.tokenizer, {}, 0, None, data.fingerprint, data.known_items)
    trainer.callbacks.append(Saving(run, template))
    if state:
        trainer.load_state_dict(state)
        state.clear()

    def set_status(status: str) -> None:
        if is_first:
            run.update_notes(
                status=status, bytes_per_token=evaluation.bytes_per_token, **notes or {}
            )

    try:
        if is_first:
            run.write_config(dump_config(config))
        set_status("unfinished")
        trainer.run()
        if trainer.is_last_step:
            set_status("stopped" if trainer.stop_reason else "finished")
            return run
    except Diverged:
        with suppress(OSError):
            set_status("diverged")
        raise
    except OSError as error:
        raise RunFailed(
            f"{error}. What was saved is intact. Once that is mended: {run.resume_command}"
        ) from error
    # To torchrun, any other exit code than 0 is a crash, after which it restarts the workers.
    exit_code = 0 if launch_id() else 128 + (trainer.interrupted_by or 0)
    raise Interrupted(f"Saved at step {trainer.step}. To carry on: {run.resume_command}", exit_code)
