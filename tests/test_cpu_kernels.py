"""Generated CPU kernels against the reference interpreter, between guard pages, at every vector width."""

import ctypes
import mmap
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from eggjit.importer import import_jaxpr
from eggjit.ir import DTYPES, Builder, Type, evaluate
from eggjit.ir.layout import view_axes
from eggjit.lower import cpu
from eggjit.lower.cpu import tuning
from eggjit.lower.cpu.loops import Planner
from eggjit.lower.cpu.runtime import assembly, run_directly
from eggjit.lower.cpu.tasks import generate
from eggjit.lower.cpu.tiling import Settings
from eggjit.lower.cpu.tuning import Machine
from eggjit.lower.describe import describe
from eggjit.lower.kernel import Unsupported
from eggjit.lower.masks import bands
from eggjit.targets import load_target

TARGET = load_target("cpu")
MACHINES = {"avx512": Machine(64, 32), "avx2": Machine(32, 16), "neon": Machine(16, 32, True)}

keep = lax.cbrt  # stands for a move into scratch


def body_of(function, *args):
    with jax.enable_x64(any(x.dtype.itemsize == 8 for x in args)):
        program = import_jaxpr(jax.make_jaxpr(function)(*args))
    b = Builder(program.input_types)
    values = list(b.inputs)
    for op, operands, attrs, _ in program.nodes[len(values) :]:
        op, attrs = ("move", ("cache",)) if op == "primitive" and "cbrt" in attrs[0] else (op, attrs)
        operands = [values[k] for k in operands]
        values.append(operands[0] if op == "item" else b.add(op, operands, *attrs))
    return b.finish([values[k] for k in program.outputs])


def guarded(array, at_end):
    """A copy that touches an unreadable page at one end."""
    page, size = mmap.PAGESIZE, -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    space = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in (0, page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(space.ctypes.data + offset), ctypes.c_size_t(page), 0) == 0
    start = page + (size - array.nbytes if at_end else 0)
    copy = space[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run(kernel, settings, machine, args):
    code = generate(kernel, settings, machine)
    for at_end in (False, True):
        results = [guarded(np.full(t.shape, 77, DTYPES[t.dtype]), at_end) for t in code.results]
        scratch = guarded(np.full(code.scratch_bytes, 255, np.uint8), at_end)  # NaN wherever nothing is stored
        run_directly(code.module, [*(guarded(x, at_end) for x in args), *results], code.tasks, scratch)
    folded = lambda x, op: cpu.REDUCTIONS[op].evaluate([x], (0,)) if op else x
    whole = [folded(x, op).transpose(np.argsort(order)) for x, op, order in zip(results, code.combines, code.orders)]
    return [x.astype(DTYPES[y.type.dtype]) for x, y in zip(whole, kernel.outputs)]


def assert_close(results, expected, what=""):
    for actual, wanted in zip(results, expected, strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        if jnp.issubdtype(wanted.dtype, jnp.floating):
            tolerance = float(jnp.finfo(wanted.dtype).eps) * (4 if wanted.itemsize == 2 else 100)
            actual, wanted = np.float64(actual), np.float64(wanted)
            scale = max(np.abs(wanted[np.isfinite(wanted)]).max(initial=0), 1)
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance * scale, err_msg=str(what))
        else:
            np.testing.assert_array_equal(actual, wanted, err_msg=str(what))


def spread(x):
    return x[..., None]


def weights(q, k, visible=lambda i, j: i >= j, store=keep):
    i, j = (lax.broadcasted_iota(np.int32, (q.shape[-2], k.shape[-2]), axis) for axis in (0, 1))
    s = store(jnp.where(visible(i, j), jnp.einsum("bid,bjd->bij", q, k) / 4, -np.inf))
    p = store(jnp.exp(s - spread(keep(s.max(-1)))))
    return store(p / spread(keep(p.sum(-1))))


def attention(q, k, v, **options):
    return jnp.einsum("bij,bjd->bid", weights(q, k, **options), v)


def attention_gradient(q, k, v, c):
    p, dp = weights(q, k), keep(jnp.einsum("bid,bjd->bij", c, v))
    ds = keep(p * (dp - spread(keep((p * dp).sum(-1)))))
    return jnp.einsum("bij,bjd->bid", ds, k), jnp.einsum("bij,bid->bjd", ds, q), jnp.einsum("bij,bid->bjd", p, c)


def gravity(x, mass):
    d = x[:, None] - x[None]
    return (d * spread(mass * lax.rsqrt((d * d).sum(-1) + 0.5) ** 3)).sum(1)


def nearest(x, c):
    d = keep(((x[:, None] - c[None]) ** 2).sum(-1))
    return lax.select(
        d == spread(keep(d.min(1))), lax.broadcasted_iota(np.int32, d.shape, 1), jnp.full(d.shape, 9999, np.int32)
    ).min(1)


def norm_gradient(x, gain, c):
    centred = x - spread(keep(x.mean(1)))
    scale = spread(keep(lax.rsqrt(keep((centred**2).mean(1)) + 1)))
    y, dy = centred * scale, c * gain
    return scale * (dy - spread(keep(dy.mean(1))) - y * spread(keep((dy * y).mean(1)))), (c * y).sum(0)


def softmax(x):
    p = keep(jnp.exp(x - spread(keep(x.max(1)))))
    return p / spread(keep(p.sum(1)))


def siblings(x, y):
    e = jnp.exp(-((x[:, None] - y) ** 2))
    return (e * y).sum(1) / (1 + e.sum(1))


def picked(x, y):
    rows = jnp.abs(y * 40).astype(np.int32)
    return jnp.take(x, rows, axis=0, mode="clip") * 2


# name: the function, its operands' axes, and for each output its row loops. t has size 3.
CASES = {
    "map": (lambda x, y: jnp.tanh(x) * y + 1, "i i", [(0,)]),
    "outer": (lambda x, y: x[:, None] * y, "i j", [(0,)]),
    "transpose": (lambda x: x.T * 2, "ij", [(0,)]),
    "all_rows": (lambda x, y: x + y.T, "ij ji", [(0, 1)]),
    "columns": (lambda x: x / spread(1 + (x * x).sum(1)), "it", [(0,)]),
    "crossing_columns": (lambda x, y: (x[:, :, None] * y[:, None]).sum(0), "ij it", [(2,)]),
    "total": (lambda x: (lax.reduce_sum(x * x, (0,)), x.max()), "i", [(0,), (0,)]),
    "trace": (lambda a, b: (a * b.T).sum(), "ij ji", [(0,)]),
    "matvec": (lambda a, v: a @ v, "ij j", [(0,)]),
    "vecmat": (lambda a, v: v @ a, "ji j", [(0,)]),
    "crossing_vecmat": (lambda a, v: v @ a, "ij i", [(1,)]),
    "matmul": (lambda a, b: a @ b, "ij jd", [(0,)]),
    "nested_matvec": (lambda a, v: jnp.tanh(a @ v), "ij j", [(0,)]),
    "twice_nested": (lambda a, b: jnp.tanh(jnp.tanh(a @ b.T).sum(1)), "id jd", [(0,)]),
    "dependent": (lambda x: jnp.sqrt(((x - spread(x.mean(1))) ** 2).mean(1)) + x.max(1), "ij", [(0,)]),
    "reused_axis": (lambda x: x - spread(x.mean(1)), "ij", [(0,)]),
    "two_reduced": (lambda x: x.sum((0, 2)), "jid", [(0,)]),
    "batch_crossing": (lambda x: (x.sum(0), x.sum((0, 1)), x.min(1)), "bid", [(2, 0), (1, 2), (0, 2)]),
    "distances": (lambda x, y: ((x[:, None] - y) ** 2).sum(-1), "id jd", [(0,)]),
    "siblings": (siblings, "i j", [(0,)]),
    "gather": (picked, "jd i", [(0,)]),
    "gravity": (gravity, "it i", [(0,)]),
    "nearest": (nearest, "id jd", [(0,)]),
    "softmax": (softmax, "ij", [(0,)]),
    "norm_gradient": (norm_gradient, "ij j ij", [(0,), (1,)]),
    "attention": (attention, "bid bjd bjd", [(0, 1)]),
    "recomputed": (lambda *x: attention(*x, store=lambda s: s), "bid bjd bjd", [(0, 1)]),
    "window": (lambda *x: attention(*x, visible=lambda i, j: (j < i) & (i - j < 40)), "bid bjd bjd", [(0, 1)]),
    "attention_gradient": (attention_gradient, "bid bjd bjd bid", [(0, 1), (0, 3), (0, 3)]),
}


def case(name, sizes, dtype="f32", seed=0):
    function, operands, rows = CASES[name]
    rng, sizes = np.random.default_rng(seed), dict(b=2, t=3) | sizes
    args = [rng.standard_normal([sizes[a] for a in axes]).astype(DTYPES[dtype]) for axes in operands.split()]
    body = body_of(function, *args)
    return body, describe(body, tuple(rows)), args


def check(body, kernel, args, rng, style):
    """Style 0 takes the schedule as it comes. 1 and 2 take a layout each, with any tile and register tile."""
    settings = Settings(**cpu.schedule(kernel, TARGET, exact=False).settings)
    machine = list(MACHINES.values())[rng.integers(3)]
    with pytest.MonkeyPatch.context() as patch:
        if style:
            axis = int(rng.integers(len(kernel.rows)))
            tile = min(int(rng.choice([1, 3, 16, 24, 64, 128])), kernel.rows[axis].size)
            settings = Settings(axis, tile, style - 1, int(rng.integers(1, 4)), 1)
            merit = Planner.merit
            patch.setattr(Planner, "merit", lambda self, plan: (merit(self, plan)[0], rng.random()))
            for figure in ("SUM_BLOCK", "CACHE_BLOCK", "STREAM_BLOCK", "FIRST_LEVEL", "PREFETCH_FROM"):
                patch.setattr(tuning, figure, int(rng.integers(1, 9)))
        assert_close(run(kernel, settings, machine, args), evaluate(body, args), f"{settings} {machine}\n{kernel}")


def check_at_random(name, seed, dtype="f32"):
    rng = np.random.default_rng([seed, *name.encode()])
    sizes = dict(i=rng.choice([2, 7, 33, 64, 150]), j=rng.choice([5, 19, 64, 203, 600]), d=rng.choice([2, 9, 16, 40]))
    check(*case(name, sizes | dict(b=rng.integers(1, 4), t=rng.integers(2, 9)), dtype, seed), rng, seed % 3)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", CASES)
def test_matches_the_interpreter(name, seed):
    check_at_random(name, seed)


@pytest.mark.parametrize("dtype", ["f64", "f16", "bf16"])
@pytest.mark.parametrize("name", ["transpose", "columns", "total", "vecmat", "matmul", "softmax", "distances"])
def test_other_floats(name, dtype):
    check_at_random(name, len(name), dtype)


def random_body(rng):
    """Any mix of maps, reductions, gathers and moves. Integers make every order of summing give one answer."""
    pick = lambda options: options[rng.integers(len(options))]
    sizes = dict(b=pick([1, 2, 3]), i=pick([1, 5, 18, 37]), k=pick([1, 3, 4, 12]))
    sizes["j"] = pick([sizes["i"], 9, 21, 32])
    shape, dtype = lambda labels: tuple(sizes[a] for a in labels), pick(["i32", "i32", "i8", "u16", "i64"])
    some = lambda labels, least: "".join(rng.permutation(list(labels))[: rng.integers(least, len(labels) + 1)])
    inputs = [some("bijk", 0)[:3] for _ in range(3)] + ["bi" + some("jk", 0)]
    b = Builder(Type(shape(labels), dtype) for labels in inputs)
    pool = list(zip(b.inputs, inputs))
    view = lambda x, own, to: b.add("view", [x], view_axes(shape(own), list(map(to.index, own))), shape(to))
    for _ in range(rng.integers(2, 9)):
        (x, left), (y, right) = pick(pool[-2:]), pick(pool)
        both, kind = "".join(dict.fromkeys(left + right)), pick(["map", "select", "reduce", "einsum", "index", "swap"])
        operands, labels = [view(x, left, both), view(y, right, both)], both
        if kind == "select":
            value = b.add("select", [b.add("lt", operands), operands[0], b.add("neg", operands[1:])])
        elif kind == "einsum":
            labels = some(both, 0)
            value = b.add("einsum", [x, y], f"{left},{right}->{labels}")
        elif kind == "reduce" and left:
            gone, op = some(left, 1)[:2], pick(["reduce_sum", "reduce_max", "reduce_min", "reduce_prod"])
            value, labels = (
                b.add(op, [x], tuple(sorted(map(left.index, gone)))),
                "".join(a for a in left if a not in gone),
            )
        elif kind == "index" and left:
            labels = "".join(dict.fromkeys(left[1:] + right))
            value = b.add("gather", [x, y], f"0{left[1:]},{right}->{labels}")
        elif kind == "swap" and sizes["i"] == sizes["j"]:
            value, labels = x, left.translate(str.maketrans("ij", "ji"))
        elif kind == "swap":
            labels = pick("ijk")
            value = b.add("iota", [], sizes[labels], dtype)
        else:
            value = b.add(pick(["add", "sub", "mul", "bit_xor"]), operands)
        pool.append((b.add("move", [value], "cache") if rng.random() < 0.4 else value, labels))
    row_labels, outputs, rows = pick(["i", "bi", "ib", "ij"]), [], []
    for x, own in [pool[-1], *(pick(pool) for _ in range(rng.integers(3)))]:
        labels = some("".join(dict.fromkeys(own + row_labels)), len({*own, *row_labels}))
        x = b.add("add", [view(x, own, labels), b.full(1, Type(shape(labels), dtype))])
        gone = sorted(some(labels, 0), key=labels.index)
        outputs.append(b.add(pick(["reduce_sum", "reduce_max"]), [x], tuple(map(labels.index, gone))))
        loops = [a for a in labels if a not in gone] + gone
        rows.append(tuple(map(loops.index, row_labels)))
    body = b.finish(outputs)
    return body, describe(body, tuple(rows)), [rng.integers(-3, 24, shape(x)).astype(DTYPES[dtype]) for x in inputs]


@pytest.mark.parametrize("seed", range(60))
def test_random_bodies(seed):
    rng = np.random.default_rng(seed)
    check(*random_body(rng), rng, seed % 3)


def scheduled(function, rows, *args, machine=MACHINES["avx2"], **changes):
    body = body_of(function, *args)
    kernel = describe(body, rows)
    settings = Settings(**cpu.schedule(kernel, TARGET, exact=False).settings | changes)
    return run(kernel, settings, machine, args), evaluate(body, args)


@pytest.mark.parametrize("across", [0, 1])
def test_booleans(across):
    x = np.random.default_rng(0).random((37, 45)) < 0.03
    function = lambda x: (x.any(1), (~x).all(0), x.T ^ x.any(1), x.sum(1))
    assert_close(*scheduled(function, ((0,), (1,), (1,), (0,)), x, across=across, tile=16))


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_extremes_keep_nan_and_order_zeros(dtype, machine):
    rng = np.random.default_rng(0)
    x = rng.choice([-np.nan, np.nan, 0.0, -0.0, -np.inf, -1], (300, 21), p=[0.01, 0.01, 0.03, 0.05, 0.4, 0.5])
    x = x.astype(DTYPES[dtype])
    for actual, wanted in zip(
        *scheduled(lambda x: (x.max(1), (-x).min(1)), ((0,), (0,)), x, machine=MACHINES[machine])
    ):
        np.testing.assert_array_equal(actual, wanted)
        assert (np.signbit(actual) == np.signbit(wanted))[wanted == 0].all()


@pytest.mark.parametrize(("shape", "axes", "row"), [((1 << 22,), 0, 0), ((2, 1 << 21), 1, 0), ((1 << 17, 32), 0, 0)])
def test_long_sums_stay_accurate(shape, axes, row):
    (actual,), (wanted,) = scheduled(lambda x: x.sum(axes), ((row,),), np.full(shape, 1.1, np.float32))
    np.testing.assert_allclose(actual, wanted, rtol=1e-5)


@pytest.mark.parametrize("across", [0, 1])
def test_a_recomputed_sum_rounds_alike(across):
    def gap_at_the_maximum(x, w):
        s = x @ w.T
        return (s - spread(keep(s.max(1)))).max(1), (s - spread(keep(s.max(1))))

    x, w = 1e4 * np.random.default_rng(0).standard_normal((2, 20, 700), np.float32)
    (top, gaps), _ = scheduled(gap_at_the_maximum, ((0,), (0,)), x, w, across=across)
    assert not top.any() and not gaps.max(1).any()


def test_a_batch_of_one_is_described_like_any_other():
    kernels = [case("attention_gradient", dict(b=b, i=40, j=40, d=16))[1] for b in (1, 2)]
    assert len({(len(kernel.stages), len(kernel.scratch), len(bands(kernel))) for kernel in kernels}) == 1


def test_chunks_store_disjoint_elements():
    _, kernel, args = case("map", dict(i=100))
    code = generate(kernel, Settings(0, 16, 1, 7, 0), MACHINES["avx2"])
    writers = np.zeros(100)
    for task in range(code.tasks):
        result = np.full(100, np.nan, np.float32)
        run_directly(re.sub(r"%task(?!, ptr)", str(task), code.module), [*args, result], 1, code.scratch_bytes)
        writers += ~np.isnan(result)
    assert (writers == 1).all()


@pytest.mark.parametrize(
    ("name", "dtype"), [("attention_gradient", "f32"), ("total", "bf16"), ("norm_gradient", "f32")]
)
def test_inside_xla_with_any_number_of_threads(name, dtype, monkeypatch):
    body, kernel, args = case(name, dict(i=300_001 if name == "total" else 301, j=260, d=24), dtype)
    for settings in cpu.alternatives(kernel, TARGET, exact=False)[:2]:
        results = []
        for work in (1, 1e30):
            monkeypatch.setattr(tuning, "WORKER_WORK", work)
            with jax.default_device(jax.devices("cpu")[0]):
                results.append(jax.device_get(jax.jit(lambda *x, s=settings: cpu.call(kernel, s, x))(*args)))
        assert_close(results[0], evaluate(body, args))
        assert [x.tobytes() for x in results[0]] == [x.tobytes() for x in results[1]]


def test_refusals():
    _, kernel, args = case("map", dict(i=10))
    good = cpu.schedule(kernel, TARGET, exact=True).settings
    for bad in ({}, good | dict(tile=11), good | dict(tile=0), good | dict(axis=1), good | dict(chunks=0)):
        with pytest.raises(Unsupported, match="settings"):
            cpu.call(kernel, bad, args)
    with pytest.raises(Unsupported, match="c64"):
        cpu.schedule(describe(body_of(lambda x: x + x, np.ones(4, np.complex64)), ((0,),)), TARGET, exact=True)
    rows, long = jax.ShapeDtypeStruct((4,), np.float32), jax.ShapeDtypeStruct((1 << 28,), np.float32)
    with pytest.raises(Unsupported, match="scratch"):
        cpu.schedule(describe(body_of(lambda x, y: softmax(x[:, None] * y), rows, long), ((0,),)), TARGET, exact=True)


def band_of(function):
    x = np.zeros((50, 60), np.float32)
    masked = lambda x: function(x, *(lax.broadcasted_iota(np.int32, x.shape, axis) for axis in (0, 1)))
    return [band[1:3] for band in bands(describe(body_of(masked, x), ((0,),))).values()]


def masked_softmax(x, visible, hidden=-np.inf):
    return softmax(jnp.where(visible, x, hidden))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, i, j: (masked_softmax(x, i >= j) * x).sum(1), [(None, 0)]),
        (lambda x, i, j: (masked_softmax(x, j - 3 > i) * x).sum(1), [(4, None)]),
        (lambda x, i, j: jnp.where((j < i + 2) & ~(i - j > 7), x, 0).sum(1), [(-7, 1)]),
        (lambda x, i, j: jnp.tanh(((i == j) * x).sum(1)), [(0, 0)]),
        (lambda x, i, j: jnp.where((i >= j).astype(x.dtype) == 0, -np.inf, x).max(1), [(None, 0)]),
        (lambda x, i, j: jnp.where(i != j, x, 0).sum(1), []),
        (lambda x, i, j: jnp.where(i >= j, x, 0).max(1), []),
        (lambda x, i, j: jnp.where(i >= j, x, 0).sum(1) + x.sum(1), []),
        (lambda x, i, j: jnp.where(i + (2**31 - 9) >= j, x, 0).sum(1), []),
        (lambda x, i, j: masked_softmax(x, i >= j), []),
        (lambda x, i, j: (masked_softmax(x, i > j, -1e30) * x).sum(1), []),
        (lambda x, i, j: jnp.isnan(masked_softmax(x, i > j)).sum(1), []),
    ],
)
def test_bands(function, expected):
    assert band_of(function) == expected


@pytest.mark.parametrize("dtype", ["f32", "f64", "bf16"])
@pytest.mark.parametrize("across", [0, 1])
def test_a_finite_mask_is_skipped_only_where_that_changes_nothing(dtype, across):
    def attend(scores, values):
        gap = jnp.arange(150)[:, None] - jnp.arange(200)
        scores = jnp.where((gap > 0) & (gap < 40), scores, -4096)  # the first row sees nothing
        weights = keep(jnp.exp(scores - keep(scores.max(1))[:, None]))
        return weights @ values / keep(weights.sum(1))[:, None]

    rng = np.random.default_rng(0)
    scores = rng.standard_normal((150, 200))
    scores[70], scores[120], scores[149, 140] = -4096, -1e6, np.nan  # level with the hidden ones, below them, and NaN
    args = scores.astype(DTYPES[dtype]), rng.uniform(1, 2, (200, 16)).cumsum(0).astype(DTYPES[dtype])
    kernel = describe(body := body_of(attend, *args), ((0,),))
    assert not bands(kernel) and [band[1:3] for band in bands(kernel, checks_floors=True).values()] == [(-39, -1)]
    assert_close(run(kernel, Settings(0, 16, across, 2, 1), MACHINES["avx2"], args), evaluate(body, args))


@pytest.mark.parametrize(
    "place",
    [lambda i, j: i + j, lambda i, j: i - j + 49, lambda i, j: 2 * i + j, lambda i, j: 3 * i + j, lambda i, j: i - j],
    ids=["sliding", "toeplitz", "hopping", "past the end", "before the start"],
)
@pytest.mark.parametrize("across", [0, 1])
def test_windows_at_linear_places(place, across):
    places = lambda: place(jnp.arange(37)[:, None], jnp.arange(50))
    window = lambda x, w: x.at[places()].get(mode="clip", wrap_negative_indices=False) @ w
    args = np.arange(122, dtype=np.float32), np.arange(50, dtype=np.float32)
    kernel = describe(body := body_of(window, *args), ((0,),))
    assert_close(run(kernel, Settings(0, 16, across, 2, 0), MACHINES["avx2"], args), evaluate(body, args))


def test_exact_skips_nothing_and_costs_more():
    _, kernel, _ = case("attention", dict(i=1024, j=1024, d=64))
    exact, stable = (cpu.schedule(kernel, TARGET, exact) for exact in (True, False))
    assert (exact.settings["skip"], stable.settings["skip"]) == (0, 1) and stable.seconds < 0.7 * exact.seconds


@pytest.mark.parametrize(
    ("machine", "processor", "fused", "least"),
    [
        ("avx512", ("x86_64-linux-gnu", "skylake-avx512", ""), r"vfmadd\w+\s.*zmm", 16),
        ("avx2", ("x86_64-linux-gnu", "haswell", ""), r"vfmadd\w+\s.*ymm", 10),
        ("neon", ("aarch64-linux-gnu", "neoverse-n1", "+neon"), r"fmla\s+v\d+\.4s", 16),
    ],
)
def test_products_fill_the_registers_and_do_not_spill(machine, processor, fused, least):
    _, kernel, _ = case("attention", dict(i=1024, j=1024, d=64))
    code = generate(kernel, Settings(**cpu.schedule(kernel, TARGET, exact=False).settings), MACHINES[machine])
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+?)\t(?:j\w+|b\.\w+)\s+\1\n", assembly(code.module, *processor), re.M)
    dense = [text for _, text in loops if len(re.findall(fused, text)) >= max(least, 0.45 * text.count("\n"))]
    assert len(dense) == 2 and not re.search(r"%rsp|\[sp", "".join(dense))
