import functools
import math

import pytest
import torch
from conftest import ARCHS, prose, public_dataset, write
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import mingpt
from mingpt.config import load_config
from mingpt.experiment.building import assemble
from mingpt.inspection.attention_maps import draw_attention
from mingpt.inspection.checks import Preflight
from mingpt.inspection.trace import trace_step
from mingpt.trainer import Trainer


def trace(command, *words):
    return {row["name"]: row for row in command("trace", *words, "--json").json()}


@pytest.mark.slow
def test_the_trace_of_shakespeare_mingpt(command):
    public_dataset("tinyshakespeare")
    shown = command("trace", "shakespeare_mingpt").out
    assert shown.startswith("B=64  T=128  C=192  H=6  D=32  V=65")
    assert "[B,H,T,T] = [64,6,128,128]" in shown and "[8192,65]" in shown and "h.1-5" in shown


@pytest.mark.parametrize("arch", ARCHS)
def test_the_trace_is_the_real_step_with_its_real_costs(arch):
    config = load_config("tiny.yaml", [f"model.arch={arch}", "model.attention=explicit"])
    traced, plain = assemble(config), assemble(config)
    rows = {row.name: row for row in trace_step(traced.language_model(), traced.data.train).rows}
    before = plain.model.h[1].mlp.c_proj.weight.clone()
    trainer = Trainer(plain.model, plain.data.train, plain.config)
    with FlopCounterMode(display=False) as counter:
        trainer.train_step()
    weight, update = plain.model.h[1].mlp.c_proj.weight, rows["update.h.1.mlp.c_proj.weight"]
    assert update.update_norm == pytest.approx((weight - before).norm().item())
    assert update.grad_norm == pytest.approx(weight.grad.norm().item())
    assert rows["loss"].note.startswith(f"{trainer.loss:.4f}")
    step = [row for name, row in rows.items() if not name.startswith("generate")]
    assert sum(row.flops for row in step) == counter.get_total_flops()
    assert sum(row.parameters for row in step) == sum(p.numel() for p in plain.model.parameters())
    assert rows["generate.cached.scores"].shape == [1, 2, 1, 16]
    assert rows["generate.cached.logits"].note == rows["generate.uncached.logits"].note
    assert not any(module._forward_hooks for module in traced.model.modules())


def test_values_can_be_checked_by_hand(command):
    run = mingpt.train("list.yaml")
    rows, lm = trace(command, run, "--text", "emma", "--values"), mingpt.load(run)
    ids = [*lm.prompt_ids("emma"), lm.tokenizer.boundary]
    assert (rows["x"]["values"], rows["y"]["values"]) == (ids[:-1], ids[1:])
    logits, loss = lm.model(torch.tensor([ids[:-1]]), torch.tensor([ids[1:]]))
    chances = [entry["probability"] for entry in rows["flat_targets"]["values"]]
    assert chances == pytest.approx(logits[0].softmax(-1)[range(5), ids[1:]].tolist(), abs=1e-6)
    assert torch.allclose(
        torch.tensor(rows["h.0.attn.weights"]["values"]).sum(-1), torch.ones(2, 5)
    )
    shown = command("trace", run, "--text", "emma", "--values").out
    assert shown.split()[-2:] == ["mean", f"{loss:.4f}"] and "head 1" in shown
    assert trace(command, run)["loss"]["shape"] == []
    command("trace", run, "--text", "a" * 99).refused("17 are the most")


def failures(sabotage=lambda model: None, *overrides):
    experiment = assemble(load_config("tiny.yaml", overrides))
    sabotage(experiment.model)
    data = experiment.data
    checks = list(Preflight(experiment.model, data.train, data.val, experiment.config).checks())
    assert len(checks) == 11
    return " ".join(check.name for check in checks if check.passed is False)


@pytest.mark.parametrize("arch", ARCHS)
def test_sound_models_pass_every_check(arch):
    assert failures(lambda model: None, f"model.arch={arch}", "model.dropout=0.1") == ""


def after(name, change):
    return lambda m: m.get_submodule(name).register_forward_hook(lambda _, __, y: change(y))


def before(name, change):
    return lambda m: m.get_submodule(name).register_forward_pre_hook(lambda _, x: change(*x))


@pytest.mark.slow
@pytest.mark.parametrize(
    "expected, sabotage",
    [
        ("first loss", lambda model: model.wte.weight.data.mul_(50)),
        ("sum to 1", after("h.1.attn.core.softmax", lambda y: y * 0.9)),
        ("future has weight 0", before("h.0.attn.core.softmax", lambda x: x.clamp(min=-5))),
        ("later tokens", after("h.0.mlp", lambda y: y + y.mean(1, keepdim=True))),
        ("gets a gradient", after("h.0.mlp.c_fc", torch.Tensor.detach)),
        ("gradient norm", after("loss", lambda y: y * 1e5)),
        ("eval mode", after("h.0.mlp", lambda y: F.dropout(y, 0.5))),
        ("cached equals", after("h.0.mlp", lambda y: y.cumsum(1))),
        ("overfitted", after("lm_head", torch.tanh)),
    ],
)
def test_each_check_catches_its_fault(expected, sabotage):
    assert expected in failures(sabotage)


def test_repeated_data_is_caught(command):
    write("text.txt", prose(300) * 5)
    result = command("check", "tiny.yaml")
    assert result.code == 1 and "FAIL  validation is not in training: 100.0%" in result.out
    assert "examples also" in command("check", "list.yaml", "data.val_source=names.txt").out
    assert "not in training" in failures(lambda m: None, "data.val_source=text.txt")


def test_check_ends_with_a_forecast(command):
    result = command("check", "tiny.yaml", "--json").json()
    assert result["passes"] == pytest.approx(20 * 4 * 16 / int(0.9 * len(prose())))
    assert result["seconds"] > 0 and result["memory_bytes"] > 1e7


def test_tensorboard_gets_everything():
    write("text.txt", "# *a* <script>\n![](x)\t" * 50)
    run = mingpt.train("tiny.yaml", ["trainer.inspect_interval=10", "sample.prompt=# *a* <script>"])
    events, val = (EventAccumulator(str(run.folder / side)).Reload() for side in (".", "val"))
    for reader, key in ((events, "train_loss"), (val, "val_loss")):
        expected = {line["step"]: line[key] for line in run.metrics() if key in line}
        assert {p.step: p.value for p in reader.Scalars("loss")} == pytest.approx(expected)
    assert val.Scalars("perplexity")[0].value == pytest.approx(math.exp(expected[0]))
    tags = events.Tags()
    assert {"lr", "tokens_per_second", "model_update_ratio/h.0.mlp.c_fc.weight"} <= set(
        tags["scalars"]
    )
    norms = (events.Scalars(f"optimizer/grad_norm_{when}_clip") for when in ("before", "after"))
    assert all(b.value == pytest.approx(min(a.value, 1)) for a, b in zip(*norms, strict=True))
    assert {"model_weights/wte.weight", "model_gradients/wte.weight"} <= set(tags["histograms"])
    assert [image.step for image in events.Images("model_attention/h.1")] == [10, 20]

    from tensorboard.plugin_util import markdown_to_safe_html

    def page(tag):
        content = events.Tensors(f"{tag}/text_summary")[-1].tensor_proto.string_val[0]
        return markdown_to_safe_html(content)

    assert page("samples").startswith("<pre><code># *a* &lt;script&gt;")
    assert "[B,H,T,T] = [4,2,16,16]" in page("shapes") and "n_layer: 2" in page("config")
    labels = (run.folder / "00020/tokens/metadata.tsv").read_text("utf-8").splitlines()
    assert (
        labels[:3] == ["\\t", "\\n", "␣"] and len(labels) == mingpt.load(run).tokenizer.vocab_size
    )


def test_tensorboard_shows_the_whole_batch_and_labels_its_pictures():
    keys = ["trainer.batch_size=30", "trainer.micro_batch_size=15", "trainer.inspect_interval=20"]
    events = EventAccumulator(str(mingpt.train("list.yaml", keys))).Reload()

    def text(tag):
        return events.Tensors(f"{tag}/text_summary")[-1].tensor_proto.string_val[0].decode()

    assert "x is [30, " in text("shapes") and "2 micro-batches" in text("shapes")
    assert text("shapes").count("B=15") == 2 and "--all" not in text("shapes")
    assert "0 <|endoftext|>" in text("model_attention/tokens")
    weights = torch.eye(2)[None]
    pictures = [draw_attention(weights, [*tokens]) for tokens in ("aж", "aя", "a한", ["a", ""])]
    assert (pictures[0] != pictures[1]).any() and (pictures[2] == pictures[3]).all()
    assert (
        pictures[0][24:48, 84:108].tolist()
        == (255 - 255 * weights[0].kron(torch.ones(12, 12))).tolist()
    )


def test_the_trace_predicts_before_it_updates(command):
    run = mingpt.train("list.yaml", ["optimizer.warmup_iters=0", "optimizer.learning_rate=0.03"])
    lm = mingpt.load(run)
    chance, token = lm.model(torch.tensor([lm.prompt_ids("emma")]))[0][0, -1].softmax(-1).max(-1)
    rows = trace(command, run, "--text", "emma")
    for route in ("cached", "uncached"):
        note = rows[f"generate.{route}.logits"]["note"]
        assert note == f"next: '{lm.tokenizer.label(int(token))}' with p = {chance:.4f}"


def test_the_numbers_of_a_whole_batch_add_up(command):
    lines = command("trace", "tiny.yaml", "--values").out.splitlines()
    shown, others, mean = (float(line.split()[-1]) for line in lines[-3:])
    assert lines[-1].startswith("mean of all 64")
    assert sum(float(line.split()[-1]) for line in lines[-19:-3]) == pytest.approx(shown, abs=1e-3)
    assert (shown + others) / 64 == pytest.approx(mean, abs=1e-4)
    rows = trace(command, "tiny.yaml")
    assert rows["loss"]["note"].startswith(f"{mean:.4f}") and "L2 norm" in rows["clip"]["note"]
    assert rows["generate.cached.cache"]["bytes"] == 2 * 2 * 16 * 16 * 4  # layers, k and v, T, C
    assert rows["generate.cached.logits"]["bytes"] == rows["generate.uncached.logits"]["bytes"]


def test_check_fails_a_model_that_decodes_wrongly_in_a_batch():
    assert "in a batch" in failures(after("h.0.mlp", lambda y: y + y.mean(0, keepdim=True)))


def test_check_fails_if_the_examples_do_not_fit(command):
    write("long.txt", "\n".join(prose(10, seed).replace("\n", "") for seed in range(50)))
    result = command("check", "list.yaml", "data.source=long.txt")
    assert result.code == 1 and "FAIL  most examples fit the context: 100%" in result.out


def test_float16s_dropped_steps_are_no_failure(monkeypatch, command):
    high_scale = functools.partial(torch.amp.GradScaler, init_scale=2.0**26)
    monkeypatch.setattr(torch.amp, "GradScaler", high_scale)
    assert failures(lambda model: None, "trainer.precision=float16") == ""
    rows = trace(command, "tiny.yaml", "--precision=float16")
    assert 0 < rows["update.wte.weight"]["update_norm"] < 1
