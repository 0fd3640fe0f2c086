"""Learning a tokenizer from the data."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from mingpt.data import framing
from mingpt.data.cache import cached, write_json
from mingpt.data.chat_template import Turn
from mingpt.data.splits import Splitter
from mingpt.data.tokenizers import MAX_WORD_BYTES, BPETokenizer, CharTokenizer, Tokenizer, to_nfc
from mingpt.support.files import digest
from mingpt.support.terminal import progress_bar

MAX_BPE_SAMPLE_BYTES = 2**25  # a vocabulary is learned from about this much, spread over the data
# Learning holds each distinct word in memory, and without spaces nearly every word is distinct.
COST_OF_UNSPACED_TEXT = 8


def learn_tokenizer(splitter: Splitter, kind: str, data_key: str) -> Tokenizer:
    """`data_key` names the data in the cache."""
    config = splitter.config

    def learn(folder: Path) -> None:
        learned: Tokenizer
        if kind == "char":
            texts = _with_progress(splitter.all_text(), splitter)
            if config.format == "chat":  # every prompt needs these, even if no row has them
                headings = framing.prompt_segments([Turn("user", "")], config, None)
                texts = chain(texts, map(to_nfc, headings))
            learned = CharTokenizer.learn(texts, config.format != "text", splitter.nfc)
        else:
            max_word_bytes = None if config.version == 1 else MAX_WORD_BYTES
            sample = _training_sample(splitter)
            learned = BPETokenizer.learn(sample, config.vocab_size, splitter.nfc, max_word_bytes)
        write_json(folder / "tokenizer.json", learned.to_dict())

    folder = cached("tokenizers", digest(data_key, kind, config.vocab_size), learn)
    return Tokenizer.from_dict(json.loads((folder / "tokenizer.json").read_bytes()))


def _with_progress(texts: Iterator[str], splitter: Splitter) -> Iterator[str]:
    with progress_bar("Learning a vocabulary", splitter.sources.size) as advance:
        for text in texts:
            yield text
            advance(len(text))


def _training_sample(splitter: Splitter) -> list[str]:
    """Every nth chunk. Whenever they add up to too much, every other one is dropped."""
    texts = _with_progress((c.text for c in splitter.chunks() if c.side == "train"), splitter)
    if splitter.config.version == 1:  # it went by the size on disk, which compression hides
        stride = 1 + splitter.sources.size // MAX_BPE_SAMPLE_BYTES
        return [text for index, text in enumerate(texts) if index % stride == 0]
    sample: list[str] = []
    costs: list[int] = []
    stride = 1
    for index, text in enumerate(texts):
        if index % stride == 0:
            size = len(text.encode())
            sample.append(text)
            costs.append(size * (COST_OF_UNSPACED_TEXT if 40 * text.count(" ") < size else 1))
            if sum(costs) > MAX_BPE_SAMPLE_BYTES and len(sample) > 1:
                sample, costs, stride = sample[::2], costs[::2], 2 * stride
    return sample
