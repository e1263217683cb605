"""What each JAX primitive on arrays becomes."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from jax.extend import core

from eggjit.ir import OPS, Builder, Type, foreign
from eggjit.ir.layout import PIN, view_axes
from eggjit.ir.spec import LETTERS, Spec
from eggjit.ir.types import DTYPE_NAMES, DTYPES, extremes

RENAMED = {
    "add_any": "add", "max": "maximum", "min": "minimum", "and": "bit_and", "or": "bit_or", "xor": "bit_xor",
    "not": "bit_not", "reduce_or": "reduce_any", "reduce_and": "reduce_all",
}  # fmt: skip
# Hints that change no value.
IGNORED = {"weak_type", "indices_are_sorted", "unique_indices", "update_consts", "conjugate_a"}


class NotModelled(Exception):
    """This use of a primitive has no counterpart in the op table."""


def ints(values: Any) -> tuple[int, ...]:
    return tuple(map(int, values))


class ArrayBuilder(Builder):
    def view(self, x: int, axes: Sequence[int | None], shape: Sequence[int]) -> int:
        return self.add("view", [x], view_axes(self.type(x).shape, axes), ints(shape))

    def map(self, op: str, args: Sequence[int], out: Type, *attrs: Any) -> int:
        """A jaxpr leaves scalars and axes of size 1 to be broadcast."""

        def spread(x: int) -> int:
            if (node := self.nodes[x]).op == "full":
                return self.add("full", (), node.attrs[0], out.shape, node.type.dtype)
            return x if node.type.shape == out.shape else self.view(x, range(len(node.type.shape)), out.shape)

        return self.add(op, list(map(spread, args)), *attrs)

    def convert(self, x: int, dtype: str) -> int:
        return self.add("convert", [x], dtype)

    def cut(self, x: int, axis: int, start: int, stop: int) -> int:
        ranges = [(start, stop, 1) if a == axis else (0, size, 1) for a, size in enumerate(self.type(x).shape)]
        return self.add("slice", [x], tuple(ranges))

    def squeeze(self, x: int, axes: Sequence[int]) -> int:
        shape = self.type(x).shape
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        return self.view(x, [kept.index(a) if a in kept else None for a in range(len(shape))], [shape[a] for a in kept])


def translated(b: ArrayBuilder, eqn: Any, args: list[int], types: list[Type]) -> list[int]:
    name = eqn.primitive.name
    is_jax = eqn.primitive is foreign.public(core.Primitive).get(name) or name in ("stop_gradient", "name", "pvary")
    if not is_jax or any(t.dtype not in DTYPES or not t.size for t in [*types, *map(b.type, args)]):
        raise NotModelled
    op = RENAMED.get(name, name)
    rule, known = TRANSLATIONS.get(op) or (None, "")
    params = {key: value for key, value in eqn.params.items() if value is not None and key not in IGNORED}
    for key in ("sharding", "out_sharding"):  # one that only repeats the result's type is left to XLA's propagation
        if key in params and split_axes(params[key]) == split_axes(eqn.outvars[0].aval.sharding):
            del params[key]
    if not params.keys() <= set(known.split()):
        raise NotModelled
    if rule:
        results = rule(b, args, types[0], **params)
        return results if isinstance(results, list) else [results]
    if op in OPS and "elementwise" in OPS[op].tags:
        return [b.map(op, args, types[0])]
    raise NotModelled


def named(b: ArrayBuilder, args: list[int], out: Type, name: Any) -> int:
    return b.add("pin", args, name.removeprefix(PIN)) if isinstance(name, str) and name.startswith(PIN) else args[0]


def split_axes(sharding: Any) -> Any:
    return {axis: names for axis, names in enumerate(sharding.spec) if names} if hasattr(sharding, "spec") else sharding


def dot_general(
    b: ArrayBuilder, args: list[int], out: Type, dimension_numbers: Any, precision: Any = None, **_: Any
) -> int:
    levels = {getattr(level, "name", None) for level in precision} if isinstance(precision, tuple) else {precision}
    level = {None: "", "DEFAULT": "", "HIGH": "high", "HIGHEST": "highest"}.get(levels.pop())
    left_type, right_type = map(b.type, args)
    if getattr(precision, "name", None) == f"{left_type.dtype}_{right_type.dtype}_{out.dtype}".upper():
        level = "highest" if left_type.dtype == "f32" else ""  # the preset names the types that it has anyway
    holds = lambda t: t.dtype == out.dtype or (t.kind == out.kind and t.bytes // t.size < out.bytes // out.size)
    if levels or level is None or not (holds(left_type) and holds(right_type)):
        raise NotModelled
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    left, right = LETTERS[: len(left_type.shape)], list(LETTERS[::-1][: len(right_type.shape)])
    for i, j in zip([*left_summed, *left_batch], [*right_summed, *right_batch]):
        right[j] = left[i]
    output = [left[i] for i in left_batch] + [a for a in [*left, *right] if (a in left) != (a in right)]
    spec = Spec((left, "".join(right)), "".join(output), level)
    return b.add("einsum", [b.convert(x, out.dtype) for x in args], spec.canonical())


def index_spec(b: ArrayBuilder, x: int, indices: int, rank: int, numbers: Sequence[Any]) -> tuple[Spec, list[int]]:
    """The spec and index operands for XLA's dimension numbers, with an axis of size 1 for each uncollapsed index."""
    window, collapsed, addressed, own_batch, index_batch = map(ints, numbers)
    output = LETTERS[:rank]
    batch = "".join(label for axis, label in enumerate(output) if axis not in window)
    labels = dict(zip(own_batch, (batch[axis] for axis in index_batch)))
    windowed = [axis for axis in range(len(b.type(x).shape)) if axis not in collapsed + own_batch]
    labels |= zip(windowed, (output[axis] for axis in window))
    output = "".join(label for label in output if label not in [labels.get(axis) for axis in addressed])
    labels |= {axis: str(k) for k, axis in enumerate(addressed)}
    if not 0 < len(addressed) <= 10:
        raise NotModelled
    columns = [b.squeeze(b.cut(indices, len(batch), k, k + 1), [len(batch)]) for k in range(len(addressed))]
    return Spec(("".join(labels[axis] for axis in sorted(labels)), *[batch] * len(columns)), output), columns


def gather(
    b: ArrayBuilder,
    args: list[int],
    out: Type,
    dimension_numbers: Any,
    slice_sizes: Any,
    mode: Any,
    fill_value: Any = None,
) -> int:
    x, shape, d = args[0], b.type(args[0]).shape, dimension_numbers
    single = {*d.start_index_map, *d.operand_batching_dims}
    if any(size != (1 if axis in single else shape[axis]) for axis, size in enumerate(slice_sizes)):
        raise NotModelled
    if not single >= set(d.collapsed_slice_dims) or mode.name not in ("CLIP", "PROMISE_IN_BOUNDS", "FILL_OR_DROP"):
        raise NotModelled
    spec, columns = index_spec(b, x, args[1], len(out.shape), d)
    spread = lambda value, labels: b.view(value, list(map(LETTERS.index, labels)), out.shape)
    result = spread(b.add("gather", [x, *columns], spec.canonical()), spec.output)
    if mode.name == "FILL_OR_DROP":
        for column, axis in zip(columns, d.start_index_map):
            kind = b.type(column)
            last = b.full(min(shape[axis] - 1, extremes(kind.dtype)[1]), kind)
            inside = b.add("bit_and", [b.add("ge", [column, b.full(0, kind)]), b.add("le", [column, last])])
            result = b.add("select", [spread(inside, spec.inputs[1]), result, b.full(fill_value, out)])
    return result


def scatter(op: str, b: ArrayBuilder, args: list[int], out: Type, dimension_numbers: Any, mode: Any, **_: Any) -> int:
    base, indices, updates = args
    is_one_window = op == "scatter_set" and len(b.type(indices).shape) == 1  # XLA writes that in place
    if mode.name not in ("PROMISE_IN_BOUNDS", "FILL_OR_DROP") or is_one_window:
        raise NotModelled
    spec, columns = index_spec(b, base, indices, len(b.type(updates).shape), dimension_numbers)
    return b.add(op, [base, updates, *columns], spec.canonical())


def sort(b: ArrayBuilder, args: list[int], out: Type, dimension: int, is_stable: bool, num_keys: int) -> list[int]:
    """A sort of one array, alone or with the positions that `argsort` carries along."""
    x, *carried = args
    axis, size = int(dimension), out.shape[dimension]
    if not is_stable or num_keys != 1 or carried not in ([], [iota(b, [], b.type(args[-1]), axis)]):
        raise NotModelled
    if not carried:
        return [b.add("sort", [x], axis, 0, size)]
    order, labels = b.add("argsort", [x], axis, 0, size, b.type(args[1]).dtype), LETTERS[: len(out.shape)]
    return [b.add("gather", [x, order], Spec((labels.replace(labels[axis], "0"), labels), labels).canonical()), order]


def iota(b: ArrayBuilder, _: list[int], out: Type, dimension: int, **__: Any) -> int:
    count = b.add("iota", (), out.shape[dimension], out.dtype if out.kind in "iu" else "i32")
    return b.view(b.convert(count, out.dtype), [dimension], out.shape)


def select(b: ArrayBuilder, args: list[int], out: Type) -> int:
    which, result, *others = args
    if b.type(which).kind == "b":
        return b.map("select", [which, *others, result], out)
    for number, case in enumerate(others, 1):
        result = b.map("select", [b.add("ge", [which, b.full(number, b.type(which))]), case, result], out)
    return result


def transpose(b: ArrayBuilder, args: list[int], out: Type, permutation: Any) -> int:
    return b.view(args[0], np.argsort(permutation).tolist(), out.shape)


def slice_(
    b: ArrayBuilder, args: list[int], _: Type, start_indices: Any, limit_indices: Any, strides: Any = None
) -> int:
    ranges = zip(start_indices, limit_indices, strides or [1] * len(start_indices))
    return b.add("slice", args, tuple(map(ints, ranges)))


def dynamic_slice(b: ArrayBuilder, args: list[int], out: Type, slice_sizes: Any) -> int:
    """Only `x[i]`, which is a gather: both clamp the index."""
    shape = b.type(args[0]).shape
    picked = [axis for axis, size in enumerate(shape) if slice_sizes[axis] != size]
    kept = [axis for axis in range(len(shape)) if axis not in picked]
    if not 0 < len(picked) <= 10 or any(slice_sizes[axis] != 1 for axis in picked):
        raise NotModelled
    own = "".join(str(picked.index(axis)) if axis in picked else LETTERS[axis] for axis in range(len(shape)))
    spec = Spec((own, *[""] * len(picked)), "".join(LETTERS[axis] for axis in kept))
    return b.view(b.add("gather", [args[0], *(args[1 + axis] for axis in picked)], spec.canonical()), kept, out.shape)


def tile(b: ArrayBuilder, args: list[int], out: Type, reps: Any) -> int:
    shape = b.type(args[0]).shape
    repeated = b.view(args[0], range(1, 2 * len(shape), 2), [size for pair in zip(reps, shape) for size in pair])
    return b.add("reshape", [repeated], out.shape)


def pad(b: ArrayBuilder, args: list[int], _: Type, padding_config: Any) -> int:
    if any(between for _, _, between in padding_config):
        raise NotModelled
    return b.add("pad", args, tuple(ints(margins[:2]) for margins in padding_config))


def stack(b: ArrayBuilder, args: list[int], out: Type, axis: int) -> int:
    shape = (*out.shape[:axis], 1, *out.shape[axis + 1 :])
    axes = [a for a in range(len(shape)) if a != axis]
    return b.add("concatenate", [b.view(x, axes, shape) for x in args], int(axis))


def split(b: ArrayBuilder, args: list[int], _: Type, sizes: Any, axis: int) -> list[int]:
    bounds = [0, *np.cumsum(sizes).tolist()]
    return [b.cut(args[0], axis, start, stop) for start, stop in zip(bounds, bounds[1:])]  # noqa: RUF007


def unstack(b: ArrayBuilder, args: list[int], _: Type, axis: int) -> list[int]:
    return [b.squeeze(b.cut(args[0], axis, k, k + 1), [axis]) for k in range(b.type(args[0]).shape[axis])]


def triangular_solve(
    b: ArrayBuilder, args: list[int], out: Type, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool
) -> int:
    """`x @ a = b` is `a.T @ x.T = b.T`."""
    order = [*range(len(out.shape) - 2), len(out.shape) - 1, len(out.shape) - 2]
    turned = lambda x: x if left_side else b.view(x, order, [b.type(x).shape[axis] for axis in order])
    attrs = bool(lower), bool(transpose_a) == bool(left_side), bool(unit_diagonal)
    return turned(b.add("triangular_solve", [args[0], turned(args[1])], *attrs))


def one_minus_square(b: ArrayBuilder, args: list[int], out: Type) -> int:
    return b.add("mul", [b.add(op, [b.full(1, out), *args]) for op in ("add", "sub")])


def power(b: ArrayBuilder, args: list[int], out: Type) -> int:
    """JAX converts an integer exponent as it lowers."""
    return b.map("pow", [args[0], b.convert(args[1], out.dtype)], out)


def polynomial(b: ArrayBuilder, args: list[int], out: Type, **_: Any) -> int:
    x, *coefficients = args
    step = lambda total, c: b.map("add", [b.map("mul", [total, x], out), c], out)
    if len(coefficients) < 2:
        raise NotModelled
    return reduce(step, reversed(coefficients))


def position(op: str) -> Callable[..., int]:
    return lambda b, args, out, axes, index_dtype: b.add(op, args, int(axes[0]), DTYPE_NAMES[np.dtype(index_dtype)])


def reduction(op: str) -> Callable[..., int]:
    return lambda b, args, out, axes: b.add(op, args, ints(sorted(axes)))


# primitive: how to build it, and the parameters that this understands
TRANSLATIONS: dict[str, tuple[Callable[..., Any], str]] = {
    "stop_gradient": (lambda b, args, out: args, ""),
    "pvary": (lambda b, args, out, **_: args, "axes axis_index_groups"),
    "copy": (lambda b, args, out: args, ""),
    "name": (named, "name"),
    "convert_element_type": (lambda b, args, out, new_dtype: b.convert(args[0], out.dtype), "new_dtype"),
    "integer_pow": (lambda b, args, out, y: b.add("integer_pow", args, int(y)), "y"),
    "round": (
        lambda b, args, out, rounding_method: b.add("round_even" if rounding_method else "round_away", args),
        "rounding_method",
    ),
    "clamp": (lambda b, args, out: b.map("minimum", [b.map("maximum", args[:2], out), args[2]], out), ""),
    "one_minus_square": (one_minus_square, ""),
    "pow": (power, ""),
    "polynomial": (polynomial, "unroll"),
    "select_n": (select, ""),
    "iota": (iota, "dimension dtype shape"),
    "broadcast_in_dim": (
        lambda b, args, out, shape, broadcast_dimensions: b.view(args[0], broadcast_dimensions, shape),
        "shape broadcast_dimensions",
    ),
    "transpose": (transpose, "permutation"),
    "squeeze": (lambda b, args, out, dimensions: b.squeeze(args[0], dimensions), "dimensions"),
    "reshape": (lambda b, args, out, new_sizes: b.add("reshape", args, out.shape), "new_sizes"),
    "slice": (slice_, "start_indices limit_indices strides"),
    "dynamic_slice": (dynamic_slice, "slice_sizes"),
    "tile": (tile, "reps"),
    "pad": (pad, "padding_config"),
    "concatenate": (lambda b, args, out, dimension: b.add("concatenate", args, int(dimension)), "dimension"),
    "stack": (stack, "axis"),
    "split": (split, "sizes axis"),
    "unstack": (unstack, "axis"),
    "dot_general": (dot_general, "dimension_numbers precision preferred_element_type"),
    "gather": (gather, "dimension_numbers slice_sizes mode fill_value"),
    "scatter": (partial(scatter, "scatter_set"), "dimension_numbers mode"),  # `.at[].apply` has an update_jaxpr
    "scatter-add": (partial(scatter, "scatter_add"), "dimension_numbers mode update_jaxpr"),
    "sort": (sort, "dimension is_stable num_keys"),
    "triangular_solve": (triangular_solve, "left_side lower transpose_a unit_diagonal"),
    **{op: (position(op), "axes index_dtype") for op in OPS if "position" in OPS[op].tags},
    **{op: (reduction(op), "axes") for op in OPS if "reduction" in OPS[op].tags},
}
