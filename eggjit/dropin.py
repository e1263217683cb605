"""`jit`. JAX traces and transforms the function as written; a tagged inner call is optimized when it is lowered."""

import functools
import inspect
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from jax import jit as jax_jit  # bound now, since a script may set `jax.jit = eggjit.jit`
from jax.tree_util import register_pytree_node

from eggjit import compat, residuals
from eggjit.diagnostics import error
from eggjit.options import Options, Pass, Paths, checked_options

Function = Callable[..., Any]
STATIC = ("static_argnums", "static_argnames")
VERIFY_WITHOUT_VIA = "verify a function of arrays, such as one that takes the model's state"

tags: dict[Options, str] = {}
options_by_tag: dict[str, Options] = {}
entries: dict[int, dict[Any, Function]] = {}  # by the id of each living function
lock = threading.Lock()


def jit(
    function: Function | None = None,
    /,
    *,
    rules: Paths = (),
    numerics: str = "stable",
    target: Any = None,
    tune: bool | float | None = None,
    kernels: str = "auto",
    passes: Iterable[Pass] = (),
    verify: bool = False,
    via: Function | None = None,
    **jit_options: Any,
) -> Any:
    """`jax.jit`, with the program optimized first. It takes `jax.jit`'s options too, and returns a real `jax.jit`.

    `via` names a library's own wrapper to use in its place, such as `equinox.filter_jit` or `nnx.jit`.
    """
    options = checked_options(rules, passes, numerics=numerics, target=target, tune=tune, kernels=kernels)
    if via is not None and not callable(via):
        raise error("O001", f"{via!r:.60} is no value of `via`", "give the wrapper itself, such as nnx.jit")
    if via and verify:
        raise error("O001", "`verify` cannot check a call made through `via`", VERIFY_WITHOUT_VIA)
    if function is None:
        return functools.partial(jit, **options._asdict(), verify=verify, via=via, **jit_options)
    for name in jit_options.keys() & {*STATIC, "donate_argnames"}:  # an iterator can be read only once
        if isinstance(jit_options[name], Iterable) and not isinstance(jit_options[name], str):
            jit_options[name] = tuple(jit_options[name])
    if is_set("EGGJIT_DISABLE") or not callable(function):  # the wrapper refuses that in its own words
        return (via or jax_jit)(function, **jit_options)
    static = {name: jit_options[name] for name in STATIC if name in jit_options}
    if via:
        if is_set("EGGJIT_VERIFY"):
            from eggjit.verify import NotVerified

            message = f"`{compat.name_of(function)}` is not verified, since it uses `via`: {VERIFY_WITHOUT_VIA}"
            warnings.warn(message, NotVerified, stacklevel=2)
        return via(held_entry(function, options, static, via), **jit_options)
    fast: Any = jax_jit(shared_entry(function, options, static), **jit_options)
    functools.update_wrapper(fast, function, updated=())  # which keeps the function alive; the entry does not
    vars(fast).update(getattr(function, "__dict__", {}) | vars(fast))
    if verify or is_set("EGGJIT_VERIFY"):
        from eggjit.verify import verifying

        fast = verifying(fast, function, options, static)
    fast.eggjit_options = options  # for `explain`
    return fast


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", "0")


def named(function: Function, tag: str, call: Function | None = None) -> Function:
    """A new function with the signature and source line of `function`, for JAX's messages."""
    wrapper = functools.wraps(function, (), ())(lambda *args, **kwargs: (call or function)(*args, **kwargs))
    wrapper.__name__ = tag + compat.name_of(function)
    return wrapper


def shared_entry(function: Function, options: Options, static: dict[str, Any]) -> Function:
    """One for each function, so that `jit(f)(x)` in a loop compiles once, as with `jax.jit`."""
    try:
        entry = Entry(weakref.ref(function), options, static)
    except TypeError:  # it takes no weak reference
        return held_entry(function, options, static)
    if options.rules or str(options.target).endswith(".toml"):  # a new `jit` must see an edited file
        return entry
    with lock:
        if id(function) not in entries:
            weakref.finalize(function, entries.pop, id(function), None).atexit = False
        return entries.setdefault(id(function), {}).setdefault((options, repr(static)), entry)


class Entry:
    # What the outer `jax.jit`, or `via`, traces. It goes by the function's name and docstring.

    __slots__ = ("__weakref__", "find", "options", "static", "via")
    __doc__ = property(lambda self: self.find().__doc__)  # type: ignore[assignment]

    def __init__(self, find: Callable[[], Any], options: Options, static: dict[str, Any], via: Function | None = None):
        self.find, self.options, self.static, self.via = find, options, static, via

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tag = tag_for(self.options)
        if self.via:
            tagged: Any = named(self.find(), tag)
            tagged.__signature__ = inspect.signature(self.find())
            del tagged.__wrapped__  # or Equinox would take the name from there
            return self.via(tagged, **self.static)(*args, **kwargs)
        inner = jax_jit(named(self.find(), tag), **self.static)
        may_recompute = self.options.kernels != "never" and not residuals.is_debugging()
        if may_recompute and residuals.are_wide(inner.trace(*args, **kwargs).jaxpr):
            inner = jax_jit(named(self.find(), tag, residuals.recomputing(inner)), **self.static)
        return inner(*args, **kwargs)

    def __reduce__(self) -> Any:
        return held_entry, (self.find(), self.options, self.static, self.via)

    def __repr__(self) -> str:
        return repr(self.find())

    @property
    def __wrapped__(self) -> Function:
        return self.find()

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.find(), name, compat.name_of(self.find()))


def held_entry(function: Function, options: Options, static: Any, via: Function | None = None) -> Entry:
    return Entry(lambda: function, options, dict(static), via)


# Equinox flattens what it is given: a model's arrays are traced, and the rest is its key for compiled code.
register_pytree_node(
    Entry,
    lambda entry: ((entry.find(),), (entry.options, tuple(entry.static.items()), entry.via)),
    lambda settings, children: held_entry(children[0], *settings),
)


def tag_for(options: Options) -> str:
    with lock:
        if not tags:
            compat.wrap_jit_lowering(lambda stock: functools.partial(lower_call, stock))
        tag = tags.setdefault(options, f"{compat.TAG}{len(tags)}.")
        options_by_tag[tag] = options
    return tag


def lower_call(stock: Function, context: Any, *args: Any, **params: Any) -> Any:
    tag = ".".join(params["name"].split(".", 2)[:2]) + "."
    if tag not in options_by_tag or not compat.has_no_placement(params):
        return stock(context, *args, **params)
    from eggjit.staging import lower_optimized  # the compiler loads only once there is work for it

    return lower_optimized(params["jaxpr"], tag, options_by_tag[tag], context, *args)
