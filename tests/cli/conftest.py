import io
import os
import sys
from typing import NamedTuple

import pytest

from ggrt.chat import template
from ggrt.cli import run


class Result(NamedTuple):
    status: int
    raw: bytes
    err: str

    @property
    def out(self):
        assert self.status == 0, self.err
        return self.raw.decode()

    def refusal(self, status):
        """The one line that a failure ends with."""
        assert (self.status, self.raw) == (status, b""), self.err
        assert self.err.count("error: ") == 1
        last = self.err.splitlines()[-1]
        assert last.startswith("error: ")
        return last


@pytest.fixture
def ggrt(capfdbinary, monkeypatch):
    """Run a command line in this process, which spares each test the start-up."""
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", os.environ.get("OPENBLAS_NUM_THREADS", "1"))

    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        status = run([str(argument) for argument in arguments])
        out, err = capfdbinary.readouterr()
        return Result(status, out, err.decode())

    return call


@pytest.fixture(scope="module")
def one_renderer():
    """Let a module's chats share the process that renders templates. Starting it is most of a tiny chat."""
    with pytest.MonkeyPatch.context() as patch, template._start_renderer() as renderer:
        patch.setattr(template, "_start_renderer", lambda: renderer)
        patch.setattr(template.ChatTemplate, "close", lambda _: None)
        yield
        renderer.kill()
