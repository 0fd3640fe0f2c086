"""Commands that look at data before any training."""

import os
import textwrap
from typing import Annotated

from typer import Argument, Option

from mingpt.cli.common import Json, report, split_words, words
from mingpt.config import load_config
from mingpt.errors import UserError
from mingpt.support.terminal import command_prefix, note, quote


def prepare(
    given: Annotated[list[str], words("CONFIG", "A file, a project's folder or a shipped name.")],
    as_json: Json = False,
) -> None:
    """Tokenise a config's data ahead of time."""
    config = load_config(*split_words(given))
    if config.data.dataset:
        raise UserError("This config's data comes from a class, so there is nothing to prepare.")

    from mingpt.data import corpus

    tokenizer = None
    if config.model.init_from:
        from mingpt.experiment.base_model import adopt_base_model

        config, base = adopt_base_model(config)
        tokenizer = base.tokenizer if base else None
    prepared = corpus.prepare(config.data, tokenizer)
    result = {f"{side}_tokens": len(ids) for side, ids in prepared.ids.items()}
    result["vocab_size"] = prepared.tokenizer.vocab_size
    result |= {"examples": prepared.examples, "skipped": prepared.skipped}
    text = ", ".join(f"{key} {count:,}" for key, count in result.items())
    report(result | {"folder": str(prepared.folder)}, f"{text} in {prepared.folder}", as_json)


def new(
    name: Annotated[str, Argument(help="The project's folder under projects/.")],
    data: Annotated[list[str], Option(help="A file, folder or glob. Repeat it for several.")],
    given: Annotated[
        list[str] | None,
        Argument(metavar="KEY=VALUE", help="Keys to fix, such as data.encoding=cp949."),
    ] = None,
    minutes: Annotated[float | None, Option(help="How long to train. Default: 3.")] = None,
    base: Annotated[
        str | None, Option("--from", metavar="MODEL", help="Fine-tune this model.")
    ] = None,
    arch: Annotated[str | None, Option(help="hybrid (default), gpt2, llama or modern.")] = None,
    as_json: Json = False,
) -> None:
    """Write projects/NAME/config.yaml, fitted to your data, your time and this machine."""
    from mingpt.experiment.new import new_project

    # A shell turns `--data *.txt` into one option and further words.
    more_data = [word for word in given or [] if os.path.exists(word)]
    overrides = [word for word in given or [] if word not in more_data]
    overrides += [f"model.arch={arch}"] if arch else []
    overrides += [f"model.init_from={base}"] if base else []
    overrides += [] if minutes is None else [f"trainer.minutes={minutes}"]
    project = new_project(name, [*data, *more_data], overrides)

    path, plan = project.config_file, project.plan
    choices = {key: {"value": value, "reason": why} for key, (value, why) in plan.choices.items()}
    result = {"config": str(path), "choices": choices}
    result |= {"example": project.example, "doubts": project.doubts}
    heading = "The first example, as the model will see it. It is trained on what stands in ⟦ ⟧."
    example = textwrap.indent(f"{heading}\n\n{project.example}", "# ", lambda line: True)
    report(result, f"# {path}\n{plan.to_yaml()}\n{example}\n", as_json)
    for doubt in project.doubts:
        note(doubt)
    note(f"Next: {command_prefix()}mingpt train {quote(path.as_posix())}")
