"""Lets a sum that depends on a maximum over its own axis run in the same pass as that maximum.

A term that is proportional to exp(x - max x) is summed against the maximum so far, and the sum is rescaled when
that moves. Factors that are constant along the axis, such as a softmax's denominator, go outside the sum.
"""

from collections.abc import Sequence
from typing import NamedTuple

from eggjit.lower.gpu.graph import Graph, Result, is_constant, unwidened
from eggjit.lower.kernel import Value, cone

# The operands in which each op is linear.
LINEAR = {"mul": (0, 1), "product": (0, 1), "div": (0,), "neg": (0,), "convert": (0,)}
SHIFTS = {"constant", "convert", "maximum", "select", "is_finite"}  # what may lie between a maximum and its use


class Weight(NamedTuple):
    """exp(factor * (x - shift)), where the shift comes from `top`, a maximum of x."""

    x: Value
    shift: Value
    top: Value
    factor: float


def online(graph: Graph, results: Sequence[Result]) -> list[Result]:
    is_sum = lambda x: x.op == "reduce" and x.attrs[0] == "add" and x.dtype == "f32" and len(x.args) == 1
    return graph.rewrite(results, lambda x: (rescaled(graph, x) or x) if is_sum(x) else x)


def rescaled(graph: Graph, total: Value) -> Value | None:
    (term,), (_, axis, band) = total.args, total.attrs
    values = cone([term])
    found = next(((x, own) for x in values if (own := weight_of(x)) and own.top.attrs[1] is axis), None)
    if not found:
        return None
    weight, (x, shift, top, scale) = found
    late: set[Value] = set()  # what cannot be known before a whole pass over the axis
    for value in values:
        if (value.op == "reduce" and value.attrs[1] is axis) or not late.isdisjoint(value.args):
            late.add(value)
    if x in late:
        return None
    weighted = {weight}
    for value in values:
        weighted.update([value] if axis in value.axes and not weighted.isdisjoint(value.args) else [])
    peak = graph.value("peak", x.dtype, [x], axis, scale)
    times = lambda gap: gap if scale == 1 else graph.value("mul", gap.dtype, [gap, graph.constant(scale, gap.dtype)])
    early = graph.value("exp", x.dtype, [times(graph.value("sub", x.dtype, [x, peak]))])
    outside: list[tuple[str, Value]] = []

    def factored(value: Value) -> Value | None:
        """The value without its late factors, if what is left is proportional to the weight."""
        if value is weight:
            return early
        args = list(value.args)
        if value.op == "select" and args[0] not in late and is_constant(args[2], 0):
            slots: Sequence[int] = (1,)
        else:
            slots = LINEAR.get(value.op, ())
        slot = next((k for k in slots if args[k] in weighted), None)
        if slot is None or args[slot].dtype not in ("f32", "bf16", "f16") or not (inner := factored(args[slot])):
            return None
        args[slot] = inner
        if len(args) != 2 or args[1 - slot] not in late:
            return graph.rebuild(value, args)
        other = constant_factors(args[1 - slot], "div" if value.op == "div" else "mul")
        if other is None:
            return graph.convert(inner, value.dtype)
        args[1 - slot] = other
        return None if other in late else graph.rebuild(value, args)

    def constant_factors(value: Value, op: str) -> Value | None:
        """Moves the factors that are late and constant along the axis outside. Returns the rest."""
        if value in late and axis not in value.axes:
            outside.append((op, value))
            return None
        if value not in late or value.op not in ("mul", "div") or op == "div":
            return value
        left, right = constant_factors(value.args[0], op), constant_factors(value.args[1], value.op)
        if right is None:
            return left
        rest = graph.rebuild(value, [left or graph.constant(1, value.dtype), right])
        late.update([rest] if left in late or right in late else [])
        return rest

    if not (rest := factored(term)):
        return None
    wide = lambda op, *args: graph.value(op, "f32", [graph.convert(arg, "f32") for arg in args])
    last = graph.value(
        "select", top.dtype, [graph.value("is_finite", "bool", [top]), top, graph.constant(0, top.dtype)]
    )
    result = graph.value("reduce", "f32", [rest, peak], "add", axis, band)
    for op, factor in [("mul", wide("exp", times(wide("sub", last, shift)))), *outside]:
        result = wide(op, result, factor)
    return result


def weight_of(value: Value) -> Weight | None:
    if value.op != "exp":
        return None
    gap, factor = value.args[0], 1
    if gap.op == "mul" and gap.args[1].op == "constant" and gap.args[1].attrs[0] > 0:
        gap, factor = gap.args[0], gap.args[1].attrs[0]
    if gap.op != "sub":
        return None
    x, shift = gap.args
    tops, stack = set(), [shift]
    while stack:
        part = stack.pop()
        if part.op in SHIFTS:
            stack += part.args
        else:
            tops.add(part)
    top = tops.pop() if len(tops) == 1 else None
    if not top or top.op != "reduce" or top.attrs[0] != "maximum" or top.attrs[1] not in x.axes:
        return None
    return Weight(x, shift, top, factor) if unwidened(top.args[0]) is unwidened(x) else None
