from pathlib import Path

import pytest

from ggrt.formats.blocks import TensorType
from tests.outside import llama_cpp
from tests.tiny.builder import TinyModel
from tools import compare_quantizers


@pytest.mark.parametrize(
    ("flags", "labels"),
    [(["--imatrix", "--rounds", 1], ["Q5_0"]), (["--sizes", "Q5_0"], ["Q5_0", "`--bpw` as Q5_0"])],
)
def test_against_llama_quantize(tmp_path, capsys, flags, labels):
    text, plot = tmp_path / "text", tmp_path / "plot.svg"
    text.write_text("".join(f"Line {number} of the text.\n" for number in range(120)))
    model = TinyModel(weight_type=TensorType.F16, context=512).path
    words = ["-m", model, "-f", text, "--test", text, "--llama-cpp", Path(llama_cpp("llama-quantize")).parent]
    words += ["--work", tmp_path / "work", "--types", "Q5_0", "-t", 1, "--chunks", 1, "--plot", plot]
    compare_quantizers.main([*map(str, words + flags)])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:-2]]
    assert [row[:2] for row in rows] == [[model.stem, label] for label in labels]
    for row in rows:
        assert float(row[2].removesuffix("x")) == pytest.approx(1, abs=0.01)
        ours, theirs, ratio = map(float, row[3].removesuffix("x").split()[::2])
        assert ratio == pytest.approx(ours / theirs, rel=0.05)
    assert "llama-quantize --imatrix" in plot.read_text()
