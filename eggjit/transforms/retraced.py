"""The transforms that JAX does: each runs on a program's source, and is traced again."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval

from eggjit import compat
from eggjit.diagnostics import error
from eggjit.ir import Program, Type
from eggjit.ir.foreign import abstract
from eggjit.signature import flatten, is_static, origin_of, source_jaxpr, wide_enough, with_origin
from eggjit.tracing import trace
from eggjit.transforms.checkpoints import checkpoint_p
from eggjit.transforms.weights import factor_p


def batch(program: Program, size: int, in_axes: Any = 0) -> Program:
    """`jax.vmap`. `in_axes` is a prefix of the arguments: an axis, or None or False for what is shared. True is 0."""
    origin = origin_of(program)
    if type(size) is not int or size < 0:
        raise error("M001", f"{size!r:.60} is no size for a batch", "give a whole number")
    chosen = for_each_leaf(tuple(in_axes) if isinstance(in_axes, list) else in_axes, positional(program), "in_axes")
    axes = [{False: None, True: 0}[axis] if isinstance(axis, bool) else axis for axis in chosen]
    shapes = [abstract(with_axis(kind, axis, size)) for kind, axis in zip(program.input_types, axes)]
    mapped = jax.vmap(origin.function, tuple(axes), axis_size=size)
    return retrace(
        program, lambda *leaves: origin.out_tree.unflatten(mapped(*leaves)), origin.in_tree.unflatten(shapes)
    )


def with_axis(kind: Type, axis: Any, size: int) -> Type:
    if axis is None:
        return kind
    rank = len(kind.shape) + 1
    if type(axis) is not int or not -rank <= axis < rank:
        raise error("M001", f"{kind} cannot take a batch on the axis {axis!r:.60}", f"give None, or 0 to {rank - 1}")
    return Type((*kind.shape[: axis % rank], size, *kind.shape[axis % rank :]), kind.dtype)


def pushforward(program: Program) -> Program:
    """`jax.jvp`: from `(primals, tangents)` to `(result, its tangent)`. What is not a float has the tangent None."""
    primals, count = positional(program), len(program.input_types)

    def pushed(*leaves: Any) -> Any:
        function, floats = on_floats(program, leaves[:count])
        _, tangents, results = jax.jvp(function, floats, leaves[count:], has_aux=True)
        return nested_results(program, results), tangent_like(results_of(program), tangents)

    return retrace(program, pushed, ((primals, tangent_like(primals)), {}))


def pullback(program: Program) -> Program:
    """`jax.vjp`: from `(primals, the result's cotangent)` to `(result, the primals' cotangents)`."""
    primals, count = positional(program), len(program.input_types)

    def pulled(*leaves: Any) -> Any:
        function, floats = on_floats(program, leaves[:count])
        _, backward, results = jax.vjp(function, *floats, has_aux=True)
        return nested_results(program, results), tangent_like(primals, backward(leaves[count:]))

    def forward(*leaves: Any) -> Any:
        function, floats = on_floats(program, leaves)
        return jax.vjp(function, *floats, has_aux=True)[2]

    if (runs := marker_runs(program)) and runs > marker_runs(retrace(program, forward, (primals, {}))):
        message = "a checkpoint or factor is the same in each step of a scan, so a pullback would run it only once"
        raise error("M002", message, "move it out of the loop")
    return retrace(program, pulled, ((primals, tangent_like(results_of(program))), {}))


def marker_runs(program: Program) -> int:
    """Checkpoints and factors, once for each step of a scan. JAX 0.10's pullback hoists them if they do not vary."""
    runs = 0
    for node in map(program.nodes.__getitem__, program.effects):
        runs += node.op == "primitive" and node.attrs[0] in (checkpoint_p.name, factor_p.name)
        runs += sum(map(marker_runs, node.bodies)) * (node.attrs[3] if node.op == "scan" else 1)
    return runs


def dce(program: Program, used: Any = True) -> Program:
    """Drops what only unused results need; those become None. `used` is a prefix of the result, of bools."""
    origin, (jaxpr, constants) = origin_of(program), compat.opened(source_jaxpr(program))
    kept = list(map(bool, for_each_leaf(used, results_of(program), "used")))
    pruned, _ = partial_eval.dce_jaxpr(jaxpr, kept, instantiate=True)

    def shortened(*leaves: Any) -> Any:
        return nested_results(program, spread(jax.core.eval_jaxpr(pruned, constants, *leaves), kept))

    return retrace(program, shortened, origin.in_tree.unflatten(map(abstract, program.input_types)))


def retrace(program: Program, on_leaves: Callable[..., Any], arguments: Any) -> Program:
    args, kwargs = arguments
    with wide_enough(program):
        traced = trace(lambda *args, **kwargs: on_leaves(*jax.tree.leaves((args, kwargs))))(*args, **kwargs)
    return with_origin(traced, origin_of(traced))


def positional(program: Program) -> tuple[Any, ...]:
    """The arguments' types. Keyword arguments come last, as one dict."""
    args, kwargs = origin_of(program).in_tree.unflatten(map(abstract, program.input_types))
    return (*args, kwargs) if kwargs else args


def nested_results(program: Program, leaves: Any) -> Any:
    return origin_of(program).out_tree.unflatten(leaves)


def results_of(program: Program) -> Any:
    return nested_results(program, map(abstract, program.output_types))


def for_each_leaf(prefix: Any, tree: Any, name: str) -> list[Any]:
    choices, outline = flatten(prefix, lambda node: node is None)
    try:
        parts = outline.flatten_up_to(tree)
    except ValueError:
        fix = f"give one value, or nest values as in {jax.tree.structure(tree)!s:.200}"
        raise error("M001", f"`{name}` does not fit: {prefix!r:.60}", fix) from None
    return [choice for choice, part in zip(choices, parts) for _ in jax.tree.leaves(part)]


def is_float(x: Any) -> bool:
    return not is_static(x) and jnp.issubdtype(x.dtype, jnp.inexact)


def spread(values: Sequence[Any], mask: Sequence[bool], otherwise: Sequence[Any] | None = None) -> list[Any]:
    """`values` in the places that `mask` marks."""
    remaining = iter(values)
    return [next(remaining) if marked else other for marked, other in zip(mask, otherwise or [None] * len(mask))]


def tangent_like(tree: Any, floats: Sequence[Any] | None = None) -> Any:
    """The tree with None for all but its floats, and with `floats` in place of those if they are given."""
    leaves, outline = flatten(tree, is_static)
    mask = list(map(is_float, leaves))
    return outline.unflatten(spread(list(compress(leaves, mask)) if floats is None else floats, mask))


def on_floats(program: Program, leaves: Sequence[Any]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The source as a function from float inputs to float results, with all results beside; and those inputs."""
    mask = list(map(is_float, leaves))

    def function(*floats: Any) -> Any:
        results = list(map(jnp.asarray, origin_of(program).function(*spread(floats, mask, leaves))))
        return tuple(filter(is_float, results)), results

    return function, tuple(compress(leaves, mask))
