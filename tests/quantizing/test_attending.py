"""The moments of the heads' gradients, against what errors really do to attention's result."""

import tracemalloc
from contextlib import closing

import numpy as np
import pytest

from ggrt.graph.graph import Graph
from ggrt.quantizing import slabs
from ggrt.quantizing.gradients.backpropagation import Tape
from ggrt.quantizing.gradients.rule import Run
from ggrt.quantizing.matrices import matrices_of
from ggrt.quantizing.moments.attending import HeadSums, attendings_of, with_sinks
from ggrt.quantizing.rounding import factor_heads
from ggrt.quantizing.workers import Workers
from ggrt.runtime.header import Header
from tests.tiny.builder import TinyModel
from tests.tiny.oracle import MODELS

TOKENS, DRAWS = np.random.default_rng(1).integers(0, 200, 48, np.int32), 300


def kinds(attending):
    return [each.weight.name.split(".")[2] for each in attending.projections]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama", {"attn_q", "attn_k"}),
        ("gpt2", {"attn_qkv"}),
        ("qwen35", {"attn_q", "attn_k"}),
        ("deepseek2", {"attn_q_b", "attn_kv_a_mqa"}),
    ],
)
def test_the_moments_tell_what_an_error_along_a_heads_main_direction_costs(name, expected):
    model, random = Header.read(MODELS[name].path), np.random.default_rng(0)
    attending = next(iter(attendings_of(model.graph).values()))
    assert set(kinds(attending)) == expected
    results = {str(index): value for index, value in enumerate(attending.graph.inputs)}
    (attended,), heads = attending.graph.outputs, HeadSums(attending, matrices_of(model))
    with closing(Workers(1)) as workers:
        run = Run(TOKENS, 0, workers, {})
        values = Tape(Graph(model.graph.nodes, results).computing(results), run, {}).outputs
        unmoved = Tape(attending.graph, run, values).outputs[attended]
        for _ in range(DRAWS):
            heads.add(values, [len(TOKENS)], workers)
        for each, sums in heads.sums.items():
            costs, directions = np.linalg.eigh(sums)
            found, size = 0, 1e-3 * values[each.result].std()
            for _ in range(DRAWS):
                signs = random.choice((-size, size), (len(TOKENS), each.heads, 1))
                errors = (signs * directions[:, :, -1]).reshape(len(TOKENS), -1).astype(np.float32)
                moved = Tape(attending.graph, run, values | {each.result: values[each.result] + errors})
                found += np.square((moved.outputs[attended] - unmoved) / size).sum()
            assert found == pytest.approx(costs[:, -1].sum(), rel=0.1)


def test_keys_that_several_blocks_read_are_not_fitted_to_the_queries_of_one():
    attendings = attendings_of(Header.read(MODELS["gemma4"].path).graph).values()
    found = {(tuple(kinds(each)), bool(each.sources)) for each in attendings}
    assert found == {(("attn_q",), True), (("attn_q",), False)}


@pytest.mark.parametrize("tokens", [512, 16_384])
def test_a_batch_keeps_the_promise_of_memory(tokens):
    model = Header.read(TinyModel(width=512, heads=8, head_size=64, blocks=1).path)
    (attending,), random = attendings_of(model.graph).values(), np.random.default_rng(0)
    values = {
        value: random.standard_normal((tokens, value.width), np.float32)
        for value in (*attending.graph.inputs, *attending.sources)
    }
    with closing(Workers(1)) as workers:
        tracemalloc.start()
        heads = HeadSums(attending, matrices := matrices_of(model))
        with_sinks(values, attending.sources, [tokens])
        heads.add(values, [tokens], workers)
        assert sum(len(heads.factored(matrix)) for matrix in matrices) == 2
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak <= attending.working_bytes(tokens)


def test_slabs_cover_a_fused_matrix_in_order_and_split_no_head(monkeypatch):
    monkeypatch.setattr(slabs, "calibrated_slab_rows", lambda _: 25)
    matrix = next(each for each in matrices_of(Header.read(MODELS["gpt2"].path)) if each.kind == "attn_qkv")
    heads = {8: factor_heads(np.zeros((3, 10, 10)), 1), 38: factor_heads(np.zeros((1, 32, 32)), 1)}
    cut = list(slabs.calibrated_slabs(matrix, 0, None, heads))
    assert [row for slab in cut for row in slab.rows] == list(range(matrix.rows))
    assert [(slab.rows, slab.heads.order.shape) for slab in cut if slab.heads] == [
        (range(8, 28), (2, 10)),
        (range(28, 38), (1, 10)),
        (range(38, 70), (1, 32)),
    ]
