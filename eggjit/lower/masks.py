"""Finds the parts of an axis that a comparison of indices, such as a causal mask, lets a kernel skip.

Skipping is `stable`, not `exact`: a value that only meets a mask's zero is taken to be finite.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from eggjit.ir import DTYPES, OPS
from eggjit.ir.contraction import neutral
from eggjit.ir.types import KINDS, scalar
from eggjit.lower.kernel import Axis, Buffer, Index, Kernel, Store, Value, cone
from eggjit.lower.linear import linear, plus

LOW_SCORE = -2000.0  # half of this takes `exp` to zero in every type


class Floor(NamedTuple):
    """A mask that hides scores by a finite number leaves no trace in a row whose maximum is over half that number."""

    maxima: Buffer
    score: float


class Band(NamedTuple):
    """Only positions from `row + low` to `row + high`, both included, matter. None is no bound."""

    row: Axis
    low: int | None
    high: int | None
    floor: Floor | None = None  # a tile with a row that does not clear it must visit every position


class Assumed(float):
    """A number that holds unless some unknown operand is not finite. It may really be NaN."""


def bands(kernel: Kernel, checks_floors: bool = False) -> dict[Axis, Band]:
    """The axes, other than rows, whose loops may all be cut down to a band.

    For given rows, every stage and `reduce` over the axis must visit the same positions: at least the band, and at
    least one, so that a row with nothing visible is still NaN. Only crossing stages store outputs along such an
    axis. They must start from their neutral element everywhere.
    """
    found: dict[Axis, Band] = {}
    for (axis, row), tests in comparisons(kernel).items():
        # A comparison can only change its answer next to the distance at which its sides are equal.
        edges = sorted({edge + side for _, edge in tests.values() for side in (-1, 0, 1)})
        cases = [{test: decided(test, *tests[test], at) for test in tests} for at in edges]
        idle, floors = [], set[Floor]()
        for answers in cases:
            own = set[Floor]()
            idle.append(is_idle(kernel, axis, answers, own) and (checks_floors or not own))
            floors |= own if idle[-1] else set()
        if all(idle) or not (idle[0] or idle[-1]) or len(floors) > 1 or (floors and found):
            continue
        first, last = idle.index(False), len(idle) - 1 - idle[::-1].index(False)
        low, high = edges[first - 1] + 1 if first else None, edges[last + 1] - 1 if idle[-1] else None
        found.setdefault(axis, Band(row, low, high, *floors))
    return found


def comparisons(kernel: Kernel) -> dict[tuple[Axis, Axis], dict[Value, tuple[int, int]]]:
    """By axis and row, the comparisons whose left side less their right is `sign * (axis - row - edge)`."""
    found: dict[tuple[Axis, Axis], dict[Value, tuple[int, int]]] = {}
    for value in (value for value in kernel.values if value.op in ("lt", "le", "gt", "ge", "eq", "ne")):
        left, right = map(linear, value.args)
        if left is None or right is None:
            continue
        form = plus(left, right, -1)
        offset, axes = form.pop(None, 0), sorted((a for a in form if a), key=lambda a: a in kernel.rows)
        if [a in kernel.rows for a in axes] == [False, True] and sorted(form.values()) == [-1, 1]:
            found.setdefault((axes[0], axes[1]), {})[value] = form[axes[0]], -offset * form[axes[0]]
    return found


def decided(test: Value, sign: int, edge: int, distance: int) -> bool:
    gap = sign * (distance - edge)
    return {"lt": gap < 0, "le": gap <= 0, "gt": gap > 0, "ge": gap >= 0, "eq": gap == 0, "ne": gap != 0}[test.op]


def is_idle(kernel: Kernel, axis: Axis, answers: dict[Value, bool], floors: set[Floor]) -> bool:
    """Whether a position of `axis` at which the comparisons give these answers leaves no trace in the outputs.

    That holds only of rows that clear the floors which this adds.
    """
    known: dict[Value, Any] = dict(answers)
    held: dict[tuple[Buffer, Index], Any] = {}  # scratch elements with a known value
    spanned: dict[Buffer, int] = {}  # the dimension of a scratch buffer that is written only within the band
    is_neutral = lambda term, reducer: known.get(term) == neutral(reducer, term.dtype)
    is_sunk = lambda x: x.op == "sub" and x.args[1].op == "load" and (x.args[1].attrs[0], known[x.args[0]]) in floors
    may_repeat = True  # a tile can start again until it has folded something into the outputs
    for stage in kernel.stages:
        may_repeat &= stage.reduced.isdisjoint(kernel.rows)
        for store in stage.stores:
            buffer, index, term, combine = store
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
                elif value.op == "exp" and is_sunk(value.args[0]):
                    known[value] = 0.0
                else:
                    known[value] = propagated(value, [known[arg] for arg in value.args])
            if axis not in stage.axes:
                continue
            vanishes = combine is not None and is_neutral(term, combine)
            if may_repeat and not vanishes and is_low_maximum(kernel, store, known[term]):
                floors.add(Floor(buffer, known[term]))
            elif axis in index and buffer in kernel.scratch:
                spanned[buffer] = index.index(axis)
                held[buffer, index] = known[term] if vanishes or not combine else None
            elif not vanishes or (axis in index and stage.reduced.isdisjoint(kernel.rows)):
                return False
    return True


def is_low_maximum(kernel: Kernel, store: Store, number: Any) -> bool:
    """Whether a store keeps one maximum for each row, and takes in a very low number."""
    buffer = store.buffer
    is_by_row = buffer in kernel.scratch and all(row or size == 1 for row, size in zip(buffer.rows, buffer.type.shape))
    return store.combine == "maximum" and is_by_row and type(number) is float and number <= LOW_SCORE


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
