"""The judge is judged: it must pass a backend that rounds all it may, and fail each planted fault."""

import inspect
from dataclasses import replace

import numpy as np
import pytest

from ggrt.formats.blocks import TensorType
from ggrt.graph import ops
from tests.ops.harness import Mismatch, check
from tests.ops.scenario import steps_of
from tests.ops.table import CASES
from tests.reference import ops as reference
from tests.reference.backend import NumpyBackend
from tests.reference.rounding_backend import RoundingBackend, to_f16, to_int8

SMALL_CASES = [case for case in CASES if not case.large]


class FaultyBackend(NumpyBackend):
    """`fault(op, inputs, run)` stands in for ops of one kind, where `run(op, inputs)` is the right thing."""

    def __init__(self, kind, fault):
        super().__init__()
        self._kind, self._fault = kind, fault

    def evaluate(self, op, inputs, batch, caches):
        def run(op, inputs):
            return reference.evaluate(op, inputs, batch, caches)

        return self._fault(op, inputs, run) if isinstance(op, self._kind) else run(op, inputs)


def with_op(**changes):
    return lambda op, inputs, run: run(replace(op, **changes), inputs)


def with_input(change):
    return lambda op, inputs, run: run(op, [change(inputs[0]), *inputs[1:]])


def with_outputs(change):
    return lambda op, inputs, run: [change(output) for output in run(op, inputs)]


def wider_window(op, inputs, run):
    return run(replace(op, window=op.window + 1), inputs)


def latest_of_ties(op, inputs, run):
    choices, gains = run(op, [inputs[0][:, ::-1]])
    return inputs[0].shape[1] - 1 - choices, gains


def write_past_the_end(op, inputs, run):
    np.lib.stride_tricks.as_strided(inputs[0], (22, inputs[0].shape[1]), inputs[0].strides)[-1, 0] = 0
    return run(op, inputs)


def read_a_dead_row(op, inputs, run):
    dead = np.lib.stride_tricks.as_strided(inputs[0], (len(inputs[0]) + 1, 1), inputs[0].strides)[-1]
    return [run(op, inputs)[0] + 0 * dead]


def overwrite_the_input(op, inputs, run):
    outputs = run(op, inputs)
    inputs[0][:] = 0
    return outputs


FAULTS = {
    "codes clipped to 126": (
        "matmul-Q8_0",
        ops.MatMul,
        with_input(lambda x: x - x * (x == x.max(initial=0)) / 127),
    ),
    "a product out by 0.1%": ("matmul-Q4_K", ops.MatMul, with_outputs(lambda y: y * 1.001)),
    "no bias": ("matmul-Q4_0-rows=131", ops.MatMul, with_op(bias=None)),
    "an expert out by 0.1%": ("expert_matmul-Q4_0", ops.ExpertMatMul, with_outputs(lambda y: y * 1.001)),
    "a norm in f16": ("norm-width=33", ops.Norm, with_outputs(to_f16)),
    "no epsilon": ("norm-width=33", ops.Norm, with_op(epsilon=1e-30)),
    "an unstable sort": ("route-experts=60", ops.Route, latest_of_ties),
    "NaN as a score of 0": ("route-experts=60", ops.Route, with_input(np.nan_to_num)),
    "no divisors": ("rope-heads=2", ops.Rope, with_op(divisors=None)),
    "a window one too wide": ("long_context-8-kv_heads=1", ops.Attention, wider_window),
    "no sinks": ("prompt-64-kv_heads=2-group=2-sinks", ops.Attention, with_op(sinks=None)),
    "queries in int8": ("prompt-64-kv_heads=2-group=3", ops.Attention, with_input(to_int8)),
    "keys not rotated back": ("shift-64", ops.CacheShift, with_op(rope=None)),
    "a write past the end": ("add-width=7", ops.Add, write_past_the_end),
    "a read of a dead row": ("add-width=7", ops.Add, read_a_dead_row),
    "an input overwritten": ("add-width=7", ops.Add, overwrite_the_input),
}


@pytest.mark.parametrize("case", SMALL_CASES, ids=lambda case: case.name)
@pytest.mark.slow
def test_every_allowed_rounding_passes(case):
    check(RoundingBackend(buckets=(2,)), case)


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name):
    prefix, kind, fault = FAULTS[name]
    case = next(case for case in CASES if case.name.startswith(prefix))
    with pytest.raises(Mismatch):
        check(FaultyBackend(kind, fault), case)


def test_f16_is_refused_unless_allowed():
    case = next(case for case in CASES if case.name.startswith("matmul-F32-rows=131"))
    with pytest.raises(Mismatch, match="MatMul is wrong"):
        check(RoundingBackend(), case, half=False)


def test_streamed_weights_are_not_loaded():
    backend = NumpyBackend()
    loaded, load = [], backend.load
    backend.load = lambda weights: loaded.extend(weights) or load(weights)
    check(backend, CASES[0], streamed=True)
    assert backend.ran and not loaded and not backend.open


def test_the_table_has_every_op_and_every_type():
    steps = (step for case in SMALL_CASES for step in case.build(np.random.default_rng(0)))
    used = [node.op for step in steps for node in step.routine.nodes]
    kinds = {kind for _, kind in inspect.getmembers(ops, inspect.isclass) if issubclass(kind, ops.Op)}
    assert {type(op) for op in used} == kinds - {ops.Op, ops.SlotOp, ops.StateOp, ops.Scan, ops.CacheOp}
    for kind in (ops.Embed, ops.MatMul, ops.ExpertMatMul):
        assert {op.weights[0].type for op in used if type(op) is kind} == set(TensorType)
    assert len({case.name for case in CASES}) == len(CASES)


def test_near_ties_leave_few_rows_of_a_mixture_unjudged():
    mixtures = [case for case in CASES if case.name.startswith("mixture")]
    results = [x for case in mixtures for step in steps_of(case, True) for x in step.expected.values()]
    assert np.concatenate([np.isinf(x.variance).any(-1) for x in results]).mean() < 0.05
