"""Round eight weights at once, to the nearest point that a codebook and its signs can make.

The answer is exact for any importances, because the whole codebook is scored. That is cheap: half of an entry
has at most 81 forms, and once their errors are in two tables, an entry's error is the sum of two numbers.
Entries with the same first half are taken together, so each costs little more than a load and a minimum.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from ggrt.cpu.vector import F32, I32, I64, Variable, Vec
from ggrt.formats.blocks import TensorType
from ggrt.formats.codebooks import codebook
from ggrt.quantizing.encoders.formats import CODEBOOK_FORMATS, IQ1_SHIFT
from ggrt.quantizing.encoders.lanes import Best, Lanes, Vectors, magnitude

OCTET = 8
_INDEX_SHIFT = 16  # an entry is a word: its index, above the numbers of its levels


class _Match(NamedTuple):
    error: Vec
    entry: Vec  # the bits of an int32, since a `Best` holds floats


class _Cost(NamedTuple):
    """The error of some weights at given levels: with their own signs, and with the cheapest one flipped."""

    plain: Vec
    flipped: Vec

    def joined(self, other: "_Cost") -> "_Cost":
        return _Cost(self.plain + other.plain, (self.flipped + other.plain).min(self.plain + other.flipped))


class Octets:
    """Rounds an octet in each lane. The result stays in `levels`, `indices` and `signs` until the next."""

    def __init__(self, lanes: Lanes, tensor_type: TensorType) -> None:
        self._lanes, self._emitter, self._format = lanes, lanes.emitter, CODEBOOK_FORMATS[tensor_type]
        grid = codebook(tensor_type)
        self._values: list[int] = np.unique(grid).tolist()
        self._length, self.runs = grid.shape[1], OCTET // grid.shape[1]
        self._numbers = np.searchsorted(self._values, grid)
        self._forms = len(self._values) ** (self._length // 2)
        self._targets, self._flips = lanes.vectors(OCTET), lanes.vectors(OCTET)
        self._quarter = lanes.vectors(2 * len(self._values) ** (self._length // 4))
        self._halves = lanes.vectors(4 * self._forms)  # (half, plain or flipped, form)
        self._matches, self._spilled = lanes.vectors(4 * self.runs), lanes.vectors(1, I32)
        self.levels, self.indices = lanes.vectors(OCTET), lanes.vectors(self.runs, I32)
        self.signs = Variable(lanes.emitter.full(0, I32))

    def round(self, weights: Vectors, matters: Vectors, per_step: Vec, shift: Vec) -> None:
        """Round `weights * per_step`. Only a format that shifts a whole group at a time reads `shift`."""
        if self._format.shift_size:
            self._round_shifted(weights, matters, per_step, shift)
        else:
            self._round_signed(weights, matters, per_step)

    def _round_shifted(self, weights: Vectors, matters: Vectors, per_step: Vec, given: Vec) -> None:
        is_free = self._format.shift_size == OCTET
        best, chosen = Best(self._lanes, _Match), Variable(given)
        with self._lanes.each([[1], [-1]] if is_free else [[1]]) as (side,):
            shift = (given.like(IQ1_SHIFT) if is_free else given) * side
            with self._emitter.loop(0, OCTET) as i:
                self._targets[i] = weights[i] * per_step - shift
            self._tabulate(0, matters)
            match = self._scan(flipped=False)
            chosen.value = shift.where(match.error < best.value.error, chosen.value)
            best.offer(match)
        self._unpack(0, best.value.entry)
        with self._emitter.loop(0, OCTET) as i:
            self.levels[i] += chosen.value
        self.signs.value = chosen.value.view(I32) >> 31

    def _round_signed(self, weights: Vectors, matters: Vectors, per_step: Vec) -> None:
        signs, parity = (Variable(self._emitter.full(0, I32)) for _ in range(2))
        with self._emitter.loop(0, OCTET) as i:
            self._targets[i] = magnitude(weights[i] * per_step)
            negative = weights[i].view(I32) >> 31
            signs.value, parity.value = signs.value | negative << i.to(I32), parity.value ^ negative
        is_odd = parity.value > 0
        if self._format.even_signs:
            # With the wrong sign, (t - level)² grows by 4 * t * level. If the count is even, none is wrong.
            with self._emitter.loop(0, OCTET) as i:
                self._flips[i] = (self._targets[i] * matters[i] * 4).where(is_odd, 0)
        for run, entry in enumerate(self._match_runs(matters)):
            self._unpack(run, entry)
        if self._format.even_signs:
            signs.value ^= self._cheapest_flip().where(is_odd, 0)
        with self._emitter.loop(0, OCTET) as i:
            self.levels[i] = (self.levels[i].view(I32) | signs.value >> i.to(I32) << 31).view(F32)
        self.signs.value = signs.value

    def _match_runs(self, matters: Vectors) -> list[Vec]:
        """Return each run's entry. With even signs, exactly one of the runs takes the flip."""
        kinds = [False] if not self._format.even_signs else [True] if self.runs == 1 else [False, True]
        with self._emitter.loop(0, self.runs) as run:
            self._tabulate(run * self._length, matters)
            for number, flipped in enumerate(kinds):
                at = run * 4 + 2 * number
                self._matches[at], self._matches[at + 1] = self._scan(flipped=flipped)
        if len(kinds) == 1:
            return [self._matches[4 * run + 1] for run in range(self.runs)]
        first, first_flipped, second, second_flipped = (
            _Match(self._matches[at], self._matches[at + 1]) for at in range(0, 8, 2)
        )
        in_first = first_flipped.error + second.error < first.error + second_flipped.error
        return [
            first_flipped.entry.where(in_first, first.entry),
            second.entry.where(in_first, second_flipped.entry),
        ]

    def _cheapest_flip(self) -> Vec:
        """Return the bit of the sign that costs least to get wrong."""
        best = Best(self._lanes, _Match)
        with self._emitter.loop(0, OCTET) as i:
            bit = self._emitter.full(1, I32) << i.to(I32)
            best.offer(_Match(self._flips[i] * self.levels[i], bit.view(F32)))
        return best.value.entry.view(I32)

    def _tabulate(self, first_weight: Vec | int, matters: Vectors) -> None:
        """Work out the cost of every form of each half of a run, from those of its two quarters."""
        size = self._length // 4

        def costs_at(i: Vec) -> list[_Cost]:
            errors = [
                (self._targets[i] - value) * (self._targets[i] - value) * matters[i] for value in self._values
            ]
            return [
                _Cost(error, self._flips[i].fma(value, error))
                for error, value in zip(errors, self._values, strict=True)
            ]

        def quarter(start: Vec) -> list[_Cost]:
            return [
                reduce(_Cost.joined, form) for form in product(*(costs_at(start + i) for i in range(size)))
            ]

        with self._emitter.loop(0, 2) as half:
            firsts = quarter(half * (2 * size) + first_weight)
            for number, cost in enumerate(firsts):
                self._store(self._quarter, number, len(firsts), cost)
            seconds = quarter(half * (2 * size) + first_weight + size)
            with self._emitter.loop(0, len(firsts)) as form:
                first = _Cost(self._quarter[form], self._quarter[form + len(firsts)])
                table = self._halves.starting(half * (2 * self._forms) + form * len(seconds))
                for number, second in enumerate(seconds):
                    self._store(table, number, self._forms, first.joined(second))

    def _store(self, table: Vectors, number: int, count: int, cost: _Cost) -> None:
        table[number] = cost.plain
        if self._format.even_signs:
            table[count + number] = cost.flipped

    def _scan(self, *, flipped: bool) -> _Match:
        """Find the entry with the least error in the tables of halves."""
        width = 8 if len(self._numbers) >= 8 * self._forms else 4
        rows, entries = self._rows(width, flipped)
        vector_bytes, start = 4 * self._lanes.count, self._halves.at(0)
        table = self._emitter.table([number * vector_bytes for row in rows for number in row])
        best = Best(self._lanes, _Match)
        with self._emitter.loop(0, len(rows)) as row:
            first, *seconds = (
                (start + (table + (row * (width + 1) + i) * 4).load(I32).to(I64)).load(I32, self._lanes.count)
                for i in range(width + 1)
            )
            # Errors are not negative, so their bits are in order, and the lowest few can say whose they are.
            least = reduce(Vec.min, (second & -width | place for place, second in enumerate(seconds)))
            place = least & width - 1 | (row * width).to(I32)
            best.offer(_Match(first.view(F32) + (least & -width).view(F32), place.view(F32)))
        return best.value._replace(entry=self._gather(entries, best.value.entry.view(I32)).view(F32))

    def _rows(self, width: int, flipped: bool) -> tuple[list[list[int]], list[int]]:
        """Arrange the codebook in rows: a first half and `width` second halves, as places in their tables.

        Also list the entry at each place of each row.
        """
        forms, size = self._forms, self._length // 2
        halves = self._numbers.reshape(-1, 2, size) @ len(self._values) ** np.arange(size)[::-1]
        words = (self._numbers << np.arange(self._length) * (_INDEX_SHIFT // self._length)).sum(axis=1)
        following = defaultdict(list)
        for index, ((first, second), word) in enumerate(zip(halves.tolist(), words.tolist(), strict=True)):
            # The tables are: first half, the same flipped, second half, the same flipped.
            for left, right in [(0, 3), (1, 2)] if flipped else [(0, 2)]:
                following[left * forms + first].append((right * forms + second, index << _INDEX_SHIFT | word))
        rows: list[list[int]] = []
        entries: list[int] = []
        for first, found in following.items():
            for start in range(0, len(found), width):
                # A short row is filled by repeating it.
                places, row_entries = zip(*(found[start : start + width] * width)[:width], strict=True)
                rows.append([first, *places])
                entries += row_entries
        return rows, entries

    def _gather(self, words: Sequence[int], places: Vec) -> Vec:
        table, spilled = self._emitter.table(words), self._spilled.at(0)
        spilled.store(places)
        with self._emitter.loop(0, self._lanes.count) as lane:
            (spilled + lane * 4).store((table + (spilled + lane * 4).load(I32).to(I64) * 4).load(I32))
        return self._spilled[0]

    def _unpack(self, run: int, entry: Vec) -> None:
        bits, word = _INDEX_SHIFT // self._length, entry.view(I32)
        self.indices[run] = word >> _INDEX_SHIFT
        with self._emitter.loop(0, self._length) as i:
            number = word >> (i * bits).to(I32) & (1 << bits) - 1
            found = self._lanes.isa.look_up(self._emitter, np.resize(self._values, 16).tolist(), number)
            self.levels[i + run * self._length] = (found << 24).shift_right_signed(24).to(F32)
