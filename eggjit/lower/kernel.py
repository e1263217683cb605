"""The description of a kernel that every back end reads.

For each point of the row axes, in any order, the stages run one after another. A stage visits each
point of its other axes, in any order, and there makes its stores, one after another.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from eggjit.ir import OPS, Type


class Unsupported(Exception):
    """A back end cannot take this kernel. The message goes into the report, and the region to XLA."""


@dataclass(frozen=True, eq=False)
class Axis:
    """A loop. Two axes of one size are still two axes."""

    name: str
    size: int

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array. Of a scratch buffer only the rows at hand exist: `rows` has their axis for each dimension, or None."""

    name: str
    type: Type
    space: str = "main"
    rows: tuple[Axis | None, ...] = ()


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar for each point of `axes`. Equal values of one kernel are one object.

    | op        | args              | attrs                                                               |
    | constant  |                   | the number                                                          |
    | index     |                   | an axis; the value is the position on it, as i32                    |
    | load      | values in `index` | a buffer and an index, which is always in range                     |
    | product   | two factors       | the precision asked for; a term of a sum, in the accumulator's type |
    | fma       | a, b, c           | a * b + c, rounded once or twice, but the same way at every use     |
    | reduce    | a term            | the elementwise op that folds it, and the axes that it runs over    |
    | any other | as in the IR      | as in the IR                                                        |
    """

    op: str
    args: tuple["Value", ...]
    attrs: tuple[Any, ...]
    dtype: str
    axes: frozenset[Axis]

    @property
    def work(self) -> float:
        return OPS[self.op].work if self.op in OPS else float(self.op in ("product", "fma", "index"))


Position = Axis | int | Value
Index = tuple[Position, ...]


class Store(NamedTuple):
    """With `combine`, that op folds the value over the stage's reduced axes. It is rounded to the buffer's type."""

    buffer: Buffer
    index: Index  # type: ignore[assignment]  # hides tuple.index
    value: Value
    combine: str | None = None


class Stage(NamedTuple):
    """`axes` has the row axes too. A stage that reduces over one is *crossing*, and folds only into outputs."""

    axes: tuple[Axis, ...]
    reduced: frozenset[Axis]
    stores: tuple[Store, ...]

    @property
    def values(self) -> list[Value]:
        return cone(store.value for store in self.stores)


@dataclass(frozen=True)
class Kernel:
    rows: tuple[Axis, ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    scratch: tuple[Buffer, ...]
    stages: tuple[Stage, ...]

    @cached_property
    def values(self) -> list[Value]:
        return cone(store.value for stage in self.stages for store in stage.stores)

    def __str__(self) -> str:
        axes = dict.fromkeys(axis for stage in self.stages for axis in stage.axes)
        lines = [f"rows {self.rows} of {', '.join(f'{axis} < {axis.size}' for axis in axes)}"]
        names = {value: f"t{k}" for k, value in enumerate(self.values)}
        spell = lambda x: names[x] if isinstance(x, Value) else str(x)
        element = lambda buffer, index: f"{buffer.name}[{', '.join(map(spell, index))}]"
        for stage in self.stages:
            lines.append(f"for {', '.join(axis.name for axis in stage.axes)}:")
            for v in stage.values:
                call = element(*v.attrs) if v.op == "load" else f"{v.op}({', '.join(map(spell, v.args + v.attrs))})"
                lines.append(f"    {names[v]}: {v.dtype} = {call}")
            lines += [f"    {element(b, i)} {combine or ''}= {names[v]}" for b, i, v, combine in stage.stores]
        return "\n".join(lines)


class Schedule(NamedTuple):
    """How a back end would run a kernel. The settings are stored in the program, and the time is an estimate."""

    settings: dict[str, int]
    seconds: float
    unit: str = "vector"


def cone(roots: Iterable[Value], operands: Callable[[Value], Sequence[Value]] = attrgetter("args")) -> list[Value]:
    """The values and all that they are made from, operands first."""
    done: dict[Value, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, is_ready = stack.pop()
        if is_ready:
            done[value] = None
        elif value not in done:
            stack += [(value, True), *((arg, False) for arg in reversed(operands(value)))]
    return list(done)


def points(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def axes_of(index: Index) -> frozenset[Axis]:
    return frozenset().union(*([p] if isinstance(p, Axis) else p.axes for p in index if not isinstance(p, int)))
