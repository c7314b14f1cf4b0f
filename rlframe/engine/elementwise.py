"""The elementwise operations that kernels know, on vectors.

The C library's `exp`, `log` and `tanh` take one number at a time, so they are written out here for float32.
Each is within a few units in the last place.
"""

import math
import operator
from collections.abc import Callable, Sequence

from rlframe.engine.ir import FLOATS, Vector

_LN2_HIGH = 0.693359375  # has so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it to a float32 leaves the nearest integer in the lowest bits
_ROUNDER_BITS, _ONE_BITS, _ROOT_OF_HALF_BITS = 0x4B400000, 0x3F800000, 0x3F3504F3


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """The coefficients begin with the constant term."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.times_plus(x, coefficient)
    return total


def _clamped(x: Vector, low: float, high: float) -> Vector:
    x = (x < low).choose(low, x)
    return (x > high).choose(high, x)


def _power_of_two(exponent: Vector) -> Vector:
    return ((exponent << 23) + _ONE_BITS).bits_as("float")


def _split_exp(x: Vector) -> tuple[Vector, Vector]:
    """Returns n and q such that exp(x) = 2**n * (1 + q)."""
    rounded = x.times_plus(1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    rest = n.times_plus(-_LN2_LOW, n.times_plus(-_LN2_HIGH, x))
    series = _polynomial(rest, [1 / math.factorial(power) for power in range(2, 8)])
    return rounded.bits_as("i32") - _ROUNDER_BITS, (rest * rest).times_plus(series, rest)


def _exp(x: Vector) -> Vector:
    n, q = _split_exp(_clamped(x, -104, 89))
    half = n >> 1  # 2**n itself may lie outside the range of float32
    return (q + 1) * _power_of_two(half) * _power_of_two(n - half)


def _expm1_in_range(x: Vector) -> Vector:
    n, q = _split_exp(x)
    scale = _power_of_two(n)
    return scale.times_plus(q, scale - 1)


def _expm1(x: Vector) -> Vector:
    return (x > 80).choose(_exp(x), _expm1_in_range(_clamped(x, -80, 80)))


def _tanh(x: Vector) -> Vector:
    size = x.intrinsic("fabs")
    grown = _expm1_in_range(2 * (size > 10).choose(10, size))
    is_near_one = size > 1  # subtracting from 1 then rounds best, which log(1 - tanh(x)**2) depends on
    ratio = is_near_one.choose(-2, grown) / (grown + 2)
    return is_near_one.choose(ratio + 1, ratio).intrinsic("copysign", x)


def _log(x: Vector) -> Vector:
    exponent = (x.bits_as("i32") - _ROOT_OF_HALF_BITS) >> 23
    mantissa = (x.bits_as("i32") - (exponent << 23)).bits_as("float")
    s, n = (mantissa - 1) / (mantissa + 1), exponent.to("float")
    series = s * _polynomial(s * s, [2 / odd for odd in range(1, 11, 2)])
    finite = n.times_plus(_LN2_HIGH, n.times_plus(_LN2_LOW, series))
    special = x.equals(0).choose(-math.inf, (x < 0).choose(math.nan, x))
    return ((x > 0) & (x < math.inf)).choose(finite, special)


def _log1p(x: Vector) -> Vector:
    """The last factor undoes the rounding of 1 + x."""
    whole = x + 1
    return (whole.equals(1) | whole.equals(math.inf)).choose(x, _log(whole) * (x / (whole - 1)))


def _erf(x: Vector) -> Vector:
    """Formula 7.1.26 of Abramowitz and Stegun, which is within 2e-7."""
    t = 1 / x.intrinsic("fabs").times_plus(0.3275911, 1)
    series = _polynomial(t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    return (1 - series * _exp(0 - x * x)).intrinsic("copysign", x)


def _maximum(a: Vector, b: Vector) -> Vector:
    """NaN wins, as it does in torch."""
    return ((a > b) | a.differs(a)).choose(a, b)


def _minimum(a: Vector, b: Vector) -> Vector:
    return ((a < b) | a.differs(a)).choose(a, b)


def _uniform(index: Vector, first_seed: Vector, second_seed: Vector) -> Vector:
    """A number in [0, 1) for each index, from the mixing steps of Appleby's MurmurHash3."""
    bits = index * -0x61C88647 + first_seed
    bits = (bits ^ bits.shifted_unsigned(16)) * -0x7A143595 + second_seed
    bits = (bits ^ bits.shifted_unsigned(13)) * -0x3D4D51CB
    return (bits ^ bits.shifted_unsigned(16)).shifted_unsigned(8).to("float") * 2**-24


def _intrinsic(name: str) -> Callable[..., Vector]:
    return lambda x, *others: x.intrinsic(name, *others)


FLOAT32_ONLY = {"exp": _exp, "expm1": _expm1, "log": _log, "log1p": _log1p, "tanh": _tanh, "erf": _erf}
OPERATIONS: dict[str, Callable[..., Vector]] = {
    **FLOAT32_ONLY,
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "lt", "le", "and_", "or_")},
    **{name: _intrinsic(name) for name in ("sqrt", "pow", "sin", "cos", "floor", "ceil", "roundeven")},
    "abs": lambda x: x.intrinsic("fabs") if x.kind in FLOATS else _maximum(x, 0 - x),
    "eq": Vector.equals,
    "ne": Vector.differs,
    "where": Vector.choose,
    "maximum": _maximum,
    "minimum": _minimum,
    "uniform": _uniform,
}
COSTLY = {*FLOAT32_ONLY, "truediv", "sqrt", "pow", "sin", "cos"}
"""The operations that are worth storing rather than computing twice."""
