"""What a calibrated run keeps on disk, so that it can go on after the last block that it finished.

Each output grows in `.OUT.calibrated-DIGEST.partial`. The digest is of all that decides the bytes, so a
changed command leaves an earlier one's work alone. The states between two blocks tell of the text, and the
outputs' folder may be published, so they and `progress.json` are in the cache folder.
"""

import hashlib
import json
import logging
import os
import shutil
import zlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, Self

from ggrt.errors import ModelError
from ggrt.quantizing.calibration import Calibration
from ggrt.quantizing.recipe import Recipe
from ggrt.quantizing.slabs import Finished, Quant, Sink, Written
from ggrt.storage import ANY_FILE, Output, WriteError, cache_folder, unfinished_in, writing

VERSION = 1
_MARK = "calibrated-"  # With the hyphen, the next run's `Output` does not take the file for a leftover.
_READ_BYTES = 1 << 22
_ELSEWHERE = "free some space or set GGRT_CACHE to another folder"

_log = logging.getLogger("ggrt")


class Checkpoint:
    """The unfinished files of some quants. Entering it takes up what an earlier run left, if it is sound."""

    def __init__(self, quants: Sequence[Quant], calibration: Calibration) -> None:
        self._recipes = [quant.recipe for quant in quants]
        self._outputs = [output for quant in quants for output in quant.outputs]
        self._sizes = [layout.size for recipe in self._recipes for layout in recipe.layouts]
        self._digest = _digest(self._recipes, calibration)
        # A stream cannot be written out of order, so a file in the cache folder stands in for it.
        self._places = [
            Output(cache_folder("jobs") / f"quantize-{self._digest}-{index}", ANY_FILE)
            if each.is_stream
            else each
            for index, each in enumerate(self._outputs)
        ]
        self._partials = [place.beside(f"{_MARK}{self._digest}.partial") for place in self._places]
        name = hashlib.sha256(os.fsencode(self._partials[0])).hexdigest()[:16]
        self.folder = cache_folder("jobs") / f"quantize-{name}.checkpoint"
        self._progress = self.folder / "progress.json"
        self.stages_done = 0
        self.finished: Finished = {}
        self._states: dict[str, int] = {}  # the checksums of their files, by name
        self._files: list[BinaryIO] = []
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise WriteError(f"cannot make {self.folder}: {error.strerror}", _ELSEWHERE) from None
        with ExitStack() as cleanup:
            for place in self._places:
                if place not in self._outputs:
                    cleanup.enter_context(place)
            if not self._resume():
                self._remove()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._cleanup:
            for file in self._files:
                with suppress(OSError):  # what a full disk cannot take now is written again later
                    file.close()
            if isinstance(error, ModelError):
                # A faulty model would fail again at the same place, but one that was only touched would not.
                self._recipes[0].source.check_unchanged()
            if error is None or isinstance(error, ModelError) or not self.stages_done:
                self._remove()

    def open(self, state_bytes: int) -> list[list[Sink]]:
        """Open the files of each quant, if the disk has room for the rest of them and for the states."""
        self.folder.mkdir(0o700, exist_ok=True)
        rest = sum(self._sizes) - sum(written.size for each in self.finished.values() for written in each)
        state_bytes -= sum((self.folder / name).stat().st_size for name in self._states)
        if self.folder.stat().st_dev == self._partials[0].parent.stat().st_dev:
            rest += state_bytes
        self._places[0].check_room(rest)
        Output(self.folder / "states", ANY_FILE).check_room(state_bytes, _ELSEWHERE)
        for place, path, size in zip(self._places, self._partials, self._sizes, strict=True):
            self._files.append(path.open("rb+") if self.stages_done else place.create(path))
            self._files[-1].truncate(size)
        sinks = map(Sink, self._files)
        return [[next(sinks) for _ in recipe.layouts] for recipe in self._recipes]

    def save(self, finished: Finished, states: Iterable[Path]) -> None:
        """Record that another stage is done, after which only these `states` are needed."""
        for file in self._files:
            file.flush()
            os.fsync(file.fileno())
        checksums = {path.name: self._states.get(path.name) or _synced_checksum(path) for path in states}
        progress = {
            "version": VERSION,
            "stages": self.stages_done + 1,
            "states": checksums,
            "tensors": finished,
        }
        with writing(self._progress) as record:
            record.write(json.dumps({**progress, "checksum": _json_checksum(progress)}).encode())
        spent, self._states = self._states.keys() - checksums, checksums
        self.stages_done += 1
        for name in spent:
            (self.folder / name).unlink()

    def deliver(self) -> None:
        """Give each output its finished file."""
        for file, output, path in zip(self._files, self._outputs, self._partials, strict=True):
            file.close()
            output.adopt(path)

    def _resume(self) -> bool:
        if not (self._progress.exists() and self._partials[0].exists()):
            self._note_other_runs()
            return False
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            progress = json.loads(self._progress.read_bytes())
            if progress.pop("checksum") == _json_checksum(progress) and progress["version"] == VERSION:
                finished = {
                    name: [Written(*each) for each in own] for name, own in progress["tensors"].items()
                }
                if self._holds(finished, progress["states"]):
                    self.stages_done, self.finished, self._states = (
                        progress["stages"],
                        finished,
                        progress["states"],
                    )
                    return True
        _log.warning("%s is damaged or from another version of ggrt, so this run starts over", self.folder)
        return False

    def _holds(self, finished: Finished, states: dict[str, int]) -> bool:
        """Tell whether the files have the bytes that were recorded."""
        partials = iter(self._partials)
        for index, recipe in enumerate(self._recipes):
            paths = [next(partials) for _ in recipe.layouts]
            for name, written in finished.items():
                file, start = recipe.places[name]
                if _checksum(paths[file], start, written[index].size) != written[index].checksum:
                    return False
        return all(map(Path.exists, self._partials)) and all(
            _checksum(self.folder / name) == checksum for name, checksum in states.items()
        )

    def _note_other_runs(self) -> None:
        start = self._places[0].beside(_MARK)
        for path in unfinished_in(start.parent):
            if path != self._partials[0] and path.name.startswith(start.name):
                _log.warning(
                    "this run starts from the beginning, because its model, text, types or metadata differ "
                    "from the unfinished one's. That one stays in %s",
                    path,
                )

    def _remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        for path in self._partials:
            path.unlink(missing_ok=True)


def _digest(recipes: Sequence[Recipe], calibration: Calibration) -> str:
    """Hash what decides the bytes. The headers have the types. Other settings change only the last bits."""
    digest = hashlib.sha256(f"{calibration.model.digest} {calibration.keys}".encode())
    for recipe in recipes:
        for layout in recipe.layouts:
            digest.update(layout.header)
        for columns in recipe.importance.columns.values():
            digest.update(columns.tobytes())
    return digest.hexdigest()[:16]


def _json_checksum(value: object) -> int:
    return zlib.crc32(json.dumps(value).encode())


def _synced_checksum(path: Path) -> int:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    return _checksum(path)


def _checksum(path: Path, start: int = 0, size: int | None = None) -> int:
    """Return the CRC-32 of some bytes of a file; by default, of all."""
    checksum, size = 0, path.stat().st_size if size is None else size
    with path.open("rb") as file:
        file.seek(start)
        for done in range(0, size, _READ_BYTES):
            checksum = zlib.crc32(file.read(min(_READ_BYTES, size - done)), checksum)
    return checksum
