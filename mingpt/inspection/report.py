"""A trace's rows as text: a tree, and the numbers of `--values`."""

import re
from dataclasses import replace

from mingpt.data.tokenizers import Tokenizer
from mingpt.inspection.recorder import Row
from mingpt.support.terminal import align, scaled

_LATER_BLOCK = re.compile(r"(update\.)?h\.([1-9][0-9]*)\.")
_SYMBOLS = ("B", "T", "C", "H", "Hkv", "D", "V")


def fold(rows: list[Row]) -> list[Row]:
    """Blocks after the first become one row, which carries their sums."""
    folded: list[Row] = []
    for row in rows:
        if not (match := _LATER_BLOCK.match(row.name)):
            folded.append(row)
            continue
        prefix, block = match[1] or "", match[2]
        if not folded[-1].name.startswith(f"{prefix}h.1"):
            folded.append(Row("", note="like h.0; --all shows them"))
        total = folded[-1]
        total.name = f"{prefix}h.1" + ("" if block == "1" else f"-{block}")
        for key in ("parameters", "flops", "bytes", "seconds"):
            setattr(total, key, getattr(total, key) + getattr(row, key))
    return folded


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


def _shape(row: Row) -> str:
    numbers = f"[{','.join(map(str, row.shape))}]" if row.dtype else ""
    return f"[{','.join(row.symbols)}] = {numbers}" if row.symbols else numbers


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
        lines.append([label, _shape(row), row.dtype, *counts, memory, milliseconds, row.note])
    return f"{_legend(rows)}\n\n{align(lines, right=(3, 4, 5, 6))}".lstrip()


def shape_table(rows: list[Row]) -> str:
    return tree(rows, with_times=False)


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

    if targets := by_name.get("flat_targets", Row("")).values:
        lines = [["position", "target", "p(target)", "loss = -ln p"]]
        for entry in targets:
            numbers = f"{entry['probability']:.6f}", f"{entry['loss']:.4f}"
            lines.append([str(entry["position"]), tokenizer.label(entry["target"]), *numbers])
        loss, count = by_name["loss"].values, by_name["flat_targets"].scored or 0
        if others := count - len(targets):
            shown = sum(entry["loss"] for entry in targets)
            lines.append([f"sum of these {len(targets)}", "", "", f"{shown:.4f}"])
            lines.append([f"sum of the other {others}", "", "", f"{loss * count - shown:.4f}"])
        lines.append([f"mean of all {count}" if others else "mean", "", "", f"{loss:.4f}"])
        sections.append(align(lines, right=(2, 3)))
    return "\n\n".join(sections)
