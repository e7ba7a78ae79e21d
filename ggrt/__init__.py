"""ggrt: a GGUF runtime in Python. The names in `__all__` are its API, and all others are private.

with ggrt.Model("model.gguf") as model, ggrt.Session(model) as session:
    for text in session.chat([{"role": "user", "content": "Hello"}]):
        print(text, end="")
"""

from ggrt.errors import ContextFullError, DeviceError, GgrtError, InputError, ModelError, OutOfMemoryError

__version__ = "0.1.0"

__all__ = [
    "Accuracy",
    "Comparison",
    "ContextFullError",
    "Delta",
    "DeviceError",
    "Embedder",
    "GgrtError",
    "InputError",
    "Model",
    "ModelError",
    "OutOfMemoryError",
    "Perplexity",
    "Sampling",
    "Score",
    "Session",
    "Stream",
    "Usage",
    "compare",
    "convert",
    "download",
    "imatrix",
    "multiple_choice",
    "perplexity",
    "quantize",
]

TYPE_CHECKING = False  # as in `typing`, which takes longer to import than all of this
if TYPE_CHECKING:
    from ggrt.api import (
        Accuracy,
        Comparison,
        Delta,
        Embedder,
        Model,
        Perplexity,
        Sampling,
        Score,
        Session,
        Stream,
        Usage,
        compare,
        convert,
        download,
        imatrix,
        multiple_choice,
        perplexity,
        quantize,
    )
else:

    def __getattr__(name: str) -> object:
        """Import a name of the API at its first use, since that brings in NumPy and Numba."""
        if name not in __all__:
            raise AttributeError(f"module 'ggrt' has no attribute {name!r}")
        from ggrt import api

        return getattr(api, name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
