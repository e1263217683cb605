"""Finds the bodies that the importer cannot look into, and has each optimized by itself when it is lowered."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax.extend import core

from eggjit import compat


def with_sharded_bodies(closed: Any, lower: Callable[..., Any]) -> Any:
    """The jaxpr, in which `lower(body, context, *args)` lowers the body of each `shard_map` and sharded `jax.jit`."""
    done: dict[int, Any] = {}

    def changed(value: Any) -> Any:
        if type(value) is tuple:
            items = tuple(map(changed, value))
            return value if all(new is old for new, old in zip(items, value)) else items
        if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return value
        if id(value) not in done:
            old = compat.opened(value)[0].eqns
            eqns = list(map(equation, old))
            done[id(value)] = value if all(a is b for a, b in zip(eqns, old)) else compat.replaced(value, eqns=eqns)
        return done[id(value)]

    def equation(eqn: Any) -> Any:
        name, params = eqn.primitive.name, eqn.params
        if name == "jit" and params["name"].startswith(compat.TAG):
            return eqn
        if name == "shard_map" or (name == "jit" and not compat.has_no_placement(params)):
            return eqn.replace(params={**params, "jaxpr": lowered_apart(params["jaxpr"], lower)})
        new = {key: body for key, value in params.items() if (body := changed(value)) is not value}
        return eqn.replace(params={**params, **new}) if new else eqn

    return changed(closed)


def lowered_apart(body: Any, lower: Callable[..., Any]) -> Any:
    jaxpr = compat.opened(body)[0]
    avals = [atom.aval for atom in jaxpr.outvars]
    eqn = compat.lowering_equation(partial(lower, body), jaxpr.invars, avals, jaxpr.effects)
    return compat.replaced(body, eqns=[eqn], outvars=eqn.outvars)
