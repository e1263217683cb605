"""Finds the parts of an axis that a comparison of indices, such as a causal mask, lets a kernel skip.

Skipping is `stable`, not `exact`: a value that only meets a mask's zero is taken to be finite.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from eggjit.ir import DTYPES, OPS
from eggjit.ir.contraction import neutral
from eggjit.ir.types import KINDS, extremes, scalar
from eggjit.lower.kernel import Axis, Buffer, Index, Kernel, Value, cone

Linear = dict[Axis | None, int]  # the factor of each axis, and under None the constant


class Band(NamedTuple):
    """Only positions from `row + low` to `row + high`, both included, matter. None is no bound."""

    row: Axis
    low: int | None
    high: int | None


class Assumed(float):
    """A number that holds unless some unknown operand is not finite. It may really be NaN."""


def bands(kernel: Kernel) -> dict[Axis, Band]:
    """The axes, other than rows, whose loops may all be cut down to a band.

    For given rows, every stage and `reduce` over the axis must visit the same positions: at least the band, and at
    least one, so that a row with nothing visible is still NaN. Only crossing stages store outputs along such an
    axis. They must start from their neutral element everywhere.
    """
    found: dict[Axis, Band] = {}
    for (axis, row), tests in comparisons(kernel).items():
        # A comparison can only change its answer next to the distance at which its sides are equal.
        edges = sorted({edge + side for _, edge in tests.values() for side in (-1, 0, 1)})
        idle = [is_idle(kernel, axis, {test: decided(test, *tests[test], at) for test in tests}) for at in edges]
        if all(idle) or not (idle[0] or idle[-1]):
            continue
        first, last = idle.index(False), len(idle) - 1 - idle[::-1].index(False)
        low, high = edges[first - 1] + 1 if first else None, edges[last + 1] - 1 if idle[-1] else None
        found.setdefault(axis, Band(row, low, high))
    return found


def comparisons(kernel: Kernel) -> dict[tuple[Axis, Axis], dict[Value, tuple[int, int]]]:
    """By axis and row, the comparisons whose left side less their right is `sign * (axis - row - edge)`."""
    forms: dict[Value, Linear] = {}
    found: dict[tuple[Axis, Axis], dict[Value, tuple[int, int]]] = {}
    for value in kernel.values:
        if not all(arg in forms for arg in value.args):
            continue
        args = [forms[arg] for arg in value.args]
        if value.op in ("lt", "le", "gt", "ge", "eq", "ne"):
            form = plus(args[0], args[1], -1)
            offset, axes = form.pop(None, 0), sorted((a for a in form if a), key=lambda a: a in kernel.rows)
            is_distance = [a in kernel.rows for a in axes] == [False, True] and sorted(form.values()) == [-1, 1]
            if is_distance:
                found.setdefault((axes[0], axes[1]), {})[value] = form[axes[0]], -offset * form[axes[0]]
        elif KINDS[value.dtype] in "iu" and (linear := linear_form(value, args)) and fits(linear, value.dtype):
            forms[value] = linear
    return found


def linear_form(value: Value, args: list[Linear]) -> Linear | None:
    match value.op:
        case "index":
            return {value.attrs[0]: 1}
        case "constant":
            return {None: value.attrs[0]}
        case "convert":
            return args[0]
        case "neg":
            return plus({}, args[0], -1)
        case "add" | "sub":
            return plus(args[0], args[1], 1 if value.op == "add" else -1)
    return None


def plus(a: Linear, b: Linear, factor: int) -> Linear:
    return {key: a.get(key, 0) + factor * b.get(key, 0) for key in a | b}


def fits(form: Linear, dtype: str) -> bool:
    """Whether it never wraps around."""
    reaches = [factor * (axis.size - 1) for axis, factor in form.items() if axis]
    low, high = (form.get(None, 0) + sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
    return extremes(dtype)[0] <= low and high <= extremes(dtype)[1]


def decided(test: Value, sign: int, edge: int, distance: int) -> bool:
    gap = sign * (distance - edge)
    return {"lt": gap < 0, "le": gap <= 0, "gt": gap > 0, "ge": gap >= 0, "eq": gap == 0, "ne": gap != 0}[test.op]


def is_idle(kernel: Kernel, axis: Axis, answers: dict[Value, bool]) -> bool:
    """Whether a position of `axis` at which the comparisons give these answers leaves no trace in the outputs."""
    known: dict[Value, Any] = dict(answers)
    held: dict[tuple[Buffer, Index], Any] = {}  # scratch elements with a known value
    spanned: dict[Buffer, int] = {}  # the dimension of a scratch buffer that is written only within the band
    is_neutral = lambda term, reducer: known.get(term) == neutral(reducer, term.dtype)
    for stage in kernel.stages:
        for buffer, index, term, combine in stage.stores:
            for value in (value for value in cone([term]) if value not in known):
                if value.op == "load":
                    if value.attrs[0] in spanned and value.attrs[1][spanned[value.attrs[0]]] is not axis:
                        return False
                    known[value] = held.get(value.attrs)
                elif value.op == "reduce":
                    vanishes, is_over_axis = is_neutral(value.args[0], value.attrs[0]), axis in value.attrs[1]
                    if is_over_axis and not vanishes:
                        return False
                    known[value] = known[value.args[0]] if vanishes and not is_over_axis else None
                else:
                    known[value] = propagated(value, [known[arg] for arg in value.args])
            if axis not in stage.axes:
                continue
            vanishes = combine is not None and is_neutral(term, combine)
            if axis in index and buffer in kernel.scratch:
                spanned[buffer] = index.index(axis)
                held[buffer, index] = known[term] if vanishes or not combine else None
            elif not vanishes or (axis in index and stage.reduced.isdisjoint(kernel.rows)):
                return False
    return True


def propagated(value: Value, args: list[Any]) -> Any:
    """The value's number, if the numbers among its operands decide it. None stands for any other."""
    op, is_float = value.op, KINDS[value.dtype] == "f"
    if op in ("constant", "index"):
        return value.attrs[0] if op == "constant" else None
    if op == "select":
        if args[0] is not None:
            return args[1] if args[0] else args[2]
        return (Assumed(args[1]) if is_float else args[1]) if args[1] is not None and args[1] == args[2] else None
    if None in args or op in ("product", "fma"):
        number = absorbed(op, *args)
        return Assumed(number) if is_float and number is not None else number
    with np.errstate(all="ignore"):
        operands = [np.asarray(x).astype(DTYPES[arg.dtype]) for x, arg in zip(args, value.args)]
        number = scalar(OPS[op].evaluate(operands, *value.attrs), value.dtype)
    if not any(isinstance(x, Assumed) for x in args):
        return number
    # A test could tell a NaN from the number, and a pole the sign of a zero.
    return (
        Assumed(number) if is_float and op != "pow" and (math.isfinite(number) or any(map(math.isinf, args))) else None
    )


def absorbed(op: str, a: Any, b: Any = None, c: Any = None) -> Any:
    """The result of an op where one operand is enough to tell it."""
    if op == "fma":
        return c if 0 in (a, b) else absorbed("add", None if None in (a, b) else a * b, c)
    if op in ("mul", "product", "bit_and"):
        return 0 if 0 in (a, b) else None
    if op == "bit_or":
        return True if a is True or b is True else None
    if op == "div":
        return 0.0 if a == 0 and isinstance(a, float) else None
    if op in ("add", "sub") and (a is None) != (b is None):
        number = a if b is None else b if op == "add" else -b
        return number if math.isinf(number) else None
    return None
