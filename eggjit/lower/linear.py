"""Integers that are a linear function of the positions on a kernel's axes."""

import math
from functools import lru_cache

from eggjit.ir.types import KINDS, extremes
from eggjit.lower.kernel import Axis, Value

Linear = dict[Axis | None, int]  # the factor of each axis, and under None the constant

FOLLOWED = ("index", "constant", "convert", "neg", "add", "sub", "mul", "maximum", "minimum")


@lru_cache(maxsize=1 << 12)
def linear(value: Value) -> Linear | None:
    """None if it is no such function, or could wrap around, at any position within the axes."""
    if KINDS[value.dtype] not in "iu" or value.op not in FOLLOWED:
        return None
    args = [form for form in map(linear, value.args) if form is not None]
    form = combined(value, args) if len(args) == len(value.args) else None
    return form if form is not None and stays_within(form, *extremes(value.dtype)) else None


def combined(value: Value, args: list[Linear]) -> Linear | None:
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
        case "maximum" | "minimum":  # a clamp that never acts
            sign = 1 if value.op == "maximum" else -1
            return args[0] if stays_within(plus({}, plus(args[0], args[1], -1), sign), 0, math.inf) else None
    constant, other = sorted(args, key=any)
    return None if any(constant) else plus({}, other, constant.get(None, 0))


def plus(a: Linear, b: Linear, factor: int) -> Linear:
    return {key: a.get(key, 0) + factor * b.get(key, 0) for key in a | b}


def stays_within(form: Linear, least: int, greatest: float) -> bool:
    reaches = [factor * (axis.size - 1) for axis, factor in form.items() if axis]
    low, high = (form.get(None, 0) + sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
    return least <= low and high <= greatest
