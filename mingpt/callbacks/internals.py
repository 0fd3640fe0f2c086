"""A look inside the model for TensorBoard: histograms, update sizes, attention and embeddings."""

import torch
from torch import Tensor, nn

from mingpt.callbacks.occasional import Occasional
from mingpt.callbacks.tensorboard import TensorBoard
from mingpt.data.batches import collate, spread
from mingpt.hardware.devices import all_finite
from mingpt.inspection.probes import attention_cores, attention_layers, attention_weights
from mingpt.trainer import Callback, Trainer

TIME_SHARE = 0.02
MAX_VALUES = 2**12  # of one tensor, behind a histogram or a ratio
MAX_MAP_POSITIONS = 64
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
        table, tokenizer = getattr(trainer.model, "wte", None), trainer.tokenizer
        if self.schedule.spent and isinstance(table, nn.Embedding) and tokenizer:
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
        """One picture a layer, its heads side by side. A row is a query, and a column a key."""
        if not attention_cores(trainer.model):
            return
        example = collate(trainer.dataset, spread(trainer.dataset, 1), seed=0)
        x = trainer.runtime.to_device(example.x[:, :MAX_MAP_POSITIONS])
        layers = attention_layers(trainer.model)
        for layer, weights in zip(layers, attention_weights(trainer.model, x), strict=False):
            maps = weights[0].float().cpu().nan_to_num()  # [H, T, T]
            maps = maps / maps.amax(dim=-1, keepdim=True).clamp(min=1e-9)  # each row to its peak
            picture = torch.cat(list(nn.functional.pad(maps, (0, 1), value=0.5)), dim=1)
            tag = f"model_attention/h.{layer}"
            self.board.writers["train"].add_image(tag, picture, trainer.step, dataformats="HW")


def _sampled(tensor: Tensor) -> Tensor:
    stride = (tensor.numel() // MAX_VALUES) | 1  # odd, so that it does not keep to one column
    return tensor.detach().flatten()[::stride].to("cpu", torch.float32, copy=True)
