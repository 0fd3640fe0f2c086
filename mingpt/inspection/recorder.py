"""Hooks that turn one forward pass into rows: a tensor, its shape and its cost."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mingpt.data.batches import Batch
from mingpt.hardware.runtime import Runtime
from mingpt.inspection.probes import blocks_of
from mingpt.model import GPT, IGNORED, AttentionCore, TokenLoss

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
    scored: int | None = None  # of the targets, how many the loss counts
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
        self.blocks = blocks_of(model)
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
        symbols = "B H T T" if scores.shape[2] == scores.shape[3] else "B H T S"
        self.add(f"{name}.scores", scores, symbols, flops=self.attention_flops, note=note)

    def _attention_output(self, name: str, output: Tensor) -> None:
        flops = self.attention_flops
        if self.rows[-1].name == f"{name}.v":
            unstored = torch.empty(self.scores_shape, dtype=output.dtype, device="meta")
            note = "inside the fused kernel, and never stored"
            self.add(f"{name}.weights", unstored, "B H T T", flops=flops, note=note)
        self.add(f"{name}.output", output, "B H T D", flops=flops, note="weights · v")

    def _loss_inputs(self, _: nn.Module, arguments: tuple[Tensor, Tensor]) -> None:
        logits, targets = arguments
        self.add("flat_logits", logits, "B·T V")
        row = self.add("flat_targets", targets, "B·T")
        row.scored = int((targets != IGNORED).sum())
        if self.with_values:
            places = (targets != IGNORED).nonzero()[:MAX_VALUE_POSITIONS, 0]
            chances = logits[places].detach().float().softmax(-1)
            chances = chances[range(len(places)), targets[places]]
            columns = places, targets[places], chances, -chances.log()
            keys = ("position", "target", "probability", "loss")
            table = zip(*(column.tolist() for column in columns), strict=True)
            row.values = [dict(zip(keys, line, strict=True)) for line in table]

    def _output(self, name: str, module: nn.Module, arguments: Any, output: Any) -> None:
        if not isinstance(output, Tensor):
            return
        own = [p for p in module.parameters(recurse=False) if p not in self.counted]
        self.counted.update(own)
        size = sum(parameter.numel() for parameter in own)
        own_class = _users_class(module)
        if name.endswith(".core.softmax"):
            name = name.replace(".core.softmax", ".weights")
            row = self.add(name, output, "B H T T", note="softmax: each row sums to 1")
            if self.with_values:
                row.values = output[0, :, :MAX_VALUE_POSITIONS, :MAX_VALUE_POSITIONS].tolist()
        elif isinstance(module, AttentionCore):
            self._attention_output(name.removesuffix(".core"), output)
        elif module in self.blocks:
            note = (
                own_class
                or f"x + {'convolution' if hasattr(module, 'conv') else 'attention'} + MLP"
            )
            self.add(f"{name}.output", output, "B T C", parameters=size, note=note)
        elif isinstance(module, TokenLoss):
            row = self.add("loss", output, note=f"{output.item():.4f}, the mean of -ln p(target)")
            row.values = output.item() if self.with_values else None
        elif own or own_class or isinstance(module, (nn.Linear, nn.Embedding, *_NORMS)):
            flops = 2 * output.numel() * module.in_features if isinstance(module, nn.Linear) else 0
            symbols, note = self._symbols(name, output), own_class or _formula_of(module)
            if isinstance(self.model, GPT) and name in _GPT_NAMES:
                name, note = _GPT_NAMES[name], name + ("" if own else ", tied to wte")
            elif self.rows[-1].name.startswith(f"{name}."):
                name += ".result"  # it follows the rows of its own parts
            self.add(name, output, symbols, parameters=size, flops=flops, note=note)

    def _symbols(self, name: str, output: Tensor) -> str:
        if not isinstance(self.model, GPT):
            return ""
        if output.dim() == 4:
            return "B H T D" if output.shape[1] == self.model.config.n_head else "B Hkv T D"
        multiple, rest = divmod(output.shape[-1], self.model.config.n_embd)
        width = str(output.shape[-1]) if rest else f"{multiple if multiple > 1 else ''}C"
        return f"{1 if name == 'wpe' else 'B'} T {'V' if name == 'lm_head' else width}"


def _users_class(module: nn.Module) -> str:
    """The name of the module's class if the user wrote it, and else nothing."""
    classes = (c for c in type(module).__mro__ if c is not object)
    own = (c.__name__ for c in classes if not c.__module__.startswith(("mingpt.", "torch.")))
    return next(own, "")


def _formula_of(module: nn.Module) -> str:
    if isinstance(module, nn.RMSNorm):
        formula = f"RMSNorm: x / √(mean(x²) + {module.eps or 0:g})"
    elif isinstance(module, nn.LayerNorm):
        formula = f"LayerNorm: (x - mean) / √(variance + {module.eps:g})"
    else:
        return ""
    gain = " · weight" if module.weight is not None else ""
    return formula + gain + (" + bias" if getattr(module, "bias", None) is not None else "")


def trace_forward(model: nn.Module, batch: Batch, runtime: Runtime) -> list[Row]:
    recorder = Recorder(model, runtime)
    with recorder.watching(), runtime.autocast():
        model(runtime.to_device(batch.x), runtime.to_device(batch.y))
    return recorder.rows
