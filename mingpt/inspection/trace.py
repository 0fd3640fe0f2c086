"""Every tensor of one training step and of one generated token, recorded by hooks."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mingpt.data.batches import Batch
from mingpt.data.tokenizers import Tokenizer
from mingpt.devices import Runtime, explaining_out_of_memory
from mingpt.errors import UserError
from mingpt.inspection.probes import explicit_attention
from mingpt.language_model import LanguageModel
from mingpt.model import GPT, IGNORED, AttentionCore, Block, KVCache, TokenLoss, TokenShift
from mingpt.sampling import takes_cache
from mingpt.scoring import evaluating
from mingpt.trainer import MEMORY_ADVICE, Callback, Trainer

MAX_VALUE_POSITIONS = 16  # `--values` is for checking by hand
_NORMS = (nn.LayerNorm, nn.RMSNorm)
_GPT_NAMES = {"wte": "token_embeddings", "wpe": "position_embeddings", "lm_head": "logits"}


@dataclass
class Row:
    name: str  # a dotted path, which is also its place in the tree
    shape: list[int] = field(default_factory=list)
    symbols: list[str] = field(default_factory=list)
    dtype: str = ""
    parameters: int = 0
    flops: int = 0
    bytes: int = 0
    seconds: float = 0.0  # since the row before
    note: str = ""
    grad_norm: float | None = None
    update_norm: float | None = None
    values: Any = None

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value not in (None, "")}


class Recorder:
    """Collects rows. The time that it takes itself is left out of theirs."""

    def __init__(self, model: nn.Module, runtime: Runtime, with_values: bool = False) -> None:
        self.model, self.runtime, self.with_values = model, runtime, with_values
        self.rows: list[Row] = []
        self.counted: set[Tensor] = set()  # a tied matrix has its parameters only once
        self.clock = time.perf_counter()

    def add(self, name: str, tensor: Tensor | None = None, symbols: str = "", **facts: Any) -> Row:
        self.runtime.synchronize()
        row = Row(name, seconds=time.perf_counter() - self.clock, **facts)
        if tensor is not None:
            row.shape, row.dtype = list(tensor.shape), str(tensor.dtype).removeprefix("torch.")
            row.bytes = tensor.numel() * tensor.element_size()
            row.symbols = symbols.split() if len(symbols.split()) == tensor.dim() else []
        self.rows.append(row)
        self.clock = time.perf_counter()
        return row

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record the model's next forward pass. Any further ones in the block go unrecorded."""
        with ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if isinstance(module, AttentionCore):
                    attention = name.removesuffix(".core")
                    enter = partial(self._attention_inputs, attention)
                    softmax = module.softmax
                    hooks.enter_context(module.register_forward_pre_hook(enter))
                    scores = partial(self._scores, attention)
                    hooks.enter_context(softmax.register_forward_pre_hook(scores))
                if name:
                    hooks.enter_context(module.register_forward_hook(partial(self._output, name)))
                if isinstance(module, TokenLoss):
                    hooks.enter_context(module.register_forward_pre_hook(self._loss_inputs))
            hooks.enter_context(self.model.register_forward_pre_hook(self._inputs))
            hooks.enter_context(self.model.register_forward_hook(lambda *_: hooks.close()))
            yield

    def _inputs(self, model: nn.Module, arguments: tuple[Any, ...]) -> None:
        self.clock = time.perf_counter()
        notes = {"x": "the ids", "y": "x moved on by one; -1 is not scored"}
        for (name, note), tensor in zip(notes.items(), arguments, strict=False):
            if isinstance(tensor, Tensor):
                row = self.add(name, tensor, "B T", note=note)
                if self.with_values and tensor.dim() == 2:
                    row.values = tensor[0, :MAX_VALUE_POSITIONS].tolist()

    def _attention_inputs(self, name: str, _: nn.Module, arguments: tuple[Any, ...]) -> None:
        q, k, v = arguments[:3]
        self.scores_shape = (*q.shape[:3], k.shape[2])
        self.attention_flops = 2 * q.numel() * k.shape[2]  # of q·k, and again of the mix
        heads = "H" if k.shape[1] == q.shape[1] else "Hkv"
        positions = "T" if k.shape[2] == q.shape[2] else "S"
        self.add(f"{name}.q", q, "B H T D")
        self.add(f"{name}.k", k, f"B {heads} {positions} D")
        self.add(f"{name}.v", v, f"B {heads} {positions} D")

    def _scores(self, name: str, _: nn.Module, arguments: tuple[Tensor]) -> None:
        (scores,) = arguments
        note = "q·k / √D, masked"
        self.add(f"{name}.scores", scores, "B H T T", flops=self.attention_flops, note=note)

    def _loss_inputs(self, _: nn.Module, arguments: tuple[Tensor, Tensor]) -> None:
        logits, targets = arguments
        self.add("flat_logits", logits, "B·T V")
        row = self.add("flat_targets", targets, "B·T")
        if self.with_values:
            places = (targets != IGNORED).nonzero()[:MAX_VALUE_POSITIONS, 0]
            losses = (
                -logits[places]
                .detach()
                .float()
                .log_softmax(-1)[range(len(places)), targets[places]]
            )
            columns = places, targets[places], (-losses).exp(), losses
            keys = ("position", "target", "probability", "loss")
            table = zip(*(column.tolist() for column in columns), strict=True)
            row.values = [dict(zip(keys, line, strict=True)) for line in table]

    def _output(self, name: str, module: nn.Module, arguments: Any, output: Any) -> None:
        if not isinstance(output, Tensor):
            return
        own = [p for p in module.parameters(recurse=False) if p not in self.counted]
        self.counted.update(own)
        size = sum(parameter.numel() for parameter in own)
        if name.endswith(".core.softmax"):
            name = name.replace(".core.softmax", ".weights")
            row = self.add(name, output, "B H T T", note="softmax: each row sums to 1")
            if self.with_values:
                row.values = output[0, :, :MAX_VALUE_POSITIONS, :MAX_VALUE_POSITIONS].tolist()
        elif isinstance(module, AttentionCore):
            name = name.removesuffix(".core")
            if self.rows[-1].name == f"{name}.v":
                unstored = torch.empty(self.scores_shape, dtype=output.dtype, device="meta")
                note = "inside the fused kernel, and never stored"
                self.add(
                    f"{name}.weights", unstored, "B H T T", flops=self.attention_flops, note=note
                )
            self.add(
                f"{name}.output", output, "B H T D", flops=self.attention_flops, note="weights · v"
            )
        elif isinstance(module, Block):
            self.add(f"{name}.output", output, "B T C", note="x + attention + MLP")
        elif isinstance(module, TokenLoss):
            self.add("loss", output, note=f"{output.item():.4f}, the mean of -ln p(target)")
        elif own or isinstance(module, (nn.Linear, nn.Embedding, TokenShift, *_NORMS)):
            flops = 2 * output.numel() * module.in_features if isinstance(module, nn.Linear) else 0
            symbols = self._symbols(name, output)
            if isinstance(self.model, GPT) and name in _GPT_NAMES:
                name, note = _GPT_NAMES[name], name + ("" if own else ", tied to wte")
            else:
                note = ""
            self.add(name, output, symbols, parameters=size, flops=flops, note=note)

    def _symbols(self, name: str, output: Tensor) -> str:
        if not isinstance(self.model, GPT):
            return ""
        if output.dim() == 4:
            return "B H T D" if output.shape[1] == self.model.config.n_head else "B Hkv T D"
        multiple, rest = divmod(output.shape[-1], self.model.config.n_embd)
        width = str(output.shape[-1]) if rest else f"{multiple if multiple > 1 else ''}C"
        return f"{1 if name == 'wpe' else 'B'} T {'V' if name == 'lm_head' else width}"


def trace_forward(model: nn.Module, batch: Batch, runtime: Runtime) -> list[Row]:
    recorder = Recorder(model, runtime)
    with recorder.watching(), runtime.autocast():
        model(runtime.put(batch.x), runtime.put(batch.y))
    return recorder.rows


class _StepWatcher(Callback):
    """Adds the rows between the loss and the moved weights."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def on_before_step(self, trainer: Trainer) -> None:
        recorder = self.recorder
        trained = {name: p for name, p in trainer.model.named_parameters() if p.grad is not None}
        forward_flops = sum(row.flops for row in recorder.rows)
        size = sum(parameter.nbytes for parameter in trained.values())
        note = "a gradient for each weight; FLOPs are twice the forward pass's"
        recorder.add("backward", flops=2 * forward_flops, bytes=size, note=note)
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
    return recorder.rows + _trace_generation(model, runtime, ids, tokenizer)


def _trace_generation(
    model: nn.Module, runtime: Runtime, ids: list[int], tokenizer: Tokenizer
) -> list[Row]:
    """The token after `ids`: from all of them, and then from the last one and a cache."""
    x = torch.tensor([ids], device=runtime.device)
    rows = []
    for route in ("uncached", "cached") if takes_cache(model) and len(ids) > 1 else ("uncached",):
        for _ in range(2):  # the first pass warms the kernels up
            recorder, cache = Recorder(model, runtime), KVCache(1, len(ids))
            with evaluating(model), explicit_attention(model):
                if route == "cached":
                    model(x[:, :-1], cache=cache)
                with recorder.watching():
                    logits = model(x[:, -1:], cache=cache) if route == "cached" else model(x, None)
        probability, token = logits[0][0, -1, : tokenizer.vocab_size].softmax(-1).max(-1)
        shown = [r for r in recorder.rows if r.name in ("x", "h.0.attn.k", "h.0.attn.scores")]
        for row in shown:
            row.symbols = (
                ["B", "H", "T", "S"] if route == "cached" and "scores" in row.name else row.symbols
            )
            rows.append(
                Row(
                    f"generate.{route}.{row.name.split('.')[-1]}", row.shape, row.symbols, row.dtype
                )
            )
        note = f"next: '{tokenizer.label(int(token))}' with p = {float(probability):.4f}"
        total = recorder.add(f"generate.{route}.logits", logits[0][:, -1], "B V", note=note)
        total.flops = sum(row.flops for row in recorder.rows)
        total.seconds = sum(row.seconds for row in recorder.rows)
        total.bytes += sum(buffer.nbytes for buffer in cache.buffers.values())
        rows.append(total)
    return rows
