"""What each block type can represent, and where it keeps each bit.

A block is one or more groups of weights, and a weight is `step * level + base`. With one group, its step and
base are F16. With more, each is a small integer, its multiple, times an F16 unit that the block shares.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from ggrt.formats.blocks import TensorType
from ggrt.formats.codebooks import IQ4_LEVELS

# The integers that make up a block, numbered for packing.
CODES, STEP_MULTIPLES, BASE_MULTIPLES = range(256), range(256, 272), range(272, 288)
STEP_UNIT, BASE_UNIT = 288, 289
SLOTS = 290


class Field(NamedTuple):
    """`width` bits of one of those integers, from bit `low` up."""

    slot: int
    low: int
    width: int


class Format(NamedTuple):
    levels: Sequence[int]  # rising; a range if they are evenly spaced
    fields: Sequence[Field]  # from the block's lowest bit to its highest
    has_base: bool = False
    group_size: int = 32
    multiples: range | None = None  # a base made from one is subtracted


def stored_offset(numbers: Sequence[int]) -> int:
    """Return what is added to a number to store it.

    Whole bytes are signed; others count from their lowest.
    """
    return 0 if len(numbers) > 128 else -numbers[0]


def _bits(slots: Iterable[int], width: int, low: int = 0) -> list[Field]:
    return [Field(slot, low, width) for slot in slots]


def _dealt(fields: Sequence[Field], run: int) -> list[Field]:
    """Deal fields out to `run` bytes, one to each in turn, until they are full. Then take the next bytes."""
    held = run * 8 // fields[0].width
    return [
        field
        for start in range(0, len(fields), held)
        for byte in range(run)
        for field in fields[start + byte : start + held : run]
    ]


def _paired(first: Sequence[Field], second: Sequence[Field]) -> list[Field]:
    return list(chain.from_iterable(zip(first, second, strict=True)))


_STEP, _BASE = _bits([STEP_UNIT], 16), _bits([BASE_UNIT], 16)
_NIBBLES = _dealt(_bits(CODES[:32], 4), 16)
_FIFTHS = _bits(CODES[:32], 1, low=4)
_K_PAIRS, _K_NIBBLES = _dealt(_bits(CODES, 2), 32), _dealt(_bits(CODES, 4), 32)
_SIX_BIT_MULTIPLES = [
    *_paired(_bits(STEP_MULTIPLES[:4], 6), _bits(STEP_MULTIPLES[4:8], 2, low=4)),
    *_paired(_bits(BASE_MULTIPLES[:4], 6), _bits(BASE_MULTIPLES[4:8], 2, low=4)),
    *_paired(_bits(STEP_MULTIPLES[4:8], 4), _bits(BASE_MULTIPLES[4:8], 4)),
]

FORMATS = {
    TensorType.Q4_0: Format(range(-8, 8), _STEP + _NIBBLES),
    TensorType.Q4_1: Format(range(16), _STEP + _BASE + _NIBBLES, has_base=True),
    TensorType.Q5_0: Format(range(-16, 16), _STEP + _FIFTHS + _NIBBLES),
    TensorType.Q5_1: Format(range(32), _STEP + _BASE + _FIFTHS + _NIBBLES, has_base=True),
    # Not -128: kernels that move signs from one factor to the other cannot negate it.
    TensorType.Q8_0: Format(range(-127, 128), _STEP + _bits(CODES[:32], 8)),
    TensorType.IQ4_NL: Format(IQ4_LEVELS, _STEP + _NIBBLES),
    TensorType.Q2_K: Format(
        range(4),
        _paired(_bits(STEP_MULTIPLES, 4), _bits(BASE_MULTIPLES, 4)) + _K_PAIRS + _STEP + _BASE,
        has_base=True,
        group_size=16,
        multiples=range(16),
    ),
    TensorType.Q3_K: Format(
        range(-4, 4),
        _dealt(_bits(CODES, 1, low=2), 32)
        + _K_PAIRS
        + _dealt(_bits(STEP_MULTIPLES, 4), 8)
        + _dealt(_bits(STEP_MULTIPLES, 2, low=4), 4)
        + _STEP,
        group_size=16,
        multiples=range(-32, 32),
    ),
    TensorType.Q4_K: Format(
        range(16), _STEP + _BASE + _SIX_BIT_MULTIPLES + _K_NIBBLES, has_base=True, multiples=range(64)
    ),
    TensorType.Q5_K: Format(
        range(32),
        _STEP + _BASE + _SIX_BIT_MULTIPLES + _dealt(_bits(CODES, 1, low=4), 32) + _K_NIBBLES,
        has_base=True,
        multiples=range(64),
    ),
    TensorType.Q6_K: Format(
        range(-32, 32),
        _dealt(_bits(CODES, 4), 64) + _dealt(_bits(CODES, 2, low=4), 32) + _bits(STEP_MULTIPLES, 8) + _STEP,
        group_size=16,
        multiples=range(-128, 128),
    ),
    TensorType.IQ4_XS: Format(
        IQ4_LEVELS,
        _STEP
        + _bits(STEP_MULTIPLES[:8], 2, low=4)
        + _bits(STEP_MULTIPLES[:8], 4)
        + _dealt(_bits(CODES, 4), 16),
        multiples=range(-32, 32),
    ),
}
