"""Turn messages into a prompt, with the Jinja template that a model's file carries."""

import json
import logging
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple, Self

from ggrt import forking
from ggrt.chat.dialect import REASONING, Dialect, Entry
from ggrt.chat.families import MARKUP
from ggrt.chat.markup import strings
from ggrt.chat.named_templates import FALLBACK, FORMATS
from ggrt.chat.reasoning import split_reply
from ggrt.chat.trust import Parts, Trusted, marked, parts_of, with_escapes_undone
from ggrt.errors import ModelError, Notice, use
from ggrt.formats.metadata import Metadata
from ggrt.generate.text import REASONING_TAGS
from ggrt.tokenizer import Tokenizer
from ggrt.tokenizer.utf8 import to_text

KEY = "tokenizer.chat_template"
MAX_SECONDS = 5.0
MAX_ADDED_CHARACTERS = 1 << 20  # beyond twice the messages' own

_FILLER = "\udc01"  # stands in for an empty message, and is taken out of the prompt
REASONING_SWITCH = "enable_thinking"
_OTHER_LISTINGS = ("xml_tools",)  # variables in which a template takes its tools: SmolLM3's
# A dataset must give the same tokens on any day. Llama 3's templates assume this date without a clock.
_DATE_OF_DATA = datetime(2024, 7, 26)

_log = logging.getLogger("ggrt")


class RefusedChatError(ModelError):
    """A template raised an error for some messages, as it would again. One that ran out of time might not."""


class Message(NamedTuple):
    role: str
    content: str
    fields: Mapping[str, object] = MappingProxyType({})  # OpenAI's others, such as `tool_calls`


def has_template(metadata: Metadata) -> bool:
    return bool(metadata.text(KEY, "").strip())


class ChatTemplate:
    """A chat template, for use with one tokenizer. Any thread may render with it.

    It runs in another process (see renderer.py), which starts at once to overlap the rest of loading.
    """

    def __init__(self, metadata: Metadata, given: str | None = None) -> None:
        """Take the file's template, or the `given` Jinja or name of a format."""
        self._origin = "the given chat template" if given else f"{metadata.source}: the chat template"
        if not given and not has_template(metadata):
            _log.warning(
                Notice(
                    f"{metadata.source} has no chat template, so ChatML stands in",
                    use("if replies are poor, name one with", chat_template=None),
                )
            )
            given = FALLBACK
        source = given or metadata.text(KEY)
        named = FORMATS.get(source)
        self.source = named.jinja() if named else source
        self.stops = [named.ending] if named else []
        self._dialect: Dialect | None = None
        self._reply_tokenizer: Tokenizer | None = None
        self._asking = forking.lock()
        self._renderer: subprocess.Popen[bytes] | None = _start_renderer()

    def render(
        self,
        messages: Sequence[Message],
        tokenizer: Tokenizer,
        *,
        reply: bool = True,
        reasoning: bool = True,
        tools: Sequence[object] | None = None,
        variables: Mapping[str, object] = MappingProxyType({}),
        as_data: bool = False,
    ) -> Parts:
        """Lay out a chat, in parts that say whether they may spell control tokens.

        A prompt ends with the start of a `reply`, and asks for `reasoning` if the template has that switch.
        Without `reply` the chat is data: its clock stands still, and it gets no switch that it does not need.
        `as_data` stops the clock of a prompt too.
        """
        dialect = self._probed(tokenizer)
        entries: list[Entry] = [
            {"role": role, "content": content, **fields} for role, content, fields in messages
        ]
        now, usual = datetime.now() if reply and not as_data else _DATE_OF_DATA, dict[str, object]()
        if reply:
            entries = [_reasoning_apart(entry, dialect, tokenizer) for entry in entries]
            usual = _prompt_variables(reasoning, now)
        elif any(entry.get(REASONING) for entry in entries):
            usual[REASONING_SWITCH] = True
        listings = dict.fromkeys(["tools", *(name for name in _OTHER_LISTINGS if name in self.source)], tools)
        entries, given = marked([entries, {**usual, **variables, **listings}], tokenizer)
        answer = self._render(entries, dialect, tokenizer, given, now)
        if "error" in answer and reply and (orderly := dialect.taking_turns(entries)) != entries:
            answer = self._render(orderly, dialect, tokenizer, given, now)
        if "error" in answer:
            raise self._failure(answer["error"], RefusedChatError)
        return parts_of(with_escapes_undone(answer["text"].replace(_FILLER, ""), [entries, given]))

    def reasoning_switch(self, wish: bool | None, constrained: bool) -> bool:
        """Decide whether prompts ask for reasoning. By default they do, unless a grammar rules it out."""
        if wish is None:
            return not constrained
        lifts_ban = wish and constrained and any(tag in self.source for tag in REASONING_TAGS.values())
        if REASONING_SWITCH not in self.source and not lifts_ban:
            _log.warning(
                Notice(
                    "this chat template has no switch for reasoning, so the choice has no effect",
                    use("leave out", reasoning=None),
                )
            )
        return wish

    def reply_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        """Return the tokenizer for chats, which knows where a reply ends and lets no message spell markup.

        A reply also ends at the first special token after one, unless the template uses that inside one too.
        """
        if self._reply_tokenizer is None:
            inside, after = self.around_a_reply(tokenizer)
            within = {*tokenizer.special_tokens(inside), *tokenizer.framing}
            closers = [
                token
                for token in tokenizer.special_tokens(after)
                if token not in within and tokenizer.piece(token, special=True).strip()
            ]
            # Many vocabularies type markup such as <tool_call> as user-defined, which any text could spell.
            spelled = tokenizer.special_tokens("\n".join([self.source, *strings(MARKUP)]))
            guarded = [token for token in spelled if tokenizer.piece(token).startswith((b"<", b"["))]
            self._reply_tokenizer = tokenizer.ending_also_at(closers[:1]).framing_also(guarded)
        return self._reply_tokenizer

    def around_a_reply(self, tokenizer: Tokenizer) -> tuple[str, str]:
        """Return what it writes between reasoning and an answer, and after a reply."""
        return self._probed(tokenizer).around_a_reply(partial(self._try, tokenizer))

    def close(self) -> None:
        if self._renderer:
            with suppress(OSError), self._renderer:
                self._renderer.kill()
            self._renderer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _probed(self, tokenizer: Tokenizer) -> Dialect:
        self._dialect = self._dialect or Dialect.probe(partial(self._try, tokenizer), self.source)
        return self._dialect

    def _try(self, tokenizer: Tokenizer, entries: list[Entry]) -> str:
        variables = _prompt_variables(True, _DATE_OF_DATA)
        variables["add_generation_prompt"] = entries[-1]["role"] == "user"
        return self._render(entries, Dialect(), tokenizer, variables, _DATE_OF_DATA).get("text", "")

    def _render(
        self,
        entries: list[Entry],
        dialect: Dialect,
        tokenizer: Tokenizer,
        given: Mapping[str, object],
        now: datetime,
    ) -> dict[str, str]:
        """Render with transformers' variables, and after a refusal once more, with what may be missed."""
        variables = {
            "add_generation_prompt": False,
            "tools": None,
            "documents": None,
            "bos_token": _spelling(tokenizer.bos, tokenizer),
            "eos_token": _spelling(tokenizer.eos, tokenizer),
            **given,
        }
        answer = self._ask(variables | {"messages": dialect.translate(entries)}, now)
        if "error" not in answer:
            return answer
        # Ministral's refuses an empty message, and K2 Horizon's a reply with no field for reasoning. Those
        # written for tools use them unchecked, which works in llama.cpp, where they count as empty.
        filled = [{REASONING: "", **entry, "content": entry["content"] or _FILLER} for entry in entries]
        defined = {name: value for name, value in variables.items() if value is not None}
        return self._ask(defined | {"functions": "", "messages": dialect.translate(filled)}, now)

    def _ask(self, variables: Mapping[str, object], now: datetime) -> dict[str, str]:
        request = {
            "source": self.source,
            "variables": variables,
            "now": now.isoformat(),
            "max_characters": MAX_ADDED_CHARACTERS + 2 * _characters(variables),
            "max_seconds": MAX_SECONDS,
        }
        line = b""
        with self._asking:
            renderer = self._renderer = self._renderer or _start_renderer()
            assert renderer.stdin and renderer.stdout
            try:
                with suppress(OSError, ValueError):  # it has died or was closed, as the missing answer shows
                    renderer.stdin.write(json.dumps(request).encode() + b"\n")
                    renderer.stdin.flush()
                    line = renderer.stdout.readline()
            finally:
                # After Ctrl-C a late answer would be taken for the next request's.
                if not line.endswith(b"\n"):
                    self.close()
        if not line.endswith(b"\n"):
            raise self._failure(f"it gave no answer within {MAX_SECONDS:g} seconds and its share of memory")
        answer: dict[str, str] = json.loads(line)
        return answer

    def _failure(self, cause: str, kind: type[ModelError] = ModelError) -> ModelError:
        return kind(
            f"{self._origin} failed: {cause}",
            "change the messages",
            use("name another template with", chat_template=None),
        )


def _start_renderer() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("renderer.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        # Out of reach of the terminal's Ctrl-C, on POSIX and on Windows.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def _spelling(token: int | None, tokenizer: Tokenizer) -> str:
    return "" if token is None else to_text(tokenizer.piece(token, special=True))


def _prompt_variables(reasoning: bool, today: datetime) -> dict[str, object]:
    """Return what llama.cpp tells a template when it asks for a reply."""
    return {
        "add_generation_prompt": True,
        REASONING_SWITCH: reasoning,
        "date_string": f"{today:%d %b %Y}",
        "datetime": f"{today:%b %d %Y}",
    }


def _reasoning_apart(entry: Entry, dialect: Dialect, tokenizer: Tokenizer) -> Entry:
    """Move an earlier reply's reasoning out of its content, so that the template decides what to do with it.

    For a template that has no place for it, it stays, unless its tags are control tokens: content cannot
    spell those, and the model would take the rest for an answer.
    """
    if entry["role"] != "assistant" or entry.get(REASONING) or isinstance(entry["content"], Trusted):
        return entry
    present = [
        tag
        for tag, closing in REASONING_TAGS.items()
        if tag in entry["content"] or closing in entry["content"]
    ]
    openings = [tag for tag in present if dialect.reasoning or marked(tag, tokenizer) != tag]
    thought, answer = split_reply(entry["content"], openings)
    return entry | {"content": answer} | ({REASONING: thought} if thought else {})


def _characters(value: object) -> int:
    if isinstance(value, Mapping):
        return sum(len(key) + _characters(item) for key, item in value.items())
    if isinstance(value, list):
        return sum(map(_characters, value))
    return len(str(value))
