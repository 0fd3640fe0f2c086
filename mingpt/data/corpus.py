"""A source's tokens, made once and kept as memory-mapped files in the user's cache."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mingpt.config import DataConfig
from mingpt.config.data import as_list
from mingpt.data import bin_files
from mingpt.data.cache import cached, identify, mapped
from mingpt.data.datasets import ExampleDataset, TokenDataset
from mingpt.data.sources import Sources, find_sources, name_some
from mingpt.data.splits import SIDES, Splitter
from mingpt.data.token_files import write_token_files
from mingpt.data.tokenizers import BPETokenizer, CharTokenizer, Ids, Tokenizer
from mingpt.data.version_1 import Version1Splitter
from mingpt.data.vocabulary import learn_tokenizer
from mingpt.errors import UserError
from mingpt.support.files import digest
from mingpt.support.terminal import note

LAYOUT_VERSION = 3  # part of every cache key: raise it when the same input gives other files


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    ids: dict[str, Ids]  # by side
    fingerprint: str  # of the tokens, so moving or re-saving the files does not change it
    folder: Path
    examples: int = 1  # or documents, over both sides
    skipped: int = 0  # rows
    index: dict[str, Ids] | None = None  # unless it is running text, each side's [N, 3] spans
    is_target: dict[str, Ids] | None = None  # for conversations, a flag for each token
    known_items: Ids | None = None  # for a list, the hashes of its items
    longest_response: int | None = None  # in tokens, without the boundary that ends it
    cuts_long_examples: bool = False

    def example_lengths(self) -> Ids | None:
        """In input tokens, over both sides. None for running text."""
        sides = self.index.values() if self.index else ()
        return np.concatenate([rows[:, 2] - rows[:, 0] - 1 for rows in sides]) if sides else None

    def dataset(self, side: str, block_size: int) -> TokenDataset:
        ids = self.ids[side]
        if not self.index:
            return TokenDataset(ids, self.tokenizer, block_size, tiled=side == "val")
        is_target = self.is_target[side] if self.is_target else None
        return ExampleDataset(
            ids, self.index[side], self.tokenizer, block_size, is_target, self.cuts_long_examples
        )


def prepare(config: DataConfig, tokenizer: Tokenizer | None = None, whole: bool = False) -> Corpus:
    """The corpus of `config`, from the cache if it is there. `whole` makes it all validation."""
    sources = find_sources(config)
    if whole:
        sources = replace(sources, files=[], val_files=sources.files)
    if sources.holds_tokens:
        files, val_files = ([f.path for f in side] for side in (sources.files, sources.val_files))
        return Corpus(*bin_files.read(files, val_files, tokenizer))

    if tokenizer is None and config.tokenizer == "imported":
        raise UserError("data.tokenizer=imported needs the model to take it from: model.init_from.")
    if tokenizer is None and config.tokenizer == "gpt2":
        tokenizer = BPETokenizer.gpt2()
    splitter, key = _splitter(config, sources, tokenizer)
    chosen = tokenizer or learn_tokenizer(splitter, config.tokenizer, key)
    if config.format != "text" and chosen.boundary is None:
        raise UserError(f"data.format={config.format} needs a boundary token; this model has none.")
    tokens_key = digest(key, chosen.to_dict())
    folder = cached("tokens", tokens_key, lambda new: write_token_files(new, splitter, chosen))
    summary = json.loads((folder / "corpus.json").read_bytes())
    _note_what_was_left_out(summary, sources, config)

    def by_side(suffix: str, dtype: str) -> dict[str, Ids]:
        return {side: mapped(folder / f"{side}.{suffix}", dtype) for side in SIDES}

    ids, counts = by_side("bin", summary["dtype"]), (summary["examples"], summary["skipped"])
    corpus = Corpus(chosen, ids, summary["fingerprint"], folder, *counts)
    if config.format == "text":
        return corpus
    return replace(
        corpus,
        index={side: spans.reshape(-1, 3) for side, spans in by_side("index", "int64").items()},
        is_target=by_side("targets", "uint8") if config.format == "chat" else None,
        known_items=np.load(folder / "items.npy") if (folder / "items.npy").exists() else None,
        longest_response=summary["longest_response"],
        cuts_long_examples=config.version == 1,
    )


def extended_for(config: DataConfig, tokenizer: CharTokenizer) -> CharTokenizer:
    """A trained model's tokenizer, with the tokens that this data needs added to it."""
    sources = find_sources(config)
    if sources.holds_tokens:
        return tokenizer
    splitter, key = _splitter(config, sources, tokenizer)
    needed = learn_tokenizer(splitter, "char", key)
    return tokenizer.extended(token.decode() for token in needed.token_bytes)


def _splitter(
    config: DataConfig, sources: Sources, tokenizer: Tokenizer | None
) -> tuple[Splitter, str]:
    """Also a key for the cache, which stands for the text that the splitter gives."""
    settings = config.model_dump(exclude={"source", "val_source", "tokenizer", "vocab_size"})
    sides = (sources.files, sources.val_files)
    contents = [identify([file.path for file in side]) for side in sides]
    are_named = [file.is_named for side in sides for file in side]
    splitter = (Version1Splitter if config.version == 1 else Splitter)(config, sources, tokenizer)
    return splitter, digest(LAYOUT_VERSION, settings, splitter.nfc, contents, are_named)


def _note_what_was_left_out(summary: dict[str, Any], sources: Sources, config: DataConfig) -> None:
    paths = sources.paths
    if sources.not_text:
        note(f"Passed over what is not text: {name_some(sources.not_text)}.")
    if misfits := [paths[number] for number in summary["passed_over"]]:
        note(f"Passed over what does not fit data.format={config.format}: {name_some(misfits)}.")
    if skipped := summary["skipped"]:
        number, problem = summary["first_skipped"]
        rows = "1 row:" if skipped == 1 else f"{skipped:,} rows. The first is"
        note(f"Skipped {rows} {paths[number]}:{problem}.")
    for name in summary["unused_fields"]:
        note(f"data.template leaves out the field '{name}'. To use it, add {{{name}}}.")


def both_sides(
    corpus: Corpus, config: DataConfig, block_size: int
) -> tuple[TokenDataset, TokenDataset]:
    """The training and validation datasets, or how much more data they need."""
    train, val = (corpus.dataset(side, block_size) for side in SIDES)
    if not len(train) and not train.is_stream:
        raise UserError(f"{config.source_name} holds no examples to train on.")
    if not len(train):
        needed = train.block_size + 1
        share = 1 if config.val_source else 1 - config.val_fraction
        raise UserError(
            f"{config.source_name} gives {len(train.ids)} training tokens, and a block_size of "
            f"{train.block_size} needs {needed}, or about {int(needed / share) + 1} in all. "
            "Give more text, or lower model.block_size."
        )
    if not len(val):
        source = ", ".join(as_list(config.val_source or config.source))
        raise UserError(
            f"{source} leaves nothing to validate with: that needs 2 "
            "tokens or 1 example. Give more text, or raise data.val_fraction."
        )
    return train, val
