"""Optimizes a tagged `jax.jit` call while JAX lowers it, when the platform and the devices are known."""

from collections.abc import Callable
from typing import Any

from jax.interpreters import mlir

from eggjit import compat
from eggjit.importer import import_jaxpr
from eggjit.ir import lower
from eggjit.options import Options
from eggjit.pipeline import optimize_with
from eggjit.targets import load_target, target_at_hand


def optimized_lowering(context: Any, params: dict[str, Any], tag: str, options: Options) -> Callable[..., Any] | None:
    """None if JAX's own lowering is as good, or if the call has types that a Program cannot state."""
    platforms, jaxpr = compat.platforms(context), params["jaxpr"]
    if not compat.has_plain_types(jaxpr):
        return None
    target = load_target(options.target or target_at_hand(platforms[0]))
    is_native = platforms == (target.platform,) and compat.runs_on_one_device(context)
    if not is_native or compat.is_exporting(context):
        options = options._replace(kernels="never")
    captured: list[Any] = []
    program = import_jaxpr(jaxpr, platforms[0] if len(platforms) == 1 else None, captured, tag)
    optimized = optimize_with(program, options._replace(target=target)).program
    if optimized == program:
        return None
    return mlir.lower_fun(lambda *args: lower(optimized, [*args, *captured]), multiple_results=True)
