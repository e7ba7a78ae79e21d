"""Measurements take hours, so every release must open those of the first."""

import hashlib
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest

from ggrt.datasets.corpus import Corpus
from ggrt.evaluate.texts import bos_of, tokens_of
from ggrt.evaluate.windows import Windows
from ggrt.formats.blocks import TensorType
from ggrt.quantizing import measuring
from ggrt.quantizing.matrices import matrices_of
from ggrt.quantizing.measurements import Measurements, Subject
from ggrt.quantizing.measuring import read_finished
from ggrt.runtime.header import Header
from tests.cli.test_quantize_targets import LINES, bits_of
from tests.tiny.builder import TinyModel

MODEL = TinyModel(weight_type=TensorType.F16, blocks=1, experts=3)
VERSION_1 = Path(__file__).with_name("measurements-v1.bin")  # of MODEL and LINES, at -c 64 --chunks 4
VERSION_2 = Path(__file__).with_name("measurements-v2.bin")  # at -c 64, and stopped before its last chunk


def test_version_1_is_known_for_its_model_and_text(ggrt, tmp_path):
    text, out = tmp_path / "text.txt", tmp_path / "q.gguf"
    text.write_text("\n".join(LINES))
    line = ["quantize", MODEL.path, out, "--bpw", 6, "--measurements", VERSION_1]
    assert "using the measurements in" in ggrt(*line, "-f", text, "-c", 64, "--chunks", 4).err
    assert 0.99 * 6 <= bits_of(out) <= 6


@pytest.mark.parametrize("cached", [False, True])
def test_version_2_goes_on_with_the_chunks_that_it_began_with(ggrt, tmp_path, monkeypatch, cached):
    text, kept = tmp_path / "text.txt", tmp_path / "3ebb624ef3484df6.gguf"  # its name in the cache
    text.write_text("\n".join(LINES))
    kept.write_bytes(VERSION_2.read_bytes())
    monkeypatch.setattr(measuring, "cache_folder", lambda purpose: tmp_path)
    line = ["quantize", MODEL.path, tmp_path / "q.gguf", "--bpw", 6, "-f", text, "-c", 64, "--dry-run"]
    assert "resuming after chunk 31" in ggrt(*line, *[] if cached else ["--measurements", kept]).err
    model = Header.read(MODEL.path)
    before, after = (
        Measurements.read(VERSION_2, model, matrices := matrices_of(model)),
        read_finished(model, matrices, kept),
    )
    for matrix in matrices:
        assert 1 < after.sums[matrix].rows.sum() / before.sums[matrix].rows.sum() < 1.2


@pytest.mark.parametrize(("pooling", "context"), [(None, 200), (1, 64)])
def test_earlier_versions_are_known_for_a_long_text_and_for_a_decoder_that_pools(
    ggrt, tmp_path, pooling, context
):
    model = replace(MODEL, keys={"llama.pooling_type": pooling}).path
    header, text, kept = Header.read(model), tmp_path / "text.txt", tmp_path / "kept.gguf"
    text.write_text("\n".join(LINES * 20))
    # The chunks and the subject as 0.1.0 made them.
    whole = Windows.halves(tokens_of(header, Corpus((text,))), context, bos_of(header), None)
    count = 16_384 // context
    assert len(whole) > 2 * count + 1
    chunks = replace(whole, tokens=whole.tokens[np.arange(count) * len(whole) // count]).chunks()
    digest = hashlib.sha256(np.array([chunk.tokens for chunk in chunks], "<i4").tobytes()).hexdigest()
    sums = Measurements.read(VERSION_1, Header.read(MODEL.path), matrices_of(header)).sums
    Measurements(Subject(header.digest, digest, count, count * whole.scored), count - 1, sums).write(kept)
    line = ["--bpw", 6, "--measurements", kept, "-f", text, "-c", context, "-t", 1, "--dry-run"]
    result = ggrt("quantize", model, tmp_path / "q.gguf", *line)
    assert f"resuming after chunk {count - 1}" in result.err and "expected KL" in result.out


def test_version_1_is_read_whole():
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(VERSION_1).tensors}
    model = Header.read(MODEL.path)
    for matrix, found in read_finished(model, matrices_of(model), VERSION_1).sums.items():
        for part in ("rows", "columns", "rounding"):
            assert np.array_equal(getattr(found, part), stored.pop(f"{matrix.name}.{part}"))
    assert not stored


def test_damage_that_leaves_plausible_numbers_is_noticed(ggrt, tmp_path):
    content = bytearray(VERSION_1.read_bytes())
    content[gguf.GGUFReader(VERSION_1).tensors[0].data_offset] ^= 1
    (tmp_path / "measured").write_bytes(content)
    line = ["quantize", MODEL.path, tmp_path / "q.gguf", "--bpw", 6, "--measurements", tmp_path / "measured"]
    assert "damaged" in ggrt(*line).refusal(1)
