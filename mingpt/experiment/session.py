"""One stretch of training in a run's folder: the callbacks that fill it, and how it ended."""

from contextlib import suppress
from typing import Any

from mingpt import callbacks
from mingpt.callbacks.validation import EvaluationPaused
from mingpt.config import dump_config
from mingpt.data.scored_text import describe_validation
from mingpt.errors import Diverged, Interrupted, RunFailed
from mingpt.experiment.building import Experiment
from mingpt.hardware.devices import count_parameters
from mingpt.hardware.ranks import launch_id
from mingpt.storage import checkpoint, code_copies, trainer_state
from mingpt.storage.checkpoint import Checkpoint
from mingpt.storage.runs import Run
from mingpt.trainer import Callback, Trainer


class Session(Callback):
    """Making one touches no file, so whatever is refused by then has changed nothing."""

    def __init__(self, experiment: Experiment, state: dict[str, Any] | None = None) -> None:
        self.experiment, config, data = experiment, experiment.config, experiment.data
        self.stored_config = code_copies.as_stored(config).model_copy(update={"out_dir": None})
        self.own = experiment.own_callbacks()
        self.validation = callbacks.Validation()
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
        groups = self.trainer.optimizer.param_groups if state else []
        self.resumed_groups = [
            {key: group[key] for key in group.keys() - trainer_state.FROM_THE_CONFIG}
            for group in groups
        ]

    def write_settings(self, run: Run, notes: dict[str, Any]) -> None:
        """config.yaml comes last, because a folder counts as a run once it has one."""
        code_copies.write_copies(self.experiment.config, run.folder)
        run.update_notes(**notes)
        run.write_config(dump_config(self.stored_config))

    def train(self, run: Run, notes: dict[str, Any]) -> Run:
        trainer, self.run, self.notes = self.trainer, run, notes
        saving = self._add_callbacks(run)
        try:
            try:
                trainer.run()
            except RunFailed:  # a NaN, or a save that has failed
                raise
            except Exception as error:
                saving.rescue(trainer)
                if not isinstance(error, EvaluationPaused):
                    raise
            else:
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

    def _add_callbacks(self, run: Run) -> callbacks.Saving:
        """The order is that of the work at each step: measure, log, save, and then the optional."""
        trainer, data = self.trainer, self.experiment.data
        template = Checkpoint(
            self.stored_config, data.tokenizer, {}, 0, None, data.fingerprint, data.known_items
        )
        saving = callbacks.Saving(run, template)
        trainer.callbacks = [callbacks.Interrupts(), *self.own, self]
        if not trainer.ranks.is_first:
            trainer.callbacks += [*self.measuring, saving]
            return saving
        board, metrics = callbacks.TensorBoard(run), callbacks.MetricsFile(run)
        progress = callbacks.Progress(run, data.description)
        saving.flush_logs = [metrics.flush, board.flush]
        viewers = [progress.show_sample, board.show_sample]
        samples = callbacks.Samples(self.experiment.language_model(), viewers)
        logs = [metrics, board, callbacks.HistoryKeeper(run)]
        optional = [samples, callbacks.Internals(board)]
        trainer.callbacks += [progress, *self.measuring, *logs, saving, *optional]
        return saving

    def on_start(self, trainer: Trainer) -> None:
        """This follows the user's callbacks, whose `on_start` may still refuse the run."""
        for group, entries in zip(
            trainer.optimizer.param_groups, self.resumed_groups, strict=False
        ):
            group.update(entries)  # making one of PyTorch's schedulers sets the rate of step 0
        checkpoint.pack(trainer_state.collect(trainer), "trainer", {})  # can it be saved?
        if trainer.ranks.is_first:
            self.run.remove_leftovers()
            if trainer.step == 0:
                self.run.checkpoint("last").unlink(missing_ok=True)  # of a start that diverged
            facts = describe_validation(self.experiment.data, trainer.settings.eval_tokens)
            facts |= {"status": "unfinished", "parameters": count_parameters(trainer.model)}
            self.write_settings(self.run, self.notes | facts)

    def _set_status(self, run: Run, status: str) -> None:
        if self.trainer.ranks.is_first:
            run.update_notes(status=status)
            if whole := self.validation.whole_split:
                run.note_whole_split(self.trainer.step, whole.bits_per_byte)
