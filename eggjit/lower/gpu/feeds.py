"""Which tiles a launch keeps in shared memory for the tensor cores."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from eggjit.ir import DTYPES
from eggjit.lower.gpu.launches import Launch
from eggjit.lower.gpu.loops import Loop, Step, walk
from eggjit.lower.gpu.tiling import Tiling, ceil_div
from eggjit.lower.kernel import Axis, Value, cone


class Feed(NamedTuple):
    """The second factor of a `dot`, as an array whose last two axes are tiled. It is the input itself if that fits."""

    value: Value
    axes: tuple[Axis, ...]
    is_rounded: bool  # to TF32, which the tensor cores would do by truncation


class Slot(NamedTuple):
    """Room for tiles. Loops that run one after another use the same slots."""

    shape: tuple[int, ...]
    dtype: str
    key: object

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


def feed_of(dot: Value) -> Feed:
    b, k, n, is_looped = dot.attrs
    # Only 16-bit tiles can be read transposed.
    is_k_last = b.dtype == "f32" or any(x.op == "load" and x.attrs[1][-1:] == (k,) for x in cone([b]))
    order = [p for x in cone([b]) if x.op == "load" for p in x.attrs[1]] + sorted(b.axes, key=lambda axis: axis.name)
    batch = dict.fromkeys(axis for axis in order if axis in b.axes and axis not in (k, n))
    return Feed(b, (*batch, *((n, k) if is_k_last else (k, n))), b.dtype == "f32" and is_looped)


def feeds_in(steps: Sequence[Step]) -> list[Feed]:
    return list(dict.fromkeys(feed_of(step) for step in steps if isinstance(step, Value) and step.op == "dot"))


def rings(
    steps: Sequence[Step], launch: Launch, tiling: Tiling, trips: int = 1, depth: int = 0
) -> dict[int, dict[Feed, Slot]]:
    """For each list of steps that has dots, by its `id`, where their tiles arrive."""
    own, taken = {}, Counter[object]()
    for feed in feeds_in(steps):
        kind = (min(trips, tiling.stages), *(tiling.width(axis, launch) for axis in feed.axes[-2:])), feed.value.dtype
        own[feed] = Slot(*kind, (depth, taken[kind]))
        taken[kind] += 1
    found = {id(steps): own} if own else {}
    for loop in steps:
        if isinstance(loop, Loop):
            count = ceil_div(loop.axis.size, tiling.width(loop.axis, launch) if loop.is_tiled else 1)
            found |= rings(loop.steps, launch, tiling, count, depth + 1)
    return found


def staged(steps: Sequence[Step], launch: Launch, tiling: Tiling) -> dict[Value, Slot]:
    """A float32 first factor cannot stay in registers."""
    operands = [x for x in walk(steps) if isinstance(x, Value) and x.op == "operand" and x.dtype == "f32"]
    return {x: Slot((tiling.groups, tiling.rows, tiling.width(x.attrs[0], launch)), "f32", x) for x in operands}


def slots(steps: Sequence[Step], launch: Launch, tiling: Tiling) -> list[Slot]:
    arriving = (slot for ring in rings(steps, launch, tiling).values() for slot in ring.values())
    return list(dict.fromkeys((*arriving, *staged(steps, launch, tiling).values())))
