"""What the cache's types store and read back, against the `gguf` package's encoders and decoders."""

from typing import NamedTuple

import gguf
import numpy as np
import pytest

from ggrt.cpu.cache_rows import Panels
from ggrt.cpu.compiler import Kernel, kernel_function
from ggrt.cpu.isa import available_isas
from ggrt.cpu.kernels.entries import KEY_PANEL, codec, expanders
from ggrt.cpu.native import pack_arguments
from ggrt.formats.blocks import CACHE_TYPES, TensorType
from tests.cpu.emulation import EMULATED
from tests.cuda.dealing import EXHAUSTIVE
from tests.reference.ops import hadamard

SIZE = 96
ISAS = [*available_isas(), *EMULATED]
# Only IQ4_NL has code that differs between instruction sets. The op table has the common types.
RARE = [TensorType[name] for name in ("BF16", "Q5_1", "Q5_0", "Q4_1", "IQ4_NL")]
RUNS = [
    pytest.param(isa, kind, id=f"{isa.name}-{kind.name}", marks=pytest.mark.slow)
    for isa in ISAS
    for kind in CACHE_TYPES
    if EXHAUSTIVE or kind is TensorType.IQ4_NL or (isa is ISAS[0] and kind in RARE)
]


class Arguments(NamedTuple):
    floats: int
    rows: int
    panel: int
    of_rows: int
    of_panel: int


def round_trip(isa, kind):
    encode, _, put, _ = codec(isa, kind)
    expand_panels, expand_rows = expanders(isa, kind)
    row_bytes = kind.row_bytes(SIZE)

    def task(a: Arguments, first, last, part, scratch):
        for lane in range(KEY_PANEL):
            encode(a.floats + lane * 4 * SIZE, a.rows + lane * row_bytes, SIZE)
            put(a.rows + lane * row_bytes, a.panel, lane, SIZE)
        expand_rows(a.rows, a.of_rows, KEY_PANEL * SIZE)
        expand_panels(a.panel, a.of_panel, SIZE, 4 * KEY_PANEL)

    return task


def stored(isa, kind, floats):
    """The rows that are stored, the panel of them, and the numbers that attention reads from each."""
    rows, panel = np.zeros((2, KEY_PANEL, kind.row_bytes(SIZE)), np.uint8)
    of_rows, of_panel = np.zeros((2, KEY_PANEL, SIZE), np.float32)
    arguments = Arguments(*(each.ctypes.data for each in (floats, rows, panel, of_rows, of_panel)))
    kernel_function(Kernel(round_trip, (isa, kind)))(pack_arguments(arguments), 0, 1, 0, 0)
    return rows, panel, of_rows, of_panel.reshape(SIZE, KEY_PANEL).T


@pytest.mark.parametrize(("isa", "kind"), RUNS)
def test_entries_are_gguf_blocks_and_round_as_well(isa, kind):
    floats = np.random.default_rng(0).normal(size=(KEY_PANEL, SIZE)).astype(np.float32)
    floats[0], floats[1, 5], floats[2] = 0, 30, np.eye(1, SIZE) * 3  # the last mixes to equal numbers
    rows, panel, of_rows, of_panel = stored(isa, kind, floats)
    theirs = gguf.GGMLQuantizationType[kind.name]
    decoded = gguf.dequantize(rows, theirs)
    np.testing.assert_array_equal(of_rows, decoded)
    np.testing.assert_array_equal(of_panel, decoded)
    np.testing.assert_array_equal(Panels(0, rows.shape[1], kind, KEY_PANEL).to_rows(panel), rows)

    wanted = hadamard(floats).astype(np.float32) if kind.quantized else floats
    if kind is TensorType.IQ4_NL:  # the package cannot encode it, but it must beat the even levels
        theirs = gguf.GGMLQuantizationType.Q4_0
    reference = gguf.dequantize(gguf.quantize(wanted, theirs), theirs)
    assert np.linalg.norm(decoded - wanted) <= 1.001 * np.linalg.norm(reference - wanted)
    assert not decoded[0].any()

    floats[3, 40] = np.array(0x7FFFFFFF, np.uint32).view(np.float32)  # a NaN that rounding up would lose
    assert np.isnan(stored(isa, kind, floats)[2][3, 40])
