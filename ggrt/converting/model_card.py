"""Read the YAML at the top of a checkpoint's README.md. It is untrusted, and a model is sound without it."""

import logging
import re
from pathlib import Path, PureWindowsPath
from typing import TypeAlias

import yaml

Card: TypeAlias = dict[str, str | list[str | dict[str, str]]]

MAX_BYTES = 1 << 20  # of the YAML, and of what it says once its aliases are spelled out
_ITEM_BYTES = 128  # that each value counts for besides its text, which keeps a GGUF within its limit of keys
_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?---[ \t]*\r?\n(.*?)^---[ \t]*\r?$", re.DOTALL | re.MULTILINE)
# Training tools put local paths in fields that name a model or a dataset. A name on the hub has one slash.
_NAMING_FIELD = re.compile("name|base_model|dataset")
_PATH = re.compile(r"[/\\~]|\.\.?[/\\]|[A-Za-z]:[/\\]|file:|[\w.-]+/[\w.-]+/\S")
_NULLS = "", "~", "null", "Null", "NULL"


def read_card(folder: Path) -> Card:
    """Return the fields that are text, or lists of text or of flat objects. A faulty card only warns."""
    path = folder / "README.md"
    try:
        if not path.is_file():
            return {}
        with path.open("rb") as file:
            start = file.read(MAX_BYTES)
        if not start.removeprefix(b"\xef\xbb\xbf").startswith(b"---"):
            return {}
        if not (match := _FRONT_MATTER.match(start)):
            raise ValueError(f"its YAML does not end within {MAX_BYTES >> 20} MiB")
        # This loader builds only strings, lists and dicts, so the language `no` is not False.
        fields = yaml.load(match[1].decode().replace("\t", "  "), yaml.BaseLoader)
        return _Filter().card(fields) if isinstance(fields, dict) else {}
    except (OSError, ValueError, OverflowError, RecursionError, yaml.YAMLError) as error:
        cause = getattr(error, "problem", None) or error
        logging.getLogger("ggrt").warning("%s: ignoring this model card: %.100s", path, cause)
        return {}


def _without_folders(name: str) -> str:
    return PureWindowsPath(name).name if _PATH.match(name) else name


class _Filter:
    """Keeps what has a useful form. Aliases let a short card stand for any amount, so this counts it."""

    def __init__(self) -> None:
        self._left = MAX_BYTES

    def card(self, fields: dict[str, object]) -> Card:
        kept: Card = {
            key: list(filter(None, map(self._item, value))) if isinstance(value, list) else self._text(value)
            for key, value in fields.items()
        }
        for key in filter(_NAMING_FIELD.search, kept):
            value = kept[key]
            kept[key] = (
                _without_folders(value)
                if isinstance(value, str)
                else [_without_folders(each) if isinstance(each, str) else each for each in value]
            )
        return {key: value for key, value in kept.items() if value}

    def _item(self, value: object) -> str | dict[str, str]:
        text = self._text(value)
        if isinstance(value, dict):
            return {key: kept for key, each in value.items() if (kept := self._text(each))}
        return text

    def _text(self, value: object) -> str:
        text = value if isinstance(value, str) and value not in _NULLS else ""
        self._left -= _ITEM_BYTES + len(text)
        if self._left < 0:
            raise ValueError(f"it says more than {MAX_BYTES >> 20} MiB")
        return text
