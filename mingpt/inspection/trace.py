"""Every tensor of one training step and of one generated token."""

import time
from typing import Any

import torch
from torch import nn

from mingpt.data.tokenizers import Tokenizer
from mingpt.errors import UserError
from mingpt.hardware.memory import explaining_out_of_memory
from mingpt.hardware.runtime import Runtime
from mingpt.inference.language_model import LanguageModel
from mingpt.inspection.probes import explicit_attention
from mingpt.inspection.recorder import MAX_VALUE_POSITIONS, Recorder, Row
from mingpt.model import IGNORED, KVCache
from mingpt.sampling import takes_cache
from mingpt.scoring import evaluating
from mingpt.trainer import MEMORY_ADVICE, Callback, Trainer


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
        note = f"gradient norm {float(trainer.grad_norm):.4g} -> {after:.4g}"
        recorder.add("clip", note=note, grad_norm=float(trainer.grad_norm)).seconds = 0
        self.before = {name: parameter.detach().clone() for name, parameter in trained.items()}
        recorder.clock = time.perf_counter()

    def on_step_end(self, trainer: Trainer) -> None:
        state = [tensor for entry in trainer.optimizer.state.values() for tensor in entry.values()]
        note = f"{trainer.config.optimizer.name} at a rate of {trainer.learning_rate:.3g}"
        self.recorder.add("optimizer", bytes=sum(tensor.nbytes for tensor in state), note=note)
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
    config = lm.config.with_values("trainer", compile=False, activation_checkpointing=False)
    if text is not None or dataset is None:
        ids = _example_ids(lm, text)
        dataset = [(ids[:-1], ids[1:])]
        config = config.with_values("trainer", batch_size=1)
    with explaining_out_of_memory(MEMORY_ADVICE):
        return _trace_step(Trainer(lm.model, dataset, config), lm.tokenizer, with_values)


def _example_ids(lm: LanguageModel, text: str | None) -> list[int]:
    block_size, data_format = lm.config.model.block_size, lm.config.data.format
    if text is None:
        sample = lm.sample(num_samples=1, max_new_tokens=min(block_size, 64), seed=0)[0]
        ids = (lm.prompt_ids(sample.prompt) + sample.ids)[:block_size]
    else:
        ids = lm.prompt_ids(text) if data_format == "lines" else lm.tokenizer.encode(text)
    if lm.tokenizer.boundary is not None and (data_format != "text" or text is None):
        ids.append(lm.tokenizer.boundary)
    if not 2 <= len(ids) <= block_size + 1:
        raise UserError(
            f"The text must give 2 to {block_size + 1} tokens, and it gives {len(ids)}."
        )
    return ids


def _trace_step(trainer: Trainer, tokenizer: Tokenizer, with_values: bool) -> list[Row]:
    """Train one step and record it. Of several micro-batches, the first is shown."""
    model, runtime = trainer.model, trainer.runtime
    batch = trainer.batch_for(trainer.step).parts(trainer.settings.micro_batch_size)[0]
    with explicit_attention(model), runtime.autocast():  # kernels are slow on their first call
        model(runtime.put(batch.x), runtime.put(batch.y))[1].backward()

    recorder = Recorder(model, runtime, with_values)
    length = batch.x.shape[1] if batch.lengths is None else batch.lengths[0]
    ids = batch.x[0, :length].tolist()
    whole = [*ids, int(batch.y[0, length - 1])] if batch.y.shape == batch.x.shape else ids
    whole = [token for token in whole if token != IGNORED]
    text = tokenizer.decode(whole)
    recorder.add("text", note=repr(text[:60]) + ("…" if len(text) > 60 else "")).seconds = 0
    row = recorder.add("ids", torch.tensor(whole), "T+1", note="the first example")
    row.values, row.seconds = whole[: MAX_VALUE_POSITIONS + 1] if with_values else None, 0

    watcher = _StepWatcher(recorder)
    trainer.callbacks.append(watcher)
    with explicit_attention(model), recorder.watching():
        trainer.train_step()
    watcher.on_step_end(trainer)
    trainer.callbacks.remove(watcher)

    rows = recorder.rows + _trace_next_token(model, runtime, ids, tokenizer, cached=False)
    if takes_cache(model) and len(ids) > 1:
        rows += _trace_next_token(model, runtime, ids, tokenizer, cached=True)
    return rows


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
            with recorder.watching():
                logits, _loss = model(x[:, -1:], cache=cache) if cached else model(x, None)

    branch = "generate.cached" if cached else "generate.uncached"
    telling = {"x": "x", "h.0.attn.k": "k", "h.0.attn.scores": "scores"}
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
    total.bytes += sum(buffer.nbytes for buffer in cache.buffers.values())
    return [*rows, total]
