"""Getting a model, and loading it."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from ggrt.api import arguments
from ggrt.api.arguments import CacheSize, GpuLayers, Loras, StrPath, Tokens
from ggrt.api.boundary import PublicCall, check_compiler, reporting
from ggrt.api.chatting import (
    ChatKeywords,
    Messages,
    Reasoning,
    Tools,
    Variables,
    chat_prompt,
    steered,
    transcript,
)
from ggrt.api.layers import hidden_states
from ggrt.api.loaded import Loaded, session_work
from ggrt.api.reply import Prompt
from ggrt.api.resource import Resource, finish_closing, when_dropped
from ggrt.chat.prompt import ChatRequest
from ggrt.fetching import fetch_model
from ggrt.generate.text import stream_text
from ggrt.runtime.drafting import with_drafter
from ggrt.runtime.header import Header
from ggrt.runtime.settings import Drafting
from ggrt.runtime.sharing import SharedModel
from ggrt.sampling.settings import Sampling
from ggrt.scheduler.fitting import USEFUL_CONTEXT


def download(name: str, *, progress: Callable[[int, int], object] | None = None) -> Path:
    """Get `OWNER/NAME[:QUANT]` from the Hugging Face hub, unless it is here already, and return its GGUF.

    `progress` gets bytes done and their total. It starts again for each large file, and for a conversion.
    """
    with PublicCall():
        return fetch_model(arguments.string("name", name), reporting(progress))


class Model(Resource):
    """A GGUF's weights and tokenizer. Any thread may use it."""

    def __init__(
        self,
        path: StrPath,
        *,
        context: int | None = None,
        parallel: int = 1,
        gpu_layers: GpuLayers = "auto",
        threads: int | None = None,
        moe_cache_mib: CacheSize = 0,
        lora: Loras = (),
        spec_type: str | None = None,
        draft_model: StrPath | None = None,
        draft_tokens: int = Drafting.length,
        cache_type_k: str = "f16",
        cache_type_v: str = "f16",
    ) -> None:
        """Load the weights, leaving room for one session of `parallel` times `context` tokens.

        By default `context` is what the model was trained on, up to 4,096 and as far as memory allows.
        Each session has `threads` of its own: by default, one for each performance core. If experts stay on
        the CPU, it also has `moe_cache_mib` of a GPU for the most used ones, or with "auto" all that is left.

        `lora` is the file of a LoRA adapter, a list of them, or a dict from each to its scale.

        `spec_type` says where drafts of up to `draft_tokens` come from: "none", "ngram-mod" or "draft-mtp".
        By default they come from n-grams and any `draft_model`. A GPU has none unless either keyword asks.

        `cache_type_k` and `cache_type_v` are the types of the KV cache, such as "q8_0".
        """
        self._path = arguments.model("path", path)
        context = arguments.optional_count("context", context)
        self._parallel = arguments.parallel(parallel)
        settings = arguments.settings(threads, gpu_layers, lora, moe_cache_mib)
        settings = replace(
            settings,
            drafting=arguments.drafting(spec_type, draft_model, draft_tokens),
            key_type=arguments.cache_type("cache_type_k", cache_type_k),
            value_type=arguments.cache_type("cache_type_v", cache_type_v),
        )
        check_compiler()
        finish_closing()
        with PublicCall():
            header = with_drafter(Header.read(self._path, settings.corrections), settings.drafting)
            _ = header.tokenizer  # a faulty one is refused before the weights are read
            usual = min(header.hyperparameters.trained_context, USEFUL_CONTEXT)
            work = session_work(
                header.graph, settings, context or usual, self._parallel, flexible=not context
            )
            shared = SharedModel(header, work, settings)
        self._context, self._trained_context = shared.context, header.hyperparameters.trained_context
        self._vocabulary_size = header.vocabulary_size
        self._bos, self._eos = header.tokenizer.bos, header.tokenizer.eos
        self._loaded = Loaded(shared)
        self._finalizer = when_dropped(self, self._loaded.close)

    @property
    def path(self) -> Path:
        return self._path

    @property
    def context(self) -> int:
        """The tokens that a session holds, unless it asks for another number."""
        return self._context

    @property
    def parallel(self) -> int:
        """The whole contexts that a session has room for, unless it asks for another number."""
        return self._parallel

    @property
    def trained_context(self) -> int:
        return self._trained_context

    @property
    def vocabulary_size(self) -> int:
        """The length of a row of logits."""
        return self._vocabulary_size

    @property
    def bos_token_id(self) -> int | None:
        return self._bos

    @property
    def eos_token_id(self) -> int | None:
        return self._eos

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """A copy of the GGUF's keys and values, with its arrays as lists."""
        with PublicCall():
            stored = self._loaded.shared.header.stored.metadata
            return {
                key: value.tolist() if isinstance(value, np.ndarray) else copy.copy(value)
                for key, value in stored.items()
            }

    def tokenize(self, text: str, *, add_special: bool = True, parse_special: bool = False) -> list[int]:
        """Turn text into token ids.

        `add_special` adds BOS and EOS if the model wants them, so leave it off to continue a text.

        `parse_special` reads the spellings of control tokens as those tokens.
        """
        with PublicCall():
            return self._loaded.shared.header.tokenizer.encode(
                arguments.string("text", text), add_special=add_special, parse_special=parse_special
            )

    def detokenize(self, tokens: Tokens, *, special: bool = False) -> str:
        """Turn token ids into text. `special` spells out control tokens. A broken character is U+FFFD."""
        with PublicCall():
            tokenizer = self._loaded.shared.header.tokenizer
            return "".join(stream_text(tokenizer, arguments.tokens("tokens", tokens), special=special))

    def token_bytes(self, token: int, *, special: bool = False) -> bytes:
        """Return a token's bytes, which may be part of a character. `special` spells out a control token."""
        with PublicCall():
            tokenizer = self._loaded.shared.header.tokenizer
            return tokenizer.piece(arguments.whole("token", token, 0), special=special)

    @overload
    def apply_chat_template(
        self, messages: Messages, *, tokenize: Literal[True] = True, **keywords: Unpack[ChatKeywords]
    ) -> list[int]: ...

    @overload
    def apply_chat_template(
        self, messages: Messages, *, tokenize: Literal[False], **keywords: Unpack[ChatKeywords]
    ) -> str: ...

    def apply_chat_template(
        self,
        messages: Messages,
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        tools: Tools | None = None,
        reasoning: Reasoning = None,
        chat_template_kwargs: Variables | None = None,
    ) -> list[int] | str:
        """Lay a chat out with the model's template, as tokens or as text.

        With `add_generation_prompt`, that is the prompt which `Session.chat` would run.
        """
        request = steered(ChatRequest(messages, tools), chat_template_kwargs)
        if add_generation_prompt:
            prompt = chat_prompt(self._loaded, request, reasoning, Sampling())
            text, tokens = prompt.text, prompt.tokens
        else:
            text, tokens = transcript(self._loaded, request, reasoning)
        return tokens if tokenize else text

    def hidden_states(self, prompt: str | Tokens, layers: Iterable[int] | None = None) -> NDArray[np.float32]:
        """Return the hidden states of some `layers`, or of all: (layers, tokens, width).

        As in transformers, layer 0 is the embedding, N the output of block N, and -1 has had the final norm.
        """
        finish_closing()
        with PublicCall():
            shared = self._loaded.shared
            encoded = Prompt.of_completion("prompt", prompt, shared.header, self._context)
            return hidden_states(shared, encoded.checked("prompt", self._context).tokens, layers)

    def __repr__(self) -> str:
        return f"<ggrt.Model {str(self._path)!r}{', closed' if self._loaded.is_closed else ''}>"

    def _close(self) -> None:
        self._finalizer.detach()
        self._loaded.close()
