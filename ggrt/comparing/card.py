"""A comparison as a section of a model card. The rest of the card is its author's, and is kept."""

import logging
import os
import re
from pathlib import Path
from urllib.parse import quote

import yaml

from ggrt.comparing.run import Comparison
from ggrt.comparing.table import table_of
from ggrt.errors import InputError
from ggrt.formats.metadata import Metadata
from ggrt.formatting import escaped
from ggrt.storage import FileKind, Output, WriteError

_START, _END = "<!-- ggrt compare: start -->", "<!-- ggrt compare: end -->"
_LARGEST_CARD = 16 << 20


def _is_card(path: Path) -> bool:
    return path.stat().st_size <= _LARGEST_CARD and b"\0" not in path.read_bytes()


def output_for(path: Path, inputs: list[Path]) -> Output:
    """Refuse now what would fail after the run, and return the output to claim."""
    output = Output(path, FileKind("a text of up to 16 MiB", _is_card), inputs=inputs)
    if not output.is_stream and path.suffix.lower() not in (".md", ".markdown"):
        raise InputError(f"{path} is not the name of a Markdown file", "end it in .md")
    output.check()
    _around_section(output)
    return output


def write(comparison: Comparison, output: Output, plot: Path | None) -> None:
    before, after = _around_section(output)
    if not output.replaces_a_file and output.path.name == "README.md":
        before = f"{_front_matter(comparison.metadata)}\n# {escaped(comparison.title)} GGUF\n\n"
    section = "\n\n".join([_START, *_paragraphs(comparison, output.path, plot), _END])
    with output.open() as file:
        file.write((before + section + after).encode(errors="surrogateescape"))


def _around_section(output: Output) -> tuple[str, str]:
    """Return the text before and after an earlier section. A card that has none gets one at its end."""
    if not output.replaces_a_file:
        return "", "\n"
    text = output.path.read_bytes().decode(errors="surrogateescape")
    marks = re.findall(f"{_START}|{_END}", text)
    if not marks:
        return text + ("\n" if text.endswith("\n") else "\n\n"), "\n"
    if marks != [_START, _END]:
        raise WriteError(
            f"{output.path} must have {_START} and then {_END}, once each", "mend or remove them"
        )
    return text.partition(_START)[0], text.partition(_END)[2]


def _paragraphs(comparison: Comparison, card: Path, plot: Path | None) -> list[str]:
    title, (_, first) = escaped(comparison.title), comparison.quants[0]
    texts = f" of {escaped(', '.join(comparison.texts))}" if comparison.texts else ""
    if comparison.answers:
        extent = f", which are the right answers to {first.chunks:,} tasks"
    elif comparison.places:
        extent = f", which are the assistant's turns of {first.chunks:,} chats"
    else:
        extent = f" in chunks of {comparison.context}"
    paragraphs = [
        table_of(comparison).rstrip(),
        f"`ggrt compare` measured each quant of {title} against {escaped(comparison.base.name)}, on "
        f"{first.tokens:,} tokens{texts}{extent}. The lower its KL divergence, the "
        "closer a quant is to the base. ± is one standard error.",
    ]
    if plot:
        link = f"[KL divergence against size, for {title}]({quote(os.fsencode(_link(card, plot)))})"
        paragraphs.append(link if plot.suffix.lower() == ".pdf" else f"!{link}")
    return paragraphs


def _link(card: Path, plot: Path) -> str:
    folder, plot = card.parent.resolve(), plot.parent.resolve() / plot.name
    if plot.is_relative_to(folder):
        return plot.relative_to(folder).as_posix()
    logging.getLogger("ggrt").warning("%s links to %s, so publish the plot beside it", card, plot.name)
    return plot.name


def _front_matter(keys: Metadata) -> str:
    """Return what the hub reads of a card: the licence, the languages, and which model was quantized."""
    stated: dict[str, object] = {
        field: value
        for field in ("license", "license_name", "license_link")
        if isinstance(value := keys.get(f"general.{field}"), str)
    }
    if isinstance(languages := keys.get("general.languages"), list):
        stated["language"] = languages
    if source := re.fullmatch(
        r"https://huggingface\.co/([\w.-]+/[\w.-]+)", str(keys.get("general.source.repo_url"))
    ):
        stated |= {"base_model": source[1], "base_model_relation": "quantized"}
    return f"---\n{yaml.safe_dump(stated | {'tags': ['gguf']}, sort_keys=False)}---\n"
