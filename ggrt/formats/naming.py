"""What to call a model in the names of files, as the hub's repositories do: NAME-TYPE.gguf."""

import re

from ggrt.formats.gguf_file import GgufFile
from ggrt.formats.shards import ShardName

# `-hf REPO:TYPE` finds a type anywhere in a name, so a quant's name must not keep that of its source.
_TYPE_WORD = re.compile(
    r"(?:^|[-._])(?:[IT]?Q\d(?:_[A-Z\d]{1,3})+|B?FP?(?:16|32)|MXFP4(?:_MOE)?|\d+\.\d+bpw)(?=[-.]|$)",
    re.IGNORECASE,
)
_NAMELESS = "", "base", "model", "ggml-model"
_LONGEST_NAME = 120  # bytes, which leaves room for a type and a shard's number


def stem(name: str) -> str:
    """Return a file's name without its suffix, or its number as a shard."""
    return shard.prefix if (shard := ShardName.parse(name)) else name.removesuffix(".gguf")


def model_name(file: GgufFile) -> str:
    """Name a model after its file, less the type. If that leaves nothing, as of F16.gguf, ask its keys."""
    for name in (stem(file.path.name), str(file.metadata.get("general.name", ""))):
        safe = re.sub(r"[^\w.+]+", "-", name).encode()[:_LONGEST_NAME].decode(errors="ignore")
        if (bare := _TYPE_WORD.sub("", safe).strip("-._")).lower() not in _NAMELESS:
            return bare
    return "model"
