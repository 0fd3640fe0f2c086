import math

import pytest
import torch
import transformers
from conftest import ARCHS, random_gpt
from torch.nn import functional as F
from torch.testing import assert_close

from mingpt.config import Config, ModelConfig
from mingpt.hardware.kernels import choose_kernels
from mingpt.inference.network import size_of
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


@pytest.mark.parametrize("pattern, kv_heads", [("ca", 4), ("cca", 2)])
def test_a_hybrid_is_lfm2(pattern, kv_heads):
    ours = random_gpt("hybrid", n_layer=3, layer_pattern=pattern, n_kv_head=kv_heads)
    config = transformers.Lfm2Config(
        vocab_size=20,
        hidden_size=32,
        intermediate_size=64,
        block_auto_adjust_ff_dim=False,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=kv_heads,
        full_attn_idxs=[block for block in range(3) if ours.config.has_attention(block)],
        rope_parameters={"rope_type": "default", "rope_theta": 10000.0},
        tie_word_embeddings=False,
    )
    weights = {"embed_tokens": ours.wte.weight, "embedding_norm": ours.ln_f.weight}
    for number, block in enumerate(ours.h):
        gate, value = block.mlp.c_fc.weight.chunk(2)
        parts = {"operator_norm": block.ln_1.weight, "ffn_norm": block.ln_2.weight}
        parts |= {"feed_forward.w1": gate, "feed_forward.w3": value}
        parts["feed_forward.w2"] = block.mlp.c_proj.weight
        if attention := getattr(block, "attn", None):
            q, k, v = attention.c_attn.weight.split(ours.config.qkv_widths)
            named = {"q_proj": q, "k_proj": k, "v_proj": v, "out_proj": attention.c_proj.weight}
            named |= {
                "q_layernorm": attention.q_norm.weight,
                "k_layernorm": attention.k_norm.weight,
            }
            parts |= {f"self_attn.{name}": weight for name, weight in named.items()}
        else:
            parts["conv.conv"] = block.conv.taps.view(3, 1, 32).permute(2, 1, 0)
            parts |= {
                "conv.in_proj": block.conv.c_in.weight,
                "conv.out_proj": block.conv.c_proj.weight,
            }
        weights |= {f"layers.{number}.{name}": weight for name, weight in parts.items()}
    theirs = transformers.Lfm2ForCausalLM(config).eval()
    state = {f"model.{name}.weight": weight for name, weight in weights.items()}
    theirs.load_state_dict(state | {"lm_head.weight": ours.lm_head.weight})
    assert_close(ours(IDS)[0], theirs(IDS).logits, atol=1e-5, rtol=0)
