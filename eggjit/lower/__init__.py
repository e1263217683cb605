"""Back ends. docs/back-ends.md describes them. Each is a module with a name for its platform and two functions:

`schedule(kernel, target, exact) -> Schedule` raises `Unsupported` or says how the kernel would run. With `exact`
it may only take XLA's latitude; otherwise it may also use stable forms, such as skipping masked tiles.

`call(kernel, settings, operands) -> results` stages the kernel inside a JAX trace.

A `kernel` op names its back end by an *address*: a platform for the shipped one, or else "platform:name".
"""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache, partial
from importlib import metadata
from typing import Any

from eggjit.diagnostics import error, suggest
from eggjit.ir import Program
from eggjit.ir import lower as lower_with_xla
from eggjit.ir.control import KERNEL_CALLS
from eggjit.lower.describe import describe
from eggjit.lower.kernel import Schedule, Unsupported
from eggjit.targets import Target

GROUP = "eggjit.back_ends"
SHIPPED = {"cpu": "eggjit.lower.cpu", "cuda": "eggjit.lower.gpu"}  # each is named for its platform


@cache
def back_ends() -> dict[str, metadata.EntryPoint]:
    """By name: the shipped ones, and those that installed packages register."""
    shipped = {name: metadata.EntryPoint(name, module, GROUP) for name, module in SHIPPED.items()}
    return {entry.name: entry for entry in metadata.entry_points(group=GROUP)} | shipped


def back_end(address: str) -> Any:
    if (name := address.rpartition(":")[2]) in SHIPPED:  # this spares a look at every installed package
        return importlib.import_module(SHIPPED[name])
    if name not in back_ends():
        fix = suggest(name, back_ends(), f"install its package, or name one of {', '.join(back_ends())}")
        raise error("B001", f"there is no back end `{name}`", fix)
    try:
        found = back_ends()[name].load()
    except (ImportError, AttributeError) as problem:
        raise error("B002", f"cannot load the back end `{name}`: {problem}", "install its package again") from problem
    if lacking := [part for part in ("PLATFORM", "schedule", "call") if not hasattr(found, part)]:
        raise error("B002", f"the back end `{name}` lacks {' and '.join(lacking)}", "see docs/back-ends.md")
    return found


def platform_of(name: str) -> str:
    return name if name in SHIPPED else back_end(name).PLATFORM


def address_of(target: Target) -> str:
    """`auto` is the shipped back end for the platform, or else the only one that is registered for it."""
    name, platform = target.back_end, target.platform
    if name == "auto":
        names = [platform] if platform in SHIPPED else [each for each in back_ends() if platform_of(each) == platform]
        if len(names) != 1:
            message = f"`{target.name}` is for {platform}, which has {' and '.join(names) or 'no back end'}"
            raise error("B001", message, 'set `back_end` in its profile to a name, or to "none" to plan only')
        (name,) = names
    if not target.only_plans and platform_of(name) != platform:
        message = f"the back end `{name}` is for {platform_of(name)}, and `{target.name}` for {platform}"
        raise error("B002", message, "change `platform` or `back_end` in the profile")
    return name if name in SHIPPED else f"{platform}:{name}"


@lru_cache(maxsize=1024)
def scheduled(body: Program, rows: tuple[tuple[int, ...], ...], target: Target, exact: bool) -> Schedule | str:
    """How a kernel would run, or why it cannot."""
    if target.only_plans:
        return f"`{target.name}` has no back end"
    try:
        return back_end(address_of(target)).schedule(describe(body, rows), target, exact)
    except Unsupported as reason:
        return str(reason)


def call(address: str, operands: Sequence[Any], body: Program, rows: Any, settings: Any) -> Sequence[Any]:
    if address.endswith(":none"):
        return lower_with_xla(body, operands)
    try:
        return back_end(address).call(describe(body, rows), dict(settings), operands)
    except Unsupported as reason:  # the optimizer asks first, so this kernel was written or edited by hand
        raise error("P011", f"a kernel cannot run: {reason}", "optimize the original program again") from None


class Calls(Mapping[str, Callable[..., Any]]):
    """The call for each address. Looking one up imports nothing."""

    def __getitem__(self, address: str) -> Callable[..., Any]:
        platform, _, name = address.partition(":")
        if address not in SHIPPED and not (platform.isidentifier() and (name == "none" or name in back_ends())):
            raise KeyError(address)
        return partial(call, address)

    def __iter__(self) -> Iterator[str]:
        return iter(SHIPPED)

    def __len__(self) -> int:
        return len(SHIPPED)


KERNEL_CALLS.maps.append(Calls())  # type: ignore[arg-type]
