"""The text that a job runs on: any number of files or strings, as one run of tokens."""

import codecs
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from ggrt.datasets.chats import Chat
from ggrt.datasets.documents import Document, Fragment, read_documents
from ggrt.datasets.text import open_input, read_blocks

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from ggrt.formats.metadata import Metadata
    from ggrt.tokenizer import Tokenizer


@dataclass(frozen=True)
class Corpus:
    files: Sequence[Path] = ()
    binary_files: Sequence[Path] = ()  # taken byte for byte
    column: str | None = None
    texts: Sequence[str] = ()  # after the files

    @property
    def paths(self) -> list[Path]:
        return [*self.files, *self.binary_files]

    @property
    def names(self) -> list[str]:
        return [*map(str, self.paths), *("text" for _ in self.texts)]

    @cached_property
    def documents(self) -> Iterable[Document]:
        """Return the documents, which are read as they are used.

        This opens every file and reads the first few documents, so ask early to hear of a bad file before
        a model is fetched.
        """
        for path in self.paths:
            if not path.is_fifo():  # its writer would take the closing for the end
                with open_input(path):
                    pass
        return _Remembered(self._read())

    def tokens(
        self,
        metadata: "Metadata",
        tokenizer: "Tokenizer",
        *,
        parse_special: bool = False,
        most: int | None = None,
    ) -> "NDArray[np.int32]":
        """Return the tokens, or the first `most`, after BOS if the model wants one.

        `parse_special` lets text spell control tokens.
        """
        import numpy as np

        from ggrt.datasets.tokenizing import encode_in_blocks

        # Reading is much quicker than tokenizing, so a fault in what will be needed is best found first.
        documents = list(self.documents) if most is None else self.documents
        with closing(_parts(documents, metadata, tokenizer, parse_special)) as parts:
            tokens: Iterator[int] = chain.from_iterable(encode_in_blocks(tokenizer, parts))
            start = list(islice(tokens, 1))
            if tokenizer.add_bos and tokenizer.bos is not None:
                from_template = start == [tokenizer.bos] and isinstance(next(iter(documents)), Chat)
                start = start if from_template else [tokenizer.bos, *start]
            return np.fromiter(islice(chain(start, tokens), most and min(most, sys.maxsize)), np.int32)

    def _read(self) -> Iterator[Document]:
        for path in self.files:
            yield from read_documents(path, self.column)
        blocks = (block for path in self.binary_files for block in read_blocks(path, decompress=False))
        yield from map(Fragment, codecs.iterdecode(blocks, "utf-8", "surrogateescape"))
        yield from self.texts


class _Remembered:
    """Documents that are read on demand and then kept, since a pipe gives them only once."""

    _READ_AT_ONCE = 16

    def __init__(self, unread: Iterator[Document]) -> None:
        self._unread = unread
        self._read = list(islice(unread, self._READ_AT_ONCE))

    def __iter__(self) -> Iterator[Document]:
        yield from self._read
        for document in self._unread:
            self._read.append(document)
            yield document


def _parts(
    documents: Iterable[Document], metadata: "Metadata", tokenizer: "Tokenizer", parse_special: bool
) -> Generator[tuple[str, bool], None, None]:
    """Yield text for the tokenizer. A newline parts a text from what follows, as `cat` would join lines."""
    from ggrt.datasets.turns import laid_out, template_of

    template, previous = None, None
    with ExitStack() as cleanup:
        for document in documents:
            if isinstance(previous, str):
                yield "\n", False
            previous = document
            if not isinstance(document, Chat):
                yield document if isinstance(document, str) else document.text, parse_special
            elif document.turns:
                template = template or cleanup.enter_context(template_of(metadata))
                yield from laid_out(document, template, tokenizer)
