"""Every kernel builds for every architecture, and none keeps anything in local memory."""

import importlib.metadata
import os
import re

import pytest

from ggrt.formats.blocks import TensorType
from ggrt_cuda import nvrtc, tiling
from ggrt_cuda.card import Card
from ggrt_cuda.catalogue import all_kernels
from ggrt_cuda.compiler import Compiler, Kernel, sources
from tests.cuda.dealing import ARCHITECTURES, EMULATED, EXHAUSTIVE, dealt, types_for
from tests.cuda.emulated import ROOT
from tests.outside import unavailable
from tests.standin.ptx.cubin import read_image
from tests.standin.ptx.layout import KernelLayout
from tests.standin.ptx.syntax import parse

pytestmark = pytest.mark.slow


def card_of(architecture):
    kib = {61: 48, 75: 64, 80: 163, 90: 227}.get(architecture, 99)  # which decides attention's tiles
    return Card(architecture, multiprocessors=40, shared_bytes=kib << 10)


def test_the_list_has_every_kernel_in_the_sources():
    kernels = [kernel for architecture in (86, 90) for kernel in all_kernels(card_of(architecture))]
    templates = re.findall(r"^__global__ .*?(\w+)\(const ", "".join(sources().values()), re.M)
    assert {kernel.name for kernel in kernels} == {"", *templates}
    assert {kernel.file for kernel in kernels} == {file for file in sources() if file.endswith(".cu")}


def test_no_type_is_left_out_of_the_deal():
    assert {kind for architecture in EMULATED for kind in types_for(architecture)} == set(TensorType)


def faults_of(kernel, binary):
    image = read_image(binary.cubin)
    if binary.warnings:
        yield binary.warnings
    if set(image.local_sizes.values()) != {0}:
        yield f"bytes of local memory: {image.local_sizes}"
    if kernel.name == "matvec":
        static = KernelLayout(parse(image.ptx)).static_shared
        if not 0 < static <= tiling.MATVEC_STATIC_BYTES:
            yield f"{static} bytes of static shared memory"


def compiler_for(architecture):
    if not (toolchain := nvrtc.installed(13)):
        unavailable("needs NVRTC 13")
    return Compiler(toolchain, architecture)


def kernels_for(architecture):
    """A card's share. sm_90 has those of every type of cache, since the doctor's tests need them anyway."""
    kernels = list(all_kernels(card_of(architecture), types_for(architecture)))
    if EXHAUSTIVE or architecture == 90:
        return kernels
    if architecture == 80:  # the same source as sm_86, with other sizes of tile
        of_86 = set(all_kernels(card_of(86)))
        return [kernel for kernel in kernels if kernel not in of_86]
    for_blocks = [kernel for kernel in kernels if re.search(r"Q\w+Entry", str(kernel))]
    return [kernel for kernel in kernels if kernel not in for_blocks] + dealt(for_blocks, architecture)


@pytest.mark.parametrize("part", ["products", "others"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_kernels_build_cleanly_with_no_spills(architecture, part):
    """The binaries go to the cache, where the tests that run them find them."""
    compiler = compiler_for(architecture)
    kernels = [
        each for each in kernels_for(architecture) if each.name.startswith("mat") == (part == "products")
    ]
    faults = [
        f"{kernel.file} {kernel}: {fault}"
        for kernel in kernels
        for fault in faults_of(kernel, compiler.binaries([kernel.unit])[kernel.unit])
    ]
    assert kernels and not faults, "\n".join(faults)


def oldest_nvrtc(major):
    """The oldest release that pyproject.toml admits."""
    name, folder = nvrtc.WHEELS[major], os.environ.get("GGRT_TEST_NVRTC")
    (version,) = re.findall(rf'"{name}>=([\d.]+)', (ROOT / "pyproject.toml").read_text())
    for wheel in importlib.metadata.distributions(name=name, path=[folder] if folder else []):
        if wheel.version == version:
            return nvrtc.Nvrtc(wheel)
    return unavailable(f"needs {name} {version} in the folder that GGRT_TEST_NVRTC names", promised=folder)


@pytest.mark.parametrize(("major", "architecture"), [(12, 61), (12, 120), (13, 90)])
def test_every_file_and_unpacker_builds_with_the_oldest_nvrtc(major, architecture):
    card = card_of(architecture)
    kernels = list(all_kernels(card, (TensorType.F16, TensorType.Q4_K)))
    if not EXHAUSTIVE and architecture != 61:  # which no other test builds for
        kernels = list({(kernel.file, kernel.name): kernel for kernel in kernels}.values())
    if EXHAUSTIVE or architecture != 120:  # once for each compiler
        kernels += [kernel for kernel in all_kernels(card) if kernel.name == "embed"]
    binaries = Compiler(oldest_nvrtc(major), architecture).binaries(kernel.unit for kernel in kernels)
    assert all(binaries[kernel.unit].cubin.startswith(b"\x7fELF") for kernel in kernels)


def test_local_memory_is_noticed(monkeypatch):
    indexed = 'extern "C" __global__ void f(int* x) { int own[99] = {}; own[x[0]] = 1; x[0] = own[x[1]]; }'
    monkeypatch.setitem(sources(), "local.cu", indexed)
    kernel = Kernel("local.cu", "f")
    warning, size = faults_of(kernel, compiler_for(75).binaries([kernel.unit])[kernel.unit])
    assert "local memory" in warning.lower() and "local memory" in size


def test_only_the_kernels_of_a_type_with_a_codebook_carry_one():
    plain, coded = (Kernel("embed.cu", "embed", (name,)).unit for name in ("Q4_0", "IQ2_XXS"))
    ptx = {
        unit: read_image(cubin).ptx for unit, (*_, cubin) in compiler_for(75).binaries([plain, coded]).items()
    }
    assert "CODEBOOK" not in ptx[plain] and re.search(r"\.global .*CODEBOOK\[1024\]", ptx[coded])
