"""A model's tensors from its files: safetensors or a pickle, whole or in shards."""

import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from mingpt.data.download import model_file
from mingpt.errors import UserError
from mingpt.hub.family import Weights

FILES = ("model.safetensors", "pytorch_model.bin")


def read_weights(name: str) -> Weights:
    """In the precision in which they are stored, and as views of the files where possible."""
    first = model_file(name, *(file + index for file in FILES for index in ("", ".index.json")))
    if first is None:
        raise UserError(
            f"Could not get the {' or '.join(FILES)} of {name}."
            + ("" if Path(name).is_dir() else " Check the network.")
        )
    files = [first]
    if first.suffix == ".json":
        files = []
        for shard in sorted(set(json.loads(first.read_bytes())["weight_map"].values())):
            path = model_file(name, shard) if Path(shard).name == shard else None
            if path is None:
                raise UserError(f"The shard '{shard}' is not among the files of {name}.")
            files.append(path)
    weights: Weights = {}
    for path in files:
        weights |= load_file(path) if path.suffix == ".safetensors" else read_pickle(path)
    return weights


def read_pickle(path: Path) -> Any:
    """What `torch.save` wrote. Only tensors and plain data are read, so no code is ever run."""
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is damaged, or holds more than tensors and plain data. Reading that could "
            "run code, so it is refused. Ask its author for safetensors."
        ) from error
    except (RuntimeError, EOFError) as error:
        raise UserError(f"{path} is truncated, or was not written by torch.save.") from error
