"""Checked access to a checkpoint's JSON files, such as config.json. They are as untrusted as its weights."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from ggrt.arch.hyperparameters import MAX_SCALE
from ggrt.errors import ModelError

MAX_FILE_BYTES = 1 << 28
_FLOAT32_MAX = 3.4e38

T = TypeVar("T", str, bool, list[Any], dict[str, Any])


def read_small_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise ModelError(f"{path}: there is no such file", "name a folder that holds a whole model")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ModelError(f"{path}: the file is over {MAX_FILE_BYTES >> 20} MiB", "download it again")
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}", "check the path and its permissions") from None


def read_small_text(path: Path) -> str:
    try:
        return read_small_file(path).decode()
    except UnicodeDecodeError:
        raise ModelError(f"{path}: this is not UTF-8 text", "download it again") from None


def _read_json(path: Path) -> object:
    try:
        return json.loads(read_small_file(path))
    except (ValueError, RecursionError):
        return None


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and bool(1 / _FLOAT32_MAX < value < _FLOAT32_MAX)


class Config:
    """One JSON object of a checkpoint. As in transformers, a key that is null counts as absent."""

    def __init__(self, path: Path, values: Mapping[str, Any]) -> None:
        self.path = path
        self._nulls = {key for key, value in values.items() if value is None}
        self._values = {key: value for key, value in values.items() if value is not None}

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "Config":
        if optional and not path.exists():
            return cls(path, {})
        if not isinstance(values := _read_json(path), dict):
            raise ModelError(f"{path}: this is not a JSON object", "download it again")
        return cls(path, values)

    @classmethod
    def read_list(cls, path: Path) -> list["Config"]:
        """Read a file that is a list of objects, or is absent."""
        values = _read_json(path) if path.exists() else []
        if not isinstance(values, list) or not all(isinstance(entry, dict) for entry in values):
            raise ModelError(f"{path}: this is not a JSON list of objects", "download it again")
        return [cls(path, entry) for entry in values]

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def get(self, key: str) -> object:
        """Return a value unchecked, for keys that have several spellings."""
        return self._values.get(key)

    def values(self) -> dict[str, Any]:
        return dict(self._values)

    def is_null(self, key: str) -> bool:
        """Tell whether a key is null. For a few keys that turns something off, and absence leaves it on."""
        return key in self._nulls

    def over(self, defaults: Mapping[str, object]) -> "Config":
        """Return a copy with `defaults` for the keys that are absent."""
        return Config(self.path, {**dict.fromkeys(self._nulls), **defaults, **self._values})

    def under(self, changes: Mapping[str, object]) -> "Config":
        """Return a copy with `changes` applied. A change to None changes nothing."""
        return Config(self.path, changes).over({**dict.fromkeys(self._nulls), **self._values})

    def spelling(self, *keys: str) -> str:
        """Return the first of these keys that is present, or else the last."""
        return next((key for key in keys if key in self), keys[-1])

    def expect(self, key: str, *allowed: object) -> None:
        """Refuse a variant that a GGUF cannot express. The key may be absent."""
        if key in self and self._values[key] not in allowed:
            raise self.unsupported(f"a model of this family whose {key!r} is {self._values[key]!r:.60}")

    def integer(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self._values.get(key, default)
        if type(value) is not int or not least <= value <= most:
            self.refuse(key, f"a whole number from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None, *, most: float = _FLOAT32_MAX) -> float:
        value: Any = self._values.get(key, default)
        if not _is_positive(value):
            self.refuse(key, "a positive number")
        if value > most:
            self.refuse(key, f"a positive number up to {most:g}")
        return float(value)

    def scale(self, key: str, default: float | None = None) -> float:
        """Read a number in the range that a runtime accepts for a scale or a factor."""
        if not 1 / MAX_SCALE <= (value := self.number(key, default)) <= MAX_SCALE:
            self.refuse(key, f"a number from {1 / MAX_SCALE:g} to {MAX_SCALE:g}")
        return value

    def numbers(self, key: str, count: int) -> NDArray[np.float32]:
        values = self.array(key)
        if len(values) != count or not all(map(_is_positive, values)):
            self.refuse(key, f"a list of {count} positive numbers")
        return np.array(values, np.float32)

    def flag(self, key: str, default: bool) -> bool:
        return self._typed(key, default, bool, "true or false")

    def text(self, key: str, default: str | None = None) -> str:
        return self._typed(key, default, str, "a string")

    def array(self, key: str) -> list[Any]:
        return self._typed(key, [], list, "a list")

    def section(self, key: str) -> "Config":
        return Config(self.path, self._typed(key, {}, dict, "an object"))

    def sections(self, key: str) -> list["Config"]:
        if not all(isinstance(entry, dict) for entry in self.array(key)):
            self.refuse(key, "a list of objects")
        return [Config(self.path, entry) for entry in self.array(key)]

    def refuse(self, key: str, wanted: str) -> NoReturn:
        found = f"not {self._values[key]!r:.60}" if key in self else "but is missing"
        raise ModelError(
            f"{self.path}: {key!r:.60} must be {wanted}, {found}", "mend it or download it again"
        )

    def unsupported(self, what: str) -> ModelError:
        return ModelError(f"{self.path}: ggrt cannot convert {what}", "look for a GGUF of this model")

    def _typed(self, key: str, default: T | None, kind: type[T], wanted: str) -> T:
        value = self._values.get(key, default)
        if not isinstance(value, kind):
            self.refuse(key, wanted)
        return value
