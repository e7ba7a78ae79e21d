"""Keep the keys that are typed during a reply off the screen. They wait for the next prompt."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_LOCAL_MODES = 3  # their place among a terminal's attributes


@contextmanager
def unechoed() -> Iterator[None]:
    echoed = _set_echo(False)
    try:
        yield
    finally:
        if echoed:
            _set_echo(True)


def _set_echo(on: bool) -> bool:
    """Switch the echo of stdout's terminal, and return whether it was on."""
    if sys.platform == "win32" or not sys.stdout.isatty():  # Windows' console echoes only while it is read
        return False
    import termios

    with suppress(OSError, termios.error):  # it has hung up, or is not this process's
        # The system would stop a background job for changing the terminal.
        if os.tcgetpgrp(sys.stdout.fileno()) == os.getpgrp():
            attributes = termios.tcgetattr(sys.stdout)
            modes = attributes[_LOCAL_MODES]
            attributes[_LOCAL_MODES] = modes | termios.ECHO if on else modes & ~termios.ECHO
            termios.tcsetattr(sys.stdout, termios.TCSANOW, attributes)
            return bool(modes & termios.ECHO)
    return False
