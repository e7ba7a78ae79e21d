"""Choose the model among a repository's GGUF files, by their names alone."""

import re
from collections.abc import Collection
from enum import Enum, auto
from pathlib import PurePosixPath

from ggrt.formats.shards import ShardName, sibling_names

_PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")
# Failing those, by the digits in a quant's name: the nearest to Q4_K_M, and more bits rather than fewer.
_PREFERRED_BITS = (4, 5, 6, 8, 3, 2, 16, 32, 1)
_QUANT = re.compile(r"(?<![^-._/])(?:[IT]?Q\d\w*|B?F\d\d|MXFP\d\w*)(?=[-.])", re.IGNORECASE)

# Projectors, and the draft models of speculative decoding. No model to talk to has such a word in its name.
_COMPANION_WORDS = {"mmproj", "projector", "eagle3", "dflash", "dspark"}
# These name a companion too, but also describe models: one made with an imatrix, or with its MTP head kept.
_DOUBTFUL_WORDS = {"imatrix", "mtp", "draft", "lora", "adapter", "vocab", "vocoder"}


class Role(Enum):
    MODEL = auto()
    DOUBTFUL = auto()
    COMPANION = auto()  # a file that goes with a model, and is not one


def role_of(file: str) -> Role:
    """Tell from its path in a repository whether a GGUF is a model."""
    words, name = _words(file), PurePosixPath(file).name
    if (
        _COMPANION_WORDS.intersection(words)
        or _words(name)[:1] in (["imatrix"], ["mtp"])
        or ("imatrix" in _words(name) and not _QUANT.search(name))
    ):
        return Role.COMPANION
    return Role.DOUBTFUL if _DOUBTFUL_WORDS.intersection(words) else Role.MODEL


def choose_gguf(files: Collection[str], quant: str) -> list[str]:
    """Return the file for `quant` or for the default, or all its shards, or nothing.

    A quant is matched as a whole word, so F16 does not find BF16. If no sure model has it, a doubtful name
    is taken, provided that it is the only one.
    """
    models = _models(files, quant)
    if quant:
        matches = _named_for(quant, models) or _only_model(files, quant)
    else:
        matches = [file for tag in _PREFERRED_QUANTS for file in _named_for(tag, models)]
        matches = matches or sorted(_ordered(models), key=_rank)
    return sibling_names(matches[0]) if matches else []


def passed_over(files: Collection[str], quant: str) -> tuple[list[str], list[str]]:
    """List the GGUFs that are named for a quant: those that may be models, and those that cannot."""
    named = _named_for(quant, [file for file in files if file.endswith(".gguf")])
    companions = [file for file in named if role_of(file) is Role.COMPANION or _is_filed_apart(file)]
    return [file for file in named if file not in companions], companions


def has_model(files: Collection[str]) -> bool:
    return bool(_models(files))


def quants_of(files: Collection[str]) -> set[str]:
    """Return the quants that would each choose a model among `files`."""
    tags = {tag.upper() for file in files if file.endswith(".gguf") for tag in _QUANT.findall(file)}
    return {tag for tag in tags if choose_gguf(files, tag)}


def quant_of(file: str) -> str:
    """Return the quant in a file's name, or nothing."""
    return "".join(_QUANT.findall(file)[-1:]).upper()


def is_named_for(quant: str, file: str) -> bool:
    no_decimals = r"(?<!\d\.)" if quant[:1].isdigit() else ""  # 5bpw is not in 4.5bpw
    return bool(re.search(rf"(?i)(^|[-._/]){no_decimals}{re.escape(quant)}[-.]", file))


def _models(files: Collection[str], quant: str = "") -> list[str]:
    """List the GGUFs that may be chosen. Doubtful ones count if no model is surer, or if `quant` asks."""
    roles = {file: role_of(file) for file in files if file.endswith(".gguf")}
    has_other = Role.MODEL in roles.values() or any(file.startswith("model.safetensors") for file in files)
    wanted = Role.MODEL if has_other and _DOUBTFUL_WORDS.isdisjoint(_words(quant)) else Role.DOUBTFUL
    return [file for file, role in roles.items() if role is wanted]


def _only_model(files: Collection[str], quant: str) -> list[str]:
    """Return the files that may be a model of this quant, if they are all the same one."""
    possible, _ = passed_over(files, quant)
    names = {shard.prefix if (shard := ShardName.parse(file)) else file[: -len(".gguf")] for file in possible}
    return possible if len(names) == 1 else []


def _is_filed_apart(file: str) -> bool:
    """Tell whether a doubtful word says what a file is: as its folder, its first word or its suffix."""
    path = PurePosixPath(file.lower())
    heads = {*path.parts[:-1], *_words(path.name)[:1]} - {"imatrix"}  # a folder of quants made with one
    return not _DOUBTFUL_WORDS.isdisjoint({*heads, PurePosixPath(path.stem).suffix[1:]})


def _named_for(quant: str, files: Collection[str]) -> list[str]:
    return [file for file in _ordered(files) if is_named_for(quant, file)]


def _ordered(files: Collection[str]) -> list[str]:
    """Sort by name, with shards last, since some repositories have a quant both whole and in shards."""
    return sorted(files, key=lambda file: (ShardName.parse(file) is not None, file))


def _rank(file: str) -> int:
    """Return a file's place in `_PREFERRED_BITS`. One that names no quant is most likely F16."""
    digits = re.findall(r"\d+", quant_of(file))
    bits = int(digits[0]) if digits else 16
    return _PREFERRED_BITS.index(bits) if bits in _PREFERRED_BITS else len(_PREFERRED_BITS)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())
