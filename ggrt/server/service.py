"""What routes answer from: a loaded model, and the defaults that the flags gave for requests."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

from ggrt.arch.pooling import Pooling
from ggrt.chat.budget import Budget
from ggrt.chat.template import ChatTemplate
from ggrt.runtime.header import Header
from ggrt.sampling.settings import Sampling
from ggrt.server.embedding_engine import EmbeddingEngine
from ggrt.server.errors import BadRequest
from ggrt.server.generation_engine import GenerationEngine


@dataclass(frozen=True)
class Defaults:
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None  # which is also the most that a request can have
    stops: tuple[str, ...] = ()
    cache_prompt: bool = True
    special: bool = False  # whether completions show control tokens
    reasoning: bool | None = None  # None leaves it to each API's custom
    reasoning_apart: bool = True  # from the answer
    reasoning_budget: Budget | None = None
    template_variables: Mapping[str, object] = field(default_factory=dict)
    embedding_norm: int | None = None  # as --embd-normalize


@dataclass(frozen=True)
class Service:
    names: tuple[str, ...]  # that the model goes by. Replies give the first.
    model: Header
    engine: GenerationEngine | EmbeddingEngine
    chat_template: ChatTemplate | None = None
    defaults: Defaults = field(default_factory=Defaults)
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def generator(self) -> GenerationEngine:
        if not isinstance(self.engine, GenerationEngine):
            raise self._other_kind()
        return self.engine

    @property
    def template(self) -> ChatTemplate:
        if self.chat_template is None:
            raise self._other_kind()
        return self.chat_template

    def embedder(self, *, ranking: bool) -> EmbeddingEngine:
        engine = self.engine
        if not isinstance(engine, EmbeddingEngine) or ranking != (engine.pooling is Pooling.RANK):
            raise self._other_kind(f"; start another with {'--rerank' if ranking else '--embedding'}")
        return engine

    @property
    def job(self) -> str:
        if isinstance(self.engine, GenerationEngine):
            return "writes text"
        return "ranks documents" if self.engine.pooling is Pooling.RANK else "makes embeddings"

    def _other_kind(self, remedy: str = "; start another with a model that writes text") -> BadRequest:
        return BadRequest(None, f"this server only {self.job}{remedy}")


@dataclass
class Exchange:
    """One request's use of the service."""

    service: Service
    url: str  # of the server, as the client knows it
    cleanup: ExitStack  # unwinds when the answer has been sent, or the client has left
    notes: list[str]  # for the request's line in the log
