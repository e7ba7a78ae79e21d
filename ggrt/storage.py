"""The one way in which ggrt writes a file, and the folder in which it keeps what it makes for itself.

A file is written under a hidden name, and takes the place of the old one only once it is whole.
"""

import io
import os
import re
import shutil
import stat
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from ggrt.errors import InputError

_PAUSES = (0.01, 0.1, 0.4, 1.5, 3.0) if sys.platform == "win32" else ()  # seconds between tries to rename
_BRIEF_WAIT = 60.0  # seconds for another run to finish a file that is written in one go
_NAME_BYTES = 200  # of an output's name within the hidden names beside it; most file systems allow 255
_STDOUT = 1


class WriteError(InputError):
    """An output could not be written."""


class ClaimedError(WriteError):
    """Another run is writing an output."""


class FileKind(NamedTuple):
    """A kind of output. Only a file of the same kind, or an empty one, is ever replaced by it."""

    name: str  # as in "this is not a model"
    recognises: Callable[[Path], bool]

    @classmethod
    def starting_with(cls, name: str, *magics: bytes) -> Self:
        def recognises(path: Path) -> bool:
            with path.open("rb") as file:
                return file.read(max(map(len, magics))).startswith(magics)

        return cls(name, recognises)


ANY_FILE = FileKind("a file", lambda _: True)  # for names that only ggrt uses


class Output:
    """A run's claim on the name of a file that it will write. Enter it before the work, to be refused early.

        with Output(path, MODEL, inputs=[source]) as output:
            ...  # hours of work
            with output.open() as file:
                file.write(result)

    A symbolic link is followed. A pipe, a device such as /dev/null, or stdout is a stream, and is written
    directly. `replace` is False for a name that the user did not type. A run that finds the name claimed by
    another waits up to `wait` seconds, or without end for -1.
    """

    def __init__(
        self,
        path: Path,
        kind: FileKind,
        *,
        inputs: Iterable[Path] = (),
        replace: bool = True,
        wait: float = 0,
    ) -> None:
        self.path = path
        self.target = Path(os.path.realpath(path))
        self._kind, self._inputs, self._replace, self._wait = kind, list(inputs), replace, wait
        self._claim = ExitStack()
        with self._explaining():
            status = _status(path)
        self.is_stream = status is not None and (is_stdout(path) or not stat.S_ISREG(status.st_mode))

    def __enter__(self) -> Self:
        self.check()
        if not self.is_stream:
            with self._explaining(), ExitStack() as claim:
                claim.enter_context(self._locked())
                self._check_existing()  # again, since the run that held the lock may have written it
                self._remove_leftovers()
                self._claim = claim.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._claim.close()

    @property
    def replaces_a_file(self) -> bool:
        return not self.is_stream and (status := _status(self.path)) is not None and status.st_size > 0

    def check(self) -> None:
        """Refuse a place that cannot be written, and a file that must not be replaced."""
        folder = self.target.parent
        with self._explaining():
            if not (self.is_stream or (folder.is_dir() and os.access(folder, os.W_OK))):
                raise WriteError(f"{folder} is not a folder that you can write in", "name another output")
            self._check_existing()

    def check_room(self, size: int, remedy: str = "free some space or choose another place") -> None:
        """Refuse if the disk lacks `size` bytes. The old file frees nothing until the new one is whole."""
        if not self.is_stream and (free := shutil.disk_usage(self.target.parent).free) < size:
            raise WriteError(
                f"{self.path} needs {-(-size >> 20)} MiB, and its disk has {free >> 20} MiB free", remedy
            )

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Yield a file that becomes the output if the block succeeds. It may not be able to seek."""
        with self._explaining():
            if self.is_stream:
                with open(os.dup(_STDOUT) if is_stdout(self.path) else self.path, "wb") as stream:  # noqa: PTH123
                    if stream.isatty():
                        raise WriteError(f"{self.path} is a terminal", "name a file or a pipe")
                    yield stream
                return
            partial = self.scratch_path()
            try:
                with self.create(partial) as file:
                    yield file
                self.adopt(partial)
            finally:
                partial.unlink(missing_ok=True)

    def beside(self, ending: str) -> Path:
        """Return a hidden name beside the output."""
        name = os.fsencode(self.target.name)[-_NAME_BYTES:].decode(errors="ignore")
        return self.target.with_name(f".{name}.{ending}")

    def scratch_path(self) -> Path:
        """Return a new hidden name beside the output. If this run is killed, the next removes what has it."""
        return self.beside(f"{uuid.uuid4().hex[:12]}.partial")

    def create(self, path: Path) -> io.BufferedWriter:
        """Create a file that will become the output. It is never more widely readable than the old output."""
        old = None if self.is_stream else _status(self.target)
        mode = stat.S_IMODE(old.st_mode) | stat.S_IRUSR | stat.S_IWUSR if old else 0o666
        return open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))

    def adopt(self, finished: Path) -> None:
        """Make a finished file the output. It gets the mode, and if possible the owners, of the old one."""
        with self._explaining():
            if self.is_stream or not finished.parent.samefile(self.target.parent):
                with finished.open("rb") as source, self.open() as file:
                    shutil.copyfileobj(source, file)
                finished.unlink()
                return
            with finished.open("rb+") as file:
                os.fsync(file.fileno())
            if old := _status(self.target):
                _copy_access(old, finished)
            _rename(finished, self.target)

    def _check_existing(self) -> None:
        if not (status := _status(self.path)):
            return
        if stat.S_ISDIR(status.st_mode) or stat.S_ISBLK(status.st_mode):
            raise WriteError(f"{self.path} is a folder or a disk", "name the file to write")
        if any(path.exists() and os.path.samestat(status, path.stat()) for path in self._inputs):
            raise WriteError(f"{self.path} is an input of this run", "name another output")
        if not self.replaces_a_file:
            return
        if not self._replace:
            raise WriteError(f"{self.path} exists", "name it as the output to replace it, or name another")
        if not self._kind.recognises(self.path):
            raise WriteError(
                f"{self.path} exists, and is not {self._kind.name}", "name another, or remove it"
            )
        if not os.access(self.target, os.W_OK):
            raise WriteError(f"{self.path} is read-only", "name another output, or remove it")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold a lock that the system releases if this run is killed."""
        import filelock

        path = self.beside("lock")
        try:
            held = filelock.FileLock(path, thread_local=False).acquire(self._wait)
        except filelock.Timeout:
            raise ClaimedError(
                f"another run is writing {self.path}", "wait for it, or name another output"
            ) from None
        with held:
            try:
                yield
            finally:
                with suppress(OSError):  # on Windows, filelock removes it
                    path.unlink()

    def _remove_leftovers(self) -> None:
        """Remove what killed runs left. No other run holds the lock, so none is still writing there."""
        pattern = re.compile(re.escape(self.beside("").name) + r"\w+\.partial")
        with suppress(OSError):
            for path in self.target.parent.iterdir():
                if pattern.fullmatch(path.name):
                    (shutil.rmtree if stat.S_ISDIR(path.lstat().st_mode) else os.unlink)(path)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise WriteError(
                f"cannot write {self.path}: {error.strerror or error}", "mend that, or choose another place"
            ) from None


@contextmanager
def writing(path: Path, kind: FileKind = ANY_FILE) -> Iterator[BinaryIO]:
    """Claim and open an output that is written in one go. Runs that write the same one take turns."""
    with Output(path, kind, wait=_BRIEF_WAIT) as output, output.open() as file:
        yield file


def check_writable(path: Path, kind: FileKind = ANY_FILE, inputs: Iterable[Path] = ()) -> None:
    """Refuse now what `writing` would refuse later. This claims nothing."""
    Output(path, kind, inputs=inputs).check()


def unfinished_in(folder: Path) -> list[Path]:
    """List the hidden files of a folder's outputs that are being written, or whose runs were stopped."""
    return sorted(folder.glob(".*.partial"))


def is_stdout(path: Path) -> bool:
    """Tell whether `path` leads to the same file or pipe as stdout, as /dev/stdout would."""
    try:
        status = path.stat()
        return not stat.S_ISCHR(status.st_mode) and os.path.samestat(status, os.fstat(_STDOUT))
    except OSError:
        return False


def cache_folder(purpose: str) -> Path:
    """Return the user's cache folder for `purpose`. It may not exist yet, and may not be writable."""
    import platformdirs

    root = os.environ.get("GGRT_CACHE") or platformdirs.user_cache_dir("ggrt", appauthor=False)
    return Path(root) / purpose


def write_cached(path: Path, content: bytes) -> None:
    """Write a file that can be made again. A cache that cannot be written costs time and nothing else."""
    with suppress(OSError, WriteError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with Output(path, ANY_FILE) as output, output.open() as file:
            file.write(content)


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None


def _copy_access(old: os.stat_result, path: Path) -> None:
    if sys.platform != "win32":
        # Anyone may choose among their own groups, but only root can give a file away.
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(OSError):
                os.chown(path, owner, group)
    with suppress(OSError):  # FAT has no modes
        path.chmod(stat.S_IMODE(old.st_mode))


def _rename(source: Path, destination: Path) -> None:
    """Rename, and try again on Windows, which refuses while a virus scanner has either file open."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            source.replace(destination)
            return
        time.sleep(pause)
    source.replace(destination)
