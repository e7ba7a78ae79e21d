"""The plot of quants' KL divergence against their size."""

import importlib.util
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from ggrt.comparing.run import Comparison
from ggrt.errors import InputError
from ggrt.formats.naming import stem
from ggrt.storage import FileKind, Output

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Each format's metadata, less the date, so that the same results give the same bytes.
_FORMATS: dict[str, dict[str, None]] = {".png": {}, ".svg": {"Date": None}, ".pdf": {"CreationDate": None}}
_IMAGE = FileKind.starting_with("a plot", b"\x89PNG", b"<?xml", b"<svg", b"%PDF")


def output_for(path: Path) -> Output:
    """Refuse now what would fail after the run, and return the output to claim."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"{path} names no kind of image that ggrt draws", f"end it in {', '.join(_FORMATS)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("a plot needs matplotlib", "run `pip install '.[plot]'` in your clone of ggrt")
    return Output(path, _IMAGE)


def draw(comparison: Comparison, output: Output) -> None:
    import matplotlib

    suffix = output.path.suffix.lower()
    # File names stay text, whatever the user's own settings are.
    settings = matplotlib.rc_context({"text.usetex": False, "svg.hashsalt": "ggrt"})
    with settings, warnings.catch_warnings(), output.open() as file:
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure(comparison).savefig(file, format=suffix[1:], dpi=150, metadata=_FORMATS[suffix])


def figure(comparison: Comparison) -> "Figure":
    from matplotlib.figure import Figure

    entries = [entry for entry, _ in comparison.quants]
    divergences = [found.mean_divergence for _, found in comparison.quants]
    unit, unit_bytes = ("GiB", 2**30) if max(entry.bytes for entry in entries) >= 2**30 else ("MiB", 2**20)
    sizes = [entry.bytes / unit_bytes for entry in entries]
    means, uncertainties = zip(*divergences, strict=True)
    types_differ = len({entry.type for entry in entries}) == len(entries)

    plot = Figure(figsize=(8, 5), layout="constrained")
    axes = plot.subplots()
    axes.errorbar(sizes, means, uncertainties, fmt="o", capsize=3)
    for entry, size, mean in zip(entries, sizes, means, strict=True):
        label = entry.type if types_differ else stem(entry.name)
        axes.annotate(label, (size, mean), (7, 4), textcoords="offset points", parse_math=False)
    # A copy of the base has a divergence of 0, which a logarithmic axis has no place for.
    axes.set_yscale("log" if min(means) > 0 else "linear")
    axes.margins(0.12)
    axes.grid(which="both", alpha=0.25)
    axes.set_xlabel(f"File size ({unit})")
    axes.set_ylabel("Mean KL divergence (nats; lower is better)")
    tokens = comparison.quants[0][1].tokens
    plot.suptitle(comparison.title, fontweight="bold", parse_math=False)
    subtitle = f"Against {comparison.base.name}, over {tokens:,} tokens"
    axes.set_title(subtitle, fontsize="medium", parse_math=False)
    return plot
