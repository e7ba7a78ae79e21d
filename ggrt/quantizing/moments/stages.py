"""Plan a calibration: a program for each block, and as many of its moments at once as memory holds."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ggrt.errors import OutOfMemoryError, smaller
from ggrt.graph.graph import Graph
from ggrt.graph.values import Value
from ggrt.quantizing.matrices import Matrix
from ggrt.quantizing.moments.attending import NO_ATTENTION, Attending, attendings_of
from ggrt.quantizing.moments.inputs import Input, Readers, readers_of, tapped
from ggrt.quantizing.moments.sums import TILE
from ggrt.quantizing.rounding import calibrated_slab_rows, factoring_bytes
from ggrt.runtime.devices import warn_once
from ggrt.runtime.machine import survey
from ggrt.runtime.refusal import DoesNotFitError
from ggrt.runtime.settings import Settings
from ggrt.scheduler.ladder import offloads_for_parts
from ggrt.scheduler.memory import Fit
from ggrt.scheduler.placement import Placement
from ggrt.scheduler.plan import Plan, Planner
from ggrt.scheduler.work import Want, Work

BATCH_TOKENS = 2048  # that are summed at once. The moments' last bits depend on it, so no flag may set it.
_SLAB_COPIES = 6  # of a slab in f32, that a thread takes to round it, with the results that wait


class Stage(NamedTuple):
    """One segment of the model, through which the whole text runs before the next is loaded."""

    plan: Plan
    graph: Graph  # of the segment
    readers: Readers
    attending: Attending


class Stages(NamedTuple):
    stages: list[Stage]
    room: int  # bytes for moments, while a block runs
    freed: int  # more bytes for factoring them, once it has run
    threads: int

    @property
    def work(self) -> Work:
        return self.stages[0].plan.work

    def rounds(self, inputs: Iterable[Input]) -> list[list[Input]]:
        """Group a stage's inputs, the narrowest first. Each further group takes another run of the block."""
        rounds: list[list[Input]] = [[]]
        for each in sorted(inputs, key=lambda each: each.columns):
            if rounds[-1] and _bytes_of([*rounds[-1], each], self.freed, self.threads) > self.room:
                rounds.append([])
            rounds[-1].append(each)
        return rounds

    def carried_after(self, done: int) -> list[Value]:
        """Return the values that the first `done` stages have made and that later ones read."""
        wanted = {value for stage in self.stages[done:] for value in stage.graph.inputs}
        return [value for stage in self.stages[:done] for value in stage.graph.carried if value in wanted]


def with_priors(inputs: Sequence[Input]) -> list[Input]:
    return list(dict.fromkeys([*inputs, *filter(None, (each.prior for each in inputs))]))


def plan_stages(
    model: Graph, matrices: Sequence[Matrix], context: int, settings: Settings, threads: int, other_bytes: int
) -> Stages:
    """Fit the stages for chunks of up to `context` tokens to the memory that is free, or refuse.

    A refusal asks for enough to hold `other_bytes` too, which another part of the run will need.
    """
    readers, attendings = readers_of(model, matrices), attendings_of(model)
    graph = tapped(model, readers, (value for each in attendings.values() for value in each.graph.inputs))
    parallel = max(1, BATCH_TOKENS // context)
    micro_batch = settings.micro_batch if graph.causal else parallel * context
    work = Work(context, Want.EMBEDDINGS, parallel, micro_batch=micro_batch, batches=1)
    segments = [range(segment, segment + 1) for segment in range(graph.head_segment + 1)]
    parts = [graph.part(each) for each in segments]

    inputs = [each for own in readers.values() for each in own]
    slabs = (
        threads
        * _SLAB_COPIES
        * max((4 * e.columns * calibrated_slab_rows(e.columns) for e in inputs), default=0)
    )
    token = max(sum(value.row_bytes for value in (*part.inputs, *part.outputs)) for part in parts)
    copies = 2 if graph.last_with_experts else 1  # experts gather their rows
    attending = max((each.working_bytes(parallel * context) for each in attendings.values()), default=0)
    batch = copies * token * parallel * context + threads * 4 * TILE**2 + attending

    machine, tried = survey(model, settings, job=True), []
    for offload in offloads_for_parts(machine.offload, graph.head_segment):
        planner = Planner(graph, Placement(graph, machine.host, offload), work)
        plans = [planner.plan(each) for each in segments]
        running = Fit(machine, [{0: plan} for plan in plans], data_bytes=batch)
        freed = running.needs[machine.host] - slabs
        least = max((_bytes_of([each], freed, threads) for each in inputs), default=0)
        found = replace(running, data_bytes=batch + least)
        if not found.overfull:
            _report(found)
            stages = [
                Stage(plan, part, readers.get(segment, {}), attendings.get(segment, NO_ATTENTION))
                for segment, (plan, part) in enumerate(zip(plans, parts, strict=True))
            ]
            return Stages(stages, running.headroom(machine.host), freed, threads)
        if found.overfull == [machine.host]:
            tried.append(replace(found, data_bytes=max(found.data_bytes, other_bytes)))
    refusal = DoesNotFitError([graph], work, max(tried, key=lambda each: each.headroom(machine.host)))
    raise OutOfMemoryError(f"calibrating {refusal.cause}", refusal.remedies[0], smaller("threads"))


def _bytes_of(inputs: Sequence[Input], freed: int, threads: int) -> int:
    """Return the memory that a round takes beyond a running block's. Its widest inputs are its last."""
    factoring = sum(factoring_bytes(each.columns) for each in inputs[-threads:])
    return max(0, factoring - freed) + sum(each.moments_bytes for each in with_priors(inputs))


def _report(found: Fit) -> None:
    placement = found.plan.placement
    if found.machine.gpus and placement.offload != found.machine.offload:
        warn_once("a GPU has no room for some of its work, even one layer at a time, so the CPU does that")
    if placement.gpu_layers:
        layers = len(placement.segments) - 1
        logging.getLogger("ggrt").info("calibrating with %d/%d layers on GPUs", placement.gpu_layers, layers)
