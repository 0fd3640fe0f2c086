"""GGUF, the one-file format of llama.cpp and Ollama, in both directions."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as NumberType
from torch import Tensor

from mingpt.config import Config, ModelConfig
from mingpt.errors import UserError
from mingpt.hardware.allocation import skeleton
from mingpt.hub.family import Family, Settings, Weights
from mingpt.hub.gguf_vocabulary import add_vocabulary
from mingpt.storage.checkpoint import weights_of

# llama.cpp's own keys say less than the JSON files of a folder do, so the file also holds those.
DOCUMENTS_KEY = "mingpt.documents"
PRECISIONS = {
    "float32": (NumberType.F32, gguf.LlamaFileType.ALL_F32),
    "float16": (NumberType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "int8": (NumberType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
INT8_BLOCK = 32  # numbers of a row that share one scale
TABLES = ("token_embd.weight", "output.weight")


def write_gguf(
    path: Path,
    config: Config,
    family: Family,
    documents: dict[str, Settings],
    weights: Weights,  # under transformers' names
    precision: str,
) -> None:
    model, writer = config.model, gguf.GGUFWriter(path, family.gguf_architecture)
    writer.add_name(config.name or "mingpt")
    writer.add_file_type(PRECISIONS[precision][1])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(model.n_layer)
    writer.add_context_length(model.block_size)
    writer.add_embedding_length(model.n_embd)
    writer.add_feed_forward_length(model.mlp_width)
    writer.add_head_count(model.n_head)
    family.describe_in_gguf(writer, model)
    writer.add_sampling_temp(config.sample.temperature)
    writer.add_sampling_top_k(config.sample.top_k or 0)
    writer.add_sampling_top_p(config.sample.top_p)
    writer.add_sampling_min_p(config.sample.min_p)
    writer.add_sampling_penalty_repeat(config.sample.repetition_penalty)
    rows = add_vocabulary(writer, documents, config.data)
    writer.add_string(DOCUMENTS_KEY, json.dumps(documents, ensure_ascii=False))

    gguf_name = _renaming(family, model)
    for name, tensor in weights.items():
        weight, name = family.gguf_layout(model, name, tensor).float(), gguf_name(name)
        if name in TABLES and rows > len(weight):  # a mean logit is never the highest
            weight = torch.cat([weight, weight.mean(0, keepdim=True)])
        kind = _number_type(name, weight, precision)
        writer.add_tensor(name, gguf.quantize(weight.contiguous().numpy(), kind), raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _renaming(family: Family, model: ModelConfig) -> Callable[[str], Any]:
    architectures = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(architectures[family.gguf_architecture], model.n_layer)
    return lambda name: names.get_name(name, try_suffixes=(".weight", ".bias"))


def _number_type(name: str, weight: Tensor, precision: str) -> NumberType:
    """llama.cpp takes fewer bits only in the matrices that it multiplies by."""
    if weight.dim() == 1 or name.endswith(("position_embd.weight", "shortconv.conv.weight")):
        return NumberType.F32
    has_no_blocks = precision == "int8" and weight.shape[1] % INT8_BLOCK
    return NumberType.F16 if has_no_blocks else PRECISIONS[precision][0]


class ExportedFile:
    """A GGUF file that we wrote, read as the folder that it was made from."""

    def __init__(self, path: Path) -> None:
        self.name, self.reader = str(path), gguf.GGUFReader(path)
        if not (field := self.reader.get_field(DOCUMENTS_KEY)):
            raise UserError(
                f"mingpt reads only the GGUF files that it wrote. In place of {path}, give the "
                "Hugging Face id or folder of the model that it was made from."
            )
        self.documents = json.loads(field.contents())

    def text(self, file: str) -> str | None:
        return json.dumps(self.documents[file]) if file in self.documents else None

    def weights(self, family: Family, model: ModelConfig) -> Weights:
        stored = {tensor.name: tensor for tensor in self.reader.tensors}
        gguf_name, weights = _renaming(family, model), {}
        for name, wanted in family.their_weights(model, weights_of(skeleton(model))).items():
            tensor = stored[gguf_name(name)]
            numbers = torch.from_numpy(np.array(gguf.dequantize(tensor.data, tensor.tensor_type)))
            # Laying out the numbers' places in the same way shows where each one belongs.
            places = torch.arange(wanted.numel()).view(wanted.shape)
            places = family.gguf_layout(model, name, places).flatten()
            weights[name] = torch.empty(wanted.shape).put_(places, numbers.flatten()[: len(places)])
        return weights
