"""Loops, repeated blocks and the choice of kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import eggjit
from benchmarks.applications import APPLICATIONS
from benchmarks.workloads import WORKLOADS, Inputs, causal_attention, cross_entropy, squared_distances
from eggjit.extract.cost import stored_by_xla
from eggjit.extract.regions import distinct_blocks
from eggjit.ir import evaluate
from eggjit.targets import load_target
from eggjit.timing import agrees

rng = np.random.default_rng(0)
normal = lambda *shape: rng.standard_normal(shape).astype(np.float32)
f32 = lambda *shape: jax.ShapeDtypeStruct(shape, jnp.float32)


def optimized(function, *args, **options):
    return eggjit.optimize(eggjit.trace(function)(*args), **options).program


def only(program, op):
    (node,) = (node for node in program.nodes if node.op == op)
    return node


def largest_stored(program):
    stored = stored_by_xla(program, load_target("cpu"))
    return max(node.type.size for node, is_stored in zip(program.nodes, stored) if is_stored)


def iterate(length):
    def run(a, v):
        return lax.scan(lambda v, _: (jnp.tanh(a.T @ a @ v / len(a)), None), v, length=length)[0]

    return run


@pytest.mark.parametrize(("length", "products_in_body"), [(2, 2), (1000, 1)])
def test_a_gram_matrix_is_formed_only_for_a_long_loop(length, products_in_body):
    args = normal(1024, 128), normal(128)
    program = optimized(iterate(length), *args, kernels="never")
    assert [node.op for node in only(program, "scan").attrs[0].nodes].count("einsum") == products_in_body
    assert agrees(program(*args), iterate(length), args)


def test_invariant_work_leaves_a_while_loop_but_effects_stay():
    seen = []

    def run(a, limit):
        def step(state):
            jax.debug.callback(seen.append, limit)
            return state[0] + 1, state[1] + jnp.exp(a)

        return lax.while_loop(lambda state: state[0] < limit, step, (0, jnp.zeros_like(a)))[1]

    a = normal(64)
    program = optimized(run, a, 3)
    assert "exp" not in [node.op for node in only(program, "while_loop").attrs[1].nodes]
    np.testing.assert_allclose(program(a, 3), 3 * np.exp(a), 1e-5)
    np.testing.assert_array_equal(program(a, 0), 0)
    jax.effects_barrier()
    assert len(seen) == 3


def test_a_large_cheap_invariant_is_not_kept():
    def run(x, v):
        return lax.scan(lambda v, _: (jnp.exp(-squared_distances(x, x)) @ v, None), v, length=50)[0]

    assert largest_stored(optimized(run, f32(4096, 3), f32(4096))) == 4096 * 3


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_without_a_carry_runs_on_the_rows_in_use(reverse):
    def run(x):
        return lax.scan(lambda _, row: (None, jnp.cumsum(row)), None, x, reverse=reverse)[1][3:9:2, 1:]

    x = normal(100, 5)
    program = optimized(run, x)
    assert only(program, "scan").attrs[3] == 3
    np.testing.assert_allclose(program(x), run(x), 1e-6)


def test_a_scan_whose_result_is_also_used_whole_keeps_its_length():
    def run(x):
        rows = lax.map(jnp.cumsum, x)
        return rows[:2], rows.sum()

    assert only(optimized(run, normal(100, 5)), "scan").attrs[3] == 100


def deep_gradient(depth):
    def loss(layers, x):
        for a, b in layers:
            x = jnp.tanh(x @ (a @ b))
        return x.sum()

    return jax.grad(loss), ([(normal(256, 2) / 5, normal(2, 256) / 5) for _ in range(depth)], normal(2, 256))


def residual_network(depth):
    def run(layers, x):
        for a, b in layers:
            jax.debug.callback(lambda _: None, x[0, 0], ordered=True)
            x = jnp.tanh(x @ (a @ b) + lax.cumsum(x))
        return x

    return run, deep_gradient(depth)[1]


@pytest.mark.parametrize(
    "build", [deep_gradient, residual_network, lambda _: WORKLOADS["transformer_training_step"].build(Inputs(0.01))]
)
def test_blocks_go_back_together_as_they_were(build):
    function, args = build(60)
    program = eggjit.trace(function)(*args)
    blocks = distinct_blocks(program)
    assert len(blocks.program.nodes) < len(program.nodes)
    assert blocks.assemble(blocks.program) == program


def test_a_repeated_block_is_rewritten_once_and_everywhere():
    function, args = deep_gradient(60)
    program = eggjit.trace(function)(*args)
    result = eggjit.optimize(program)
    assert result.report.egraph_nodes < len(program.nodes)
    assert largest_stored(result.program) < 256 * 256
    for got, wanted in zip(*(evaluate(p, jax.tree.leaves(args)) for p in (result.program, program))):
        np.testing.assert_allclose(got, wanted, atol=1e-3 * abs(wanted).max())


def gaussian_sum(x, v):
    return (jnp.exp(-squared_distances(x, x)) @ v).sum()


STREAMED = {
    "gaussian": (jax.value_and_grad(gaussian_sum), f32(160_000, 3), f32(160_000)),
    "attention": (causal_attention, *[f32(2, 16384, 64)] * 3),
    "attention gradient": (jax.grad(lambda *x: (causal_attention(*x) ** 2).sum(), (0, 1, 2)), *[f32(2, 16384, 64)] * 3),
    "projection": (
        jax.value_and_grad(lambda h, w, y: cross_entropy(h @ w, y), (0, 1)),
        *(f32(8192, 128), f32(128, 32768), jax.ShapeDtypeStruct((8192,), jnp.int32)),
    ),
}


@pytest.mark.parametrize("name", STREAMED)
def test_nothing_larger_than_an_argument_is_stored(name):
    function, *args = STREAMED[name]
    assert largest_stored(optimized(function, *args)) == max(arg.size for arg in args)


@pytest.mark.parametrize("name", APPLICATIONS)
def test_applications_are_right(name):
    function, args = APPLICATIONS[name].build(Inputs(0.11))
    assert agrees(eggjit.jit(function, kernels="always")(*args), function, args)


def recurrence(a, v):
    for _ in range(10):
        v = (a / a.sum()) @ v * len(a)
    return v


def scaled_gram(x, v):
    z = x / abs(x).max()
    return z.T @ (z @ v)


def residuals(x, labels, centres, v):
    return (x - jax.nn.one_hot(labels, len(centres)) @ centres) @ v


points, labels, centres = normal(600, 16), np.arange(600, dtype=np.int32) % 50, 100 * normal(50, 200)
SPOILED_BY_ALGEBRA = {
    "a column of the scores": (lambda q, k: ((s := q @ k.T) > s[:, :1]).sum(1), points, points[::-1]),
    "their diagonal": (lambda q, k: ((s := q @ k.T) >= jnp.diag(s)[:, None]).sum(1), points, points[::-1]),
    "a gather": (lambda q, k, i: ((s := q @ k.T) == s[:, i[:3]][:, :1]).sum(1), points, points[::-1], labels),
    "a column of a softmax": (lambda q, k: jax.nn.softmax(q @ k.T * 1e9)[:, 0], points, points[::-1]),
    "scales in a recurrence": (recurrence, abs(normal(600, 600)), abs(normal(600))),
    "a scale against overflow": (scaled_gram, 1e22 * normal(600, 300), normal(300)),
    "a power of an outer product": (
        lambda t, f: jnp.exp(-((t[:, None] * f) ** 4)).sum(1),
        *(1e-12 * normal(600), 1e12 * normal(500)),
    ),
    "a square that two kernels need": (lambda x: jnp.exp(x * x + -(x * x).max()).sum(1), 1e6 * normal(1500, 2100)),
    "a write through a function": (
        lambda a, v, i: (a @ a @ v).at[i[:9] % 9].apply(jnp.tanh),
        normal(300, 300),
        normal(300),
        labels,
    ),
    "log2 at powers of two": (
        lambda p, a: jnp.floor(jnp.log2(p)) + 0 * (a @ a @ a[0])[:240],
        np.float32(2.0 ** np.arange(-120, 120)),
        normal(300, 300),
    ),
    "exact picks": (residuals, centres[labels] + 1e-3 * normal(600, 200), labels, centres, normal(200)),
}


@pytest.mark.parametrize("name", SPOILED_BY_ALGEBRA)
def test_what_tempting_algebra_would_spoil(name):
    function, *args = SPOILED_BY_ALGEBRA[name]
    np.testing.assert_allclose(eggjit.jit(function)(*args), jax.jit(function)(*args), 1e-3, 1e-5)
