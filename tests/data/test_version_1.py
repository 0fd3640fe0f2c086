"""Runs that mingpt 0.1.0 wrote on data that is now read differently. Never write them again."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import ROOT

import mingpt
from mingpt.config import load_config
from mingpt.data.training_data import load_data
from mingpt.evaluation import evaluate
from mingpt.storage import checkpoint

STORED = ROOT / "tests" / "format_1_data"
SOURCES = {"text": "documents", "lines": "list.txt", "pairs": "pairs.csv"}


@pytest.mark.parametrize("name", SOURCES)
def test_a_stored_run_samples_evaluates_and_resumes_as_it_did(name):
    shutil.copytree(STORED, "stored")
    expected = json.loads(Path("stored/expected.json").read_bytes())[name]
    moved = f"data.source=stored/{SOURCES[name]}"
    lm = mingpt.load(f"stored/{name}")
    assert lm.prompt_ids(expected["prompt"]) == expected["prompt_ids"]
    assert lm.generate(expected["prompt"], max_new_tokens=12, seed=1) == expected["sample"]

    lm.config = lm.config.with_values("data", source=f"stored/{SOURCES[name]}")
    score = evaluate(lm)
    assert (score.tokens, score.loss) == (expected["tokens"], pytest.approx(expected["loss"], 1e-5))
    run = mingpt.resume(f"stored/{name}", [moved, "trainer.max_iters=20"])
    assert run.summary()["val_loss"] == pytest.approx(expected["val_loss at 20"], 1e-4)


@pytest.mark.parametrize("name", SOURCES)
def test_a_stored_config_learns_the_same_tokenizer_and_gives_the_same_tokens(name):
    stored = checkpoint.read(STORED / name / "last.safetensors")
    config = load_config(STORED / name, [f"data.source={STORED / SOURCES[name]}"])
    assert load_data(config).fingerprint == stored.data_fingerprint


def test_fine_tuning_a_stored_pairs_model_keeps_the_braces_of_its_template():
    words = [f"model.init_from={STORED / 'pairs'}", f"data.source={STORED / 'pairs.csv'}"]
    lm = mingpt.load(mingpt.train("tiny.yaml", [*words, "trainer.max_iters=1"]))
    assert lm.tokenizer.decode(lm.prompt_ids("kettle")) == "{{Q}} kettle {input}: "
