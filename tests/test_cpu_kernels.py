"""Generated CPU kernels against the reference interpreter, between guard pages, at every vector width."""

import ctypes
import mmap
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from eggjit.importer import import_jaxpr
from eggjit.ir import DTYPES, Builder, evaluate
from eggjit.lower import cpu
from eggjit.lower.cpu.runtime import assembly, run_directly
from eggjit.lower.cpu.tasks import generate
from eggjit.lower.cpu.tiling import Settings
from eggjit.lower.cpu.tuning import Machine
from eggjit.lower.describe import describe
from eggjit.lower.kernel import Unsupported
from eggjit.lower.masks import bands
from eggjit.targets import load_target

TARGET = load_target("cpu")
MACHINES = {"avx512": Machine(64, 32), "avx2": Machine(32, 16), "neon": Machine(16, 32)}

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
    return [folded(x, op).astype(DTYPES[y.type.dtype]) for x, op, y in zip(results, code.combines, kernel.outputs)]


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
    "total": (lambda x: ((x * x).sum(), x.max()), "i", [(0,), (0,)]),
    "trace": (lambda a, b: (a * b.T).sum(), "ij ji", [(0,)]),
    "matvec": (lambda a, v: a @ v, "ij j", [(0,)]),
    "vecmat": (lambda a, v: v @ a, "ji j", [(0,)]),
    "crossing_vecmat": (lambda a, v: v @ a, "ij i", [(1,)]),
    "matmul": (lambda a, b: a @ b, "ij jd", [(0,)]),
    "nested_matvec": (lambda a, v: jnp.tanh(a @ v), "ij j", [(0,)]),
    "twice_nested": (lambda a, b: jnp.tanh(jnp.tanh(a @ b.T).sum(1)), "id jd", [(0,)]),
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


def check_at_random(name, seed, dtype="f32"):
    rng = np.random.default_rng([seed, *name.encode()])
    sizes = dict(i=rng.choice([2, 7, 33, 64, 150]), j=rng.choice([5, 19, 64, 203, 600]), d=rng.choice([2, 9, 16, 40]))
    body, kernel, args = case(name, sizes, dtype, seed)
    settings = Settings(**cpu.schedule(kernel, TARGET, exact=False).settings)
    if seed % 3:
        axis = int(rng.integers(len(kernel.rows)))
        tile = min(int(rng.choice([1, 3, 16, 24, 64, 128])), kernel.rows[axis].size)
        settings = Settings(axis, tile, seed % 3 - 1, int(rng.integers(1, 4)), 1)
    machine = list(MACHINES.values())[rng.integers(3)]
    assert_close(run(kernel, settings, machine, args), evaluate(body, args), (sizes, settings, machine))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", CASES)
def test_matches_the_interpreter(name, seed):
    check_at_random(name, seed)
