"""The letters of a tensor's axes, as the comments of model.py write them."""

from torch import Tensor

from mingpt.config import ModelConfig
from mingpt.tensors.sites import Site

_BY_ROLE = {
    "x": "B T",
    "y": "B T",
    "position_embeddings": "1 T C",
    "logits": "B T V",
    "flat_logits": "B·T V",
    "flat_targets": "B·T",
    "q": "B H T D",
    "heads": "B H T D",
}


def axes_of(site: Site, tensor: Tensor, config: ModelConfig, x: Tensor) -> list[str]:
    """`x` is the model's input. An axis without a letter is named by its size."""
    shape = tensor.shape
    if site.role in _BY_ROLE:
        letters = _BY_ROLE[site.role].split()
    elif site.role in ("scores", "weights"):
        letters = ["B", "H", "T", "T" if shape[2] == shape[3] else "S"]
    elif site.role in ("k", "v") or site.name.endswith(("attn.q_norm", "attn.k_norm")):
        heads = "Hkv" if shape[1] == config.n_kv_head != config.n_head else "H"
        letters = ["B", heads, "T" if shape[2] == x.shape[-1] else "S", "D"]
    else:
        known = 2 if len(shape) > 2 and shape[:2] == x.shape else int(shape[:1] == x.shape[:1])
        letters = [*"BT"[:known], *(width_name(size, config) for size in shape[known:])]
    return letters if len(letters) == len(shape) else []


def width_name(size: int, config: ModelConfig) -> str:
    if config.class_:  # its widths need not be multiples of C, unless by chance
        return {config.vocab_size: "V", config.n_embd: "C"}.get(size, str(size))
    multiple, rest = divmod(size, config.n_embd)
    return str(size) if rest else f"{multiple if multiple > 1 else ''}C"


def shape_text(letters: list[str], shape: list[int]) -> str:
    """Such as '[B,T,C] = [1,5,16]'."""
    numbers = f"[{','.join(map(str, shape))}]"
    return f"[{','.join(letters)}] = {numbers}" if letters else numbers
