"""`mingpt new`: a look at the data becomes a short config that says why."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mingpt.config import Config, load_config
from mingpt.config.data import as_list
from mingpt.config.loader import dump_value
from mingpt.config.presets import DATASET_NAMES
from mingpt.data import guessing, preview, prompts
from mingpt.data.corpus import Corpus, both_sides
from mingpt.data.readers import table_kind
from mingpt.data.sources import Sources, find_sources
from mingpt.errors import UserError
from mingpt.experiment.fine_tuning import FineTuning
from mingpt.experiment.plan import Plan
from mingpt.experiment.sizing import Sizing
from mingpt.inference import loading

PROJECTS = Path("projects")
MAX_SAMPLE_PROMPT = 300  # characters
REFUSED_KEYS = {
    "data.source": "Give the data with --data.",
    "data.dataset": "`new` reads files. A Dataset class goes into a config of your own.",
    "model.vocab_size": "model.vocab_size follows the tokenizer. Did you mean data.vocab_size?",
}


@dataclass(frozen=True)
class Project:
    config_file: Path
    plan: Plan
    example: str  # as the model will see it, with the trained part marked
    doubts: list[str]  # other plausible readings of the data


def new_project(name: str, data: Sequence[str], overrides: Sequence[str] = ()) -> Project:
    """Write projects/NAME/config.yaml. `overrides` are the keys that the user has decided."""
    load_config(None, [f"name={name}"])
    path = PROJECTS / name / "config.yaml"
    if path.exists():
        raise UserError(f"{path} exists already. Choose another name.")
    for override in overrides:
        if reason := REFUSED_KEYS.get(override.removeprefix("--").partition("=")[0]):
            raise UserError(reason)

    plan = Plan(
        [f"data.source={data[0] if len(data) == 1 else dump_value(list(data))}", *overrides]
    )
    sources = find_sources(plan.config(is_draft=True).data)
    _refuse_keys_without_files(plan, sources)
    guess = guessing.guess_reading(plan.config(is_draft=True).data)
    if guess.sources and "data.val_fraction" not in plan.given:
        reason = "the files come as a split"
        plan.choices |= {f"data.{key}": (files, reason) for key, files in guess.sources.items()}
    tuning = FineTuning(plan) if plan.config(is_draft=True).model.init_from else None
    if tuning:
        tuning.adapt(guess)
    plan.choose("data.format", guess.format, guess.reason)
    plan.choose_together({f"data.{key}": (value, "") for key, value in guess.keys.items()})
    sizing = tuning or Sizing(plan, sources)
    config, corpus = sizing.prepare()
    data_config = config.data
    if not corpus.examples:
        raise UserError(f"{data_config.source_name} is empty.")
    both_sides(corpus, data_config, block_size=1)
    sizing.choose_model_and_training(corpus)
    example = preview.first_example(corpus)
    _choose_sample_prompt(plan, config, corpus, example[0][0])
    plan.config()  # now that all is chosen, this refuses the given keys that have no effect

    for key in plan.choices.keys() & {"data.source", "data.val_source"}:
        if names := [_relative(source, path.parent) for source in as_list(plan.choices[key][0])]:
            plan.choices[key] = names if len(names) > 1 else names[0], plan.choices[key][1]
    if "model.init_from" in plan.choices:
        base, _ = plan.choices["model.init_from"]
        place = loading.locate(base)  # a run's name would later mean a newer run
        is_named_well = not isinstance(place, Path) and not os.path.exists(place)
        exact = base if is_named_well else _relative(os.path.abspath(place), path.parent)
        plan.choices["model.init_from"] = exact, ""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(plan.to_yaml())
    return Project(path, plan, preview.marked(example), guess.doubts)


def _relative(source: str, folder: Path) -> str:
    """Data under the working folder is named from the config's, so that both can move together."""
    if source in DATASET_NAMES or not Path(source).is_relative_to(Path.cwd()):
        return source
    return Path(os.path.relpath(source, folder)).as_posix()


def _refuse_keys_without_files(plan: Plan, sources: Sources) -> None:
    """Whether these keys have an effect depends on the kind of file, which a config cannot tell."""
    unused = set()
    if sources.holds_tokens:
        unused |= {"tokenizer", "vocab_size", "val_fraction", "encoding", "format"}
    as_pairs = plan.config(is_draft=True).data.model_copy(update={"format": "pairs"})
    kinds = {table_kind(path, as_pairs) for path in sources.paths} - {None}
    if not kinds:
        unused.add("text_field")
    if not kinds & {".csv", ".tsv"}:
        unused.add("header")
    if given := sorted(plan.given & {f"data.{key}" for key in unused}):
        raise UserError(f"{given[0]} has no effect on a file such as {sources.paths[0].name}.")


def _choose_sample_prompt(plan: Plan, config: Config, corpus: Corpus, opening: str) -> None:
    """`opening` is the first example's first run: the prompt in its template, or running text."""
    if config.data.has_responses:
        prompt = prompts.unframed(opening, config, corpus.tokenizer)
        if prompt is not None and len(prompt) <= MAX_SAMPLE_PROMPT:
            plan.choose("sample.prompt", prompt, "that of the first example")
    elif config.data.format == "text" and config.data.tokenizer == "bpe":
        # With no prompt, a sample starts after a newline, which the model may never have seen.
        has_newline = np.isin(corpus.tokenizer.encode("\n"), corpus.ids["train"][:100_000]).all()
        if not has_newline:
            plan.choose("sample.prompt", "".join(opening.split()[:1])[:10], "as the text starts")
