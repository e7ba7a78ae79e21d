"""What `serve` does: take the port, load the model behind it, and answer until a signal comes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

import click

from ggrt.arch.pooling import Pooling
from ggrt.chat.prompt import ChatRequest, prepare
from ggrt.chat.template import ChatTemplate
from ggrt.cli import terminal
from ggrt.cli.actions.loading import open_runner, read_model
from ggrt.cli.options.drafting import DraftFlags
from ggrt.cli.options.model import ModelSource
from ggrt.cli.options.sampling import flag_for
from ggrt.cli.options.serving import Listening, Replying
from ggrt.cli.reports.settings import sampling_line
from ggrt.embedding import embedder
from ggrt.runtime.drafting import with_drafter
from ggrt.runtime.header import Header
from ggrt.runtime.settings import Settings
from ggrt.sampling.defaults import model_defaults, warn_of_unused
from ggrt.sampling.sampler import Sampler
from ggrt.sampling.settings import Sampling
from ggrt.server.access import Access
from ggrt.server.app import App
from ggrt.server.embedding_engine import EmbeddingEngine
from ggrt.server.generation_engine import GenerationEngine, default_slots, serving_work
from ggrt.server.listening import Address, Listener
from ggrt.server.service import Defaults, Service

GRACE_SECONDS = 5.0  # for running replies to finish, after a signal


@dataclass(frozen=True)
class Serving:
    source: ModelSource
    aliases: tuple[str, ...]
    replying: Replying
    embedding: bool  # even with a model that could write text
    pooling: str | None
    norm: int | None
    settings: Settings
    drafts: DraftFlags
    sampling: Sampling

    def run(self, listening: Listening) -> None:
        with self.started(listening) as (listener, service):
            # Signals arrive here as these exceptions. A second one cuts the grace short.
            with suppress(KeyboardInterrupt, SystemExit):
                terminal.note(f"serving {service.name} at {listener.url}{listening.prefix}")
                listener.wait()
            with suppress(KeyboardInterrupt, SystemExit):
                terminal.note(f"stopping; running replies have {GRACE_SECONDS:g} seconds to finish")
                listener.drain(GRACE_SECONDS)

    @contextmanager
    def started(self, listening: Listening) -> Iterator[tuple[Listener, Service]]:
        """Listen, and then load. The model closes first, so that its unfinished replies can say why."""
        access = Access(listening.read_keys(), listening.origins, (*listening.hosts, listening.host))
        address = Address(listening.host, listening.port, listening.ssl_key_file, listening.ssl_cert_file)
        app = App(access, listening.prefix, listening.ignored_fields)
        with Listener(address, app) as listener, ExitStack() as cleanup:
            _warn_if_open(access, listener)
            model = read_model(self.source.locate(), self.settings, any_kind=True)
            load = self._writing if model.writes_text and not self.embedding else self._embedding
            app.service = load(model, cleanup)
            yield listener, app.service

    def _writing(self, model: Header, cleanup: ExitStack) -> Service:
        flags, settings = self.replying, self.drafts.applied(self.settings)
        model = with_drafter(model.switchable(), settings.drafting)
        template = cleanup.enter_context(ChatTemplate(model.metadata, flags.read_template()))
        from_file = model_defaults(self.sampling, model.metadata)
        sampling = replace(self.sampling, **from_file)
        warn_of_unused(sampling, self.sampling.given, flag_for)
        variables = flags.template_variables
        # What every request would be refused for is refused now, before the weights load.
        Sampler(sampling, model.tokenizer)
        if variables or flags.chat_template or flags.chat_template_file:
            trial = ChatRequest([{"role": "user", "content": "?"}], variables=variables)
            prepare(trial, template, model.tokenizer, sampling)
        slots = flags.parallel if flags.parallel > 0 else default_slots(model)
        work = serving_work(model, settings, slots, flags.cache_ram)
        runner = cleanup.enter_context(open_runner(model, settings, work))
        terminal.note(sampling_line(model, sampling, from_file))
        defaults = Defaults(
            sampling=sampling,
            max_tokens=flags.predict if flags.predict >= 0 else None,
            stops=flags.stops,
            cache_prompt=flags.cache_prompt,
            special=flags.special,
            reasoning=None if flags.reasons is None else template.reasoning_switch(flags.reasons, False),
            reasoning_apart=flags.reasoning_apart,
            reasoning_budget=flags.budget,
            template_variables=variables,
        )
        engine = cleanup.enter_context(GenerationEngine(runner, slots))
        return Service(self._names(model), model, engine, template, defaults)

    def _embedding(self, model: Header, cleanup: ExitStack) -> Service:
        model, pooling = embedder.prepare(model, Pooling[self.pooling.upper()] if self.pooling else None)
        if pooling is Pooling.RANK and self.norm not in (None, -1):
            raise click.UsageError("a reranker's scores are not normalised; leave out --embd-normalize")
        _ = model.tokenizer  # a fault in it shows now, and not in a request
        work = embedder.embedding_work(
            model, self.settings, self.settings.context or model.hyperparameters.trained_context
        )
        runner = cleanup.enter_context(open_runner(model, self.settings, work))
        engine = cleanup.enter_context(EmbeddingEngine(runner, pooling))
        defaults = Defaults(embedding_norm=self.norm)
        return Service(self._names(model), model, engine, defaults=defaults)

    def _names(self, model: Header) -> tuple[str, ...]:
        return self.aliases or ((self.source.is_on_hub and self.source.name) or model.path.name,)


def _warn_if_open(access: Access, listener: Listener) -> None:
    if access.keys:
        return
    if not listener.is_local:
        terminal.warning(f"anyone who can reach {listener.url} can use this server; give it an --api-key")
    if {"*", "null"} & set(access.origins):
        terminal.warning("any web page that you open can use this server; give it an --api-key")
