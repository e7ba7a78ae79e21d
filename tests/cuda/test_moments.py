"""Calibration's moments on the stand-in driver, against the CPU's imatrix."""

import pytest

from ggrt.runtime.devices import GpuSettings
from tests.cuda.emulated import emulated
from tests.quantizing.collecting import check_against_the_imatrix
from tests.standin.harness import read_counters
from tests.tiny.oracle import MODELS, tolerance

pytestmark = pytest.mark.slow


def check(folder):
    for name, layers in ("llama", 1), ("gemma4", None):
        before = read_counters().launches
        # A square has twice the relative error of its root.
        allowed = 2 * tolerance(name, half=True)
        check_against_the_imatrix(MODELS[name].path, folder, allowed, gpus=GpuSettings(gpu_layers=layers))
        assert read_counters().launches > before


def test_a_gpu_gives_the_moments_of_the_cpu(tmp_path):
    emulated(check, str(tmp_path), sm=90)
