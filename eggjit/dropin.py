"""`jit`. JAX traces and transforms the function as written; a tagged inner call is optimized when it is lowered."""

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable
from typing import Any

import jax

from eggjit import compat
from eggjit.options import Options, Paths, checked_options

tags: dict[Options, str] = {}
options_by_tag: dict[str, Options] = {}
lock = threading.Lock()


def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    rules: Paths = (),
    numerics: str = "stable",
    target: Any = None,
    tune: bool | float | None = None,
    kernels: str = "auto",
    **jit_options: Any,
) -> Any:
    """`jax.jit`, with the program optimized first. It takes `jax.jit`'s options too, and returns a real `jax.jit`."""
    ours = dict(numerics=numerics, target=target, tune=tune, kernels=kernels)
    options = checked_options(rules, **ours)
    if function is None:
        return functools.partial(jit, rules=options.rules, **ours, **jit_options)
    plain = jax.jit(function, **jit_options)  # JAX's own checks and messages
    if os.environ.get("EGGJIT_DISABLE", "") not in ("", "0"):
        return plain

    def tagged(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    tagged.__name__ = f"{tag_for(options)}{getattr(function, '__name__', 'function')}"
    with contextlib.suppress(TypeError, ValueError):  # not every callable has a signature
        tagged.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    static = {name: jit_options[name] for name in ("static_argnums", "static_argnames") if name in jit_options}
    inner = jax.jit(tagged, **static)
    return jax.jit(functools.wraps(function)(lambda *args, **kwargs: inner(*args, **kwargs)), **jit_options)


def tag_for(options: Options) -> str:
    with lock:
        if not tags:
            compat.wrap_jit_lowering(lambda stock: functools.partial(lower_call, stock))
        tag = tags.setdefault(options, f"{compat.TAG}{len(tags)}_")
        options_by_tag[tag] = options
    return tag


def lower_call(stock: Callable[..., Any], context: Any, *args: Any, **params: Any) -> Any:
    tag = "_".join(params["name"].split("_", 2)[:2]) + "_"
    if tag in options_by_tag:
        from eggjit.staging import optimized_lowering  # the compiler loads only once there is work for it

        if lowering := optimized_lowering(context, params, tag, options_by_tag[tag]):
            return lowering(context, *args)
    return stock(context, *args, **params)
