"""The errors that a user can cause and mend. Each message is one line: the cause, then the remedies."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NoReturn, TypeAlias

# Words a setting, with a value or None, as a flag or a keyword. It returns None if the user has neither.
Spelling: TypeAlias = Callable[[str, object], str | None]

_PYTHON_KEYWORDS = (
    *("context", "parallel", "gpu_layers", "moe_cache_mib", "threads"),
    *("max_tokens", "reasoning", "pooling", "truncate", "draft_model", "spec_type"),
    *("assistant_only", "text", "chunks", "imatrix", "allow_requantize", "bpw", "size"),
    *("memory", "tensor_types"),
)
_CACHE_KEYWORDS = {"key_type": "cache_type_k", "value_type": "cache_type_v"}


@dataclass(frozen=True)
class Use:
    """A remedy that changes settings. It is data, so that the commands and Python can each word it."""

    settings: Mapping[str, object] = field(hash=False)  # None stands for no value in particular
    adjective: str = ""
    verb: str = "use"

    def worded(self, spell: Spelling) -> str | None:
        """Return the remedy without its verb, or None if the user cannot follow it."""
        words = [spell(name, value) for name, value in self.settings.items()]
        known = list(filter(None, words))
        if self.adjective:  # any one of them will do
            listed = " or ".join(filter(None, [", ".join(known[:-1]), *known[-1:]]))
            return f"{self.adjective} {listed}" if known else None
        return " ".join(known) if len(known) == len(words) else None


Remedy: TypeAlias = str | Use


def use(verb: str = "use", /, **settings: object) -> Use:
    """Advise these settings together. A `verb` can be a phrase, such as "name a file with"."""
    return Use(settings, verb=verb)


def larger(*names: str) -> Use:
    return Use(dict.fromkeys(names), "a larger")


def smaller(*names: str) -> Use:
    return Use(dict.fromkeys(names), "a smaller")


def as_keyword(name: str, value: object) -> str:
    return name if value is None else f"{name}={value}"


def for_python(name: str, value: object) -> str | None:
    """Word a setting as a keyword of the Python API, if that has one for it."""
    if (name, value) == ("devices", "none"):
        return as_keyword("gpu_layers", 0)
    if name in ("memory", "size") and value:  # Python takes them in bytes
        return as_keyword(name, str(value).replace("MiB", " * 2**20"))
    if name == "tensor_types" and value:
        return as_keyword(name, dict([str(value).rsplit("=", 1)]))
    if name in _CACHE_KEYWORDS:
        return as_keyword(_CACHE_KEYWORDS[name], value and f'"{value}"')
    return as_keyword(name, value) if name in _PYTHON_KEYWORDS else None


class Notice:
    """A cause and its remedies. It can be logged, and the commands' log then words it with flags."""

    def __init__(self, cause: str, *remedies: Remedy) -> None:
        self.cause, self.remedies = cause, remedies

    def __str__(self) -> str:
        return self.worded(for_python)

    def worded(self, spell: Spelling) -> str:
        """Return one line, with those remedies that `spell` has words for."""
        phrases, verb = [], ""
        for remedy in self.remedies:
            if isinstance(remedy, str):
                phrases.append(remedy)
                verb = ""
            elif words := remedy.worded(spell):
                phrases.append(words if remedy.verb == verb else f"{remedy.verb} {words}")
                verb = remedy.verb
        return f"{self.cause}; {', or '.join(phrases)}" if phrases else self.cause


class GgrtError(Exception):
    """Base of every error that is not a bug in ggrt. Each of the `remedies` is an alternative."""

    def __init__(self, cause: str, *remedies: Remedy) -> None:
        super().__init__(cause, *remedies)
        self.cause, self.remedies = cause, remedies

    def __str__(self) -> str:
        return self.worded(as_keyword)

    def worded(self, spell: Spelling) -> str:
        return Notice(self.cause, *self.remedies).worded(spell)


class ModelError(GgrtError):
    """A model file is missing, damaged or of a kind that ggrt cannot run."""


class InputError(GgrtError):
    """A prompt, text file or setting cannot be used."""


class ContextFullError(InputError):
    """A sequence has no room for more tokens."""


class DeviceError(GgrtError):
    """A device is absent, out of memory or reported a fault."""


class OutOfMemoryError(DeviceError):
    """There is no room in RAM, or on a GPU."""


def refuse(name: str, value: object, wanted: str) -> NoReturn:
    """Raise the error for an argument or a field that has a wrong value."""
    shown = re.sub(r"\n\s*", " ", f"{value!r:.60}")  # an array takes several lines
    raise InputError(f"{name} cannot be {shown}", f"give {wanted}")
