"""An equality-saturation compiler for JAX programs."""

import importlib
from typing import TYPE_CHECKING, Any

from eggjit.diagnostics import EggjitError
from eggjit.dropin import jit
from eggjit.options import Pass

if TYPE_CHECKING:
    from eggjit.explanation import explain
    from eggjit.ir import Program, parse
    from eggjit.memory import pin
    from eggjit.pipeline import optimize
    from eggjit.saving import load, save
    from eggjit.tracing import trace
    from eggjit.validation import validate

__all__ = [
    "EggjitError",
    "Pass",
    "Program",
    "explain",
    "jit",
    "load",
    "optimize",
    "parse",
    "pin",
    "save",
    "trace",
    "validate",
]

# The compiler loads on first use, so that `import eggjit` is quick.
HOMES = {
    "Program": "ir",
    "parse": "ir",
    "optimize": "pipeline",
    "pin": "memory",
    "trace": "tracing",
    "explain": "explanation",
    "load": "saving",
    "save": "saving",
    "validate": "validation",
}
SUBPACKAGES = {"check", "conformance", "operators", "transforms"}


def __getattr__(name: str) -> Any:
    if name in SUBPACKAGES:
        return importlib.import_module(f"eggjit.{name}")
    if name not in HOMES:
        raise AttributeError(f"module 'eggjit' has no attribute {name!r}")
    importlib.import_module("eggjit.lower")  # registers the back ends, which a program's kernels name
    return getattr(importlib.import_module(f"eggjit.{HOMES[name]}"), name)
