"""A model on fast kernels for generating and scoring, while the user's own stays as it is."""

import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mingpt.config import Config
from mingpt.errors import UserError
from mingpt.hardware import memory, processor
from mingpt.hardware.kernels import choose_kernels
from mingpt.hardware.kernels.hooks import has_bound_hooks
from mingpt.hardware.kernels.linear import FastLinear
from mingpt.hardware.kernels.packed import PACKERS, PackedLinear, Product, on_all_cores, pack

# A smaller float32 matrix is not worth a second thread, or stays in the processor's cache anyway.
MIN_WEIGHTS_TO_SHARE, MIN_WEIGHTS_TO_PACK = 2**18, 2**19


class InferenceKernels:
    """Makes views of a model. Packed weights are kept from one to the next, until they change."""

    def __init__(self, precision: str = "auto") -> None:
        if precision not in ("auto", *PACKERS):
            raise UserError(f"precision must be auto, {', '.join(PACKERS)}, not '{precision}'.")
        self.precision = "float32" if precision == "auto" else precision
        self._packed: dict[str, tuple[Tensor, Product]] = {}  # by layer, with its fingerprint
        self._lock = threading.Lock()

    def __reduce__(self) -> Any:
        return InferenceKernels, (self.precision,)  # packed weights and locks cannot be copied

    @torch.no_grad()
    def view(self, model: nn.Module, config: Config, for_decoding: bool) -> nn.Module:
        """Other module objects, in eval mode, on the same weights. Each thread makes its own."""
        copies: dict[nn.Module, nn.Module] = {}
        view = _shallow_copy(model, copies)
        choose_kernels(view, config, among=set(copies.values()))
        layers: dict[str, Any] = {
            name: copies[module]
            for name, module in model.named_modules()
            if type(module) in (nn.Linear, FastLinear) and module in copies
        }
        if self.precision == "float32":
            is_wanted = for_decoding and config.trainer.kernels != "plain"
            large = {
                name: layer for name, layer in layers.items() if is_wanted and _is_large(layer)
            }
            layers = _worth_packing_in_float32(large)
            if processor.IS_AMD and torch.get_num_threads() > 1:
                for layer in (large[name] for name in large.keys() - layers.keys()):
                    product = on_all_cores(layer.weight.detach(), layer.bias)
                    layer.__class__, layer.product = PackedLinear, product
        with self._lock:
            for name, layer in layers.items():
                fingerprint = _fingerprint(layer)
                if name not in self._packed or not torch.equal(self._packed[name][0], fingerprint):
                    product = pack(name, layer.weight.detach(), layer.bias, self.precision)
                    self._packed[name] = fingerprint, product
                layer.__class__, layer.product = PackedLinear, self._packed[name][1]
        for module in copies.values():
            _cache_attributes(module)
        return view

    def forget(self) -> None:
        """Free the packed weights."""
        self._packed = {}


def _shallow_copy(module: nn.Module, copies: dict[nn.Module, nn.Module]) -> nn.Module:
    if has_bound_hooks(module) or type(module._modules) is not dict:
        return module  # a hook must see the module that it was put on, and TorchScript is sealed
    if module not in copies:
        children = {
            name: None if child is None else _shallow_copy(child, copies)
            for name, child in module._modules.items()
        }
        copies[module] = object.__new__(type(module))
        vars(copies[module]).update(vars(module), _modules=children, training=False)
    return copies[module]


def _cache_attributes(module: nn.Module) -> None:
    """nn.Module looks its children and weights up slowly, and decoding does so very often."""
    vars(module).update(module._parameters)
    vars(module).update(module._modules)


def _fingerprint(layer: nn.Linear) -> Tensor:
    """The layer's output for a fixed input. It shows any edit, even one made through `.data`."""
    probe = torch.arange(1, layer.weight.shape[1] + 1, device=layer.weight.device).sin()
    return F.linear(probe.to(layer.weight.dtype), layer.weight, layer.bias).cpu()


def _is_large(layer: nn.Linear) -> bool:
    weight = layer.weight
    return (
        weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= MIN_WEIGHTS_TO_SHARE
    )


def _worth_packing_in_float32(layers: dict[str, nn.Linear]) -> dict[str, nn.Linear]:
    """This is only a faster layout, on some processors, and it takes the memory a second time."""
    size = sum(layer.weight.nbytes for layer in layers.values())
    if not processor.ONEDNN_BEATS_MKL or 3 * size > memory.total_memory(torch.device("cpu")):
        return {}
    return {n: layer for n, layer in layers.items() if layer.weight.numel() >= MIN_WEIGHTS_TO_PACK}
