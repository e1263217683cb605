"""Checks rules and programs against the class of numerics that they claim. docs/checking.md describes it."""

import importlib
from typing import TYPE_CHECKING, Any

from eggjit.check.equivalence import assert_equivalent, disagreement
from eggjit.check.oracle import error_bounds

if TYPE_CHECKING:
    from eggjit.check.rules import check_rules
    from eggjit.check.strategies import inputs, programs

__all__ = ["assert_equivalent", "check_rules", "disagreement", "error_bounds", "inputs", "programs"]

# These need Hypothesis, which loads on first use.
HOMES = {"check_rules": "rules", "inputs": "strategies", "programs": "strategies"}


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{HOMES[name]}"), name)
