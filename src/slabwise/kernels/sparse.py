"""Tuned kernels for sparse slices.

A run of slices is ``(offsets, coords, values)``: slice k holds the entries from ``offsets[k]`` to
``offsets[k + 1]``, and ``coords`` has a uint32 column for each mode but the slab mode. Entries are
sorted. A fibre is a run of entries that differ in the last column only.

Factors have the values' dtype and a padded width, as in ``rows``. No float32 sum has more
than ``_RUN`` terms.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from slabwise.kernels.jit import array, compile_kernel
from slabwise.kernels.rows import panels
from slabwise.kernels.simd import (
    add_to_row,
    count_term,
    load_row,
    plus,
    prefetch_rows,
    splat,
    times,
    times_rows,
)

AHEAD = 16  # entries between the prefetch of a row and its use
_LONG_FIBRE = 16  # under this mean length, a fibre's mispredicted end costs more than it saves
_SAMPLE = 1024
_RUN = 256  # a uint8 counts to this
_SETTLED_ROWS = 4096
CACHED_BYTES = 512 << 10  # factors this small stay in the cache, and prefetching only costs


@intrinsic
def after(_: Any, index: Any) -> Any:
    """``index + 1``, hidden from LLVM. It would unroll a loop that is mostly short, and give each
    address a counter of its own, until they no longer fit the registers."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind = args[0].type
        following = builder.add(args[0], kind(1))
        return builder.asm(ir.FunctionType(kind, [kind]), "", "=r,0", [following], False)

    return types.int64(types.int64), build


@intrinsic(prefer_literal=True)
def with_columns(_: Any, indices: Any, COUNT: Any) -> Any:
    """The same uint32 matrix, whose count of columns is now a constant."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        parts, count = context.make_array(indices)(context, builder, args[0]), COUNT.literal_value
        integer = parts.nitems.type
        parts.shape = builder.insert_value(parts.shape, integer(count), 1)
        parts.strides = builder.insert_value(parts.strides, integer(4 * count), 0)
        return impl_ret_borrowed(context, builder, indices, parts._getvalue())

    return indices(indices, COUNT), build


def distance_ahead(width: int, dtype: np.dtype) -> int:
    """The entries between the prefetch of a row and its use. Wide rows would crowd the cache."""
    return AHEAD if width * dtype.itemsize <= 192 else AHEAD // 2


def has_long_fibres(coords: np.ndarray) -> bool:
    """Whether the kernels should work fibre by fibre, judged from a sample of neighbours."""
    if coords.shape[1] < 2 or len(coords) < 2 * _LONG_FIBRE:
        return False
    step = (len(coords) // _SAMPLE) | 1
    ends = (coords[:-1:step, :-1] != coords[1::step, :-1]).any(axis=1)
    return bool(ends.mean() * _LONG_FIBRE < 1)


class Carry:
    """Keeps float32 sums accurate, at half the memory traffic of float64 ones.

    Each time that a row of ``sums`` has taken ``_RUN`` terms, it is moved to a float64 row here.
    """

    def __init__(self, sums: np.ndarray, n_entries: int) -> None:
        self._sums = sums
        self.counts = np.zeros((len(panels(sums.shape[1])), len(sums)), np.uint8)
        self.slots = np.zeros(len(sums) + 1, np.uint32)  # each row's, or 0; then the count in use
        self.rows = np.zeros((carry_rows(len(sums), n_entries), sums.shape[1]))

    def settle(self) -> None:
        """Add what was carried back to the sums."""
        for start in range(0, len(self._sums), _SETTLED_ROWS):
            moved = start + np.flatnonzero(self.slots[:-1][start : start + _SETTLED_ROWS])
            self._sums[moved] += self.rows[self.slots[moved]]


def carry_rows(n_rows: int, n_entries: int) -> int:
    return min(n_rows, n_entries // _RUN) + 1


_NO_CARRY = Carry(np.empty((0, 1)), 0)


def sums_of(out: np.ndarray, carry: Carry | None, panel: int, columns: slice) -> tuple:
    """One panel of ``out`` and of its carry, as a kernel takes them."""
    spare = carry or _NO_CARRY
    return out[:, columns], spare.counts[panel if carry else 0], spare.slots, spare.rows[:, columns]


def sums_type(dtype: DTypeLike) -> types.BaseTuple:
    kinds = ((dtype, 2, "A"), (np.uint8, 1, "C"), (np.uint32, 1, "C"), (np.float64, 2, "A"))
    return types.Tuple([array(*kind, writable=True) for kind in kinds])


def add_mttkrp(
    offsets: np.ndarray,
    coords: np.ndarray,
    values: np.ndarray,
    factors: Sequence[np.ndarray],
    slab_rows: np.ndarray | None,
    target: int | None,
    out: np.ndarray,
    *,
    fibres: bool,
    carry: Carry | None = None,
) -> None:
    """Add a run's share of one MTTKRP to ``out``: Algorithms 1 to 3, for any order.

    ``factors`` has a matrix for each column of ``coords``, and ``slab_rows`` a row for each
    slice. ``target`` is the column whose MTTKRP is wanted, and ``out`` has the values' dtype, with
    a ``carry`` if that is float32. With ``target=None`` it is the slab mode's: ``out`` is then
    float64, with a row for each slice, and ``slab_rows`` is not used.
    """
    leaf = coords.shape[1] - 1
    inputs = tuple(n for n in range(leaf if fibres else leaf + 1) if n != target)
    role = "slab" if target is None else "leaf" if fibres and target == leaf else "other"
    far = sum(factor.nbytes for factor in factors) > CACHED_BYTES
    for panel, (columns, width) in enumerate(panels(out.shape[1])):
        matrices = tuple(factors[n][:, columns] for n in inputs)
        leaf_factor = factors[leaf][:, columns]
        _mttkrp_kernel(values.dtype, width, len(inputs), role, fibres)(
            (offsets, coords, values, far),
            matrices,
            inputs,
            leaf_factor,
            leaf_factor if slab_rows is None else slab_rows[:, columns],
            target or 0,
            sums_of(out, carry, panel, columns),
        )


@functools.cache
def _mttkrp_kernel(dtype: np.dtype, width: int, n_inputs: int, role: str, fibres: bool) -> Any:
    to_slab, to_leaf, single = role == "slab", role == "leaf", dtype == np.float32
    zero, longest = dtype.type(0), _RUN if single else 1 << 62
    distance, n_columns = distance_ahead(width, dtype), n_inputs + (role == "other") + fibres

    def by_entries(
        run: Any, factors: Any, inputs: Any, _: Any, slab_rows: Any, target: int, sums: Any
    ) -> None:
        offsets, coords, values, far = run
        out, counts, slots, carried = sums
        coords, last = with_columns(coords, n_columns), len(values) - distance
        for k in range(len(offsets) - 1):
            e, end = offsets[k], offsets[k + 1]
            while e < end:
                fetches = far and e < last
                stop = min(end, last if fetches else end, e + longest)
                row = splat(zero, width) if to_slab else load_row(slab_rows, k, width)
                while e < stop:
                    value = splat(values[np.uint64(e)], width)
                    if fetches:
                        prefetch_rows(factors, inputs, coords, e + distance, width)
                        if not to_slab:
                            prefetch_rows((out,), (target,), coords, e + distance, width)
                    if to_slab:
                        row = plus(row, times_rows(factors, inputs, coords, e, value))
                    else:
                        place = coords[np.uint64(e), np.uint64(target)]
                        term = times_rows(factors, inputs, coords, e, times(value, row))
                        add_to_row(out, place, term)
                        if single:
                            count_term(out, counts, slots, carried, place, width)
                    e = after(e)
                if to_slab:
                    add_to_row(out, k, row)

    def by_fibres(
        run: Any, factors: Any, inputs: Any, leaves: Any, slab_rows: Any, target: int, sums: Any
    ) -> None:
        offsets, coords, values, far = run
        out, counts, slots, carried = sums
        coords, last, leaf = with_columns(coords, n_columns), len(values) - 1, n_columns - 1
        for k in range(len(offsets) - 1):
            e = offsets[k]
            while e < offsets[k + 1]:
                first, stop, total = e, min(e + longest, offsets[k + 1]), splat(zero, width)
                if to_leaf:
                    weight = times_rows(factors, inputs, coords, e, load_row(slab_rows, k, width))
                same = True
                while same:
                    value, row = splat(values[np.uint64(e)], width), coords[np.uint64(e), leaf]
                    if far:
                        ahead = min(e + distance, last)
                        prefetch_rows((out if to_leaf else leaves,), (leaf,), coords, ahead, width)
                    if to_leaf:
                        add_to_row(out, row, times(value, weight))
                        if single:
                            count_term(out, counts, slots, carried, row, width)
                    else:
                        total = plus(total, times(value, load_row(leaves, row, width)))
                    e += 1
                    same = e < stop
                    for n in range(leaf):
                        same = same and coords[np.uint64(e), n] == coords[np.uint64(first), n]
                if to_slab:
                    add_to_row(out, k, times_rows(factors, inputs, coords, first, total))
                elif not to_leaf:
                    total, row = times(total, load_row(slab_rows, k, width)), coords[first, target]
                    add_to_row(out, row, times_rows(factors, inputs, coords, first, total))
                    if single:
                        count_term(out, counts, slots, carried, row, width)

    factor = array(dtype, 2, "A")
    arguments = (
        types.Tuple((array(np.int64, 1), array(np.uint32, 2), array(dtype, 1), types.boolean)),
        types.Tuple((factor,) * n_inputs),
        types.Tuple((types.int64,) * n_inputs),
        factor,
        factor,
        types.int64,
        sums_type(np.float64 if to_slab else dtype),
    )
    return compile_kernel(
        by_fibres if fibres else by_entries, arguments, dtype, width, n_inputs, role
    )
