"""The op table on the stand-in driver."""

import pytest

import ggrt_cuda
from ggrt.formats.blocks import TensorType
from tests.cuda import op_checks
from tests.cuda.dealing import COMMON, EMULATED, EXHAUSTIVE, dealt, every_third, types_for
from tests.cuda.emulated import emulated
from tests.ops.table import CASES

pytestmark = pytest.mark.slow

# As costly to emulate as the other output layers together. test_models.py has a vocabulary of this size.
COSTLIEST = "output_layer-Q6_K-rows=152064-columns=256"


def type_of(case):
    """Of its first matrix, if it has one."""
    return TensorType.__members__.get(case.variant)


def part_of(case):
    """Cases that need the same kernels share a process."""
    if case.large:
        return "large"
    if kind := type_of(case):
        return "common types" if kind in COMMON else "other types"
    return "cache" if case.uses_cache else "others"


def hand(part, sm, cases=CASES):
    """A card's share of one part. Cases of one op, or of one kind of head, stay together."""
    cases = [case for case in cases if part_of(case) == part and (EXHAUSTIVE or case.name != COSTLIEST)]
    if part.endswith("types"):
        return [case for case in cases if type_of(case) in types_for(sm)]
    keys = [case.variant if part == "cache" else case.name.partition("-")[0] for case in cases]
    own = dealt(dict.fromkeys(keys), sm)
    return [case for case, key in zip(cases, keys, strict=True) if key in own]


def run_cases(names, plain, streamed):
    cases = [case for case in CASES if case.name in names]
    for line in op_checks.run(ggrt_cuda.find_gpus()[0], cases, plain=plain, streamed=streamed):
        print(line)


def assert_pass(cases, *, sm, plain=False, streamed=False):
    result = emulated(run_cases, [case.name for case in cases], plain, streamed, sm=sm)
    lines = result.stdout.splitlines()
    assert [line for line in lines if not line.startswith("ok")] == []
    assert len(lines) == len(cases) > 0 and result.counters.launches >= len(cases)
    assert result.counters.faults == 0


@pytest.mark.parametrize("part", ["common types", "other types", "cache", "others", "large"])
@pytest.mark.parametrize("sm", EMULATED)
def test_the_table(sm, part):
    assert_pass(hand(part, sm), sm=sm)


@pytest.mark.parametrize("sm", EMULATED)
def test_without_tensor_cores(sm):
    cases = op_checks.PLAIN_CASES
    common = [case for case in cases if part_of(case) != "other types"]
    # Cards without tensor cores are most like sm_75. sm_90 takes the common types that it lacks.
    on_75 = [case for case in common if type_of(case) in (None, *types_for(75))]
    rest = {75: on_75, 90: [case for case in common if case not in on_75]}.get(sm, [])
    assert_pass(every_third(hand("other types", sm, cases)) + rest, sm=sm, plain=True)


@pytest.mark.parametrize("sm", EMULATED)
def test_with_streamed_weights(sm):
    """Streaming runs the table's own kernels, so a few shapes are enough for a rare type."""
    parts = ["others", *["common types"] * (sm == 90)]
    cases = [case for part in parts for case in hand(part, sm, op_checks.STREAMED_CASES)]
    cases += every_third(hand("other types", sm, op_checks.STREAMED_CASES))
    assert_pass(cases, sm=sm, streamed=True)
