"""Every private JAX name that eggjit uses, and every difference between JAX 0.10, 0.11 and 0.12."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from types import ModuleType
from typing import Any

import jax
import ml_dtypes
import numpy as np
from jax._src import effects, sharding_impls, util
from jax._src.interpreters import mlir
from jax._src.layout import Layout
from jax._src.random import prng
from jax.extend import core, source_info_util

VERSION = jax.__version_info__[:2]
TAG = "eggjit."  # starts the name of each jit that is to be optimized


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


@lru_cache(maxsize=64)
def differ_in_mesh_only(*contexts: Any) -> bool:
    def settings(context: Any) -> list[Any]:
        names = [name for name in context.__slots__ if not name.startswith("_") and name != "configs"]
        values = [*(getattr(context, name) for name in names), *getattr(context, "configs", ())]
        return [value for value in values if not isinstance(value, jax.sharding.AbstractMesh | None)]

    return settings(contexts[0]) == settings(contexts[1])


def is_statable(aval: Any) -> bool:
    """Whether a value is a token, or a whole array of a fixed shape in device memory, with its layout left open."""
    return isinstance(aval, core.AbstractToken) or (
        isinstance(aval, jax.core.ShapedArray)
        and all(type(size) is int for size in aval.shape)
        and not (aval.sharding.spec.unreduced or aval.sharding.spec.reduced)
        and aval.memory_space == jax.memory.Space.Device
        and not isinstance(getattr(aval, "layout", None), Layout)
    )


def is_plain(aval: Any) -> bool:
    """Whether a statable type says nothing of how its value lies on devices."""
    return isinstance(aval, jax.core.ShapedArray) and not any(aval.sharding.spec) and aval.manual_axis_type.empty


def plain(aval: Any) -> Any:
    return jax.core.ShapedArray(aval.shape, aval.dtype) if isinstance(aval, jax.core.ShapedArray) else aval


@contextlib.contextmanager
def plain_settings() -> Iterator[None]:
    """A Program's types name no mesh, and the checks that a user has asked for are for the user's own code."""
    with (
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.disable_jit(False),
        source_info_util.reset_name_stack(),
    ):
        yield


def name_of(function: Any) -> str:
    return str(util.fun_name(function))


def has_no_placement(params: dict[str, Any]) -> bool:
    """Whether a nested `jax.jit` leaves shardings and layouts to its caller."""
    shardings, layouts = params["in_shardings"] + params["out_shardings"], params["in_layouts"] + params["out_layouts"]
    return all(s is sharding_impls.UNSPECIFIED for s in shardings) and all(layout is None for layout in layouts)


def platforms(context: Any) -> tuple[str, ...]:
    return tuple(context.platforms or context.module_context.platforms)


def is_exporting(context: Any) -> bool:
    return bool(context.module_context.lowering_parameters.for_export)


def is_offloaded(context: Any) -> bool:
    """Whether `compute_on` sends this code to another kind of processor."""
    return bool(mlir._platforms_for_eqn_ctx(context.jaxpr_eqn_ctx))


def partitions(context: Any) -> int | None:
    """Over how many devices XLA will split this code. None in a `shard_map` that leaves it only some axes."""
    axes = context.module_context.axis_context
    if isinstance(axes, sharding_impls.SPMDAxisContext):
        return 1 if all(size == 1 or name in axes.manual_axes for name, size in axes.mesh.shape.items()) else None
    return int(getattr(axes, "num_devices", 1))


def with_devices(context: Any, devices: Sequence[Any]) -> Any:
    """`custom_partitioning` wants devices, which JAX supplies only if it saw that call before lowering began."""
    if context.module_context.axis_context.device_assignment is not None:
        return context
    axes = sharding_impls.ShardingContext(len(devices), tuple(devices))
    return context.replace(module_context=context.module_context.replace(axis_context=axes))


def spec_on(mesh: Any, sharding: Any, rank: int) -> tuple[tuple[str, ...], ...] | None:
    """The mesh axes that split each dimension, or None if this mesh cannot state the sharding."""
    try:
        tiles = sharding._to_xla_hlo_sharding(rank)
        spec = sharding_impls.parse_flatten_op_sharding(tiles, mesh)[0]
    except (AssertionError, KeyError, ValueError, NotImplementedError):
        return None
    if jax.NamedSharding(mesh, spec)._to_xla_hlo_sharding(rank) != tiles:
        return None
    return tuple((names,) if isinstance(names, str) else names or () for names in (*spec, *[None] * (rank - len(spec))))


def lower_jaxpr(context: Any, closed: Any, args: Sequence[Any]) -> Sequence[Any]:
    """JAX's own lowering, in line."""
    jaxpr, consts = opened(closed)
    module = (
        context.module_context.replace(platforms=context.platforms) if context.platforms else context.module_context
    )
    results, tokens = mlir.jaxpr_subcomp(
        module, jaxpr, context.name_stack, context.tokens_in,
        [lower_constant(context, value, var.aval) for value, var in zip(consts, jaxpr.constvars)], *args,
        dim_var_values=context.dim_var_values, const_lowering=context.const_lowering, outer_traceback=context.traceback,
    )  # fmt: skip
    context.set_tokens_out(tokens)
    return results


def lower_function(context: Any, function: Callable[..., Any], avals: Sequence[Any], args: Sequence[Any]) -> Any:
    inner = context.replace(avals_in=list(avals))
    results = mlir.lower_fun(function, multiple_results=True)(inner, *args)
    context.set_tokens_out(inner.tokens_out)
    return results


def lower_equation(eqn: Any, context: Any, *args: Any) -> Sequence[Any]:
    """JAX's own lowering of one equation, with the types and settings that it was traced with."""
    inputs, outputs = ([core.Var(atom.aval) for atom in atoms] for atoms in (eqn.invars, eqn.outvars))
    alone = eqn.replace(invars=inputs, outvars=outputs, source_info=source_info_util.new_source_info())
    unnamed = core.DebugInfo("eggjit", eqn.primitive.name, None, None)
    return lower_jaxpr(context, core.Jaxpr([], inputs, outputs, [alone], debug_info=unnamed), args)


def lower_constant(context: Any, value: Any, aval: Any) -> Any:
    return mlir.ir_constant(value, const_lowering=context.const_lowering, aval=aval)


def as_typed(context: Any, value: Any, aval: Any) -> Any:
    """Holds a lowered value to the sharding in its type."""
    return mlir.lower_with_sharding_in_types(context, value, aval) if isinstance(aval, jax.core.ShapedArray) else value


# Staged only while JAX lowers, so it needs no rule for any transformation. `rule` lowers it.
custom_p = core.Primitive("eggjit")
custom_p.multiple_results = True
custom_p.def_effectful_abstract_eval(lambda *_, rule, avals, does: (avals, does))
mlir.register_lowering(custom_p, lambda context, *args, rule, **_: rule(context, *args), cacheable=False)


def bind_lowering(rule: Callable[..., Any], args: Sequence[Any], avals: Sequence[Any], own: Any = ()) -> list[Any]:
    """Stages a call with these result types and effects, which `rule(context, *args)` will lower."""
    ordered = frozenset(effects.ordered_effects.filter_in(own))  # lowering needs no others
    return list(custom_p.bind(*args, rule=rule, avals=tuple(map(plain, avals)), does=ordered))


def lowering_equation(rule: Callable[..., Any], inputs: Sequence[Any], avals: Sequence[Any], own: Any) -> Any:
    params = dict(rule=rule, avals=tuple(avals), does=frozenset(own))
    return core.new_jaxpr_eqn(list(inputs), list(map(core.Var, avals)), custom_p, params, own)


def constant_equation(value: Any, aval: Any) -> Any:
    return lowering_equation(lambda context: [lower_constant(context, value, aval)], [], [aval], frozenset())


def wrap_jit_lowering(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replaces the lowering rule of `jax.jit`, for the whole process, by `wrap(stock_rule)`."""
    entry = mlir._lowerings[core.primitives.jit_p]
    mlir.register_lowering(core.primitives.jit_p, wrap(entry.rule), inline=entry.inline, cacheable=False)


def replaced(closed: Any, **parts: Any) -> Any:
    """A jaxpr, open or closed, with these parts changed."""
    jaxpr = opened(closed)[0]
    return closed.replace(**parts) if jaxpr is closed else closed.replace(jaxpr=jaxpr.replace(**parts))
