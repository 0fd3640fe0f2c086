"""Hooks that hand named tensors to a function, and go on with what it returns."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from threading import get_ident
from typing import Any

from torch import Tensor, nn

from mingpt.hardware.kernels.hooks import PortableHook
from mingpt.tensors.sites import Site

Visit = Callable[[Site, Tensor], Tensor]


@contextmanager
def intercepting(model: nn.Module, sites: Iterable[Site], visit: Visit) -> Iterator[None]:
    """The hooks also run on the fast views of `model`, and are gone when the block ends."""
    calls = _CallCounter()
    with ExitStack() as handles:
        handles.enter_context(model.register_forward_pre_hook(calls))
        for site in sites:
            hook = _SiteHook(site, visit, calls)
            if site.is_input:
                handles.enter_context(site.module.register_forward_pre_hook(hook))
            else:
                handles.enter_context(site.module.register_forward_hook(hook))
        yield


class _CallCounter(PortableHook):
    """How often each site has been reached in the present forward pass of each thread."""

    def __init__(self) -> None:
        self.counts: dict[int, Counter[str]] = defaultdict(Counter)

    def __call__(self, module: nn.Module, arguments: Any, result: Any = None) -> None:
        self.counts[get_ident()].clear()

    def numbered(self, site: Site) -> Site:
        counts = self.counts[get_ident()]
        counts[site.name] += 1
        return site if counts[site.name] == 1 else replace(site, call=counts[site.name])


class _SiteHook(PortableHook):
    def __init__(self, site: Site, visit: Visit, calls: _CallCounter) -> None:
        self.site, self.visit, self.calls = site, visit, calls

    def __call__(self, module: nn.Module, arguments: tuple[Any, ...], result: Any = None) -> Any:
        values, index = arguments if self.site.is_input else result, self.site.index
        if isinstance(values, Tensor):
            return self._visited(values)
        if type(values) is tuple and len(values) > index and isinstance(values[index], Tensor):
            return (*values[:index], self._visited(values[index]), *values[index + 1 :])
        return None

    def _visited(self, tensor: Tensor) -> Tensor:
        return self.visit(self.calls.numbered(self.site), tensor)
