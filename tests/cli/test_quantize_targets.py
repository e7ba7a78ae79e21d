import math
import re
import subprocess
import sys
from dataclasses import replace

import gguf
import numpy as np
import pytest

from ggrt.converting import convert_folder
from ggrt.embedding.embedder import normalised
from ggrt.formats.blocks import TensorType
from ggrt.formats.gguf_file import read_gguf
from ggrt.quantizing import measuring
from ggrt.quantizing.samples import Measured
from tests.cli.process import command, oracle
from tests.cli.test_quantize import imatrix_for
from tests.convert.quantizing import floats
from tests.embedding.checkpoints import write_case
from tests.embedding.running import results
from tests.outside import llama_cpp
from tests.tiny.builder import TinyModel
from tests.tiny.hybrids import HybridModel

MODEL = TinyModel(weight_type=TensorType.F16, blocks=4)
WORDS = ["in", "the", "end", "one", "of", "three", "rowers", "ran", "boat", "on", "sand", "and", "then"]
LINES = [" ".join(words) for words in np.random.default_rng(0).choice(WORDS, (60, 12))]


@pytest.fixture
def text(tmp_path, monkeypatch):
    monkeypatch.setattr(measuring, "cache_folder", lambda purpose: tmp_path / "cache" / purpose)
    (tmp_path / "text.txt").write_text("\n".join(LINES))
    return ["-f", tmp_path / "text.txt", "-c", 64, "--chunks", 4]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "q.gguf"


def bits_of(path):
    tensors = gguf.GGUFReader(path).tensors
    return 8 * sum(tensor.n_bytes for tensor in tensors) / sum(tensor.n_elements for tensor in tensors)


@pytest.mark.parametrize("model", [MODEL, replace(MODEL, experts=3, stacked=False, tied=True, blocks=2)])
def test_targets_are_met_from_one_measuring(ggrt, text, out, model, monkeypatch):
    assert "measuring 4 chunks of 64" in ggrt("quantize", model.path, out, "--bpw", 6, *text).err
    assert 0.99 * 6 <= bits_of(out) <= 6
    monkeypatch.delattr(measuring, "backpropagate")
    for size in (110_000, 150_001):
        assert ggrt("quantize", model.path, out, "--size", f"{size}B", *text).out
        assert 0.99 * size <= out.stat().st_size <= size
    assert "of the target" in ggrt("quantize", model.path, out, "--size", "9TiB", *text).err
    assert bits_of(out) == bits_of(model.path)


def figure(report, name):
    return float(re.search(f"{name}.*: (.*)", report)[1])


def test_llama_cpp_finds_the_reported_divergence_and_less_than_its_own(ggrt, text, out, tmp_path):
    def divergence(path):
        log, _ = oracle("llama-perplexity", "-m", path, *scoring, "--kl-divergence")
        return float(re.search(r"Mean +KLD: +(\S+)", log)[1])

    theirs, kept, text = tmp_path / "theirs.gguf", ["--measurements", tmp_path / "kept.gguf"], text[:4]
    scoring = [*text, "-t", 1, "--kl-divergence-base", tmp_path / "base"]
    subprocess.run([llama_cpp("llama-quantize"), MODEL.path, theirs, "Q5_0", "1"], capture_output=True)
    oracle("llama-perplexity", "-m", MODEL.path, *scoring)
    line = ["quantize", MODEL.path, out, "--size", f"{theirs.stat().st_size}B", *kept]
    measured, calibrated = figure(ggrt(*line, *text).out, "KL divergence on .* held-out"), divergence(out)
    assert calibrated == pytest.approx(measured, rel=0.3)
    expected, plain = figure(ggrt(*line).out, "expected KL"), divergence(out)
    assert plain == pytest.approx(expected, rel=0.25)
    assert calibrated < plain < 0.85 * divergence(theirs)


def test_held_out_chunks_are_neither_measured_nor_calibrated_on(ggrt, text, out):
    report = ggrt("quantize", MODEL.path, out, "--bpw", 6, *text[:4], "--chunks", 8, "--no-sample-text")
    assert "measuring 7 chunks" in report.err and "on 31 held-out tokens" in report.out
    assert read_gguf(out).metadata["quantize.calibration.chunks"] == 7


def test_the_file_is_labelled_by_its_bits_until_it_is_quantized_again(ggrt, text, out, tmp_path):
    assert ggrt("quantize", MODEL.path, out, "--bpw", 6, *text).out
    assert f"{round(bits_of(out), 2)}bpw" in ggrt("info", out).out
    assert ggrt("quantize", "--allow-requantize", out, tmp_path / "again.gguf", "Q8_0").out
    assert "bpw" not in ggrt("info", tmp_path / "again.gguf").out.replace(str(tmp_path), "")


def test_an_interrupted_measuring_resumes_to_the_same_bytes(ggrt, text, out, tmp_path, monkeypatch):
    def interrupting(*arguments, **options):
        backpropagate(*arguments, **options)
        if next(chunks) == 3:  # the other languages come after the first chunk
            raise KeyboardInterrupt

    kept, whole = tmp_path / "kept.gguf", tmp_path / "whole.gguf"
    assert ggrt("quantize", MODEL.path, whole, "--bpw", 5.5, *text, "-t", 1).out
    backpropagate, chunks = measuring.backpropagate, iter(range(6))
    monkeypatch.setattr(measuring, "backpropagate", interrupting)
    line = ["quantize", MODEL.path, out, "--bpw", 5.5, "--measurements", kept]
    assert ggrt(*line, *text).status == 130
    assert "only 2 of its 4 chunks" in ggrt(*line).refusal(1)
    assert "resuming after chunk 2" in ggrt(*line, *text, "--dry-run").err
    assert not out.exists()
    assert ggrt(*line, *text).out
    assert out.read_bytes() == whole.read_bytes()
    assert [kept.read_bytes()] == [path.read_bytes() for path in tmp_path.glob("cache/*/*")]


def test_parquet_gives_the_texts_measurements(ggrt, text, out, tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"id": range(60), "body": LINES}), tmp_path / "data")
    assert ggrt("quantize", MODEL.path, out, "--bpw", 6, *text).out
    again = ggrt(
        "quantize", MODEL.path, out, "--bpw", 7, "-f", tmp_path / "data", "--column", "body", *text[2:]
    )
    assert "using the measurements in" in again.err


def test_an_imatrix_shares_in_the_importances(ggrt, text, out, tmp_path):
    def errors_in_favoured_columns(*flags):
        assert ggrt("quantize", MODEL.path, out, "--bpw", 6, "--tensor-type", "up=q4_1", *flags, *kept).out
        before, after = (floats(read_gguf(path).tensors["blk.0.ffn_up.weight"]) for path in (MODEL.path, out))
        return np.square(after - before)[:, ::8].sum()

    kept = ["--measurements", tmp_path / "kept.gguf"]
    assert ggrt("quantize", MODEL.path, out, "--bpw", 6, *kept, *text, "--dry-run").out
    imatrix = imatrix_for(MODEL, tmp_path / "i.gguf")
    assert errors_in_favoured_columns("--imatrix", imatrix) < 0.8 * errors_in_favoured_columns()


def test_flags_pin_matrices_and_quantized_ones_stay(ggrt, text, out, tmp_path):
    def types():
        return {name: tensor.type.name for name, tensor in read_gguf(out).tensors.items()}

    flags = ["--head-bits", 6, "--tensor-type", "0.attn_q=f16"]
    assert "so it gets 8" in ggrt("quantize", MODEL.path, out, "--bpw", 6, *flags, *text).err
    assert (types()["output.weight"], types()["blk.0.attn_q.weight"]) == ("Q8_0", "F16")
    assert 0.99 * 6 <= bits_of(out) <= 6
    source = out.rename(tmp_path / "source.gguf")
    before = {name: tensor.type.name for name, tensor in read_gguf(source).tensors.items()}
    assert ggrt("quantize", source, out, "--bpw", 5.85, *text).out
    assert [name for name in before if before[name] != types()[name]] == ["blk.0.attn_q.weight"]
    source = out.rename(source)
    assert "quantized already" in ggrt("quantize", source, out, "--bpw", 5, *text).refusal(1)
    assert ggrt("quantize", source, out, "--bpw", 5, "--head-bits", 4, "--allow-requantize", *text).out
    assert types()["output.weight"] in ("Q4_0", "Q4_1", "IQ4_NL", "MXFP4")


def test_a_target_out_of_reach_is_refused_with_one_that_works(ggrt, text, out, tmp_path):
    least = re.search(
        r"--bpw (\S+) or more", ggrt("quantize", MODEL.path, out, "--bpw", 3, *text).refusal(1)
    )[1]
    assert not (tmp_path / "cache").exists()
    assert ggrt("quantize", MODEL.path, out, "--bpw", least, *text).out
    assert math.ceil(100 * bits_of(out)) == round(100 * float(least))


def test_a_recurrent_model_meets_its_target(ggrt, text, out, tmp_path):
    model = HybridModel(blocks=2, weight_type=TensorType.F16).path
    line = ["quantize", model, out, "--bpw", 7, "--measurements", tmp_path / "kept.gguf"]
    assert ggrt(*line, *text, "--dry-run").out
    assert 0 < figure(ggrt(*line).out, "expected KL") < 1
    assert 0.99 * 7 <= bits_of(out) <= 7


def with_errors_redrawn(source, quant, seed):
    """Return a copy of a model of floats whose weights have a quant's errors, each with a random sign."""
    random, content = np.random.default_rng(seed), bytearray(source.read_bytes())
    rounded = read_gguf(quant).tensors
    for name, tensor in read_gguf(source).tensors.items():
        errors = floats(rounded[name]) - floats(tensor)
        stored = np.frombuffer(content, f"<f{tensor.type.block_bytes}", errors.size, tensor.offset)
        stored += errors.ravel() * random.choice((-1, 1), errors.size)
    (path := source.with_name(f"redrawn-{seed}.gguf")).write_bytes(content)
    return path


@pytest.mark.parametrize(
    ("name", "measure"),
    [("bert", "cosine distance"), ("cross-encoder", "RMS change"), ("Qwen3-Reranker", "RMS change")],
)
def test_an_embedder_loses_about_what_is_reported(ggrt, text, out, tmp_path, monkeypatch, name, measure):
    def loss(quant, query="the sand", passages=tuple(line[:14] for line in LINES)):
        before, after = (results(path, passages, query=query) for path in (source, quant))
        if name == "bert":
            return 1 - np.vecdot(normalised(before, 2), normalised(after, 2)).mean()
        if name.startswith("Qwen3"):
            before, after = (np.log(chances / (1 - chances)) for chances in (before, after))
        return np.sqrt(np.square(after - before).mean())

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 32}
    sizes["num_key_value_heads"] = 1 if name.startswith("Qwen3") else 2
    convert_folder(write_case(tmp_path, name, sizes), source := tmp_path / "source.gguf", TensorType.F16)
    line = ["quantize", source, out, "--bpw", 10, "--measurements", tmp_path / "kept.gguf"]
    pairs, framed = [], Measured._pooling
    monkeypatch.setattr(Measured, "_pooling", lambda self, *pair: pairs.append(pair) or framed(self, *pair))
    measured = figure(ggrt(*line, *text[:2], "-c", 32, "--chunks", 8).out, f"{measure}.* on 5 held-out texts")
    held_out = [loss(out, query, [passage]) for query, passage in pairs[-5:]]
    assert 0.5 < measured / (np.mean(held_out) if name == "bert" else np.sqrt(np.square(held_out).mean())) < 2
    expected = figure(ggrt(*line).out, f"expected {measure}")
    # One file shifts all of these scores alike, so its loss is a single draw. The mean is predicted.
    losses = [loss(with_errors_redrawn(source, out, seed)) for seed in range(16)]
    assert 0.5 < expected / np.sqrt(np.square(losses).mean()) < 2
    assert bits_of(out) <= 10


def test_wrong_measurements_are_refused_and_left_alone(ggrt, text, out, tmp_path):
    kept = tmp_path / "kept.gguf"
    line = [out, "--bpw", 6, "--measurements", kept]
    assert ggrt("quantize", MODEL.path, *line, *text).out
    good = kept.read_bytes()
    assert "another model" in ggrt("quantize", replace(MODEL, seed=1).path, *line, *text).refusal(1)
    assert "another text" in ggrt("quantize", MODEL.path, *line, *text[:4]).refusal(1)
    assert "not a model" in ggrt("quantize", kept, out, "Q4_0").refusal(1)
    version, start = b"version\4\0\0\0", read_gguf(kept).tensors["output.weight.rows"].offset
    for damaged, cause in [
        (good[:-100], "--measurements"),
        (good.replace(version + b"\3", version + b"\4"), "another version"),
        (good.replace(b"output.weight.rows", b"output.weight.rots"), "output.weight.rows is missing"),
        (good[:start] + b"\xff" * 4 + good[start + 4 :], "not finite"),
        (MODEL.path.read_bytes(), "holds no measurements"),
    ]:
        kept.unlink()
        kept.write_bytes(damaged)
        assert cause in ggrt("quantize", MODEL.path, *line, *text).refusal(1)
        assert kept.read_bytes() == damaged


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "blk.1.ffn_norm.weight holds"), (3e38, "in chunk 1")])
def test_a_broken_model_is_refused(ggrt, text, out, tmp_path, value, cause):
    model = replace(MODEL, tensors={"blk.1.ffn_norm.weight": np.full(64, value, np.float32)})
    assert cause in ggrt("quantize", model.write(tmp_path / "m.gguf"), out, "--bpw", 6, *text).refusal(1)
    assert not list(tmp_path.glob("cache/*/*"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak as Linux counts it")
@pytest.mark.slow
def test_long_samples_stay_within_the_memory_that_a_refusal_asks_for(out, tmp_path):
    (tmp_path / "long.txt").write_text("\n".join(LINES * 5))
    model = replace(MODEL, context=4096, blocks=2, heads=2, head_size=32, feed_forward=1024)
    line = command("quantize", model.path, out, "--bpw", 6, "-f", tmp_path / "long.txt", "-c", 4096, "-t", 2)
    line += ["--chunks", "1", "--measurements", tmp_path / "kept.gguf", "--memory"]
    refusal = subprocess.run([*line, "100MiB"], capture_output=True, text=True).stderr
    enough = int(re.search(r"--memory (\d+)MiB", refusal)[1])
    # A process inherits its parent's peak, so a small one stands between.
    watch = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); "
    watch += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    run = subprocess.run([sys.executable, "-c", watch, *line, f"{enough}MiB"], capture_output=True, text=True)
    assert "1 chunks of 4096 tokens" in run.stderr
    assert int(run.stdout.split()[-1]) << 10 <= enough << 20


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("OUT --bpw 6", 2, "give a text with -f"),
        ("OUT Q4_0 --bpw 6 -f TEXT", 1, "name a folder for several"),
        ("OUT --bpw nan -f TEXT", 2, "not a number from 1 to 32"),
        ("OUT --bpw 6 --size 1GiB -f TEXT", 1, "name a folder for several"),
        ("OUT --bpw 6 --pure -f TEXT", 2, "cannot be used together"),
        ("OUT Q4_0 --head-bits 8", 2, "--head-bits needs --bpw or --size"),
        ("OUT --bpw 6 --measurements absent -c 64", 2, "-c needs a text"),
        ("OUT --bpw 6 --measurements absent", 1, "does not exist"),
        ("OUT --bpw 6 --measurements OUT -f TEXT", 1, "cannot hold both"),
        ("OUT --bpw 6 --measurements absent/m.gguf -f TEXT", 1, "not a folder"),
        ("OUT --bpw 6 --head-bits 8 --tensor-type ^output=q4_0 -f TEXT", 1, "both decide"),
        ("OUT --size 0B -f TEXT", 1, "--size 1MiB or more"),
        ("TEXT --bpw 6 -f TEXT", 1, "is an input"),
    ],
)
def test_bad_command_lines(ggrt, text, out, words, status, cause):
    arguments = [{"TEXT": text[1], "OUT": out}.get(word, word) for word in words.split()]
    assert cause in ggrt("quantize", MODEL.path, *arguments).refusal(status)
