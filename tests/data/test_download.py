import hashlib
import os
import socket
import threading
import time
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from importlib.util import find_spec

import huggingface_hub.constants
import pytest
from conftest import write

from mingpt.data.download import PinnedFile, fetch, model_file
from mingpt.errors import UserError

CONTENT = b"emma\nolivia\n"


class Handler(SimpleHTTPRequestHandler):
    """Serves a folder, with the hub's headers. While a file `drop` exists, it sends no content."""

    def end_headers(self):
        self.send_header("ETag", hashlib.sha256(self.path.encode()).hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        super().end_headers()

    def copyfile(self, source, destination):
        if not os.path.exists("drop"):
            super().copyfile(source, destination)


@pytest.fixture
def server(project, monkeypatch):
    monkeypatch.delenv("MINGPT_DATA_DIR", raising=False)
    monkeypatch.setenv("MINGPT_CACHE_DIR", str(project / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write("served/list.txt", CONTENT)
    handler = partial(Handler, directory=project / "served")
    with HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture
def hub(server, project, monkeypatch):
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{filename}",
        "HF_HUB_CACHE": str(project / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the pause between its tries
    huggingface_hub.close_session()  # a session reads the proxy settings only once
    yield
    huggingface_hub.close_session()


def use_proxy(monkeypatch, url):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("all_proxy", url)


def pinned(port):
    url = f"http://127.0.0.1:{port}/list.txt"
    return PinnedFile("list.txt", url, hashlib.sha256(CONTENT).hexdigest())


def test_downloads_once(server, project):
    path = fetch(pinned(server.server_port))
    assert path.read_bytes() == CONTENT and path.is_relative_to(project / "cache")
    os.remove("served/list.txt")
    assert fetch(pinned(server.server_port)) == path


def test_a_wrong_download_is_not_kept(server, project):
    write("served/list.txt", "<html>Sign in</html>")
    with pytest.raises(UserError, match="sha256"):
        fetch(pinned(server.server_port))
    assert not list(project.glob("cache/datasets/*"))


def test_a_read_only_data_folder_is_read_and_left_alone(server, project, monkeypatch):
    (project / "data").mkdir()
    monkeypatch.setenv("MINGPT_DATA_DIR", "data")
    with monkeypatch.context() as patch:  # root may write anywhere, whatever the mode
        patch.setattr(os, "access", lambda path, mode: "cache" in str(path))
        assert fetch(pinned(server.server_port)).is_relative_to(project / "cache")
    write("data/list.txt", "edited")
    with pytest.raises(UserError, match="not the published file"):
        fetch(pinned(server.server_port))
    assert (project / "data/list.txt").read_bytes() == b"edited"


def test_no_network_says_which_file_to_put_where(server, project):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        file = pinned(silent.getsockname()[1])
        with pytest.raises(UserError) as error:
            fetch(file)
    assert file.url in str(error.value)
    assert str(project / "cache/datasets/list.txt") in str(error.value)


def test_a_dataset_that_drops_is_named_and_not_kept(server, project):
    write("drop", "")
    with pytest.raises(UserError, match="the connection dropped"):
        fetch(pinned(server.server_port))
    assert not list(project.glob("cache/datasets/*"))


def test_a_model_file_that_keeps_dropping_is_not_taken_for_a_missing_one(hub):
    write("drop", "")
    with pytest.raises(UserError, match="list.txt of some/model .the connection dropped"):
        model_file("some/model", "list.txt", "other.txt")
    os.remove("drop")
    assert model_file("some/model", "other.txt") is None
    assert model_file("some/model", "other.txt", "list.txt").read_bytes() == CONTENT


def test_a_socks_proxy_names_the_package_that_it_needs(server, hub, monkeypatch):
    if find_spec("socks") or find_spec("socksio"):
        pytest.skip("needs a Python without SOCKS support")
    use_proxy(monkeypatch, f"socks5://127.0.0.1:{server.server_port}")
    with pytest.raises(UserError, match="pip install pysocks"):
        fetch(pinned(server.server_port))
    with pytest.raises(UserError, match="pip install socksio"):
        model_file("some/model", "list.txt")


def test_a_malformed_proxy_is_not_blamed_on_the_file_nor_shown(server, monkeypatch):
    use_proxy(monkeypatch, "http://me:secret@127.0.0.1:port")
    with pytest.raises(UserError, match="InvalidURL") as error:
        fetch(pinned(server.server_port))
    assert "secret" not in str(error.value)
