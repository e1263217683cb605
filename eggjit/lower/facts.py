"""What a kernel reads, writes, reduces and carries. Axes are told apart by identity, never by size."""

from collections.abc import Iterator
from typing import NamedTuple

from eggjit.ir import DTYPES
from eggjit.lower.kernel import Axis, Buffer, Index, Kernel, Value, axes_of, cone, points


class MemoryOpFact(NamedTuple):
    kind: str  # "load" or "store"
    buffer: str
    space: str
    dtype: str
    axes: tuple[str | None, ...]  # for each dimension; None where it is fixed or gathered
    is_gather: bool
    reductions_fed: int
    stores_fed: int  # without passing through a reduction


class AccumulatorFact(NamedTuple):
    op: str
    axes: tuple[str, ...]
    itemsize: int


class ReductionFact(NamedTuple):
    """All the reductions over one set of axes."""

    axes: tuple[str, ...]
    size: int
    row_axes: tuple[str, ...]
    itemsize: int  # of the widest accumulator
    input_itemsize: int  # of the narrowest load along the axes, or 0
    loads: int
    accumulators: int
    is_crossing: bool  # it reduces over a row axis
    row_reread: bool  # a load along the axes feeds several of them, or one of them and a store
    full_width_output: bool


class Facts(NamedTuple):
    memory_ops: tuple[MemoryOpFact, ...]
    reductions: tuple[ReductionFact, ...]
    accumulators: tuple[AccumulatorFact, ...]


class Fold(NamedTuple):
    op: str
    term: Value
    reduced: frozenset[Axis]


def facts(kernel: Kernel) -> Facts:
    folds = list(folds_of(kernel))
    stores = [store for stage in kernel.stages for store in stage.stores]
    feeds_fold = [set(cone([fold.term])) for fold in folds]
    feeds_store = [unreduced(store.value) for store in stores if not store.combine]
    loads = [value for value in kernel.values if value.op == "load"]
    count = lambda load, cones: sum(load in values for values in cones)

    def memory_op(kind: str, buffer: Buffer, index: Index, *fed: int) -> MemoryOpFact:
        axes = tuple(p.name if isinstance(p, Axis) else None for p in index)
        is_gather = any(isinstance(p, Value) for p in index)
        return MemoryOpFact(kind, buffer.name, buffer.space, buffer.type.dtype, axes, is_gather, *fed)

    def reduction(axes: frozenset[Axis]) -> ReductionFact:
        own = [k for k, fold in enumerate(folds) if fold.reduced == axes]
        cones = [feeds_fold[k] for k in own]
        along = [load for load in loads if load.axes & axes and count(load, cones)]
        return ReductionFact(
            names(axes),
            points(axes),
            names(frozenset(kernel.rows) - axes),
            max(itemsize(folds[k].term) for k in own),
            min(map(itemsize, along), default=0),
            len(along),
            len(own),
            not axes.isdisjoint(kernel.rows),
            any(count(load, cones + feeds_store) > 1 for load in along),
            any(store.buffer in kernel.outputs and axes <= axes_of(store.index) for store in stores),
        )

    return Facts(
        (
            *(memory_op("load", *x.attrs, count(x, feeds_fold), count(x, feeds_store)) for x in loads),
            *(memory_op("store", store.buffer, store.index, 0, 0) for store in stores),
        ),
        tuple(map(reduction, dict.fromkeys(fold.reduced for fold in folds))),
        tuple(AccumulatorFact(op, names(term.axes - reduced), itemsize(term)) for op, term, reduced in folds),
    )


def folds_of(kernel: Kernel) -> Iterator[Fold]:
    for stage in kernel.stages:
        yield from (Fold(store.combine, store.value, stage.reduced) for store in stage.stores if store.combine)
    yield from (Fold(x.attrs[0], x.args[0], frozenset(x.attrs[1])) for x in kernel.values if x.op == "reduce")


def unreduced(root: Value) -> set[Value]:
    """The values that reach `root` by a way that has no reduction on it."""
    found = {root}
    for value in reversed(cone([root])):
        if value in found and value.op != "reduce":
            found.update(value.args)
    return found


def names(axes: frozenset[Axis]) -> tuple[str, ...]:
    return tuple(sorted(axis.name for axis in axes))


def itemsize(value: Value) -> int:
    return DTYPES[value.dtype].itemsize
