"""Operations on 64-bit words for Numba, each an instruction or two."""

from typing import Any

from numba import types
from numba.extending import intrinsic

_intrinsic: Any = intrinsic


@_intrinsic
def leading_zeros(_: Any, word: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.ctlz(args[0], context.get_constant(types.boolean, False))

    return types.int64(types.uint64), build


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
