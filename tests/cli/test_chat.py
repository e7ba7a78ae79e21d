"""A chat's commands, colours and line editor."""

import json
import re
import sys

import pytest

from ggrt.chat.named_templates import FORMATS
from ggrt.chat.template import ChatTemplate, Message
from ggrt.cli.actions.slash_commands import COMMANDS
from tests import scripted
from tests.cli.process import Screen, Terminal, oracle
from tests.tiny.builder import TinyModel

TINY = TinyModel()
CHAT = ["chat", "-m", TINY.path, "-n", 3, "-t", 1]
GREEDY = [*CHAT, "--temp", 0]
THINKING = "{{ messages[-1].content }}{{ '<think>' if enable_thinking }}"


def messages(path):
    return [(each["role"], each["content"]) for each in json.loads(path.read_text("utf-8"))["messages"]]


@pytest.fixture
def chat(ggrt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *lines, flags=GREEDY: ggrt(*flags, stdin="\n".join(lines).encode())


@pytest.mark.parametrize("name", FORMATS)
def test_a_named_template_is_llama_cpps(name):
    flags = ["-m", TINY.path, "--chat-template", name, "-cnv", "-n", 1, "-t", 1, "--no-log-prefix"]
    _, log = oracle("llama-completion", *flags)
    roles = "system", "user", "assistant", "user"
    texts = "You are a helpful assistant", "Hello", "Hi there", "How are you?"
    with ChatTemplate(scripted.metadata(), name) as template:
        parts = template.render(list(map(Message, roles, texts)), scripted.tokenizer())
    assert f"chat template example:\n{''.join(text for text, _ in parts)}\n\nsystem_info" in log


def test_a_template_file_replaces_the_models(chat, tmp_path):
    (tmp_path / "own.jinja").write_text("{{ messages[-1].content }}")
    plain = chat(flags=["main", *GREEDY[1:], "-no-cnv", "-p", "one", "--no-display-prompt"]).out
    assert chat("one", flags=[*GREEDY, "--chat-template-file", "own.jinja"]).out + "\n" == plain
    assert "the given chat template failed" in chat(flags=[*GREEDY, "--chat-template", "{% if %}"]).refusal(1)


def test_undo_clear_and_system_give_the_replies_of_a_chat_that_went_that_way(chat):
    one, two, three = chat("one", "two").out, chat("two").out, chat("one", "three").out
    assert chat("one", "two", "/undo", "three").out == one + three.removeprefix(chat("one").out)
    assert chat("one", "two", "/clear", "two").out == one + two
    assert chat("/system Be brief", "two").out == chat("two", flags=[*GREEDY, "-sys", "Be brief"]).out != two


def test_a_reply_can_be_written_again(chat, tmp_path):
    result = chat("one", "/save first", "/regen", "/save second", flags=[*CHAT, "-s", 1])
    (_, (_, first)), (_, (_, second)) = messages(tmp_path / "first"), messages(tmp_path / "second")
    assert result.out == f"{first}\n{second}\n" and first != second


def test_a_saved_chat_goes_on_in_another_run(chat):
    first = chat("/system Be brief", "one", "/save 'my chat.json'").out
    assert first + chat("/load my chat.json", "two").out == chat("/system Be brief", "one", "two").out


def test_a_file_is_read_into_the_next_message_and_a_space_sends_a_command_as_text(chat, tmp_path):
    (tmp_path / "notes").write_text("a\r\nb\r\n", "utf-16")
    chat("/read notes", "one\\", "two", " /help", "/usr/bin/ is where?", "http://a/", "/save out")
    sent = [text for role, text in messages(tmp_path / "out") if role == "user"]
    assert sent == ["File: notes\n```\na\nb\n```\n\none\ntwo", "/help", "/usr/bin/ is where?", "http://a/"]


def test_help_and_stats_stay_off_stdout(chat):
    result = chat("one", "/help", "/stats", "/exit", "never read")
    assert result.out == chat("one").out
    assert all(name in result.err for name in COMMANDS)
    assert re.search(r"context: \d+ of 256 tokens.*\nhistory: 1 turn, 0 dropped", result.err)


@pytest.mark.parametrize("line", ["/nope", "/undo", "/regen", "/save", "/load none", "/read .", "/clear all"])
def test_a_chat_survives_a_bad_command(chat, line):
    result = chat(line, "one")
    assert (result.status, result.raw, result.err.count("error: ")) == (1, chat("one").raw, 1)


def test_reasoning_is_dimmed_and_probabilities_are_coloured_only_when_asked(chat):
    def styles(*flags):
        text = chat("one", flags=[*GREEDY, "--chat-template", THINKING, *flags]).out
        return set(re.findall(r"\x1b\[([\d;]+)m", text)) - {"0"}

    assert styles("-rea", "on", "--show-probs") == styles("-rea", "off", "--color") == set()
    assert styles("-rea", "on", "--color") == {"2"}
    assert styles("-rea", "on", "--color", "--reasoning-format", "none") == set()
    assert set() < styles("-rea", "off", "--color", "--show-probs") <= {"31", "32", "33", "35", "36"}


def test_the_template_gets_its_variables_and_reasoning_its_budget(chat):
    flags = [*GREEDY, "--chat-template", "{{ messages[-1].content }}{{ more }}{{ reasoning_effort }}"]
    given = ["--chat-template-kwargs", '{"more": " two"}', "--reasoning-effort", "low"]
    assert chat("one", flags=flags + given).out == chat("one twolow", flags=flags).out
    flags = [*GREEDY, "-n", 30, "--chat-template", THINKING + "{# </think> #}"]
    assert "</think>" not in chat("one", flags=flags).out
    assert chat("one", "two", flags=[*flags, "--reasoning-budget", 2]).out.count("</think>") == 2


# The command line, with a model that stops in the middle of its reply until a line has been typed.
RECITING = """
import select, sys
from ggrt.chat.conversation import Conversation
from ggrt.cli import run
from ggrt.generate.stops import Piece

def recite(*_):
    yield Piece("Some **bold** words, " + "and more " * 7 + "waiting")
    select.select([sys.stdin], [], [])
    yield Piece(" over")

Conversation._reply_pieces = recite
sys.exit(run(sys.argv[1:]))
"""


@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        ([], ["Some bold words, " + "and more " * 4 + "and", "more and more and more waiting over"]),
        (
            ["--plain"],
            ["Some **bold** words, " + "and more " * 4 + "and", " more and more and more waiting over"],
        ),
    ],
)
def test_a_terminal_shows_markdown_and_not_the_keys_that_are_typed_meanwhile(flags, rows):
    with Screen(*GREEDY, *flags, program=[sys.executable, "-c", RECITING], COLUMNS="60") as screen:
        screen.wait_for_editor()
        screen.type("one\r")
        screen.read_until("waiting")
        screen.type("/stats\r")
        screen.read_until("history: 1 turn")
        lines = screen.lines()
        assert lines[lines.index("> one") + 1 :][:4] == [*rows, "", "> /stats"]


def test_the_editor_has_history_pasting_and_wide_characters(tmp_path):
    left, up, backspace = "\x1b[D", "\x1b[A", "\x7f"
    with Screen(*GREEDY) as screen:
        screen.wait_for_editor()
        screen.send(f"白日依x尽😀{left * 2}{backspace}山")
        assert "> 白日依山尽😀" in screen.lines()
        screen.send(f"{up}!")
        screen.send("\x1b[200~/help\rpasted\x1b[201~")
        screen.type("never sent\x03")
        screen.wait_for_editor()
        screen.send("one\\\rtwo\x1b\rthree")
        screen.send(f"/sav\t {tmp_path}/out")
        screen.type("\x04")
        screen.read_until(" eval time")
        assert screen.process.wait(60) == 0
    sent = [text for role, text in messages(tmp_path / "out") if role == "user"]
    assert sent == ["白日依山尽😀", "白日依山尽😀!", "/help\npasted", "one\ntwo\nthree"]


@pytest.mark.parametrize("flags", ["chat", "chat --simple-io", "main -no-cnv -if"])
def test_ctrl_c_that_is_held_down_never_ends_the_program(flags):
    with Screen(*flags.split(), "-m", TINY.path, "-t", 1, "-n", 50) as screen:
        screen.read_until(r"\n> " if "--simple-io" in flags else screen.EDITING)
        for _ in range(8):
            screen.type("one\r")
            for _ in range(100):
                screen.type("\x03")
                screen.listen(0.0005)
        screen.read_until("Ctrl-D exits")
        screen.listen(0.2)
        assert screen.process.poll() is None
    assert b"Traceback" not in screen.transcript


# Like a signal that comes just before a read, `interrupt_main` wakes no system call.
UNHEARD = """
import _thread, threading, time
from ggrt.cli.terminal.keyboard import Endings, Keyboard

def press():
    while True:
        time.sleep(0.1)
        _thread.interrupt_main()

with Keyboard(Endings(False, False), simple=True, coloured=False) as keyboard:
    threading.Thread(target=press, daemon=True).start()
    keyboard.read("> ")
"""


def test_ctrl_c_just_before_a_plain_read_is_not_slept_through():
    with Terminal(program=[sys.executable, "-c", UNHEARD]) as terminal:
        assert terminal.read_until(r"Ctrl-D exits\.\s+> ").startswith("> ")


@pytest.mark.parametrize(("no_color", "colour"), [("", "green"), ("1", "default")])
def test_no_color_is_respected(no_color, colour):
    with Screen(*GREEDY, NO_COLOR=no_color) as screen:
        screen.wait_for_editor()
        screen.send("one")
        assert screen.picture().buffer[screen.lines().index("> one")][2].fg == colour
