"""The explain page and TensorBoard, in headless Chromium."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
from conftest import prose, spawn, write
from playwright.sync_api import expect, sync_playwright

import mingpt
from mingpt.config import SampleConfig
from mingpt.sampling import next_token_probabilities
from mingpt.tensors.holding import attention_weights

pytestmark = pytest.mark.slow
PROMPT = "the 안녕🙂\n</script><img src=x onerror=alert(1)> /* data */"


@pytest.fixture
def page():
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not chromium:
        pytest.skip("needs chromium on the PATH, or in CHROMIUM")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 390, "height": 800}, has_touch=True)
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
        page.problems = []
        page.on("pageerror", lambda error: page.problems.append(error))
        page.on("dialog", lambda dialog: page.problems.append(dialog))
        yield page
        browser.close()


def assert_sliders_agree_with_sample(page, logits, tolerance):
    for settings in [
        (1, 0, 1),
        (0, 0, 1),
        (0.7, 5, 1),
        (1.5, 0, 0.9),
        (2, 40, 0.3),
        (0.4, 200, 0.99),
    ]:
        values = dict(zip(("temperature", "top_k", "top_p"), settings, strict=True))
        for name, value in values.items():
            page.locator(f"#{name}").fill(str(value))
        options = SampleConfig(**values | {"top_k": values["top_k"] or None})
        expected = next_token_probabilities(logits.detach().numpy(), options)
        shown = shown_chances(page)
        assert shown == pytest.approx({token: expected[token] for token in shown}, abs=tolerance)
        assert next(iter(shown.values())) == pytest.approx(expected.max(), abs=tolerance)


def open_page(page, command, *words):
    assert command("explain", *words).code == 0
    page.goto(Path("explain.html").absolute().as_uri())


def assert_nothing_is_cut_off(page):
    clipped = """[...document.querySelectorAll('section, td, th, .token, .label')]
        .filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.outerHTML.slice(0, 99))"""
    assert page.evaluate(clipped) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def shown_chances(page):
    rows = page.eval_on_selector_all("#next tr", "rows => rows.map(r => ({...r.dataset}))")
    return {int(row["id"]): float(row["p"]) for row in rows}


def assert_predicts(page, lm, ids):
    logits = lm.model(torch.tensor([ids]))[0][0, -1].detach().numpy()
    expected, shown = next_token_probabilities(logits, lm.options()), shown_chances(page)
    assert shown == pytest.approx({token: expected[token] for token in shown}, abs=1e-4)


def test_the_page_shows_the_models_own_numbers(page, command):
    write("text.txt", prose())
    run = mingpt.train("tiny.yaml", ["data.tokenizer=bpe", "model.block_size=80", "name=<b>x"])
    assert command("explain", run, "--prompt", PROMPT, "-o", "page.html").code == 0
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(Path("page.html").absolute().as_uri())
    lm = mingpt.load(run)
    x = torch.tensor([lm.prompt_ids(PROMPT)])
    chips = page.locator("#tokens .token")
    assert chips.count() == x.shape[1] and page.locator("#title").inner_text() == "<b>x"
    assert "".join(chips.all_text_contents()).startswith("the␣안안안녕녕녕🙂🙂🙂🙂↵</script><img")

    chips.nth(4).click()
    page.keyboard.press("ArrowRight")
    expect(chips.nth(5)).to_be_focused()
    logits = lm.model(x)[0][0]
    assert f"loss of {-logits[4].log_softmax(-1)[x[0, 5]]:.3f}" in page.inner_text("#selection")
    for key in ("Tab", "ArrowDown", "ArrowRight"):
        page.keyboard.press(key)
    assert page.inner_text("#head-name").startswith("Layer 1, head 1")
    weights = page.eval_on_selector_all("[data-weight]", "all => all.map(e => +e.dataset.weight)")
    assert weights == pytest.approx(
        attention_weights(lm.model, x)[1][0, 1, 5, :6].tolist(), abs=1e-4
    )
    assert page.locator("#attended small").last.inner_text() == f"{weights[-1]:.1%}"
    top = lm.tokenizer.label(int(logits[5].argmax()))
    assert page.locator("#lens tr").last.locator(".label").first.text_content() == top
    assert_sliders_agree_with_sample(page, logits[5], 1e-4)
    assert page.problems == [] and len(requests) == 1
    command("explain", run, "--prompt", "a " * 200).refused("holds 80")


def test_the_slider_shows_each_step_and_agrees_with_it_after_going_back(page, command, trained):
    open_page(page, command, trained, "--prompt", "the king ")
    history = mingpt.history(trained)
    ids = history.opened.prompt_ids("the king ")
    page.focus("#step")
    page.keyboard.press("Home")
    samples = set()
    for step, lm in history.items():
        assert page.inner_text("#step + output") == str(step)
        assert f"mean loss {-lm.logprob('t', 'he king ') / 8:.3f}" in page.inner_text("#facts")
        weights = page.eval_on_selector_all("[data-weight]", "a => a.map(e => +e.dataset.weight)")
        expected = attention_weights(lm.model, torch.tensor([ids]))[0][0, 0, -1].tolist()
        assert weights == pytest.approx(expected, abs=1e-4)
        assert_predicts(page, lm, ids)
        assert page.text_content("#sample") == "…" + lm.generate("the king ", seed=0)
        samples.add(page.text_content("#sample"))
        page.keyboard.press("ArrowRight")
    assert len(samples) > 1 and "␣" in page.inner_text("#selection")
    assert f"validation {trained.summary()['val_loss']:.3f}" in page.inner_text("#step-losses")

    page.tap("#curves", position={"x": 40, "y": 40})
    assert page.inner_text("#step + output") == "0"
    page.fill("#temperature", "1.7")
    page.goto("about:blank")
    page.go_back()
    step = list(history)[int(page.input_value("#step"))]
    assert page.inner_text("#step + output") == str(step)
    assert page.inner_text("#temperature + output") == page.input_value("#temperature")
    assert_nothing_is_cut_off(page)
    assert page.problems == []


def test_an_ablated_page_also_shows_what_the_chances_were(page, command, trained):
    open_page(page, command, trained, "--prompt=the", "--ablate=0.mlp", "--ablate=1.1")
    lm = mingpt.load(trained)
    ids = lm.prompt_ids("the")
    with lm.ablate("0.mlp", "1.1"):
        assert_predicts(page, lm, ids)
    intact = (lm.model(torch.tensor([ids]))[0][0, -1] / 0.8).softmax(-1)
    expected = [f"was {intact[token]:.1%}" for token in shown_chances(page)]
    assert page.locator(".was").all_inner_texts() == expected
    assert page.get_attribute(".head.off", "aria-label") == "Layer 1, head 1"


@contextmanager
def live(page, *words):
    with spawn("explain", *words, "--live") as server:
        try:
            page.goto(server.stdout.readline())
            yield
        finally:
            server.send_signal(signal.SIGINT)
        assert server.wait(30) == 0 and "Traceback" not in server.stderr.read()


def answered(page):
    expect(page.locator("body")).to_have_attribute("aria-busy", "false", timeout=30_000)


def test_the_live_page(page, trained):
    history = mingpt.history(trained)
    lm = history.opened
    with live(page, trained):
        page.fill("#prompt", "")
        page.locator("#prompt").press_sequentially("the k")
        answered(page)
        ids = lm.prompt_ids("the k")
        assert_predicts(page, lm, ids)

        for act in ("tap", "click", "press"):
            ids.append(list(shown_chances(page))[1])
            getattr(page.locator("#next button").nth(1), act)(*["Enter"] * (act == "press"))
            answered(page)
        assert page.input_value("#prompt") == lm.tokenizer.decode(ids)
        expect(page.locator("#next button").first).to_be_focused()
        assert_predicts(page, lm, ids)

        page.tap("[aria-label='Layer 1, head 1']")
        page.keyboard.press("Tab")
        page.keyboard.press("Space")
        page.tap("summary")
        page.tap("[name='0.mlp']")
        page.fill("#step", "2")
        answered(page)
        with (earlier := history[list(history)[2]]).ablate("1.1", "0.mlp"):
            assert_predicts(page, earlier, ids)
        page.tap("#all-on")
        answered(page)
        assert_predicts(page, earlier, ids)
        assert not page.is_checked("#head-off")

        for text, problem in {"<é>": "no token", "a" * 17: "holds 16", "a" * 10**6: "long"}.items():
            page.fill("#prompt", text)
            expect(page.locator("#problem")).to_contain_text(problem)
        page.fill("#prompt", "a" * 16)
        expect(page.locator("#full")).to_be_visible()
        expect(page.locator("#problem")).to_be_empty()
        assert_nothing_is_cut_off(page)
    page.fill("#prompt", "to")
    expect(page.locator("#problem")).to_contain_text("still running")
    assert page.problems == []


@pytest.mark.hub
def test_gpt2_on_a_long_prompt(page, command):
    lm = mingpt.load("gpt2")
    ids = lm.tokenizer.encode("-" * 64 + " " + prose())[:189]
    open_page(page, command, "gpt2", "--prompt", lm.tokenizer.decode(ids))
    assert Path("explain.html").stat().st_size < 10e6
    assert page.locator(".head").count() == 144
    assert_sliders_agree_with_sample(page, lm.model(torch.tensor([ids]))[0][0, -1], 5e-4)

    # Each thumbnail shows its peak at full strength, on pixels that the screen really has.
    peaks = """all => all.map(c => c.width <= c.clientWidth
        && c.getContext('2d').getImageData(0, 0, c.width, 1).data.filter((_, i) => i % 4 == 3))
        .map(alphas => Math.max(...alphas))"""
    assert page.eval_on_selector_all(".head canvas", peaks) == [255] * 144

    page.evaluate("document.activeElement.blur(); scrollTo(0, 0)")
    for key, width in (("End", 1280), ("Home", 390)):
        page.set_viewport_size({"width": width, "height": 800})
        page.keyboard.press(key)
        expect(page.locator("#tokens [aria-selected=true]")).to_be_in_viewport(ratio=1)
        assert_nothing_is_cut_off(page)


def test_tensorboard_serves_the_curves_and_agrees_with_sweep(page, command):
    axes = ["model.n_layer=1,2", "trainer.inspect_interval=10", "--json"]
    ranked = command("sweep", "tiny.yaml", *axes).json()
    words = ["-m", "tensorboard.main", "--logdir=runs", "--port=0", "--host=127.0.0.1"]
    with subprocess.Popen([sys.executable, *words], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(m[0] for line in server.stderr if (m := re.search(r"http://127\S+/", line)))

            def get(path, body=None):
                request = Request(url + path, body and json.dumps(body).encode())
                request.add_header("Content-Type", "text/plain")
                return build_opener(ProxyHandler({})).open(request, timeout=30).read()

            for _ in range(100):
                if len(json.loads(get("data/plugin/scalars/tags"))) == 4:
                    break
                time.sleep(0.2)
            query = {"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 10}
            groups = json.loads(get("data/plugin/hparams/session_groups", query))["sessionGroups"]
            served = {
                group["hparams"]["model.n_layer"]: metric["value"]
                for group in groups
                for metric in group["metricValues"]
                if metric["name"]["tag"] == "loss/best_val"
            }
            expected = {row["config"]["model.n_layer"]: row["best_val_loss"] for row in ranked}
            assert served == pytest.approx(expected)
            vectors = get("data/plugin/projector/tensor?run=tiny/1&name=tokens:00020")
            assert (
                vectors
                == mingpt.load("runs/tiny/1/last.safetensors")
                .model.wte.weight.detach()
                .numpy()
                .tobytes()
            )

            assert b"[B,T,C]" in get("data/plugin/text/text?run=tiny/1&tag=shapes/text_summary")

            page.set_viewport_size({"width": 1280, "height": 800})
            page.goto(url + "#timeseries")
            expect(page.locator("scalar-card").first).to_contain_text("tiny/1/val", timeout=30_000)
        finally:
            server.terminate()
