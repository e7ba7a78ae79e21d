"""The op table on every instruction set that this machine has or can emulate.

Unpackers are the same for all, and compiling them is most of the time. So only the first takes every type,
unless GGRT_TEST_EXHAUSTIVE is set. The others take one type for each kind of unpacking and of dot product,
and share out the kinds of attention head. AVX-VNNI is AVX2 but for its products of integers, so it takes
only those.
"""

import itertools

import pytest

from ggrt.cpu.backend import CpuBackend
from ggrt.cpu.isa import available_isas
from ggrt.cpu.isa.vnni import Avx512Vnni, AvxVnni
from tests.cpu.emulation import EMULATED
from tests.cuda.dealing import EXHAUSTIVE
from tests.ops.harness import check
from tests.ops.table import CASES

ISAS = [*available_isas(), *EMULATED[: None if EXHAUSTIVE else 1]]
# The others that have code of their own for floats.
DISTINCT = [isa for isa in ISAS[1:] if isinstance(isa, Avx512Vnni) or not isinstance(isa, AvxVnni)]
HEADS = list(dict.fromkeys(case.variant for case in CASES if case.uses_cache))


def is_dealt(case, isa):
    if case.uses_cache:
        return isa is DISTINCT[HEADS.index(case.variant) % len(DISTINCT)]
    if case.large and case.types:  # these try the indexing of a matrix, which is the same for all
        return False
    return isa in DISTINCT or any(kind.quantized for kind in case.types)


def runs():
    for isa, case in itertools.product(ISAS, CASES):
        fastest, common = isa is ISAS[0], case.has_common_types
        if EXHAUSTIVE or fastest or (common and is_dealt(case, isa)):
            marks = () if fastest and common else pytest.mark.slow
            yield pytest.param(isa, case, id=f"{isa.name}-{case.name}", marks=marks)


@pytest.mark.parametrize(("isa", "case"), list(runs()))
def test_op(isa, case):
    # Three threads divide nothing evenly.
    check(CpuBackend(threads=3, isa=isa), case, half=False)
