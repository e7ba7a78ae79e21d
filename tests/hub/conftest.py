import threading
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from ggrt.hub import failures
from tests.hub.server import Hub, point_at


@pytest.fixture
def serve():
    def start():
        servers.append(Hub())
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return servers[-1]

    servers = []
    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def waits(monkeypatch):
    """The seconds that ggrt would have slept."""
    slept = []
    monkeypatch.setattr(failures, "time", SimpleNamespace(sleep=slept.append, time=time.time))
    return slept


@pytest.fixture
def hub(serve, waits, tmp_path, monkeypatch):
    server = serve()
    point_at(monkeypatch, server.server_port)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("GGRT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama-cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()  # a client reads its proxies once
    yield server
    huggingface_hub.close_session()
