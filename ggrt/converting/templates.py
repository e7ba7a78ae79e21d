"""A checkpoint's chat templates as GGUF keys."""

import re
from pathlib import Path

from ggrt.converting.config import Config, read_small_text


def read_chat_templates(folder: Path) -> dict[str, str | list[str]]:
    """Return a checkpoint's chat templates, by their GGUF keys.

    The default is `tokenizer.chat_template`. The others add their name to that key, and are listed.
    """
    named = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in _templates(folder).items() if text}
    keys: dict[str, str | list[str]] = {}
    if "default" in named:
        keys["tokenizer.chat_template"] = named.pop("default")
    if named:
        keys["tokenizer.chat_templates"] = sorted(named)
    return keys | {f"tokenizer.chat_template.{name}": named[name] for name in sorted(named)}


def _templates(folder: Path) -> dict[str, str]:
    """Look in the places that transformers has used, newest first."""
    if (folder / "chat_template.jinja").exists():
        others = {
            path.stem: read_small_text(path)
            for path in sorted(folder.glob("additional_chat_templates/*.jinja"))
        }
        return others | {"default": read_small_text(folder / "chat_template.jinja")}
    options = Config.read(folder / "chat_template.json", optional=True)
    if "chat_template" not in options:
        options = Config.read(folder / "tokenizer_config.json", optional=True)
    if isinstance(options.get("chat_template"), list):
        return {entry.text("name"): entry.text("template") for entry in options.sections("chat_template")}
    return {"default": options.text("chat_template", "")}
