"""`data.version: 1`: how mingpt 0.1 read and split data, which its stored runs depend on."""

from collections.abc import Iterator, Sequence

from mingpt.data.columns import PairColumns, text_column
from mingpt.data.examples import Document, Example, Reader
from mingpt.data.readers.rows import Rows
from mingpt.data.sources import SourceFile
from mingpt.data.splits import Chunk, Splitter, divide
from mingpt.data.tokenizers import BOUNDARY, safe_chunks


def _texts(rows: Rows, field: str) -> list[str]:
    """NaN was the text 'nan', not a missing value."""
    values = zip(rows.values(field), rows.texts(field), strict=True)
    return [str(value) if isinstance(value, float) else text for value, text in values]


class Version1Reader(Reader):
    def _row_texts(self, rows: Rows, first_rows: Rows) -> list[str]:
        """Any number of rows could be empty, and white space alone was a document."""
        texts = _texts(rows, text_column(first_rows, self.config))
        return [text for text in rows.without_skipped(texts) if text]

    def _items(self, texts: list[str]) -> list[Example]:
        """A boundary that the text spelled stayed in its item."""
        return [(item, ("", item + BOUNDARY)) for text in texts if (item := text.strip())]

    def _pairs(self, rows: Rows, first_rows: Rows) -> list[Example]:
        """The template had one field, and its text took part in the split."""
        columns = PairColumns.find(first_rows, self.config)
        prompts = self.config.pair_template().fill({"prompt": _texts(rows, columns.prompt)})
        responses = _texts(rows, columns.response)
        rows.skip(f"'{columns.response}' is empty", (not text.strip() for text in responses))
        pairs = zip(prompts, responses, strict=True)
        return rows.without_skipped([(p + r, (p, r + BOUNDARY)) for p, r in pairs])


class Version1Splitter(Splitter):
    reader_class = Version1Reader

    def text_chunks(self, reader: Reader) -> Iterator[Chunk]:
        """All documents were one text, of which the tail was held out."""
        files, val_files = self.sources.files, self.sources.val_files
        length = sum(map(len, _joined(self.new_reader(), files)))
        train_length = length if val_files else int(length * (1 - self.config.val_fraction))
        for side, text in divide(Document(length, _joined(reader, files)), train_length):
            yield Chunk(side, [[text]])
        yield from (Chunk("val", [[text]]) for text in safe_chunks(_joined(reader, val_files)))


def _joined(reader: Reader, files: Sequence[SourceFile]) -> Iterator[str]:
    for index, document in enumerate(reader.documents(files)):
        if index:
            yield BOUNDARY
        yield from document.pieces
