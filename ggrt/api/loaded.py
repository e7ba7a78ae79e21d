"""What a model shares with its sessions: the weights, the chat template, and how to close them all."""

import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ggrt import forking
from ggrt.api.boundary import PublicCall
from ggrt.api.resource import Resource
from ggrt.chat.template import ChatTemplate
from ggrt.errors import InputError
from ggrt.graph.graph import Graph
from ggrt.runtime.drafting import drafts_of
from ggrt.runtime.loader import work_of
from ggrt.runtime.settings import Settings
from ggrt.runtime.sharing import SharedModel
from ggrt.scheduler.work import MAX_SEQUENCES, Want, Work

MOST_RUNNING = 64  # requests of one session at once, unless `parallel` is larger
_MOST_STATE_BYTES = 256 << 20  # of their recurrent states, likewise

_rendering = forking.awaited_lock()  # a fork in mid-read would leave its child a pipe that cannot be closed


def session_work(
    graph: Graph, settings: Settings, context: int, parallel: int, *, flexible: bool = False
) -> Work:
    state_bytes = sum(state.row_bytes for state in graph.states)
    running = max(parallel, min(MOST_RUNNING, _MOST_STATE_BYTES // max(state_bytes, 1)))
    return work_of(
        settings,
        context,
        wants=Want.NEXT | Want.LOGITS | Want.SCORES,
        parallel=parallel,
        sequences=min(1 + running, MAX_SEQUENCES),  # one is the session's own
        checkpoints=settings.context_checkpoints * parallel,
        flexible=flexible,
        drafts=drafts_of(settings.drafting),
    )


class Loaded:
    def __init__(self, shared: SharedModel) -> None:
        self.lock = forking.lock()
        self.sessions: weakref.WeakSet[Resource] = weakref.WeakSet()
        self._shared: SharedModel | None = shared
        self._template: ChatTemplate | None = None
        self._template_process = os.getpid()
        self._cleanup = ExitStack()
        self._cleanup.callback(shared.close)

    @property
    def is_closed(self) -> bool:
        return self._shared is None

    @property
    def shared(self) -> SharedModel:
        if (shared := self._shared) is None:
            raise InputError("the model is closed", "load it again")
        return shared

    @contextmanager
    def chat_template(self) -> Iterator[ChatTemplate]:
        """Lend the chat template to one caller at a time. Its one process serves every session."""
        with PublicCall(), self.lock, _rendering:
            metadata = self.shared.header.metadata
            # Forks would read each other's prompts from the pipe that they inherit.
            if self._template_process != os.getpid():
                self._template, self._template_process = None, os.getpid()
            self._template = self._template or self._cleanup.enter_context(ChatTemplate(metadata))
            yield self._template

    def close(self) -> None:
        with self.lock, self._cleanup:
            self._shared = self._template = None
            for session in list(self.sessions):
                session._close()
