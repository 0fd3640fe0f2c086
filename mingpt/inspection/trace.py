"""Every tensor of one training step and of one generated token."""

import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from mingpt.data.batches import Batch
from mingpt.errors import UserError
from mingpt.hardware.engine import MAX_OVERFLOWS
from mingpt.hardware.kernels.usage import watching_kernels
from mingpt.hardware.runtime import evaluating
from mingpt.inference.language_model import LanguageModel
from mingpt.inspection.recorder import MAX_VALUE_POSITIONS, Recorder, Row
from mingpt.inspection.weight_update import WeightUpdate
from mingpt.layers.kv_cache import KVCache, supports_cache
from mingpt.model import IGNORED
from mingpt.support.terminal import progress_bar
from mingpt.tensors.holding import first_example
from mingpt.tensors.sites import attention_sites
from mingpt.trainer import Callback, Trainer


@dataclass
class TracedStep:
    rows: list[Row] = field(default_factory=list)
    # The rest is about the one tensor or weight that was to be kept.
    tensor: Tensor | None = None
    gradient: Tensor | None = None
    ids: Tensor | None = None  # [B, T]: the tokens at its positions
    update: WeightUpdate | None = None


def trace_step(
    lm: LanguageModel,
    dataset: Any = None,
    text: str | None = None,
    with_values: bool = False,
    keep: str | None = None,
    step: int = 1,
) -> TracedStep:
    """Train on `text`, on `dataset`, or with neither on the model's own words, up to `step`.

    That moves the weights in memory, so `lm` should not be one that is still needed.
    """
    if lm.lacks_own_optimizer:
        raise UserError(
            "This model was trained with an optimiser or schedule of its own, and a checkpoint "
            "never runs code. If you trust that code, name the run: --config RUN"
        )
    config = lm.config.with_values("trainer", compile=False, activation_checkpointing=False)
    if step > config.trainer.max_iters:
        raise UserError(f"--step can be at most trainer.max_iters, {config.trainer.max_iters}.")
    if text is not None or dataset is None:
        dataset = [lm.example(text)]
        config = config.with_values("trainer", batch_size=1, token_noise=0.0)
        for module in lm.model.modules():  # so the numbers are the model's own, as in `lm.trace`
            if isinstance(module, nn.Dropout):
                module.p = 0.0
        if (dataset[0][1] == IGNORED).all():
            raise UserError("One token has no loss. Give a longer text.")
    trainer = Trainer(lm.model, dataset, config, tokenizer=lm.tokenizer)
    with trainer.engine.session():
        with progress_bar("Training up to that step", step) as advance:
            for _ in range(step - 1):
                trainer.train_step()
                advance(1)
        return _trace_step(trainer, with_values, keep)


def _trace_step(trainer: Trainer, with_values: bool, keep: str | None) -> TracedStep:
    """Of several micro-batches, the first is shown."""
    model, step, traced = trainer.model, trainer.step, TracedStep()
    assert trainer.tokenizer
    parts = trainer.batches[step].parts(trainer.settings.micro_batch_size)
    batch = parts[0]
    kernels = _kernels_of_a_step(trainer, batch)

    recorder = Recorder(model, trainer.config.model, trainer.runtime, with_values, keep)
    length = batch.x.shape[1] if batch.lengths is None else batch.lengths[0]
    ids = first_example(batch.x, batch.y, length)
    text = trainer.tokenizer.decode(ids.tolist())
    recorder.add("text", note=repr(text[:60]) + ("…" if len(text) > 60 else ""), seconds=0)
    note = "the first example" + f", of the first of {len(parts)} micro-batches" * (len(parts) > 1)
    symbol = "T+1" if len(ids) > length else "T"
    row = recorder.add("ids", ids, symbols=[symbol], note=note, seconds=0)
    row.values = ids[: MAX_VALUE_POSITIONS + 1].tolist() if with_values else None

    # The prediction comes first. After the update, the model would have been trained on this text.
    x = trainer.runtime.to_device(batch.x[:1, :length])
    prediction = _trace_next_token(trainer, x, traced, keep, cached=False)
    if supports_cache(model) and length > 1:
        prediction += _trace_next_token(trainer, x, traced, keep, cached=True)

    watcher = _StepWatcher(recorder)
    trainer.callbacks.append(watcher)
    first_row = len(recorder.rows)
    for _ in range(1 + MAX_OVERFLOWS):  # float16 drops steps until its loss scale is low enough
        del recorder.rows[first_row:]
        recorder.counted.clear()
        trainer.step, loss_scale = step, trainer.engine.scaler.get_scale()
        with recorder.watching():
            trainer.train_step()
        if not trainer.engine.has_overflowed:
            break
    watcher.on_step_end(trainer)

    traced.rows, traced.update = [*recorder.rows, *prediction, kernels], watcher.update
    if (kept := recorder.kept) is not None:
        traced.tensor, traced.ids = kept.detach(), ids[None] if keep == "ids" else batch.x
        traced.gradient = None if kept.grad is None else kept.grad / loss_scale
    return traced


class _StepWatcher(Callback):
    """Adds the rows between the loss and the moved weights."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.update: WeightUpdate | None = None

    def on_before_step(self, trainer: Trainer) -> None:
        recorder = self.recorder
        trained = {name: p for name, p in trainer.model.named_parameters() if p.grad is not None}
        # Each product has a gradient for both its factors, less the weights that LoRA freezes.
        flops = sum(row.flops * (1 if row.name.endswith(".base") else 2) for row in recorder.rows)
        size = sum(parameter.nbytes for parameter in trained.values())
        note = "a gradient for each weight"
        recorder.add("backward", flops=flops, bytes=size, note=note)
        self.grad_norms = {
            n: float(p.grad.norm()) for n, p in trained.items() if p.grad is not None
        }
        after = sum(norm**2 for norm in self.grad_norms.values()) ** 0.5
        note = f"L2 norm of all gradients: {float(trainer.grad_norm):.4g} -> {after:.4g}"
        recorder.add("clip", note=note, grad_norm=float(trainer.grad_norm), seconds=0)
        self.before = {name: parameter.detach().clone() for name, parameter in trained.items()}
        kept = (recorder.keep or "").removeprefix("update.")
        if kept in dict(trainer.model.named_parameters(remove_duplicate=False)):
            self.update = WeightUpdate(trainer, kept)
        recorder.clock = time.perf_counter()

    def on_step_end(self, trainer: Trainer) -> None:
        entries = [entry for entry in trainer.optimizer.state.values() if isinstance(entry, dict)]
        size = sum(t.nbytes for entry in entries for t in entry.values() if torch.is_tensor(t))
        note = f"{type(trainer.optimizer).__name__} at a rate of {trainer.scheduler.used:.3g}"
        if trainer.config.optimizer.has_own_schedule:
            note += f" from {trainer.config.optimizer.schedule.rpartition(':')[2]}"
        self.recorder.add("optimizer", bytes=size, note=f"{note}; the memory is its state")
        for name, before in self.before.items():
            update = trainer.model.get_parameter(name).detach() - before
            norms = {"grad_norm": self.grad_norms[name], "update_norm": float(update.norm())}
            self.recorder.add(f"update.{name}", update, seconds=0, **norms)


def _kernels_of_a_step(trainer: Trainer, batch: Batch) -> Row:
    """Which fast kernels a real step uses. This also warms them up, as first calls are slow."""
    model, runtime = trainer.model, trainer.runtime
    x, y = runtime.to_device(batch.x), runtime.to_device(batch.y)
    with runtime.autocast(), watching_kernels(model.train()) as names:
        model(x, y)
    if trainer.engine.fuses_head:
        names.pop("chunked cross-entropy", None)
        names["fused head and loss"] = None
    with runtime.autocast(), Recorder(model, trainer.config.model, runtime).watching():
        loss = model(x, y)[1]
    loss.backward()
    return Row("kernels", note=", ".join(names) or "plain: only the modules as they are written")


def _trace_next_token(
    trainer: Trainer, x: Tensor, traced: TracedStep, keep: str | None, cached: bool
) -> list[Row]:
    """The token after `x`: from all its tokens, or from the last and a cache of the others."""
    model, tokenizer, length = trainer.model, trainer.tokenizer, x.shape[1]
    assert tokenizer
    branch = "generate.cached" if cached else "generate.uncached"
    shown = {"x": f"{branch}.x"}  # the rows in which the two ways differ most
    for role in ("k", "scores"):
        shown |= {s.name: f"{branch}.{role}" for s in [*attention_sites(model, role).values()][:1]}
    kept = next((name for name in shown if shown[name] == keep), None)
    for _ in range(2):  # the first pass warms the kernels up
        recorder = Recorder(model, trainer.config.model, trainer.runtime, keep=kept)
        cache = KVCache(1, length)
        with evaluating(model):
            if cached:
                model(x[:, :-1], cache=cache)
                cache.advance(length - 1)
            with recorder.watching():
                logits, _loss = model(x[:, -1:], cache=cache) if cached else model(x, None)

    rows = [
        Row(shown[row.name], row.shape, row.symbols, row.dtype)
        for row in recorder.rows
        if row.name in shown
    ]
    probability, token = logits[0, -1, : tokenizer.vocab_size].softmax(-1).max(-1)
    note = f"next: '{tokenizer.label(int(token))}' with p = {float(probability):.4f}"
    total = recorder.add(f"{branch}.logits", logits[:, -1], symbols=["B", "V"], note=note)
    total.flops = sum(row.flops for row in recorder.rows)
    total.seconds = sum(row.seconds for row in recorder.rows)
    if keep == total.name or recorder.kept is not None:
        traced.tensor, traced.ids = logits[:, -1] if keep == total.name else recorder.kept, x
    if cached:
        size = sum(buffer.nbytes for buffers in cache.buffers.values() for buffer in buffers)
        rows.append(Row(f"{branch}.cache", bytes=size, note="what all layers keep of S positions"))
    return [*rows, total]
