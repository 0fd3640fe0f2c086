"""A run's earlier weights: the small copies in its history/ folder, and its snapshots."""

import re
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from mingpt.errors import UserError
from mingpt.storage import checkpoint
from mingpt.storage.runs import Run
from mingpt.support.files import replacing

FOLDER = "history"
HEADER_BYTES = 160  # for each tensor, generously


def copies(run: Run) -> dict[int, Path]:
    return _by_step(run.folder / FOLDER)


def all_files(run: Run) -> dict[int, Path]:
    """In the order of their steps. A snapshot is exact, so it comes before a copy."""
    return dict(sorted((copies(run) | _by_step(run.folder)).items()))


def _by_step(folder: Path) -> dict[int, Path]:
    found = ((re.fullmatch(r"step-([0-9]+)", p.stem), p) for p in folder.glob("step-*.safetensors"))
    return dict(sorted((int(match[1]), path) for match, path in found if match))


def _is_halved(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dim() > 1


def size_of_copy(weights: dict[str, Tensor]) -> int:
    sizes = (2 * t.numel() if _is_halved(t) else t.nbytes for t in weights.values())
    return sum(sizes) + HEADER_BYTES * len(weights)


def write_copy(run: Run, step: int, weights: dict[str, Tensor]) -> None:
    """Matrices are kept in float16, which changes a loss in about its fourth digit."""
    small = {}
    for name, tensor in weights.items():
        dtype = torch.float16 if _is_halved(tensor) else tensor.dtype
        small[name] = torch.empty(tensor.shape, dtype=dtype).copy_(tensor.detach())
    (run.folder / FOLDER).mkdir(exist_ok=True)
    with replacing(run.folder / FOLDER / f"step-{step}.safetensors", durable=False) as partial:
        partial.write_bytes(save(small))


def read_weights(path: Path) -> dict[str, Tensor]:
    if path.parent.name != FOLDER or Run(path.parent).exists():
        return checkpoint.read(path).weights
    try:
        return {n: t.float() if _is_halved(t) else t for n, t in load_file(path).items()}
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} is damaged. Delete it to go on without it.") from error
