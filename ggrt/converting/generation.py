"""Read how a checkpoint's makers want it to generate: where its replies end, and how to sample them."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from ggrt.converting.config import Config
from ggrt.errors import ModelError

_FILE = "generation_config.json"
# transformers' name for each setting, and GGUF's.
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_MAX_SETTING = 1e6

_log = logging.getLogger("ggrt")


def read_sampling(folder: Path) -> dict[str, int | float]:
    """Return the checkpoint's sampling settings as the keys under `general.sampling.`."""
    try:
        config = Config.read(folder / _FILE, optional=True)
    except ModelError:  # some published models have a faulty one, and run well without it
        _log.warning("%s: ignoring this file, which cannot be read as a JSON object", folder / _FILE)
        return {}
    keys: dict[str, int | float] = {}
    for name, key in _SAMPLING.items():
        match config.get(name):
            case None:
                pass
            case int(value) | float(value) if abs(value) <= _MAX_SETTING:
                keys[f"general.sampling.{key}"] = max(int(value), 0) if name == "top_k" else float(value)
            case other:
                _log.warning("%s: ignoring %s, which cannot be %.60r", config.path, name, other)
    return keys


def read_endings(folder: Path, size: int) -> list[int]:
    """Return every token that the checkpoint's settings name as the end of a text, and that it has."""
    return _tokens_under("eos_token_id", folder, size)


def read_suppressed(folder: Path, size: int) -> list[int]:
    """Return the tokens that the model must never generate."""
    return _tokens_under("suppress_tokens", folder, size)


def _tokens_under(key: str, folder: Path, size: int) -> list[int]:
    config = Config.read(folder / "config.json")
    sources = [config, config.section("text_config")]
    with suppress(ModelError):  # `read_sampling` warns of it
        sources.insert(0, Config.read(folder / _FILE, optional=True))
    tokens: list[Any] = []
    for settings in sources:
        named = settings.get(key)
        tokens += named if isinstance(named, list) else [named]
    return list(dict.fromkeys(token for token in tokens if type(token) is int and 0 <= token < size))
