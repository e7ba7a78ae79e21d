"""The fitter: choose the placement, context and parts that a machine's memory allows, from sizes alone."""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ggrt.graph.graph import Graph
from ggrt.graph.values import pages_for
from ggrt.scheduler.backend import Backend
from ggrt.scheduler.expert_cache import cache_sizes, cacheable_layers, with_slots
from ggrt.scheduler.ladder import Ladder, offloads_for_parts
from ggrt.scheduler.memory import Fit, Machine
from ggrt.scheduler.parts import data_bytes, fit_in_parts
from ggrt.scheduler.placement import Offload, Placement
from ggrt.scheduler.plan import Plan, Planner
from ggrt.scheduler.work import MAX_CONTEXT, Work, check_work

# A flexible context shrinks to the first before any layer leaves a GPU, and to the second before giving up.
USEFUL_CONTEXT = 4096
LEAST_CONTEXT = 256

CACHE_STEPS = 32  # an expert cache that takes the spare memory has one of this many sizes
_MOST_REMEMBERED = 32  # whole contexts in a cache, unless more sequences run at once
MANY_EXPERTS = 32  # in a layer. Routing among fewer is too even for a cache to beat whole blocks by much.


def fit(graphs: Sequence[Graph], machine: Machine, work: Work) -> Fit:
    """Return the fastest plans that fit. If none do, the result is `overfull` and shows by how much."""
    for graph in graphs:
        check_work(graph, work)
    found = _with_spare_pages(_fit_optional_drafts(graphs, machine, work))
    if work.expert_cache is not None or not work.may_cache_experts or found.overfull:
        return found
    return _cached_instead(found) or _with_expert_cache(found) or found


def room_for_experts(found: Fit, context: int) -> int:
    """Return the bytes that a fitted expert cache could gain, if a flexible context were set to `context`."""
    plan, before = found.plan, (found.uncached or found).plan
    if not before.work.flexible or before.work.expert_cache is not None or found.machine.integrated:
        return 0
    layers = cacheable_layers(plan.graph, plan.placement)
    wanted = cache_sizes(with_slots(layers, layers[0].experts if layers else 0))
    freed = plan.device_cache_bytes - plan.with_context(min(context, found.context)).device_cache_bytes
    return ((wanted - cache_sizes(plan.cached_layers)) & freed).total()


def _fit_optional_drafts(graphs: Sequence[Graph], machine: Machine, work: Work) -> Fit:
    """Leave out drafts that nobody asked for, if there is a GPU or if their memory would slow the model."""
    if not (work.drafts and work.drafts.optional):
        return _fit_work(graphs, machine, work)
    drafting = None if machine.gpus else _fit_work(graphs, machine, work)
    if drafting and not drafting.overfull and drafting.host is machine.host:
        return drafting
    plain = _fit_work(graphs, machine, replace(work, drafts=None))
    return drafting if drafting and not drafting.overfull and drafting.host is plain.host else plain


def _fit_work(graphs: Sequence[Graph], machine: Machine, work: Work) -> Fit:
    most, checkpoints, work = min(work.context, MAX_CONTEXT), work.checkpoints, replace(work, checkpoints=0)
    if not work.flexible:
        return _with_checkpoints(_fit_context(graphs, machine, work), checkpoints, most)
    useful = min(most, max(work.useful_context or USEFUL_CONTEXT, work.micro_batch, LEAST_CONTEXT))
    least = min(most, LEAST_CONTEXT)
    # The least context may need a plan of its own: one with smaller batches, other shares or no streaming.
    for context in dict.fromkeys([useful, least]):
        found = _fit_context(graphs, machine, replace(work, context=context))
        found = _with_checkpoints(found, checkpoints, most)
        found = found.with_context(max(found.largest_context(most), least))
        if not found.overfull:
            break
    return found


def _cached_instead(found: Fit) -> Fit | None:
    """Give a cache the room of the blocks whose experts fit, if most blocks' do not.

    The same bytes then serve more of a token's choices, for a wait in every block.
    """
    plan, machine = found.plan, found.machine
    blocks, left_out = plan.graph.last_with_experts, plan.placement.offload.host_experts
    if len(machine.gpus) > 1 or not max(machine.offload.host_experts, blocks // 2) < left_out < blocks:
        return None
    everywhere = replace(plan.placement.offload, host_experts=blocks)
    moved = _fit_offload([plan.graph], machine, everywhere, plan.work)
    cached = None if moved.overfull or moved.host is not found.host else _with_expert_cache(moved)
    return cached if cached and cached.plan.cached_layers[0].experts >= MANY_EXPERTS else None


def _with_expert_cache(found: Fit) -> Fit | None:
    """Add the largest expert cache that the GPUs' spare memory holds, if there is any.

    Its size decides the last bits of results, so it takes coarse steps, which free memory seldom crosses.
    """
    plan, machine = found.plan, found.machine
    layers = cacheable_layers(plan.graph, plan.placement)
    if not layers or machine.integrated:  # where a second copy of an expert would only take more RAM
        return None
    for slots in range(layers[0].experts, 0, -math.ceil(layers[0].experts / CACHE_STEPS)):
        sizes = cache_sizes(with_slots(layers, slots))
        if all(size <= found.headroom(gpu) for gpu, size in sizes.items()):
            planner = Planner(plan.graph, plan.placement, replace(plan.work, expert_cache=sizes.total()))
            cached = replace(found, parts=[{0: planner.plan()}], uncached=found)
            if not _short_gpus(cached):
                return None if cached.overfull else cached
    return None


def _with_checkpoints(found: Fit, wanted: int, context: int) -> Fit:
    """Give up to half of the RAM that is left to context checkpoints, as large as they are at `context`."""
    if not wanted:
        return found
    size, work = found.plan.with_context(context).checkpoint_bytes, found.plan.work
    if size and work.cache_ram is not None:  # shared with idle pages, but never fewer than one request's
        share = work.cache_ram if found.plan.idle_bytes is None else work.cache_ram // 2
        wanted = min(wanted, max(share // size, wanted // work.windows))
    count = min(wanted, _spare_ram(found) // size) if size else wanted
    return replace(found, parts=[{0: found.plan.with_checkpoints(count)}])


def _with_spare_pages(found: Fit) -> Fit:
    """Give the cache more pages, for earlier prompts, if all of it lies in RAM and the work asks for that."""
    plan, work = found.plan, found.plan.work
    if not plan.idle_bytes or found.overfull:
        return found
    room = min(_spare_ram(found), plan.idle_bytes)

    def widened(pages: int) -> Plan:
        return replace(plan, work=replace(work, spare_pages=pages))

    def growth(pages: int) -> int:
        return widened(pages).device_cache_bytes.total() - plan.device_cache_bytes.total()

    counts = range(1, 1 + pages_for(work.context) * (max(work.most_sequences, _MOST_REMEMBERED) - 1))
    return replace(found, parts=[{0: widened(bisect.bisect(counts, room, key=growth))}])


def _spare_ram(found: Fit) -> int:
    return max(0, found.headroom(found.host)) // 2


def _fit_context(graphs: Sequence[Graph], machine: Machine, work: Work) -> Fit:
    """Find the fastest offload that the GPUs have room for.

    Streaming takes room for two layers' matrices, and is given up only if nothing fits with it. A job would
    rather load its layers in parts than take any from a GPU.
    """
    wanted = machine.offload
    if work.batches:
        short_of_ram = []
        for offload in offloads_for_parts(wanted, max(graph.head_segment for graph in graphs)):
            if not (job := _fit_offload(graphs, machine, offload, work)).overfull:
                return job
            if job.overfull == [job.host]:
                short_of_ram.append(job)
        return max(short_of_ram, key=lambda each: each.headroom(each.host))
    for top in dict.fromkeys([wanted, replace(wanted, streaming=None)]) if machine.gpus else ():
        if found := _highest_rung(graphs, machine, top, work):
            return found
    return _fit_offload(graphs, machine, wanted, work)


def _fit_offload(graphs: Sequence[Graph], machine: Machine, offload: Offload, work: Work) -> Fit:
    """Plan one offload. If RAM is too small for a copy of the matrices, they stay in the file's mapping."""

    def fit_on(host: Backend) -> Fit:
        planners = [Planner(graph, Placement(graph, host, offload), work) for graph in graphs]
        whole = {model: planner.plan() for model, planner in enumerate(planners)}
        found = Fit(machine, [whole], data_bytes=data_bytes(graphs, work))
        return fit_in_parts(planners, machine, work) if work.batches and found.overfull else found

    found = fit_on(machine.host)
    if machine.mapped_host and found.headroom(machine.host) < 0:
        mapped = fit_on(machine.mapped_host)
        if mapped.headroom(machine.mapped_host) > found.headroom(machine.host):
            return mapped
    return found


def _highest_rung(graphs: Sequence[Graph], machine: Machine, top: Offload, work: Work) -> Fit | None:
    """Walk down the ladder from `top`, to the first offload that the GPUs have room for.

    Each plan that fails shows how much the estimates leave out, so that few need be made.
    """
    (graph,) = graphs
    ladder = Ladder(graph, machine.host, top, work)
    left = {gpu: budget.room for gpu, budget in machine.gpus.items()}  # for what the estimates count

    def candidates() -> Iterator[Offload]:
        for rung in ladder.rungs() if machine.fit_layers else [top]:
            yield rung
            if machine.fit_shares and len(rung.gpus) > 1:
                tried = []
                while (packed := ladder.packed(rung, left)) not in tried:
                    tried.append(packed)
                    yield packed

    for offload in candidates():
        estimate = ladder.estimate(offload)
        if any(size > left[gpu] for gpu, size in estimate.items()):
            continue
        found = _fit_offload(graphs, machine, offload, work)
        if not _short_gpus(found):
            return found
        left |= {gpu: estimate[gpu] + found.headroom(gpu) for gpu in found.backends if gpu in machine.gpus}
    return None


def _short_gpus(found: Fit) -> list[Backend]:
    return [gpu for gpu in found.backends if gpu in found.machine.gpus and found.headroom(gpu) < 0]
