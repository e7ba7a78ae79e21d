"""Download a file into the hub's cache, going on from wherever an earlier run stopped.

huggingface_hub discards an unfinished download, and waits for as long as a server tells it to. So ggrt moves
the bytes itself, with that library's client, token and lock, and keeps to the cache's documented layout:

    models--OWNER--NAME/blobs/ETAG              a file's content
    models--OWNER--NAME/snapshots/COMMIT/FILE   a link to it
    models--OWNER--NAME/refs/main               a commit
"""

import errno
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from ggrt.hub.failures import HubUnavailableError, Retries

Progress: TypeAlias = Callable[[int, int], None]

RANGE_BYTES = 1 << 30  # the most to ask for at once; the hub will not send its largest files in one piece
UNFINISHED = ".ggrt.incomplete"
_REPORTS = 1000  # the most for one file


def cache_of(repository: str, root: Path | None = None) -> Path:
    """Return a repository's folder in the hub's cache, or in another of that layout."""
    from huggingface_hub import constants

    return Path(root or constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"


def download(repository: str, commit: str, file: str, sha256: str | None, progress: Progress | None) -> None:
    """Put a file in its commit's snapshot. Its content is downloaded unless another commit has the same."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

    url = hf_hub_url(repository, file, revision=commit)
    metadata = Retries().call(lambda: get_hf_file_metadata(url))
    if not re.fullmatch(r"[\w-]+", metadata.etag or "", re.ASCII) or metadata.size is None:
        raise HubUnavailableError(
            f"the hub gave no ETag or size for {file} of {repository}", "check HF_ENDPOINT and any proxy"
        )
    folder = cache_of(repository)
    blob, link = folder / f"blobs/{metadata.etag}", folder / "snapshots" / commit / file
    lock = folder.parent / ".locks" / folder.name / f"{metadata.etag}.lock"
    for path in (blob, link, lock):
        path.parent.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        if link.is_file():  # the lock was another run's
            return
        if is_new := not blob.is_file():
            partial = blob.with_name(blob.name + UNFINISHED)
            if partial.exists() and len(blob.name) == 64:
                # A mirror may list no digest. A large file's ETag is one as a rule, which is enough to doubt
                # what a crash has left.
                sha256 = sha256 or blob.name
            if not _complete(partial, url, metadata.size, sha256, progress):
                partial.unlink()
                raise HubUnavailableError(f"{file} of {repository} arrived damaged", "try again")
            partial.replace(blob)
        _link(link, blob, may_move=is_new)
    _name_main(folder, commit)


def _complete(partial: Path, url: str, size: int, sha256: str | None, progress: Progress | None) -> bool:
    """Add what `partial` lacks, and tell whether it then has the right size and digest."""
    partial.touch()
    # This does not append: where locks do not work, two runs then write the same bytes in the same places.
    with partial.open("r+b") as file:
        if done := file.seek(0, os.SEEK_END):
            logging.getLogger("ggrt").info(
                "resuming after %s of %s MiB", f"{done >> 20:,}", f"{size >> 20:,}"
            )
            if progress:
                progress(min(done, size), size)
        if shutil.disk_usage(partial.parent).free < size - done:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        retries = Retries()
        while file.tell() < size:
            try:
                _receive(file, url, size, progress)
            except Exception as error:
                if file.tell() > done:  # only failures with no progress between them add up
                    done, retries = file.tell(), Retries()
                if not retries.wait_after(error, connected=True):
                    raise
        file.flush()
        os.fsync(file.fileno())
        if file.tell() != size:
            return False
        file.seek(0)
        return sha256 is None or hashlib.file_digest(file, "sha256").hexdigest() == sha256


def _receive(file: BinaryIO, url: str, size: int, progress: Progress | None) -> None:
    """Make one request for the bytes from the file's position on, and write what comes."""
    from huggingface_hub import constants, get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    start, end = file.tell(), min(file.tell() + RANGE_BYTES, size)
    # The client drops the token when the hub redirects it to another host.
    headers = build_hf_headers() | {"Accept-Encoding": "identity", "Range": f"bytes={start}-{end - 1}"}
    with get_session().stream(
        "GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
    ) as reply:
        hf_raise_for_status(reply)
        if reply.status_code == 200:  # this server ignores ranges
            file.seek(0)
        elif not reply.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
            raise ValueError("another range of bytes than was asked for")
        for chunk in reply.iter_bytes():
            file.write(chunk)
            done = file.tell()
            if done > size:
                return
            if progress and done * _REPORTS // size > (done - len(chunk)) * _REPORTS // size:
                progress(done, size)
    if file.tell() < end:
        raise ConnectionError("the reply ended early")


def _link(link: Path, blob: Path, *, may_move: bool) -> None:
    """Link a snapshot's file to its content. Where there can be no links, the snapshot holds the content."""
    from huggingface_hub import constants

    link.unlink(missing_ok=True)  # whose content may have been deleted
    if not constants.HF_HUB_DISABLE_SYMLINKS:
        with suppress(OSError):
            link.symlink_to(os.path.relpath(blob, link.parent))
            return
    if may_move:
        blob.replace(link)
    else:  # another snapshot's link leads to it
        link.hardlink_to(blob.resolve())


def _name_main(folder: Path, commit: str) -> None:
    """Let other programs find a first download offline. Moving the name on could hide their own files."""
    with suppress(OSError):
        (folder / "refs").mkdir(exist_ok=True)
        with (folder / "refs/main").open("x") as reference:
            reference.write(commit)
