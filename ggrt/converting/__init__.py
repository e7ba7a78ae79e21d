"""Make a GGUF from a Hugging Face checkpoint."""

from ggrt.converting.checkpoint import shard_names
from ggrt.converting.encoding import OUTPUT_TYPES
from ggrt.converting.folder import check_folder, convert_folder, exact_type, is_encoder

__all__ = ["OUTPUT_TYPES", "check_folder", "convert_folder", "exact_type", "is_encoder", "shard_names"]
