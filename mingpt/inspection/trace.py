"""Every tensor of one training step and of one generated token."""

import time
from typing import Any

import torch
from torch import nn

from mingpt.data.batches import Batch
from mingpt.data.tokenizers import Tokenizer
from mingpt.errors import UserError
from mingpt.hardware.engine import MAX_OVERFLOWS
from mingpt.hardware.kernels import explicit_attention
from mingpt.hardware.kernels.usage import watching_kernels
from mingpt.hardware.runtime import Runtime, evaluating
from mingpt.inference.language_model import LanguageModel
from mingpt.inspection.probes import attention_layers
from mingpt.inspection.recorder import MAX_VALUE_POSITIONS, Recorder, Row
from mingpt.layers.kv_cache import KVCache, supports_cache
from mingpt.model import IGNORED
from mingpt.trainer import Callback, Trainer


class _StepWatcher(Callback):
    """Adds the rows between the loss and the moved weights."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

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
        recorder.add("clip", note=note, grad_norm=float(trainer.grad_norm)).seconds = 0
        self.before = {name: parameter.detach().clone() for name, parameter in trained.items()}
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
            row = self.recorder.add(f"update.{name}", update, grad_norm=self.grad_norms[name])
            row.update_norm, row.seconds = float(update.norm()), 0


def trace_model(
    lm: LanguageModel, dataset: Any = None, text: str | None = None, with_values: bool = False
) -> list[Row]:
    """One step on `text`, on a batch of `dataset`, or with neither on the model's own words.

    The step moves the weights in memory, so `lm` should not be one that is still needed.
    """
    if lm.lacks_own_optimizer:
        raise UserError(
            "This model was trained with an optimiser or schedule of its own, and a checkpoint "
            "never runs code. If you trust that code, name the run: --config RUN"
        )
    config = lm.config.with_values("trainer", compile=False, activation_checkpointing=False)
    if text is not None or dataset is None:
        dataset = [_example(lm, text)]
        config = config.with_values("trainer", batch_size=1, token_noise=0.0)
    trainer = Trainer(lm.model, dataset, config)
    with trainer.engine.session():
        return _trace_step(trainer, lm.tokenizer, with_values)


def _example(lm: LanguageModel, text: str | None) -> tuple[list[int], list[int]]:
    """Inputs and targets as in training. A model that answers prompts is given `text` as one."""
    block_size, data = lm.config.model.block_size, lm.config.data
    first_target = 1
    if text is None or data.has_responses:
        sample = lm.sample(text, num_samples=1, max_new_tokens=min(block_size, 64), seed=0)[0]
        prompt = lm.prompt_ids(sample.prompt)[-block_size:]  # a long prompt loses its start
        ids = (prompt + sample.ids)[:block_size]
        if data.has_responses:
            first_target = len(prompt)
    else:
        ids = lm.prompt_ids(text) if data.format == "lines" else lm.tokenizer.encode(text)
    if lm.tokenizer.boundary is not None and (data.format != "text" or text is None):
        ids.append(lm.tokenizer.boundary)
    if not 2 <= len(ids) <= block_size + 1:
        raise UserError(
            f"The text must give 2 to {block_size + 1} tokens, and it gives {len(ids)}."
        )
    return ids[:-1], [IGNORED] * (first_target - 1) + ids[first_target:]


def _trace_step(trainer: Trainer, tokenizer: Tokenizer, with_values: bool) -> list[Row]:
    """Train one step and record it. Of several micro-batches, the first is shown."""
    model, runtime = trainer.model, trainer.runtime
    batch = trainer.batches[0].parts(trainer.settings.micro_batch_size)[0]
    kernels = _kernels_of_a_step(trainer, batch)

    recorder = Recorder(model, runtime, with_values)
    length = batch.x.shape[1] if batch.lengths is None else batch.lengths[0]
    ids = batch.x[0, :length].tolist()
    whole = [*ids, int(batch.y[0, length - 1])] if batch.y.shape == batch.x.shape else ids
    whole = [token for token in whole if token != IGNORED]
    text = tokenizer.decode(whole)
    recorder.add("text", note=repr(text[:60]) + ("…" if len(text) > 60 else "")).seconds = 0
    row = recorder.add("ids", torch.tensor(whole), "T+1", note="the first example")
    row.values, row.seconds = whole[: MAX_VALUE_POSITIONS + 1] if with_values else None, 0

    # The prediction comes first. After the update, the model would have been trained on this text.
    prediction = _trace_next_token(model, runtime, ids, tokenizer, cached=False)
    if supports_cache(model) and len(ids) > 1:
        prediction += _trace_next_token(model, runtime, ids, tokenizer, cached=True)

    watcher = _StepWatcher(recorder)
    trainer.callbacks.append(watcher)
    first_row = len(recorder.rows)
    for _ in range(1 + MAX_OVERFLOWS):  # float16 drops steps until its loss scale is low enough
        del recorder.rows[first_row:]
        recorder.counted.clear()
        trainer.step = 0
        with explicit_attention(model), recorder.watching():
            trainer.train_step()
        if not trainer.engine.has_overflowed:
            break
    watcher.on_step_end(trainer)
    return [*recorder.rows, *prediction, kernels]


def _kernels_of_a_step(trainer: Trainer, batch: Batch) -> Row:
    """Which fast kernels a real step uses. This also warms them up, as first calls are slow."""
    model, runtime = trainer.model, trainer.runtime
    x, y = runtime.to_device(batch.x), runtime.to_device(batch.y)
    with runtime.autocast(), watching_kernels(model.train()) as names:
        model(x, y)
    if trainer.engine.fuses_head:
        names.pop("chunked cross-entropy", None)
        names["fused head and loss"] = None
    with runtime.autocast(), explicit_attention(model):
        loss = model(x, y)[1]
    loss.backward()
    return Row("kernels", note=", ".join(names) or "plain: only the modules as they are written")


def _trace_next_token(
    model: nn.Module, runtime: Runtime, ids: list[int], tokenizer: Tokenizer, cached: bool
) -> list[Row]:
    """The token after `ids`: from all of them, or from the last one and a cache of the others."""
    x = torch.tensor([ids], device=runtime.device)
    for _ in range(2):  # the first pass warms the kernels up
        recorder, cache = Recorder(model, runtime), KVCache(1, len(ids))
        with evaluating(model), explicit_attention(model):
            if cached:
                model(x[:, :-1], cache=cache)
                cache.advance(len(ids) - 1)
            with recorder.watching():
                logits, _loss = model(x[:, -1:], cache=cache) if cached else model(x, None)

    branch = "generate.cached" if cached else "generate.uncached"
    first = f"h.{min(attention_layers(model), default=0)}.attn"
    telling = {"x": "x", f"{first}.k": "k", f"{first}.scores": "scores"}
    rows = [
        Row(f"{branch}.{telling[row.name]}", row.shape, row.symbols, row.dtype)
        for row in recorder.rows
        if row.name in telling
    ]
    probability, token = logits[0, -1, : tokenizer.vocab_size].softmax(-1).max(-1)
    note = f"next: '{tokenizer.label(int(token))}' with p = {float(probability):.4f}"
    total = recorder.add(f"{branch}.logits", logits[:, -1], "B V", note=note)
    total.flops = sum(row.flops for row in recorder.rows)
    total.seconds = sum(row.seconds for row in recorder.rows)
    if cached:
        size = sum(buffer.nbytes for buffers in cache.buffers.values() for buffer in buffers)
        rows.append(Row(f"{branch}.cache", bytes=size, note="what all layers keep of S positions"))
    return [*rows, total]
