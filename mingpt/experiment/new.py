"""`mingpt new`: a look at the data becomes a short config that says why."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mingpt.config import load_config
from mingpt.config.data import as_list
from mingpt.config.loader import dump_value
from mingpt.config.presets import DATASET_NAMES
from mingpt.data import guessing, preview, prompts
from mingpt.data.corpus import Corpus, both_sides, prepare
from mingpt.data.readers.text import COMPRESSIONS, kind_of
from mingpt.data.sources import Sources, find_sources, is_table
from mingpt.errors import UserError
from mingpt.experiment.plan import Plan

PROJECTS = Path("projects")
TOKEN_BUDGET = 6_000_000  # a few minutes on a laptop's CPU
MAX_PASSES = 20
BYTE_TOKENS = 258  # the smallest `bpe` vocabulary: every byte, one merge and the boundary
# From this many bytes of data on, this many tokens are worth learning.
VOCABULARY_SIZES = {20_000_000: 4096, 2_000_000: 2048, 500_000: 1024, 20_000: 512, 0: BYTE_TOKENS}
MAX_SAMPLE_PROMPT = 300  # characters
REFUSED_KEYS = {
    "data.source": "Give the data with --data.",
    "data.dataset": "`new` reads files. A Dataset class goes into a config of your own.",
    "model.vocab_size": "model.vocab_size follows the tokenizer. Did you mean data.vocab_size?",
    "model.init_from": "`new` fits a model that learns from scratch. To fine-tune, a config needs "
    "only data.source and model.init_from: see gpt2_finetune.yaml and docs/fine-tuning.md.",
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
    plan.choose("data.format", guess.format, guess.reason)
    plan.choose_together({f"data.{key}": (value, "") for key, value in guess.keys.items()})
    if not sources.holds_tokens:
        _choose_tokenizer(plan, sources)
    data_config = plan.config(is_draft=True).data
    corpus = prepare(data_config)
    if not corpus.examples:
        raise UserError(f"{data_config.source_name} is empty.")
    both_sides(corpus, data_config, block_size=1)
    row_tokens = _choose_model(plan, corpus)
    _choose_training(plan, len(corpus.ids["train"]), row_tokens)
    example = preview.first_example(corpus)
    _choose_sample_prompt(plan, corpus, example[0][0])
    plan.config()  # now that all is chosen, this refuses the given keys that have no effect

    for key in plan.choices.keys() & {"data.source", "data.val_source"}:
        if names := [_relative(source, path.parent) for source in as_list(plan.choices[key][0])]:
            plan.choices[key] = names if len(names) > 1 else names[0], ""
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
    if not any(map(is_table, sources.paths)):
        unused.add("text_field")
    if not any(kind_of(path) in (".csv", ".tsv") for path in sources.paths):
        unused.add("header")
    if given := sorted(plan.given & {f"data.{key}" for key in unused}):
        raise UserError(f"{given[0]} has no effect on a file such as {sources.paths[0].name}.")


def _choose_tokenizer(plan: Plan, sources: Sources) -> None:
    config = plan.config(is_draft=True).data
    sample = guessing.sample_of(config)
    mean_length = sum(map(len, sample)) / max(1, len(sample))
    if config.format == "lines" and mean_length <= 20 and "data.vocab_size" not in plan.given:
        plan.choose("data.tokenizer", "char", "items are spelled letter by letter")
    else:
        plan.choose("data.tokenizer", "bpe", "it can read any prompt")

    packed = (*COMPRESSIONS, ".parquet")
    size = sum(p.stat().st_size * (3 if p.suffix in packed else 1) for p in sources.paths)
    tokens = next(tokens for start, tokens in VOCABULARY_SIZES.items() if size >= start)
    reason = f"for about {size:,} bytes"
    if config.format == "pairs" and mean_length <= 40:
        tokens, reason = BYTE_TOKENS, "short pairs are learned best letter by letter"
    # A letter outside ASCII is two or three bytes, and takes as many merges at most.
    letters = sum(not character.isascii() for character in set("".join(sample)))
    plan.choose("data.vocab_size", max(tokens, BYTE_TOKENS + letters + min(letters, 64)), reason)


def _choose_model(plan: Plan, corpus: Corpus) -> float:
    """Return the mean number of tokens in a row of a batch."""
    tokens = len(corpus.ids["train"])
    given = plan.config(is_draft=True).model
    layers, width = (2, 64) if tokens < 100_000 else (2, 128) if tokens < 500_000 else (3, 128)
    heads = given.n_head if "model.n_head" in plan.given else max(2, given.n_kv_head or 0)
    if given.block_class:
        plan.choose("model.arch", "llama", "`modern` rewires the block that block_class replaces")
    else:
        plan.choose("model.arch", "modern", "learns the most per second")
    plan.choose_together(
        {
            "model.n_layer": (layers, f"sized for {tokens:,} training tokens"),
            "model.n_head": (heads, ""),
            "model.n_embd": (2 * heads * math.ceil(width / (2 * heads)), ""),  # RoPE needs pairs
        }
    )
    if not corpus.index:
        block_size = max(1, min(128 if tokens >= 100_000 else 64, tokens // 4))
        return float(plan.choose("model.block_size", block_size, "tokens of context"))
    lengths = np.concatenate([spans[:, 2] - spans[:, 0] - 1 for spans in corpus.index.values()])
    block_size = int(min(lengths.max(), max(32, 2 * np.percentile(lengths, 99)), 1024))
    reason = f"holds {np.mean(lengths <= block_size):.0%} of the examples whole"
    return float(np.minimum(lengths, plan.choose("model.block_size", block_size, reason)).mean())


def _choose_training(plan: Plan, tokens: int, row_tokens: float) -> None:
    batch_size = 2 ** round(math.log2(max(4, min(2048, tokens / 16) / row_tokens)))
    step_tokens = plan.choose("trainer.batch_size", batch_size) * row_tokens
    steps = max(100, int(round(min(TOKEN_BUDGET, MAX_PASSES * tokens) / step_tokens, -1)))
    if "optimizer.warmup_iters" in plan.given:
        steps = max(steps, 2 * plan.config(is_draft=True).optimizer.warmup_iters)
    reason = f"{steps * step_tokens / tokens:.2g} passes over the data"
    steps = plan.choose("trainer.max_iters", steps, reason)
    passes = steps * step_tokens / tokens
    interval = max(10, steps // 100 * 10)
    plan.choose("trainer.eval_interval", interval, "`best` keeps the best evaluation")
    if passes > 10:  # below that, weight decay alone does better
        dropout = 0.1 if tokens > 100_000 else 0.2
        plan.choose("model.dropout", dropout, "the data is seen many times")

    if plan.choose("optimizer.name", "muon", "needs fewer steps than AdamW") == "muon":
        plan.choose("optimizer.learning_rate", 0.006)
    plan.choose("optimizer.weight_decay", 0.3 if passes > 4 else 0.05)
    plan.choose(
        "optimizer.schedule", "wsd" if "optimizer.decay_fraction" in plan.given else "linear"
    )
    plan.choose("optimizer.min_lr_fraction", 0)
    warmup = plan.choose("optimizer.warmup_iters", min(20, steps // 5))
    if 2 * warmup > steps:
        raise UserError(
            f"optimizer.warmup_iters ({warmup}) is more than half of trainer.max_iters ({steps})."
        )


def _choose_sample_prompt(plan: Plan, corpus: Corpus, opening: str) -> None:
    """`opening` is the first example's first run: the prompt in its template, or running text."""
    config = plan.config(is_draft=True)
    if config.data.has_responses:
        marker = "\ue000"  # for private use, so no template holds it
        before, _, after = prompts.framed(marker, config).partition(marker)
        if config.data.format == "chat":  # the system turn may be another
            before = config.data.turn_heading("user")
        prompt = opening.removesuffix(after)
        prompt = prompt.rpartition(before)[2] if before else prompt
        if opening.endswith(after) and len(prompt) <= MAX_SAMPLE_PROMPT:
            plan.choose("sample.prompt", prompt, "that of the first example")
    elif config.data.format == "text" and config.data.tokenizer == "bpe":
        # With no prompt, a sample starts after a newline, which the model may never have seen.
        has_newline = np.isin(corpus.tokenizer.encode("\n"), corpus.ids["train"][:100_000]).all()
        if not has_newline:
            plan.choose("sample.prompt", "".join(opening.split()[:1])[:10], "as the text starts")
