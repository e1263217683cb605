"""GPU kernels, on a GPU where there is one, and else in Pallas's interpreter and lowered for CUDA.

The interpreter checks values and races. Lowering checks layouts and shared memory.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from eggjit.compat import VERSION
from eggjit.importer import import_jaxpr
from eggjit.ir import DTYPES, OPS, Builder, evaluate
from eggjit.ir.elementwise import MAPS
from eggjit.ir.types import KINDS, type_of, widened
from eggjit.lower import gpu
from eggjit.lower.describe import describe, is_short
from eggjit.lower.facts import facts
from eggjit.lower.gpu.choose import TYPES, plans, ranked
from eggjit.lower.gpu.loops import Loop
from eggjit.lower.kernel import Schedule, Unsupported
from eggjit.targets import load_target

H100 = load_target("h100")
HAS_GPU = jax.default_backend() == "gpu"
pytestmark = pytest.mark.skipif(VERSION < (0, 11), reason="GPU kernels need JAX 0.11")


def kernel_of(function, rows, args):
    """The whole function as one kernel. As in a planned one, what is reduced for each row is stored."""
    program = import_jaxpr(jax.make_jaxpr(function)(*args))
    builder = Builder(program.input_types)
    plain, held = list(builder.inputs), list(builder.inputs)
    for node in program.nodes[len(plain) :]:
        plain.append(builder.add(node.op, [held[k] for k in node.args], *node.attrs))
        is_stored = OPS[node.op].reducer and node.op != "einsum" and not is_short(program.nest(node))
        held.append(builder.add("move", plain[-1:], "shared") if is_stored else plain[-1])
    body = builder.finish([plain[k] for k in program.outputs])
    return body, describe(body, tuple(rows) if isinstance(rows, list) else (rows,) * len(body.outputs))


def arrays(dtype, *shapes):
    rng = np.random.default_rng(0)
    is_labels = lambda shape: isinstance(shape, dict)
    labels = lambda shape: rng.integers(-2, shape["below"] + 2, shape["shape"]).astype(np.int32)
    return [labels(s) if is_labels(s) else rng.standard_normal(s).astype(DTYPES[dtype]) for s in shapes]


def distances(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(-1)


def gravity(x, mass):
    d = x[:, None] - x[None]
    return lax.reduce_sum(d * mass[:, None] * lax.rsqrt((d * d).sum(-1)[..., None] + 0.5) ** 3, (1,))


def gaussian(x, v):
    return jnp.exp(-distances(x, x)) @ v


def first_where(found, axis):
    return jnp.where(found, lax.broadcasted_iota(jnp.int32, found.shape, axis), 2**30).min(axis)


def nearest(points, centres):
    d = distances(points, centres)
    return first_where((d == d.min(1)[:, None]) | (d != d), 1)


def logsumexp(x):
    top = x.max(-1)
    top = jnp.where(jnp.isfinite(top), top, 0)
    return jnp.log(jnp.exp(x - top[..., None]).sum(-1)) + top


def softmax(x):
    e = jnp.exp(x - x.max(-1)[..., None])
    return e / e.sum(-1)[..., None]


def cross_entropy(x, labels):
    is_label = labels[:, None] == jnp.arange(x.shape[1])
    picked = jax.vmap(lambda row, k: row.at[k].get(mode="clip", wrap_negative_indices=False))(x, labels)
    return lax.reduce_sum(logsumexp(x) - picked, (0,)), softmax(x) - is_label


def norm_gradient(x, gain, c):
    centred = x - x.mean(1)[:, None]
    scale = lax.rsqrt((centred * centred).mean(1) + 1e-5)[:, None]
    unit, g = centred * scale, c * gain
    return scale * (g - g.mean(1)[:, None] - unit * (g * unit).mean(1)[:, None]), lax.reduce_sum(c * unit, (0,))


def mixture_gradient(means, scales, x):
    z = (x[:, None] - means) * jnp.exp(-0.1 * scales)
    weights = softmax((-0.5 * z * z).sum(-1))[..., None]
    return lax.reduce_sum(weights * z, (0,)), lax.reduce_sum(weights * (z * z - 1), (0,))


def weights_of(q, k, visible):
    i, j = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
    s = jnp.where(visible(i, j), jnp.einsum("hid,hjd->hij", q, k) / 8, -jnp.inf)
    e = jnp.exp(s - s.max(-1)[..., None])
    return e, e.sum(-1)[..., None]


def attention(q, k, v, visible=lambda i, j: j <= i):
    e, total = weights_of(q, k, visible)
    return jnp.einsum("hij,hjd->hid", e / total, v)


def attention_gradient(q, k, v, c):
    e, total = weights_of(q, k, lambda i, j: j <= i)
    dp = jnp.einsum("hid,hjd->hij", c, v)
    ds = (dp / total - (dp * total**-2 * e).sum(-1)[..., None]) * e / 8
    by_key = lambda w, x: lax.dot_general(w, x, (((1,), (1,)), ((0,), (0,))))
    return jnp.einsum("hij,hjd->hid", ds, k), by_key(ds, q), by_key(e / total, c)


ROW, HEAD_AND_ROW = (0,), (0, 1)
# name: the function, its rows, and its operands' shapes for a length n
CASES = {
    "gravity": (gravity, ROW, lambda n: [(n, 3), (n,)]),
    "gaussian": (gaussian, ROW, lambda n: [(n, 3), (n,)]),
    "nearest": (nearest, ROW, lambda n: [(n, 32), (n // 2, 32)]),
    "sinkhorn": (lambda x, y, g: logsumexp(g - distances(x, y)), ROW, lambda n: [(n, 2), (n + 5, 2), (n + 5,)]),
    "softmax": (softmax, ROW, lambda n: [(n // 16, 5 * n)]),
    "long_rows": (softmax, ROW, lambda n: [(2, 100 * n)]),
    "cross_entropy": (cross_entropy, ROW, lambda n: [(n // 8, 2 * n), dict(shape=n // 8, below=2 * n)]),
    "norm_gradient": (norm_gradient, [ROW, (1,)], lambda n: [(n // 4, n), (n,), (n // 4, n)]),
    "mixture_gradient": (mixture_gradient, (2,), lambda n: [(40, 12), (40, 12), (n, 12)]),
    "column_maximum": (lambda x: x.max(0), ROW, lambda n: [(3 * n, n)]),
    "long_sum": (lambda x: lax.reduce_sum(jnp.abs(x), (1,)), ROW, lambda n: [(2, 200 * n)]),
    "any": (lambda x: (x > 2.5).any((1, 2)), ROW, lambda n: [(n // 8, 10, n // 4)]),
    "transposing_map": (lambda x, y: jnp.tanh(x.T) * y, HEAD_AND_ROW, lambda n: [(n, 5), (n,)]),
    "embedding": (lambda t, i: t.at[i].get(mode="clip") * 2, ROW, lambda n: [(50, n), dict(shape=20, below=50)]),
    "dense_gelu": (lambda x, w, b: jax.nn.gelu(x @ w + b), ROW, lambda n: [(n, 2 * n), (2 * n, n + 8), (n + 8,)]),
    "attention": (attention, HEAD_AND_ROW, lambda n: [(2, n, 64)] * 3),
    "window": (
        partial(attention, visible=lambda i, j: (j <= i + 3) & (j > i - 70)), HEAD_AND_ROW,
        lambda n: [(1, 2 * n, 24)] * 3,
    ),
    "attention_gradient": (attention_gradient, [HEAD_AND_ROW, (0, 3), (0, 3)], lambda n: [(1, n, 64)] * 4),
}  # fmt: skip
TOLERANCE = {"f32": 2e-5, "tf32": 3e-3, "bf16": 3e-2, "f16": 4e-3}


def case(name, dtype, n):
    function, rows, shapes = CASES[name]
    args = arrays(dtype, *shapes(n))
    return *kernel_of(function, rows, args), args


def staged(kernel, schedule):
    return jax.jit(lambda *args: gpu.call(kernel, schedule.settings, args))


def assert_close(results, wanted, tolerance):
    for got, want in zip(results, wanted, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        got, want = widened(np.asarray(got)), widened(want)
        if want.dtype.kind != "f":
            np.testing.assert_array_equal(got, want)
            continue
        is_finite = np.isfinite(want)
        np.testing.assert_array_equal(got[~is_finite], want[~is_finite])
        assert np.linalg.norm(got[is_finite] - want[is_finite]) <= tolerance * np.linalg.norm(want[is_finite])


def run(kernel, schedule, args):
    """On the GPU if there is one, and else through the first two gates."""
    if HAS_GPU:
        return staged(kernel, schedule)(*args)
    staged(kernel, schedule).trace(*args).lower(lowering_platforms=("cuda",))
    with gpu.interpreted():
        results = jax.block_until_ready(staged(kernel, schedule)(*args))
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    assert not gpu_callbacks.get_races().races_found
    return results


def schedules(kernel, exact, count):
    """The starting schedule, and then tilings from all through the ranking, which larger sizes would choose."""
    yield (start := gpu.schedule(kernel, H100, exact))
    apart, rng = "apart" in start.settings, np.random.default_rng(0)
    for _ in range(count - 1):
        rankings = [ranked(plan, H100) for plan in plans(kernel, exact, apart)]
        yield start._replace(
            settings=gpu.settings_of([own[rng.integers(len(own))][1] for own in rankings], exact, apart)
        )


def check(body, kernel, args, exact=False, count=1):
    wanted = evaluate(body, args)
    for schedule in schedules(kernel, exact, count):
        dtype = body.input_types[0].dtype
        tolerance = TOLERANCE["tf32" if (dtype, schedule.unit) == ("f32", "matrix") else dtype]
        assert_close(run(kernel, schedule, args), wanted, tolerance)


SLOW = [] if HAS_GPU else [pytest.mark.slow]
QUICK = {"f32": ["long_rows", "cross_entropy", "column_maximum", "any", "embedding", "dense_gelu"]}
QUICK["bf16"] = ["norm_gradient", "transposing_map", "attention", "attention_gradient"]


@pytest.mark.parametrize(
    ("name", "dtype", "n"),
    [
        pytest.param(name, dtype, n, marks=[] if name in QUICK[dtype] else SLOW)
        for name in CASES
        for dtype, n in [("f32", 147), ("bf16", 192)]
    ],
)
def test_results(name, dtype, n):
    check(*case(name, dtype, n))


@pytest.mark.skipif(not HAS_GPU, reason="too slow in the interpreter")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "n"), [("f32", 512), ("bf16", 301), ("f16", 70)])
def test_every_alternative(name, dtype, n):
    check(*case(name, dtype, n), count=4)


@pytest.mark.parametrize(("groups", "stages"), [(1, 4), (2, 3), (3, 2)])
def test_warpgroups_share_a_pipeline(groups, stages):
    body, kernel, args = case("window", "bf16", 101)
    schedule = Schedule(dict(rows=64, columns=32, groups=groups, stages=stages), 0)
    assert_close(run(kernel, schedule, args), evaluate(body, args), TOLERANCE["bf16"])


@pytest.mark.parametrize("name", ["norm_gradient", pytest.param("mixture_gradient", marks=SLOW)])
def test_sums_over_rows_in_one_launch_or_two(name):
    body, kernel, args = case(name, "f32", 64)
    for apart in (False, True):
        own = plans(kernel, False, apart)
        schedule = Schedule(gpu.settings_of([ranked(plan, H100)[0][1] for plan in own], False, apart), 0)
        assert (len(own) > 1) == apart
        assert_close(run(kernel, schedule, args), evaluate(body, args), TOLERANCE["f32"])


@pytest.mark.parametrize(
    ("function", "dtype", "axis"), [(jnp.argmax, "f32", 1), (jnp.argmin, "bf16", 1), (jnp.argmin, "f32", 0)]
)
def test_a_position_takes_one_pass_and_the_first_tie_or_nan(function, dtype, axis):
    x = np.round(arrays("f32", (8, 9001))[0])
    x[0], x[1], x[2, [8000, 5003, 5004]], x[3], x[4, 9000] = np.inf, -np.inf, np.nan, 0, -9
    x[3, 1::2], x[5, 9000] = -0.0, 9
    x = (x if axis else x.T).astype(DTYPES[dtype])
    spread, extreme = partial(jnp.expand_dims, axis=axis), {jnp.argmax: jnp.max, jnp.argmin: jnp.min}[function]
    _, kernel = kernel_of(lambda x: first_where((x == spread(extreme(x, axis))) | (x != x), axis), ROW, [x])
    assert [sum(isinstance(step, Loop) for step in plan.steps) for plan in plans(kernel, False)] == [1]
    np.testing.assert_array_equal(
        run(kernel, gpu.schedule(kernel, H100, False), [x])[0], function(x.astype(np.float32), axis)
    )


def test_attention_to_huge_bfloat16_scores_is_finite():
    _, kernel, (q, k, v) = case("attention", "bf16", 130)
    (got,) = run(kernel, gpu.schedule(kernel, H100, False), [q * q.dtype.type(1e15), k * k.dtype.type(1e15), v])
    assert np.abs(widened(np.asarray(got))).max() <= np.abs(widened(v)).max()


def test_a_rounding_that_is_asked_for_is_kept():
    body, kernel = kernel_of(
        lambda x: jnp.abs(x * 3 - (x * 3).astype(jnp.bfloat16)).sum(1), ROW, args := arrays("f32", (4, 300))
    )
    check(body, kernel, args)


SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-20, 31, 32, 33, 90.0, -90.0]
SPECIAL += [2.0**31, -(2.0**31), 1e30, np.inf, -np.inf, np.nan]
ULPS = {"exp": 2, "exp2": 2, "expm1": 2, "log": 1, "log1p": 1, "tanh": 2, "logistic": 4, "erf": 2, "erfc": 4}
ULPS |= {"sin": 2, "cos": 2, "rsqrt": 2, "pow": 4, "div": 2, "integer_pow": 4}
ULPS |= {"asin": 2, "acos": 2, "atan": 2, "tan": 4, "atan2": 4}
ULPS |= dict.fromkeys(("sinh", "cosh", "asinh", "acosh", "atanh"), 4)


@pytest.mark.parametrize(
    "dtype", ["f32", "i32", "bool", *(pytest.param(t, marks=SLOW) for t in ("bf16", "f16", "u32"))]
)
@pytest.mark.parametrize("exact", [False, True] if HAS_GPU else [True])
def test_every_elementwise_op(dtype, exact):
    """The interpreter has XLA's math functions, so their bounds are checked only on a GPU."""
    rng = np.random.default_rng(0)
    pairs = np.concatenate([np.reshape(np.meshgrid(SPECIAL, SPECIAL), (2, -1)), 4 * rng.standard_normal((2, 2000))], 1)
    with np.errstate(all="ignore"):
        args = list(OPS["convert"].evaluate([pairs], "i32" if dtype == "u32" else dtype).astype(DTYPES[dtype]))
    builder = Builder(map(type_of, args))
    outputs = {name: builder.add(name, [0, 1][:n]) for name, (n, kinds, *_) in MAPS.items() if KINDS[dtype] in kinds}
    outputs.pop("rem" if KINDS[dtype] == "f" else "", None)
    outputs |= {other: builder.add("convert", [0], other) for other in sorted(TYPES - {dtype})}
    if dtype != "bool":
        outputs["integer_pow"] = builder.add("integer_pow", [0], -3 if KINDS[dtype] == "f" else 5)
    body = builder.finish(list(outputs.values()))
    kernel = describe(body, (ROW,) * len(outputs))
    results = run(kernel, gpu.schedule(kernel, H100, exact), args)
    for name, got, want in zip(outputs, results, evaluate(body, args)):
        if type_of(want).kind != "f":
            np.testing.assert_array_equal(got, want, name)
            continue
        limits, ulps = jnp.finfo(want.dtype), 0 if exact and name == "div" else ULPS.get(name, 0)
        got, want = widened(np.asarray(got)), widened(want)
        tolerance = ulps * float(limits.eps) * (1 if HAS_GPU else 30)
        np.testing.assert_allclose(got, want, tolerance, float(limits.tiny) * (ulps > 0 or not HAS_GPU), err_msg=name)
        is_zero = (want == 0) & (got == 0)
        np.testing.assert_array_equal(np.signbit(got[is_zero]), np.signbit(want[is_zero]), name)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("function", [pytest.param(softmax, marks=SLOW), logsumexp])
def test_rescaling_keeps_infinities_and_large_inputs(function, exact):
    (x,) = arrays("f32", (7, 20_000))
    x[0], x[1, :15_000], x[2, 9_000], x[3, 9_000], x[4] = -np.inf, -np.inf, np.inf, np.nan, 1e30 * x[4]
    x[5, :9_000], x[5, 9_000:] = -np.inf, x[5, 9_000:] - 1e4
    body, kernel = kernel_of(lambda x: function(x * 1.7), ROW, [x])
    (got,) = run(kernel, gpu.schedule(kernel, H100, exact), [x])
    np.testing.assert_allclose(got, evaluate(body, [x])[0], 2e-5)


@pytest.mark.parametrize(("name", "passes"), [("sinkhorn", [1]), ("attention", [1]), ("attention_gradient", [2, 1])])
def test_a_maximum_shares_its_pass(name, passes):
    _, kernel, _ = case(name, "bf16", 512)
    assert [sum(isinstance(step, Loop) for step in plan.steps) for plan in plans(kernel, False)] == passes


def test_what_cannot_run_is_refused():
    refused = [(lambda x: x.prod(1), "f32", "multiplying"), (lambda x: x.max(1), "i8", "no i8")]
    for function, dtype, reason in [*refused, (lambda x: lax.rem(x, x + 1), "f32", "remainder")]:
        _, kernel = kernel_of(function, ROW, arrays(dtype, (4, 100)))
        with pytest.raises(Unsupported, match=reason):
            gpu.schedule(kernel, H100, False)
    _, kernel, args = case("softmax", "f32", 64)
    for settings in ({}, dict(rows=3, columns=7), dict(rows=32, columns=8, split=2), dict(rows=32, columns=8, lanes=0)):
        with pytest.raises(Unsupported, match="do not fit"):
            gpu.call(kernel, settings, args)


def test_facts_tell_axes_of_one_size_apart():
    found = facts(kernel_of(norm_gradient, [ROW, (1,)], arrays("bf16", (64, 64), (64,), (64, 64)))[1])
    along_rows, crossing = sorted(found.reductions, key=lambda fact: fact.is_crossing)
    assert (along_rows.accumulators, along_rows.row_reread, along_rows.full_width_output) == (4, True, True)
    assert (crossing.accumulators, crossing.row_axes, crossing.itemsize, crossing.input_itemsize) == (1, (), 4, 2)
