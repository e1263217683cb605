"""The IR: the interpreter against JAX op by op, the text form, and the fingerprint."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import eggjit
from benchmarks.workloads import WORKLOADS, Inputs
from eggjit.ir import DTYPES, OPS, Builder, IllTyped, Type, evaluate, lower
from eggjit.ir.elementwise import MAPS
from eggjit.ir.types import KINDS, type_of, widened

rng = np.random.default_rng(0)
f32 = lambda *shape: rng.standard_normal(shape).astype(np.float32)
i32 = lambda *values: np.array(values, np.int32)
LOWER = np.tril(f32(2, 4, 4)) + 4 * np.eye(4, dtype=np.float32)
TABLE = f32(100)

# Functions whose programs hold, between them, every op that is not a plain map.
CASES = {
    "views": (lambda x: (x.T, x[None, :, None], jnp.broadcast_to(x, (2, 3, 4)), x.reshape(2, 6)), f32(3, 4)),
    "slices": (lambda x: (x[1:], lax.slice(x, (0, 1), (5, 4), (2, 2))), f32(5, 4)),
    "pad": (lambda x: jnp.pad(x, ((1, 2), (0, 3)), constant_values=7), f32(2, 3)),
    "concatenate": (lambda x, y: jnp.concatenate([x, y, x], 1), f32(2, 3), f32(2, 1)),
    "constants": (lambda x: (x + TABLE, x[:3] * np.float32([1, -0.0, np.inf]), jnp.arange(5), jnp.eye(3)), f32(100)),
    "select": (lambda x: jnp.where(x > 0, x, np.nan), f32(7)),
    "convert": (lambda x: [(x * 100).astype(t) for t in ("int8", "uint8", "bool", "bfloat16", "complex64")], f32(40)),
    "integer_pow": (lambda x: (x**2, x**5, x**-3, x**0), f32(9)),
    "einsum": (lambda a, b: (a @ b, jnp.einsum("bij,bjk->ki", a, b, precision="highest")), f32(2, 3, 4), f32(2, 4, 5)),
    "reductions": (lambda x: (x.sum(0), x.prod((0, 2)), x.max(), x.min(1)), f32(2, 3, 4)),
    "truths": (lambda x: ((x > 0).any(1), (x > 0).all(0)), f32(2, 3)),
    "positions": (lambda x: (x.argmax(0), x.argmin(1)), np.float32([[1, 1, 0], [np.nan, 1, 0], [2, 0, 0]])),
    "gather": (lambda x, k: (x[k], x[:, k], x[k, k], x.at[k].get(mode="fill")), f32(4, 4), i32(3, 0, -1, 9)),
    "scatter_add": (lambda x, k, u: x.at[k].add(u), f32(4, 2), i32(3, 0, 3, 9), f32(4, 2)),
    "scatter_set": (lambda x, k, u: x.at[k].set(u), f32(4, 2), i32(3, 0, -2, 9), f32(4, 2)),
    "sorts": (lambda x: (jnp.sort(x, 0), jnp.argsort(x), lax.sort_key_val(x[0], jnp.arange(5))), f32(3, 5).round()),
    "cases": (lambda k, x: lax.select_n(k, x, -x, x * x), i32(0, 1, 2, 1), f32(4)),
    "powers": (lambda x: (x ** jnp.arange(4), jnp.sinc(x)), f32(4)),
    "triangular_solve": (
        lambda a, b: [
            lax.linalg.triangular_solve(m, b, left_side=True, lower=low, transpose_a=t, unit_diagonal=u)
            for m, low in ((a, True), (a.mT, False)) for t in (False, True) for u in (False, True)
        ],
        LOWER, f32(2, 4, 3),
    ),
    "scan": (lambda x, w: lax.scan(lambda c, r: (jnp.tanh(c * w + r), c), x[0], x, reverse=True), f32(5, 3), f32(3)),
    "while_loop": (lambda x, top: lax.while_loop(lambda c: (c * c).sum() < top, lambda c: c * 2, x), f32(3), 99.0),
    "cond": (lambda k, x: [lax.switch(k + d, [jnp.sin, jnp.cos, jnp.abs], x) for d in (-4, 0, 4)], 1, f32(3)),
    "primitive": (lambda x: (jnp.sort(x, stable=False), lax.top_k(x, 2), x.at[1].mul(3.0), lax.cummax(x)), f32(6)),
    "random": (lambda seed: jax.random.uniform(jax.random.fold_in(jax.random.key(seed), 1), (4,)), 7),
    "complex": (lambda z: (z * (1 - 2j) / z[::-1] - z).sum(), (f32(4) + 1j * f32(4)).astype(np.complex64)),
    "empty": (lambda x: (x.sum(0), x + 1), f32(0, 3)),
}  # fmt: skip
WRITTEN = """
def main(k: i32[5], x: f32[4]):
    return one_hot(k, 4), move(x, "cache")
"""


@cache
def traced(name):
    function, *args = CASES[name]
    args = list(map(jnp.asarray, args))
    return eggjit.trace(function)(*args), args, jax.tree.leaves(function(*args))


def assert_close(got, want, tolerance=1e-5):
    assert list(map(type_of, got)) == list(map(type_of, want))
    for x, y in zip(got, want):
        x, y = widened(np.asarray(x)), widened(np.asarray(y))
        if x.dtype.kind in "fc":
            np.testing.assert_allclose(x, y, tolerance, tolerance * 1e-1)
        else:
            np.testing.assert_array_equal(x, y)


def samples(dtype):
    if KINDS[dtype] == "b":
        return np.array([False, True])
    if KINDS[dtype] in "iu":
        limits = np.iinfo(DTYPES[dtype])
        return np.array([0, 1, 2, 7, 33, limits.max, limits.min, *[-1, -7] * (limits.min < 0)], DTYPES[dtype])
    if KINDS[dtype] == "c":
        return np.array([1, -2j, 0.5 + 3j, -1.5 - 0.25j], DTYPES[dtype])
    return np.array([0, -0.0, 0.25, 0.5, -0.5, 1, -1, 1.5, 2.5, -3, 9, np.inf, -np.inf, np.nan], DTYPES[dtype])


@pytest.mark.parametrize("dtype", ["bool", "i8", "u8", "i32", "u64", "bf16", "f32", "f64", "c64"])
def test_maps_mean_what_they_do_in_jax(dtype):
    """Every pair of some ordinary and special values."""
    args = [x.ravel() for x in np.meshgrid(samples(dtype), samples(dtype))]
    builder = Builder(map(type_of, args))
    names = [name for name, (_, kinds, *_) in MAPS.items() if KINDS[dtype] in kinds]
    program = builder.finish([builder.add(name, builder.inputs[: MAPS[name][0]]) for name in names])
    with jax.enable_x64():
        theirs = jax.jit(lambda *xs: lower(program, xs))(*args)
    for name, got, want in zip(names, evaluate(program, args), theirs):
        try:
            assert_close([got], [want], {"bf16": 4e-2, "f64": 1e-12}.get(dtype, 1e-5))
        except AssertionError as problem:
            problem.add_note(f"in `{name}`")
            raise


@pytest.mark.parametrize("name", CASES)
def test_interpreter_and_lowering_agree_with_the_function(name):
    program, args, expected = traced(name)
    assert_close(evaluate(program, args), expected)
    assert_close(jax.tree.leaves(program(*args)), expected)


def test_ops_that_only_the_optimizer_makes():
    program, args = eggjit.parse(WRITTEN), [i32(0, 3, 4, -1, 1), f32(4)]
    expected = [jax.nn.one_hot(args[0], 4, dtype=bool), args[1]]
    assert_close(evaluate(program, args), expected)
    assert_close(program(*args), expected)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("run", ["0, 5", "2, 3", "75, 80", "72, 77", "30, 50"])
def test_a_run_of_a_sort_orders_ties_zeros_and_nans_as_the_whole_does(run, dtype):
    values = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0]
    rng = np.random.default_rng(0)
    x = np.stack([rng.choice(rng.choice(values, 3), 80) for _ in range(40)]).reshape(2, 20, 80).swapaxes(1, 2)
    text = f"def main(x: {dtype}[2, 80, 20]):\n    return sort(x, 1, {run}), argsort(x, 1, {run}, 'i32')"
    program, x, ranks = eggjit.parse(text), x.astype(DTYPES[dtype]), slice(*map(int, run.split(",")))
    for results in (program(x), evaluate(program, [x])):
        np.testing.assert_array_equal(np.float32(results[0]), np.float32(jnp.sort(x, 1)[:, ranks]))
        np.testing.assert_array_equal(results[1], jnp.argsort(x, 1)[:, ranks])


def test_every_op_is_tested():
    programs = [eggjit.parse(WRITTEN), *(traced(name)[0] for name in CASES)]
    seen = {node.op for program in programs for node in program.walk()}
    structural = {name for name, op in OPS.items() if op.tags & {"structural", "dialect", "custom"}}
    assert set(OPS) - seen - set(MAPS) - structural == set()


@pytest.mark.parametrize("name", CASES)
def test_text_parses_back(name):
    program, args, expected = traced(name)
    parsed = eggjit.parse(str(program))
    assert (parsed.fingerprint, str(parsed)) == (program.fingerprint, str(program))
    assert_close(evaluate(parsed, args), expected)


@pytest.mark.parametrize("name", ["gravity", "sinkhorn", "attention_gradient", "gaussian_process_gradient"])
def test_text_of_an_optimized_program_parses_back_and_runs(name):
    function, args = WORKLOADS[name].build(Inputs(0.02))
    program = eggjit.optimize(eggjit.trace(function)(*args), kernels="always").program
    parsed = eggjit.parse(str(program))
    assert parsed == program and any(node.op == "kernel" for node in parsed.walk())
    assert_close(jax.tree.leaves(parsed(*args)), evaluate(program, args), 1e-3)


def text(*statements, inputs="x: f32[3, 3], y: f32[3, 3]"):
    return "\n    ".join([f"def main({inputs}):", *statements])


def test_fingerprint_ignores_names_order_and_dead_code():
    one = text("a = exp(x)", "b = neg(y)", "return sub(a, b)")
    other = text("q = neg(n)", "dead = sin(m)", "p = exp(m)", "return sub(p, q)", inputs="m: f32[3, 3], n: f32[3, 3]")
    assert eggjit.parse(one).fingerprint == eggjit.parse(other).fingerprint


def test_fingerprint_tells_apart_programs_that_differ_in_one_thing():
    long = np.zeros(5000, np.float32)
    loop = lambda f, **options: lambda x: lax.scan(lambda c, r: (f(c + r), c), x[0], x, **options)
    results = [
        "x", "y", "x, y", "y, x", "x, x", "sub(x, y)", "sub(y, x)", "add(x, y)",
        "reduce_sum(x, (0,))", "reduce_sum(x, (1,))", "integer_pow(x, 2)", "integer_pow(x, 3)",
        'einsum(x, y, "ab,bc->ac")', 'einsum(x, y, "ab,cb->ac")', 'einsum(x, y, "ab,bc->ac highest")',
        'full(0.0, (), "f32")', 'full(-0.0, (), "f32")', 'full(0.0, (), "f16")', 'full(0.0, (1,), "f32")',
        'full(1, (), "i32")', 'full(1, (), "u32")', 'full(True, (), "bool")', 'full(nan, (), "f32")',
    ]  # fmt: skip
    functions = [
        lambda x: long, lambda x: np.where(np.arange(5000) == 2500, -long, long), lambda x: long.view(np.int32),
        lambda x: long.reshape(50, 100), loop(jnp.sin), loop(jnp.cos), loop(jnp.sin, reverse=True),
        lambda x: lax.cumsum(x, 0), lambda x: lax.cumsum(x, 1),
    ]  # fmt: skip
    programs = [eggjit.parse(text(f"return {result}")) for result in results]
    programs += [eggjit.parse(text("return x", inputs=inputs)) for inputs in ("x: f32[3, 3]", "x: f32[3, 3], y: i32")]
    programs += [eggjit.trace(function)(f32(3, 3)) for function in functions]
    assert len({program.fingerprint for program in programs}) == len(programs)


def test_programs_cannot_be_changed():
    program = traced("constants")[0]
    with pytest.raises(AttributeError):
        program.outputs = ()
    with pytest.raises(ValueError, match="read-only"):
        next(node for node in program.nodes if node.op == "constant").attrs[0].array[0] = 1


@pytest.mark.parametrize(
    ("op", "args", "attrs"),
    [
        ("add", [0, 1], []), ("add", [0], []), ("exp", [2], []), ("reshape", [0], [(5,)]),
        ("reduce_sum", [0], [(2,)]), ("einsum", [0, 0], ["ab,bc->ac"]), ("view", [0], [(0, 1), (3, 2)]),
        ("slice", [1], [((0, 4, 1),)]), ("convert", [0], ["f128"]), ("item", [0], [0]),
    ],
)  # fmt: skip
def test_builder_refuses_ill_typed_nodes(op, args, attrs):
    builder = Builder([Type((2, 3), "f32"), Type((3,), "f32"), Type((3,), "i32")])
    with pytest.raises(IllTyped):
        builder.add(op, args, *attrs)


def test_calling_with_other_types_is_refused():
    with pytest.raises(eggjit.EggjitError, match=r"takes \(f32\[3, 4\]\), and was given \(f32\[4, 3\]\)"):
        traced("views")[0](f32(4, 3))


def test_a_product_of_many_halves_overflows_only_at_its_end():
    program = eggjit.parse("def main(a: f16[2], b: f16[2], c: f16[2]):\n    return einsum(a, b, c, 'a,a,a->a')")
    large, small = np.full(2, 1024, np.float16), np.full(2, 2.0**-14, np.float16)
    for args in ((large, large, small), (small, large, large)):
        np.testing.assert_array_equal(program(*args), [64, 64])


def test_a_sum_of_nothing_is_zero_beside_an_overflow():
    program = eggjit.parse("def main(x: f32, y: f32[3], z: f32[0]):\n    return einsum(x, y, z, ',a,b->a')")
    assert program(np.float32(1e30), np.full(3, 1e30, np.float32), f32(0)).tolist() == [0, 0, 0]


def test_a_narrow_sum_accumulates_wide():
    program = eggjit.parse("def main(x: bf16[3, 33, 33, 3]):\n    return reduce_sum(x, (1, 3))")
    x = np.random.default_rng(0).uniform(0.25, 4, (3, 33, 33, 3)).astype(DTYPES["bf16"])
    np.testing.assert_allclose(np.float32(program(x)), np.float32(x).sum((1, 3)), 2.0**-8)
