"""The first rung: the next letter depends on the present one alone."""

from torch import Tensor, nn

from mingpt.config import ModelConfig
from mingpt.model import TokenLoss


class Bigram(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        V = config.vocab_size
        self.table = nn.Embedding(V, V)  # row a holds the logits of the letters that follow a
        nn.init.zeros_(self.table.weight)  # at first, all are equally likely
        self.loss = TokenLoss()

    def forward(self, x: Tensor, y: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        logits = self.table(x)  # [B, T] to [B, T, V]
        return logits, None if y is None else self.loss(logits.flatten(0, 1), y.flatten())
