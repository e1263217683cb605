"""Sparse operators on lattices, written as sums of terms. docs/operators.md describes them."""

from eggjit.operators.compiled import Compiled, compile
from eggjit.operators.space import Space
from eggjit.operators.terms import Operator, emit, parameter, term
from eggjit.operators.updates import flip, permute, shift, swap, wrap, write

__all__ = [
    "Compiled",
    "Operator",
    "Space",
    "compile",
    "emit",
    "flip",
    "parameter",
    "permute",
    "shift",
    "swap",
    "term",
    "wrap",
    "write",
]
