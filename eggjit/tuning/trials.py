"""Runs programs on made-up arguments, to compare their results and their times."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eggjit.extract.cost import stored_by_xla
from eggjit.ir import DTYPES, Builder, Program, Type, lower
from eggjit.ir.spec import parse_spec
from eggjit.targets import Target

POOL = 1_000_003  # random numbers, repeated to fill a larger array; a prime, so that its rows differ
ROUNDS = 5
ROUND_SECONDS = 0.002
MEMORY_SHARE = 0.5  # of what is free
SIZE_STEP = 128  # a size shrinks by multiples of this, so that its ragged edge stays as it was
SIZED = {"view": 1, "full": 1, "iota": 0, "one_hot": 0}  # the attribute that holds sizes
# Relative errors, in the norm. They tell a wrong result from a right one, and are no bound on rounding.
TOLERANCE = {"bf16": 1e-1, "f16": 2e-2, "tf32": 2e-2, "f32": 1e-3, "f64": 1e-9}
NOISE_FACTOR = 4

Compiled = Callable[..., Sequence[Any]]


def arguments(program: Program, device: Any, is_positive: bool = False) -> list[Any]:
    """Indices are in range, and masks are mostly true."""
    rng, bound = np.random.default_rng(0), min(indexed_sizes(program), default=8)

    def numbers(kind: Type) -> np.ndarray:
        count, dtype = min(kind.size, POOL), DTYPES[kind.dtype]
        if kind.dtype == "bool":
            return rng.random(count) < 0.9
        if kind.kind in "iu":
            return rng.integers(min(bound, np.iinfo(dtype).max), size=count)
        return rng.uniform(0.1, 0.9, count) if is_positive else rng.standard_normal(count)

    arrays = (np.resize(numbers(kind).astype(DTYPES[kind.dtype]), kind.shape) for kind in program.input_types)
    return [jax.device_put(array, device) for array in arrays]


def indexed_sizes(program: Program) -> list[int]:
    sizes = [node.attrs[0] for node in program.nodes if node.op == "one_hot"]
    for node in program.nodes:
        if node.op in ("gather", "scatter_add", "scatter_set"):
            labels, shape = parse_spec(node.attrs[0]).inputs[0], program.nodes[node.args[0]].type.shape
            sizes += [size for label, size in zip(labels, shape) if label.isdigit()]
        sizes += [size for body in node.bodies for size in indexed_sizes(body)]
    return [size for size in sizes if size]


def compiled(program: Program, device: Any) -> Compiled:
    sharding = jax.sharding.make_single_device_sharding(device)
    types = [jax.ShapeDtypeStruct(kind.shape, DTYPES[kind.dtype], sharding=sharding) for kind in program.input_types]
    return jax.jit(lambda *args: lower(program, args), out_shardings=sharding).lower(*types).compile()


def seconds(function: Compiled, args: Sequence[Any]) -> float:
    """The least of a few rounds. Calls are queued, so that on a GPU dispatching one overlaps running another."""

    def mean(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            results = function(*args)
        jax.block_until_ready(results)
        return (time.perf_counter() - start) / calls

    mean(1)
    if (once := mean(1)) > ROUNDS * 10 * ROUND_SECONDS:
        return once
    return min(mean(min(math.ceil(ROUND_SECONDS / once) + 1, 32)) for _ in range(ROUNDS))


def tolerance_of(program: Program, has_tf32: bool) -> float:
    dtypes = {node.type.dtype for node in program.nodes} | ({"tf32"} if has_tf32 else set())
    return max((TOLERANCE[dtype] for dtype in dtypes & TOLERANCE.keys()), default=0)


def sampled(results: Sequence[Any]) -> list[np.ndarray]:
    """Copies on the host. Of a large array, its start, its end and elements all through it."""
    spread = lambda x: jnp.concatenate([x[:POOL], x[:: len(x) // POOL | 1], x[-POOL:]])
    return [np.asarray(spread(x.reshape(-1)) if x.size > 4 * POOL else x).reshape(-1) for x in results]


def is_finite(results: Sequence[np.ndarray]) -> bool:
    return all(np.isfinite(x.astype(np.float64)).all() for x in results if jnp.issubdtype(x.dtype, jnp.floating))


def nudged(args: Sequence[Any], tolerance: float) -> list[Any]:
    """Floats moved by about as much as rounding moves them."""
    rng = np.random.default_rng(1)

    def nudge(x: Any) -> Any:
        size = max(float(jnp.finfo(x.dtype).eps), tolerance / 100)
        factors = np.resize(1 + size * rng.standard_normal(min(x.size, POOL)), x.shape)
        return jax.device_put((np.asarray(x) * factors).astype(x.dtype), x.sharding)

    return [nudge(x) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in args]


def distance(got: np.ndarray, wanted: np.ndarray) -> float:
    """The relative error in the norm, or the share of integers that differ."""
    if not jnp.issubdtype(wanted.dtype, jnp.floating):
        return float(np.mean(got != wanted))
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    finite = np.isfinite(wanted)
    if not np.array_equal(np.isfinite(got), finite):
        return math.inf
    scale = np.abs(wanted[finite]).max(initial=0) or 1  # or the squares could overflow
    got, wanted = got[finite] / scale, wanted[finite] / scale
    return float(np.linalg.norm(got - wanted)) / max(float(np.linalg.norm(wanted)), 1)


def agree(ours: Compiled, theirs: Compiled, args: Sequence[Any], tolerance: float) -> bool:
    """A result that is all cancellation, or a near-tie, may differ as much as `theirs` does when nudged."""
    wanted = sampled(theirs(*args))
    errors = list(map(distance, sampled(ours(*args)), wanted))
    if max(errors) <= tolerance:
        return True
    noise = map(distance, sampled(theirs(*nudged(args, tolerance))), wanted)
    return all(error <= max(tolerance, NOISE_FACTOR * own) and error < math.inf for error, own in zip(errors, noise))


def fits(program: Program, target: Target, device: Any) -> bool:
    """Whether there is room for all that XLA would store, twice over for the results."""
    stored = sum(node.type.bytes for node, is_stored in zip(program.nodes, stored_by_xla(program, target)) if is_stored)
    return stored + sum(kind.bytes for kind in program.output_types) <= MEMORY_SHARE * free_bytes(device)


def free_bytes(device: Any) -> float:
    if stats := device.memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return 4 << 30  # a CPU does not say


def halved(body: Program) -> Program:
    """A kernel's body with its long axes about half as long. Sizes that were equal still are."""

    def half(size: Any) -> Any:
        return tuple(map(half, size)) if isinstance(size, tuple) else size - size // (2 * SIZE_STEP) * SIZE_STEP

    builder = Builder(Type(half(kind.shape), kind.dtype) for kind in body.input_types)
    values = list(builder.inputs)
    for op, args, attrs, _ in body.nodes[len(values) :]:
        attrs = tuple(half(attr) if k == SIZED.get(op) else attr for k, attr in enumerate(attrs))
        values.append(builder.add(op, [values[k] for k in args], *attrs))
    return builder.finish([values[k] for k in body.outputs])
