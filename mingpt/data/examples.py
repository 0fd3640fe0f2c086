"""Source files become documents or examples, with a count of what had to be left out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mingpt.config import DataConfig
from mingpt.config.template import Template
from mingpt.data import chat, framing
from mingpt.data.chat_template import BadConversation
from mingpt.data.columns import MissingField, PairColumns, messages_of, text_column
from mingpt.data.readers import TABLE_READERS, table_kind
from mingpt.data.readers.rows import Rows
from mingpt.data.readers.text import pieces_in_nfc, read_pieces, read_whole_lines
from mingpt.data.sources import SourceFile
from mingpt.data.tokenizers import BOUNDARY, Tokenizer, to_nfc
from mingpt.errors import UserError

MAX_HELD_CHARACTERS = 2**22  # a longer text file is read twice: first to find its length

# Text that the model is given, then text that it must write, and so on by turns. What it writes
# ends with the boundary. A list's item is ("", "emma<|endoftext|>").
Segments = Sequence[str]
# The content of an example, which decides its side of the split, and its segments.
Example = tuple[str, Segments]


class NotATable(UserError):
    def __init__(self, path: Path, config: DataConfig) -> None:
        kinds = "pairs" if config.format == "pairs" else "conversations"
        super().__init__(f"{path}: {kinds} come in one of {', '.join(TABLE_READERS)}.")


class Document(NamedTuple):
    length: int
    pieces: Iterable[str]


@dataclass
class Tally:
    """What one pass over the files met."""

    examples: int = 0  # or documents
    skipped: int = 0
    first_skipped: tuple[Path, str] | None = None  # the file, and the place in it with the reason
    passed_over: list[Path] = field(default_factory=list)  # files without the fields we need
    unused_fields: set[str] = field(default_factory=set)  # that seem to belong to the prompt


class Reader:
    """One pass over files. Rows that lack a value are skipped, and counted in `tally`."""

    def __init__(self, config: DataConfig, nfc: bool, tokenizer: Tokenizer | None = None) -> None:
        self.config, self.nfc = config, nfc
        self.tokenizer = tokenizer  # a trained model's, which may bring a chat template
        self.tally = Tally()
        self.absent_fields: dict[str, MissingField | None] = {}  # of the template; None once seen

    def documents(self, files: Sequence[SourceFile]) -> Iterator[Document]:
        """Each text file, and each row of a table."""
        for batch in self._batches(files, self._file_as_document, self._rows_as_documents):
            yield from batch

    def examples(self, files: Sequence[SourceFile]) -> Iterator[list[Example]]:
        """The lines, pairs or conversations, in batches."""
        if self.config.format == "lines":
            yield from self._batches(files, self._lines_as_items, self._rows_as_items)
        else:
            convert = self._pairs if self.config.format == "pairs" else self._conversations
            yield from self._batches(files, None, convert)
        if error := next(filter(None, self.absent_fields.values()), None):
            raise error

    def _batches(
        self,
        files: Sequence[SourceFile],
        from_text: Callable[[Path], Iterator[list[Any]]] | None,
        from_rows: Callable[[Rows, Rows], list[Any]],
    ) -> Iterator[list[Any]]:
        misfits: list[UserError] = []
        for file in files:
            try:
                if kind := table_kind(file.path, self.config):
                    batches = self._table(file, kind, from_rows)
                elif from_text:
                    batches = from_text(file.path)
                else:
                    raise NotATable(file.path, self.config)
                for batch in batches:
                    self.tally.examples += len(batch)
                    yield batch
            except (MissingField, NotATable) as error:
                if file.is_named:
                    raise
                misfits.append(error)
                self.tally.passed_over.append(file.path)
        if misfits and len(misfits) == len(files):
            raise min(misfits, key=lambda error: isinstance(error, NotATable))

    def _table(
        self, file: SourceFile, kind: str, convert: Callable[[Rows, Rows], list[Any]]
    ) -> Iterator[list[Any]]:
        """`convert` also gets the file's first rows, by which it chooses the columns."""
        path, first_rows, first_problem = file.path, None, ""
        count = skipped = 0
        for rows in TABLE_READERS[kind](path, self.config):
            first_rows = first_rows or rows
            yield convert(rows, first_rows)
            if rows.problems and not first_problem:
                index = min(rows.problems)
                first_problem = f"{rows.place(index)}: {rows.problems[index]}"
            count, skipped = count + len(rows), skipped + len(rows.problems)
        # In a folder with a file for each row, a bad file is one bad row.
        if 2 * skipped > count and (count > 1 or file.is_named):
            raise UserError(
                f"{skipped:,} of the {count:,} rows of {path} cannot be used. The first is "
                f"{path}:{first_problem}. Check data.format and the names of the fields."
            )
        self.tally.skipped += skipped
        if skipped and not self.tally.first_skipped:
            self.tally.first_skipped = path, first_problem

    def _normalised(self, texts: list[str]) -> list[str]:
        return list(map(to_nfc, texts)) if self.nfc and not "".join(texts).isascii() else texts

    def _row_texts(self, rows: Rows, first_rows: Rows) -> list[str]:
        texts = rows.texts(text_column(first_rows, self.config), required=True)
        return self._normalised(rows.without_skipped(texts))

    def _rows_as_documents(self, rows: Rows, first_rows: Rows) -> list[Document]:
        return [Document(len(text), (text,)) for text in self._row_texts(rows, first_rows)]

    def _file_as_document(self, path: Path) -> Iterator[list[Document]]:
        def read() -> Iterator[str]:
            pieces = read_pieces(path, self.config.encoding)
            return pieces_in_nfc(pieces) if self.nfc else pieces

        length, held = 0, []
        for piece in read():
            length += len(piece)
            held += [piece] if length <= MAX_HELD_CHARACTERS else []
        if length:
            yield [Document(length, held if length <= MAX_HELD_CHARACTERS else read())]

    def _rows_as_items(self, rows: Rows, first_rows: Rows) -> list[Example]:
        return self._items(self._row_texts(rows, first_rows))

    def _lines_as_items(self, path: Path) -> Iterator[list[Example]]:
        for piece in read_whole_lines(path, self.config):
            yield self._items((to_nfc(piece) if self.nfc else piece).split("\n"))

    def _items(self, texts: list[str]) -> list[Example]:
        """A boundary that the text spells ends an item, as the end of its line does."""
        items = map(str.strip, BOUNDARY.join(texts).split(BOUNDARY))
        return [(item, ("", item + BOUNDARY)) for item in items if item]

    def _pairs(self, rows: Rows, first_rows: Rows) -> list[Example]:
        columns = PairColumns.find(first_rows, self.config)
        prompts = self._normalised(columns.prompts(rows, self._template(rows, columns)))
        responses = self._normalised(rows.texts(columns.response, required=True))
        written = [response.removesuffix(BOUNDARY) + BOUNDARY for response in responses]
        # The template has no say in the split, so runs with different ones can be compared.
        parts = [self._normalised(rows.texts(name)) for name in columns.prompt_parts(rows)]
        contents = map("".join, zip(*parts, responses, strict=True))
        segments = zip(prompts, written, strict=True)
        return rows.without_skipped(list(zip(contents, segments, strict=True)))

    def _template(self, rows: Rows, columns: PairColumns) -> Template:
        if self.config.template is None:
            return Template(columns.default_template(rows))
        template = self.config.pair_template()
        used = {columns.prompt}
        for name in set(template.fields) - {template.prompt_field}:
            if found := rows.find([name]):
                used.add(found)
                self.absent_fields[name] = None
            else:  # a later row may still have it
                self.absent_fields.setdefault(name, MissingField(rows, name, "template"))
        self.tally.unused_fields |= set(columns.prompt_parts(rows)) - used
        return template

    def _conversations(self, rows: Rows, first_rows: Rows) -> list[Example]:
        examples: list[Example] = []
        for index, messages in enumerate(messages_of(rows, first_rows, self.config)):
            try:
                turns = chat.for_training(chat.read_turns(messages))
                content = "".join([turn.content for turn in turns])
                if self.nfc and not content.isascii():  # first, as it could complete a boundary
                    turns = [turn._replace(content=to_nfc(turn.content)) for turn in turns]
                    content = to_nfc(content)
                segments = framing.training_segments(turns, self.config, self.tokenizer)
            except BadConversation as error:
                rows.problems.setdefault(index, str(error))
            if index not in rows.problems:
                examples.append((content, self._normalised(segments)))
        return examples
