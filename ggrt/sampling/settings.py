"""The settings of sampling. They are apart from the sampler, so that `--help` can show them without NumPy."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NamedTuple

from ggrt.errors import InputError

if TYPE_CHECKING:
    from pydantic import BaseModel

MAX_BIAS = 1e6
MAX_BREAKER_LENGTH = 256


class Stage(NamedTuple):
    """One sampler of the chain. It does nothing while each of its `switches` has the value given here."""

    letter: str
    switches: dict[str, float]
    tuning: tuple[str, ...] = ()


STAGES = {
    "penalties": Stage(
        "e", {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}, ("repeat_last_n",)
    ),
    "dry": Stage(
        "d",
        {"dry_multiplier": 0},
        ("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    ),
    "top_n_sigma": Stage("s", {"top_n_sigma": -1}),
    "top_k": Stage("k", {"top_k": 0}),
    "typ_p": Stage("y", {"typical_p": 1}),
    "top_p": Stage("p", {"top_p": 1}),
    "min_p": Stage("m", {"min_p": 0}),
    "xtc": Stage("x", {"xtc_probability": 0}, ("xtc_threshold",)),
    "temperature": Stage("t", {"temperature": 1, "dynatemp_range": 0}, ("dynatemp_exponent",)),
}
_OTHER_NAMES = {"nucleus": "top_p", "temp": "temperature"} | dict.fromkeys(
    ("typ", "typical", "typical_p"), "typ_p"
)


def stage_names(text: str) -> tuple[str, ...]:
    """Read a chain as llama.cpp writes it, such as "top-k;temp". The names are not checked."""
    words = [word.strip().lower().replace("-", "_") for word in text.split(";") if word.strip()]
    return tuple(_OTHER_NAMES.get(word, word) for word in words)


class Limits(NamedTuple):
    least: float
    most: float
    whole: bool = False


_MAX_COUNT = 2**31 - 1
LIMITS = {
    "seed": Limits(-1, 2**32 - 1, whole=True),
    "temperature": Limits(-1e6, 1e6),
    "top_k": Limits(-1, _MAX_COUNT, whole=True),
    "top_p": Limits(0, 1),
    "min_p": Limits(0, 1),
    "typical_p": Limits(0, 1),
    "top_n_sigma": Limits(-1, 1e6),
    "repeat_penalty": Limits(1e-6, 1e6),
    "presence_penalty": Limits(-1e6, 1e6),
    "frequency_penalty": Limits(-1e6, 1e6),
    "repeat_last_n": Limits(-1, _MAX_COUNT, whole=True),
    "dry_multiplier": Limits(0, 1e6),
    "dry_base": Limits(1, 1e6),
    "dry_allowed_length": Limits(1, _MAX_COUNT, whole=True),
    "dry_penalty_last_n": Limits(-1, _MAX_COUNT, whole=True),
    "xtc_probability": Limits(0, 1),
    "xtc_threshold": Limits(0, 1),
    "dynatemp_range": Limits(0, 1e6),
    "dynatemp_exponent": Limits(0, 1e6),
    "mirostat": Limits(0, 2, whole=True),
    "mirostat_learning_rate": Limits(0, 1e6),
    "mirostat_entropy": Limits(0, 1e6),
}


class _LeftOut:
    """Marks a default that a model's file may override.

    The mark is on the value, since that is all that `dataclasses.replace` carries over to a new object.
    """


class _LeftOutInt(int, _LeftOut): ...


class _LeftOutFloat(float, _LeftOut): ...


class _LeftOutNames(tuple[str, ...], _LeftOut): ...


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to choose each token. docs/sampling.md describes the fields.

    A field that is not given takes the value in the model's file, or else llama.cpp's, which is shown here.
    So `Sampling(top_k=40)` does not equal `Sampling()`, though `top_k` reads as 40 in both.
    A value that cannot be used, a faulty grammar or schema included, raises InputError at once.
    """

    seed: int = -1  # -1 for a random one
    temperature: float = _LeftOutFloat(0.8)  # 0 or less is greedy
    top_k: int = _LeftOutInt(40)  # 0 keeps every token
    top_p: float = _LeftOutFloat(0.95)
    min_p: float = _LeftOutFloat(0.05)
    typical_p: float = 1.0
    top_n_sigma: float = -1.0  # 0 or less keeps every token
    repeat_penalty: float = _LeftOutFloat(1.0)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_last_n: int = _LeftOutInt(64)  # -1 for the whole context
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = -1  # -1 for the whole context
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")
    xtc_probability: float = _LeftOutFloat(0.0)
    xtc_threshold: float = _LeftOutFloat(0.1)
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    mirostat: int = _LeftOutInt(0)  # version 1 or 2 replaces all of `samplers` but a fixed temperature
    mirostat_learning_rate: float = _LeftOutFloat(0.1)
    mirostat_entropy: float = _LeftOutFloat(5.0)  # bits
    samplers: Sequence[str] = _LeftOutNames(STAGES)
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)  # -inf bans a token
    ignore_eos: bool = False
    grammar: str | None = None  # GBNF
    json_schema: "str | Mapping[str, Any] | type[BaseModel] | None" = None  # kept as JSON text

    def __post_init__(self) -> None:
        # Collections are copied, so that what the caller later does to them changes nothing here.
        checked: dict[str, object] = {
            **_numbers(self),
            "dry_sequence_breakers": _breakers(self.dry_sequence_breakers),
            "samplers": _samplers(self.samplers),
            "logit_bias": _biases(self.logit_bias),
        }
        if not isinstance(self.ignore_eos, bool):
            raise InputError(f"ignore_eos is {self.ignore_eos!r:.60}", "give True or False")
        if self.grammar is not None and self.json_schema is not None:
            raise InputError("grammar and json_schema cannot be used together", "give one of them")
        if self.grammar is not None:
            from ggrt.sampling.constraints.grammars import check_gbnf

            check_gbnf(self.grammar)
        if self.json_schema is not None:
            from ggrt.sampling.constraints.grammars import checked_schema

            checked["json_schema"] = checked_schema(self.json_schema)
        for name, value in checked.items():
            object.__setattr__(self, name, getattr(Sampling, name) if self._is_left_out(name) else value)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sampling):
            return NotImplemented
        return vars(self) == vars(other) and self.given == other.given

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only what was given, so that no private class is named."""
        return {name: getattr(self, name) for name in self.given}

    def __setstate__(self, given: dict[str, Any]) -> None:
        vars(self).update(vars(Sampling()) | given)

    @property
    def given(self) -> tuple[str, ...]:
        """The fields that ask for something: not to have the default, or not to have the file's value."""
        usual = vars(Sampling())
        return tuple(
            name
            for name, value in vars(self).items()
            if value != usual[name] or (isinstance(usual[name], _LeftOut) and not self._is_left_out(name))
        )

    @property
    def constrained(self) -> bool:
        """Whether a grammar or a schema decides what may be said."""
        return self.grammar is not None or self.json_schema is not None

    def _is_left_out(self, name: str) -> bool:
        value, default = getattr(self, name), getattr(Sampling, name, None)
        return isinstance(value, _LeftOut) and type(value) is type(default) and value == default


def settled(settings: Sampling) -> Sampling:
    """Return a copy with no value marked as left out. NumPy would take a marked float for a float64."""
    plain = copy.copy(settings)
    vars(plain).update(_numbers(settings), samplers=tuple(settings.samplers))
    return plain


def reseeded(settings: Sampling, seed: int) -> Sampling:
    """Return a copy with another seed. `dataclasses.replace` would check every bias and grammar again."""
    other = copy.copy(settings)
    vars(other).update(seed=_number("seed", seed, LIMITS["seed"]))
    return other


def _numbers(settings: Sampling) -> dict[str, float]:
    return {name: _number(name, getattr(settings, name), limits) for name, limits in LIMITS.items()}


def _number(name: str, value: object, limits: Limits) -> float:
    least, most, whole = limits
    number: Any = value
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral if whole else Real)
        or not least <= number <= most
    ):
        wanted = f"a whole number from {least} to {most}" if whole else f"a number from {least:g} to {most:g}"
        raise InputError(f"{name} is {value!r:.60}", f"give {wanted}")
    return int(number) if whole else float(number)


def _texts(name: str, given: object) -> tuple[str, ...]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        texts = tuple(given)
        if all(isinstance(text, str) for text in texts):
            return texts
    raise InputError(f"{name} is {given!r:.60}", "give a list of strings")


def _breakers(given: object) -> tuple[str, ...]:
    breakers = _texts("dry_sequence_breakers", given)
    for breaker in breakers:
        if not 1 <= len(breaker) <= MAX_BREAKER_LENGTH:
            raise InputError(
                f"a DRY sequence breaker has {len(breaker)} characters", f"give 1 to {MAX_BREAKER_LENGTH}"
            )
    return breakers


def _samplers(given: object) -> tuple[str, ...]:
    names = _texts("samplers", given)
    for name in names:
        if name not in STAGES:
            raise InputError(f"there is no sampler {name!r:.60}", f"choose from {', '.join(STAGES)}")
    return names


def _biases(given: object) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise InputError(f"logit_bias is {given!r:.60}", "give a mapping of token ids to numbers")
    ids, sizes = Limits(0, _MAX_COUNT, whole=True), Limits(-MAX_BIAS, MAX_BIAS)
    return {
        int(_number("a token in logit_bias", token, ids)): (
            -math.inf if bias == -math.inf else _number(f"the bias of token {token}", bias, sizes)
        )
        for token, bias in given.items()
    }
