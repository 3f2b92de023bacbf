"""Vector operations for Numba: a row of a factor matrix is a value that lives in registers.

LLVM lowers these for the CPU at hand. Arguments in capitals are compile-time constants. Nothing
here checks bounds, and the last axis of every array must be contiguous.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model

_FUSE = ("contract",)  # lets LLVM fuse a multiply with an add, and reorders nothing
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_intrinsic: Callable[[Any], Any] = intrinsic
_constant_intrinsic: Callable[[Any], Any] = intrinsic(prefer_literal=True)


class Vector(types.Type):
    """``width`` floats, held as LLVM vectors whose lengths are powers of two.

    LLVM breaks a vector of any other length, such as 12, into scalars, ten times slower.
    """

    def __init__(self, dtype: types.Float, width: int) -> None:
        self.dtype, self.width = dtype, width
        element = ir.DoubleType() if dtype.bitwidth == 64 else ir.FloatType()
        lengths = [16] * (width // 16) + [length for length in (8, 4, 2, 1) if width & length]
        self.llvm = ir.LiteralStructType([ir.VectorType(element, length) for length in lengths])
        super().__init__(f"Vector({dtype}, {width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


@functools.cache
def register_file() -> tuple[int, int]:
    """The count and the size in bytes of the vector registers that Numba compiles for."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    if "+avx512f" in features:
        return 32, 64
    if "+avx" in features:
        return 16, 32
    return (16, 16) if triple.startswith("x86") else (32, 16)


class Emitter:
    """Writes the LLVM instructions for operations on ``Vector`` values."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder = context, builder

    def address(self, kind: types.Array, array: Any, row: Any, column: int = 0) -> Any:
        """The address of ``array[row, column]``."""
        builder = self.builder
        parts = self.context.make_array(kind)(self.context, builder, array)
        offset = builder.mul(row, builder.extract_value(parts.strides, 0))
        start = builder.gep(builder.bitcast(parts.data, cgutils.voidptr_t), [offset])
        return builder.gep(builder.bitcast(start, parts.data.type), [_I64(column)])

    def entry_rows(self, kinds: Any, args: Any) -> list[Any]:
        """For ``(factors, columns, coords, entry)``, the address of each factor's row."""
        builder, (factors, columns, coords, entry) = self.builder, args[:4]
        indices = self.address(kinds[2], coords, entry)
        addresses = []
        for n, kind in enumerate(kinds[0]):
            index = builder.load(builder.gep(indices, [builder.extract_value(columns, n)]))
            factor = builder.extract_value(factors, n)
            addresses.append(self.address(kind, factor, builder.zext(index, _I64)))
        return addresses

    def load(self, address: Any, vector: Vector) -> Any:
        return self._pack(
            [self.builder.load(p, align=4) for p in self._spans(address, vector.llvm)]
        )

    def store(self, address: Any, value: Any) -> None:
        for piece, pointer in zip(
            self._unpack(value), self._spans(address, value.type), strict=True
        ):
            self.builder.store(piece, pointer, align=4)

    def add_to(self, address: Any, value: Any, there: Vector) -> None:
        self.store(address, self.combine("fadd", self.load(address, there), value))

    def splat(self, scalar: Any, vector: Vector) -> Any:
        pieces = []
        for kind in vector.llvm.elements:
            first = self.builder.insert_element(kind(ir.Undefined), scalar, _I32(0))
            lanes = ir.VectorType(_I32, kind.count)(None)
            pieces.append(self.builder.shuffle_vector(first, first, lanes))
        return self._pack(pieces)

    def combine(self, instruction: str, left: Any, right: Any) -> Any:
        """An elementwise operation, in float64 unless both sides are float32."""
        if left.type != right.type:
            left, right = self.widen(left), self.widen(right)
        pairs = zip(self._unpack(left), self._unpack(right), strict=True)
        return self._pack(
            [getattr(self.builder, instruction)(*pair, flags=_FUSE) for pair in pairs]
        )

    def widen(self, value: Any) -> Any:
        pieces = self._unpack(value)
        wide = [ir.VectorType(ir.DoubleType(), piece.type.count) for piece in pieces]
        return self._pack(list(map(self.builder.fpext, pieces, wide)))

    def prefetch(self, address: Any, n_bytes: int, locality: int) -> None:
        builder = self.builder
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for offset in range(0, n_bytes, 64):
            line = builder.gep(builder.bitcast(address, cgutils.voidptr_t), [_I64(offset)])
            builder.call(function, [line, _I32(0), _I32(locality), _I32(1)])

    def _spans(self, address: Any, struct: Any) -> list[Any]:
        pointers = []
        for kind in struct.elements:
            pointers.append(self.builder.bitcast(address, kind.as_pointer()))
            address = self.builder.gep(address, [_I64(kind.count)])
        return pointers

    def _pack(self, pieces: list[Any]) -> Any:
        return cgutils.make_anonymous_struct(self.builder, pieces)

    def _unpack(self, value: Any) -> list[Any]:
        return cgutils.unpack_tuple(self.builder, value)


@_constant_intrinsic
def zeros(_: Any, WIDTH: Any) -> Any:
    """A float64 vector of zeros."""
    result = Vector(types.float64, WIDTH.literal_value)
    return result(WIDTH), lambda *_: result.llvm(None)


@_constant_intrinsic
def splat(_: Any, scalar: Any, WIDTH: Any) -> Any:
    """A vector that holds ``scalar`` in every lane."""
    result = Vector(scalar, WIDTH.literal_value)

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return Emitter(context, builder).splat(args[0], result)

    return result(scalar, WIDTH), build


@_constant_intrinsic
def load_row(_: Any, matrix: Any, row: Any, WIDTH: Any) -> Any:
    """``matrix[row, :WIDTH]``."""
    result = Vector(matrix.dtype, WIDTH.literal_value)

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        emit = Emitter(context, builder)
        return emit.load(emit.address(matrix, args[0], args[1]), result)

    return result(matrix, types.int64, WIDTH), build


@_intrinsic
def store_row(_: Any, matrix: Any, row: Any, vector: Any) -> Any:
    """``matrix[row, :width] = vector``, where the two have one dtype."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        emit = Emitter(context, builder)
        emit.store(emit.address(matrix, args[0], args[1]), args[2])

    return types.void(matrix, types.int64, vector), build


@_intrinsic
def add_to_row(_: Any, matrix: Any, row: Any, vector: Any) -> Any:
    """``matrix[row, :width] += vector``, where ``matrix`` is float64 or both are float32."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        emit = Emitter(context, builder)
        there = Vector(matrix.dtype, vector.width)
        emit.add_to(emit.address(matrix, args[0], args[1]), args[2], there)

    return types.void(matrix, types.int64, vector), build


@_intrinsic
def lane_sum(_: Any, vector: Any) -> Any:
    """The sum of a vector's lanes, in any order."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        total = context.get_constant(vector.dtype, -0.0)
        for piece in cgutils.unpack_tuple(builder, args[0]):
            name = f"llvm.vector.reduce.fadd.v{piece.type.count}f{vector.dtype.bitwidth}"
            kind = ir.FunctionType(total.type, [total.type, piece.type])
            function = cgutils.get_or_insert_function(builder.module, kind, name)
            total = builder.call(function, [total, piece], fastmath=("reassoc",))
        return total

    return vector.dtype(vector), build


def _arithmetic(instruction: str) -> Any:
    def operation(_: Any, left: Any, right: Any) -> Any:
        def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
            return Emitter(context, builder).combine(instruction, *args)

        return (left if left == right else Vector(types.float64, left.width))(left, right), build

    return intrinsic(operation)


plus = _arithmetic("fadd")
minus = _arithmetic("fsub")
times = _arithmetic("fmul")
divided = _arithmetic("fdiv")


@_intrinsic
def times_rows(_: Any, factors: Any, columns: Any, coords: Any, entry: Any, vector: Any) -> Any:
    """``vector`` times every ``factors[n][coords[entry, columns[n]]]``."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit, product = Emitter(context, builder), args[4]
        for kind, address in zip(factors, emit.entry_rows(signature.args, args), strict=True):
            row = emit.load(address, Vector(kind.dtype, vector.width))
            product = emit.combine("fmul", product, row)
        return product

    return vector(factors, columns, coords, types.int64, vector), build


@_constant_intrinsic
def prefetch_rows(_: Any, factors: Any, columns: Any, coords: Any, entry: Any, WIDTH: Any) -> Any:
    """Start to fetch the rows that ``times_rows`` will want for ``entry``."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit = Emitter(context, builder)
        for kind, address in zip(factors, emit.entry_rows(signature.args, args), strict=True):
            emit.prefetch(address, WIDTH.literal_value * kind.dtype.bitwidth // 8, locality=3)

    return types.void(factors, columns, coords, types.int64, WIDTH), build


@_constant_intrinsic
def prefetch_row(_: Any, matrix: Any, row: Any, WIDTH: Any) -> Any:
    """Start to fetch ``matrix[row, :WIDTH]``, which need not exist."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        emit, n_bytes = Emitter(context, builder), WIDTH.literal_value * matrix.dtype.bitwidth // 8
        emit.prefetch(emit.address(matrix, args[0], args[1]), n_bytes, locality=3)

    return types.void(matrix, types.int64, WIDTH), build


@_constant_intrinsic
def tile(
    _: Any, x: Any, walk: Any, w: Any, out: Any, place: Any, ROWS: Any, WIDTH: Any, PANEL: Any
) -> Any:
    """A tile of a matrix product, summed in registers, ``PANEL`` columns at a time.

    With ``walk = (start, row_step, depth_step, depth, ahead, ahead_step)`` and
    ``place = (w_row, out_row, add)``, for r < ROWS::

        out[out_row + r] (+)= sum over d < depth of
                              x.flat[start + r * row_step + d * depth_step] * w[w_row + d]

    Step d also prefetches ``x.flat[ahead + d * ahead_step]``, so that the data of later tiles
    streams in from memory during the arithmetic. If ``x`` is a pair ``(x, offsets)``, then
    ``offsets[w_row + d]`` takes the place of ``d * depth_step``.
    """
    is_listed = isinstance(x, types.BaseTuple)
    n_rows, width, panel = ROWS.literal_value, WIDTH.literal_value, PANEL.literal_value

    def build_panel(emit: Emitter, args: Any, column: int) -> None:
        builder, vector = emit.builder, Vector(w.dtype, min(panel, width - column))
        start, row_step, depth_step, depth, ahead, ahead_step = cgutils.unpack_tuple(
            builder, args[1]
        )
        w_row, out_row, add = cgutils.unpack_tuple(builder, args[4])
        arrays = zip(x, cgutils.unpack_tuple(builder, args[0]), strict=True) if is_listed else ()
        data, *offsets = (emit.address(*each, _I64(0)) for each in arrays or [(x, args[0])])
        sums = [cgutils.alloca_once_value(builder, vector.llvm(None)) for _ in range(n_rows)]
        with cgutils.for_range(builder, depth) as loop:
            if column == 0:
                offset = builder.add(ahead, builder.mul(loop.index, ahead_step))
                emit.prefetch(builder.gep(data, [offset]), 1, locality=2)
            address = emit.address(w, args[2], builder.add(w_row, loop.index), column)
            weights = emit.load(address, vector)
            offset = builder.mul(loop.index, depth_step)
            if is_listed:
                offset = builder.load(builder.gep(offsets[0], [builder.add(w_row, loop.index)]))
            first = builder.gep(data, [builder.add(start, offset)])
            for row, total in enumerate(sums):
                cell = builder.load(builder.gep(first, [builder.mul(_I64(row), row_step)]))
                term = emit.combine("fmul", emit.splat(cell, vector), weights)
                builder.store(emit.combine("fadd", builder.load(total), term), total)
        addresses = [
            emit.address(out, args[3], builder.add(out_row, _I64(row)), column)
            for row in range(n_rows)
        ]
        totals = list(map(builder.load, sums))
        with builder.if_else(add) as (adding, setting):
            with adding:
                for address, total in zip(addresses, totals, strict=True):
                    emit.add_to(address, total, Vector(types.float64, vector.width))
            with setting:
                for address, total in zip(addresses, totals, strict=True):
                    emit.store(address, emit.widen(total))

    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        for column in range(0, width, panel):
            build_panel(Emitter(context, builder), args, column)

    walk, place = types.UniTuple(types.int64, 6), types.Tuple((types.int64,) * 2 + (types.boolean,))
    return types.void(x, walk, w, out, place, ROWS, WIDTH, PANEL), build
