"""Elementwise ops on tiles. docs/gpu.md gives their error bounds."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector
from jaxlib.mlir.dialects import math as libdevice

from eggjit.ir import DTYPES, OPS
from eggjit.ir.types import KINDS
from eggjit.lower.gpu.tiles import Tile, Tiles, elements, packed
from eggjit.lower.kernel import Value

# What Mosaic lowers as the IR means it, for every type.
NATIVE = {"add", "sub", "neg", "abs", "maximum", "minimum", "select", "eq", "ne", "lt", "le", "gt", "ge"}
NATIVE |= {"bit_not", "bit_and", "bit_or", "bit_xor"}
SAME_NAME: tuple[str, ...] = ("floor", "ceil", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "erfc")
SAME_NAME += ("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh")
LIBRARY = {
    **{name: getattr(libdevice, name) for name in SAME_NAME},
    "round_even": libdevice.roundeven,
    "round_away": libdevice.round,
    "pow": libdevice.powf,
    "div": arith.divf,
}
PTX = {"exp2": "ex2.approx.ftz.f32", "rsqrt": "rsqrt.approx.ftz.f32"}
INTEGER: dict[str, Any] = {  # signed, unsigned
    "div": (arith.divsi, arith.divui),
    "rem": (arith.remsi, arith.remui),
    "shift_left": ("shl.b32",) * 2,  # unlike LLVM's, these shift everything out when the count is out of range
    "shift_right_logical": ("shr.u32",) * 2,
    "shift_right_arithmetic": ("shr.s32",) * 2,
}


def constant(number: Any, dtype: Any) -> Tile:
    return Tile(jnp.asarray(np.array(number, dtype)))


def ptx(text: str, dtype: Any = None) -> Callable[..., Any]:
    def one(*xs: Any) -> Any:
        kind = utils.dtype_to_ir_type(dtype) if dtype else xs[0].type
        slots = ", ".join(f"${k}" for k in range(len(xs) + 1))
        classes = ",".join("f" if str(t) == "f32" else "r" for t in (kind, *(x.type for x in xs)))
        return llvm.inline_asm(kind, xs, f"{text} {slots};", f"={classes}")

    def build(*registers: Any) -> Any:
        results = list(map(one, *map(elements, registers)))
        return packed(results) if is_vector(registers[0]) else results[0]

    return build


def to_bfloat16(register: Any) -> Any:
    """Two at a time, which LLVM does not always choose: the instruction for one is four times as slow."""
    scalars = elements(register)
    pairs = packed(list(map(ptx("cvt.rn.bf16x2.f32", np.int32), scalars[1::2] or scalars, scalars[::2])))
    result = vector.bitcast(ir.VectorType.get([max(2, len(scalars))], ir.BF16Type.get()), pairs)
    return result if len(scalars) > 1 else packed(elements(result)[:1]) if is_vector(register) else elements(result)[0]


def is_vector(register: Any) -> bool:
    return isinstance(register.type, ir.VectorType)


class Maps:
    def __init__(self, tiles: Tiles, exact: bool):
        self.tiles, self.exact = tiles, exact

    def compute(self, value: Value, args: list[Tile]) -> Tile:
        op, dtype = value.op, DTYPES[value.dtype]
        if op == "constant":
            return constant(value.attrs[0], dtype)
        if op == "product":  # Mosaic's own product may fuse with the sum that takes it
            return self.tiles.map(lax.mul, *(self.convert(x, dtype) for x in args))
        if op == "exp" and dtype.itemsize == 2:
            return self.convert(self.quick_exp(self.convert(args[0], np.float32)), dtype)
        if op == "div" and value.args[1].op == "constant" and KINDS[value.dtype] == "f":
            fraction, exponent = math.frexp(value.args[1].attrs[0])
            if abs(fraction) == 0.5 and abs(exponent) < 14:
                return self("mul", args[0], constant(1 / value.args[1].attrs[0], dtype))
        if op == "convert":
            return self.convert(args[0], dtype)
        return self.power(args[0], *value.attrs) if op == "integer_pow" else self(op, *args)

    def __call__(self, op: str, *args: Tile) -> Tile:
        dtype = args[-1].array.dtype
        is_float, number = jnp.issubdtype(dtype, jnp.floating), partial(constant, dtype=dtype)
        meaning = lambda *xs: xs[0] * xs[1] + xs[2] if op == "fma" else OPS[op].lower(xs)
        instruction = lambda build: self.tiles.instruction(build, meaning, *args)
        if dtype == np.bool_ and op in ("lt", "le", "gt", "ge"):
            return self(op, *(self.convert(x, np.int32) for x in args))
        if op in NATIVE or (op == "mul" and not is_float):
            return self.tiles.map(meaning, *args)
        if op == "mul":  # one that cannot fuse, so that every copy of it is rounded the same way
            return self.tiles.instruction(arith.mulf, unfused_product, *args)
        if op == "square":
            return self("mul", *args, *args)
        if op == "is_finite":
            return self("lt", self("abs", *args), number(np.inf))
        if op == "sign":
            positive = self("select", self("gt", *args, number(0)), number(1), *args)
            return positive if dtype.kind == "u" else self("select", self("lt", *args, number(0)), number(-1), positive)
        if op == "fma":
            return instruction(libdevice.fma) if is_float else self("add", self("mul", *args[:2]), args[2])
        if not is_float:
            build = INTEGER[op][dtype.kind == "u"]
            return instruction(ptx(build)) if isinstance(build, str) else self.divide(op, build, *args)
        if dtype != np.float32:
            return self.convert(self(op, *(self.convert(x, np.float32) for x in args)), dtype)
        if op == "logistic":
            return self("div", number(1), self("add", number(1), self("exp", self("neg", *args))))
        if op == "div" and not self.exact:
            return instruction(ptx("div.full.ftz.f32"))
        return instruction(ptx(PTX[op]) if op in PTX else LIBRARY[op])

    def quick_exp(self, x: Tile, factor: float = 1) -> Tile:
        """exp(factor * x), with the error of rounding x once more."""
        return self("exp2", self("mul", x, constant(factor / math.log(2), np.float32)))

    def divide(self, op: str, build: Callable[..., Any], x: Tile, y: Tile) -> Tile:
        """With XLA's results where LLVM has none."""
        number = lambda k: constant(np.array(k).astype(x.array.dtype), x.array.dtype)
        by_zero = unsafe = self("eq", y, number(0))
        if x.array.dtype.kind == "i":
            unsafe = self("bit_or", unsafe, self("bit_and", self("eq", x, number(-(2**31))), self("eq", y, number(-1))))
        result = self.tiles.instruction(build, lambda *xs: OPS[op].lower(xs), x, self("select", unsafe, number(1), y))
        return self("select", by_zero, number(-1) if op == "div" else x, result)

    def power(self, x: Tile, power: int) -> Tile:
        one, result = constant(1, x.array.dtype), None
        for place in range(abs(power).bit_length()):
            x = self("square", x) if place else x
            if abs(power) >> place & 1:
                result = self("mul", result, x) if result else x
        return one if result is None else result if power > 0 else self("div", one, result)

    def convert(self, x: Tile, dtype: Any) -> Tile:
        source, dtype = x.array.dtype, np.dtype(dtype)
        meaning = partial(lax.convert_element_type, new_dtype=dtype)
        if source == dtype:
            return x
        if dtype == np.bool_:
            return self("ne", x, constant(0, source))
        if source == np.bool_:
            return self("select", x, constant(1, dtype), constant(0, dtype))
        if source.kind in "iu" and dtype.kind in "iu":
            return self.tiles.instruction(lambda register: register, meaning, x, dtype=dtype)
        if np.float32 not in (source, dtype):
            return self.convert(self.convert(x, np.float32), dtype)
        if dtype.kind in "iu":  # this saturates, and takes NaN to 0
            text = f"cvt.rzi.{'s' if dtype.kind == 'i' else 'u'}32.f32"
            return self.tiles.instruction(ptx(text, dtype), meaning, x, dtype=dtype)
        if dtype == jnp.bfloat16:
            return self.tiles.instruction(to_bfloat16, meaning, x, dtype=dtype)
        return self.tiles.map(meaning, x)


def unfused_product(a: Any, b: Any) -> Any:
    """For the interpreter, where XLA would fuse a plain product with a sum."""
    return jnp.where(jnp.isnan(a * b), jnp.nan, a * b)
