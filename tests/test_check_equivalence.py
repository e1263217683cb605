"""The running error bound, and `assert_equivalent`."""

import subprocess
import sys
from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import eggjit
from eggjit.check import assert_equivalent, disagreement, error_bounds
from eggjit.check.arrays import Recipe
from eggjit.check.oracle import first_mismatch
from eggjit.check.random_programs import random_program
from eggjit.check.signatures import Dice
from eggjit.ir import Builder, Type, evaluate

RNG = np.random.default_rng(0)
A, B, C = RNG.standard_normal((3, 3, 3), np.float32)
V = A[0]
INDICES = np.array([0, 2, 2], np.int32)


def softmax(x):
    e = jnp.exp(x - x.max())
    return e / e.sum()


def in_float64(program):
    wide = lambda item: "f64" if isinstance(item, str) and item == "f32" else item
    builder = Builder(Type(kind.shape, wide(kind.dtype)) for kind in program.input_types)
    values = list(builder.inputs)
    for op, args, attrs, _ in program.nodes[len(values) :]:
        values.append(builder.add(op, [values[k] for k in args], *map(wide, attrs)))
    return builder.finish([values[k] for k in program.outputs])


def test_the_bound_holds_the_float64_result_and_is_seldom_empty():
    elements = bounded = 0
    for seed in range(300):
        program = random_program(Dice(Random(seed), (2, 3, 5), ("f32",), is_tame=True), 12)
        if any(node.op == "constant" for node in program.nodes):
            continue
        for style in ("ordinary", "cancelling", "aligned"):
            args = Recipe(style, (), seed).inputs(program)
            wide = evaluate(in_float64(program), [x.astype(float) if x.dtype == np.float32 else x for x in args])
            assert not first_mismatch(error_bounds(program, args, over_reals=True), wide), f"{seed} {style}\n{program}"
            for bound in error_bounds(program, args):
                elements, bounded = elements + bound.error.size, bounded + (~np.isinf(bound.error)).sum()
    assert bounded > 0.85 * elements


def test_the_bound_of_a_product_is_a_few_roundings_of_its_magnitudes():
    (bound,) = error_bounds(eggjit.trace(jnp.matmul)(A, B), [A, B])
    roundings = bound.error / (abs(A) @ abs(B) * np.finfo(np.float32).eps)
    assert ((roundings > 1) & (roundings < 8)).all()


def test_only_a_structural_zero_may_stop_a_nan():
    table = np.array([[1, 2], [np.nan, 4], [5, 6]], np.float32)
    picked = eggjit.trace(lambda i, t: jax.nn.one_hot(i, 3) @ t)(INDICES, table)
    assert disagreement(picked, [INDICES, table], [table[INDICES]]) is None
    assert "should be nan" in disagreement(picked, [INDICES - 1, table], [np.zeros((3, 2), np.float32)])
    weights = np.eye(3, dtype=np.float32)[INDICES]
    assert "should be nan" in disagreement(eggjit.trace(jnp.matmul)(weights, table), [weights, table], [table[INDICES]])


@pytest.mark.parametrize(("dtype", "size", "may_overflow"), [(np.float32, 1e25, True), (np.float16, 300, False)])
def test_only_a_wide_product_may_overflow_elsewhere(dtype, size, may_overflow):
    args = [np.full((1, 1), n, dtype) for n in (1 / size, size, size)]
    program = eggjit.trace(lambda a, b, c: a @ b @ c)(*args)
    assert (disagreement(program, args, [np.full((1, 1), np.inf, dtype)]) is None) == may_overflow


SAME = {
    "regrouped": (lambda a, b, c: a @ b @ c, lambda a, b, c: a @ (b @ c), A, B, C),
    "gathered": (lambda t: jax.nn.one_hot(jnp.arange(2), 3) @ t, lambda t: t[:2], A),
    "scanned": (lambda a: lax.scan(lambda s, x: (s + x, x * 2), jnp.zeros(3), a)[1], lambda a: a + a, A),
    "looped": (lambda x: lax.while_loop(lambda y: y.sum() < 99, lambda y: y * 2, x), lambda x: x * 64, np.ones(3)),
    "branched": (lambda x: lax.cond(x[0] > 0, jnp.sin, abs, x), lambda x: jnp.where(x[0] > 0, jnp.sin(x), abs(x)), V),
    "foreign": (lambda x: jnp.sort(x * 3), lambda x: jnp.sort(x) * 3, V),
    "nested": (lambda p: {"y": p["w"] * p["s"]}, lambda p: {"y": p["s"] * p["w"]}, {"w": A, "s": 2.0}),
    "keyed": (lambda k, x: x + jax.random.normal(k), lambda k, x: jax.random.normal(k) + x, jax.random.key(0), V),
    "split": (jax.random.split, lambda k: jax.random.split(k, 2), jax.random.key(0)),
    "abstract": (lambda x: x * 2, lambda x: x + x, jax.ShapeDtypeStruct((2,), jnp.float32)),
    "compiled": (softmax, eggjit.jit(softmax, kernels="always"), V),
}  # fmt: skip
DIFFERENT = {
    "commuted": (lambda a, b: a @ b, lambda a, b: b @ a, A, B),
    "distributed": (lambda a, b, c: (a - b) @ c, lambda a, b, c: a @ c - b @ c, A, B, C),
    "unshifted": (softmax, lambda x: jnp.exp(x) / jnp.exp(x).sum(), V),
    "one_pass": (jnp.var, lambda x: (x * x).mean() - x.mean() ** 2, V),
    "narrowed": (lambda x: x * 3, lambda x: (x.astype(jnp.bfloat16) * 3).astype(x.dtype), V),
    "wrapped": (lambda i: i * 2 // 2, lambda i: i, INDICES),
    "scanned": (lambda a: lax.scan(lambda s, x: (s + x, s), jnp.zeros(3), a)[1], lambda a: a.cumsum(0), A),
    "foreign": (lambda x: jnp.sort(x * 3), lambda x: x * 3, V),
    "key": (lambda k: jax.random.fold_in(k, 1), lambda k: k, jax.random.key(0)),
    "shape": (lambda x: x, lambda x: x[None], V),
    "tree": (lambda x: {"a": x}, lambda x: {"b": x}, V),
}


@pytest.mark.parametrize("name", SAME)
def test_equivalent_functions_pass(name):
    assert_equivalent(*SAME[name])


@pytest.mark.parametrize("name", DIFFERENT)
def test_other_functions_fail(name):
    with pytest.raises(AssertionError, match="the two"):
        assert_equivalent(*DIFFERENT[name])


@pytest.mark.parametrize(
    ("g", "passes"),
    [
        (lambda x: x[::-1][::-1], ("exact", "stable", "fast")),
        (lambda x: x + 0, ("stable", "fast")),
        (lambda x: jnp.log(jnp.exp(x)), ("fast",)),
        (jnp.abs, ()),
    ],
)
@pytest.mark.parametrize("numerics", ["exact", "stable", "fast"])
def test_each_class_allows_more(g, passes, numerics):
    if numerics in passes:
        assert_equivalent(lambda x: x, g, V, numerics=numerics)
    else:
        with pytest.raises(AssertionError, match=r"output 0 at \[\d\] is .*\nx0 = "):
            assert_equivalent(lambda x: x, g, V, numerics=numerics)


def test_programs_need_no_examples():
    program = eggjit.trace(lambda p: softmax(p["a"] @ p["b"]))({"a": A, "b": V})
    assert_equivalent(program, eggjit.optimize(program, kernels="always").program)
    parsed = lambda op: eggjit.parse(f"def main(x: f64[2]):\n    y: f64[2] = {op}(x)\n    return y")
    assert_equivalent(parsed("abs"), jnp.abs)
    with pytest.raises(AssertionError):
        assert_equivalent(parsed("abs"), parsed("neg"))


def test_bad_options_are_refused():
    with pytest.raises(eggjit.EggjitError, match="did you mean `stable`"):
        assert_equivalent(abs, abs, V, numerics="stabel")
    with pytest.raises(ValueError, match="needs arrays"):
        assert_equivalent(abs, abs, jax.ShapeDtypeStruct((2,), jnp.float32), trials=0)


def test_comparing_needs_neither_hypothesis_nor_z3():
    code = "import sys, eggjit.check; assert not {'hypothesis', 'z3', 'egglog'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("pick", [jnp.maximum, jnp.minimum, lambda x, y: jnp.stack([x, y]).max(0)])
def test_either_of_two_subnormals_may_be_the_extreme(pick):
    x, y = (np.array(row, jnp.bfloat16) for row in ([-9e-41, 9e-41, 9e-41, 0], [-0.0, 0, -2e-40, 0]))
    program = eggjit.trace(pick)(x, y)
    assert [disagreement(program, [x, y], [found]) for found in (x, y, jax.jit(pick)(x, y))] == [None] * 3
    assert "at [3]" in disagreement(program, [x, y], [np.full_like(x, x[1])])
