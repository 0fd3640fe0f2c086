"""`mingpt new --from`: how to fine-tune a model on this data, in this memory and this time."""

import math

import numpy as np

from mingpt.config import Config
from mingpt.data.corpus import Corpus, prepare
from mingpt.data.guessing.guess import Guess
from mingpt.experiment.base_model import adopt_base_model, read_base_model
from mingpt.experiment.plan import Plan
from mingpt.experiment.recipe import Shape
from mingpt.experiment.run_length import DEFAULT_MINUTES, choose_length, choose_schedule
from mingpt.experiment.time_budget import flops_per_second
from mingpt.hardware import devices, memory
from mingpt.hardware.allocation import size_of
from mingpt.support.terminal import scaled

SMALL_MODEL = 20e6  # parameters. Adapters would be too large a share of fewer to save anything.
# Adapters of this rank add about a fortieth to the weights. They become the limit once there are
# four tokens for each of theirs.
LORA_RANK, LORA_TOKENS_PER_PARAMETER = 16, 0.1
MAX_PASSES_OVER_TEXT, MAX_PASSES_OVER_EXAMPLES, MIN_STEPS = 2, 3, 40
WANTED_STEPS = 100  # the batch grows only once there is time for this many
MIN_STEP_TOKENS, MAX_STEP_TOKENS = 200, 2**15  # with fewer, a step mostly waits for the weights
EVALUATIONS, EVALUATION_SHARE = 2, 0.02  # after the first; and of the time, for each
MIN_EVAL_TOKENS = 1024  # with fewer, chance would decide which weights are `best`
SECONDS_PER_PARAMETER = 1.2e-7  # for loading the model, and for saving it a few times


class FineTuning:
    def __init__(self, plan: Plan) -> None:
        config = plan.config(is_draft=True)
        self.plan, self.base = plan, read_base_model(config, copies=1)
        self.device = devices.choose_device(config.trainer.device)
        self.size = size_of(self.base.config.model)
        seconds = 60 * (config.trainer.minutes or DEFAULT_MINUTES)
        self.seconds = max(0.3 * seconds, 0.9 * seconds - SECONDS_PER_PARAMETER * self.size)

    def adapt(self, guess: Guess) -> None:
        """A model that knows conversations is asked its questions in that form."""
        has_template = self.base.tokenizer.chat_template and self.base.config.data.format == "text"
        knows_chat = has_template or self.base.config.data.format == "chat"
        wants_pairs = self.plan.given & {"data.format", "data.template"}
        if guess.format == "pairs" and knows_chat and not wants_pairs:
            guess.format, guess.reason = "chat", "each pair is put in the model's own chat template"
            guess.keys.pop("template", None)

    def prepare(self) -> tuple[Config, Corpus]:
        config, base = adopt_base_model(self.plan.config(is_draft=True), self.base)
        assert base
        return config, prepare(config.data, base.tokenizer)

    def choose_model_and_training(self, corpus: Corpus) -> None:
        plan, model, tokens = self.plan, self.base.config.model, len(corpus.ids["train"])
        like_it = Shape(2, min(2048, 128 * math.ceil(model.n_embd / 128)), 1024, 128, 512)
        speed = flops_per_second(like_it, plan.config(is_draft=True).trainer, "adamw")
        max_passes = MAX_PASSES_OVER_EXAMPLES if corpus.index else MAX_PASSES_OVER_TEXT
        useful = min(tokens, speed * self.seconds / (6 * self.size))
        # Frozen weights need no gradient, which leaves four operations a token of the six.
        operations = 4 if self._choose_lora(useful, corpus) else 6
        affordable = speed * self.seconds / (operations * self.size)  # tokens

        step_tokens = self._choose_batch(corpus, min(affordable, max_passes * tokens))
        steps = int(affordable / step_tokens)
        steps = choose_length(plan, steps, tokens / step_tokens, max_passes, MIN_STEPS)
        plan.choose("optimizer.weight_decay", 0, "it would pull trained weights towards zero")
        choose_schedule(plan, steps, EVALUATIONS, warmup_share=0.05)
        scored = 2 * EVALUATION_SHARE * steps * step_tokens  # scoring is twice as fast as training
        if scored < plan.config(is_draft=True).trainer.eval_tokens:
            size = 2 ** round(math.log2(max(MIN_EVAL_TOKENS, scored)))
            plan.choose("trainer.eval_tokens", size, "so that evaluating takes little of the time")
        if plan.config(is_draft=True).data.has_responses:
            plan.choose("sample.temperature", 0, "the likeliest answer, as in `eval --answers`")

    def _choose_lora(self, tokens: float, corpus: Corpus) -> bool:
        """`tokens` is how many different ones the run will see."""
        if "model.lora" in self.plan.given:
            return bool(self.plan.config(is_draft=True).model.lora)
        needed, room = 16 * self.size, memory.total_memory(self.device)
        has_grown = corpus.tokenizer.vocab_size > self.base.tokenizer.vocab_size
        if needed > room / 2:
            reason = f"training every weight would take over {scaled(needed, 'B')}"
        elif self.size < SMALL_MODEL or has_grown:
            reason = ""
        else:
            is_little = tokens < LORA_TOKENS_PER_PARAMETER * self.size
            reason = f"adapters are quicker, and enough for {scaled(tokens)} tokens" * is_little
        adapters = {"rank": LORA_RANK, "alpha": 2 * LORA_RANK} if reason else None
        self.plan.choose("model.lora", adapters, reason or "every weight is trained, as all fit")
        if not adapters and self.size < SMALL_MODEL:
            rate = float(f"{0.15 / self.base.config.model.n_embd:.1g}")
            self.plan.choose("optimizer.learning_rate", rate, "a small model can take a high rate")
        return bool(adapters)

    def _choose_batch(self, corpus: Corpus, run_tokens: float) -> float:
        """Return the mean number of tokens in a step."""
        plan, model = self.plan, self.base.config.model
        step_tokens = min(max(run_tokens / WANTED_STEPS, MIN_STEP_TOKENS), MAX_STEP_TOKENS)
        lengths = corpus.example_lengths()
        if lengths is not None:
            length = int(min(lengths.max(), 2 * np.percentile(lengths, 99), 2048))
        else:
            length = 2 ** round(math.log2(min(max(step_tokens / 2, 256), 2048)))
            length = max(1, min(length, len(corpus.ids["train"]) // 4))
        context = model.block_size
        if "model.block_size" in plan.given:
            context = plan.config(is_draft=True).model.block_size
        elif lengths is not None and length > context and model.position == "rope":
            context = plan.choose("model.block_size", length, "longer, to hold the new examples")
        length = min(length, context)
        if length < context or "trainer.sequence_length" in plan.given:
            reason = f"the model keeps its context of {context:,}"
            length = plan.choose("trainer.sequence_length", length, reason)

        row_tokens = length if lengths is None else float(np.minimum(lengths, length).mean())
        rows = max(1 if lengths is None else 4, round(step_tokens / row_tokens))
        rows = plan.choose(
            "trainer.batch_size", rows, f"about {rows * row_tokens:,.0f} tokens a step"
        )
        kept_per_token = 4 * model.n_layer * (12 * model.n_embd + 4 * model.mlp_width)  # bytes
        copies = memory.copies_to_train(plan.config(is_draft=True))
        room = 0.5 * (memory.total_memory(self.device) - 4 * copies * self.size)
        fitting = int(room / (kept_per_token * length))
        if fitting < 1:
            plan.choose("trainer.activation_checkpointing", True, "to save memory")
        if fitting < rows:
            plan.choose("trainer.micro_batch_size", max(1, fitting), "to save memory")
        elif length > 1.5 * row_tokens and rows * row_tokens >= 2 * MIN_STEP_TOKENS:
            size = max(math.ceil(MIN_STEP_TOKENS / row_tokens), math.ceil(rows / 4))
            plan.choose("trainer.micro_batch_size", size, "short rows apart need less padding")
        return rows * row_tokens
