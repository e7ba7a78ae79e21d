"""Cards, drivers and caches that are not as they should be."""

import logging
import shutil
from types import SimpleNamespace

import pytest

import ggrt_cuda
from ggrt.errors import DeviceError
from ggrt.formats.blocks import TensorType
from ggrt.runtime.header import Header
from ggrt.runtime.model import Model
from ggrt.scheduler.placement import Offload
from ggrt.storage import cache_folder
from ggrt_cuda import compiler, geometry, nvrtc, tiling
from ggrt_cuda.launch import Site
from tests.cuda.emulated import emulated
from tests.outside import unavailable
from tests.reference.backend import NumpyBackend
from tests.running import open_runner, plan_for
from tests.standin.harness import read_counters
from tests.tiny.builder import TinyModel
from tests.tiny.oracle import check_against_oracle

pytestmark = pytest.mark.slow

MODEL = TinyModel(weight_type=TensorType.Q4_0)
NVRTCS = {
    13: SimpleNamespace(version="13.0", architectures=[75, 80, 90, 110, 120]),
    12: SimpleNamespace(version="12.9", architectures=[50, 61, 70, 75, 80, 90, 120]),
}


@pytest.mark.parametrize(
    ("wheels", "driver", "card", "outcome"),
    [
        ((13,), 13, 90, "13.0"),
        ((13,), 14, 90, "13.0"),
        ((13, 12), 13, 75, "13.0"),
        ((13, 12), 12, 90, "12.9"),
        ((13, 12), 13, 61, "12.9"),
        ((13, 12), 13, 70, "12.9"),
        ((13,), 13, 70, r"7\.0 needs CUDA 12's compiler; run pip install '\.\[cu12\]'"),
        ((13,), 12, 90, r"install driver 580 or later, or run pip install '\.\[cu12\]'"),
        ((13, 12), 12, 110, "install driver 580 or later$"),
        ((13, 12), 13, 60, r"6\.0 is too old"),
        ((13, 12), 13, 140, "too new for NVRTC 13.0; run pip install --upgrade"),
        ((), 13, 90, "NVRTC is not installed"),
    ],
)
def test_the_compiler_suits_the_driver_and_the_card(monkeypatch, wheels, driver, card, outcome):
    monkeypatch.setattr(nvrtc, "installed", {major: NVRTCS[major] for major in wheels}.get)
    if outcome in ("13.0", "12.9"):
        assert nvrtc.choose(driver, card).version == outcome
    else:
        with pytest.raises(DeviceError, match=outcome):
            nvrtc.choose(driver, card)


def look():
    try:
        print([gpu.name for gpu in ggrt_cuda.find_gpus()])
    except DeviceError as error:
        print(error)
    print(all(finding.ok for finding in ggrt_cuda.diagnose(types=())))


@pytest.mark.parametrize(
    ("settings", "found", "healthy"),
    [
        ({"gpus": 0}, "sees no GPU", True),
        ({"sm": 52}, "5.2 is too old", False),
        ({"sm": 240}, "too new for NVRTC", False),
        ({"driver_version": 11080}, "install driver 580", False),
        ({"sm": (52, 90), "gpus": 2}, "['CUDA1']", False),
    ],
    ids=str,
)
def test_an_unusable_gpu_is_explained(settings, found, healthy):
    cause, verdict = emulated(look, **settings).stdout.splitlines()
    assert found in cause and verdict == str(healthy)


def diagnose_with_a_faulty_file():
    compiler.sources()["sums.cu"] += "no C++"
    print(*(finding.text for finding in ggrt_cuda.diagnose(types=()) if not finding.ok))


def test_the_doctor_compiles_kernels_that_the_self_check_does_not_use():
    assert "cannot compile sums.cu" in emulated(diagnose_with_a_faulty_file, sm=90).stdout


def score_a_model():
    logging.basicConfig(level=logging.INFO)
    (gpu,) = ggrt_cuda.find_gpus()
    assert gpu.backend() is ggrt_cuda.find_gpus()[0].backend()
    print(gpu.backend().card.tensor_cores, read_counters().launches > 0)
    check_against_oracle("Q4_0", NumpyBackend(), Offload((gpu.backend(),), 99))


def lend_cubins(cache):
    """Link to what other tests have compiled, but not to their verdicts."""
    for stored in cache_folder("cuda").glob("[0-9a-f]" * 40):
        link = cache / "cuda" / stored.name
        if not link.exists() and b"\x7fELF" in stored.read_bytes():
            link.symlink_to(stored.resolve())


def test_a_wrong_mma_drops_to_dp4a_with_a_warning_and_the_verdict_is_kept(tmp_path):
    first, second = (emulated(score_a_model, sm=90, faulty_mma=True, cache=tmp_path) for _ in range(2))
    assert (first.stdout, second.stdout) == ("False True\n", "False False\n")
    for result in (first, second):
        assert result.stderr.count("WARNING") == 1 and "dp4a kernels run in place of mma" in result.stderr
    assert first.stderr.count("INFO:ggrt:compiling") == 1 and "compiling" not in second.stderr

    # The doctor checks afresh, so a mended driver gets its tensor cores back.
    lend_cubins(tmp_path)
    assert emulated(look, sm=90, cache=tmp_path).stdout.endswith("True\n")
    assert emulated(print_card, sm=90, cache=tmp_path).stdout == "True\n"


def print_card():
    print(ggrt_cuda.find_gpus()[0].backend().card.tensor_cores)


def unpack_wrongly():
    sources = compiler.sources()
    sources["formats_small.cuh"] = sources["formats_small.cuh"].replace("tail[0]), 8)", "tail[0]), 7)")
    with pytest.raises(DeviceError, match=r"wrong product .* in the self-check; update the driver"):
        ggrt_cuda.find_gpus()[0].backend()


def test_a_card_that_is_wrong_either_way_is_not_used():
    emulated(unpack_wrongly, sm=90)


def run_a_token(**work):
    offload = Offload((ggrt_cuda.find_gpus()[0].backend(),), 99)
    with open_runner(MODEL.path, NumpyBackend(), offload, **work) as runner:
        return runner.feed(runner.open(), [1])


def run_out_of_memory():
    (gpu,) = ggrt_cuda.find_gpus()
    large = Header.read(TinyModel(feed_forward=32768).path)
    offload, free = Offload((gpu.backend(),), 99), gpu.free_bytes()
    with pytest.raises(
        DeviceError,
        match=r"CUDA0 is out of memory, .* 48\.\d MiB wanted for weights; use a smaller gpu_layers",
    ):
        Model(large, plan_for(large, NumpyBackend(), offload).weights)
    assert gpu.free_bytes() == free
    with pytest.raises(DeviceError, match=r"out of memory, .* for the cache and scratch; .* context"):
        run_a_token(context=1 << 20)
    assert run_a_token().shape == (MODEL.vocabulary,)


def test_out_of_memory_names_the_sizes_and_the_remedy_and_harms_nothing():
    emulated(run_out_of_memory, sm=90, vram=24 << 20)


def launch_too_many_threads():
    ggrt_cuda.find_gpus()[0].backend()
    real = tiling.matvec
    tiling.matvec = lambda *shapes: real(*shapes)._replace(geometry=geometry.Geometry(3, 1, 2048))
    message = r"INVALID_VALUE on CUDA0, in matvec<Q4_0.* for blk\.0\.attn_q\.weight \(3 x 1 blocks of 2048"
    with pytest.raises(DeviceError, match=message):
        run_a_token()
    tiling.matvec = real
    run_a_token()


def read_a_stray_weight():
    ggrt_cuda.find_gpus()[0].backend()
    real = Site.matrix
    Site.matrix = lambda site, w: {"bodies": 256} if w.name == "blk.1.ffn_down.weight" else real(site, w)
    message = (
        r"ILLEGAL_ADDRESS on CUDA0, in matvec<Q4_0, .*> for blk\.1\.ffn_down\.weight \(2 x 1 blocks of 512"
    )
    with pytest.raises(DeviceError, match=message):
        run_a_token()


@pytest.mark.parametrize("failure", [launch_too_many_threads, read_a_stray_weight])
def test_a_failure_names_the_kernel_its_shape_and_the_tensor(failure):
    emulated(failure, sm=90)


def test_a_damaged_or_unwritable_cache_costs_only_time(tmp_path, monkeypatch, caplog):
    if not (toolchain := nvrtc.installed(13)):
        unavailable("needs NVRTC 13")
    monkeypatch.setenv("GGRT_CACHE", str(tmp_path))
    unit = compiler.Kernel("repack.cu", "repack", ("u16",)).unit

    def build():
        caplog.clear()
        with caplog.at_level(logging.INFO, "ggrt"):
            return compiler.Compiler(toolchain, 90).binaries([unit])[unit], "compiling" in caplog.text

    binary, _ = build()
    assert binary.cubin.startswith(b"\x7fELF") and build() == (binary, False)
    (stored,) = (tmp_path / "cuda").iterdir()
    whole = stored.read_bytes()
    for damaged in (b"", whole[:-1], whole[:-1] + b"?"):
        stored.write_bytes(damaged)
        assert build() == (binary, True) and stored.read_bytes() == whole
    shutil.rmtree(tmp_path / "cuda")
    (tmp_path / "cuda").write_text("a file where the folder should be")
    assert build() == build() == (binary, True)
