"""The CUDA path. scripts/gpu_check.py runs these."""

import pytest
import torch
from conftest import ARCHS, prose, random_gpt

import mingpt
from mingpt.data import CharDataset
from mingpt.trainer import Trainer

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_a_gpu_learns_what_a_cpu_does(arch, precision):
    words = [f"model.arch={arch}", "model.n_kv_head=1", "trainer.activation_checkpointing=true"]
    on_cpu = mingpt.train("list.yaml", words)
    on_gpu = mingpt.train(
        "list.yaml", [*words, "trainer.device=cuda", f"trainer.precision={precision}"]
    )
    assert on_gpu.summary()["val_loss"] == pytest.approx(on_cpu.summary()["val_loss"], abs=0.1)
    assert mingpt.resume(on_gpu, ["trainer.max_iters=25"]).summary()["step"] == 25


@pytest.mark.parametrize("optimizer", ["adamw", "lion", "muon"])
def test_the_host_does_not_wait_between_log_steps(optimizer):
    config = {"trainer": {"device": "cuda", "precision": "bfloat16", "log_interval": 100}}
    model, dataset = random_gpt("modern", vocab_size=30), CharDataset(prose(), 16)
    trainer = Trainer(model, dataset, config | {"optimizer": {"name": optimizer}})
    trainer.train_step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.train_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.loss.isfinite()


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16", "int8"])
def test_sampling_on_a_gpu(trained, precision):
    lm = mingpt.load(trained, device="cuda", precision=precision)
    texts = lm.generate(["the", "ROMEO: the king"], temperature=0, max_new_tokens=40)
    assert [len(text) for text in texts] == [40, 40]
    assert texts[0][0] == mingpt.load(trained).generate("the", temperature=0)[0]
