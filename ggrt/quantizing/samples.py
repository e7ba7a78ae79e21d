"""The texts that a model is measured on, each with the random gradient that its result is given."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from ggrt.arch.pooling import Pooling, stated_pooling
from ggrt.embedding.embedder import prepare
from ggrt.embedding.inputs import Framer, Input
from ggrt.evaluate.texts import bos_of
from ggrt.graph import ops
from ggrt.quantizing.gradients.rule import Array, softmax
from ggrt.runtime.header import Header

Item = TypeVar("Item")
Chunks: TypeAlias = Sequence[NDArray[np.int32]]

# More change the mix by less than 1% of its divergence, unless experts share them out.
FEWEST_TOKENS, MOST_TOKENS, _TOKENS_FOR_EXPERT = 4096, 16_384, 1024
# In a language that a model knows less well, its first and last blocks matter several times as much. This
# has the weight of a small share of the text, so that a mix from one language does not starve those blocks.
_OTHER_LANGUAGES = (
    "Wer den Zug nach Süden verpasst, muss bis zum nächsten Morgen warten oder die Fähre über den See "
    "nehmen. Die Fahrkarten bekommt man am Schalter, und Kinder bezahlen nur die Hälfte.\n"
    "Para preparar la masa, mezcla la harina con el agua tibia y déjala reposar durante media hora.\n"
    "Le conseil municipal a décidé de fermer la bibliothèque pendant les travaux, qui dureront deux mois.\n"
    "Wczoraj padał deszcz, więc zostaliśmy w domu.\n"
    "Зимой дни здесь очень короткие.\n"
    "这条河从山里流向大海。"
)
_SHARE_OF_OTHER_LANGUAGES = 0.06
_PASSAGE_ENDS = 1 / 2, 3 / 4, 7 / 8, 15 / 16  # within a chunk, so that short texts count too
_QUERY_TOKENS = 8


class Sample(NamedTuple):
    text: Input
    first_output: int
    noise: Callable[[Array, np.random.Generator], Array]  # from rows of the result to their gradient
    scored: int  # tokens, or 1 for a text with one result
    weight: float = 1.0

    def gradient(self, random: np.random.Generator, rows: Array) -> Array:
        noise = self.noise(rows, random)
        noise *= self.weight**0.5
        return noise


class Measured(NamedTuple):
    """A model as it is used: for its logits, or with a `pooling` for its embeddings or scores."""

    model: Header
    pooling: Pooling | None

    def samples(self, chunk: NDArray[np.int32]) -> list[Sample]:
        """Score a chunk on its second half, or cut it into passages, which a reranker gets with queries."""
        if self.pooling is None:
            return [_predicting(chunk[:-1], len(chunk) // 2)]
        passages = [
            each for each in np.split(chunk, [int(end * len(chunk)) for end in _PASSAGE_ENDS]) if len(each)
        ]
        # Every other query is taken from its own passage, and the rest from the first.
        sources = [passages[0] if number % 2 else each for number, each in enumerate(passages)]
        queries = [each[len(each) // 2 :][:_QUERY_TOKENS] for each in sources]
        return [self._pooling(*map(self._text, pair)) for pair in zip(queries, passages, strict=True)]

    def steps(self, chunks: Chunks) -> list[list[Sample]]:
        """Return each chunk's samples, weighted to make room for other languages, which join the first."""
        steps = [self.samples(chunk) for chunk in chunks]
        scored = sum(sample.scored for step in steps for sample in step)
        if self.pooling is None:
            opening = [] if (bos := bos_of(self.model)) is None else [bos]
            tokens = opening + self.model.tokenizer.encode(_OTHER_LANGUAGES, add_special=False)
            tokens = tokens[: max(map(len, chunks)) - 1]
            other = _predicting(np.array(tokens, np.int32), len(tokens) // 8)
        else:
            other = self._pooling(_OTHER_LANGUAGES[:40], _OTHER_LANGUAGES)
        steps = [[each._replace(weight=1 - _SHARE_OF_OTHER_LANGUAGES) for each in step] for step in steps]
        steps[0].append(other._replace(weight=_SHARE_OF_OTHER_LANGUAGES * scored / other.scored))
        return steps

    def enough(self, chunks: Chunks) -> Chunks:
        """Take as many of the chunks as measuring needs."""
        products = (node.op for node in self.model.graph.nodes if isinstance(node.op, ops.ExpertMatMul))
        routes = (node.op for node in self.model.graph.nodes if isinstance(node.op, ops.Route))
        sparsity = next((op.weight.experts for op in products), 1) // next((op.used for op in routes), 1)
        tokens = min(max(FEWEST_TOKENS, _TOKENS_FOR_EXPERT * sparsity), MOST_TOKENS)
        return spread(chunks, max(1, tokens * len(chunks) // sum(map(len, chunks))))

    def pooling_of(self, chunks: int, scored: int) -> Pooling | None:
        """Return what some measurements priced. Early ones scored tokens, even of a model that pools."""
        return self.pooling if scored <= (len(_PASSAGE_ENDS) + 1) * chunks else None

    def _text(self, tokens: NDArray[np.int32]) -> str:
        """Spell tokens out, so that they can be framed anew. Control tokens alone would leave no text."""
        return (
            b"".join(map(self.model.tokenizer.piece, tokens.tolist())).decode(errors="ignore").strip() or "."
        )

    def _pooling(self, query: str, passage: str) -> Sample:
        assert self.pooling
        model, place = self.model, "the calibration text"
        framer = Framer(model, model.hyperparameters.trained_context, truncate=True)
        ranks, last = self.pooling is Pooling.RANK, model.graph.causal
        text = framer.pair(query, passage, place) if ranks else framer.text(passage, place)
        if ranks:
            return Sample(text, len(text.tokens) - 1 if last else 0, partial(score_noise, asks=last), 1)
        first_output = len(text.tokens) - 1 if self.pooling is Pooling.LAST else 0
        return Sample(text, first_output, partial(embedding_noise, mean=self.pooling is not Pooling.CLS), 1)


def as_used(model: Header) -> Measured:
    """Reduce a model to the result that it is for. A decoder that states a pooling is for embeddings."""
    stated = stated_pooling(model.hyperparameters)
    if model.writes_text and stated in (None, Pooling.NONE):
        return Measured(model, None)
    return Measured(*prepare(model, Pooling.MEAN if stated is Pooling.NONE else None))


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """Take at most `count` items, at even steps, so that all parts of a text count."""
    count = min(count, len(items))
    return [items[number * len(items) // count] for number in range(count)]


def fisher_noise(logits: Array, random: np.random.Generator) -> Array:
    """Draw random rows whose covariance is diag(p) - p pᵀ, the Fisher information of logits.

    The gradient of a sampled token's loss has that covariance too, but is nearly zero on most draws.
    """
    probabilities = softmax(logits.copy())
    noise: Array = np.sqrt(probabilities)
    noise *= _signs(logits.shape, random)
    probabilities *= noise.sum(axis=1, keepdims=True)
    noise -= probabilities
    return noise


def embedding_noise(states: Array, random: np.random.Generator, *, mean: bool) -> Array:
    """Give the normalised `mean` or first of the states a unit gradient, which measures cosine distance."""
    pooled, gradient = states if mean else states[:1], np.zeros_like(states)
    total = pooled.sum(axis=0)
    length, signs = np.linalg.norm(total), _signs(total.shape, random)
    gradient[: len(pooled)] = (signs - total * (total @ signs) / length**2) / length
    return gradient


def score_noise(scores: Array, random: np.random.Generator, *, asks: bool) -> Array:
    """Give the first row's scores a unit gradient. For a decoder that `asks`, that is "yes" less "no"."""
    gradient = np.zeros_like(scores)
    if asks and scores.shape[1] > 1:
        gradient[0, :2] = 1, -1
    else:
        gradient[0] = _signs(scores.shape[1:], random)
    return gradient


def _signs(shape: tuple[int, ...], random: np.random.Generator) -> NDArray[np.int8]:
    return np.asarray(2 * random.integers(0, 2, shape, np.int8) - 1)


def _predicting(tokens: NDArray[np.int32], first_output: int) -> Sample:
    return Sample(Input(tokens, len(tokens)), first_output, fisher_noise, len(tokens) - first_output)
