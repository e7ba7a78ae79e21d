"""The public API. It checks arguments, calls the library behind the commands, and returns plain values."""

from ggrt.api.comparing import Comparison, compare
from ggrt.api.embedding import Embedder
from ggrt.api.measuring import Accuracy, Perplexity, imatrix, multiple_choice, perplexity
from ggrt.api.model import Model, download
from ggrt.api.publishing import convert, quantize
from ggrt.api.scoring import Score
from ggrt.api.session import Session
from ggrt.api.stream import Stream, Usage
from ggrt.chat.reply import Delta
from ggrt.sampling.settings import Sampling

__all__ = [
    "Accuracy",
    "Comparison",
    "Delta",
    "Embedder",
    "Model",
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

# A pickle names its class's module, and only this one is sure to stay.
for _value in (Accuracy, Comparison, Delta, Perplexity, Sampling, Score, Usage):
    _value.__module__ = "ggrt"
