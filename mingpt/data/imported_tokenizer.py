"""Another model's tokenizer, of whatever kind, on the `tokenizers` library."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, takewhile
from typing import Any

import numpy as np

from mingpt.data.chat_template import ChatTemplate
from mingpt.data.tokenizers import BOUNDARY, Ids, Tokenizer, unspell
from mingpt.errors import UserError

# No token spans this pair of non-characters, which itself gives no id. Inside a special token's
# spelling it makes that plain text, and before a segment it says that the text has begun already.
BREAK = "\ufdd0\ufdd1"
# The ways in which a tokenizer.json asks for a space before a text, and before none.
_WITHOUT_PREFIX = {
    '"add_prefix_space": true': '"add_prefix_space": false',
    '"prepend_scheme": "always"': '"prepend_scheme": "never"',
    '"prepend": "▁"': '"prepend": ""',
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class ImportedTokenizer(Tokenizer, kind="imported"):
    """`file` is the text of a tokenizer.json, and `special_tokens` has names such as `eos_token`.

    `vocab_size` is the model's, which may have rows that no token has, or lack the last tokens.
    """

    def __init__(
        self,
        file: str,
        vocab_size: int,
        end_tokens: Sequence[int],
        special_tokens: dict[str, str],
        chat_template: str | None,
    ) -> None:
        import tokenizers

        self.file, self.special_tokens = file, special_tokens
        self._vocab_size, self._end_tokens = vocab_size, list(end_tokens)
        self.boundary = end_tokens[0] if end_tokens else None
        if chat_template:
            self.chat_template = ChatTemplate(chat_template, special_tokens)
        try:
            self.backend = tokenizers.Tokenizer.from_str(file)
        except Exception as error:  # the library raises nothing more specific
            raise ValueError(f"its tokenizer cannot be read: {error}") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        self.added = self.backend.get_added_tokens_decoder()
        self.backend.add_tokens([tokenizers.AddedToken(BREAK, normalized=False)])
        self._break = self.backend.token_to_id(BREAK)
        probe = self.backend.encode(BREAK)  # what stands before it is the post-processor's
        self.start = probe.ids[: sum(takewhile(bool, probe.special_tokens_mask))]

    @property
    def vocab_size(self) -> int:
        return self._vocab_size

    @property
    def end_tokens(self) -> list[int]:
        return self._end_tokens

    def spelling(self, token: int) -> str | None:
        """As tokenizer.json has it. None for a row of the model that no token has."""
        return None if token == self._break else self.backend.id_to_token(token)

    def encode(self, text: str) -> list[int]:
        return self._encode_each([text])[0]

    def encode_array(self, text: str) -> Ids:
        """For data, in which BOUNDARY stands for this model's own end of a text."""
        first, *others = self._encode_each(text.split(BOUNDARY))
        between = [*self.end_tokens[:1], *self.start]
        return np.array([*first, *chain.from_iterable(between + ids for ids in others)], np.int64)

    def encode_segments(
        self, examples: Sequence[Sequence[str]], with_start: bool = True
    ) -> tuple[Ids, Ids]:
        end = BOUNDARY if self.boundary is None else self.spelling(self.boundary) or BOUNDARY
        is_in_template = self.chat_template and BOUNDARY in self.chat_template.source
        end = BOUNDARY if is_in_template and not with_start else end
        texts = [
            (BREAK if any(segments[:place]) else "") + text.replace(BOUNDARY, end)
            for segments in examples
            for place, text in enumerate(segments)
        ]
        encoded, first = self._encode_each(texts), 0
        if self._continuing:  # what the model writes goes on from the prompt, with no new space
            written = [i for i in range(1, len(texts), 2) if texts[i].startswith(BREAK)]
            again = self._continuing._encode_each([texts[i] for i in written])
            for place, ids in zip(written, again, strict=True):
                encoded[place] = ids
        for segments in examples if with_start else ():
            encoded[first][:0] = self.start
            first += len(segments)
        return np.fromiter(chain.from_iterable(encoded), np.int64), np.array([*map(len, encoded)])

    @cached_property
    def _continuing(self) -> "ImportedTokenizer | None":
        """A twin that puts no space before a text, if this one would do so after a BREAK."""
        if self.decode(self.encode(f"a{BREAK}a")) == self.decode(self.encode("aa")):
            return None
        file = self.file
        for old, new in _WITHOUT_PREFIX.items():
            file = file.replace(old, new)
        return ImportedTokenizer(file, self.vocab_size, self.end_tokens, {}, None)

    def _encode_each(self, texts: list[str]) -> list[list[int]]:
        try:
            encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        except TypeError as error:
            raise UserError("The text holds bytes that are not valid UTF-8.") from error
        except Exception as error:  # such as a character with no token, and no <unk>
            raise UserError(f"This model's tokenizer cannot read the text: {error}") from error
        encoded = [[token for token in each.ids if token != self._break] for each in encodings]
        if (highest := max(chain.from_iterable(encoded), default=0)) >= self.vocab_size:
            raise UserError(
                f"The token {self.spelling(highest)!r} is in this model's tokenizer, but its "
                "weights have no row for it. Take it out of the text."
            )
        return encoded

    def as_text(self, content: str, is_answer: bool = False) -> str:
        """An answer keeps the added tokens that are not special, such as <think>."""
        pattern = self._guarded[is_answer]
        content = pattern.sub(lambda first: first[0] + BREAK, content)
        normalizer = self.backend.normalizer  # it can turn ＜/s＞ into </s>
        is_disguised = normalizer and pattern.search(normalizer.normalize_str(content))
        return BREAK.join(content.replace(BREAK, "")) if is_disguised else content

    @cached_property
    def _guarded(self) -> list[re.Pattern[str]]:
        """Each matches the first character of a token: for a question, and for an answer."""
        special = {t.content for i, t in self.added.items() if t.special or i in self.end_tokens}
        source = self.chat_template.source if self.chat_template else ""
        marks = {
            t.content for t in self.added.values() if t.content.strip() and t.content in source
        }
        return [
            re.compile(f"(?=(?:{'|'.join(map(re.escape, {BOUNDARY, *spellings}))})).", re.DOTALL)
            for spellings in (special | marks, special)
        ]

    def decode(self, ids: Iterable[int]) -> str:
        known = [token for token in ids if token != self._break]
        return self.backend.decode(known, skip_special_tokens=False)

    @cached_property
    def token_bytes(self) -> list[bytes]:  # type: ignore[override]
        """What each token adds to a text that has begun. Streaming needs them one at a time."""
        decoder = self.backend.decoder
        stages = decoder.__getstate__().decode() if decoder else ""

        def bytes_of(token: int) -> bytes:
            spelling = self.spelling(token) or ""
            if not spelling or token in self.added:
                return spelling.encode()
            if '"ByteLevel"' in stages and max(spelling) <= "\u0143":
                return unspell(spelling)
            if '"ByteFallback"' in stages and (byte := _BYTE_TOKEN.fullmatch(spelling)):
                return bytes.fromhex(byte[1])
            return (decoder.decode(["a", spelling])[1:] if decoder else f" {spelling}").encode()

        return [bytes_of(token) for token in range(self.vocab_size)]

    @cached_property
    def adds_first_space(self) -> bool:  # type: ignore[override]
        spaced = (i for i, text in enumerate(self.token_bytes) if text[:1] == b" " and text.strip())
        token = next(spaced, None)
        return token is not None and not self.decode([token]).startswith(" ")

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": "imported",
            "file": self.file,
            "vocab_size": self.vocab_size,
            "end_tokens": self.end_tokens,
            "special_tokens": self.special_tokens,
            "chat_template": self.chat_template and self.chat_template.source,
        }
