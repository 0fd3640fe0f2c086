"""Commands that use a trained model."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from mingpt.cli import common
from mingpt.cli import sampling_options as sampling
from mingpt.cli.common import Json, report
from mingpt.errors import UserError
from mingpt.support.terminal import note, printable

if TYPE_CHECKING:
    from mingpt.inference.language_model import LanguageModel

MAX_WRONG_ANSWERS, MAX_ANSWER_CHARACTERS = 20, 300  # that are shown. --json has them all, whole.


def sample(
    context: Context,
    model: common.Model = None,
    prompt: Annotated[list[str] | None, Option(help="The text to continue. Repeatable.")] = None,
    prompt_file: common.PromptFile = None,
    num_samples: sampling.NumSamples = None,
    max_new_tokens: sampling.MaxNewTokens = None,
    temperature: sampling.Temperature = None,
    top_k: sampling.TopK = None,
    top_p: sampling.TopP = None,
    min_p: sampling.MinP = None,
    repetition_penalty: sampling.RepetitionPenalty = None,
    stop: sampling.Stop = None,
    seed: sampling.Seed = None,
    cache: sampling.Cache = None,
    context_stride: sampling.ContextStride = None,
    interactive: Annotated[bool, Option("--interactive", help="Ask for prompts in turn.")] = False,
    ablate: common.Ablate = None,
    device: common.Device = "auto",
    precision: common.Precision = "auto",
    config: common.TrustedConfig = None,
    as_json: Json = False,
) -> None:
    """Write text. Options that are left out come from the model's own config."""
    options = sampling.given_in(context)
    lm = common.open_model(context, model, device, precision, config)
    prompts = [*(prompt or []), *([common.read_prompt(prompt_file, lm)] if prompt_file else [])]
    defaults = lm.options(**options)
    if lm.tokenizer.chat_template and lm.config.data.format == "text":
        note("This continues the prompt as it stands. `mingpt chat` asks it as a question.")
    if prompts or not interactive:
        _write(lm, prompts or [defaults.prompt], options, as_json)
    if interactive:
        note("Type a prompt and Enter. Ctrl-D ends.")
        common.enable_line_editing()
    while interactive:
        try:
            _write(lm, [input("> " if sys.stdout.isatty() else "")], options, as_json)
        except EOFError:
            return
        except UserError as error:
            note(str(error))


def _write(lm: "LanguageModel", prompts: list[str], options: dict[str, Any], as_json: bool) -> None:
    from mingpt.inference.detokenizer import Sample

    data_format = lm.config.data.format
    settings = lm.options(**options)
    is_single = len(prompts) == settings.num_samples == 1
    if is_single and data_format != "lines" and sys.stdout.isatty() and not as_json:
        samples = [Sample(prompts[0])]
        lm.prompt_ids(prompts[0])  # refuse unknown characters before anything is shown
        print(printable(lm.show(samples[0])), end="", flush=True)
        for piece in lm.write(samples, settings):
            print(printable(piece), end="", flush=True)
        print()
    else:
        samples = lm.sample(prompts, **options)
        separator = "\n" if data_format == "lines" else "\n\n---\n\n"
        results = [{"prompt": s.prompt, "text": s.text, "ids": s.ids} for s in samples]
        report(results, separator.join(map(lm.show, samples)), as_json)
    # Running text has no end of its own, so there the limit is the usual way to stop.
    if data_format != "text" and (cut := sum(sample.is_cut for sample in samples)):
        note(
            f"{cut} of {len(samples)} were cut at the limit of {settings.max_new_tokens} tokens. "
            "--max-new-tokens raises it."
        )
    if (new := lm.count_new(samples)) is not None:
        note(f"{new} of {len(samples)} are new: the data does not hold them.")


def evaluate(
    context: Context,
    model: common.Model = None,
    data: Annotated[str | None, Option(help="Score all of this file, folder or glob.")] = None,
    block_size: Annotated[int | None, Option(help="Score in windows of this length.")] = None,
    encoding: Annotated[str | None, Option(help="That of --data, if not UTF-8.")] = None,
    config: Annotated[
        str | None, Option(help="Score this config's validation split, and trust its classes.")
    ] = None,
    answers: Annotated[
        bool, Option("--answers", help="For pairs and chats: exact match, and the wrong answers.")
    ] = False,
    ablate: common.Ablate = None,
    device: common.Device = "auto",
    precision: common.Precision = "auto",
    as_json: Json = False,
) -> None:
    """The loss over the whole validation split, or over a whole file."""
    from mingpt import evaluation

    lm = common.open_model(context, model, device, precision, config)
    score = evaluation.evaluate(lm, data, block_size, config, encoding, answers)
    result = {key: getattr(score, key) for key in ("loss", "perplexity", "bits_per_byte", "tokens")}
    text = "loss {loss:.4f}  perplexity {perplexity:.2f}  bits per byte {bits_per_byte:.4f}"
    text = text.format(**result) + f"  over {score.tokens:,} tokens"
    if answers:
        wrong = [asdict(answer) for answer in score.answers if not answer.is_right]
        count = len(score.answers)
        result |= {"exact_match": score.exact_match, "answers": count, "wrong": wrong}
        match = f"exact match {score.exact_match:.1%}: {count - len(wrong):,} of {count:,} answers"
        text = f"{_listed(wrong)}{text}\n{match}"
    report(result, text, as_json)


def _listed(wrong: list[dict[str, str]]) -> str:
    text = ""
    for answer in wrong[:MAX_WRONG_ANSWERS]:
        for key, value in answer.items():
            shown = value[:MAX_ANSWER_CHARACTERS] + " …" * (len(value) > MAX_ANSWER_CHARACTERS)
            text += f"{key:10}" + shown.replace("\n", "\n" + " " * 10) + "\n"
        text += "\n"
    more = len(wrong) - MAX_WRONG_ANSWERS
    return text + f"{more:,} more are wrong. --json lists them all.\n\n" * (more > 0)


def export(
    model: Annotated[str, Argument(help="Any model of arch gpt2, llama or hybrid, or imported.")],
    target: Annotated[
        Path, Argument(metavar="DIR_OR_FILE", help="A new or empty folder, or a new FILE.gguf.")
    ],
    precision: Annotated[
        str, Option(help="float32 is exact. Or float16; int8 for GGUF; bfloat16 for a folder.")
    ] = "float32",
    as_json: Json = False,
) -> None:
    """Write a folder for Hugging Face's transformers, or a GGUF file for llama.cpp and Ollama."""
    from mingpt.hub import exporting
    from mingpt.inference.loading import read_model

    exporting.export(read_model(model), target, precision)
    result = {"folder" if target.is_dir() else "file": str(target)}
    report(result, f"Exported to {target}", as_json)
