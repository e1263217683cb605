"""The intermediate representation. Importing the op modules fills the op table."""

from eggjit.ir import contraction, control, elementwise, foreign, indexing, layout, sorting  # noqa: F401
from eggjit.ir.op import OPS, IllTyped, Nest, Op
from eggjit.ir.parser import parse
from eggjit.ir.program import Builder, Node, Program, evaluate, lower
from eggjit.ir.types import DTYPES, Type

__all__ = [
    "DTYPES",
    "OPS",
    "Builder",
    "IllTyped",
    "Nest",
    "Node",
    "Op",
    "Program",
    "Type",
    "evaluate",
    "lower",
    "parse",
]
