"""A look at the start of the data suggests how to read it: the format, and which fields."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from mingpt.config import DataConfig, field_names
from mingpt.config.field_names import folded
from mingpt.data import columns
from mingpt.data.chat import BadConversation, read_turns
from mingpt.data.columns import MissingField, PairColumns
from mingpt.data.readers import TABLE_READERS
from mingpt.data.readers.csv_rows import reads_as_data
from mingpt.data.readers.rows import Rows
from mingpt.data.readers.text import kind_of, read_pieces
from mingpt.data.reading import Reader, messages_of
from mingpt.data.sources import find_sources, is_table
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
_HELD_OUT = re.compile(r"(val|valid|validation|dev|test)\b.*", re.I)
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|metadata|dataset_(infos?|dict))\b.*", re.I)


@dataclass
class Guess:
    format: str
    reason: str
    keys: dict[str, Any] = field(default_factory=dict)  # further keys of the data section
    doubts: list[str] = field(default_factory=list)  # other readings, each with its key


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
    guesses: list[tuple[Guess, int]] = []
    if (texts := [path for path in paths if not is_table(path)]) and formats & {"text", "lines"}:
        guesses.append((_guess_text_files(texts[:3], config), sum(sizes[p] for p in texts)))
    for path in [path for path in paths if is_table(path)][:FILES_TO_LOOK_AT]:
        with suppress(MissingField):  # reading the data will report it, or pass over the file
            if guess := _guess_table(path, config, formats):
                guesses.append((guess, sizes[path]))
    if not guesses:
        return Guess(max(formats), "")
    guess = _combined(guesses)
    held_out = [path for path in paths if _HELD_OUT.fullmatch(path.name)]
    if 0 < len(held_out) < len(paths) and not config.val_source:
        guess.doubts.append(f"{held_out[0].name} is trained on. To hold it out: data.val_source")
    return guess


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


def _share(pattern: str, texts: Sequence[str]) -> float:
    return sum(bool(re.search(pattern, text)) for text in texts) / max(1, len(texts))


def _is_list(items: list[str]) -> bool:
    """Names, titles and the like, as against the lines of prose, verse or code."""
    if len(items) < 10:
        return False
    longest = float(np.percentile([len(item) for item in items], 95))
    words = np.mean([len(item.split()) for item in items])
    if longest <= 48 and words <= 4 and _share(r"[,.:;!?(){}=。，！？]", items) < 0.25:
        return True
    is_wrapped = longest >= 55 and np.mean([len(item) > 0.85 * longest for item in items]) > 0.6
    has_sentences = _share(r"[.,;:{}。，、…।][\"'”’」]?$|[^\W\d]{4}\. |[。，]", items) >= 0.25
    return bool(longest <= 200 and not is_wrapped and not has_sentences)


def _guess_text_files(paths: list[Path], config: DataConfig) -> Guess:
    samples = [next(read_pieces(path, config.encoding), "") for path in paths]
    are_lists = []
    for sample in samples:
        lines = sample.replace(BOUNDARY, "").strip().split("\n")
        items = [item for line in lines if (item := line.strip())]
        # Verse has stanzas and code has indentation, which a list of single words may have too.
        has_layout = _share(r"^\s*$", lines) > 0.08 or 0.1 < _share(r"^\s", lines) < 0.9
        are_lists.append(_is_list(items) and not (has_layout and _share(" ", items) > 0.5))
    lines = samples[0].strip().split("\n")
    if all(are_lists):
        guess = Guess("lines", "short lines that stand alone: a list")
        if _share(r"\S\s+\S+\s+\S", lines) > 0.5:
            guess.doubts.append("If the lines belong together, as verse does: data.format=text")
    else:
        guess = Guess("text", "it reads as running text")
        if len(lines) >= 10 and _share(r"^\S.*[.!?。！？\"”>]$", lines) > 0.9:
            guess.doubts.append("If each line is an example of its own: data.format=lines")
    for pattern, suffix in ((r"\S\t\S", ".tsv"), (r'^\{".*\}$', ".jsonl")):
        if _share(pattern, lines) > 0.9:
            guess.doubts.append(f"If {paths[0].name} is a table, give it the suffix {suffix}.")
    return guess


def _guess_table(path: Path, config: DataConfig, formats: set[str]) -> Guess | None:
    # For a chat, an array of messages is one row. For text, each message is.
    reading = config.model_copy(update={"format": "chat"}) if "chat" in formats else config
    if not (rows := next(TABLE_READERS[kind_of(path)](path, reading), None)):
        return None
    has_header = kind_of(path) in (".csv", ".tsv") and config.header
    may_lack_header = has_header and "header" not in config.model_fields_set
    if may_lack_header and reads_as_data(rows.names) and not rows.find(field_names.USUAL):
        guess = _guess_table(path, config.model_copy(update={"header": False}), formats)
        if guess:
            guess.keys["header"] = False
            guess.doubts.append(
                "The first row reads as data. If it names the columns: data.header=true"
            )
        return guess

    if "chat" in formats and (name := columns.messages_column(rows, config)):
        return _as_chat(rows, config, {"messages_field": name})
    if formats & {"pairs", "chat"}:
        with suppress(MissingField):
            pair = PairColumns.find(rows, config)
            is_labelled_text = folded(pair.prompt) in field_names.TEXT and not _varies(
                rows, pair.response
            )
            if not is_labelled_text or "text" not in formats:
                return _as_pairs(rows, config, pair, formats)
    if "chat" in formats and (names := [n for n in rows.names if columns.holds_messages(rows, n)]):
        return _as_chat(rows, config, {"messages_field": names[0]})
    text_names = (
        [config.text_field] if "text_field" in config.model_fields_set else field_names.TEXT
    )
    if formats & {"text", "lines"} and (name := rows.find(text_names)):
        return _as_texts(rows, name)

    guess = _guess_by_content(rows, config, formats)
    has_numbers = any(_share(r"^[\d.,]+$", rows.texts(name)) > 0.9 for name in rows.names[:100])
    if guess and may_lack_header and not has_numbers:  # a name above numbers is surely a header
        header = ", ".join(map(repr, rows.names[:4]))
        guess.doubts.append(f"If the first row ({header}) is data too: data.header=false")
    return guess


def _varies(rows: Rows, name: str) -> bool:
    """Whether a field holds content, and not one of a few labels."""
    texts = [text for text in rows.texts(name) if text]
    return len(set(texts)) > min(len(texts) / 2, 50)


def _content_fields(rows: Rows) -> dict[str, float]:
    """The fields that hold varied text, with their mean lengths. Nested objects are looked into."""
    lengths = {}
    for outer in [name for name in rows.names[:100] if name != "rejected"]:
        first = next((value for value in rows.values(outer) if value is not None), None)
        for name in [f"{outer}.{key}" for key in first] if isinstance(first, dict) else [outer]:
            texts = rows.texts(name)
            is_data = _share(r"^(https?://\S+|[\[{].*|)$", texts) < 0.5
            if is_data and not columns.is_identifier(name) and _varies(rows, name):
                lengths[name] = float(np.mean([len(text) for text in texts]))
    return lengths


def _guess_by_content(rows: Rows, config: DataConfig, formats: set[str]) -> Guess | None:
    """For fields whose names say nothing. Two of like length are a pair, as in a translation."""
    lengths = _content_fields(rows)
    if len(rows.names) > 2:  # among many, numbers and dates describe the row, and are not its text
        lengths = {n: v for n, v in lengths.items() if _share(r"[^\W\d]{2}", rows.texts(n)) > 0.5}
    counted = [str(number) for number in range(len(rows) + 1)]
    lengths = {
        n: v for n, v in lengths.items() if rows.texts(n) not in (counted[1:], counted[:-1])
    } or lengths
    wants_pairs = not formats & {"text", "lines"}
    is_pair = len(lengths) == 2 and (
        max(lengths.values()) < 5 * min(lengths.values())
        or _share(r"[?？؟]$", rows.texts(next(iter(lengths)))) > 0.5
    )
    if formats & {"pairs", "chat"} and len(lengths) >= 2 and (is_pair or wants_pairs):
        prompt = rows.find([config.pair_template().prompt_field, config.prompt_field])
        response = rows.find([config.response_field])
        others = [name for name in lengths if name not in (prompt, response)]
        prompt, response = prompt or others.pop(0), response or others[0]
        guess = _as_pairs(rows, config, PairColumns(prompt, response), formats)
        guess.doubts.append(
            f"{prompt!r} is taken as the prompt and {response!r} as the response. If not: "
            "data.prompt_field and data.response_field, or data.text_field for plain text"
        )
        return guess
    if lengths and not wants_pairs:
        return _as_texts(rows, max(lengths, key=lengths.__getitem__))
    return None


def _left_out(rows: Rows, used: Sequence[str]) -> str:
    outer_names = {folded(name) for name in used} | {folded(name).split(".")[0] for name in used}
    names = [name for name in rows.names if folded(name) not in outer_names]
    return ", ".join([repr(name) for name in names if not columns.is_identifier(name)][:10])


def _as_texts(rows: Rows, name: str) -> Guess:
    guess = Guess("text", "each row is a document", {"text_field": name})
    texts = [text for text in map(str.strip, rows.texts(name)) if text]
    if _share("\n", texts) < 0.05 and _is_list(texts):
        guess = Guess("lines", "short rows: a list", guess.keys)
        guess.doubts.append("If the rows are parts of one text: data.format=text")
    if others := _left_out(rows, [name]):
        guess.doubts.append(
            f"Only {name!r} is read, and not {others}. For another: data.text_field. To learn "
            "one field from another: data.prompt_field and data.response_field"
        )
    return guess


def _as_pairs(rows: Rows, config: DataConfig, pair: PairColumns, formats: set[str]) -> Guess:
    keys = {"prompt_field": pair.prompt, "response_field": pair.response}
    has_turns = any(rows.values("history")) or any(
        columns.holds_messages(rows, n) for n in keys.values()
    )
    if "chat" in formats and (has_turns or "pairs" not in formats):
        return _as_chat(rows, config, keys)
    guess = Guess("pairs", "rows have a prompt and a response", keys)
    parts = pair.prompt_parts(rows)
    if config.template is not None:
        parts = [pair.prompt, *config.pair_template().fields]
    elif len(parts) > 1:
        keys["template"] = pair.default_template(rows)
    if others := _left_out(rows, [*parts, pair.response]):
        guess.doubts.append(f"Not read: {others}. To put a field into the prompt: data.template")
    if name := rows.find(field_names.TEXT):
        guess.doubts.append(f"To learn {name!r} as plain text instead: data.format=text")
    return guess


def _as_chat(rows: Rows, config: DataConfig, keys: dict[str, Any]) -> Guess:
    guess = Guess("chat", "rows are conversations", keys)
    openings = set()
    for messages in messages_of(rows, rows, config.model_copy(update=keys)):
        with suppress(BadConversation):
            openings.update(read_turns(messages[:1]))
    if len(openings) == 1 and (opening := openings.pop()).role == "system":
        guess.keys = keys | {"system_prompt": opening.content}  # so that `sample` gives it too
    used = [*keys.values(), *field_names.SYSTEM, "tools"]
    if "prompt_field" in keys:
        used += ["history", *field_names.PROMPT_PARTS]
    if others := _left_out(rows, used):
        guess.doubts.append(f"Not read: {others}. For other messages: data.messages_field")
    return guess


def can_read(config: DataConfig) -> bool:
    """Whether the start of the data has what this format, these fields and this template need."""
    try:
        sources = find_sources(config)
        reader = Reader(config, nfc=False)
        batch = None if sources.holds_tokens else next(reader.examples(sources.files), None)
    except UserError:
        return False
    return bool(batch) and not any(reader.absent_fields.values())
