"""Commands that use a trained model."""

import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

import mingpt
from mingpt.cli import common
from mingpt.cli.common import Json, report
from mingpt.config import SampleConfig
from mingpt.errors import UserError
from mingpt.support.terminal import note, printable

if TYPE_CHECKING:
    from mingpt.inference.language_model import LanguageModel

SAMPLING_KEYS = SampleConfig.model_fields.keys() - {"prompt"}


def _option(key: str, *flags: str) -> Any:
    """An option that means what the same key of a config's `sample` section does."""
    meaning = str(SampleConfig.model_fields[key].description)
    return Option(*flags, help=meaning.replace("Null:", "Default:").replace("`", ""))


def sample(
    context: Context,
    model: common.Model = None,
    prompt: Annotated[list[str] | None, Option(help="The text to continue. Repeatable.")] = None,
    prompt_file: common.PromptFile = None,
    num_samples: Annotated[int | None, _option("num_samples", "-n", "--num-samples")] = None,
    max_new_tokens: Annotated[int | None, _option("max_new_tokens")] = None,
    temperature: Annotated[float | None, _option("temperature")] = None,
    top_k: Annotated[int | None, _option("top_k")] = None,
    top_p: Annotated[float | None, _option("top_p")] = None,
    min_p: Annotated[float | None, _option("min_p")] = None,
    repetition_penalty: Annotated[float | None, _option("repetition_penalty")] = None,
    stop: Annotated[list[str] | None, _option("stop")] = None,
    seed: Annotated[int | None, _option("seed")] = None,
    cache: Annotated[bool | None, _option("cache", "--cache/--no-cache")] = None,
    context_stride: Annotated[int | None, _option("context_stride")] = None,
    interactive: Annotated[bool, Option("--interactive", help="Ask for prompts in turn.")] = False,
    device: common.Device = "auto",
    precision: common.Precision = "auto",
    config: common.TrustedConfig = None,
    as_json: Json = False,
) -> None:
    """Write text. Options that are left out come from the model's own config."""
    options = {
        k: v for k, v in context.params.items() if k in SAMPLING_KEYS and v not in (None, ())
    }
    lm = mingpt.load(model, device, precision, config)
    prompts = [*(prompt or []), *([common.read_prompt(prompt_file, lm)] if prompt_file else [])]
    defaults = lm.options(**options)
    if prompts or not interactive:
        _write(lm, prompts or [defaults.prompt], options, as_json)
    if interactive:
        note("Type a prompt and Enter. Ctrl-D ends.")
        with suppress(ImportError):
            import_module("readline")  # gives `input` editing and history, where it exists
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
    model: common.Model = None,
    data: Annotated[str | None, Option(help="Score all of this file, folder or glob.")] = None,
    block_size: Annotated[int | None, Option(help="Score in windows of this length.")] = None,
    encoding: Annotated[str | None, Option(help="That of --data, if not UTF-8.")] = None,
    config: Annotated[
        str | None, Option(help="Score this config's validation split, and trust its classes.")
    ] = None,
    device: common.Device = "auto",
    precision: common.Precision = "auto",
    as_json: Json = False,
) -> None:
    """The loss over the whole validation split, or over a whole file."""
    from mingpt import evaluation

    lm = mingpt.load(model, device, precision, config)
    score = evaluation.evaluate(lm, data, block_size, config, encoding)
    result = {key: getattr(score, key) for key in ("loss", "perplexity", "bits_per_byte", "tokens")}
    text = "loss {loss:.4f}  perplexity {perplexity:.2f}  bits per byte {bits_per_byte:.4f}"
    report(result, text.format(**result) + f"  over {score.tokens:,} tokens", as_json)


def export(
    model: Annotated[str, Argument(help="Any model of arch gpt2, llama or hybrid.")],
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    as_json: Json = False,
) -> None:
    """Write a folder that Hugging Face's transformers loads."""
    from mingpt.hub import exporting
    from mingpt.inference.loading import read_model

    exporting.export(read_model(model), folder)
    report({"folder": str(folder)}, f"Exported to {folder}", as_json)
