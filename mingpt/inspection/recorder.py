"""One forward pass becomes rows: a tensor, its shape and its cost."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from mingpt.config import ModelConfig
from mingpt.hardware.runtime import Runtime
from mingpt.inspection.costs import flops_of
from mingpt.model import IGNORED
from mingpt.tensors.axes import axes_of
from mingpt.tensors.holding import with_gradient
from mingpt.tensors.intercepting import intercepting
from mingpt.tensors.sites import GPT_NAMES, Site, sites_of, users_class

MAX_VALUE_POSITIONS = 16  # `--values` is for checking by hand
_NOTES = {
    "x": "the ids",
    "y": "x moved on by one; -1 is not scored",
    "scores": "q·k / √D, masked",
    "weights": "softmax: each row sums to 1",
    "heads": "weights · v",
}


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
        return {key: value for key, value in vars(self).items() if value not in (None, "")}


class Recorder:
    """Collects rows. The time that it takes itself is left out of theirs."""

    def __init__(
        self,
        model: nn.Module,
        config: ModelConfig,
        runtime: Runtime,
        with_values: bool = False,
        keep: str | None = None,  # the name of a row whose tensor is wanted
    ) -> None:
        self.model, self.config, self.runtime = model, config, runtime
        self.with_values, self.keep = with_values, keep
        self.rows: list[Row] = []
        self.kept: Tensor | None = None
        self.inputs: dict[str, Tensor] = {}  # x and y
        self.counted: set[Tensor] = set()  # a tied matrix has its parameters only once
        self.clock = time.perf_counter()

    def add(self, name: str, tensor: Tensor | None = None, **facts: Any) -> Row:
        self.runtime.synchronize()
        facts.setdefault("seconds", time.perf_counter() - self.clock)
        row = Row(name, **facts)
        if tensor is not None:
            row.shape, row.dtype = list(tensor.shape), str(tensor.dtype).removeprefix("torch.")
            row.bytes = tensor.numel() * tensor.element_size()
        if name == self.keep:
            self.kept = tensor
        self.rows.append(row)
        self.clock = time.perf_counter()
        return row

    @contextmanager
    def watching(self, forms_weights: bool = True) -> Iterator[None]:
        """Record the model's next forward pass. Any further ones in the block go unrecorded.

        Without `forms_weights`, attention may stay on a fused kernel, which takes less memory.
        """
        skipped = () if forms_weights else ("scores", "weights")
        sites = [site for site in sites_of(self.model) if site.role not in skipped]
        with ExitStack() as hooks:
            hooks.enter_context(intercepting(self.model, sites, self._visit))
            hooks.enter_context(self.model.register_forward_hook(lambda *_: hooks.close()))
            yield

    def _visit(self, site: Site, tensor: Tensor) -> Tensor:
        if site.role in ("x", "y"):
            self.inputs[site.role], self.clock = tensor, time.perf_counter()
        if site.role == "heads" and self.rows[-1].name.partition("#")[0].endswith(".v"):
            self._add_unformed_weights(site, tensor)
        if site.label == self.keep and (tensor := with_gradient(tensor)).requires_grad:
            tensor.retain_grad()
        row = self.add(site.label, tensor)
        row.symbols = axes_of(site, tensor, self.config, self.inputs["x"])
        if not site.is_input:
            own = [p for p in site.module.parameters(recurse=False) if p not in self.counted]
            self.counted.update(own)
            row.parameters = sum(parameter.numel() for parameter in own)
        row.flops, row.note = self._flops(site, tensor), self._note(site, tensor, row)
        if site.role == "flat_targets":
            row.scored = int((tensor != IGNORED).sum())
        if self.with_values:
            row.values = self._values(site, tensor.detach())
        self.clock = time.perf_counter()
        return tensor.clone() if site.label == self.keep else tensor

    def _add_unformed_weights(self, site: Site, heads: Tensor) -> None:
        weights = heads.new_empty((*heads.shape[:3], self.rows[-1].shape[2]), device="meta")
        name, note = site.name.removesuffix("output") + "weights", "a fused kernel never stores it"
        self.add(name, weights, symbols=[*"BHTT"], flops=self.attention_flops, note=note)

    def _flops(self, site: Site, tensor: Tensor) -> int:
        if site.role == "k":  # this is the cost of q·k, and again of weights · v
            q = self.rows[-2]
            self.attention_flops = 2 * torch.Size(q.shape).numel() * tensor.shape[2]
        if site.role in ("scores", "heads"):
            return self.attention_flops
        return 0 if site.is_input else flops_of(site.module, tensor)

    def _note(self, site: Site, tensor: Tensor, row: Row) -> str:
        module = site.module
        if site.role in _NOTES:
            return _NOTES[site.role]
        if site.role == "loss":
            meaning = "" if module is self.model else ", the mean of -ln p(target)"
            return f"{tensor.item():.4f}{meaning}"
        if module is self.model or site.is_input:
            return "" if site.is_input else "as forward returns them"
        if layer := next((layer for layer, name in GPT_NAMES.items() if name == site.role), ""):
            return layer + ", tied to wte" * (layer == "lm_head" and not row.parameters)
        if site.role == "block" and not users_class(module):
            return f"x + {'convolution' if hasattr(module, 'conv') else 'attention'} + MLP"
        return users_class(module) or _formula_of(module)

    def _values(self, site: Site, tensor: Tensor) -> Any:
        few = slice(MAX_VALUE_POSITIONS)
        if site.role in ("x", "y") and tensor.dim() == 2:
            return tensor[0, few].tolist()
        if site.role == "weights":
            return tensor[0, :, few, few].tolist()
        if site.role == "loss":
            return tensor.item()
        if site.name == "flat_logits":
            self.flat_logits = tensor
        if site.role == "flat_targets":
            return _losses(self.flat_logits, tensor)
        targets = self.inputs.get("y")
        if site.module is self.model and targets is not None and targets.shape == tensor.shape[:-1]:
            self.rows[-1].scored = int((targets != IGNORED).sum())
            return _losses(tensor.flatten(0, -2), targets.flatten())
        return None


def _losses(logits: Tensor, targets: Tensor) -> list[dict[str, float]]:
    places = (targets != IGNORED).nonzero()[:MAX_VALUE_POSITIONS, 0]
    chances = logits[places].float().softmax(-1)[range(len(places)), targets[places]]
    columns = places, targets[places], chances, -chances.log()
    keys = ("position", "target", "probability", "loss")
    table = zip(*(column.tolist() for column in columns), strict=True)
    return [dict(zip(keys, line, strict=True)) for line in table]


def _formula_of(module: nn.Module) -> str:
    if isinstance(module, nn.RMSNorm):
        formula = f"RMSNorm: x / √(mean(x²) + {module.eps or 0:g})"
    elif isinstance(module, nn.LayerNorm):
        formula = f"LayerNorm: (x - mean) / √(variance + {module.eps:g})"
    else:
        return "" if isinstance(module, nn.Linear) or module._modules else type(module).__name__
    gain = " · weight" if module.weight is not None else ""
    return formula + gain + (" + bias" if getattr(module, "bias", None) is not None else "")
