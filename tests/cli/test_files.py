"""The commands that run no model: tokenize, info, convert and doctor."""

import gzip
import signal
import subprocess
import sys
from collections import namedtuple

import gguf
import pytest

import ggrt_cuda
from ggrt.cli.commands.convert import TYPE_NAMES
from ggrt.converting import OUTPUT_TYPES
from ggrt.formats.blocks import TensorType
from ggrt.system import Cores, cpu_name
from tests.cli.process import Terminal
from tests.convert.checkpoints import write_checkpoint
from tests.outside import llama_cpp
from tests.tiny.builder import TinyModel

AWKWARD = "\ufeffin the\\n<|im_end|> é😀\\x41\\q\\\\ \\xZ\x1b[0m\r\n".encode()


@pytest.mark.parametrize("tokenizer", ["spm", "bpe"])
@pytest.mark.parametrize(
    "flags", ["", "--ids --show-count", "--no-bos --log-disable", "--no-escape --no-parse-special"]
)
def test_tokenize_prints_llama_cpps_bytes(ggrt, tmp_path, tokenizer, flags):
    (tmp_path / "text").write_bytes(AWKWARD)
    arguments = ["-m", TinyModel(tokenizer=tokenizer).path, *flags.split()]
    oracle = [llama_cpp("llama-tokenize"), *arguments, "-f", tmp_path / "text"]
    expected = subprocess.run(oracle, capture_output=True, check=True).stdout
    for source in (["-e", "-f", tmp_path / "text"], ["-p", AWKWARD.decode()], ["-e", "--stdin"]):
        assert ggrt("tokenize", *source, *arguments, stdin=AWKWARD).raw == expected


def test_tokenize_takes_a_file_as_written(ggrt, tmp_path):
    text, arguments = rb"C:\new\table", ["tokenize", "-m", TinyModel().path]
    (tmp_path / "text.gz").write_bytes(gzip.compress(text))
    expected = ggrt(*arguments, "--no-escape", "-p", text.decode())
    assert ggrt(*arguments, "--stdin", stdin=text) == expected != ggrt(*arguments, "-p", text.decode())
    assert ggrt(*arguments, "-f", tmp_path / "text.gz") == expected


def test_tokenize_sends_a_terminal_no_control_character():
    with Terminal("tokenize", "-m", TinyModel().path, "-p", r"\x1b\r\x9b", "--show-count") as terminal:
        shown = terminal.read_until("Total")
    assert all(f"-> '{spelled}'" in shown for spelled in (r"\x1b", r"\r", r"\x9b"))


def test_log_disable_hides_warnings(ggrt):
    arguments = [
        "tokenize",
        "-m",
        TinyModel(tokenizer="bpe", keys={"tokenizer.ggml.pre": None}).path,
        "-p",
        "",
    ]
    assert "warning" in ggrt(*arguments).err
    assert ggrt(*arguments, "--log-disable").err == ""


def test_the_warning_of_a_missing_pretokenizer_names_an_override_that_works(ggrt):
    def tokenize(pre, *flags):
        model = TinyModel(tokenizer="bpe", keys={"tokenizer.ggml.pre": pre})
        return ggrt("tokenize", "-m", model.path, "-p", "the.the 're", "--ids", *flags)

    remedy = tokenize(None).err.replace("NAME", "llama-bpe").split()[-2:]
    assert tokenize(None, *remedy) == tokenize("llama-bpe")
    assert "'new' is not supported" in tokenize(None, remedy[0], "tokenizer.ggml.pre=str:new").refusal(1)
    assert "did you mean tokenizer.ggml.pre?" in tokenize("mpt", remedy[0], "tokenizer.ggml.per=str:x").err


def test_info_agrees_with_the_gguf_package(ggrt):
    path = TinyModel("unheard-of", weight_type=TensorType.Q4_0, keys={"a\x1bkey": "two\nlines"}).path
    reader = gguf.GGUFReader(path)
    rows = [" ".join(line.split()) for line in ggrt("info", path, "--tensors").out.splitlines()]
    assert f"parameters {sum(int(tensor.n_elements) for tensor in reader.tensors):,}" in rows
    assert {"model unheard-of 0M Q4_0", "unheard-of.block_count 2", r"a\x1bkey two\nlines"} <= set(rows)
    for tensor in reader.tensors:
        assert f"{tensor.name} {tensor.tensor_type.name} {' x '.join(map(str, tensor.shape))}" in rows
    assert "blk.0" not in ggrt("info", "-m", path).out


def test_info_shows_a_file_that_names_no_architecture(ggrt, tmp_path):
    path = tmp_path / "part.gguf"
    path.write_bytes(TinyModel().path.read_bytes().replace(b"general.architecture", b"general.other_things"))
    assert "general.other_things" in ggrt("info", path).out


def test_convert_names_its_file_and_replaces_none_unasked(ggrt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_checkpoint(tmp_path / "small")
    assert ggrt("convert", "small/").out == "small-Q8_0.gguf\n"
    assert "Q8_0 tensors" in ggrt("info", "small-Q8_0.gguf").out
    assert "exists" in ggrt("convert", "small").refusal(1)
    assert ggrt("convert", "small", "--outtype", "F16", "--outfile", "small-Q8_0.gguf").status == 0
    assert "Q8_0 tensors" not in ggrt("info", "small-Q8_0.gguf").out
    assert "no such folder" in ggrt("convert", "absent").refusal(1)


def test_a_terminated_conversion_leaves_nothing(tmp_path):
    """The signal comes when the file is written, and not yet renamed."""
    script = (
        "import os, signal; from ggrt.cli import run\n"
        "os.fsync = lambda _: signal.raise_signal(signal.SIGTERM)\n"
        "run()"
    )
    folder = write_checkpoint(tmp_path / "small")
    ended = subprocess.run([sys.executable, "-c", script, "convert", folder, "-o", tmp_path / "out.gguf"])
    assert ended.returncode == 128 + signal.SIGTERM
    assert list(tmp_path.iterdir()) == [folder]


def test_convert_offers_every_type_of_the_converter():
    assert {TensorType[name.upper()] for name in TYPE_NAMES} == set(OUTPUT_TYPES)


def test_doctor_says_what_bounds_the_threads_and_the_memory(ggrt, monkeypatch):
    monkeypatch.setattr(ggrt_cuda, "diagnose", lambda types: iter([]))
    for module in ("ggrt.system", "ggrt.system.cores"):
        monkeypatch.setattr(f"{module}.find_cores", lambda *root: Cores(6, 8))
    monkeypatch.setattr("ggrt.system.memory_bound", lambda: (3 << 30, "NUMA node 1"))
    shown = ggrt("doctor").raw.decode()
    assert " 6, for 6 performance and 8 efficiency cores\n" in shown
    assert " 3.00 GiB available, within NUMA node 1\n" in shown


@pytest.mark.parametrize("ok", [True, False])
def test_doctor_fails_only_on_a_problem(ggrt, monkeypatch, ok):
    finding = namedtuple("Finding", "label text ok")
    findings = [finding("self-check", "details", ok), finding("driver", "13.0", True)]
    monkeypatch.setattr(ggrt_cuda, "diagnose", lambda types: iter(findings))
    result = ggrt("doctor")
    assert cpu_name() in result.raw.decode() and b"13.0" in result.raw
    assert (result.status, b"PROBLEM: details" in result.raw) == (int(not ok), not ok)
