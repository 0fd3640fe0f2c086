"""`lm.trace`: the tensors of one forward pass, and their gradients, kept by name."""

import html
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from mingpt.config import ModelConfig
from mingpt.errors import UserError
from mingpt.hardware.runtime import evaluating
from mingpt.support.terminal import align
from mingpt.tensors.axes import axes_of, shape_text
from mingpt.tensors.intercepting import intercepting
from mingpt.tensors.sites import Site, UnknownTensor, attention_sites, matching, sites_of


class NamedTensors(Mapping[str, Tensor]):
    """A dict of tensors that shows itself as a table, and suggests a name for a wrong one."""

    def __init__(
        self, tensors: dict[str, Tensor], axes: dict[str, list[str]], left_out: Iterable[str]
    ) -> None:
        self._tensors, self.axes, self._left_out = tensors, axes, set(left_out)

    @property
    def names(self) -> list[str]:
        return list(self._tensors)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._tensors:
            advice = "See `.names`."
            if name in self._left_out:
                advice = "It was left out by `names`."
            elif str(name).startswith(("update.", "generate.")):
                advice = "`mingpt trace --show` prints it."
            raise UnknownTensor(name, {*self._tensors, *self._left_out} - {name}, advice)
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def _table(self) -> list[list[str]]:
        lines = [["tensor", "shape", "dtype", "min", "mean", "max"]]
        for name, tensor in self.items():
            shape = shape_text(self.axes.get(name, []), list(tensor.shape))
            seen = tensor[tensor != -torch.inf].float()  # masked scores would hide all the others
            summary = (seen.min(), seen.mean(), seen.max()) if len(seen) else (torch.nan,) * 3
            dtype = str(tensor.dtype).removeprefix("torch.")
            lines.append([name, shape, dtype, *(f"{float(number):.5g}" for number in summary)])
        return lines

    def __repr__(self) -> str:
        return align(self._table(), right=(3, 4, 5))

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        heading, *lines = self._table()

        def row(tag: str, cells: list[str]) -> str:
            start = f'<{tag} style="text-align: left; font-family: monospace">'
            return f"<tr>{''.join(f'{start}{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        return f"<table>{row('th', heading)}{''.join(row('td', line) for line in lines)}</table>"


class Trace(NamedTensors):
    """In the order in which they were computed. `tokens` labels each row's positions."""

    tokens: list[list[str]]
    _grads: NamedTensors | None = None

    @property
    def grads(self) -> NamedTensors:
        """The gradient of `loss` for each tensor that has one, and then for each weight."""
        if self._grads is None:
            raise UserError("This trace has no gradients. Ask for them with backward=True.")
        return self._grads


@contextmanager
def holding(model: nn.Module, sites: Iterable[Site]) -> Iterator[dict[Site, Tensor]]:
    """Yield a dict that fills with these tensors as this thread runs the model."""
    held: dict[Site, Tensor] = {}
    thread = threading.get_ident()

    def visit(site: Site, tensor: Tensor) -> Tensor:
        if threading.get_ident() != thread:
            return tensor
        held[site] = with_gradient(tensor)
        return held[site].clone()  # a later layer may work in place

    with intercepting(model, sites, visit):
        yield held


def with_gradient(tensor: Tensor) -> Tensor:
    """Where all earlier weights are frozen, autograd would not follow a tensor by itself."""
    is_left_out = tensor.is_floating_point() and not tensor.requires_grad
    return tensor.detach().requires_grad_() if is_left_out and torch.is_grad_enabled() else tensor


@torch.inference_mode(False)
def trace_pass(
    model: nn.Module,
    config: ModelConfig,
    x: Tensor,
    y: Tensor,
    names: Iterable[str] | None,
    backward: bool,
) -> Trace:
    x, y = x.clone(), y.clone()  # autograd refuses tensors that were made in inference mode
    sites, weights = sites_of(model), dict(model.named_parameters()) if backward else {}
    known = ["ids", *(site.name for site in sites), *weights]
    patterns = ["*"] if names is None else names
    wanted = {name for pattern in patterns for name in matching(pattern, known)}
    sites = [site for site in sites if site.name in wanted]
    with evaluating(model), torch.set_grad_enabled(backward), holding(model, sites) as held:
        loss = model(x, y)[1]

    tensors = {site.label: tensor for site, tensor in held.items()}
    axes = {site.label: axes_of(site, tensor, config, x) for site, tensor in held.items()}
    left_out = set(known) - wanted
    ids = {"ids": first_example(x, y)} if "ids" in wanted else {}
    trace = Trace(ids | {name: tensor.detach() for name, tensor in tensors.items()}, axes, left_out)
    if backward:
        tensors |= {name: weight for name, weight in weights.items() if name in wanted}
        inputs = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
        # Unlike `backward`, this leaves the weights' own `.grad` as it is.
        grads = (
            torch.autograd.grad(loss, [*inputs.values()], materialize_grads=True) if inputs else ()
        )
        trace._grads = NamedTensors(dict(zip(inputs, grads, strict=True)), axes, left_out)
    return trace


def first_example(x: Tensor, y: Tensor, length: int | None = None) -> Tensor:
    """The ids that the first row of x and y were cut from."""
    last = y[0, :length][-1:] if y.shape == x.shape else x[0, :0]
    return torch.cat([x[0, :length], last[last >= 0]])


def attention_weights(model: nn.Module, ids: Tensor) -> dict[int, Tensor]:
    """[B, H, T, T] for each block that has attention."""
    sites = attention_sites(model, "weights")
    with evaluating(model), holding(model, sites.values()) as held:
        model(ids, None)
    return {block: held[site] for block, site in sites.items() if site in held}
