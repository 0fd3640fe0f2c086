"""Whether a table holds documents, a list, pairs or conversations, and in which fields."""

from collections.abc import Sequence
from contextlib import suppress
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np

from mingpt.config import DataConfig, field_names
from mingpt.config.field_names import folded, words_of
from mingpt.data import columns
from mingpt.data.chat import read_turns
from mingpt.data.chat_template import BadConversation
from mingpt.data.columns import MissingField, PairColumns, messages_of
from mingpt.data.guessing.guess import Guess
from mingpt.data.guessing.lists import is_list, share_matching
from mingpt.data.readers import TABLE_READERS
from mingpt.data.readers.csv_rows import reads_as_data
from mingpt.data.readers.rows import Rows


def guess_table(path: Path, kind: str, config: DataConfig, formats: set[str]) -> Guess | None:
    # For a chat, an array of messages is one row. For text, each message is.
    reading = config.model_copy(update={"format": "chat"}) if "chat" in formats else config
    if not (rows := next(TABLE_READERS[kind](path, reading), None)):
        return None
    may_lack_header = kind in (".csv", ".tsv") and "header" not in config.model_fields_set
    if may_lack_header and _first_row_is_data(rows):
        guess = guess_table(path, kind, config.model_copy(update={"header": False}), formats)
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
            if not _is_labelled_text(rows, pair) or "text" not in formats:
                return _as_pairs(rows, config, pair, formats)
    if "chat" in formats and (names := [n for n in rows.names if columns.holds_messages(rows, n)]):
        return _as_chat(rows, config, {"messages_field": names[0]})
    is_given = "text_field" in config.model_fields_set
    text_names = [config.text_field] if is_given else field_names.TEXT
    if formats & {"text", "lines"} and (name := rows.find(text_names)):
        return _as_texts(rows, name)

    guess = _guess_by_content(rows, config, formats)
    has_numbers = any(
        share_matching(r"^[\d.,]+$", rows.texts(name)) > 0.9 for name in rows.names[:100]
    )
    if guess and may_lack_header and not has_numbers:  # a name above numbers is surely a header
        header = ", ".join(map(repr, rows.names[:4]))
        guess.doubts.append(f"If the first row ({header}) is data too: data.header=false")
    return guess


def _first_row_is_data(rows: Rows) -> bool:
    """Whether what was taken for a header cannot be names, or is just like the rows below it."""
    if rows.find(field_names.USUAL):
        return False
    if reads_as_data(rows.names):
        return True
    known_words = field_names.HEADER_WORDS | words_of(rows.path.stem)
    # Several names in one style, as in "en,fr" or "Left,Right", are far more often a header.
    styles = set(map(_style, rows.names))
    if len(rows.names) > 1 and len(styles) == 1 and " " not in "".join(rows.names):
        return False
    for name in rows.names:
        below = [text for text in rows.texts(name) if text]
        alike = [text for text in below if _style(text) == _style(name)]
        if not name or words_of(name) & known_words or len(alike) <= len(below) / 4:
            return False
        if len(name) < min(map(len, alike)) - 1:
            return False
    return True


def _style(text: str) -> tuple[bool, ...]:
    return text[:1].isupper(), text[:1].islower(), " " in text, text[-1:].isalpha()


def _is_labelled_text(rows: Rows, pair: PairColumns) -> bool:
    """As in tweets with a `target` of 0 or 1, where the text is the thing to learn."""
    is_question = folded(pair.prompt) in (*field_names.PROMPT_PARTS, "q")
    return (
        bool(rows.find(field_names.TEXT)) and not is_question and not _varies(rows, pair.response)
    )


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
            is_text = share_matching(r"^(https?://\S+|[\[{].*|)$", texts) < 0.5  # not links or JSON
            if is_text and not columns.is_identifier(name) and _varies(rows, name):
                lengths[name] = float(np.mean([len(text) for text in texts]))
    if len(rows.names) > 2:  # among many, numbers and dates describe the row, and are not its text
        lengths = {
            n: v for n, v in lengths.items() if share_matching(r"[^\W\d]{2}", rows.texts(n)) > 0.5
        }
    counted = [str(number) for number in range(len(rows) + 1)]
    row_numbers = [name for name in lengths if rows.texts(name) in (counted[1:], counted[:-1])]
    lengths = {name: lengths[name] for name in lengths if name not in row_numbers} or lengths
    if len(lengths) > 2 and len(commonprefix(rows.texts(last := list(lengths)[-1]))) > 20:
        del lengths[last]  # a credit or a licence, which starts alike in every row
    return lengths


def _guess_by_content(rows: Rows, config: DataConfig, formats: set[str]) -> Guess | None:
    """For fields whose names say nothing. Two of like length are a pair, as in a translation."""
    lengths = _content_fields(rows)
    longest_first = sorted(lengths, key=lengths.__getitem__, reverse=True)
    answers = [name for name in longest_first if words_of(name) & field_names.RESPONSE_WORDS]
    questions = [name for name in longest_first if words_of(name) & field_names.PROMPT_WORDS]
    named_pair = next(([q, a] for a in answers for q in questions if q not in answers), [])
    wants_pairs = not formats & {"text", "lines"}
    is_pair = len(lengths) == 2 and (
        max(lengths.values()) < 5 * min(lengths.values())
        or share_matching(r"[?？؟]$", rows.texts(next(iter(lengths)))) > 0.5
    )
    if formats & {"pairs", "chat"} and len(lengths) >= 2 and (named_pair or is_pair or wants_pairs):
        prompt = rows.find([config.pair_template().prompt_field, config.prompt_field])
        response = rows.find([config.response_field])
        others = [n for n in dict.fromkeys([*named_pair, *lengths]) if n not in (prompt, response)]
        prompt, response = prompt or others.pop(0), response or others[0]
        guess = _as_pairs(rows, config, PairColumns(prompt, response), formats)
        guess.doubts.append(
            f"{prompt!r} is taken as the prompt and {response!r} as the response. If not: "
            "data.prompt_field and data.response_field, or data.text_field for plain text"
        )
        return guess
    if lengths and not wants_pairs:
        return _as_texts(rows, longest_first[0])
    return None


def _left_out(rows: Rows, used: Sequence[str]) -> str:
    outer_names = {folded(name) for name in used} | {folded(name).split(".")[0] for name in used}
    names = [name for name in rows.names if folded(name) not in outer_names]
    return ", ".join([repr(name) for name in names if not columns.is_identifier(name)][:10])


def _as_texts(rows: Rows, name: str) -> Guess:
    guess = Guess("text", "each row is a document", {"text_field": name})
    texts = [text for text in map(str.strip, rows.texts(name)) if text]
    if share_matching("\n", texts) < 0.05 and is_list(texts):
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
    has_turns = any(columns.holds_messages(rows, name) for name in keys.values())
    has_turns |= any(isinstance(value, list) and value for value in rows.values("history"))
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
