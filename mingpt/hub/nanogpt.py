"""nanoGPT's ckpt.pt, whose layers have our names."""

from collections.abc import Callable
from pathlib import Path

from mingpt.config import Config, DataConfig, ModelConfig
from mingpt.data.bin_files import read_characters
from mingpt.data.tokenizers import BPETokenizer, CharTokenizer, Tokenizer
from mingpt.errors import UserError
from mingpt.hub import gpt2
from mingpt.hub.weight_files import read_pickle
from mingpt.storage.checkpoint import Checkpoint

CHECKPOINT = "ckpt.pt"
SIZES = ("n_layer", "n_head", "n_embd", "block_size", "vocab_size", "bias")


def import_nanogpt(path: Path, require_room: Callable[[ModelConfig], None]) -> Checkpoint:
    saved = read_pickle(path)
    if not isinstance(saved, dict) or not {"model", "model_args"} <= saved.keys():
        raise UserError(
            f"{path} is not a checkpoint of nanoGPT. For a Hugging Face model, give its folder."
        )
    sizes = {key: saved["model_args"][key] for key in SIZES}
    tokenizer = _tokenizer(path, saved.get("config", {}).get("dataset"), sizes["vocab_size"])
    fields = {"vocab_size": tokenizer.vocab_size, "activation": "gelu", "init_from": str(path)}
    model = ModelConfig.model_validate(sizes | fields)
    require_room(model)
    weights = {
        name.removeprefix("_orig_mod.").removeprefix("transformer."): tensor  # from torch.compile
        for name, tensor in saved["model"].items()
        if not name.endswith((".attn.bias", "lm_head.weight"))  # causal masks, and a tied head
    }
    weights["wte.weight"] = weights["wte.weight"][: model.vocab_size]  # it pads to 50,304 rows
    data = DataConfig(tokenizer="char" if isinstance(tokenizer, CharTokenizer) else "gpt2")
    config = Config(name=path.absolute().parent.name or None, model=model, data=data)
    return Checkpoint(config, tokenizer, weights)


def _tokenizer(path: Path, dataset: str | None, rows: int) -> Tokenizer:
    """nanoGPT keeps meta.pkl with the data. GPT-2's tokens have none."""
    folders = [path.parent]
    if dataset:
        folders += [root / "data" / dataset for root in (*path.absolute().parents[:3], Path())]
    for table in (folder / "meta.pkl" for folder in folders):
        if table.is_file():
            tokenizer = read_characters(table)
            if tokenizer.vocab_size != rows:
                raise UserError(
                    f"{table} has {tokenizer.vocab_size} characters, and {path} {rows}."
                )
            return tokenizer
    if not gpt2.has_its_vocabulary(rows):
        raise UserError(f"{path} needs the meta.pkl of its data. Copy that file beside it.")
    return BPETokenizer.gpt2()
