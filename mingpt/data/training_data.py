"""A config becomes its tokenizer and its two datasets."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mingpt.config import Config
from mingpt.data.batches import fingerprint_of
from mingpt.data.corpus import both_sides, prepare
from mingpt.data.datasets import ExampleDataset
from mingpt.data.tokenizers import Tokenizer
from mingpt.data.user_datasets import construct_datasets
from mingpt.support.terminal import note


@dataclass(frozen=True)
class Data:
    tokenizer: Tokenizer
    train: Any
    val: Any
    fingerprint: str
    description: str
    known_items: Tensor | None = None
    # The tokens of the longest list item, response or assistant's turn, without its end token.
    longest_response: int | None = None


def load_data(config: Config, tokenizer: Tokenizer | None = None) -> Data:
    if config.data.dataset:
        chosen, train, val = construct_datasets(config, tokenizer)
        description = f"{len(train):,} training and {len(val):,} validation examples"
        return Data(chosen, train, val, fingerprint_of(train, val), description)
    corpus = prepare(config.data, tokenizer)
    train, val = both_sides(corpus, config.data, config.sequence_length)
    if isinstance(train, ExampleDataset) and isinstance(val, ExampleDataset):
        note_long_examples(train, val)
        unit = "conversations" if config.data.format == "chat" else config.data.format
        sizes = f"{len(train.index):,} training and {len(val.index):,} validation {unit}"
    else:
        sizes = f"{len(train.ids):,} training and {len(val.ids):,} validation tokens"
    description = f"{sizes}, a vocabulary of {train.vocab_size:,}"
    items = None if corpus.known_items is None else torch.from_numpy(corpus.known_items)
    return Data(
        corpus.tokenizer,
        train,
        val,
        corpus.fingerprint,
        description,
        items,
        corpus.longest_response,
    )


def note_long_examples(*datasets: ExampleDataset) -> None:
    if count := sum(dataset.count_too_long() for dataset in datasets):
        total, first = sum(len(dataset.index) for dataset in datasets), datasets[0]
        outcome = "Each is read in several windows, so the model sees only a part at a time."
        if first.first_windows_only:
            outcome = "They are cut: first the prompt's start, then the end."
        note(
            f"{count:,} of {total:,} examples are longer than the block_size of "
            f"{first.block_size}. {outcome}"
        )
