"""`/read`, and what it finds in folders."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from ggrt.chat.attachments import fenced, without_files
from ggrt.chat.saved import parse_chat
from ggrt.datasets import folders
from ggrt.datasets.folders import Search
from ggrt.errors import InputError
from tests.tiny.builder import TinyModel

CHAT = ["chat", "-m", TinyModel().path, "-n", 1, "-t", 1, "--temp", 0]


def make(*names, text="x"):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode())


def found(pattern, search=None):
    return [path.as_posix() for path, _ in (search or Search()).texts(Path(pattern))]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def chat(ggrt, one_renderer):
    def run(lines, *flags):
        """Return the messages that were sent, and stderr."""
        result = ggrt(*CHAT, *flags, stdin=f"{lines};/save .out".replace(";", "\n").encode())
        turns = parse_chat(Path(".out").read_text("utf-8"), "").turns
        Path(".out").unlink()
        return [turn.question for turn in turns], result.err

    return run


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (".", "[x].md a.md b.py src/c.py src/deep/d.py"),
        ("*.py", "b.py"),
        ("**/*.py", "b.py src/c.py src/deep/d.py"),
        ("src/*", "src/c.py src/deep/d.py"),
        ("*/*.py", "src/c.py"),
        ("s?c/**", "src/c.py src/deep/d.py"),
        ("none/*", ""),
    ],
)
def test_globs(pattern, expected):
    make("a.md", "[x].md", "b.py", "src/c.py", "src/deep/d.py")
    assert found(pattern) == expected.split()


def test_what_nobody_would_send_is_left_out_and_told():
    make("a.py", "secrets.py", ".env", ".git/HEAD", "node_modules/x.js", "env/pyvenv.cfg")
    make("prod.env", "tls.key", "id_rsa", "client_secret.json")
    make("a.png", text="\x89PNG\r\n\0\0")
    make("deploy", text="-----BEGIN OPENSSH PRIVATE KEY-----")
    Path("link").symlink_to(".env")
    os.mkfifo("pipe")
    assert found(".", search := Search()) == ["a.py", "secrets.py"]
    assert {reason: " ".join(map(str, paths)) for reason, paths in search.left_out.items()} == {
        "hidden": ".env .git",
        "not readable as text": "a.png",
        "may hold secrets": "client_secret.json deploy id_rsa prod.env tls.key",
        "installed packages": "env node_modules",
        "links and devices": "link pipe",
    }


@pytest.mark.skipif(not shutil.which("git"), reason="Git gives the right answer")
@pytest.mark.parametrize("folder", [".", "src"])
def test_the_ignored_files_are_gits(folder):
    subprocess.run(["git", "init", "-q"], check=True)
    make(".gitignore", text="*.log\r\n/top\nbuild/\nbad\\\nsrc/gen/**\n")
    make("src/.gitignore", text="!keep.log\n/own\n")
    make(".git/info/exclude", text="mine\n")
    make(
        *(f"{place}/{name}" for place in (".", "src") for name in ("a.log", "keep.log", "top", "own", "mine"))
    )
    make("build/a", "src/build/a", "src/gen/a", "src/more/build")
    listing = ["git", "-c", "core.excludesFile=", "ls-files", "--others", "--exclude-standard", folder]
    expected = subprocess.run(listing, capture_output=True, text=True, check=True).stdout.split()
    assert found(folder) == [name for name in expected if ".git" not in name]
    assert found("build") == ["build/a"]  # it was named


def test_a_huge_tree_is_refused(monkeypatch):
    monkeypatch.setattr(folders, "MAX_ENTRIES", 2)
    make("a", "b", "c")
    with pytest.raises(InputError, match="over 2 files"):
        found("**/*.none")


def test_a_message_comes_apart_whatever_its_files_hold():
    files = {name: fenced(name, text) for name, text in [("a", fenced("b", "x") * 2), ("c d", "")]}
    assert without_files("".join(files.values()) + "Why?\n```\n\n") == ("Why?\n```\n\n", files)


def test_the_model_gets_each_name_and_the_user_the_cost(chat):
    make("d/a", "d/.env", "my b")
    sent, err = chat("/stats;/read d 'my b' d/.env;/stats;q")
    assert sent == [fenced("d/a", "x") + fenced("my b", "x") + fenced("d/.env", "x") + "q"]
    before, after = map(int, re.findall(r"context: (\d+) of", err))
    told = int(re.search(r"3 files will go before your next message: (\d+) tokens", err)[1])
    assert abs(told - (after - before)) <= 3  # this tokenizer starts each text with a space
    assert "Left out (hidden): d/.env" in err


A, B = fenced("a", "x"), fenced("b", "x")


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("/read a;q;/undo;r", [A + "r"]),
        ("/read a;q;/undo;/read ./a;r;s", [A + "r", "s"]),
        ("/read a;q;/undo;/undo;r", ["r"]),
        ("q;/read a;/read b;/undo;r", ["q", A + "r"]),
        ("/read a;q;/regen", [A + "q"]),
        pytest.param(f"/read a;{'q ' * 300};r", [A + "r"], id="a message that is too long"),
        pytest.param(f"/read a;/read {'b' * 300};q", [A + "q"], id="a name that is too long"),
        ("/read a;/read b none;/read b large;q", [A + "q"]),
        ('"""/read a;\\;""";"""a""" b', ["/read a\n\\", '"""a""" b']),
    ],
)
def test_no_file_is_lost_or_repeated(chat, lines, expected):
    make("a", "b")
    make("large", text="q " * 300)
    assert chat(lines)[0] == expected


def test_an_empty_name_is_not_the_working_folder(chat):
    make("a")
    sent, said = chat('/read "";q')
    assert sent == ["q"] and "a name is empty" in said
