"""Makes a kernel's values, so that equal ones are one object."""

from collections.abc import Sequence
from typing import Any

from eggjit.ir.types import scalar
from eggjit.lower.kernel import Axis, Buffer, Index, Position, Unsupported, Value, axes_of


class Values:
    def __init__(self, limit: int):
        self.limit = limit
        self.interned: dict[Any, Value] = {}

    def value(self, op: str, dtype: str, args: Sequence[Value], *attrs: Any) -> Value:
        key = op, dtype, tuple(args), repr(attrs) if op == "constant" else attrs
        if key not in self.interned:
            if len(self.interned) == self.limit:
                raise Unsupported(f"written out, it has over {self.limit} values")
            axes = axes_of(attrs[1] if op == "load" else attrs if op == "index" else tuple(args))
            self.interned[key] = Value(op, tuple(args), attrs, dtype, self.result_axes(op, axes, attrs))
        return self.interned[key]

    def result_axes(self, op: str, axes: frozenset[Axis], attrs: tuple[Any, ...]) -> frozenset[Axis]:
        """What a value varies along, given what its operands do."""
        return axes.difference(attrs[1]) if op == "reduce" else axes

    def load(self, buffer: Buffer, index: Index) -> Value:
        return self.value("load", buffer.type.dtype, [p for p in index if isinstance(p, Value)], buffer, index)

    def constant(self, number: Any, dtype: str) -> Value:
        return self.value("constant", dtype, [], scalar(number, dtype))

    def convert(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.value("convert", dtype, [x], dtype)

    def position(self, at: Position) -> Value:
        if isinstance(at, Axis):
            return self.value("index", "i32", [], at)
        return at if isinstance(at, Value) else self.constant(at, "i32")
