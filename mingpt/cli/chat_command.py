"""`mingpt chat`: a line in, an answer out."""

import sys
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

from typer import Context, Exit, Option

import mingpt
from mingpt.cli import common
from mingpt.cli import sampling_options as sampling
from mingpt.errors import UserError
from mingpt.support.terminal import note, printable

if TYPE_CHECKING:
    from mingpt.inference.conversation import Conversation


def chat(
    context: Context,
    model: common.Model = None,
    system: Annotated[str | None, Option(help="The system turn, in place of the model's.")] = None,
    max_new_tokens: sampling.MaxNewTokens = None,
    temperature: sampling.Temperature = None,
    top_k: sampling.TopK = None,
    top_p: sampling.TopP = None,
    min_p: sampling.MinP = None,
    repetition_penalty: sampling.RepetitionPenalty = None,
    stop: sampling.Stop = None,
    seed: sampling.Seed = None,
    cache: sampling.Cache = None,
    device: common.Device = "auto",
    precision: common.Precision = "auto",
    config: common.TrustedConfig = None,
    as_json: common.Json = False,
) -> None:
    """Talk with a model. Each line that you type, or pipe in, is one turn."""
    from mingpt.inference.conversation import Conversation

    lm = mingpt.load(model, device, precision, config)
    conversation = Conversation(lm, system, **sampling.given_in(context))
    if lm.config.data.format == "pairs":
        note("This model was trained on pairs, so it answers each message by itself.")
    if is_typed := sys.stdin.isatty():
        note("Type a message and Enter. Ctrl-C stops an answer, and Ctrl-D ends.")
        common.enable_line_editing()
    has_failed = False
    while True:
        try:
            line = input("> " if is_typed and sys.stdout.isatty() else "")
            if message := line.removeprefix("\ufeff").strip():
                _answer(conversation, message, as_json)
        except EOFError:
            raise Exit(2 if has_failed and not is_typed else 0) from None
        except KeyboardInterrupt:
            if not is_typed:
                raise
            note("\nCtrl-D ends.")
        except UnicodeDecodeError as error:
            raise UserError(f"The input is not {error.encoding} text. Save it as UTF-8.") from error
        except UserError as error:
            has_failed = True
            note(str(error))


def _answer(conversation: "Conversation", message: str, as_json: bool) -> None:
    try:
        with closing(conversation.reply(message)) as pieces:
            for piece in pieces:
                print("" if as_json else printable(piece), end="", flush=True)
    except KeyboardInterrupt:
        pass  # the answer so far stands as the assistant's turn
    answer = conversation.answer
    common.report({"prompt": message, "text": answer.text, "ids": answer.ids}, "", as_json)
    if answer.is_cut:
        limit = conversation.options.max_new_tokens
        note(f"That was cut at the limit of {limit} tokens. --max-new-tokens raises it.")
