"""`mingpt new`: a look at the data becomes a short config that says why."""

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mingpt.config import Config, DataConfig, load_config
from mingpt.config.parser import NULLS
from mingpt.config.presets import DATASET_NAMES
from mingpt.data import sources
from mingpt.data.corpus import Corpus, both_sides, prepare
from mingpt.errors import UserError

PROJECTS = Path("projects")
SAMPLE_CHARACTERS = 200_000
TOKEN_BUDGET = 6_000_000  # a few minutes on a laptop's CPU
MAX_PASSES = 20


class Plan:
    """Config keys, each with its value and, where it was a choice, the reason."""

    def __init__(self, overrides: Sequence[str]) -> None:
        values = load_config(None, overrides).flat()
        keys = [override.removeprefix("--").partition("=")[0] for override in overrides]
        if nested := [key for key in keys if key not in values]:
            raise UserError(f"Write {nested[0]} into the config once it is made.")
        self.overrides = list(overrides)
        self.choices: dict[str, tuple[Any, str]] = {key: (values[key], "") for key in keys}

    def choose(self, key: str, value: Any, reason: str = "") -> Any:
        """What the user has given wins. Return the value that stands."""
        if key not in self.choices:
            self.choices[key] = value, reason
            self.overrides.append(f"{key}={value}")
        return self.choices[key][0]

    def config(self) -> Config:
        return load_config(None, self.overrides)

    def to_yaml(self) -> str:
        lines, section = ["# docs/config-reference.md lists every key."], ""
        for key in Config().flat():
            if key in self.choices:
                (value, reason), (heading, _, name) = self.choices[key], key.rpartition(".")
                lines += [f"{heading}:"] if heading and heading != section else []
                section = heading
                is_word = re.fullmatch(r"[a-z][a-z0-9-]*", str(value)) and value not in NULLS
                text = value if is_word else json.dumps(value, ensure_ascii=False)
                line = f"{'  ' if heading else ''}{name}: {text}"
                lines.append(f"{line:24}  # {reason}" if reason else line)
        return "\n".join(lines) + "\n"


def new_project(name: str, data: str, overrides: Sequence[str] = ()) -> tuple[Path, Plan]:
    """Write projects/NAME/config.yaml. `overrides` are the keys that the user has decided."""
    load_config(None, [f"name={name}"])
    path = PROJECTS / name / "config.yaml"
    if path.exists():
        raise UserError(f"{path} exists already. Choose another name.")

    plan = Plan([f"data.source={data}", *overrides])
    if "model.init_from" in plan.choices:
        raise UserError(
            "`new` fits a model that learns from scratch. To fine-tune, a config needs only "
            "data.source and model.init_from: see gpt2_finetune.yaml and docs/fine-tuning.md."
        )
    _choose_format(plan)
    _choose_tokenizer(plan)
    data_config = plan.config().data
    corpus = prepare(data_config)
    both_sides(corpus, data_config, block_size=1)
    _choose_training(plan, corpus)

    for key in plan.choices.keys() & {"data.source", "data.val_source"}:
        source = str(plan.choices[key][0])
        if source not in DATASET_NAMES and Path(source).is_relative_to(Path.cwd()):
            plan.choices[key] = Path(os.path.relpath(source, path.parent)).as_posix(), ""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(plan.to_yaml())
    return path, plan


def _first_characters(pieces: Iterator[str]) -> str:
    text = ""
    while len(text) < SAMPLE_CHARACTERS and (piece := next(pieces, None)) is not None:
        text += piece
    return text[:SAMPLE_CHARACTERS]


def _choose_format(plan: Plan) -> Any:
    config = plan.config().data
    files = sources.find_files(str(config.source))
    if "data.format" in plan.choices:
        return None
    if sources.kind_of(files[0]) in sources.ROW_READERS:
        try:
            next(sources.read_examples(files, config.model_copy(update={"format": "pairs"})), None)
            return plan.choose("data.format", "pairs", "rows have a prompt and a response")
        except sources.MissingField:
            return plan.choose("data.format", "text", "each row is a document")
    if any(path.suffix == ".bin" for path in files):
        return plan.choose("data.format", "text", "nanoGPT's token files")
    lines = [
        line.strip() for line in _first_characters(sources.read_text(files, config)).split("\n")
    ]
    items = [line for line in lines if line] or [""]
    words = np.mean([len(item.split()) for item in items])
    punctuated = np.mean([bool(re.search(r"[,.:;!?(){}=。，！？]", item)) for item in items])
    is_short = np.percentile([len(item) for item in items], 95) <= 48
    if len(items) >= 10 and is_short and words <= 4 and punctuated < 0.25:
        return plan.choose("data.format", "lines", "short lines with few words: a list")
    return plan.choose("data.format", "text", "it reads as running text")


def _choose_tokenizer(plan: Plan) -> None:
    config: DataConfig = plan.config().data
    files = sources.find_files(str(config.source))
    size = sum(path.stat().st_size * (3 if path.suffix == ".gz" else 1) for path in files)
    if any(path.suffix == ".bin" for path in files):
        return
    if config.format == "lines" or size < 2_000_000:
        reason = "items are spelled letter by letter" if config.format == "lines" else ""
        plan.choose("data.tokenizer", "char", reason or "too little text to learn longer tokens")
    else:
        plan.choose(
            "data.tokenizer", "bpe", f"{size / 1e6:.0f} MB is enough to learn longer tokens"
        )
        plan.choose("data.vocab_size", 2048 if size < 20_000_000 else 4096)


def _choose_training(plan: Plan, corpus: Corpus) -> None:
    tokens = len(corpus.ids["train"])
    layers, width = (2, 64) if tokens < 100_000 else (2, 128) if tokens < 500_000 else (3, 128)
    if corpus.index:
        lengths = np.concatenate([spans[:, 2] - spans[:, 0] - 1 for spans in corpus.index.values()])
        block_size = int(min(lengths.max(), max(32, 2 * np.percentile(lengths, 99)), 1024))
        reason = f"holds {np.mean(lengths <= block_size):.0%} of the examples whole"
        row_tokens = float(np.minimum(lengths, block_size).mean())
    else:
        row_tokens = block_size = max(1, min(128 if tokens >= 100_000 else 64, tokens // 4))
        reason = "tokens of context"
    batch_size = 2 ** round(math.log2(max(4, min(2048, tokens / 16) / row_tokens)))
    budget = min(TOKEN_BUDGET, MAX_PASSES * tokens)
    steps = max(100, int(round(budget / (batch_size * row_tokens), -1)))
    passes = steps * batch_size * row_tokens / max(1, tokens)

    plan.choose("model.arch", "modern", "learns the most per second")
    plan.choose("model.n_layer", layers, f"sized for {tokens:,} training tokens")
    plan.choose("model.n_head", 2)
    plan.choose("model.n_embd", width)
    plan.choose("model.block_size", block_size, reason)
    if passes > 10:  # below that, weight decay alone does better
        plan.choose(
            "model.dropout", 0.1 if tokens > 100_000 else 0.2, "the data is seen many times"
        )
    plan.choose("optimizer.name", "muon", "needs fewer steps than AdamW")
    plan.choose("optimizer.learning_rate", 0.006)
    plan.choose("optimizer.weight_decay", 0.3 if passes > 4 else 0.05)
    plan.choose("optimizer.schedule", "linear")
    plan.choose("optimizer.warmup_iters", 20)
    plan.choose("optimizer.min_lr_fraction", 0)
    plan.choose("trainer.max_iters", steps, f"{passes:.2g} passes over the data")
    plan.choose("trainer.batch_size", batch_size)
    plan.choose(
        "trainer.eval_interval", max(10, steps // 100 * 10), "`best` keeps the best evaluation"
    )
