"""What `mingpt eval` scores: a model's own validation split, a config's, or a whole file."""

from pathlib import Path

from mingpt.data.held_out import dataset_to_score
from mingpt.hardware import memory
from mingpt.hardware.runtime import Runtime
from mingpt.inference.language_model import LanguageModel
from mingpt.scoring import Score, score
from mingpt.support.terminal import progress_bar


def evaluate(
    lm: LanguageModel,
    data: str | Path | None = None,
    block_size: int | None = None,
    config: str | Path | None = None,
    encoding: str | None = None,
) -> Score:
    """The loss over every token but a stream's first, in windows that do not overlap."""
    dataset = dataset_to_score(
        lm.config, lm.tokenizer, lm.data_fingerprint, data, block_size, config, encoding
    )
    runtime = Runtime(next(lm.model.parameters()).device)
    with (
        progress_bar("Scoring", len(dataset)) as advance,
        memory.explaining_out_of_memory("Try --device cpu."),
        lm.packed.refresh(for_decoding=False),
    ):
        return score(lm.model, dataset, runtime, tokenizer=lm.tokenizer, advance=advance)
