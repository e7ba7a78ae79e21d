"""Explicit SIMD for Numba: Python that runs at compile time and writes LLVM vector instructions.

In a `vector_code` function, Python's own loops and conditions unroll and specialise the code, while
`Emitter.loop` and `Emitter.when` are the ones that exist at run time.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, Protocol, TypeAlias

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Type: TypeAlias = Any  # an llvmlite scalar type
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER = ir.PointerType()
CACHE_LINE = 64
_STREAM_AHEAD = 2048  # bytes
# Numba generates code of its own, which goes unused, and aborts on an instruction that it does not know
# the processor to have. With this prefix such an intrinsic passes for a function, until we compile it.
DEFERRED = "deferred."

Operand: TypeAlias = "Vec | int | float"


def bit_width(element: Type) -> int:
    return int(element.width) if isinstance(element, ir.IntType) else {F16: 16, F32: 32, F64: 64}[element]


def _shaped(element: Type, lanes: int | None) -> Any:
    return element if lanes is None else ir.VectorType(element, lanes)


def _arithmetic(on_integers: str, on_floats: str = "") -> Callable[["Vec", Operand], "Vec"]:
    def apply(left: "Vec", right: Operand) -> "Vec":
        instruction = getattr(left.builder, on_floats if left.is_float else on_integers)
        return Vec(left.builder, instruction(left.ir, left.like(right).ir))

    return apply


def _comparison(relation: str) -> Callable[["Vec", Operand], "Vec"]:
    def compare(left: "Vec", right: Operand) -> "Vec":
        instruction = left.builder.fcmp_ordered if left.is_float else left.builder.icmp_signed
        return Vec(left.builder, instruction(relation, left.ir, left.like(right).ir))

    return compare


class Vec:
    """A vector in a register, or a scalar, whose `lanes` is None. Integers are signed, except to `>>`."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder = builder
        self.ir = value
        is_vector = isinstance(value.type, ir.VectorType)
        self.lanes: int | None = value.type.count if is_vector else None
        self.element: Type = value.type.element if is_vector else value.type
        self.is_float = not isinstance(self.element, ir.IntType)

    __add__, __sub__, __mul__ = (
        _arithmetic("add", "fadd"),
        _arithmetic("sub", "fsub"),
        _arithmetic("mul", "fmul"),
    )
    __truediv__, __floordiv__ = _arithmetic("", "fdiv"), _arithmetic("sdiv")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__, shift_right_signed = _arithmetic("shl"), _arithmetic("lshr"), _arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(relation) for relation in ("<", "<=", ">", ">="))
    equals = _comparison("==")

    def like(self, other: Operand) -> "Vec":
        """Broadcast a constant or a scalar to this one's shape."""
        if not isinstance(other, Vec):
            constant = self.element(float(other) if self.is_float else other)
            return Vec(
                self.builder, constant if self.lanes is None else self.ir.type([constant] * self.lanes)
            )
        return other.splat(self.lanes) if self.lanes and other.lanes is None else other

    def splat(self, lanes: int) -> "Vec":
        single = self.builder.insert_element(_shaped(self.element, 1)(ir.Undefined), self.ir, I32(0))
        return Vec(self.builder, single).shuffle([0] * lanes)

    def shuffle(self, indices: Sequence[int], following: "Vec | None" = None) -> "Vec":
        """Pick lanes by their numbers, which go on into `following`."""
        mask = _shaped(I32, len(indices))(list(indices))
        return Vec(self.builder, self.builder.shuffle_vector(self.ir, (following or self).ir, mask))

    def interleave(self, other: "Vec") -> list["Vec"]:
        """Take lanes from this and `other` in turn, and return the two vectors that they fill."""
        lanes = self.lanes or 0
        order = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
        return [self.shuffle(half, other) for half in (order[:lanes], order[lanes:])]

    def lane(self, index: int) -> "Vec":
        return Vec(self.builder, self.builder.extract_element(self.ir, I32(index)))

    def with_lane(self, index: int, scalar: "Vec") -> "Vec":
        return Vec(self.builder, self.builder.insert_element(self.ir, scalar.ir, I32(index)))

    def view(self, element: Type) -> "Vec":
        """Reinterpret the same bits as other elements."""
        lanes = self.lanes and self.lanes * bit_width(self.element) // bit_width(element)
        return Vec(self.builder, self.builder.bitcast(self.ir, _shaped(element, lanes)))

    def to(self, element: Type, *, signed: bool = True) -> "Vec":
        """Convert the numbers to another element type. Floats do not become integers this way."""
        builder, wider = self.builder, bit_width(element) > bit_width(self.element)
        if self.is_float:
            convert = builder.fpext if wider else builder.fptrunc
        elif isinstance(element, ir.IntType):
            convert = (builder.sext if signed else builder.zext) if wider else builder.trunc
        else:
            convert = builder.sitofp if signed else builder.uitofp
        return Vec(builder, convert(self.ir, _shaped(element, self.lanes)))

    def where(self, condition: "Vec", otherwise: Operand) -> "Vec":
        return Vec(self.builder, self.builder.select(condition.ir, self.ir, self.like(otherwise).ir))

    def max(self, other: Operand) -> "Vec":
        """Return the larger in each lane, or `other` if either is NaN."""
        return self.where(self > other, other)

    def min(self, other: Operand) -> "Vec":
        return self.where(self < other, other)

    def fma(self, factor: Operand, addend: Operand) -> "Vec":
        return self.call(f"llvm.fmuladd.{self.suffix}", self.element, self.like(factor), self.like(addend))

    def reduce(self, combine: Callable[["Vec", "Vec"], "Vec"]) -> "Vec":
        """Fold the lanes into a scalar, by halves, so always in the same order."""
        return self.reduce_runs(combine, self.lanes or 1).lane(0)

    def reduce_runs(self, combine: Callable[["Vec", "Vec"], "Vec"], size: int, left: int = 1) -> "Vec":
        """Fold every run of `size` lanes by halves, until `left` lanes of each are left."""
        folded = self
        while size > left:
            size //= 2
            low = [lane for lane in range(folded.lanes or 0) if lane // size % 2 == 0]
            folded = combine(folded.shuffle(low), folded.shuffle([lane + size for lane in low]))
        return folded

    def sum(self) -> "Vec":
        return self.reduce(Vec.__add__)

    def bits(self) -> "Vec":
        """Pack a comparison into an integer, with a bit for each lane."""
        return Vec(self.builder, self.builder.bitcast(self.ir, ir.IntType(self.lanes)))

    def any(self) -> "Vec":
        """Return whether a comparison holds in some lane."""
        return self.bits().equals(0) ^ 1

    def call(self, name: str, element: Type, *others: "Vec") -> "Vec":
        """Call an LLVM intrinsic on this and `others`. The result is as many bits, of `element`."""
        arguments = [value.ir for value in (self, *others)]
        return Vec(self.builder, _call(self.builder, name, self.view(element).ir.type, arguments))

    @property
    def suffix(self) -> str:
        """This type as it is spelled in the name of an intrinsic."""
        scalar = f"{'f' if self.is_float else 'i'}{bit_width(self.element)}"
        return f"v{self.lanes}{scalar}" if self.lanes else scalar


def _call(builder: Any, name: str, result: Any, arguments: Sequence[Any]) -> Any:
    if name.startswith(DEFERRED):
        binding.add_symbol(name, 1)
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


class Address:
    """A place in memory. Adding to it counts bytes, and no access needs to be aligned."""

    def __init__(self, builder: Any, pointer: Any) -> None:
        self.builder = builder
        self.pointer = pointer

    def __add__(self, offset: "Vec | int") -> "Address":
        index = offset.ir if isinstance(offset, Vec) else I64(offset)
        return Address(self.builder, self.builder.gep(self.pointer, [index], source_etype=I8))

    def load(self, element: Type, lanes: int | None = None, mask: Vec | None = None) -> Vec:
        """Load a scalar or a vector. Lanes that `mask` leaves out are not read, and hold 0."""
        shape = _shaped(element, lanes)
        if mask is None:
            return Vec(self.builder, self.builder.load(self.pointer, typ=shape, align=1))
        zeros = Vec(self.builder, shape(None))
        arguments = [self.pointer, I32(1), mask.ir, zeros.ir]
        return Vec(self.builder, _call(self.builder, f"llvm.masked.load.{zeros.suffix}.p0", shape, arguments))

    def load_address(self) -> "Address":
        return Address(self.builder, self.builder.load(self.pointer, typ=POINTER, align=8))

    def store(self, value: Vec, mask: Vec | None = None) -> None:
        if mask is None:
            self.builder.store(value.ir, self.pointer, align=1)
        else:
            arguments = [value.ir, self.pointer, I32(1), mask.ir]
            _call(self.builder, f"llvm.masked.store.{value.suffix}.p0", ir.VoidType(), arguments)

    def hidden(self) -> "Address":
        """Return the same address, in a way that keeps LLVM from knowing what a load from it gives."""
        signature = ir.FunctionType(POINTER, [self.pointer.type])
        same = self.builder.asm(signature, "", "=r,0", [self.pointer], side_effect=False)
        return Address(self.builder, same)

    def prefetch(self, locality: int = 3) -> None:
        """Fetch this line into the processor's caches. Any address will do, since a prefetch never faults.

        A `locality` of 3 asks for every level of cache, and 2 leaves out the first.
        """
        arguments = [self.pointer, I32(0), I32(locality), I32(1)]  # for reading, as data
        _call(self.builder, "llvm.prefetch.p0", ir.VoidType(), arguments)


class Accumulator(Protocol):
    """Something that holds a vector from one turn of a loop to the next."""

    value: Vec


class Variable:
    """An accumulator in a register."""

    def __init__(self, initial: Vec) -> None:
        self._builder = initial.builder
        self._slot = cgutils.alloca_once_value(self._builder, initial.ir)

    @property
    def value(self) -> Vec:
        return Vec(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, new: Vec) -> None:
        self._builder.store(new.ir, self._slot)


class Chunk:
    """One vector's worth of a row, at element `start`. At a row's end, `mask` says which lanes exist."""

    def __init__(self, start: Vec, lanes: int, mask: Vec | None) -> None:
        self.start = start
        self.lanes = lanes
        self.mask = mask

    def load(self, row: Address, element: Type = F32) -> Vec:
        return (row + self.start * (bit_width(element) // 8)).load(element, self.lanes, self.mask)

    def stream(self, row: Address) -> Vec:
        """Load f32 that are not yet in the cache, and prefetch those that follow."""
        (row + self.start * 4 + _STREAM_AHEAD).prefetch()
        return self.load(row)

    def store(self, row: Address, value: Vec) -> None:
        (row + self.start * (bit_width(value.element) // 8)).store(value, self.mask)

    def padded(self, value: Vec, padding: float) -> Vec:
        return value if self.mask is None else value.where(self.mask, padding)


class Emitter:
    """Emits constants and control flow, for vectors of `lanes` 32-bit elements."""

    def __init__(self, builder: Any, lanes: int) -> None:
        self.builder = builder
        self.lanes = lanes

    def constant(self, element: Type, values: Sequence[float]) -> Vec:
        return Vec(self.builder, _shaped(element, len(values))([element(value) for value in values]))

    def full(self, value: float, element: Type = F32) -> Vec:
        return self.constant(element, [value] * self.lanes)

    def table(self, words: Sequence[int]) -> Address:
        """Put int32 constants in memory, once however often they are asked for."""
        module, name = self.builder.module, f"table.{hash(tuple(words)):x}"
        if name not in module.globals:
            stored = cgutils.global_constant(module, name, ir.ArrayType(I32, len(words))(list(words)))
            stored.align = CACHE_LINE
        return Address(self.builder, module.globals[name])

    def stack(self, size: int) -> Address:
        slot = cgutils.alloca_once(self.builder, ir.ArrayType(I8, size))
        slot.align, slot.type = CACHE_LINE, POINTER  # llvmlite would allow only stores of the whole array
        return Address(self.builder, slot)

    @contextmanager
    def loop(self, start: Vec | int, stop: Vec | int, step: Vec | int = 1) -> Iterator[Vec]:
        bounds = (bound.ir if isinstance(bound, Vec) else I64(bound) for bound in (start, stop, step))
        with cgutils.for_range_slice(self.builder, *bounds) as (index, _):
            yield Vec(self.builder, index)
            latch = self.builder.block
        # Unrolling is done here, in Python, where it helps. LLVM's would only add code.
        module = self.builder.module
        identity = module.add_metadata([f"loop {len(module.metadata)}"])
        identity.operands = (identity, module.add_metadata(["llvm.loop.unroll.disable"]))
        latch.terminator.set_metadata("llvm.loop", identity)

    @contextmanager
    def when(self, condition: Vec) -> Iterator[None]:
        with self.builder.if_then(condition.ir):
            yield

    def fence(self) -> None:
        """Keep LLVM from moving loads across this point, and so from holding more than fits in registers."""
        self.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def chunks(self, count: Vec) -> Iterator[Chunk]:
        """Loop over a row of `count` elements. The body is emitted twice: once more, masked, for the end."""
        whole = count & -self.lanes
        with self.loop(0, whole, self.lanes) as start:
            yield Chunk(start, self.lanes, None)
        with self.when(whole < count):
            yield Chunk(whole, self.lanes, self.constant(I32, range(self.lanes)) < (count - whole).to(I32))


def outlined(write: Callable[..., None]) -> Callable[..., None]:
    """Emit some vector code as a function of its own, so that no code around it competes for registers."""

    @wraps(write)
    def call(emitter: Emitter, *arguments: Vec | Address) -> None:
        values = [each.ir if isinstance(each, Vec) else each.pointer for each in arguments]
        module, signature = emitter.builder.module, ir.FunctionType(ir.VoidType(), [v.type for v in values])
        function = ir.Function(module, signature, module.get_unique_name("outlined"))
        function.linkage = "internal"
        function.attributes.add("noinline")
        function.attributes.alignstack = CACHE_LINE  # or a spilled vector could straddle two lines
        builder = ir.IRBuilder(function.append_basic_block())
        parameters = (type(each)(builder, own) for each, own in zip(arguments, function.args, strict=True))
        write(Emitter(builder, emitter.lanes), *parameters)
        builder.ret_void()
        emitter.builder.call(function, values)

    return call


def vector_code(lanes: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Make `write(emitter, *parameters)` callable from Numba, without the emitter.

    A parameter annotated Address takes an integer address. One annotated Vec takes an integer, which
    arrives as int64, or a float, which arrives as float32.
    """

    def decorate(write: Callable[..., None]) -> Callable[..., None]:
        _, *parameters = inspect.signature(write).parameters.values()

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            values = []
            given = zip(
                parameters, signature.args[0], cgutils.unpack_tuple(builder, arguments[0]), strict=True
            )
            for parameter, kind, value in given:
                value = context.cast(
                    builder, value, kind, types.float32 if kind in types.real_domain else types.int64
                )
                is_address = parameter.annotation is Address
                values.append(
                    Address(builder, builder.inttoptr(value, POINTER)) if is_address else Vec(builder, value)
                )
            write(Emitter(builder, lanes), *values)

        def declare(typing_context: Any, *kinds: Any) -> Any:
            return types.void(types.StarArgTuple.from_types(kinds)), generate

        compiled: Callable[..., None] = intrinsic(declare)
        return compiled

    return decorate
