"""Ops that make arrays or rearrange them, and compute nothing."""

import base64
import hashlib
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from eggjit.ir.op import Nest, define, is_count, is_dtype, is_shape, is_text, require, tuple_with
from eggjit.ir.types import DTYPES, KINDS, Shape, Type, scalar, type_of

Axes = tuple[int | None, ...]
PIN = "eggjit.pin:"  # in a jaxpr, a pin is a `checkpoint_name` that starts with this


class Data:
    """An array inside a program. It compares by content."""

    def __init__(self, array: Any):
        self.array = np.array(array, order="C")
        self.array.flags.writeable = False

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(str(type_of(self.array)).encode() + self.array.tobytes()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Data) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        kind = type_of(self.array)
        if self.array.size <= 64 and kind.kind != "c" and not np.isnan(self.array).any():
            return f"data({kind}, {[scalar(x, kind.dtype) for x in self.array.ravel()]})"
        return f"data({kind}, {base64.b64encode(self.array.tobytes()).decode()!r})"


def infer_full(_: Sequence[Type], value: Any, shape: Shape, dtype: str) -> Type:
    fits = repr(scalar(value, dtype)) == repr(value) if isinstance(value, complex) == (KINDS[dtype] == "c") else False
    require(fits, f"{value!r} is not a value of {dtype}")
    return Type(shape, dtype)


def infer_view(types: Sequence[Type], axes: Axes, shape: Shape) -> Type:
    kept = [axis for axis in axes if axis is not None]
    fits = len(axes) == len(types[0].shape) and len(set(kept)) == len(kept) and all(a < len(shape) for a in kept)
    fits = fits and types[0].shape == tuple(1 if axis is None else shape[axis] for axis in axes)
    require(fits, f"the axes {axes} do not place {types[0]} in the shape {shape}")
    return Type(shape, types[0].dtype)


def view(xp: Any, x: Any, axes: Axes, shape: Shape) -> Any:
    """Axis k of `x` becomes axis `axes[k]`, or is dropped. The result repeats along its other axes."""
    kept = [axis for axis in axes if axis is not None]
    x = x.reshape([shape[axis] for axis in kept]).transpose(np.argsort(kept).tolist())
    if xp is jnp:
        return lax.broadcast_in_dim(x, shape, sorted(kept))
    return np.broadcast_to(x.reshape([size if axis in kept else 1 for axis, size in enumerate(shape)]), shape)


def view_axes(source: Shape, axes: Sequence[int | None]) -> Axes:
    """The one spelling of a view's axes: those of size 1 are dropped."""
    return tuple(None if size == 1 or axis is None else int(axis) for size, axis in zip(source, axes))


def view_is_identity(types: Sequence[Type], axes: Axes, shape: Shape) -> bool:
    return types[0].shape == shape and view_axes(shape, axes) == view_axes(shape, range(len(shape)))


def infer_reshape(types: Sequence[Type], shape: Shape) -> Type:
    require(math.prod(shape) == types[0].size, f"{types[0]} cannot take the shape {shape}")
    return Type(shape, types[0].dtype)


def infer_slice(types: Sequence[Type], ranges: tuple[Shape, ...]) -> Type:
    shape = types[0].shape
    fits = len(ranges) == len(shape) and all(a <= b <= n and step for (a, b, step), n in zip(ranges, shape))
    require(fits, f"the ranges {ranges} do not lie in {types[0]}")
    return Type(tuple(len(range(*r)) for r in ranges), types[0].dtype)


def infer_pad(types: Sequence[Type], margins: tuple[Shape, ...]) -> Type:
    x, value = types
    require(value == Type((), x.dtype) and len(margins) == len(x.shape), "`pad` needs a scalar, and a margin an axis")
    return Type(tuple(low + size + high for size, (low, high) in zip(x.shape, margins)), x.dtype)


def pad(xs: Sequence[np.ndarray], margins: tuple[Shape, ...]) -> np.ndarray:
    result = np.full(infer_pad([type_of(x) for x in xs], margins).shape, xs[1])
    result[tuple(slice(low, low + size) for size, (low, _) in zip(xs[0].shape, margins))] = xs[0]
    return result


def infer_concatenate(types: Sequence[Type], axis: int) -> Type:
    require(types and all(axis < len(t.shape) for t in types), f"`concatenate` needs operands with an axis {axis}")
    resized = lambda t, size: Type((*t.shape[:axis], size, *t.shape[axis + 1 :]), t.dtype)
    require(len({resized(t, 0) for t in types}) == 1, "`concatenate` needs operands that differ in one axis only")
    return resized(types[0], sum(t.shape[axis] for t in types))


def nest_of_parts(parts: Sequence[Type], result: Type) -> Nest | None:
    """Only if each part is one element long on the axes where it is shorter than the result."""
    reads = [[axis if size == result.shape[axis] else None for axis, size in enumerate(t.shape)] for t in parts]
    is_stack = all(loop is not None or size == 1 for t, own in zip(parts, reads) for loop, size in zip(own, t.shape))
    return Nest(result.shape, len(result.shape), tuple(map(tuple, reads))) if is_stack else None


def infer_iota(_: Sequence[Type], size: int, dtype: str) -> Type:
    require(KINDS[dtype] in "iu" and size - 1 <= np.iinfo(DTYPES[dtype]).max, f"{dtype} cannot count to {size}")
    return Type((size,), dtype)


def is_number(value: Any) -> bool:
    return type(value) in (bool, float, complex) or (type(value) is int and -(2**63) <= value < 2**64)


def rows_of(length: int) -> Any:
    return tuple_with(lambda row: is_shape(row) and len(row) == length)


# fmt: off
define(
    "full", 0, {"value": is_number, "shape": is_shape, "dtype": is_dtype}, infer_full,
    lambda _, value, shape, dtype: np.full(shape, value, DTYPES[dtype]),
    lambda _, value, shape, dtype: lax.full(shape, np.array(value, DTYPES[dtype]), DTYPES[dtype]),
    nest=lambda _, value, shape, dtype: Nest(shape, len(shape), ()), tags="free",
)
define(
    "iota", 0, {"size": is_count, "dtype": is_dtype}, infer_iota,
    lambda _, size, dtype: np.arange(size).astype(DTYPES[dtype]),
    lambda _, size, dtype: lax.iota(DTYPES[dtype], size),
    nest=lambda _, size, dtype: Nest((size,), 1, ()), tags="free",
)
define(
    "constant", 0, {"data": lambda value: isinstance(value, Data)}, lambda _, data: type_of(data.array),
    lambda _, data: data.array, lambda _, data: jnp.asarray(data.array), tags="free",
)
define(
    "view", 1, {"axes": tuple_with(lambda axis: axis is None or is_count(axis)), "shape": is_shape}, infer_view,
    lambda xs, *attrs: view(np, xs[0], *attrs), lambda xs, *attrs: view(jnp, xs[0], *attrs),
    nest=lambda _, axes, shape: Nest(shape, len(shape), (axes,)), is_identity=view_is_identity, tags="free",
)
define(
    "reshape", 1, {"shape": is_shape}, infer_reshape,
    lambda xs, shape: xs[0].reshape(shape), lambda xs, shape: lax.reshape(xs[0], shape),
    is_identity=lambda types, shape: types[0].shape == shape, tags="free",
)
define(
    "slice", 1, {"ranges": rows_of(3)}, infer_slice,
    lambda xs, ranges: xs[0][tuple(slice(*r) for r in ranges)],
    lambda xs, ranges: lax.slice(xs[0], *([r[k] for r in ranges] for k in range(3))),
    is_identity=lambda types, ranges: infer_slice(types, ranges) == types[0], tags="sparse",
)
define(
    "pad", 2, {"margins": rows_of(2)}, infer_pad, pad,
    lambda xs, margins: lax.pad(xs[0], xs[1], [(low, high, 0) for low, high in margins]),
    nest=lambda types, margins: nest_of_parts(types, infer_pad(types, margins)),
    is_identity=lambda _, margins: not any(map(any, margins)),
)
define(
    "concatenate", None, {"axis": is_count}, infer_concatenate, np.concatenate, lax.concatenate,
    nest=lambda types, axis: nest_of_parts(types, infer_concatenate(types, axis)),
    is_identity=lambda types, _: len(types) == 1,
)
# A `move`, inside a kernel, holds the value in this memory space, rounded as it stands. A `pin` is a user's demand.
for name in ("move", "pin"):
    define(
        name, 1, {"space": is_text}, lambda types, _: types[0], lambda xs, _: xs[0], lambda xs, _: xs[0],
        nest=lambda types, _: Nest(types[0].shape, len(types[0].shape), (tuple(range(len(types[0].shape))),)),
        tags="free structural",
    )
# fmt: on
