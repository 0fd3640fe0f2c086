"""Sorting, with no text at all: the model reads some numbers and writes them in order."""

import random
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from mingpt.trainer import Callback, Trainer


class Lists(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, split: str, length: int = 6, values: int = 10) -> None:
        self.length, self.vocab_size = length, values
        codes = random.Random(0).sample(range(values**length), 21_000)  # all different
        codes = codes[:1000] if split == "val" else codes[1000:]
        self.lists = torch.tensor(codes)[:, None] // values ** torch.arange(length) % values

    def __len__(self) -> int:
        return len(self.lists)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        ids = torch.cat([self.lists[index], self.lists[index].sort().values])
        x, y = ids[:-1], ids[1:].clone()
        y[: self.length - 1] = -1  # only the sorted half is scored
        return x, y


class Accuracy(Callback):
    """Logs the share of unseen lists that come out in order, and the best share so far."""

    def __init__(self) -> None:
        self.best = 0.0

    @torch.no_grad()
    def on_eval_end(self, trainer: Trainer) -> None:
        trainer.model.eval()  # the next step switches back
        ids = lists = trainer.val_dataset.lists.to(trainer.runtime.device)  # [N, length]
        for _ in range(lists.shape[1]):
            logits, _ = trainer.model(ids)
            ids = torch.cat([ids, logits[:, -1:].argmax(-1)], dim=1)
        is_right = (ids[:, lists.shape[1] :] == lists.sort().values).all(dim=1)
        accuracy = is_right.float().mean().item()
        self.best = max(self.best, accuracy)
        trainer.log(accuracy=accuracy, best_accuracy=self.best)

    # These two carry `best` over an interruption.

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state["best"]
