"""nanoGPT's train.bin and val.bin, read where they lie."""

import pickle
from pathlib import Path
from typing import NoReturn

from mingpt.data.cache import cached, identify, mapped
from mingpt.data.tokenizers import BPETokenizer, CharTokenizer, Ids, Tokenizer
from mingpt.errors import UserError
from mingpt.support.files import digest


class _PlainDataUnpickler(pickle.Unpickler):
    """Reads dicts, strings and numbers. A pickle can only run code through `find_class`."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names the code {module}.{name}")


def _tokenizer_beside(tokens: Path) -> Tokenizer:
    """The characters in meta.pkl. Without that file, nanoGPT's tokens are GPT-2's."""
    path = tokens.with_name("meta.pkl")
    return read_characters(path) if path.exists() else BPETokenizer.gpt2()


def read_characters(path: Path) -> CharTokenizer:
    try:
        with path.open("rb") as file:
            by_id = _PlainDataUnpickler(file).load()["itos"]
        characters = "".join(by_id[token] for token in range(len(by_id)))
        if (tokenizer := CharTokenizer(characters)).characters != characters:
            raise ValueError("its tokens are not single characters in order")
    except (pickle.UnpicklingError, EOFError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not nanoGPT's table of characters: {error}") from error
    return tokenizer


def read(
    files: list[Path], val_files: list[Path], expected: Tokenizer | None
) -> tuple[Tokenizer, dict[str, Ids], str, Path]:
    """The tokenizer, each side's ids, their fingerprint and their folder."""
    train = [path for path in files if path.suffix == ".bin" and path.name != "val.bin"]
    val = val_files or [path.with_name("val.bin") for path in train]
    wanted = 1 if files else 0  # `eval --data` has a validation side only
    if len(train) != wanted or len(val) != 1 or val[0].suffix != ".bin" or not val[0].exists():
        raise UserError(
            "Token files come as one train.bin with a val.bin beside it or in data.val_source. "
            "To read only the text files of a folder, give a glob such as 'folder/*.txt'."
        )
    paths = {"train": train[0], "val": val[0]} if train else {"val": val[0]}
    tokenizer = _tokenizer_beside(val[0])
    if expected and expected.token_bytes != tokenizer.token_bytes:
        raise UserError(f"{val[0]} was written with another tokenizer than this model's.")
    fingerprint = digest(identify(list(paths.values())))

    def check(_: Path) -> None:
        size = tokenizer.vocab_size
        for path in paths.values():
            if path.stat().st_size % 2 or mapped(path, "uint16").max(initial=0) >= size:
                raise UserError(f"{path} does not hold 16-bit ids below {size}.")

    cached("checked", digest(fingerprint, tokenizer.vocab_size), check)
    ids = {side: mapped(path, "uint16") for side, path in paths.items()}
    return tokenizer, ids, fingerprint, val[0].parent
