"""A config becomes its tokenizer and its two datasets."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mingpt.config import Config
from mingpt.data.batches import fingerprint_of
from mingpt.data.corpus import both_sides, prepare
from mingpt.data.datasets import ExampleDataset, TokenDataset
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


def load_data(config: Config, tokenizer: Tokenizer | None = None) -> Data:
    if config.data.dataset:
        chosen, train, val = construct_datasets(config, tokenizer)
        description = f"{len(train):,} training and {len(val):,} validation examples"
        return Data(chosen, train, val, fingerprint_of(train, val), description)
    corpus = prepare(config.data, tokenizer)
    train, val = both_sides(corpus, config.data, config.model.block_size)
    if isinstance(train, ExampleDataset):
        note_cut_examples(train, val)
        sizes = f"{len(train):,} training and {len(val):,} validation {config.data.format}"
    else:
        sizes = f"{len(train.ids):,} training and {len(val.ids):,} validation tokens"
    description = f"{sizes}, a vocabulary of {train.vocab_size:,}"
    items = None if corpus.known_items is None else torch.from_numpy(corpus.known_items)
    return Data(corpus.tokenizer, train, val, corpus.fingerprint, description, items)


def note_cut_examples(*datasets: TokenDataset) -> None:
    if count := sum(d.count_too_long() for d in datasets if isinstance(d, ExampleDataset)):
        note(
            f"{count:,} of {sum(map(len, datasets)):,} examples are longer than the block_size of "
            f"{datasets[0].block_size}. They are cut: first the prompt's start, then the end."
        )
