"""A look at the start of the data suggests how to read it: the format, and which fields."""

import os
import re
from collections import Counter
from contextlib import suppress
from itertools import chain
from pathlib import Path

from mingpt.config import DataConfig, field_names
from mingpt.config.field_names import folded
from mingpt.data.columns import MissingField
from mingpt.data.examples import Reader
from mingpt.data.guessing.guess import Guess
from mingpt.data.guessing.lists import guess_text_files
from mingpt.data.guessing.tables import guess_table
from mingpt.data.readers import table_kind
from mingpt.data.sources import find_sources
from mingpt.data.tokenizers import BOUNDARY
from mingpt.errors import UserError

FILES_TO_LOOK_AT = 20
SAMPLE_CHARACTERS = 200_000
# The formats that a key is for. Giving one of these keys rules out the other formats.
FORMATS_OF_KEY = {
    "text_field": {"text", "lines"},
    "template": {"pairs"},
    **dict.fromkeys(("prompt_field", "response_field"), {"pairs", "chat"}),
    **dict.fromkeys(("messages_field", "chat_template", "system_prompt"), {"chat"}),
}
MAX_LISTED_FILES = 200  # in a config
# A file or a folder whose name has one of these words is that part of a published split.
SPLIT_WORDS = {
    "train": {"train", "training"},
    "val": {"val", "valid", "validation", "dev"},
    "test": {"test"},
}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|metadata|dataset_(infos?|dict))\b.*", re.I)


def guess_reading(config: DataConfig) -> Guess:
    """Keys that `config` has set are taken as they are. Of mixed files, the larger kind wins."""
    sources = find_sources(config)
    if sources.holds_tokens:
        return Guess("text", "nanoGPT's token files")
    formats = {"text", "lines", "pairs", "chat"}
    for key in config.model_fields_set & FORMATS_OF_KEY.keys():
        formats = formats & FORMATS_OF_KEY[key] or formats
    if "format" in config.model_fields_set:
        formats = {config.format}

    sizes = {file.path: file.path.stat().st_size for file in sources.files}
    paths = [path for path in sizes if not _ABOUT_THE_DATA.fullmatch(path.name)] or list(sizes)
    paths.sort(key=sizes.__getitem__, reverse=True)
    # As long as pairs are possible, any .txt file that is laid out as a table counts as one.
    as_pairs, as_text = (config.model_copy(update={"format": name}) for name in ("pairs", "text"))
    reading = as_pairs if formats & {"pairs", "chat"} else as_text
    tables = {path: kind for path in paths if (kind := table_kind(path, reading))}
    guesses: list[tuple[Guess, int]] = []
    for path, kind in list(tables.items())[:FILES_TO_LOOK_AT]:
        guess = None
        with suppress(MissingField):  # reading the data will report it, or pass over the file
            guess = guess_table(path, kind, config, formats)
        if not table_kind(path, as_text):  # a .txt file, which could be plain text after all
            # With neither a header nor pairs, it is more likely a play with its speakers.
            if not guess or (guess.format == "text" and "header" in guess.keys):
                del tables[path]
                continue
            guess.doubts.append(f"To learn {path.name} as it stands: data.format=text")
        if guess:
            guesses.append((guess, sizes[path]))
    if (texts := [path for path in paths if path not in tables]) and formats & {"text", "lines"}:
        guesses.insert(0, (guess_text_files(texts[:3], config), sum(sizes[p] for p in texts)))
    if not guesses:
        return Guess(max(formats), "")
    guess = _combined(guesses)
    if not config.val_source:
        _hold_out_named_splits(guess, paths)
    return guess


def _hold_out_named_splits(guess: Guess, paths: list[Path]) -> None:
    """Beside a train.jsonl, a valid.jsonl is for validation, and a test.jsonl is not trained on."""
    root = os.path.commonpath(paths)
    parts: dict[str, list[str]] = {split: [] for split in (*SPLIT_WORDS, "other")}
    for path in sorted(paths):
        words = field_names.words_of(os.path.relpath(path, root))
        split = next((split for split, signs in SPLIT_WORDS.items() if words & signs), "other")
        parts[split].append(str(path))
    held_out = parts["val"] or parts["test"]
    if not held_out or len(held_out) == len(paths):
        return
    name = Path(held_out[0]).name
    if len(parts["train"]) > len(parts["other"]) and len(paths) <= MAX_LISTED_FILES:
        guess.sources = {"source": parts["train"] + parts["other"], "val_source": held_out}
    else:  # such as the tests among a program's files
        guess.doubts.append(f"{name} is trained on. To hold it out: data.val_source")


def _combined(guesses: list[tuple[Guess, int]]) -> Guess:
    votes: Counter[bool] = Counter()
    for guess, size in guesses:
        votes[guess.format in ("pairs", "chat")] += size
    has_responses = votes.most_common(1)[0][0]
    alike = [guess for guess, _ in guesses if (guess.format in ("pairs", "chat")) == has_responses]
    # A pair can be read as a conversation, and a list as text, but not the other way round.
    chosen = next((guess for guess in alike if guess.format in ("chat", "text")), alike[0])
    for key, value in list(chosen.keys.items()):
        is_found_anyway = not key.endswith("_field") or folded(value) in field_names.USUAL
        if is_found_anyway and any(guess.keys.get(key) != value for guess in alike):
            del chosen.keys[key]  # so each file is read by its own names
    return chosen


def sample_of(config: DataConfig) -> list[str]:
    """The first documents or examples, with no boundaries, up to about SAMPLE_CHARACTERS."""
    reader, files = Reader(config, nfc=True), find_sources(config).files
    if config.format == "text":
        texts = (piece for document in reader.documents(files) for piece in document.pieces)
    else:
        texts = ("".join(segments) for _, segments in chain.from_iterable(reader.examples(files)))
    sample, size = [], 0
    while size < SAMPLE_CHARACTERS and (text := next(texts, None)) is not None:
        sample.append(text.replace(BOUNDARY, ""))
        size += len(text)
    return sample


def can_read(config: DataConfig) -> bool:
    """Whether the start of the data has what this format, these fields and this template need."""
    try:
        sources = find_sources(config)
        reader = Reader(config, nfc=False)
        batch = None if sources.holds_tokens else next(reader.examples(sources.files), None)
    except UserError:
        return False
    return bool(batch) and not any(reader.absent_fields.values())
