"""Sorts that give only a run of the sorted order, so that asking for the few least or greatest costs less."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from eggjit.ir.op import define, is_count, is_dtype, require
from eggjit.ir.types import DTYPES, KINDS, Type, extremes, type_of, widened

FEW = 8  # a run at one end is selected, without sorting, if the axis is this many times as long
COMPARISON, SELECTION = 400, 200  # as many flops as XLA could do in the time


def infer_sort(types: Sequence[Type], axis: int, start: int, stop: int) -> Type:
    shape, dtype = types[0].shape, types[0].dtype
    require(types[0].kind == "f" and axis < len(shape), "a sort needs an axis with floats on it")
    require(start < stop <= shape[axis], f"an axis of {shape[axis]} has no ranks from {start} to {stop}")
    return Type((*shape[:axis], stop - start, *shape[axis + 1 :]), dtype)


def infer_argsort(types: Sequence[Type], axis: int, start: int, stop: int, dtype: str) -> Type:
    shape = infer_sort(types, axis, start, stop).shape
    require(KINDS[dtype] in "iu" and types[0].shape[axis] <= extremes(dtype)[1], f"{dtype} cannot hold the position")
    return Type(shape, dtype)


def argsort(xs: Sequence[np.ndarray], axis: int, start: int, stop: int, dtype: str = "i64") -> np.ndarray:
    """Stable. The two zeros are equal, and NaN comes last."""
    return np.argsort(widened(xs[0]), axis, kind="stable").take(range(start, stop), axis).astype(DTYPES[dtype])


def selects(kind: Type, axis: int, start: int, stop: int) -> bool:
    """XLA's `top_k` is quick in float32 alone."""
    return kind.dtype != "f64" and kind.size > 0 and FEW * min(stop, kind.shape[axis] - start) <= kind.shape[axis]


def lower_argsort(xs: Sequence[Any], axis: int, start: int, stop: int, dtype: str = "i32") -> Any:
    x, size = xs[0], xs[0].shape[axis]
    if not selects(type_of(x), axis, start, stop):
        order = lax.sort_key_val(x, lax.broadcasted_iota(DTYPES[dtype], x.shape, axis), axis)[1]
        return lax.slice_in_dim(order, start, stop, axis=axis)
    x = jnp.moveaxis(x, axis, -1).astype(jnp.float32)
    rows, sign = x.reshape(-1, size), -1 if stop <= size - start else 1
    # `top_k` tells the signs of zeros and of NaNs apart, and takes the first of equals.
    keys = jnp.where(
        rows == 0, np.float32(0), jnp.where(rows != rows, np.float32(math.copysign(math.nan, sign)), sign * rows)
    )
    if sign < 0:
        order = lax.top_k(keys, stop)[1][:, start:]
    else:
        order = size - 1 - lax.top_k(keys[:, ::-1], size - start)[1][:, ::-1][:, : stop - start]
    return jnp.moveaxis(order.reshape(*x.shape[:-1], stop - start), -1, axis).astype(DTYPES[dtype])


def lower_sort(xs: Sequence[Any], axis: int, start: int, stop: int) -> Any:
    if selects(type_of(xs[0]), axis, start, stop):
        return jnp.take_along_axis(xs[0], lower_argsort(xs, axis, start, stop), axis, mode="clip")
    return lax.slice_in_dim(lax.sort(xs[0], axis), start, stop, axis=axis)


def flops(types: Sequence[Type], axis: int, start: int, stop: int, *_: Any) -> float:
    size = types[0].shape[axis]
    if selects(types[0], axis, start, stop):
        return types[0].size * (SELECTION + COMPARISON * math.log2(size) * min(stop, size - start) / size)
    return types[0].size * COMPARISON * math.log2(size)


RUN = {"axis": is_count, "start": is_count, "stop": is_count}
sort = lambda xs, axis, *run: np.take_along_axis(xs[0], argsort(xs, axis, *run), axis)
define("sort", 1, RUN, infer_sort, sort, lower_sort, flops=flops)
define("argsort", 1, RUN | {"dtype": is_dtype}, infer_argsort, argsort, lower_argsort, flops=flops)
