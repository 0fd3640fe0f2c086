"""Whether the gap between two means is more than the luck of their seeds."""

import math
from collections.abc import Sequence
from statistics import fmean

SIGNIFICANCE = 0.05
_SLICES = 400


def variance(scores: Sequence[float]) -> float:
    mean = fmean(scores)
    return sum((score - mean) ** 2 for score in scores) / (len(scores) - 1)


def p_value(a: Sequence[float], b: Sequence[float]) -> float:
    """Welch's t-test: how often seeds alone would give a gap this large, in either direction."""
    gap, errors = abs(fmean(a) - fmean(b)), [variance(side) / len(side) for side in (a, b)]
    if not sum(errors):
        return float(not gap)
    freedom = sum(errors) ** 2 / (errors[0] ** 2 / (len(a) - 1) + errors[1] ** 2 / (len(b) - 1))
    # With t = √freedom · tan(angle), Student's density is proportional to cos(angle)^(freedom - 1).
    start = math.atan(gap / math.sqrt(sum(errors) * freedom))
    width = (math.pi / 2 - start) / _SLICES
    tail = width * sum(math.cos(start + (n + 0.5) * width) ** (freedom - 1) for n in range(_SLICES))
    ratio = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2))
    return min(1.0, 2 * ratio * tail / math.sqrt(math.pi))
