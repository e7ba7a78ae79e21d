"""Make the README's pictures: a real chat as a terminal shows it, and the speeds in docs/performance.md.

python tools/readme_pictures.py speed
python tools/readme_pictures.py chat granite-moe-1b-Q4_K_M.gguf
"""

import argparse
import itertools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import NamedTuple

import pyte

DOCS = Path(__file__).parents[1] / "docs"

FILES = {
    "shop/cart.py": "def total(items):\n    return sum(item.price * item.count for item in items)\n",
    "shop/TODO.md": "- Add tests.\n- Add shipping costs.\n",
    "shop/.env": "API_KEY=not-for-the-model\n",
}
FLAGS = "--session shop --temp 0 --log-disable"
TYPED = "/read shop", "Explain total() in one sentence.", "Rewrite it with a for loop. Give only the code."
COLUMNS, ROWS = 96, 60
CELL_WIDTH, CELL_HEIGHT, BORDER = 7.8, 17, 14  # pixels
COLOURS = {
    "default": "#d8dee9",
    "red": "#f47067",
    "green": "#7ee787",
    "brown": "#e3b341",
    "blue": "#79c0ff",
    "magenta": "#d2a8ff",
    "cyan": "#76e3ea",
}
PROMPT_IS_READY = b"\x1b[?2004h"  # the line editor asks for pasted text to be marked

MODELS = "SmolLM2-1.7B Q4_K_M", "SmolLM2-1.7B Q4_0", "SmolLM2-1.7B Q8_0", "Granite MoE 1B Q4_K_M"
TESTS = {"pp512": "Reading a prompt", "tg128": "Generating"}
RUNTIMES = {"ggrt": "#1f6feb", "ik_llama.cpp": "#adbac7", "llama.cpp": "#636e7b"}


class Speeds(NamedTuple):
    by_runtime: dict[str, float]  # tokens a second
    ratio: str  # to llama.cpp


def captured_chat(model: Path) -> pyte.Screen:
    """Run the program on a pseudo-terminal, in a folder of its own, and type to it."""
    import termios

    screen, (ours, theirs) = pyte.Screen(COLUMNS, ROWS), os.openpty()
    stream, arguments = pyte.ByteStream(screen), ["chat", model.name, *FLAGS.split()]
    termios.tcsetwinsize(theirs, (ROWS, COLUMNS))

    def wait_for_prompt() -> None:
        shown = b""
        try:
            while PROMPT_IS_READY not in shown:
                shown += os.read(ours, 4096)
        except OSError:
            sys.exit(f"the chat ended early: {shown.decode(errors='replace')}")
        stream.feed(shown)

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, model.name).symlink_to(model.absolute())
        for name, text in FILES.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(text)
        stream.feed(f"$ ggrt {' '.join(arguments)}\r\n".encode())
        with subprocess.Popen(
            [sys.executable, "-m", "ggrt", *arguments],
            **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
            cwd=folder,
            env=os.environ | {"TERM": "xterm", "GGRT_DATA": folder, "NO_COLOR": "", "COLUMNS": str(COLUMNS)},
        ) as process:
            os.close(theirs)
            try:
                wait_for_prompt()
                for line in TYPED:
                    os.write(ours, f"{line}\r".encode())
                    wait_for_prompt()
            finally:
                process.kill()
    os.close(ours)
    return screen


def drawn(screen: pyte.Screen) -> str:
    """Return an SVG of the rows that are in use."""
    rows = len("\n".join(screen.display).rstrip().splitlines())
    width, height = screen.columns * CELL_WIDTH + 2 * BORDER, rows * CELL_HEIGHT + 2 * BORDER
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" '
        f'viewBox="0 0 {width:.0f} {height}" font-size="13" '
        'font-family="ui-monospace,Menlo,Consolas,DejaVu Sans Mono,monospace">',
        '<rect width="100%" height="100%" rx="8" fill="#1c2128"/>',
        *(text for row in range(rows) for text in _runs(screen, row)),
        "</svg>\n",
    ]
    return "\n".join(lines)


def _runs(screen: pyte.Screen, row: int) -> Iterator[str]:
    """Yield each run of cells in one style, held to its columns whatever font the viewer has."""
    cells, column = [screen.buffer[row][column] for column in range(screen.columns)], 0
    for (colour, bold), run in itertools.groupby(cells, lambda cell: (cell.fg, cell.bold)):
        text = "".join(cell.data for cell in run)
        if shown := text.strip():
            x = BORDER + (column + text.index(shown)) * CELL_WIDTH
            fill = COLOURS.get(colour.removeprefix("bright"), COLOURS["default"])
            weight, content = ' font-weight="bold"' * bold, escape(shown).replace(" ", "\xa0")
            yield (
                f'<text x="{x:.1f}" y="{BORDER + row * CELL_HEIGHT + 13}" fill="{fill}"{weight} '
                f'textLength="{len(shown) * CELL_WIDTH:.1f}">{content}</text>'
            )
        column += len(text)


def published_speeds() -> tuple[str, dict[tuple[str, str], Speeds]]:
    """Return the machine, and the first table of the page by model and test."""
    page = (DOCS / "performance.md").read_text("utf-8")
    machine = re.search(r"is from (.+?) in a shared", page)
    table = re.search(r"\*\*(.+?),\*\*.*\n\n((?:\|.*\n)+)", page)
    assert machine and table
    speeds = {}
    for line in table[2].splitlines()[2:]:
        model, test, ggrt, llama, ratio, ik, _ = (cell.strip() for cell in line.strip("|").split("|"))
        by_runtime = dict(zip(RUNTIMES, map(float, (ggrt, ik, llama)), strict=True))
        speeds[model, test] = Speeds(by_runtime, f"{float(ratio.partition('x')[0]):.1f}x")
    return f"{machine[1]}, {table[1]}", speeds


def plot_speeds(path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    machine, speeds = published_speeds()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 8}):
        figure = Figure(figsize=(8.1, 2.5), layout="constrained")
        for axes, (test, title) in zip(figure.subplots(1, 2, sharey=True), TESTS.items(), strict=True):
            rows = [speeds[model, test] for model in MODELS]
            for place, (runtime, colour) in enumerate(RUNTIMES.items()):
                heights = [index + 0.27 * (place - 1) for index in range(len(rows))]
                lengths = [row.by_runtime[runtime] for row in rows]
                bars = axes.barh(heights, lengths, 0.27, color=colour, label=runtime)
                if runtime == "ggrt":
                    axes.bar_label(bars, [row.ratio for row in rows], padding=3, weight="bold")
            axes.set(title=f"{title} ({test})", xmargin=0.12, ylim=(len(MODELS) - 0.5, -0.5))
            axes.set_yticks(range(len(MODELS)), MODELS)
            axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper right")
        figure.supxlabel(f"Tokens a second on {machine}, and the median ratio to llama.cpp", size=8)
        figure.savefig(path, metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    pictures = parser.add_subparsers(dest="picture", required=True)
    pictures.add_parser("speed")
    pictures.add_parser("chat").add_argument("model", type=Path)
    arguments = parser.parse_args()
    path = DOCS / "pictures" / f"{arguments.picture}.svg"
    if arguments.picture == "chat":
        path.write_text(drawn(captured_chat(arguments.model)), "utf-8")
    else:
        plot_speeds(path)


if __name__ == "__main__":
    main()
