"""Fill in the sampling settings that the user left open from those that the model's file recommends."""

import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from ggrt.errors import ModelError
from ggrt.formats.metadata import Metadata
from ggrt.sampling.settings import LIMITS, STAGES, Sampling, stage_names
from ggrt.sampling.stages import unused

# Each field of `Sampling` that a file can give, and its key.
KEYS = {
    field: f"general.sampling.{key}"
    for field, key in {
        "temperature": "temp",
        "top_k": "top_k",
        "top_p": "top_p",
        "min_p": "min_p",
        "xtc_probability": "xtc_probability",
        "xtc_threshold": "xtc_threshold",
        "repeat_penalty": "penalty_repeat",
        "repeat_last_n": "penalty_last_n",
        "mirostat": "mirostat",
        "mirostat_entropy": "mirostat_tau",
        "mirostat_learning_rate": "mirostat_eta",
        "samplers": "sequence",
    }.items()
}

_log = logging.getLogger("ggrt")


def model_defaults(settings: Sampling, metadata: Metadata) -> dict[str, Any]:
    """Return the file's values for the fields that were not given in `settings`."""
    given = settings.given
    defaults = {
        field: value
        for field, key in KEYS.items()
        if key in metadata and field not in given and (value := _read(metadata, field)) is not None
    }
    # A chain of the file's choosing must not leave out a sampler that the user asked for.
    usual_chain = {field: defaults[field] for field in defaults.keys() - {"mirostat", "samplers"}}
    idle, usually_idle = (unused(replace(settings, **each), given) for each in (defaults, usual_chain))
    return usual_chain if idle.keys() - usually_idle.keys() else defaults


def warn_of_unused(settings: Sampling, given: Collection[str], spell: Callable[[str], str] = str) -> None:
    """Warn of each `given` field that asks for something that the chain will not do."""
    for warning in unused(settings, given, spell).values():
        _log.warning("%s", warning)


def _read(metadata: Metadata, field: str) -> Any:
    """Return the file's value, or warn and return None: a faulty hint is no reason to refuse a model."""
    try:
        return checked(metadata, field)
    except ModelError as error:  # a faulty --override-kv raises another, and is refused
        _log.warning("%s; its default is used", error.cause)
        return None


def checked(metadata: Metadata, field: str) -> Any:
    """Return the file's value for a field, and refuse one that its flag would not take."""
    key = KEYS[field]
    if field == "samplers":
        names = stage_names(metadata.text(key))
        if not set(names) <= STAGES.keys():
            metadata.refuse(key, f"a list of the samplers {';'.join(STAGES)}")
        return names or None
    least, most, whole = LIMITS[field]
    if whole:
        return metadata.integer(key, least=int(least), most=int(most))
    value = float(f"{metadata.number(key):.6g}")  # as it was before float32 rounded it
    if not least <= value <= most:
        metadata.refuse(key, f"a number from {least:g} to {most:g}")
    return value
