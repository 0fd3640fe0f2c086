"""The server of `explain --live`, over real sockets."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest

import mingpt
from mingpt.inspection.page.explainer import Explainer
from mingpt.inspection.page.server import serve


@pytest.fixture(scope="module")
def server(trained):
    with serve(Explainer(mingpt.history(trained)), None, [], port=0) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def request(server, path="/read", body=None, **headers):
    connection = HTTPConnection("127.0.0.1", server.port, timeout=30)
    body = json.dumps(body) if isinstance(body, dict) else body
    headers = {"Content-Type": "application/json"} | headers
    connection.request("GET" if body is None else "POST", path, body, headers)
    response = connection.getresponse()
    return response.status, response.read().decode()


def test_it_answers_with_the_models_own_numbers(server, trained):
    def loss(off):
        question = {"prompt": "the k", "off": off, "step": 0}
        return sum(json.loads(request(server, body=question)[1])["losses"])

    lm, ablations = mingpt.history(trained)[0], [[], ["0.mlp"], ["0.attn", "1.0"]] * 4
    with ThreadPoolExecutor(4) as pool:
        losses = list(pool.map(loss, ablations))
    for off, served in zip(ablations, losses, strict=True):
        with lm.ablate(*off):
            assert served == pytest.approx(-lm.logprob("t", "he k"), abs=1e-4)


def test_only_this_machines_own_page_is_answered(server):
    own, question = f"localhost:{server.port}", {"prompt": "the"}
    assert server.socket.getsockname()[0] == "127.0.0.1"
    assert request(server, "/")[0] == 200
    assert request(server, body=question, Host=own, Origin=f"http://{own}")[0] == 200
    for host in (
        "other.example",
        f"localhost.other.example:{server.port}",
        "127.0.0.1.example",
        "",
    ):
        assert request(server, "/", Host=host)[0] == 400
        assert request(server, body=question, Host=host, Origin=f"http://{host}")[0] == 400
    for origin in ("http://other.example", "null", "http://127.0.0.1:1"):
        assert request(server, "/", Origin=origin)[0] == 403
        assert request(server, body=question, Origin=origin)[0] == 403
    assert request(server, body=question, **{"Content-Type": "text/plain"})[0] == 415


@pytest.mark.parametrize("path", ["/tiny.yaml", "/../tiny.yaml", "/page.css", "/console"])
def test_it_serves_no_files(server, path):
    assert request(server, path)[0] == 404


@pytest.mark.parametrize(
    "body, message",
    [
        ({"prompt": "a" * 17}, "holds 16"),
        ({"prompt": "a" * 100_000}, "holds 16"),
        ({"ids": [1] * 17}, "holds 16"),
        ({"prompt": "é"}, "no token"),
        ({"ids": [999]}, "no token 999"),
        ({"ids": [-1]}, "cannot be read"),
        ({"off": ["9.9"]}, "Cannot ablate"),
        ({"step": 1}, "no weights from step 1"),
        ('{"prompt": "\\ud800"}', "cannot be read"),
        ("[" * 5000, "cannot be read"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_questions_get_a_message(server, body, message):
    status, answer = request(server, body=body)
    assert status == 400 and message in json.loads(answer)["error"]


def test_a_huge_request_is_refused_unread(server):
    assert request(server, body="{}", **{"Content-Length": str(10**9)})[0] == 413


def test_a_port_that_is_taken_is_named(trained, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = command("explain", trained, "--live", "--port", taken.getsockname()[1])
    assert result.code and "in use" in result.err
