"""`ggrt.Embedder`: embeddings, and the scores of a reranker."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ggrt import forking
from ggrt.api import arguments
from ggrt.api.arguments import GpuLayers, Loras, StrPath
from ggrt.api.boundary import PublicCall, check_compiler, reporting
from ggrt.api.resource import Resource, finish_closing, when_dropped
from ggrt.arch.pooling import Pooling
from ggrt.embedding import embedder
from ggrt.embedding.inputs import Framer, Input
from ggrt.errors import InputError, refuse
from ggrt.runtime.header import Header
from ggrt.runtime.sharing import SharedModel
from ggrt.scheduler.fitting import USEFUL_CONTEXT

_POOLINGS = "mean", "cls", "last", "rank"
_TEXTS_A_TURN = 256  # between reports of progress, and before another thread may have its turn


class Embedder(Resource):
    """A model that turns texts into vectors, or scores them against a query. Any thread may use it."""

    def __init__(
        self,
        path: StrPath,
        *,
        pooling: Literal["mean", "cls", "last", "rank"] | None = None,
        context: int | None = None,
        gpu_layers: GpuLayers = "auto",
        threads: int | None = None,
        lora: Loras = (),
    ) -> None:
        """Load the model, for texts of up to `context` tokens.

        By default `context` is what the model was trained on, up to 4,096, and `pooling` is the model's own.
        The other arguments are as for `Model`.
        """
        self._path = arguments.model("path", path)
        if pooling is not None and (not isinstance(pooling, str) or pooling not in _POOLINGS):
            refuse("pooling", pooling, f"one of {', '.join(_POOLINGS)}")
        context = arguments.optional_count("context", context)
        settings = arguments.settings(threads, gpu_layers, lora)
        check_compiler()
        finish_closing()
        with PublicCall(), ExitStack() as cleanup:
            whole = Header.read(self._path, settings.corrections, any_kind=True)
            self._header, self._pooling = embedder.prepare(
                whole, Pooling[pooling.upper()] if pooling else None
            )
            _ = self._header.tokenizer  # a faulty one is refused before the weights are read
            self._context = context or min(whole.hyperparameters.trained_context, USEFUL_CONTEXT)
            work = embedder.embedding_work(self._header, settings, self._context)
            shared = SharedModel(self._header, work, settings)
            cleanup.callback(shared.close)
            self._embedder = embedder.Embedder(shared.open(shared.plan(work)))
            self._finalizer = when_dropped(self, cleanup.pop_all().close)
        self._shared, self._lock = shared, forking.lock()

    @property
    def path(self) -> Path:
        return self._path

    @property
    def context(self) -> int:
        """The most tokens in a text, or in a query and a document together."""
        return self._context

    @property
    def pooling(self) -> str:
        return self._pooling.name.lower()

    @property
    def dimensions(self) -> int:
        """The length of an embedding, or the number of a reranker's scores for one document."""
        return self._embedder.width

    def embed(
        self,
        texts: Sequence[str],
        *,
        normalize: bool = True,
        truncate: bool = False,
        parse_special: bool = False,
        progress: Callable[[int, int], object] | None = None,
    ) -> NDArray[np.float32]:
        """Return an embedding for each text: (texts, dimensions). `normalize` gives each a length of 1.

        A text that is too long raises ContextFullError, or with `truncate` loses its end. `parse_special`
        lets a text spell control tokens. `progress` gets the texts done and their total.
        """
        texts, report = _texts("texts", texts), reporting(progress)
        with PublicCall():
            framer = self._framer(truncate, parse_special, ranks=False)
            if self._pooling is Pooling.NONE:
                raise InputError("this model's states are not pooled", "load it with pooling='mean'")
            rows = self._run(
                [framer.text(text, f"texts[{index}]") for index, text in enumerate(texts)], report
            )
            return embedder.normalised(rows, 2 if normalize else -1)

    def embed_tokens(
        self, text: str, *, truncate: bool = False, parse_special: bool = False
    ) -> NDArray[np.float32]:
        """Return the state of each token of a text, with no pooling or scaling: (tokens, dimensions)."""
        with PublicCall():
            framed = self._framer(truncate, parse_special, ranks=False).text(
                arguments.string("text", text), "text"
            )
            with self._lock:
                (states,) = self._embedder.run([framed], Pooling.NONE)
            return states

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        truncate: bool = False,
        parse_special: bool = False,
        progress: Callable[[int, int], object] | None = None,
    ) -> NDArray[np.float32]:
        """Score each document against a query: (documents,). The higher, the better it answers.

        A classifier of several labels gives (documents, dimensions). See `embed` for the other arguments.
        """
        query, documents = arguments.string("query", query), _texts("documents", documents)
        report = reporting(progress)
        with PublicCall():
            framer = self._framer(truncate, parse_special, ranks=True)
            pairs = [
                framer.pair(query, document, f"the query with documents[{index}]")
                for index, document in enumerate(documents)
            ]
            scores = self._run(pairs, report)
            return scores[:, 0] if self.dimensions == 1 else scores

    def __repr__(self) -> str:
        return f"<ggrt.Embedder {str(self._path)!r}{'' if self._finalizer.alive else ', closed'}>"

    def _framer(self, truncate: bool, parse_special: bool, *, ranks: bool) -> Framer:
        if not self._finalizer.alive:
            raise InputError("the embedder is closed", "load it again")
        if ranks and self._pooling is not Pooling.RANK:
            raise InputError(
                f"this model's pooling is {self.pooling}, so it gives no scores", "load a reranker"
            )
        if not ranks and self._pooling is Pooling.RANK:
            raise InputError("this model is a reranker", "call `rerank`", "load it with pooling='mean'")
        return Framer(self._header, self._context, truncate=bool(truncate), parse_special=bool(parse_special))

    def _run(self, inputs: list[Input], report: Callable[[int, int], None]) -> NDArray[np.float32]:
        rows = np.empty((len(inputs), self.dimensions), np.float32)
        for start in range(0, len(inputs), _TEXTS_A_TURN):
            some = inputs[start : start + _TEXTS_A_TURN]
            with self._lock:
                for index, result in enumerate(self._embedder.run(some, self._pooling), start):
                    rows[index] = result[0]
            report(start + len(some), len(inputs))
        return rows

    def _close(self) -> None:
        self._finalizer.detach()
        self._shared.close()


def _texts(name: str, value: Sequence[str]) -> list[str]:
    if isinstance(value, str | bytes | Set | Mapping) or not isinstance(value, Iterable):
        refuse(name, value, "a list of str")
    return [arguments.string(f"{name}[{index}]", text) for index, text in enumerate(value)]
