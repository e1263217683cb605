"""The ops of the dialect. An operator is a program from x and y - x to the matrix element between x and y.

A displacement is an array [rows, sites]: for each row of a table, how far a term moves each site.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np

from eggjit.ir import Type
from eggjit.ir.layout import Data
from eggjit.ir.op import define, is_int, require
from eggjit.ir.types import extremes, widened

SLOT_FLOPS = 1e7  # each connected state costs its user one evaluation of a wave function

Signature = tuple[list[Type], tuple[Any, ...]]


def is_column(value: Any) -> bool:
    return isinstance(value, Data) and value.array.ndim == 1 and value.array.dtype == np.int32


def require_sites(sites: Data, size: int) -> None:
    require(((sites.array >= 0) & (sites.array < size)).all(), f"sites are numbered from 0 to {size - 1}")


def drawn_sites(dice: Any, rows: int, size: int) -> Data:
    return Data(np.array([dice.rng.randrange(size or 1) for _ in range(rows)], np.int32))


def infer_read(types: Sequence[Type], sites: Data, low: int, high: int) -> Type:
    (x,) = types
    require(len(x.shape) == 1 and x.kind in "iu", "`read_sites` takes a vector of integers")
    require(extremes(x.dtype)[0] <= low <= high <= extremes(x.dtype)[1], f"{x.dtype} has no range {low} to {high}")
    require_sites(sites, x.size)
    return Type(sites.array.shape, x.dtype)


def read(xp: Any, xs: Sequence[Any], sites: Data, low: int, high: int) -> Any:
    """The states at these sites, held between the lowest and the highest local state."""
    states, at = xp.clip(xs[0], *np.array([low, high], xs[0].dtype)), sites.array
    is_run = len(at) and (np.diff(at) == 1).all()  # XLA stores a gather, but reads a slice where it lies
    return states[at[0] : at[-1] + 1] if is_run else states[at]


def draw_read(dice: Any, y: Type, _: int) -> Signature:
    size, low = dice.length(), dice.rng.randint(-1, 1)
    return [Type((size,), y.dtype)], (drawn_sites(dice, y.size, size), low, low + dice.rng.randint(0, 3))


def infer_displace(types: Sequence[Type], sites: Data) -> Type:
    moved, amounts = types
    fits = len(moved.shape) == 2 and moved.kind in "iu" and amounts == Type(moved.shape[:1], moved.dtype)
    require(fits and sites.array.shape == amounts.shape, "`displace` takes a displacement, and an amount for each row")
    require_sites(sites, moved.shape[1])
    return moved


def displace(xp: Any, xs: Sequence[Any], sites: Data) -> Any:
    """In each row, one site moves further."""
    moved, amounts = xs
    return moved + xp.where(sites.array[:, None] == np.arange(moved.shape[1]), amounts[:, None], 0)


def draw_displace(dice: Any, y: Type, _: int) -> Signature:
    rows, size = (*y.shape, 1, 1)[:2]
    return [y, Type((rows,), y.dtype)], (drawn_sites(dice, rows, size),)


def infer_connect(types: Sequence[Type]) -> Type:
    scale, elements, moved, wanted = types
    require(len(moved.shape) == 2 and moved.kind in "iu", "`connect` takes a displacement")
    require(wanted.shape[-1:] == moved.shape[1:] and wanted.dtype == moved.dtype, "the displacements do not fit")
    fits = scale.kind in "fc" and not scale.shape and elements == Type(moved.shape[:1], scale.dtype)
    require(fits, "`connect` takes a real or complex scale, and an element of its type for each row")
    return Type(wanted.shape[:-1], scale.dtype)


def connect(xp: Any, xs: Sequence[Any]) -> Any:
    """The scale times the elements of those rows whose displacement is the wanted one. A zero hides any factor."""
    scale, elements, moved, wanted = xs
    counts = (moved == wanted[..., None, :]).all(-1) & (scale != 0) & (elements != 0)
    return xp.where(counts, scale * elements, 0).sum(-1)


def draw_connect(dice: Any, y: Type, _: int) -> Signature:
    rows, size = dice.length(), dice.rng.choice([1, 1, 2])  # with few sites, drawn displacements often agree
    return [Type((), y.dtype), Type((rows,), y.dtype), Type((rows, size), "i32"), Type((*y.shape, size), "i32")], ()


def infer_total(types: Sequence[Type]) -> Type:
    require(len(set(types)) == 1 and types[0].kind in "fc", "`total` takes real or complex arrays of one type")
    return types[0]


def total(xs: Sequence[Any]) -> Any:
    """A sum in no particular order."""
    return reduce(lambda a, b: a + b, xs)


def rounded_once(meaning: Any) -> Any:
    return lambda xs: np.asarray(meaning([widened(x) for x in xs])).astype(xs[0].dtype)


# fmt: off
define(
    "read_sites", 1, {"sites": is_column, "low": is_int, "high": is_int}, infer_read, partial(read, np),
    partial(read, jnp), flops=lambda _, sites, *bounds: sites.array.size, draw=draw_read, tags="dialect",
)
define(
    "displace", 2, {"sites": is_column}, infer_displace, partial(displace, np), partial(displace, jnp),
    flops=lambda types, _: types[0].size, draw=draw_displace, tags="dialect",
)
define(
    "connect", 4, {}, infer_connect, rounded_once(partial(connect, np)), partial(connect, jnp),
    flops=lambda types: SLOT_FLOPS * types[1].size, draw=draw_connect, tags="dialect",
)
define(
    "total", None, {}, infer_total, rounded_once(total), total,
    flops=lambda types: len(types) * types[0].size, draw=lambda _, y, count: ([y] * count, ()),
    permute=lambda order: (), is_identity=lambda types: len(types) == 1, tags="dialect",
)
# fmt: on
