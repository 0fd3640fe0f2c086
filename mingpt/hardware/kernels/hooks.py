"""Fast kernels must not skip a module's hooks, so they have to look for them."""

from typing import Any

from torch import nn
from torch.nn.modules import module as everywhere


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    )


class PortableHook:
    """A hook that makes no use of its module, and so works just as well on a view of it."""

    def __call__(self, module: nn.Module, arguments: Any, result: Any = None) -> Any:
        return None

    def __deepcopy__(self, memo: Any) -> "PortableHook":
        return PortableHook()  # nobody would take it off the copied model, so there it does nothing


def has_bound_hooks(module: nn.Module) -> bool:
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return not all(isinstance(hook, PortableHook) for hook in hooks)
