"""One stretch of training in a run's folder: the callbacks that fill it, and how it ended."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mingpt import callbacks
from mingpt.callbacks.validation import EvaluationPaused
from mingpt.config import dump_config, usercode
from mingpt.errors import Diverged, Interrupted, RunFailed
from mingpt.experiment.building import Experiment
from mingpt.hardware.ranks import launch_id
from mingpt.storage import checkpoint, code_copies, trainer_state
from mingpt.storage.checkpoint import Checkpoint
from mingpt.storage.runs import Run
from mingpt.trainer import Callback, Trainer


class Session:
    """Making one touches no file, so whatever is refused by then has changed nothing."""

    def __init__(self, experiment: Experiment, state: dict[str, Any] | None = None) -> None:
        self.experiment, config, data = experiment, experiment.config, experiment.data
        self.stored_config = code_copies.as_stored(config).model_copy(update={"out_dir": None})
        experiment.language_model().prompt_ids(config.sample.prompt)  # it may be unspellable
        self.validation = callbacks.Validation()
        self.own = [
            usercode.construct(c, must_be=Callback, config=config) for c in config.callbacks
        ]
        self.measuring = [self.validation, callbacks.EarlyStopping()]
        self.trainer = Trainer(
            experiment.model,
            data.train,
            config,
            self.own + self.measuring,
            data.val,
            data.tokenizer,
        )
        if state:
            trainer_state.restore(self.trainer, state)

    def write_settings(self, run: Run, notes: dict[str, Any]) -> None:
        """config.yaml comes last, because a folder counts as a run once it has one."""
        code_copies.write_copies(self.experiment.config, run.folder)
        run.update_notes(**notes)
        run.write_config(dump_config(self.stored_config))

    def train(self, run: Run, notes: dict[str, Any]) -> Run:
        trainer = self.trainer
        self._add_callbacks(run, notes)
        try:
            with suppress(EvaluationPaused):
                trainer.run()
                trainer.stopping.agree()  # a signal may have cut the closing work short
            if not trainer.stopping.signal:
                self._set_status(run, "stopped" if trainer.stopping.reason else "finished")
                return run
            self._set_status(run, "unfinished")
        except Diverged:
            with suppress(OSError):
                self._set_status(run, "diverged")
            raise
        except OSError as error:
            raise RunFailed(
                f"{error}. What was saved is intact. Once that is mended: {run.resume_command}"
            ) from error
        # To torchrun, any other exit code than 0 is a crash, after which it restarts the workers.
        exit_code = 0 if launch_id() else 128 + trainer.stopping.signal
        where = f"Saved at step {trainer.step}" if trainer.step else "Paused before the first step"
        raise Interrupted(f"{where}. To carry on: {run.resume_command}", exit_code)

    def _add_callbacks(self, run: Run, notes: dict[str, Any]) -> None:
        """The order is that of the work at each step: measure, log, save, and then the optional."""
        trainer, data = self.trainer, self.experiment.data
        template = Checkpoint(
            self.stored_config, data.tokenizer, {}, 0, None, data.fingerprint, data.known_items
        )
        trainer.callbacks = [callbacks.Interrupts(), *self.own]
        if not trainer.ranks.is_first:
            trainer.callbacks += [*self.measuring, callbacks.Saving(run, template)]
            return
        board = callbacks.TensorBoard(run)
        progress, metrics = callbacks.Progress(run, data.description), callbacks.MetricsFile(run)
        viewers = [progress.show_sample, board.show_sample]
        trainer.callbacks += [
            _AtStart(lambda: self._take_folder(run, notes)),
            progress,
            *self.measuring,
            metrics,
            board,
            callbacks.Saving(run, template, [metrics.flush, board.flush]),
            callbacks.Samples(self.experiment.language_model(), viewers),
            callbacks.Internals(board),
        ]

    def _take_folder(self, run: Run, notes: dict[str, Any]) -> None:
        checkpoint.pack(trainer_state.collect(self.trainer), "trainer", {})  # can it be saved?
        run.remove_leftovers()
        if self.trainer.step == 0:
            run.checkpoint("last").unlink(missing_ok=True)  # that of a start that diverged
        self.write_settings(run, notes | {"status": "unfinished"})

    def _set_status(self, run: Run, status: str) -> None:
        if self.trainer.ranks.is_first:
            size = self.validation.bytes_per_token or run.notes().get("bytes_per_token", 0)
            run.update_notes(status=status, bytes_per_token=size)


class _AtStart(Callback):
    """It follows the user's callbacks, whose `on_start` may still refuse the run."""

    def __init__(self, work: Callable[[], None]) -> None:
        self.work = work

    def on_start(self, trainer: Trainer) -> None:
        self.work()
