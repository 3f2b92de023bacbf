"""Operations on 64-bit words for Numba, each an instruction or two. Nothing checks bounds."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_intrinsic: Any = intrinsic


@_intrinsic
def leading_zeros(_: Any, word: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.ctlz(args[0], context.get_constant(types.boolean, False))

    return types.int64(types.uint64), build


@_intrinsic
def trailing_zeros(_: Any, word: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.cttz(args[0], context.get_constant(types.boolean, False))

    return types.int64(types.uint64), build


@_intrinsic
def load_word(_: Any, data: Any, at: Any) -> Any:
    """Eight bytes, of which the first is the lowest: Numba runs only on little-endian CPUs."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = builder.gep(context.make_array(data)(context, builder, args[0]).data, [args[1]])
        return builder.load(builder.bitcast(address, args[1].type.as_pointer()), align=1)

    return types.uint64(data, types.int64), build


@_intrinsic
def high_product(_: Any, a: Any, b: Any) -> Any:
    """The upper 64 bits of ``a * b``."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        wide = type(args[0].type)(128)
        product = builder.mul(builder.zext(args[0], wide), builder.zext(args[1], wide))
        return builder.trunc(builder.lshr(product, wide(64)), args[0].type)

    return types.uint64(types.uint64, types.uint64), build


@_intrinsic
def power_of_two(_: Any, power: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        word = args[0].type
        bits = builder.shl(builder.add(args[0], word(1023)), word(52))
        return builder.bitcast(bits, context.get_value_type(types.float64))

    return types.float64(types.int64), build


@_intrinsic
def find_byte(_: Any, data: Any, at: Any, byte: Any) -> Any:
    """A word whose bit n says whether ``data[at + n]`` is ``byte``."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = builder.gep(context.make_array(data)(context, builder, args[0]).data, [args[1]])
        run, lanes = ir.VectorType(ir.IntType(8), 64), ir.VectorType(ir.IntType(32), 64)(None)
        wanted = builder.trunc(args[2], run.element)
        first = builder.insert_element(run(None), wanted, args[1].type(0))
        found = builder.load(builder.bitcast(address, run.as_pointer()), align=1)
        same = builder.icmp_unsigned("==", found, builder.shuffle_vector(first, first, lanes))
        return builder.bitcast(same, args[1].type)

    return types.uint64(data, types.int64, types.int64), build
