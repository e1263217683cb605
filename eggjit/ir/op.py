"""The op table's row, and the checks that every op shares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from eggjit.ir.types import DTYPES, Shape, Type

MAX_RANK = 32


class IllTyped(Exception):
    """An op cannot take these operands or attributes."""


class Nest(NamedTuple):
    """An op as a loop nest. The first `rank` loops are the result's axes, and it reduces over the rest.

    `reads` gives the loop that indexes each axis of each operand. None stands for index 0, and
    ~k for the value of operand k.
    """

    sizes: Shape
    rank: int
    reads: tuple[tuple[int | None, ...], ...]


@dataclass(frozen=True)
class Op:
    """Each function takes the operands (types or arrays) as one sequence, then the attributes."""

    name: str
    arity: int | None
    attrs: dict[str, Callable[[Any], bool]]
    infer: Callable[..., Type]
    evaluate: Callable[..., Any]  # its meaning, in NumPy
    lower: Callable[..., Any]  # the same in JAX
    work: float = 0.0  # simple instructions for each point of its nest
    nest: Callable[..., Nest | None] | None = None
    flops: Callable[..., float] | None = None  # for ops with no nest
    permute: Callable[..., Any] | None = None  # the attributes for operands in another order, or None
    is_identity: Callable[..., bool] | None = None
    reducer: str | None = None  # the elementwise op that folds its reduced loops
    draw: Callable[..., Any] | None = None  # operand types and attributes for the checker, as in check/signatures.py
    tags: frozenset[str] = field(default_factory=frozenset)


OPS: dict[str, Op] = {}
NAMED_OPS: list[str] = []  # those that rules may name. The others hold programs or Python objects.
DIALECTS = {"operators": "eggjit.operators.dialect"}  # modules that define more ops, for a rule file's `dialect`


def define(name: str, arity: int | None, attrs: dict[str, Any], *functions: Any, tags: str = "", **more: Any) -> None:
    OPS[name] = Op(name, arity, attrs, *functions, tags=frozenset(tags.split()), **more)  # type: ignore[misc]
    if name not in NAMED_OPS and ("structural" not in OPS[name].tags or name == "move"):
        NAMED_OPS.append(name)


def require(condition: object, message: str) -> None:
    if not condition:
        raise IllTyped(message)


def infer(name: str, types: Sequence[Type], attrs: Sequence[Any]) -> Type:
    op = OPS[name]
    require(op.arity in (None, len(types)), f"`{name}` takes {op.arity} operands, not {len(types)}")
    require(len(attrs) == len(op.attrs), f"`{name}` takes the attributes ({', '.join(op.attrs)})")
    for (key, valid), value in zip(op.attrs.items(), attrs):
        if not valid(value):
            raise IllTyped(f"{value!r:.60} is no valid `{key}` for `{name}`")
    require("any_type" in op.tags or all(t.dtype in DTYPES for t in types), f"`{name}` takes arrays of numbers")
    return op.infer(types, *attrs)


def is_int(value: Any) -> bool:
    return type(value) is int and abs(value) < 2**63


def is_count(value: Any) -> bool:
    return is_int(value) and value >= 0


def is_bool(value: Any) -> bool:
    return type(value) is bool


def is_dtype(value: Any) -> bool:
    return isinstance(value, str) and value in DTYPES


def is_text(value: Any) -> bool:
    return isinstance(value, str)


def tuple_with(valid: Callable[[Any], bool], limit: int = MAX_RANK) -> Callable[[Any], bool]:
    return lambda value: type(value) is tuple and len(value) <= limit and all(map(valid, value))


is_shape = tuple_with(is_count)
