from contextlib import closing

import gguf
import numpy as np
import pytest

from ggrt.formats.blocks import TensorType
from ggrt.graph import ops
from ggrt.quantizing.encoders import encode
from ggrt.quantizing.gradients.products import matmul
from ggrt.quantizing.gradients.rule import Run
from ggrt.quantizing.gradients.sensitivity import no_sensitivities
from ggrt.quantizing.importance import UNIFORM
from ggrt.quantizing.matrices import matrices_of
from ggrt.quantizing.trials import damage_of, left_by_calibration, left_by_heads
from ggrt.quantizing.workers import Workers
from ggrt.runtime.header import Header
from tests.convert.quantizing import floats
from tests.tiny.builder import TinyModel
from tests.tiny.oracle import MODELS


@pytest.mark.parametrize("outlier", [1, 1e5])
def test_a_sample_tells_the_damage_of_the_whole_even_if_one_column_of_one_expert_stands_out(outlier):
    model, kind = Header.read(TinyModel(experts=3).path), TensorType.Q4_1
    matrix = next(matrix for matrix in matrices_of(model) if matrix.kind == "ffn_down_exps")
    random, sums = np.random.default_rng(0), no_sensitivities([matrix])
    by_row, by_column = (random.lognormal(size=part.shape) for part in sums[matrix][:2])
    by_column[1, 5] *= outlier
    whole = by_row[:, :, None] * by_column[:, None]
    sums[matrix].rows[:], sums[matrix].columns[:] = whole.sum(axis=2), whole.sum(axis=1)
    importance, expected = UNIFORM.joined_by(sums), 0
    for expert, weights in enumerate(floats(matrix.tensors[0])):
        data = encode(weights, kind, importance.of(matrix, expert)).data
        errors = gguf.dequantize(data, gguf.GGMLQuantizationType.Q4_1) - weights
        expected += np.vdot(whole[expert], errors**2) / 2
    found = damage_of(model.file.path, matrix, [kind, matrix.type], sums[matrix], importance)
    assert found == {kind: pytest.approx(expected, rel=0.15), matrix.type: 0}


def test_calibration_is_expected_to_gain_from_main_directions_and_not_from_large_columns():
    def left(x):
        with closing(Workers(1)) as workers:
            run = Run(np.zeros(200, np.int32), 0, workers, no_sensitivities([matrix]))
            (y,), backward = matmul(ops.MatMul(weight), run, x)
            backward(random.standard_normal(y.shape, np.float32))
        return left_by_calibration(run.found[matrix])

    model, random = Header.read(TinyModel().path), np.random.default_rng(0)
    matrix = next(matrix for matrix in matrices_of(model) if matrix.kind == "ffn_up")
    weight = next(weight for weight in model.graph.weights if weight.name == matrix.name)
    x = random.standard_normal((200, matrix.columns), np.float32)
    assert left(x) > 0.9
    assert left(x * np.where(np.arange(matrix.columns) == 3, np.float32(1000), 1)) > 0.9
    assert left(x + 5 * x[:, :2] @ x[:2]) < 0.3


def test_heads_are_expected_to_gain_by_their_share_of_a_fused_matrix():
    model = Header.read(MODELS["gpt2"].path)
    matrix = next(matrix for matrix in matrices_of(model) if matrix.kind == "attn_qkv")
    queries, keys, values = (weight for weight in model.graph.weights if weight.name == matrix.name)
    sums = no_sensitivities([matrix])[matrix]
    sums.rows[0, -values.rows :] = 1
    assert left_by_heads(matrix, sums, [queries, keys]) == 1
    sums.rows[0, queries.rows : -values.rows] = 1
    assert left_by_heads(matrix, sums, [queries, keys]) == pytest.approx(1 - 0.55 / 2)
