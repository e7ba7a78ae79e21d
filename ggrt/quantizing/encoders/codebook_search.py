"""The search for a block's unit and steps, one for all the types that have a codebook.

1. Each group is rounded at a few trial steps. With its entries held still, the error is a parabola in the
   step, so many units can be priced without rounding again.
2. Given the unit, each group is rounded at the steps that it can store near a guess, and keeps the best.
"""

from itertools import cycle, product
from typing import NamedTuple

import numpy as np

from ggrt.cpu.vector import F32, I32, Variable, Vec
from ggrt.formats.blocks import TensorType
from ggrt.formats.codebooks import codebook
from ggrt.quantizing.encoders import formats
from ggrt.quantizing.encoders.lanes import (
    Best,
    Lanes,
    Records,
    Vectors,
    as_integers,
    inverse,
    magnitude,
    nearest_whole,
)
from ggrt.quantizing.encoders.octets import OCTET, Octets

_STEP_TRIALS = np.geomspace(0.8, 1.25, 4).tolist()  # times the guess at a group's step
_UNIT_TRIALS = np.geomspace(0.75, 1.25, 24).tolist()  # times the unit that just reaches the largest step


class _Step(NamedTuple):
    """A group's step, and the error that it gives. For a whole block, their unit."""

    error: Vec
    size: Vec
    shift: Vec


class _Fit(NamedTuple):
    """A group's error with fixed entries, which is `error + curvature * (s - step)²` at the step s."""

    error: Vec
    step: Vec
    curvature: Vec

    def at(self, step: Vec) -> Vec:
        return (self.curvature * (step - self.step)).fma(step - self.step, self.error)


class CodebookSearch:
    """Fills a block's slots in each lane. `matters` says how much the error of each of `weights` counts."""

    def __init__(self, lanes: Lanes, tensor_type: TensorType, slots: Vectors) -> None:
        self._lanes, self._emitter, self._slots = lanes, lanes.emitter, slots
        self._format, self._octets = formats.CODEBOOK_FORMATS[tensor_type], Octets(lanes, tensor_type)
        self._groups = tensor_type.block_size // self._format.group_size
        self._typical_level = float(np.sqrt(np.square(codebook(tensor_type), dtype=float).mean()))
        self._top_level = float(codebook(tensor_type).max())
        shifts_group = self._format.shift_size == self._format.group_size
        self._shifts = (formats.IQ1_SHIFT, -formats.IQ1_SHIFT) if shifts_group else (0.0,)

    def choose_units(self, weights: Vectors, matters: Vectors) -> None:
        """Choose the unit of a block. Its groups may be in any order."""
        lanes, size = self._lanes, self._format.group_size
        trials = list(zip(_STEP_TRIALS, cycle(self._shifts)))
        fits, largest, energy = Records(lanes, _Fit, self._groups * len(trials)), lanes.zero(), lanes.zero()
        with self._emitter.loop(0, self._groups) as group:
            own = weights.starting(group * size), matters.starting(group * size)
            (guess, spread), best = self._survey(*own), Best(lanes, _Fit)
            with self._emitter.loop(0, len(trials)) as trial:
                stretch, shift = lanes.row(trials, trial)
                fit = self._try(*own, spread, guess * stretch, guess.like(shift))
                fits[group * len(trials) + trial] = fit
                best.offer(fit)
            largest.value, energy.value = largest.value.max(best.value.step), energy.value + spread

        zero, chosen = self._emitter.full(0), Best(lanes, _Step)
        chosen.offer(_Step(energy.value, zero, zero))  # no level is zero, so only this unit can store zeros
        reaching = largest.value / (self._format.scale * (2 * self._format.multiples[-1] + 1))
        with lanes.each([[each] for each in _UNIT_TRIALS]) as (stretch,):
            unit = lanes.nonzero_half(reaching * stretch)
            chosen.offer(_Step(self._price(fits, unit), unit, zero))
        self._unit = chosen.value.size
        self._slots[formats.STEP_UNIT] = lanes.isa.narrow_half(self._unit).to(I32)

    def choose_grid(self, weights: Vectors, matters: Vectors, group: Vec) -> None:
        """Choose among the multiples of the unit for the block's `group`, which begins at `weights`."""
        unit, multiples, (guess, spread) = self._unit, self._format.multiples, self._survey(weights, matters)
        count, best = len(multiples) // 2, Best(self._lanes, _Step)
        middle = self._multiple(guess, inverse(unit))
        lowest = nearest_whole(middle - (count - 1) / 2, range(len(multiples) - count + 1))
        with self._lanes.each(list(product(range(count), self._shifts))) as (above, shift):
            step = self._step(lowest + above, unit)
            fit = self._try(weights, matters, spread, step, step.like(shift))
            best.offer(_Step(fit.at(step), step, step.like(shift)))
        self._chosen = best.value
        multiple = nearest_whole(self._multiple(self._chosen.size, inverse(unit)), multiples)
        self._slots[group + formats.STEP_MULTIPLES[0]] = as_integers(multiple)

    def round(self, weights: Vectors, matters: Vectors, position: Vec, decoded: Vectors) -> None:
        """Round an octet of the last group. It begins at `weights`, and at `position` in the block."""
        octets, number = self._octets, position // OCTET
        octets.round(weights, matters, inverse(self._chosen.size), self._chosen.shift)
        self._slots[number + formats.SIGNS[0]] = octets.signs.value
        for run in range(octets.runs):
            self._slots[number * octets.runs + formats.INDICES[run]] = octets.indices[run]
        with self._emitter.loop(0, OCTET) as i:
            decoded[i] = octets.levels[i] * self._chosen.size

    def _price(self, fits: Records[_Fit], unit: Vec) -> Vec:
        """Return the block's error if each group takes the fit that suffers least from `unit`."""
        total, per_unit, count = self._lanes.zero(), inverse(unit), len(_STEP_TRIALS)
        with self._emitter.loop(0, self._groups) as group:
            least = Variable(self._emitter.full(float("inf")))
            with self._emitter.loop(group * count, (group + 1) * count) as number:
                fit = fits[number]
                multiple = nearest_whole(self._multiple(fit.step, per_unit), self._format.multiples)
                least.value = least.value.min(fit.at(self._step(multiple, unit)))
            total.value += least.value
        return total.value

    def _multiple(self, step: Vec, per_unit: Vec) -> Vec:
        return (step * per_unit).fma(0.5 / self._format.scale, -0.5)

    def _step(self, multiple: Vec, unit: Vec) -> Vec:
        return multiple.fma(2, 1) * unit * self._format.scale

    def _survey(self, weights: Vectors, matters: Vectors) -> tuple[Vec, Vec]:
        """Return a guess at a group's step, and the error of rounding it all to zero."""
        mass, spread, peak = (self._lanes.zero() for _ in range(3))
        with self._emitter.loop(0, self._format.group_size) as i:
            mass.value += matters[i]
            spread.value = (weights[i] * matters[i]).fma(weights[i], spread.value)
            peak.value = peak.value.max(magnitude(weights[i]))
        mean = spread.value * inverse(mass.value)
        guess = mean.call(f"llvm.sqrt.{mean.suffix}", F32) / self._typical_level
        if not self._format.shift_size:  # with more levels than IQ1 has, it pays to reach for the peak
            guess = (guess + peak.value / self._top_level) * 0.5
        return guess, spread.value

    def _try(self, weights: Vectors, matters: Vectors, spread: Vec, step: Vec, shift: Vec) -> _Fit:
        """Round a group at one step, and fit a step to its levels by least squares."""
        overlap, curvature, per_step = self._lanes.zero(), self._lanes.zero(), inverse(step)
        with self._emitter.loop(0, self._format.group_size, OCTET) as first:
            self._octets.round(weights.starting(first), matters.starting(first), per_step, shift)
            with self._emitter.loop(0, OCTET) as i:
                counted = self._octets.levels[i] * matters[first + i]
                overlap.value = counted.fma(weights[first + i], overlap.value)
                curvature.value = counted.fma(self._octets.levels[i], curvature.value)
        fitted = overlap.value * inverse(curvature.value)
        return _Fit(spread - fitted * overlap.value, fitted, curvature.value)
