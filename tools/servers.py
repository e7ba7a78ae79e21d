"""Start `ggrt serve` or llama-server, for the tools that time or check them."""

import http.client
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress

GGRT = [sys.executable, "-m", "ggrt"]
os.environ["GGRT_CONFIG"] = ""  # your own defaults must not reach what is measured


@contextmanager
def started(command: Sequence[object]) -> Iterator[int]:
    """Run a server on a free port of loopback, and yield the port once the model has loaded."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(words, stdout=log, stderr=log) as server:
        try:
            while not _is_healthy(port):
                if server.poll() is not None:
                    log.seek(0)
                    last_words = log.read().decode(errors="replace").strip()[-300:]
                    sys.exit(f"error: `{shlex.join(words)}` ended with {last_words!r}")
                time.sleep(0.1)
            yield port
        finally:
            server.terminate()


def _is_healthy(port: int) -> bool:
    with suppress(ConnectionError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
