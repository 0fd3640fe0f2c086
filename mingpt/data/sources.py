"""Finding the files of `data.source` and reading them, a piece at a time."""

import csv
import glob
import gzip
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from mingpt.config import DataConfig
from mingpt.config.presets import DATASET_NAMES, PYTHON_REFERENCE
from mingpt.data.download import DATASETS, fetch
from mingpt.data.tokenizers import BOUNDARY
from mingpt.errors import UserError, did_you_mean
from mingpt.support.files import cache_folder, digest, write_text
from mingpt.support.terminal import note

PIECE_CHARACTERS = 2**18
Row = tuple[str, dict[str, Any]]  # where it stands, and its fields


class MissingField(UserError):
    pass


def find_files(source: str) -> list[Path]:
    """The files of a dataset name, a file, a folder (without its hidden files) or a glob."""
    if source in DATASET_NAMES and os.path.exists(source):
        note(f"'{source}' is the built-in dataset. For your own of that name, write ./{source}")
    if source in DATASETS:
        return [fetch(DATASETS[source])]
    if source == PYTHON_REFERENCE:
        return [_python_reference()]
    if os.path.isfile(source):
        return [Path(source)]
    pattern = os.path.join(glob.escape(source), "**") if os.path.isdir(source) else source
    files = sorted(Path(f) for f in glob.glob(pattern, recursive=True) if os.path.isfile(f))
    if not files:
        neighbours = glob.glob("*", root_dir=os.path.dirname(source) or None)
        hint = did_you_mean(os.path.basename(source), [*DATASET_NAMES, *neighbours])
        raise UserError(f"There is no data at {source}.{hint}")
    return files


def _python_reference() -> Path:
    from pydoc_data.topics import topics

    # Topics repeat each other's paragraphs, which would put training text into validation.
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    text = "\n\n".join(dict.fromkeys(paragraphs))
    path = cache_folder() / "datasets" / f"python-reference-{digest(text)}.txt"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, text)
    return path


def kind_of(path: Path) -> str:
    """The suffix that decides how a file is read: '.jsonl' for 'part-1.JSONL.gz'."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """The text after any byte-order mark, with every kind of line end read as a newline."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=encoding) as file:
            start = file.read(1024)
            if "\0" in start:  # UTF-16 can be valid UTF-8, with a NUL beside every letter
                raise UnicodeError
            file.seek(0)
            file.read(start.startswith("\ufeff"))
            yield file
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {encoding} text. Set data.encoding (for `eval`, --encoding) to the "
            "one that it was saved in, such as utf-16, cp949 or latin-1."
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def _json_rows(path: Path, fields: Sequence[str], encoding: str) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        is_array = kind_of(path) == ".json"
        for number, line in enumerate([file.read()] if is_array else file, 1):
            if not line or line.isspace():
                continue
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                number = getattr(error, "lineno", 1) if is_array else number
                raise UserError(
                    f"{path}:{number}: this is not valid JSON ({getattr(error, 'msg', 'too big')})."
                    " A .jsonl file holds one object a line, and a .json file one array of them."
                ) from error
            if is_array and isinstance(value, list):
                yield from ((f"item {index}", row) for index, row in enumerate(value, 1))
            else:
                yield str(number), value


def _csv_rows(path: Path, fields: Sequence[str], encoding: str) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    with open_text(path, encoding) as file:
        lines = (line for line in enumerate(file, 1) if not line[1].startswith("sep="))  # Excel's
        header_number, header = next(((n, x) for n, x in lines if x.strip(' ,;\t\n"')), (1, ""))
        # The delimiter is the one under which the header has the wanted columns.
        for delimiter in "\t,;" if kind_of(path) == ".tsv" else ",;\t":
            options: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": True}
            names = [_plain(name) for name in next(csv.reader([header], **options), [])]
            if all(names.count(_plain(field)) == 1 for field in fields):
                break
        else:
            raise MissingField(
                f"{path}:{header_number}: the first row must name each of the columns "
                f"{', '.join(fields)} once, but it is {header.strip()[:80]!r}. {_FIELD_ADVICE}"
            )
        reader = csv.reader(file, strict=True, **options)
        number = header_number + 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells[len(names) :]):
                    raise csv.Error(f"the row has {len(cells)} cells, the header {len(names)}")
                if any(cell.strip() for cell in cells):
                    yield str(number), dict(zip(names, map(str.strip, cells), strict=False))
                number = header_number + reader.line_num + 1
        except csv.Error as error:
            raise UserError(f"{path}:{number}: {error}. Check the row's quotes.") from error


def _parquet_rows(path: Path, fields: Sequence[str], encoding: str) -> Iterator[Row]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError as error:
        raise UserError(f"Reading {path} needs pyarrow: pip install pyarrow") from error
    try:
        file = parquet.ParquetFile(path, pre_buffer=False)
        wanted = [name for name in file.schema_arrow.names if _plain(name) in map(_plain, fields)]
        batches = file.iter_batches(1024, columns=wanted or None)
        rows = chain.from_iterable(batch.to_pylist() for batch in batches)
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


_FIELD_ADVICE = "Other names go in data.text_field, data.prompt_field and data.response_field."
ROW_READERS = {
    ".jsonl": _json_rows,
    ".ndjson": _json_rows,
    ".json": _json_rows,
    ".csv": _csv_rows,
    ".tsv": _csv_rows,
    ".parquet": _parquet_rows,
}


def _plain(name: str) -> str:
    return name.strip().casefold()


def read_fields(path: Path, fields: Sequence[str], encoding: str) -> Iterator[tuple[str, ...]]:
    """(where, *texts) for each row of a table. Field names match whatever their case."""
    for where, row in ROW_READERS[kind_of(path)](path, fields, encoding):
        try:
            yield where, *(_text_of(row, field) for field in fields)
        except LookupError as error:
            raise MissingField(f"{path}:{where}: {error}") from error
        except ValueError as error:
            raise UserError(f"{path}:{where}: {error}") from error


def _text_of(row: Any, field: str) -> str:
    if not isinstance(row, dict):
        raise ValueError(f"a row must be an object with the field '{field}'.")
    name = field if field in row else next((n for n in row if _plain(n) == _plain(field)), None)
    if name is None:
        raise LookupError(f"the row has no '{field}', only {list(row)[:10]}. {_FIELD_ADVICE}")
    if type(row[name]) not in (str, int, float):
        raise ValueError(f"'{field}' must be text, not {json.dumps(row[name], default=str)[:40]}.")
    text = str(row[name])
    if not text.isascii():
        text.encode()  # JSON can spell half a surrogate pair, which is not text
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_text(files: Sequence[Path], config: DataConfig) -> Iterator[str]:
    """One stream in pieces, with a boundary between documents: files, or the rows of tables."""
    separator = ""
    for path in files:
        if kind_of(path) in ROW_READERS:
            for _, text in read_fields(path, [config.text_field], config.encoding):
                if text:
                    yield separator + text
                    separator = BOUNDARY
            continue
        with open_text(path, config.encoding) as file:
            if piece := file.read(PIECE_CHARACTERS):
                yield separator + piece
                separator = BOUNDARY
            while piece := file.read(PIECE_CHARACTERS):
                yield piece


def read_examples(files: Sequence[Path], config: DataConfig) -> Iterator[tuple[str, str]]:
    """(what the model is given, what it must write). A list's item is given nothing."""
    for path in files:
        if config.format == "pairs":
            yield from _pairs(path, config)
        elif kind_of(path) in ROW_READERS:
            rows = read_fields(path, [config.text_field], config.encoding)
            yield from (("", item) for _, text in rows if (item := text.strip()))
        else:
            with open_text(path, config.encoding) as file:
                yield from (("", item) for line in file if (item := line.strip()))


def _pairs(path: Path, config: DataConfig) -> Iterator[tuple[str, str]]:
    if kind_of(path) not in ROW_READERS:
        raise UserError(f"{path}: pairs come in one of {', '.join(ROW_READERS)}.")
    fields = config.prompt_field, config.response_field
    for where, prompt, response in read_fields(path, fields, config.encoding):
        if not prompt.strip() or not response.strip():
            raise UserError(f"{path}:{where}: '{fields[bool(prompt.strip())]}' is empty.")
        yield config.apply_template(prompt), response
