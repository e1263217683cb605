"""Elementwise vector ops: bit for bit against XLA, and math functions against the bounds in docs/cpu-math.md."""

import math
import re
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import lax

from eggjit.lower.cpu.builder import BITS, FLOATS, SIGNED, UNSIGNED, Builder
from eggjit.lower.cpu.elementwise import apply, fold, supported
from eggjit.lower.cpu.runtime import assembly, run_directly

NUMPY = {"bool": np.bool_, **FLOATS} | {d: np.dtype(f"{d[0]}{BITS[d] // 8}").type for d in SIGNED + UNSIGNED}
DTYPE = {np.dtype(numpy): dtype for dtype, numpy in NUMPY.items()}

UNARY = {op: getattr(lax, op) for op in ("neg", "abs", "sign", "floor", "ceil", "square", "sqrt", "is_finite")} | {
    "round_even": partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN),
    "round_away": partial(lax.round, rounding_method=lax.RoundingMethod.AWAY_FROM_ZERO),
    "abs": jax.numpy.abs,
    "bit_not": lax.bitwise_not,
}
BINARY = {op: getattr(lax, op) for op in ("sub", "div", "rem", "eq", "ne", "lt", "le", "gt", "ge")} | {
    "add": jax.numpy.add,
    "mul": jax.numpy.multiply,
    "maximum": lax.max,
    "minimum": lax.min,
    **{f"bit_{op}": getattr(lax, f"bitwise_{op}") for op in ("and", "or", "xor")},
    **{op: getattr(lax, op) for op in ("shift_left", "shift_right_logical", "shift_right_arithmetic")},
}
MATH = {op: getattr(np, op) for op in ("exp", "exp2", "expm1", "log", "log1p", "tanh", "sin", "cos", "tan")} | {
    **{op: getattr(np, f"arc{op[1:]}") for op in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    "sinh": np.sinh,
    "cosh": np.cosh,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
}


@pytest.fixture(autouse=True)
def wide_and_quiet():
    with jax.enable_x64(), np.errstate(all="ignore"):
        yield


def mapping(body, dtypes, size, lanes):
    """A module that maps `body` over arrays, and the dtypes of its results."""
    b = Builder()

    def place(buffer, dtype):
        start = b.assign("load ptr, ptr " + b.assign(f"getelementptr ptr, ptr %buffers, i64 {buffer}"))
        return b.assign(f"getelementptr i{max(BITS[dtype], 8)}, ptr {start}, i64 {index}")

    with b.loop(0, size, lanes) as index:
        results = body(b, *(b.load(place(n, dtype), dtype, lanes) for n, dtype in enumerate(dtypes)))
        for n, result in enumerate(results, len(dtypes)):
            b.store(place(n, result.dtype), result)
    return b.module(), [result.dtype for result in results]


def run(body, *arrays, lanes=8):
    size = -(-arrays[0].size // lanes) * lanes
    module, dtypes = mapping(body, [DTYPE[array.dtype] for array in arrays], size, lanes)
    results = [np.zeros(size, NUMPY[dtype]) for dtype in dtypes]
    run_directly(module, [*(np.resize(array, size) for array in arrays), *results], tasks=1, scratch_bytes=0)
    return [result[: arrays[0].size] for result in results]


def run_op(op, *arrays):
    return run(lambda b, *args: [apply(b, op, *args)], *arrays)[0]


def assert_same(actual, expected, what=""):
    """Equal bits, except that any NaN equals any other."""
    expected = np.asarray(expected)
    assert actual.dtype == expected.dtype, what
    bits = lambda x: x.view(f"u{x.itemsize}")
    wrong = np.flatnonzero((bits(actual) != bits(expected)) & ~((actual != actual) & (expected != expected)))
    assert not wrong.size, f"{what}: {actual[wrong[:5]]} for {expected[wrong[:5]]} at {wrong[:5]}"


def awkward(dtype):
    rng = np.random.default_rng(0)
    if dtype == "bool":
        return np.array([False, True])
    if dtype in FLOATS:
        limits = [2.0**n + step for n in (7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, 0)]
        sizes = [0, 0.49999997, 0.5, 1, 1.5, 2.5, 1 + 2**-8, 1 + 3 * 2**-11, 1e-6, 65519, 65520, 8388609, 1e30]
        sizes += [np.inf, np.nan, *limits, *rng.lognormal(0, 3, 8)]
        return np.array([*sizes, *np.negative(sizes)]).astype(NUMPY[dtype])
    bits, half = BITS[dtype], 1 << (BITS[dtype] - 1)
    values = [0, 1, 2, 3, 7, -1, -2, -7, bits - 1, bits, bits + 1, half - 1, half, half + 1]
    values += rng.integers(1 << 63, size=8).tolist()
    return np.array([value % (1 << bits) for value in values], f"u{bits // 8}").view(NUMPY[dtype])


def pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(awkward(dtype), awkward(dtype))]


def exact_ops(dtype):
    """Each op that has one right answer, with the number of its operands, its attributes and its JAX function."""
    ops = [(op, arity, (), f) for arity, table in ((1, UNARY), (2, BINARY)) for op, f in table.items()]
    ops += [("convert", 1, (to,), partial(lax.convert_element_type, new_dtype=NUMPY[to])) for to in NUMPY]
    return [case for case in ops if supported(case[0], dtype)]


def apply_all(ops, b, *args):
    return [apply(b, op, *args[:arity], attrs=attrs) for op, arity, attrs, _ in ops]


@pytest.mark.parametrize("dtype", NUMPY)
def test_exact_ops_match_xla(dtype):
    ops, args = exact_ops(dtype), pairs(dtype)
    on_cpu = jax.device_put(args, jax.devices("cpu")[0])
    expected = jax.jit(lambda *args: [f(*args[:arity]) for _, arity, _, f in ops])(*on_cpu)
    for lanes in (1, 7, 16):
        for (op, _, attrs, _), actual, wanted in zip(ops, run(partial(apply_all, ops), *args, lanes=lanes), expected):
            assert_same(actual, wanted, f"{op}{attrs} on {lanes} lanes")


@pytest.mark.parametrize("dtype", NUMPY)
def test_constants_keep_their_value(dtype):
    values = awkward(dtype)
    constants = run(lambda b, _: [b.splat(b.constant(value, dtype, 1), 2) for value in values], values[:2], lanes=2)
    assert_same(np.array(constants)[:, 1], values)


@pytest.mark.parametrize("dtype", NUMPY)
def test_select_and_fma(dtype):
    x, y, z = np.random.default_rng(1).integers(0, 12, (3, 40)).astype(NUMPY[dtype])
    assert_same(run_op("select", x > y, y, z), np.where(x > y, y, z))
    assert_same(run_op("fma", x, y, z), x * y + z)


@pytest.mark.parametrize("dtype", ["i8", "u32", "f16", "bf16", "f32", "f64"])
def test_integer_pow_rounds_each_product(dtype):
    x = np.linspace(1, 7, 50).astype(NUMPY[dtype])
    square, one = x * x, np.ones_like(x)
    expected = {0: one, 1: x, 2: square, 5: x * (square * square)} | ({-3: one / (x * square)} if "f" in dtype else {})
    results = run(lambda b, x: [apply(b, "integer_pow", x, attrs=(n,)) for n in expected], x)
    for n, actual in zip(expected, results):
        assert_same(actual, expected[n], n)


def many_pairs(dtype):
    rng, x = np.random.default_rng(4), whole_range(dtype)
    multiples = np.round(rng.lognormal(4, 6, len(x))) * x  # whose quotients round either way
    ys = [rng.permutation(x), x * rng.normal(size=len(x)), rng.normal(size=len(x)) * 3, rng.integers(-9, 9, len(x)), x]
    x, y = np.concatenate([np.stack([x] * 4 + [multiples]), ys]).reshape(2, -1).astype(NUMPY[dtype])
    is_normal = lambda z: ~(abs(z) < np.finfo(z.dtype).tiny) | (z == 0)
    return np.concatenate([np.stack([x, y])[:, is_normal(x) & is_normal(y)], pairs(dtype)], 1)


@pytest.mark.parametrize("dtype", ["f32", "f64"])
@pytest.mark.parametrize(
    ("op", "meaning", "bound"), [("pow", np.power, 1), ("atan2", np.arctan2, 3), ("rem", np.fmod, 0)]
)
def test_functions_of_two_arguments(op, meaning, bound, dtype):
    x, y = many_pairs(dtype)
    actual, exact = run_op(op, x, y), meaning(x.astype(np.float64 if op == "pow" else np.longdouble), y)
    is_tiny = (op == "rem") & (abs(y) < np.finfo(y.dtype).tiny / np.finfo(y.dtype).eps)  # a step may be subnormal
    error = np.where(is_tiny, 0, ulps(actual, exact))
    assert error.max() <= bound, f"at {x[error.argmax()]!r}, {y[error.argmax()]!r}"
    assert_same(actual[(exact == 0) & ~is_tiny], exact[(exact == 0) & ~is_tiny].astype(x.dtype))


@pytest.mark.parametrize("lanes", [1, 2, 7, 8, 13, 64])
def test_fold(lanes):
    x = np.random.default_rng(lanes).integers(1, 1 << 20, lanes * 4, np.int32)
    ops = {"add": np.add, "mul": np.multiply, "maximum": np.maximum, "minimum": np.minimum}
    ops |= {"bit_and": np.bitwise_and, "bit_or": np.bitwise_or}
    results = run(lambda b, x: [fold(b, op, x) for op in ops], x, lanes=lanes)
    for op, actual in zip(ops, results):
        assert_same(actual[::lanes], ops[op].reduce(x.reshape(-1, lanes), axis=1, dtype=np.int32), op)


def test_fold_adds_halves_and_keeps_nan():
    x = np.float32([1e30, 1, -1e30, 1, 0, np.nan, 2, 3])
    total, largest = run(lambda b, x: [fold(b, "add", x), fold(b, "maximum", x)], x, lanes=4)
    assert total[0] == 2
    assert_same(largest[::4], np.float32([1e30, np.nan]))


def test_shuffle_of_unequal_vectors():
    x = np.arange(10, 15, dtype=np.int16)
    (picked,) = run(lambda b, x: [b.shuffle(b.shuffle(x, [4, 3]), [6, 0, 2, 1, 3], x)], x, lanes=5)
    assert picked.tolist() == [14, 14, 10, 13, 11]


def whole_range(dtype, count=1 << 15):
    """Every exponent, the busy range, and the neighbours of each place where a function changes its method."""
    rng, numpy = np.random.default_rng(2), NUMPY[dtype]
    limits = np.finfo(numpy)
    any_bits = np.frombuffer(rng.bytes(count * limits.bits // 8), numpy)
    busy = [rng.uniform(-4, 4, count), rng.normal(size=count) * 2 ** rng.uniform(-12, 31, count)]
    powers = np.arange(limits.minexp - 2, limits.maxexp + 2)
    quadrants = np.concatenate([np.arange(2000), 2 ** rng.uniform(11, 30, 4000) // 1])
    marks = [powers, powers * np.log(2), 2.0**powers, quadrants * np.pi / 2, [0, 9.19, 20, limits.max, np.inf, np.nan]]
    marks = np.concatenate(marks).astype(numpy)
    marks = np.concatenate([marks, np.nextafter(marks, np.inf), np.nextafter(marks, 0)])
    any_bits = any_bits[any_bits == any_bits]  # C treats a signalling NaN in its own way
    x = np.concatenate([any_bits, *busy, marks, -marks]).astype(numpy)
    return x[~(abs(x) < limits.tiny) | (x == 0)]


def ulps(actual, exact):
    """The error of each result. One that should be subnormal may be zero."""
    tiny, rounded = np.finfo(actual.dtype).tiny, exact.astype(actual.dtype)
    error = abs(actual - exact) / np.spacing(np.minimum(abs(rounded), np.nextafter(np.finfo(actual.dtype).max, 0)))
    same = np.isinf(rounded) & (actual == rounded) | np.isnan(rounded) & np.isnan(actual)
    flushed = (abs(exact) < tiny * (1 + 4 * np.finfo(actual.dtype).eps)) & (actual == 0)
    return np.where(same | flushed, 0, np.nan_to_num(error, nan=np.inf))


@pytest.mark.parametrize("dtype", ["f32", "f64"])
@pytest.mark.parametrize("op", MATH)
def test_documented_error_bound(op, dtype):
    wider = np.float64 if dtype == "f32" else np.longdouble
    if np.finfo(wider).eps == np.finfo(NUMPY[dtype]).eps:
        pytest.skip("there is no wider float to compare with")
    page = (Path(__file__).parents[1] / "docs/cpu-math.md").read_text(encoding="utf-8-sig")
    bound = re.search(rf"^\| `{op}` \| (.+?) \| (.+?) \|", page, re.MULTILINE)[1 if dtype == "f32" else 2]
    x = whole_range(dtype)
    actual, exact = run_op(op, x), MATH[op](x.astype(wider))
    error = ulps(actual, exact)
    assert error.max() <= (0 if bound == "libm" else float(bound)), f"at {x[error.argmax()]!r}"
    special = (x == 0) | np.isinf(x)
    assert_same(actual[special], exact[special].astype(x.dtype))


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_math_stays_in_range(dtype):
    x = whole_range(dtype)
    x = x[np.isfinite(x)]
    for op in ("tanh", "sin", "cos", "erf", "logistic"):
        assert abs(run_op(op, x)).max() == 1, op
    assert run_op("exp", -abs(x)).max() == 1
    n = np.arange(np.finfo(x.dtype).minexp, np.finfo(x.dtype).maxexp).astype(x.dtype)
    assert_same(run_op("exp2", n), np.ldexp(np.ones_like(n), n.astype(int)))


def all_math(b, x):
    return [apply(b, op, x) for op in MATH]


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_math_rounds_alike_at_any_lane_count(dtype):
    x = np.random.default_rng(3).permutation(whole_range(dtype))[:4000]
    alone = run(all_math, x, lanes=1)
    for lanes in (3, 8, 21, 64):
        for op, actual, expected in zip(MATH, run(all_math, x, lanes=lanes), alone):
            assert_same(actual, expected, f"{op} on {lanes} lanes")


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_16_bit_math_is_f32_math_rounded(dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(NUMPY[dtype])
    widened = run(lambda b, x: [apply(b, "convert", y, attrs=("f32",)) for y in all_math(b, x)], x)
    for op, actual, expected in zip(MATH, widened, run(all_math, x.astype(np.float32))):
        assert_same(actual, expected.astype(x.dtype).astype(np.float32), op)


@pytest.mark.parametrize(
    ("target", "lanes", "fused", "product"),
    [
        (("x86_64-linux-gnu", "skylake-avx512", ""), 16, r"vfmadd\w+\s.*zmm", r"vmulps\s.*zmm"),
        (("x86_64-linux-gnu", "haswell", ""), 8, r"vfmadd\w+\s.*ymm", r"vmulps\s.*ymm"),
        (("aarch64-linux-gnu", "neoverse-n1", "+neon"), 4, r"fmla\s+v\d+\.4s", r"fmul\s+v\d+\.4s"),
    ],
    ids=["avx512", "avx2", "neon"],
)
def test_other_instruction_sets(target, lanes, fused, product):
    compiled = lambda body, dtype: assembly(mapping(body, [dtype] * 2, 64, lanes)[0], *target)
    assert len(re.findall(fused, compiled(lambda b, x, _: [apply(b, "exp", x)], "f32"))) == 8
    unfused = compiled(lambda b, x, y: [apply(b, "add", apply(b, "mul", x, y), y)], "f32")
    assert re.search(product, unfused) and not re.search(fused, unfused)
    for dtype in ("f16", "bf16", "f64", "u64"):
        everything = lambda b, x, y: apply_all(exact_ops(x.dtype), b, x, y) + (all_math(b, x) if "f" in x.dtype else [])
        called = set(re.findall(r"\b(?:callq|bl)\s+(\w+)", compiled(everything, dtype)))
        assert called <= {name + suffix for name in ("fmod", "sin", "cos", "erf", "erfc") for suffix in ("", "f")}


def test_bad_operands_are_refused():
    b = Builder()
    integers, floats = b.constant(1, "i32", 4), b.constant(1, "f32", 4)
    assert not supported("exp", "i32") and not supported("add", "c64") and not supported("gamma", "f32")
    with pytest.raises(ValueError, match="no exp for i32"):
        apply(b, "exp", integers)
    with pytest.raises(ValueError, match="4 x i32, 4 x f32"):
        apply(b, "add", integers, floats)
    with pytest.raises(ValueError, match="convert to c64"):
        apply(b, "convert", floats, attrs=("c64",))
    with pytest.raises(ValueError, match="power -1"):
        apply(b, "integer_pow", integers, attrs=(-1,))
