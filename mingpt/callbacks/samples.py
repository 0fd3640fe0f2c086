"""Text from the model while it learns."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from mingpt.callbacks.occasional import Occasional
from mingpt.data import prompts
from mingpt.errors import RunFailed
from mingpt.hardware.devices import count_parameters
from mingpt.hardware.runtime import evaluating
from mingpt.inference.detokenizer import Sample
from mingpt.inference.language_model import LanguageModel
from mingpt.support.terminal import note, progress_bar
from mingpt.trainer import Callback, Trainer

TIME_SHARE = 0.015
# One round of samples is cut short after this share of the run's time so far, or these seconds.
MAX_SHARE, MIN_SECONDS = 0.1, 5


class Samples(Callback):
    """Gives (step, text) to each of `viewers`. One seed throughout, so only the model changes."""

    def __init__(self, lm: LanguageModel, viewers: Sequence[Callable[[int, str], None]]) -> None:
        self.lm, self.viewers = lm, viewers
        seed = lm.config.sample.seed
        self.options = lm.options(seed=lm.config.seed if seed is None else seed)

    def on_start(self, trainer: Trainer) -> None:
        seconds_per_token = 5e-4 + 2e-10 * count_parameters(trainer.model)  # a first guess
        expected = seconds_per_token * self.options.max_new_tokens
        self.schedule = Occasional(trainer.settings.sample_interval, TIME_SHARE, expected)

    def on_record(self, trainer: Trainer) -> None:
        if not trainer.is_last_step and self.schedule.is_due(trainer, trainer.step):
            self._show(trainer, self._write(trainer))

    def on_train_end(self, trainer: Trainer) -> None:
        if self.schedule.interval != 0:
            tokens = self.options.max_new_tokens * (self.options.num_samples or 1)
            with progress_bar("Sampling", tokens) as advance:
                samples = self._write(trainer, advance)
            self._show(trainer, samples)

    def _write(
        self, trainer: Trainer, advance: Callable[[float], None] = lambda tokens: None
    ) -> list[Sample]:
        if trainer.stopping.received_signal:
            return []
        samples = [Sample(self.options.prompt) for _ in range(self.options.num_samples or 1)]
        now = time.monotonic()
        deadline = now + max(MIN_SECONDS, MAX_SHARE * (now - self.schedule.started))
        # Logits that are not finite are the trainer's to report, on all ranks at once.
        with self.schedule.doing("samples"), evaluating(trainer.model), suppress(RunFailed):
            for _ in self.lm.write(samples, self.options):
                advance(1)
                if trainer.stopping.received_signal:
                    return []
                if time.monotonic() > deadline:
                    note(
                        "This sample is cut short to save time. `mingpt sample` has no such limit."
                    )
                    return [sample for sample in samples if sample.ids]
            return samples
        return []

    def _show(self, trainer: Trainer, samples: list[Sample]) -> None:
        self.lm.kernels.forget()
        lead_in = prompts.framed(self.options.prompt, self.lm.config, self.lm.tokenizer)
        separator = "\n" if self.lm.config.data.format == "lines" else "\n\n"
        for viewer in self.viewers if samples else ():
            viewer(trainer.step, separator.join(lead_in + sample.text for sample in samples))
