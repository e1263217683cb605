"""`factor` scores a run of a program, and `weighted` gives the product of its factors."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.interpreters import ad

from eggjit.diagnostics import error
from eggjit.ir import Builder, Node, Program, Type
from eggjit.ir.foreign import abstract
from eggjit.ir.types import enough_bits
from eggjit.signature import equations, ops_as_origin, origin_of, source_jaxpr, with_origin
from eggjit.tracing import trace
from eggjit.transforms.primitives import define_primitive, marker_effects

EFFECTS = marker_effects(ordered=False)
NOT_DIFFERENTIABLE = "a weighted program cannot be differentiated", "apply `weighted` last"


def factor(weight: Any) -> None:
    """Multiplies the run's weight by each element of `weight`. They must be finite and at least 0."""
    if jnp.iscomplexobj(weight := jnp.asarray(weight)):
        raise error("M006", "a factor is complex", "give a real number")
    factor_p.bind(weight if weight.dtype == np.float64 else weight.astype(np.float32))


def is_valid(weight: Any) -> Any:
    return ((weight >= 0) & (weight < np.inf)).all()


def check_on_host(weight: Any) -> list[Any]:
    if not is_valid(np.asarray(weight)):
        raise error("M006", "a factor is negative or not finite", "give finite numbers of at least 0")
    return []


def staged(weight: Any) -> list[Any]:
    return lax.cond(is_valid(weight), list, lambda: io_callback(check_on_host, [], weight))


factor_p: Any = define_primitive("eggjit_factor", staged, lambda args, _: (factor_p.bind(*args), []), many=True)
ad.primitive_jvps[factor_p] = lambda primals, _: (factor_p.bind(*primals), [])
factor_p.def_impl(check_on_host)
factor_p.def_effectful_abstract_eval(lambda _: ([], EFFECTS))


def weighted(program: Program) -> Program:
    """Gives `(result, the product of the factors that ran)`. The product is kept as a sum of logarithms."""
    origin = origin_of(program)
    total = Type((), "f64" if any(node.type.dtype == "f64" for node in program.walk()) else "f32")
    builder = Builder(program.input_types)
    log, *results = builder.inline(threaded(program, 0, total), [builder.full(0, total), *builder.inputs])
    result = builder.finish([*results, call(builder, from_log, log)])
    out_tree = jax.tree_util.treedef_tuple([origin.out_tree, jax.tree.structure(0)])
    source = ops_as_origin(result, NOT_DIFFERENTIABLE)
    if sum(equation.primitive is factor_p for equation in equations(source_jaxpr(result))) > 1:  # besides from_log's
        fix = "move it out of a loop's test or a shard_map"
        raise error("M006", "a factor lies where `weighted` cannot count it", fix)
    return with_origin(result, source._replace(in_tree=origin.in_tree, out_tree=out_tree))


def plus_log(total: Any, weight: Any) -> Any:
    return total + jnp.where(is_valid(weight), jnp.log(weight.astype(total.dtype)).sum(), np.nan)


def from_log(total: Any) -> Any:
    """A factor of 1 checks them all at once, outside every branch and loop, where JAX can batch it."""
    factor(jnp.where(jnp.isnan(total), total, 1))
    return jnp.exp(total)


def call(builder: Builder, function: Callable[..., Any], *args: int) -> int:
    types = list(map(builder.type, args))
    with enough_bits(types):
        return builder.inline(trace(function)(*map(abstract, types)), args)[0]


def is_factor(node: Node) -> bool:
    return node.op == "primitive" and node.attrs[0] == factor_p.name


def threaded(program: Program, position: int, total: Type, gives: bool = True) -> Program:
    """The program with the running total as its input at `position` and, if it `gives` that, as its first output."""
    builder = Builder(inserted(program.input_types, position, total))
    values = list(builder.inputs)
    log, widened = values.pop(position), set()
    for node in program.nodes[len(values) :]:
        args = [values[k] for k in node.args]
        if gives and is_factor(node):
            log, value = call(builder, plus_log, log, *args), -1  # it has no results
        elif gives and node.op in CARRIERS and any(is_factor(inner) for body in node.bodies for inner in body.walk()):
            at, attrs = CARRIERS[node.op](total, *node.attrs)
            value = builder.add(node.op, inserted(args, at, log), *attrs)
            log = builder.add("item", [value], 0)
            widened.add(value)
        elif node.op == "item" and args[0] in widened:
            value = builder.add("item", args, node.attrs[0] + 1)
        else:
            value = builder.add(node.op, args, *node.attrs)
        values.append(value)
    outputs = [values[k] for k in program.outputs]
    return builder.finish([log, *outputs] if gives else outputs)


def inserted(items: Sequence[Any], position: int, new: Any) -> list[Any]:
    return [*items[:position], new, *items[position:]]


# For each op with bodies: where the total goes among its operands, and its new attributes.
CARRIERS: dict[str, Callable[..., tuple[int, tuple[Any, ...]]]] = {
    "scan": lambda total, body, fixed, carried, *more: (
        fixed,
        (threaded(body, fixed, total), fixed, carried + 1, *more),
    ),
    "while_loop": lambda total, test, body, for_test, for_body: (
        for_test + for_body,
        (threaded(test, for_test, total, gives=False), threaded(body, for_body, total), for_test, for_body),
    ),
    "cond": lambda total, branches: (1, (tuple(threaded(branch, 0, total) for branch in branches),)),
}
