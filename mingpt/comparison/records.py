"""What a comparison needs to know of one run."""

from functools import cached_property
from typing import Any

from mingpt.config.resolved import read_resolved
from mingpt.errors import UserError
from mingpt.storage.runs import ENDED, Run, in_bits_per_byte
from mingpt.storage.step_log import number_in
from mingpt.support.terminal import note


class Record:
    def __init__(self, run: Run) -> None:
        self.run, self.notes, best = run, run.notes(), run.best_weights()
        self.summary = run.summary_of(self.notes, best)
        self.fingerprint = best.data_fingerprint if best else None  # of both splits' tokens
        self.settings: dict[str, Any] = {}
        try:
            self.settings = read_resolved(run.config_file).flat()
        except UserError as error:
            note(str(error))

    @property
    def is_ranked(self) -> bool:
        """A run that has not ended would drag down the mean of its seeds."""
        has_ended = self.summary["status"] in ENDED
        return has_ended and bool(self.settings) and self.summary["bits_per_byte"] is not None

    @cached_property
    def recipe(self) -> dict[str, Any]:
        """All that was chosen for this run, except for its seed."""
        recipe = {key: value for key, value in self.settings.items() if key != "seed"}
        changes = self.notes.get("changes", [])
        changes = [each for each in changes if not each["key"].startswith(("sample.", "data."))]
        if recipe.get("trainer.minutes") and not changes:  # these follow from a measured speed
            recipe |= {"trainer.max_iters": None, "optimizer.warmup_iters": None}
        recipe["resumed with"] = [f"{change['key']} at {change['step']}" for change in changes]
        return recipe | {"data.fingerprint": self.fingerprint, "base": self.notes.get("base")}

    @cached_property
    def identity(self) -> str:
        """The recipe, apart from its data. What files hold counts, and not where they lie."""
        ignored = {"data.fingerprint", "data.source", "data.val_source"}
        ignored |= {"model.init_from"} if self.recipe["base"] else set()
        return repr([value for key, value in self.recipe.items() if key not in ignored])

    @property
    def texts(self) -> set[str]:
        """Runs that have one of these in common were scored on the same text."""
        # A run that has not noted its text is taken at its config's word.
        keys = ("source", "val_source", "dataset", "val_fraction", "format")
        named = self.fingerprint and repr([self.settings.get(f"data.{key}") for key in keys])
        return {name for name in (self.notes.get("val_text", named), self.fingerprint) if name}

    @property
    def subset(self) -> str:
        """Runs that agree in this took `val_loss` on the same part of that text."""
        lengths = ("trainer.eval_tokens", "trainer.sequence_length", "model.block_size")
        chosen_by = str([self.fingerprint, *map(self.settings.get, lengths)])
        return self.notes.get("val_subset", chosen_by)

    @property
    def on_whole_split(self) -> float | None:
        """The bits per byte of the best weights on all the validation text, if that is known."""
        if self.notes.get("val_share") == 1:
            return self.summary["bits_per_byte"]
        whole = self.notes.get("whole_split", {})
        is_of_the_best = whole.get("step") == self.summary["best_step"]
        return number_in(whole, "bits_per_byte") if is_of_the_best else None

    def curve(self) -> list[tuple[int, float | None, float]]:
        """The step, the seconds and the bits per byte of each evaluation."""
        seconds = {line["step"]: number_in(line, "seconds") for line in self.run.times_log.lines()}
        return [
            (line["step"], seconds.get(line["step"]), bits)
            for line in self.run.metrics()
            if (bits := in_bits_per_byte(number_in(line, "val_loss"), self.notes)) is not None
        ]
