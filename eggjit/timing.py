"""Times two jitted functions side by side, and judges a result against float64."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from eggjit.diagnostics import EggjitError
from eggjit.dropin import jit
from eggjit.tracing import trace

Function = Callable[..., Any]
Arguments = Sequence[Any]

ROUND_SECONDS = 0.02  # a quick function is repeated for this long in each round
ERROR_FACTOR = 8
ERROR_FLOOR = {1: 0.1, 2: 2e-3, 4: 1e-5, 8: 1e-12}  # by the float's size in bytes


class Side(NamedTuple):
    seconds: float  # the median of warm calls
    first_call_seconds: float
    temporary_bytes: int  # as XLA counts them


class Comparison(NamedTuple):
    baseline: Side
    eggjit: Side
    speed_up: float  # the median over rounds
    quartiles: tuple[float, float]
    right: bool

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"baseline": self.baseline._asdict(), "eggjit": self.eggjit._asdict()}

    def __str__(self) -> str:
        row = "{:12}{:>12}{:>15}{:>15}".format
        lines = [row("", "a call", "first call", "temporaries")]
        for name, (warm, first, size) in (("jax.jit", self.baseline), ("eggjit.jit", self.eggjit)):
            lines.append(row(name, f"{warm * 1e3:.3f} ms", f"{first:.2f} s", f"{size / 1e6:.1f} MB"))
        verdict = "the results agree" if self.right else "THE RESULTS DIFFER"
        low, high = self.quartiles
        return "\n".join([*lines, f"speed-up {self.speed_up:.2f}x (quartiles {low:.2f} to {high:.2f}); {verdict}"])


def compare(
    function: Function, inputs: Sequence[Arguments], rounds: int = 12, baseline: Function | None = None, **options: Any
) -> Comparison:
    """`eggjit.jit(function, **options)` beside `jax.jit(baseline or function)`, on each set of arguments in turn."""
    inputs = jax.device_put(list(inputs))
    # Fresh lambdas, so that neither side finds the other's trace in a cache.
    pair = jax.jit(lambda *args: (baseline or function)(*args)), jit(lambda *args: function(*args), **options)
    firsts = [first_call(f, inputs[0]) for f in pair]
    sizes = [temporary_bytes(f, inputs[0]) for f in pair]
    times = interleaved([partial(seconds, f, inputs) for f in pair], rounds)
    low, middle, high = np.quantile(np.divide(times[0], times[1]), [0.25, 0.5, 0.75]).tolist()
    theirs, ours = map(Side, map(statistics.median, times), firsts, sizes)
    return Comparison(theirs, ours, middle, (low, high), all(agrees(pair[1](*args), function, args) for args in inputs))


def load_compilers() -> None:
    """Pays what only a process's first compilation costs, so that a first call shows the program's own cost."""
    x = np.eye(64, dtype=np.float32)
    for compiled in (jax.jit, partial(jit, kernels="always")):
        jax.block_until_ready(compiled(lambda x: jnp.exp(x @ x).sum(1))(x))


def seconds(function: Function, inputs: Sequence[Arguments], repeats: int = 1) -> float:
    """The mean time of a call."""
    start = time.perf_counter()
    for _ in range(repeats):
        for args in inputs:
            result = function(*args)
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / repeats / len(inputs)


def first_call(function: Function, args: Arguments) -> float:
    jax.clear_caches()
    return seconds(function, [args])


def temporary_bytes(jitted: Any, args: Arguments) -> int:
    return jitted.lower(*args).compile().memory_analysis().temp_size_in_bytes


def interleaved(timers: Sequence[Callable[[int], float]], rounds: int) -> list[list[float]]:
    """Each timer's seconds in each round. A timer takes a number of repeats, and they take turns to go first."""
    for timer in timers:
        timer(1)
    repeats = [max(1, int(ROUND_SECONDS / timer(1))) for timer in timers]
    times: list[list[float]] = [[] for _ in timers]
    for turn in range(rounds):
        for k in np.roll(range(len(timers)), turn):
            times[k].append(timers[k](repeats[k]))
    return times


def agrees(result: Any, function: Function, args: Arguments) -> bool:
    """Whether `result` is about as near to `function`'s value in float64 as `jax.jit`'s result is."""
    theirs = jax.jit(function)(*args)
    if len({jax.tree.structure(result), jax.tree.structure(theirs)}) > 1:
        return False
    result, theirs = jax.tree.map(as_numbers, (result, theirs))
    # A float64 result is its own reference, so that says nothing of the steps that the function takes in float32.
    is_wide = any(x.dtype in (np.float64, np.complex128) for x in jax.tree.leaves(theirs))
    narrows = is_wide and any(node.type.dtype == "f32" for node in trace(function)(*args).walk())
    judge = partial(is_as_good, least_floor=ERROR_FLOOR[4] if narrows else 0)
    return all(jax.tree.leaves(jax.tree.map(judge, result, theirs, in_float64(function, args, theirs))))


def as_numbers(x: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x)


def widened(x: Any) -> Any:
    if not jnp.issubdtype(jnp.result_type(x), jnp.inexact):
        return x
    return np.asarray(x, np.complex128 if jnp.iscomplexobj(x) else np.float64)


def in_float64(function: Function, args: Arguments, otherwise: Any) -> Any:
    try:
        with jax.enable_x64():
            return jax.tree.map(as_numbers, jax.jit(function)(*jax.tree.map(widened, args)))
    except (TypeError, EggjitError):  # it names a narrow type that wide arguments do not fit, as a loop's carry may
        return otherwise


def is_as_good(got: np.ndarray, theirs: np.ndarray, truth: np.ndarray, least_floor: float = 0) -> bool:
    """The same type and non-finite entries as `theirs`, and at most ERROR_FACTOR times its error."""
    if (got.shape, got.dtype) != (theirs.shape, theirs.dtype):
        return False
    if not jnp.issubdtype(theirs.dtype, jnp.inexact):  # one near-tie of an argmin may fall the other way
        return bool(np.sum(got != truth) <= np.sum(theirs != truth) + (truth.size > 1000))
    limits = jnp.finfo(theirs.dtype)
    floor = max(ERROR_FLOOR[limits.dtype.itemsize], float(limits.eps), least_floor)
    got, theirs, truth = map(widened, (got, theirs, truth))
    finite = np.isfinite(theirs)
    truth = np.where(np.isfinite(truth), truth, theirs)[finite]
    error = lambda x: float(np.linalg.norm(x[finite] - truth))
    allowed = max(ERROR_FACTOR * error(theirs), floor * float(np.linalg.norm(truth)))
    return np.array_equal(got[~finite], theirs[~finite], equal_nan=True) and error(got) <= allowed
