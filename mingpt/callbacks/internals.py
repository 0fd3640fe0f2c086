"""A look inside the model for TensorBoard: histograms, update sizes, attention and embeddings."""

import torch
from torch import Tensor, nn

from mingpt.callbacks.occasional import Occasional
from mingpt.callbacks.tensorboard import TensorBoard
from mingpt.data.batches import collate, spread
from mingpt.hardware.devices import all_finite
from mingpt.inspection.attention_maps import draw_attention
from mingpt.tensors.holding import attention_weights
from mingpt.tensors.sites import attention_sites
from mingpt.trainer import Callback, Trainer

TIME_SHARE = 0.02
MAX_VALUES = 2**12  # of one tensor, behind a histogram or a ratio
MAX_MAP_POSITIONS = 32
MAX_EMBEDDING_NUMBERS = 2**18  # the projector's files take 20 bytes for each


class Internals(Callback):
    def __init__(self, board: TensorBoard) -> None:
        self.board = board
        self.before: dict[str, Tensor] = {}

    def on_start(self, trainer: Trainer) -> None:
        self.parameters = {n: p for n, p in trainer.model.named_parameters() if p.requires_grad}
        expected = 0.06 + 1e-3 * len(self.parameters)  # a first guess
        self.schedule = Occasional(trainer.settings.inspect_interval, TIME_SHARE, expected)

    def on_before_step(self, trainer: Trainer) -> None:
        if self.schedule.is_due(trainer, trainer.step + 1):
            self.before = {name: _sampled(p) for name, p in self.parameters.items()}

    def on_record(self, trainer: Trainer) -> None:
        if self.before and not trainer.stopping.received_signal:
            with self.schedule.doing("histograms and attention maps"):
                self._write_parameters(trainer.step)
                self._write_attention(trainer)
        self.before = {}

    def on_train_end(self, trainer: Trainer) -> None:
        tokenizer = trainer.tokenizer
        table = next((m for m in trainer.model.modules() if isinstance(m, nn.Embedding)), None)
        if (
            self.schedule.spent
            and tokenizer
            and table
            and len(table.weight) >= tokenizer.vocab_size
        ):
            rows = min(tokenizer.vocab_size, MAX_EMBEDDING_NUMBERS // table.embedding_dim)
            vectors = table.weight.detach()[:rows].float()
            labels = [tokenizer.label(token) for token in range(len(vectors))]
            self.board.writers["train"].add_embedding(vectors, labels, None, trainer.step, "tokens")

    def _write_parameters(self, step: int) -> None:
        writer = self.board.writers["train"]
        for name, parameter in self.parameters.items():
            weights = _sampled(parameter)
            if parameter.dim() > 1 and (size := weights.norm()):
                ratio = (weights - self.before[name]).norm() / size
                writer.add_scalar(f"model_update_ratio/{name}", float(ratio), step)
            for kind, tensor in (("weights", parameter), ("gradients", parameter.grad)):
                if tensor is not None and all_finite([values := _sampled(tensor)]):
                    writer.add_histogram(f"model_{kind}/{name}", values, step, bins=40)

    def _write_attention(self, trainer: Trainer) -> None:
        """One picture for each block, on the start of the first example."""
        if not attention_sites(trainer.model, "weights"):
            return
        example = collate(trainer.dataset, spread(trainer.dataset, 1), seed=0)
        x = trainer.runtime.to_device(example.x[:, :MAX_MAP_POSITIONS])
        label = trainer.tokenizer.label if trainer.tokenizer else str
        tokens = [label(token) for token in x[0].tolist()]
        for block, weights in attention_weights(trainer.model, x).items():
            picture, tag = draw_attention(weights[0], tokens), f"model_attention/h.{block}"
            self.board.writers["train"].add_image(tag, picture, trainer.step, dataformats="HW")
        # The pictures' font lacks many scripts, and the browser's does not.
        listed = "\n".join(f"{position:2} {token}" for position, token in enumerate(tokens))
        self.board.add_text("model_attention/tokens", listed, trainer.step)


def _sampled(tensor: Tensor) -> Tensor:
    stride = (tensor.numel() // MAX_VALUES) | 1  # odd, so that it does not keep to one column
    return tensor.detach().flatten()[::stride].to("cpu", torch.float32, copy=True)
