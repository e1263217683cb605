"""The running error bound of each op: the interpreter's value for an element, and how far rounding could move it."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from eggjit.ir import OPS, Node
from eggjit.ir.types import type_of, widened

Array = np.ndarray

SLACK = 4  # the small constant: each rounding counts this many times
ANYTHING = math.inf  # as an error: the element may have any value
NOT_FINITE = math.nan  # as an error: it may be NaN or either infinity

# Roundings in one elementwise op. The others make none.
ROUNDINGS = {"add": 1, "sub": 1, "convert": 1, "sqrt": 1, "rsqrt": 2, "erfc": 8}
ROUNDINGS |= dict.fromkeys(("exp", "exp2", "expm1", "log", "log1p", "tanh", "logistic", "erf", "pow"), 4)
ROUNDINGS |= dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan", "atan2"), 4)
ROUNDINGS |= dict.fromkeys(("sinh", "cosh", "asinh", "acosh", "atanh"), 4)
# Where a pole or a step may lie within the operands' errors.
BREAKS: dict[str, Callable[[Sequence[Array], Sequence[Array]], Array]] = {
    "rem": lambda xs, errors: (errors[0] > 0) | (errors[1] > 0),
    "pow": lambda xs, errors: ((errors[0] > 0) & (abs(xs[0]) <= errors[0])) | ((xs[0] < 0) & (errors[1] > 0)),
    "tan": lambda xs, errors: abs(np.cos(xs[0])) <= errors[0],
    "atan2": lambda xs, errors: (errors[0] + errors[1] > 0) & (abs(xs[0]) <= errors[0]) & (xs[1] <= errors[1]),
}
KEEP_NOT_FINITE = {"add", "sub", "neg", "abs"}


class Bounded(NamedTuple):
    value: Any
    error: Array
    reach: Array  # the most that a part of the product behind it could be, in any order; at least 1
    live: Array  # false at a structural zero


Rule = Callable[[Node, Sequence[Bounded], Array], Bounded]


def is_inexact(x: Any) -> bool:
    return type_of(x).kind in "fc"


def limits(x: Array) -> tuple[float, float, float]:
    """One rounding, with slack; what underflow can lose; and the greatest value. No back end flushes float16."""
    info = ml_dtypes.finfo(x.dtype)
    tiny = info.smallest_subnormal if x.dtype == np.float16 else info.smallest_normal
    return SLACK * float(info.eps) / 2, float(tiny), float(info.max)


def finite_part(x: Array) -> Array:
    return np.where(np.isfinite(x), x, 0.0)


def magnitude(x: Array) -> Array:
    return finite_part(abs(widened(x)).astype(float))


def plain(value: Any, error: Any = 0.0) -> Bounded:
    """A value that is no product and holds no structural zero."""
    reach = np.maximum(magnitude(value), 1) if is_inexact(value) else np.ones(value.shape)
    return Bounded(value, np.broadcast_to(error, value.shape), reach, np.ones(value.shape, bool))


def given(value: Any) -> Bounded:
    """An input or a constant. It is exact, but a subnormal may be read as zero."""
    if not is_inexact(value):
        return plain(value)
    return plain(value, subnormal_size(value))


def subnormal_size(x: Array) -> Array:
    size = magnitude(x)
    return np.where(size < limits(x)[1], size, 0.0)


def flushed_tie(value: Array, rival: Array) -> Array:
    """A back end may compare subnormals as zeros, and then give either as it was. `rival` is the other's size."""
    return np.where(magnitude(value) < limits(value)[1], rival, 0.0)


def either(flags: Sequence[Array]) -> Array:
    return reduce(np.logical_or, flags)


def apply(node: Node, xs: Sequence[Array]) -> Array:
    return np.asarray(OPS[node.op].evaluate([np.asarray(x) for x in xs], *node.attrs))


def same(x: Array, y: Array) -> Array:
    return (x == y) | ((x != x) & (y != y))


def short_of_overflow(value: Array, error: Array) -> Array:
    return np.where((magnitude(value) + error <= limits(value)[2]) | (error == 0), error, ANYTHING)


# Ops that only move elements


def moved(node: Node, xs: Sequence[Bounded], value: Array) -> Bounded:
    data, indices = (xs[:1], xs[1:]) if node.op == "gather" else (xs, [])
    if node.op == "pad":
        data = [xs[0], masked(xs[1])]
    if node.op == "scatter_set":
        data, indices = [masked(xs[0]), masked(xs[1])], xs[2:]
    error, reach, live = (apply(node, [*part, *(i.value for i in indices)]) for part in list(zip(*data))[1:])
    return Bounded(value, np.full(value.shape, ANYTHING) if any(i.error.any() for i in indices) else error, reach, live)


def masked(x: Bounded) -> Bounded:
    """An exact zero that a mask puts in place is structural."""
    return x._replace(live=x.live & ((widened(x.value) != 0) | (x.error != 0)))


def selected(node: Node, xs: Sequence[Bounded], value: Array) -> Bounded:
    mask, x, y = xs[0], masked(xs[1]), masked(xs[2])
    error, reach, live = (np.where(mask.value, a, b) for a, b in zip(x[1:], y[1:]))
    gap = abs(widened(x.value) - widened(y.value)) + x.error + y.error if is_inexact(value) else ANYTHING
    return Bounded(value, np.where(mask.error != 0, np.where(gap == gap, gap, ANYTHING), error), reach, live)


# Ops that rise or fall with each operand, so that the ends of the operands' intervals bound the result


def monotone(node: Node, xs: Sequence[Bounded], value: Array) -> Bounded:
    function = (lambda ends: ends[0]) if node.op == "convert" and is_inexact(value) else lambda ends: apply(node, ends)
    centres, errors = [widened(x.value) for x in xs], [finite_part(x.error) for x in xs]
    if node.op == "exp2":  # computed as exp(x * log(2))
        errors[0] = errors[0] + limits(value)[0] * magnitude(centres[0])
    ends = [(x - e, np.where(e == 0, x, x + e)) if e.any() else (x,) for x, e in zip(centres, errors)]  # -0 + 0 is 0
    corners = [function(corner) for corner in itertools.product(*ends)]
    is_steady = np.logical_and.reduce([same(widened(c.astype(value.dtype)), widened(value)) for c in corners])
    error = np.where(is_steady, 0.0, ANYTHING)
    if is_inexact(value):
        unit, tiny, _ = limits(value)
        centre, count = function(centres).astype(widened(value).dtype), ROUNDINGS.get(node.op, 0)
        spread = reduce(np.maximum, [abs(corner - centre) for corner in corners])
        spread = np.minimum(errors[0], 2) if node.op in ("sin", "cos") else spread
        if node.op in ("maximum", "minimum"):
            spread = spread + flushed_tie(value, np.maximum(*(subnormal_size(x.value) for x in xs)))
        spread = spread + count * (unit * (magnitude(value) + spread) + tiny)
        error = np.where(np.isfinite(value), short_of_overflow(value, spread), error)
    lost = either([~np.isfinite(x.error) for x in xs])
    if node.op in BREAKS:
        lost |= BREAKS[node.op](centres, errors)
    result = plain(value, np.where(lost, ANYTHING, error))
    if node.op not in KEEP_NOT_FINITE:
        return result
    traded = lost & ~either([np.isinf(x.error) for x in xs])
    reach = np.maximum(result.reach, reduce(np.maximum, [x.reach for x in xs]))
    return Bounded(value, np.where(traded, NOT_FINITE, result.error), reach, either([x.live for x in xs]))


def converted(node: Node, xs: Sequence[Bounded], value: Array) -> Bounded:
    (x,) = xs
    if x.value.dtype == bool:
        return masked(plain(value, np.minimum(x.error, 1) if is_inexact(value) else x.error))
    if value.dtype == bool:
        return equated(node, [x, plain(np.zeros_like(x.value))], value)
    if not is_inexact(x.value) and not is_inexact(value):
        return plain(value, x.error)._replace(live=x.live)
    return monotone(node, xs, value)._replace(live=x.live)


def equated(node: Node, xs: Sequence[Bounded], value: Array) -> Bounded:
    room = xs[0].error + xs[1].error
    gap = abs(widened(xs[0].value) - widened(xs[1].value)) if is_inexact(xs[0].value) else 0
    return plain(value, np.where(~np.isfinite(room) | ((room > 0) & (gap <= room)), ANYTHING, 0.0))


def extreme(node: Node, xs: Sequence[Bounded], value: Array) -> Bounded:
    """The greatest or least along some axes, or its position."""
    (x,), sign = xs, 1 if OPS[node.op].reducer == "maximum" else -1
    centre, error, axes = sign * widened(x.value), finite_part(x.error), node.attrs[0]
    low, middle, high = (np.max(centre + k * error, axes, initial=-math.inf, keepdims=True) for k in (-1, 0, 1))
    if "position" in OPS[node.op].tags:
        spread = np.where(((centre + error >= low).sum(axes) > 1) & error.any(axes), ANYTHING, 0.0)
    else:
        spread = finite_part(np.maximum(high - middle, middle - low)).reshape(value.shape)
        spread = spread + flushed_tie(value, subnormal_size(x.value).max(axes, initial=0))
    return plain(value, np.where(np.isfinite(x.error).all(axes), spread, ANYTHING))


def ranked(node: Node, xs: Sequence[Bounded], value: Array) -> Bounded:
    """A sorted value moves no further than the ends of the intervals do. Any doubt may change a position."""
    (x,), axis = xs, node.attrs[0]
    if node.op == "argsort":
        return plain(value, np.where((x.error != 0).any(axis, keepdims=True), ANYTHING, 0.0))
    centre, error = widened(x.value), finite_part(x.error)
    low, middle, high = (apply(node, [centre + k * error]) for k in (-1, 0, 1))
    spread = finite_part(np.maximum(high - middle, middle - low))
    spread = spread + flushed_tie(value, subnormal_size(x.value).max(axis, keepdims=True))
    return plain(value, np.where(np.isfinite(x.error).all(axis, keepdims=True), spread, ANYTHING))


# Sums of products


def contracted(
    function: Callable[..., Array], xs: Sequence[Bounded], value: Array, factors: int, in_turn: bool = False
) -> Bounded:
    """`function` sums products of `factors` elements. Its bound comes from applying it to magnitudes."""
    over = lambda parts: np.asarray(function([np.asarray(part, float) for part in parts]))
    (unit, tiny, greatest), is_half = limits(value), value.dtype == np.float16
    sizes, terms = [magnitude(x.value) for x in xs], over(np.ones(x.error.shape) for x in xs)
    size, outer = over(sizes), over(m + finite_part(x.error) for m, x in zip(sizes, xs))
    reach = np.maximum(over(x.reach for x in xs), 1)
    # Sums run in blocks, in float32 or wider. XLA's scatter adds one term after another, in their own type.
    additions = np.maximum(terms - 1, 0)
    summing = unit / SLACK * additions if in_turn else 0.0
    summing = np.maximum(summing, min(unit, SLACK * 2.0**-24) * np.sqrt(additions))
    error = outer - size + (factors * unit + summing) * outer + factors * tiny * (1 if is_half else reach)
    live = terms if all(x.live.all() for x in xs) else over(x.live for x in xs)
    if np.isfinite(value).all():
        error = short_of_overflow(value, error)
    else:
        overflows = abs(function([widened(x.value) for x in xs])) - error > greatest
        error = np.where(np.isfinite(value), short_of_overflow(value, error), np.where(overflows, 0.0, ANYTHING))
    if not is_half:  # another order may overflow
        error = np.where(SLACK * reach < greatest, error, ANYTHING)
    if not all(np.isfinite(x.value).all() for x in xs):
        spreads = over(x.live & np.isfinite(x.value) for x in xs) < live
        spared = over(np.isfinite(x.value) for x in xs) < terms  # unless it spreads, it met only structural zeros
        error = np.where(spreads & ~np.isfinite(value), NOT_FINITE, np.where(spared, ANYTHING, error))
    if any(np.isinf(x.error).any() for x in xs):
        error = np.where(over(~np.isinf(x.error) for x in xs) < terms, ANYTHING, error)
    return Bounded(value, error, reach, live > 0)


def reciprocal(x: Bounded) -> Bounded:
    size = abs(widened(x.value))
    error = np.where(x.error == 0, 0.0, np.where(x.error < size, x.error / size / (size - x.error), ANYTHING))
    return plain(np.asarray(1 / widened(x.value)), np.where(np.isnan(size) & (x.error == 0), 0.0, error))


def multiplied(node: Node, xs: Sequence[Bounded], value: Array) -> Bounded:
    if node.op == "div":
        xs = [xs[0], reciprocal(xs[1])]
    elif node.op != "mul":
        (power,) = node.attrs or (2,)
        if not power:
            return plain(value)
        xs = [xs[0] if power > 0 else reciprocal(xs[0])]
        return contracted(lambda parts: parts[0] ** abs(power), xs, value, abs(power))
    return contracted(math.prod, xs, value, 2 if value.dtype.kind == "c" else 1)


def summed(node: Node, xs: Sequence[Bounded], value: Array) -> Bounded:
    data, indices = ([masked(xs[0]), xs[1]], xs[2:]) if node.op == "scatter_add" else (xs, [])
    if any(i.error.any() for i in indices):
        return plain(value, ANYTHING)
    factors = xs[0].value.size // max(value.size, 1) if node.op == "reduce_prod" else len(data)
    function = lambda parts: apply(node, [*parts, *(i.value for i in indices)])
    return contracted(function, data, value, factors, in_turn=node.op == "scatter_add")


def solved(node: Node, xs: Sequence[Bounded], value: Array) -> Bounded:
    """Substitution is backward stable: its result is exact for a matrix within a few roundings of the given one."""
    (a, b), (lower, transposed, unit_diagonal) = xs, node.attrs
    (unit, tiny, greatest), eye = limits(value), np.eye(a.value.shape[-1])

    def read(matrix: Array, diagonal: float) -> Array:
        part = np.tril(matrix, -unit_diagonal) if lower else np.triu(matrix, unit_diagonal)
        return (part.mT if transposed else part) + eye * diagonal * unit_diagonal

    inverse = abs(apply(node, [widened(a.value), np.broadcast_to(eye, a.value.shape)]))
    size = read(abs(widened(a.value)), 1)
    growth = inverse @ (read(a.error, 0) + unit * math.sqrt(len(eye)) * size)
    reach = np.maximum(inverse, 1) @ np.maximum(size, 1) @ np.maximum(magnitude(value), b.reach)
    error = 2 * (growth @ magnitude(value) + inverse @ finite_part(b.error)) + tiny * reach
    is_sure = (growth.sum(-1, keepdims=True) < 0.5) & ~np.isinf(b.error) & (SLACK * reach < greatest)
    error = np.where(is_sure.all(-2, keepdims=True), np.where(np.isfinite(value), error, NOT_FINITE), ANYTHING)
    return Bounded(value, error, np.nan_to_num(reach, nan=math.inf), np.ones(value.shape, bool))


def counted(node: Node, xs: Sequence[Bounded], value: Array) -> Bounded:
    """Integers are exact, unless they depend on a comparison that rounding could turn."""
    doubts = [x.error != 0 for x in xs]
    doubt = either(doubts) if "elementwise" in OPS[node.op].tags else any(part.any() for part in doubts)
    return plain(value, np.where(doubt, ANYTHING, 0.0))


FOR_ANY_TYPE: dict[str, Rule] = {
    **dict.fromkeys(("view", "reshape", "slice", "pad", "concatenate", "move", "pin", "gather"), moved),
    "scatter_set": moved,
    "select": selected,
    "convert": converted,
}
FOR_FLOATS: dict[str, Rule] = {
    **{name: monotone for name, op in OPS.items() if "elementwise" in op.tags},
    **dict.fromkeys(("mul", "div", "square", "integer_pow"), multiplied),
    **dict.fromkeys(("einsum", "reduce_sum", "reduce_prod", "scatter_add"), summed),
    **dict.fromkeys(("reduce_max", "reduce_min", "argmax", "argmin"), extreme),
    **dict.fromkeys(("sort", "argsort"), ranked),
    **dict.fromkeys(("eq", "ne"), equated),
    "triangular_solve": solved,
}


def rule_for(node: Node, xs: Sequence[Bounded]) -> Rule | None:
    """How to bound an op with operands, if there is a formula for it."""
    if node.op in FOR_ANY_TYPE:
        return FOR_ANY_TYPE[node.op]
    if "any_type" in OPS[node.op].tags:
        return None
    return FOR_FLOATS.get(node.op) if is_inexact(xs[0].value) else counted
