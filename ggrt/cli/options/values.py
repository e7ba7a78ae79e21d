"""The kinds of value that flags take. A reader takes a flag's text, and raises ValueError with the cause."""

import csv
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias, TypeVar

from ggrt.formats.blocks import CACHE_TYPES, TensorType
from ggrt.runtime.devices import ALL_LAYERS, TensorRule
from ggrt.runtime.settings import MAX_LORA_SCALE, Lora

T = TypeVar("T")
Reader: TypeAlias = Callable[[str], T]

MAX_INTEGER = 2**31 - 1
MAX_RANGE_VALUES = 4096
CACHE_TYPE_NAMES = tuple(kind.name.lower() for kind in CACHE_TYPES)

_RANGE = re.compile(r"(\d+)-(\d+)(?:([+*])(\d+))?")
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,9})?) ?(?:([KMGT])(I?B)?|B)", re.IGNORECASE)
_OVERRIDE = re.compile(r"([^=]+)=(int|float|bool|str):(.*)", re.DOTALL)
_NEXT_OVERRIDE = re.compile(r",(?=[^=,]+=(?:int|float|bool|str):)")
_ESCAPE = re.compile(rb"""\\(x[0-9A-Fa-f]{2}|[nrt'"\\])""")
_NAMED_ESCAPES = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}


def integer(least: int, most: int = MAX_INTEGER) -> Reader[int]:
    def read(text: str) -> int:
        if not re.fullmatch(r"[-+]?\d{1,20}", str(text).strip()) or not least <= int(text) <= most:
            raise ValueError(f"{text!r:.60} is not a whole number from {least} to {most}")
        return int(text)

    return read


def number(least: float, most: float) -> Reader[float]:
    def read(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            raise ValueError(f"{text!r:.60} is not a number from {least:g} to {most:g}")
        return value

    return read


def choice(*names: T) -> Reader[T]:
    def read(text: str) -> T:
        for name in names:
            if str(name).lower() == text.lower():
                return name
        raise ValueError(f"{text!r:.60} is not one of {', '.join(map(str, names))}")

    return read


def layers(text: str) -> int | None:
    """Read a number of GPU layers, `all`, or `auto`, which gives None."""
    if text in ("auto", "-1"):
        return None
    try:
        return ALL_LAYERS if text in ("all", "-2") else integer(0, ALL_LAYERS - 1)(text)
    except ValueError:
        raise ValueError(f"{text!r:.60} is not auto, all or a number of layers") from None


def cache_type(text: str) -> TensorType:
    return TensorType[choice(*CACHE_TYPE_NAMES)(text).upper()]


def loras(text: str) -> tuple[Lora, ...]:
    """Read FILE,... Paths become absolute, since a cluster's workers open them too."""
    return tuple(Lora(Path(name).absolute()) for name in _quoted_list(text))


def scaled_loras(text: str) -> tuple[Lora, ...]:
    """Read FILE:SCALE,..."""
    items = [item.rpartition(":") for item in _quoted_list(text)]
    if not all(name for name, _, _ in items):
        raise ValueError(f"{text!r:.60} is not FILE:SCALE, such as adapter.gguf:0.5")
    read = number(-MAX_LORA_SCALE, MAX_LORA_SCALE)
    return tuple(Lora(Path(name).absolute(), read(scale)) for name, _, scale in items)


def _quoted_list(text: str) -> list[str]:
    """Split at commas. As in CSV, an item in double quotes can hold one."""
    try:
        items = next(csv.reader([text]))
    except csv.Error:
        items = []
    if not (items and all(items)):
        raise ValueError(f"{text!r:.60} is not a list of files, with commas between")
    return items


def size(text: str) -> int:
    """Read a size as bytes. GB is 1000³ of them, and GiB or a plain G is 1024³."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise ValueError(f"{text!r:.60} is not a size with its unit, such as 12GiB or 512MiB")
    base: int = 1000 if (match[3] or "").upper() == "B" else 1024
    return int(float(match[1]) * base ** " KMGT".index((match[2] or " ").upper()))


def tensor_rules(text: str) -> tuple[TensorRule, ...]:
    """Read -ot's rules. A comma or semicolon ends one only after its device, so a pattern can hold either."""
    *pieces, rest = re.split(r"=(\w+)(?:[,;]|$)", text)
    if rest or not pieces or not all(pieces):
        raise ValueError(f"{text!r:.60} is not PATTERN=DEVICE, such as exps=CPU")
    try:
        return tuple(
            TensorRule(re.compile(pattern), device.upper())
            for pattern, device in zip(pieces[::2], pieces[1::2], strict=True)
        )
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{text!r:.60} has a faulty regular expression: {error}") from None


def overrides(text: str) -> tuple[tuple[str, bool | int | float | str], ...]:
    readers: dict[str, Reader[bool | int | float | str]] = {
        "int": integer(-(2**63), 2**63 - 1),
        "float": number(-1e38, 1e38),
        "bool": lambda word: choice("true", "false")(word) == "true",
        "str": str,
    }
    found = []
    for item in _NEXT_OVERRIDE.split(text):
        if not (match := _OVERRIDE.fullmatch(item)):
            raise ValueError(f"{item!r:.60} is not KEY=TYPE:VALUE, with a type of {', '.join(readers)}")
        found.append((match[1], readers[match[2]](match[3])))
    return tuple(found)


def shares(text: str) -> tuple[float, ...]:
    return tuple(number(0, 1e15)(share) for share in re.split("[,/]", text))


def devices(text: str) -> tuple[str, ...] | None:
    """Read the names of devices. `auto` gives None, and `none` an empty tuple."""
    if text in ("auto", "none"):
        return None if text == "auto" else ()
    names = tuple(name.strip() for name in re.split("[,/]", text))
    if not all(names):
        raise ValueError(f"{text!r:.60} is not `none` or names from --list-devices, such as CUDA0,CUDA1")
    return names


def listed(read: Reader[T], *, ranges: bool = False) -> Reader[list[T]]:
    """Make a reader of llama-bench's lists: values between commas, or `a-b`, `a-b+step` or `a-b*factor`."""

    def read_list(text: str) -> list[T]:
        return [read(value) for item in text.split(",") for value in (_expanded(item) if ranges else [item])]

    return read_list


def unescape(text: bytes) -> bytes:
    """Replace llama.cpp's escapes. A backslash before anything else stays as it is."""

    def replacement(match: re.Match[bytes]) -> bytes:
        code = match[1]
        return bytes([int(code[1:], 16)]) if len(code) > 1 else _NAMED_ESCAPES.get(code, code)

    return _ESCAPE.sub(replacement, text)


def _expanded(item: str) -> list[str]:
    match = _RANGE.fullmatch(item)
    if not match:
        return [item]
    value, last, step = int(match[1]), int(match[2]), int(match[4] or 1)
    values: list[str] = []
    while value <= last and len(values) <= MAX_RANGE_VALUES:
        values.append(str(value))
        value = value * step if match[3] == "*" else value + step
    if not 1 <= len(values) <= MAX_RANGE_VALUES:
        raise ValueError(f"{item!r:.60} is not a rising range of at most {MAX_RANGE_VALUES} values")
    return values


def threads(text: str) -> int | None:
    """Read a number of threads. None stands for one a core, which llama.cpp spells -1 or 0."""
    return count if (count := integer(-1)(text)) > 0 else None
