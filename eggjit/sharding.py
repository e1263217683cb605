"""Runs a generated kernel on each shard of arrays that XLA partitions.

A kernel's loops are labelled as in an einsum, and JAX's partitioner decides which labels to split. Each device then
runs the body on its own block, joined by a collective wherever a split loop is reduced. That is optimized anew.
"""

import itertools
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata

from eggjit import compat
from eggjit.ir import DTYPES, OPS, Nest, Node, Program
from eggjit.ir.foreign import abstract
from eggjit.ir.types import enough_bits

Names = tuple[str, ...]  # of mesh axes
RESIZED = ("full", "iota", "view", "move", "pin", "one_hot", "gather")  # besides maps and reductions
RELABELLED = ("view", "move", "pin", "convert")


class Step(NamedTuple):
    """A node with a label for each loop, and for each axis of each operand. A loop of size 1 has none."""

    node: Node
    loops: tuple[int | None, ...]
    reads: tuple[tuple[int | None, ...], ...]

    @property
    def axes(self) -> tuple[int | None, ...]:
        return self.loops[: len(self.node.type.shape)]

    @property
    def labels(self) -> set[int]:
        return {label for labels in (self.loops, *self.reads) for label in labels if label is not None}


def unshared(body: Program) -> tuple[list[Node], list[int]]:
    """Each use of an input, a constant or a count gets its own copy, since `x[:, None] - x` runs over `x` twice."""
    nodes: list[Node] = []
    shared: dict[int, int] = {}

    def use(k: int) -> int:
        if k in shared:
            return shared[k]
        nodes.append(body.nodes[k]._replace(args=tuple(map(use, body.nodes[k].args))))
        return len(nodes) - 1

    for k, node in enumerate(body.nodes):
        if node.args and (node.op not in RELABELLED or node.args[0] in shared):
            shared[k] = use(k)
    return nodes, list(map(use, body.outputs))


@lru_cache(maxsize=256)
def labelled(body: Program) -> tuple[list[Step], list[int]] | None:
    """None if an op cannot run on a block, or if two loops of one op would have to be split alike."""
    nodes, outputs = unshared(body)
    nests, parents = list[Nest](), dict[Any, Any]()

    def root(axis: Any) -> Any:
        while axis in parents:
            axis = parents[axis]
        return axis

    for k, node in enumerate(nodes):
        describe, shape = OPS[node.op].nest, node.type.shape
        nest = describe([nodes[a].type for a in node.args], *node.attrs) if describe else None
        is_known = node.op in RESIZED or OPS[node.op].reducer or "elementwise" in OPS[node.op].tags
        if node.op != "input" and not (nest and is_known):
            return None
        nests.append(nest or Nest(shape, len(shape), ()))
        for arg, read in zip(node.args, nests[k].reads):
            for axis, loop in enumerate(read):
                if loop is not None and loop >= 0 and root((arg, axis)) != root((k, loop)):
                    parents[root((arg, axis))] = root((k, loop))
    numbers: dict[Any, int] = {}
    steps: list[Step] = []
    for k, (node, nest) in enumerate(zip(nodes, nests)):
        label = lambda axis, size: numbers.setdefault(root(axis), len(numbers)) if size > 1 else None
        loops = tuple(label((k, loop), size) for loop, size in enumerate(nest.sizes))
        steps.append(Step(node, loops, tuple(steps[arg].axes for arg in node.args)))
        gathered = [
            steps[arg].axes[a] for arg, read in zip(node.args, nest.reads) for a, n in enumerate(read) if (n or 0) < 0
        ]
        own = [label for label in (*loops, *gathered) if label is not None]
        if len(set(own)) < len(own):
            return None
    return steps, outputs


def can_split(body: Program) -> bool:
    return labelled(body) is not None and bool(body.input_types)


def kernel_call(body: Program, devices: Sequence[Any], lower_region: Callable[..., Any]) -> Callable[..., Any]:
    """`lower_region(jaxpr, context, *args)` optimizes and lowers the work of one device."""
    steps, outputs = labelled(body) or ([], [])
    inputs, results = [step for step in steps if step.node.op == "input"], [steps[k] for k in outputs]
    # XLA may partition later, or on another thread, where the user's `enable_x64` does not hold.
    wide_enough = lambda: enough_bits(step.node.type for step in steps)
    fresh = (f"one{k}" for k in itertools.count())
    spell = lambda side: ", ".join(" ".join(next(fresh) if a is None else f"a{a}" for a in s.axes) for s in side)

    def partition(_: Any, operands: Any, wanted: Any) -> Any:
        mesh, specs = on_one_mesh([*wanted, *operands], devices)
        split = chosen(steps, mesh, list(zip([*results, *inputs], specs)), len(results))
        spec = lambda step: tuple(split.get(label) or None for label in step.axes)
        placed = lambda side: tuple(jax.NamedSharding(mesh, jax.P(*spec(step))) for step in side)
        uses = [(step.node.attrs[0], spec(step)) for step in inputs]

        def on_shards(*blocks: Any) -> tuple[Any, ...]:
            run = lambda *xs: run_block(steps, outputs, split, mesh, (xs[uses.index(use)] for use in uses))
            with compat.plain_settings(), wide_enough():
                jaxpr = jax.make_jaxpr(run)(*(compat.plain(jax.typeof(block)) for block in blocks))
            return tuple(compat.bind_lowering(partial(lower_region, jaxpr), blocks, jaxpr.out_avals))

        return mesh, on_shards, placed(results), placed(inputs)

    whole: Any = custom_partitioning(lambda *xs: tuple(run_block(steps, outputs, {}, None, iter(xs))))
    kept = {None, *(label for step in results for label in step.axes)}
    reduced = tuple(dict.fromkeys(f"a{label}" for step in inputs for label in step.axes if label not in kept))
    rule = f"{spell(inputs)} -> {spell(results)}"
    whole.def_partition(partition, decode_shardings=False, sharding_rule=rule, reduction_factors=reduced)
    # The body is not in the module, so JAX's persistent cache must never take this call for another.
    with set_xla_metadata(eggjit_call=uuid.uuid4().hex), wide_enough():
        jaxpr = jax.make_jaxpr(whole)(*(abstract(step.node.type) for step in inputs))
    lower = lambda context, *args: compat.lower_jaxpr(compat.with_devices(context, devices), jaxpr, args)
    return lambda *xs: compat.bind_lowering(lower, [xs[step.node.attrs[0]] for step in inputs], jaxpr.out_avals)


def on_one_mesh(arrays: Sequence[Any], devices: Sequence[Any]) -> tuple[Any, list[Sequence[Names]]]:
    """A mesh with axes of prime sizes, in an order that can state each array's sharding, and those statements."""
    attempts = []
    for sizes in factorizations(len(devices)):
        mesh = jax.sharding.Mesh(np.reshape(devices, sizes), tuple(f"axis{k}" for k in range(len(sizes))))
        attempts.append((mesh, [compat.spec_on(mesh, x.sharding, x.ndim) for x in arrays]))
        if None not in attempts[-1][1]:
            break
    mesh, specs = min(attempts, key=lambda attempt: attempt[1].count(None))
    return mesh, [spec or () for spec in specs]


def factorizations(count: int) -> Iterator[tuple[int, ...]]:
    for prime in range(2, count + 1):
        if count % prime == 0 and all(prime % smaller for smaller in range(2, prime)):
            yield from ((prime, *rest) for rest in (factorizations(count // prime) if prime < count else [()]))


def chosen(steps: list[Step], mesh: Any, wishes: list[tuple[Step, Sequence[Names]]], first: int) -> dict[Any, Names]:
    """The mesh axes for each label. The first wishes come first, then the largest; no op uses a mesh axis twice."""
    split: dict[Any, Names] = {}
    for step, spec in wishes[:first] + sorted(wishes[first:], key=lambda wish: -wish[0].node.type.bytes):
        for label, names, size in zip(step.axes, spec, step.node.type.shape):
            beside = set().union(*(other.labels for other in steps if label in other.labels))
            taken = {name for other in beside for name in split.get(other, ())}
            free = tuple(itertools.takewhile(lambda name: name not in taken, names))  # noqa: B023
            if free and label not in split and size % math.prod(mesh.shape[name] for name in free) == 0:
                split[label] = free
    return split


def run_block(steps: list[Step], outputs: list[int], split: dict[Any, Names], mesh: Any, inputs: Iterator[Any]) -> Any:
    """One device's part of the work, in JAX."""
    values: list[Any] = []
    local = lambda label, size: size // math.prod(mesh.shape[name] for name in split.get(label, ()))
    start = lambda label, size: lax.axis_index(split[label]) * size if label in split else 0
    for step in steps:
        op, args, attrs, kind = step.node
        xs, shape = [values[k] for k in args], tuple(map(local, step.axes, kind.shape))
        across = tuple(name for label in step.labels - set(step.axes) for name in split.get(label, ()))
        if op == "input":
            value = next(inputs)
        elif op in ("full", "view"):
            value = OPS[op].lower(xs, attrs[0], shape, *attrs[2:])
        elif op == "iota":
            value = lax.iota(DTYPES[kind.dtype], shape[0]) + jnp.astype(
                start(step.axes[0], shape[0]), DTYPES[kind.dtype]
            )
        elif op == "one_hot":
            value = xs[0][..., None] == jnp.arange(shape[-1], dtype=np.int32) + start(step.axes[-1], shape[-1])
        elif op == "gather" and across:
            digits = [(axis, int(d)) for axis, d in enumerate(attrs[0].split(",")[0]) if d.isdigit()]
            spans = {
                d: (start(step.reads[0][a], xs[0].shape[a]), xs[0].shape[a], steps[args[0]].node.type.shape[a])
                for a, d in digits
            }
            value = gathered(xs, attrs[0], spans, across)
        elif "position" in OPS[op].tags and across:
            value = position(
                op, xs[0], attrs[0], attrs[1], start(step.reads[0][attrs[0]], xs[0].shape[attrs[0]]), across
            )
        elif across and OPS[op].reducer == "add":
            wide = [x.astype(np.float32) if kind.dtype in ("f16", "bf16") else x for x in xs]
            value = lax.psum(OPS[op].lower(wide, *attrs), across).astype(xs[0].dtype)
        else:
            value = OPS[op].lower(xs, *attrs)
            value = joined(op, value, across) if across else value
        values.append(value)
    return [values[k] for k in outputs]


def joined(op: str, part: Any, across: Names) -> Any:
    """Finishes a reduction with one result from each device. `pmax` would not keep a NaN."""
    return OPS[op].lower([lax.all_gather(part, across)], (0,))


def position(op: str, x: Any, axis: int, dtype: str, start: Any, across: Names) -> Any:
    found = OPS[op].lower([x], axis, dtype)
    best = jnp.take_along_axis(x, jnp.expand_dims(found, axis), axis, mode="clip").squeeze(axis)
    winner = OPS[op].lower([lax.all_gather(best, across)], 0, "i32")
    return jnp.take_along_axis(lax.all_gather(found + jnp.astype(start, found.dtype), across), winner[None], 0)[0]


def gathered(xs: list[Any], spec: str, spans: dict[int, tuple[Any, int, int]], across: Names) -> Any:
    """Each element comes from the one device that holds it. `spans` has each indexed axis's start, size and whole."""
    indices, masks = [], []
    for digit, (start, size, whole) in sorted(spans.items()):
        index = jnp.clip(xs[digit + 1], 0, min(whole - 1, jnp.iinfo(xs[digit + 1].dtype).max)).astype(np.int32) - start
        indices.append(jnp.clip(index, 0, size - 1))
        masks.append((index >= 0) & (index < size))
    value, (labels, output) = OPS["gather"].lower([xs[0], *indices], spec), spec.split("->")
    bits = (
        value.astype(np.uint8) if value.dtype == bool else lax.bitcast_convert_type(value, f"uint{8 * value.itemsize}")
    )
    for mask, own in zip(masks, labels.split(",")[1:]):
        bits = jnp.where(OPS["view"].lower([mask], tuple(map(output.index, own)), value.shape), bits, 0)
    return lax.psum(bits, across).astype(bits.dtype).view(value.dtype)
