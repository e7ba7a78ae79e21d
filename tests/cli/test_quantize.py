import errno
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import gguf
import numpy as np
import pytest

from ggrt.formats.blocks import TensorType
from ggrt.formats.gguf_file import read_gguf
from ggrt.formats.imatrix import Entry, Imatrix
from ggrt.quantizing.matrices import matrices_of
from ggrt.quantizing.slabs import Sink
from ggrt.runtime.header import Header
from tests.convert.quantizing import floats
from tests.formats.rewriting import rewritten, split
from tests.formats.saving import save_imatrix
from tests.outside import llama_cpp
from tests.tiny.builder import TinyModel

MODEL = TinyModel(weight_type=TensorType.F16)
MOE = TinyModel(experts=3)
GATE = "blk.0.ffn_gate_exps.weight"


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "q.gguf"


def imatrix_for(model, path, **entries):
    """The first of every 8 columns matters most."""
    usual = {
        m.name: Entry(np.tile([1e4, *[10.0] * 7], (m.experts, m.columns // 8)), np.full(m.experts, 100.0))
        for m in matrices_of(Header.read(model.path))
        if m.block is not None
    }
    kept = {name: entry for name, entry in (usual | entries).items() if entry}
    save_imatrix(path, Imatrix(kept, ("text.txt",), 50), "dat" if path.suffix == ".dat" else "gguf")
    return path


def types(path):
    return {name: tensor.type.name for name, tensor in read_gguf(path).tensors.items()}


def test_the_file_has_what_llama_quantize_writes(ggrt, tmp_path, out, monkeypatch):
    odd = {"odd.signed": -3, "odd.empty": "", "odd.flags": [True, False], "general.file_type": 1}
    source = replace(MODEL, keys=odd).path
    imatrix, theirs = imatrix_for(MODEL, tmp_path / "i.gguf"), tmp_path / "theirs.gguf"
    monkeypatch.chdir(tmp_path)
    flags = [
        "--imatrix",
        imatrix.name,
        "--tensor-type",
        r"1\.attn_[qk]=q8_0",
        "--token-embedding-type",
        "q4_1",
    ]
    assert ggrt("quantize", *flags, source, out, "q4_0", 2).out
    subprocess.run([llama_cpp("llama-quantize"), *flags, source, theirs, "q4_0", "2"], capture_output=True)

    def keys(path):
        return {key: (field.types, field.contents()) for key, field in gguf.GGUFReader(path).fields.items()}

    assert keys(out) == keys(theirs)
    assert (types(out), out.stat().st_size) == (types(theirs), theirs.stat().st_size)
    command = [llama_cpp("llama-completion"), "-m", out, "-p", "a", "-n", "1", "-t", "1", "-no-cnv"]
    assert subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL).returncode == 0


@pytest.mark.parametrize("model", [MODEL, MOE, replace(MOE, stacked=False), TinyModel("phi3")])
def test_the_report_gives_each_tensors_true_error(ggrt, out, model, monkeypatch):
    monkeypatch.setattr("ggrt.quantizing.matrices._SLAB_WEIGHTS", 2500)
    report = ggrt("quantize", model.path, out, "Q4_0").out
    reported = dict(re.findall(r"\] (\S+) .* error +([\d.]+)%", report))
    written = read_gguf(out).tensors
    for name, tensor in read_gguf(model.path).tensors.items():
        error = np.linalg.norm(floats(written[name]) - floats(tensor)) / np.linalg.norm(floats(tensor))
        assert 100 * error == pytest.approx(float(reported.pop(name, 0)), abs=0.006), name
        assert error < 0.1
    assert not reported
    assert f"({out.stat().st_size:,} bytes)" in report


@pytest.mark.parametrize("suffix", ["gguf", "dat"])
def test_each_expert_follows_its_own_importance_or_that_of_its_fellows(ggrt, tmp_path, out, suffix):
    first, second = np.tile([1e6, *[1.0] * 15], 4), np.tile([1.0, 1e6, *[1.0] * 14], 4)
    entry = Entry(np.stack([first, second, 0 * first]) * 1e4, np.array([1e4, 1e4, 0]))
    imatrix = imatrix_for(MOE, tmp_path / f"i.{suffix}", **{GATE: entry})
    assert ggrt("quantize", "--imatrix", imatrix, MOE.path, out, "Q4_1").out
    squares = (floats(read_gguf(out).tensors[GATE]) - floats(read_gguf(MOE.path).tensors[GATE])) ** 2
    by_column = squares.reshape(3, -1, 16).mean(axis=1)
    spared = by_column < 0.6 * np.median(by_column, axis=1, keepdims=True)
    assert [np.flatnonzero(row).tolist() for row in spared] == [[0], [1], [0, 1]]


def test_shards_threads_and_old_versions_make_no_difference(ggrt, tmp_path, out):
    assert ggrt("quantize", MODEL.path, out, "Q4_0", "-t", 1).out
    for source in (
        split(MODEL.path, tmp_path / "parts")[1],
        rewritten(MODEL.path, tmp_path / "v1", version=1),
    ):
        assert ggrt("quantize", source, tmp_path / "again.gguf", "2", 3).out
        again, expected = read_gguf(tmp_path / "again.gguf"), read_gguf(out)
        assert again.metadata.keys() - {"general.alignment"} == expected.metadata.keys()
        for name, tensor in expected.tensors.items():
            assert np.array_equal(again.tensors[name].data, tensor.data)


def test_a_dry_run_tells_the_size_and_the_output_has_a_default(ggrt, tmp_path):
    source = rewritten(MODEL.path, tmp_path / "m.gguf", alignment=256)
    told = ggrt("quantize", "--dry-run", source, "q8_0").out
    assert list(tmp_path.iterdir()) == [source]
    assert ggrt("quantize", source, "Q8_0").out
    made = tmp_path / "ggml-model-Q8_0.gguf"
    assert f"({made.stat().st_size:,} bytes)" in told
    assert Header.read(made).metadata["general.alignment"] == 256


@pytest.mark.parametrize("word", ["q4_k", "17", "Q3_K_M"])
def test_the_default_output_has_llama_quantizes_name(ggrt, tmp_path, word):
    source = MODEL.write(tmp_path / "m.gguf")
    subprocess.run([llama_cpp("llama-quantize"), source, word, "1"], capture_output=True)
    (theirs,) = tmp_path.glob("ggml-*")
    assert f"would write {theirs}:" in ggrt("quantize", "--dry-run", source, word).out


def test_a_rule_that_others_overrule_gets_a_warning(ggrt):
    def warnings(*flags):
        return ggrt("quantize", "--dry-run", *flags, MODEL.path, "Q8_0").err

    broad, narrow = ("--tensor-type", "attn=q4_0"), ("--tensor-type", "attn_v=q4_1")
    assert not warnings(*narrow, *broad)
    assert "'attn_v' changes nothing" in warnings(*broad, *narrow)
    assert "'embd' changes nothing" in warnings("--tensor-type", "embd=f16", "--token-embedding-type", "q4_0")


def test_matrices_of_a_type_that_ggrt_does_not_make_can_be_kept(ggrt, tmp_path, out):
    """As the experts of gpt-oss must be."""
    blocks = gguf.quantize(floats(read_gguf(MOE.path).tensors[GATE]), gguf.GGMLQuantizationType.MXFP4)
    experts = {name: (TensorType.MXFP4, blocks.reshape(3, 96, -1)) for name in (GATE, GATE.replace("0", "1"))}
    source = replace(MOE, tensors=experts).write(tmp_path / "m.gguf")
    remedy = ggrt("quantize", source, out, "Q4_0").refusal(1).split()[-2:]
    assert ggrt("quantize", *remedy, source, out, "Q4_0").out
    assert read_gguf(out).tensors[GATE].data.tobytes() == blocks.tobytes()
    assert types(out)["blk.0.ffn_up_exps.weight"] == "Q4_0"


def test_what_a_killed_run_leaves_is_cleared(ggrt, out):
    script = "import os; from ggrt.cli import run; os.fsync = lambda _: os._exit(9); run()"
    subprocess.run([sys.executable, "-c", script, "quantize", MODEL.path, out, "F32"], capture_output=True)
    assert list(out.parent.glob(".*.partial"))
    assert ggrt("quantize", MODEL.path, out, "F32").out and list(out.parent.iterdir()) == [out]


def test_flags_for_the_ends_reach_a_tied_embedding(ggrt, out):
    tied = replace(MODEL, tied=True).path
    for flags, expected in [(["--output-tensor-type", "BF16"], "BF16"), (["--leave-output-tensor"], "F16")]:
        assert ggrt("quantize", *flags, "--pure", "--tensor-type", "down=q8_0", tied, out, "Q4_0").out
        assert types(out)["token_embd.weight"] == expected
        assert (types(out)["blk.0.ffn_down.weight"], types(out)["blk.0.ffn_up.weight"]) == ("Q8_0", "Q4_0")
    flags = ["--output-tensor-type", "q8_0", "--token-embedding-type", "q4_0"]
    assert "two types" in ggrt("quantize", *flags, tied, out, "Q4_0").refusal(1)


def test_requantizing_must_be_asked_for(ggrt, out):
    source = TinyModel(weight_type=TensorType.Q8_0).path
    assert "token_embd.weight is Q8_0 already" in ggrt("quantize", source, out, "Q4_0").refusal(1)
    assert ggrt("quantize", "--allow-requantize", source, out, "F32").out
    for name, tensor in read_gguf(source).tensors.items():
        assert np.array_equal(floats(read_gguf(out).tensors[name]), floats(tensor))


@pytest.mark.parametrize(
    ("name", "shape", "value", "cause"),
    [
        ("blk.1.attn_q.weight", (64, 64), np.nan, "not finite"),
        ("blk.1.ffn_norm.weight", (64,), -np.inf, "not finite"),
        ("blk.1.attn_q.weight", (64, 64), -1e9, "too large for Q4_0"),
    ],
)
def test_unsound_weights_are_refused_by_name_and_nothing_is_lost(
    ggrt, tmp_path, out, name, shape, value, cause
):
    values = np.ones(shape, np.float32)
    values.flat[-2] = value
    shutil.copy(MODEL.path, out)
    result = ggrt("quantize", replace(MODEL, tensors={name: values}).write(tmp_path / "m.gguf"), out, "Q4_0")
    assert result.status == 1
    assert re.search(f"error: .*{name} .*{cause}", result.err)
    assert [path.read_bytes() for path in out.parent.iterdir()] == [MODEL.path.read_bytes()]


@pytest.mark.parametrize(
    ("other", "name"),
    [
        (TinyModel(feed_forward=128), "blk.0.ffn_down.weight"),
        (TinyModel(blocks=3), "blk.2.attn_k.weight"),
        (TinyModel(blocks=1), "blk.1.ffn_down.weight"),
        (MOE, "blk.0.ffn_down_exps.weight"),
    ],
)
def test_an_imatrix_of_another_model_is_refused_by_name(ggrt, tmp_path, out, other, name):
    imatrix = imatrix_for(other, tmp_path / "i.gguf")
    assert name in ggrt("quantize", "--imatrix", imatrix, MODEL.path, out, "Q4_0").refusal(1)


def test_a_gap_in_the_imatrix_gets_a_warning(ggrt, tmp_path, out):
    imatrix = imatrix_for(MOE, tmp_path / "i.gguf", **{GATE: None})
    result = ggrt("quantize", "--imatrix", imatrix, MOE.path, out, "Q4_0")
    assert result.out
    assert f"no data for 1 matrices, such as {GATE}" in result.err


def test_a_full_disk_is_noticed_before_and_during_the_work(ggrt, out, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Sink, "start_writeback", full)
    assert "No space left" in ggrt("quantize", MODEL.path, out, "Q4_0").refusal(1)
    usage = shutil.disk_usage(out.parent)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "needs 1 MiB, and its disk has 0 MiB" in ggrt("quantize", MODEL.path, out, "Q4_0").refusal(1)
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize("words", ["IQ2_M", "IQ3_XS", "Q2_K_S", "Q8_0 --tensor-type ffn_up=iq1_s"])
def test_the_coarsest_types_need_calibration(ggrt, out, words):
    model = TinyModel(width=256, feed_forward=256, head_size=32, weight_type=TensorType.F16)
    assert "-f, or give an importance matrix" in ggrt("quantize", model.path, out, *words.split()).refusal(1)
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("IN OUT", 2, "no type"),
        ("IN OUT TQ1_0", 2, "'TQ1_0' is not a type"),
        ("IN TQ2_0 8", 2, "'TQ2_0' is not a type"),
        ("IN 37 8", 2, "'37' is not a type"),
        ("IN OUT 8 --bpw 6", 2, "threads with -t"),
        (". Q4_0", 1, "folder"),
        ("IN OUT Q4_0 --tensor-type attn_v=tq2_0", 1, "does not make TQ2_0"),
        ("IN OUT Q4_0 --output-tensor-type q9", 2, "not one of IQ1_S"),
        ("IN Q4_0 OUT", 2, "only a number of threads"),
        ("IN OUT Q4_0 2 -t 2", 2, "cannot be used together"),
        ("IN OUT Q4_0 --tensor-type q8_0", 2, "PATTERN=TYPE"),
        ("IN OUT Q4_0 --tensor-type (=q8_0", 2, "regular expression"),
        ("IN OUT Q4_0 --tensor-type attn_z=q8_0", 1, "finds no matrix"),
        ("IN OUT Q4_0 9999", 1, "out of range"),
        ("IN IN Q4_0", 1, "is an input"),
    ],
)
def test_bad_command_lines(ggrt, out, words, status, cause):
    arguments = [{"IN": MODEL.path, "OUT": out}.get(word, word) for word in words.split()]
    assert cause in ggrt("quantize", *arguments).refusal(status)
