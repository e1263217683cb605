"""Keeps N x M values from being stored between the two halves of a derivative that is taken outside `jit`."""

import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core

from eggjit import compat

MIN_ELEMENTS = 1 << 18  # less than this stays in a cache
WIDENING = 8  # the hidden layer of an MLP is at most about 6 times as wide as its input

# Kernels recompute these for less than a trip to memory costs.
CHEAP = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh broadcast_in_dim ceil clamp convert_element_type copy
    cos cosh div eq erf erfc exp exp2 expm1 floor ge gt integer_pow iota is_finite le log log1p logistic lt max min
    mul name ne neg not or polynomial pow reduce_and reduce_max reduce_min reduce_or reduce_sum rem reshape round rsqrt
    select_n sign sin sinh sqrt square squeeze stop_gradient sub tan tanh transpose xor""".split()  # noqa: SIM905
)
CALLS = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "scan", "cond"})


def is_kept(primitive: Any, *avals: Any, **params: Any) -> bool:
    """A maximum is never kept: it must come from the same rounding as the values that are compared with it."""
    if primitive.name in CALLS:
        return any(keeps(eqn) for body in core.jaxprs_in_params(params) for eqn in body.eqns)
    if primitive.name != "dot_general":
        return primitive.name not in CHEAP
    (summed, _), (batch, _) = params["dimension_numbers"]
    depth, count = (math.prod(avals[0].shape[axis] for axis in axes) for axes in (summed, batch))
    return bool(min(aval.size for aval in avals) < WIDENING * depth * depth * count)


def keeps(eqn: Any) -> bool:
    return is_kept(eqn.primitive, *(atom.aval for atom in eqn.invars), **eqn.params)


def equations(jaxpr: Any, seen: set[int], everywhere: bool = False) -> Iterator[Any]:
    """Those of each distinct body come once."""
    seen.add(id(jaxpr))
    for eqn in jaxpr.eqns:
        yield eqn
        for body in core.jaxprs_in_params(eqn.params) if everywhere or eqn.primitive.name in CALLS else ():
            if id(body) not in seen:
                yield from equations(body, seen, everywhere)


def has_own_derivative(eqn: Any) -> bool:
    """A rule that is not JAX's may have effects, which the jaxpr does not show and a checkpoint repeats or refuses."""
    if eqn.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
        return False
    file = compat.opened(eqn.params["call_jaxpr"])[0].debug_info.func_filename or ""
    return not file.startswith(os.path.dirname(jax.__file__) + os.sep)


def is_debugging() -> bool:
    """Whether JAX may run the function op by op. It then need not be traceable."""
    return any(getattr(jax.config, name) for name in ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs"))


def are_wide(closed: Any) -> bool:
    """Whether some value that is cheap to recompute dwarfs all that would be stored anyway."""
    jaxpr = compat.opened(closed)[0]
    eqns = list(equations(jaxpr, set()))
    avals = {var.aval for var in (*jaxpr.constvars, *jaxpr.invars, *(v for eqn in eqns for v in eqn.outvars))}
    if jaxpr.effects or not all(map(compat.is_statable, avals)):
        return False
    size = lambda var: math.prod(getattr(var.aval, "shape", ()))
    if max((size(var) for eqn in eqns for var in eqn.outvars), default=0) < MIN_ELEMENTS:
        return False
    if any(map(has_own_derivative, equations(jaxpr, set(), everywhere=True))):
        return False
    kept, cheap = [*jaxpr.constvars, *jaxpr.invars, *jaxpr.outvars], list[Any]()
    for eqn in eqns:
        if "remat" in eqn.primitive.name:  # the author has already chosen what to store
            return False
        if eqn.primitive.name not in CALLS:
            (kept if keeps(eqn) else cheap).extend(eqn.outvars)
    widest = max(map(size, cheap), default=0)
    return widest >= max(MIN_ELEMENTS, WIDENING * max(map(size, kept), default=0))


def recomputing(function: Callable[..., Any]) -> Callable[..., Any]:
    """The arguments are closed over, since some may be static. With no barrier, the optimizer may still share."""
    checkpointed = lambda thunk: jax.checkpoint(thunk, policy=is_kept, prevent_cse=False)
    return lambda *args, **kwargs: checkpointed(lambda: function(*args, **kwargs))()
