"""Program transforms: what each one means, and that it commutes with `optimize`."""

import threading
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jax import lax

import eggjit
from eggjit import EggjitError, trace
from eggjit import transforms as T
from eggjit.ir import evaluate

X = np.float32([0.5, -1, 2])
ops = lambda program: [node.op for node in program.walk()]
optimized = lambda program, **options: eggjit.optimize(program, kernels="always", **options).program


def assert_close(got, want, tolerance=1e-5):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        assert np.shape(x) == np.shape(y)
        np.testing.assert_allclose(x, y, tolerance, tolerance * np.max(np.abs(y), initial=1))


# Derivatives that are not those of the ops, so that losing one shows.
@jax.custom_jvp
def steep_sine(x):
    return jnp.sin(x)


steep_sine.defjvp(lambda primals, tangents: (steep_sine(*primals), 3 * tangents[0]))


@T.custom
def soft_round(x):
    return jnp.round(x / 64)


@soft_round.set_pushforward
def straight_through(primals, tangents):
    return soft_round(*primals), tangents[0]


STEPS = {
    "product": lambda x, w: x @ w / 2,
    "chain": lambda x, w: x @ (w @ w.T) / 4,
    "softmax": lambda x, w: jax.nn.softmax(x) * 3,
    "pairs": lambda x, w: jnp.exp(-((x[:, None] - w) ** 2).mean(-1)),
    "scan": lambda x, w: lax.scan(lambda c, row: (jnp.tanh(c @ w + row), c), x[0], x)[1],
    "custom_jvp": lambda x, w: steep_sine(x),
    "stop_gradient": lambda x, w: x * lax.stop_gradient(jnp.tanh(x)),
    "custom op": lambda x, w: soft_round(x) + w[0],
    "checkpoint": lambda x, w: T.checkpoint(x, "step"),
}
ones = lambda tree: jax.tree.map(lambda x: np.ones(x.shape, x.dtype), tree)
twice = lambda tree: jax.tree.map(lambda x: np.stack([x, x / 2]), tree)
vjp = lambda f, args, cotangent: ((pair := jax.vjp(f, *args))[0], pair[1](cotangent))
# name: the transform; the same on a function in JAX; its arguments, from the function and the function's
TRANSFORMS = {
    "batch": (lambda p: T.batch(p, 2), jax.vmap, lambda f, args: twice(args)),
    "pushforward": (T.pushforward, lambda f: lambda *pair: jax.jvp(f, *pair), lambda f, args: (args, ones(args))),
    "pullback": (
        T.pullback,
        lambda f: lambda *pair: vjp(f, *pair),
        lambda f, args: (args, ones(jax.eval_shape(f, *args))),
    ),
    "dce": (lambda p: T.dce(p, (True, False)), lambda f: lambda *args: (f(*args)[0], None), lambda f, args: args),
    "schedule": (T.schedule, lambda f: f, lambda f, args: args),
    "memoize": (T.memoize, lambda f: f, lambda f, args: args),
    "weighted": (T.weighted, lambda f: lambda *args: (f(*args), 1.0), lambda f, args: args),
}
recipes = st.lists(st.sampled_from(list(STEPS)), min_size=2, max_size=3, unique=True)
examples = lambda count: settings(
    max_examples=count, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def check_commutes(names, steps, seed):
    def function(x, w):
        for step in steps:
            x = STEPS[step](x, w)
        return x, (x * x).sum() + w.sum()

    rng = np.random.default_rng(seed)
    args = rng.standard_normal((5, 4), np.float32), rng.standard_normal((4, 4), np.float32)
    plain = trace(function)(*args)
    early = optimized(plain)
    for name in names:
        transform, in_jax, arguments = TRANSFORMS[name]
        plain, early, args, function = transform(plain), transform(early), arguments(function, args), in_jax(function)
    expected = jax.jit(function)(*args)
    assert_close(evaluate(plain, jax.tree.leaves(args)), jax.tree.leaves(expected), 1e-3)
    for program in (early, optimized(plain)):
        assert eggjit.validate(program) == []
        assert_close(program(*args), expected, 1e-3)


@pytest.mark.parametrize("name", TRANSFORMS)
@examples(3)
@given(steps=recipes, seed=st.integers(0, 99))
def test_transform_gives_the_same_values_before_and_after_optimize(name, steps, seed):
    check_commutes([name], steps, seed)


@pytest.mark.parametrize("names", [("batch", "pullback"), ("pullback", "pushforward", "batch"), ("dce", "pushforward")])
def test_transforms_nest_and_keep_custom_derivatives(names):
    check_commutes(names, ["custom_jvp", "custom op", "checkpoint", "stop_gradient"], 0)


@pytest.mark.slow
@examples(150)
@given(
    inner=st.lists(
        st.sampled_from(["batch", "pushforward", "pullback", "schedule", "memoize"]), min_size=1, max_size=2
    ),
    last=st.sampled_from([[], ["weighted"]]),
    steps=recipes,
    seed=st.integers(0, 99),
)
def test_nested_transforms_commute_with_optimize(inner, last, steps, seed):
    check_commutes(inner + last, steps, seed)


def test_batch_takes_a_prefix_of_axes_and_repeats_what_does_not_vary():
    function = lambda p, x, *, shift: (p["w"] * x + p["b"] + shift, p["b"])
    program = trace(function)({"w": X, "b": X}, X, shift=X)
    batched = T.batch(program, 2, ({"w": -1, "b": None}, True, False))
    y, b = batched({"w": np.stack([X, 2 * X], 1), "b": X}, np.stack([X, X]), shift=X)
    assert_close((y, b), (np.stack([X * X + 2 * X, 2 * X * X + 2 * X]), np.stack([X, X])))


def test_what_is_not_a_float_has_no_tangent():
    program = trace(lambda x, k: (x[k] * 2, k + 1))(X, np.int32(1))
    args = X, np.int32(1)
    assert_close(T.pushforward(program)(args, (ones(X), None)), ((-2, 2), (2, None)))
    assert_close(T.pullback(program)(args, (np.float32(1), None)), ((-2, 2), (np.float32([0, 2, 0]), None)))


def test_a_program_from_text_transforms_in_its_own_width():
    program = T.pullback(optimized(eggjit.parse("def main(x: f64[3]):\n    return reduce_sum(exp(x), (0,))")))
    assert_close(evaluate(program, [X.astype(float), np.float64(1)])[1], np.exp(X.astype(float)), 1e-14)


def test_dce_reaches_into_loops_and_branches_and_keeps_markers():
    def function(x):
        T.checkpoint(jnp.tanh(x), "kept")
        T.factor(jnp.abs(x))
        a, b = lax.scan(lambda c, r: ((c[0] + r, jnp.sin(c[1])), None), (x[0], x[0]), x)[0]
        return dict(zip("ab", lax.cond(a > 0, lambda: (a, jnp.cos(b)), lambda: (-a, b))))

    program = T.dce(trace(function)(X), {"a": True, "b": False})
    assert_close(program(X), {"a": 2.0, "b": None})
    assert {"sin", "cos", "tanh", "abs"} & set(ops(program)) == {"tanh", "abs"}


def test_static_arguments_hold_through_optimize_and_transforms():
    function = lambda x, how: getattr(jnp, how["name"])(x) ** how["power"]
    how = {"name": "sin", "power": 2}
    program = optimized(T.specialize(function, (False, True))(X, how))
    assert len(program.input_types) == 1
    assert_close(program(X, how), np.sin(X) ** 2)
    assert_close(T.batch(program, 2)(twice(X), how), np.sin(twice(X)) ** 2)
    assert_close(T.pullback(program)((X, how), ones(X))[1], (np.sin(2 * X), dict.fromkeys(how)))
    assert_close(jax.grad(lambda x: program(x, how).sum())(X), np.sin(2 * X))
    for other in ({"name": "cos"}, {"power": 2.0}, {"power": X}):
        with pytest.raises(EggjitError, match="traced with the static argument"):
            program(X, how | other)
    with pytest.raises(EggjitError, match="pass static ones too"):
        program(X)


def test_fold_leaves_constants_and_refuses_a_dynamic_value():
    def function(x, dynamic):
        with T.fold():
            table = jnp.exp(x if dynamic else jnp.arange(3.0))
            assert float(table[0]) == 1
        return x * table

    assert ops(trace(lambda x: function(x, False))(X)) == ["input", "constant", "mul"]
    with pytest.raises(EggjitError, match="known only at run time"):
        trace(lambda x: function(x, True))(X)


def on_host(function, x):
    return jax.pure_callback(function, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def test_levels_follow_operands_and_effects():
    program = trace(lambda x: T.checkpoint(jnp.sin(x), "a") + T.checkpoint(jnp.cos(x), "b"))(X)
    named = [[program.nodes[k].op for k in level] for level in T.levels(program)]
    assert named == [["sin", "cos"], ["primitive"], ["primitive"], ["add"]]


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_independent_host_calls_run_at_the_same_time(in_a_loop):
    meeting = threading.Barrier(3, timeout=30)  # it breaks unless all three calls are under way together

    def meet(x):
        meeting.wait()
        return np.asarray(x) * 2

    def step(x):
        return on_host(np.negative, on_host(meet, x) + on_host(meet, jnp.sin(x + 1)) * on_host(meet, -x))

    function = (lambda x: lax.map(step, x[None])[0]) if in_a_loop else step
    program = optimized(T.schedule(trace(function)(X)))
    assert ops(program).count("primitive") == 2
    assert_close(program(X), -(2 * X - 4 * X * np.sin(X + 1)))


def test_schedule_keeps_apart_calls_with_effects_between_them():
    def function(x):
        first = T.checkpoint(on_host(np.negative, x), "a")
        return first + on_host(np.abs, T.checkpoint(x, "b"))

    with T.collect() as seen:
        assert_close(T.schedule(trace(function)(X))(X), abs(X) - X)
    assert list(seen) == ["a", "b"]


def test_memoize_merges_equal_calls_and_remembers_by_bits():
    calls = Counter()

    def slow(x):
        calls[np.asarray(x).tobytes()] += 1
        return np.copysign(np.float32(1), x)

    function = lambda x: on_host(slow, x[0]) + on_host(slow, x[0]) + lax.map(lambda y: on_host(slow, y), x)
    x = np.float32([0, -0.0, 0])
    program = T.memoize(trace(function)(x))
    assert ops(program).count("primitive") == 2
    for _ in range(2):
        assert_close(program(x), np.float32([3, 1, 3]))
    assert list(calls.values()) == [1, 1]


def test_tags_add_up_and_survive_transforms_and_fusion():
    def function(x, a, v):
        with T.tag("model"):
            with T.tag("pairs"):
                k = jnp.exp(-((x[:, None] - x) ** 2))
            y = k @ (a @ v)
        with T.tag("order"):
            return jnp.sort(y)

    program = trace(function)(np.ones(300, np.float32), np.ones((300, 9), np.float32), np.ones(9, np.float32))
    named = lambda p: {name: [p.nodes[k].op for k in found] for name, found in T.tagged(p).items()}
    pairs = ["sub", "integer_pow", "neg", "exp"]
    assert named(program) == {"pairs": pairs, "model": [*pairs, "einsum", "einsum"], "order": ["sort"]}
    assert named(T.batch(program, 2)) == named(program)
    result = eggjit.optimize(program, kernels="always")
    fused = named(result.program)
    assert result.report.to_dict()["tags"] == T.tagged(result.program)
    assert (fused["pairs"], fused["order"]) == (["kernel"], ["sort"])
    assert "exp" in named(T.pullback(program))["pairs"]


def test_walk_shows_each_op_and_takes_substitutes():
    program = trace(lambda x: {"y": jnp.sin(x) + x})(X)
    *steps, (end, result) = T.walk(program, X)
    assert [step.node.op for step, _ in steps] == ["sin", "add"] and end is None
    assert_close(result, program(X))
    walker = T.walk(program, X)
    step, inputs = next(walker)
    assert_close(walker.send(step.run(inputs) * 0)[1], [0 * X, X])
    assert_close(next(walker), (None, {"y": X}))
    walker = T.walk(program, X)
    next(walker)
    with pytest.raises(EggjitError, match=r"`sin` is f32\[3\], and was given f32\[2\]"):
        walker.send(X[:2])


def test_walk_steps_over_kernels_and_loops():
    program = optimized(trace(lambda x: lax.fori_loop(0, 2, lambda _, y: jax.nn.softmax(y), x) / x.sum())(X))
    assert_close(list(T.walk(program, X))[-1][1], program(X))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda p: T.batch(jnp.sin, 2), "expected a Program"),
        (lambda p: T.batch(p, -1), "no size"),
        (lambda p: T.batch(p, 2, 2), "cannot take a batch on the axis 2"),
        (lambda p: T.batch(p, 2, (0, 0)), "`in_axes` does not fit"),
        (lambda p: T.dce(p, (True, False)), "`used` does not fit"),
        (lambda p: T.schedule(p, 0), "`threads`"),
        (lambda p: T.memoize(p, None), "`size`"),
        (lambda p: T.specialize(jnp.sin, True)(X), "hashable"),
        (lambda p: T.tag("a/b").__enter__(), "no name for a tag"),
        (lambda p: next(T.walk(p, X, X)), "do not nest"),
        (lambda p: next(T.walk(p, X[:1])), r"argument 0 is f32\[3\]"),
    ],
)
def test_bad_input_is_refused(attempt, message):
    with pytest.raises(EggjitError, match=message):
        attempt(trace(jnp.sin)(X))
