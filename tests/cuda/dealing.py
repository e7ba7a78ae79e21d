"""Most of the time goes in compiling each kernel for each card, and much of a kernel is the same on all.

So types and cases are dealt out among the cards, unless GGRT_TEST_EXHAUSTIVE is set.
"""

import os

from ggrt.formats.blocks import TensorType

EXHAUSTIVE = bool(os.environ.get("GGRT_TEST_EXHAUSTIVE"))
EMULATED = (75, 86, 90, 120)
ARCHITECTURES = (*EMULATED, 80, *[89] * EXHAUSTIVE)  # sm_89 has the very kernels of sm_86

# The commonest, which between them take every form of activations.
COMMON = tuple(TensorType[name] for name in ("F32", "F16", "Q4_0", "Q8_0", "Q4_K", "Q6_K"))
# Whole models run on sm_90. Other tests need the first two cards' own types anyway.
_COMMON_OF = {
    75: ("F32", "F16", "Q4_0", "Q4_K"),
    86: ("F16", "Q4_0", "Q4_K", "Q6_K"),
    90: tuple(kind.name for kind in COMMON),
}


def dealt(items, architecture):
    """Return one card's share of the items."""
    return list(items)[
        slice(None) if EXHAUSTIVE else slice(EMULATED.index(architecture), None, len(EMULATED))
    ]


def types_for(architecture):
    if EXHAUSTIVE:
        return list(TensorType)
    # The other cards run the same code as these three, or a mix of theirs.
    common = [TensorType[name] for name in _COMMON_OF.get(architecture, ("F16", "Q4_K"))]
    rare = [kind for kind in TensorType if kind not in COMMON]
    return [*common, *(dealt(rare, architecture) if architecture in EMULATED else ())]


def every_third(items):
    return list(items)[:: 1 if EXHAUSTIVE else 3]
