"""Dividing data into training and validation, before it is tokenised."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice, pairwise
from typing import NamedTuple

from mingpt.config import DataConfig
from mingpt.data.examples import Document, Reader, Segments, Tally
from mingpt.data.sources import Sources
from mingpt.data.tokenizers import BOUNDARY, Tokenizer, safe_chunks
from mingpt.errors import UserError

SIDES = ("train", "val")
CHUNK_CHARACTERS = 2**18  # the fingerprints of stored runs depend on where chunks of examples end

# A document is divided if its tail would have this many characters. Shorter ones stay whole.
MIN_TAIL = 1000
# A few whole documents would not resemble the rest, so of a few, shorter ones are divided too.
FEW_DOCUMENTS = 100
MIN_TAIL_OF_FEW = 50
# Multiples of this, modulo 1, are spread evenly and fall in step with no pattern in the rows.
GOLDEN_RATIO = (5**0.5 - 1) / 2


class Chunk(NamedTuple):
    side: str
    examples: list[Segments]  # running text comes as one example of one segment

    @property
    def text(self) -> str:
        """All the segments, with a boundary between them so that no token is learned across."""
        return BOUNDARY.join(chain.from_iterable(self.examples))


def content_hash(text: str) -> int:
    """A 63-bit number that is the same on every machine."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


class Splitter:
    """Reads the sources in chunks and says which side each belongs to."""

    reader_class = Reader

    def __init__(self, config: DataConfig, sources: Sources, tokenizer: Tokenizer | None) -> None:
        self.config, self.sources, self.tokenizer = config, sources, tokenizer
        self.nfc = tokenizer.nfc if tokenizer else config.version > 1
        self.tally = Tally()  # of the latest call of `chunks`

    def new_reader(self) -> Reader:
        return self.reader_class(self.config, self.nfc, self.tokenizer)

    def chunks(self) -> Iterator[Chunk]:
        reader = self.new_reader()
        self.tally = reader.tally
        is_text = self.config.format == "text"
        return self.text_chunks(reader) if is_text else self._example_chunks(reader)

    def all_text(self) -> Iterator[str]:
        """The text of both sides. For examples this is quicker than `chunks`, as it hashes none."""
        if self.config.format == "text":
            return (chunk.text for chunk in self.chunks())
        batches = self.new_reader().examples([*self.sources.files, *self.sources.val_files])
        return (Chunk("", [segments for _, segments in batch]).text for batch in batches)

    def text_chunks(self, reader: Reader) -> Iterator[Chunk]:
        """Each side is one stream, with a boundary between its documents."""
        held: dict[str, list[str]] = {side: [] for side in SIDES}
        last_document: dict[str, int] = {}
        size = 0
        for number, (document, train_length) in enumerate(self._training_lengths(reader)):
            for side, text in divide(document, train_length):
                if last_document.setdefault(side, number) != number:
                    held[side].append(BOUNDARY)
                    last_document[side] = number
                held[side].append(text)
                size += len(text)
                if size > CHUNK_CHARACTERS // 2:
                    yield from (Chunk(s, [["".join(texts)]]) for s, texts in held.items() if texts)
                    held, size = {side: [] for side in SIDES}, 0
        yield from (Chunk(side, [["".join(texts)]]) for side, texts in held.items() if texts)

    def _training_lengths(self, reader: Reader) -> Iterator[tuple[Document, int]]:
        """Each document, and how many of its first characters are for training."""
        files, val_files = self.sources.files, self.sources.val_files
        if val_files:
            yield from ((document, document.length) for document in reader.documents(files))
            yield from ((document, 0) for document in reader.documents(val_files))
            return
        fraction = self.config.val_fraction
        seen = trained = 0
        for index, (document, following) in enumerate(
            pairwise(chain(reader.documents(files), [None]))
        ):
            assert document
            length = document.length
            train_length = int(length * (1 - fraction))
            tail = length - train_length
            if following is None and trained == seen:  # the last chance to hold anything out
                train_length = train_length if length > seen or tail >= MIN_TAIL_OF_FEW else 0
            elif tail < MIN_TAIL and (tail < MIN_TAIL_OF_FEW or not self._has_few_documents):
                train_length = 0 if index and index * GOLDEN_RATIO % 1 < fraction else length
            seen, trained = seen + length, trained + train_length
            yield document, train_length

    @cached_property
    def _has_few_documents(self) -> bool:
        documents = self.new_reader().documents(self.sources.files)
        return next(islice(documents, FEW_DOCUMENTS, None), None) is None

    @cached_property
    def _val_threshold(self) -> int:
        """Examples that hash below this go to validation, so repeats land on the same side.

        It is `val_fraction` of all hashes, unless that would leave a side empty.
        """
        threshold = int(self.config.val_fraction * 2**63)
        lowest, highest = 2**63, -1
        for content, _ in chain.from_iterable(self.new_reader().examples(self.sources.files)):
            value = content_hash(content)
            lowest, highest = min(lowest, value), max(highest, value)
            if lowest < threshold <= highest:
                return threshold
        if lowest >= highest:
            raise UserError(
                f"{self.config.source_name} needs at least two different examples: one to train "
                "on and one to validate with."
            )
        return min(max(threshold, lowest + 1), highest)

    def _example_chunks(self, reader: Reader) -> Iterator[Chunk]:
        files, val_files = self.sources.files, self.sources.val_files
        threshold = 0 if val_files else self._val_threshold
        train: list[Segments] = []
        val: list[Segments] = []
        size = 0
        for side_files, below in ((files, threshold), (val_files, 2**63)):
            for content, segments in chain.from_iterable(reader.examples(side_files)):
                (val if content_hash(content) < below else train).append(segments)
                size += len("".join(segments)) + len(BOUNDARY)
                if size > CHUNK_CHARACTERS:
                    yield from _chunks_of(train, val)
                    train, val, size = [], [], 0
        yield from _chunks_of(train, val)


def _chunks_of(train: list[Segments], val: list[Segments]) -> list[Chunk]:
    return [Chunk(side, held) for side, held in zip(SIDES, (train, val), strict=True) if held]


def divide(document: Document, train_length: int) -> Iterable[tuple[str, str]]:
    """The document's text with its side, in pieces that can be tokenised apart."""
    if document.length <= CHUNK_CHARACTERS and train_length in (0, document.length):
        return [("train" if train_length else "val", "".join(document.pieces))]
    return _divide_stream(safe_chunks(document.pieces), train_length)


def _divide_stream(texts: Iterator[str], train_length: int) -> Iterator[tuple[str, str]]:
    for text in texts:
        if len(text) > train_length:
            boundary = text.find(BOUNDARY, max(0, train_length - len(BOUNDARY) + 1))
            cut = boundary if 0 <= boundary < train_length else train_length  # never inside one
            if cut:
                yield "train", text[:cut]
            yield "val", text[cut:]
            break
        train_length -= len(text)
        yield "train", text
    yield from (("val", text) for text in texts)
