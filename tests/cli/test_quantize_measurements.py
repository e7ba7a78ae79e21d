"""Measurements take hours, so every release must open those of the first."""

from pathlib import Path

import gguf
import numpy as np

from ggrt.formats.blocks import TensorType
from ggrt.quantizing.matrices import matrices_of
from ggrt.quantizing.measuring import read_finished
from ggrt.runtime.header import Header
from tests.cli.test_quantize_targets import LINES, bits_of
from tests.tiny.builder import TinyModel

MODEL = TinyModel(weight_type=TensorType.F16, blocks=1, experts=3)
VERSION_1 = Path(__file__).with_name("measurements-v1.bin")  # of MODEL and LINES, at -c 64 --chunks 4


def test_version_1_is_known_for_its_model_and_text(ggrt, tmp_path):
    text, out = tmp_path / "text.txt", tmp_path / "q.gguf"
    text.write_text("\n".join(LINES))
    line = ["quantize", MODEL.path, out, "--bpw", 6, "--measurements", VERSION_1]
    assert "using the measurements in" in ggrt(*line, "-f", text, "-c", 64, "--chunks", 4).err
    assert 0.99 * 6 <= bits_of(out) <= 6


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
