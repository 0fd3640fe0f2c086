"""Two-digit addition as text: the model reads '12+34=' and writes '46'."""

import random

import torch
from torch import Tensor
from torch.utils.data import Dataset

from mingpt import LanguageModel
from mingpt.data import BOUNDARY, CharTokenizer
from mingpt.trainer import Callback, Trainer


class Sums(Dataset[tuple[Tensor, Tensor]]):
    tokenizer = CharTokenizer("0123456789+=", has_boundary=True)

    def __init__(self, split: str, held_out: int = 1000) -> None:
        problems = [(a, b) for a in range(100) for b in range(100)]
        random.Random(0).shuffle(problems)
        self.problems = problems[:held_out] if split == "val" else problems[held_out:]

    def __len__(self) -> int:
        return len(self.problems)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        a, b = self.problems[index]
        question = f"{a}+{b}="
        ids = torch.tensor(self.tokenizer.encode(f"{question}{a + b}{BOUNDARY}"))
        x, y = ids[:-1], ids[1:].clone()
        y[: len(question) - 1] = -1  # the question cannot be predicted, so it is not scored
        return x, y


class Accuracy(Callback):
    """Logs the share of unseen sums that are exactly right, and stops at `goal`."""

    def __init__(self, goal: float = 1.0) -> None:
        self.goal = goal

    def on_eval_end(self, trainer: Trainer) -> None:
        problems = trainer.val_dataset.problems
        lm = LanguageModel(trainer.model, Sums.tokenizer, trainer.config)
        answers = lm.generate([f"{a}+{b}" for a, b in problems], temperature=0)
        right = sum(answer == str(a + b) for answer, (a, b) in zip(answers, problems, strict=True))
        trainer.log(accuracy=right / len(problems))
        if right / len(problems) >= self.goal:
            trainer.stop(f"{right} of {len(problems)} unseen sums are right")
