"""Hugging Face models in and out, without `transformers`."""

# transformers' names for our activations. Where several fit, the first is the one exported.
ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "relu2": "relu2",
}


def is_stored_transposed(name: str) -> bool:
    """GPT-2 keeps its blocks' matrices as [in, out]. attn.c_proj is square, so go by the name."""
    return name.endswith((".c_attn.weight", ".c_proj.weight", ".c_fc.weight"))
