"""The loop of a sparse MTTKRP, whose arguments ``sparse.add_mttkrp`` describes. For each slice::

    while entries are left:
        take entries one by one, up to a long fibre: each fetches a row of every factor
        take that fibre: each entry fetches one row, and the fibre fetches the others once

It is written as LLVM's instructions, so that the methods below choose among the variants before
anything is compiled. As Python, it takes Numba several times as long.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from slabwise.kernels.jit import array, compile_kernel
from slabwise.kernels.simd import Emitter, Vector

LONG_FIBRE = 12  # under this length, a fibre's mispredicted ends cost more than it saves
RUN = 256  # the most terms of a float32 sum. A uint8 counts to this
_AHEAD = 16  # entries between the prefetch of a row and its use
_WIDE_BYTES = 512  # an entry's rows beyond this are fetched half as far ahead, or crowd the cache
_I64 = ir.IntType(64)
_constant_intrinsic: Callable[[Any], Any] = intrinsic(prefer_literal=True)


@functools.cache
def mttkrp_kernel(
    dtype: np.dtype,
    width: int,
    role: str,
    inputs: tuple[int, ...],
    target: int,
    fibres: bool,
    far: int,
) -> Any:
    """``inputs`` and ``target`` count the columns of ``coords`` that each factor stands for.

    The ``role`` of the target is "slab", "leaf" if the ``fibres`` run along it, or "other".
    ``far`` has a bit for each input, and then the target, whose rows are worth prefetching.
    """

    def mttkrp(arguments: Any) -> None:
        _walk(arguments, width, role, fibres, far)

    summed = np.float64 if role == "slab" else dtype
    arguments = (
        *(array(np.int64, 1), array(np.uint32, 2), array(dtype, 1)),
        types.Tuple([array(dtype, count + 1, "A") for count in (*inputs, 1)]),
        types.UniTuple(types.int64, len(inputs) + 1),
        array(summed, target + 1, "A", writable=True),
        *(array(kind, 1, writable=True) for kind in (np.uint8, np.uint32, np.int64)),
        *(array(kind, 2, "A", writable=True) for kind in (np.float64, dtype)),
    )
    variant = (dtype, width, role, *inputs, "to", target, fibres, far)
    return compile_kernel(mttkrp, (types.Tuple(arguments),), *variant)


@_constant_intrinsic
def _walk(_: Any, arguments: Any, WIDTH: Any, ROLE: Any, FIBRES: Any, FAR: Any) -> Any:
    width, role, fibres, far = (each.literal_value for each in (WIDTH, ROLE, FIBRES, FAR))

    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[0])
        walk = _EntryLoop(context, builder, width, role, far, arguments, values)
        walk.slices(fibres)

    return types.void(arguments, WIDTH, ROLE, FIBRES, FAR), build


class _Array(NamedTuple):
    """If it is a factor, its indices lie in ``coords`` from that ``column`` on."""

    data: Any
    shape: list[Any]
    strides: list[Any]
    column: Any


class _EntryLoop(Emitter):
    def __init__(
        self, context: Any, builder: Any, width: int, role: str, far: int, kinds: Any, values: Any
    ) -> None:
        super().__init__(context, builder)
        self.offsets, self.coords, self.values = map(self._opened, kinds[:3], values[:3])
        factors, columns = map(self._unpack, values[3:5])
        *self.factors, self.slab_rows = map(self._opened, kinds[3], factors, columns)
        self.out = self._opened(kinds[5], values[5], columns[-1])
        spare = map(self._opened, kinds[6:], values[6:])
        self.terms, self.slots, self.kept_ends, self.carried, self.kept_rows = spare
        self.role, self.row, self.sum = role, *(Vector(kinds[n].dtype, width) for n in (2, 5))
        self.row_bytes = width * self.row.dtype.bitwidth // 8
        self.indexed = self.factors + [self.out] * (role != "slab")
        self.far = [each for n, each in enumerate(self.indexed) if far >> n & 1]
        self.n_columns = sum(len(each.shape) - 1 for each in self.indexed)
        self.e, self.n_fibres = (cgutils.alloca_once_value(builder, _I64(0)) for _ in range(2))
        self.k: Any = None

    def slices(self, fibres: bool) -> None:
        builder = self.builder
        last = builder.sub(self.values.shape[0], _I64(_AHEAD))  # nothing lies ahead of the rest
        longest = _I64(RUN if self.row.dtype.bitwidth == 32 else 1 << 62)
        with cgutils.for_range(builder, builder.sub(self.offsets.shape[0], _I64(1))) as loop:
            self.k, end = loop.index, self._cell(self.offsets, builder.add(loop.index, _I64(1)))
            builder.store(self._cell(self.offsets, self.k), self.e)
            bound = self._least(end, last)
            with self._while(lambda e: self._less(e, bound)) as e:
                stop = self._least(bound, builder.add(e, longest))
                self._by_entries(
                    stop, self.far, *[functools.partial(self._is_loose, stop)] * fibres
                )
                if fibres:
                    with builder.if_then(self._less(first := builder.load(self.e), stop)):
                        take = self._spread_fibre if self.role == "leaf" else self._sum_fibre
                        take(first, self._least(bound, builder.add(first, longest)))
            with cgutils.if_unlikely(builder, self._less(builder.load(self.e), end)):
                self._by_entries(end, [])

    def _by_entries(self, stop: Any, far: list[_Array], *conditions: Callable[[Any], Any]) -> None:
        if self.role == "slab":
            total = cgutils.alloca_once_value(self.builder, self.row.llvm(None))
            with self._entries(stop, far, *conditions) as (e, value):
                self._accumulate(total, self._times(value, self.factors, e))
            self._add(None, self.builder.load(total))
        else:
            row = self._slab_row()
            with self._entries(stop, far, *conditions) as (e, value):
                self._add(e, self._times(self.combine("fmul", value, row), self.factors, e))

    def _is_loose(self, stop: Any, e: Any) -> Any:
        """Whether no long fibre starts at entry e."""
        other = self.builder.add(e, _I64(LONG_FIBRE - 1))
        is_long = self._in_fibre(self._fibre(e), other)
        return self.builder.not_(self.builder.select(is_long, self._less(other, stop), is_long))

    def _spread_fibre(self, first: Any, stop: Any) -> None:
        row = self._times(self._slab_row(), self.factors, first)
        with self._along(first, stop, self.out) as (e, value):
            self._add(e, self.combine("fmul", value, row))

    def _sum_fibre(self, first: Any, stop: Any) -> None:
        builder, (*outer, leaves), to_slab = self.builder, self.factors, self.role == "slab"
        number, total = builder.load(self.n_fibres), cgutils.alloca_once(builder, self.row.llvm)
        builder.store(builder.add(number, _I64(1)), self.n_fibres)
        is_kept = self._less(number, self.kept_ends.shape[0])
        kept_row, kept_end = (self._at(each, number) for each in (self.kept_rows, self.kept_ends))
        with builder.if_else(cgutils.false_bit if to_slab else is_kept) as (recalling, summing):
            with recalling:
                builder.store(self.load(kept_row, self.row), total)
                builder.store(builder.load(kept_end), self.e)
            with summing:
                builder.store(self.row.llvm(None), total)
                with self._along(first, stop, leaves) as (e, value):
                    self._accumulate(total, self._times(value, [leaves], e))
                with builder.if_then(is_kept):
                    self.store(kept_row, builder.load(total))
                    builder.store(builder.load(self.e), kept_end)
        term = self._times(builder.load(total), outer, first)
        self._add(first, term if to_slab else self.combine("fmul", term, self._slab_row()))

    def _add(self, e: Any, term: Any) -> None:
        """Add to the row of ``out`` that entry e belongs to."""
        indices = [self.k] if self.role == "slab" else self._indices(self.out, e)
        self.add_to(row := self._at(self.out, *indices), term, self.sum)
        if self.sum.dtype.bitwidth == 32:
            number = indices[0]
            for index, side in zip(indices[1:], self.out.shape[1:], strict=False):
                number = self.builder.add(self.builder.mul(number, side), index)
            self._count_term(row, number)

    def _count_term(self, row: Any, number: Any) -> None:
        """When a row's count of terms wraps to 0, move it to ``carried[slots[number]]``.

        A row whose slot is 0 is first given the next one, counted in ``slots[-1]``.
        """
        builder = self.builder

        def incremented(address: Any) -> Any:
            builder.store(
                count := builder.add(builder.load(address), address.type.pointee(1)), address
            )
            return count

        count = incremented(self._at(self.terms, number))
        with cgutils.if_unlikely(builder, cgutils.is_scalar_zero(builder, count)):
            slot = self._at(self.slots, number)
            with builder.if_then(cgutils.is_scalar_zero(builder, builder.load(slot))):
                in_use = self._at(self.slots, builder.sub(self.slots.shape[0], _I64(1)))
                builder.store(incremented(in_use), slot)
            target = self._at(self.carried, builder.zext(builder.load(slot), _I64))
            self.add_to(target, self.load(row, self.sum), Vector(types.float64, self.sum.width))
            self.store(row, self.sum.llvm(None))

    def _slab_row(self) -> Any:
        return self.load(self._at(self.slab_rows, self.k), self.row)

    def _times(self, vector: Any, factors: Sequence[_Array], e: Any) -> Any:
        for factor in factors:
            row = self.load(self._at(factor, *self._indices(factor, e)), self.row)
            vector = self.combine("fmul", vector, row)
        return vector

    def _accumulate(self, total: Any, term: Any) -> None:
        self.builder.store(self.combine("fadd", self.builder.load(total), term), total)

    def _fibre(self, e: Any) -> list[Any]:
        """The indices that name entry e's fibre, two to a number where they can be."""
        builder, leaves = self.builder, self.out if self.role == "leaf" else self.factors[-1]
        count = self.n_columns - len(leaves.shape) + 1
        pairs = (
            builder.bitcast(self._place(e, _I64(n)), _I64.as_pointer())
            for n in range(0, count - 1, 2)
        )
        odd = [self._index(e, _I64(count - 1))] if count % 2 else []
        return [builder.load(pair, align=4) for pair in pairs] + odd

    def _in_fibre(self, fibre: list[Any], e: Any) -> Any:
        differences = map(self.builder.xor, fibre, self._fibre(e))
        either = functools.reduce(self.builder.or_, differences, _I64(0))
        return cgutils.is_scalar_zero(self.builder, either)

    def _along(self, first: Any, stop: Any, leaves: _Array) -> Any:
        goes_on = functools.partial(self._in_fibre, self._fibre(first))
        return self._entries(stop, [each for each in self.far if each is leaves], goes_on)

    @contextmanager
    def _entries(
        self, stop: Any, far: list[_Array], *conditions: Callable[[Any], Any]
    ) -> Iterator[tuple[Any, Any]]:
        """A loop that gives each entry and its value in every lane, and prefetches ``far`` rows."""
        builder, ahead = self.builder, _AHEAD // (1 + (len(far) * self.row_bytes > _WIDE_BYTES))
        with self._while(lambda e: self._less(e, stop), *conditions) as e:
            for factor in far:
                indices = self._indices(factor, builder.add(e, _I64(ahead)))
                self.prefetch(self._at(factor, *indices), self.row_bytes, locality=3)
            yield e, self.splat(self._cell(self.values, e), self.row)
            # An empty piece of assembly hides the count from LLVM, which would unroll the loop and
            # give each address a counter of its own, until those no longer fit the registers.
            hidden = ir.FunctionType(_I64, [_I64]), "", "=r,0"
            builder.store(builder.asm(*hidden, [builder.add(e, _I64(1))], False), self.e)

    @contextmanager
    def _while(self, *conditions: Callable[[Any], Any]) -> Iterator[Any]:
        """A loop that gives the current entry, as long as that meets each condition."""
        builder = self.builder
        head, after = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(head)
        builder.position_at_end(head)
        e = builder.load(self.e)
        for condition in conditions:
            builder.cbranch(condition(e), body := builder.append_basic_block(), after)
            builder.position_at_end(body)
        yield e
        builder.branch(head)
        builder.position_at_end(after)

    def _indices(self, factor: _Array, e: Any) -> list[Any]:
        axes = range(len(factor.shape) - 1)
        return [self._index(e, self.builder.add(factor.column, _I64(axis))) for axis in axes]

    def _index(self, e: Any, column: Any) -> Any:
        return self.builder.zext(self.builder.load(self._place(e, column)), _I64)

    def _place(self, e: Any, column: Any) -> Any:
        """The address of ``coords[e, column]``, whose count of columns is a constant here."""
        start = self.builder.gep(self.coords.data, [column])
        return self.builder.gep(start, [self.builder.mul(e, _I64(self.n_columns))])

    def _at(self, array: _Array, *indices: Any) -> Any:
        """The address of ``array[indices]``."""
        if len(array.shape) == 1:
            return self.builder.gep(array.data, indices)
        offset = functools.reduce(self.builder.add, map(self.builder.mul, indices, array.strides))
        start = self.builder.bitcast(array.data, cgutils.voidptr_t)
        return self.builder.bitcast(self.builder.gep(start, [offset]), array.data.type)

    def _cell(self, vector: _Array, index: Any) -> Any:
        return self.builder.load(self._at(vector, index))

    def _less(self, left: Any, right: Any) -> Any:
        return self.builder.icmp_signed("<", left, right)

    def _least(self, left: Any, right: Any) -> Any:
        return self.builder.select(self._less(left, right), left, right)

    def _opened(self, kind: types.Array, value: Any, column: Any = None) -> _Array:
        parts = self.context.make_array(kind)(self.context, self.builder, value)
        return _Array(parts.data, self._unpack(parts.shape), self._unpack(parts.strides), column)
