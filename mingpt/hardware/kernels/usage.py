"""Which fast kernels run, for `mingpt trace` to say."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn


@contextmanager
def watching_kernels(model: nn.Module) -> Iterator[dict[str, None]]:
    """Yield the names of the kernels that the forward passes inside use, as an ordered set."""
    names: dict[str, None] = {}

    def record(module: Any, arguments: tuple[Any, ...]) -> None:
        if name := module.kernel_for(arguments[0]):
            names[name] = None

    with ExitStack() as hooks:
        # A hook on the parts of a fused module would switch its kernel off.
        fused = [module for module in model.modules() if hasattr(module, "kernel_for")]
        parts = {part for module in fused for part in module.children()}
        for module in fused:
            if module not in parts:
                hooks.enter_context(module.register_forward_pre_hook(record))
        yield names
