"""The builder: terms, and their sums, multiples and products."""

import inspect
import keyword
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from numbers import Number
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from eggjit.diagnostics import error
from eggjit.ir import Program
from eggjit.operators.space import Space, check_rows
from eggjit.operators.updates import Update, as_update
from eggjit.tracing import trace

MAX_TERMS = 1 << 16

Function = Callable[..., Any]
Parameters = Mapping[str, float | complex]


class Emission(NamedTuple):
    update: Update
    element: Any
    where: Function | None


class Step(NamedTuple):
    """One emission, traced. From a row's states and the parameters: the guard, the element and the new states."""

    program: Program
    parameters: tuple[str, ...]

    @property
    def width(self) -> int:
        return len(self.program.outputs) - 2

    @property
    def written(self) -> list[int]:
        return [k for k, value in enumerate(self.program.outputs[2:]) if value != k]

    @property
    def is_local(self) -> bool:
        """Whether the new states depend on the written sites alone."""
        nodes, needed = self.program.nodes, {self.program.outputs[2 + k] for k in self.written}
        for k in reversed(range(len(nodes))):
            needed.update(nodes[k].args if k in needed else ())
        return {k for k in needed if k < self.width} <= set(self.written)


class Term(NamedTuple):
    """For each row of the table, its weight times the product of the steps. Each step has its own columns."""

    name: str
    steps: tuple[Step, ...]
    table: np.ndarray
    weights: np.ndarray

    @property
    def written(self) -> list[int]:
        starts = np.cumsum([0, *(step.width for step in self.steps)]).tolist()
        return [start + k for start, step in zip(starts, self.steps) for k in step.written]

    def times(self, other: "Term") -> "Term":
        check_rows(len(self.table) * len(other.table))
        left, right = np.indices((len(self.table), len(other.table))).reshape(2, -1)
        table, weights = np.hstack([self.table[left], other.table[right]]), self.weights[left] * other.weights[right]
        return Term(f"{self.name} * {other.name}", self.steps + other.steps, table, weights)


@dataclass(frozen=True, eq=False)
class Operator:
    """A sum of terms. `+`, `-`, `*` and `@` make others; a number stands for that multiple of the identity."""

    space: Space
    terms: tuple[Term, ...]
    parameters: Parameters  # the default of each

    __array_ufunc__ = None  # so that NumPy's scalars defer to `__rmul__`

    def __add__(self, other: Any) -> "Operator":
        if is_number(other):
            return self + term(self.space, [()], emit(element=other), name="identity") if other != 0 else self
        if not isinstance(other, Operator):
            return NotImplemented
        return self.joined(other, len(self.terms) + len(other.terms), lambda: self.terms + other.terms)

    def __matmul__(self, other: Any) -> "Operator":
        if not isinstance(other, Operator):
            return NotImplemented
        products = lambda: tuple(a.times(b) for a in self.terms for b in other.terms)
        check_rows(sum(len(a.table) for a in self.terms) * sum(len(b.table) for b in other.terms))
        return self.joined(other, len(self.terms) * len(other.terms), products)

    def __mul__(self, other: Any) -> "Operator":
        if not is_number(other):
            return self.__matmul__(other)
        scale = as_weights(other, ())
        return replace(self, terms=tuple(t._replace(weights=t.weights * scale) for t in self.terms))

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Any) -> "Operator":
        return self * (1 / other) if is_number(other) else NotImplemented

    def __neg__(self) -> "Operator":
        return self * -1

    def __sub__(self, other: Any) -> "Operator":
        return self + -other

    def __rsub__(self, other: Any) -> "Operator":
        return -self + other

    def __repr__(self) -> str:
        return f"<Operator of {len(self.terms)} terms on {self.space.size} sites>"

    def joined(self, other: "Operator", count: int, terms: Callable[[], tuple[Term, ...]]) -> "Operator":
        if self.space != other.space:
            raise error("D005", f"the operators act on {self.space!r:.80} and {other.space!r:.80}", "use one space")
        if count > MAX_TERMS:
            raise error("D005", f"an operator would have over {MAX_TERMS:,} terms", "put like terms in one table")
        return Operator(self.space, terms(), merged(self.parameters, other.parameters))


def emit(update: Update | Function | None = None, element: Any = 1.0, where: Function | None = None) -> Emission:
    """One connected state for each row of a term. With no update it is diagonal.

    `element` is a number, or a function of the row's states, as floats. Its keyword-only arguments are parameters.
    """
    return Emission(as_update(update), element, where)


def term(
    space: Space, over: Any, *emissions: Emission, where: Function | None = None, weights: Any = 1.0, name: str = "term"
) -> Operator:
    """The sum of the emissions over each row of sites in `over`. `where` is a function of a row's states."""
    if not isinstance(space, Space):
        raise error("D001", f"{space!r:.60} is no space", "give Space(size, states) or Space.of(hilbert)")
    if not emissions or not all(isinstance(each, Emission) for each in emissions):
        raise error("D004", f"`{name}` needs emissions", "give one or more, as in term(space, sites, emit(flip()))")
    table, terms, parameters = space.table(over), [], dict[str, Any]()
    for update, element, own_guard in emissions:
        function, scale = (element, 1.0) if callable(element) else (lambda *_: 1.0, element)
        defaults = parameters_of(function)
        guards = [guard for guard in (where, own_guard) if guard is not None]
        step = traced(name, space, table.shape[1], update, function, guards, defaults)
        if step.written and (repeats := np.flatnonzero((np.diff(np.sort(table)) == 0).any(1))).size:
            message = f"row {repeats[0]} of `{name}`, {table[repeats[0]].tolist()}, names a site twice"
            raise error("D002", message, "leave it out; to act twice on a site, multiply two terms")
        terms.append(Term(str(name), (step,), table, as_weights(weights, table.shape[:1]) * as_weights(scale, ())))
        parameters = merged(parameters, defaults)
    return Operator(space, tuple(terms), parameters)


def parameter(space: Space, name: str, default: float | complex) -> Operator:
    """The identity times a number that is given at run time. Multiply other operators by it."""
    if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name):
        raise error("D006", f"{name!r:.60} is no name for a parameter", 'give an identifier, such as "h"')
    element: Any = lambda **given: given[name]
    element.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)]
    )
    return term(space, [()], emit(element=element), name=name)


def traced(
    name: str,
    space: Space,
    width: int,
    update: Update,
    element: Function,
    guards: Sequence[Function],
    given: Parameters,
) -> Step:
    """Traces at once, so that a closure keeps the values that it has now."""

    def run(states: list[Any], values: list[Any]) -> list[Any]:
        outcomes = update.apply(space, states)
        tests = [jnp.asarray(guard(*states)) for guard in guards]
        value = jnp.asarray(element(*(x.astype(float) for x in states), **dict(zip(given, values))))
        if value.shape or any(test.shape or test.dtype != bool for test in tests):
            message = f"in `{name}`, an element is not one number, or a guard is not one bool"
            raise error("D004", message, "write each for the states of a single row")
        tests += [stays for stays, _ in outcomes if stays is not True]
        guard = jnp.asarray(reduce(operator.and_, tests) if tests else True)
        return [guard, value.astype(complex if jnp.iscomplexobj(value) else float), *(new for _, new in outcomes)]

    try:
        program = trace(run)([np.int32(space.low)] * width, [jnp.asarray(x, type(x)) for x in given.values()])
    except TypeError as problem:  # a wrong count of arguments, or Python's `if` or `and` on a state
        fix = f"take {width} states, one for each site of a row, and use jnp.where, & and | for if, and and or"
        message = f"cannot trace a function of `{name}`: {str(problem).splitlines()[0]:.200}"
        raise error("D004", message, fix) from problem
    if program.effects:
        raise error("D004", f"a function of `{name}` has effects", "remove its prints and callbacks")
    return Step(replace(program, origin=None), tuple(given))


def is_number(value: Any) -> bool:
    return isinstance(value, Number) or (getattr(value, "shape", None) == () and hasattr(value, "dtype"))


def as_weights(values: Any, shape: tuple[int, ...]) -> np.ndarray:
    weights = np.asarray(values)
    if weights.dtype.kind not in "biufc" or weights.shape not in ((), shape) or not np.isfinite(weights).all():
        fix = "give a finite number" + (f", or one for each of the {shape[0]} rows" if shape else "")
        raise error("D004", f"{values!r:.60} is no coefficient", fix)
    return np.broadcast_to(weights.astype(complex if weights.dtype.kind == "c" else float), shape)


def parameters_of(function: Function) -> dict[str, Any]:
    found = {p.name: p.default for p in inspect.signature(function).parameters.values() if p.kind == p.KEYWORD_ONLY}
    for name, default in found.items():
        if not is_number(default):
            raise error("D006", f"the parameter `{name}` has no number as its default", f"write `*, {name}=1.0`")
    return {name: as_weights(found[name], ()).item() for name in sorted(found)}


def merged(first: Parameters, second: Parameters) -> dict[str, Any]:
    for name in first.keys() & second.keys():
        if (first[name], type(first[name])) != (second[name], type(second[name])):
            message = f"the parameter `{name}` has the defaults {first[name]} and {second[name]}"
            raise error("D006", message, "give it one default, or rename one of the two")
    return dict(sorted({**first, **second}.items()))
