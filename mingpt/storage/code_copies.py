"""The copies of the user's code that a run keeps, and when one of them may be run."""

from contextlib import suppress
from pathlib import Path

from mingpt.config import Component, Config, usercode
from mingpt.config.source_files import ORIGIN_FILE, Source
from mingpt.errors import UserError
from mingpt.support.files import cache_folder, digest, replacing, write_text
from mingpt.support.terminal import note, quote

CODE = "code"


def stored_path(path: str) -> str:
    """Where a run keeps 'file.py:Name', from its own folder. The path holds a hash of the code."""
    source = usercode.source_of(path)
    name = path.rpartition(":")[2]
    return f"{CODE}/{source.label}/{source.entry.name}:{name}" if source else path


def as_stored(config: Config) -> Config:
    return usercode.map_paths(config, stored_path)


def write_copies(config: Config, folder: Path) -> None:
    def copy(path: str) -> str:
        if source := usercode.source_of(path):
            for name, content in (source.files | {ORIGIN_FILE: bytes(source.origin)}).items():
                target = folder / CODE / source.label / name
                if not target.exists() or target.read_bytes() != content:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with replacing(target) as partial:
                        partial.write_bytes(content)
        return path

    usercode.map_paths(config, copy)
    for component in filter(None, (getattr(config.model, key) for key in usercode.MODEL_KEYS)):
        with suppress(OSError):  # without it, the user is only asked for `--config RUN`
            _receipt(component).parent.mkdir(parents=True, exist_ok=True)
            write_text(_receipt(component), "")


def _receipt(component: Component) -> Path:
    """This file, outside any run, says that this user has trained with exactly this code."""
    source = usercode.source_of(component.path)
    name = digest(stored_path(component.path), component.args, source and str(source.origin))
    return cache_folder() / "trained-code" / name


def note_edited_originals(config: Config) -> None:
    """A run goes on with its copies. Say so if the files that they came from have changed."""
    edited: dict[Path, None] = {}

    def compare(path: str) -> str:
        if (copy := usercode.source_of(path)) and (
            original := copy.origin / copy.entry.name
        ).is_file():
            edited.update({original: None} if Source.read(original).label != copy.label else {})
        return path

    usercode.map_paths(config, compare)
    for original in edited:
        note(
            f"{original} has changed, and the run goes on with its own copy. To take the new code, "
            f"name it in its key, as in {quote(f'model.class.path={original.name}:Name')}"
        )


def with_trusted_code(stored: Config, trusted: Config | None, folder: Path) -> Config:
    """A checkpoint's config, in which all code is what the user has named in `trusted`.

    Anyone can write a checkpoint, so the code that it names is never run on its word alone.
    """
    for key in usercode.MODEL_KEYS:
        if own := getattr(stored.model, key):
            chosen = _as_trained(own, getattr(trusted.model, key), folder) if trusted else None
            if not chosen:
                has_copy = (folder / CODE).is_dir()
                raise UserError(
                    f"This model is built with {own.path.rpartition(':')[2]}, and a checkpoint "
                    "never runs code. If you trust that code, name the config that defines it: "
                    f"--config {quote(folder.as_posix()) if has_copy else 'CONFIG'}"
                )
            stored = stored.with_values("model", **{key: chosen})
    optimizer = (trusted or Config()).optimizer
    if stored.optimizer.class_:
        stored = stored.with_values("optimizer", class_=optimizer.class_)
    if stored.optimizer.has_own_schedule:
        stored = stored.with_values("optimizer", schedule=optimizer.schedule)
    return stored


def _as_trained(stored: Component, named: Component | None, folder: Path) -> Component | None:
    """The code that the weights were trained with if that may run, and else the named code."""
    if not stored.path.startswith(f"{CODE}/"):  # an installed class, or a run without copies
        return named
    with suppress(UserError):  # a file may be gone
        if named and (stored_path(named.path), named.args) == (stored.path, stored.args):
            return named
    copy = stored.model_copy(update={"path": f"{folder.absolute()}/{stored.path}"})
    names_this_run = named and Path(named.path).resolve().is_relative_to((folder / CODE).resolve())
    with suppress(UserError):
        if stored_path(copy.path) == stored.path and (names_this_run or _receipt(copy).exists()):
            note(f"The code has changed since. These weights run on their own copy, {stored.path}")
            return copy
    if named:
        note(
            f"{named.path} is not the code that these weights were trained with, so results may "
            "differ. Their run's folder has a copy of that code, which `--config RUN` chooses."
        )
    return named
