"""What an emission does to the sites of its row."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from eggjit.diagnostics import error
from eggjit.operators.space import Space

Outcome = tuple[Any, Any]  # whether a site stays among the local states, and its new value


class Update(NamedTuple):
    apply: Callable[[Space, Sequence[Any]], Sequence[Outcome]]


def for_each_site(name: str, settings: Sequence[Any], change: Callable[[Space, Any, Any], Outcome]) -> Update:
    """A setting of None leaves its site alone."""
    if not all(setting is None or isinstance(setting, Integral) for setting in settings):
        raise error("D003", f"`{name}` cannot take {settings!r:.60}", "give an integer or None for each site of a row")

    def apply(space: Space, values: Sequence[Any]) -> list[Outcome]:
        check_width(name, len(settings), values)
        return [
            (True, x) if setting is None else change(space, x, int(setting)) for x, setting in zip(values, settings)
        ]

    return Update(apply)


def check_width(name: str, count: int, values: Sequence[Any]) -> None:
    if count != len(values):
        raise error("D003", f"`{name}` is for {count} sites, and a row has {len(values)}", "cover each site of a row")


def mirrored(space: Space, x: Any) -> Any:
    return space.low + space.high - x


def flip() -> Update:
    """Mirrors the state of each site: up becomes down, and 0 becomes the greatest occupation."""
    return Update(lambda space, values: [(True, mirrored(space, x)) for x in values])


def write(*states: int | None) -> Update:
    def change(space: Space, _: Any, state: int) -> Outcome:
        if state not in space.states:
            raise error("D003", f"a site cannot hold {state}", f"write one of {space.states!r:.60}")
        return True, jnp.int32(state)

    return for_each_site("write", states, change)


def shift(*levels: int | None) -> Update:
    """Moves each site up or down its states. A row emits nothing where a site would leave them."""

    def change(space: Space, x: Any, levels: int) -> Outcome:
        if not levels or abs(levels) >= len(space.states):
            return not levels, x
        amount = levels * space.step
        stays = x <= space.high - amount if levels > 0 else x >= space.low - amount
        # With two states, raising and lowering are the same flip under opposite guards, and so can share a slot.
        return stays, mirrored(space, x) if len(space.states) == 2 else x + amount

    return for_each_site("shift", levels, change)


def wrap(*levels: int | None) -> Update:
    """Like `shift`, but the lowest state follows the highest."""

    def change(space: Space, x: Any, levels: int) -> Outcome:
        count = len(space.states)
        if not levels % count or count == 2:
            return True, mirrored(space, x) if levels % count else x
        return True, space.low + lax.rem(x + (levels % count * space.step - space.low), jnp.int32(count * space.step))

    return for_each_site("wrap", levels, change)


def permute(*sources: int) -> Update:
    """Site k of the row takes the state of site `sources[k]`."""
    if not all(isinstance(k, Integral) for k in sources) or sorted(sources) != list(range(len(sources))):
        raise error("D003", f"{sources!r:.60} is no permutation", "give each position in the row once, from 0")

    def apply(_: Space, values: Sequence[Any]) -> list[Outcome]:
        check_width("permute", len(sources), values)
        return [(True, values[k]) for k in sources]

    return Update(apply)


def swap() -> Update:
    return permute(1, 0)


def as_update(function: Update | Callable[..., Any] | None) -> Update:
    """A plain function gives the new states, which may be anything, so they are guarded."""
    if function is None or isinstance(function, Update):
        return function or Update(lambda _, values: [(True, x) for x in values])
    if not callable(function):
        fix = "give an update such as flip(), or a function; give a matrix element as `element=`"
        raise error("D003", f"{function!r:.60} is no update", fix)

    def guarded(space: Space, x: Any) -> Outcome:
        if jnp.ndim(x) or not jnp.issubdtype(jnp.result_type(x), jnp.integer):
            raise error("D003", "an update gave a state that is not an integer", "give an integer for each site")
        x = jnp.asarray(x).astype(jnp.int32)
        return (space.low <= x) & (x <= space.high) & (lax.rem(x - space.low, jnp.int32(space.step)) == 0), x

    def apply(space: Space, values: Sequence[Any]) -> list[Outcome]:
        results = function(*values)
        results = results if isinstance(results, tuple | list) else [results]
        check_width("the update", len(results), values)
        return [(True, new) if any(new is old for old in values) else guarded(space, new) for new in results]

    return Update(apply)
