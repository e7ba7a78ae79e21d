"""Recurrent state in the runtime: on any device, after Ctrl-C, in prompt caches, in jobs and in sessions."""

import json
import struct
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from ggrt.api.loaded import session_work
from ggrt.cpu.backend import CpuBackend
from ggrt.errors import InputError
from ggrt.formats.blocks import TensorType
from ggrt.formats.prompt_cache import MAGIC, VERSION
from ggrt.generate.generator import Generator
from ggrt.generate.prompt_cache import PromptCache
from ggrt.graph import ops
from ggrt.graph.graph import Graph, Node
from ggrt.graph.values import StateSlot
from ggrt.jobs.engine import Engine, describe
from ggrt.jobs.job import Chunk
from ggrt.runtime.header import Header
from ggrt.runtime.settings import Settings
from ggrt.sampling.settings import Sampling
from ggrt.scheduler.ladder import Ladder
from ggrt.scheduler.placement import Offload, Placement
from ggrt.scheduler.plan import Planner
from ggrt.scheduler.program import Program
from tests.cuda.emulated import emulated
from tests.jobs.sample import CPU, Everything
from tests.reference.backend import NumpyBackend
from tests.running import open_runner, plan_for
from tests.runtime.test_sequences import fresh_logits, tokens_of
from tests.tiny.hybrids import HybridModel

HYBRID, NO_ATTENTION = HybridModel(blocks=2, pattern="RA"), HybridModel(blocks=1)
F16 = TensorType.F16


def go_back_and_fork(runner):
    """Return the logits after 45 tokens, reached by way of a checkpoint and of a fork."""
    sequence = runner.open()
    sequence.mark(20)
    runner.feed(sequence, tokens_of(30) + tokens_of(9, 1))
    sequence.truncate(30)
    assert sequence.computed == 20
    runner.feed(sequence, tokens_of(40)[30:])
    fork = sequence.fork()
    runner.feed(sequence, [5])
    return runner.feed(fork, tokens_of(45)[40:])


@pytest.mark.parametrize(
    "options", [{"layers": 0}, {"layers": 2}, {"layers": 9}, {"layers": 9, "host_cache": True}]
)
def test_a_state_lies_with_its_layer_and_is_planned_there(options):
    model, host, gpus = HybridModel(), NumpyBackend("CPU"), (NumpyBackend("GPU0"), NumpyBackend("GPU1"))
    with open_runner(model.path, host, Offload(gpus, **options), parallel=2, checkpoints=1) as runner:
        found, plan = go_back_and_fork(runner), runner.plan
        for node in (node for node in plan.graph.nodes if isinstance(node.op, ops.StateOp)):
            layer = host if "host_cache" in options else plan.placement.segments[node.segment]
            assert plan.placement.slots[node.op.slot] is layer
        for backend, buffers in runner.programs.buffers.items():
            copies = plan.checkpoint_bytes if backend is host else 0
            allocated = sum(memory.size for memory in buffers.executor.allocations.values())
            assert allocated + copies == plan.footprints[backend].of_runner
    with open_runner(model.path, NumpyBackend()) as alone:
        np.testing.assert_allclose(found, fresh_logits(alone, tokens_of(45)), rtol=0, atol=5e-3)


def test_fitting_counts_the_states_that_go_with_a_layer():
    header, host, gpu = Header.read(NO_ATTENTION.path), NumpyBackend("CPU"), NumpyBackend("GPU")
    plan = plan_for(header, host, offload := Offload((gpu,), 1), parallel=5)
    estimate = Ladder(header.graph, host, offload, plan.work).estimate(offload)[gpu]
    assert estimate == plan.footprints[gpu].weights + plan.footprints[gpu].cache


def on_a_gpu(path):
    import ggrt_cuda

    offload = Offload((ggrt_cuda.find_gpus()[0].backend(),), 99)
    with open_runner(
        HYBRID.path, CpuBackend(1), offload, parallel=2, checkpoints=1, micro_batch=32
    ) as runner:
        found = go_back_and_fork(runner)
    with open_runner(HYBRID.path, CpuBackend(1)) as alone:
        np.testing.assert_allclose(found, fresh_logits(alone, tokens_of(45)), rtol=0, atol=2e-2)
    # A prompt cache from the CPU serves the GPU.
    assert run_with_cache(path, HYBRID, tokens_of(60))[0] == 60
    assert run_with_cache(path, HYBRID, tokens_of(60), offload) == (
        1,
        run_with_cache(path, HYBRID, tokens_of(60))[1],
    )


@pytest.mark.slow
def test_on_a_gpu(tmp_path):
    emulated(on_a_gpu, str(tmp_path / "cache"), sm=90)


def test_a_state_that_a_pass_left_half_advanced_is_not_used(monkeypatch):
    def interrupted(program, inputs):
        submit(program, inputs)
        raise KeyboardInterrupt

    submit, tokens = Program.submit, tokens_of(50)
    with open_runner(HYBRID.path, CpuBackend(1), parallel=2, checkpoints=1) as runner:
        expected = fresh_logits(runner, tokens)
        for mend in (
            lambda each: each.extend([]),
            lambda each: each.snapshot(),
            lambda each: each.fork().free(),
        ):
            sequence = runner.open()
            sequence.mark(20)
            runner.feed(sequence, tokens[:30])
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(Program, "submit", interrupted)
                runner.feed(sequence, tokens[30:40])
            mend(sequence)
            assert sequence.computed == 20
            np.testing.assert_array_equal(runner.feed(sequence, tokens[40:]), expected)
            sequence.free()


def run_with_cache(path, model, prompt, offload=None, checkpoints=8):
    """Return how many of the prompt's tokens ran, and what was generated."""
    header = Header.read(model.path)
    with (
        PromptCache(Path(path), header, F16, F16, read_only=False) as cache,
        open_runner(header, CpuBackend(1), offload, micro_batch=32, checkpoints=checkpoints) as runner,
    ):
        generator = Generator(runner, Sampling(temperature=0, ignore_eos=True), cache=cache)
        generated = list(generator.tokens(prompt, 4))
        return generator.timings.prompt.tokens, generated


@pytest.mark.parametrize("model", [HYBRID, NO_ATTENTION], ids=["hybrid", "no attention"])
def test_a_prompt_cache_has_the_states_of_its_checkpoints(tmp_path, model):
    def question(seed):
        return tokens_of(100) + tokens_of(20, seed)

    # The first prompt's checkpoints are at 80 and 112. The second adds one where it parts from the first.
    runs = (question(1), 120), (question(1), 1), (question(2), 40), (question(3), 20), ([*question(3), 7], 2)
    for number, (prompt, ran) in enumerate([*runs, (question(4), 20), (tokens_of(50), 50)]):
        fresh = run_with_cache(tmp_path / f"fresh{number}", model, prompt, checkpoints=0)
        assert run_with_cache(tmp_path / "cache", model, prompt) == (ran, fresh[1])


@pytest.mark.parametrize(
    "change",
    [
        {"state_lengths": [0, 39]},
        {"state_lengths": [39, 32]},
        {"state_lengths": [32, 40]},
        {"state_bytes": None},
    ],
)
def test_a_prompt_cache_whose_states_do_not_fit_is_refused(tmp_path, change):
    run_with_cache(path := tmp_path / "cache", HYBRID, tokens_of(40))
    data = path.read_bytes()[len(MAGIC) + 4 : -4]
    end = 4 + struct.unpack_from("<I", data)[0]
    fields = json.loads(data[4:end])
    assert fields["state_lengths"] == [32, 39]
    header = json.dumps(fields | change).encode()
    data = MAGIC + struct.pack("<II", VERSION, len(header)) + header + data[end:]
    path.write_bytes(data + struct.pack("<I", zlib.crc32(data)))
    with pytest.raises(InputError, match="damaged"):
        run_with_cache(path, HYBRID, tokens_of(40))


def test_chunks_that_share_a_sequence_give_the_same_bits_a_layer_at_a_time():
    """As the endings of a task do. Layers of attention could take tokens back, and the others cannot."""

    def hidden_states(sequence, in_parts):
        job = Everything(HYBRID.path)
        job.instrument, job.measure = lambda graph: graph, lambda index, outputs: outputs[0].hidden
        job.batches = [[Chunk(tokens_of(12) + tokens_of(3, seed), 11, sequence) for seed in range(3)]]
        with closing(Engine(job, CPU)) as engine:
            if in_parts:
                (graph,), work = describe(job, CPU)
                planner = Planner(graph, Placement(graph, CpuBackend(1), Offload()), work)
                engine.parts = [{0: planner.plan(segments)} for segments in graph.inseparable()]
            return next(engine.run(range(1), lambda _: None)).partial

    for in_parts in False, True:
        np.testing.assert_array_equal(hidden_states(0, in_parts), hidden_states(None, False))


@pytest.mark.parametrize(
    ("mebibytes", "parallel", "running"), [(1, 1, 64), (50, 1, 5), (150, 1, 1), (150, 4, 4)]
)
def test_a_session_runs_fewer_requests_at_once_where_states_are_large(mebibytes, parallel, running):
    graph = Graph((Node(ops.StateOp(StateSlot(mebibytes << 18)), (), (), 1),))
    assert session_work(graph, Settings(), 256, parallel).sequences == 1 + running
