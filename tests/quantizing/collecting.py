"""Collect every matrix's moments, and compare them with an imatrix. This needs no pytest."""

import copy
from contextlib import closing
from pathlib import Path

import numpy as np

from ggrt.datasets.corpus import Corpus
from ggrt.graph.ops import SumSquares
from ggrt.graph.passes import with_input_sums
from ggrt.jobs.resuming import ignore
from ggrt.quantizing.calibration import Calibration
from ggrt.quantizing.matrices import matrices_of
from ggrt.quantizing.moments.attending import HeadSums
from ggrt.quantizing.moments.collecting import Collector
from ggrt.quantizing.moments.sums import Sums
from ggrt.quantizing.request import QuantizeRequest
from ggrt.quantizing.workers import Workers
from ggrt.runtime.devices import GpuSettings
from ggrt.runtime.header import Header
from ggrt.runtime.loader import open_fitted
from ggrt.runtime.runner import Span
from ggrt.runtime.settings import Settings
from ggrt.scheduler.work import Want, Work
from tests.tiny.oracle import TEXT


def collected(path, folder, sinks=False, **options):
    """Return a calibration, and by each matrix's name the sums and the number of tokens of each expert.

    Without `sinks`, first tokens count like any others, as they do in an imatrix.
    """
    model = Header.read(path, any_kind=True)
    request = QuantizeRequest(corpus=Corpus(texts=[TEXT] * 6), context=40, chunks=3, threads=1, **options)
    calibration, found = Calibration.of(model, matrices_of(model), request), {}
    with closing(Workers(1)) as workers:
        collector = Collector(calibration, Path(folder), workers)
        for stage in calibration.stages.stages:
            attending = stage.attending if sinks else stage.attending._replace(sources=set())
            sums, heads = Sums(stage.readers), HeadSums(attending, matrices_of(model))
            collector.collect(stage._replace(attending=attending), sums, heads, ignore)
            assert all(each.trace(axis1=1, axis2=2).min() > 0 for each in heads.sums.values())
            for each, matrices in stage.readers.items():
                for matrix in matrices:
                    found.setdefault(matrix.name, []).append((sums.whole(each), sums.tokens[each]))
    return calibration, found


def imatrix_of(model, chunks):
    """Run the whole model on the CPU, with the op that sums squares. Return each matrix's sums and counts."""
    model = copy.copy(model)
    summing = with_input_sums(model.graph, head=True)
    ops = [node.op for node in summing.nodes if isinstance(node.op, SumSquares)]
    model.graph = summing.computing(op.products[0] for op in ops)
    work = Work(len(chunks[0]), Want.EMBEDDINGS, len(chunks))
    types = dict.fromkeys(model.graph.inputs, np.zeros((np.size(chunks), 1), np.int32))
    with open_fitted(model, work, Settings(threads=1, gpus=GpuSettings(devices=()))) as (_, runner):
        spans = [Span.appending(runner.open(), chunk.tolist(), len(chunk)) for chunk in chunks]
        results = runner.step(spans, Want.EMBEDDINGS, types)
        return {
            name: np.split(results[op.products[0]][0], [op.experts * op.columns])
            for op in ops
            for name in op.products
        }


def check_against_the_imatrix(path, folder, tolerance=1e-4, **options):
    calibration, found = collected(path, folder, **options)
    entries = imatrix_of(calibration.model, calibration.chunks)
    names = {matrix.name for matrix in matrices_of(calibration.model) if not matrix.name.startswith("cls")}
    assert set(found) == names & set(entries)
    for name, experts in found.items():
        diagonals, (squares, counts) = np.concatenate([sums.diagonal() for sums, _ in experts]), entries[name]
        np.testing.assert_allclose(diagonals, squares, tolerance, err_msg=name)
        assert ([tokens for _, tokens in experts] == counts).all(), name
    return calibration
