"""Text from the model while it learns."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from mingpt.callbacks.occasional import Occasional
from mingpt.data import prompts
from mingpt.errors import RunFailed
from mingpt.hardware.devices import count_parameters
from mingpt.inference.language_model import LanguageModel
from mingpt.scoring import evaluating
from mingpt.trainer import Callback, Trainer

TIME_SHARE = 0.015


class Samples(Callback):
    """Gives (step, text) to each of `viewers`. One seed throughout, so only the model changes."""

    def __init__(self, lm: LanguageModel, viewers: Sequence[Callable[[int, str], None]]) -> None:
        self.lm, self.viewers = lm, viewers

    def on_start(self, trainer: Trainer) -> None:
        seconds_per_token = 5e-4 + 2e-10 * count_parameters(trainer.model)  # a first guess
        expected = seconds_per_token * self.lm.config.sample.max_new_tokens
        self.schedule = Occasional(trainer.settings.sample_interval, TIME_SHARE, expected)

    def on_record(self, trainer: Trainer) -> None:
        is_finale = trainer.is_last_step and trainer.settings.sample_interval != 0
        if is_finale or self.schedule.is_due(trainer, trainer.step):
            # Logits that are not finite are the trainer's to report, on all ranks at once.
            with self.schedule.timed(), evaluating(trainer.model), suppress(RunFailed):
                text = self._write(trainer)
                for viewer in self.viewers:
                    viewer(trainer.step, text)

    def _write(self, trainer: Trainer) -> str:
        lm, config = self.lm, self.lm.config
        prompt, seed = config.sample.prompt, config.sample.seed
        samples = lm.sample(prompt, seed=config.seed if seed is None else seed)
        lm.packed.forget()
        lead_in = prompts.framed(prompt, config)
        separator = "\n" if config.data.format == "lines" else "\n\n"
        return separator.join(lead_in + sample.text for sample in samples)
