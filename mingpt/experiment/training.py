"""`train` and `resume`: a config or a run's folder becomes a Trainer, which then runs."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mingpt.config import Config, load_config
from mingpt.config.loader import DEFAULT_CONFIG, find_config
from mingpt.errors import UserError
from mingpt.experiment.building import Experiment, assemble
from mingpt.experiment.resuming import reassemble, resume_point, state_to_resume
from mingpt.experiment.session import Session
from mingpt.hardware.devices import choose_device
from mingpt.hardware.ranks import Ranks, launch_id
from mingpt.storage import catalogue, code_copies
from mingpt.storage.runs import ENDED, Run, describe
from mingpt.support.files import digest
from mingpt.support.randomness import generators_preserved
from mingpt.support.terminal import is_first_rank, note


@generators_preserved()
def train(
    config: str | os.PathLike[str] | Mapping[str, Any] | Config = DEFAULT_CONFIG,
    overrides: Sequence[str] = (),
    *,
    started: float | None = None,  # when `trainer.minutes` began to count, if before this call
) -> Run:
    """What `mingpt train` does. Overrides are strings such as 'trainer.max_iters=100'."""
    if isinstance(config, Config) and overrides:
        raise UserError("Overrides go with a file or a dict. A Config is used as it is.")
    loaded = config if isinstance(config, Config) else load_config(config, overrides)
    file = None if isinstance(config, Config | Mapping) else find_config(os.fspath(config))
    launch = launch_id()
    tag = launch and digest(launch, loaded.flat())
    if tag:
        # When torchrun restarts its workers, they carry on with the run that they had begun.
        ranks = Ranks(choose_device(loaded.trainer.device))
        if begun := ranks.agree(find_tagged(loaded, tag) if ranks.is_first else None):
            return resume(begun)
    elif loaded.out_dir and is_first_rank():
        catalogue.require_unused(catalogue.home_of(loaded))
    return start(assemble(loaded, started), file, tag)


def find_tagged(config: Config, tag: str) -> Run | None:
    runs = reversed(catalogue.runs_under(catalogue.home_of(config)))
    return next((run for run in runs if run.notes().get("tag") == tag), None)


@generators_preserved()
def start(experiment: Experiment, config_file: Path | None, tag: str | None) -> Run:
    """Train in a new folder. All that can be refused is refused before it is made."""
    session = Session(experiment)
    ranks = session.trainer.ranks
    origin = config_file and catalogue.identify_config(config_file)
    with ExitStack() as held:
        run = None
        if ranks.is_first:
            run = catalogue.make_folder(experiment.config)
            held.enter_context(run.locked())
            catalogue.require_unused(run.folder)
        run = ranks.agree(run)
        assert run
        return session.train(run, {"tag": tag, "config_file": origin, "base": experiment.base})


@generators_preserved()
def resume(run: str | os.PathLike[str] | None = None, overrides: Sequence[str] = ()) -> Run:
    """What `mingpt resume` does: carry on from `last`, or from step 0 if there is none yet."""
    found = catalogue.find_run(run)
    config = load_config(found.config_file, overrides)
    if config.trainer.is_length_open:
        raise UserError(
            "This run has fixed its length already. To change it, set trainer.max_iters."
        )
    if config.out_dir:
        raise UserError("A run resumes in its own folder. To branch off, copy that folder first.")
    ranks = Ranks(choose_device(config.trainer.device))
    with ExitStack() as held:
        if ranks.is_first:
            held.enter_context(found.locked())
        saved = resume_point(found)
        step = saved.step if saved else 0
        if ranks.agree(step) != step:
            raise UserError(f"To resume on several machines, each must see the same {found}.")
        experiment, changes = reassemble(found, config, saved)
        keys = [change["key"] for change in changes] + [word.lstrip("-") for word in overrides]
        session = Session(
            experiment, state_to_resume(found, saved, config, keys) if saved else None
        )
        del saved  # Windows cannot replace a file while it is mapped
        has_ended = found.notes().get("status") in ENDED
        has_ended = bool(ranks.agree(has_ended)) and session.trainer.is_last_step

        code_copies.note_edited_originals(config)
        for change in changes:
            note(f"Changed {describe(change)}")
        notes = {"changes": found.changes() + changes} if changes else {}
        if not has_ended:
            note(f"Resuming {found} from step {step}")
            return session.train(found, notes)
        if (changes or overrides) and ranks.is_first:
            session.write_settings(found, notes)
        longer = max(config.trainer.max_iters, 2 * step)
        note(
            f"{found} ended at step {step}. To train it further: "
            f"{found.resume_command} trainer.max_iters={longer}"
        )
        return found
