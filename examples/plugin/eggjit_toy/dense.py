"""A back end that computes each value of a stage as one array, with a dimension for every axis."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np

from eggjit.ir import DTYPES, OPS
from eggjit.lower.kernel import Axis, Buffer, Kernel, Position, Schedule, Stage, Unsupported, Value, points
from eggjit.targets import Target

PLATFORM = "cpu"
MAX_POINTS = 1 << 24
FOLDS = {op.reducer: op.lower for op in OPS.values() if "reduction" in op.tags}


def schedule(kernel: Kernel, target: Target, exact: bool) -> Schedule:
    sizes = [points(value.axes) for value in kernel.values]
    if max(sizes) > MAX_POINTS:
        raise Unsupported(f"it has a value of over {MAX_POINTS:,} elements")
    work = sum(size * value.work for size, value in zip(sizes, kernel.values))
    return Schedule({}, target.launch + work / target.map_rate)


def call(kernel: Kernel, settings: Mapping[str, int], operands: Sequence[Any]) -> list[Any]:
    arrays = dict(zip(kernel.inputs, map(jnp.asarray, operands)))
    arrays |= {each: jnp.zeros(each.type.shape, DTYPES[each.type.dtype]) for each in kernel.scratch + kernel.outputs}
    for stage in kernel.stages:
        run(stage, arrays)
    return [arrays[buffer] for buffer in kernel.outputs]


def run(stage: Stage, arrays: dict[Buffer, Any]) -> None:
    inner = (axis for value in stage.values if value.op == "reduce" for axis in value.attrs[1])
    axes = list(dict.fromkeys([*stage.axes, *inner]))
    shape = lambda own: [axis.size if axis in own else 1 for axis in axes]

    def position(at: Position) -> Any:
        if isinstance(at, Axis):
            return jnp.arange(at.size, dtype="int32").reshape(shape([at]))
        return array(at) if isinstance(at, Value) else at

    def folded(term: Value, op: str, over: Any) -> Any:
        terms = jnp.broadcast_to(array(term), shape({*term.axes, *over}))
        total = FOLDS[op]([terms], dims := tuple(sorted(map(axes.index, over))))
        if op in ("maximum", "minimum") and jnp.issubdtype(total.dtype, jnp.floating):  # XLA's own can drop a NaN
            total = jnp.where(jnp.isnan(terms).any(dims), jnp.nan, total)
        return total.reshape(shape(term.axes - {*over}))

    @cache
    def array(value: Value) -> Any:
        dtype = DTYPES[value.dtype]
        match value.op:
            case "constant":
                return jnp.asarray(np.array(value.attrs[0], dtype))
            case "index":
                return position(value.attrs[0])
            case "load":
                return arrays[value.attrs[0]][tuple(map(position, value.attrs[1]))]
            case "reduce":
                return folded(value.args[0], *value.attrs)
        xs = jnp.broadcast_arrays(*map(array, value.args))
        if value.op in ("product", "fma"):
            product = xs[0].astype(dtype) * xs[1].astype(dtype)
            return product + xs[2] if value.op == "fma" else product
        result = OPS[value.op].lower(xs, *value.attrs)
        is_extreme = value.op in ("maximum", "minimum") and jnp.issubdtype(dtype, jnp.floating)
        return jnp.where(result == 0, result * 0, result) if is_extreme else result  # XLA ties a subnormal with zero

    for buffer, index, value, combine in stage.stores:
        result = folded(value, combine, stage.reduced) if combine else array(value)
        *where, result = jnp.broadcast_arrays(*map(position, index), result.astype(arrays[buffer].dtype))
        arrays[buffer] = arrays[buffer].at[tuple(where)].set(result) if index else result.reshape(())
