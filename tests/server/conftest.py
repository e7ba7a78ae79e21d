import pytest

from tests.server.serving import TEMPLATE, serving


@pytest.fixture(scope="module")
def server():
    with serving("--chat-template", TEMPLATE, "--alias", "tiny,small", "-np", 4) as started:
        yield started
