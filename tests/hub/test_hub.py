"""Import, fine-tuning and export, against transformers."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from conftest import assert_same_weights, prose, randomise, spawn, write
from helpers import LEARNED, TEXTS, their_gpt2
from hypothesis import given
from jinja2 import TemplateError
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import mingpt
from mingpt.config import load_config
from mingpt.data import BOUNDARY, BPEDataset, BPETokenizer, prompts
from mingpt.experiment.building import assemble
from mingpt.storage import checkpoint

SAMPLE = "the king  speaks,\n\nROMEO: a fool "


def assert_same_logits(ours, theirs, atol=1e-4):
    x = torch.tensor([ours.tokenizer.encode(SAMPLE)[:16]])
    expected = theirs(x).logits[..., : ours.tokenizer.vocab_size]
    assert_close(ours.model(x)[0], expected, atol=atol, rtol=0)


def load_export(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


def random_checkpoint(*overrides):
    experiment = assemble(load_config("tiny.yaml", ["model.n_head=4", *overrides]))
    weights = checkpoint.weights_of(randomise(experiment.model))
    saved = checkpoint.Checkpoint(experiment.config, experiment.data.tokenizer, weights)
    checkpoint.save(saved, Path("m.safetensors"))
    return experiment


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"save_options": {"max_shard_size": "8KB"}},
        {"activation_function": "relu", "n_inner": 23, "layer_norm_epsilon": 0.1},
        {"activation_function": "gelu", "tie_word_embeddings": False, "padding": 13},
    ],
)
def test_imported_logits_equal_transformers(settings):
    theirs = their_gpt2("hf", **settings)
    assert_same_logits(mingpt.load("hf"), theirs)


def test_importing_draws_no_random_numbers():
    their_gpt2("hf")
    before = torch.get_rng_state()
    mingpt.load("hf")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({"scale_attn_weights": False}, "scale_attn_weights"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"add_cross_attention": True}, "add_cross_attention"),
        ({"activation_function": "silu"}, "activation_function=silu"),
        ({"model_type": "bert"}, "model_type=bert"),
        ({"n_layer": 3}, "do not fit"),
        ({"n_layer": 1000, "n_embd": 65536}, "of memory"),
    ],
)
def test_what_cannot_be_imported_exactly_is_refused(command, settings, expected):
    their_gpt2("hf")
    write("hf/config.json", json.dumps(json.loads(Path("hf/config.json").read_bytes()) | settings))
    command("sample", "hf").refused(expected)


def test_a_shard_must_lie_in_the_models_folder(command):
    their_gpt2("hf")
    os.rename("hf/model.safetensors", "outside.safetensors")
    write("hf/model.safetensors.index.json", '{"weight_map": {"a": "../outside.safetensors"}}')
    command("sample", "hf").refused("shard")


@pytest.mark.slow
def test_no_network_gets_a_clear_message(project):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        hub = {"HF_HUB_CACHE": str(project / "hub"), "HF_ENDPOINT": endpoint, "no_proxy": "*"}
        process = spawn("sample", "gpt2", env=os.environ | hub)
        messages = process.communicate(timeout=20)[1]
    assert process.returncode == 2 and "network" in messages and "Traceback" not in messages


@pytest.mark.parametrize(
    "overrides",
    [
        "model.arch=gpt2",
        "model.bias=false model.tie_head=false model.activation=gelu data.tokenizer=bpe",
        "model.norm_gain=false model.activation=relu2 model.mlp_ratio=1.5",
        "model.arch=hybrid",
        "model.arch=hybrid model.n_layer=3 model.layer_pattern=cca model.n_kv_head=2",
        "model.arch=hybrid model.tie_head=true model.mlp_ratio=1.5 data.tokenizer=bpe",
        "model.arch=llama",
        "model.arch=llama model.n_kv_head=2 model.rope_base=50 data.tokenizer=bpe",
        "model.arch=llama model.bias=true model.tie_head=true model.norm_gain=false",
        "model.arch=llama model.window=3 model.n_kv_head=1",
        pytest.param("model.arch=llama data.tokenizer=gpt2", marks=pytest.mark.hub),
        pytest.param("model.arch=gpt2 data.tokenizer=gpt2", marks=pytest.mark.hub),
    ],
)
def test_exports_give_the_same_ids_logits_and_text(command, overrides):
    write("text.txt", prose() + "안녕🙂")
    random_checkpoint(*overrides.split())
    assert command("export", "m.safetensors", "out").code == 0
    ours, (theirs, tokenizer) = mingpt.load("m.safetensors"), load_export("out")
    ids = ours.tokenizer.encode(SAMPLE + "안녕🙂")
    assert tokenizer(SAMPLE + "안녕🙂").input_ids == ids
    assert tokenizer.decode(ids) == SAMPLE + "안녕🙂"
    assert_same_logits(ours, theirs)
    pipeline = transformers.pipeline("text-generation", "out", device="cpu")
    room = 16 - len(ours.tokenizer.encode("the"))
    expected = "the" + ours.generate("the", temperature=0, max_new_tokens=room)
    assert pipeline("the", do_sample=False)[0]["generated_text"] == expected
    assert_same_logits(mingpt.load("out"), theirs)


def test_exports_frame_lists_and_pairs_as_training_did(command):
    random_checkpoint("data.source=names.txt", "data.format=lines")
    command("export", "m.safetensors", "list")
    assert load_export("list")[1]("em").input_ids == mingpt.load("m.safetensors").prompt_ids("em")
    write("p.csv", "prompt,response\na,b\nb,a\n")
    random_checkpoint("data.source=p.csv", "data.format=pairs", 'data.template="{{{prompt}}}\n')
    command("export", "m.safetensors", "pairs")
    ids = load_export("pairs")[1].apply_chat_template([{"role": "user", "content": "a"}]).input_ids
    assert ids == mingpt.load("m.safetensors").prompt_ids("a")
    said = [{"role": role, "content": "b"} for role in ("user", "assistant", "user", "system")]
    text = load_export("pairs")[1].apply_chat_template(said[:3], tokenize=False)
    assert text == f'"{{b}}\nb{BOUNDARY}"{{b}}\n'
    with pytest.raises(TemplateError, match="trained on pairs"):
        load_export("pairs")[1].apply_chat_template(said)


def test_what_transformers_cannot_express_is_refused(command):
    for overrides, fields in {
        "model.arch=modern": ["embedding_norm", "token_shift", "activation"],
        "model.arch=llama model.layer_pattern=ca": ["layer_pattern"],
        "model.arch=microgpt": ["embedding_norm", "final_norm", "norm"],
        "model.position=none": ["position"],
        "model.window=4 model.n_kv_head=2": ["window", "n_kv_head"],
    }.items():
        random_checkpoint(*overrides.split())
        command("export", "m.safetensors", "out").refused(*(f"model.{name}=" for name in fields))
    assert not Path("out").exists()
    for overrides in ("model.activation=relu", "model.arch=hybrid model.layer_pattern=c"):
        random_checkpoint(*overrides.split())
        command("export", "m.safetensors", "m.gguf").refused(overrides.split()[-1], "would export")
    command("export", "m.safetensors", ".").refused("not an empty folder")


def test_init_from_supplies_the_model_and_the_tokenizer(command):
    theirs = their_gpt2("hf")
    write("parent.yaml", "extends: tiny.yaml\ndata: {tokenizer: char}\nmodel: {arch: llama}")
    experiment = assemble(load_config("parent.yaml", ["model.init_from=hf", "model.block_size=16"]))
    assert experiment.model.wpe.weight.shape == (16, 16)
    assert_same_logits(experiment.language_model(), theirs)
    for clash in (
        "data.tokenizer=char",
        "model.n_layer=5",
        "model.block_size=33",
        "model.arch=llama",
    ):
        command("train", "tiny.yaml", "model.init_from=hf", clash).refused("init_from")
    assert not Path("runs").exists()


def test_fine_tuning_our_own_checkpoint_starts_where_it_left_off(trained):
    run = mingpt.train("tiny.yaml", [f"model.init_from={trained}"])
    assert run.metrics()[0]["val_loss"] == trained.summary()["best_val_loss"]
    again = mingpt.train(run.config_file)
    assert again.summary()["val_loss"] == run.summary()["val_loss"]


def test_lora_trains_only_adapters_and_stands_alone(command):
    their_gpt2("hf")
    base = checkpoint.weights_of(mingpt.load("hf").model)
    words = ["model.init_from=hf", "model.lora.rank=2", "optimizer.learning_rate=0.02"]
    run = mingpt.train("tiny.yaml", words)
    os.rename("hf", "gone")
    assert mingpt.resume(run, ["trainer.max_iters=30"]).summary()["step"] == 30
    saved = checkpoint.read(run.checkpoint("last")).weights
    frozen = {n.replace(".base", ""): w for n, w in saved.items() if "lora" not in n}
    assert_same_weights(frozen, base)
    best = run.summary()["best_val_loss"]
    assert best < run.metrics()[0]["val_loss"] - 0.05
    assert command("eval", run, "--json").json()["loss"] == pytest.approx(best, abs=1e-5)
    command("export", run, "out")
    assert_same_logits(mingpt.load(run), load_export("out")[0])
    command("train", "tiny.yaml", "model.init_from=gone", "model.lora.targets=q").refused("c_attn")


def test_checkpoints_in_half_precision_import():
    theirs = their_gpt2("hf").half().float()
    weights = {n: w.half() for n, w in load_file("hf/model.safetensors").items()}
    save_file(weights, "hf/model.safetensors")
    assert_same_logits(mingpt.load("hf"), theirs)


@pytest.fixture(scope="module")
def their_tokenizers():
    vocab = {token: index for index, token in enumerate(LEARNED.tokens)}
    merges = [tuple(merge.split(" ")) for merge in LEARNED.merges]
    gpt2 = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    return transformers.GPT2Tokenizer(vocab, merges), gpt2


@pytest.mark.hub
@given(TEXTS)
def test_ids_equal_those_of_transformers(their_tokenizers, text):
    for ours, theirs in zip((LEARNED, BPETokenizer.gpt2()), their_tokenizers, strict=True):
        assert ours.encode(text) == theirs(text).input_ids


@pytest.mark.hub
def test_end_of_text_is_50256_in_a_corpus_and_a_prompt():
    assert BPEDataset(f"a{BOUNDARY}b", 2)[0][1].tolist() == [50256, 65]
    assert mingpt.load("distilgpt2").prompt_ids(f"a{BOUNDARY}") == [64, 50256]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "distilbert/distilgpt2"])
def test_real_models_match_transformers(name):
    ours = mingpt.load(name.split("/")[1])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    assert_same_logits(ours, theirs, atol=1e-3)
    prompt = "Hello, I'm a language model,"
    x = torch.tensor([ours.tokenizer.encode(prompt)])
    expected = theirs.generate(x, max_new_tokens=50, do_sample=False)[0, x.shape[1] :].tolist()
    assert len(expected) == 50
    assert ours.sample(prompt, max_new_tokens=50, temperature=0)[0].ids == expected

    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    words = ["sample", name, "--prompt", prompt, "--temperature=0", "--max-new-tokens=5", "--json"]
    assert json.loads(spawn(*words, env=offline).communicate()[0])[0]["ids"] == expected[:5]


@pytest.mark.hub
def test_init_from_gpt2_alone_trains_on_its_tokens(command):
    write("alone.yaml", "data: {source: text.txt}\nmodel: {init_from: distilgpt2}")
    config = assemble(load_config("alone.yaml", ["trainer.batch_size=1"])).config
    assert (config.data.tokenizer, config.model.vocab_size) == ("gpt2", 50257)
    command("train", "alone.yaml", "data.tokenizer=char").refused("data.tokenizer is char")
    command("sample", "openai-community/gpt2-misspelt").refused("Check the id")


def test_an_exported_chat_template_frames_every_turn_as_training_did(command):
    said = [{"role": role, "content": "cafe\u0301"} for role in ("user", "assistant", "user")]
    write("c.jsonl", "".join(json.dumps({"messages": said * n}) + "\n" for n in (1, 2)))
    words = [
        "data.format=chat",
        'data.chat_template={"{role}"}\n{content}',
        "data.system_prompt=é'",
    ]
    random_checkpoint("data.source=c.jsonl", *words, "sample.top_k=7")
    command("export", "m.safetensors", "out")
    ours, (theirs, tokenizer) = mingpt.load("m.safetensors"), load_export("out")
    for messages in (said, [{"role": "system", "content": "a"}, *said]):
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        assert ids == prompts.encode_chat(messages, ours.config, ours.tokenizer)
    assert (theirs.generation_config.top_k, theirs.generation_config.temperature) == (7, 0.8)
    with pytest.raises(TemplateError, match="ends a turn"):
        tokenizer.apply_chat_template([{"role": "user", "content": BOUNDARY}])


KILLED_WHILE_EXPORTING = """
import os, sys
from mingpt.hub import exporting
from mingpt.inference.loading import read_model

def save_file(tensors, path, metadata):
    path.write_bytes(b"half")
    os.kill(os.getpid(), int(sys.argv[1]))

exporting.save_file = save_file
exporting.export(read_model("m.safetensors"), exporting.Path("exports/out"))
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends signals")
@pytest.mark.parametrize("number", [15, 9])
@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_export_leaves_nothing(command, number, exists):
    random_checkpoint()
    os.makedirs("exports/out" if exists else "exports")
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_EXPORTING, str(number)])
    assert killed.returncode in (128 + number, -number)
    assert [path.name for path in Path("exports").rglob("*")] == ["out"] * exists
    assert command("export", "m.safetensors", "exports/out").code == 0
    assert_same_logits(mingpt.load("m.safetensors"), load_export("exports/out")[0])
    assert not os.listdir(Path(os.environ["MINGPT_CACHE_DIR"], "exports"))


def test_an_export_into_the_working_folder_keeps_that_folder_and_the_signal_handlers(
    command, monkeypatch
):
    random_checkpoint()
    os.mkdir("here")
    monkeypatch.chdir("here")
    handler = signal.getsignal(signal.SIGTERM)
    assert command("export", "../m.safetensors", ".").code == 0
    assert len(os.listdir()) == 5 and signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.parametrize("target", ["out", "out.gguf"])
def test_an_export_holds_no_row_of_the_data(command, target):
    write("faq.csv", "q,a\n" + "".join(f"Is 4711-{n} ill?,Yes.\n" for n in range(30)))
    assert command("new", "faq", "--data=faq.csv", "trainer.max_iters=2").code == 0
    run = mingpt.train("projects/faq")
    question = mingpt.load(run).config.sample.prompt
    assert "4711" in question and command("export", run, target).code == 0
    files = [*Path().glob("out/*"), *Path().glob("*.gguf")]
    assert files and not any(question.encode() in file.read_bytes() for file in files)
