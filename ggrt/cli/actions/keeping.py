"""Keep a chat on the disk after every turn, and its keys and values now and then."""

import re
from datetime import datetime
from pathlib import Path
from typing import Self

from ggrt.chat.kept import Kept, KeptChat, history_path, make_private, private_folder, prune_caches, read_kept
from ggrt.cli import terminal
from ggrt.cli.actions.speaker import Speaker
from ggrt.cli.options.chats import Keeping
from ggrt.cli.options.remedies import as_flag
from ggrt.errors import InputError
from ggrt.runtime.state.prefixes import common_prefix

# A cache is written whole. So a turn writes it only if this share of it is new, which keeps the total linear.
_NEW_SHARE = 1 / 3


class Keeper:
    """Stores nothing unless the chat has a name, or every chat is to be kept."""

    def __init__(self, keeping: Keeping) -> None:
        """Claim the named chat, so that a second process is refused before it loads a model."""
        self.keeps_all = keeping.keep_chats
        self._chat = None if keeping.session is None else KeptChat(keeping.session)
        self._cached: list[int] = []  # the tokens of its cache
        try:
            self.stored = read_kept(self._chat.name) if self._chat and self._chat.exists else None
        except BaseException:
            self.__exit__()
            raise

    @property
    def name(self) -> str | None:
        return self._chat.name if self._chat else None

    def history(self) -> Path | None:
        """Return the file for the line editor's history, if that is to be kept."""
        if not self.keeps_all:
            return None
        private_folder()
        make_private(history_path())
        return history_path()

    def rename(self, name: str, kept: Kept) -> None:
        """Keep the chat under a name that no other has, or without a `name` under the time."""
        if self._chat and name in ("", self.name):
            return
        old, new = self._chat, KeptChat(name) if name else _named_by_time()
        try:
            if new.exists:
                raise InputError(f"there is another chat named {name}", "use another name")
            if kept.chat.turns or self.stored:
                new.write(kept)
                self.stored = kept
        except BaseException:
            new.close()
            raise
        self._chat, self._cached = new, []
        if old:
            old.delete()
            old.close()

    def move_on(self, speaker: Speaker) -> None:
        """Leave a kept chat as it is, and keep the next one beside it."""
        if self._chat and self.stored:
            self.save_cache(speaker)
            old, self._chat = self._chat, KeptChat.fresh(re.sub(r"-\d{1,3}$", "", self._chat.name))
            old.close()
            self.stored, self._cached = None, []
            terminal.tell(f"The chat {old.name} stays as it is. This one is kept as {self.name}.")

    def save(self, kept: Kept, speaker: Speaker) -> None:
        """Store the chat if it has changed. A failure only warns, and the next turn tries again."""
        if not ((self._chat or self.keeps_all) and (kept.chat.turns or self.stored)):
            return
        try:
            self._chat = self._chat or _named_by_time()
            if kept != self.stored:
                self._chat.write(kept)
                self.stored = kept
        except (InputError, OSError) as error:
            terminal.tell(f"warning: the chat was not saved: {_worded(error)}")
        else:
            self.save_cache(speaker, _NEW_SHARE)

    def load_cache(self, speaker: Speaker, prompt: list[int]) -> None:
        """Give the model as much of a prompt as the cache has. One that does not fit it is passed over."""
        if not (self._chat and self._chat.cache.exists()):
            return
        generator = speaker.generator
        try:
            with speaker.prompt_cache(self._chat.cache, read_only=True) as cache:
                cache.load(generator.runner, generator.sequence, prompt[: generator.context - 1])
        except (InputError, OSError) as error:
            terminal.note(f"the chat will be run again: {getattr(error, 'cause', error)}")
        self._cached = generator.sequence.tokens[: generator.sequence.computed]

    def save_cache(self, speaker: Speaker, new_share: float = 0) -> None:
        if not (self._chat and self.stored and speaker.is_loaded):
            return
        speaker.generator.abandon()
        sequence, path = speaker.generator.sequence, self._chat.cache
        tokens = sequence.tokens[: sequence.computed]
        if len(tokens) - common_prefix(self._cached, tokens) <= new_share * len(tokens):
            return
        self._cached = tokens
        try:
            path.unlink(missing_ok=True)  # it may be another model's
            make_private(path)
            with speaker.prompt_cache(path, read_only=False) as cache:
                cache.save(sequence)
        except (InputError, OSError) as error:
            terminal.warning(f"the chat's cache was not saved: {_worded(error)}")
        prune_caches()

    def trim_cache(self, speaker: Speaker, prompt: list[int]) -> None:
        """Keep only the start of the next prompt, so that what was taken back does not stay on the disk."""
        assert self._chat
        speaker.generator.abandon()
        sequence = speaker.generator.sequence
        sequence.truncate(common_prefix(sequence.tokens, prompt))
        if not self._cached or common_prefix(self._cached, prompt) < len(self._cached):
            self._chat.cache.unlink(missing_ok=True)
            self._cached = []

    def forget_cache(self) -> None:
        """Note that the cache is another model's."""
        self._cached = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._chat:
            self._chat.close()


def _named_by_time() -> KeptChat:
    return KeptChat.fresh(f"{datetime.now():%Y-%m-%d-%H%M}")


def _worded(error: InputError | OSError) -> str:
    return error.worded(as_flag) if isinstance(error, InputError) else f"{error.filename}: {error.strerror}"
