"""Text to ids and back: by character, by byte pairs, or as plain numbers."""

import json
import re
import threading
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import cache, cached_property
from itertools import chain, repeat
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from mingpt.config.presets import HUB_ALIASES
from mingpt.data.chat_template import ChatTemplate
from mingpt.data.download import model_file
from mingpt.errors import UserError

Ids = NDArray[np.integer[Any]]

# The boundary token ends a document, a line or a response. This is how every tokenizer spells it.
BOUNDARY = "<|endoftext|>"
MAX_CHUNK = 900_000  # tiktoken's pattern overflows its stack on a million spaces
# Learning byte pairs takes time that grows with the square of a word's length, and text without
# spaces is one long word. So words are cut to this many bytes, for learning only.
MAX_WORD_BYTES = 64

# Byte-pair encoding never merges across these places: before white space that follows a word,
# before a comma or full stop that follows a letter, and before a boundary.
_LAST_SAFE_CUT = re.compile(
    rf"(?s).*(?:(?<=\S)(?=[ \t\r\n])|(?<=[^\W_])(?=[,.，。])|(?<=.)(?={re.escape(BOUNDARY)}))"
)


def _last_safe_cut(text: str, start: int, end: int) -> int | None:
    # `rfind` passes over a stretch without any of these characters far faster than the pattern.
    candidate = max(text.rfind(character, start, end) for character in " \t\r\n,.，。<")
    cut = _LAST_SAFE_CUT.match(text, start, min(end, candidate + len(BOUNDARY)))
    return cut.end() if cut else None


def safe_chunks(pieces: Iterable[str], size: int = 2**18) -> Iterator[str]:
    """The same text in chunks of about `size`, which give the same ids as the whole would."""
    text = ""
    for piece in pieces:
        text += piece
        start = 0
        while len(text) - start > size:
            cut = _last_safe_cut(text, start + 1, start + size)
            cut = cut or _last_safe_cut(text, start + 1, start + MAX_CHUNK)
            if not cut and len(text) - start < MAX_CHUNK:
                break
            end = cut or start + MAX_CHUNK - len(BOUNDARY)
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


def to_nfc(text: str) -> str:
    """Unicode's composed form, in which 'é' and '한' are one character however they were typed."""
    if text.isascii():
        return text
    # A combining mark after a boundary would otherwise merge with its '>'.
    return BOUNDARY.join([unicodedata.normalize("NFC", part) for part in text.split(BOUNDARY)])


class UnknownCharacters(UserError):
    pass


class Tokenizer(ABC):
    token_bytes: list[bytes]  # by id. A token may hold only part of a character.
    boundary: int | None = None
    nfc = False  # whether it was learned from text in NFC, and so must be given that
    # Only other people's tokenizers have these.
    start: Sequence[int] = ()  # the ids that stand before every text
    chat_template: ChatTemplate | None = None
    adds_first_space = False  # a text's first token has a space that the text does not

    _kinds: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind:
            cls._kinds[kind] = cls

    @abstractmethod
    def encode_array(self, text: str) -> Ids:
        """The ids of the text exactly as it is, without normalising it."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]: ...

    @staticmethod
    def from_dict(saved: dict[str, Any]) -> "Tokenizer":
        return Tokenizer._kinds[saved["kind"]](**{k: saved[k] for k in saved if k != "kind"})

    @property
    def vocab_size(self) -> int:
        return len(self.token_bytes)

    @property
    def end_tokens(self) -> list[int]:
        """Any of these ends a sample."""
        return [] if self.boundary is None else [self.boundary]

    def encode(self, text: str) -> list[int]:
        return self.encode_array(to_nfc(text) if self.nfc else text).tolist()

    def encode_segments(
        self, examples: Sequence[Sequence[str]], with_start: bool = True
    ) -> tuple[Ids, Ids]:
        """The ids of all the examples' segments, which are tokenised apart, and their lengths."""
        segments = list(chain.from_iterable(examples))
        # One call is far quicker than many, so boundaries keep the segments apart meanwhile.
        ids = self.encode_array(BOUNDARY.join(segments) + BOUNDARY)
        spelled = np.fromiter(map(str.count, segments, repeat(BOUNDARY)), int)
        separators = np.flatnonzero(ids == self.boundary)[np.cumsum(spelled + 1) - 1]
        return np.delete(ids, separators), np.diff(separators, prepend=-1) - 1

    def as_text(self, content: str, is_answer: bool = False) -> str:
        """A turn's content for `encode_segments`, such that it spells no token of a template."""
        return content

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.token_bytes[token] for token in ids).decode(errors="replace")

    def label(self, token: int) -> str:
        """A token as one line of visible text, with the bytes of a part-character spelled out."""
        text = self.token_bytes[token].decode(errors="backslashreplace").replace(" ", "␣")
        return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)

    @cached_property
    def byte_counts(self) -> Ids:
        """The length of each token in UTF-8. The boundary counts as a newline would."""
        counts = np.array([len(token) for token in self.token_bytes])
        if self.boundary is not None:
            counts[self.boundary] = 1
        return counts


def _code_points(text: str) -> Ids:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


# Characters that keyboards, word processors and phones put in each other's place.
_LOOKALIKES = ("'’‘ʼ", '"“”„«»', "-‐‑–—−", " \xa0\u3000", ",，", ".。", "?？", "!！", ":：")


class CharTokenizer(Tokenizer, kind="char"):
    """One id for each distinct character, in Unicode order, and then perhaps the boundary.

    Tokens that are `added` for fine-tuning come after those, so that no id changes.
    """

    _BOUNDARY_STAND_IN = "\udbff"  # half a surrogate pair, which no decoded file holds

    def __init__(
        self,
        characters: Iterable[str],
        has_boundary: bool = False,
        nfc: bool = False,
        added: Sequence[str] = (),
    ) -> None:
        self.characters = "".join(sorted(set(characters)))
        self.has_boundary, self.nfc, self.added = has_boundary, nfc, list(added)
        self.tokens = [*self.characters, *[BOUNDARY] * has_boundary, *added]
        self.boundary = self.tokens.index(BOUNDARY) if BOUNDARY in self.tokens else None
        self.token_bytes = [token.encode() for token in self.tokens]
        known = _code_points(
            "".join(self._BOUNDARY_STAND_IN if t == BOUNDARY else t for t in self.tokens)
        )
        self._ids = np.full(int(known.max(initial=0)) + 2, -1, np.int32)  # by code point
        self._ids[known] = np.arange(len(known))

    @classmethod
    def learn(
        cls, texts: Iterable[str], has_boundary: bool = False, nfc: bool = False
    ) -> "CharTokenizer":
        seen = np.zeros(0x110000, bool)
        for text in texts:
            has_boundary |= BOUNDARY in text
            seen[_code_points(text.replace(BOUNDARY, ""))] = True
        return cls(map(chr, np.flatnonzero(seen)), has_boundary, nfc)

    def extended(self, tokens: Iterable[str]) -> "CharTokenizer":
        """This vocabulary, followed by those of `tokens` that it lacks."""
        known = set(self.tokens)
        added = [*self.added, *(token for token in tokens if token not in known)]
        return CharTokenizer(self.characters, self.has_boundary, self.nfc, added)

    def encode_array(self, text: str) -> Ids:
        if self.boundary is not None:
            text = text.replace(BOUNDARY, self._BOUNDARY_STAND_IN)
        points = _code_points(text)
        ids = self._ids.take(points, mode="clip")
        if ids.min(initial=0) < 0:
            raise self._no_token_for([chr(point) for point in np.unique(points[ids < 0])])
        return ids

    def _no_token_for(self, unknown: list[str]) -> UnknownCharacters:
        more = f" and {len(unknown) - 20} more" if len(unknown) > 20 else ""
        hints = ""
        for character in unknown[:20]:
            alike = [c for group in _LOOKALIKES if character in group for c in group]
            if known := [c for c in (*alike, character.swapcase()) if c in self.tokens]:
                hints += f" In place of {character!r} it has {' and '.join(map(repr, known))}."
        return UnknownCharacters(
            f"This model has no token for {', '.join(map(repr, unknown[:20]))}{more}.{hints} It "
            "knows only the characters of the data that it was trained on. Take the others out, "
            "or train anew with data.tokenizer=bpe, which reads any text."
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": "char",
            "characters": self.characters,
            "has_boundary": self.has_boundary,
            "nfc": self.nfc,
            "added": self.added,
        }


# GPT-2's files spell each byte as one visible character: itself, or else the next from U+0100 on.
_HIDDEN_BYTES = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
_UNSPELL = {0x100 + index: byte for index, byte in enumerate(_HIDDEN_BYTES)}


def unspell(token: str) -> bytes:
    return token.translate(_UNSPELL).encode("latin-1")


def _interruptibly(work: Callable[[], object]) -> None:
    """Python sees Ctrl-C only between native calls, so a long one runs in a thread of its own."""
    outcome: Future[object] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(0.1)  # on Windows, a wait without a timeout cannot be interrupted
    outcome.result()


class BPETokenizer(Tokenizer, kind="bpe"):
    """Byte-level byte-pair encoding on tiktoken, from tokens and merges spelled as GPT-2's are."""

    def __init__(self, tokens: list[str], merges: list[str], nfc: bool = False) -> None:
        import tiktoken
        from tiktoken_ext.openai_public import r50k_pat_str

        self.tokens, self.merges, self.nfc = tokens, merges, nfc
        ids = {token: index for index, token in enumerate(tokens)}
        merged = list(dict.fromkeys(ids[merge.replace(" ", "")] for merge in merges))
        ordinary = {*merged, *(index for token, index in ids.items() if len(token) == 1)}
        # tiktoken takes a token's id as the priority of its merge.
        if merged != sorted(merged) or len(ordinary) != len(merged) + 256:
            raise ValueError("its tokens are not the 256 bytes and their merges, in order")
        self.special = {token: index for token, index in ids.items() if index not in ordinary}
        self.boundary = self.special.get(BOUNDARY)
        self.token_bytes = [
            unspell(token) if index in ordinary else token.encode()
            for index, token in enumerate(tokens)
        ]
        self.encoding = tiktoken.Encoding(
            "bpe",
            pat_str=r50k_pat_str,
            mergeable_ranks={self.token_bytes[index]: index for index in ordinary},
            special_tokens=self.special,
        )

    @staticmethod
    @cache
    def gpt2() -> "BPETokenizer":
        vocab, merges = (model_file(HUB_ALIASES["gpt2"], n) for n in ("vocab.json", "merges.txt"))
        if not vocab or not merges:
            raise UserError(
                "Could not download GPT-2's vocabulary from Hugging Face. Check the network, "
                "or use data.tokenizer=bpe, which learns one from your data."
            )
        return BPETokenizer.from_vocab(
            json.loads(vocab.read_bytes()), merges.read_text("utf-8").splitlines()
        )

    @classmethod
    def from_vocab(
        cls, vocab: dict[str, int], merges: list[Any], nfc: bool = False
    ) -> "BPETokenizer":
        """From what Hugging Face's files hold. A merge is 'a b' or ['a', 'b']."""
        if sorted(vocab.values()) != list(range(len(vocab))):
            raise ValueError("its ids have gaps")
        lines = [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
        lines = [line for line in lines if line and not line.startswith("#version:")]
        return cls(sorted(vocab, key=vocab.__getitem__), lines, nfc)

    @classmethod
    def learn(
        cls,
        texts: Iterable[str],
        vocab_size: int,
        nfc: bool = False,
        max_word_bytes: int | None = MAX_WORD_BYTES,
    ) -> "BPETokenizer":
        import tokenizers
        from tokenizers.pre_tokenizers import ByteLevel, FixedLength

        learner = tokenizers.Tokenizer(tokenizers.models.BPE())
        stages: list[Any] = [ByteLevel(add_prefix_space=False)]
        stages += [FixedLength(max_word_bytes)] if max_word_bytes else []
        learner.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(stages)
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=vocab_size - 1,
            min_frequency=2,
            initial_alphabet=ByteLevel.alphabet(),
            show_progress=False,
        )
        sample = list(texts)  # read here, where Ctrl-C and a reader's errors arrive
        documents = (document for text in sample for document in text.split(BOUNDARY))
        _interruptibly(lambda: learner.train_from_iterator(documents, trainer))
        learned = json.loads(learner.to_str())["model"]
        vocab = learned["vocab"] | {BOUNDARY: len(learned["vocab"])}
        return cls.from_vocab(vocab, learned["merges"], nfc)

    def encode_array(self, text: str) -> Ids:
        encode = self.encoding.encode_to_numpy
        try:
            parts = [encode(c, allowed_special="all") for c in safe_chunks([text], MAX_CHUNK)]
        except UnicodeEncodeError as error:
            raise UserError("The text holds bytes that are not valid UTF-8.") from error
        return np.concatenate([np.empty(0, np.uint32), *parts])

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "bpe", "tokens": self.tokens, "merges": self.merges, "nfc": self.nfc}


class IdTokenizer(Tokenizer, kind="id"):
    """For a dataset that has no text: '3 1 2' stands for the ids 3, 1 and 2."""

    def __init__(self, vocab_size: int) -> None:
        self.token_bytes = [f" {token}".encode() for token in range(vocab_size)]

    def encode_array(self, text: str) -> Ids:
        words = text.split()
        if not all(w.isdecimal() and len(w) < 12 and int(w) < self.vocab_size for w in words):
            raise UserError(f"This model reads ids from 0 to {self.vocab_size - 1}, as in '0 1'.")
        return np.array([int(word) for word in words], np.int64)

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "id", "vocab_size": self.vocab_size}
