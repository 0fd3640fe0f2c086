"""The name of each tensor of a forward pass, and the place where a hook can reach it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import nn

from mingpt.errors import UserError, did_you_mean
from mingpt.layers.block_variants import BLOCK_VARIANTS
from mingpt.layers.lora import LoRALinear
from mingpt.layers.rope import RoPE
from mingpt.model import GPT, AttentionCore, Block, TokenLoss

GPT_NAMES = {"wte": "token_embeddings", "wpe": "position_embeddings", "lm_head": "logits"}
NO_ATTENTION = "This model has no attention, or none that runs through mingpt's AttentionCore."
_UNNAMED = (nn.Dropout, nn.Identity, RoPE)  # `q` and `k` are what RoPE returns


@dataclass(frozen=True)
class Site:
    name: str
    module: nn.Module
    role: str = "layer"  # or block, or the name of one particular tensor, such as q or loss
    is_input: bool = False  # whether it is an argument of the module, and not its result
    index: int = 0  # among the arguments, or within a result that is a tuple
    call: int = 1  # a recurrent model runs one module several times in a pass

    @property
    def label(self) -> str:
        return self.name if self.call == 1 else f"{self.name}#{self.call}"


def sites_of(model: nn.Module) -> list[Site]:
    sites = [Site("x", model, "x", is_input=True), Site("y", model, "y", is_input=True, index=1)]
    sites += _sites_below(model, "", model, set(blocks_of(model)), seen=set())
    if not _has_our_forward(model):  # whatever its layers are, it returns these two
        sites += [Site("logits", model, "logits"), Site("loss", model, "loss", index=1)]
    return list({site.name: site for site in sites}.values())


def _has_our_forward(model: nn.Module) -> bool:
    return type(model).forward is GPT.forward


def _is_gpts_table(module: nn.Module, model: nn.Module) -> bool:
    return isinstance(model, GPT) and module is not model.lm_head


def _sites_below(
    parent: nn.Module, prefix: str, model: nn.Module, blocks: set[nn.Module], seen: set[nn.Module]
) -> Iterator[Site]:
    for own_name, module in parent.named_children():
        if module in seen:
            continue
        seen.add(module)
        name = prefix + own_name
        if isinstance(module, AttentionCore):
            yield from _attention_sites(module, prefix if own_name == "core" else f"{name}.")
        elif isinstance(module, TokenLoss):
            yield Site("flat_logits", module, "flat_logits", is_input=True)
            yield Site("flat_targets", module, "flat_targets", is_input=True, index=1)
            yield Site("loss", module, "loss")
        elif name in GPT_NAMES and (_has_our_forward(model) or _is_gpts_table(module, model)):
            yield Site(GPT_NAMES[name], module, GPT_NAMES[name])
        elif not isinstance(module, _UNNAMED):
            parts = list(_sites_below(module, f"{name}.", model, blocks, seen))
            yield from parts
            if module in blocks:
                yield Site(f"{name}.output", module, "block")
            elif not parts:
                yield Site(name, module)
            elif module._parameters or users_class(module) or isinstance(module, LoRALinear):
                yield Site(f"{name}.result", module)


def _attention_sites(core: AttentionCore, prefix: str) -> Iterator[Site]:
    for index, role in enumerate("qkv"):
        yield Site(prefix + role, core, role, is_input=True, index=index)
    yield Site(f"{prefix}scores", core.softmax, "scores", is_input=True)
    yield Site(f"{prefix}weights", core.softmax, "weights")
    yield Site(f"{prefix}output", core, "heads")


def blocks_of(model: nn.Module) -> list[nn.Module]:
    if isinstance(model, GPT):
        return list(model.h)
    return [module for module in model.modules() if isinstance(module, (Block, *BLOCK_VARIANTS))]


def attention_sites(model: nn.Module, role: str) -> dict[int, Site]:
    """By the number of their block. In a hybrid, some blocks have no attention."""
    numbers = {part: n for n, block in enumerate(blocks_of(model)) for part in block.modules()}
    sites = [site for site in sites_of(model) if site.role == role]
    return {numbers.get(site.module, place): site for place, site in enumerate(sites)}


def users_class(module: nn.Module) -> str:
    """The name of the module's class if the user wrote it, and else nothing."""
    classes = (c for c in type(module).__mro__ if c is not object)
    own = (c.__name__ for c in classes if not c.__module__.startswith(("mingpt.", "torch.")))
    return next(own, "")


class UnknownTensor(UserError, KeyError):
    __str__ = Exception.__str__  # a KeyError would put its message in quotes

    def __init__(self, name: object, known: Iterable[str], advice: str) -> None:
        name, known = str(name), list(known)
        hint = did_you_mean(name, known)
        is_attention = name.rpartition(".")[2] in ("q", "k", "v", "scores", "weights")
        if is_attention and not any(each.endswith((".scores", ".weights")) for each in known):
            hint = f" {NO_ATTENTION}"
        super().__init__(f"There is no tensor '{name}'.{hint} {advice}")


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """The names that a pattern such as `h.*.attn.weights` stands for. There is at least one.

    Between two dots, a * is one part of a name, so `h.*.output` leaves out `h.0.attn.output`.
    """
    names = list(names)
    expression = re.escape(str(pattern)).replace(r"\.\*\.", r"\.[^.]+\.").replace(r"\*", ".*")
    if found := [name for name in names if re.fullmatch(expression, name)]:
        return found
    raise UnknownTensor(pattern, names, "`lm.trace(text).names` lists those of a forward pass.")
