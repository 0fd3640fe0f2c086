"""A file's bytes become text, a piece at a time."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from mingpt.config import DataConfig
from mingpt.data.tokenizers import to_nfc
from mingpt.errors import UserError

PIECE_SIZE = 2**18
MAX_ROW_CHARACTERS = 10_000_000  # a row, or a list's line, is held in memory whole
COMPRESSIONS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # it starts with UTF-16's mark, so it must come first
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_ENCODING_ADVICE = (
    "set data.encoding (for `eval`, --encoding) to the one that it was saved in, such as cp1252, "
    "cp949 or utf-16-le."
)


class RowTooLong(UserError):
    def __init__(self, place: str) -> None:
        super().__init__(
            f"{place}: a line or row can hold at most {MAX_ROW_CHARACTERS:,} characters. Divide "
            "it, or save it as a text file and use data.format=text, which has no such limit."
        )


def row_limit(config: DataConfig) -> int:
    return 2**31 - 1 if config.version == 1 else MAX_ROW_CHARACTERS


def kind_of(path: Path) -> str:
    """The suffix that decides how a file is read: '.jsonl' for 'part-1.JSONL.gz'."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with COMPRESSIONS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def encoding_of(start: bytes, default: str) -> str:
    return next(
        (name for mark, name in BYTE_ORDER_MARKS.items() if start.startswith(mark)), default
    )


def read_pieces(path: Path, encoding: str) -> Iterator[str]:
    """The text after any byte-order mark, with every kind of line end read as a newline."""
    with open_bytes(path) as file:
        block = file.read(PIECE_SIZE)
        encoding = encoding_of(block, encoding)
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
        line, is_first = 1, True
        while block:
            next_block = file.read(PIECE_SIZE)
            try:
                piece = decoder.decode(block, final=not next_block)
            except UnicodeError as error:
                raise _undecodable(path, line, encoding, error) from error
            if is_first and "\0" in piece[:1024]:  # UTF-16 can be valid UTF-8, full of NULs
                raise _undecodable(path, line, encoding, UnicodeError())
            yield piece.removeprefix("\ufeff") if is_first else piece
            block, line, is_first = next_block, line + piece.count("\n"), False


def _undecodable(path: Path, line: int, encoding: str, error: UnicodeError) -> UserError:
    """`line` is the one on which the failed block starts."""
    if not isinstance(error, UnicodeDecodeError):
        return UserError(f"{path} is not {encoding} text. If it is text, {_ENCODING_ADVICE}")
    before = error.object[: error.start].decode(encoding, "replace")
    line += len(re.findall(r"\r\n?|\n", before))
    advice = f"Mend line {line}, or if the whole file has another encoding, {_ENCODING_ADVICE}"
    if len(before.encode()) > len(before) + 3:  # other encodings seldom decode so far by chance
        advice = f"The text before it fits data.encoding, so mend or delete line {line}."
    byte = error.object[error.start]
    return UserError(f"{path}:{line}: the byte 0x{byte:02x} is not {encoding} text. {advice}")


def read_whole_lines(path: Path, config: DataConfig) -> Iterator[str]:
    """The text in pieces that end where a line ends."""
    unfinished, line = "", 1
    for piece in read_pieces(path, config.encoding):
        if len(unfinished) + len(piece.partition("\n")[0]) > row_limit(config):
            raise RowTooLong(f"{path}:{line}")
        if end := piece.rfind("\n") + 1:
            yield unfinished + piece[:end]
            unfinished, line = "", line + piece.count("\n")
        unfinished += piece[end:]
    if unfinished:
        yield unfinished


def pieces_in_nfc(pieces: Iterable[str]) -> Iterator[str]:
    """Each piece's last letter is held back, as the next piece may start with its accent."""
    held = ""
    for piece in pieces:
        text = to_nfc(held + piece)
        last_places = reversed(range(len(text))[-32:])
        cut = next((i for i in last_places if not unicodedata.combining(text[i])), len(text))
        yield text[:cut]
        held = text[cut:]
    yield held
