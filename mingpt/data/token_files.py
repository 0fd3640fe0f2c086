"""Tokenising chunks on all cores, and writing the files of a corpus."""

import hashlib
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mingpt.config import DataConfig
from mingpt.data.cache import write_json
from mingpt.data.examples import Segments
from mingpt.data.framing import models_template
from mingpt.data.splits import SIDES, Chunk, Splitter, content_hash
from mingpt.data.tokenizers import BOUNDARY, BPETokenizer, Ids, Tokenizer
from mingpt.support.files import digest
from mingpt.support.quota import usable_cores
from mingpt.support.terminal import progress_bar

MAX_KNOWN_ITEMS = 10**6  # a checkpoint spends 8 bytes on each


class _Examples(NamedTuple):
    ids: Ids
    spans: Ids  # [N, 3]: each example's start, first target and end
    is_target: Ids  # for each id
    longest_response: int


def write_token_files(folder: Path, splitter: Splitter, tokenizer: Tokenizer) -> None:
    """For each side: ids in .bin, the examples' spans in .index, and a chat's flags in .targets."""
    data_format = splitter.config.format
    dtype = "uint16" if tokenizer.vocab_size <= 2**16 else "uint32"
    counts = dict.fromkeys(SIDES, 0)
    hashes = {side: hashlib.sha256() for side in SIDES}
    items: set[int] = set()
    longest_response = 0
    with ExitStack() as stack:
        advance = stack.enter_context(progress_bar("Tokenising", splitter.sources.size))
        names = [f"{side}.{suffix}" for side in SIDES for suffix in ("bin", "index", "targets")]
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        chunks = _encode_in_parallel(splitter.chunks(), tokenizer, splitter.config)
        for (side, examples), (ids, lengths) in chunks:
            if data_format != "text":
                assert tokenizer.boundary is not None
                ids, spans, is_target, longest = _lay_out(
                    ids, lengths, examples, tokenizer.boundary
                )
                longest_response = max(longest_response, longest)
                files[f"{side}.index"].write((spans + counts[side]).astype("int64").tobytes())
                hashes[side].update(np.diff(spans).astype("int64").tobytes())
            if data_format == "chat":
                files[f"{side}.targets"].write(is_target.tobytes())
                hashes[side].update(is_target.tobytes())
            if data_format == "lines" and len(items) <= MAX_KNOWN_ITEMS:
                items.update(content_hash(item.removesuffix(BOUNDARY)) for _, item in examples)
            content = ids.astype(dtype).tobytes()
            files[f"{side}.bin"].write(content)
            hashes[side].update(content)
            counts[side] += len(ids)
            advance(64 * int(tokenizer.byte_counts[ids[::64]].sum()))  # about the bytes read
    if 0 < len(items) <= MAX_KNOWN_ITEMS:
        np.save(folder / "items.npy", np.array(sorted(items), "int64"))
    # Checkpoints store this, and resume only if it comes out the same: never change how it is made.
    fingerprint = digest([hashes[side].hexdigest() for side in SIDES])
    summary = {"dtype": dtype, "fingerprint": fingerprint, "longest_response": longest_response}
    write_json(folder / "corpus.json", summary | _tally_as_json(splitter))


def _tally_as_json(splitter: Splitter) -> dict[str, Any]:
    """Files go by their number, since the cache also serves the same content under other names."""
    tally = splitter.tally
    numbers = {path: number for number, path in enumerate(splitter.sources.paths)}
    first = tally.first_skipped
    return {
        "examples": tally.examples,
        "skipped": tally.skipped,
        "first_skipped": first and (numbers[first[0]], first[1]),
        "passed_over": [numbers[path] for path in tally.passed_over],
        "unused_fields": sorted(tally.unused_fields),
    }


def _encode_in_parallel(
    chunks: Iterable[Chunk], tokenizer: Tokenizer, config: DataConfig
) -> Iterator[tuple[Chunk, tuple[Ids, Ids]]]:
    """Each chunk's ids and its segments' lengths, in order, with few chunks in memory.

    Threads suffice, as the tokenizers release the GIL.
    """
    workers = usable_cores()
    own = threading.local()

    def encode(chunk: Chunk) -> tuple[Ids, Ids]:
        if not vars(own):  # threads that share one tiktoken encoder wait for each other
            is_shared = not isinstance(tokenizer, BPETokenizer)
            own.tokenizer = tokenizer if is_shared else Tokenizer.from_dict(tokenizer.to_dict())
        if config.format != "text":
            with_start = not models_template(config, tokenizer)  # that spells its own
            return own.tokenizer.encode_segments(chunk.examples, with_start)
        # Without a boundary, it was learned from one document and now meets more.
        text = chunk.text.replace(BOUNDARY, "\n") if tokenizer.boundary is None else chunk.text
        ids = own.tokenizer.encode_array(text)
        return ids, np.array([len(ids)])

    pending: deque[tuple[Chunk, Future[tuple[Ids, Ids]]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for chunk in chunks:
            pending.append((chunk, pool.submit(encode, chunk)))
            if len(pending) > 3 * workers:
                oldest, ids = pending.popleft()
                yield oldest, ids.result()
        yield from ((chunk, ids.result()) for chunk, ids in pending)


def _lay_out(ids: Ids, lengths: Ids, examples: list[Segments], boundary: int) -> _Examples:
    """Find where each example and its targets stand, from the lengths of the segments.

    A boundary goes in front, because an example without a prompt starts on the one before it.
    """
    ids = np.concatenate([[boundary], ids])
    lengths[0] += 1
    segment_ends = np.cumsum(lengths)
    is_target = np.repeat(np.arange(len(lengths)) % 2, lengths).astype(np.uint8)

    ends = segment_ends[np.cumsum(np.fromiter(map(len, examples), int)) - 1]
    starts = np.concatenate([[1], ends[:-1]])
    targets = np.flatnonzero(is_target)
    first_targets = targets[np.searchsorted(targets, starts)]
    spans = np.stack([np.minimum(starts, first_targets - 1), first_targets, ends], axis=1)
    longest_response = int(lengths[1::2].max()) - 1
    return _Examples(ids, spans, is_target, longest_response)
