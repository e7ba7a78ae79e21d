"""The Markdown that `ggrt doctor --bench` prints for a GPU. Each part is printed as soon as it is known."""

from ggrt.cli import terminal
from ggrt.evaluate import card_bench
from ggrt.evaluate.kernel_times import KernelTime
from ggrt.formatting import table
from ggrt.runtime.devices import TimedGpu

_COLUMNS = "kernel", "tokens", "depth", "calls", "us each", "GB/s", "of copy", "TFLOP/s", "of tensor rate"


def report_card(gpu: TimedGpu) -> bool:
    """Check, tune and time a card, and return whether its results were right."""
    _print(f"## {gpu.name}: {gpu.description}", "")
    differences = card_bench.check_batches(gpu.backend())
    right = all(difference < card_bench.TOLERANCE for difference in differences.values())
    listed = ", ".join(f"{difference:.3f} in batches of {size}" for size, difference in differences.items())
    verdict = "Batches agree with single tokens" if right else "PROBLEM: batches disagree with single tokens"
    _print(f"- {verdict}. Logits differ by {listed}, of their standard deviation.")

    bandwidth, half_macs, int8_macs = gpu.ceilings()
    _print(f"- A copy reads and writes {bandwidth / 1e9:,.0f} GB/s.")
    for macs, kind in ((half_macs, "f16 with f32 sums"), (int8_macs, "int8, the yardstick for products")):
        if macs:
            _print(f"- The tensor cores do {2 * macs / 1e12:,.1f} TFLOP/s in {kind}.")
    for setting, seconds, best in gpu.tune(card_bench.time_pass):
        tried = ", ".join(f"{choice}: {each * 1e6:,.0f} us" for choice, each in seconds.items())
        _print(f"- `{setting}` is now {best} ({tried}).")

    for whole in card_bench.SUITES:
        suite = card_bench.fitted(whole, gpu)
        model = suite.model
        cut = ", cut to fit" if model != whole.model else ""
        _print("", f"### {model.name}'s shape, {model.type.name}, {model.blocks} blocks{cut}", "")
        speeds, kernels = card_bench.run_suite(suite, gpu.backend())
        if speeds:
            _print(
                *table(["test", "t/s"], [[test.name, f"{rate:,.1f}"] for test, rate in speeds.items()]), ""
            )
        rows = [
            [
                kernel.name,
                *map(str, step),
                *_rates(kernel, bandwidth, (kernel.product and int8_macs) or half_macs),
            ]
            for step, each in kernels.items()
            for kernel in each
        ]
        _print(*table(_COLUMNS, rows))
    _print("")
    return right


def _rates(kernel: KernelTime, bandwidth: float, tensor_macs: float | None) -> list[str]:
    _, _, calls, seconds, read, macs = kernel
    cells = [str(calls), f"{seconds / calls * 1e6:,.1f}"]
    if not macs:
        return [*cells, "", "", "", ""]
    cells += [f"{read / seconds / 1e9:,.0f}", f"{read / seconds / bandwidth:.0%}"]
    return [
        *cells,
        f"{2 * macs / seconds / 1e12:,.1f}",
        f"{macs / seconds / tensor_macs:.0%}" if tensor_macs else "",
    ]


def _print(*lines: str) -> None:
    terminal.write("".join(terminal.one_line(line) + "\n" for line in lines))
