"""Elementary functions of vectors, to about float32's precision. LLVM would call the C library for each lane."""

import math
from collections.abc import Sequence

import numpy as np

from ..native.lanes import bits_of, elementwise, from_bits, maximum, minimum, multiply_add
from ..native.values import Vector, traced

_ROUNDER = 1.5 * 2**23  # Adding it rounds to a whole number, which is then in the low bits.
_PI_PARTS = (3.140625, 0.0009675025939941406, 1.5099579909783765e-07)  # The first two have exact multiples.


def _fitted(function: np.ufunc, degree: int, low: float, high: float) -> list[float]:
    """The coefficients of the interpolant at Chebyshev's nodes, from the constant up."""
    series = np.polynomial.Chebyshev.interpolate(function, degree, domain=[low, high])
    return series.convert(kind=np.polynomial.Polynomial).coef.tolist()


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = multiply_add(x, total, coefficient)
    return total


@traced
def sqrt(x: Vector) -> Vector:
    return elementwise("sqrt", x)


@traced
def exp2_in_range(x: Vector) -> Vector:
    """From -127, which gives 0, to 128, which gives infinity."""
    shifted = x + (_ROUNDER + 127)
    fraction = x - (shifted - (_ROUNDER + 127))
    return _polynomial(fraction, [1.0, *_fitted(np.exp2, 5, -0.5, 0.5)[1:]]) * from_bits(bits_of(shifted) << 23)


def exp(x: Vector) -> Vector:
    return exp2_in_range(minimum(128.0, maximum(-127.0, x * math.log2(math.e))))


def logistic(x: Vector) -> Vector:
    return 1.0 / (exp(x * -1.0) + 1.0)


def _wave(x: Vector, phase: float) -> Vector:
    """sin(x + phase · π), for |x| up to about 1e5. Beyond that it loses precision, but stays within ±1."""
    shifted = multiply_add(x, 1 / math.pi, phase) + _ROUNDER
    turns = shifted - _ROUNDER - phase
    for part in _PI_PARTS:
        x = multiply_add(turns, -part, x)
    x = minimum(1.6, maximum(-1.6, x))
    sine = x * _polynomial(x * x, _fitted(lambda square: np.sinc(np.sqrt(square) / np.pi), 4, 0, 1.6**2))  # type: ignore[arg-type]
    return from_bits(bits_of(sine) ^ bits_of(shifted) << 31)


def sin(x: Vector) -> Vector:
    return _wave(x, 0.0)


def cos(x: Vector) -> Vector:
    return _wave(x, 0.5)
