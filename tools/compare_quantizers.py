"""Compare `ggrt quantize` with llama-quantize in KL divergence, and print a Markdown table.

    python tools/compare_quantizers.py -m F16.gguf -f calibration.txt --test wiki.txt code.txt \\
        --llama-cpp build/bin --work scratch --types Q4_K_M Q2_K --sizes Q4_K_M --plot kl.svg

ggrt calibrates on the text, and llama-quantize gets llama-imatrix's matrix of it. llama-perplexity judges
both on each test text. For each of --sizes, ggrt chooses a mix of as many bits as llama-quantize's file of
that type. With --imatrix, ggrt gets the same matrix and no text, and the two are timed too. A ratio below 1
favours ggrt.

The quants and their verdicts stay in the work folder, and a later run uses them. So give each calibration
text a folder of its own, and delete `*.ggrt*` to measure ggrt again.
"""

import argparse
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import gguf

from ggrt.system import cpu_name, default_threads

CONTEXT = 512
PEER, CALIBRATED, SIZED, WEIGHTED = "llama-quantize", "ggrt", "ggrt-bpw", "ggrt-imatrix"
LEGENDS = {
    PEER: "llama-quantize --imatrix",
    CALIBRATED: "ggrt -f",
    SIZED: "ggrt --bpw -f",
    WEIGHTED: "ggrt --imatrix",
}
JUDGINGS = 5  # on a busy machine, llama-perplexity may exit before it has printed its result
DIVERGENCE = re.compile(r"Mean +KLD: +(\S+) ± +(\S+)")


class Quant(NamedTuple):
    side: str
    mix: str


class Run(NamedTuple):
    output: str
    cpu_seconds: float


def run(*words: object) -> Run:
    command = [str(word) for word in words]
    print(shlex.join(command), file=sys.stderr)
    before = os.times()
    finished = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace", check=False
    )
    after = os.times()
    if finished.returncode:
        last = "".join(finished.stdout.strip().splitlines()[-1:])
        sys.exit(f"error: that ended with status {finished.returncode}: {last!r}")
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return Run(finished.stdout, cpu)


class Contest:
    """The two quantizers on one model."""

    def __init__(self, model: Path, options: argparse.Namespace) -> None:
        self.model, self._options = model, options
        self._ggrt = sys.executable, "-m", "ggrt", "quantize", "-t", options.t, model
        self._partial = self._kept("partial")

    def file(self, quant: Quant) -> Path:
        return self._kept(f"{quant.mix}.{quant.side}.gguf")

    def make(self, quants: Sequence[Quant]) -> None:
        """Make the quants that are missing. Those that are calibrated share one run."""
        missing = [quant for quant in quants if not self.file(quant).exists()]
        for quant in missing:
            if quant.side in (PEER, WEIGHTED):
                self.with_imatrix(quant)
        named = {quant.mix: quant for quant in missing if quant.side == CALIBRATED}
        sized = {self._bits(Quant(PEER, quant.mix)): quant for quant in missing if quant.side == SIZED}
        if not (named or sized):
            return
        wanted = [",".join(named)] * bool(named) + ["--bpw", ",".join(sized)] * bool(sized)
        with tempfile.TemporaryDirectory(dir=self._options.work) as folder:
            run(*self._ggrt, folder, *wanted, "-f", self._options.f, "-c", CONTEXT)
            for label, quant in (named | {f"{bits}bpw": quant for bits, quant in sized.items()}).items():
                next(Path(folder).glob(f"*-{label}.gguf")).replace(self.file(quant))

    def with_imatrix(self, quant: Quant) -> float:
        """Make a quant from llama-imatrix's matrix, and return the CPU seconds that it took."""
        imatrix = self._kept("imatrix.gguf")
        if not imatrix.exists():
            self._evaluate("imatrix", self.model, "-f", self._options.f, "--no-ppl", "-o", self._partial)
            self._partial.replace(imatrix)
        if quant.side == PEER:
            program = self._options.llama_cpp / PEER
            done = run(program, "--imatrix", imatrix, self.model, self._partial, quant.mix, self._options.t)
        else:
            done = run(*self._ggrt, self._partial, quant.mix, "--imatrix", imatrix)
        self._partial.replace(self.file(quant))
        return done.cpu_seconds

    def divergence(self, quant: Quant, text: Path) -> tuple[float, float]:
        """Return a quant's mean KL divergence on a text, and the standard error of that."""
        logits, log = self._kept(f"{text.stem}.kld"), self._kept(f"{quant.mix}.{quant.side}.{text.stem}.log")
        if not logits.exists():
            chunks = "-f", text, "--chunks", self._options.chunks
            self._evaluate("perplexity", self.model, *chunks, "--kl-divergence-base", self._partial)
            self._partial.replace(logits)
        for _ in range(JUDGINGS):
            if log.exists() and (found := DIVERGENCE.search(log.read_text("utf-8", "replace"))):
                return float(found[1]), float(found[2])
            judged = self._evaluate(
                "perplexity", self.file(quant), "--kl-divergence", "--kl-divergence-base", logits
            )
            log.write_text(judged.output, "utf-8")
        sys.exit(f"error: {log} has no KL divergence; see there why")

    def _bits(self, quant: Quant) -> str:
        tensors = gguf.GGUFReader(self.file(quant)).tensors
        bits = 8 * sum(tensor.n_bytes for tensor in tensors) / sum(tensor.n_elements for tensor in tensors)
        return f"{bits:.4g}"

    def _evaluate(self, tool: str, model: Path, *arguments: object) -> Run:
        program = self._options.llama_cpp / f"llama-{tool}"
        return run(program, "-m", model, "-c", CONTEXT, "-t", self._options.t, *arguments)

    def _kept(self, ending: str) -> Path:
        return Path(self._options.work, f"{self.model.stem}.{ending}")


def row(contest: Contest, ours: Quant, options: argparse.Namespace) -> dict[str, str]:
    """Return the cells of one row, under their headings."""
    theirs = Quant(PEER, ours.mix)
    cells = {
        "Model": contest.model.stem,
        "Type": f"`--bpw` as {ours.mix}" if ours.side == SIZED else ours.mix,
        "Size": f"{contest.file(ours).stat().st_size / contest.file(theirs).stat().st_size:.3f}x",
    }
    for text in options.test:
        (mean, _), (other, _) = (contest.divergence(quant, text) for quant in (ours, theirs))
        cells[text.stem] = f"{mean:.3g} / {other:.3g} = {mean / other:.2f}x"
    if ours.side == WEIGHTED and options.rounds:
        rounds = [[contest.with_imatrix(quant) for quant in (ours, theirs)] for _ in range(options.rounds)]
        seconds = " / ".join(f"{statistics.median(side):.1f}" for side in zip(*rounds, strict=True))
        cells["CPU seconds"] = f"{seconds} = {statistics.median(a / b for a, b in rounds):.2f}x"
    return cells


def draw(contests: Sequence[Contest], quants: Sequence[Quant], text: Path, path: Path) -> None:
    """Plot KL divergence against size, with a panel for each model."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.8 * len(contests), 3.8), layout="constrained")
    for axes, contest in zip(figure.subplots(1, len(contests), squeeze=False)[0], contests, strict=True):
        for side, marker, colour in zip(LEGENDS, "osD^", ("gray", "C0", "C1", "C2"), strict=True):
            points = sorted(
                (contest.file(quant).stat().st_size / 2**20, *contest.divergence(quant, text), quant.mix)
                for quant in quants
                if quant.side == side
            )
            if points:
                sizes, means, errors, _ = zip(*points, strict=True)
                axes.errorbar(
                    sizes, means, errors, fmt=marker, color=colour, markersize=4, label=LEGENDS[side]
                )
            for size, mean, _, mix in points * (side == PEER):
                axes.annotate(mix, (size, mean), (4, 2), textcoords="offset points", fontsize=7, color=colour)
        axes.set(title=contest.model.stem, xlabel="File size (MiB)", yscale="log", xmargin=0.18)
        axes.grid(which="both", alpha=0.2)
    figure.axes[0].set_ylabel(f"Mean KL divergence on {text.stem}")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(LEGENDS))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ggrt"}):
        figure.savefig(path, metadata={"Date": None})


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-m", nargs="+", type=Path, required=True, metavar="GGUF")
    parser.add_argument("-f", type=Path, required=True, metavar="TEXT", help="to calibrate on")
    parser.add_argument("--test", nargs="+", type=Path, required=True, metavar="TEXT", help="to judge on")
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="FOLDER", help="of its programs")
    parser.add_argument("--work", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--types", nargs="*", default=["Q4_0", "Q4_K_M", "IQ4_XS", "Q3_K_M", "Q2_K"])
    parser.add_argument("--sizes", nargs="*", default=[], metavar="TYPE", help="for --bpw to match")
    parser.add_argument(
        "--imatrix", action="store_true", help="give ggrt's --types the imatrix, not the text"
    )
    parser.add_argument("--rounds", type=int, default=3, help="of timing with --imatrix, or 0 for none (3)")
    parser.add_argument("--chunks", type=int, default=8, help=f"of {CONTEXT} tokens from each test text (8)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="a .svg or .png of the first test text")
    parser.add_argument("-t", type=int, default=default_threads(), help="threads (%(default)s)")
    options = parser.parse_args(arguments)
    if min(options.t, options.chunks, options.rounds + 1) < 1:
        parser.error("-t and --chunks must be 1 or more, and --rounds 0 or more")
    if options.imatrix and options.sizes:
        parser.error("--sizes needs the text, so leave out --imatrix")
    if any(len({path.stem for path in paths}) < len(paths) for paths in (options.m, options.test)):
        parser.error("each model and test text needs a file name of its own")
    options.llama_cpp = options.llama_cpp.absolute()
    programs = [options.llama_cpp / f"llama-{tool}" for tool in ("imatrix", "quantize", "perplexity")]
    if missing := [path for path in (*options.m, options.f, *options.test, *programs) if not path.is_file()]:
        parser.error(f"{missing[0]} is not a file")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_options(arguments)
    options.work.mkdir(parents=True, exist_ok=True)
    ours = [Quant(WEIGHTED if options.imatrix else CALIBRATED, mix) for mix in options.types]
    ours += [Quant(SIZED, mix) for mix in options.sizes]
    quants = [*dict.fromkeys(Quant(PEER, quant.mix) for quant in ours), *ours]
    contests = [Contest(model, options) for model in options.m]
    for contest in contests:
        contest.make(quants)
        for quant in ours:
            cells = row(contest, quant, options)
            if (contest, quant) == (contests[0], ours[0]):
                print("|", " | ".join(cells), "|\n|---|---|" + "---:|" * (len(cells) - 2))
            print("|", " | ".join(cells.values()), "|", flush=True)
    if options.plot:
        draw(contests, quants, options.test[0], options.plot)
    print(f"\n{cpu_name()}; threads: {options.t}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        sys.exit(f"error: {error}")
