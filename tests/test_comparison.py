"""`mingpt runs` and `mingpt sweep`: seeds, noise, other texts, Markdown and pictures."""

import json
import shutil
import statistics
from pathlib import Path
from xml.etree import ElementTree

import mpmath
import pytest
from conftest import ROOT, prose, some_names, write, write_project
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image

import mingpt
from mingpt.comparison.noise import p_value
from mingpt.config import load_config
from mingpt.config.resolved import read_resolved
from mingpt.experiment.sweep import sweep
from mingpt.storage.runs import Run

NAME = "_a|b *c* $d^$ <img src=x> [e](f) &amp; `g` 한\x1b\nh"


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """Three seeds each of a config, of one that hardly differs, and of one that hardly learns."""
    folder = tmp_path_factory.mktemp("swept")
    write_project(folder)
    write(folder / "alike.yaml", "extends: tiny.yaml\noptimizer: {weight_decay: 0.11}")
    write(folder / "slow.yaml", "extends: tiny.yaml\noptimizer: {learning_rate: 1e-5}")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        sweep(["slow.yaml", "tiny.yaml", "alike.yaml"], ["seed=1,2,3"])
    return folder


@pytest.fixture
def runs(swept):
    shutil.copytree(swept / "runs", "runs")
    return [f"data.source={swept / 'text.txt'}"]


def groups(command, *words):
    return {
        Path(row["run"]).as_posix(): row["group"]
        for row in command("runs", *words, "--json").json()
    }


def svg_texts(file):
    return ["".join(e.itertext()) for e in ElementTree.parse(file).iterfind(".//{*}text")]


def test_seeds_give_a_mean_and_a_deviation_and_a_lead_is_weighed(runs, command):
    scores = [command("eval", f"runs/slow/{n}", "--json").json()["bits_per_byte"] for n in "123"]
    mean, deviation = statistics.mean(scores), statistics.stdev(scores)
    found = groups(command)
    slow = found["runs/slow/2"]
    assert (slow["rank"], slow["seeds"]) == (3, 3)
    assert (slow["mean"], slow["std"]) == pytest.approx((mean, deviation), rel=1e-3)
    verdicts = {group["rank"]: group["verdict"] for group in found.values()}
    assert verdicts == {1: "within the noise", 2: "clear", 3: None}

    heading, *rows, _, remark = command("runs").out.splitlines()
    size = sum(weight.numel() for weight in mingpt.load("runs/slow").model.parameters())
    assert heading.split()[-4:] == ["parameters", "time", "learning_rate", "weight_decay"]
    assert len(rows) == 3 and rows[2].startswith(str(Path("runs/slow/1-3")))
    assert f"{mean:.3f} ± {deviation:.3f}" in rows[2] and f"{size:,}" in rows[2]
    assert "within the noise" in remark
    assert (
        groups(command, "runs/slow/1", "runs/tiny")["runs/tiny/1"]["verdict"] == "needs more seeds"
    )
    command("runs", "nowhere").refused("no folder")


SCORES = st.lists(st.integers(0, 100).map(float), min_size=2, max_size=12, unique=True)


@given(SCORES, SCORES)
def test_the_p_value_is_welchs(a, b):
    ea, eb = (statistics.variance(side) / len(side) for side in (a, b))
    t_squared = (statistics.mean(a) - statistics.mean(b)) ** 2 / (ea + eb)
    freedom = (ea + eb) ** 2 / (ea**2 / (len(a) - 1) + eb**2 / (len(b) - 1))
    expected = mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t_squared), True)
    assert p_value(a, b) == pytest.approx(float(expected), abs=2e-4)


def test_only_distinct_seeds_that_ended_count(runs, command):
    before = groups(command)["runs/tiny/1"]
    mingpt.train("tiny.yaml", [*runs, "seed=1"])
    for number, status in {5: "unfinished", 6: "diverged"}.items():
        mingpt.train("tiny.yaml", [*runs, f"seed={number}"]).update_notes(status=status)
    mingpt.train("tiny.yaml", [*runs, "seed=7", "trainer.max_iters=10"])
    mingpt.resume("runs/tiny/7", ["trainer.max_iters=20"])
    found = groups(command, "runs/tiny")
    assert (found["runs/tiny/4"]["seeds"], found["runs/tiny/4"]["std"]) == (3, before["std"])
    assert found["runs/tiny/5"]["rank"] is found["runs/tiny/6"]["rank"] is None
    assert found["runs/tiny/7"]["seeds"] == 1
    assert "3 of 4" in (out := command("runs").out) and "unfinished" in out


def test_runs_on_a_budget_are_grouped_whatever_steps_they_measured(runs, command):
    for number in (1, 2, 3):
        file = Path(f"runs/tiny/{number}/config.yaml")
        text = file.read_text("utf-8").replace("minutes: null", "minutes: 1")
        write(file, text.replace("max_iters: 20", f"max_iters: 2{number}"))
    assert groups(command)["runs/tiny/1"]["seeds"] == 3


@pytest.mark.parametrize("config", ["tiny.yaml", "list.yaml"])
def test_runs_on_other_text_are_not_ranked_together(config, command):
    for keys in ([], ["data.tokenizer=bpe", "model.block_size=4"], ["data.val_fraction=0.2"]):
        mingpt.train(config, ["trainer.max_iters=2", *keys])
    write("text.txt", prose(seed=1))
    write("names.txt", "\n".join(some_names(200)))
    mingpt.train(config, ["trainer.max_iters=2", "seed=5"])
    char, bpe, *others = (group["text"] for group in groups(command).values())
    assert char == bpe and len({char, *others}) == 3
    assert "cannot be ranked" in command("runs", "--plot", "all.svg").out
    assert sum(text.startswith("On ") for text in svg_texts("all.svg")) == 3


def test_white_space_is_part_of_the_text(command):
    write("spaced.txt", prose().replace(" ", "   "))
    command("sweep", "tiny.yaml", "data.val_source=text.txt,spaced.txt", "trainer.max_iters=2")
    assert [group["text"] for group in groups(command).values()] == [1, 2]


DATASET = """
import torch
class Data(list):
    vocab_size = 9
    def __init__(self, is_drawn):
        ids = torch.randint(9, (20, 4)) if is_drawn else torch.full((20, 4), int(open("n").read()))
        self.extend(zip(ids, ids))
"""


@pytest.mark.parametrize("is_drawn, seeds", [(True, [3] * 4), (False, [2] * 4)])
def test_a_dataset_class_may_draw_from_the_seed_but_not_change(command, is_drawn, seeds):
    write("own.py", DATASET)
    dataset = {"path": "own.py:Data", "args": {"is_drawn": is_drawn}}
    for content, seed in zip("1122", [1, 2, 2, 3], strict=True):
        write("n", content)
        settings = {"data": {"dataset": dataset}, "model": {"size": "gpt-nano"}, "seed": seed}
        mingpt.train(settings, ["trainer.max_iters=2", "sample.max_new_tokens=2"])
    assert [group["seeds"] for group in groups(command).values()] == seeds


def test_files_count_by_what_they_hold(command):
    base = mingpt.train("tiny.yaml", ["out_dir=base", "trainer.max_iters=2"])
    keys = ["sweep", "tiny.yaml", "model.init_from=base", "trainer.max_iters=2"]
    command(*keys, "seed=1")
    shutil.move("text.txt", "moved.txt")
    assert "Already in" in command(*keys, "data.source=moved.txt", "seed=1,2").err
    mingpt.resume(base, ["trainer.max_iters=9", "data.source=moved.txt"])
    command(*keys, "data.source=moved.txt", "seed=3")
    assert [group["seeds"] for group in groups(command).values()] == [2, 2, 1]
    assert command("runs").out.splitlines()[0].split()[-1] == "base"


def test_a_section_is_named_by_what_differs_in_it(trained, command):
    keys = [f"model.init_from={trained}", "trainer.max_iters=2", "optimizer.name=adamw,lion"]
    out = command("sweep", "tiny.yaml", *keys, "model.lora.rank=2,4").out
    assert {"lora", "optimizer", "rank=2", "rank=4", "lion"} <= set(out.split())


def test_a_sweep_scores_all_the_text_where_the_subsets_differ(command):
    keys = ["trainer.eval_tokens=64", "model.block_size=8,16", "seed=1,2"]
    for row in command("sweep", "tiny.yaml", *keys, "--json").json():
        run = Run(Path(row["run"]))
        write(run.folder / "run.json", json.dumps(run.notes() | {"whole_split": None}))
    assert "other subsets" in command("runs").out
    for row in command("sweep", "tiny.yaml", *keys, "--json").json():
        whole = command("eval", row["run"], "--json").json()["bits_per_byte"]
        assert row["bits_per_byte"] == pytest.approx(whole)
    assert "subset" not in command("runs").out


def test_the_time_adds_up_over_a_resume():
    run = mingpt.train("tiny.yaml")
    run.times_log.write([{"step": 0, "seconds": 0}, {"step": 20, "seconds": 1000.0}])
    assert 1000 < mingpt.resume(run, ["trainer.max_iters=30"]).summary()["seconds"] < 1100


def test_runs_of_format_1_are_listed_and_drawn(command):
    shutil.copytree(ROOT / "tests/format_1", "runs")
    row = next(r for r in command("runs", "--json").json() if r["status"] == "finished")
    size = sum(weight.numel() for weight in mingpt.load("runs/run").model.parameters())
    assert (row["parameters"], row["seconds"], row["group"]["rank"]) == (size, None, 1)
    assert command("runs", "--plot", "a.png").code == 0
    command("runs", "--plot", "a.png", "--by", "time").refused("no record of its time")
    assert read_resolved(Path("runs/run/config.yaml")).data.version == 1


@pytest.mark.parametrize(
    "old, new",
    [("", ""), ('prompt: ""', "prompt: no"), ("seed: 1", "seed: 010"), ("seed: 1", "seed: &a 1")],
)
def test_a_config_is_read_as_the_loader_reads_it(runs, old, new):
    file = Path("runs/tiny/1/config.yaml")
    assert old in file.read_text("utf-8")
    write(file, file.read_text("utf-8").replace(old, new, 1))
    assert read_resolved(file).flat() == load_config(file).flat()


def test_damaged_files_cost_only_their_own_run(runs, command):
    write("runs/tiny/1/config.yaml", "a: [")
    write("runs/tiny/2/run.json", "[]")
    Run(Path("runs/tiny/3")).update_notes(bytes_per_token="1", parameters="many")
    write("runs/slow/1/times.jsonl", '{"step": 1, "seconds": "x"}')
    write("runs/slow/2/metrics.jsonl", b"\xff\0")
    for name in ("best", "last"):
        write(f"runs/slow/3/{name}.safetensors", "")
    result = command("runs", "--plot", "a.svg", "--by", "time")
    assert result.code == 0 and "config.yaml:1" in result.err
    assert groups(command)["runs/alike/1"]["seeds"] == 3


def test_names_stay_text(command):
    words = ["sweep", "tiny.yaml", f"name={NAME}", "model.n_layer=1,2", "--plot", "a.svg"]
    out = command(*words, "--markdown").out
    shown = NAME.replace("\x1b", "\\x1b").replace("\n", "\\n")
    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(out)
    page = ElementTree.fromstring(f"<div>{html}</div>")
    assert {e.tag for e in page.iter()} == {"div", "p", "table", "thead", "tbody", "tr", "th", "td"}
    assert {row[0].text for row in page.find(".//tbody")} == {f"runs/{shown}/{n}" for n in "12"}
    assert f"{shown} n_layer=" in page[-1].text
    assert f"{shown} n_layer=1 (1 seed)" in svg_texts("a.svg")
    assert len(command("runs").out.splitlines()) == 5 and shown in command("runs").out


def test_the_picture_has_the_mean_of_the_seeds_and_a_band_over_them(runs, command, monkeypatch):
    from matplotlib.figure import Figure

    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: figures.append(f) or save(f, *a, **k))
    assert command("runs", "runs/slow", "--plot", "a.PNG").code == 0
    assert Image.open("a.PNG").format == "PNG"
    seeds = [Run(Path(f"runs/slow/{number}")) for number in "123"]
    last = [run.summary()["bits_per_byte"] for run in seeds]
    (axes,) = figures[0].axes
    assert axes.lines[0].get_xdata().tolist() == [0, 10, 20]
    assert axes.lines[0].get_ydata()[-1] == pytest.approx(statistics.mean(last))
    band = {y for x, y in axes.collections[0].get_paths()[0].vertices if x == 20}
    assert sorted(band) == pytest.approx([min(last), max(last)])
    command("runs", "runs/slow", "--plot", "a.svg", "--by", "time")
    assert figures[1].axes[0].lines[0].get_xdata()[-1] == max(r.summary()["seconds"] for r in seeds)
    command("sweep", "tiny.yaml", "--plot", "a.pdf").refused(".svg or .png")
