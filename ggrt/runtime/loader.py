"""Fit models to the memory that is free, then load them and open their runners as planned."""

import itertools
import logging
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from ggrt.cpu.backend import CpuDevice
from ggrt.errors import DeviceError, OutOfMemoryError
from ggrt.formats.gguf_file import Tensor
from ggrt.graph.graph import Graph
from ggrt.runtime.devices import GpuSettings, warn_once
from ggrt.runtime.header import Header
from ggrt.runtime.locking import lock_pages
from ggrt.runtime.machine import survey
from ggrt.runtime.model import Model
from ggrt.runtime.programs import compiling
from ggrt.runtime.refusal import DoesNotFitError
from ggrt.runtime.runner import Runner
from ggrt.runtime.settings import Settings
from ggrt.scheduler.expert_cache import cache_sizes, cacheable_layers, with_slots
from ggrt.scheduler.fitting import fit
from ggrt.scheduler.memory import Fit, Machine
from ggrt.scheduler.placement import Placement
from ggrt.scheduler.plan import Plan, Planner
from ggrt.scheduler.work import Work, check_context

ATTEMPTS = 4
PLANNING_AGAIN = "a GPU's memory was taken during loading; planning again"


def work_of(settings: Settings, context: int, **more: Any) -> Work:
    """Describe some work for the planner, with the batch size and the caches that the settings give."""
    micro_batch = min(settings.batch, settings.micro_batch)
    mebibytes = settings.gpus.moe_cache_mib
    return Work(
        context,
        micro_batch=micro_batch,
        useful_context=settings.useful_context,
        key_type=settings.key_type,
        value_type=settings.value_type,
        expert_cache=mebibytes and mebibytes << 20,
        **more,
    )


def checked_fit(graphs: Sequence[Graph], machine: Machine, work: Work, settings: Settings) -> Fit:
    """Fit the work or refuse it, and warn of what was asked for and given up."""
    found = fit(graphs, machine, work)
    if found.overfull:
        raise DoesNotFitError(graphs, work, found)
    check_context(found.context)
    for loss in _losses(found, settings.gpus):
        warn_once(loss)
    return found


@contextmanager
def load(
    header: Header, plan: Plan, settings: Settings, in_place: Collection[Tensor] = ()
) -> Iterator[Runner]:
    """Load a plan's weights, and open its runner. `mlock` also covers the tensors read `in_place`."""
    with ExitStack() as cleanup:
        with compiling(plan):
            model = cleanup.enter_context(Model(header, plan.weights))
            runner = cleanup.enter_context(Runner(model, plan))
        if settings.mlock and isinstance(device := model.devices.get(plan.placement.host), CpuDevice):
            wholes = (
                whole for each in (header, header.draft) if each for whole in each.whole_tensors(in_place)
            )
            try:
                lock_pages([device.weights.memory.bytes, *(whole.data for whole in wholes)])
            except DeviceError as error:
                warn_once(error.cause, *error.remedies)
        yield runner


@contextmanager
def open_fitted(header: Header, work: Work, settings: Settings) -> Iterator[tuple[Fit, Runner]]:
    """Fit and load a model that stays loaded.

    Another process may take a GPU's memory between the plan and the allocation, which means a new plan.
    After any other failure on a GPU, the CPU takes over, unless the settings insist on their placement.
    """
    machine = survey(header.graph, settings)
    with ExitStack() as cleanup:
        for attempt in itertools.count(1):
            found = checked_fit([header.graph], machine, work, settings)
            header.note_context(found.context)
            try:
                runner = cleanup.enter_context(_load_whole(header, found, settings))
                break
            except DeviceError as error:
                failure = error.with_traceback(None)  # whose frames would hold on to the host's weights
            if isinstance(failure, OutOfMemoryError) and attempt < ATTEMPTS:
                machine = survey(header.graph, settings)
                if _free_vram(machine) < _free_vram(found.machine):
                    logging.getLogger("ggrt").warning(PLANNING_AGAIN)
                    continue
            if not _cpu_may_take_over(found, settings.gpus):
                raise failure
            warn_once(
                f"running on the CPU, because loading on the GPU failed: {failure.cause}", *failure.remedies
            )
            machine = survey(header.graph, replace(settings, gpus=GpuSettings(devices=())))
        yield found, runner


@contextmanager
def _load_whole(header: Header, found: Fit, settings: Settings) -> Iterator[Runner]:
    plan, in_place = found.plan, found.from_file(found.plan)
    if not settings.mmap:  # copies of those tensors make another graph
        header = header.holding(in_place)
        placement = Placement(header.graph, plan.placement.host, plan.placement.offload)
        plan = Planner(header.graph, placement, plan.work).plan()
    with load(header, plan, settings, in_place) as runner:
        yield runner


def _losses(found: Fit, gpus: GpuSettings) -> Iterator[str]:
    machine, placement, layers = found.machine, found.plan.placement, found.plan.graph.head_segment
    wanted = machine.offload
    if gpus.moe_cache_mib and not found.plan.cached_layers:
        yield f"an expert cache of {gpus.moe_cache_mib} MiB can have no effect: {_why_uncached(found.plan)}"
    if found.plan.work.batches:
        if machine.gpus and placement.offload != wanted:
            yield "a GPU has no room for some of its work, even one layer at a time, so the CPU does that"
        return
    if wanted.gpus and placement.backends == [placement.host]:
        free = " and ".join(
            f"{each.free >> 20:,} MiB free on {gpu.name}" for gpu, each in machine.gpus.items()
        )
        yield f"running on the CPU, because no layer fits in the {free}"
    else:
        left_out = []
        if placement.gpu_layers < layers:
            left_out.append(f"only {placement.gpu_layers} of {layers} layers fit on the GPU")
        if placement.host_expert_blocks > wanted.host_experts:
            left_out.append(f"the experts of the first {placement.host_expert_blocks} blocks stay on the CPU")
        if left_out and gpus.gpu_layers and machine.fit_layers and wanted.gpus:
            yield f"-ngl {gpus.gpu_layers}: {', and '.join(left_out)}"
        if (
            gpus.moe_cache_mib
            and found.plan.cached_layers
            and placement.gpu_layers < min(wanted.layers, layers)
        ):
            yield (
                f"only {placement.gpu_layers} of {layers} layers fit on the GPU beside the expert cache; "
                "a smaller cache is likely to be faster"
            )
        if (gpu := wanted.streaming) and not placement.offload.streaming:
            yield f"{gpu.name} has no room to stream large batches, so the CPU runs its own layers"
    if placement.host is machine.mapped_host:
        how = "from the file" if machine.pageable else "in the file's layout"
        yield f"RAM has no room for a copy of the weights, so they run {how}, more slowly"


def _why_uncached(plan: Plan) -> str:
    if not plan.work.may_cache_experts:
        return "only generation uses one"
    if not (layers := cacheable_layers(plan.graph, plan.placement)):
        return "no block on a GPU has its experts on the CPU"
    return (
        f"one expert for each block takes {math.ceil(cache_sizes(with_slots(layers, 1)).total() / 2**20)} MiB"
    )


def _cpu_may_take_over(found: Fit, gpus: GpuSettings) -> bool:
    on_gpu = any(backend in found.machine.gpus for backend in found.backends)
    return on_gpu and not gpus.named and (found.machine.fit_layers or gpus.gpu_layers == 0)


def _free_vram(machine: Machine) -> int:
    return sum(budget.free for budget in machine.gpus.values())
