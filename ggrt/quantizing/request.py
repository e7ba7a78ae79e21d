"""The options of the quantizer. The command line imports this, so it loads nothing heavy."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Destination(NamedTuple):
    path: Path
    typed: bool = True  # False for a name that ggrt chose, which replaces nothing


@dataclass(frozen=True)
class QuantizeRequest:
    imatrix: Path | None
    pure: bool
    allow_requantize: bool
    dry_run: bool


@dataclass(frozen=True)
class Goal:
    """A size in place of a type, and how the model is measured for it."""

    bits: float | None
    size: int | None
    head_bits: int | None
    measurements: Path | None
    context: int
    chunks: int | None
    parse_special: bool
    memory: int | None
