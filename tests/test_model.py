import math

import pytest
import torch
from conftest import ARCHS, random_gpt
from torch.nn import functional as F
from torch.testing import assert_close

from mingpt.config import ModelConfig
from mingpt.hardware import kernels, processor
from mingpt.inference.loading import size_of
from mingpt.model import GPT, Block, CausalSelfAttention, KVCache

VARIANTS = [{}, {"n_kv_head": 2}, {"window": 3}, {"n_kv_head": 1, "window": 5}]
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
        logits, loss = model(IDS, IDS)
        results.append((logits, torch.autograd.grad(loss, list(model.parameters()))))
    assert_close(*results, atol=2e-4, rtol=1e-3)


@every_model
@torch.no_grad()
def test_cache_gives_the_same_logits_in_any_pieces(arch, fields):
    model, cache = random_gpt(arch, **fields), KVCache(3, 16)
    pieces = [model(piece, cache=cache)[0] for piece in IDS.split([5, 1, 4, 1, 5], dim=1)]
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


@pytest.mark.skipif(not processor.HAS_ONEDNN, reason="needs oneDNN on x86")
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 36, 100), (65, 129, 3), (300, 64, 257)])
@pytest.mark.parametrize("frozen", [False, True])
def test_onednn_linear_equals_torch(shape, frozen):
    rows, width, outputs = shape
    x = torch.randn(rows, 2, width).transpose(0, 1).requires_grad_()
    weight = torch.randn(outputs, width, requires_grad=not frozen)
    bias = torch.randn(outputs, requires_grad=True)
    inputs = [tensor for tensor in (x, weight, bias) if tensor.requires_grad]
    for grad in (torch.randn(2, rows, outputs), torch.ones(()).expand(2, rows, outputs)):
        ours, theirs = (f(x, weight, bias) for f in (kernels.OneDNNLinear.apply, F.linear))
        assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
        grads = [torch.autograd.grad(y, inputs, grad) for y in (ours, theirs)]
        assert_close(*grads, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_chunked_cross_entropy_equals_torch(dtype):
    logits = torch.randn(101, 50257, dtype=dtype, requires_grad=True)
    targets = torch.randint(50257, (101,)).index_fill(0, torch.tensor([0, 50, 100]), -1)
    ours = kernels.summed_cross_entropy(logits, targets, -1)
    theirs = F.cross_entropy(logits.float(), targets, ignore_index=-1, reduction="sum")
    assert "Chunked" in ours.grad_fn.name()
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(3 * loss, logits) for loss in (ours, theirs)))


def test_padding_the_vocabulary_leaves_no_trace():
    x, weight = torch.randn(2, 5, 8), torch.randn(65, 8, requires_grad=True)
    padded, plain = kernels.padded_linear(x, weight), F.linear(x, weight)
    assert_close(padded, plain)
    assert_close(*(torch.autograd.grad(y.logsumexp(-1).sum(), weight) for y in (padded, plain)))


def test_dropout_keeps_the_mean_and_follows_the_seed():
    dropout, x = kernels.Dropout(0.25), torch.ones(401, 499, requires_grad=True)
    torch.manual_seed(0)
    y = dropout(x)
    assert (y == 0).float().mean().item() == pytest.approx(0.25, abs=0.005)
    assert y.mean().item() == pytest.approx(1, abs=0.01)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert not torch.equal(dropout(x), y)
    torch.manual_seed(0)
    assert torch.equal(dropout(x), y)
    assert dropout.eval()(x) is x
