"""Each test has a folder of its own, on the CPU and without the network."""

import contextlib
import os
from unittest import mock

import pytest

from serving import ALONE, Server
from support import make_base


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": tmp_path / "hub",
    }.items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture
def base(folder):
    make_base()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with contextlib.chdir(folder), mock.patch.dict(os.environ, ALONE):
        make_base()
    with Server(folder) as own:
        yield own
