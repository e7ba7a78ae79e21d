"""Defaults from the user's TOML file and from llama.cpp's variables."""

import json
import os
import re
import shutil
from pathlib import Path

import click
import pytest

from ggrt.cli.options import llama_flags
from ggrt.cli.options.flags import options_of
from ggrt.cli.options.variables import VARIABLES
from ggrt.cli.program import program
from tests.cli.scoring import TEXT
from tests.tiny.builder import TinyModel

MODEL = TinyModel(context=2048)
FILE = """
ctx-size = 300
temp = 0.3
threads = 1
rope-freq-base = 5000

[chat]
ctx_size = 400
system-prompt = "Be brief."

[serve]
port = 9000

[presets.long]
c = 500
"""


@pytest.fixture
def configure(tmp_path, monkeypatch):
    def write(text, encoding="utf-8"):
        path = tmp_path / "settings" / "config.toml"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding)
        monkeypatch.setenv("GGRT_CONFIG", str(path))
        return path

    return write


def parsed(name, *arguments):
    """The parameters that a command would run with."""
    with click.Context(program, info_name="ggrt") as parent:
        return program.commands[name].make_context(name, list(map(str, arguments)), parent).params


def planned(ggrt, *arguments):
    record = json.loads(ggrt("plan", "-m", MODEL.path, "--json", *arguments).out)
    settings = record["settings"] | (record["sampling"] or {})
    return {name: (each["value"], each["source"]) for name, each in settings.items()}


def test_each_source_overrides_the_next_and_plan_names_it(ggrt, configure, monkeypatch):
    assert planned(ggrt)["context"] == (2048, "model metadata")
    configure(FILE)
    assert planned(ggrt, "--for", "main")["context"] == (300, "config.toml")
    assert planned(ggrt)["context"] == (400, "config.toml [chat]")
    assert planned(ggrt)["rope_freq_base"] == (5000, "config.toml")
    assert planned(ggrt, "--preset", "long")["context"] == (500, "config.toml [presets.long]")
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "600")
    assert planned(ggrt, "--preset", "long")["context"] == (600, "LLAMA_ARG_CTX_SIZE")
    assert planned(ggrt, "--preset", "long", "-c", 700)["context"] == (700, "flag")
    assert "context: 600 (LLAMA_ARG_CTX_SIZE)\n" in ggrt("plan", "-m", MODEL.path).out


def test_the_file_overrides_the_sampling_that_a_model_recommends(ggrt, configure):
    recommended = "--override-kv", "general.sampling.temp=float:0.6,general.sampling.top_k=int:7"
    configure("temp = 0.3")
    settings = planned(ggrt, *recommended)
    assert (settings["temp"], settings["top-k"][0]) == ((0.3, "config.toml"), 7)


def test_a_run_equals_one_with_the_flags_and_says_what_it_took(ggrt, configure, monkeypatch):
    line = "main", "-no-cnv", "-p", "a"
    by_flags = ggrt(*line, "-m", MODEL.path, "-n", 8, "-s", 3, "--temp", 2, "--no-display-prompt")
    path = configure(f"model = '{MODEL.path}'\nseed = 3\ndisplay-prompt = false\nsystem-prompt = 'unused'")
    monkeypatch.setenv("LLAMA_ARG_N_PREDICT", "8")
    monkeypatch.setenv("LLAMA_ARG_TEMPERATURE", "2")
    result = ggrt(*line)
    assert result.out == by_flags.out
    assert f"from {path}: model, seed, display-prompt\n" in result.err
    assert "from the environment: LLAMA_ARG_N_PREDICT, LLAMA_ARG_TEMPERATURE\n" in result.err


@pytest.mark.parametrize("name", sorted(program.commands.keys() - {"chat", "main", "serve", "plan"}))
def test_the_top_of_the_file_reaches_nothing_that_measures_or_writes_a_model(configure, name):
    arguments = ["a"] * sum(each.required for each in program.commands[name].params)
    before = parsed(name, *arguments)
    configure("""model = 'a/b'
        ctx-size = 99
        batch-size = 7
        ubatch-size = 7
        cache-type-k = 'q4_0'
        rope-scale = 2
        lora = 'a.gguf'
        override-kv = 'a=int:1'
        seed = 1
        file = 'a.txt'
        threads = 7""")
    changed = {key for key, value in parsed(name, *arguments).items() if value != before[key]}
    assert changed == ({"threads"} if name in ("perplexity", "imatrix", "compare", "embed") else set())


def test_a_measurement_takes_its_own_table_and_a_preset(ggrt, configure, tmp_path):
    configure(f"{FILE}\n[perplexity]\nctx-size = 32")
    (tmp_path / "text.txt").write_text(TEXT)
    result = ggrt("perplexity", "-m", MODEL.path, "-f", tmp_path / "text.txt", "--chunks", 1)
    assert "context: 32 (config.toml [perplexity])" in result.err
    assert planned(ggrt, "--for", "imatrix")["context"] == (512, "default")
    assert parsed("imatrix", "--preset", "long")["context"] == 500


@pytest.mark.parametrize("line", [("a.gguf",), ("-m", "a.gguf"), ("-hf", "c/d")])
def test_a_model_that_is_named_in_any_way_replaces_the_default(configure, monkeypatch, line):
    def named():
        return [value for key, value in parsed("chat", *line).items() if re.match("model|hub", key) and value]

    for text in ("model = 'a/b:Q4_0'", "model = 'b.gguf'"):
        configure(text)
        assert named() == [line[-1]]
    monkeypatch.setenv("LLAMA_ARG_HF_REPO", "e/f")
    assert named() == [line[-1]]


@pytest.mark.parametrize(
    ("text", "repository", "file"),
    [("", "c/d", "x.gguf"), ("", "c/d:Q8_0", None), ("hf-repo = 'a/b'", "c/d", None)],
)
def test_a_default_file_serves_only_a_repository_that_leaves_it_open(configure, text, repository, file):
    configure(f"hf-file = 'x.gguf'\n{text}")
    assert parsed("chat", "-hf", repository)["hub_file"] == file


@pytest.mark.parametrize(
    ("variable", "flags", "token"), [("", [], "file"), ("set", [], "set"), ("set", ["-hft", "flag"], "flag")]
)
def test_the_hubs_token_has_the_same_order_of_sources(configure, monkeypatch, variable, flags, token):
    configure("hf-token = 'file'")
    monkeypatch.setenv("HF_TOKEN", variable)
    parsed("chat", *flags)
    assert os.environ["HF_TOKEN"] == token


def test_a_flag_overrides_its_rival_in_the_file(ggrt, configure):
    configure("system-prompt-file = 'absent'\ngrammar-file = 'absent'\nchat-template-file = 'absent'")
    line = "-sys", "a", "--grammar", 'root ::= "a"', "--chat-template", "chatml"
    assert ggrt("chat", "-m", MODEL.path, "-st", "-p", "a", *line).out == "a\n"


def test_the_working_folder_gives_neither_the_file_nor_what_it_names(configure, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "home"))
    path = configure("lora = ['a.gguf', '~/b.gguf']\nmodel = 'owner/name'\n[main]\nmodel = 'models/c.gguf'")
    chat = parsed("chat")
    assert [each.path for each in chat["loras"]] == [path.parent / "a.gguf", tmp_path / "home" / "b.gguf"]
    assert (chat["hub_name"], chat["model_path"]) == ("owner/name", None)
    assert Path(parsed("main")["model_path"]) == path.parent / "models" / "c.gguf"

    monkeypatch.delenv("GGRT_CONFIG")
    (tmp_path / "ggrt").mkdir()
    for planted in ("config.toml", "ggrt.toml", "ggrt/config.toml"):
        shutil.copy(path, planted)
    for folder, model in ((Path(), None), (tmp_path, "owner/name")):
        monkeypatch.setattr("platformdirs.user_config_path", lambda name, at=folder, **_: at / name)
        assert parsed("chat")["hub_name"] == model


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("no-mmap = true", ["--no-mmap"]),
        ("mmap = false", ["--no-mmap"]),
        ("no_mmap = false", ["--mmap"]),
        ("ngl = 'all'", ["-ngl", "all"]),
        ("reasoning = false", ["-rea", "off"]),
        ("tensor-split = [3, 1]", ["-ts", "3,1"]),
        ("device = ['CUDA0', 'CUDA1']", ["-dev", "CUDA0,CUDA1"]),
        ("samplers = ['top_k', 'temperature']", ["--samplers", "top_k;temperature"]),
        ("reverse-prompt = ['a,b', 'c']", ["-r", "a,b", "-r", "c"]),
        ("reverse-prompt = 'a b'", ["-r", "a b"]),
        ("chat-template-kwargs = {a = false}", ["--chat-template-kwargs", '{"a": false}']),
        ("flash-attn = 'on'", []),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_key_reads_as_its_flag(configure, line, flags, encoding):
    wanted = parsed("chat", *flags)
    configure(line, encoding)
    assert parsed("chat") == wanted


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("temperatur = 1", "temperatur: there is no such setting here; did you mean temperature?"),
        ("temp = 'hot'", "temp: 'hot' is not a number"),
        ("temp = [1, 2]", "temp: it takes one value"),
        ("temp = 1\ntemperature = 2", "temperature: temp sets the same"),
        ("temp = 1\ntemp = 2", "temp: Cannot overwrite a value (at line 2"),
        ("threads = true", "threads: it takes N"),
        ("mlock = 'false'", "mlock: it is a switch"),
        ("\napi-key = secret", "api-key: Invalid value (at line 2"),
        ("api-key = 'secret,'", "api-key: a key is empty"),
        ("chunks = 5", "chunks: there is no such setting here; put it under [perplexity]"),
        ("[chat]\nport = 1", "[chat] port: there is no such setting here; put it under [serve]"),
        ("[serve]\nport = 70000", "[serve] port: '70000' is not a whole number"),
        ("[talk]\ntemp = 1", "talk: there is no such setting here; a table at the top"),
        ("[preset.a]\ntemp = 1", "preset: there is no such setting here; a table at the top"),
        ("[presets.a]\ntfs = 1", "[presets.a] tfs: there is no such setting here; the nearest sampler"),
        ("[presets]\ntemp = 1", "presets needs names"),
        ("list-devices = true", "list-devices: it is no setting"),
        ('model = "a\\u0000"', "model: it has a null character"),
        pytest.param("a = " + "[" * 5000, "maximum recursion", id="nested"),
    ],
)
def test_a_mistake_is_one_line_with_the_file_and_the_key(ggrt, configure, text, message):
    path = configure(text)
    result = ggrt("plan", "-m", MODEL.path)
    assert result.refusal(1).startswith(f"error: {path}: {message}")
    assert result.err.count("\n") == 1 and "secret" not in result.err
    assert "Usage" in ggrt("plan", "--help").out


def test_an_unknown_preset_or_a_missing_file_is_refused(ggrt, configure):
    path = configure(FILE)
    assert "no preset 'lon'; use one of long" in ggrt("chat", "--preset", "lon").refusal(1)
    path.unlink()
    assert str(path) in ggrt("chat").refusal(1)


def test_the_manuals_file_is_sound(configure):
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    configure(re.search(r"```toml\n(.*?)```", page, re.S)[1])
    assert parsed("chat", "--preset", "code")["temperature"] == 0.2


@pytest.mark.parametrize(
    ("name", "variables", "flags"),
    [
        ("serve", "MMAP=false CPU_MOE=enabled MLOCK=0", "--no-mmap --cpu-moe"),
        ("serve", "MMAP=1 NO_MMAP=0", "--no-mmap"),
        ("serve", "HOST=::1 PORT=81 N_PARALLEL=3 CTX_SIZE=", "--host ::1 --port 81 -np 3"),
        ("serve", "FLASH_ATTN=1 JINJA=true NO_WEBUI=1 AGENT=off ENDPOINT_METRICS=1", ""),
        ("chat", "PORT=81 MODELS_DIR=a THINK=none", "--reasoning-format none"),
        ("perplexity", "CTX_SIZE=64 TOP_K=1 CHAT_TEMPLATE=a CONTEXT_SHIFT=1", "-c 64"),
        ("main", "REASONING=0 FLASH_ATTN=enabled", "-rea off"),
        ("bench", "MODEL=a.gguf THREADS=3", ""),
    ],
)
def test_variables_read_as_their_flags(monkeypatch, name, variables, flags):
    wanted = parsed(name, *flags.split())
    for each in variables.split():
        monkeypatch.setenv(*f"LLAMA_ARG_{each}".split("="))
    assert parsed(name) == wanted


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("CTX_SIZE", "8k", "LLAMA_ARG_CTX_SIZE: '8k' is not a whole number"),
        ("MLOCK", "maybe", "LLAMA_ARG_MLOCK: 'maybe' is not one of 1, on"),
        ("YARN_EXT_FACTOR", "0", "LLAMA_ARG_YARN_EXT_FACTOR stands for --yarn-ext-factor, which ggrt serve"),
        ("JINJA", "0", "LLAMA_ARG_JINJA stands for --no-jinja"),
        ("CONTEXT_SHIFT", "1", "LLAMA_ARG_CONTEXT_SHIFT stands for --context-shift"),
        ("API_KEY_FILE", "", "error: "),
    ],
)
def test_a_variable_that_cannot_be_honoured_is_refused(ggrt, monkeypatch, variable, value, message):
    monkeypatch.setenv(f"LLAMA_ARG_{variable}", value)
    refusal = ggrt("serve", "-m", "absent.gguf", "--port", 0).refusal(1)
    assert message in refusal and "absent.gguf" not in refusal


def test_no_variable_is_refused_without_a_remedy():
    for name, (flag, _, commands) in VARIABLES.items():
        for command in commands:
            is_taken = flag in options_of(program.commands[command]) or llama_flags.inert(flag, command)
            assert is_taken or llama_flags.alternative(flag), (name, command)


def test_an_unknown_variable_gets_a_warning(ggrt, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CONTEXT", "64")
    assert "warning: LLAMA_ARG_CONTEXT is no variable" in ggrt("plan", "-m", MODEL.path).err
