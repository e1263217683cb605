"""From jaxprs to Programs. Calls are inlined; what the op table does not model becomes a `primitive`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from eggjit import compat
from eggjit.ir import OPS, Builder, IllTyped, Program, Type, foreign
from eggjit.ir.layout import Data, view_axes
from eggjit.ir.spec import LETTERS, Spec
from eggjit.ir.types import DTYPE_NAMES, DTYPES, extremes, tuple_of, type_of

# The parameter of each call-like primitive that holds its body.
CALLS = {
    "jit": "jaxpr",
    "call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr",
}
RENAMED = {
    "add_any": "add", "max": "maximum", "min": "minimum", "and": "bit_and", "or": "bit_or", "xor": "bit_xor",
    "not": "bit_not", "reduce_or": "reduce_any", "reduce_and": "reduce_all",
}  # fmt: skip
# Hints that change no value.
IGNORED = {"weak_type", "indices_are_sorted", "unique_indices", "update_jaxpr", "update_consts", "conjugate_a"}
# Their jaxpr parameters are small scalar functions, which the text form can hold.
WITH_SCALAR_BODIES = ("scatter", "reduce", "select_and_scatter")


class NotModelled(Exception):
    """This use of a primitive has no counterpart in the op table."""


def import_jaxpr(
    jaxpr: Any, platform: str | None = None, captured: list[Any] | None = None, tag: str | None = None
) -> Program:
    """If `captured` is given, closed-over arrays become further inputs and are appended to it, not copied."""
    return Importer(platform, tag, compat.current_context(), captured).program(jaxpr)


def aval_type(aval: Any) -> Type:
    if isinstance(aval, jax.core.ShapedArray):
        return type_of(aval)
    return Type((), str(aval))


def ints(values: Any) -> tuple[int, ...]:
    return tuple(map(int, values))


class Importer(Builder):
    def __init__(self, platform: str | None, tag: str | None, context: Any, captured: list[Any] | None = None):
        super().__init__()
        self.platform, self.tag, self.context, self.captured = platform, tag, context, captured
        self.constants: dict[int, int] = {}
        self.platform_choices: dict[int, int] = {}

    def program(self, jaxpr: Any) -> Program:
        args = [self.input(aval_type(var.aval)) for var in compat.opened(jaxpr)[0].invars]
        return self.finish(self.call(jaxpr, args))

    def body(self, jaxpr: Any) -> Program:
        return Importer(self.platform, self.tag, self.context).program(jaxpr)

    def call(self, closed: Any, args: Sequence[int]) -> list[int]:
        jaxpr, consts = compat.opened(closed)
        values = {var: self.constant(x, var.aval) for var, x in zip(jaxpr.constvars, consts, strict=True)}
        values.update(zip(jaxpr.invars, args, strict=True))
        read = lambda v: self.constant(v.val, v.aval) if isinstance(v, core.Literal) else values[v]
        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self.equation(eqn, list(map(read, eqn.invars))), strict=True))
        return list(map(read, jaxpr.outvars))

    def constant(self, value: Any, aval: Any) -> int:
        kind = aval_type(aval)
        is_concrete = kind.dtype in DTYPES and not isinstance(value, jax.core.Tracer)
        if is_concrete and not kind.shape:
            return self.full(np.asarray(value), kind)
        if id(value) not in self.constants:
            if self.captured is not None:
                self.captured.append(value)
                self.constants[id(value)] = self.input(kind)
            elif is_concrete:
                self.constants[id(value)] = self.add("constant", (), Data(np.asarray(value, DTYPES[kind.dtype])))
            else:
                self.constants[id(value)] = self.add("captured", (), foreign.host(value), kind)
        return self.constants[id(value)]

    def equation(self, eqn: Any, args: list[int]) -> list[int]:
        types = [aval_type(var.aval) for var in eqn.outvars]
        if eqn.ctx == self.context:
            try:
                results = self.modelled(eqn, args, types)
                if list(map(self.type, results)) == types:
                    return results
            except (NotModelled, IllTyped):
                pass
        params = {**eqn.params, **({} if eqn.ctx == self.context else {"context": eqn.ctx})}
        effectful = bool(eqn.effects) or eqn.primitive.name == "rng_uniform"
        result = self.foreign(eqn.primitive, args, params, effectful, types)
        return self.items(result) if eqn.primitive.multiple_results else [result]

    def foreign(self, primitive: Any, args: Sequence[int], params: Any, effectful: bool, types: list[Type]) -> int:
        def as_program(value: Any) -> Program | None:
            is_jaxpr = isinstance(value, core.Jaxpr | core.ClosedJaxpr)
            return self.body(value) if is_jaxpr and primitive.name.startswith(WITH_SCALAR_BODIES) else None

        is_public = foreign.public(core.Primitive).get(primitive.name) is primitive
        encoded = tuple((key, foreign.encode(params[key], as_program)) for key in sorted(params))
        kind = tuple_of(*types) if primitive.multiple_results else types[0]
        name = primitive.name if is_public else foreign.host(primitive)
        return self.add("primitive", args, name, encoded, effectful, kind)

    def modelled(self, eqn: Any, args: list[int], types: list[Type]) -> list[int]:
        name = eqn.primitive.name
        if name in CALLS:
            return self.nested_call(name, eqn.params, args)
        if name in CONTROL:
            return CONTROL[name](self, args, eqn.params)
        kinds = [*types, *map(self.type, args)]
        is_jax = eqn.primitive is foreign.public(core.Primitive).get(name) or name == "stop_gradient"
        if not is_jax or any(t.dtype not in DTYPES or not t.size for t in kinds):
            raise NotModelled
        op = RENAMED.get(name, name)
        rule, known = TRANSLATIONS.get(op) or (None, "")
        params = {key: value for key, value in eqn.params.items() if value is not None and key not in IGNORED}
        params.pop("sharding" if "sharding" in params and not any(params["sharding"].spec) else "", None)
        if not params.keys() <= set(known.split()):
            raise NotModelled
        if rule:
            results = rule(self, args, types[0], **params)
            return results if isinstance(results, list) else [results]
        if op in OPS and "elementwise" in OPS[op].tags:
            return [self.map(op, args, types[0])]
        raise NotModelled

    def nested_call(self, name: str, params: dict[str, Any], args: list[int]) -> list[int]:
        if name == "jit":
            has_own_options = params["name"].startswith(compat.TAG) and not params["name"].startswith(self.tag or "")
            if has_own_options or not compat.has_no_placement(params):
                raise NotModelled
        if name == "remat2" and params["differentiated"]:  # the barrier is what makes XLA recompute
            prevent = params["prevent_cse"]
            held = [k for k in range(len(args)) if (prevent[k] if isinstance(prevent, tuple) else prevent)]
            values = [args[k] for k in held]
            if held:
                barrier = self.foreign(lax.optimization_barrier_p, values, {}, False, list(map(self.type, values)))
                shielded = dict(zip(held, self.items(barrier)))
                args = [shielded.get(k, arg) for k, arg in enumerate(args)]
        return self.call(params[CALLS[name]], args)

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


def scan(b: Importer, args: list[int], params: dict[str, Any]) -> list[int]:
    if (counts := compat.scan_counts(params)) is None:
        raise NotModelled
    attrs = *counts, params["length"], params["reverse"], int(params["unroll"])
    return b.items(b.add("scan", args, b.body(params["jaxpr"]), *attrs))


def while_loop(b: Importer, args: list[int], params: dict[str, Any]) -> list[int]:
    bodies = b.body(params["cond_jaxpr"]), b.body(params["body_jaxpr"])
    return b.items(b.add("while_loop", args, *bodies, params["cond_nconsts"], params["body_nconsts"]))


def cond(b: Importer, args: list[int], params: dict[str, Any]) -> list[int]:
    if (choices := params.get("branches_platforms")) is None:
        return b.items(b.add("cond", args, tuple(map(b.body, params["branches"]))))
    if b.platform is None and any(names not in (None, ("mosaic",)) for names in choices):
        raise NotModelled
    for names, branch in zip(choices, params["branches"]):
        if names is None or b.platform in names:
            return b.call(branch, args[1:])
    raise NotModelled


def linear_solve(b: Importer, args: list[int], params: dict[str, Any]) -> list[int]:
    """Only `solve` runs. The other three functions serve derivatives."""
    counts = params["const_lengths"]
    start = counts.matvec + counts.vecmat
    return b.call(params["jaxprs"].solve, args[start : start + counts.solve] + args[sum(counts) :])


def dot_general(
    b: Importer, args: list[int], out: Type, dimension_numbers: Any, precision: Any = None, **_: Any
) -> int:
    levels = {getattr(level, "name", None) for level in precision} if isinstance(precision, tuple) else {precision}
    level = {None: "", "DEFAULT": "", "HIGH": "high", "HIGHEST": "highest"}.get(levels.pop())
    left_type, right_type = map(b.type, args)
    narrows = max(left_type.bytes // left_type.size, right_type.bytes // right_type.size) > out.bytes // out.size
    if levels or level is None or narrows or left_type.dtype != right_type.dtype or left_type.kind != out.kind:
        raise NotModelled
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    left, right = LETTERS[: len(left_type.shape)], list(LETTERS[::-1][: len(right_type.shape)])
    for i, j in zip([*left_summed, *left_batch], [*right_summed, *right_batch]):
        right[j] = left[i]
    output = [left[i] for i in left_batch] + [a for a in [*left, *right] if (a in left) != (a in right)]
    spec = Spec((left, "".join(right)), "".join(output), level)
    return b.add("einsum", [b.convert(x, out.dtype) for x in args], spec.canonical())


def index_spec(b: Importer, x: int, indices: int, rank: int, numbers: Sequence[Any]) -> tuple[Spec, list[int]]:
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
    b: Importer, args: list[int], out: Type, dimension_numbers: Any, slice_sizes: Any, mode: Any, fill_value: Any = None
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


def scatter_add(b: Importer, args: list[int], out: Type, dimension_numbers: Any, mode: Any) -> int:
    base, indices, updates = args
    if mode.name not in ("PROMISE_IN_BOUNDS", "FILL_OR_DROP"):
        raise NotModelled
    spec, columns = index_spec(b, base, indices, len(b.type(updates).shape), dimension_numbers)
    return b.add("scatter_add", [base, updates, *columns], spec.canonical())


def iota(b: Importer, _: list[int], out: Type, dimension: int, **__: Any) -> int:
    count = b.add("iota", (), out.shape[dimension], out.dtype if out.kind in "iu" else "i32")
    return b.view(b.convert(count, out.dtype), [dimension], out.shape)


def select(b: Importer, args: list[int], out: Type) -> int:
    return b.map("select", [args[0], *reversed(args[1:])], out)


def transpose(b: Importer, args: list[int], out: Type, permutation: Any) -> int:
    return b.view(args[0], np.argsort(permutation).tolist(), out.shape)


def slice_(b: Importer, args: list[int], _: Type, start_indices: Any, limit_indices: Any, strides: Any = None) -> int:
    ranges = zip(start_indices, limit_indices, strides or [1] * len(start_indices))
    return b.add("slice", args, tuple(map(ints, ranges)))


def pad(b: Importer, args: list[int], _: Type, padding_config: Any) -> int:
    if any(between for _, _, between in padding_config):
        raise NotModelled
    return b.add("pad", args, tuple(ints(margins[:2]) for margins in padding_config))


def stack(b: Importer, args: list[int], out: Type, axis: int) -> int:
    shape = (*out.shape[:axis], 1, *out.shape[axis + 1 :])
    axes = [a for a in range(len(shape)) if a != axis]
    return b.add("concatenate", [b.view(x, axes, shape) for x in args], int(axis))


def split(b: Importer, args: list[int], _: Type, sizes: Any, axis: int) -> list[int]:
    bounds = [0, *np.cumsum(sizes).tolist()]
    return [b.cut(args[0], axis, start, stop) for start, stop in zip(bounds, bounds[1:])]  # noqa: RUF007


def unstack(b: Importer, args: list[int], _: Type, axis: int) -> list[int]:
    return [b.squeeze(b.cut(args[0], axis, k, k + 1), [axis]) for k in range(b.type(args[0]).shape[axis])]


def triangular_solve(
    b: Importer, args: list[int], out: Type, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool
) -> int:
    if not left_side:
        raise NotModelled
    return b.add("triangular_solve", args, bool(lower), bool(transpose_a), bool(unit_diagonal))


def one_minus_square(b: Importer, args: list[int], out: Type) -> int:
    return b.add("mul", [b.add(op, [b.full(1, out), *args]) for op in ("add", "sub")])


def position(op: str) -> Callable[..., int]:
    return lambda b, args, out, axes, index_dtype: b.add(op, args, int(axes[0]), DTYPE_NAMES[np.dtype(index_dtype)])


def reduction(op: str) -> Callable[..., int]:
    return lambda b, args, out, axes: b.add(op, args, ints(sorted(axes)))


CONTROL = {"scan": scan, "while": while_loop, "cond": cond, "custom_linear_solve": linear_solve}

# primitive: how to build it, and the parameters that this understands
TRANSLATIONS: dict[str, tuple[Callable[..., Any], str]] = {
    "stop_gradient": (lambda b, args, out: args, ""),
    "copy": (lambda b, args, out: args, ""),
    "name": (lambda b, args, out, name: args, "name"),
    "convert_element_type": (lambda b, args, out, new_dtype: b.convert(args[0], out.dtype), "new_dtype"),
    "integer_pow": (lambda b, args, out, y: b.add("integer_pow", args, int(y)), "y"),
    "round": (
        lambda b, args, out, rounding_method: b.add("round_even" if rounding_method else "round_away", args),
        "rounding_method",
    ),
    "clamp": (lambda b, args, out: b.map("minimum", [b.map("maximum", args[:2], out), args[2]], out), ""),
    "one_minus_square": (one_minus_square, ""),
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
    "pad": (pad, "padding_config"),
    "concatenate": (lambda b, args, out, dimension: b.add("concatenate", args, int(dimension)), "dimension"),
    "stack": (stack, "axis"),
    "split": (split, "sizes axis"),
    "unstack": (unstack, "axis"),
    "dot_general": (dot_general, "dimension_numbers precision preferred_element_type"),
    "gather": (gather, "dimension_numbers slice_sizes mode fill_value"),
    "scatter-add": (scatter_add, "dimension_numbers mode"),
    "triangular_solve": (triangular_solve, "left_side lower transpose_a unit_diagonal"),
    **{op: (position(op), "axes index_dtype") for op in OPS if "position" in OPS[op].tags},
    **{op: (reduction(op), "axes") for op in OPS if "reduction" in OPS[op].tags},
}
