"""`data.dataset`: building and checking a Dataset class of the user's own."""

from typing import Any

from torch.utils.data import Subset

from mingpt.config import Config, usercode
from mingpt.data.batches import collate, spread
from mingpt.data.tokenizers import IdTokenizer, Tokenizer
from mingpt.errors import UserError
from mingpt.support.randomness import derive_seed, seed_everything


def construct_datasets(config: Config, tokenizer: Tokenizer | None) -> tuple[Tokenizer, Any, Any]:
    """The tokenizer, the training dataset and the validation dataset."""
    component = config.data.dataset
    assert component

    def construct(split: str) -> Any:
        seed_everything(derive_seed(config.seed, split == "val", 0, 0))
        block_size = config.sequence_length
        return usercode.construct(component, split=split, config=config, block_size=block_size)

    train = whole = construct("train")
    if not hasattr(whole, "__len__") or not hasattr(whole, "__getitem__") or len(whole) < 2:
        raise UserError(f"{component.path} needs __len__, __getitem__ and two or more examples.")
    if usercode.takes(component, "split"):
        val = construct("val")
    else:
        cut = max(1, min(len(whole) - 1, round(len(whole) * (1 - config.data.val_fraction))))
        train, val = Subset(whole, range(cut)), Subset(whole, range(cut, len(whole)))
    if not len(val):
        raise UserError(f"{component.path} has no examples for split='val'.")

    own = getattr(whole, "tokenizer", None)
    if own is None and (tokenizer is None or isinstance(tokenizer, IdTokenizer)):
        if not hasattr(whole, "vocab_size") and "vocab_size" not in config.model.model_fields_set:
            raise UserError(f"Give {component.path} a `tokenizer` or a `vocab_size` attribute.")
        own = IdTokenizer(getattr(whole, "vocab_size", config.model.vocab_size))
    if own and not isinstance(own, Tokenizer):
        raise UserError(f"The `tokenizer` of {component.path} must be one from mingpt.data.")
    if own and tokenizer and own.token_bytes != tokenizer.token_bytes:
        raise UserError(f"{component.path} has another tokenizer than the trained model's.")
    chosen = own or tokenizer
    assert chosen
    probe, size = collate(train, spread(train, 256), seed=0), chosen.vocab_size
    is_for_gpt = probe.x.dim() == 2 and probe.x.shape == probe.y.shape
    if not config.model.class_ and not (
        is_for_gpt
        and probe.x.shape[1] <= config.model.block_size
        and 0 <= probe.x.min() <= probe.x.max() < size
        and -1 <= probe.y.min() <= probe.y.max() < size
    ):
        raise UserError(
            f"{component.path} must give x and y of one length, at most model.block_size "
            f"({config.model.block_size}), with ids below {size}. It gives shapes up to "
            f"{list(probe.x.shape[1:])} and {list(probe.y.shape[1:])}, and ids up to "
            f"{max(probe.x.max(), probe.y.max())}."
        )
    return chosen, train, val
