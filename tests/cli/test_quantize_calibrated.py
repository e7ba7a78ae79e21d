import json
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from ggrt.calibration import sampled
from ggrt.formats.blocks import TensorType
from ggrt.formats.gguf_file import read_gguf
from ggrt.quantizing import slabs
from ggrt.quantizing.matrices import matrices_of
from ggrt.quantizing.mixes import WRITTEN_TYPES
from ggrt.quantizing.moments import checkpoint, stages
from ggrt.quantizing.moments.checkpoint import Checkpoint
from ggrt.quantizing.moments.collecting import Collector
from ggrt.runtime.header import Header
from tests.cli.process import oracle
from tests.convert.quantizing import floats
from tests.embedding.checkpoints import model_path
from tests.tiny.builder import TinyModel
from tests.tiny.oracle import TEXT

MODEL = TinyModel(experts=3, blocks=3)
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}[assistant]"


@pytest.fixture
def text(tmp_path):
    words = np.random.default_rng(0).choice(TEXT.split(), 1500)
    (tmp_path / "private.txt").write_text(" ".join(words))
    return ["-f", tmp_path / "private.txt", "-c", 64, "-t", 1, "--no-sample-text"]


@pytest.fixture(autouse=True)
def jobs(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "cache_folder", lambda purpose: tmp_path / purpose)
    return tmp_path / "jobs"


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "q.gguf"


@pytest.fixture
def unbroken(ggrt, text, tmp_path):
    assert ggrt("quantize", MODEL.path, tmp_path / "unbroken.gguf", "Q4_0", *text).out
    return (tmp_path / "unbroken.gguf").read_bytes()


@pytest.fixture
def runs(monkeypatch):
    """The segments that the text has run through."""
    segments, collect = [], Collector.collect

    def counted(self, stage, *more):
        segments.append(stage.plan.segments.start)
        return collect(self, stage, *more)

    monkeypatch.setattr(Collector, "collect", counted)
    return segments


def interrupted(ggrt, monkeypatch, *arguments):
    """Stop a run when it has written its second block, and has not saved that."""
    save = Checkpoint.save

    def stop(self, *more):
        if self.stages_done == 2:
            raise KeyboardInterrupt
        save(self, *more)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "save", stop)
        assert ggrt("quantize", MODEL.path, *arguments).status == 130


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_text_lowers_the_divergence_and_is_recorded(ggrt, text, out, runs, tmp_path):
    def divergence(path):
        report = ggrt("perplexity", "-m", path, *base, "-t", 1, "--kl-divergence").out
        return float(re.search(r"Mean +KLD: +(\S+)", report)[1])

    dense, base, plain = TinyModel(), ["--kl-divergence-base", tmp_path / "base"], tmp_path / "plain.gguf"
    assert ggrt("perplexity", "-m", dense.path, *text[:-1], *base).out
    assert ggrt("quantize", dense.path, plain, "Q4_0").out
    result = ggrt("quantize", dense.path, out, "Q4_0", *text, "--chunks", 20)
    assert "ETA" in result.err
    assert divergence(out) < 0.7 * divergence(plain)
    assert (runs, names(out.parent)) == ([0, 1, 2, 3], [out.name])
    keys = {
        key.split(".")[-1]: value for key, value in read_gguf(out).metadata.items() if "calibration" in key
    }
    assert re.fullmatch("[0-9a-f]{64}", keys.pop("digest"))
    assert keys == {"method": "second moments", "datasets": ["private.txt"], "tokens": 1280, "chunks": 20}


def test_neither_threads_nor_memory_change_a_byte(ggrt, text, out, unbroken, runs, monkeypatch):
    rounds = stages.Stages.rounds
    monkeypatch.setattr(
        stages.Stages, "rounds", lambda self, inputs: rounds(self._replace(room=100_000), inputs)
    )
    assert ggrt("quantize", MODEL.path, out, "Q4_0", *text[:4], "-t", 2, "--no-sample-text").out
    assert runs.count(1) > 2
    assert out.read_bytes() == unbroken


def test_too_little_memory_is_refused_with_a_size_that_does(ggrt, text, out):
    refusal = ggrt("quantize", MODEL.path, out, "Q4_0", *text, "--memory", "1MiB").refusal(1)
    assert not names(out.parent)
    assert ggrt(
        "quantize", MODEL.path, out, "Q4_0", *text, "--memory", re.search(r"--memory (\w+)", refusal)[1]
    ).out


def test_several_quants_share_the_text_and_each_encoding(ggrt, text, out, unbroken, runs, monkeypatch):
    encodings, encode = [], slabs.encode_calibrated

    def counted(weights, kind, factored):
        encodings.append((weights.tobytes(), kind))
        return encode(weights, kind, factored)

    monkeypatch.setattr(slabs, "encode_calibrated", counted)
    assert ggrt("quantize", MODEL.path, out.parent, "Q4_0,Q8_0,COPY", *text).out
    assert runs == [0, 1, 2, 3, 4]
    assert len(set(encodings)) == len(encodings)
    assert next(out.parent.glob("*Q4_0.gguf")).read_bytes() == unbroken


def test_shards_and_a_stream_get_the_same_tensors(ggrt, text, out, unbroken, tmp_path):
    assert ggrt("quantize", MODEL.path, out, "Q4_0", *text, "--split-max-size", "60K").out
    first, _, *_ = sorted(out.parent.iterdir())
    assert Header.read(first).weights_digest == Header.read(tmp_path / "unbroken.gguf").weights_digest
    command = [sys.executable, "-m", "ggrt", "quantize", MODEL.path, "/dev/stdout", "Q4_0", *map(str, text)]
    assert subprocess.run(command, capture_output=True, check=True).stdout == unbroken


def test_a_killed_run_goes_on_after_its_last_block(ggrt, text, out, unbroken, runs, jobs):
    arguments = [str(each) for each in ("quantize", MODEL.path, out, "Q4_0", *text)]
    script = f"""
import os, pathlib, ggrt.cli
from ggrt.quantizing.moments import checkpoint
checkpoint.cache_folder = lambda _: pathlib.Path({str(jobs)!r})
from ggrt.quantizing.slabs import Sink
writes, write = iter(range(60, -1, -1)), Sink.write
Sink.write = lambda *given: write(*given) if next(writes) else os.kill(os.getpid(), {int(signal.SIGKILL)})
ggrt.cli.run({arguments})
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == -signal.SIGKILL
    assert not out.exists()
    result = ggrt(*arguments)
    assert "resuming after block 1" in result.err
    assert re.search(r"^\[(\d+)/\1\]", result.out, re.MULTILINE)
    assert (runs, names(out.parent), names(jobs)) == ([2, 3, 4], [out.name], [])
    assert out.read_bytes() == unbroken


@pytest.mark.parametrize("pattern", ["out/.*.partial", "jobs/*/*.rows", "jobs/*/progress.json"])
def test_damaged_progress_is_not_used(ggrt, text, out, unbroken, monkeypatch, pattern):
    interrupted(ggrt, monkeypatch, out, "Q4_0", *text)
    path = min(out.parent.parent.glob(pattern))
    path.write_bytes(path.read_bytes().replace(b"2", b"3"))
    assert "starts over" in ggrt("quantize", MODEL.path, out, "Q4_0", *text).err
    assert (names(out.parent), out.read_bytes()) == ([out.name], unbroken)


def test_touching_the_model_stops_a_run_and_loses_nothing(ggrt, text, out, unbroken, tmp_path, monkeypatch):
    source, save = shutil.copy(MODEL.path, tmp_path), Checkpoint.save
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "save", lambda *given: (save(*given), os.utime(source, (1, 1))))
        assert ggrt("quantize", source, out, "Q4_0", *text).status == 1
    assert list(tmp_path.glob("jobs/*/progress.json"))
    assert ggrt("quantize", source, out, "Q4_0", *text).out
    assert out.read_bytes() == unbroken


def test_a_stopped_run_leaves_only_weights_beside_its_output(ggrt, text, out, monkeypatch):
    interrupted(ggrt, monkeypatch, out, "Q4_0", *text)
    (left,) = out.parent.iterdir()
    assert left.name.startswith(".") and left.read_bytes().startswith(b"GGUF")
    assert f"{left} is an unfinished" in ggrt("compare", out.parent, *text[:2]).err
    left.unlink()
    result = ggrt("quantize", MODEL.path, out, "Q4_0", *text)
    assert result.out and "resuming" not in result.err and "damaged" not in result.err


def test_a_target_resumes_with_room_for_only_the_rest(ggrt, text, out, tmp_path, monkeypatch):
    line = [out, "--size", "150KB", "--measurements", tmp_path / "kept.gguf", *text, "--chunks", 1]
    interrupted(ggrt, monkeypatch, *line)
    usage = shutil.disk_usage(out.parent)._replace(free=140_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "resuming" in ggrt("quantize", MODEL.path, *line).err
    assert out.stat().st_size > usage.free


@pytest.mark.slow
def test_every_type_is_calibrated_and_llama_cpp_runs_it(ggrt, text, out):
    def perplexity(path):
        log = "".join(oracle("llama-perplexity", "-m", path, *text[:-1], "--chunks", 2))
        return float(re.search(r"PPL = (\S+)", log)[1])

    model = TinyModel(
        weight_type=TensorType.F16, blocks=4, width=256, heads=8, head_size=32, feed_forward=256
    )
    matrices = [each.name for each in matrices_of(Header.read(model.path)) if each.block is not None]
    wanted = dict(zip(matrices[: len(WRITTEN_TYPES)], WRITTEN_TYPES, strict=True))
    rules = [word for name, kind in wanted.items() for word in ("--tensor-type", f"{name}={kind.name}")]
    assert ggrt("quantize", model.path, out, "F16", *rules, *text, "--chunks", 8).out
    before, after = (read_gguf(path).tensors for path in (model.path, out))
    for name, kind in wanted.items():
        error = (
            np.square(floats(after[name]) - floats(before[name])).sum()
            / np.square(floats(before[name])).sum()
        )
        assert after[name].type is kind and error < 4.0 ** (
            1.1 - min(8, 8 * kind.block_bytes / kind.block_size)
        )
    assert 0.5 < perplexity(out) / perplexity(model.path) < 2


def test_a_codebook_type_is_aimed_so_that_it_shrinks_the_weights_less(ggrt, text, out, monkeypatch):
    def shortfall():
        assert ggrt("quantize", model.path, out, "F16", "--tensor-type", "ffn_down=iq2_xs", *text).out
        before, after = (floats(read_gguf(p).tensors["blk.0.ffn_down.weight"]) for p in (model.path, out))
        return 1 - np.vdot(before, after) / np.vdot(before, before)

    model = TinyModel(blocks=1, feed_forward=256)
    aimed = shortfall()
    monkeypatch.setattr(slabs, "_STRETCH", 0)
    assert 0 < aimed < 0.8 * shortfall()


def test_another_command_leaves_an_unfinished_one_alone(ggrt, text, out, unbroken, monkeypatch):
    interrupted(ggrt, monkeypatch, out, "Q4_0", *text)
    assert "starts from the beginning" in ggrt("quantize", MODEL.path, out, "Q4_0", *text, "--chunks", 2).err
    usage = shutil.disk_usage(out.parent)._replace(free=1000)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        assert "its disk has 0 MiB" in ggrt("quantize", MODEL.path, out, "Q4_0", *text).refusal(1)
    assert "resuming" in ggrt("quantize", MODEL.path, out, "Q4_0", *text).err
    assert out.read_bytes() == unbroken


@pytest.mark.parametrize(
    ("value", "cause"), [(1e30, "input of blk.1.attn_q"), (np.nan, "tensor blk.1.attn_norm")]
)
def test_a_faulty_model_is_named_and_leaves_nothing(ggrt, text, out, tmp_path, value, cause):
    tensors = {"blk.1.attn_norm.weight": np.full(MODEL.width, value, np.float32)}
    result = ggrt("quantize", replace(MODEL, tensors=tensors).write(tmp_path / "m.gguf"), out, "Q4_0", *text)
    assert (result.status, names(out.parent)) == (1, [])
    assert cause in result.err.splitlines()[-1]


def test_sampled_text_is_seeded_kept_and_joins_a_file(ggrt, text, out, tmp_path, monkeypatch):
    def made(*flags):
        assert ggrt(
            "quantize", model.path, out, "Q4_0", "--sample-text", "-c", 128, "--chunks", 4, "-t", 1, *flags
        ).out
        return out.read_bytes()

    model = TinyModel(weight_type=TensorType.F16, keys={"tokenizer.chat_template": TEMPLATE})
    monkeypatch.setattr(sampled, "cache_folder", lambda _: tmp_path / "samples")
    assert ggrt("quantize", model.path, out, "Q4_0", "--sample-text", "--dry-run").out
    assert not (tmp_path / "samples").exists()
    first = made()
    (kept,) = (tmp_path / "samples").iterdir()
    texts, piece = json.loads(kept.read_text())["texts"], Header.read(model.path).tokenizer.piece
    assert b"".join(map(piece, texts["0"])).strip().startswith(b"The history")
    assert b"".join(map(piece, texts["1"])).strip().startswith(b"[user] Why is the sky")

    monkeypatch.setattr(sampled, "_PARALLEL", [3])
    kept.write_text(json.dumps({"texts": {"0": [10**6]}}))
    assert made() == first
    with monkeypatch.context() as patch:
        patch.setattr(sampled, "Loop", None)
        assert made() == first
    made(*text[:2])
    keys = read_gguf(out).metadata
    assert keys["quantize.calibration.datasets"] == ["private.txt", "sampled by the model"]
    assert keys["quantize.calibration.chunks"] == 4 + 16


def test_a_text_gets_sampled_ones_beside_it_unless_there_is_no_room(ggrt, text, out, unbroken, monkeypatch):
    monkeypatch.setattr(sampled, "cache_folder", lambda _: out.parent / "samples")
    with monkeypatch.context() as patch:
        patch.setattr(sampled, "_PARALLEL", [])
        assert "no memory" in ggrt("quantize", MODEL.path, out, "Q4_0", *text[:-1], "--sample-text").refusal(
            1
        )
        assert "only the given text" in ggrt("quantize", MODEL.path, out, "Q4_0", *text[:-1]).err
    assert out.read_bytes() == unbroken
    assert ggrt("quantize", MODEL.path, out, "Q4_0", *text[:-1], "--chunks", 2).out
    assert read_gguf(out).metadata["quantize.calibration.chunks"] == 2 + 16


def test_an_encoder_needs_a_text(ggrt, text, out):
    result = ggrt("quantize", model_path("bert"), out, "Q4_0", *text[:-1])
    assert result.out and "sampl" not in result.err
    refusal = ggrt("quantize", model_path("bert"), out, "Q4_0", "--sample-text", "-c", 32).refusal(1)
    assert "does not write text" in refusal


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["Q4_0", "-ngl", 0], 2, "needs a text"),
        (["Q4_0", "--sample-text", "--parse-special"], 2, "needs a text from -f"),
        (["COPY", "--sample-text"], 2, "other than COPY"),
        (["Q4_0", "--sample-text", "--imatrix", "i.gguf"], 1, "give only one"),
        (["Q4_0", "--sample-text", "-c", 4], 1, "a larger -c"),
    ],
)
def test_flags_that_cannot_be_used_are_refused(ggrt, out, flags, status, cause):
    assert cause in ggrt("quantize", MODEL.path, out, *flags).refusal(status)
    assert not names(out.parent)
