"""Type inference run backward: for an op and the type that it must give, draws operand types and attributes.

A draw may be ill-typed, and is then drawn again. So each function need only be right often.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from random import Random
from typing import Any, NamedTuple

from eggjit.check.arrays import SMALL, Recipe, hard_values
from eggjit.ir import OPS, Type
from eggjit.ir.elementwise import PREDICATES
from eggjit.ir.layout import Data, view_axes
from eggjit.ir.spec import LETTERS, Spec, matmul_spec
from eggjit.ir.types import Shape, scalar

Signature = tuple[list[Type], tuple[Any, ...]]


class Dice(NamedTuple):
    """What one program is drawn from. Few lengths make shapes that coincide."""

    rng: Random
    lengths: Sequence[int]
    dtypes: Sequence[str]
    max_rank: int = 3
    numbers: Sequence[float] = ()  # more values for constants
    is_tame: bool = False  # no constant is huge, tiny or not finite

    def chance(self, probability: float) -> bool:
        return self.rng.randrange(100) >= 100 * (1 - probability)

    def length(self) -> int:
        return self.rng.choice(self.lengths)

    def shape(self, rank: int) -> Shape:
        return tuple(self.length() for _ in range(rank))

    def dtype(self) -> str:
        return self.rng.choice(self.dtypes)

    def type(self) -> Type:
        rank = min(self.rng.choice([1, 0, 1, 2, 2, 2, 2, 3, 3, self.max_rank]), self.max_rank)
        return Type(self.shape(rank), self.dtype())

    def index_dtype(self) -> str:
        return self.rng.choice(["i32", *(name for name in self.dtypes if name[0] in "iu")])

    def shuffled(self, items: Sequence[Any]) -> list[Any]:
        return self.rng.sample(items, len(items)) if self.chance(0.5) else list(items)

    def constant(self, dtype: str) -> Any:
        pools = [SMALL, (0, -0.0, 1, 2, 3, 4, 5), self.numbers or SMALL, SMALL if self.is_tame else hard_values(dtype)]
        value = self.rng.choice(self.rng.choice(pools))
        if Type((), dtype).kind in "iu":
            value = int(value) % 2**64 if math.isfinite(value) else 0
        return scalar(value, dtype)


def elementwise(op: str) -> Callable[[Dice, Type, int], Signature]:
    return lambda dice, y, count: ([Type(y.shape, dice.dtype()) if op in PREDICATES else y] * count, ())


def view(dice: Dice, y: Type, _: int) -> Signature:
    axes: list[Any] = dice.shuffled([axis for axis in range(len(y.shape)) if not dice.chance(0.4)])
    if dice.chance(0.1):
        axes.insert(dice.rng.randint(0, len(axes)), None)
    shape = tuple(1 if axis is None else y.shape[axis] for axis in axes)
    return [Type(shape, y.dtype)], (tuple(axes) if dice.chance(0.2) else view_axes(shape, axes), y.shape)


def transpose(dice: Dice, y: Type, _: int) -> Signature:
    return [Type(y.shape[::-1], y.dtype)], (view_axes(y.shape[::-1], range(len(y.shape))[::-1]), y.shape)


def reshape(dice: Dice, y: Type, _: int) -> Signature:
    shape = dice.shuffled(y.shape) if dice.chance(0.3) else list(y.shape)
    for _ in range(dice.rng.randint(1, 2)):
        k = dice.rng.randint(0, len(shape))
        whole = math.prod(shape[k : (stop := k + dice.rng.choice([1, 1, 0, 2]))])
        part = dice.rng.choice([n for n in range(2, whole) if whole % n == 0] or [1])
        shape[k:stop] = [whole] if stop - k != 1 else [part, whole // part]
    return [Type(tuple(shape), y.dtype)], (y.shape,)


def sliced(dice: Dice, y: Type, _: int) -> Signature:
    shape, ranges = [], []
    for n in y.shape:
        start, step, after = (dice.rng.choice(k) for k in ([0, 0, 1, 2], [1, 1, 1, 2, 3], [0, 0, 1, n]))
        stop = start + max((n - 1) * step + 1, 0)
        shape.append(stop + after)
        ranges.append((start, stop + dice.rng.randint(0, min(after, step - 1)) * bool(n), step))
    return [Type(tuple(shape), y.dtype)], (tuple(ranges),)


def pad(dice: Dice, y: Type, _: int) -> Signature:
    margins = tuple((low := dice.rng.randint(0, n // 2), dice.rng.randint(0, (n - low + 1) // 2)) for n in y.shape)
    return [Type(tuple(n - sum(m) for n, m in zip(y.shape, margins)), y.dtype), Type((), y.dtype)], (margins,)


def concatenate(dice: Dice, y: Type, count: int) -> Signature:
    shape, axis = y.shape or (1,), dice.rng.randrange(len(y.shape) or 1)
    cuts = [0, *sorted(dice.rng.randint(0, shape[axis]) for _ in range(count - 1)), shape[axis]]
    return [Type((*shape[:axis], b - a, *shape[axis + 1 :]), y.dtype) for a, b in pairwise(cuts)], (axis,)


def reduction(dice: Dice, y: Type, _: int, count: int | None = None) -> Signature:
    count = count or dice.rng.choice([1, 1, 2])
    axes = sorted(dice.rng.sample(range(len(y.shape) + count), count))
    shape = list(y.shape)
    for axis in axes:
        shape.insert(axis, dice.length())
    return [Type(tuple(shape), y.dtype)], (tuple(axes),)


def position(dice: Dice, y: Type, count: int) -> Signature:
    (x,), ((axis,),) = reduction(dice, y, count, 1)
    return [Type(x.shape, dice.dtype())], (axis, y.dtype)


def sort(dice: Dice, y: Type, _: int) -> Signature:
    shape, axis = list(y.shape or (1,)), dice.rng.randrange(len(y.shape) or 1)
    start, after = (dice.rng.choice([0, 0, 1, 8 * shape[axis] + 8]) for _ in range(2))
    stop = start + shape[axis]
    shape[axis] = stop + after
    return [Type(tuple(shape), y.dtype)], (axis, start, stop)


def argsort(dice: Dice, y: Type, count: int) -> Signature:
    (x,), run = sort(dice, y, count)
    return [Type(x.shape, dice.dtype())], (*run, y.dtype)


def labelled(spec: Spec, dice: Dice, y: Type) -> list[Type]:
    sizes = dict(zip(spec.output, y.shape)) | {label: dice.length() for label in spec.summed}
    return [Type(tuple(sizes[label] for label in labels), y.dtype) for labels in spec.inputs]


def einsum(dice: Dice, y: Type, count: int) -> Signature:
    output, inputs = LETTERS[: len(y.shape)], [""] * count
    for label in LETTERS[: len(output) + dice.rng.choice([1, 1, 0, 0, 2, max(count - 1, 1)])]:
        holders = dice.rng.choice([1, 1, 1, 2] if label in output else [2, 2, 2, 1, 3])
        for k in dice.rng.sample(range(count), min(holders, count)):
            inputs[k] += label * (2 if dice.chance(0.2 if count == 1 else 0.04) else 1)
    precision = dice.rng.choice(["", "", "highest"])
    spec = Spec(tuple("".join(dice.shuffled(labels)) for labels in inputs), output, precision)
    return labelled(spec, dice, y), (spec.canonical(),)


def matmul(dice: Dice, y: Type, _: int) -> Signature:
    rank = len(y.shape)
    of_matrices = [(rank, rank), (rank, 2), (2, rank)] if rank > 1 else []
    spec = matmul_spec(*dice.rng.choice([*of_matrices, (rank + 1, 1), (1, rank + 1)]))
    assert spec
    return labelled(spec, dice, y), (spec.canonical(),)


def gather(dice: Dice, y: Type, count: int) -> Signature:
    output, inputs = LETTERS[: len(y.shape)], ["".join(map(str, range(count - 1))), *[""] * (count - 1)]
    for label in output:
        for k in dice.rng.sample(range(count), min(dice.rng.choice([1, 1, 1, 2]), count)):
            inputs[k] += label
    spec = Spec(tuple("".join(dice.shuffled(labels)) for labels in inputs), output)
    (x, *indices), dtype = labelled(spec, dice, y), dice.index_dtype()
    return [x, *(Type(i.shape, dtype) for i in indices)], (spec.canonical(),)


def scatter_add(dice: Dice, y: Type, count: int) -> Signature:
    rank, indexed = len(y.shape), min(max(count - 2, 0), len(y.shape))
    own = "".join(dice.shuffled([*map(str, range(indexed)), *LETTERS[: rank - indexed]]))
    letters = LETTERS[: rank - indexed + dice.rng.choice([1, 1, 0, 2])]
    sizes = {label: dice.length() for label in letters} | dict(zip(own, y.shape))
    indices = ["".join(a for a in letters if a not in own or dice.chance(0.3)) for _ in range(indexed)]
    spec, dtype = Spec((own, *indices), "".join(dice.shuffled(letters))), dice.index_dtype()
    shape = lambda labels: tuple(sizes[label] for label in labels)
    return [y, Type(shape(spec.output), y.dtype), *(Type(shape(i), dtype) for i in indices)], (spec.canonical(),)


def solve(dice: Dice, y: Type, _: int) -> Signature:
    return [Type(y.shape[:-1] + y.shape[-2:-1], y.dtype), y], tuple(dice.chance(0.5) for _ in range(3))


# By op, or by the form of a pattern. Each takes the dice, the result's type and the number of operands.
SIGNATURES: dict[str, Callable[[Dice, Type, int], Signature]] = {
    **{name: elementwise(name) for name, op in OPS.items() if "elementwise" in op.tags},
    **{name: reduction for name, op in OPS.items() if "reduction" in op.tags},
    **{name: position for name, op in OPS.items() if "position" in op.tags},
    **{f.__name__: f for f in (view, transpose, reshape, pad, concatenate, einsum, matmul, gather, scatter_add)},
    "scatter_set": scatter_add,
    "sort": sort,
    "argsort": argsort,
    "slice": sliced,
    "triangular_solve": solve,
    "select": lambda _, y, count: ([Type(y.shape, "bool"), y, y], ()),
    "convert": lambda dice, y, _: ([Type(y.shape, dice.dtype())], (y.dtype,)),
    "integer_pow": lambda dice, y, _: ([y], (dice.rng.choice([2, 3, 4, 5, 0, -1, -2]),)),
    "full": lambda dice, y, _: ([], (dice.constant(y.dtype), y.shape, y.dtype)),
    "constant": lambda dice, y, _: ([], (Data(Recipe("small", (), dice.rng.randrange(100)).arrays([y])[0]),)),
    "iota": lambda _, y, count: ([], (y.size, y.dtype)),
    "one_hot": lambda dice, y, _: ([Type(y.shape[:-1], dice.index_dtype())], y.shape[-1:]),
    "move": lambda _, y, count: ([y], ("registers",)),
}
# The numbers of operands to draw, for ops that take any
COUNTS: dict[str, tuple[int, ...]] = {"einsum": (2, 2, 2, 1, 1, 3, 3, 4), "gather": (2, 2, 3), "concatenate": (2, 2, 3)}
COUNTS |= dict.fromkeys(("scatter_add", "scatter_set"), (3, 3, 4))
