"""Tokenising a source once, into memory-mapped files in the user's cache."""

import hashlib
import json
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from mingpt.config import DataConfig
from mingpt.data import nanogpt
from mingpt.data.cache import cached, identify, mapped, write_json
from mingpt.data.datasets import ExampleDataset, TokenDataset
from mingpt.data.sources import find_files
from mingpt.data.splits import Chunk, Splitter, content_hash
from mingpt.data.tokenizers import BOUNDARY, BPETokenizer, CharTokenizer, Ids, Tokenizer
from mingpt.errors import UserError
from mingpt.support.files import digest
from mingpt.support.terminal import progress_bar

LAYOUT_VERSION = 1  # part of every cache key: raise it when the same input gives other files
SIDES = ("train", "val")
MAX_BPE_SAMPLE_BYTES = 2**25  # a vocabulary is learned from about this much, spread over the data
MAX_KNOWN_ITEMS = 10**6  # a checkpoint spends 8 bytes on each


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    ids: dict[str, Ids]  # by side
    fingerprint: str  # of the tokens, so moving or re-saving the files does not change it
    folder: Path
    index: dict[str, Ids] | None = None  # for lines and pairs, each side's [N, 3] spans
    known_items: Ids | None = None  # for a list, the hashes of its items

    def dataset(self, side: str, block_size: int) -> TokenDataset:
        if self.index:
            return ExampleDataset(self.ids[side], self.index[side], self.tokenizer, block_size)
        return TokenDataset(self.ids[side], self.tokenizer, block_size, tiled=side == "val")


def prepare(config: DataConfig, tokenizer: Tokenizer | None = None, whole: bool = False) -> Corpus:
    """The corpus of `config`, from the cache if it is there. `whole` makes it all validation."""
    if config.source is None:
        raise UserError("There is no data: set data.source to a file, a folder or a dataset name.")
    files = find_files(config.source)
    val_files = find_files(config.val_source) if config.val_source else []
    splitter = Splitter(config, *(([], files) if whole else (files, val_files)))
    if any(path.suffix == ".bin" for path in files):
        return Corpus(*nanogpt.read(splitter.files, splitter.val_files, tokenizer))

    settings = config.model_dump(exclude={"source", "val_source", "tokenizer", "vocab_size"})
    key = digest(LAYOUT_VERSION, settings, identify(splitter.files), identify(splitter.val_files))
    chosen = tokenizer or _choose_tokenizer(splitter, key)
    if config.format != "text" and chosen.boundary is None:
        raise UserError(f"data.format={config.format} needs a boundary token; this model has none.")
    folder = cached(
        "tokens", digest(key, chosen.to_dict()), lambda folder: _write(folder, splitter, chosen)
    )
    summary = json.loads((folder / "corpus.json").read_bytes())
    ids = {side: mapped(folder / f"{side}.bin", summary["dtype"]) for side in SIDES}
    if config.format == "text":
        return Corpus(chosen, ids, summary["fingerprint"], folder)
    index = {side: mapped(folder / f"{side}.index", "int64").reshape(-1, 3) for side in SIDES}
    known_items = np.load(folder / "items.npy") if (folder / "items.npy").exists() else None
    return Corpus(chosen, ids, summary["fingerprint"], folder, index, known_items)


def both_sides(
    corpus: Corpus, config: DataConfig, block_size: int
) -> tuple[TokenDataset, TokenDataset]:
    """The training and validation datasets, or how much more data they need."""
    train, val = (corpus.dataset(side, block_size) for side in SIDES)
    if not len(train):
        needed = train.block_size + 1
        share = 1 if config.val_source else 1 - config.val_fraction
        raise UserError(
            f"{config.source} gives {len(train.ids)} training tokens, and a block_size of "
            f"{train.block_size} needs {needed}, or about {int(needed / share) + 1} in all. "
            "Give more text, or lower model.block_size."
        )
    if not len(val):
        raise UserError(
            f"{config.val_source or config.source} leaves nothing to validate with: that needs 2 "
            "tokens or 1 example. Give more text, or raise data.val_fraction."
        )
    return train, val


def _size(splitter: Splitter) -> int:
    return sum(path.stat().st_size for path in (*splitter.files, *splitter.val_files))


def _choose_tokenizer(splitter: Splitter, key: str) -> Tokenizer:
    config = splitter.config
    if config.tokenizer == "gpt2":
        return BPETokenizer.gpt2()

    def learn(folder: Path) -> None:
        learned: Tokenizer
        if config.tokenizer == "char":
            texts = ("".join(texts) for _, texts in splitter.chunks())
            learned = CharTokenizer.learn(texts, has_boundary=config.format != "text")
        else:
            chunks = (BOUNDARY.join(texts) for side, texts in splitter.chunks() if side == "train")
            sample = islice(chunks, 0, None, 1 + _size(splitter) // MAX_BPE_SAMPLE_BYTES)
            learned = BPETokenizer.learn(sample, config.vocab_size)
        write_json(folder / "tokenizer.json", learned.to_dict())

    folder = cached("tokenizers", digest(key, config.tokenizer, config.vocab_size), learn)
    return Tokenizer.from_dict(json.loads((folder / "tokenizer.json").read_bytes()))


def _encode_in_parallel(
    chunks: Iterable[Chunk], tokenizer: Tokenizer
) -> Iterator[tuple[Chunk, Ids]]:
    """In order, with few chunks in memory. Threads suffice, as tiktoken releases the GIL."""
    workers = os.cpu_count() or 1
    own = threading.local()

    def encode(texts: list[str]) -> Ids:
        if not vars(own):  # threads that share one tiktoken encoder wait for each other
            own.tokenizer = Tokenizer.from_dict(tokenizer.to_dict())
        text = BOUNDARY.join(texts)
        if tokenizer.boundary is None:  # it was learned from one document, and now meets more
            text = text.replace(BOUNDARY, "\n")
        return own.tokenizer.encode_array(text)

    pending: deque[tuple[Chunk, Future[Ids]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for chunk in chunks:
            pending.append((chunk, pool.submit(encode, chunk[1])))
            if len(pending) > 3 * workers:
                oldest, ids = pending.popleft()
                yield oldest, ids.result()
        yield from ((chunk, ids.result()) for chunk, ids in pending)


def _lay_out_examples(ids: Ids, texts: list[str], boundary: int) -> tuple[Ids, Ids]:
    """Turn 'prompt B response B prompt B response' into 'B prompt response B prompt response B'.

    Also return each example's span. One without a prompt starts on the boundary before it.
    """
    ids = np.concatenate([[boundary], ids, [boundary]])
    # Count past the boundaries that the texts themselves spell.
    separators = np.cumsum([text.count(BOUNDARY) + 1 for text in texts])
    prompt_ends, response_ends = np.flatnonzero(ids == boundary)[separators].reshape(-1, 2).T
    removed = np.arange(len(prompt_ends))
    first_targets, ends = prompt_ends - removed, response_ends - removed
    starts = np.minimum(np.concatenate([[1], ends[:-1]]), first_targets - 1)
    return np.delete(ids, prompt_ends), np.stack([starts, first_targets, ends], axis=1)


def _write(folder: Path, splitter: Splitter, tokenizer: Tokenizer) -> None:
    data_format = splitter.config.format
    dtype = "uint16" if tokenizer.vocab_size <= 2**16 else "uint32"
    counts = dict.fromkeys(SIDES, 0)
    hashes = {side: hashlib.sha256() for side in SIDES}
    items: set[int] = set()
    total = (data_format == "text" and splitter.characters) or _size(splitter)
    with ExitStack() as stack:
        advance = stack.enter_context(progress_bar("Tokenising", total))
        names = [f"{side}.{kind}" for side in SIDES for kind in ("bin", "index")]
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        for (side, texts), ids in _encode_in_parallel(splitter.chunks(), tokenizer):
            if data_format != "text":
                assert tokenizer.boundary is not None
                ids, spans = _lay_out_examples(ids, texts, tokenizer.boundary)
                files[f"{side}.index"].write((spans + counts[side]).astype("int64").tobytes())
                hashes[side].update(np.diff(spans).astype("int64").tobytes())
            if data_format == "lines" and len(items) <= MAX_KNOWN_ITEMS:
                items.update(map(content_hash, texts[1::2]))
            content = ids.astype(dtype).tobytes()
            files[f"{side}.bin"].write(content)
            hashes[side].update(content)
            counts[side] += len(ids)
            advance(sum(map(len, texts)))
    if 0 < len(items) <= MAX_KNOWN_ITEMS:
        np.save(folder / "items.npy", np.array(sorted(items), "int64"))
    # Checkpoints store this, and resume only if it comes out the same: never change how it is made.
    fingerprint = digest([hashes[side].hexdigest() for side in SIDES])
    write_json(folder / "corpus.json", {"dtype": dtype, "fingerprint": fingerprint})
