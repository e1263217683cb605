"""`trace`: from a JAX function to a Program."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from eggjit.importer import import_jaxpr
from eggjit.ir import Program
from eggjit.ir.program import Origin

Jitted: Any = type(jax.jit(id))


def trace(function: Callable[..., Any]) -> Callable[..., Program]:
    """`trace(f)(*example_args)` is `f` at those shapes and dtypes. Arguments may be pytrees or ShapeDtypeStructs.

    The static arguments of a jitted `f` are fixed, and the program is called without them, as a compiled jit is.
    """

    def traced(*args: Any, **kwargs: Any) -> Program:
        in_tree: Any
        leaves, in_tree = jax.tree.flatten((args, kwargs))

        def on_leaves(*leaves: Any) -> Any:
            args, kwargs = in_tree.unflatten(leaves)
            return function(*args, **kwargs)

        if isinstance(function, Jitted) and (staged := function.trace(*args, **kwargs)).in_tree != in_tree:
            jaxpr, in_tree, shapes = staged.jaxpr, staged.in_tree, staged.out_info
        else:
            jaxpr, shapes = jax.make_jaxpr(on_leaves, return_shape=True)(*leaves)
        origin = Origin(jaxpr_as_fun(jaxpr), in_tree, jax.tree.structure(shapes))
        return replace(import_jaxpr(jaxpr), origin=origin)

    return traced
