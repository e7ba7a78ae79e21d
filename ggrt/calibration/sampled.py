"""Calibration text that a model samples itself. It is kept in the cache folder, so it is sampled once."""

import hashlib
import itertools
import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggrt.calibration.prompts import OPENINGS, QUESTIONS
from ggrt.chat.template import ChatTemplate, Message, has_template
from ggrt.errors import InputError, ModelError, larger, use
from ggrt.generate.loop import Loop
from ggrt.generate.request import Request
from ggrt.generate.text import encode_prompt
from ggrt.jobs.resuming import Progress, ignore
from ggrt.runtime.header import Header
from ggrt.runtime.loader import open_fitted, work_of
from ggrt.runtime.machine import survey
from ggrt.runtime.settings import Settings
from ggrt.sampling.sampler import Sampler
from ggrt.sampling.settings import Sampling
from ggrt.scheduler.fitting import fit
from ggrt.scheduler.work import Work
from ggrt.storage import cache_folder, write_cached
from ggrt.tokenizer import Tokenizer

VERSION = 1  # of the file, and of all that decides its tokens besides the model and the prompts
# Close to the model's own distribution, whose variety is the point. Only the tail that derails it is cut.
_SAMPLING = Sampling(temperature=1.0, top_k=0, top_p=1.0, min_p=0.02)
_PARALLEL = 32, 16, 8, 4, 2, 1

_log = logging.getLogger("ggrt")


class CannotSampleError(InputError):
    """The model, its memory or the context rules out sampling."""


class _Prompt(NamedTuple):
    tokens: list[int]
    tokenizer: Tokenizer  # which knows where a reply ends
    is_chat: bool


def sample_texts(
    model: Header,
    settings: Settings,
    context: int,
    count: int,
    on_progress: Callable[[Progress], None] = ignore,
) -> list[NDArray[np.int32]]:
    """Return `count` texts of up to `context` tokens, each with its prompt.

    Documents alternate with chats, if the model has a template. Each text's seed is its index.
    """
    if not model.writes_text:
        raise CannotSampleError(
            f"{model.path} does not write text, so it can sample none", use("calibrate with", text=None)
        )
    if not (usable := [each for each in _prompts(model) if len(each.tokens) < context]):
        raise CannotSampleError(
            f"no prompt leaves room to sample in a context of {context}", larger("context")
        )
    subject = json.dumps([VERSION, model.digest, context, [each.tokens for each in usable]])
    path = cache_folder("samples") / f"{hashlib.sha256(subject.encode()).hexdigest()[:16]}.json"
    texts = _read(path, context, model.vocabulary_size)
    if lacking := {index: usable[index % len(usable)] for index in range(count) if index not in texts}:
        _log.info("sampling %d texts of up to %d tokens, into %s", len(lacking), context, path)
        for index, tokens in _sample(model, settings, context, lacking, on_progress):
            texts[index] = tokens
            write_cached(path, json.dumps({"version": VERSION, "texts": texts}).encode())
    else:
        _log.info("using the sampled text in %s", path)
    return [np.array(texts[index], np.int32) for index in range(count)]


def _prompts(model: Header) -> list[_Prompt]:
    tokenizer = model.tokenizer
    documents = [_Prompt(encode_prompt(tokenizer, [(text, False)]), tokenizer, False) for text in OPENINGS]
    if not has_template(model.metadata):
        return documents
    try:
        return list(itertools.chain.from_iterable(zip(documents, _chats(model), strict=True)))
    except ModelError as error:
        _log.warning("%s, so no chats are sampled", error.cause)
        return documents


def _chats(model: Header) -> list[_Prompt]:
    with ChatTemplate(model.metadata) as template:
        replying = template.reply_tokenizer(model.tokenizer)
        laid_out = (
            template.render([Message("user", text)], replying, reasoning=index % 2 == 1, as_data=True)
            for index, text in enumerate(QUESTIONS)
        )
        return [_Prompt(encode_prompt(replying, parts), replying, True) for parts in laid_out]


def _read(path: Path, context: int, vocabulary: int) -> dict[int, list[int]]:
    """Return the texts that the cache holds, by their indices. A damaged file holds none."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        texts = {int(index): tokens for index, tokens in json.loads(path.read_bytes())["texts"].items()}
        if all(
            0 < len(tokens) <= context and all(token in range(vocabulary) for token in tokens)
            for tokens in texts.values()
        ):
            return texts
    return {}


def _sample(
    model: Header,
    settings: Settings,
    context: int,
    prompts: dict[int, _Prompt],
    on_progress: Callable[[Progress], None],
) -> Iterator[tuple[int, list[int]]]:
    """Yield each text as it is finished, after its index."""
    settings = replace(settings, mmap=False)  # every token reads all weights, so they must stay in memory
    with open_fitted(model, _work(model, settings, context, len(prompts)), settings) as (_, runner):
        loop, start = Loop(runner, most_running=runner.plan.work.parallel), time.perf_counter()
        unfinished = {}
        for index, (tokens, tokenizer, is_chat) in prompts.items():
            # A model that was tuned for chats would end most documents after a sentence.
            sampler = Sampler(replace(_SAMPLING, seed=index, ignore_eos=not is_chat), tokenizer)
            unfinished[index] = Request(list(tokens), sampler, context - len(tokens))
            loop.add(unfinished[index])
        while unfinished:
            loop.step()
            for index, request in list(unfinished.items()):
                if request.generated.error:
                    raise request.generated.error
                if request.generated.is_over:
                    ending = request.generated.ending
                    yield index, unfinished.pop(index).tokens + ([] if ending is None else [ending])
            left = sum(1 - len(request.generated.tokens) / context for request in unfinished.values())
            if done := len(prompts) - left:
                on_progress(Progress(done, len(prompts), (time.perf_counter() - start) * left / done))


def _work(model: Header, settings: Settings, context: int, count: int) -> Work:
    """Describe sampling as many texts at once as there is room for."""
    machine = survey(model.graph, settings)
    for parallel in _PARALLEL:
        work = work_of(settings, context, parallel=min(parallel, count))
        if not fit([model.graph], machine, work).overfull:
            return work
    more = larger("memory") if machine.limit else "free some"
    raise CannotSampleError("there is no memory for the whole model, which sampling a text needs", more)
