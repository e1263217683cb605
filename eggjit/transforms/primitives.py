"""JAX primitives of eggjit's own."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import io_callback
from jax.extend import core
from jax.interpreters import batching, mlir

from eggjit.ir import foreign


def define_primitive(name: str, staged: Callable[..., Any], batch_rule: Callable[..., Any], many: bool = False) -> Any:
    """A primitive that runs and compiles as `staged` does, and goes by its name in a program's text."""
    primitive = core.Primitive(name)
    primitive.multiple_results = many
    primitive.def_impl(staged)
    mlir.register_lowering(primitive, mlir.lower_fun(staged, multiple_results=many))
    batching.primitive_batchers[primitive] = batch_rule
    foreign.public(core.Primitive)[name] = primitive
    return primitive


def marker_effects(ordered: bool) -> Any:
    """JAX refuses to run an I/O effect too often, as under a batched branch, and never drops a debugging one."""
    nothing = lambda: None
    return jax.make_jaxpr(lambda: (io_callback(nothing, None, ordered=ordered), jax.debug.callback(nothing)))().effects
