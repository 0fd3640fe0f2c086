"""The third rung: one vector of state carries all earlier letters, and each new one updates it."""

import torch
from torch import Tensor, nn

from mingpt.config import ModelConfig
from mingpt.model import TokenLoss


class RNN(nn.Module):
    def __init__(self, config: ModelConfig, hidden: int = 192) -> None:
        super().__init__()
        C, V = config.n_embd, config.vocab_size
        self.embedding = nn.Embedding(V, C)
        self.from_letter = nn.Linear(C, hidden)
        self.from_state = nn.Linear(hidden, hidden, bias=False)
        self.activation = nn.Tanh()
        self.head = nn.Linear(hidden, V)
        self.loss = TokenLoss()

    def forward(self, x: Tensor, y: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        letters = self.from_letter(self.embedding(x))  # [B, T, hidden]
        state, states = torch.zeros_like(letters[:, 0]), []  # [B, hidden]
        for letter in letters.unbind(dim=1):  # each position has to wait for the one before
            state = self.activation(letter + self.from_state(state))
            states.append(state)
        logits = self.head(torch.stack(states, dim=1))  # [B, T, V]
        return logits, None if y is None else self.loss(logits.flatten(0, 1), y.flatten())
