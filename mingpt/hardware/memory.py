"""Whether the work fits in memory, and what to say when it does not."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from mingpt.config import Config, ModelConfig
from mingpt.errors import UserError
from mingpt.hardware.allocation import size_of
from mingpt.hardware.ranks import count_ranks
from mingpt.support.terminal import scaled

TRAINING_ADVICE = (
    "Lower trainer.micro_batch_size: the batch then runs in parts, to the same result. If it is 1 "
    "already, choose a smaller model or fine-tune with model.lora."
)
BYTES_PER_WEIGHT = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    container_limit = Path("/sys/fs/cgroup/memory.max")
    limit = container_limit.read_text("ascii").strip() if container_limit.exists() else ""
    return min(psutil.virtual_memory().total, int(limit) if limit.isdigit() else sys.maxsize)


def require_memory(needed: float, device: torch.device, what: str, advice: str) -> None:
    """Refuse at once what the system would otherwise kill later, without a word."""
    if needed > total_memory(device):
        raise UserError(
            f"{what} needs at least {scaled(needed, 'B')} of memory, and {device} has "
            f"{scaled(total_memory(device), 'B')}. {advice}"
        )


def require_room_to_load(model: ModelConfig, precision: str = "float32") -> None:
    """This and the checks below are lower bounds: what passes may still not fit."""
    if model.class_:
        return
    cpu, size, table = torch.device("cpu"), size_of(model), model.vocab_size * model.n_embd
    needs = {  # the embeddings stay in float32
        name: 4 * size if name == "float32" else size * each + 4 * table
        for name, each in BYTES_PER_WEIGHT.items()
    }
    advice = f"A model of up to {scaled(total_memory(cpu) / 4)} parameters would fit."
    if fitting := [name for name, need in needs.items() if need <= total_memory(cpu)]:
        advice += f" This one would with --precision {fitting[0]}."
    what = f"A model of {scaled(size)} parameters"
    require_memory(needs.get(precision, 4 * size), cpu, what, advice)


def copies_to_train(config: Config) -> int:
    """Of the weights: themselves, their gradients and the optimiser's moments."""
    optimizer = config.optimizer
    return 1 if config.model.lora else 2 if optimizer.class_ else 3 + (optimizer.name == "adamw")


def require_room_to_train(model: ModelConfig, copies: int, device: torch.device) -> None:
    if model.class_ or model.block_class:
        require_room_to_load(model)
        return
    size, room = size_of(model), total_memory(device)
    advice = f"A model of up to {scaled(room / (4 * copies))} parameters would fit."
    if copies > 1 and 4 * size < room:
        advice += " This one could be fine-tuned with model.lora."
    require_memory(4 * copies * size, device, f"Training {scaled(size)} parameters", advice)
    require_room_to_load(model)  # it is built on the CPU first


def require_room_for_batch(config: Config, device: torch.device) -> None:
    model, trainer = config.model, config.trainer
    if model.class_ or model.block_class or config.data.format != "text" or config.data.dataset:
        return
    rows = min(trainer.micro_batch_size or trainer.batch_size, trainer.batch_size // count_ranks())
    per_layer = model.n_embd if trainer.activation_checkpointing else 16 * model.n_embd
    # On a CPU the fused head keeps no logits. Elsewhere there are several copies of them.
    is_fused = device.type == "cpu" and trainer.kernels == "auto" and not trainer.compile
    logits = 0 if is_fused and trainer.precision != "float16" else 3 * model.vocab_size
    per_token = 2 * (model.n_layer * per_layer + logits)
    needed = 4 * size_of(model) + rows * config.sequence_length * per_token
    what = f"A batch of {rows} x {config.sequence_length} tokens"
    advice = TRAINING_ADVICE
    if model.init_from and not trainer.sequence_length:
        advice = f"Set trainer.sequence_length=256 to train on shorter windows. {advice}"
    require_memory(needed, device, what, advice)


@contextmanager
def explaining_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        signs = ("out of memory", "can't allocate memory", "not enough memory")
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in signs):
            raise UserError(f"Out of memory. {advice}") from error
        raise
