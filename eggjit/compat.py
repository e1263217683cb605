"""Every private JAX name that eggjit uses, and every difference between JAX 0.10, 0.11 and 0.12."""

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import jax
import ml_dtypes
import numpy as np
from jax._src import sharding_impls
from jax._src.interpreters import mlir
from jax._src.random import prng
from jax.extend import core

VERSION = jax.__version_info__[:2]
TAG = "eggjit_"  # starts the name of each jit that is to be optimized


def primitive_modules() -> list[ModuleType]:
    return [jax.lax, jax.lax.linalg, core.primitives, prng]


@cache
def singletons() -> dict[str, Any]:
    """Parameter values that go by a name in a program's text."""
    return {**prng.prngs, "unspecified": sharding_impls.UNSPECIFIED}


def name_of_singleton(value: Any) -> str | None:
    return next((name for name, known in singletons().items() if known is value), None)


def other_dtype(name: str) -> Any:
    """The dtype that JAX prints as `name`, for those that eggjit only passes through."""
    keys = (prng.KeyTy(impl) for impl in prng.prngs.values())
    small = (np.dtype(getattr(ml_dtypes, n)) for n in ml_dtypes.__all__ if n.startswith(("float", "int", "uint")))
    return next((dtype for dtype in (*keys, *small, jax.dtypes.float0) if str(dtype) == name), None)


def opened(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr, open or closed, and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def scan_counts(params: dict[str, Any]) -> tuple[int, int] | None:
    """How many operands are constants, and how many are carried."""
    if VERSION < (0, 11):
        return params["num_consts"], params["num_carry"]
    fixed, carried, _ = params["ft_in"].unpack()
    return len(fixed), len(carried)


def current_context() -> Any:
    """The settings that an equation traced now would carry."""
    return jax.make_jaxpr(lambda x: jax.lax.neg(x))(np.float32(0)).eqns[0].ctx


def is_plain(aval: Any) -> bool:
    """Whether a type says no more than a fixed shape and a dtype."""
    return (
        isinstance(aval, jax.core.ShapedArray)
        and all(type(size) is int for size in aval.shape)
        and not any(aval.sharding.spec)
        and not aval.sharding.spec.unreduced
        and not aval.sharding.spec.reduced
        and aval.manual_axis_type.empty
        and aval.memory_space == jax.memory.Space.Device
    )


def has_plain_types(closed: Any) -> bool:
    jaxpr = opened(closed)[0]
    avals = [var.aval for var in (*jaxpr.invars, *jaxpr.constvars, *(v for eqn in jaxpr.eqns for v in eqn.outvars))]
    return all(map(is_plain, set(avals))) and all(map(has_plain_types, core.subjaxprs(jaxpr)))


def has_no_placement(params: dict[str, Any]) -> bool:
    """Whether a nested `jax.jit` leaves shardings and layouts to its caller."""
    shardings, layouts = params["in_shardings"] + params["out_shardings"], params["in_layouts"] + params["out_layouts"]
    return all(s is sharding_impls.UNSPECIFIED for s in shardings) and all(layout is None for layout in layouts)


def platforms(context: Any) -> tuple[str, ...]:
    return tuple(context.platforms or context.module_context.platforms)


def is_exporting(context: Any) -> bool:
    return bool(context.module_context.lowering_parameters.for_export)


def runs_on_one_device(context: Any) -> bool:
    """Whether XLA will not partition this code: there is one device, or it is the body of a `shard_map`."""
    axes = context.module_context.axis_context
    if isinstance(axes, sharding_impls.SPMDAxisContext):
        return axes.mesh.size == 1 or set(axes.manual_axes) == set(axes.mesh.axis_names)
    return getattr(axes, "num_devices", 1) == 1


def wrap_jit_lowering(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replaces the lowering rule of `jax.jit`, for the whole process, by `wrap(stock_rule)`."""
    entry = mlir._lowerings[core.primitives.jit_p]
    mlir.register_lowering(core.primitives.jit_p, wrap(entry.rule), inline=entry.inline, cacheable=False)
