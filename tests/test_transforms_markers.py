"""Checkpoints, factors and custom ops."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import eggjit
from eggjit import EggjitError, trace
from eggjit import transforms as T
from eggjit.ir import evaluate

X = np.float32([0.5, -1, 2])
ops = lambda program: [node.op for node in program.walk()]
optimized = lambda program, **options: eggjit.optimize(program, kernels="always", **options).program


def density(x):
    sums = T.checkpoint(jnp.exp(-((x[:, None] - x) ** 2)).sum(1), "sums")
    return sums / sums.sum()


WAYS = {
    "eager": lambda f, x: f,
    "jax.jit": lambda f, x: jax.jit(f),
    "eggjit.jit": lambda f, x: eggjit.jit(f, kernels="always"),
    "optimized": lambda f, x: optimized(trace(f)(x)),
    "from text": lambda f, x: eggjit.parse(str(optimized(trace(f)(x)))),
    "interpreted": lambda f, x: lambda x: evaluate(optimized(trace(f)(x)), [x])[0],
}


@pytest.mark.parametrize("way", WAYS)
def test_collect_and_inject(way):
    run, sums = WAYS[way](density, X), np.exp(-((X[:, None] - X) ** 2)).sum(1)
    assert_allclose(run(X), sums / sums.sum(), 1e-5)  # compiled before any block opens
    with T.collect() as seen:
        run(X), run(X)
    assert_allclose(seen["sums"], [sums, sums], 1e-5)
    with T.inject({"sums": [[1, 1, 2]]}):
        first, second = run(X), run(X)
    assert_allclose(first, [0.25, 0.25, 0.5])
    assert_allclose(second, sums / sums.sum(), 1e-5)


def test_a_checkpoint_lies_between_kernels_and_no_rule_crosses_it():
    before, after = " ".join(ops(optimized(trace(density)(X)))).split("primitive")
    assert "kernel" in before and "kernel" in after
    a, v = np.eye(200, dtype=np.float32), np.ones(200, np.float32)
    program = optimized(trace(lambda a, v: T.checkpoint(a @ a, "square") @ v)(a, v))
    with T.inject({"square": [3 * a]}):
        assert_allclose(program(a, v), 3 * v)


def test_unused_and_repeated_checkpoints_all_fire_in_order():
    def function(x):
        T.checkpoint(x[0], "k"), T.checkpoint(x[0], "k")
        return lax.scan(lambda c, r: (T.checkpoint(c + r, "k"), None), 0.0, x)[0]

    with T.collect() as seen:
        optimized(T.memoize(trace(function)(X)))(X)
    assert_allclose(seen["k"], [0.5, 0.5, 0.5, -0.5, 1.5])


def test_a_checkpoint_fires_for_each_element_and_for_tangents():
    program = trace(lambda x: T.checkpoint(2 * x, "k") * 3)(X[0])
    grid, one = np.arange(6, dtype=np.float32).reshape(2, 3), np.float32(1)
    for transformed, args, hits in [
        (T.batch(T.batch(program, 3), 2), [grid], 2 * grid.ravel()),
        (T.pushforward(program), [(X[0],), (one,)], [1, 2]),
        (T.pullback(program), [(X[0],), one], [1, 3]),
    ]:
        with T.collect() as seen:
            optimized(transformed)(*args)
        assert_allclose(seen["k"], hits)
    with T.inject({"k": [7, 8]}):
        assert_allclose(T.batch(program, 3)(X), [21, 24, 12])


def test_collections_pytrees_and_nested_blocks():
    run = jax.jit(lambda x: T.checkpoint({"a": x}, "k")["a"] + T.checkpoint(x, "k", "debug"))
    with T.collect(...) as outer, T.inject({"k": [5]}, "debug"), T.collect("debug") as inner:
        assert run(1.0) == 6
    assert (outer, inner) == ({"k['a']": [1]}, {"k": [5]})


@pytest.mark.parametrize("wrong", [[1, 2], 0.5, "text", 2**40])
def test_a_misfit_is_reported_and_leaves_later_calls_working(wrong):
    run = jax.jit(lambda k: T.checkpoint(k, "k"))
    with pytest.raises(EggjitError, match="'k' holds i32"), T.inject({"k": [wrong]}):
        run(1)
    with T.inject({"k": [2]}):
        assert run(1) == 2


def scored(x):
    T.factor(0.5)
    total = lax.scan(lambda c, r: (T.factor(jnp.abs(r) * 2) or c + r, r), 0.0, x)[0]
    total = lax.while_loop(lambda t: t < 3, lambda t: T.factor(3.0) or t + 1, total)
    return lax.cond(x[0] > 0, lambda: T.factor(0.25) or total, lambda: -total)


@pytest.mark.parametrize("prepare", [lambda p: p, optimized])
def test_weighted_counts_the_factors_that_ran(prepare):
    program = prepare(T.weighted(prepare(trace(scored)(X))))
    assert_allclose(program(X), (3.5, 0.5 * 8 * 3**2 * 0.25), 1e-5)
    assert_allclose(program(-X), (-3.5, 0.5 * 8 * 3**5), 1e-5)
    assert program(0 * X)[1] == 0
    assert_allclose(T.batch(program, 2)(np.stack([X, -X]))[1], [9, 972], 1e-5)


def test_weighted_and_batch_in_either_order():
    program = trace(lambda x: T.factor(0.5) or T.factor(x * x) or x)(X[0])
    assert_allclose(T.batch(T.weighted(program), 3)(X)[1], 0.5 * X * X, 1e-5)
    assert_allclose(T.weighted(T.batch(program, 3))(X)[1], 0.5, 1e-5)
    assert_allclose(T.weighted(T.pullback(program))((X[2],), X[2])[1], 2, 1e-5)
    with pytest.raises(EggjitError, match="apply `weighted` last"):
        T.pullback(T.weighted(program))


def test_a_long_product_does_not_overflow_on_the_way():
    x = np.float32([1e30] * 4 + [1e-30] * 4)
    assert_allclose(T.weighted(trace(lambda x: lax.map(T.factor, x))(x))(x)[1], 1, 1e-3)


def test_a_factor_that_cannot_be_counted_is_refused():
    function = lambda x: lax.while_loop(lambda t: T.factor(t) or t < 3, lambda t: t + 1, x)
    with pytest.raises(EggjitError, match="cannot count it"):
        T.weighted(trace(function)(1.0))


@pytest.mark.parametrize("varies", [True, False])
@pytest.mark.parametrize("mark", [T.factor, lambda x: T.checkpoint(x, "k")])
def test_a_pullback_runs_an_unused_marker_in_every_step_or_is_refused(mark, varies):
    program = trace(lambda x: lax.map(lambda r: (mark((2 * r if varies else x[2]) ** 2), r * r)[1], x).sum())(X)
    try:
        pulled = T.pullback(program)
    except EggjitError as refusal:  # as on JAX 0.10
        assert not varies and "would run it only once" in str(refusal)
        return
    with T.collect() as seen:
        _, weight = T.weighted(pulled)((X,), np.float32(1))
    assert_allclose(np.prod(seen.get("k", weight)), 64, 1e-5)


def test_a_bad_factor_fails_plain_compiled_and_weighted_runs():
    for bad in (-1, np.inf, np.nan, 1j):
        with pytest.raises(EggjitError, match="a factor is"):
            T.factor(bad)
    # In another process, since JAX raises a failed callback's error again at each later barrier.
    code = """
import jax, numpy as np, eggjit, eggjit.transforms as T
program = eggjit.trace(lambda x: T.factor(x) or x)(np.ones(2, np.float32))
for run in (program, T.weighted(program)):
    try:
        jax.block_until_ready(run(np.float32([-1, -1])))
    except Exception as problem:
        print("a factor is negative" in str(problem))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert done.stdout.split() == ["True", "True"], done.stderr


@T.custom
def sum_of_squares(x):
    return (x * x).sum()


def test_a_custom_op_is_one_node_and_takes_its_rules_from_its_body():
    program = trace(lambda x: sum_of_squares(x) + 1)(X)
    assert "sum_of_squares" in ops(optimized(program)) and eggjit.parse(str(program)) == program
    assert evaluate(program, [X])[0] == program(X) == sum_of_squares(X) + 1 == 6.25
    assert_allclose(T.pullback(program)((X,), np.float32(1))[1][0], 2 * X)
    assert_allclose(T.batch(program, 2, 1)(np.stack([X, 2 * X], 1)), [6.25, 22])
    assert_allclose(eggjit.jit(jax.hessian(sum_of_squares))(X), 2 * np.eye(3))


def test_own_pullback_and_batch_rules_hold_in_any_order():
    @T.custom(name="clipped_scale")
    def scale(x, by):
        return x * by

    scale.set_pullback(lambda primals, result, cotangent: (jnp.clip(cotangent, -1, 1), jnp.zeros_like(primals[1])))
    batches = []

    @scale.set_batch
    def all_at_once(size, is_batched, x, by):
        batches.append((size, is_batched))
        return scale(x, by)

    args, xs = (X, np.float32(2)), np.stack([X, X / 4])
    program = optimized(trace(scale)(*args))
    for p in (program, eggjit.parse(str(program))):  # the op itself carries its rules
        assert_allclose(optimized(T.pullback(p))(args, X)[1][0], [0.5, -1, 1])
    batched = T.batch(program, 2, (0, None))
    assert batches == [(2, (True, False))] and ops(batched).count("clipped_scale") == 1
    assert_allclose(T.pullback(batched)((xs, args[1]), xs)[1][0], np.clip(xs, -1, 1))
    with pytest.raises(EggjitError, match="has a derivative already"):
        scale.set_pushforward(lambda primals, tangents: None)


def test_rule_files_rewrite_from_and_to_a_custom_op(tmp_path):
    rules = tmp_path / "own.rules"
    rules.write_text("rule squares_ignore_sign (exact, replace): sum_of_squares(-x) => sum_of_squares(x)")
    function = lambda x: sum_of_squares(-x)
    result = eggjit.optimize(trace(function)(X), rules=[rules])
    assert ops(result.program) == ["input", "sum_of_squares"] and "squares_ignore_sign" in result.report.rules_fired
    fast = eggjit.jit(function, rules=[rules])
    assert fast(X) == 5.25 and "negate" not in fast.lower(X).as_text()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: T.custom(jnp.exp), "`exp` is taken"),
        (lambda: T.custom(lambda x: x), "no name for an op"),
        (lambda: trace(T.custom(lambda x: (x, x), name="two_results"))(X), "must give one array"),
        (lambda: trace(T.custom(lambda x: T.checkpoint(x, "k"), name="noisy"))(X), "no effects"),
        (lambda: eggjit.parse("def main(x: f32):\n    return sum_of_squares(x, x)"), "cannot take"),
        (lambda: T.checkpoint(X, 1), "are strings"),
        (lambda: T.checkpoint(jax.random.key(0), "k"), "key_data"),
        (lambda: T.inject({"k": X}), "a list of values"),
    ],
)
def test_bad_input_is_refused(attempt, message):
    with pytest.raises(EggjitError, match=message):
        attempt()
