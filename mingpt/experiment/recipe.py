"""The rule behind `mingpt new`: which model and training suit some text and some compute.

Compute is counted in floating-point operations, six for each parameter and token, so one rule
serves every machine. docs/performance.md says what its constants were fitted to.
"""

import math
from dataclasses import dataclass

TOKENS_PER_PARAMETER = 3.5  # the best ratio in runs of seconds or minutes
MAX_PASSES = 16  # even with regularisation, more passes over a text gain next to nothing
MIN_STEPS = 100
MAX_MICRO_BATCH_TOKENS = 2**14
# Layers and width.
SHAPES = [(2, 64), (2, 96), (2, 128), (4, 128), (4, 192), (6, 256), (8, 384), (10, 512), (12, 768)]
SHAPES += [(16, 1024), (24, 1536)]


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    vocab_size: int
    context: int
    step_tokens: int

    @property
    def heads(self) -> int:
        """A head tells tokens apart by its own channels alone, so it gets up to 128 of them."""
        return math.ceil(self.width / 128)

    @property
    def mlp_ratio(self) -> float:
        return 1.0 if self.layers <= 2 else 1.5

    @property
    def parameters(self) -> int:
        """Those that each token is multiplied by: a hybrid's blocks, and the head."""
        block = int((4 + 3 * self.mlp_ratio) * self.width**2)
        return self.layers * block + self.vocab_size * self.width

    @property
    def learning_rate(self) -> float:
        return float(f"{1 / self.width:.2g}")


def compute_for(tokens: float) -> float:
    """The compute at which the best model is trained on this many tokens."""
    return 6 * tokens**2 / TOKENS_PER_PARAMETER


def tokens_for(compute: float) -> float:
    return math.sqrt(compute * TOKENS_PER_PARAMETER / 6)


def vocabulary_for(compute: float, size: int) -> int:
    """For `size` bytes of text. Longer tokens save steps, but each needs enough examples."""
    affordable = _power_of_two(2048 * max(1, compute / 6e12) ** 0.3)
    is_repeated = tokens_for(compute) > size  # about three passes
    learnable = math.sqrt(size) * (1 if is_repeated else 2)
    return min(affordable, 64 * round(learnable / 64), 2**15)


def shape_for(compute: float, vocab_size: int) -> Shape:
    context = 128 if compute < 1e12 else _power_of_two(256 * max(1, compute / 5e13) ** 0.3)
    step_tokens = 1024 if compute < 1e12 else _power_of_two(2048 * max(1, compute / 1.2e13) ** 0.3)
    wanted = tokens_for(compute) / TOKENS_PER_PARAMETER
    shapes = (Shape(*size, vocab_size, min(context, 1024), step_tokens) for size in SHAPES)
    return min(shapes, key=lambda shape: abs(math.log(shape.parameters / wanted)))


def regularisation_for(passes: float) -> tuple[float, float, float]:
    """The weight decay, the token noise and the dropout."""
    decay = round(min(max(0.07 * passes, 0.05), 0.7), 2)
    noise = round(min(0.008 * passes, 0.06), 2) if passes > 2.5 else 0.0
    return decay, noise, 0.1 if passes > 8 else 0.0


def _power_of_two(value: float) -> int:
    return 2 ** round(math.log2(value))
