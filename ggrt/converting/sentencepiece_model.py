"""Read a SentencePiece `tokenizer.model`: a protocol buffer, of which five fields matter."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ggrt.converting.config import read_small_file
from ggrt.errors import ModelError
from ggrt.tokenizer.vocabulary import TokenType

_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5
_BPE = 2


class Token(NamedTuple):
    spelling: str
    type: TokenType
    score: float = 0.0


class SentencePieceModel(NamedTuple):
    tokens: list[Token]
    adds_space_prefix: bool


def read_sentencepiece(path: Path) -> SentencePieceModel:
    tokens, algorithm, adds_space_prefix = [], None, True
    try:
        for field in _fields(read_small_file(path)):
            match field:
                case 1, bytes(piece):
                    tokens.append(_token(piece))
                case 2, bytes(trainer):
                    algorithm = dict(_fields(trainer)).get(3)
                case 3, bytes(normalizer):
                    adds_space_prefix = dict(_fields(normalizer)).get(3, 1) == 1
    except (ValueError, IndexError, struct.error):
        tokens = []
    if not tokens:
        raise ModelError(f"{path}: this is not a SentencePiece model", "download it again")
    if algorithm != _BPE:
        raise ModelError(
            f"{path}: ggrt converts only SentencePiece's BPE models", "look for a GGUF of this model"
        )
    return SentencePieceModel(tokens, adds_space_prefix)


def _token(message: bytes) -> Token:
    match {2: bytes(4), 3: TokenType.NORMAL.value} | dict(_fields(message)):
        case {1: bytes(spelling), 2: bytes(score), 3: int(kind)}:
            # GGUF took its numbering from here. Like llama.cpp, leave user-defined pieces to the merging.
            token_type = TokenType.NORMAL if kind == TokenType.USER_DEFINED else TokenType(kind)
            return Token(spelling.decode(), token_type, struct.unpack("<f", score)[0])
    raise ValueError("not a piece")


def _fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            value, position = _varint(message, position)
            yield number, value
            continue
        if wire_type == _DELIMITED:
            size, position = _varint(message, position)
        elif wire_type in (_FIXED_32, _FIXED_64):
            size = 4 if wire_type == _FIXED_32 else 8
        else:
            raise ValueError("unknown wire type")
        if position + size > len(message):
            raise ValueError("truncated field")
        yield number, message[position : position + size]
        position += size


def _varint(message: bytes, position: int) -> tuple[int, int]:
    value = 0
    for length in range(10):
        byte = message[position + length]
        value |= (byte & 0x7F) << (7 * length)
        if byte < 0x80:
            return value, position + length + 1
    raise ValueError("overlong integer")
