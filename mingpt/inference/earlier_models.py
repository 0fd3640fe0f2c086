"""`mingpt.history`: a run's model as it was at earlier steps."""

import copy
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from mingpt.config import load_config
from mingpt.inference.language_model import LanguageModel
from mingpt.inference.loading import ModelName, load, locate
from mingpt.layers import lora
from mingpt.storage.checkpoint import load_weights
from mingpt.storage.history import all_files, read_weights
from mingpt.storage.runs import Run


class History(Mapping[int, LanguageModel]):
    """From each recorded step, in order, to the model at that step. Each is read when it is used.

    `opened` is what `mingpt.load` gives. A model without a run has no other steps than its own.
    """

    def __init__(self, opened: LanguageModel, run: Run | None = None) -> None:
        self.opened, self.run = opened, run
        self.files = all_files(run) if run else {}

    def __iter__(self) -> Iterator[int]:
        return iter(sorted({*self.files, self.opened.step}))

    def __len__(self) -> int:
        return len({*self.files, self.opened.step})

    def __getitem__(self, step: int) -> LanguageModel:
        opened = self.opened
        if step == opened.step:
            return opened
        if step not in self.files:
            raise KeyError(f"There are no weights from step {step!r}, only from {list(self)}.")
        weights = read_weights(self.files[step])
        if self.run and any(name.endswith(".lora_a.weight") for name in weights):
            adapters = load_config(self.run.config_file).model.lora
            weights = lora.merged(weights, adapters) if adapters else weights
        model = copy.deepcopy(opened.model)
        load_weights(model, weights)
        lm = LanguageModel(model, opened.tokenizer, opened.config, opened.kernels.precision)
        lm.step, lm.known_items = step, opened.known_items
        lm.data_fingerprint = opened.data_fingerprint
        return lm


def history(
    model: ModelName = None,
    device: str = "cpu",
    precision: str = "auto",
    config: str | Path | None = None,
) -> History:
    """The arguments are those of `mingpt.load`."""
    place = locate(model)
    is_of_a_run = isinstance(place, Path) and re.fullmatch("best|last|step-[0-9]+", place.stem)
    run = Run(Path(place).parent) if is_of_a_run else None
    return History(load(place, device, precision, config), run)
