"""A model and its earlier steps become the page. The file and the server both use this."""

import json
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np

from mingpt.errors import UserError
from mingpt.hardware.devices import count_parameters
from mingpt.inference.earlier_models import History
from mingpt.inspection.page.reading import group_sizes, read
from mingpt.storage.step_log import number_in
from mingpt.support.terminal import note, progress_bar
from mingpt.tensors.edits import sublayers_of
from mingpt.tensors.sites import blocks_of

MAX_TOKENS = 256  # the attention weights grow with its square
MAX_CHARACTERS = 20_000
MAX_STEPS, MAX_FILE_BYTES = 48, 30e6  # a file leaves out steps to stay within these
MAX_CURVE_POINTS = 500
OWN_TEXT_TOKENS = 32
SCRIPTS = ("helpers.js", "filters.js", "panels.js", "steps.js", "live.js", "main.js")


class Explainer:
    def __init__(self, history: History) -> None:
        self.history, self.lm = history, history.opened
        self.limit = min(MAX_TOKENS, self.lm.config.model.block_size)

    def encode(self, prompt: str | None) -> list[int]:
        """Without a prompt, that of the model's config, or else a text that the model writes."""
        lm = self.lm
        if prompt is None and not (lm.config.sample.prompt or lm.config.data.has_responses):
            return lm.example(None)[0][:OWN_TEXT_TOKENS].tolist()
        if len(prompt or "") > MAX_CHARACTERS:
            raise UserError(f"The prompt is too long. This model's page holds {self.limit} tokens.")
        return lm.prompt_ids(lm.config.sample.prompt if prompt is None else prompt)

    def typed(self, ids: list[int]) -> str | None:
        """The prompt that gives these ids. None if a template stands around it."""
        tokenizer, data = self.lm.tokenizer, self.lm.config.data
        lead = len(tokenizer.start) or int(data.format == "lines")
        return None if data.has_responses else tokenizer.decode(ids[lead:])

    def read(self, ids: list[int], off: Sequence[str], step: int | None = None) -> dict[str, Any]:
        if len(ids) > self.limit:
            raise UserError(
                f"The prompt has {len(ids):,} tokens, and this model's page holds {self.limit}."
            )
        lm = self.lm if step is None else self.history[step]
        return read(lm, ids, off, with_sample=len(self.history) > 1)

    def static_page(self, prompt: str | None, off: Sequence[str] = ()) -> str:
        """One file that holds a reading for each step."""
        ids, steps = self.encode(prompt), [step for step in self.history if step != self.lm.step]
        readings = [self.read(ids, off)]
        room = max(1, min(MAX_STEPS, int(MAX_FILE_BYTES / len(json.dumps(readings)))))
        if len(steps) >= room:
            note(f"The file has room for {room} of {len(steps) + 1} steps. --live has them all.")
            steps = _spread(steps, room - 1)
        with progress_bar("Reading earlier steps", len(steps)) as advance:
            for step in steps:
                try:
                    readings.append(self.read(ids, off, step))
                except UserError as error:
                    note(f"Step {step} is left out. {error}")
                advance(1)
        return self._page(readings, sorted(reading["step"] for reading in readings), live=None)

    def live_page(self, prompt: str | None, off: Sequence[str] = ()) -> str:
        """It holds the first reading, and asks the server for the others."""
        ids, blocks = self.encode(prompt), enumerate(blocks_of(self.lm.fast_model()))
        live = {
            "prompt": prompt or self.typed(ids) or self.lm.config.sample.prompt,
            "limit": self.limit,
            "sublayers": [f"{n}.{name}" for n, block in blocks for name in sublayers_of(block)],
        }
        return self._page([self.read(ids, off)], list(self.history), live)

    def _page(self, readings: list[Any], steps: list[int], live: dict[str, Any] | None) -> str:
        lm, options = self.lm, self.lm.options()
        if options.temperature == 0 or options.top_k == 1:  # this would show only 100% and 0%
            options = lm.options(temperature=1, top_k=None)
        data = {
            "title": lm.config.name or "model",
            "parameters": count_parameters(lm.model),
            "vocabulary": lm.tokenizer.vocab_size,
            "groups": group_sizes(lm.tokenizer.vocab_size).tolist(),
            "defaults": options.model_dump(include={"temperature", "top_k", "top_p", "min_p"}),
            "readings": readings,
            "steps": steps,
            "curves": self._curves(),
            "live": live,
        }
        assets = resources.files("mingpt.inspection.page")
        parts = {
            "'connections'": "'self'" if live else "'none'",
            "/* style */": (assets / "page.css").read_text("utf-8"),
            "/* scripts */": "\n".join((assets / name).read_text("utf-8") for name in SCRIPTS),
            # With no '<' in it, nothing in the user's text can end the script element.
            "/* data */": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        }
        page = (assets / "page.html").read_text("utf-8")
        for mark, part in parts.items():
            page = page.replace(mark, part, 1)
        return page

    def _curves(self) -> dict[str, list[tuple[int, float]]]:
        lines = self.history.run.metrics() if self.history.run else []
        curves = {}
        for side in ("train", "val"):
            points = ((line["step"], number_in(line, f"{side}_loss")) for line in lines)
            known = [(step, loss) for step, loss in points if loss is not None]
            curves[side] = _spread(known, MAX_CURVE_POINTS)
        return curves


def _spread(items: list[Any], count: int) -> list[Any]:
    places = np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)
    return [items[place] for place in places]
