"""Contractions on the tensor cores, and the TMA pipelines that feed them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from eggjit.ir import DTYPES, OPS
from eggjit.ir.layout import view
from eggjit.lower.gpu.feeds import Feed, Slot
from eggjit.lower.gpu.tiles import COLUMNS, ROWS, Tile, Tiles
from eggjit.lower.kernel import Axis, Buffer, Value, cone


def allocation(slot: Slot, everything: Sequence[Slot]) -> Any:
    """Both factors of a contraction need one swizzle, so a launch has one for each type."""
    dtype = DTYPES[slot.dtype]
    is_wide = all(n * dtype.itemsize % 128 == 0 for s in everything if s.dtype == slot.dtype for n in s.shape[1:])
    swizzle = 128 if is_wide else 64
    transforms = plgpu.TilingTransform((8, swizzle // dtype.itemsize)), plgpu.SwizzleTransform(swizzle)
    return plgpu.SMEM(slot.shape, dtype, transforms=transforms)


def feed_array(feed: Feed, arrays: Mapping[Buffer, Any], tile: Sequence[int]) -> Any:
    """Computed by XLA, and padded with zeros to whole tiles."""
    shape = tuple(axis.size for axis in feed.axes)
    along = lambda axis: lax.broadcasted_iota(jnp.int32, shape, feed.axes.index(axis))
    done: dict[Value, Any] = {}
    for value in cone([feed.value]):
        args = [done[arg] for arg in value.args]
        if value.op == "load":
            buffer, index = value.attrs
            own = [p for p in index if isinstance(p, Axis)]
            if args or len(set(own)) < len(own):
                done[value] = arrays[buffer][tuple(along(p) if p in own else done.get(p, p) for p in index)]
            else:
                part = arrays[buffer][tuple(slice(None) if p in own else p for p in index)]
                done[value] = view(jnp, part, tuple(map(feed.axes.index, own)), shape)
        elif value.op in ("constant", "index"):
            (what,) = value.attrs
            done[value] = along(what) if value.op == "index" else jnp.full(shape, what, DTYPES[value.dtype])
        else:
            done[value] = args[0] * args[1] + args[2] if value.op == "fma" else OPS[value.op].lower(args, *value.attrs)
    array = lax.reduce_precision(done[feed.value], 8, 10) if feed.is_rounded else done[feed.value]
    margins = [(0, 0)] * (len(shape) - 2) + [(0, -size % width) for size, width in zip(shape[-2:], tile)]
    return jnp.pad(array, margins) if any(map(any, margins)) else array


class Ring:
    """A few tiles of each feed in flight. The first warpgroup refills a slot once all have finished with it."""

    def __init__(
        self,
        tiles: Mapping[Feed, Any],
        sources: Mapping[Feed, Any],
        full: Any,
        free: Any,
        is_first: Any,
        is_shared: bool,
    ):
        self.tiles, self.sources, self.full, self.free, self.is_first = tiles, sources, full, free, is_first
        self.size = next(iter(tiles.values())).shape[0]
        # Refilling a trip late lets warpgroups drift apart, so that one's contraction overlaps another's maps.
        self.lag = int(is_shared and self.size > 2)

    @contextlib.contextmanager
    def trip(self, count: Any, total: Any, starts: Callable[[Any], Mapping[Axis, Any]]) -> Iterator[dict[Feed, Any]]:
        """The tiles of trip `count` of `total`. `starts` gives, for any trip, where each axis's tile starts."""
        slot = lax.rem(jnp.int32(count), jnp.int32(self.size))
        plgpu.barrier_wait(self.full.at[slot])
        yield {feed: tile.at[slot] for feed, tile in self.tiles.items()}
        plgpu.barrier_arrive(self.free.at[slot])

        @pl.when(self.is_first & (count >= self.lag))
        def _() -> None:
            done = lax.rem(jnp.int32(count - self.lag), jnp.int32(self.size))
            plgpu.barrier_wait(self.free.at[done])
            self.request(count - self.lag + self.size, done, total, starts)

        if self.lag:
            pl.when(self.is_first & (count == total - 1))(lambda: plgpu.barrier_wait(self.free.at[slot]))

    def fill(self, total: Any, starts: Callable[[Any], Mapping[Axis, Any]]) -> None:
        @pl.when(self.is_first)
        def _() -> None:
            for slot in range(self.size):
                self.request(slot, slot, total, starts)

    def request(self, count: Any, slot: Any, total: Any, starts: Callable[[Any], Mapping[Axis, Any]]) -> None:
        @pl.when(count < total)
        def _() -> None:
            at = starts(count)
            for feed, tile in self.tiles.items():
                window = (pl.ds(at[axis], width) for axis, width in zip(feed.axes[-2:], tile.shape[1:]))
                source = self.sources[feed].at[(*(at[axis] for axis in feed.axes[:-2]), *window)]
                plgpu.copy_gmem_to_smem(source, tile.at[slot], self.full.at[slot])


def multiply(tiles: Tiles, a: Any, b: Any, total: Tile | None = None) -> Tile:
    """`total + a @ b`. `b` is in shared memory, and `a` there or in registers."""

    def fresh(accumulator: Any) -> Any:
        plgpu.wgmma(accumulator, a, b)
        return accumulator[...]

    if tiles.is_interpreted:  # its own `wgmma` takes no registers, and would not see a race
        product = jnp.dot(a[...], b[...], preferred_element_type=jnp.float32)
        plgpu.commit_smem()  # the tensor cores read as TMA writes, so the device needs no such fence
        return Tile(product + total.array if total else product, (ROWS, COLUMNS))
    if total:
        return Tile(pl.run_state(lambda own: plgpu.wgmma(own, a, b))(plgpu.ACC.init(total.array)), total.dims)
    return Tile(pl.run_scoped(fresh, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32)), (ROWS, COLUMNS))
