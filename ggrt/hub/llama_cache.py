"""Find what llama.cpp has downloaded outside the hub's cache."""

import os
from collections.abc import Mapping
from pathlib import Path

from ggrt.hub.download import cache_of


def cache_roots() -> list[Path]:
    """List the folders that are laid out as the hub's cache: that one, and then `LLAMA_CACHE`."""
    from huggingface_hub import constants

    named = filter(None, (constants.HF_HUB_CACHE, os.environ.get("LLAMA_CACHE")))
    return list({os.path.realpath(root): Path(root).absolute() for root in named}.values())


def downloaded(repository: str, commit: str, files: Mapping[str, str | None]) -> Path | None:
    """Return the first of a model's `files`, if llama.cpp's own folder has them all.

    Older builds keep each file as OWNER_NAME_FILE, and newer ones keep snapshots as the hub's library does.
    Another commit's snapshot will do if its files have the same SHA-256, by which their blobs are named.
    """
    import platformdirs

    root = Path(
        os.environ.get("LLAMA_CACHE") or platformdirs.user_cache_dir("llama.cpp", False, opinion=False)
    )
    snapshots = [
        folder for root in cache_roots()[1:] for folder in cache_of(repository, root).glob("snapshots/*")
    ]
    copies = [
        [folder / file for file in files]
        for folder in snapshots
        if folder.name == commit or all((folder / file).resolve().name == files[file] for file in files)
    ]
    copies.append([root / f"{repository}/{file}".replace("/", "_") for file in files])
    return next((paths[0] for paths in copies if all(map(os.path.isfile, paths))), None)
