"""`mingpt trace --show`: the numbers of one tensor or weight, along labelled axes."""

import itertools
import math
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mingpt.data.tokenizers import Tokenizer
from mingpt.errors import UserError
from mingpt.inference.language_model import LanguageModel
from mingpt.inspection.trace import TracedStep
from mingpt.inspection.weight_update import WeightUpdate
from mingpt.support.terminal import align, quote
from mingpt.tensors.axes import shape_text, width_name
from mingpt.tensors.sites import UnknownTensor

POSITIONS, CHANNELS, HEADS = 16, 8, 4  # of an axis that the index leaves open
UPDATED_ENTRIES = 4
MAX_NUMBERS = 2**16
_POSITIONS = ("T", "S", "T+1", "B·T")
_INDEX = re.compile(r"\s*(-?[0-9]{1,9})?\s*(:?)\s*(-?[0-9]{1,9})?\s*")


def split_index(wanted: str) -> tuple[str, list[int | slice]]:
    """'h.0.attn.q[0, :, 2:5]' becomes a name, and what to take along its first axes."""
    name, bracket, rest = wanted.strip().partition("[")
    index: list[int | slice] = []
    for part in rest.removesuffix("]").split(",") if bracket else ():
        match = _INDEX.fullmatch(part)
        if not match or not (match[2] or (match[1] and not match[3])):
            raise UserError(f"An index holds numbers and ranges, as in {name}[0, 2:5].")
        start, stop = (number and int(number) for number in (match[1], match[3]))
        index.append(slice(start, stop) if match[2] else int(match[1]))
    return name, index


@dataclass
class _Axis:
    letter: str
    picks: list[int]


def show(
    traced: TracedStep, name: str, index: list[int | slice], lm: LanguageModel
) -> tuple[dict[str, Any], str]:
    """As JSON and as text."""
    update, tensor, gradient = traced.update, traced.tensor, traced.gradient
    if update:
        letters, note = _letters_of_weight(lm, update.name), "before the step"
        name, tensor, gradient = update.name, update.before, update.gradient
    elif tensor is not None:
        row = next(row for row in traced.rows if row.name == name)
        letters, note = row.symbols, row.note
    else:
        known = [row.name.removeprefix("update.") for row in traced.rows if row.dtype]
        raise UnknownTensor(name, known, "`mingpt trace --all` lists them.")

    axes = _window(tensor, letters or [f"axis {n}" for n in range(tensor.dim())], index)
    parts = {"values": tensor} | ({} if gradient is None else {"gradient": gradient})
    result: dict[str, Any] = {"name": name, "shape": list(tensor.shape), "symbols": letters}
    result["indices"] = [axis.picks for axis in axes]
    result |= {kind: _taken(whole, axes).tolist() for kind, whole in parts.items()}
    sections = [f"{name}  {shape_text(letters, list(tensor.shape))}  {note}".strip()]
    for kind, whole in parts.items():
        sections += _grids(kind, _taken(whole, axes), axes, traced.ids, lm.tokenizer)
    if (count := math.prod(len(axis.picks) for axis in axes)) < tensor.numel() and not index:
        example = quote(f"{name}[{', '.join(['0'] * (tensor.dim() - 1) + [':'])}]")
        sections.append(
            f"These are {count:,} of {tensor.numel():,} numbers. An index chooses others, "
            f"as in --show {example}"
        )
    if update and gradient is None:
        sections.append("This weight has no gradient, so the step leaves it as it is.")
    elif update:
        result["update"], text = _update_table(update, index)
        sections.append(text)
    return result, "\n\n".join(sections)


def _letters_of_weight(lm: LanguageModel, name: str) -> list[str]:
    path, _, kind = name.rpartition(".")
    layer, config = lm.model.get_submodule(path), lm.config.model
    if isinstance(layer, nn.Embedding):
        is_by_token = path != "wpe" and layer.num_embeddings == config.vocab_size
        return ["V" if is_by_token else "position", width_name(layer.embedding_dim, config)]
    if isinstance(layer, nn.Linear):
        return ["V" if path.endswith("head") else "out", "in"][: 1 + (kind == "weight")]
    return ["channel"] if isinstance(layer, nn.LayerNorm | nn.RMSNorm) else []


def _ranges(shape: torch.Size, index: list[int | slice]) -> list[range]:
    """What the index takes along each axis, and all of those that it leaves open."""
    if len(index) > len(shape):
        raise UserError(f"The index is too long for a tensor of shape {list(shape)}.")
    ranges = []
    for size, part in zip(shape, [*index, *[slice(None)] * len(shape)], strict=False):
        part = part if isinstance(part, slice) else slice(part, part + 1 or None)
        ranges.append(range(size)[part])
        if not ranges[-1]:
            raise UserError(f"The index lies outside a tensor of shape {list(shape)}.")
    return ranges


def _window(tensor: Tensor, letters: list[str], index: list[int | slice]) -> list[_Axis]:
    axes = []
    for number, picks in enumerate(_ranges(tensor.shape, index)):
        letter, from_end = letters[number], tensor.dim() - number
        if number >= len(index):
            in_a_grid = POSITIONS if letter in _POSITIONS else CHANNELS
            picks = picks[: in_a_grid if from_end <= 2 else 1 if letter == "B" else HEADS]
        axes.append(_Axis(letter, list(picks)))
    if len(axes) > max(1, len(index)) and axes[-1].letter == "V":  # show the likeliest tokens
        last = tensor[tuple(axis.picks[-1] for axis in axes[:-1])]
        axes[-1].picks = last.topk(len(axes[-1].picks)).indices.tolist()
    if (count := math.prod(len(axis.picks) for axis in axes)) > MAX_NUMBERS:
        raise UserError(
            f"That is {count:,} numbers, and {MAX_NUMBERS:,} are the most. "
            "In Python, lm.trace gives the whole tensor."
        )
    return axes


def _taken(tensor: Tensor, axes: list[_Axis]) -> Tensor:
    for number, axis in enumerate(axes):
        tensor = tensor.index_select(number, torch.tensor(axis.picks, device=tensor.device))
    return tensor


def _grids(
    kind: str, numbers: Tensor, axes: list[_Axis], ids: Tensor | None, tokenizer: Tokenizer
) -> list[str]:
    """The last two axes are the rows and the columns. There is a grid for each of the others."""
    if not axes:
        return [f"{kind}: {_number(numbers.item())}"]
    if len(axes) == 1:
        numbers, axes = numbers[:, None], [*axes, _Axis("", [0])]
    *outer, down, across = axes
    grids = []
    for place in itertools.product(*(range(len(axis.picks)) for axis in outer)):
        at = {axis.letter: axis.picks[n] for axis, n in zip(outer, place, strict=True)}
        at.pop("1", None)  # an axis that only serves for broadcasting
        is_attention = down.letter == "T" and across.letter in ("T", "S")
        text = [] if ids is None or down.letter == "B" else ids[at.get("B", 0)].tolist()
        text = ids.flatten().tolist() if ids is not None and down.letter == "B·T" else text
        # With a cache, the one query is the last of the S keys.
        rows = _labels(down, text[-1:] if across.letter == "S" else text, tokenizer)
        names = ("query", "key") if is_attention else (down.letter, across.letter)
        columns = _labels(across, text, tokenizer) if across.letter else [""]
        lines = [[" \\ ".join(filter(None, names)), *columns]]
        for label, line in zip(rows, numbers[place].tolist(), strict=True):
            lines.append([label, *map(_number, line)])
        title = kind + "".join(f", {letter} = {pick}" for letter, pick in at.items())
        grids.append(f"{title}\n{align(lines, right=range(1, len(lines[0])))}")
    return grids


def _labels(axis: _Axis, text: list[int], tokenizer: Tokenizer) -> list[str]:
    """A position or an id, with its token."""
    if axis.letter == "V":
        tokens = {pick: pick for pick in axis.picks if pick < tokenizer.vocab_size}
    else:
        tokens = dict(enumerate(text)) if axis.letter in _POSITIONS else {}
    return [f"{n} {tokenizer.label(tokens[n])}" if n in tokens else str(n) for n in axis.picks]


def _number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value + 0.0:.5g}"


def _update_table(update: WeightUpdate, index: list[int | slice]) -> tuple[dict[str, Any], str]:
    """For those entries within the index whose gradient is the largest."""
    assert update.gradient is not None
    ranges = _ranges(update.before.shape, index)
    sizes = update.gradient[tuple(slice(r.start, r.stop) for r in ranges)].abs()
    largest = sizes.flatten().topk(min(UPDATED_ENTRIES, sizes.numel())).indices.sort().values
    places = zip(*torch.unravel_index(largest, sizes.shape), strict=True)
    entries = [tuple(r[n] for r, n in zip(ranges, p, strict=True)) for p in places] or [()]
    settings, steps = update.explained()
    values = {step.meaning: [float(step.values[entry]) for entry in entries] for step in steps}
    lines = [["", "", *(f"[{','.join(map(str, entry))}]" for entry in entries)]]
    lines += [[m, formula, *(f"{v + 0.0:.7g}" for v in values[m])] for m, formula, _ in steps]
    title = "The update" + ", where the gradient is largest" * (sizes.numel() > len(entries))
    text = f"{title}\n{settings}\n{align(lines, right=range(2, len(lines[0])))}"
    return {"optimizer": settings, "entries": entries, **values}, text
