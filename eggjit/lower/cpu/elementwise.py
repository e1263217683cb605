"""Elementwise ops on vectors, with the meaning that XLA gives them on a CPU.

No result is poison, and no instruction has a fast-math flag, so a value rounds alike at every lane count.
"""

import math
from collections.abc import Callable
from functools import partial

from eggjit.lower.cpu import functions
from eggjit.lower.cpu.builder import BITS, FLOATS, SIGNED, UNSIGNED, Builder, Vector
from eggjit.lower.cpu.runtime import host_features

Emitter = Callable[..., Vector]  # takes the builder, the operands, then the attributes


def supported(op: str, dtype: str) -> bool:
    """Whether `apply` takes operands of this dtype. For `select`, that is the dtype of the two choices."""
    # Without these instructions LLVM calls a compiler's support library, which the process need not have.
    converts_f16 = not host_features().isdisjoint({"f16c", "neon"})
    return (op, dtype) in _EMITTERS and (dtype != "f16" or converts_f16)


def apply(builder: Builder, op: str, *args: Vector, attrs: tuple = ()) -> Vector:
    dtype, lanes = args[-1].dtype, args[-1].lanes
    if not supported(op, dtype):
        raise ValueError(f"The CPU back end has no {op} for {dtype}. Ask supported() first, and leave it to XLA.")
    values = args[1:] if op == "select" else args
    if any(arg.lanes != lanes for arg in args) or any(value.dtype != dtype for value in values):
        found = ", ".join(f"{arg.lanes} x {arg.dtype}" for arg in args)
        raise ValueError(f"The operands of {op} differ in type: {found}. Splat or convert them first.")
    emit = _EMITTERS[op, dtype]
    if dtype in ("f16", "bf16") and op not in _NEEDS_NO_ROUNDING:
        return _round(builder, emit(builder, *(arg._replace(dtype="f32") for arg in args)), dtype)
    return emit(builder, *args, *attrs)


def fold(builder: Builder, op: str, vector: Vector) -> Vector:
    """Reduce to one lane: combine the low half with the high half, again and again, then the odd lanes left out."""
    if vector.lanes == 1:
        return vector
    half = vector.lanes // 2
    low, high = (builder.shuffle(vector, range(start, start + half)) for start in (0, half))
    total = fold(builder, op, apply(builder, op, low, high))
    return apply(builder, op, total, builder.shuffle(vector, [2 * half])) if vector.lanes % 2 else total


def running_extreme(b: Builder, op: str, x: Vector, best: Vector) -> Vector:
    """`maximum` or `minimum` of floats, in fewer x86 instructions than LLVM's, and with a shorter wait for `best`."""
    is_max, sign = op == "maximum", 1 << (BITS[x.dtype] - 1)
    bits = b.bits(b.select(b.compare("ogt" if is_max else "olt", x, best), x, best))  # a NaN in `best` stays
    # A maximum is negative only if both are, and a minimum if either is. That settles two zeros.
    mask = b.binary("or", b.bits(x), sign - 1) if is_max else b.binary("and", b.bits(x), sign)
    result = b.cast("bitcast", b.binary("and" if is_max else "or", bits, mask), x.dtype)
    return b.select(b.compare("uno", x, x), x, result)


# Conversions


def _round(b: Builder, x: Vector, dtype: str) -> Vector:
    """Round an f32 to f16 or bf16, ties to even."""
    if dtype == "f16":
        half = f"<{x.lanes} x half>"
        narrow = b.assign(f"fptrunc {x.typed} to {half}")
        return Vector(b.assign(f"fpext {half} {narrow} to {x.type}"), dtype, x.lanes)
    bits = b.bits(x)
    odd = b.binary("and", b.binary("lshr", bits, 16), 1)
    rounded = b.binary("and", b.binary("add", b.binary("add", bits, 0x7FFF), odd), 0xFFFF0000)
    return b.select(b.compare("uno", x, x), math.nan, b.cast("bitcast", rounded, dtype))


def _convert(b: Builder, x: Vector, dtype: str) -> Vector:
    if not supported("convert", dtype):
        raise ValueError(f"The CPU back end cannot convert to {dtype}. Ask supported() first, and leave it to XLA.")
    if dtype == x.dtype:
        return x
    if dtype == "bool":
        return _EMITTERS["ne", x.dtype](b, x, 0)
    if dtype in ("f16", "bf16"):
        return _round(b, _convert(b, x, "f32"), dtype)
    if x.dtype in FLOATS and dtype not in FLOATS:
        return _saturate(b, x._replace(dtype="f64" if x.dtype == "f64" else "f32"), dtype)
    if x.dtype not in FLOATS and dtype in FLOATS:
        return b.cast("sitofp" if x.dtype in SIGNED else "uitofp", x, dtype)
    if x.type == x._replace(dtype=dtype).type:
        return x._replace(dtype=dtype)
    if dtype in FLOATS:
        return b.cast("fpext" if dtype == "f64" else "fptrunc", x, dtype)
    return b.cast("trunc" if BITS[dtype] < BITS[x.dtype] else "sext" if x.dtype in SIGNED else "zext", x, dtype)


def _saturate(b: Builder, x: Vector, dtype: str) -> Vector:
    """Float to integer. LLVM's own saturating conversion goes lane by lane on x86."""
    lowest = -(1 << (BITS[dtype] - 1)) if dtype in SIGNED else 0
    beyond = lowest + (1 << BITS[dtype])
    result = b.cast("fptosi" if dtype in SIGNED else "fptoui", x, dtype)  # poison only in lanes replaced below
    result = b.select(b.compare("ole", x, lowest), lowest, result)
    result = b.select(b.compare("oge", x, beyond), beyond - 1, result)
    return b.select(b.compare("uno", x, x), 0, result)


# Floats


def _float_sign(b: Builder, x: Vector) -> Vector:
    return b.select(b.compare("one", x, 0), b.intrinsic("copysign", b.like(x, 1), x), x)


def _integer_pow(b: Builder, x: Vector, exponent: int) -> Vector:
    """Square and multiply, in the order that JAX does."""
    if exponent < 0:
        if x.dtype not in FLOATS:
            raise ValueError(f"An {x.dtype} cannot be raised to the power {exponent}. Convert it to a float first.")
        return apply(b, "div", b.like(x, 1), _integer_pow(b, x, -exponent))
    product = None
    while exponent:
        if exponent & 1:
            product = x if product is None else apply(b, "mul", product, x)
        if exponent := exponent >> 1:
            x = apply(b, "mul", x, x)
    return b.like(x, 1) if product is None else product


# Integers


def _divide(opcode: str, b: Builder, x: Vector, y: Vector) -> Vector:
    """x / 0 has every bit set and x % 0 is x. The lowest integer over -1 is itself, with no remainder."""
    by_zero = traps = b.compare("eq", y, 0)
    if x.dtype in SIGNED:
        overflows = b.binary("and", b.compare("eq", x, 1 << (BITS[x.dtype] - 1)), b.compare("eq", y, -1))
        traps = b.binary("or", by_zero, overflows)
    return b.select(by_zero, -1 if opcode.endswith("div") else x, b.binary(opcode, x, b.select(traps, 1, y)))


def _shift(opcode: str, b: Builder, x: Vector, count: Vector) -> Vector:
    """A count of the width or more, or a negative one, shifts every bit out."""
    if opcode == "ashr":
        return b.binary(opcode, x, b.intrinsic("umin", count, BITS[x.dtype] - 1))
    return b.select(b.compare("uge", count, BITS[x.dtype]), 0, b.binary(opcode, x, count))


# The tables


def _binary(opcode: str) -> Emitter:
    return lambda b, x, y: b.binary(opcode, x, y)


def _intrinsic(name: str) -> Emitter:
    return lambda b, *args: b.intrinsic(name, *args)


def _comparisons(*predicates: str) -> dict[str, Emitter]:
    compare = lambda predicate, b, x, y: b.compare(predicate, x, y)
    return {op: partial(compare, predicate) for op, predicate in zip(_COMPARISONS, predicates, strict=True)}


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

# On 16-bit floats these are exact, or do their own rounding.
_NEEDS_NO_ROUNDING = {*_COMPARISONS, "select", "convert", "integer_pow", "is_finite", "maximum", "minimum"}
_NEEDS_NO_ROUNDING |= {"neg", "abs", "sign", "floor", "ceil", "round_even", "round_away"}

_ANY: dict[str, Emitter] = {"select": Builder.select, "convert": _convert}

_BITWISE: dict[str, Emitter] = {
    "bit_not": lambda b, x: b.binary("xor", x, -1),
    "bit_and": _binary("and"),
    "bit_or": _binary("or"),
    "bit_xor": _binary("xor"),
}

_BOOL: dict[str, Emitter] = {
    **_BITWISE,
    **_comparisons("eq", "ne", "ult", "ule", "ugt", "uge"),
    "add": _binary("or"),
    "mul": _binary("and"),
    "maximum": _binary("or"),
    "minimum": _binary("and"),
    "fma": lambda b, x, y, z: b.binary("or", b.binary("and", x, y), z),
}

_INTEGER: dict[str, Emitter] = {
    **_BITWISE,
    "neg": lambda b, x: b.binary("sub", b.like(x, 0), x),
    "square": lambda b, x: b.binary("mul", x, x),
    "add": _binary("add"),
    "sub": _binary("sub"),
    "mul": _binary("mul"),
    "fma": lambda b, x, y, z: b.binary("add", b.binary("mul", x, y), z),
    "integer_pow": _integer_pow,
    "shift_left": partial(_shift, "shl"),
    "shift_right_logical": partial(_shift, "lshr"),
    "shift_right_arithmetic": partial(_shift, "ashr"),
}

_SIGNED: dict[str, Emitter] = {
    **_INTEGER,
    **_comparisons("eq", "ne", "slt", "sle", "sgt", "sge"),
    "abs": lambda b, x: b.intrinsic("smax", x, apply(b, "neg", x)),
    "sign": lambda b, x: b.intrinsic("smax", b.intrinsic("smin", x, 1), -1),
    "div": partial(_divide, "sdiv"),
    "rem": partial(_divide, "srem"),
    "maximum": _intrinsic("smax"),
    "minimum": _intrinsic("smin"),
}

_UNSIGNED: dict[str, Emitter] = {
    **_INTEGER,
    **_comparisons("eq", "ne", "ult", "ule", "ugt", "uge"),
    "abs": lambda b, x: x,
    "sign": lambda b, x: b.intrinsic("umin", x, 1),
    "div": partial(_divide, "udiv"),
    "rem": partial(_divide, "urem"),
    "maximum": _intrinsic("umax"),
    "minimum": _intrinsic("umin"),
}

_FLOAT: dict[str, Emitter] = {
    **{op: partial(functions.evaluate, op) for op in functions.FUNCTIONS},
    **_comparisons("oeq", "une", "olt", "ole", "ogt", "oge"),
    "neg": lambda b, x: x._replace(name=b.assign(f"fneg {x.typed}")),
    "abs": _intrinsic("fabs"),
    "sign": _float_sign,
    "floor": _intrinsic("floor"),
    "ceil": _intrinsic("ceil"),
    "round_even": _intrinsic("roundeven"),
    "round_away": _intrinsic("round"),
    "square": lambda b, x: b.binary("fmul", x, x),
    "sqrt": _intrinsic("sqrt"),
    "is_finite": lambda b, x: b.compare("olt", b.intrinsic("fabs", x), math.inf),
    "add": _binary("fadd"),
    "sub": _binary("fsub"),
    "mul": _binary("fmul"),
    "div": _binary("fdiv"),
    "fma": _intrinsic("fmuladd"),
    "maximum": _intrinsic("maximum"),
    "minimum": _intrinsic("minimum"),
    "integer_pow": _integer_pow,
}

_EMITTERS: dict[tuple[str, str], Emitter] = {
    (op, dtype): emit
    for dtypes, table in ((["bool"], _BOOL), (SIGNED, _SIGNED), (UNSIGNED, _UNSIGNED), (FLOATS, _FLOAT))
    for dtype in dtypes
    for op, emit in (_ANY | table).items()
}
