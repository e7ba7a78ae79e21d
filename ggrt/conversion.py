"""Convert a model or an adapter, from a folder or a name on the hub, as `ggrt convert` does."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ggrt.converting import adapter, convert_folder, exact_type
from ggrt.converting.authorship import check_stated, origin_of
from ggrt.errors import InputError, ModelError, use
from ggrt.fetching import fetch_checkpoint, fetch_config
from ggrt.formats.blocks import TensorType
from ggrt.hub import Progress, is_hub_name
from ggrt.quantizing.outputs import made_folder
from ggrt.quantizing.request import Destination


def convert(
    source: str | Path,
    destination: Destination,
    type_name: str | None,
    metadata: Mapping[str, Any],
    *,
    base: Path | None = None,
    base_name: str | None = None,
    progress: Progress | None = None,
) -> Path:
    """Write a GGUF, and return its path. The type "auto" is the checkpoint's own.

    `base` is a folder with the config.json of an adapter's base, and `base_name` is its name on the hub.
    """
    check_stated(metadata)
    if isinstance(source, str) and is_hub_name(source):
        folder = fetch_checkpoint(source, progress)
        name = origin_of(folder).rpartition("/")[2]
    else:
        folder, name = Path(source), Path(os.path.realpath(source)).name
    is_adapter = bool(base or base_name) or adapter.is_adapter(folder)
    if is_adapter and metadata:
        raise InputError(f"{source} is an adapter, and takes no metadata", "leave that out")
    if type_name in (None, "auto"):
        tensor_type = TensorType.F32 if is_adapter else exact_type(folder) if type_name else TensorType.Q8_0
    else:
        tensor_type = TensorType[type_name.upper()]
    path, replace = destination.path, destination.typed and not destination.is_folder
    if destination.is_folder:
        path /= f"{name}-{tensor_type.name}.gguf"
    with made_folder(path.parent) if destination.is_folder else nullcontext():
        if is_adapter:
            base = base or _find_base(adapter.base_of(folder), base_name)
            adapter.convert_adapter(folder, base, path, tensor_type, progress, replace=replace)
        else:
            convert_folder(folder, path, tensor_type, progress, replace=replace, stated=metadata)
    return path


def _find_base(stated: str, given: str | None) -> Path:
    """Return the folder with the config.json of an adapter's base: a folder here, or a name on the hub."""
    if given:
        return fetch_config(given)
    if stated and os.path.isdir(stated):  # noqa: PTH112  (it never raises)
        return Path(stated)
    try:
        return fetch_config(stated)
    except (InputError, ModelError) as error:
        raise InputError(
            f"the adapter's base cannot be found: {error.cause}",
            use("give", base="FOLDER"),
            use("give", base_model_id="OWNER/NAME"),
            "name it in adapter_config.json",
        ) from None
