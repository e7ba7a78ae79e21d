"""A description of the work to plan for: all that memory depends on besides the model and its placement."""

from dataclasses import dataclass
from enum import Flag, auto
from typing import NamedTuple

from ggrt.errors import InputError, use
from ggrt.formats.blocks import CACHE_TYPES, TensorType
from ggrt.graph.graph import Graph

MAX_CONTEXT = 1 << 24  # positions become f32 angles, and are exact up to here
MAX_MICRO_BATCH = 1 << 16
MAX_SEQUENCES = 1 << 12
MAX_DRAFT = 31  # tokens. A step with drafts has at most one more, so it never streams weights to a GPU


class Want(Flag):
    """What the work will ask of a model. Only the programs for that are planned and compiled."""

    NEXT = auto()  # the logits that follow each sequence, for generation
    LOGITS = auto()  # the logits of any tokens
    SCORES = auto()  # the log-probabilities of given targets
    EMBEDDINGS = auto()  # the one result of a graph that has no logits, such as its final states


class Drafts(NamedTuple):
    """The drafts that generation checks. They come from n-grams, from the graph's `draft`, or from both."""

    length: int  # the most tokens in one
    ngrams: bool = True
    optional: bool = False  # whether fitting leaves them out on a GPU, and where their memory is missed


@dataclass(frozen=True)
class Work:
    context: int  # the most tokens in a sequence
    wants: Want = Want.NEXT
    parallel: int = 1  # whole contexts that the cache has room for
    sequences: int = 1  # that can be open at once, if that is more; shorter ones then share the room
    windows: int = 1  # sequences that each have room for a whole sliding window, if that is more
    micro_batch: int = 512
    key_type: TensorType = TensorType.F16
    value_type: TensorType = TensorType.F16
    checkpoints: int = 0  # the most copies of state that cannot be rewound; fewer will do, if RAM is short
    # A server's limit on the RAM for earlier prompts: checkpoints, and pages that no sequence holds. Fitting
    # makes `spare_pages` for those, beyond the whole contexts. With None, they may fill the cache as it is.
    cache_ram: int | None = None
    spare_pages: int = 0
    flexible: bool = False  # whether a smaller context will do, when this one does not fit
    useful_context: int | None = None  # to which it then shrinks before any layer leaves a GPU
    # For a job: how many of its batches could go through a few layers before the next few are loaded.
    batches: int = 0
    # Bytes on the GPUs for a cache of the host's experts. With None, fitting gives it what is left over.
    expert_cache: int | None = 0
    drafts: Drafts | None = None

    def __post_init__(self) -> None:
        _check_range("micro-batch", self.micro_batch, MAX_MICRO_BATCH)
        for count in (self.parallel, self.sequences):
            _check_range("number of sequences", count, MAX_SEQUENCES)
        for kind in (self.key_type, self.value_type):
            if kind not in CACHE_TYPES:
                names = ", ".join(known.name for known in CACHE_TYPES)
                raise InputError(f"a cache of {kind.name} is not supported", f"use one of {names}")

    @property
    def most_sequences(self) -> int:
        return max(self.parallel, self.sequences)

    @property
    def most_rows(self) -> int:
        """The most tokens in a micro-batch."""
        return min(self.micro_batch, self.context * self.parallel)

    @property
    def draft_outputs(self) -> int:
        """The most rows of logits in a step with drafts."""
        if not self.drafts:
            return 0
        return 1 + (MAX_DRAFT if self.batches_requests else self.drafts.length)

    @property
    def most_drafted(self) -> int:
        """The sequences that get a backup of recurrent state, and room in a draft model's cache.

        One with a draft takes at least two of a step's rows, so more would never be used at once.
        """
        return min(self.parallel, (1 + MAX_DRAFT) // 2) if self.drafts else 0

    @property
    def may_cache_experts(self) -> bool:
        """Whether it generates. A job's results must not depend on what ran before them."""
        return Want.NEXT in self.wants and not self.batches

    @property
    def batches_requests(self) -> bool:
        """Whether it generates for several sequences at once."""
        return Want.NEXT in self.wants and self.most_sequences > 1


def check_work(graph: Graph, work: Work) -> None:
    """Refuse positions that a model has no row for, and cache blocks that would straddle two heads."""
    check_positions(graph, work.context)
    for slot in graph.slots:
        if slot.latent and work.key_type is not work.value_type:
            chosen = (work.value_type if work.key_type is TensorType.F16 else work.key_type).name.lower()
            raise InputError(
                "this model caches keys and values as one, so they cannot have different types",
                use(key_type=chosen, value_type=chosen),
            )
        for setting, kind, size in (
            ("key_type", work.key_type, slot.key_size),
            ("value_type", work.value_type, slot.value_size),
        ):
            if size % kind.block_size:
                raise InputError(
                    f"a cache of {kind.name.lower()} needs heads of a multiple of {kind.block_size} values, "
                    f"and this model's have {size}",
                    use(key_type="f16", value_type="f16") if slot.latent else use(**{setting: "f16"}),
                )


def check_context(context: int) -> None:
    """Refuse a context that is out of range. Call it after fitting, which says how much of one would fit."""
    _check_range("context", context, MAX_CONTEXT)


def check_positions(graph: Graph, context: int) -> None:
    if (learned := graph.learned_positions) and context > learned:
        raise InputError(
            f"this model has learned only {learned} positions, so it cannot run a context of {context}",
            f"use {learned} or less",
        )


def _check_range(name: str, value: int, most: int) -> None:
    if not 1 <= value <= most:
        raise InputError(f"a {name} of {value} is out of range", f"use 1 to {most}")
