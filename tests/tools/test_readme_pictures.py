import re
from xml.etree import ElementTree

import pytest

from tests.tiny.builder import TinyModel
from tools import readme_pictures


def texts(svg):
    return [each.text for each in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_the_plot_has_the_manuals_figures(tmp_path):
    """If this fails, run `python tools/readme_pictures.py speed`."""
    readme_pictures.plot_speeds(tmp_path / "speed.svg")
    fresh, shown = (
        [text for text in texts((folder / "speed.svg").read_bytes()) if not text.isdigit()]
        for folder in (tmp_path, readme_pictures.DOCS / "pictures")
    )
    assert fresh == shown and sum(bool(re.fullmatch(r"\d+\.\dx", text)) for text in shown) == 8


def test_the_picture_of_a_chat_is_of_what_the_program_printed(monkeypatch):
    pytest.importorskip("termios")
    monkeypatch.setattr(readme_pictures, "FLAGS", f"{readme_pictures.FLAGS} -n 1 -t 1")
    monkeypatch.setattr(readme_pictures, "TYPED", ["/read shop"])
    shown = texts(readme_pictures.drawn(readme_pictures.captured_chat(TinyModel().path)))
    assert "Left out (hidden): shop/.env" in [text.replace("\xa0", " ") for text in shown]
