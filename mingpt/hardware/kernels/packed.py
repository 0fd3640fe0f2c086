"""Linear layers laid out for decoding, which mostly waits for weights to arrive from memory.

Fewer bytes per weight, or a layout that the kernel reads in order, is what makes it faster.
Activations, embeddings and norms stay in float32.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mingpt.hardware import processor
from mingpt.hardware.kernels.linear import linear, onednn_linear

Product = Callable[[Tensor], Tensor]  # [..., in] to [..., out]
INT8_WIDTH_MULTIPLE = 64  # PyTorch's int8 kernel reads past the end of other widths
FEW_ROWS = 32  # with more inputs than this, a plain product is faster


def _float32(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 8)
    return lambda x: onednn_linear(x, packed, bias)


def on_all_cores(weight: Tensor, bias: Tensor | None) -> Product:
    """Each thread takes a share of the rows of the same float32 weights, so nothing is copied."""
    threads, width = min(torch.get_num_threads(), len(weight)), weight.shape[1]
    even = len(weight) - len(weight) % threads
    shares, rest = weight[:even].unflatten(0, (threads, -1)).mT, weight[even:]

    def product(x: Tensor) -> Tensor:
        if x.numel() > FEW_ROWS * width:
            return F.linear(x, weight, bias)
        y = torch.bmm(x.reshape(1, -1, width).expand(threads, -1, -1), shares)
        y = y.transpose(0, 1).reshape(*x.shape[:-1], even)
        y = torch.cat([y, F.linear(x, rest)], dim=-1) if len(rest) else y
        return y if bias is None else y.add_(bias)

    return product


def _float16(weight: Tensor, bias: Tensor | None) -> Product:
    if weight.is_cpu and processor.HAS_FBGEMM:
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        return lambda x: torch.ops.quantized.linear_dynamic_fp16(x, packed)
    half = weight.half()
    return _with_bias(lambda x: F.linear(x.half(), half), bias)


def _bfloat16(weight: Tensor, bias: Tensor | None) -> Product:
    short = weight.bfloat16()
    if weight.is_cpu and processor.HAS_BFLOAT16 and processor.HAS_ONEDNN:
        packed = torch.ops.mkldnn._reorder_linear_weight(short, 8)
        return _with_bias(lambda x: onednn_linear(x.bfloat16(), packed), bias)
    return _with_bias(lambda x: F.linear(x.bfloat16(), short), bias)


def _int8(weight: Tensor, bias: Tensor | None) -> Product:
    """Each row becomes integers from -127 to 127, and one scale."""
    scales = (weight.abs().amax(dim=1).clamp(min=1e-12) / 126.5).bfloat16()
    integers = (weight / scales[:, None]).round_().to(torch.int8)
    width = weight.shape[1]
    has_kernel = weight.is_cpu and processor.HAS_INT8_PRODUCT and width % INT8_WIDTH_MULTIPLE == 0

    def product(x: Tensor) -> Tensor:
        rows = x.reshape(-1, width).to(torch.bfloat16, copy=True)  # a new tensor is aligned
        if has_kernel and len(rows) <= FEW_ROWS:
            y = torch._weight_int8pack_mm(rows, integers, scales)
        else:
            y = (linear(rows.float(), integers.float()) * scales).bfloat16()
        return y.view(*x.shape[:-1], -1)

    return _with_bias(product, bias)


def _with_bias(product: Product, bias: Tensor | None) -> Product:
    return (lambda x: product(x).float()) if bias is None else (lambda x: product(x) + bias)


def _centred(pack: Callable[..., Product], weight: Tensor, bias: Tensor | None) -> Product:
    """Packs the head, which loses the most to rounding.

    GPT-2's logits lie near -100, where 16 bits are coarse, so the mean row is kept in float32. Its
    largest inputs meet its smallest columns, so all columns are scaled to the same size.
    """
    shared = weight.mean(dim=0, keepdim=True)
    centred = weight - shared
    spread = torch.linalg.vector_norm(centred, dim=0).clamp(min=1e-12)
    spread /= spread.median()
    product = pack(centred.div_(spread), bias)
    return lambda x: product(x * spread).add_(F.linear(x, shared))


PACKERS = {"float32": _float32, "float16": _float16, "bfloat16": _bfloat16, "int8": _int8}


def pack(name: str, weight: Tensor, bias: Tensor | None, precision: str) -> Product:
    if name == "lm_head" and precision != "float32":
        return _centred(PACKERS[precision], weight, bias)
    return PACKERS[precision](weight, bias)


class PackedLinear(nn.Linear):
    product: Product

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x)
