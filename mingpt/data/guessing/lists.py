"""Whether plain text is a list or running text."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mingpt.config import DataConfig
from mingpt.data.guessing.guess import Guess
from mingpt.data.readers.text import read_pieces
from mingpt.data.tokenizers import BOUNDARY


def share_matching(pattern: str, texts: Sequence[str]) -> float:
    return sum(bool(re.search(pattern, text)) for text in texts) / max(1, len(texts))


def is_list(items: list[str]) -> bool:
    """Names, titles and the like, as against the lines of prose, verse or code."""
    if len(items) < 10:
        return len(items) > 2 and all(map(str.isalpha, items))
    longest = float(np.percentile([len(item) for item in items], 95))
    words = np.mean([len(item.split()) for item in items])
    if longest <= 48 and words <= 4 and share_matching(r"[,.:;!?(){}=。，！？]", items) < 0.25:
        return True
    is_wrapped = longest >= 55 and np.mean([len(item) > 0.85 * longest for item in items]) > 0.6
    has_sentences = (
        share_matching(r"[.,;:{}。，、…।][\"'”’」]?$|[^\W\d]{4}\. |[。，]", items) >= 0.25
    )
    return bool(longest <= 200 and not is_wrapped and not has_sentences)


def guess_text_files(paths: list[Path], config: DataConfig) -> Guess:
    samples = [next(read_pieces(path, config.encoding), "") for path in paths]
    are_lists = []
    for sample in samples:
        lines = sample.replace(BOUNDARY, "").strip().split("\n")
        items = [item for line in lines if (item := line.strip())]
        # Verse has stanzas and code has indentation, which a list of single words may have too.
        has_layout = (
            share_matching(r"^\s*$", lines) > 0.08 or 0.1 < share_matching(r"^\s", lines) < 0.9
        )
        are_lists.append(is_list(items) and not (has_layout and share_matching(" ", items) > 0.5))
    lines = samples[0].strip().split("\n")
    if all(are_lists):
        guess = Guess("lines", "short lines that stand alone: a list")
        if share_matching(r"\S\s+\S+\s+\S", lines) > 0.5:
            guess.doubts.append("If the lines belong together, as verse does: data.format=text")
    else:
        guess = Guess("text", "it reads as running text")
        if len(lines) >= 10 and share_matching(r"^\S.*[.!?。！？\"”>]$", lines) > 0.9:
            guess.doubts.append("If each line is an example of its own: data.format=lines")
    return guess
