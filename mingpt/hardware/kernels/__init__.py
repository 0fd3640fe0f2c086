"""The one seam at which fast kernels enter a model.

Each is a subclass of a plain module and computes the same, which the tests hold it to. It is put in
by changing the class of that module, whose name, weights and hooks stay as they are. The choice
depends on the device and the shapes alone, never on a timing, so runs repeat bit for bit.
"""

from torch import nn

from mingpt.config import Config
from mingpt.hardware.kernels.attention import FusedAttentionCore
from mingpt.hardware.kernels.dropout import FastDropout
from mingpt.hardware.kernels.linear import FastLinear
from mingpt.hardware.kernels.lora import FusedLoRALinear
from mingpt.hardware.kernels.loss import ChunkedTokenLoss
from mingpt.hardware.kernels.norm import FastRMSNorm
from mingpt.layers.block_variants import BLOCK_VARIANTS
from mingpt.layers.lora import LoRALinear
from mingpt.layers.short_convolution import ShortConvolution
from mingpt.model import GPT, MLP, AttentionCore, Block, CausalSelfAttention, TokenLoss

FAST: dict[type[nn.Module], type[nn.Module]] = {
    nn.Linear: FastLinear,
    nn.Dropout: FastDropout,
    nn.RMSNorm: FastRMSNorm,
    LoRALinear: FusedLoRALinear,
    AttentionCore: FusedAttentionCore,
    TokenLoss: ChunkedTokenLoss,
}
PLAIN = {fast: plain for plain, fast in FAST.items()}
OUR_MODULES: tuple[type, ...] = (GPT, Block, CausalSelfAttention, AttentionCore, MLP)
OUR_MODULES += (*BLOCK_VARIANTS, ShortConvolution, LoRALinear)


def choose_kernels(model: nn.Module, config: Config, among: set[nn.Module] | None = None) -> None:
    """Swap modules for their fast twins, or with `trainer.kernels: plain` swap them back."""
    for parent in model.modules():
        for module in parent.children():
            plain = PLAIN.get(type(module), type(module))
            if plain in FAST and (among is None or module in among):
                module.__class__ = FAST[plain] if _wants_fast(plain, parent, config) else plain


def _wants_fast(plain: type[nn.Module], parent: nn.Module, config: Config) -> bool:
    if config.trainer.kernels == "plain":
        return False
    if plain in (nn.RMSNorm, LoRALinear) and config.trainer.kernels == "v1":
        return False
    if plain is AttentionCore:
        return config.model.attention == "fused"
    return plain is TokenLoss or isinstance(parent, OUR_MODULES)  # a user's layers stay as written
