"""One file becomes text or rows. Each reader holds only a piece of the file in memory."""

import re
from contextlib import suppress
from pathlib import Path

from mingpt.config import DataConfig
from mingpt.data.readers.csv_rows import SAMPLE_LINES, is_tab_separated, read_csv
from mingpt.data.readers.json_rows import read_json
from mingpt.data.readers.parquet_rows import read_parquet
from mingpt.data.readers.text import kind_of, read_pieces
from mingpt.errors import UserError

TABLE_READERS = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": read_parquet,
}


def table_kind(path: Path, config: DataConfig) -> str | None:
    """The file's key in TABLE_READERS, or None if it is read as plain text.

    Excel and Notepad save tables as .txt. Such a file is a table if the config asks for its fields.
    """
    kind = kind_of(path)
    if kind != ".txt" or config.version == 1:
        return kind if kind in TABLE_READERS else None
    start = ""
    with suppress(UserError):  # a bad byte is reported if the file is then read as text
        start = next(read_pieces(path, config.encoding), "")
    lines = start.strip("\n").split("\n", SAMPLE_LINES)[:SAMPLE_LINES]
    has_text_field = "text" in re.split(r'[\t"]', lines[0].casefold())
    if not (config.has_responses or config.text_field != "text" or has_text_field):
        return None
    if all(line.startswith('{"') for line in lines if line):
        return ".jsonl" if start.strip() else None
    return ".tsv" if is_tab_separated(lines) else None
