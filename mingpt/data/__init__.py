"""From files to batches: sources, splits, tokenizers, prepared corpora and datasets."""

from mingpt.data.datasets import BPEDataset, CharDataset, ExampleDataset, TokenDataset
from mingpt.data.imported_tokenizer import ImportedTokenizer
from mingpt.data.tokenizers import BOUNDARY, BPETokenizer, CharTokenizer, Tokenizer

__all__ = [
    "BOUNDARY",
    "BPEDataset",
    "BPETokenizer",
    "CharDataset",
    "CharTokenizer",
    "ExampleDataset",
    "ImportedTokenizer",
    "TokenDataset",
    "Tokenizer",
]
