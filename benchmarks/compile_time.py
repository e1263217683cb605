"""The time to optimize a long training step whose layers all differ, with a badly ordered chain in each."""

import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp

import eggjit
from benchmarks.settings import Row, Settings, in_new_process, peak_resident_bytes
from eggjit.ir import Program
from eggjit.timing import load_compilers

LAYERS = (35, 350)  # about 1,000 and 10,000 ops
BATCH, RANK, FIRST_WIDTH = 8, 4, 256


def training_step(layers: int) -> Program:
    """Each layer has its own width, and applies a low-rank matrix as `x @ (a @ b)`."""

    def loss(weights, x):
        for a, b, bias in weights:
            x = jnp.tanh(x @ (a @ b) + bias)
        return (x * x).mean()

    def step(weights, x):
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights, x))

    f32 = lambda *shape: jax.ShapeDtypeStruct(shape, jnp.float32)
    weights = [(f32(n, RANK), f32(RANK, n + 1), f32(n + 1)) for n in range(FIRST_WIDTH, FIRST_WIDTH + layers)]
    return eggjit.trace(step)(weights, f32(BATCH, FIRST_WIDTH))


def layers_with_a_full_matrix(program: Program) -> int:
    shapes = {tuple(sorted(node.type.shape)[-2:]) for node in program.walk()}
    return sum(len(shape) == 2 and shape[0] >= FIRST_WIDTH for shape in shapes)


def measured(layers: int) -> Row:
    load_compilers()
    program = training_step(layers)
    idle, start = peak_resident_bytes(), time.perf_counter()
    result = eggjit.optimize(program)
    return {
        "name": f"{layers} layers",
        "ops": len(program.nodes) - len(program.input_types),
        "seconds": time.perf_counter() - start,
        "peak_bytes": peak_resident_bytes(),
        "idle_bytes": idle,
        "chains": layers_with_a_full_matrix(program),
        "chains_left": layers_with_a_full_matrix(result.program),
        "passes_ms": {timing.name: timing.ms for timing in result.report.passes},
    }


def compile_time(settings: Settings) -> Iterator[Row]:
    if settings.wants("training_step"):
        yield from (in_new_process(measured, settings.inputs().n(layers)) for layers in LAYERS)
