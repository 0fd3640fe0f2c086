"""Today's models in and out, against transformers."""

import json
import os
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from conftest import prose, random_gpt, write
from helpers import LEARNED, their_gpt2
from safetensors.torch import load_file, save_file
from their_models import FOREIGN, MODELS, their_model, their_reply, their_tokenizer
from torch.testing import assert_close

import mingpt
from mingpt.data import prompts
from mingpt.hardware import memory
from mingpt.hub import importing
from mingpt.storage.checkpoint import weights_of

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TALK = [
    {"role": "user", "content": "Hello? 안녕"},
    {"role": "assistant", "content": "the king sleeps."},
    {"role": "user", "content": "and the queen"},
]


def assert_same_logits(ours, theirs, atol=1e-4):
    x = torch.tensor([ours.prompt_ids(FOREIGN)])
    assert_close(ours.model(x)[0], theirs(x).logits, atol=atol, rtol=0)


def assert_same_chat(ours, theirs, tokenizer, tokens=12):
    ids = tokenizer.apply_chat_template(TALK, add_generation_prompt=True).input_ids
    assert prompts.encode_chat(TALK, ours.config, ours.tokenizer) == ids
    expected = their_reply(theirs, tokenizer, TALK, tokens)
    text, reply = tokenizer.decode(expected), ours.chat(TALK, temperature=0, max_new_tokens=tokens)
    # Random bytes are no UTF-8, and the library replaces more of their neighbours than we do.
    assert reply == text or ("\ufffd" in text and reply.endswith(text.rpartition("\ufffd")[2]))


def change_config(folder, file="config.json", **settings):
    path = Path(folder, file)
    write(path, json.dumps(json.loads(path.read_bytes()) | settings))


@pytest.mark.parametrize("name", MODELS)
def test_a_family_goes_in_and_out(command, name):
    theirs, tokenizer = their_model("hf", name)
    ours = mingpt.load("hf")
    assert ours.prompt_ids(FOREIGN) == tokenizer(FOREIGN).input_ids
    assert_same_logits(ours, theirs)
    assert_same_chat(ours, theirs, tokenizer)

    assert command("export", "hf", "out").code == 0
    again, report = transformers.AutoModelForCausalLM.from_pretrained(
        "out", output_loading_info=True
    )
    assert not any(report.values())
    assert_same_logits(ours, again)
    assert_same_chat(ours, again, transformers.AutoTokenizer.from_pretrained("out"))
    assert_same_logits(mingpt.load("out"), theirs)
    if "window" in name:
        command("export", "hf", "m.gguf").refused("model.window=5", "model.block_size=5")
    else:
        assert command("export", "hf", "m.gguf").code == 0
        assert_same_logits(mingpt.load("m.gguf"), theirs)
        assert_same_chat(mingpt.load("m.gguf"), theirs, tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama 3", "qwen3", "lfm2"])
def test_the_tools_work_on_imported_models(command, name):
    their_model("hf", name)
    words = ["tiny.yaml", "model.init_from=hf", "model.lora.rank=2", "trainer.sequence_length=16"]
    assert "FAIL  cached" not in command("check", *words).out
    assert "h.1.attn.weights" in str(command("trace", "hf", "--text=the king", "--json").json())
    assert command("explain", "hf", "--prompt", FOREIGN).code == 0
    run = mingpt.train(words[0], words[1:])
    os.rename("hf", "gone")
    assert mingpt.resume(run, ["trainer.max_iters=25"]).summary()["step"] == 25
    loss = command("eval", run, "--json").json()["loss"]
    assert loss == pytest.approx(run.summary()["best_val_loss"], abs=1e-4)
    command("export", run, "out")
    theirs = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert theirs.config.max_position_embeddings == 256
    assert_same_logits(mingpt.load(run), theirs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_shards_in_any_precision(dtype):
    theirs, _ = their_model("hf", "qwen2", dtype, {"max_shard_size": "20KB"})
    assert Path("hf/model.safetensors.index.json").exists()
    assert_same_logits(mingpt.load("hf"), theirs)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_of_tensors_is_read(is_zip):
    theirs, _ = their_model("hf", "llama")
    os.remove("hf/model.safetensors")
    torch.save(theirs.state_dict(), "hf/pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    assert_same_logits(mingpt.load("hf"), theirs)
    assert mingpt.load("hf").config.model.tie_head


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_no_file_runs_code(command):
    their_model("hf", "llama")
    change_config("hf", auto_map={"AutoModelForCausalLM": "own.Model"})
    write("hf/own.py", "open('ran', 'w')")
    write("hf/chat_template.jinja", "{{ cycler.__init__.__globals__.os.mkdir('ran') }}")
    with pytest.raises(mingpt.errors.UserError, match="unsafe"):
        mingpt.load("hf").chat(TALK)
    os.remove("hf/model.safetensors")
    for file, model in (("hf/pytorch_model.bin", "hf"), ("ckpt.pt", "ckpt.pt")):
        torch.save({"model": Touch()}, file)
        command("sample", model).refused("could run code")
        write(file, Path(file).read_bytes()[:100])
        command("sample", model).refused(file)
    assert not Path("ran").exists()


def test_a_tied_head_may_be_stored_under_either_name():
    theirs, _ = their_model("hf", "llama")
    weights = load_file("hf/model.safetensors")
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    save_file({name: tensor.clone() for name, tensor in weights.items()}, "hf/model.safetensors")
    assert_same_logits(mingpt.load("hf"), theirs)


def test_the_rope_keys_of_transformers_4_count():
    theirs, _ = their_model("hf", "llama 3")
    scaling = dict(theirs.config.rope_parameters)
    change_config(
        "hf", rope_parameters=None, rope_theta=scaling.pop("rope_theta"), rope_scaling=scaling
    )
    assert_same_logits(mingpt.load("hf"), theirs)


@pytest.mark.parametrize(
    "name, settings",
    [
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 4}}),
        ("llama", {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}),
        ("llama", {"model_type": "gemma"}),
        ("qwen2, window", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen3", {"attention_bias": True}),
        ("lfm2", {"conv_L_cache": 4}),
        ("lfm2", {"conv_bias": True}),
    ],
)
def test_other_maths_is_refused_by_name(command, name, settings):
    their_model("hf", name)
    change_config("hf", **settings)
    command("sample", "hf").refused(f"{next(iter(settings))}=")


def test_weights_without_a_place_are_refused(command):
    their_model("hf", "qwen3")
    change_config("hf", model_type="llama")
    command("export", "hf", "out").refused("do not fit", "k_norm")


def test_a_model_too_big_is_refused_before_its_weights_are_fetched(command, monkeypatch):
    their_model("hf", "llama")
    change_config(
        "hf", hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, head_dim=None
    )
    monkeypatch.setattr(importing, "read_weights", None)
    monkeypatch.setattr(memory, "total_memory", lambda device: 10e9)
    command("chat", "hf").refused("up to 2.5G parameters would fit", "--precision int8")
    command("new", "x", "--data=text.txt", "--from=hf").refused("up to 2.5G parameters")
    monkeypatch.setattr(memory, "total_memory", lambda device: 40e9)
    command("train", "tiny.yaml", "model.init_from=hf").refused("model.lora")


@pytest.mark.parametrize("kind", ["unigram", "wordpiece", "pieces"])
def test_a_tokenizer_of_any_kind_gives_their_ids_and_ends_where_they_do(command, kind):
    tokenizer = their_tokenizer(kind)
    tokenizer.chat_template = None
    tokenizer.add_tokens(["🦄"])
    padding = len(tokenizer) - LEARNED.vocab_size
    theirs = their_gpt2("hf", padding=padding, eos_token_id=tokenizer.eos_token_id)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})  # and the model is not resized
    tokenizer.save_pretrained("hf")
    ours, text = mingpt.load("hf"), "the king 🦄 안녕하세요 speaks</s>to"
    ids = tokenizer(text).input_ids
    assert ours.prompt_ids(text) == ids
    assert ours.tokenizer.decode(ids) == tokenizer.decode(ids)
    assert_close(ours.model(torch.tensor([ids]))[0], theirs(torch.tensor([ids])).logits)
    command("sample", "hf", "--prompt=<pad>").refused("'<pad>'", "no row")

    ending = ours.tokenizer.encode("king speaks to") + [tokenizer.eos_token_id]
    draws = iter(ending * 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mingpt.sampling.Sampler, "draw", lambda *_: next(draws))
        assert (ours.generate("the"), ours.generate("")) == (" king speaks to", "king speaks to")
    if kind != "pieces":
        command("export", "hf", "m.gguf").refused("llama.cpp", "would export to a folder")


def test_added_tokens_beside_a_vocab_file_count():
    their_gpt2("hf", padding=2)
    added = {"<a b>": LEARNED.vocab_size, "🦄": LEARNED.vocab_size + 1}
    write("hf/added_tokens.json", json.dumps(added))
    text, theirs = "the <a b>🦄 king<|endoftext|>", transformers.AutoTokenizer.from_pretrained("hf")
    assert mingpt.load("hf").prompt_ids(text) == theirs(text).input_ids
    assert set(added.values()) < set(theirs(text).input_ids)


def test_an_exported_character_tokenizer_refuses_other_characters(command, trained):
    command("export", trained, "out")
    with pytest.raises(Exception, match="not trained on"):
        transformers.AutoTokenizer.from_pretrained("out")("aéa")


def test_an_export_replaces_no_file_and_names_its_precisions(command, trained):
    write("m.gguf", "mine")
    command("export", trained, "m.gguf").refused("exists already")
    command("sample", "m.gguf").refused("m.gguf")
    assert Path("m.gguf").read_bytes() == b"mine"
    command("export", trained, "out", "--precision=int8").refused("float16")
    command("export", trained, "out", "--precision=bfloat16")
    assert transformers.AutoModelForCausalLM.from_pretrained("out").dtype == torch.bfloat16


def test_nanogpts_checkpoint_finds_its_characters(command):
    characters = sorted(set(prose()))
    model = random_gpt(bias=False, activation="gelu", vocab_size=len(characters))
    weights = {f"_orig_mod.transformer.{n}": w.data for n, w in weights_of(model).items()}
    weights["_orig_mod.lm_head.weight"] = model.lm_head.weight.data
    sizes = model.config.model_dump(include=set(importing.nanogpt.SIZES))
    os.makedirs("nano/out")
    saved = {"model": weights, "model_args": sizes, "config": {"dataset": "plays"}}
    torch.save(saved | {"best_val_loss": torch.tensor(1.5)}, "nano/out/ckpt.pt")
    command("sample", "nano/out/ckpt.pt").refused("meta.pkl")
    write("nano/data/plays/meta.pkl", pickle.dumps({"itos": dict(enumerate(characters))}))
    ours, x = mingpt.load("nano/out"), torch.tensor([[characters.index(c) for c in "the king"]])
    assert ours.tokenizer.encode("the king") == x[0].tolist()
    assert_close(ours.model(x)[0], model(x)[0])
    assert command("new", "x", "--data=text.txt", "--from=nano/out").code == 0
    assert command("train", "projects/x", "trainer.max_iters=5").code == 0


@pytest.mark.hub
def test_smollm2_matches_transformers():
    ours, tokenizer = mingpt.load(SMOL), transformers.AutoTokenizer.from_pretrained(SMOL)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    text = f"<|im_start|>{' '.join(FOREIGN.split())}<|endoftext|>"
    assert ours.tokenizer.encode(text) == tokenizer(text).input_ids
    assert_same_logits(ours, theirs, atol=1e-3)
    assert_same_chat(ours, theirs, tokenizer, tokens=30)


@pytest.mark.parametrize("legacy", [False, True])
def test_llama_2s_first_tokenizer_files_give_the_ids_of_transformers(legacy):
    their_model("hf", "llama 2")
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    stages = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]}
    change_config("hf", "tokenizer.json", normalizer=stages, pre_tokenizer=None)
    change_config("hf", "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=legacy)
    theirs, ours = transformers.AutoTokenizer.from_pretrained("hf"), mingpt.load("hf")
    for text in (" Hello", "a</s>the king", FOREIGN):
        assert ours.prompt_ids(text) == theirs(text).input_ids


def test_a_long_context_is_scored_in_shorter_windows_unless_asked(command):
    their_model("hf", "llama")
    change_config("hf", max_position_embeddings=2**17)
    write("long.txt", prose(2500))
    windows = ([], ["--block-size=2048"], ["--block-size=4096"])
    default, short, long = (command("eval", "hf", "--data=long.txt", *w).out for w in windows)
    assert default == short != long


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_broken_json_file_is_named(command, file):
    their_model("hf", "llama")
    write(f"hf/{file}", '{"a": 1,}')
    command("sample", "hf").refused(f"The {file} of", "line 1")
