"""Parquet files as rows."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from mingpt.config import DataConfig
from mingpt.data.readers.rows import Rows
from mingpt.data.readers.text import PIECE_SIZE, RowTooLong, row_limit
from mingpt.errors import UserError


def read_parquet(path: Path, config: DataConfig) -> Iterator[Rows]:
    from pyarrow import ArrowException, parquet

    def column(batch: Any, first: int, name: str) -> list[Any]:
        values = batch.column(batch.schema.names.index(name)).to_pylist()
        if batch.nbytes > row_limit(config):
            for number, value in enumerate(values, first):
                if len(str(value)) > row_limit(config):
                    raise RowTooLong(f"{path}:row {number}")
        return values

    try:
        with parquet.ParquetFile(path, buffer_size=PIECE_SIZE, pre_buffer=False) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            row_bytes = sum(g.total_byte_size for g in groups) // max(1, file.metadata.num_rows)
            batch_size = min(max(16, PIECE_SIZE // max(1, row_bytes)), 4096)
            first = 1
            for batch in file.iter_batches(batch_size, use_threads=False):
                numbers = range(first, first + len(batch))
                yield Rows(path, batch.schema.names, partial(column, batch, first), numbers, "row ")
                first += len(batch)
    except (ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
