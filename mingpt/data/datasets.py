"""Token ids as (x, y) examples, where y is x moved on by one token."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from mingpt.data.tokenizers import BPETokenizer, CharTokenizer, Ids, Tokenizer
from mingpt.errors import UserError
from mingpt.model import IGNORED


class TokenDataset(Dataset[tuple[Tensor, Tensor]]):
    """Windows of `block_size` over a stream of ids.

    For training there is one at every offset. For scoring they are `tiled`: side by side and with
    the short tail, so that every token but the first is a target once.
    """

    is_stream = True

    def __init__(self, ids: Ids, tokenizer: Tokenizer, block_size: int, tiled: bool = False):
        self.ids, self.tokenizer, self.block_size, self.tiled = ids, tokenizer, block_size, tiled

    @property
    def vocab_size(self) -> int:
        return self.tokenizer.vocab_size

    def __len__(self) -> int:
        if self.tiled:
            return max(0, math.ceil((len(self.ids) - 1) / self.block_size))
        return max(0, len(self.ids) - self.block_size)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        x, y, _ = self.batch(np.array([range(len(self))[index]]))
        return x[0], y[0]

    def spans(self, indices: Ids) -> tuple[Ids, Ids, Ids]:
        """Where each example starts, where its first target stands, and where it ends."""
        starts = indices * self.block_size if self.tiled else indices
        return starts, starts + 1, np.minimum(starts + self.block_size + 1, len(self.ids))

    def batch(self, indices: Ids) -> tuple[Tensor, Tensor, Ids]:
        """x and y as [B, T], padded to the longest example, and each one's length."""
        starts, first_targets, ends = (column[:, None] for column in self.spans(indices))
        places = starts + np.arange((ends - starts).max())  # [B, T + 1]
        tokens = self.ids[np.minimum(places, ends - 1)].astype(np.int64)
        is_target = (places >= first_targets) & (places < ends)
        x, y = tokens[:, :-1].copy(), np.where(is_target, tokens, IGNORED)[:, 1:].copy()
        return torch.from_numpy(x), torch.from_numpy(y), (ends - starts - 1)[:, 0]


class ExampleDataset(TokenDataset):
    """Lines or pairs, one to a row. Only the response and the boundary after it are targets.

    One that is longer than `block_size` loses the start of its prompt, down to half the context,
    and then its own end.
    """

    is_stream = False

    def __init__(self, ids: Ids, index: Ids, tokenizer: Tokenizer, block_size: int) -> None:
        super().__init__(ids, tokenizer, block_size)
        self.index = index  # [N, 3]: the uncut spans

    def __len__(self) -> int:
        return len(self.index)

    def spans(self, indices: Ids) -> tuple[Ids, Ids, Ids]:
        starts, first_targets, ends = self.index[indices].T
        room = self.block_size + 1
        prompt_room = np.maximum(room - (ends - first_targets), room // 2)
        starts = np.maximum(starts, first_targets - prompt_room)
        return starts, first_targets, np.minimum(ends, starts + room)

    def count_too_long(self) -> int:
        return int((self.index[:, 2] - self.index[:, 0] > self.block_size + 1).sum())


class _TextDataset(TokenDataset):
    def __init__(self, text: str, block_size: int, tokenizer: Tokenizer, **options: Any) -> None:
        super().__init__(tokenizer.encode_array(text), tokenizer, block_size, **options)
        if not len(self):
            raise UserError(
                f"The text has {len(self.ids)} tokens, and a block_size of {block_size} needs "
                f"at least {block_size + 1}."
            )


class CharDataset(_TextDataset):
    """A string, by character. For validation text, pass the training text's `tokenizer`."""

    def __init__(
        self, text: str, block_size: int, tokenizer: Tokenizer | None = None, tiled: bool = False
    ) -> None:
        super().__init__(text, block_size, tokenizer or CharTokenizer.learn([text]), tiled=tiled)


class BPEDataset(_TextDataset):
    """A string in GPT-2's tokens, or in those of a `tokenizer` from `BPETokenizer.learn`."""

    def __init__(
        self, text: str, block_size: int, tokenizer: Tokenizer | None = None, tiled: bool = False
    ) -> None:
        super().__init__(text, block_size, tokenizer or BPETokenizer.gpt2(), tiled=tiled)
