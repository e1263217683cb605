"""What a user may choose."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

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


class Options(NamedTuple):
    rules: tuple[str, ...] = ()
    numerics: str = "stable"
    target: "str | Path | Target | None" = None  # None is the device at hand
    tune: bool | float | None = None  # a number is a budget in seconds; None tunes on a GPU only
    kernels: str = "auto"
    passes: tuple[Pass, ...] = ()


def checked_options(rules: Paths = (), passes: Iterable[Pass] = (), **given: Any) -> Options:
    """Rule files are found now, so that a later change of directory does not lose them."""
    paths = [rules] if isinstance(rules, str | os.PathLike) else rules
    options = Options(tuple(os.path.abspath(p) if os.path.exists(p) else os.fspath(p) for p in paths), **given)
    options = options._replace(passes=(passes,) if isinstance(passes, Pass) else tuple(passes))
    if not all(isinstance(step, Pass) and callable(step.run) for step in options.passes):
        raise error("O001", "`passes` holds something that is not a pass", 'give eggjit.Pass("name", function)')
    if isinstance(options.target, str | os.PathLike) and os.path.isfile(options.target) and Path(options.target).suffix:
        options = options._replace(target=os.path.abspath(options.target))
    choices: Mapping[str, tuple[str, ...]] = {"numerics": NUMERICS, "kernels": KERNELS}
    for name, known in choices.items():
        if (value := getattr(options, name)) not in known:
            fix = suggest(str(value), known, f"choose one of {', '.join(known)}")
            raise error("O001", f"{value!r} is no value of `{name}`", fix)
    if not (options.tune is None or (isinstance(options.tune, int | float) and options.tune >= 0)):
        raise error("O001", f"{options.tune!r} is no value of `tune`", "give True, False, None or a number of seconds")
    return options
