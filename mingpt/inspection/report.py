"""A trace's rows as text: a tree, and the numbers of `--values`."""

import re
from dataclasses import replace
from itertools import groupby

from mingpt.data.tokenizers import Tokenizer
from mingpt.inspection.recorder import Row
from mingpt.support.terminal import align, scaled
from mingpt.tensors.axes import shape_text

_BLOCK = re.compile(r"((?:update\.)?h\.)([0-9]+)\.")
_SYMBOLS = ("B", "T", "C", "H", "Hkv", "D", "V")


def fold(rows: list[Row]) -> list[Row]:
    """A block that is like an earlier one becomes one row, and so does a layer that runs again."""
    folded: list[Row] = []
    first_of_kind: dict[object, str] = {}
    for block, group in groupby(_without_repeats(rows), lambda row: _block_of(row.name)):
        members = list(group)
        if block is None:
            folded += members
            continue
        prefix, number = block
        kind = prefix, *((_BLOCK.sub("", row.name), tuple(row.shape)) for row in members)
        if (like := first_of_kind.setdefault(kind, number)) == number:
            folded += members
            continue
        note = f"like h.{like}; --all shows them"
        if folded[-1].note == note and folded[-1].name.startswith(prefix):
            folded[-1].name = f"{folded[-1].name.partition('-')[0]}-{number}"
        else:
            folded.append(Row(prefix + number, note=note))
        _add_costs(folded[-1], members)
    return folded


def _block_of(name: str) -> tuple[str, str] | None:
    return (match[1], match[2]) if (match := _BLOCK.match(name)) else None


def _without_repeats(rows: list[Row]) -> list[Row]:
    calls: dict[str, list[Row]] = {}
    for row in rows:
        calls.setdefault(row.name.partition("#")[0], []).append(row)
    totals = []
    for first, *others in calls.values():
        repeats = f" × {1 + len(others)}; --all shows each" if others else ""
        totals.append(replace(first, note=(first.note + repeats).strip()))
        _add_costs(totals[-1], others)
    return totals


def _add_costs(total: Row, rows: list[Row]) -> None:
    for key in ("parameters", "flops", "bytes", "seconds"):
        setattr(total, key, getattr(total, key) + sum(getattr(row, key) for row in rows))


def _tree_labels(rows: list[Row]) -> list[tuple[str, Row | None]]:
    """Each row's last name, indented under a heading for each of the others."""
    labels: list[tuple[str, Row | None]] = []
    open_path: list[str] = []
    for row in rows:
        *path, leaf = re.findall(r"h\.[0-9-]+|[^.]+(?:\.(?:weight|bias|share)$)?", row.name)
        for depth, name in enumerate(path):
            if open_path[: depth + 1] != path[: depth + 1]:
                labels.append(("│ " * depth + name, None))
        labels.append(("│ " * len(path) + leaf, row))
        open_path = path
    return labels


def _legend(rows: list[Row]) -> str:
    sizes: dict[str, int] = {}
    for row in rows:
        sizes = dict(zip(row.symbols, row.shape, strict=False)) | sizes
    return "  ".join(f"{symbol}={sizes[symbol]}" for symbol in _SYMBOLS if symbol in sizes)


def tree(rows: list[Row], unfolded: bool = False, with_times: bool = True) -> str:
    lines = [["tensor", "shape", "dtype", "params", "FLOPs", "memory", "ms" * with_times, ""]]
    for label, row in _tree_labels(rows if unfolded else fold(rows)):
        row = row or Row("")
        if row.update_norm is not None:
            row = replace(
                row, note=f"L2 norms: gradient {row.grad_norm:.3g}, update {row.update_norm:.3g}"
            )
        counts = [scaled(n) if n else "" for n in (row.parameters, row.flops)]
        memory = scaled(row.bytes, "B") if row.bytes else ""
        milliseconds = f"{1000 * row.seconds:.2f}" if row.seconds and with_times else ""
        shape = shape_text(row.symbols, row.shape) if row.dtype else ""
        lines.append([label, shape, row.dtype, *counts, memory, milliseconds, row.note])
    return f"{_legend(rows)}\n\n{align(lines, right=(3, 4, 5, 6))}".lstrip()


def values(rows: list[Row], tokenizer: Tokenizer, unfolded: bool = False) -> str:
    """The ids, each head's weights and each position's loss, to check by hand."""
    by_name = {row.name: row for row in rows}
    labels = [tokenizer.label(token) for token in by_name["x"].values]
    ids = by_name["ids"].values
    lines = [["token", *map(tokenizer.label, ids)], ["id", *map(str, ids)]]
    for name in "xy":
        numbers = by_name[name].values or []
        lines.append([name, *map(str, numbers), *[""] * (len(ids) - len(numbers))][: len(ids) + 1])
    sections = [align(lines, right=range(1, len(ids) + 1))]

    for row in rows if unfolded else fold(rows):
        for head, matrix in enumerate(row.values if row.name.endswith("attn.weights") else ()):
            lines = [["", *labels]]
            for label, weights in zip(labels, matrix, strict=True):
                lines.append([label, *(f"{weight:.3f}" if weight else "·" for weight in weights)])
            title = f"{row.name}, head {head}: each row is a query, each column a key"
            sections.append(f"{title}\n{align(lines, right=range(1, len(labels) + 1))}")

    scoring = by_name.get("flat_targets") or by_name["logits"]
    if targets := scoring.values:
        lines = [["position", "target", "p(target)", "loss = -ln p"]]
        for entry in targets:
            numbers = f"{entry['probability']:.6f}", f"{entry['loss']:.4f}"
            lines.append([str(entry["position"]), tokenizer.label(entry["target"]), *numbers])
        loss, count = by_name["loss"].values, scoring.scored or 0
        if others := count - len(targets):
            shown = sum(entry["loss"] for entry in targets)
            lines.append([f"sum of these {len(targets)}", "", "", f"{shown:.4f}"])
            lines.append([f"sum of the other {others}", "", "", f"{loss * count - shown:.4f}"])
        lines.append([f"mean of all {count}" if others else "mean", "", "", f"{loss:.4f}"])
        sections.append(align(lines, right=(2, 3)))
    return "\n\n".join(sections)
