import json
from contextlib import suppress
from pathlib import Path

import jsonschema
import pytest
import yaml
from conftest import ROOT, write
from hypothesis import given
from hypothesis import strategies as st

from mingpt.config import Config, dump_config, load_config
from mingpt.config.loader import shipped_names
from mingpt.errors import UserError
from scripts import config_docs


def load(text, *overrides):
    return load_config(write("c.yaml", text), overrides)


def complaint(text, *overrides):
    with pytest.raises(UserError) as error:
        load(text, *overrides)
    return str(error.value)


@pytest.mark.parametrize(
    "key, text, expected",
    [
        ("optimizer.learning_rate", "3e-4", 3e-4),
        ("trainer.max_iters", "1e4", 10_000),
        ("trainer.max_iters", "10_000", 10_000),
        ("seed", "010", 10),
        ("sample.prompt", "no", "no"),
        ("sample.prompt", "None", "None"),
        ("sample.prompt", "2024-13-45", "2024-13-45"),
        ("sample.stop", "END", ["END"]),
        ("sample.stop", "[1, no]", ["1", "no"]),
        ("trainer.compile", "no", False),
        ("trainer.grad_norm_clip", "null", None),
        ("optimizer.betas", "[0, 9e-1]", [0.0, 0.9]),
        ("optimizer.lr_scale", "{head: 1e-1}", {"head": 0.1}),
    ],
)
def test_values_follow_the_fields_type(key, text, expected):
    *section, name = key.split(".")
    in_file = f"{section[0]}:\n  {name}: {text}" if section else f"{name}: {text}"
    for config in (load(in_file), load("", f"{key}={text}"), load("", f"--{key}={text}")):
        assert config.flat()[key] == expected


def test_all_mistakes_are_reported_at_once_by_line():
    message = complaint(
        "optimizer:\n  learning_rte: 1\n  name: adam\nmodel:\n  n_embd: 100\n  n_head: 6\n"
        "  dropout: 2\nseed: 1\nseed: 2\nmax_iters: 5\n",
        "trainer.batch_size=1.5",
    )
    for part in (
        "c.yaml:2: unknown key 'optimizer.learning_rte'. Did you mean 'learning_rate'?",
        "c.yaml:3: optimizer.name should be",
        "Did you mean 'adamw'?",
        "c.yaml:6: model: n_embd (100) must be a multiple of n_head (6)",
        "c.yaml:7: model.dropout should be less than 1",
        "c.yaml:9: 'seed' is given twice, first at c.yaml:8",
        "c.yaml:10: unknown key 'max_iters'. Did you mean 'trainer.max_iters'?",
        "command line: trainer.batch_size should be a valid integer",
    ):
        assert part in message
    assert len(message.splitlines()) == 7


BOMB = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    "text, expected",
    [
        ("model:\n\tn_layer: 2", "c.yaml:2: YAML does not allow a tab"),
        ("extends: c.yaml", "c.yaml:1: extends goes in a circle"),
        ("extends: shakespear_char", "Did you mean 'shakespeare_char'?"),
        ("sample:\n  prompt: ROMEO:\n", "c.yaml:2:"),
        ("seed:1", "space after the colon"),
        ("model: gpt2", "should hold 'key: value' lines"),
        ("optimizer: {learning_rate: nan}", "finite"),
        ("trainer: {max_iters: true}", "integer"),
        ("data: {encoding: rot13}", "should be an encoding"),
        ("data: {template: 'Q:'}", "needs {prompt}"),
        ("data: {template: '{response} {prompt}'}", "can only stand at the end"),
        ("data: {chat_template: '{content} by {role}'}", "{content} at its end"),
        ("data: {source: [a, [b]]}", "data.source should be a name or a path, or a list"),
        ("model: {lora: {rank: 2}}", "init_from"),
        ("callbacks: [{path: x}]", "file.py:ClassName"),
        ("name: ../up", "one folder"),
        ("sample: {prompt: é}".encode("latin-1"), "UTF-8"),
        pytest.param(BOMB, "at most 10,000 values", id="alias bomb"),
        ("a: &a [*a]", "32 levels"),
        pytest.param("[" * 5000, "32 levels", id="deep"),
        pytest.param("#" * 2**21, "over 1 MB", id="large"),
    ],
)
def test_bad_files(text, expected):
    assert expected in complaint(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(encoding):
    text = "sample:\n  prompt: 안녕\nmodel:\n  # nothing yet\n"
    assert load(text.replace("\n", "\r\n").encode(encoding)) == load(text)


def test_presets_reset_inherited_fields_and_lose_to_those_beside_them():
    write("base.yaml", "model: {arch: gpt2, activation: relu, n_layer: 9, block_size: 32}")
    model = load("extends: base.yaml\nmodel: {bias: true, arch: llama, size: gpt-nano}").model
    assert (model.activation, model.bias, model.n_layer, model.block_size) == (
        "swiglu",
        True,
        3,
        32,
    )
    assert load("extends: base.yaml", "model.n_layer=5", "model.size=gpt-nano").model.n_layer == 5
    assert load("extends: base.yaml").model.activation == "relu"


def test_a_section_merges_by_key_and_can_be_switched_off():
    assert load("extends: gpt2_lora", "model.lora.rank=2").model.lora.model_dump()["alpha"] == 16
    assert load("extends: gpt2_lora", "model.lora=null").model.lora is None


def test_paths_are_relative_to_where_they_are_written(project):
    write("my [1]/config.yaml", "data: {source: a.txt}\nout_dir: o\ncallbacks: [{path: 'c.py:C'}]")
    config = load_config("my [1]", ["data.val_source=b.txt"])
    assert Path(config.data.source) == project / "my [1]" / "a.txt"
    assert Path(config.data.val_source) == project / "b.txt"
    assert config.callbacks[0].path == f"{project / 'my [1]' / 'c.py'}:C"
    assert (config.name, config.out_dir) == ("my [1]", "o")


def test_sources_can_be_listed(project):
    expected = [str(project / "a"), "names", str(project / "b.txt")]
    listed = load("data: {source: [a/, names, b.txt]}")
    assert listed.data.source == expected and load(dump_config(listed)) == listed
    assert load("", "data.source=[a, names, b.txt]").data.source == expected
    assert load("", "data.source=[ab]*.txt").data.source == str(project / "[ab]*.txt")


def test_arguments_of_users_classes_are_typed_by_spelling_and_survive_a_dump():
    config = load("callbacks: [{path: 'c.py:C', args: {a: 3e-4, b: '3e-4', c: [1, no, true]}}]")
    assert config.callbacks[0].args == {"a": 3e-4, "b": "3e-4", "c": [1, "no", True]}
    assert load(dump_config(config)) == config


@pytest.mark.parametrize("name", shipped_names())
def test_shipped_configs_load_dump_and_fit_the_json_schema(name):
    config = load_config(name)
    assert load(dump_config(config)).flat() == config.flat()
    schema = json.loads((ROOT / "configs/config.schema.json").read_text("utf-8"))
    jsonschema.validate(yaml.safe_load(dump_config(config)), schema)


def test_generated_docs_are_current():
    for path, text in config_docs.generated_files().items():
        assert path.read_text("utf-8") == text, "run python -m scripts.config_docs"


@pytest.mark.slow
@given(st.text())
def test_any_prompt_survives_a_dump(prompt):
    assert load(dump_config(load("", f"sample.prompt={prompt}"))).sample.prompt == prompt
    assert load_config({"sample.prompt": prompt}).sample.prompt == prompt


KEYS = [
    *Config().flat(),
    "model",
    "extends",
    "model.lora.rank",
    "model.class.args.x",
    "callbacks.0",
]
VALUES = st.text(max_size=12) | st.sampled_from(
    [
        "null",
        "{}",
        "[]",
        "[[1]]",
        "{a: 1}",
        "[{path: 1}]",
        "1e999",
        "-1",
        "0",
        "9" * 5000,
        "*a",
        "~x",
    ]
)


@given(st.lists(st.tuples(st.sampled_from(KEYS), VALUES), max_size=4), st.binary(max_size=30))
def test_any_input_gives_a_config_or_our_error(pairs, noise):
    lines = "\n".join(f"{key}: {value}" for key, value in pairs)
    for text, overrides in [(lines, []), (noise, []), ("", [f"{k}={v}" for k, v in pairs])]:
        with suppress(UserError):
            assert isinstance(load(text, *overrides), Config)


def test_a_fine_tuning_config_serves_other_data_and_other_models():
    assert load("extends: gpt2_lora\ndata: {source: my.txt}").sample == Config().sample
    assert load_config("gpt2_finetune", ["model.init_from=distilgpt2"]).model.block_size == 256


@pytest.mark.parametrize(
    "text, overrides",
    [
        ("optimizer: {momentum: 0.5}", []),
        ("optimizer: {name: lion}", ["optimizer.momentum=0.5"]),
        ("optimizer: {decay_fraction: 0.2}", []),
        ("optimizer: {schedule: constant, min_lr_fraction: 0}", []),
        ("optimizer: {schedule: 'own.py:rate', warmup_iters: 7}", []),
        ("optimizer: {name: muon, class: {path: 'torch.optim:SGD'}}", []),
        ("model: {rope_base: 500}", []),
        ("data: {vocab_size: 500}", []),
        ("data: {tokenizer: bpe, vocab_size: 500}\nmodel: {init_from: gpt2}", []),
        ("data: {template: 'Q: {prompt}'}", []),
        ("data: {format: chat, template: 'Q: {prompt}'}", []),
        ("data: {format: lines, prompt_field: q}", []),
        ("data: {format: pairs, text_field: body}", []),
        ("data: {format: pairs}", ["data.system_prompt=Be brief."]),
        ("data: {val_source: v.txt, val_fraction: 0.2}", []),
        ("model: {class: {path: 'a.py:A'}, block_class: {path: 'a.py:B'}}", []),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(text, overrides):
    assert "has no effect unless" in complaint(text, *overrides)


def test_changing_a_choice_drops_what_was_set_for_it():
    config = load_config("shakespeare_fast", ["optimizer.name=adamw", "optimizer.schedule=linear"])
    assert (config.optimizer.name, config.optimizer.schedule) == ("adamw", "linear")


def test_a_dict_reads_like_a_file(project):
    values = {"extends": "tiny.yaml", "data": {"source": Path("a.txt")}, "model.position": "none"}
    values |= {"optimizer": {"learning_rate": 1e-5}, "sample": {"prompt": "안녕🙂\n", "stop": "no"}}
    config = load_config(values, ["seed=2"])
    assert config.data.source == str(project / "a.txt") and config.model.n_embd == 16
    assert (config.seed, config.optimizer.learning_rate, config.model.position) == (2, 1e-5, "none")
    assert (config.sample.prompt, config.sample.stop) == ("안녕🙂\n", ["no"])
    with pytest.raises(UserError, match="config: unknown key 'data.sorce'. Did you mean 'source'"):
        load_config({"data": {"sorce": "a.txt"}})
