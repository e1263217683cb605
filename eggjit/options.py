"""What a user may choose."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from eggjit.diagnostics import error, suggest

if TYPE_CHECKING:
    from eggjit.targets import Target

NUMERICS = ("exact", "stable", "fast")
KERNELS = ("auto", "always", "never")

Paths = Iterable[str | os.PathLike[str]] | str | os.PathLike[str]


class Options(NamedTuple):
    rules: tuple[str, ...] = ()
    numerics: str = "stable"
    target: "str | Path | Target | None" = None  # None is the device at hand
    tune: bool | float | None = None  # a number is a budget in seconds; None tunes on a GPU only
    kernels: str = "auto"


def checked_options(rules: Paths = (), **given: Any) -> Options:
    """Rule files are found now, so that a later change of directory does not lose them."""
    paths = [rules] if isinstance(rules, str | os.PathLike) else rules
    options = Options(tuple(os.path.abspath(p) if os.path.exists(p) else os.fspath(p) for p in paths), **given)
    choices: Mapping[str, tuple[str, ...]] = {"numerics": NUMERICS, "kernels": KERNELS}
    for name, known in choices.items():
        if (value := getattr(options, name)) not in known:
            fix = suggest(str(value), known, f"choose one of {', '.join(known)}")
            raise error("O001", f"{value!r} is no value of `{name}`", fix)
    if not (options.tune is None or (isinstance(options.tune, int | float) and options.tune >= 0)):
        raise error("O001", f"{options.tune!r} is no value of `tune`", "give True, False, None or a number of seconds")
    return options
