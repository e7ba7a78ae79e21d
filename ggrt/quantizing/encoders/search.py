"""The search for a block's steps and bases, one for all formats.

1. Each group is rounded on many trial grids. With the codes held still, the error is a parabola in the step
   and the base, so four numbers, a Fit, say all that there is to know of a trial.
2. Fits price any step and base without another look at the weights. So many units can be tried for the
   block, and for each, every group picks the fit that suffers least from having its step and base rounded.
"""

from collections.abc import Callable
from typing import NamedTuple

from ggrt.cpu.vector import Variable, Vec
from ggrt.quantizing.encoders.formats import Format
from ggrt.quantizing.encoders.lanes import Best, Lanes, Records, Vectors, farther, inverse, nearest_whole
from ggrt.quantizing.encoders.levels import near_level
from ggrt.quantizing.encoders.trials import ROUND, grid_trials, unit_trials

_UNROLLED = 4
_FLAT = 1e-6  # codes that vary less than this, squared, say nothing of the step


class Group(NamedTuple):
    """The total importance of a group's weights, and their mean. All sums here are weighted by importance."""

    mass: Vec  # how much all of them matter
    mean: Vec  # 0 in a format without bases


class Fit(NamedTuple):
    """A group's error on one grid, as a parabola in the step s and the base b.

    That is `error + curvature * (s - step)² + mass * (s * mean_level + b - mean)²`.
    """

    error: Vec
    step: Vec
    curvature: Vec
    mean_level: Vec


class Choice(NamedTuple):
    """A step and a base that can be stored. For a whole block, their units."""

    error: Vec
    step: Vec
    base: Vec


class Search:
    """Searches one block in each lane. `matters` says how much the error of each of `weights` counts."""

    def __init__(self, lanes: Lanes, format: Format, groups: int, weights: Vectors, matters: Vectors) -> None:
        self._lanes, self._emitter, self._format, self._group_count = lanes, lanes.emitter, format, groups
        self._weights, self._matters = weights, matters
        self._trials = grid_trials(format)
        self._rounds = len(self._trials.all) // ROUND
        self._centred, self._moments = lanes.vectors(format.group_size), lanes.vectors(format.group_size)
        self._groups, self._fits = Records(lanes, Group, groups), Records(lanes, Fit, groups * self._rounds)

    def fit(self) -> Choice:
        """Fit every group. The result has the step that is farthest from zero, and the lowest base."""
        step, base = self._lanes.zero(), self._lanes.zero()
        with self._emitter.loop(0, self._group_count) as index:
            best = self._fit_group(index)
            step.value = farther(step.value, best.step)
            base.value = base.value.min(self._groups[index].mean - best.step * best.mean_level)
        return Choice(self._emitter.full(0), step.value, base.value)

    def choose_units(self, extremes: Choice) -> Choice:
        lanes, multiples = self._lanes, self._format.multiples
        assert multiples
        trials = unit_trials(self._format)
        guess = extremes.step / max(multiples, key=abs), extremes.base / multiples[-1]
        best = Best(lanes, Choice)
        with self._emitter.loop(0, len(trials.all)) as trial:
            step, base = (
                lanes.nonzero_half(first.where(trial < len(trials.wide), so_far) * factor)
                for first, so_far, factor in zip(
                    guess, best.value[1:], lanes.row(trials.all, trial), strict=True
                )
            )
            total, rounders = lanes.zero(), (self.to_multiple(step), self.to_multiple(base))
            with self._emitter.loop(0, self._group_count) as index:
                total.value += self.choose(index, *rounders).error
            best.offer(Choice(total.value, step, base))
        return best.value

    def to_multiple(self, unit: Vec) -> Callable[[Vec], Vec]:
        multiples, per_unit = self._format.multiples, inverse(unit)
        assert multiples
        return lambda values: nearest_whole(values * per_unit, multiples) * unit

    def choose(
        self, index: Vec, round_step: Callable[[Vec], Vec], round_base: Callable[[Vec], Vec]
    ) -> Choice:
        """Choose a group's best fit, once rounded. The base makes up for the rounding of the step."""
        group, best = self._groups[index], Best(self._lanes, Choice)
        with self._emitter.loop(index * self._rounds, (index + 1) * self._rounds) as number:
            fit = self._fits[number]
            step, base = round_step(fit.step), self._emitter.full(0)
            error = _plus_square(fit.error, fit.curvature, step - fit.step)
            if self._format.has_base:
                wanted = group.mean - step * fit.mean_level
                base = round_base(wanted)
                error = _plus_square(error, group.mass, base - wanted)
            best.offer(Choice(error, step, base))
        return best.value

    def _fit_group(self, index: Vec) -> Fit:
        lanes, format, trials = self._lanes, self._format, self._trials
        weights, matters = (
            whole.starting(index * format.group_size) for whole in (self._weights, self._matters)
        )
        group, spanning_step, spanning_level = self._survey(weights, matters)
        self._groups[index] = group
        spread = lanes.zero()
        with self._emitter.loop(0, format.group_size) as i:
            self._centred[i] = centred = weights[i] - group.mean
            self._moments[i] = moment = centred * matters[i]
            spread.value = moment.fma(centred, spread.value)

        best, middle = Best(lanes, Fit), (format.levels[0] + format.levels[-1]) / 2
        with self._emitter.loop(0, self._rounds) as number:
            is_wide = number < len(trials.wide) // ROUND
            per_step = inverse(spanning_step.where(is_wide, best.value.step))
            off_middle = spanning_level.where(is_wide, best.value.mean_level) - middle
            winner = Best(lanes, Fit)
            with self._emitter.loop(number * ROUND, (number + 1) * ROUND) as trial:
                stretch, slide = lanes.row(trials.all, trial)
                shift = off_middle.fma(stretch, slide + middle)
                winner.offer(self._try(group, spread.value, matters, per_step * stretch, shift))
            fit = (
                _without_positive_base(group, winner.value)
                if format.has_base and format.multiples
                else winner.value
            )
            self._fits[index * self._rounds + number] = fit
            best.offer(fit)
        return best.value

    def _survey(self, weights: Vectors, matters: Vectors) -> tuple[Group, Vec, Vec]:
        """Return the group, the step of a grid that just spans it, and where on that grid its mean is."""
        format, zero = self._format, self._emitter.full(0)
        mass, total = self._lanes.zero(), self._lanes.zero()
        lowest, highest = Variable(zero if format.multiples else weights[0]), Variable(weights[0])
        with self._emitter.loop(0, format.group_size) as i:
            mass.value += matters[i]
            total.value = weights[i].fma(matters[i], total.value)
            lowest.value, highest.value = lowest.value.min(weights[i]), highest.value.max(weights[i])
        if not format.has_base:
            return Group(mass.value, zero), farther(lowest.value, highest.value) / format.levels[0], zero
        mean, step = total.value / mass.value, (highest.value - lowest.value) / format.levels[-1]
        return Group(mass.value, mean), step, (mean - lowest.value) * inverse(step)

    def _try(self, group: Group, spread: Vec, matters: Vectors, gain: Vec, shift: Vec) -> Fit:
        """Round `centred * gain + shift` to levels, and fit a line through them by least squares.

        The sums are of what rounding leaves over. Sums of the levels would cancel to nothing in float32.
        """
        format = self._format
        left, left_squared, left_by_weight = (self._lanes.zero() for _ in range(3))
        with self._emitter.loop(0, format.group_size, _UNROLLED) as start:
            for i in (start + offset for offset in range(_UNROLLED)):
                exact = self._centred[i].fma(gain, shift) if format.has_base else self._centred[i] * gain
                rest = exact - near_level(self._lanes, format.levels, exact)
                counted = rest * matters[i]
                left.value += counted
                left_squared.value = counted.fma(rest, left_squared.value)
                left_by_weight.value = rest.fma(self._moments[i], left_by_weight.value)
        noise, drift, mean_level = left_squared.value, left_by_weight.value, self._emitter.full(0)
        if format.has_base:
            mean_rest = left.value / group.mass
            noise, mean_level = noise - mean_rest * left.value, shift - mean_rest
        overlap = gain * spread - drift  # of the weights and the levels
        curvature = (gain * (overlap - drift) + noise).max(0)
        varies, per_curvature = curvature > group.mass * _FLAT, curvature.like(1) / curvature
        error = ((spread * noise - drift * drift) * per_curvature).where(varies, spread)
        return Fit(error, (overlap * per_curvature).where(varies, inverse(gain)), curvature, mean_level)


def _without_positive_base(group: Group, fit: Fit) -> Fit:
    """Refit with no base if a fit wants one added, for formats that can only subtract it."""
    leverage = group.mass * fit.mean_level
    base = (group.mean - fit.step * fit.mean_level).max(0)
    change = base * leverage * inverse(leverage.fma(fit.mean_level, fit.curvature))
    return fit._replace(error=_plus_square(fit.error, fit.curvature, change), step=fit.step + change)


def _plus_square(total: Vec, factor: Vec, difference: Vec) -> Vec:
    return (factor * difference).fma(difference, total)
