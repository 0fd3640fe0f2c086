"""Sequences that can only be predicted by copying, and a score for the heads that do so."""

import random
from string import ascii_lowercase

import torch
from torch import Tensor
from torch.utils.data import Dataset

from mingpt import LanguageModel
from mingpt.data import CharTokenizer
from mingpt.trainer import Callback, Trainer


def random_word(seed: str) -> str:
    """Its length varies, so a head cannot copy by looking back a fixed distance."""
    generator = random.Random(seed)
    return "".join(generator.sample(ascii_lowercase, generator.randint(5, 16)))


class Repeats(Dataset[tuple[Tensor, Tensor]]):
    """A random word, over and over, as in 'qfzakqfzakqfzak'."""

    tokenizer = CharTokenizer(ascii_lowercase)

    def __init__(self, split: str, block_size: int) -> None:
        self.split, self.block_size = split, block_size

    def __len__(self) -> int:
        return 1_000_000 if self.split == "train" else 200

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        word = random_word(f"{self.split} {index}")
        ids = torch.tensor(self.tokenizer.encode((word * self.block_size)[: self.block_size + 1]))
        x, y = ids[:-1], ids[1:].clone()
        y[: len(word)] = -1  # nothing can be predicted until a letter has come back
        return x, y


TEST_WORDS = [random_word(f"test {number}") for number in range(32)]


def induction_scores(lm: LanguageModel) -> dict[str, float]:
    """Each head's weight on the letter that followed this letter when it last stood there."""
    trace = lm.trace([2 * word for word in TEST_WORDS], names="h.*.attn.weights")
    scores = {}
    for block, weights in enumerate(trace.values()):  # each [B, H, T, T]
        # In a word of n letters, said twice, query n + i should look at key i + 1.
        stripes = [
            rows[:, len(word) : 2 * len(word), 1 : len(word) + 1].diagonal(dim1=1, dim2=2)
            for rows, word in zip(weights, TEST_WORDS, strict=True)
        ]  # each [H, n]
        for head, score in enumerate(torch.cat(stripes, dim=1).mean(dim=1).tolist()):
            scores[f"{block}.{head}"] = score
    return scores


class InductionScore(Callback):
    """Logs the highest score of any head, so that TensorBoard draws it beside the loss."""

    def on_measure(self, trainer: Trainer) -> None:
        if trainer.is_due(trainer.settings.log_interval):
            lm = LanguageModel(trainer.model, Repeats.tokenizer, trainer.config)
            trainer.log(induction_score=max(induction_scores(lm).values()))
