"""The arguments and the output that commands share."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

import mingpt
from mingpt.errors import UserError
from mingpt.support.terminal import is_first_rank, printable

if TYPE_CHECKING:
    from mingpt.inference.language_model import LanguageModel

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Device = Annotated[str, Option(help="auto, cpu, mps, cuda or cuda:N.")]
Precision = Annotated[
    str, Option(help="Of the linear layers' weights: float32 (auto), bfloat16, float16 or int8.")
]
Model = Annotated[
    str | None,
    Argument(
        help="A checkpoint, runs/NAME or one run in it, a Hugging Face id or folder, or "
        "nanoGPT's ckpt.pt. Default: the newest run."
    ),
]
TrustedConfig = Annotated[
    str | None, Option("--config", help="The config that names this model's own classes.")
]
Ablate = Annotated[
    list[str] | None,
    Option(
        metavar="BLOCK.PART",
        help="Zero a head, as in 9.6, or a sublayer: 9.mlp, 9.attn or 9.conv. Repeatable.",
    ),
]
PromptFile = Annotated[Path | None, Option(help="A UTF-8 file that holds one prompt.")]


def words(first: str, meaning: str) -> Any:
    return Argument(
        metavar=f"{first} KEY=VALUE",
        help=f"{meaning} Then overrides, such as trainer.max_iters=500.",
    )


def split_words(given: Sequence[str] | None) -> tuple[str | None, list[str]]:
    """The first word, unless it is an override, and the overrides."""
    if given and ("=" not in given[0] or os.path.exists(given[0])) and given[0][:2] != "--":
        return given[0], list(given[1:])
    return None, list(given or [])


def open_model(
    context: Context, model: str | None, device: str, precision: str, config: str | None
) -> "LanguageModel":
    """The parts that `--ablate` names stay zeroed until the command ends."""
    lm = mingpt.load(model, device, precision, config)
    if parts := context.params["ablate"]:
        context.with_resource(lm.ablate(*parts))
    return lm


def read_prompt(path: Path, lm: "LanguageModel") -> str:
    """The final newline that editors add is text only to a model of running text."""
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    return text if lm.config.data.format == "text" else text.rstrip("\n")


def enable_line_editing() -> None:
    """Give `input` editing and history, where Python has them."""
    with suppress(ImportError):
        import_module("readline")


def report(result: Any, text: str, as_json: bool) -> None:
    if is_first_rank():
        # JSON has no NaN or infinity, so they become null.
        finite = json.loads(json.dumps(result), parse_constant=lambda name: None)
        print(json.dumps(finite) if as_json else printable(text), flush=True)
