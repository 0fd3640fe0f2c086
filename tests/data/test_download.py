import hashlib
import os
import socket
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from conftest import write

from mingpt.data.download import PinnedFile, fetch
from mingpt.errors import UserError

CONTENT = b"emma\nolivia\n"


@pytest.fixture
def server(project, monkeypatch):
    monkeypatch.delenv("MINGPT_DATA_DIR", raising=False)
    monkeypatch.setenv("MINGPT_CACHE_DIR", str(project / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write("served/list.txt", CONTENT)
    handler = partial(SimpleHTTPRequestHandler, directory=project / "served")
    with HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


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
