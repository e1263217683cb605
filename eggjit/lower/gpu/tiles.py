"""Tiles in a warpgroup's registers, and what Pallas lacks for them: loads and stores at any stride, edge or index.

Each addition has two forms: instructions for the device, and plain array code for the interpreter.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from eggjit.lower.gpu.tiling import THREADS, WARP, Tiling

ROWS, COLUMNS = 0, 1
Shape = dict[int, int]  # the extent of each dimension that a tile has


class Tile(NamedTuple):
    array: Any
    dims: tuple[int, ...] = ()

    @property
    def shape(self) -> Shape:
        return dict(zip(self.dims, self.array.shape))


class Span(NamedTuple):
    """`width` positions of an axis, along one dimension of a tile. If ragged, they may pass the axis's `size`."""

    start: Any
    dim: int
    width: int
    size: int
    is_ragged: bool


Place = int | Tile | Span


def joined(*parts: Place) -> Shape:
    shape: Shape = {}
    for part in parts:
        shape |= {part.dim: part.width} if isinstance(part, Span) else part.shape if isinstance(part, Tile) else {}
    return dict(sorted(shape.items()))


@cache
def base_layout(lanes: int, length: int, is_down: bool) -> Any:
    """Threads in a grid that is `lanes` wide. Each holds vectors, which lie along the columns or down the rows."""
    down = THREADS // lanes
    if is_down:
        tall = min(down, WARP)
        tiles, dims = ((down * length, lanes), (tall * length, WARP // tall), (length, 1)), ((-6, -5), (-3, -4), -2)
    else:
        wide = min(lanes, WARP)
        tiles, dims = ((down, lanes * length), (WARP // wide, wide * length), (1, length)), ((-6, -5), (-4, -3), -1)
    own = mgpu.TiledLayout(plgpu.Tiling(tiles), *dims, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(own.tiling, own.warp_dims, own.lane_dims, own.vector_dim)


class Tiles:
    def __init__(self, tiling: Tiling, is_interpreted: bool):
        self.is_interpreted = is_interpreted
        self.base = plgpu.Layout.WGMMA if tiling.stages else base_layout(tiling.lanes, tiling.vector, bool(tiling.down))

    def layout(self, dims: Sequence[int]) -> Any:
        return self.base if len(dims) == 2 else self.base.reduce(1 - dims[0]) if dims else plgpu.Layout.WG_SPLAT(())

    def spread(self, tile: Tile, shape: Shape) -> Any:
        dims = tuple(shape)
        if tile.dims == dims:
            return tile.array
        array = lax.broadcast_in_dim(tile.array, tuple(shape.values()), [dims.index(dim) for dim in tile.dims])
        return plgpu.layout_cast(array, self.layout(dims))

    def map(self, function: Callable[..., Any], *tiles: Tile) -> Tile:
        shape = joined(*tiles)
        array = function(*(self.spread(tile, shape) for tile in tiles))
        if self.is_interpreted and array.dtype == jnp.bfloat16:  # or XLA would keep more bits than the device
            array = lax.reduce_precision(array, 8, 7)
        return Tile(array, tuple(shape))

    def inline(self, build: Callable[..., Any], args: Sequence[Any], shape: Shape, dtype: Any) -> Tile:
        """Runs `build(layout, *args)` while lowering. It takes tiles and references, and returns registers."""
        layout, extents = self.layout(tuple(shape)), tuple(shape.values())
        effects: dict[str, Any] = {"write": not dtype} if hasattr(plgpu.RefType, "write") else {}  # from JAX 0.12
        types = tuple(self.layout(arg.dims) if isinstance(arg, Tile) else plgpu.RefType(**effects) for arg in args)

        @plgpu.inline_mgpu(arg_types=types, return_type=dtype and plgpu.ShapeDtypeStruct(extents, dtype, layout))
        def run(_: Any, *lowered: Any) -> Any:
            own = layout.to_mgpu()
            registers = build(own, *lowered)
            if dtype:
                array = np.empty(own.registers_shape(extents), object)
                array.flat[:] = registers
                return mgpu.FragmentedArray(_registers=array, _layout=own, _is_signed=utils.is_signed(dtype))

        return Tile(run(*(arg.array if isinstance(arg, Tile) else arg for arg in args)), tuple(shape))

    def instruction(
        self, build: Callable[..., Any], meaning: Callable[..., Any], *tiles: Tile, dtype: Any = None
    ) -> Tile:
        """`build` makes one register of the result from one of each operand."""
        if self.is_interpreted:
            return self.map(meaning, *tiles)
        shape = joined(*tiles)
        operands = [Tile(self.spread(tile, shape), tuple(shape)) for tile in tiles]
        each = lambda _, *arrays: [build(*registers) for registers in zip(*(x.registers.flat for x in arrays))]
        return self.inline(each, operands, shape, jnp.dtype(dtype or tiles[0].array.dtype))

    def positions(self, place: Place) -> Tile:
        if not isinstance(place, Span):
            return place if isinstance(place, Tile) else Tile(jnp.int32(place))
        if self.is_interpreted:
            return Tile(place.start + lax.iota(jnp.int32, place.width), (place.dim,))

        def build(layout: Any, start: Any) -> list[Any]:
            thread, registers = coordinates(layout, (place.width,))
            first = arith.addi(start.registers.item(), thread[0])
            return [packed([plus(first, offset) for (offset,) in register]) for register in registers]

        return self.inline(build, [Tile(jnp.int32(place.start))], joined(place), jnp.dtype(jnp.int32))

    def load(self, ref: Any, index: Sequence[Place]) -> Tile:
        """Positions past a ragged edge repeat elements before it."""
        shape = joined(*index)
        if self.is_interpreted:
            at = [jnp.minimum(self.spread(self.positions(p), shape), n - 1) for p, n in zip(index, ref.shape)]
            return Tile(ref[...][tuple(at)], tuple(shape))
        dtype = jnp.dtype(ref.dtype)

        def build(layout: Any, memory: Any, *starts: Any) -> list[Any]:
            element, registers = stored_type(dtype), []
            for pieces in accesses(layout, shape, memory, dtype, index, starts):
                read = lambda kind, piece: llvm.load(kind, piece.pointer, alignment=piece.alignment, invariant=True)
                if pieces[0].count > 1:
                    register = read(ir.VectorType.get([pieces[0].count], element), pieces[0])
                else:
                    register = packed([read(element, piece) for piece in pieces]) if shape else read(element, pieces[0])
                registers.append(
                    arith.trunci(like(register, ir.IntegerType.get_signless(1)), register)
                    if dtype == np.bool_
                    else register
                )
            return registers

        return self.inline(build, [ref, *self.starts(index, shape)], shape, dtype)

    def store(self, ref: Any, index: Sequence[Place], tile: Tile) -> None:
        """Positions past a ragged edge are left out. The interpreter wants room for them in `ref`."""
        shape = joined(*index)
        array = self.spread(tile, shape)
        if self.is_interpreted:
            at = tuple(pl.ds(p.start, p.width) if isinstance(p, Span) else self.positions(p).array for p in index)
            ref[at] = array.T if [p.dim for p in index if isinstance(p, Span)] == [COLUMNS, ROWS] else array
            return
        dtype = jnp.dtype(ref.dtype)

        def build(layout: Any, memory: Any, values: Any, *starts: Any) -> None:
            for pieces, register in zip(accesses(layout, shape, memory, dtype, index, starts), values.registers.flat):
                register = arith.extui(like(register, stored_type(dtype)), register) if dtype == np.bool_ else register
                for piece, part in zip(pieces, [register] if pieces[0].count > 1 else elements(register)):
                    with contextlib.nullcontext() if piece.is_inside is None else utils.when(piece.is_inside):
                        llvm.store(part, piece.pointer, alignment=piece.alignment)

        self.inline(build, [ref, Tile(array, tuple(shape)), *self.starts(index, shape)], shape, None)

    def starts(self, index: Sequence[Place], shape: Shape) -> list[Tile]:
        spread = lambda tile: Tile(self.spread(tile, shape), tuple(shape)) if tile.dims else tile
        return [Tile(jnp.int32(p.start)) if isinstance(p, Span) else spread(p) for p in index if not isinstance(p, int)]


class Access(NamedTuple):
    pointer: Any
    alignment: int
    count: int  # type: ignore[assignment]
    is_inside: Any


def accesses(
    layout: Any, shape: Shape, memory: Any, dtype: Any, index: Sequence[Place], starts: Sequence[Any]
) -> Iterator[list[Access]]:
    """For each register, one access or one for each element. Constant offsets are kept apart, to become immediates."""
    i64, dims = ir.IntegerType.get_signless(64), list(shape)
    strides = [stride * dtype.itemsize for stride in utils.get_contiguous_strides(memory.type.shape)]
    fixed = sum(p * stride for p, stride in zip(index, strides) if isinstance(p, int))
    moving = [(p, stride) for p, stride in zip(index, strides) if not isinstance(p, int)]
    base = llvm.addrspacecast(llvm.PointerType.get(1), utils.memref_ptr(memory))
    thread, registers = coordinates(layout, tuple(shape.values()))
    length = len(registers[0])
    along = next((dims[k] for k in range(len(dims)) if registers[0][-1][k]), None)
    is_along = lambda p: (isinstance(p, Span) and p.dim == along) or (isinstance(p, Tile) and bool(p.dims))
    runs = [(p, stride) for p, stride in moving if is_along(p)]
    is_vector = len(runs) == 1 and isinstance(runs[0][0], Span) and runs[0][1] == dtype.itemsize
    count = length if is_vector and runs[0][0].size % length == 0 else 1  # type: ignore[union-attr]
    advance = lambda pointer, by: utils.getelementptr(pointer, [by], ir.IntegerType.get_signless(8))

    @cache
    def varying(key: tuple[Any, ...]) -> tuple[Any, Any]:
        """The pointer after the first few places, and whether they are all in range."""
        if not key:
            return base, None
        (pointer, is_inside), (place, stride), start = varying(key[:-1]), moving[len(key) - 1], starts[len(key) - 1]
        if isinstance(place, Tile):
            at = elements(start.registers.flat[key[-1][0]])[key[-1][1]]
        else:
            at = arith.addi(start.registers.item(), thread[dims.index(place.dim)])
            if key[-1] is not None:
                at, last = plus(at, key[-1]), utils.c(place.size - (count if place.dim == along else 1), at.type)
                fits = arith.cmpi(arith.CmpIPredicate.sle, at, last)
                at, is_inside = arith.minsi(at, last), fits if is_inside is None else arith.andi(is_inside, fits)
        return advance(pointer, arith.muli(arith.extui(i64, at), utils.c(stride, i64))), is_inside

    def access(register: int, element: int) -> Access:
        key: list[Any] = []
        offset, alignment = fixed, 16
        for place, stride in moving:
            if isinstance(place, Tile):
                key.append((register, element) if place.dims else (0, 0))
                alignment = math.gcd(alignment, stride)
                continue
            at, unit = (
                registers[register][element][dims.index(place.dim)],
                layout.base_tile_shape[dims.index(place.dim)],
            )
            is_safe = isinstance(place.start, int) and place.start + at // unit * unit + unit <= place.size
            key.append(at if place.is_ragged and not is_safe else None)
            offset += at * stride if key[-1] is None else 0
            step = 1 if place.dim != along else length if key[-1] is None else count
            alignment = math.gcd(alignment, step * stride)
        pointer, is_inside = varying(tuple(key))
        return Access(advance(pointer, utils.c(offset, i64)), math.gcd(alignment, offset), count, is_inside)

    for register in range(len(registers)):
        yield [access(register, element) for element in range(0, length, count)]


def coordinates(layout: Any, shape: tuple[int, ...]) -> tuple[list[Any], list[list[tuple[int, ...]]]]:
    """Where this thread's part of a tile starts, and how far from there each element of each register lies."""
    if not shape:
        return [], [[()]]
    i32 = ir.IntegerType.get_signless(32)
    steps = np.array([layout.tiling.tile_strides(tuple(unit.tolist())) for unit in np.eye(len(shape), dtype=int)])
    own = list(map(arith.addi, layout.warp_indices(), layout.lane_indices()))
    thread = [utils.dyn_dot(own, [utils.c(int(step), i32) for step in row[-len(own) :]]) for row in steps]
    return thread, [
        [tuple((steps @ register + k * steps[:, layout.vector_dim]).tolist()) for k in range(layout.vector_length)]
        for register in np.ndindex(layout.registers_shape(shape))
    ]


def stored_type(dtype: Any) -> Any:
    return utils.dtype_to_ir_type(jnp.int8 if dtype == np.bool_ else dtype)


def like(register: Any, element: Any) -> Any:
    return ir.VectorType.get(register.type.shape, element) if isinstance(register.type, ir.VectorType) else element


def plus(x: Any, number: int) -> Any:
    return arith.addi(x, utils.c(number, x.type))


def packed(scalars: Sequence[Any]) -> Any:
    return vector.from_elements(ir.VectorType.get([len(scalars)], scalars[0].type), scalars)


def elements(register: Any) -> list[Any]:
    if not isinstance(register.type, ir.VectorType):
        return [register]
    return [vector.extract(register, [], [k]) for k in range(register.type.shape[0])]
