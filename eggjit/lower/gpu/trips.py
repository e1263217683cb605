"""Which trips of a loop a block makes, and on which of them it needs no masks."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from eggjit.lower.gpu.loops import Loop
from eggjit.lower.gpu.tiling import ceil_div
from eggjit.lower.kernel import Buffer, Kernel, Stage, Store, Value
from eggjit.lower.masks import Band, comparisons, decided


class Stretch(NamedTuple):
    """Trips that share code. The comparisons in `answers` come out the same all through them."""

    start: Any
    stop: Any
    is_edge: bool
    answers: Mapping[Value, bool] = {}


def clipped(x: Any, low: Any, high: Any) -> Any:
    if all(isinstance(n, int) for n in (x, low, high)):
        return min(max(x, low), high)
    return lax.min(lax.max(jnp.int32(x), jnp.int32(low)), jnp.int32(high))


def plain_stretches(start: Any, stop: Any, size: int, width: int) -> list[Stretch]:
    if not size % width:
        return [Stretch(start, stop, False)]
    middle = clipped(size // width, start, stop)
    return [Stretch(start, middle, False), Stretch(middle, stop, True)]


def banded_stretches(loop: Loop, band: Band, width: int, block: tuple[Any, int], own: tuple[Any, int]) -> list[Stretch]:
    """`block` and `own` give the first row and the number of rows, for the block and for this warpgroup."""
    size, far = loop.axis.size, loop.axis.size + band.row.size
    trips = ceil_div(size, width)
    tile_of = lambda row, distance: lax.div(lax.max(row + clipped(distance, -far, far), 0), width)
    low, high = -far if band.low is None else band.low, far if band.high is None else band.high
    start = 0 if band.low is None else clipped(tile_of(block[0], low), 0, trips - 1)
    stop = trips if band.high is None else clipped(tile_of(block[0] + block[1] - 1, high) + 1, start + 1, trips)

    values = tuple(Store(NOWHERE, (), step) for step in loop.steps if isinstance(step, Value))
    as_kernel = Kernel((band.row,), (), (), (), (Stage((), frozenset(), values),))
    tests = comparisons(as_kernel).get((loop.axis, band.row), {})
    edges = sorted({-far, far, *(clipped(edge, -far, far) for _, edge in tests.values())})
    left, right = max(itertools.pairwise(edges), key=lambda gap: min(gap[1], high) - max(gap[0], low))
    first = start if left == -far else clipped(tile_of(own[0] + own[1] - 1 + width, left), start, stop)
    last = stop if right == far else tile_of(own[0], right)
    last = clipped(clipped(last, 0, size // width), first, stop)
    answers = {test: decided(test, *tests[test], left + 1) for test in tests}
    before = [] if left == -far else [Stretch(start, first, True)]
    after = [] if right == far and not size % width else [Stretch(last, stop, True)]
    return [*before, Stretch(first, last, False, answers), *after]


NOWHERE: Buffer = Buffer("", None)  # type: ignore[arg-type]
