"""One file becomes text or rows. Each reader holds only a piece of the file in memory."""

from mingpt.data.readers.csv_rows import read_csv
from mingpt.data.readers.json_rows import read_json
from mingpt.data.readers.parquet_rows import read_parquet

# By the suffix that `kind_of` gives. Any other file is plain text.
TABLE_READERS = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": read_parquet,
}
