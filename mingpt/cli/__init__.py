"""The `mingpt` command: arguments, output and exit codes. Commands import torch when they run."""

import gc
import io
import os
import sys
from typing import Annotated

import typer

from mingpt.cli import (
    chat_command,
    compare_commands,
    data_commands,
    debug_commands,
    model_commands,
    run_commands,
)
from mingpt.errors import MingptError
from mingpt.support.quota import fit_threads_to_quota
from mingpt.support.terminal import note, printable

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# Overrides may be typed as --key=value, so these commands take options that they do not know.
for command in (
    run_commands.train,
    run_commands.resume,
    compare_commands.sweep,
    data_commands.prepare,
    data_commands.new,
):
    app.command(context_settings={"ignore_unknown_options": True})(command)
app.command()(compare_commands.runs)
app.command()(model_commands.sample)
app.command()(chat_command.chat)
app.command("eval")(model_commands.evaluate)
app.command()(model_commands.export)
app.command(context_settings={"ignore_unknown_options": True})(debug_commands.trace)
app.command(context_settings={"ignore_unknown_options": True})(debug_commands.check)
app.command()(debug_commands.explain)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"mingpt {version('mingpt')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train, watch and understand a GPT."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    fit_threads_to_quota()
    # Importing torch makes a million objects, none of them garbage. Seldom looking saves 0.3 s.
    gc.set_threshold(100_000)
    try:
        exit_code = _run()
    finally:
        gc.freeze()
    if exit_code == 0 and "RANK" in os.environ:
        from mingpt.hardware.process_group import disconnect

        disconnect()
    sys.exit(exit_code)


def _run() -> int | str:
    """Run the command, and return its exit code."""
    try:
        # On Windows, typer would put file names in place of `--prompt "*"` or a quoted glob.
        app(prog_name="mingpt", windows_expand_args=False)
    except SystemExit as stop:
        return stop.code or 0
    except (MingptError, OSError) as error:
        exit_code = getattr(error, "exit_code", 1)
        if "RANK" in os.environ and exit_code != 0:  # the fault may be this rank's alone
            print(printable(f"rank {os.environ['RANK']}: {error}"), file=sys.stderr)
        else:
            note(str(error))
        return exit_code
    return 0
