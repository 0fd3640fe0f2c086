"""The second rung (Bengio et al., 2003): a few letters become vectors, and a layer mixes them."""

from torch import Tensor, nn
from torch.nn import functional as F

from mingpt.config import ModelConfig
from mingpt.model import TokenLoss


class MLP(nn.Module):
    def __init__(self, config: ModelConfig, context: int = 3, hidden: int = 256) -> None:
        super().__init__()
        C, V, self.context = config.n_embd, config.vocab_size, context
        self.embedding = nn.Embedding(V, C)
        self.hidden = nn.Linear(context * C, hidden)
        self.activation = nn.Tanh()
        self.head = nn.Linear(hidden, V)
        self.loss = TokenLoss()

    def forward(self, x: Tensor, y: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        vectors = self.embedding(x)  # [B, T, C]
        vectors = F.pad(vectors, (0, 0, self.context - 1, 0))  # zeros stand before the start
        windows = vectors.unfold(1, self.context, 1).flatten(2)  # [B, T, C · context]
        logits = self.head(self.activation(self.hidden(windows)))  # [B, T, V]
        return logits, None if y is None else self.loss(logits.flatten(0, 1), y.flatten())
