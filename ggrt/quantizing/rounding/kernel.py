"""The compiled rounding of one panel. It takes a row in each lane, and goes along them a span at a time."""

from collections.abc import Callable
from typing import NamedTuple

from ggrt.cpu.isa import Isa
from ggrt.cpu.vector import F32, F64, I64, Address, Emitter, Variable, Vec
from ggrt.formats.blocks import TensorType
from ggrt.quantizing.encoders.coders import coder_for, runs_of
from ggrt.quantizing.encoders.formats import ALL_FORMATS
from ggrt.quantizing.encoders.lanes import Lanes, tamed
from ggrt.quantizing.encoders.packing import Packer
from ggrt.quantizing.rounding.factoring import PANEL, SPAN

_TOGETHER = 8  # targets that are moved at once, in registers


class PanelArguments(NamedTuple):
    """A panel's columns are in the factor's order. A type takes each span's by turns, in its own."""

    columns: int
    width: int  # of the panel
    height: int  # the rows, and enough more to fill the lanes
    weights: int  # (rows, columns) of float32
    order: int  # (width,) of int64: each column's place in a row
    shares: int  # (width, width) of float32, in rows of `columns`: between spans
    turns: int  # (width,) of int64: the column of its span that each turn takes
    turn_shares: int  # (width, SPAN) of float32: from each turn to those of its span
    emphasis: int  # (width,) of float32, above 0 and at most 1: what the search counts a turn's miss by
    costs: int  # (width,) of float32: what the sums count it by
    # (width, height) of float32. It comes with what earlier panels add to the targets, and gets the errors.
    errors: int
    data: int  # (rows, bytes)
    sums: int  # (height,) of float64, to which each row's cost is added


def round_panel(isa: Isa, tensor_type: TensorType, sources: str) -> Callable[..., None]:
    """Make the kernel for one type. `sources` only names the code in the cache."""

    @isa.vector_code
    def run(
        emitter: Emitter,
        columns: Vec,
        width: Vec,
        height: Vec,
        weights: Address,
        order: Address,
        shares: Address,
        turns: Address,
        turn_shares: Address,
        emphasis: Address,
        costs: Address,
        errors: Address,
        data: Address,
        sums: Address,
        first: Vec,
        last: Vec,
        scratch: Address,
    ) -> None:
        lanes, size = Lanes(emitter, isa, scratch), tensor_type.block_size
        tables = _Tables(order, shares, columns, turns, turn_shares, emphasis, costs)
        with emitter.loop(first, last, isa.lanes) as top:
            panel = _Panel(lanes, tensor_type, tables)
            # Spare lanes repeat the last row.
            with emitter.loop(0, isa.lanes) as lane:
                panel.read(lane, weights + (top + lane).min(last - 1) * columns * 4, width)
            panel.aim(errors + top * 4, height, width)
            with emitter.loop(0, width, size) as block:
                panel.round_block(block)
                place = (order + block * 8).load(I64) // size
                with emitter.loop(0, (last - top).min(isa.lanes)) as lane:
                    index = (top + lane) * (columns // size) + place
                    panel.packer.write(lane, data + index * tensor_type.block_bytes)
            with emitter.loop(0, width) as column:
                (errors + (column * height + top) * 4).store(panel.errors[column])
            (sums + top * 8).store((sums + top * 8).load(F64, isa.lanes) + panel.cost.value)

    def task(a: PanelArguments, first: int, last: int, part: int, scratch: int) -> None:
        run(*(*a[:], first, last, scratch))

    return task


class _Tables(NamedTuple):
    order: Address
    shares: Address
    columns: Vec
    turns: Address
    turn_shares: Address
    emphasis: Address
    costs: Address


class _Panel:
    def __init__(self, lanes: Lanes, tensor_type: TensorType, tables: _Tables) -> None:
        self._lanes, self._emitter, self._tables = lanes, lanes.emitter, tables
        self._size, (self._group_size, self._run) = tensor_type.block_size, runs_of(tensor_type)
        self.packer = Packer(lanes, ALL_FORMATS[tensor_type].fields)
        self._coder = coder_for(lanes, tensor_type, self.packer.slots, moving=True)
        # Each holds the weights or the targets, until its column's decoded value is taken from it.
        self.errors, self._misses = lanes.vectors(PANEL), lanes.vectors(PANEL)
        # By turns
        self._targets, self._matters = lanes.vectors(self._size), lanes.vectors(self._size)
        self._decoded = lanes.vectors(self._run)
        self.cost = Variable(lanes.emitter.full(0, F64))

    def read(self, lane: Vec, row: Address, width: Vec) -> None:
        with self._emitter.loop(0, width, 8) as start:
            source = row + (self._tables.order + start * 8).load(I64) * 4
            for i in range(8):
                (self.errors.at(start + i) + lane * 4).store((source + i * 4).load(F32))

    def aim(self, owed: Address, height: Vec, width: Vec) -> None:
        with self._emitter.loop(0, width) as column:
            self.errors[column] = weight = tamed(self.errors[column])
            self._misses[column] = weight + (owed + column * height * 4).load(F32, self._lanes.count)

    def round_block(self, block: Vec) -> None:
        if self._size > SPAN:
            self._take_turns(block, self._size)
            self._coder.choose_units(self._targets, self._matters)
        with self._emitter.loop(block, block + self._size, SPAN) as span:
            self._inherit(span)
            self._take_turns(span, SPAN)
            with self._emitter.loop(0, SPAN, self._group_size) as group:
                self._coder.choose_grid(
                    self._targets.starting(group),
                    self._matters.starting(group),
                    self._position(span + group) // self._group_size,
                )
                with self._emitter.loop(group, group + self._group_size, self._run) as turn:
                    self._round_run(span, turn)
        self.packer.pack()

    def _inherit(self, span: Vec) -> None:
        """Move a span's targets by the misses of the panel's earlier spans."""
        tables = self._tables
        with self._emitter.loop(span, span + SPAN, _TOGETHER) as first:
            targets = [Variable(self._misses[first + i]) for i in range(_TOGETHER)]
            with self._emitter.loop(0, span) as source:
                miss, shares = self._misses[source], tables.shares + (source * tables.columns + first) * 4
                for i, target in enumerate(targets):
                    target.value = miss.fma((shares + i * 4).load(F32), target.value)
            for i, target in enumerate(targets):
                self._misses[first + i] = target.value

    def _take_turns(self, first: Vec, count: int) -> None:
        with self._emitter.loop(0, count) as i:
            self._targets[i] = tamed(self._misses[self._column(first + i)])
            self._matters[i] = (self._tables.emphasis + (first + i) * 4).load(F32).splat(self._lanes.count)

    def _round_run(self, span: Vec, first: Vec) -> None:
        targets, tables = self._targets, self._tables
        self._coder.round(
            targets.starting(first),
            self._matters.starting(first),
            self._position(span + first),
            self._decoded,
        )
        with self._emitter.loop(first, first + self._run) as turn:
            decoded, column = self._decoded[turn - first], self._column(span + turn)
            self.errors[column] -= decoded
            self._misses[column] -= decoded
            miss, shares = targets[turn] - decoded, tables.turn_shares + (span + turn) * (4 * SPAN)
            wide = miss.to(F64)
            self.cost.value = (wide * (tables.costs + (span + turn) * 4).load(F32).to(F64)).fma(
                wide, self.cost.value
            )
            # The shares of this run's turns, and of earlier ones, are zero.
            with self._emitter.loop((first + self._run) & -_TOGETHER, SPAN, _TOGETHER) as start:
                for later in (start + i for i in range(_TOGETHER)):
                    targets[later] = miss.fma((shares + later * 4).load(F32), targets[later])

    def _column(self, turn: Vec) -> Vec:
        return (turn & -SPAN) + (self._tables.turns + turn * 8).load(I64)

    def _position(self, turn: Vec) -> Vec:
        """Return where in its block a turn's column is stored."""
        return (self._tables.order + self._column(turn) * 8).load(I64) & self._size - 1
