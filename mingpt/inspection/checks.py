"""Pre-flight tests of a model, its data and its optimiser. Each works on a copy of the model."""

import copy
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from mingpt.config import Config, SampleConfig
from mingpt.config.usercode import MODEL_KEYS
from mingpt.data.batches import collate, fixed_subset, spread
from mingpt.data.datasets import ExampleDataset, TokenDataset
from mingpt.evaluation import score
from mingpt.hardware.engine import MAX_OVERFLOWS
from mingpt.hardware.kernels import choose_kernels
from mingpt.hardware.memory import TRAINING_ADVICE, explaining_out_of_memory
from mingpt.hardware.runtime import evaluating
from mingpt.inspection.overlap import shared_with_training
from mingpt.layers.kv_cache import supports_cache
from mingpt.model import IGNORED
from mingpt.sampling import decode, prefill
from mingpt.support.randomness import generators_preserved
from mingpt.tensors.holding import attention_weights
from mingpt.tensors.sites import NO_ATTENTION
from mingpt.trainer import Callback, Trainer

STEPS_TO_MOVE = 5  # a zero-started layer passes no gradient back until it has moved itself
OVERFIT_STEPS = 300
OVERFIT_TARGET = 0.1
MAX_SHARED_VALIDATION = 0.1
TOLERANCE = 1e-4  # of the logits' range


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool | None  # None if it does not apply
    figure: str
    advice: str = ""  # what to try if it fails


@dataclass(frozen=True)
class Forecast:
    seconds: float
    memory_bytes: int
    passes: float


class _StepProbe(Callback):
    def __init__(self) -> None:
        self.with_gradient: set[str] = set()
        self.norms: list[tuple[float, float]] = []  # before and after clipping

    def on_before_step(self, trainer: Trainer) -> None:
        if trainer.engine.has_overflowed:
            return  # float16 drops steps until its loss scale is low enough
        grads = {n: p.grad for n, p in trainer.model.named_parameters() if p.grad is not None}
        self.with_gradient |= {name for name, grad in grads.items() if grad.any()}
        after = nn.utils.get_total_norm(grads.values())
        self.norms.append((float(trainer.grad_norm), float(after)))


class Preflight:
    def __init__(self, model: nn.Module, train: Any, val: Any, config: Config) -> None:
        self.model, self.train, self.val, self.config = model, train, val, config
        examples = collate(train, spread(train, 2), seed=0)
        self.x, self.y = examples.x, examples.y

    def checks(self) -> Iterator[Check]:
        with explaining_out_of_memory(TRAINING_ADVICE), generators_preserved():
            yield from self._checks()

    def _checks(self) -> Iterator[Check]:
        yield self._first_loss()
        scrambled = self._scrambled_copy()
        yield self._attention(scrambled)
        yield self._causality(scrambled)
        yield from self._gradients()
        yield self._repeatability(scrambled)
        yield self._cache(scrambled)
        yield self._batching(scrambled)
        yield self._overfitting()
        yield self._overlap()
        yield self._lengths()

    def _trainer(self, dataset: Any, config: Config, *callbacks: Callback) -> Trainer:
        steps = max(config.trainer.max_iters, OVERFIT_STEPS)  # or the rate would soon be 0
        config = config.with_values("trainer", compile=False, max_iters=steps)
        return Trainer(copy.deepcopy(self.model), dataset, config, callbacks)

    @torch.no_grad()
    def _scrambled_copy(self) -> nn.Module:
        """Layers that start at zero would hide a broken mask or cache."""
        model = copy.deepcopy(self.model).eval()
        generator = torch.Generator().manual_seed(0)
        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=parameter.shape[-1] ** -0.5, generator=generator)
        choose_kernels(model, self.config)
        return model

    def _first_loss(self) -> Check:
        name, uniform = "first loss is near ln V", math.log(self.config.model.vocab_size)
        with evaluating(self.model):
            batch = collate(self.train, spread(self.train, max(2, 1024 // self.x[0].numel())), 0)
            loss = float(self.model(batch.x, batch.y)[1])
        if self.config.model.init_from:
            return Check(name, None, f"{loss:.3f}, from trained weights")
        if self.config.model.embedding_init == "counts":
            return Check(name, None, f"{loss:.3f}, from a table of counts")
        advice = "Too high: lower model.init_std. Too low: the targets may be visible in the input."
        is_near = -0.1 * uniform < loss - uniform < max(0.3, 0.15 * uniform)
        return Check(name, is_near, f"{loss:.3f}, and ln V = {uniform:.3f}", advice)

    def _attention(self, model: nn.Module) -> Check:
        name = "attention rows sum to 1, and the future has weight 0"
        layers = attention_weights(model, self.x[:1, :256]).values()
        if not layers:
            return Check(name, None, NO_ATTENTION)
        error = float(torch.stack([(w.sum(-1) - 1).abs().max() for w in layers]).max())
        future = float(torch.stack([weights.triu(1).abs().max() for weights in layers]).max())
        figure = f"sums are off by {error:.1e}; the future has {future:.2g}"
        advice = "Mask later positions with -inf, and then take the softmax over the last axis."
        return Check(name, error < 1e-4 and future == 0, figure, advice)

    def _causality(self, model: nn.Module) -> Check:
        x, change = self.x[:1], 0.0
        for is_training in (False, True):  # a BatchNorm mixes positions only while it trains
            logits = _logits_in_mode(model, x, is_training)
            for kept in {1, x.shape[1] // 2, x.shape[1] - 1} - {0}:
                later = (x[:, kept:] + 1) % self.config.model.vocab_size
                edited = _logits_in_mode(model, torch.cat([x[:, :kept], later], 1), is_training)
                change = max(change, _distance(edited[:, :kept], logits[:, :kept]))
        advice = "Something mixes positions without a causal mask: look for a mean, norm or shift."
        name = "later tokens cannot change earlier logits"
        parts = (getattr(self.config.model, key) for key in MODEL_KEYS)
        own = "".join(f", through {part.path.rpartition(':')[2]}" for part in parts if part)
        return Check(name, change < TOLERANCE, f"they change by {change:.1e}{own}", advice)

    def _gradients(self) -> Iterator[Check]:
        """A few real steps, which also give the forecast its pace."""
        probe = _StepProbe()
        trainer = self._trainer(self.train, self.config, probe)
        self.step_seconds, self.memory = math.inf, 0
        trainer.model.register_forward_hook(lambda *_: self._note_memory(trainer))
        while len(probe.norms) < STEPS_TO_MOVE and trainer.step < STEPS_TO_MOVE + MAX_OVERFLOWS:
            started = time.perf_counter()
            trainer.train_step()
            trainer.runtime.synchronize()
            self.step_seconds = min(self.step_seconds, time.perf_counter() - started)
            self._note_memory(trainer)
        few = fixed_subset(self.val, 2048)
        started = time.perf_counter()
        score(trainer.model, self.val, trainer.runtime.for_scoring(), indices=few)
        self.seconds_per_val_example = (time.perf_counter() - started) / len(few)

        trained = {name: p for name, p in trainer.model.named_parameters() if p.requires_grad}
        stuck = [
            name
            for name, parameter in trained.items()
            if name not in probe.with_gradient
            or torch.equal(parameter.cpu(), self.model.get_parameter(name))
        ]
        figure = f"{len(trained) - len(stuck)} of {len(trained)} within {STEPS_TO_MOVE} steps"
        figure += f" of {type(trainer.optimizer).__name__}"
        if self.config.optimizer.has_own_schedule:
            figure += f" on {self.config.optimizer.schedule.rpartition(':')[2]}"
        yield Check(
            "every parameter gets a gradient and moves",
            not stuck,
            figure + (f"; not {', '.join(stuck[:4])}" if stuck else ""),
            "Look for an unused layer, a .detach(), or a learning rate or lr_scale of nearly 0.",
        )
        norms = probe.norms or [(math.inf, math.inf)]
        limit = self.config.trainer.grad_norm_clip or math.inf
        is_sound = all(
            0 < before < 1000 and math.isclose(after, min(before, limit), rel_tol=1e-2)
            for before, after in norms
        )
        before, after = max(norms, key=lambda pair: (math.isnan(pair[0]), pair[0]))
        yield Check(
            "the gradient norm is sound, and is clipped",
            is_sound,
            f"at most {before:.3g} before clipping, and {after:.3g} after",
            "Lower optimizer.learning_rate or model.init_std, and make the loss a mean, not a sum.",
        )

    def _note_memory(self, trainer: Trainer) -> None:
        device = trainer.runtime.device
        if device.type == "cuda":
            self.memory = torch.cuda.max_memory_allocated(device)
        else:  # less the original model, which a run would not hold twice
            spare = sum(parameter.nbytes for parameter in self.model.parameters())
            self.memory = max(self.memory, psutil.Process().memory_info().rss - spare)

    def _repeatability(self, model: nn.Module) -> Check:
        with evaluating(model):
            change = _distance(model(self.x[:1], None)[0], model(self.x[:1], None)[0])
        advice = "Something random ignores eval(): pass training=self.training to F.dropout."
        return Check(
            "eval mode repeats itself", change == 0, f"runs differ by {change:.1e}", advice
        )

    def _cache(self, model: nn.Module) -> Check:
        name = "cached equals uncached"
        if not supports_cache(model):
            return Check(name, None, "forward takes no cache")
        text = self.x[0, :12].tolist()
        routes = (
            self._decoded(model, [text], [1], len(text) - 1, cache) for cache in (True, False)
        )
        change = _distance(*routes)
        advice = "A layer that reads earlier positions must keep them with cache.update()."
        return Check(name, change < TOLERANCE, f"logits differ by {change:.1e}", advice)

    def _batching(self, model: nn.Module) -> Check:
        """Texts of unequal length, as when sampling several prompts."""
        size, length = self.config.model.vocab_size, min(12, self.x.shape[1])
        texts = [((self.x[0, :length] + shift) % size).tolist() for shift in range(3)]
        steps = length // 2
        starts = [length - steps, 1, max(1, (length - steps) // 2)]
        together = self._decoded(model, texts, starts, steps, cache=True)
        rows = zip(texts, starts, strict=True)
        alone = [self._decoded(model, [text], [start], steps, cache=True) for text, start in rows]
        change = _distance(together, torch.cat(alone))
        advice = (
            "Something mixes the rows of a batch, or takes them to be equally long. With a cache, "
            "get the positions from mingpt.layers.positions() or distances()."
        )
        name = "decoding in a batch equals decoding alone"
        return Check(name, change < TOLERANCE, f"logits differ by {change:.1e}", advice)

    @torch.inference_mode()
    def _decoded(
        self, model: nn.Module, texts: list[list[int]], starts: list[int], steps: int, cache: bool
    ) -> Tensor:
        """[rows, steps + 1, V]: the logits after each text's start, and then token by token."""
        options, block_size = SampleConfig(cache=cache), self.config.model.block_size
        outputs, kept = [], None
        for step in range(steps + 1):
            contexts = [text[: start + step] for text, start in zip(texts, starts, strict=True)]
            if kept:
                logits = decode(model, [context[-1] for context in contexts], kept)
            else:
                logits, kept = prefill(model, contexts, block_size, options)
            outputs.append(torch.from_numpy(logits))
        return torch.stack(outputs, dim=1)

    def _overfitting(self) -> Check:
        """One example, since two that start alike and then differ could never both be learned."""
        config = self.config.with_values("trainer", batch_size=1, token_noise=0.0).with_values(
            "optimizer", schedule="constant", warmup_iters=10, weight_decay=0.0
        )
        x, y = self.x[0], self.y[0]
        if x.shape == y.shape and (y[:64] >= 0).any():
            x, y = x[:64], y[:64]
            if config.model.class_:  # it may see as little as a bigram, so each token counts once
                is_repeated = (x[:, None] == x).tril(-1).any(dim=1)
                y = y.masked_fill(is_repeated, IGNORED) if (y[~is_repeated] >= 0).any() else y
        trainer = self._trainer([(x, y)], config)
        loss = math.inf
        while trainer.step < OVERFIT_STEPS and not loss < OVERFIT_TARGET and not math.isnan(loss):
            trainer.train_step()
            loss = float(trainer.loss)
        advice = "Try another optimizer.learning_rate, and check that y follows from x."
        figure = f"loss {loss:.3f} after {trainer.step} steps"
        return Check("one batch can be overfitted", loss < OVERFIT_TARGET, figure, advice)

    def _overlap(self) -> Check:
        share, unit = shared_with_training(self.train, self.val)
        return Check(
            "validation is not in training",
            share <= MAX_SHARED_VALIDATION,
            f"{share:.1%} of its {unit} also stand there",
            "val_loss will flatter the model. Remove repeats, or give a separate data.val_source.",
        )

    def _lengths(self) -> Check:
        name = "most examples fit the context"
        if not isinstance(self.train, ExampleDataset):
            return Check(name, None, "the data is not a list of examples")
        share = self.train.share_too_long()
        figure = f"{share:.0%} are longer than the block_size of {self.train.block_size}"
        advice = "The model never sees such an example from start to end. Raise model.block_size."
        return Check(name, share <= 0.5, figure, advice)

    def forecast(self) -> Forecast:
        """From the pace of the real steps in `checks`, which must have run."""
        settings = self.config.trainer
        subset = len(fixed_subset(self.val, settings.eval_tokens))
        evaluations = math.ceil(settings.max_iters / settings.eval_interval) + 1
        scored = evaluations * subset + (len(self.val) if subset < len(self.val) else 0)
        seconds = settings.max_iters * self.step_seconds + scored * self.seconds_per_val_example
        is_stream = isinstance(self.train, TokenDataset) and self.train.is_stream
        examples = len(self.train.ids) / self.train.block_size if is_stream else len(self.train)
        return Forecast(seconds, self.memory, settings.max_iters * settings.batch_size / examples)


@torch.no_grad()
def _logits_in_mode(model: nn.Module, x: Tensor, is_training: bool) -> Tensor:
    """Dropout draws the same masks each time."""
    with generators_preserved():
        logits = model.train(is_training)(x.expand(2, *x.shape[1:]), None)[0]
    model.eval()
    return logits


def _distance(a: Tensor, b: Tensor) -> float:
    """The largest difference, as a share of the largest value."""
    return float(((a - b).abs().max() / b.abs().max().clamp(min=1e-9)).nan_to_num(math.inf))
