"""One safetensors file in and out. docs/checkpoints.md describes the format."""

import json
import zlib
from collections import Counter, OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from mingpt.config import Config
from mingpt.data.tokenizers import Tokenizer
from mingpt.errors import RunFailed, UserError
from mingpt.storage.runs import METADATA_KEY
from mingpt.support.files import replacing
from mingpt.support.formats import FORMAT_VERSION, upgrade_config, upgrade_trainer_state


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    tokenizer: Tokenizer
    weights: dict[str, Tensor]
    step: int = 0
    val_loss: float | None = None
    data_fingerprint: str | None = None
    known_items: Tensor | None = None  # hashes of a list's items, to tell which samples are new
    trainer_state: dict[str, Any] | None = None  # only in `last`


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """The model's own tensors by name. A tied one appears once, under its first name."""
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        unique.setdefault(id(tensor), (name, tensor))
    return dict(unique.values())


def require_fit(model: nn.Module, weights: dict[str, Tensor]) -> None:
    sides = (weights_of(model), weights)
    wanted, given = ({(name, tuple(t.shape)) for name, t in side.items()} for side in sides)
    if misfits := sorted({name for name, _ in wanted ^ given}):
        raise UserError(f"The weights do not fit the model, in {', '.join(misfits[:5])}.")


@torch.no_grad()
def load_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Copy, since a file's tensors are only views of it. Names and shapes must match."""
    require_fit(model, weights)
    for name, tensor in weights_of(model).items():
        tensor.copy_(weights[name])


def pack(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Nested state as JSON, with its tensors moved into `tensors`. Each type comes back."""
    if isinstance(value, Tensor | np.ndarray):
        name += "" if name not in tensors else f"#{len(tensors)}"
        tensors[name] = value if isinstance(value, Tensor) else torch.tensor(value)
        return {"tensor" if isinstance(value, Tensor) else "array": name}
    if type(value) in (dict, OrderedDict, Counter):
        items = [
            [pack(k, name, tensors), pack(v, f"{name}/{k}", tensors)] for k, v in value.items()
        ]
        return {"counter" if type(value) is Counter else "dict": items}
    if type(value) in (list, tuple, set):
        return {
            type(value).__name__: [pack(v, f"{name}/{i}", tensors) for i, v in enumerate(value)]
        }
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise UserError(
        f"Cannot save the {type(value).__name__} at {name}. Saved state holds numbers, "
        "text, tensors, arrays, and plain lists, tuples, sets or dicts of them."
    )


def _unpack(packed: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(packed, dict):
        return packed
    ((kind, content),) = packed.items()
    if kind in ("tensor", "array"):
        copy = tensors[content].clone()
        return copy.numpy() if kind == "array" else copy
    if kind in ("dict", "counter"):
        entries = {_unpack(key, tensors): _unpack(value, tensors) for key, value in content}
        return Counter(entries) if kind == "counter" else entries
    items = [_unpack(item, tensors) for item in content]
    return {"list": list, "tuple": tuple, "set": set}[kind](items)


def checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> int:
    crc = zlib.crc32(json.dumps(header).encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.detach().reshape(-1).view(torch.uint8).numpy().data, crc)
    return crc


def save(checkpoint: Checkpoint, path: Path) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in checkpoint.weights.items()}
    header = {
        "format": FORMAT_VERSION,
        "config": checkpoint.config.model_dump(mode="json"),
        "tokenizer": checkpoint.tokenizer.to_dict(),
        "step": checkpoint.step,
        "val_loss": checkpoint.val_loss,
        "data_fingerprint": checkpoint.data_fingerprint,
        "known_items": pack(checkpoint.known_items, "known_items", tensors),
        "trainer_state": pack(checkpoint.trainer_state, "trainer", tensors),
    }
    storages: set[int] = set()
    for name, tensor in tensors.items():
        # `contiguous` leaves odd strides on tensors of one element or none; reshaping mends them.
        tensor = (
            tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1]).view(tensor.shape)
        )
        storage = tensor.untyped_storage().data_ptr()
        # safetensors refuses shared memory, as when a callback's state holds a weight.
        tensors[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    header["checksum"] = checksum(header, tensors)
    try:
        with replacing(path) as partial:
            save_file(tensors, partial, {METADATA_KEY: json.dumps(header)})
    except (OSError, SafetensorError) as error:
        raise RunFailed(f"Could not save {path}: {error}. Earlier saves are intact.") from error


def read(path: Path, for_resuming: bool = False) -> Checkpoint:
    def damaged(how: str) -> UserError:
        return UserError(
            f"{path} is damaged: {how}. Copy it again, or delete it to go on without it."
        )

    try:
        with safe_open(path, "pt") as file:
            metadata = (file.metadata() or {}).get(METADATA_KEY)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    except (SafetensorError, RuntimeError, ValueError) as error:
        raise damaged(f"it is truncated, or not a safetensors file ({error})") from error
    if metadata is None:
        raise UserError(
            f"{path} is not a mingpt checkpoint. For a Hugging Face model, give its folder."
        )
    try:
        header = json.loads(metadata)
        if header["format"] > FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {header['format']}, newer than the {FORMAT_VERSION} "
                "that this mingpt reads. Upgrade mingpt."
            )
        if header.pop("checksum") != checksum(header, tensors):
            raise damaged("its checksum does not match")
        config = Config.model_validate(upgrade_config(header["config"]))
        state = _unpack(header["trainer_state"], tensors) if for_resuming else None
        if state and header["format"] == 1:
            state = upgrade_trainer_state(state, config.trainer.batch_size)
        return Checkpoint(
            config,
            Tokenizer.from_dict(header["tokenizer"]),
            {n.removeprefix("model/"): t for n, t in tensors.items() if n.startswith("model/")},
            header["step"],
            header["val_loss"],
            header["data_fingerprint"],
            _unpack(header["known_items"], tensors),
            state,
        )
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise damaged("its header cannot be read") from error
