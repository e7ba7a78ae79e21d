"""What each block type can represent, and where it keeps each bit.

A block is one or more groups of weights, and a weight is `step * level + base`. With one group, its step and
base are F16. With more, each is a small integer, its multiple, times an F16 unit that the block shares.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from ggrt.formats.blocks import TensorType
from ggrt.formats.codebooks import FP4_LEVELS, IQ4_LEVELS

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


# Its levels are magnitudes, and a code's top bit is the sign. Its step is stored as an exponent.
MXFP4 = Format(FP4_LEVELS[:8], _bits([STEP_UNIT], 8) + _NIBBLES)


class CodebookFormat(NamedTuple):
    """A type that stores runs of 4 or 8 weights as entries of its codebook.

    A weight is `step * (sign * level + shift)`, and a step is `scale * unit * (2 * multiple + 1)`.
    """

    fields: Sequence[Field]
    scale: float
    group_size: int
    multiples: range = range(16)
    even_signs: bool = False  # an octet stores seven signs, and the eighth makes their count even
    shift_size: int = 0  # IQ1 has no signs. Instead, this many weights are shifted up or down together.


# In those types, the codes are each run's index and each octet's signs. In IQ1, 1 is a shift downward.
INDICES, SIGNS = CODES[:64], CODES[64:96]
IQ1_SHIFT = 0.125


def _each(count: int, fields: Callable[[int], list[Field]]) -> list[Field]:
    return [field for number in range(count) for field in fields(number)]


def _seven_signs(octet: int) -> list[Field]:
    return [Field(SIGNS[octet], bit, 1) for bit in range(7)]


def _signs_and_multiple(group: int) -> list[Field]:
    return _each(4, lambda i: _seven_signs(4 * group + i)) + _bits([STEP_MULTIPLES[group]], 4)


_OCTETS, _QUADS = _bits(INDICES[:32], 8), _bits(INDICES, 8)
_OCTET_TOPS = _bits(INDICES[:32], 3, low=8)

CODEBOOK_FORMATS = {
    TensorType.IQ1_S: CodebookFormat(
        _STEP
        + _OCTETS
        + _each(
            8,
            lambda i: [*_OCTET_TOPS[4 * i :][:4], Field(STEP_MULTIPLES[i], 0, 3), Field(SIGNS[4 * i], 0, 1)],
        ),
        scale=1,
        group_size=32,
        multiples=range(8),
        shift_size=32,
    ),
    TensorType.IQ1_M: CodebookFormat(
        _OCTETS
        + _paired(_OCTET_TOPS, _bits(SIGNS, 1))
        + _each(4, lambda i: [*_bits(STEP_MULTIPLES[4 * i :][:4], 3), Field(STEP_UNIT, 4 * i, 4)]),
        scale=1,
        group_size=16,
        multiples=range(8),
        shift_size=8,
    ),
    TensorType.IQ2_XXS: CodebookFormat(
        _STEP + _each(8, lambda i: _OCTETS[4 * i :][:4] + _signs_and_multiple(i)),
        scale=1 / 8,
        group_size=32,
        even_signs=True,
    ),
    TensorType.IQ2_XS: CodebookFormat(
        _STEP
        + _each(32, lambda i: [_OCTETS[i], Field(INDICES[i], 8, 1), *_seven_signs(i)])
        + _bits(STEP_MULTIPLES, 4),
        scale=1 / 8,
        group_size=16,
        even_signs=True,
    ),
    TensorType.IQ2_S: CodebookFormat(
        _STEP + _OCTETS + _bits(SIGNS, 8) + _bits(INDICES[:32], 2, low=8) + _bits(STEP_MULTIPLES, 4),
        scale=1 / 8,
        group_size=16,
    ),
    TensorType.IQ3_XXS: CodebookFormat(
        _STEP + _QUADS + _each(8, _signs_and_multiple), scale=1 / 4, group_size=32, even_signs=True
    ),
    TensorType.IQ3_S: CodebookFormat(
        _STEP + _QUADS + _bits(INDICES, 1, low=8) + _bits(SIGNS, 8) + _bits(STEP_MULTIPLES[:8], 4),
        scale=1,
        group_size=32,
    ),
}

ALL_FORMATS: dict[TensorType, Format | CodebookFormat] = {
    **FORMATS,
    TensorType.MXFP4: MXFP4,
    **CODEBOOK_FORMATS,
}
