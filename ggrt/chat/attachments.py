"""How files stand at the start of a message: each under its name, in a fenced block."""

import re

# No run of backticks in a file is as long as its fence, so a message can be taken apart again.
_FILE = re.compile(r"File: (.+)\n(`{3,})\n(?s:.*?)\n\2\n\n")


def fenced(name: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`{3,}", text))])
    return f"File: {name}\n{fence}\n{text}\n{fence}\n\n"


def without_files(message: str) -> tuple[str, dict[str, str]]:
    """Return what the user wrote, and the `fenced` files before it by their names."""
    files, start = dict[str, str](), 0
    while match := _FILE.match(message, start):
        files[match[1]], start = match[0], match.end()
    return message[start:], files
