"""Dividing data into training and validation, before it is tokenised."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from mingpt.config import DataConfig
from mingpt.data.sources import PIECE_CHARACTERS, read_examples, read_text
from mingpt.data.tokenizers import BOUNDARY, safe_chunks
from mingpt.errors import UserError

# A side, and some of its texts: one chunk of a stream, or prompts and responses in turn.
Chunk = tuple[str, list[str]]


def content_hash(text: str) -> int:
    """A 63-bit number that is the same on every machine."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


class Splitter:
    """Reads the files in chunks and says which side each belongs to.

    `val_files`, if given, is the whole validation side, and `files` the whole training side.
    """

    def __init__(self, config: DataConfig, files: list[Path], val_files: list[Path]) -> None:
        self.config, self.files, self.val_files = config, files, val_files

    def chunks(self) -> Iterator[Chunk]:
        if self.config.format == "text":
            return self._text_chunks()
        return _gathered(self._examples())

    @cached_property
    def characters(self) -> int:
        """The length of `files` as one stream."""
        return sum(map(len, read_text(self.files, self.config)))

    def _text_chunks(self) -> Iterator[Chunk]:
        train_share = 1.0 if self.val_files else 1 - self.config.val_fraction
        left = int(self.characters * train_share)  # characters that training has yet to get
        stream = safe_chunks(read_text(self.files, self.config))
        val_start = ""
        for chunk in stream:
            if len(chunk) > left:
                split_boundary = chunk.find(BOUNDARY, max(0, left - len(BOUNDARY) + 1))
                cut = split_boundary if 0 <= split_boundary < left else left
                yield "train", [chunk[:cut]]
                val_start = chunk[cut:]
                break
            left -= len(chunk)
            yield "train", [chunk]
        for chunks in ([val_start], stream, safe_chunks(read_text(self.val_files, self.config))):
            yield from (("val", [chunk]) for chunk in chunks)

    @cached_property
    def _val_threshold(self) -> int:
        """Examples that hash below this go to validation, so repeats land on the same side."""
        lowest, highest = 2**63, -1
        for example in read_examples(self.files, self.config):
            value = content_hash("".join(example))
            lowest, highest = min(lowest, value), max(highest, value)
        if lowest >= highest:
            raise UserError(
                f"{self.config.source} needs at least two different examples: one to train on "
                "and one to validate with."
            )
        return min(max(int(self.config.val_fraction * 2**63), lowest + 1), highest)

    def _examples(self) -> Iterator[tuple[str, tuple[str, str]]]:
        for example in read_examples(self.files, self.config):
            is_held_out = (
                not self.val_files and content_hash("".join(example)) < self._val_threshold
            )
            yield "val" if is_held_out else "train", example
        yield from (("val", example) for example in read_examples(self.val_files, self.config))


def _gathered(examples: Iterable[tuple[str, tuple[str, str]]]) -> Iterator[Chunk]:
    texts: dict[str, list[str]] = {"train": [], "val": []}
    characters = 0
    for side, example in examples:
        texts[side] += example
        characters += len(example[0]) + len(example[1]) + 2 * len(BOUNDARY)
        if characters > PIECE_CHARACTERS:
            yield from ((side, held) for side, held in texts.items() if held)
            texts, characters = {"train": [], "val": []}, 0
    yield from ((side, held) for side, held in texts.items() if held)
