"""Replacing tensors while a model runs: by the user's functions, or by zeros."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mingpt.config import ModelConfig
from mingpt.errors import UserError
from mingpt.tensors.intercepting import intercepting
from mingpt.tensors.sites import Site, attention_sites, blocks_of, matching, sites_of

Change = Callable[[Tensor], Tensor | None]
SUBLAYERS = ("attn", "conv", "mlp")
_GENERATION_HINT = "It grows with each generated token, or with cache=True holds only the new ones."


class Edit(NamedTuple):
    install: Callable[[nn.Module], AbstractContextManager[None]]
    # A function that goes by position would be wrong on the few positions of a cached pass.
    needs_whole_text: bool = False


def editing(model: nn.Module, changes: Mapping[str, Change]) -> AbstractContextManager[None]:
    if not isinstance(changes, Mapping) or not all(map(callable, changes.values())):
        raise UserError("An edit maps names to functions, as in {'h.0.output': lambda t: 2 * t}.")
    sites = {site.name: site for site in sites_of(model)}
    by_name: dict[str, list[tuple[str, Change]]] = defaultdict(list)
    for key, change in changes.items():
        pattern, _, call = str(key).partition("#")  # without a number, every call is changed
        for name in matching(pattern, sites):
            by_name[name].append((call, change))

    def visit(site: Site, tensor: Tensor) -> Tensor:
        for call, change in by_name[site.name]:
            if call in ("", str(site.call)):
                tensor = _changed(site.label, tensor, change)
        return tensor

    return intercepting(model, [sites[name] for name in by_name], visit)


def _changed(name: str, tensor: Tensor, change: Change) -> Tensor:
    """`change` works on a copy, because the original may be the cache's or the caller's."""
    copy = tensor.clone()
    hint = _GENERATION_HINT if torch.is_inference_mode_enabled() else ""
    try:
        result = change(copy)
    except (IndexError, RuntimeError) as error:
        error.add_note(f"{name} was {list(tensor.shape)}. {hint}".strip())
        raise
    if result is None:
        return copy
    if not isinstance(result, Tensor):
        raise UserError(f"The edit of {name} must return a tensor, not {type(result).__name__}.")
    if result.shape not in (tensor.shape, (1, *tensor.shape[1:])):  # one row serves a whole batch
        shapes = f"{list(result.shape)} in place of {list(tensor.shape)}"
        raise UserError(f"The edit of {name} gave {shapes}. {hint}".strip())
    return result.to(tensor).expand_as(tensor).clone()  # the model may go on to change it in place


def ablating(
    model: nn.Module, config: ModelConfig, parts: Iterable[str]
) -> AbstractContextManager[None]:
    """Zero what these parts add to the residual stream. '9.6' is head 6 of block 9."""
    heads: dict[Site, list[int]] = defaultdict(list)  # with no heads, all of the tensor is zeroed
    for part in parts:
        site, head = _find_part(model, config, part)
        heads[site] += [] if head is None else [head]
    changes = {site.name: partial(_zeroed, heads=numbers) for site, numbers in heads.items()}
    return intercepting(model, heads, lambda site, tensor: changes[site.name](tensor))


def _zeroed(tensor: Tensor, heads: list[int]) -> Tensor:
    if not heads:
        return torch.zeros_like(tensor)
    return tensor.index_fill(1, torch.tensor(heads, device=tensor.device), 0)  # [B, H, T, D]


def sublayers_of(block: nn.Module) -> list[str]:
    return [name for name, _ in block.named_children() if name in SUBLAYERS]


def _find_part(model: nn.Module, config: ModelConfig, part: str) -> tuple[Site, int | None]:
    blocks, attention = blocks_of(model), attention_sites(model, "heads")
    if not blocks and not attention:
        raise UserError(
            f"Cannot ablate {part}: this model has no attention, and no blocks. "
            "In Python, lm.edit changes any tensor that `mingpt trace` names."
        )
    match = isinstance(part, str) and re.fullmatch(r"([0-9]{1,9})\.([0-9]{1,9}|[a-z]+)", part)
    if not match:
        raise UserError(f"Cannot ablate {part!r}. Write '0.1' for head 1 of block 0, or '0.mlp'.")
    number, name = int(match[1]), match[2]
    if number >= (count := len(blocks or attention)):
        raise UserError(f"Cannot ablate {part}: the blocks are numbered 0 to {count - 1}.")
    sublayers = sublayers_of(blocks[number]) if blocks else []
    if name in sublayers:
        return Site(part, blocks[number].get_submodule(name)), None
    if name.isdecimal() and number in attention and int(name) < config.n_head:
        return attention[number], int(name)
    heads = f"heads 0 to {config.n_head - 1}" if number in attention else "no attention heads"
    others = "".join(f", {number}.{sublayer}" for sublayer in sublayers)
    raise UserError(f"Cannot ablate {part}: block {number} has {heads}{others}.")
