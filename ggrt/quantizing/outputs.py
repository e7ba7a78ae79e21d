"""Name the files of a run as the hub's repositories do, and claim them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from ggrt.evaluate.summary import quantization
from ggrt.formats.gguf_file import GgufFile
from ggrt.formats.model_file import MODEL
from ggrt.formats.naming import model_name, stem
from ggrt.formats.shards import ShardName
from ggrt.quantizing.request import Destination, Goal, Split
from ggrt.storage import Output, WriteError, unfinished_in


class Outputs:
    """The claims of a run on its files. Entering refuses any name that may not be written."""

    def __init__(
        self,
        destination: Destination,
        source: GgufFile,
        goals: Sequence[Goal],
        split: Split,
        inputs: Sequence[Path],
    ) -> None:
        self._destination, self._split, self._inputs = destination, split, inputs
        self._claims = ExitStack()
        self._whole: dict[Goal, Output] = {}
        name, replace = model_name(source), destination.typed and not destination.is_folder
        for goal in goals:
            label = quantization(source) if goal is None else goal.name
            path = destination.path / f"{name}-{label}.gguf" if destination.is_folder else destination.path
            if path in (output.path for output in self._whole.values()):
                raise WriteError(f"two of the quants would both be {path}", "leave one of them out")
            self._whole[goal] = Output(path, MODEL, inputs=inputs, replace=replace)

    def __enter__(self) -> Self:
        with ExitStack() as claims:
            if self._destination.is_folder:
                claims.enter_context(made_folder(self._destination.path))
            for output in self._whole.values():
                self._refuse_others(output)
                claims.enter_context(output)
            self._claims = claims.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._claims.close()

    def check_room(self, size: int) -> None:
        """Refuse early if the disk is surely too small. A run that resumes has a part of `size` already."""
        first = next(iter(self._whole.values()))
        with suppress(OSError):  # another run may finish meanwhile
            size -= sum(path.stat().st_size for path in unfinished_in(first.target.parent))
        first.check_room(size)

    def paths(self, goal: Goal, shards: int) -> list[Path]:
        whole = self._whole[goal].path
        if shards == 1:
            return [whole]
        return [
            whole.with_name(str(ShardName(stem(whole.name), index + 1, shards))) for index in range(shards)
        ]

    def claim(self, goal: Goal, shards: int) -> list[Output]:
        """Return a quant's outputs. Its whole name has been held meanwhile, as its size was not yet known."""
        if shards == 1:
            return [self._whole[goal]]
        return [
            self._claims.enter_context(Output(path, MODEL, inputs=self._inputs, replace=False))
            for path in self.paths(goal, shards)
        ]

    def _refuse_others(self, output: Output) -> None:
        """Refuse to replace shards, since a failure part-way would leave a mixture of two models."""
        in_shards, in_folder = self._split != Split(), self._destination.is_folder
        if in_shards and output.is_stream:
            raise WriteError(f"{output.path} cannot take shards", "name a file or a folder")
        found = [output.path] if in_folder and output.replaces_a_file else []
        if in_shards or in_folder:
            with suppress(OSError):  # claiming it says why
                found += [
                    path
                    for path in sorted(output.path.parent.iterdir())
                    if (shard := ShardName.parse(path.name)) and shard.prefix == stem(output.path.name)
                ]
        if found:
            raise WriteError(f"{found[0]} exists", "remove that quant, leave it out, or name another output")


@contextmanager
def made_folder(folder: Path) -> Iterator[None]:
    """Make a folder if need be, and remove it again if the block leaves nothing in it."""
    if folder.is_dir():
        yield
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WriteError(f"cannot make the folder {folder}: {error.strerror}", "name another") from None
    try:
        yield
    finally:
        with suppress(OSError):
            folder.rmdir()
