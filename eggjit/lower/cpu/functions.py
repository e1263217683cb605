"""Vector math in f32 and f64. docs/cpu-math.md lists the error bounds.

Each polynomial is a near-minimax fit for the relative error of the final result. Its coefficients, lowest power
first, were rounded one at a time, refitting the rest after each.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial

import numpy as np

from eggjit.lower.cpu.builder import BITS, FLOATS, Builder, Vector

_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412")
_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291049")

# fmt: off
_POLYNOMIALS = {
    # (e^r - 1) / r, for r in [-0.01, 1] ln 2
    ("exp", "f32"): (1.000006, 0.49987084, 0.1675549, 0.03906265, 0.01166937),
    ("exp", "f64"): (1.0000000000000002, 0.49999999999996614, 0.16666666666801178, 0.041666666643024146,
                     0.008333333560446889, 0.0013888875660291603, 0.0001984176245906107, 2.478961139577192e-05,
                     2.774605360359421e-06, 2.571025855942807e-07, 3.5068673811028183e-08),
    # (2^r - 1) / r, for r in [-0.01, 1]
    ("exp2", "f32"): (0.6931513, 0.24016458, 0.05579959, 0.009017364, 0.0018670103),
    ("exp2", "f64"): (0.6931471805599454, 0.2402265069590843, 0.055504108665293844, 0.009618129101884617,
                      0.001333355852560684, 0.00015403515220045597, 1.5253122387155909e-05, 1.320898271362663e-06,
                      1.0248728934988935e-07, 6.578047905089693e-09, 6.230349301691521e-10),
    # (e^r - 1 - r) / r^2, for |r| <= ln 2 / 2
    ("expm1", "f32"): (0.49999997, 0.16666546, 0.041667435, 0.008366272, 0.0013870691),
    ("expm1", "f64"): (0.5, 0.16666666666666677, 0.041666666666666685, 0.00833333333332179, 0.0013888888888893697,
                       0.00019841269885373445, 2.4801587279008913e-05, 2.7557245103188845e-06,
                       2.755732942761057e-07, 2.510870991533324e-08, 2.089398223042852e-09),
    # (2 atanh s - 2 s) / s^3 in s^2, for |s| <= 0.172
    ("log", "f32"): (0.66666776, 0.3997758, 0.29870927),
    ("log", "f64"): (0.6666666666666734, 0.3999999999941653, 0.28571428742068855, 0.22222198599640625,
                     0.1818356318559569, 0.15314075118722026, 0.14795741069678647),
    # (sin r - r) / r^3 and (cos r - 1) / r^2 in r^2, for |r| <= 1.02 pi / 4
    ("sin", "f32"): (-0.16666654, 0.008332096, -0.00019505627),
    ("sin", "f64"): (-0.16666666666666624, 0.008333333333320264, -0.00019841269827991322, 2.7557313037448912e-06,
                     -2.505065270854068e-08, 1.5890551032264286e-10),
    ("cos", "f32"): (-0.5, 0.04166664, -0.001388713, 2.4412086e-05),
    ("cos", "f64"): (-0.5, 0.041666666666666574, -0.0013888888888869719, 2.4801587286728948e-05,
                     -2.7557313557942063e-07, 2.087561555992605e-09, -1.1354089307498097e-11),
    # (atan t - t) / t^3 in t^2, for t in [0, 1]
    ("atan", "f32"): (-0.33333126, 0.19993135, -0.14205821, 0.10645326, -0.07508143, 0.04269273, -0.016049758,
                      0.002841484),
    ("atan", "f64"): (-0.33333333333331583, 0.1999999999971772, -0.14285714269508723, 0.11111110632519945,
                      -0.09090900526802216, 0.07692205738901457, -0.0666580921875936, 0.058770430979069886,
                      -0.05238210471541089, 0.04670950325311018, -0.04085892083728984, 0.03395100757075018,
                      -0.025671478062229917, 0.016820883866726817, -0.009065792879463718, 0.00379107896597057,
                      -0.0011398617770397238, 0.00021750651076053184, -1.9679704878205957e-05),
    # (erf x - x) / x in x^2, for |x| <= 1
    ("erf", "f32"): (0.12837917, -0.37612626, 0.11283579, -0.026853347, 0.005187162, -0.0007997853, 7.806904e-05),
    # log2 erfc x in x - 1, for x in [1, 4]
    ("erf tail", "f32"): (-2.6684167, -3.8072212, -1.2164065, -0.059672914, 0.013892217, -0.0023307719,
                          0.00018207509),
    # (e^(x^2) erfc x / (1 - t) - 1) / t in t = x / (x + 2), for x in [0, 9.3]
    ("erfc", "f32"): (-1.2567562, 0.48639598, 0.21292809, -0.10743972, -0.062002666, -0.07139494, 0.097000934,
                      -0.0013833025, -0.015290209),
}
# fmt: on


@dataclass(frozen=True)
class Real:
    """A float vector whose operators emit instructions, so that the functions below read as arithmetic."""

    builder: Builder
    vector: Vector

    @property
    def format(self) -> np.finfo:
        return np.finfo(FLOATS[self.vector.dtype])

    def lift(self, value: Real | Vector | float) -> Real:
        return value if isinstance(value, Real) else Real(self.builder, self.builder.like(self.vector, value))

    def binary(self, opcode: str, other: Real | float) -> Real:
        return self.lift(self.builder.binary(opcode, self.vector, self.lift(other).vector))

    def call(self, intrinsic: str, *others: Real | float) -> Real:
        return self.lift(self.builder.intrinsic(intrinsic, self.vector, *(self.lift(x).vector for x in others)))

    def compare(self, predicate: str, other: Real | float) -> Vector:
        return self.builder.compare(predicate, self.vector, self.lift(other).vector)

    def where(self, condition: Vector, replacement: Real | float) -> Real:
        return self.lift(self.builder.select(condition, self.lift(replacement).vector, self.vector))

    def bits(self) -> Vector:
        return self.builder.bits(self.vector)

    def from_bits(self, bits: Vector) -> Real:
        return self.lift(self.builder.cast("bitcast", bits, self.vector.dtype))

    def fma(self, factor: Real | float, addend: Real | float) -> Real:
        """Always fused: the range reductions are wrong otherwise."""
        return self.call("fma", factor, addend)

    def __add__(self, other: Real | float) -> Real:
        return self.binary("fadd", other)

    def __sub__(self, other: Real | float) -> Real:
        return self.binary("fsub", other)

    def __mul__(self, other: Real | float) -> Real:
        return self.binary("fmul", other)

    def __truediv__(self, other: Real | float) -> Real:
        return self.binary("fdiv", other)

    def __neg__(self) -> Real:
        return self.lift(self.vector._replace(name=self.builder.assign(f"fneg {self.vector.typed}")))

    def __abs__(self) -> Real:
        return self.call("fabs")


def evaluate(name: str, builder: Builder, *args: Vector) -> Vector:
    return FUNCTIONS[name](*(Real(builder, arg) for arg in args)).vector


def _polynomial(name: str, x: Real) -> Real:
    *rest, highest = _POLYNOMIALS[name, x.vector.dtype]
    total = x.lift(highest)
    for coefficient in reversed(rest):
        total = total.fma(x, coefficient)
    return total


@cache
def _split(constant: Fraction, dtype: str, count: int) -> tuple[float, ...]:
    """Floats that add up to the constant, largest first."""
    head = float(FLOATS[dtype](float(constant)))
    return (head,) if count == 1 else (head, *_split(constant - Fraction(head), dtype, count - 1))


def _reduce(x: Real, n: Real, period: Fraction, parts: int) -> Real:
    """x - n * period, with the period known to `parts` times the precision of x."""
    for part in _split(period, x.vector.dtype, parts):
        x = n.fma(-part, x)
    return x


def _rounder(x: Real) -> int:
    """Adding this rounds to an integer n, and leaves n plus the exponent's bias in the low bits of the sum."""
    return (3 << (x.format.nmant - 1)) + x.format.maxexp - 1


def _power_of_two(rounded: Real) -> Real:
    """2^n from n + _rounder. It is zero for the n just below the normal range."""
    return rounded.from_bits(rounded.builder.binary("shl", rounded.bits(), rounded.format.nmant))


def _exponential(name: str, period: Fraction, x: Real) -> Real:
    """2^(x / period), as 2^n times a polynomial of the remainder.

    Rounding n down, not to nearest, lets a single factor 2^n cover every normal result. Only n is capped:
    beyond the cap the remainder grows, the product overflows by itself, and a NaN is kept.
    """
    b, rounder, largest = x.builder, _rounder(x), x.format.maxexp - 1
    x = x.call("maximum", -largest * float(period))
    lowered = x - 0.49 * float(period)
    rounded = lowered + rounder if period == 1 else lowered.fma(float(1 / period), rounder)
    rounded = x.from_bits(b.intrinsic("smin", rounded.bits(), x.lift(rounder + largest).bits()))
    n = rounded - rounder
    r = x - n if period == 1 else _reduce(x, n, period, 2)
    return _polynomial(name, r).fma(r, 1) * _power_of_two(rounded)


_exp = partial(_exponential, "exp", _LN2)
_exp2 = partial(_exponential, "exp2", Fraction(1))


def _scaled_expm1(x: Real, exponent: int, parts: int) -> Real:
    """2^exponent (e^x - 1), for an x that keeps 2^exponent e^x normal."""
    rounder = _rounder(x) + exponent
    rounded = x.fma(float(1 / _LN2), rounder)
    r, scale = _reduce(x, rounded - rounder, _LN2, parts), _power_of_two(rounded)
    return _polynomial("expm1", r).fma(r * r, r).fma(scale, scale - 2.0**exponent)


def _expm1(x: Real) -> Real:
    clamped = x.call("maximum", -40).call("minimum", (x.format.maxexp + 0.25) * float(_LN2))
    half = _scaled_expm1(clamped, exponent=-1, parts=2)  # halved, since the last power of two is not a float
    return (half + half).where(abs(x).compare("olt", 2.0**-60), x)


def _tanh(x: Real) -> Real:
    size = abs(x).call("minimum", 20)
    grown = _scaled_expm1(size + size, exponent=0, parts=1)  # tanh is flat where a second part would matter
    return (grown / (grown + 2)).call("copysign", x)


def _logistic(x: Real) -> Real:
    return x.lift(1) / (_exp(-x) + 1)


def _log(x: Real, correction: Real | None = None) -> Real:
    """log x + correction, from x = 2^n (1 + f) and log(1 + f) = 2 atanh(f / (2 + f))."""
    b, bits, shift = x.builder, x.bits(), x.format.nmant
    exponent = b.binary("ashr", b.binary("sub", bits, x.lift(math.sqrt(0.5)).bits()), shift)
    f = x.from_bits(b.binary("sub", bits, b.binary("shl", exponent, shift))) - 1
    if exponent.dtype == "i64":
        exponent = b.cast("trunc", exponent, "i32")  # AVX2 has no conversion from i64
    n = x.lift(b.cast("sitofp", exponent, x.vector.dtype))
    s = f / (f + 2)
    square = s * s
    high, low = _split(_LN2, x.vector.dtype, 2)
    small = n * low if correction is None else n.fma(low, correction)
    result = n.fma(high, _polynomial("log", square).fma(square, -f).fma(s, small) + f)
    result = result.where(x.compare("olt", float(x.format.tiny)), -math.inf)
    return result.where(x.compare("ult", 0), math.nan).where(x.compare("oeq", math.inf), x)


def _log1p(x: Real) -> Real:
    rounded = x + 1
    lost = x - (rounded - 1)
    return _log(rounded, lost / rounded).where(rounded.compare("oeq", 1), x)


def _half_exp(size: Real) -> Real:
    """(e^size - 1) / 2, which overflows only where sinh and cosh do."""
    quarter = _scaled_expm1(size.call("minimum", (size.format.maxexp + 1.25) * float(_LN2)), exponent=-2, parts=2)
    return quarter + quarter


def _sinh(x: Real) -> Real:
    half = _half_exp(abs(x))
    rest = (half / (half + 0.5)).where(half.compare("ogt", 2.0**60), 1)
    return rest.fma(0.5, half).call("copysign", x).where(abs(x).compare("olt", 2.0**-60), x)


def _cosh(x: Real) -> Real:
    half = _half_exp(abs(x)) + 0.5
    return x.lift(0.25) / half + half


def _log_of_sum(size: Real, gap: Real) -> Real:
    """log(1 + gap), where 1 + gap is `size` plus a root that tends to it. Far out that would overflow."""
    is_far = size.compare("ogt", 2.0**30)
    return _log1p(gap.where(is_far, size - 1)) + size.lift(0).where(is_far, float(_LN2))


def _asinh(x: Real) -> Real:
    return _log_of_sum(abs(x), abs(x) + x * x / (x.fma(x, 1).call("sqrt") + 1)).call("copysign", x)


def _acosh(x: Real) -> Real:
    return _log_of_sum(x, (x - 1) + x.fma(x, -1).call("sqrt")).where(x.compare("olt", 1), math.nan)


def _atanh(x: Real) -> Real:
    return (_log1p((abs(x) + abs(x)) / (-abs(x) + 1)) * 0.5).call("copysign", x)


def _sinusoid(name: str, x: Real) -> Real:
    b, size, rounder = x.builder, abs(x), 3 << (x.format.nmant - 1)
    quarter_ahead = rounder + (name == "cos")
    rounded = size.fma(float(1 / _HALF_PI), quarter_ahead)  # the low two bits are the quadrant
    r = _reduce(size, rounded - quarter_ahead, _HALF_PI, 3)
    square = r * r
    sine, cosine = (_polynomial("sin", square) * square).fma(r, r), _polynomial("cos", square).fma(square, 1)
    width = BITS[x.vector.dtype]
    result = sine.where(b.compare("slt", b.binary("shl", rounded.bits(), width - 1), 0), cosine)
    sign = b.binary("shl", rounded.bits(), width - 2)
    sign = b.binary("xor", sign, x.bits()) if name == "sin" else sign
    result = x.from_bits(b.binary("xor", result.bits(), b.binary("and", sign, 1 << (width - 1))))

    return _libm_where(size.compare("oge", 2.0 ** (17 if width == 32 else 30)), result, name, x)  # pi has too few parts


def _atan2(y: Real, x: Real) -> Real:
    low, high = abs(y).call("minimum", abs(x)), abs(y).call("maximum", abs(x))
    t = (low / high).where(low.compare("oeq", high), 1).where(high.compare("oeq", 0), 0)
    angle = (_polynomial("atan", t * t) * (t * t)).fma(t, t)
    angle = angle.where(abs(y).compare("ogt", abs(x)), -angle + math.pi / 2)
    return angle.where(x.builder.compare("slt", x.bits(), 0), -angle + math.pi).call("copysign", y)


def _other_leg(x: Real) -> Real:
    return (-x).fma(x, 1).call("sqrt")


def _pow(x: Real, y: Real) -> Real:
    """e^(y log |x|) in f64, whose spare bits cover what the exponential does to the product's error."""
    if x.vector.dtype == "f64":
        return _libm("pow", x, y)
    b, cast = x.builder, lambda how, z, dtype: Real(x.builder, x.builder.cast(how, z.vector, dtype))
    both, is_whole = partial(b.binary, "and"), lambda z: z.call("trunc").compare("oeq", z)
    result = cast("fptrunc", _exp(cast("fpext", y, "f64") * _log(cast("fpext", abs(x), "f64"))), "f32")
    result = result.where(both(abs(x).compare("oeq", 1), y.compare("ord", y)), 1)
    result = result.where(both(is_whole(y), b.binary("xor", is_whole(y * 0.5), -1)), result.call("copysign", x))
    has_no_root = both(both(x.compare("olt", 0), x.compare("ogt", -math.inf)), b.binary("xor", is_whole(y), -1))
    return result.where(has_no_root, math.nan).where(b.binary("or", x.compare("oeq", 1), y.compare("oeq", 0)), 1)


def _rem(x: Real, y: Real) -> Real:
    """Exact while the quotient is a whole float. Rounding can make it one too large, and never too small."""
    quotient = (abs(x) / abs(y)).call("trunc")
    rest = (-quotient).fma(abs(y), abs(x))
    rest = rest.where(rest.compare("olt", 0), rest + abs(y)).call("copysign", x)
    is_hard = x.builder.binary("or", quotient.compare("oge", 2.0**x.format.nmant), rest.compare("uno", rest))
    return _libm_where(is_hard, rest, "fmod", x, y)


def _erf(x: Real) -> Real:
    if x.vector.dtype == "f64":
        return _libm("erf", x)
    size = abs(x)
    tail = _exp2(_polynomial("erf tail", size.call("minimum", 4) - 1))
    far = (x.lift(1) - tail).call("copysign", x)
    return far.where(size.compare("olt", 1), _polynomial("erf", x * x).fma(x, x))


def _erfc(x: Real) -> Real:
    if x.vector.dtype == "f64":
        return _libm("erfc", x)
    size = abs(x).call("minimum", 10)
    exponent = -size * size
    gaussian = _exp(exponent)
    gaussian = (-size.fma(size, exponent)).fma(gaussian, gaussian)  # restore what rounding the square lost
    t = size / (size + 2)
    result = _polynomial("erfc", t).fma(t, 1) / size.fma(0.5, 1) * gaussian
    return result.where(x.compare("olt", 0), x.lift(2) - result)


def _rsqrt(x: Real) -> Real:
    """The divider works beside the multipliers, so in a real loop an estimate and a Newton step are no faster."""
    return x.lift(1) / x.call("sqrt")


def _libm(name: str, x: Real, *others: Real) -> Real:
    """Call the C library on each lane. `nobuiltin` stops LLVM from rounding a constant's result differently."""
    b, (_, dtype, lanes), operands = x.builder, x.vector, (x, *others)
    scalar, function = ("float", f"@{name}f") if dtype == "f32" else ("double", f"@{name}")
    b.declare(f"declare {scalar} {function}({', '.join(scalar for _ in operands)}) nounwind nobuiltin")
    slots = [b.variable(f"[{lanes} x {scalar}]") for _ in operands]
    for slot, operand in zip(slots, operands):
        b.store(slot, operand.vector)
    with b.loop(0, lanes) as lane:
        places = [b.assign(f"getelementptr {scalar}, ptr {slot}, i64 {lane}") for slot in slots]
        values = [f"{scalar} " + b.assign(f"load {scalar}, ptr {place}") for place in places]
        result = b.assign(f"call {scalar} {function}({', '.join(values)})")
        b.emit(f"store {scalar} {result}, ptr {places[0]}")
    return x.lift(b.load(slots[0], dtype, lanes))


def _libm_where(is_hard: Vector, result: Real, name: str, *operands: Real) -> Real:
    """Chooses by lane, so that no value depends on its neighbours. It costs little if no lane is hard."""
    b, slot = result.builder, result.builder.variable(result.vector.type)
    b.store(slot, result.vector)
    mask = b.assign(f"bitcast {is_hard.typed} to i{is_hard.lanes}")
    with b.when(b.assign(f"icmp ne i{is_hard.lanes} {mask}, 0")):
        b.store(slot, result.where(is_hard, _libm(name, *operands)).vector)
    return result.lift(b.load(slot, result.vector.dtype, result.vector.lanes))


FUNCTIONS: dict[str, Callable[..., Real]] = {
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "tanh": _tanh,
    "logistic": _logistic,
    "log": _log,
    "log1p": _log1p,
    "sin": partial(_sinusoid, "sin"),
    "cos": partial(_sinusoid, "cos"),
    "tan": lambda x: _sinusoid("sin", x) / _sinusoid("cos", x),
    "asin": lambda x: _atan2(x, _other_leg(x)),
    "acos": lambda x: _atan2(_other_leg(x), x),
    "atan": lambda x: _atan2(x, x.lift(1)),
    "atan2": _atan2,
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "erf": _erf,
    "erfc": _erfc,
    "rsqrt": _rsqrt,
    "pow": _pow,
    "rem": _rem,
}
