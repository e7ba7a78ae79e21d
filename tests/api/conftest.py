import pytest

import ggrt
from ggrt.cli import run
from tests.tiny.builder import TinyModel


@pytest.fixture(scope="module")
def model():
    with ggrt.Model(TinyModel().path, gpu_layers=0, threads=2) as model:
        yield model


@pytest.fixture
def session(model):
    with ggrt.Session(model) as session:
        yield session


@pytest.fixture
def command(capfd):
    """The stdout of a command on the same model."""

    def call(name, *arguments):
        assert run([name, "-m", str(TinyModel().path), "-dev", "none", *map(str, arguments)]) == 0
        return capfd.readouterr().out

    return call
