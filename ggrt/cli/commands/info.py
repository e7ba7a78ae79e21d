"""`ggrt info`."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from ggrt.cli import terminal
from ggrt.cli.options.model import ModelSource, model_options
from ggrt.cli.options.parsing import Command

if TYPE_CHECKING:
    from ggrt.formats.gguf_file import GgufFile
    from ggrt.formats.metadata import MetadataValue

_SHOWN_ITEMS = 4
_SHOWN_CHARACTERS = 72
_LONGEST_IN_JSON = 512  # more than a value for each block, and less than a vocabulary


@click.command("info", cls=Command)
@model_options
@click.option("--tensors", is_flag=True, help="List every tensor too.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with all the metadata but long arrays.")
def command(source: ModelSource, tensors: bool, as_json: bool) -> None:
    """Show what a GGUF file holds, without loading it."""
    from ggrt.formats.model_file import read_model_file

    gguf = read_model_file(source.locate())
    if as_json:
        from ggrt.cli.reports.jobs import write_json

        write_json(_fields(gguf, tensors))
        return
    _table(_summary(gguf))
    terminal.write("\n")
    _table([(key, _shortened(value)) for key, value in gguf.metadata.items()])
    if tensors:
        terminal.write("\n")
        # Fastest axis first, as llama.cpp's tools list them.
        _table(
            [
                (t.name, f"{t.type.name:7} {' x '.join(map(str, t.shape[::-1]))}")
                for t in gguf.tensors.values()
            ]
        )


def _summary(gguf: "GgufFile") -> list[tuple[str, str]]:
    from ggrt.evaluate.summary import Size, model_type, sizes_by_type

    total = Size.of(gguf.tensors.values())
    rows = [("file", f"{gguf.path} (GGUF version {gguf.version})")]
    if gguf.later_shards:
        rows.append(("shards", str(len(gguf.paths))))
    # An importance matrix has none.
    if isinstance(gguf.metadata.get("general.architecture"), str):
        rows.append(("model", model_type(gguf)))
    rows.append(("parameters", f"{total.parameters:,}"))
    if total.parameters:
        rows.append(
            ("size", f"{terminal.size(total.bytes)}, {8 * total.bytes / total.parameters:.2f} bits a weight")
        )
    for kind, size in sizes_by_type(gguf).items():
        rows.append((f"{kind.name} tensors", f"{size.tensors}, {terminal.size(size.bytes)}"))
    return rows


def _fields(gguf: "GgufFile", tensors: bool) -> dict[str, object]:
    from ggrt.evaluate.summary import Size, model_type, sizes_by_type

    total = Size.of(gguf.tensors.values())
    fields: dict[str, object] = {
        "files": list(map(str, gguf.paths)),
        "version": gguf.version,
        "model": model_type(gguf) if isinstance(gguf.metadata.get("general.architecture"), str) else None,
        "parameters": total.parameters,
        "bytes": total.bytes,
        "bits_per_weight": 8 * total.bytes / total.parameters if total.parameters else None,
        "types": {
            kind.name: {"tensors": size.tensors, "bytes": size.bytes}
            for kind, size in sizes_by_type(gguf).items()
        },
        "metadata": {key: _as_json(value) for key, value in gguf.metadata.items()},
    }
    if tensors:
        fields["tensors"] = [
            {"name": t.name, "type": t.type.name, "shape": t.shape[::-1]} for t in gguf.tensors.values()
        ]
    return fields


def _as_json(value: "MetadataValue") -> object:
    if isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if len(value) > _LONGEST_IN_JSON:
        return {"length": len(value)}
    return [_as_json(item) for item in (value if isinstance(value, list) else value.tolist())]


def _shortened(value: "MetadataValue") -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:.7g}" if isinstance(value, float) else str(value)
    if isinstance(value, str):
        return _clipped(value)
    first = value[:_SHOWN_ITEMS] if isinstance(value, list) else value[:_SHOWN_ITEMS].tolist()
    items = [_shortened(item) for item in first] + ["..."] * (len(value) > _SHOWN_ITEMS)
    return f"{len(value)} values: {', '.join(items)}"


def _clipped(text: str) -> str:
    return (
        text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}... ({len(text)} characters)"
    )


def _table(rows: Sequence[tuple[str, str]]) -> None:
    labels = [terminal.one_line(_clipped(label)) for label, _ in rows]
    width = max(map(len, labels), default=0)
    for label, (_, value) in zip(labels, rows, strict=True):
        terminal.write(f"{label:{width}}  {terminal.one_line(value)}\n")
