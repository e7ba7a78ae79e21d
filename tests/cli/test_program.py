"""Reading a command line, and ending cleanly whatever goes wrong."""

import shlex
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from ggrt.cli.options import values
from ggrt.cli.program import program
from ggrt.formats.blocks import TensorType
from tests.cli.process import command
from tests.tiny.builder import TinyModel

# Its greedy text never comes to an end, so it talks until it is stopped.
ENDLESS = TinyModel(context=1 << 16, vocabulary=50_000, width=32, heads=4, blocks=1, tied=True)


@pytest.mark.parametrize("name", program.commands)
@pytest.mark.parametrize("flag", ["-fx", "-t4", "-hm", "-m=x", "--mod", "--control_vector"])
def test_an_unknown_flag_is_refused_by_name(ggrt, name, flag):
    assert f"ggrt {name} has no flag {flag};" in ggrt(name, flag, "on").refusal(2)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-x", "no flag -x"),
        ("nothing", "nothing"),
        ("main", "no model"),
        ("main --top-kk 1", "did you mean --top-k?"),
        ("main -m", "-m needs a value"),
        ("main -m a stray", "stray"),
        ("main -m a -hf b/c", "-m and -hf"),
        ("main -m a -no-cnv -sys Be", "-sys needs a conversation"),
        ("main -m a -sys b --no-conversation", "-sys needs a conversation"),
        ("main -m a -n -3", "'-n'"),
        ("main -m a -c 1.5", "whole number"),
        ("main -m a -b 0", "from 1"),
        ("main -m a --temp nan", "not a number"),
        ("main -m a --top-p 1.5", "from 0 to 1"),
        ("main -m a --repeat-penalty 0", "--repeat-penalty"),
        ("main -m a -ngl many", "-ngl"),
        ("main -m a -ts 1,-1", "-ts"),
        ("main -m a -sm rows", "none, layer"),
        ("main -m a -dev ,", "-dev"),
        ("perplexity -m a", "-f"),
        ("perplexity -m a -f b --chunks 0", "--chunks 0"),
        ("tokenize -m a", "no text"),
        ("tokenize -m a -p a --stdin", "-p and --stdin"),
        ("info a -m b", "'a' and -m"),
        ("bench", "no model"),
        ("bench -m a -p 0 -n 0", "nothing to measure"),
        ("bench -m a -p 0-8*2", "rising range"),
        ("bench -m a -p 8-1", "rising range"),
        ("bench -m a -o sql", "md, json"),
        ("convert a --outtype q2_k", "q8_0"),
    ],
)
def test_a_wrong_command_line_gets_one_line_and_status_2(ggrt, line, cause):
    result = ggrt(*shlex.split(line))
    assert cause in result.refusal(2)
    assert result.err.count("\n") == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("-t 9999", "512"), ("-c 2000000000", "more RAM; use -c"), ("-c 4 -p 'far too long'", "larger -c")],
)
def test_a_setting_that_the_runtime_refuses_gets_status_1(ggrt, flags, cause):
    assert cause in ggrt("main", "-m", TinyModel().path, "-no-cnv", *shlex.split(flags)).refusal(1)


@pytest.mark.parametrize(
    "line", ["main", "chat", "bench", "info", "tokenize -p a", f"perplexity -f {__file__}"]
)
def test_a_bad_model_is_named(ggrt, tmp_path, line):
    (tmp_path / "cut.gguf").write_bytes(TinyModel().path.read_bytes()[:200])
    (tmp_path / "text.gguf").write_text("Not found")
    for name, cause in [
        ("absent.gguf", "No such file"),
        ("cut.gguf", "truncated"),
        ("text.gguf", "not a GGUF"),
    ]:
        message = ggrt(*line.split(maxsplit=2), "-m", tmp_path / name).refusal(1)
        assert name in message and cause in message


def test_messages_spell_out_what_a_terminal_would_act_on(ggrt):
    message = ggrt("info", "a\x1b[2J\x9b\n\u202e\udcffé").refusal(1)
    assert message.startswith(r"error: a\x1b[2J\x9b\n\u202e\xffé: ")


def test_values_may_start_with_a_dash_and_long_flags_take_underscores(ggrt):
    flags = ["--n_predict", "0", "--ctx_size=32", "-s", "-1", "--no_conversation"]
    assert ggrt("main", "-m", TinyModel().path, "-p", "--no_flag", *flags).out == " --no_flag\n\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [("3", [3]), ("1,5", [1, 5]), ("1-3,9", [1, 2, 3, 9]), ("0-10+5", [0, 5, 10]), ("1-9*2", [1, 2, 4, 8])],
)
def test_lists_and_ranges(text, expected):
    assert values.listed(values.integer(0), ranges=True)(text) == expected


def test_version_and_help(ggrt):
    assert ggrt("--version").out == f"ggrt {version('ggrt')}\n"
    assert all(name in ggrt("-h").out for name in program.commands)
    assert ggrt().status == 2


def test_the_manual_has_every_flag():
    pages = Path(__file__).parents[2].glob("docs/*.md")
    words = {word for page in pages for word in page.read_text().replace("`", " ").split()}
    for name, subcommand in program.commands.items():
        flags = {flag for option in subcommand.params for flag in option.opts + option.secondary_opts}
        assert {flag for flag in flags if flag.startswith("-")} - words == set(), name


def modules_after(*arguments):
    script = "import sys; from ggrt.cli import run; assert run(sys.argv[1:]) == 0; print(*sys.modules)"
    output = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], capture_output=True, check=True
    )
    return set(output.stdout.decode().splitlines()[-1].split())


def test_help_loads_nothing_heavy():
    assert not modules_after("main", "--help") & {"numpy", "numba", "ggrt_cuda", "jinja2", "rich"}


def test_a_chat_loads_nothing_that_it_does_not_use():
    loaded = modules_after("chat", "-m", TinyModel().path, "-p", "Hi", "-st", "-n", 1, "-dev", "none")
    assert not loaded & {"gguf", "ggrt_cuda", "huggingface_hub", "jinja2", "rich"}


def test_numba_settings_for_other_programs_do_not_reach_the_compiler(monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    script = "from ggrt.cli import run; run(['--version']); import numba; assert not numba.config.DISABLE_JIT"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("ending", "status"), [("closed pipe", 141), ("Ctrl-C", 130)])
def test_a_run_that_is_cut_short_ends_quietly(ending, status):
    arguments = command("main", "-m", ENDLESS.path, "-no-cnv", "-p", "a", "--temp", 0)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert len(process.stdout.read(20)) == 20
        if ending == "Ctrl-C":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        messages = process.stderr.read().decode().lower()
    assert process.returncode == status
    assert "error" not in messages and "traceback" not in messages


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_an_error():
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(
            command("info", TinyModel().path), stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert (result.returncode, result.stderr) == (
        1,
        "error: cannot write to stdout: No space left on device; send it somewhere else\n",
    )


def test_quantizing_to_blocks_does_not_wait_for_ml_dtypes(tmp_path):
    source = TinyModel(weight_type=TensorType.F16).path
    assert "ml_dtypes" not in modules_after("quantize", source, tmp_path / "out.gguf", "Q4_0")
