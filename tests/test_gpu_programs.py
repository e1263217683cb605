"""Whole programs, optimized for an H100, through three gates that need no GPU, or on a GPU where there is one.

1. Pallas's interpreter checks values and races.  2. Lowering for CUDA checks layouts and shared memory.
3. Compiling for a described H100 checks registers. That needs the CUDA plugin and nvcc.
"""

import importlib.util
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import eggjit
from benchmarks.gpu_structure import DTYPES, SCALES, Types, gpu_structure
from benchmarks.settings import Settings
from benchmarks.traps import TRAPS
from benchmarks.workloads import WORKLOADS, Inputs, cross_entropy, transformer, transformer_weights
from eggjit.check import disagreement, strategies
from eggjit.compat import VERSION
from eggjit.ir import lower
from eggjit.ir.program import without_kernels
from eggjit.lower import gpu
from eggjit.timing import agrees

HAS_GPU = jax.default_backend() == "gpu"
pytestmark = pytest.mark.skipif(VERSION < (0, 11), reason="GPU kernels need JAX 0.11")
FIRST = ["gravity", "gaussian_kernel_matvec"]
MODELS = ["transformer_forward", "transformer_training_step"]
WITHOUT_TENSOR_CORES = ["gaussian", "nearest", "sinkhorn", "softmax", "cross_entropy", "norm_gradient", "any"]
WITHOUT_TENSOR_CORES += ["mixture_gradient", "column_maximum", "long_sum", "transposing_map", "embedding"]
compiles = pytest.mark.skipif(
    HAS_GPU or not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the CUDA plugin, and no GPU"
)


def output_of(*command):
    root = Path(__file__).parent.parent
    return subprocess.run([sys.executable, *command], cwd=root, stdout=subprocess.PIPE, check=True).stdout.splitlines()


def slow_without_gpu(*values):
    return pytest.param(*values, marks=[] if HAS_GPU else [pytest.mark.slow])


def optimized(program, kernels="always", numerics="stable"):
    return eggjit.optimize(program, target="h100", kernels=kernels, numerics=numerics, tune=False)


def run(program, args):
    staged = lambda: jax.jit(lambda *xs: lower(program, xs))
    if HAS_GPU:
        return staged()(*args)
    staged().trace(*args).lower(lowering_platforms=("cuda",))
    with gpu.interpreted():
        results = jax.block_until_ready(staged()(*args))
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    assert all(node.op != "kernel" for node in program.walk()) or not gpu_callbacks.get_races().races_found
    return results


def through_kernels(function, args):
    program, report = optimized(eggjit.trace(function)(*args))
    return jax.tree.structure(jax.eval_shape(function, *args)).unflatten(run(program, jax.tree.leaves(args))), report


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (name, dtype) if dtype == "float32" and name in FIRST else slow_without_gpu(name, dtype)
        for name in SCALES
        for dtype in DTYPES
    ],
)
def test_workload_is_right(name, dtype):
    function, args = WORKLOADS[name].build(Inputs(0.53 if HAS_GPU else 0.037, dtype=dtype))
    with jax.default_matmul_precision(None if HAS_GPU or dtype != "float32" else "highest"):  # a CPU has no TF32
        result, report = through_kernels(function, args)
    assert report.kernels and agrees(result, function, args)


@pytest.mark.parametrize("dtype", list(map(slow_without_gpu, DTYPES)))
def test_a_transformers_attention_norms_and_loss_are_right(dtype):
    inputs = Inputs(dtype=dtype)
    args = transformer_weights(inputs, 1, 64, 96), inputs.labels(70, 96), inputs.labels(70, 96)
    step = jax.value_and_grad(lambda weights, tokens, labels: cross_entropy(transformer(weights, tokens), labels))
    with jax.default_matmul_precision(None if HAS_GPU or dtype != "float32" else "highest"):  # a CPU has no TF32
        program = optimized(eggjit.trace(step)(*args)).program
    bodies = [node.attrs[0] for node in program.walk() if node.op == "kernel"]
    having = lambda op: {body for body in bodies if any(node.op == op for node in body.nodes)}
    assert len(having("exp")) >= 2 and having("rsqrt")
    results = run(without_kernels(program, having("exp") | having("rsqrt")), jax.tree.leaves(args))
    assert agrees(jax.tree.structure(jax.eval_shape(step, *args)).unflatten(results), step, args)


@pytest.mark.skipif(not HAS_GPU, reason="too slow in the interpreter")
@pytest.mark.parametrize("name", TRAPS)
def test_trap_is_avoided(name):
    function, _, args, check = TRAPS[name]
    assert check(through_kernels(function, args)[0], function, args)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", SCALES)
def test_a_large_workload_gets_kernels_and_no_square_value(name, dtype):
    function, args = WORKLOADS[name].build(Types(SCALES[name], dtype=dtype))
    program, report = optimized(eggjit.trace(function)(*args), "auto")
    assert report.kernels
    made = [part for node in program.nodes for part in (node.type, *node.type.parts) if part.kind != "?"]
    assert max(kind.size for kind in made) <= max(kind.size for kind in program.input_types)


@pytest.mark.parametrize(
    ("numerics", "examples"), [("stable", 8), slow_without_gpu("exact", 60), slow_without_gpu("stable", 60)]
)
def test_random_programs(numerics, examples):
    @settings(max_examples=examples, deadline=None, derandomize=True, database=None, suppress_health_check=HealthCheck)
    @given(st.data())
    def check(data):
        program = data.draw(strategies.programs(dtypes=("f32", "f32", "bf16", "i32"), lengths=(3, 17, 1, 40, 64, 130)))
        args = data.draw(strategies.inputs(program, finite=True))
        with jax.default_matmul_precision("highest"):
            results = run(optimized(program, numerics=numerics).program, args)
        assert not disagreement(program, args, list(map(np.asarray, results)), numerics)

    check()


@compiles
@pytest.mark.parametrize(
    "cases",
    [
        ["gravity:f32:147:2", "norm_gradient:bf16:148:2", "wgmma_layout:bf16:147", "maps:f32"],
        slow_without_gpu([f"maps:{dtype}" for dtype in ("bf16", "f16", "i32", "u32", "bool")]),
        *(slow_without_gpu([f"{name}:f32:147:3", f"{name}:bf16:192:3"]) for name in WITHOUT_TENSOR_CORES),
    ],
    ids=lambda cases: cases[0],
)
def test_the_compiled_ptx_is_right_in_an_emulator(cases):
    assert len(output_of("tests/emulated/kernels.py", *cases)) == len(cases)


@compiles
@pytest.mark.parametrize(
    "names",
    [FIRST, *(slow_without_gpu([name]) for name in [*SCALES, *MODELS] if name not in FIRST)],
    ids="-".join,
)
def test_compiled_for_an_h100_nothing_spills(names):
    rows = list(gpu_structure(Settings(only=tuple(names))))
    assert len(rows) == len(DTYPES) * len(names)
    for row in rows:
        assert row["generated"] and row["registers"] and not row["spilled_bytes"] and not row["is_serialized"], row
        assert row["eggjit"]["kernels"] <= row["baseline"]["kernels"], row
