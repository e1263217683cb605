"""What a user may choose."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from eggjit.diagnostics import error, suggest

if TYPE_CHECKING:
    from eggjit.targets import Target

NUMERICS = ("exact", "stable", "fast")
KERNELS = ("auto", "always", "never")

Paths = Iterable[str | os.PathLike[str]] | str | os.PathLike[str]


class Pass(NamedTuple):
    """A step of your own in the pipeline. docs/pipeline.md describes it."""

    name: str  # a shipped pass's name replaces that pass
    run: Callable[[Any, Any], Any]  # from a Program and the Job to a Program
    before: str | None = "fuse"  # None is the very end
    version: str | None = None  # stands for `run` in keys on disk; without one, nothing is stored there
    strict: bool = True  # whether an invalid result is an error, or is recorded in the report and left out


class Options(NamedTuple):
    rules: tuple[str, ...] = ()
    numerics: str = "stable"
    target: "str | Path | Target | None" = None  # None is the device at hand
    tune: bool | float | None = None  # a number is a budget in seconds; None tunes on a GPU only
    kernels: str = "auto"
    passes: tuple[Pass, ...] = ()


def checked_options(rules: Paths = (), passes: Iterable[Pass] = (), **given: Any) -> Options:
    """Files are found now, so that a later change of directory does not lose them."""
    for name in given.keys() - Options._fields:
        fix = suggest(name, Options._fields, f"choose among {', '.join(Options._fields)}")
        raise error("O001", f"there is no option `{name}`", fix)
    paths = one_or_many(rules)
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise error("O001", "`rules` holds something that is not a path", 'give files, as in rules=["mine.rules"]')
    options = Options(tuple(os.path.abspath(p) if os.path.exists(p) else os.fspath(p) for p in paths), **given)
    options = options._replace(passes=one_or_many(passes), target=checked_target(options.target))
    if not all(isinstance(step, Pass) and callable(step.run) for step in options.passes):
        raise error("O001", "`passes` holds something that is not a pass", 'give eggjit.Pass("name", function)')
    choices: Mapping[str, tuple[str, ...]] = {"numerics": NUMERICS, "kernels": KERNELS}
    for name, known in choices.items():
        if (value := getattr(options, name)) not in known:
            fix = suggest(str(value), known, f"choose one of {', '.join(known)}")
            raise error("O001", f"{value!r} is no value of `{name}`", fix)
    if not (options.tune is None or (isinstance(options.tune, int | float) and options.tune >= 0)):
        raise error("O001", f"{options.tune!r} is no value of `tune`", "give True, False, None or a number of seconds")
    return options


def one_or_many(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Iterable) and not isinstance(value, str | Pass):
        return tuple(value)
    return () if value is None else (value,)


def checked_target(target: Any) -> Any:
    if isinstance(target, str | os.PathLike):
        return os.path.abspath(target) if os.path.isfile(target) and Path(target).suffix else target
    if target is None:
        return None
    from eggjit.targets import Target, target_at_hand

    if isinstance(target, jax.Device):
        return target_at_hand(target.platform)
    if not isinstance(target, Target):
        raise error("O001", f"{target!r:.60} is no value of `target`", "give a name, a .toml file or a JAX device")
    return target
