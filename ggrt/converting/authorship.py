"""The keys under `general.` that say what a model is: its name, licence, base model and the like."""

import dataclasses
import difflib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ggrt.converting.config import Config
from ggrt.converting.model_card import read_card
from ggrt.converting.plan import PlannedTensor
from ggrt.converting.vocabulary import Value
from ggrt.errors import InputError, ModelError
from ggrt.formats.metadata import Metadata
from ggrt.sampling import defaults

_SAMPLING = {key: field for field, key in defaults.KEYS.items()}
# The fields of `gguf.Metadata`, by the keys that a file for --metadata has.
_FIELDS = {
    "general." + re.sub("^(license|source)_", r"\1.", field.name): field.name
    for field in dataclasses.fields(gguf.Metadata)
    if not field.name.startswith("sampling_")
}
_ITEMS = {
    "tags": str,
    "languages": str,
    "base_models": dict,
    "datasets": dict,
}  # of the fields that are lists
_MAX_ITEMS = 1024
_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(?:/\w[\w.-]{0,95})?")  # and so no private path


def origin_of(folder: Path) -> str:
    """Return a folder's name, or OWNER/NAME if it is a snapshot in the hub's cache."""
    folder = folder.resolve()
    parts = folder.parent.parent.name.split("--")[-2:] if folder.parent.name == "snapshots" else [folder.name]
    return (
        os.fsencode("/".join(part for part in parts if part != "models")).decode(errors="replace") or "model"
    )


def check_stated(stated: Mapping[str, Any]) -> None:
    """Refuse metadata of the user's that has an unknown key, or a value of the wrong form."""
    for key, value in stated.items():
        if key in _SAMPLING:
            try:
                defaults.checked(Metadata("the metadata", {key: value}), _SAMPLING[key])
            except (ModelError, OverflowError):
                raise InputError(f"{key} cannot be {value!r:.60}", "give what its flag would take") from None
        elif key not in _FIELDS:
            similar = difflib.get_close_matches(str(key)[:80], [*_FIELDS, *_SAMPLING], n=1, cutoff=0.8)
            raise InputError(
                f"{key!r:.80} is not among the keys that describe a model",
                f"did you mean {similar[0]}?" if similar else "set it with `ggrt quantize --override-kv`",
            )
        elif _sound(_FIELDS[key], value) != value:
            item = _ITEMS.get(_FIELDS[key])
            items = "objects of strings" if item is dict else "strings"
            wanted = f"a list of up to {_MAX_ITEMS} {items}" if item else "a string"
            raise InputError(f"{key} cannot be {value!r:.60}", f"give {wanted}")


def general_keys(
    folder: Path, tensors: Sequence[PlannedTensor], stated: Mapping[str, Any]
) -> dict[str, Value]:
    """Describe a model from its card and name, as llama.cpp's converter does. What is `stated` prevails."""
    writer = gguf.GGUFWriter(None, "")  # which only gathers keys, and counts parameters
    for tensor in tensors:
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), 0)
    counts = writer.get_total_parameter_count()
    origin, saved_as = origin_of(folder), Config.read(folder / "config.json").get("_name_or_path")
    # A fine-tune's config.json often names its base, so a repository's own name comes first.
    is_named = "/" not in origin and isinstance(saved_as, str) and _HUB_NAME.fullmatch(saved_as)
    config = {"_name_or_path": saved_as if is_named else origin}
    found = gguf.Metadata.apply_metadata_heuristic(
        gguf.Metadata(), read_card(folder), config, Path(origin), counts[0]
    )
    if isinstance(found.license, list):
        found.license = ",".join(item for item in found.license if isinstance(item, str))
    fields = {field: _sound(field, getattr(found, field)) for field in _FIELDS.values()}
    fields["size_label"] = fields["size_label"] or gguf.size_label(*counts)
    if "/" in origin:
        fields["source_repo_url"] = f"https://huggingface.co/{origin}"
    fields |= {_FIELDS[key]: value for key, value in stated.items() if key in _FIELDS}
    fields["name"] = fields["name"] or origin
    gguf.Metadata(**fields).set_gguf_meta_model(writer)
    keys = {key: entry.value for key, entry in writer.kv_data[0].items() if key != "general.architecture"}
    return keys | {key: value for key, value in stated.items() if key in _SAMPLING}


def _sound(field: str, value: object) -> Any:
    """Return as much of a value as has the form that its field takes."""
    if field not in _ITEMS:
        return value if _is_text(value) else None
    if not isinstance(value, list):
        return None
    return [
        item
        for item in value[:_MAX_ITEMS]
        if isinstance(item, _ITEMS[field])
        and all(map(_is_text, item.values() if isinstance(item, dict) else [item]))
    ]


def _is_text(value: object) -> bool:
    """Tell whether this is a string that UTF-8 can hold. An escape can spell half of a character."""
    return isinstance(value, str) and not re.search("[\ud800-\udfff]", value)
