"""Replacing tensors while a model runs: by the user's functions, or by zeros."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mingpt.config import ModelConfig
from mingpt.errors import UserError
from mingpt.tensors.intercepting import intercepting
from mingpt.tensors.sites import NO_ATTENTION, Site, attention_sites, blocks_of, matching, sites_of

Change = Callable[[Tensor], Tensor | None]
_GENERATION_HINT = "It grows with each generated token, or with cache=True holds only the new ones."


class Edit(NamedTuple):
    install: Callable[[nn.Module], AbstractContextManager[None]]
    # A function that goes by position would be wrong on the few positions of a cached pass.
    needs_whole_text: bool = False


@contextmanager
def editing(model: nn.Module, changes: Mapping[str, Change]) -> Iterator[None]:
    if not isinstance(changes, Mapping) or not all(map(callable, changes.values())):
        raise UserError("An edit maps names to functions, as in {'h.0.output': lambda t: 2 * t}.")
    if "ids" in changes:
        raise UserError("The model does not read `ids`. Edit x and y, which are cut from them.")
    sites = {site.name: site for site in sites_of(model)}
    by_name: dict[str, list[tuple[int | None, Change]]] = defaultdict(list)
    for key, change in changes.items():
        numbered = re.fullmatch(
            r"(.*)#([1-9][0-9]{0,8})", str(key)
        )  # or else every call is changed
        for name in matching(numbered[1] if numbered else key, sites):
            by_name[name].append((int(numbered[2]) if numbered else None, change))
    most_calls: dict[str, int] = {}

    def visit(site: Site, tensor: Tensor) -> Tensor:
        most_calls[site.name] = max(site.call, most_calls.get(site.name, 0))
        for call, change in by_name[site.name]:
            if call in (None, site.call):
                tensor = _changed(site.label, tensor, change)
        return tensor

    with intercepting(model, [sites[name] for name in by_name], visit):
        yield
    for name, most in most_calls.items():
        if missed := [call for call, _ in by_name[name] if call and call > most]:
            raise UserError(f"{name}#{missed[0]} was never edited: no pass went beyond #{most}.")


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
    """Its attention and its MLP, whatever they are called: the parts that consist of layers."""
    return [name for name, part in block.named_children() if part._modules]


def _find_part(model: nn.Module, config: ModelConfig, part: str) -> tuple[Site, int | None]:
    blocks, attention = blocks_of(model), attention_sites(model, "heads")
    if not blocks and not attention:
        advice = "In Python, lm.edit changes any tensor that `mingpt trace` names."
        raise UserError(f"Cannot ablate {part}. {NO_ATTENTION} {advice}")
    match = isinstance(part, str) and re.fullmatch(r"([0-9]{1,9})\.([0-9]{1,9}|[^\W\d]\w*)", part)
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
    choices = [f"{number}.0 to {number}.{config.n_head - 1}"] if number in attention else []
    choices += [f"{number}.{sublayer}" for sublayer in sublayers]
    raise UserError(f"Cannot ablate {part}. The parts of block {number} are: {', '.join(choices)}.")
