"""Tokens become text as they are generated."""

import codecs
from dataclasses import dataclass, field

from mingpt.data.tokenizers import Tokenizer


@dataclass
class Sample:
    prompt: str
    text: str = ""  # the continuation alone
    ids: list[int] = field(default_factory=list)
    is_cut: bool = False  # `max_new_tokens` ended it, and not the model or a stop string
    prompt_ids: list[int] | None = None  # what the model reads, if it is not `prompt` in its frame


class Detokenizer:
    """Fills in a sample. It holds back half a character, and what may begin a stop string."""

    def __init__(
        self, sample: Sample, tokenizer: Tokenizer, stops: list[str], is_new_text: bool
    ) -> None:
        self.sample, self.tokenizer, self.stops = sample, tokenizer, stops
        self.skips_space = is_new_text and tokenizer.adds_first_space
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.held = ""
        self.has_stopped = False

    def write(self, token: int, is_last: bool) -> str:
        self.has_stopped = token in self.tokenizer.end_tokens
        content = b"" if self.has_stopped else self.tokenizer.token_bytes[token]
        if self.skips_space and not self.sample.ids:
            content = content.removeprefix(b" ")
        self.sample.ids += [] if self.has_stopped else [token]
        is_last |= self.has_stopped
        text = self.held + self.decoder.decode(content, final=is_last)

        found = [text.index(stop) for stop in self.stops if stop in text]
        begun = [n for s in self.stops for n in range(len(s)) if text.endswith(s[:n])]
        end = min(found, default=len(text) - (0 if is_last else max(begun, default=0)))
        piece, self.held = text[:end], text[end:]
        self.sample.text += piece
        if found:
            self.has_stopped = True
            ids = self.sample.ids
            while ids and self.tokenizer.decode(ids[:-1]).startswith(self.sample.text):
                ids.pop()  # it spells only the stop string
        self.sample.is_cut = is_last and not self.has_stopped
        return piece
