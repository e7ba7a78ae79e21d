"""A model whose later blocks read the embedding again, and share the cache of an earlier block."""

from contextlib import closing

import numpy as np
import pytest

from ggrt import arch
from ggrt.arch.blocks import embedding, head
from ggrt.cpu.backend import CpuBackend
from ggrt.graph import ops
from ggrt.graph.graph import HIDDEN, Graph
from ggrt.graph.passes import select_outputs_early
from ggrt.graph.values import Rows
from ggrt.quantizing.gradients.backpropagation import backpropagate
from ggrt.quantizing.gradients.rule import Run
from ggrt.quantizing.gradients.sensitivity import no_sensitivities
from ggrt.quantizing.matrices import matrices_of
from ggrt.quantizing.workers import Workers
from ggrt.runtime.header import Header
from ggrt.runtime.model import Model
from ggrt.runtime.runner import Runner, Span
from ggrt.scheduler.placement import Offload, Placement
from ggrt.scheduler.plan import Planner
from ggrt.scheduler.work import Want, Work
from tests.reference.backend import NumpyBackend
from tests.running import hidden_states, open_runner
from tests.tiny.builder import TinyModel

TOKENS = list(range(3, 40))


def build(graph, model):
    x = embedded = embedding(graph, model)
    for block in range(model.blocks):
        graph.begin_block(block)
        normed = graph.norm(x, "attn_norm", model.epsilon)
        if block != 2:
            keys, values = (graph.linear(normed, name, model.kv_heads * 8) for name in ("attn_k", "attn_v"))
            slot = graph.cache(keys, values, model.kv_heads)
        attended = graph.apply(ops.Attention(slot, model.heads, 0.3), graph.linear(normed, "attn_q", 64))
        x = graph.add(graph.add(x, graph.linear(attended, "attn_output", 64)), embedded, 0.5)
    return head(graph, model, x)


@pytest.fixture
def header(monkeypatch):
    monkeypatch.setitem(arch.ARCHITECTURES, "llama", build)
    monkeypatch.setattr(Header, "_refuse_unused_tensors", lambda _: None)
    return Header.read(TinyModel(blocks=4).path)


def whole_logits(header, *placement):
    with open_runner(header, *placement) as runner:
        return runner.logits(hidden_states(runner, runner.open(), TOKENS))


def test_parts_carry_every_value_and_keep_a_shared_cache_together(header):
    graph, values = header.graph, {}
    cuts = graph.inseparable()
    assert cuts == [range(1), range(1, 2), range(2, 4), range(4, 5), range(5, 6)]
    assert len(graph.part(cuts[2]).inputs) == 2
    planner = Planner(
        graph, Placement(graph, CpuBackend(1), Offload()), Work(64, Want.LOGITS, micro_batch=16)
    )
    for plan in map(planner.plan, cuts):
        with Model(header, plan.weights) as model, Runner(model, plan) as runner:
            if plan.segments is cuts[-1]:
                logits = runner.logits(values[graph.results[HIDDEN]])
            else:
                span = Span.appending(runner.open(), TOKENS, len(TOKENS))
                values |= runner.step([span], Want.LOGITS, values).values
    np.testing.assert_array_equal(logits, whole_logits(header, CpuBackend(1)))


@pytest.mark.parametrize("layers", range(6))
def test_a_shared_cache_stays_with_its_writer_at_any_offload(header, layers):
    offloaded = whole_logits(header, NumpyBackend(), Offload((NumpyBackend("GPU"),), layers))
    np.testing.assert_array_equal(offloaded, whole_logits(header, NumpyBackend()))


def test_gradients_through_parts_are_those_through_one(header, tmp_path, monkeypatch):
    def sums(tapes):
        found = no_sensitivities(matrices_of(header))
        with closing(Workers(1)) as workers:
            run = Run(np.array(TOKENS, np.int32), 20, workers, found)
            backpropagate(header.graph, run, np.tanh, tapes=tapes, folder=tmp_path, on_step=lambda _: None)
        return np.concatenate([each.columns.ravel() for each in found.values()])

    in_parts = sums(0), sums(9)
    monkeypatch.setattr(Graph, "inseparable", lambda _: [range(5), range(5, 6)])
    assert sums(1).any()
    np.testing.assert_array_equal(in_parts, [sums(1)] * 2)


def test_a_result_for_every_token_keeps_its_rows(header):
    builder = arch.GraphBuilder(header.file)
    graph = build(builder, header.hyperparameters)
    last = [node for node in graph.nodes if isinstance(node.op, ops.Add)][-2].outputs[0]

    def narrowed(results):
        nodes = select_outputs_early(Graph(graph.nodes, graph.results | results)).nodes
        return [
            type(n.op)
            for n in nodes
            if n.segment == 4
            and n.outputs
            and n.outputs[0].rows is Rows.OUTPUTS
            and not isinstance(n.op, ops.SelectOutputs)
        ]

    assert narrowed({}) == [ops.MatMul, ops.Add, ops.Add]
    assert narrowed({"to pool": last}) == [ops.Add]
