"""Linear layers laid out for decoding, which mostly waits for weights to arrive from memory.

Fewer bytes per weight, or a layout that the kernel reads in order, is what makes it faster.
Activations, embeddings and norms stay in float32.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mingpt.errors import UserError
from mingpt.hardware import kernels, memory, processor

Product = Callable[[Tensor], Tensor]  # [..., in] to [..., out]
PRECISIONS = ("auto", "float32", "bfloat16", "float16", "int8")
MIN_WEIGHTS_TO_PACK = 2**19  # a smaller matrix stays in the processor's cache anyway
INT8_WIDTH_MULTIPLE = 64  # PyTorch's int8 kernel reads past the end of other widths
INT8_MAX_ROWS = 32  # with more inputs than this, a plain product is faster


def _float32(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 8)
    return lambda x: kernels.onednn_linear(x, packed, bias)


def _float16(weight: Tensor, bias: Tensor | None) -> Product:
    if (
        weight.is_cpu
        and processor.HAS_ONEDNN
        and "fbgemm" in torch.backends.quantized.supported_engines
    ):
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        return lambda x: torch.ops.quantized.linear_dynamic_fp16(x, packed)
    half = weight.half()
    return _with_bias(lambda x: F.linear(x.half(), half), bias)


def _bfloat16(weight: Tensor, bias: Tensor | None) -> Product:
    short = weight.bfloat16()
    if weight.is_cpu and processor.HAS_BFLOAT16:
        packed = torch.ops.mkldnn._reorder_linear_weight(short, 8)
        return _with_bias(lambda x: kernels.onednn_linear(x.bfloat16(), packed), bias)
    return _with_bias(lambda x: F.linear(x.bfloat16(), short), bias)


def _int8(weight: Tensor, bias: Tensor | None) -> Product:
    """Each row becomes whole numbers from -127 to 127, and one scale."""
    scales = (weight.abs().amax(dim=1).clamp(min=1e-12) / 126.5).bfloat16()
    whole = (weight / scales[:, None]).round_().to(torch.int8)
    width = weight.shape[1]
    has_kernel = weight.is_cpu and processor.HAS_ONEDNN and width % INT8_WIDTH_MULTIPLE == 0

    def product(x: Tensor) -> Tensor:
        rows = x.reshape(-1, width).to(torch.bfloat16, copy=True)  # a new tensor is aligned
        if has_kernel and len(rows) <= INT8_MAX_ROWS:
            y = torch._weight_int8pack_mm(rows, whole, scales)
        else:
            y = (kernels.linear(rows.float(), whole.float()) * scales).bfloat16()
        return y.view(*x.shape[:-1], -1)

    return _with_bias(product, bias)


def _with_bias(product: Product, bias: Tensor | None) -> Product:
    return (lambda x: product(x).float()) if bias is None else (lambda x: product(x) + bias)


def _levelled(pack: Callable[..., Product], weight: Tensor, bias: Tensor | None) -> Product:
    """For the head. GPT-2's logits lie near -100, where 16 bits are coarse, so what all rows share
    stays exact. And its largest inputs meet its smallest columns, so columns get one spread.
    """
    shared = weight.mean(dim=0, keepdim=True)
    centred = weight - shared
    spread = torch.linalg.vector_norm(centred, dim=0).clamp(min=1e-12)
    spread /= spread.median()
    product = pack(centred.div_(spread), bias)
    return lambda x: product(x * spread).add_(F.linear(x, shared))


_PACKERS = {"float32": _float32, "float16": _float16, "bfloat16": _bfloat16, "int8": _int8}


class PackedLayers:
    """Inside `with`, the model's linear layers run on packed copies of their weights."""

    def __init__(self, model: nn.Module, precision: str = "auto") -> None:
        if precision not in PRECISIONS:
            raise UserError(f"precision must be one of {', '.join(PRECISIONS)}, not '{precision}'.")
        self.model = model
        self.precision = "float32" if precision == "auto" else precision
        self._products: dict[nn.Module, Product] = {}
        self._packed_from: list[Any] = []

    def _layers_to_pack(self, for_decoding: bool) -> dict[str, nn.Linear]:
        layers: dict[str, Any] = {
            name: module
            for name, module in self.model.named_modules()
            if type(module) in (nn.Linear, kernels.Linear)
        }
        if self.precision != "float32":
            return layers
        # A second copy in float32 is only a faster layout, which is not worth scarce memory.
        size = sum(layer.weight.nbytes for layer in layers.values())
        has_room = 3 * size < memory.total_memory(torch.device("cpu"))
        if not (for_decoding and processor.HAS_ONEDNN and has_room):
            return {}
        return {
            name: layer
            for name, layer in layers.items()
            if layer.weight.is_cpu
            and layer.weight.dtype == torch.float32
            and layer.weight.numel() >= MIN_WEIGHTS_TO_PACK
        }

    @torch.no_grad()
    def refresh(self, for_decoding: bool = True) -> "PackedLayers":
        """Pack on first use, and again if the weights have changed since."""
        layers = self._layers_to_pack(for_decoding)
        state = [(id(p), float(p.sum())) for layer in layers.values() for p in layer.parameters()]
        if state != self._packed_from:
            self._packed_from, self._products = state, {}
            pack = _PACKERS[self.precision]
            for name, layer in layers.items():
                is_coarse_head = name == "lm_head" and self.precision != "float32"
                arguments = layer.weight.detach(), layer.bias
                product = _levelled(pack, *arguments) if is_coarse_head else pack(*arguments)
                self._products[layer] = product
        return self

    def forget(self) -> None:
        self._packed_from, self._products = [], {}

    def __enter__(self) -> None:
        for layer, product in self._products.items():
            vars(layer)["forward"] = product

    def __exit__(self, *error: object) -> None:
        for layer in self._products:
            del vars(layer)["forward"]
