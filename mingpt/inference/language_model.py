"""A model with its tokenizer: text in, text out."""

import codecs
import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np
from pydantic import ValidationError
from torch import Tensor, nn

from mingpt.config import Config, SampleConfig
from mingpt.config.loader import describe
from mingpt.data import prompts
from mingpt.data.splits import content_hash
from mingpt.data.tokenizers import Tokenizer
from mingpt.errors import UserError
from mingpt.hardware.decoding import PackedLayers
from mingpt.hardware.memory import explaining_out_of_memory
from mingpt.sampling import Decoder, Row
from mingpt.scoring import evaluating

LIST_SAMPLES = 10
MAX_BATCH_ROWS = 512
MAX_BATCH_NUMBERS = 2**28  # in one batch's cache: a gigabyte


@dataclass
class Sample:
    prompt: str
    text: str = ""  # the continuation alone
    ids: list[int] = field(default_factory=list)


class _Writer:
    """Turns tokens into text as they come, holding back half a character or half a stop string."""

    def __init__(self, sample: Sample, tokenizer: Tokenizer, stops: list[str]) -> None:
        self.sample, self.tokenizer, self.stops = sample, tokenizer, stops
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.held = ""
        self.has_stopped = False

    def write(self, token: int, is_last: bool) -> str:
        self.has_stopped = token == self.tokenizer.boundary
        content = b"" if self.has_stopped else self.tokenizer.token_bytes[token]
        self.sample.ids += [] if self.has_stopped else [token]
        is_last |= self.has_stopped
        text = self.held + self.decoder.decode(content, final=is_last)

        found = [text.index(stop) for stop in self.stops if stop in text]
        begun = [n for s in self.stops for n in range(len(s)) if text.endswith(s[:n])]
        end = min(found, default=len(text) - (0 if is_last else max(begun, default=0)))
        piece, self.held = text[:end], text[end:]
        self.sample.text += piece
        if found:
            self.has_stopped = True
            ids = self.sample.ids
            while ids and self.tokenizer.decode(ids[:-1]).startswith(self.sample.text):
                ids.pop()  # it spells only the stop string
        return piece


class LanguageModel:
    """What `mingpt.load` returns. Sampling options are the keys of a config's `sample` section."""

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Tokenizer,
        config: Config,
        precision: str = "auto",
        known_items: Tensor | None = None,
        data_fingerprint: str | None = None,
    ) -> None:
        self.model, self.tokenizer, self.config = model, tokenizer, config
        self.known_items, self.data_fingerprint = known_items, data_fingerprint
        self.packed = PackedLayers(model, precision)

    @overload
    def generate(self, prompt: str | None = None, **options: Any) -> str: ...
    @overload
    def generate(self, prompt: list[str], **options: Any) -> list[str]: ...
    def generate(self, prompt: str | list[str] | None = None, **options: Any) -> str | list[str]:
        """The continuation of a prompt, or of each in a list."""
        if options.pop("num_samples", 1) != 1:
            raise UserError("generate() gives one text a prompt. sample() takes num_samples.")
        texts = [sample.text for sample in self.sample(prompt, num_samples=1, **options)]
        return texts[0] if prompt is None or isinstance(prompt, str) else texts

    def sample(self, prompt: str | Sequence[str] | None = None, **options: Any) -> list[Sample]:
        """`num_samples` continuations of each prompt, with their ids."""
        settings = self.options(**options)
        prompt = settings.prompt if prompt is None else prompt
        texts = [prompt] if isinstance(prompt, str) else prompt
        samples = [Sample(text) for text in texts for _ in range(settings.num_samples or 1)]
        for _ in self._write(samples, settings):
            pass
        return samples

    def stream(self, prompt: str | None = None, **options: Any) -> Iterator[str]:
        """One continuation, in pieces, as it is written."""
        settings = self.options(**options)
        return self._write([Sample(settings.prompt if prompt is None else prompt)], settings)

    def options(self, **given: Any) -> SampleConfig:
        """This model's sampling defaults, with `given` on top."""
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]]
        values = self.config.sample.model_dump() | given
        if values["num_samples"] is None:
            values["num_samples"] = LIST_SAMPLES if self.config.data.format == "lines" else 1
        try:
            return SampleConfig.model_validate(values)
        except ValidationError as error:
            problems = (f"{detail['loc'][0]} {describe(detail)}" for detail in error.errors())
            raise UserError("\n".join(problems)) from None

    def prompt_ids(self, prompt: str) -> list[int]:
        """What the model reads for a prompt: framed as in training, and never empty."""
        return prompts.encode(prompt, self.config, self.tokenizer)

    def count_new(self, samples: list[Sample]) -> int | None:
        """How many of a list model's samples its data does not hold. None if that is unknown."""
        if self.known_items is None:
            return None
        hashes = [content_hash((sample.prompt + sample.text).strip()) for sample in samples]
        return int(np.isin(hashes, self.known_items.numpy(), invert=True).sum())

    def show(self, sample: Sample) -> str:
        """A sample as it reads: a pair's response alone, and otherwise with its prompt."""
        return prompts.echo(sample.prompt, self.config) + sample.text

    def _write(self, samples: list[Sample], options: SampleConfig) -> Iterator[str]:
        """Fill in the samples, a batch at a time, and yield each new piece of text."""
        seed = secrets.randbits(63) if options.seed is None else options.seed
        repeats: Counter[str] = Counter()
        rows = []
        for sample in samples:
            ids = self.prompt_ids(sample.prompt)
            entropy = [seed, repeats[sample.prompt], content_hash(str(ids))]
            rows.append(Row(ids, np.random.default_rng(entropy)))
            repeats[sample.prompt] += 1

        shape = self.config.model
        longest = max((len(row.ids) for row in rows), default=1) + options.max_new_tokens
        numbers_per_row = (2 * shape.n_layer + 8) * shape.n_embd * min(longest, shape.block_size)
        size = max(1, min(MAX_BATCH_ROWS, MAX_BATCH_NUMBERS // numbers_per_row))
        for first in range(0, len(rows), size):
            batch = slice(first, first + size)
            yield from self._write_batch(samples[batch], rows[batch], options)

    def _write_batch(
        self, samples: list[Sample], rows: list[Row], options: SampleConfig
    ) -> Iterator[str]:
        writers = {
            id(row): _Writer(sample, self.tokenizer, options.stop)
            for row, sample in zip(rows, samples, strict=True)
        }
        decoder = Decoder(self.model, rows, self.config.model.block_size, options)
        packed = self.packed.refresh()
        for remaining in reversed(range(options.max_new_tokens)):
            # Entered anew for each token, so that none of it reaches the code that reads a stream.
            with evaluating(self.model), packed, explaining_out_of_memory("Try fewer samples."):
                logits = decoder.next_logits()[:, : self.tokenizer.vocab_size]
            for row, row_logits in zip(decoder.rows, logits, strict=True):
                row.ids.append(row.draw(row_logits, options))
                writer = writers[id(row)]
                if piece := writer.write(row.ids[-1], is_last=not remaining):
                    yield piece
                row.is_done = writer.has_stopped
            decoder.drop_finished_rows()
            if not decoder.rows:
                return
