import math

import pytest
import torch
from conftest import ARCHS, random_gpt
from torch.nn import functional as F
from torch.testing import assert_close

from mingpt.config import Config, ModelConfig
from mingpt.hardware.allocation import size_of
from mingpt.hardware.kernels import choose_kernels
from mingpt.model import GPT, AttentionCore, Block, CausalSelfAttention, KVCache

VARIANTS = [
    {},
    {"position": "none"},
    {"n_kv_head": 2},
    {"window": 3},
    {"n_kv_head": 1, "window": 5},
]
every_model = pytest.mark.parametrize(
    "arch, fields", [(arch, fields) for arch in ARCHS for fields in VARIANTS]
)
IDS = torch.randint(20, (3, 16), generator=torch.Generator().manual_seed(0))


def test_published_parameter_counts():
    assert size_of(ModelConfig(size="gpt2")) == 124_439_808
    shape = {"n_layer": 1, "n_head": 4, "n_embd": 16, "block_size": 16, "vocab_size": 27}
    assert size_of(ModelConfig(arch="microgpt", **shape)) == 4192


@every_model
def test_fused_attention_equals_the_written_out_maths(arch, fields):
    results = []
    for attention in ("fused", "explicit"):
        model = random_gpt(arch, attention=attention, **fields)
        choose_kernels(model, Config(model=model.config))
        assert (type(model.h[1].attn.core) is AttentionCore) == (attention == "explicit")
        logits, loss = model(IDS, IDS)
        results.append((logits, torch.autograd.grad(loss, list(model.parameters()))))
    assert_close(*results, atol=2e-4, rtol=1e-3)


@every_model
@pytest.mark.parametrize("kernels", ["auto", "plain"])
@torch.no_grad()
def test_cache_gives_the_same_logits_in_any_pieces(arch, fields, kernels):
    model, cache, pieces = random_gpt(arch, **fields), KVCache(3, 16), []
    choose_kernels(model, Config(trainer={"kernels": kernels}))
    for piece in IDS.split([5, 1, 4, 1, 5], dim=1):
        pieces.append(model(piece, cache=cache)[0])
        cache.advance(piece.shape[1])
    assert_close(torch.cat(pieces, dim=1), model(IDS)[0], atol=2e-4, rtol=1e-3)


@every_model
def test_later_tokens_cannot_change_earlier_logits(arch, fields):
    model, edited = random_gpt(arch, **fields), IDS.clone()
    edited[:, 9:] = (edited[:, 9:] + 1) % 20
    assert torch.equal(model(edited)[0][:, :9], model(IDS)[0][:, :9])
    assert not torch.allclose(model(edited)[0][:, 9], model(IDS)[0][:, 9])


def test_a_window_of_three_sees_three_positions():
    model, edited = random_gpt(n_layer=1, window=3), IDS.clone()
    edited[:, 4] = (edited[:, 4] + 1) % 20
    changed = (model(edited)[0] != model(IDS)[0]).any(-1).any(0)
    assert changed.nonzero().flatten().tolist() == [4, 5, 6]


@pytest.mark.parametrize("arch", ARCHS)
def test_first_loss_is_near_ln_v(arch):
    torch.manual_seed(0)
    model = GPT(ModelConfig(arch=arch, n_layer=1, n_embd=16, vocab_size=20))
    x, y = torch.randint(20, (2, 100, 16))
    assert model(x, y)[1].item() == pytest.approx(math.log(20), abs=0.15)


def test_gpt2_initialisation():
    model = GPT(ModelConfig(n_layer=8, vocab_size=100))
    assert model.lm_head.weight is model.wte.weight
    assert model.h[0].mlp.c_fc.weight.std().item() == pytest.approx(0.02, rel=0.03)
    assert model.h[0].mlp.c_proj.weight.std().item() == pytest.approx(0.02 / 4, rel=0.03)
    assert not model.h[0].mlp.c_fc.bias.any()


def test_loss_is_the_mean_over_unmasked_targets_or_zero():
    model, targets = random_gpt(), IDS.clone()
    targets[:, 3:] = -1
    logits, loss = model(IDS, targets)
    assert_close(loss, F.cross_entropy(logits[:, :3].flatten(0, 1), IDS[:, :3].flatten()))
    assert model(IDS, torch.full_like(IDS, -1))[1] == 0
    assert model(IDS)[1] is None


@pytest.mark.parametrize("part", [Block, CausalSelfAttention])
def test_parts_work_on_their_own(part):
    layer = part(ModelConfig(n_embd=32))
    y = layer(x := torch.randn(2, 5, 32))
    assert y.shape == x.shape and y.isfinite().all()
    assert all(0.01 < p.std() < 0.5 for p in layer.parameters() if p.dim() == 2)


def test_too_many_positions_are_refused():
    with pytest.raises(ValueError, match="block_size of 16"):
        random_gpt("llama")(torch.zeros(1, 17, dtype=torch.int64))


def test_a_default_model_consists_of_pytorchs_own_layers():
    leaves = [m for m in GPT(ModelConfig(n_layer=1)).modules() if not list(m.children())]
    assert [type(m).__name__ for m in leaves if type(m) not in vars(torch.nn).values()] == [
        "TokenLoss"
    ]


def test_a_convolution_starts_with_open_gates_on_the_previous_position():
    torch.manual_seed(0)
    model = GPT(ModelConfig(arch="hybrid", vocab_size=20))
    block = model.h[0]
    gates = block.conv.c_in(block.ln_1(model.wte(IDS)))[..., :256]
    assert gates.mean().item() == pytest.approx(1, abs=0.1) and gates.std() < 0.3
    assert block.conv.taps.view(3, -1).norm(dim=1).argmax() == 1
