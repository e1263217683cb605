"""A kernel's stages as trees of loop nests, with what the cost model needs to know of each."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from eggjit.ir.types import KINDS
from eggjit.lower.cpu import tuning
from eggjit.lower.cpu.builder import BITS
from eggjit.lower.cpu.elementwise import supported
from eggjit.lower.kernel import Axis, Kernel, Stage, Store, Unsupported, Value, axes_of, cone
from eggjit.lower.linear import linear

Term = tuple[Value, str]  # and the op that folds it

STRUCTURAL = ("constant", "index", "load", "product", "reduce")


class Nest:
    """A stage, or the loops of the `reduce` values in `results`, which then have no stores.

    `values` are computed in this nest, operands first, and `given` before it. `inner` has the nest of each `reduce`.
    """

    def __init__(
        self,
        axes: Sequence[Axis],
        reduced: frozenset[Axis],
        stores: Sequence[Store] = (),
        results: Sequence[Value] = (),
    ):
        self.axes, self.reduced, self.stores, self.results = tuple(axes), reduced, tuple(stores), tuple(results)
        self.terms: list[Term] = [(store.value, store.combine) for store in stores if store.combine]
        self.terms += [(result.args[0], result.attrs[0]) for result in results]
        self.in_order = False  # whether it must fold one term after another, as its twin elsewhere does
        self.inner: dict[Value, Nest] = {}
        is_given = lambda value: bool(results) and value.axes.isdisjoint(axes)

        def operands(value: Value) -> Sequence[Value]:
            if is_given(value):
                return ()
            if value.op == "load":  # a linear index becomes strides
                return [arg for arg in value.args if not linear(arg)]
            if value.op == "reduce" and value not in self.inner:
                self.inner[value] = Nest(value.attrs[1], frozenset(value.attrs[1]), results=[value])
            return self.inner[value].given if value.op == "reduce" else value.args

        roots = [store.value for store in stores if not store.combine]
        roots += [factor for term in self.terms for factor in factors(*term)]
        needed = cone(roots, operands)
        if len(self.inner) > 1:
            self.inner = with_shared_loops(self.inner, operands)
            needed = cone(roots, operands)
        self.given: list[Value] = [value for value in needed if is_given(value)]
        self.values: list[Value] = [value for value in needed if not is_given(value)]
        self.early = set(cone(self.inner, operands))  # needed for the whole register tile at once

    @cached_property
    def children(self) -> list["Nest"]:
        return list(dict.fromkeys(self.inner.values()))

    def walk(self) -> Iterator["Nest"]:
        yield self
        for child in self.children:
            yield from child.walk()

    @cached_property
    def loads(self) -> list[Value]:
        return [value for value in self.values if value.op == "load"]

    @cached_property
    def arithmetic(self) -> dict[frozenset[Axis], tuple[float, float]]:
        """By the axes that it varies along: the slots for a vector, and those for each lane."""
        totals: dict[frozenset[Axis], tuple[float, float]] = {}
        costs = [(value.axes, *slots(value)) for value in self.values]
        everywhere = frozenset(self.axes).union(*(result.axes for result in self.results))
        costs += [(everywhere, tuning.EXTREME if is_extreme(*term) else 1.0, 0.0) for term in self.terms]
        for axes, whole, by_lane in costs:
            if whole or by_lane:
                before = totals.get(axes, (0.0, 0.0))
                totals[axes] = before[0] + whole, before[1] + by_lane
        return totals

    @cached_property
    def is_long(self) -> bool:
        """Whether each term takes so long that one accumulator can keep up with several copies of the body."""
        work = sum(whole for axes, (whole, _) in self.arithmetic.items() if axes.issuperset(self.axes))
        return bool(self.inner) or work > tuning.LONG_BODY

    @cached_property
    def is_product(self) -> bool:
        """Whether it folds something like a matrix product: each of two loads is reused along an axis of the other."""
        spans = {load.axes for load in self.loads if not load.axes.isdisjoint(self.reduced)}
        return any(a - b - self.reduced and b - a - self.reduced for a in spans for b in spans)

    @cached_property
    def has_product(self) -> bool:
        return any(nest.is_product for nest in self.walk())

    @cached_property
    def element_bytes(self) -> int:
        return 8 if any(BITS[value.dtype] == 64 for nest in self.walk() for value in nest.values) else 4

    def work(self, rows: Sequence[Axis]) -> float:
        """Roughly, the lane operations for one row."""
        size = math.prod(axis.size for axis in self.axes if axis not in rows)
        own = sum(whole + by_lane for whole, by_lane in self.arithmetic.values()) + len(self.loads) + len(self.stores)
        return size * (own + sum(child.work(rows) for child in self.children))


def with_shared_loops(inner: dict[Value, Nest], operands: Callable[[Value], Sequence[Value]]) -> dict[Value, Nest]:
    """Reductions over the same points run as one if they share some work, and come after equally many others."""
    waits: dict[Value, int] = {}
    groups: list[tuple[Any, set[Value], list[Value]]] = []
    for value in cone(inner, operands):
        waits[value] = (value in inner) + max((waits[arg] for arg in operands(value)), default=0)
        if nest := inner.get(value):
            kind = nest.axes, value.axes, waits[value]
            work = {each for each in nest.values if each.axes == value.axes.union(nest.axes)}
            if group := next((group for group in groups if group[0] == kind and group[1] & work), None):
                group[1].update(work)
                group[2].append(value)
            else:
                groups.append((kind, work, [value]))
    nests = [
        Nest(kind[0], frozenset(kind[0]), results=found) if found[1:] else inner[found[0]] for kind, _, found in groups
    ]
    return {value: nest for nest in nests for value in nest.results}


def factors(term: Value, combine: str) -> tuple[Value, ...]:
    """Two factors if a sum takes in the term by a fused multiply-add, and otherwise the term itself."""
    return term.args if term.op in ("product", "mul") and combine == "add" else (term,)


def is_rounded(term: Value, combine: str) -> bool:
    """Whether the order of folding shows in the result."""
    return KINDS[term.dtype] == "f" and combine in ("add", "mul")


def is_extreme(term: Value, combine: str) -> bool:
    return KINDS[term.dtype] == "f" and combine in ("maximum", "minimum")


def slots(value: Value) -> tuple[float, float]:
    op, dtype = value.op, value.dtype
    if op in ("div", "rem") and KINDS[dtype] != "f":
        return (8.0, 0.0) if value.args[1].op == "constant" else (4.0, tuning.INTEGER_DIVISION)
    if op in ("pow", "erf", "erfc") and dtype == "f64":
        return 4.0, tuning.LIBRARY_CALL
    work = tuning.REMAINDER if op == "rem" else value.work
    return work + tuning.ROUNDING * (dtype in ("f16", "bf16") and op not in STRUCTURAL), 0.0


@lru_cache(maxsize=64)
def nests_of(kernel: Kernel) -> list[Nest]:
    check(kernel)
    stages = [forwarded(stage) for stage in kernel.stages]
    nests: list[Nest] = []
    wanted = set(kernel.outputs)
    for axes, reduced, stores in reversed(stages):
        if kept := [store for store in stores if store.buffer in wanted]:
            reduced = reduced if any(store.combine for store in kept) else frozenset()
            used = reduced.union(*(axes_of(store.index) for store in kept))
            nests.insert(0, Nest([axis for axis in axes if axis in used], reduced, kept))
            wanted.update(load.attrs[0] for nest in nests[0].walk() for load in nest.loads)
    if any(nest.inner for nest in nests):
        keep_twins_in_order([nest for stage in nests for nest in stage.walk()])
    return nests


def check(kernel: Kernel) -> None:
    for buffer in kernel.inputs + kernel.outputs:
        if not supported("convert", buffer.type.dtype):
            raise Unsupported(f"the CPU back end has no {buffer.type.dtype}")
    for value in kernel.values:
        op, dtype = ("convert", value.dtype) if value.op in STRUCTURAL else (value.op, value.args[-1].dtype)
        if not (supported(op, dtype) and supported("convert", value.dtype)):
            raise Unsupported(f"the CPU back end has no `{value.op}` from {dtype} to {value.dtype}")


def forwarded(stage: Stage) -> Stage:
    """The stage with each load of what it stores itself replaced by the stored value."""
    if len(stage.stores) == 1:
        return stage
    held: dict[Any, Value] = {}
    new: dict[Value, Value] = {}
    for store in stage.stores:
        for value in cone([store.value], lambda value: () if value in new else value.args):
            if value in new:
                continue
            args, attrs = tuple(new[arg] for arg in value.args), value.attrs
            if value.op == "load" and attrs in held:
                new[value] = held[attrs]
            elif args == value.args:
                new[value] = value
            else:
                attrs = (attrs[0], tuple(new.get(p, p) for p in attrs[1])) if value.op == "load" else attrs
                new[value] = replace(value, args=args, attrs=attrs)
        held[store.buffer, store.index] = new[store.value]
    return stage._replace(stores=tuple(store._replace(value=new[store.value]) for store in stage.stores))


def keep_twins_in_order(nests: list[Nest]) -> None:
    """A sum that is computed twice must round alike, so neither copy may choose its own order."""

    def form(nest: Nest, term: Value) -> int:
        """Equal for one expression at any index."""
        forms: dict[Value, int] = {}
        for value in cone([term]):
            detail = repr(value.attrs) if value.op == "constant" else None
            if value.op == "load":
                detail = repr([value.attrs[0].name, *(p in nest.reduced for p in value.attrs[1])])
            forms[value] = hash((value.op, detail, *(forms[arg] for arg in value.args)))
        return forms[term]

    forms = [(nest, {form(nest, term) for term, op in nest.terms if is_rounded(term, op)}) for nest in nests]
    counts = Counter(each for _, found in forms for each in found)
    for nest, found in forms:
        nest.in_order = any(counts[each] > 1 for each in found)
