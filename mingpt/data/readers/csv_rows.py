"""CSV and TSV files as rows."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress, islice
from pathlib import Path

from mingpt.config import DataConfig
from mingpt.config.field_names import folded
from mingpt.data.readers.rows import Rows, expected_names
from mingpt.data.readers.text import RowTooLong, kind_of, read_whole_lines, row_limit
from mingpt.errors import UserError

ONE_COLUMN = "\x1f"  # a delimiter that text does not hold, so that commas stay in their cell
MAX_TITLE_LINES = 10
SAMPLE_LINES = 200


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    names: list[str]
    lines_before: int  # those of the header, and of any title above it
    is_quoted: bool = True  # if not, a quotation mark is text like any other


class _MalformedRow(UserError):
    pass


def read_csv(path: Path, config: DataConfig) -> Iterator[Rows]:
    layout = _find_layout(path, config)
    if layout.delimiter in ("\t", ONE_COLUMN) and not _quotes_are_syntax(path, config, layout):
        layout = replace(layout, is_quoted=False)
    for numbers, rows in _read_cells(path, config, layout):
        yield Rows(path, layout.names, partial(_column, layout.names, rows), numbers)


def _column(names: list[str], rows: list[list[str]], name: str) -> list[str]:
    index = names.index(name)
    return [cells[index].strip() if index < len(cells) else "" for cells in rows]


@contextmanager
def _field_size_limit(limit: int) -> Iterator[None]:
    """The csv module has one limit for the whole process, so it is put back after each batch."""
    previous = csv.field_size_limit(limit)
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def _read_cells(
    path: Path, config: DataConfig, layout: _Layout
) -> Iterator[tuple[list[int], list[list[str]]]]:
    """Batches of the rows that are not blank, with the line on which each starts."""
    pieces_done = 0

    def pieces() -> Iterator[io.StringIO]:
        nonlocal pieces_done
        for piece in read_whole_lines(path, config):
            yield io.StringIO(piece)
            pieces_done += 1

    reader = csv.reader(
        islice(chain.from_iterable(pieces()), layout.lines_before, None),
        delimiter=layout.delimiter,
        quoting=csv.QUOTE_MINIMAL if layout.is_quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    first_line, width = layout.lines_before + 1, len(layout.names)
    while True:
        rows, numbers, piece = [], [first_line + reader.line_num], pieces_done
        try:
            with _field_size_limit(row_limit(config)):
                for cells in reader:
                    if len(cells) > width and "".join(cells[width:]).strip():
                        raise csv.Error(f"the row has {len(cells)} cells, the header {width}")
                    rows.append(cells)
                    numbers.append(first_line + reader.line_num)
                    if pieces_done > piece:
                        break
        except csv.Error as error:
            place = f"{path}:{numbers[-1]}"
            problem = RowTooLong(place) if "limit" in str(error) else f"{place}: {error}."
            raise _MalformedRow(f"{problem} Check the row's quotes.") from error
        if not rows:
            return
        contents = list(map(str.strip, map("".join, rows)))
        if any(contents):
            yield list(compress(numbers, contents)), list(compress(rows, contents))


def _quotes_are_syntax(path: Path, config: DataConfig, layout: _Layout) -> bool:
    """Spreadsheets quote a TSV as they do a CSV. Most other programs write the text as it is."""
    if not any('"' in piece for piece in read_whole_lines(path, config)):
        return True
    try:
        quoted_rows = sum(len(rows) for _, rows in _read_cells(path, config, layout))
    except _MalformedRow:
        return False
    if len(layout.names) == 1 or config.version == 1:
        return True
    # Two stray quotes make one cell of all the rows between them, though each line is a full row.
    full_lines = 0
    try:
        for _, rows in _read_cells(path, config, replace(layout, is_quoted=False)):
            if any(len(cells) != len(layout.names) for cells in rows):
                return True
            full_lines += len(rows)
    except _MalformedRow:
        return True
    return quoted_rows == full_lines


def _split(lines: list[str], delimiter: str) -> list[list[str]]:
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return [[cell.strip() for cell in cells] for cells in rows if cells]


def is_tab_separated(lines: list[str]) -> bool:
    """Whether tabs divide most rows into cells. In prose and code they only indent."""
    with _field_size_limit(2**31 - 1):
        rows = [cells for cells in _split(lines, "\t") if any(cells)]
    filled = [cells for cells in rows if sum(map(bool, cells)) > 1]
    fit_the_first = all(len(cells) <= len(rows[0]) for cells in rows)
    return len(rows) > 1 and fit_the_first and len(filled) > 0.75 * len(rows)


def _is_blank(line: str) -> bool:
    return not line.strip(' ,;\t\n"') or line.lstrip('"').startswith("sep=")  # Excel's hint


def _find_layout(path: Path, config: DataConfig) -> _Layout:
    lines = list(islice(io.StringIO(next(read_whole_lines(path, config), "")), SAMPLE_LINES))
    filled = [number for number, line in enumerate(lines) if not _is_blank(line)]
    if not filled:
        return _Layout(",", [], len(lines))
    delimiters = ",;\t|" if kind_of(path) == ".csv" else "\t,;|"
    with _field_size_limit(2**31 - 1):
        if not config.header:
            start = filled[0]
            delimiter = _steadiest_delimiter(lines[start:], delimiters, at_least=0.9)
            width = max(map(len, _split(lines[start:], delimiter)))
            return _Layout(delimiter, [str(column + 1) for column in range(width)], start)
        expected = expected_names(config)
        start, delimiter = _find_header(lines, filled[:MAX_TITLE_LINES], delimiters, expected)
        # A spreadsheet's header may have a line break within a quoted name.
        ends = range(start + 1, start + MAX_TITLE_LINES)
        end = next((n for n in ends if "".join(lines[start:n]).count('"') % 2 == 0), start + 1)
        names, *rows_below = _split(lines[start:end], delimiter)
    keys = [folded(name) for name in names]
    wanted = (config.text_field, config.prompt_field, config.response_field)
    if twice := [name for name in wanted if keys.count(folded(name)) > 1]:
        raise UserError(f"{path}:{start + 1}: two columns are named '{twice[0]}'. Rename one.")
    return _Layout(delimiter, names, start + 1 if rows_below else end)


def _find_header(
    lines: list[str], candidates: list[int], delimiters: str, expected: frozenset[str]
) -> tuple[int, str]:
    """The header's index and delimiter. Only titles may stand above it: lines of fewer cells."""
    for position, number in enumerate(candidates):
        stands_apart = position == 0 or _is_blank(lines[number - 1])
        for delimiter in (*delimiters, ONE_COLUMN):
            *above, names = (_split([lines[n]], delimiter)[0] for n in candidates[: position + 1])
            widest_above = max((sum(map(bool, cells)) for cells in above), default=0)
            is_table = len(names) > 1 or (delimiter == ONE_COLUMN and stands_apart)
            known = expected & set(map(folded, names))
            # One known word may also be data, so then the lines above must have fewer cells.
            is_all_known = stands_apart and position <= 3 and len(known) == len(names)
            if is_table and known and (widest_above < len(names) or is_all_known):
                return number, delimiter
    return _find_unusual_header(lines, candidates, delimiters)


def _find_unusual_header(
    lines: list[str], candidates: list[int], delimiters: str
) -> tuple[int, str]:
    """Without a known name, a title must be a comment, or be set off by blank lines or cells."""
    first, *later = [n for n in candidates if not lines[n].startswith(("# ", "```"))] or candidates
    for number in later[:2]:
        delimiter = _steadiest_delimiter(lines[number:], delimiters, at_least=0)
        title, names = (_split([lines[n]], delimiter)[0] for n in (first, number))
        is_set_off = _is_blank(lines[number - 1]) or not title[-1]
        is_narrower = sum(map(bool, title)) < sum(map(bool, names))
        is_phrase_above_word = " " in title[0] and " " not in "".join(names)
        if is_set_off and (is_narrower or is_phrase_above_word) and not reads_as_data(names):
            return number, delimiter
    return first, _steadiest_delimiter(lines[first:], delimiters, at_least=0)


def reads_as_data(cells: list[str]) -> bool:
    """Names of columns are short, and are neither sentences nor numbers, except pandas' 0, 1, 2."""
    if cells == [str(number) for number in range(len(cells))]:
        return False
    return any(re.search(r".{40}|(\s\w+|\w{3})[.!?。！？]$|^[\d\W]*\d$", cell) for cell in cells)


def _steadiest_delimiter(lines: list[str], delimiters: str, at_least: float) -> str:
    """The one under which the largest share of rows has as many cells as the first."""
    shares = {}
    for delimiter in delimiters:
        widths = [len(cells) for cells in _split(lines, delimiter)]
        if widths[0] > 1 and (share := widths.count(widths[0]) / len(widths)) >= at_least:
            shares[delimiter] = share
    return max(shares, key=shares.__getitem__, default=ONE_COLUMN)
