"""`ggrt plan`, and the refusals that it shares with loading."""

import json
import re
import shlex
from pathlib import Path

import psutil
import pytest

from ggrt.cpu.backend import CpuBackend
from ggrt.scheduler.backend import ALIGNMENT
from tests.memory.cases import CASES
from tests.tiny.builder import TinyModel
from tests.tiny.oracle import ONE_OF_EACH

MANUAL = Path(__file__).parents[2] / "docs/memory.md"
DENSE, MIXTURE = TinyModel(blocks=6, heads=4, head_size=16), TinyModel(blocks=6, experts=3)


@pytest.fixture
def plan(ggrt, monkeypatch):
    monkeypatch.delattr(CpuBackend, "load")

    def call(model, flags):
        result = ggrt("plan", "-m", model.path, "--json", "-ub", 8, *shlex.split(flags))
        found = json.loads(result.raw)
        assert result.status == (0 if found["fits"] else 1)
        settings = {name: tuple(setting.values()) for name, setting in found["settings"].items()}
        return (
            found | settings | {device["name"]: device for device in found["devices"]} | {"err": result.err}
        )

    return call


@pytest.mark.parametrize("name", CASES)
def test_a_full_size_case_fits_as_the_manual_shows(ggrt, tmp_path, name):
    case = CASES[name]
    path, flags = case.model.write(tmp_path / case.file), f"{case.machine} {case.flags}".split()
    resident = psutil.Process().memory_info().rss
    result = ggrt("plan", "-m", path, *flags)
    assert psutil.Process().memory_info().rss - resident < 200 << 20 and not result.err
    layers = re.search(r"offloaded (\d+)/(\d+)", result.out)
    assert (layers[1] == layers[2] and "on CPU" not in result.out) == case.all_on_gpu
    shown = (
        MANUAL.read_text().partition(f"$ ggrt plan -m {case.file} {' '.join(flags)}\n")[2].partition("```")[0]
    )

    def portable(text):
        """The CPU's sizes depend on its threads and its vectors."""
        return [line for line in text.splitlines() if not line.startswith(("CPU ", "largest context"))]

    assert portable(shown) == portable(result.out)


@pytest.mark.parametrize("architecture", ONE_OF_EACH)
def test_every_architecture_is_planned_onto_a_gpu(plan, architecture):
    found = plan(ONE_OF_EACH[architecture], "--vram 1GiB --explain")
    assert {op["token"]["device"] for op in found["ops"] if op["layer"] != found["layers"][0]["name"]} == {
        "CUDA0"
    }


def test_learned_positions_bound_the_context(plan, ggrt):
    gpt2 = ONE_OF_EACH["gpt2"]
    assert plan(gpt2, "-c 64")["largest_context"] == gpt2.context
    assert "has learned only 256 positions" in ggrt("plan", "-m", gpt2.path, "-c", 257).refusal(1)


def test_the_figures_add_up(plan):
    found = plan(DENSE, "--vram 1GiB -c 200 -ctk f32")
    gpu = found["CUDA0"]
    assert (gpu["free"], gpu["margin"]) == (1 << 30, 64 << 20)
    page_table = ALIGNMENT
    assert gpu["cache"] == page_table + DENSE.blocks * 256 * DENSE.kv_heads * DENSE.head_size * (4 + 2)
    assert gpu["headroom"] == gpu["free"] - gpu["margin"] - gpu["weights"] - gpu["cache"] - gpu["scratch"]
    assert [layer["device"] for layer in found["layers"]] == ["CPU", *7 * ["CUDA0"]]
    assert found["graph_splits"] == {"token": 2, "batch": 2, "batch_size": 8}
    largest = found["largest_context"]
    assert plan(DENSE, f"--vram 1GiB -ctk f32 -ngl all -c {largest}")["fits"]
    assert not plan(DENSE, f"--vram 1GiB -ctk f32 -ngl all -c {largest + 1}")["fits"]


@pytest.mark.parametrize("model", [DENSE, MIXTURE], ids=["dense", "experts"])
def test_only_a_number_beyond_the_layers_is_fitted(plan, model):
    auto = plan(model, "--vram 700KiB")
    assert auto["fits"] and auto["gpu_layers"][1] == "fitted" and not auto["err"]
    assert auto["gpu_layers"][0] < 7 or auto["cpu_moe_blocks"][0] > 0
    for flag in ("8", "999"):
        many = plan(model, f"--vram 700KiB -ngl {flag}")
        assert many["layers"] == auto["layers"] and f"warning: -ngl {flag}: " in many["err"]
    assert not plan(model, "--vram 1GiB -ngl 999")["err"]
    for flag in ("7", "all"):
        assert not plan(model, f"--vram 700KiB -ngl {flag}")["fits"]


@pytest.mark.parametrize(
    ("model", "flags", "first"),
    [
        (DENSE, "--vram 700KiB -ngl all", "-ngl"),
        (MIXTURE, "--vram 1MiB,300KiB -ngl 7 -c 4096", "-ngl"),
        (TinyModel(heads=2, head_size=64), "-dev none --ram 260MiB -c 4096", "-c"),
        (DENSE, "-dev none --ram 300MiB -c 100000000", "-c"),
    ],
)
def test_every_remedy_fits(plan, model, flags, first):
    refused = plan(model, f"{flags} -t 1")
    assert not refused["fits"] and refused["remedies"][0].startswith(first)
    for remedy in refused["remedies"]:
        assert remedy in refused["err"] and plan(model, f"{flags} -t 1 {remedy}")["fits"]


def test_a_vast_context_is_refused_with_the_table_before_any_weight_is_read(ggrt, monkeypatch):
    monkeypatch.delattr(CpuBackend, "load")
    monkeypatch.setattr("ggrt.runtime.machine.available_memory", lambda: 1 << 30)
    result = ggrt("main", "-m", DENSE.path, "-no-cnv", "-dev", "none", "-c", 100_000_000)
    assert re.search(r"context of 100000000 needs [\d,.]+ MiB more RAM; use -c \d+", result.refusal(1))
    assert re.search(r"headroom\nCPU +1.00 GiB +256.00 MiB .* -[\d.]+ GiB\n", result.err)


def test_an_unset_context_is_the_trained_length_or_what_fits(plan):
    assert plan(DENSE, "-dev none")["context"] == (256, "model metadata")
    found = plan(TinyModel(context=1 << 30), "-dev none --ram 1GiB")
    assert found["context"] == (found["largest_context"], "fitted") and found["CPU"]["headroom"] < 64 * 256


def test_layers_leave_the_gpu_before_the_context_shrinks_below_fit_ctx(plan):
    model = TinyModel(blocks=6, heads=4, head_size=16, context=32768)
    usual, longer = (plan(model, f"--vram 8MiB {flags}") for flags in ("", "--fit-ctx 16384"))
    assert 4096 <= usual["context"][0] < 16384 <= longer["context"][0]
    assert longer["gpu_layers"][0] < usual["gpu_layers"][0]


def test_placement_flags_move_what_they_name(plan):
    def elsewhere(flags):
        return [layer["elsewhere"] for layer in plan(MIXTURE, f"--vram 1GiB,1GiB {flags}")["layers"][1:-1]]

    assert elsewhere("-ncmoe 2") == 2 * [{"experts": "CPU"}] + 4 * [{}]
    assert elsewhere("--cpu-moe -nkvo") == 6 * [{"experts": "CPU", "cache": "CPU"}]
    assert elsewhere(r"-ot 'blk\.0\.attn_q=CUDA1' -ot 0.attn_[qk]=CPU")[0] == {
        "attn_q": "CUDA1",
        "attn_k": "CPU",
    }
    assert "-ot nothing finds no weight" in plan(MIXTURE, "--vram 1GiB -ot nothing=CPU")["err"]
    assert "--vram can have no effect" in plan(DENSE, "--vram 1GiB -dev none")["err"]
    assert "the model has no experts" in plan(DENSE, "--vram 1GiB --cpu-moe")["err"]


def test_explain_gives_each_op_its_reasons(ggrt, plan):
    flags = "--vram 1GiB --cpu-moe -ub 512 --explain"
    ops = {op["weight"]: op for op in plan(MIXTURE, flags)["ops"]}
    assert ops["blk.0.attn_q.weight"]["token"] == {"device": "CUDA0", "reason": "its layer is there"}
    assert [ops["blk.0.ffn_up_exps.weight"][size]["device"] for size in ("token", "batch")] == [
        "CPU",
        "CUDA0",
    ]
    text = ggrt("plan", "-m", MIXTURE.path, *flags.split()).out
    assert re.search(r"block 0 +ExpertMatMul +blk.0.ffn_up_exps.weight +CPU: .* CUDA0: .* stream", text)


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("--vram 12", 2, "with its unit"),
        ("--ram -1GiB", 2, "with its unit"),
        ("-ngl most", 2, "auto, all or a number"),
        ("-ot exps", 2, "PATTERN=DEVICE"),
        ("-ot '(=CPU'", 2, "regular expression"),
        ("-ot exps=CUDA1 --vram 1GiB", 1, "there is no CUDA1"),
        ("-ctk q6_k", 2, "not one of f32, f16, bf16, q8_0"),
        ("-ctv q8_0", 1, "multiple of 32 values, and this model's have 16; use -ctv f16"),
        ("-c 20000000 --ram 1TiB -dev none", 1, "out of range"),
        ("--override-kv llama.block_count=2", 2, "KEY=TYPE:VALUE"),
        ("--override-kv llama.block_count=float:2", 1, "correct its override"),
        ("--rope-scale 2 --rope-freq-scale 2", 1, "give one of them"),
        ("--rope-scale 2 --rope-scaling none", 1, "rules out a scale"),
    ],
)
def test_a_bad_flag_gets_one_line(ggrt, flags, status, cause):
    assert cause in ggrt("plan", "-m", DENSE.path, *shlex.split(flags)).refusal(status)
