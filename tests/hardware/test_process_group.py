"""How ranks meet and part, with threads for ranks and no network."""

import atexit
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import MagicMock

import psutil
import pytest
import torch
from torch import distributed

from mingpt.errors import RunFailed
from mingpt.hardware import process_group
from mingpt.hardware.ranks import Ranks

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs torch's HashStore")


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "master", "MASTER_PORT": "1"})
    store = distributed.HashStore()
    store.set_timeout(timedelta(seconds=20))
    return store


def test_each_attempt_has_its_own_number_whenever_the_last_one_died(store):
    def start(*ranks):
        with ThreadPoolExecutor(3) as pool:
            return set(pool.map(lambda rank: process_group.agree_on_attempt(store, rank, 3), ranks))

    assert start(0, 1, 2) == {1}
    assert start(2, 1, 0) == {2}
    store.set_timeout(timedelta(milliseconds=20))
    with pytest.raises(RunFailed, match="1 of 3 ranks"):
        start(0)
    with pytest.raises(RuntimeError, match="timeout"):
        start(1)
    store.set_timeout(timedelta(seconds=20))
    assert start(2, 1, 0) == {4}


@pytest.mark.parametrize(
    "own_name, master_here, master_there, chosen, expected",
    [
        ("127.0.1.1", "192.0.2.1", "", None, "eth1"),
        ("127.0.1.1", "127.0.1.1", "192.0.2.1", None, "eth1"),  # this machine is the master
        ("127.0.1.1", "192.0.2.1", "", "ib0", "ib0"),
        ("192.0.2.2", "192.0.2.1", "", None, None),  # gloo's own choice works
        ("127.0.1.1", "127.0.0.1", "", None, None),  # both agents are on one machine
    ],
)
def test_gloo_listens_where_other_machines_reach_it(
    store, monkeypatch, own_name, master_here, master_there, chosen, expected
):
    interfaces = {"lo": "127.0.0.1", "eth1": "192.0.2.2", "docker0": "198.51.100.1"}
    listed = {name: [SimpleNamespace(address=address)] for name, address in interfaces.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: listed)
    hosts = {socket.gethostname(): own_name, "master": master_here}
    monkeypatch.setattr(socket, "gethostbyname", hosts.get)
    monkeypatch.setattr(socket, "socket", MagicMock())
    probe = socket.socket().__enter__()
    probe.getsockname.return_value = ("192.0.2.2", 0)
    if chosen:
        os.environ["GLOO_SOCKET_IFNAME"] = chosen
    store.set("master for 1", master_there)

    process_group.choose_interface(store, 0, 2)
    assert os.environ.get("GLOO_SOCKET_IFNAME") == expected
    if expected == "eth1":
        probe.connect.assert_called_once_with(("192.0.2.1", 1))


def test_a_cuda_rank_takes_its_card_and_leaves_nccl_no_exit_handler(store, monkeypatch):
    spy = MagicMock()
    monkeypatch.setattr(atexit, "register", spy.register)
    monkeypatch.setattr(torch.cuda, "set_device", spy.set_device)
    monkeypatch.setattr(distributed, "init_process_group", spy.init_process_group)
    monkeypatch.setattr(distributed, "new_group", spy.new_group)
    monkeypatch.setitem(distributed.rendezvous.__globals__, "TCPStore", lambda **_: store)
    os.environ.update(RANK="1", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    store.set("answer 1", "1")

    Ranks(torch.device("cuda:1"))
    process_group.disconnect()
    assert "nccl" in spy.init_process_group.call_args.args[0]
    spy.register.assert_not_called()
    spy.set_device.assert_called_once_with(torch.device("cuda:1"))


def test_the_command_destroys_the_group_only_after_success(command, monkeypatch):
    destroy = MagicMock()
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr(distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(distributed, "destroy_process_group", destroy)
    assert command("train", "missing.yaml").code == 2 and not destroy.called
    assert command("runs").code == 0 and destroy.called
