"""One run of the quantizer: from a model to any number of quants, which share its calibration."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from ggrt.errors import DeviceError, InputError
from ggrt.jobs.resuming import Progress, ignore
from ggrt.quantizing import sharding
from ggrt.quantizing.calibration import Calibration
from ggrt.quantizing.choosing import refuse_guessing, refuse_requantizing, types_of_mix
from ggrt.quantizing.editing import read_edited
from ggrt.quantizing.importance import UNIFORM, Importance
from ggrt.quantizing.judging import Loss, hold_out, judge, loss_of
from ggrt.quantizing.matrices import matrices_of
from ggrt.quantizing.measurements import Measurements
from ggrt.quantizing.measuring import measure, read_finished
from ggrt.quantizing.mixes import Mix
from ggrt.quantizing.outputs import Outputs
from ggrt.quantizing.recipe import Change, Recipe
from ggrt.quantizing.request import Destination, Goal, QuantizeRequest, Target
from ggrt.quantizing.samples import Chunks, Measured, as_used
from ggrt.quantizing.slabs import Quant
from ggrt.quantizing.targets import Allowance, candidates_of
from ggrt.quantizing.trials import Candidates, Trials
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
    loss: Loss | None  # of a target


def quantize(
    path: Path, destination: Destination, goals: Sequence[Goal], request: QuantizeRequest, listener: Listener
) -> list[Made]:
    """Write a quant for each goal. What can be refused is refused before the work, which may take hours."""
    goals = list(dict.fromkeys(goals))
    targets = [goal for goal in goals if isinstance(goal, Target)]
    model = read_edited(path, dict(request.keys))
    if not targets and request.imatrix and request.has_text:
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
        planner = _Planner(model, request, listener, judges=bool(targets))
        recipes: dict[Goal, Recipe] = {
            goal: planner.named(goal) for goal in goals if not isinstance(goal, Target)
        }
        losses: dict[Goal, Loss] = {}
        if allowances := {target: planner.allowance(target) for target in targets}:
            if not request.dry_run:
                sizes = [each.size for each in recipes.values()] + [
                    each.file_size for each in allowances.values()
                ]
                outputs.check_room(sum(sizes))
            for target, spent in zip(targets, planner.spend(list(allowances.values())), strict=True):
                recipes[target], losses[target] = spent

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
    paths = {goal: outputs.paths(goal, len(recipes[goal].layouts)) for goal in goals}
    if not request.dry_run:
        losses |= planner.judge({target: paths[target][0] for target in targets})
    return [Made(paths[goal], recipes[goal], losses.get(goal)) for goal in goals]


class _Planner:
    """Makes the recipes of one run."""

    def __init__(self, model: Header, request: QuantizeRequest, listener: Listener, judges: bool) -> None:
        self._model, self._request, self._listener, self._judges = model, request, listener, judges
        self._matrices = matrices_of(model)
        importance = Importance.read(request.imatrix, model, self._matrices) if request.imatrix else UNIFORM
        self._pinned = request.overrides.pinned(self._matrices)
        if not request.allow_requantize:
            refuse_requantizing(self._pinned)
        unchanged = {matrix: matrix.type for matrix in self._matrices}
        planned = (
            Calibration.of(model, self._matrices, request, measured=judges) if request.has_text else None
        )
        self._copy = Recipe(
            model.file, unchanged, None, importance, planned, dict(request.keys), request.split
        )

    @cached_property
    def calibration(self) -> Calibration | None:
        """The calibration less any text that is held out. Sampling takes minutes, so ask after refusals."""
        whole = self._sampled
        if not (whole and self._judges):
            return whole
        return replace(whole, chunks=[*hold_out(self._text)[0], *whole.chunks[len(self._text) :]])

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

    def spend(self, allowances: Sequence[Allowance]) -> list[tuple[Recipe, Loss]]:
        """Measure the model once, and return each allowance's recipe with the loss to expect."""
        with closing(Workers(self._request.threads)) as workers:
            found = self._measurements(workers)
            logging.getLogger("ggrt").info("trying types on each matrix")
            copy, on_bytes = self._copy, self._listener.on_bytes
            trials = Trials(self._model.path, found, copy.importance, workers, on_bytes, copy.calibration)
            spent = [allowance.spend(trials) for allowance in allowances]
        pooling = self._used.pooling_of(found.subject.chunks, found.subject.scored_tokens)
        return [(recipe, loss_of(pooling, divergence)) for recipe, divergence in spent]

    def judge(self, paths: Mapping[Goal, Path]) -> dict[Goal, Loss]:
        """Measure the loss of the quants that can be read back, if some of the text was held out."""
        files = {goal: path for goal, path in paths.items() if path.is_file()}
        if not (files and self._sampled and (held_out := hold_out(self._text)[1])):
            return {}
        try:
            quants = [Header.read(path, any_kind=True) for path in files.values()]
            return dict(zip(files, judge(self._used, quants, held_out, self._sampled.settings), strict=True))
        except DeviceError as error:  # the quants are written, and no worse for this
            logging.getLogger("ggrt").warning("the loss is only predicted: %s", error.cause)
            return {}

    @cached_property
    def _sampled(self) -> Calibration | None:
        planned = self._copy.calibration
        return planned and planned.sampled(partial(self._listener.on_chunks, "sampling"))

    @cached_property
    def _text(self) -> Chunks:
        """The chunks to measure and judge by: the user's own, or without any the model's samples."""
        given = self._copy.calibration
        calibration = given if given and given.chunks else self._sampled
        return calibration.chunks if calibration else []

    @cached_property
    def _used(self) -> Measured:
        return as_used(self._model)

    @cached_property
    def _candidates(self) -> Candidates:
        request, graph = self._request, self._used.model.graph
        return candidates_of(
            graph, self._matrices, self._pinned, request.head_bits, requantize=request.allow_requantize
        )

    def _measurements(self, workers: Workers) -> Measurements:
        request, text = self._request, self._text
        if not text:
            assert request.measurements
            return read_finished(self._model, self._matrices, request.measurements)
        ways = [(self._used, self._used.enough(hold_out(text)[0]))]
        # Versions 1 and 2 of the measurements held nothing out, took more, and always scored the logits.
        if self._model.writes_text and (given := self._copy.calibration) and given.earlier_chunks:
            ways.append((Measured(self._model, None), given.earlier_chunks))
        return measure(
            *(ways, self._matrices, request.measurements, workers),
            memory=request.memory,
            on_progress=partial(self._listener.on_chunks, "measuring"),
        )
