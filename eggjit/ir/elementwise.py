"""Ops that map over operands of one shape."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax import lax

from eggjit.ir.op import Nest, define, is_dtype, is_int, require
from eggjit.ir.types import DTYPES, KINDS, Type, extremes, type_of, widened

Array = np.ndarray


def special(name: str) -> Callable[[Array], Array]:
    def call(x: Array) -> Array:
        import scipy.special  # slow to import, and only the interpreter needs it

        return getattr(scipy.special, name)(x)

    return call


def divide(x: Array, y: Array) -> Array:
    if x.dtype.kind in "fc":
        return x / y
    safe = np.where(y == 0, 1, y).astype(y.dtype)
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, safe)) // safe)


def remainder(x: Array, y: Array) -> Array:
    return np.fmod(x, y) if x.dtype.kind == "f" else np.where(y == 0, x, np.fmod(x, y))


def maximum(x: Array, y: Array) -> Array:
    return np.where(x == y, np.where(np.signbit(x), y, x), np.maximum(x, y))  # -0 is below +0


def minimum(x: Array, y: Array) -> Array:
    return np.where(x == y, np.where(np.signbit(x), x, y), np.minimum(x, y))


def round_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def shift(kind: str, function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    """NumPy shifts everything out when the amount is out of range, as XLA does."""
    return lambda x, y: function(*(z.astype(f"{kind}{z.itemsize}") for z in (x, y)))


def convert(xs: Sequence[Array], dtype: str) -> Array:
    x = widened(xs[0])
    if x.dtype.kind != "f" or KINDS[dtype] not in "iu":
        return x.astype(DTYPES[dtype])
    low, high = (np.array(bound, DTYPES[dtype]) for bound in extremes(dtype))
    return np.where(x >= high, high, np.where(x <= low, low, np.nan_to_num(x).astype(DTYPES[dtype])))


def integer_pow(xs: Sequence[Array], power: int) -> Array:
    """By squaring, with each product rounded, as JAX lowers it."""
    base, result, left = xs[0], None, abs(power)
    while left:
        result = result if not left & 1 else base if result is None else result * base
        base, left = base * base, left >> 1
    one = np.ones_like(xs[0])
    return np.asarray(one if result is None else result if power > 0 else one / result)


def same_type(name: str, kinds: str, types: Sequence[Type]) -> Type:
    first = types[0]
    if any(t != first for t in types) or first.kind not in kinds:
        require(False, f"`{name}` cannot take {' and '.join(map(str, types))}")
    return first


def nest(types: Sequence[Type], *_: Any) -> Nest:
    shape = types[0].shape
    return Nest(shape, len(shape), (tuple(range(len(shape))),) * len(types))


# name: operands, the kinds of dtype, meaning, lowering, work
MAPS: dict[str, tuple[int, str, Callable[..., Any], Callable[..., Any], float]] = {
    "neg": (1, "iufc", np.negative, lax.neg, 1),
    "abs": (1, "if", np.abs, lax.abs, 1),
    "sign": (1, "iuf", lambda x: np.where(x == 0, x, np.sign(x)), lax.sign, 3),
    "floor": (1, "f", np.floor, lax.floor, 1),
    "ceil": (1, "f", np.ceil, lax.ceil, 1),
    "round_even": (1, "f", np.rint, partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN), 1),
    "round_away": (1, "f", round_away, lax.round, 4),
    "square": (1, "iuf", np.square, lax.square, 1),
    "sqrt": (1, "f", np.sqrt, lax.sqrt, 10),
    "rsqrt": (1, "f", lambda x: 1 / np.sqrt(x), lax.rsqrt, 10),
    "exp": (1, "f", np.exp, lax.exp, 14),
    "exp2": (1, "f", np.exp2, lax.exp2, 14),
    "expm1": (1, "f", np.expm1, lax.expm1, 22),
    "log": (1, "f", np.log, lax.log, 24),
    "log1p": (1, "f", np.log1p, lax.log1p, 30),
    "tanh": (1, "f", np.tanh, lax.tanh, 24),
    "logistic": (1, "f", special("expit"), lax.logistic, 24),
    "erf": (1, "f", special("erf"), lax.erf, 30),
    "erfc": (1, "f", np.vectorize(math.erfc, otypes=[float]), lax.erfc, 45),
    "sin": (1, "f", np.sin, lax.sin, 30),
    "cos": (1, "f", np.cos, lax.cos, 30),
    "tan": (1, "f", np.tan, lax.tan, 70),
    "asin": (1, "f", np.arcsin, lax.asin, 50),
    "acos": (1, "f", np.arccos, lax.acos, 50),
    "atan": (1, "f", np.arctan, lax.atan, 40),
    "sinh": (1, "f", np.sinh, lax.sinh, 36),
    "cosh": (1, "f", np.cosh, lax.cosh, 26),
    "asinh": (1, "f", np.arcsinh, lax.asinh, 60),
    "acosh": (1, "f", np.arccosh, lax.acosh, 50),
    "atanh": (1, "f", np.arctanh, lax.atanh, 42),
    "is_finite": (1, "f", np.isfinite, lax.is_finite, 2),
    "bit_not": (1, "biu", np.invert, lax.bitwise_not, 1),
    "add": (2, "iufc", np.add, lax.add, 1),
    "sub": (2, "iufc", np.subtract, lax.sub, 1),
    "mul": (2, "iufc", np.multiply, lax.mul, 1),
    "div": (2, "iufc", divide, lax.div, 8),
    "rem": (2, "iuf", remainder, lax.rem, 100),
    "pow": (2, "f", np.power, lax.pow, 100),
    "atan2": (2, "f", np.arctan2, lax.atan2, 40),
    "maximum": (2, "iuf", maximum, lax.max, 3),
    "minimum": (2, "iuf", minimum, lax.min, 3),
    "bit_and": (2, "biu", np.bitwise_and, lax.bitwise_and, 1),
    "bit_or": (2, "biu", np.bitwise_or, lax.bitwise_or, 1),
    "bit_xor": (2, "biu", np.bitwise_xor, lax.bitwise_xor, 1),
    "shift_left": (2, "iu", shift("u", np.left_shift), lax.shift_left, 1),
    "shift_right_logical": (2, "iu", shift("u", np.right_shift), lax.shift_right_logical, 1),
    "shift_right_arithmetic": (2, "iu", shift("i", np.right_shift), lax.shift_right_arithmetic, 1),
    "eq": (2, "biuf", np.equal, lax.eq, 1),
    "ne": (2, "biuf", np.not_equal, lax.ne, 1),
    "lt": (2, "biuf", np.less, lax.lt, 1),
    "le": (2, "biuf", np.less_equal, lax.le, 1),
    "gt": (2, "biuf", np.greater, lax.gt, 1),
    "ge": (2, "biuf", np.greater_equal, lax.ge, 1),
}
PREDICATES = {"is_finite", "eq", "ne", "lt", "le", "gt", "ge"}
COMMUTATIVE = {"add", "mul", "maximum", "minimum", "bit_and", "bit_or", "bit_xor", "eq", "ne"}


def define_map(name: str, arity: int, kinds: str, meaning: Any, lowering: Any, work: float) -> None:
    def infer(types: Sequence[Type]) -> Type:
        operand = same_type(name, kinds, types)
        return Type(operand.shape, "bool") if name in PREDICATES else operand

    def evaluate(xs: Sequence[Array]) -> Array:
        return np.asarray(meaning(*map(widened, xs))).astype(DTYPES[infer([type_of(x) for x in xs]).dtype])

    permute = (lambda order: ()) if name in COMMUTATIVE else None
    define(name, arity, {}, infer, evaluate, lambda xs: lowering(*xs), work, nest, permute=permute, tags="elementwise")


def infer_select(types: Sequence[Type]) -> Type:
    require(types[0] == Type(types[1].shape, "bool"), "`select` needs a bool condition of its operands' shape")
    return same_type("select", "biufc", types[1:])


def infer_convert(types: Sequence[Type], dtype: str) -> Type:
    require(types[0].kind != "c" or KINDS[dtype] == "c", "`convert` cannot drop an imaginary part")
    return Type(types[0].shape, dtype)


for name, row in MAPS.items():
    define_map(name, *row)

define("select", 3, {}, infer_select, lambda xs: np.where(*xs), lambda xs: lax.select(*xs), 1, nest, tags="elementwise")
define(
    "convert", 1, {"dtype": is_dtype}, infer_convert, convert,
    lambda xs, dtype: lax.convert_element_type(xs[0], DTYPES[dtype]), 1, nest,
    is_identity=lambda types, dtype: types[0].dtype == dtype, tags="elementwise",
)  # fmt: skip
define(
    "integer_pow", 1, {"power": is_int},
    lambda types, power: same_type("integer_pow", "iuf" if power >= 0 else "f", types), integer_pow,
    lambda xs, power: lax.integer_pow(xs[0], power), 2, nest,
    is_identity=lambda types, power: power == 1, tags="elementwise",
)  # fmt: skip
