"""A saved chat: JSON with a version, and messages in the form that transformers and most servers take."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from ggrt.chat.conversation import Turn, messages_of
from ggrt.errors import InputError
from ggrt.storage import FileKind, Output

VERSION_KEY = "ggrt_chat"
VERSION = 1


class SavedChat(NamedTuple):
    system: str | None
    turns: Sequence[Turn]


def save_chat(path: Path, chat: SavedChat, earlier: Collection[SavedChat] = ()) -> None:
    """Write a chat. It replaces only its own beginning, or an `earlier` state of its conversation."""
    with Output(path, FileKind("a saved chat", _is_saved_chat)) as output, output.open() as file:
        if output.replaces_a_file:
            _check_replaceable(path, chat, earlier)
        file.write(chat_bytes(chat))


def chat_bytes(chat: SavedChat, **more: object) -> bytes:
    """Return a chat's file. A reader passes over any `more` fields that it does not know."""
    text = json.dumps(
        {VERSION_KEY: VERSION, **more, "messages": messages_of(*chat)}, ensure_ascii=False, indent=1
    )
    # A byte that was not UTF-8 is a lone surrogate here, and Python's escape for one is JSON's too.
    return f"{text}\n".encode("utf-8", "backslashreplace")


def parse_chat(text: str, name: str) -> SavedChat:
    """Parse a saved chat, or a bare list of messages."""

    def refusal(cause: str, remedy: str = "name a file that /save wrote") -> InputError:
        return InputError(f"{name}: {cause}", remedy)

    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise refusal(f"this is not JSON ({error!s:.100})") from None
    if isinstance(found, dict) and found.get(VERSION_KEY, VERSION) != VERSION:
        raise refusal(f"this chat has version {found[VERSION_KEY]!r:.20}", "use a newer ggrt")
    messages = found.get("messages") if isinstance(found, dict) else found
    if not isinstance(messages, list):
        raise refusal("it holds no list of messages")
    has_system = bool(messages) and isinstance(messages[0], dict) and messages[0].get("role") == "system"
    texts = []
    for index, message in enumerate(messages):
        role = "system" if index < has_system else ("user", "assistant")[(index - has_system) % 2]
        if not isinstance(message, dict) or message.get("role") != role:
            raise refusal(f"message {index + 1} is not the {role}'s", "let the two take turns")
        if not isinstance(message.get("content"), str):
            raise refusal(f"message {index + 1} has no text as its content", "give it a string")
        texts.append(message["content"])
    system = texts.pop(0) if has_system else None
    if len(texts) % 2:
        raise refusal("the last message has no reply", "take it out, and send it after loading")
    return SavedChat(system, list(map(Turn, texts[::2], texts[1::2])))


def _is_saved_chat(path: Path) -> bool:
    with path.open("rb") as file:
        return f'"{VERSION_KEY}"'.encode() in file.read(64)


def _check_replaceable(path: Path, chat: SavedChat, earlier: Collection[SavedChat]) -> None:
    try:
        held = parse_chat(path.read_text("utf-8-sig", "replace"), str(path))
    except InputError:
        raise InputError(
            f"{path} holds a chat that cannot be read", "use another name, or delete it"
        ) from None
    continued = held.system in (None, chat.system) and chat.turns[: len(held.turns)] == held.turns
    if not (continued or (held in earlier and chat.turns)):
        raise InputError(
            f"{path} holds another chat", "/load goes on with it, or use another name, or delete it"
        )
