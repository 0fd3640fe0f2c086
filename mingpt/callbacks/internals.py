"""A look inside the model for TensorBoard: histograms, update sizes, attention and embeddings."""

import numpy as np
import torch
from torch import Tensor, nn

from mingpt.callbacks.occasional import Occasional
from mingpt.callbacks.tensorboard import TensorBoard
from mingpt.hardware.devices import all_finite
from mingpt.inspection.probes import attention_cores, attention_weights
from mingpt.support.files import replacing, write_text
from mingpt.trainer import Callback, Trainer

TIME_SHARE = 0.02
MAX_VALUES = 2**12  # of one tensor, behind a histogram or a ratio
MAX_MAP_POSITIONS = 64
MAX_EMBEDDING_NUMBERS = 2**20
PROJECTOR_CONFIG = """embeddings {
  tensor_name: "token_embeddings"
  tensor_path: "projector/vectors.bytes"
  tensor_shape: [%d, %d]
  metadata_path: "projector/tokens.tsv"
}
"""


def _sampled(tensor: Tensor) -> Tensor:
    stride = (tensor.numel() // MAX_VALUES) | 1  # odd, so that it does not keep to one column
    return tensor.detach().flatten()[::stride].to("cpu", torch.float32, copy=True)


class Inspections(Callback):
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
        if self.before and self.board.files:
            with self.schedule.timed():
                self._write_parameters(trainer.step)
                self._write_attention(trainer)
                self._write_embeddings(trainer)
        self.before = {}

    def _write_parameters(self, step: int) -> None:
        file, ratios, histograms = self.board.files["train"], {}, []
        for name, parameter in self.parameters.items():
            weights = _sampled(parameter)
            if parameter.dim() > 1 and (size := weights.norm()):
                ratios[f"model_update_ratio/{name}"] = float(
                    (weights - self.before[name]).norm() / size
                )
            for kind, tensor in (("weights", parameter), ("gradients", parameter.grad)):
                if tensor is not None and all_finite([values := _sampled(tensor)]):
                    histograms.append({"tag": f"model_{kind}/{name}", "histo": _histogram(values)})
        file.scalars(step, ratios)
        file.write(step, summary={"value": histograms})

    def _write_attention(self, trainer: Trainer) -> None:
        """One picture a layer, its heads side by side. A row is a query, and a column a key."""
        from torch.utils.tensorboard import summary

        if not attention_cores(trainer.model):
            return
        x = trainer.runtime.put(trainer.batch_for(0).x[:1, :MAX_MAP_POSITIONS])
        for layer, weights in enumerate(attention_weights(trainer.model, x)):
            maps = weights[0].float().cpu().nan_to_num()  # [H, T, T]
            maps = maps / maps.amax(dim=-1, keepdim=True).clamp(min=1e-9)  # each row to its peak
            picture = torch.cat(list(nn.functional.pad(maps, (0, 1), value=0.5)), dim=1)
            image = summary.image(f"model_attention/h.{layer}", picture, dataformats="HW")
            self.board.files["train"].write(trainer.step, summary=image)

    def _write_embeddings(self, trainer: Trainer) -> None:
        table = getattr(trainer.model, "wte", None)
        if not isinstance(table, nn.Embedding) or trainer.tokenizer is None:
            return
        vectors = table.weight.detach()[: MAX_EMBEDDING_NUMBERS // table.embedding_dim]
        vectors = vectors[: trainer.tokenizer.vocab_size].float().cpu()
        folder = self.board.folder / "projector"
        folder.mkdir(exist_ok=True)
        with replacing(folder / "vectors.bytes") as partial:
            partial.write_bytes(vectors.numpy().tobytes())
        labels = (trainer.tokenizer.label(token) for token in range(len(vectors)))
        write_text(folder / "tokens.tsv", "".join(f"{label}\n" for label in labels))
        write_text(self.board.folder / "projector_config.pbtxt", PROJECTOR_CONFIG % vectors.shape)


def _histogram(values: Tensor) -> dict[str, object]:
    numbers = values.double().numpy()
    low, high = numbers.min(), numbers.max()
    counts, edges = np.histogram(numbers, bins=40)
    return {
        "min": low,
        "max": high,
        "num": len(numbers),
        "sum": numbers.sum(),
        "sum_squares": np.square(numbers).sum(),
        "bucket_limit": edges[1:].tolist(),
        "bucket": counts.tolist(),
    }
