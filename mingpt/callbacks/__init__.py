"""All that happens around the training steps. `mingpt train` uses every one of these."""

from mingpt.callbacks.internals import Inspections
from mingpt.callbacks.interrupts import Interrupts
from mingpt.callbacks.progress import Progress
from mingpt.callbacks.samples import Samples
from mingpt.callbacks.saving import MetricsFile, Saving
from mingpt.callbacks.tensorboard import TensorBoard
from mingpt.callbacks.validation import EarlyStopping, Evaluation

__all__ = [
    "EarlyStopping",
    "Evaluation",
    "Inspections",
    "Interrupts",
    "MetricsFile",
    "Progress",
    "Samples",
    "Saving",
    "TensorBoard",
]
