"""Scalar programs as z3 terms over IEEE floats and bit-vectors."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import z3

from eggjit.ir import DTYPES, Node, Program, Type

EFFORT = 3_000_000  # z3's count of steps, so that a verdict does not depend on the machine
FLOATS = {"f16": (5, 11), "bf16": (8, 8), "f32": (8, 24), "f64": (11, 53)}
NEAREST = z3.RNE()


class Undecided(Exception):
    """z3 spent its effort."""


def sort_of(kind: Type) -> Any:
    """A complex number is only its bits."""
    if kind.kind == "f":
        return z3.FPSort(*FLOATS[kind.dtype])
    return z3.BitVecSort(1 if kind.kind == "b" else 8 * DTYPES[kind.dtype].itemsize)


def constant(value: Any, kind: Type) -> Any:
    sort, array = sort_of(kind), np.array(value, DTYPES[kind.dtype])
    bits = int.from_bytes(array.tobytes(), sys.byteorder)
    return z3.fpBVToFP(z3.BitVecVal(bits, 8 * array.itemsize), sort) if kind.kind == "f" else z3.BitVecVal(bits, sort)


def bit(condition: Any) -> Any:
    return z3.If(condition, z3.BitVecVal(1, 1), z3.BitVecVal(0, 1))


def float_maximum(x: Any, y: Any) -> Any:
    takes_x = z3.Or(z3.fpIsNaN(x), x > y, z3.And(z3.fpEQ(x, y), z3.fpIsPositive(x)))
    return z3.If(takes_x, x, y)


def integer_ops(less: Callable[..., Any], divide: Callable[..., Any], remainder: Callable[..., Any]) -> dict[str, Any]:
    return {
        **{name: getattr(operator, name) for name in ("neg", "add", "sub", "mul")},
        "bit_not": operator.invert, "bit_and": operator.and_, "bit_or": operator.or_, "bit_xor": operator.xor,
        "shift_left": operator.lshift, "shift_right_arithmetic": operator.rshift, "shift_right_logical": z3.LShR,
        "square": lambda x: x * x,
        "abs": lambda x: z3.If(less(x, 0), -x, x),
        "sign": lambda x: z3.If(x == 0, x, z3.If(less(x, 0), z3.BitVecVal(-1, x.size()), 1)),
        "div": lambda x, y: z3.If(y == 0, -1, divide(x, y)),
        "rem": lambda x, y: z3.If(y == 0, x, remainder(x, y)),
        "maximum": lambda x, y: z3.If(less(x, y), y, x),
        "minimum": lambda x, y: z3.If(less(x, y), x, y),
        "eq": lambda x, y: bit(x == y), "ne": lambda x, y: bit(x != y),
        "lt": lambda x, y: bit(less(x, y)), "le": lambda x, y: bit(z3.Not(less(y, x))),
        "gt": lambda x, y: bit(less(y, x)), "ge": lambda x, y: bit(z3.Not(less(x, y))),
    }  # fmt: skip


FLOAT_OPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("neg", "add", "sub", "mul")},
    **{name: lambda x, y, name=name: bit(getattr(operator, name)(x, y)) for name in ("lt", "le", "gt", "ge")},
    "div": operator.truediv,
    "abs": z3.fpAbs,
    "square": lambda x: x * x,
    "sqrt": lambda x: z3.fpSqrt(NEAREST, x),
    "floor": lambda x: z3.fpRoundToIntegral(z3.RTN(), x),
    "ceil": lambda x: z3.fpRoundToIntegral(z3.RTP(), x),
    "round_even": lambda x: z3.fpRoundToIntegral(NEAREST, x),
    "round_away": lambda x: z3.fpRoundToIntegral(z3.RNA(), x),
    "is_finite": lambda x: bit(z3.Not(z3.Or(z3.fpIsNaN(x), z3.fpIsInf(x)))),
    "maximum": float_maximum,
    "minimum": lambda x, y: -float_maximum(-x, -y),
    "eq": lambda x, y: bit(z3.fpEQ(x, y)),
    "ne": lambda x, y: bit(z3.fpNEQ(x, y)),
}
UNSIGNED_OPS = integer_ops(z3.ULT, z3.UDiv, z3.URem)
MEANINGS: dict[str, dict[str, Any]] = {
    "b": UNSIGNED_OPS,
    "u": UNSIGNED_OPS,
    "i": integer_ops(operator.lt, operator.truediv, z3.SRem),
    "f": FLOAT_OPS,
    "c": {"neg": lambda x: x ^ (1 << x.size() - 1 | 1 << x.size() // 2 - 1)},
}


def term(node: Node, xs: list[Any], source: Type) -> Any:
    """An op with no meaning here is some unknown function, and a proof then holds for any."""
    meanings, sort = MEANINGS[source.kind], sort_of(node.type)
    if node.op == "full":
        return constant(node.attrs[0], node.type)
    if node.op == "select":
        return z3.If(xs[0] == 1, xs[1], xs[2])
    if node.op == "integer_pow" and node.attrs == (2,):
        return xs[0] * xs[0]
    if node.op == "convert" and source.kind in "biu" and node.type.kind in "iu":
        extend = z3.SignExt if source.kind == "i" else z3.ZeroExt
        return z3.Extract(sort.size() - 1, 0, extend(64, xs[0]))
    if node.op == "convert" and source.kind == "f" and node.type.dtype in ("f32", "f64"):
        return z3.fpFPToFP(NEAREST, xs[0], sort)
    if node.op in meanings:
        return meanings[node.op](*xs)
    return z3.Function(f"{node.op}{node.attrs} {source}", *(x.sort() for x in xs), sort)(*xs)


def difference(left: Program, right: Program) -> list[np.ndarray] | None:
    """Inputs on which z3 finds that the two differ, or None if it proves that there are none."""
    types = left.input_types
    words = [z3.BitVec(f"x{k}", 1 if t.kind == "b" else 8 * DTYPES[t.dtype].itemsize) for k, t in enumerate(types)]
    results = []
    for program in (left, right):
        values = [
            z3.fpBVToFP(word, sort) if z3.is_fp_sort(sort := sort_of(t)) else word for word, t in zip(words, types)
        ]
        for node in program.nodes[len(values) :]:
            values.append(term(node, [values[k] for k in node.args], (program.operand_types(node) or [node.type])[0]))
        results.append(values[program.outputs[0]])
    solver = z3.Solver()
    solver.set("rlimit", EFFORT)
    solver.add(z3.Distinct(*results))  # on floats this tells the zeros apart, and knows one NaN
    if (answer := solver.check()) == z3.unsat:
        return None
    if answer == z3.unknown:
        raise Undecided(f"z3 gave up on {', '.join(map(str, types))}")
    bits = [solver.model().eval(word, model_completion=True).as_long() for word in words]
    return [np.ndarray((), DTYPES[t.dtype], n.to_bytes(t.bytes, sys.byteorder)) for n, t in zip(bits, types)]
