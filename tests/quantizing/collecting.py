"""Collect every matrix's moments, and compare them with an imatrix. This needs no pytest."""

from contextlib import closing
from pathlib import Path

import numpy as np

from ggrt.calibration.collecting import ImatrixJob
from ggrt.datasets.corpus import Corpus
from ggrt.evaluate.windows import Windows
from ggrt.jobs.resuming import ignore, measure_batches
from ggrt.quantizing.calibration import Calibration
from ggrt.quantizing.matrices import matrices_of
from ggrt.quantizing.moments.collecting import Collector
from ggrt.quantizing.request import QuantizeRequest
from ggrt.quantizing.workers import Workers
from ggrt.runtime.devices import GpuSettings
from ggrt.runtime.header import Header
from ggrt.runtime.settings import Settings
from tests.tiny.oracle import TEXT


def collected(path, folder, **options):
    """Return a calibration, and by each matrix's name the sums and the number of tokens of each expert."""
    model = Header.read(path, any_kind=True)
    request = QuantizeRequest(corpus=Corpus(texts=[TEXT] * 6), context=40, chunks=3, threads=1, **options)
    calibration, found = Calibration.of(model, matrices_of(model), request), {}
    with closing(Workers(1)) as workers:
        collector = Collector(calibration, Path(folder), workers)
        for stage in calibration.stages.stages:
            sums = collector.collect(stage, list(stage.readers), ignore)
            for each, matrices in stage.readers.items():
                for matrix in matrices:
                    found.setdefault(matrix.name, []).append((sums.whole(each), sums.tokens[each]))
    return calibration, found


def check_against_the_imatrix(path, folder, tolerance=1e-4, **options):
    calibration, found = collected(path, folder, **options)
    model, windows = calibration.model, Windows(np.array(calibration.chunks), 0)
    job = ImatrixJob(model, windows, 2048, with_head=True, with_perplexity=False)
    totals = job.start()
    for sample, _ in measure_batches(job, Settings(threads=1, gpus=GpuSettings(devices=()))):
        totals = job.fold(totals, 0, sample)
    entries = job.imatrix(totals, []).entries
    multiplied = [
        each for each in matrices_of(model) if each.runs and (each.makes_logits or not each.is_embedding)
    ]
    assert set(found) == {matrix.name for matrix in multiplied}
    for name, experts in found.items():
        diagonals, theirs = np.array([sums.diagonal() for sums, _ in experts]), entries[name]
        np.testing.assert_allclose(diagonals.ravel(), theirs.sums.ravel(), tolerance, err_msg=name)
        assert ([tokens for _, tokens in experts] == theirs.counts).all(), name
    return calibration
