"""The explain page and TensorBoard, in headless Chromium."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
from conftest import prose, write
from playwright.sync_api import expect, sync_playwright

import mingpt
from mingpt.config import SampleConfig
from mingpt.inspection.probes import attention_weights
from mingpt.sampling import next_token_probabilities

pytestmark = pytest.mark.slow
PROMPT = "the 안녕🙂\n</script><img src=x onerror=alert(1)> /* data */"


@pytest.fixture
def page():
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not chromium:
        pytest.skip("needs chromium on the PATH, or in CHROMIUM")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page()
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
        rows = page.eval_on_selector_all("#next tr", "rows => rows.map(r => ({...r.dataset}))")
        shown = [float(row["p"]) for row in rows]
        assert shown == pytest.approx([expected[int(row["id"])] for row in rows], abs=tolerance)
        assert shown[0] == pytest.approx(expected.max(), abs=tolerance)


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
    assert "".join(chips.all_text_contents()).startswith("the 안안안녕녕녕🙂🙂🙂🙂↵</script><img")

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
    top = lm.tokenizer.label(int(logits[5].argmax()))
    assert page.locator("#lens tr").last.locator("td").first.text_content() == top
    assert_sliders_agree_with_sample(page, logits[5], 1e-4)
    assert page.problems == [] and len(requests) == 1
    command("explain", run, "--prompt", "a " * 200).refused("holds 80")


@pytest.mark.hub
def test_gpt2_on_64_tokens(page, command):
    lm = mingpt.load("gpt2")
    ids = lm.tokenizer.encode(prose())[:64]
    command("explain", "gpt2", "--prompt", lm.tokenizer.decode(ids))
    assert Path("explain.html").stat().st_size < 10e6
    page.goto(Path("explain.html").absolute().as_uri())
    assert page.locator(".head").count() == 144
    assert_sliders_agree_with_sample(page, lm.model(torch.tensor([ids]))[0][0, -1], 5e-4)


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

            page.goto(url + "#timeseries")
            expect(page.locator("scalar-card").first).to_contain_text("tiny/1/val", timeout=30_000)
        finally:
            server.terminate()
