"""Finding the files of `data.source`, and telling which of them hold text."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mingpt.config import DataConfig
from mingpt.config.data import as_list
from mingpt.config.presets import DATASET_NAMES, PYTHON_REFERENCE
from mingpt.data.download import DATASETS, fetch
from mingpt.data.readers import TABLE_READERS
from mingpt.data.readers.text import encoding_of, kind_of, open_bytes
from mingpt.errors import UserError, did_you_mean
from mingpt.support.files import cache_folder, digest, write_text
from mingpt.support.terminal import note

# What to do about files that hold text in a form that we do not read.
CONVERSIONS = {
    **dict.fromkeys((".pdf", ".doc", ".docx", ".odt", ".rtf", ".epub"), "Save it as plain text."),
    **dict.fromkeys((".xls", ".xlsx", ".ods"), "Save it as CSV UTF-8."),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar", ".zst"), "Unpack it first."),
}
PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg")


@dataclass(frozen=True)
class SourceFile:
    path: Path
    is_named: bool  # by the user. One that a folder or a glob led to may be passed over.


@dataclass(frozen=True)
class Sources:
    files: list[SourceFile]
    val_files: list[SourceFile]  # if there are any, `files` is all for training
    not_text: list[Path]

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in (*self.files, *self.val_files)]

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    @property
    def holds_tokens(self) -> bool:
        return any(path.suffix == ".bin" for path in self.paths)


def find_sources(config: DataConfig) -> Sources:
    if config.source is None:
        raise UserError("There is no data: set data.source to a file, a folder or a dataset name.")
    files, val_files = (_find_all(as_list(names)) for names in (config.source, config.val_source))
    paths = [file.path for file in (*files, *val_files)]
    token_files = [path for path in paths if path.suffix == ".bin"]
    is_nanogpts = token_files == paths or any(p.stem in ("train", "val") for p in token_files)
    if is_nanogpts or config.version == 1:
        return Sources(files, val_files, [])

    # A validation file that lies in the training folder must not be trained on.
    held_out = {file.path.resolve() for file in val_files}
    if held_out:
        files = [f for f in files if f.is_named or f.path.resolve() not in held_out] or files
    not_text = [file for file in (*files, *val_files) if not _is_text(file, config.encoding)]
    passed_over = set(not_text)
    sides = [[file for file in side if file not in passed_over] for side in (files, val_files)]
    refused = [file for file in not_text if file.is_named]
    if refused or not sides[0] or (val_files and not sides[1]):
        path = (refused or (val_files if sides[0] else files))[0].path
        raise UserError(f"{path} is not a text file. {CONVERSIONS.get(kind_of(path), '')}".strip())
    return Sources(sides[0], sides[1], [file.path for file in not_text])


def name_some(paths: Sequence[Path]) -> str:
    more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
    return ", ".join(path.name for path in paths[:3]) + more


def _is_text(file: SourceFile, encoding: str) -> bool:
    """What claims to be text counts as text, so that a wrong encoding is reported, not hidden."""
    kind = kind_of(file.path)
    if kind == ".txt" or kind in TABLE_READERS:
        return True
    if kind in CONVERSIONS or kind == ".bin":
        return False
    if file.is_named:
        return True
    if file.path.name.lower() == "desktop.ini":  # Windows hides it, though not by a dot
        return False
    with open_bytes(file.path) as opened:
        start = opened.read(4096)
    is_wide = b"\0" in "a".encode(encoding_of(start, encoding))  # UTF-16 and UTF-32
    return kind not in PICTURES and (is_wide or min(start, default=32) > 6)  # no control bytes


def _find_all(sources: list[str]) -> list[SourceFile]:
    """In the order of the list. A file that two sources lead to counts once."""
    found: dict[str, SourceFile] = {}
    for source in sources:
        for file in _find(source):
            found.setdefault(os.path.abspath(file.path), file)
    return list(found.values())


def _find(source: str) -> list[SourceFile]:
    """The files of a dataset name, a file, a folder (without its hidden files) or a glob."""
    if source in DATASET_NAMES and os.path.exists(source):
        note(f"'{source}' is the built-in dataset. For your own of that name, write ./{source}")
    if source in DATASETS:
        return [SourceFile(fetch(DATASETS[source]), is_named=True)]
    if source == PYTHON_REFERENCE:
        return [SourceFile(_python_reference(), is_named=True)]
    if os.path.isfile(source):
        return [SourceFile(Path(source), is_named=True)]
    pattern = os.path.join(glob.escape(source), "**") if os.path.isdir(source) else source
    paths = sorted(Path(f) for f in glob.glob(pattern, recursive=True) if os.path.isfile(f))
    if not paths:
        neighbours = glob.glob("*", root_dir=os.path.dirname(source) or None)
        hint = did_you_mean(os.path.basename(source), [*DATASET_NAMES, *neighbours])
        raise UserError(f"There is no data at {source}.{hint}")
    return [SourceFile(path, is_named=False) for path in paths]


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
