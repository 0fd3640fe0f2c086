"""`mingpt new` applies the rule of recipe.py to the user's data, minutes and machine."""

import math
from dataclasses import replace

import numpy as np

from mingpt.config import Config
from mingpt.data import guessing
from mingpt.data.corpus import Corpus, prepare
from mingpt.data.readers.text import COMPRESSIONS
from mingpt.data.sources import Sources
from mingpt.experiment import recipe
from mingpt.experiment.plan import Plan
from mingpt.experiment.recipe import Shape
from mingpt.experiment.run_length import DEFAULT_MINUTES, choose_length, choose_schedule
from mingpt.experiment.time_budget import flops_per_second
from mingpt.support.terminal import duration, scaled

START_SECONDS = 3
SLOWEST_FLOPS = 5e9  # a second. What fits the time at this speed needs no trial.
BYTES_PER_TOKEN = 3
BYTE_TOKENS = 258  # the smallest `bpe` vocabulary: every byte, one merge and the boundary


class Sizing:
    def __init__(self, plan: Plan, sources: Sources) -> None:
        self.plan, self.settings = plan, plan.config(is_draft=True).trainer
        self.minutes = self.settings.minutes or DEFAULT_MINUTES
        self.seconds = max(1, 60 * self.minutes - START_SECONDS)
        packed = (*COMPRESSIONS, ".parquet")
        self.size = sum(p.stat().st_size * (3 if p.suffix in packed else 1) for p in sources.paths)
        self.speed, self.holds_tokens = SLOWEST_FLOPS, sources.holds_tokens

        # A larger model uses the machine better, which in turn allows a larger model.
        tried: set[Shape] = set()
        while self._is_short_of_time(self.size) and len(tried) < 5:
            compute = self._compute(self.size / BYTES_PER_TOKEN)
            shape = recipe.shape_for(compute, max(256, recipe.vocabulary_for(compute, self.size)))
            if shape in tried:
                break
            tried.add(shape)
            self.speed = flops_per_second(shape, self.settings)

    def _is_short_of_time(self, tokens: float) -> bool:
        return self.speed * self.seconds < recipe.compute_for(recipe.MAX_PASSES * tokens)

    def _compute(self, tokens: float) -> float:
        """What the time allows, or what the text can use if that is less."""
        return min(
            self.speed * self.seconds, recipe.compute_for(recipe.MAX_PASSES * max(1, tokens))
        )

    def prepare(self) -> tuple[Config, Corpus]:
        if not self.holds_tokens:
            self._choose_tokenizer()
        config = self.plan.config(is_draft=True)
        return config, prepare(config.data)

    def _choose_tokenizer(self) -> None:
        plan, config = self.plan, self.plan.config(is_draft=True).data
        sample = guessing.sample_of(config)
        mean_length = sum(map(len, sample)) / max(1, len(sample))
        longest = 10 if self._is_short_of_time(self.size) else 20  # byte pairs save steps
        if (
            config.format == "lines"
            and mean_length <= longest
            and "data.vocab_size" not in plan.given
        ):
            plan.choose("data.tokenizer", "char", "items are spelled letter by letter")
        else:
            plan.choose("data.tokenizer", "bpe", "it can read any prompt")

        tokens = recipe.vocabulary_for(self._compute(self.size / BYTES_PER_TOKEN), self.size)
        reason = f"for {scaled(self.size, 'B')} of text, in this time"
        if config.format == "pairs" and mean_length <= 40:
            tokens, reason = BYTE_TOKENS, "short pairs are learned best letter by letter"
        # A letter outside ASCII is two or three bytes, and takes as many merges at most.
        letters = sum(not character.isascii() for character in set("".join(sample)))
        plan.choose(
            "data.vocab_size", max(tokens, BYTE_TOKENS + letters + min(letters, 64)), reason
        )

    def choose_model_and_training(self, corpus: Corpus) -> None:
        tokens = len(corpus.ids["train"])
        shape = recipe.shape_for(self._compute(tokens), corpus.tokenizer.vocab_size)
        self._choose_model(shape, tokens)
        step_tokens = self._choose_batch(shape, corpus)
        affordable = self.speed * self.seconds / (6 * shape.parameters * step_tokens)
        steps = choose_length(
            self.plan, int(affordable), tokens / step_tokens, recipe.MAX_PASSES, recipe.MIN_STEPS
        )
        self._choose_optimizer(shape, steps)
        self._choose_regularisation(steps * step_tokens / tokens)

    def _choose_model(self, shape: Shape, tokens: int) -> None:
        plan, given = self.plan, self.plan.config(is_draft=True).model
        if given.block_class or given.token_shift:
            plan.choose("model.arch", "llama", "the blocks of a hybrid cannot be rewired")
        else:
            plan.choose("model.arch", "hybrid", "the quickest to learn of those that export")
        heads = given.n_head
        if "model.n_head" not in plan.given:
            heads = math.lcm(shape.heads, given.n_kv_head or 1)
            if "model.n_embd" in plan.given and given.n_embd % (2 * heads):
                heads = given.n_kv_head or 1
        reason = f"sized for {tokens:,} training tokens"
        if self._is_short_of_time(tokens):
            reason = f"sized for {duration(60 * self.minutes)} at {scaled(self.speed, 'FLOP/s')}"
        width = 2 * heads * math.ceil(shape.width / (2 * heads))  # RoPE needs pairs of channels
        sizes = {"n_layer": (shape.layers, reason), "n_head": (heads, ""), "n_embd": (width, "")}
        plan.choose_together({f"model.{key}": choice for key, choice in sizes.items()})
        if plan.config(is_draft=True).model.arch == "hybrid":
            plan.choose("model.mlp_ratio", shape.mlp_ratio)
        if self._is_short_of_time(tokens):  # on little text, it only brings overfitting sooner
            plan.choose("model.embedding_init", "counts", "counting is quicker than learning")

    def _choose_batch(self, shape: Shape, corpus: Corpus) -> float:
        """Return the mean number of tokens in a step."""
        plan, tokens = self.plan, len(corpus.ids["train"])
        if (lengths := corpus.example_lengths()) is not None:
            context = int(min(lengths.max(), max(32, 2 * np.percentile(lengths, 99)), 1024))
            reason = f"holds {np.mean(lengths <= context):.0%} of the examples whole"
            context = plan.choose("model.block_size", context, reason)
            row_tokens = float(np.minimum(lengths, context).mean())
        else:
            reason = "tokens of context: a longer one pays only in a longer run"
            context = max(1, min(shape.context, tokens // 4))
            row_tokens = context = plan.choose("model.block_size", context, reason)
        rows = 2 ** round(math.log2(max(4, min(shape.step_tokens, tokens / 16) / row_tokens)))
        rows = plan.choose(
            "trainer.batch_size", rows, f"about {rows * row_tokens:,.0f} tokens a step"
        )
        if rows * context > recipe.MAX_MICRO_BATCH_TOKENS:
            size = max(1, recipe.MAX_MICRO_BATCH_TOKENS // context)
            plan.choose("trainer.micro_batch_size", size, "to save memory")
        elif corpus.index and rows >= 8 and context > 1.5 * row_tokens:
            plan.choose("trainer.micro_batch_size", rows // 2, "short rows apart need less padding")
        return rows * row_tokens

    def _choose_optimizer(self, shape: Shape, steps: int) -> None:
        plan, model = self.plan, self.plan.config(is_draft=True).model
        is_muon = plan.choose("optimizer.name", "muon", "needs fewer steps than AdamW") == "muon"
        if is_muon and model.arch == "hybrid" and not model.tie_head:
            rate = replace(shape, width=model.n_embd).learning_rate
            plan.choose("optimizer.learning_rate", rate, "a wider model needs a lower rate")
            plan.choose("optimizer.lr_scale", {"embedding": 3, "vector": 2})
            plan.choose("optimizer.betas", [0.9, 0.99])
        elif is_muon:
            plan.choose("optimizer.learning_rate", 0.006)
        # A run with time to spare is one on little text, which may be at its best early on.
        choose_schedule(plan, steps, evaluations=5 if "trainer.minutes" in plan.choices else 10)
        if self.speed * self.seconds < 5e12 and self._is_short_of_time(self.size):
            plan.choose("trainer.eval_tokens", 8192, "a short run has little time to evaluate")

    def _choose_regularisation(self, passes: float) -> None:
        plan, reason = self.plan, "the data is seen many times"
        decay, noise, dropout = recipe.regularisation_for(passes)
        if not plan.config(is_draft=True).optimizer.class_:
            plan.choose("optimizer.weight_decay", decay, "it grows with the passes over the data")
        if noise and plan.config(is_draft=True).data.format == "text":  # a prompt must stay exact
            plan.choose("trainer.token_noise", noise, reason)
        if dropout:
            plan.choose("model.dropout", dropout, reason)
