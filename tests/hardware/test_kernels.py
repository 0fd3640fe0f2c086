"""Each fast kernel against the plain module, and the seam at which they are put in."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import ROOT, assert_same_weights, prose, random_gpt, write
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import mingpt
from mingpt import LanguageModel
from mingpt.config import Config, LoraConfig
from mingpt.data import CharDataset, CharTokenizer
from mingpt.hardware import processor
from mingpt.hardware.kernels import attention
from mingpt.hardware.kernels.dropout import FastDropout
from mingpt.hardware.kernels.linear import OneDNNLinear, padded_linear
from mingpt.hardware.kernels.lora import FusedLoRALinear
from mingpt.hardware.kernels.loss import ChunkedTokenLoss
from mingpt.hardware.kernels.norm import FastRMSNorm
from mingpt.hardware.kernels.packed import PackedLinear, on_all_cores
from mingpt.layers.lora import LoRALinear
from mingpt.trainer import Trainer

LETTERS = CharTokenizer("abcdefghijklmnopqrs\n")


@pytest.fixture
def onednn(monkeypatch):
    """Take oneDNN's path on every processor that has it, not only where it is faster."""
    monkeypatch.setattr(processor, "ONEDNN_BEATS_MKL", processor.HAS_ONEDNN)


def wide_lm(precision, width=384):
    model = random_gpt(n_layer=1, n_embd=width)
    for parameter in model.parameters():
        parameter.data.mul_(16).round_().div_(16)  # so that a sum does not depend on their order
    return LanguageModel(model, LETTERS, Config(model=model.config), precision)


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
        ours, theirs = (f(x, weight, bias) for f in (OneDNNLinear.apply, F.linear))
        assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
        grads = [torch.autograd.grad(y, inputs, grad) for y in (ours, theirs)]
        assert_close(*grads, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_chunked_cross_entropy_equals_torch(dtype):
    logits = torch.randn(101, 50257, dtype=dtype, requires_grad=True)
    targets = torch.randint(50257, (101,)).index_fill(0, torch.tensor([0, 50, 100]), -1)
    ours = ChunkedTokenLoss()(logits, targets)
    theirs = F.cross_entropy(logits.float(), targets, ignore_index=-1)
    assert "Chunked" in ours.grad_fn.next_functions[0][0].name()
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(3 * loss, logits) for loss in (ours, theirs)))


@pytest.mark.parametrize("shape", [(3, 7, 48), (2, 5, 3, 16)])
@pytest.mark.parametrize("frozen", [False, True])
def test_fused_rms_norm_equals_torch(shape, frozen):
    norm = FastRMSNorm(shape[-1], eps=1e-5).requires_grad_(not frozen)
    norm.weight.data.normal_()
    x = (torch.randn(shape) + 0.5).transpose(1, -2).requires_grad_()
    ours, theirs = norm(x), nn.RMSNorm.forward(norm, x)
    assert "FusedRMSNorm" in ours.grad_fn.name()
    assert_close(ours, theirs)
    grad, inputs = torch.randn(x.shape), [x] if frozen else [x, norm.weight]
    assert_close(*(torch.autograd.grad(y, inputs, grad) for y in (ours, theirs)))


@pytest.mark.parametrize("width", [24, 400])
def test_fused_lora_equals_the_plain_layer(onednn, width):
    layer = FusedLoRALinear(nn.Linear(width, 300).requires_grad_(False), LoraConfig(rank=3))
    layer.lora_b.weight.data.normal_(std=0.1)
    x, grad = torch.randn(2, 50, width, requires_grad=True), torch.randn(2, 50, 300)
    outputs, inputs = (
        [layer(x), LoRALinear.forward(layer, x)],
        [x, layer.lora_a.weight, layer.lora_b.weight],
    )
    assert layer.kernel_for(x)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(y, inputs, grad) for y in outputs), atol=1e-4, rtol=1e-4)
    layer.lora_a.register_forward_hook(lambda *_: None)
    assert not layer.kernel_for(x)


@pytest.mark.parametrize("threads", [2, 3, 7])
@pytest.mark.parametrize("rows", [1, 5, 40])
def test_a_product_on_all_cores_equals_torch(monkeypatch, threads, rows):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x, weight, bias = torch.randn(rows, 1, 16), torch.randn(21, 16), torch.randn(21)
    assert_close(on_all_cores(weight, bias)(x), F.linear(x, weight, bias))


def wide_vocabulary_trainer(tie_head=False, **settings):
    """1,280 positions, so several chunks, of which a third have no target."""
    x = torch.randint(600, (80, 16), generator=torch.Generator().manual_seed(0))
    y = x.roll(-1, 1).where(x % 3 > 0, -1)
    settings = {"batch_size": 80, "precision": "float32", "device": "cpu"} | settings
    model = random_gpt("llama", vocab_size=600, tie_head=tie_head)
    return Trainer(model, list(zip(x, y, strict=True)), {"trainer": settings})


@pytest.mark.parametrize("tie_head", [False, True])
@pytest.mark.parametrize("precision, limit", [("float32", 1e-5), ("bfloat16", 0.05)])
def test_the_fused_head_gives_the_plain_loss_and_gradients(onednn, tie_head, precision, limit):
    fused = wide_vocabulary_trainer(tie_head, precision=precision)
    plain = wide_vocabulary_trainer(tie_head, kernels="plain")
    assert fused.engine.fuses_head and not plain.engine.fuses_head
    fused.train_step(), plain.train_step()
    assert_close(fused.loss, plain.loss, rtol=limit, atol=0)
    for ours, theirs in zip(fused.model.parameters(), plain.model.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < limit * theirs.grad.norm()
    assert fused.model(fused.batch.x)[0].shape == (80, 16, 600)


def test_a_hook_still_sees_the_logits_and_a_run_of_format_1_keeps_its_kernels():
    trainer, shapes = wide_vocabulary_trainer(), []
    trainer.model.lm_head.register_forward_hook(lambda _, __, y: shapes.append(y.shape))
    trainer.train_step()
    assert shapes == [(80, 16, 600)]
    old = wide_vocabulary_trainer(kernels="v1")
    assert not old.engine.fuses_head and type(old.model.ln_f) is nn.RMSNorm
    assert mingpt.load(ROOT / "tests/format_1/run").config.trainer.kernels == "v1"


def test_padding_the_vocabulary_leaves_no_trace():
    x, weight = torch.randn(2, 5, 8), torch.randn(65, 8, requires_grad=True)
    padded, plain = padded_linear(x, weight), F.linear(x, weight)
    assert_close(padded, plain)
    assert_close(*(torch.autograd.grad(y.logsumexp(-1).sum(), weight) for y in (padded, plain)))


def test_dropout_keeps_the_mean_and_follows_the_seed():
    dropout, x = FastDropout(0.25), torch.ones(401, 499, requires_grad=True)
    torch.manual_seed(0)
    y = dropout(x)
    assert (y == 0).float().mean().item() == pytest.approx(0.25, abs=0.005)
    assert y.mean().item() == pytest.approx(1, abs=0.01)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert not torch.equal(dropout(x), y)
    torch.manual_seed(0)
    assert torch.equal(dropout(x), y)
    assert dropout.eval()(x) is x


@pytest.mark.parametrize(
    "precision, width",
    [
        ("float32", 384),  # narrower layers are not packed in float32
        ("float32", 420),
        # PyTorch's int8 kernel crashes on the first two widths.
        *((name, width) for name in ("float16", "bfloat16", "int8") for width in (36, 100, 384)),
    ],
)
@torch.no_grad()
def test_packed_layers_compute_the_plain_ones(onednn, precision, width):
    if precision == "float32" and not processor.HAS_ONEDNN:
        pytest.skip("needs oneDNN on x86")
    lm = wide_lm(precision, width)
    view = lm.fast_model(for_decoding=True)
    for name in ["h.0.mlp.c_fc", "h.0.mlp.c_proj"] + ["lm_head"] * (precision != "float32"):
        packed, plain = view.get_submodule(name), lm.model.get_submodule(name)
        assert (type(packed), type(plain)) == (PackedLinear, nn.Linear)
        for rows in (1, 3, 50):
            x = torch.randn(rows * plain.in_features + 1)[1:].view(1, rows, -1)  # misaligned
            limit = 1e-5 if precision == "float32" else 0.02
            assert (packed(x) - plain(x)).norm() < limit * plain(x).norm()


@pytest.mark.parametrize("precision", ["float32", "float16", "int8"])
def test_generation_uses_the_present_weights(onednn, precision):
    lm = wide_lm(precision)
    for weight in (lm.model.h[0].mlp.c_fc.weight, lm.model.h[0].mlp.c_proj.weight):
        before = lm.generate(temperature=0, max_new_tokens=20)
        weight.data.copy_(weight.data.flip(0))  # its sum and its version stay the same
        fresh = LanguageModel(copy.deepcopy(lm.model), LETTERS, lm.config, precision)
        after = lm.generate(temperature=0, max_new_tokens=20)
        assert before != after == fresh.generate(temperature=0, max_new_tokens=20)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_threads_generate_side_by_side(onednn, precision):
    lm = wide_lm(precision)

    def text(seed):
        return lm.generate("a", seed=seed, max_new_tokens=30)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(text, range(8))) == [text(seed) for seed in range(8)]


def test_a_hook_sees_its_own_module_during_generation():
    lm, seen = wide_lm("float16", 32), []
    layer = lm.model.h[0].mlp.c_fc
    layer.register_forward_hook(lambda module, *_: seen.append(module))
    lm.generate("a", max_new_tokens=3)
    assert seen == [layer] * 3


def test_plain_kernels_leave_pytorchs_layers_and_learn_the_same(onednn):
    def trained(kernels):
        model = random_gpt(n_layer=1, n_embd=128, block_size=64, vocab_size=30)
        settings = {"max_iters": 3, "precision": "float32", "device": "cpu", "kernels": kernels}
        trainer = Trainer(model, CharDataset(prose(), 64), {"trainer": settings})
        assert uses_kernels(model) == (kernels == "auto")
        assert not any("forward" in vars(module) for module in model.modules())
        assert not uses_kernels(trainer.run().model)
        return trainer

    def uses_kernels(model):
        return any("hardware" in type(module).__module__ for module in model.modules())

    fast, plain = trained("auto"), trained("plain")
    assert_close(fast.loss, plain.loss, atol=1e-4, rtol=1e-4)


def test_trace_says_which_kernels_ran(command):
    def kernels(*words):
        return command("trace", "tiny.yaml", *words, "--json").json()[-1]["note"]

    assert kernels() == "fused attention"
    assert kernels("model.dropout=0.1") == "fast dropout"
    assert kernels("model.dropout=0.1", "trainer.kernels=plain").startswith("plain")


def test_activation_checkpointing_replays_dropout_without_pytorchs_help(monkeypatch):
    """On MPS, PyTorch does not restore the generator. Here it is kept from doing so on a CPU."""
    from mingpt.hardware import recomputation

    def forgetful(*args, checkpoint=recomputation.checkpoint, **options):
        return checkpoint(*args, **options | {"preserve_rng_state": False})

    monkeypatch.setattr(recomputation, "checkpoint", forgetful)
    weights = []
    for flag in (False, True):
        settings = {"max_iters": 3, "activation_checkpointing": flag, "device": "cpu"}
        model = random_gpt(dropout=0.3, vocab_size=30)
        weights.append(
            Trainer(model, CharDataset(prose(), 16), {"trainer": settings}).run().model.state_dict()
        )
    assert_same_weights(*weights)


@pytest.mark.parametrize("version, is_fused", [("2.12.1", False), ("2.13.0", True)])
def test_mps_attention_is_fused_only_where_that_is_right(monkeypatch, version, is_fused):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    on_mps = type("OnMPS", (), {"is_mps": True})
    assert attention.is_worth_fusing(on_mps, dropout=0.0) == is_fused


@pytest.mark.parametrize(
    "capability, dtype, mask, expected",
    [
        ((7, 5), torch.float16, None, False),
        ((8, 0), torch.float32, None, False),
        ((8, 0), torch.bfloat16, torch.zeros(1), False),
        ((8, 0), torch.bfloat16, None, True),
    ],
)
def test_shared_heads_are_repeated_where_cuda_cannot_fuse_them(
    monkeypatch, capability, dtype, mask, expected
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert attention._cuda_fuses_shared_heads(torch.zeros(1, dtype=dtype), mask) == expected


def test_no_memory_for_the_optimisers_state_is_explained(command, monkeypatch):
    def out_of_memory(*args, **options):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(torch.optim.AdamW, "_init_group", out_of_memory)
    command("train", "tiny.yaml").refused("Out of memory", "model.lora")


WITHOUT_PRIVATE_OPERATORS = """
import torch
from torch._ops import _OpNamespace

look_up = _OpNamespace.__getattr__

def without(namespace, name):
    if name in PRIVATE:
        raise AttributeError(name)
    return look_up(namespace, name)

import torch._dynamo
PRIVATE = {
    "_linear_pointwise": torch.ops.mkldnn,
    "_reorder_linear_weight": torch.ops.mkldnn,
    "linear_prepack_fp16": torch.ops.quantized,
    "linear_dynamic_fp16": torch.ops.quantized,
    "_weight_int8pack_mm": torch.ops.aten,
}
for name, namespace in PRIVATE.items():
    vars(namespace).pop(name, None)
_OpNamespace.__getattr__ = without
del torch._weight_int8pack_mm

import mingpt

words = ["model.n_embd=384", "trainer.max_iters=2", "trainer.precision=float32"]
run = mingpt.train("tiny.yaml", words)
for precision in ("float32", "float16", "bfloat16", "int8"):
    print(len(mingpt.load(run, precision=precision).generate()))
"""


@pytest.mark.slow
def test_a_torch_without_the_private_operators_trains_and_samples():
    script = write("script.py", WITHOUT_PRIVATE_OPERATORS)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.stdout.split() == ["8"] * 4, done.stderr


@pytest.mark.parametrize("precision", ["int8", "float16"])
def test_a_low_precision_holds_no_float32_layers_until_they_are_asked_for(trained, precision):
    lm, full = mingpt.load(trained, precision=precision), mingpt.load(trained).model
    matrices = [name for name, p in lm.fast_model().named_parameters() if p.dim() == 2]
    assert matrices == ["wte.weight", "wpe.weight"]
    text = lm.generate("the", seed=0, max_new_tokens=30)
    assert_same_weights(lm.model.state_dict(), full.state_dict())
    assert lm.generate("the", seed=0, max_new_tokens=30) == text
    lm.model.lm_head.weight.data.copy_(full.lm_head.weight.flip(0))
    assert lm.generate("the", seed=0, max_new_tokens=30) != text
