"""Whole models on the stand-in driver, at each kind of placement."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import ggrt_cuda
from ggrt.cli import run as run_command
from ggrt.runtime.devices import GpuSettings, plan_offload
from ggrt.scheduler.work import Want
from tests.cli.process import command, oracle
from tests.cuda import model_checks
from tests.cuda.dealing import EXHAUSTIVE, every_third
from tests.cuda.emulated import ROOT, emulated
from tests.real_model import real_model
from tests.reference.backend import NumpyBackend
from tests.running import open_runner
from tests.standin.harness import environment, read_counters
from tests.tiny.oracle import MODELS, TEXT, tolerance

pytestmark = pytest.mark.slow

NAMED = ["152,064 tokens", "3 experts", "3 experts, a tensor each"]
OTHERS = [name for name in MODELS if name not in NAMED]
# Each model continues this in ASCII, with no close call between two tokens.
PROMPT = f"{TEXT} rain f"
PLACEMENTS = {
    "streamed": "-ngl 0",
    "partial": "-ngl 1 -sm none",
    "all": "-ngl 999 -sm none",
    "two GPUs": "-ngl 999 -ts 1,1",
}


def check_recorded(names, kinds):
    for line in model_checks.run(ggrt_cuda.find_gpus(), names, kinds):
        print(line, read_counters().launches)


@pytest.mark.parametrize(
    ("names", "kinds"),
    [
        (OTHERS, ["two GPUs"]),
        (every_third(OTHERS), ["partial"]),
        (NAMED[1:], list(PLACEMENTS)),
    ],
    ids=["every architecture", "partly on the host", "3 experts"],
)
def test_log_probabilities_are_llama_cpps(names, kinds):
    lines = emulated(check_recorded, names, kinds, sm=90, gpus=2).stdout.splitlines()
    assert len(lines) == len(names) * len(kinds) and all(line.startswith("ok") for line in lines), lines
    assert np.all(np.diff([0, *(int(line.split()[-1]) for line in lines)]) > 0)


@pytest.mark.parametrize("sm", [75, 86, 120])
def test_log_probabilities_are_llama_cpps_on_the_other_cards(sm):
    names = list(MODELS) if EXHAUSTIVE else ["Q4_0"]
    lines = emulated(check_recorded, names, ["all"], sm=sm).stdout.splitlines()
    assert len(lines) == len(names) and all(line.startswith("ok") for line in lines), lines


def run_commands(commands):
    """Print what each wrote, then a record with its launches. One process spares them their start-up."""
    for arguments in commands:
        before = read_counters().launches
        assert run_command(arguments) == 0
        print(f"<launches: {read_counters().launches - before}>", end="", flush=True)


def perplexity(output):
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", output)[1])


@pytest.mark.parametrize("name", NAMED)
def test_main_and_perplexity_match_llama_cpp_at_each_placement(name, tmp_path):
    (tmp_path / "text.txt").write_text(f"{TEXT} " * 4)
    main = ["-no-cnv", "--temp", "0", "-c", "128", "-t", "1", "-n", "3", "-p", PROMPT, "--no-display-prompt"]
    scoring = ["-f", str(tmp_path / "text.txt"), "-c", "72", "--chunks", "1", "-t", "1"]
    stacked = replace(MODELS[name], stacked=True).path  # llama.cpp refuses the other layout
    text, _ = oracle("llama-completion", "-m", stacked, *main)
    figure = perplexity("".join(oracle("llama-perplexity", "-m", stacked, *scoring)))

    commands = [
        [job, "-m", str(MODELS[name].path), *arguments, *flags.split()]
        for flags in PLACEMENTS.values()
        for job, arguments in (("main", main), ("perplexity", scoring))
    ]
    result = emulated(run_commands, commands, sm=90, gpus=2)
    outputs = re.findall(r"(.*?)<launches: (\d+)>", result.stdout, re.S)
    assert len(outputs) == len(commands) and all(int(launches) > 0 for _, launches in outputs)
    assert text.strip() and [output for output, _ in outputs[0::2]] == [text] * len(PLACEMENTS)
    # The tolerance is for one token, and this is a mean over 35 on which both programs round.
    errors = [np.log(perplexity(output) / figure) for output, _ in outputs[1::2]]
    assert np.max(np.abs(errors)) < tolerance(name, half=True) * (2 / 35) ** 0.5
    assert all(result.counters.peak_memory_by_gpu)


def test_the_emulator_reports_the_launches_of_a_command():
    environment()
    main = command("main", "-m", MODELS["llama"].path, "-no-cnv", "-p", "in", "-n", 2, "--temp", 0)

    def launches(*flags):
        tool = [sys.executable, ROOT / "tools" / "emulate_gpu.py", "--sm", "90", "--"]
        done = subprocess.run([*tool, *main, *flags], capture_output=True, text=True, check=True)
        return int(re.search(r"^launches: (\d+)$", done.stderr, re.M)[1]), done.stdout

    (on_gpu, text), (on_cpu, cpu_text) = launches("-ngl", "all"), launches("--device", "none")
    assert on_gpu > 0 == on_cpu and text == cpu_text


# The standard deviation of the differences in a row of logits, relative to that of the row. An offset of the
# whole row is left out: it changes no probability, and in this model rounding moves it by up to 0.1.
# Rounding activations to int8 puts the CPU about 0.04 from exact arithmetic. sm_90 takes a prompt in f16.
FROM_THE_CPU, FROM_EXACT = 0.07, 0.04
SHORT_PROMPT = "Rome is in Italy. The capital of France is"
# Long enough to be streamed.
LONG_PROMPT = (
    "The capital of Italy is Rome. The capital of Spain is Madrid. The capital of Japan is Tokyo. "
    "The capital of Peru is Lima. The capital of France is"
)


def answer_as_the_cpu_does(path, prompt, layers, shares):
    def answer(host=None, offload=None):
        with open_runner(path, host, offload, context=64, wants=Want.NEXT) as runner:
            tokenizer, sequence = runner.model.header.tokenizer, runner.open()
            logits = [runner.feed(sequence, tokenizer.encode(prompt))]
            logits.append(runner.feed(sequence, [logits[0].argmax()]))
            assert b"".join(tokenizer.piece(row.argmax()) for row in logits) == b" Paris."
            return np.array(logits)

    def assert_near(expected, bound):
        errors = (logits - expected).std(1) / expected.std(1)
        print(errors)
        assert errors.max() < bound

    offload = plan_offload(GpuSettings(gpu_layers=layers, shares=shares))
    before = read_counters().launches
    logits = answer(offload=offload)
    assert_near(answer(), FROM_THE_CPU)
    if len(offload.gpus) > 1:
        assert_near(answer(NumpyBackend()), FROM_EXACT)
    assert read_counters().launches > before


@pytest.mark.parametrize(
    ("layers", "shares"), [(0, ()), (15, ()), (999, (1, 1)), *[(1, ()), (999, ())] * EXHAUSTIVE], ids=str
)
def test_the_real_model_answers_with_the_cpus_logits(layers, shares):
    prompt = SHORT_PROMPT if layers else LONG_PROMPT
    result = emulated(
        answer_as_the_cpu_does, str(real_model()), prompt, layers, shares, sm=90, gpus=len(shares) or 1
    )
    print(result.stdout)
    assert all(result.counters.peak_memory_by_gpu)
