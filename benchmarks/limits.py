"""Each generated kernel, alone, beside this machine's measured memory and arithmetic limits."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import eggjit
from benchmarks.settings import Row, Settings
from benchmarks.speed import medians
from benchmarks.workloads import WORKLOADS
from eggjit.extract.cost import estimate
from eggjit.ir import DTYPES, Builder, Node, Program
from eggjit.targets import load_target, target_at_hand

MATMUL_SIZE = 2048
ROW = 1024  # elements
LEAST_SHARE_OF_TIME = 0.05  # a workload's smaller kernels are not listed


def arithmetic_limit(settings: Settings) -> float:
    """Flops a second in XLA's large matmul."""
    n = max(MATMUL_SIZE, settings.inputs().n(MATMUL_SIZE))
    a = settings.inputs().normal(n, n)
    return 2 * n**3 / medians([(jax.jit(jnp.matmul), [(a, a)])], settings.rounds)[0]


def memory_seconds(read: int, written: int, rounds: int) -> float:
    """The time of XLA's quickest loop that only reads this many bytes and writes that many, so caches count alike."""
    x = jnp.ones((max(1, read // 4 // ROW), ROW), jnp.float32)
    fill = lambda x: jnp.broadcast_to(x[0], (max(1, written // 4 // ROW), ROW))
    loops = [lambda x: (x @ x[0], fill(x)), lambda x: (x.max(1), fill(x))]
    if written <= read:
        loops.append(lambda x: ((x[: written // 4 // ROW] + 1), x[written // 4 // ROW :].max(1)))
    return min(medians([(jax.jit(loop), [(x,)]) for loop in loops], rounds))


def alone(kernel: Node) -> tuple[Program, list[Any]]:
    """A program that only runs the kernel, and arguments for it."""
    builder, rng = Builder(kernel.attrs[0].input_types), np.random.default_rng(0)
    program = builder.finish(builder.items(builder.add("kernel", builder.inputs, *kernel.attrs)))
    return program, [jnp.asarray(rng.uniform(0.5, 1.5, t.shape), DTYPES[t.dtype]) for t in program.input_types]


def limits(settings: Settings) -> Iterator[Row]:
    names = [name for name in WORKLOADS if settings.only or WORKLOADS[name].family == "fusion"]
    target, flops = load_target(target_at_hand()), arithmetic_limit(settings)
    for row, function, inputs in settings.cases(WORKLOADS, names):
        optimized = eggjit.optimize(eggjit.trace(function)(*inputs[0]), target=None).program
        kernels = [alone(node) for node in {n.attrs: n for n in optimized.walk() if n.op == "kernel"}.values()]
        times = medians([(jax.jit(program), [args]) for program, args in kernels], settings.rounds)
        for count, ((program, _), seconds) in enumerate(zip(kernels, times)):
            if seconds < LEAST_SHARE_OF_TIME * sum(times):
                continue
            read, written = (sum(t.bytes for t in types) for types in (program.input_types, program.output_types))
            operations = estimate(program, target).operations
            yield row | {
                "kernel": count,
                "seconds": seconds,
                "bytes": read + written,
                "operations": operations,
                "matmul_flops": flops,
                "memory_share": memory_seconds(read, written, settings.rounds) / seconds,
                "arithmetic_share": operations / flops / seconds,
            }
