"""One run of the quantizer: from a model to any number of quants, which share its calibration."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from ggrt.errors import InputError
from ggrt.jobs.resuming import Progress, ignore
from ggrt.quantizing import sharding
from ggrt.quantizing.calibration import Calibration
from ggrt.quantizing.choosing import refuse_guessing, refuse_requantizing, types_of_mix
from ggrt.quantizing.editing import read_edited
from ggrt.quantizing.importance import UNIFORM, Importance
from ggrt.quantizing.matrices import matrices_of
from ggrt.quantizing.measurements import Measurements
from ggrt.quantizing.measuring import measure, read_finished, samples_of
from ggrt.quantizing.mixes import Mix
from ggrt.quantizing.outputs import Outputs
from ggrt.quantizing.recipe import Change, Recipe
from ggrt.quantizing.request import Destination, Goal, QuantizeRequest, Target
from ggrt.quantizing.slabs import Quant
from ggrt.quantizing.targets import Allowance, Candidates, candidates_of
from ggrt.quantizing.workers import Workers
from ggrt.quantizing.writing import write_quants
from ggrt.runtime.header import Header


@dataclass(frozen=True)
class Listener:
    """What a run tells as it goes."""

    on_bytes: Callable[[int, int], None] = ignore  # done, and their total
    on_chunks: Callable[[str, Progress], None] = ignore  # in a stage, such as "measuring"
    on_recipes: Callable[[Sequence[Recipe]], None] = ignore  # once all types are chosen
    on_tensor: Callable[[Recipe, Change, float], None] = ignore


class Made(NamedTuple):
    """A quant that was written, or in a dry run would be."""

    paths: list[Path]  # of its shards
    recipe: Recipe
    divergence: float | None  # that is expected of a target


def quantize(
    path: Path, destination: Destination, goals: Sequence[Goal], request: QuantizeRequest, listener: Listener
) -> list[Made]:
    """Write a quant for each goal. What can be refused is refused before the work, which may take hours."""
    goals = list(dict.fromkeys(goals))
    targets = [goal for goal in goals if isinstance(goal, Target)]
    model = read_edited(path, dict(request.keys))
    if targets:
        _refuse_unmeasurable(model)
    elif request.imatrix and request.has_text:
        raise InputError(
            "a calibration text tells all that an imatrix does, and more", "give only one of them"
        )
    inputs = [*model.file.paths, *request.corpus.paths, *filter(None, [request.imatrix])]
    outputs = Outputs(destination, model.file, goals, request.split, inputs)
    for (whole,) in (outputs.paths(goal, 1) for goal in goals):
        if request.measurements and os.path.realpath(request.measurements) == os.path.realpath(whole):
            raise InputError(
                f"{whole} cannot hold both the model and its measurements", "name another output"
            )

    with nullcontext() if request.dry_run else outputs:
        planner = _Planner(model, request, listener, calibrates=not targets)
        recipes: dict[Goal, Recipe] = {
            goal: planner.named(goal) for goal in goals if not isinstance(goal, Target)
        }
        divergences: dict[Goal, float] = {}
        if allowances := {target: planner.allowance(target) for target in targets}:
            if not request.dry_run:
                sizes = [each.size for each in recipes.values()] + [
                    each.file_size for each in allowances.values()
                ]
                outputs.check_room(sum(sizes))
            for target, spent in zip(targets, planner.spend(list(allowances.values())), strict=True):
                recipes[target], divergences[target] = spent

        if not request.dry_run:
            recipes = {goal: replace(each, calibration=planner.calibration) for goal, each in recipes.items()}
        listener.on_recipes([recipes[goal] for goal in goals])
        if not request.dry_run:
            write_quants(
                [Quant(recipes[goal], outputs.claim(goal, len(recipes[goal].layouts))) for goal in goals],
                request.threads,
                progress=listener.on_bytes,
                on_tensor=listener.on_tensor,
                on_time=partial(listener.on_chunks, "quantizing"),
            )
    return [
        Made(outputs.paths(goal, len(recipes[goal].layouts)), recipes[goal], divergences.get(goal))
        for goal in goals
    ]


class _Planner:
    """Makes the recipes of one run."""

    def __init__(self, model: Header, request: QuantizeRequest, listener: Listener, calibrates: bool) -> None:
        self._model, self._request, self._listener = model, request, listener
        self._matrices = matrices_of(model)
        importance = Importance.read(request.imatrix, model, self._matrices) if request.imatrix else UNIFORM
        self._pinned = request.overrides.pinned(self._matrices)
        if not request.allow_requantize:
            refuse_requantizing(self._pinned)
        unchanged = {matrix: matrix.type for matrix in self._matrices}
        planned = Calibration.of(model, self._matrices, request) if request.has_text and calibrates else None
        self._copy = Recipe(
            model.file, unchanged, None, importance, planned, dict(request.keys), request.split
        )

    @cached_property
    def calibration(self) -> Calibration | None:
        """The calibration with all of its text. Sampling takes minutes, so ask after all refusals."""
        planned = self._copy.calibration
        return planned and planned.sampled(partial(self._listener.on_chunks, "sampling"))

    def named(self, mix: Mix | None) -> Recipe:
        if mix is None:
            return self._copy
        request, free = self._request, [matrix for matrix in self._matrices if matrix not in self._pinned]
        calibrated = request.imatrix is not None or request.has_text
        types = types_of_mix(mix, self._model.hyperparameters, free, calibrated=calibrated, pure=request.pure)
        if not request.allow_requantize:
            refuse_requantizing(types)
        if not calibrated:
            refuse_guessing(mix, self._pinned | types, dry_run=request.dry_run)
        return replace(self._copy, types=self._pinned | types, file_type=mix.file_type)

    def allowance(self, target: Target) -> Allowance:
        copy = self._copy
        if target.size is not None:
            target = Target(
                size=target.size - sharding.overhead(copy.source, copy.split, copy.layout.alignment)
            )
        return Allowance(target, copy, self._candidates)

    def spend(self, allowances: Sequence[Allowance]) -> list[tuple[Recipe, float]]:
        """Measure the model once, and return each allowance's recipe with the KL divergence to expect."""
        with closing(Workers(self._request.threads)) as workers:
            found = self._measurements(workers)
            logging.getLogger("ggrt").info("trying each type on each matrix")
            return [allowance.spend(found, workers, self._listener.on_bytes) for allowance in allowances]

    @cached_property
    def _candidates(self) -> Candidates:
        request = self._request
        return candidates_of(
            self._matrices, self._pinned, request.head_bits, requantize=request.allow_requantize
        )

    def _measurements(self, workers: Workers) -> Measurements:
        model, request = self._model, self._request
        if not request.corpus.names:
            assert request.measurements
            return read_finished(model, self._matrices, request.measurements)
        context = request.context or model.hyperparameters.trained_context
        samples = samples_of(
            model, request.corpus, context, request.chunks, parse_special=request.parse_special
        )
        return measure(
            *(model, self._matrices, samples, request.measurements, workers),
            memory=request.memory,
            on_progress=partial(self._listener.on_chunks, "measuring"),
        )


def _refuse_unmeasurable(model: Header) -> None:
    if not model.writes_text:
        raise InputError(
            f"{model.path} is a model for `ggrt embed`, and has no logits to measure a mix by",
            "name a type, such as Q8_0",
        )
    if model.graph.states:
        raise InputError(
            f"{model.path} has recurrent layers, and ggrt cannot yet measure a mix through them",
            "name a type, such as Q4_K_M",
        )
