"""Named chats, /set and /model."""

import json
import re
import signal
import sys
from pathlib import Path

import pytest

from ggrt.chat import kept
from ggrt.chat.saved import parse_chat
from ggrt.cli.actions import speaker
from ggrt.errors import OutOfMemoryError
from ggrt.formats.prompt_cache import PromptCacheFile
from ggrt.generate.text import stream_text
from ggrt.runtime.header import Header
from ggrt.storage import Output, WriteError
from tests.cli.process import Screen
from tests.tiny.builder import TinyModel

TINY, OTHER = TinyModel(), TinyModel(seed=1)
FLAGS = ["-n", 3, "-t", 1, "--temp", 0]
MODEL = ["-m", TINY.path]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GGRT_DATA", str(tmp_path / "data"))
    return tmp_path / "data" / "chats"


@pytest.fixture
def chat(ggrt, one_renderer):
    return lambda lines, *flags: ggrt("chat", *FLAGS, *flags, stdin=lines.replace(";", "\n").encode())


def asked(name):
    return [turn.question for turn in kept.read_kept(name).chat.turns]


def tokens_run(result):
    return len(re.findall(r"(?m)^ *\d+ -> ", result.err))


def test_nothing_is_stored_by_default(chat, folder):
    assert chat("one;/clear;two", *MODEL).out and not folder.parent.exists()


@pytest.mark.parametrize("context", [256, 96], ids=["whole", "with dropped turns"])
def test_a_resumed_chat_says_the_same_and_runs_nothing_again(chat, context):
    flags, start = ["-c", context, "--verbose-prompt"], "/system Be;/set repeat-penalty 2;one;two;three"
    whole = chat(f"{start};four", *MODEL, *flags)
    before, after = chat(start, *MODEL, *flags, "--session", "a"), chat("four", *flags, "--session", "a")
    assert before.out + after.out == whole.out and ("dropped" in before.err) == (context == 96)
    assert tokens_run(before) + tokens_run(after) == tokens_run(whole)


@pytest.mark.parametrize("trouble", ["damaged", "deleted", "another model", "another type"])
def test_a_cache_that_does_not_fit_costs_only_time(chat, folder, trouble):
    chat("one;/save saved", *MODEL, "--session", "a")
    if trouble == "damaged":
        (folder / "a.cache").write_bytes(b"junk")
    if trouble == "deleted":
        (folder / "a.cache").unlink()
    flags = {"another model": ["-m", OTHER.path], "another type": [*MODEL, "-ctk", "f32"]}.get(trouble, MODEL)
    assert chat("two", *flags, "--session", "a").out == chat("/load saved;two", *flags).out
    assert re.search("prompt cache: [1-9]", chat("", *flags, "--session", "a").err)


def test_the_command_line_overrides_what_a_chat_remembers(chat):
    chat("/set temp 2;/set top-k 7;/system Old;one", *MODEL, "--session", "a")
    shown = chat("/show", "--session", "a", "-sys", "New").err
    assert re.search(r"settings: .*temp 0.0, top-k 7,.*\nsystem: New\nkept: as a", shown)


def test_a_preset_overrides_what_a_chat_remembers_and_other_defaults_do_not(chat, tmp_path, monkeypatch):
    chat("/set top-k 7;one", *MODEL, "--session", "a")
    keys = f"model = '{OTHER.path}'\ntop-k = 9\n"
    (tmp_path / "config.toml").write_text(f"{keys}[presets.p]\n{keys}")
    monkeypatch.setenv("GGRT_CONFIG", str(tmp_path / "config.toml"))
    for flags, model, top_k in (([], TINY, 7), (["--preset", "p"], OTHER, 9)):
        shown = chat("/show", "--session", "a", *flags).err
        assert f"model: {model.path}," in shown and f"top-k {top_k}," in shown


@pytest.mark.parametrize(
    "lines",
    [
        "/keep a;one;{secret};/undo",
        "one;{secret};/undo;/keep a",
        "/keep a;one;/read secret.txt;two;/undo;/undo",
        "one;/save saved;{secret};/keep a;/load saved;/keep b",
    ],
)
def test_what_was_taken_back_does_not_stay_in_the_cache(chat, folder, lines):
    secret = "the key is under the mat"
    Path("secret.txt").write_text(secret)
    assert chat(lines.format(secret=secret), *MODEL).status == 0
    with PromptCacheFile(max(folder.glob("*.cache"))) as file:
        text = "".join(stream_text(Header.read(TINY.path).tokenizer, file.tokens))
    assert "one" in text and "mat" not in text


def test_keep_names_a_chat_part_way_and_never_takes_anothers_name(chat, folder):
    chat("one;/keep a;two;/keep my b;three;/undo", *MODEL)
    assert "another chat named my b" in chat("x;/keep my b", *MODEL).err
    assert asked("my b") == ["one", "two"]
    assert sorted(path.name for path in folder.iterdir()) == ["my b.cache", "my b.json"]
    if sys.platform != "win32":
        assert [path.stat().st_mode & 0o77 for path in (folder, *folder.iterdir())] == [0, 0, 0]


def test_clear_and_load_leave_a_kept_chat_as_it_is(chat):
    chat("one;/save saved;/clear;two;/load saved;three", *MODEL, "--session", "a")
    assert [asked(name) for name in ("a", "a-2", "a-3")] == [["one"], ["two"], ["one", "three"]]


def test_a_kept_chat_is_a_saved_chat_and_the_other_way_round(chat, folder):
    messages = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "1"}]
    folder.mkdir(parents=True)
    (folder / "old.json").write_text(json.dumps({"ggrt_chat": 1, "messages": messages}))
    chat("", *MODEL, "--session", "old", "-st", "-p", "two")
    assert [turn.question for turn in parse_chat((folder / "old.json").read_text(), "").turns] == [
        "one",
        "two",
    ]


def test_a_damaged_chat_is_refused_listed_and_left_alone(chat, ggrt, folder):
    folder.mkdir(parents=True)
    (folder / "a.json").write_text("{")
    assert "not JSON" in chat("one", *MODEL, "--session", "a").refusal(1)
    assert "cannot be read" in ggrt("chats").out and (folder / "a.json").read_text() == "{"
    assert ggrt("chats", "--delete", "a").status == 0


@pytest.mark.parametrize("name", ["../a", "", ".a", "a" * 61])
def test_a_name_cannot_lead_out_of_the_folder(chat, name):
    assert "cannot be named" in chat("one", *MODEL, "--session", name).refusal(1)


def test_a_full_disk_is_told_and_the_next_turn_saves_it_all(chat, monkeypatch):
    def fail_once(output, finished):
        monkeypatch.setattr(Output, "adopt", adopt)
        raise WriteError("no space")

    adopt = Output.adopt
    monkeypatch.setattr(Output, "adopt", fail_once)
    assert "not saved: no space" in chat("one;two", *MODEL, "--session", "a", "--log-disable").err
    assert asked("a") == ["one", "two"]


def test_chats_are_listed_and_deleted(chat, ggrt, folder):
    for name in "ab":
        chat(f"say \x1b{name}", *MODEL, "--session", name)
    assert re.search(rf"\| a +\|.*\| {TINY.path.name} *\| say \\x1ba +\| +1 \|", ggrt("chats").out)
    assert "no chat named c" in ggrt("chats", "--delete", "a", "--delete", "c").refusal(1)
    assert "Deleted a" in ggrt("chats", "--delete", "a").err
    assert sorted(path.name for path in folder.iterdir()) == ["b.cache", "b.json"]


def test_old_caches_make_room_and_their_chats_stay(chat, folder, monkeypatch):
    monkeypatch.setattr(kept, "CACHE_BYTES", 0)
    for _ in range(2):
        chat("one", *MODEL, "--keep-chats")
    assert len(list(folder.glob("*.json"))) == 2 and len(list(folder.glob("*.cache"))) == 1


def test_a_chat_is_one_process_s_and_survives_its_kill_with_its_history(chat, ggrt):
    line = ["chat", *MODEL, *FLAGS, "--session", "a", "--keep-chats"]
    with Screen(*line) as screen:
        screen.wait_for_editor()
        screen.send('"""one\r/two"""')
        assert "open elsewhere" in chat("x", "--session", "a").refusal(1)
        assert "open elsewhere" in ggrt("chats", "--delete", "a").refusal(1)
        screen.process.send_signal(signal.SIGKILL)
    assert asked("a") == ["one\n/two"] and "/two" in kept.history_path().read_text()
    with Screen(*line) as screen:
        assert re.search(
            r"(?s)prompt cache: [1-9].*Resumed a, after 1 turn.*> one /two", screen.wait_for_editor()
        )
        screen.send("/bye\x15/?")
        screen.type("/bye\r")
        screen.read_until("total time")
        assert screen.process.wait(60) == 0
    assert ggrt("chats", "--delete-history").status == 0 and not kept.history_path().exists()


@pytest.mark.parametrize(
    "line", ["/set temp 1.5", "/set --temperature=1.5", "/set parameter temperature 1.5"]
)
def test_set_does_what_the_flag_does(chat, line):
    by_flags = chat("one", *MODEL, "--temp", 1.5, "-s", 3, "-n", 9).out
    assert chat(f"/set seed 3;{line};/set num_predict 9;one", *MODEL).out == by_flags


@pytest.mark.parametrize(
    "line", ["/set temp", "/set top_p 2", "/set ctx-size 9", "/set n -2", "/model none.gguf"]
)
def test_a_refused_change_changes_nothing(chat, line):
    result = chat(f"{line};one", *MODEL, "--keep", 1)
    assert (result.status, result.raw, result.err.count("error: ")) == (1, chat("one", *MODEL).raw, 1)


def test_another_model_goes_on_with_the_conversation_and_is_remembered(chat):
    first = chat("one;/save saved", *MODEL).out
    result = chat(f"one;/model {OTHER.path};two", *MODEL, "--session", "a")
    assert result.out == first + chat("/load saved;two", "-m", OTHER.path).out != chat("one;two", *MODEL).out
    assert f"model: {OTHER.path}" in chat("/model", "--session", "a").err


def test_flags_for_one_model_stay_with_it(chat):
    biased, plain = chat("one", *MODEL, "-l", "300+99").out, chat("one", "-m", OTHER.path).out
    lines = f"/model {OTHER.path};one;/undo;/model {TINY.path};one"
    assert chat(lines, *MODEL, "-l", "300+99").out == plain + biased


def test_after_a_model_that_cannot_load_the_old_one_comes_back(chat, monkeypatch):
    def open_runner(model, settings, real=speaker.open_runner):
        if model.file.path == OTHER.path:
            raise OutOfMemoryError("no room")
        return real(model, settings)

    monkeypatch.setattr(speaker, "open_runner", open_runner)
    result = chat(f"one;/model {OTHER.path};two", *MODEL)
    assert (result.raw, result.err.count("error: no room")) == (chat("one;two", *MODEL).raw, 1)


def test_chat_continues_a_text_with_no_cnv(chat, ggrt):
    flags = [*MODEL, "-no-cnv", "-p", "one"]
    assert chat("", *flags).out == ggrt("main", *FLAGS, *flags).out
    assert "needs a conversation" in chat("", *flags, "--session", "a").refusal(2)
