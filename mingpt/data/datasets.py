"""Token ids as (x, y) examples, where y is x moved on by one token."""

import math
from collections.abc import Iterator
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
    is_target: Ids | None = None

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
        padded_places = np.minimum(places, ends - 1)
        tokens = self.ids[padded_places].astype(np.int64)
        is_target = (places >= first_targets) & (places < ends)
        if self.is_target is not None:
            is_target &= self.is_target[padded_places] > 0
        x, y = tokens[:, :-1].copy(), np.where(is_target, tokens, IGNORED)[:, 1:].copy()
        return torch.from_numpy(x), torch.from_numpy(y), (ends - starts - 1)[:, 0]


class ExampleDataset(TokenDataset):
    """Lines, pairs or conversations, one to a row. Only what the model must write is a target.

    An example that does not fit `block_size` is read in overlapping windows, as it is written when
    sampling. Each target counts in one of them. The first windows of all examples come first.
    """

    is_stream = False

    def __init__(
        self,
        ids: Ids,
        index: Ids,  # [N, 3]: each whole example's start, first target and end
        tokenizer: Tokenizer,
        block_size: int,
        is_target: Ids | None = None,  # for each token, where targets and other text alternate
        first_windows_only: bool = False,
    ) -> None:
        super().__init__(ids, tokenizer, block_size)
        self.index, self.is_target, self.first_windows_only = index, is_target, first_windows_only
        self._too_long = np.flatnonzero(index[:, 2] - index[:, 0] > block_size + 1)
        self.later_windows = self._find_later_windows(
            self._too_long[:0] if first_windows_only else self._too_long
        )

    def __len__(self) -> int:
        return len(self.index) + len(self.later_windows)

    def count_too_long(self) -> int:
        return len(self._too_long)

    def share_too_long(self) -> float:
        """The share of the examples that do not fit the context in one piece."""
        return self.count_too_long() / max(1, len(self.index))

    def turns(self) -> Iterator[tuple[Ids, Ids]]:
        """The ids before each run of targets, and that run."""
        for start, first_target, end in self.index:
            ids = np.asarray(self.ids[start:end])
            edges = [first_target - start, len(ids)]
            if self.is_target is not None:
                is_target = np.asarray(self.is_target[start:end]) > 0
                edges = np.flatnonzero(np.diff(is_target, prepend=False, append=False)).tolist()
            yield from ((ids[:a], ids[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True))

    def spans(self, indices: Ids) -> tuple[Ids, Ids, Ids]:
        is_first = indices < len(self.index)
        spans = np.empty((len(indices), 3), np.int64)
        spans[is_first] = self._first_windows(indices[is_first])
        spans[~is_first] = self.later_windows[indices[~is_first] - len(self.index)]
        return spans[:, 0], spans[:, 1], spans[:, 2]

    def _first_windows(self, examples: Ids) -> Ids:
        """A long prompt loses its start, but keeps at least half of the context."""
        starts, first_targets, ends = self.index[examples].T
        room = self.block_size + 1
        prompt_room = np.maximum(room - (ends - first_targets), room // 2)
        starts = np.maximum(starts, first_targets - prompt_room)
        return np.stack([starts, first_targets, np.minimum(ends, starts + room)], axis=1)

    def _find_later_windows(self, examples: Ids) -> Ids:
        """Each moves on by half the context, and has only its new tokens as targets."""
        stride = (self.block_size + 1) // 2
        covered, example_ends = self._first_windows(examples)[:, 2], self.index[examples, 2]
        counts = -((covered - example_ends) // stride)  # of windows, rounded up
        position = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        first_targets = np.repeat(covered, counts) + stride * position
        ends = np.minimum(first_targets + stride, np.repeat(example_ends, counts))
        windows = np.stack([ends - self.block_size - 1, first_targets, ends], axis=1)
        if self.is_target is None:
            return windows
        # A window that lies within a long turn of the user has nothing to learn from.
        return windows[np.array([self.is_target[a:b].any() for _, a, b in windows], bool)]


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
