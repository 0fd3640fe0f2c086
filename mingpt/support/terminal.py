"""Notes and progress bars on stderr, and users' text made safe to show."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_CONTROL_CHARACTERS = {
    code: chr(code).encode("unicode_escape").decode()
    for code in (*range(0x20), *range(0x7F, 0xA0), *range(0xD800, 0xE000))
    if chr(code) not in "\n\t"
}
SECONDS_BETWEEN_PLAIN_LINES = 10


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey or fail on, such as ESC."""
    return text.translate(_CONTROL_CHARACTERS)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def note(message: str) -> None:
    """Tell the user something that is not a result. Of several ranks, the first one speaks."""
    if is_first_rank():
        with suppress(OSError):  # a closed pipe or terminal must not end a run before it is saved
            print(printable(message), file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def scaled(amount: float, unit: str = "") -> str:
    """1234567 becomes '1.23M', or '1.23 MB' with the unit 'B'."""
    power = sum(amount >= 999.5 * 1000**exponent for exponent in range(6))
    prefix = " kMGTPE"[power].strip()
    return f"{amount / 1000**power:.3g}{' ' if unit else ''}{prefix}{unit}"


def align(lines: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Columns of plain text, in which wide characters take their two cells."""
    from rich.cells import cell_len

    widths = [max(cell_len(cell) for cell in column) for column in zip(*lines, strict=True)]

    def pad(cell: str, column: int) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return gap + cell if column in right else cell + gap

    return "\n".join("  ".join(pad(c, i) for i, c in enumerate(line)).rstrip() for line in lines)


def quote(word: str) -> str:
    """One word of a command that the user can paste."""
    return subprocess.list2cmdline([word]) if os.name == "nt" else shlex.quote(word)


def command_prefix() -> str:
    """What to type before `mingpt`: nothing, or the folder of a .venv that is not activated."""
    scripts = Path(sysconfig.get_path("scripts"))
    if shutil.which("mingpt") or not shutil.which("mingpt", path=scripts):
        return ""
    is_near = scripts.is_relative_to(Path.cwd())
    return quote((scripts.relative_to(Path.cwd()) if is_near else scripts).as_posix()) + "/"


@contextmanager
def progress_bar(title: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a bar, or prints a line now and then if stderr is piped."""
    if sys.stderr.isatty() and is_first_rank():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(title, total=total)
            yield lambda amount: bar.advance(task, amount)
        return

    done, last_line = 0.0, time.monotonic()

    def advance(amount: float) -> None:
        nonlocal done, last_line
        done += amount
        if time.monotonic() - last_line > SECONDS_BETWEEN_PLAIN_LINES:
            last_line = time.monotonic()
            note(f"{title}: {min(done / total, 1):.0%}")

    yield advance
