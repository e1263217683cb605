"""Rewrites that save a pass or a few instructions for each element. They hold only within one kernel."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from eggjit.ir.types import KINDS
from eggjit.lower.gpu.graph import Graph, Result, is_constant, unwidened, values_of
from eggjit.lower.gpu.online import Weight, weight_of
from eggjit.lower.kernel import Value, cone

EXTREMES = {"argmin": "minimum", "argmax": "maximum"}
SMOOTH = {"add", "sub", "mul", "div", "neg", "exp", "tanh", "square", "integer_pow", "select", "maximum", "reduce"}
SMOOTH |= {"constant", "rsqrt", "sqrt", "log", "logistic", "abs", "fma"}
ROUNDED = {"add", "sub", "mul", "div", "fma", "square", "reduce", "dot"}  # results that carry an error of their own


def one_pass_position(graph: Graph, value: Value) -> Value:
    """The first index that holds an extreme, or a NaN, is found along with that extreme."""
    if value.op != "reduce" or value.attrs[0] != "minimum" or value.attrs[2] or value.args[0].op != "select":
        return value
    axis, (test, at, otherwise) = value.attrs[1], value.args[0].args
    if at is not graph.position(axis) or otherwise.op != "constant" or otherwise.attrs[0] < axis.size - 1:
        return value
    tests = {(x.op, *x.args) for x in (test.args if test.op == "bit_or" else [test])}
    for top in (x for x in cone([test]) if x.op == "reduce" and x.attrs[1:] == (axis, None)):
        x, name = top.args[0], next((name for name, op in EXTREMES.items() if op == top.attrs[0]), None)
        for seen, extreme in {(x, top), (unwidened(x), graph.convert(top, unwidened(x).dtype))}:
            if name and tests in ({(op, *pair), ("ne", seen, seen)} for op, *pair in equalities(seen, extreme)):
                return graph.value("reduce", "i32", [x], name, axis, None)
    return value


def equalities(a: Value, b: Value) -> list[tuple[str, Value, Value]]:
    return [("eq", a, b), ("eq", b, a)]


def widened(graph: Graph, results: Sequence[Result], is_contraction: Callable[[Value], bool]) -> Sequence[Result]:
    """Computes the bfloat16 terms of sums in float32, as XLA's fusions may. That spares converting to and fro."""
    values, roots = values_of(results), [result.value for result in results]
    exposed = set(cone(roots, lambda x: () if is_sum(x) else x.args))
    if any(map(needs_rounding, values)) or any(x.op == "reduce" and not is_sum(x) for x in outside_weights(roots)):
        return results
    uses = Counter(arg for x in values for arg in set(x.args))
    narrow = lambda x, like: unwidened(x) if unwidened(x).dtype == like.dtype else graph.convert(x, like.dtype)
    is_narrow_product = lambda x: (unwidened(x).op, unwidened(x).dtype) in (("mul", "bf16"), ("square", "bf16"))
    wide: dict[Value, Value] = {}
    for x in values:
        args = [wide[arg] for arg in x.args]
        is_rounding = (x.op, x.dtype) == ("convert", "bf16") and x.args[0].dtype == "f32"
        if x.op == "reduce" and is_contraction(x):
            factors = [narrow(wide[factor], unwidened(factor)) for factor in x.args[0].args]
            wide[x] = graph.rebuild(x, [graph.rebuild(x.args[0], factors)])
        elif (x.op == "add" or is_sum(x)) and (term := next(filter(is_narrow_product, x.args), None)):
            factors = list(unwidened(term).args * 2)[:2]
            product = graph.value("product", "f32", [wide[factor] for factor in factors], "highest")
            wide[x] = (
                graph.rebuild(x, [product])
                if is_sum(x)
                else graph.value("fma", "f32", [*product.args, args[x.args[0] is term]])
            )
        elif unwidened(x).dtype == "bf16" != x.dtype or (is_rounding and uses[x.args[0]] == 1 and x.args[0].args):
            wide[x] = args[0]
        elif x.dtype == "bf16" and x.op in SMOOTH:
            wide[x] = graph.value(x.op, "f32", args, *x.attrs)
        else:
            same = graph.rebuild(x, args if x.op in ("product", "is_finite") else list(map(narrow, args, x.args)))
            wide[x] = graph.convert(same, "f32") if x.dtype == "bf16" else same
    sums = {x: wide[x] for x in exposed if is_sum(x)}
    return [result._replace(value=graph.replace(result.value, sums)) for result in results]


def is_sum(x: Value) -> bool:
    return x.op == "reduce" and x.attrs[0] == "add"


def outside_weights(roots: Sequence[Value]) -> list[Value]:
    return cone(roots, lambda x: () if weight_of(x) else x.args)


def needs_rounding(x: Value) -> bool:
    """Whether it may compare a value with, or shift it by, a copy or maximum that was rounded elsewhere."""
    if x.op in ("exp", "exp2") and not weight_of(x):
        exponent = cone(x.args, lambda y: y.args if y.op in ("neg", "mul", "div", "convert", "select") else ())
        return any(y.op in ("add", "sub", "fma") and not is_nonnegative(y) for y in exponent)
    return x.dtype == "bool" and x.op != "is_finite" and any(KINDS[arg.dtype] == "f" for arg in x.args)


def is_nonnegative(x: Value) -> bool:
    """Whether it is a sum of squares, and so no shift."""
    if x.op in ("add", "convert"):
        return all(map(is_nonnegative, x.args))
    if x.op in ("mul", "fma"):
        return x.args[0] is x.args[1] and all(map(is_nonnegative, x.args[2:]))
    return x.op == "square" or (x.op, x.attrs) == ("integer_pow", (2,)) or is_constant(x, 0)


def by_reciprocal(graph: Graph, value: Value) -> Value:
    """A sum of weights lies between 1 and their number, so its reciprocal is safe to multiply by."""
    if value.op != "div" or value.dtype != "f32" or not value.args[1].axes < value.axes:
        return value
    x, total = value.args
    weight = weight_of(total.args[0]) if is_sum(total) else None
    if not weight or weight.shift is not weight.top:
        return value
    return graph.value("mul", "f32", [x, graph.rebuild(value, [graph.constant(1, "f32"), total])])


def scale_after_shift(graph: Graph, value: Value) -> Value:
    """exp(c * x - max(c * x)) is exp(c * (x - max x)), and the exponential has a factor of its own to take c."""
    weight = weight_of(value)
    if not weight or weight != Weight(weight.top.args[0], weight.top, weight.top, 1) or value.dtype != "f32":
        return value
    is_masked = weight.x.op == "select" and is_constant(weight.x.args[2], -math.inf)
    x, factor = scaled(weight.x.args[1] if is_masked else weight.x)
    if not 2**-20 < factor < 1:
        return value
    x = graph.rebuild(weight.x, [weight.x.args[0], x, weight.x.args[2]]) if is_masked else x
    gap = graph.value("sub", "f32", [x, graph.rebuild(weight.top, [x])])
    return graph.rebuild(value, [graph.value("mul", "f32", [gap, graph.constant(factor, "f32")])])


def quick_exp(graph: Graph, value: Value) -> Value:
    """An exponent that is rounded anyway may be rounded once more, for the hardware's base 2."""
    if value.op != "exp" or value.dtype != "f32":
        return value
    x, factor = scaled(value.args[0])
    if x.op not in ROUNDED and abs(factor) == 1:
        return value
    x, factor = (x, factor) if 2**-60 < abs(factor) < 2**60 else (value.args[0], 1)
    return graph.value("exp2", "f32", [graph.value("mul", "f32", [x, graph.constant(factor / math.log(2), "f32")])])


def scaled(value: Value) -> tuple[Value, float]:
    """The value as another times a number."""
    if value.op == "neg":
        return value.args[0], -1
    for x, c in (value.args, value.args[::-1]) if value.op == "mul" else (value.args,) if value.op == "div" else ():
        if c.op == "constant" and c.attrs[0]:
            return x, c.attrs[0] if value.op == "mul" else 1 / c.attrs[0]
    return value, 1
