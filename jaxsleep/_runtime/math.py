"""Provides small vectors, matrices and quaternions in structure-of-arrays form.

One array per scalar keeps every operation elementwise, so a kernel written with these compiles to one SIMD loop. Every
norm and division here has a finite derivative at zero, since a NaN in a masked lane would still reach a gradient.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax import lax

Scalar = Any  # one number per lane: an array, or a Python number shared by all lanes
T = TypeVar("T")

TINY = 1e-15  # its square and the inverse of its square both fit in float32
UPPER = ((0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2))  # the stored entries of a symmetric matrix


def _arithmetic(
    primitive: Callable[[Any, Any], Any], otherwise: Callable[[Any, Any], Any]
) -> Callable[[Any, Any], Any]:
    """Makes an operator that skips JAX's type promotion for tracers of equal type, and so traces faster."""

    def apply(a: Any, b: Any) -> Any:
        alike = isinstance(a, jax.core.Tracer) and isinstance(b, jax.core.Tracer) and a.aval == b.aval
        return primitive(a, b) if alike else otherwise(a, b)

    return apply


_add, _subtract = _arithmetic(lax.add, operator.add), _arithmetic(lax.sub, operator.sub)
_multiply = _arithmetic(lax.mul, operator.mul)


@jax.tree_util.register_pytree_node_class
class Vec:
    """Holds the components of a short vector. A matrix is a `Vec` of rows, and a quaternion a `Vec` of (w, x, y, z)."""

    __slots__ = ("items",)
    __array_ufunc__ = None  # makes `array * vec` defer to `__rmul__`

    def __init__(self, items: Iterable[Any]) -> None:
        self.items = tuple(items)

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return self.items, None

    @classmethod
    def tree_unflatten(cls, _: None, items: Iterable[Any]) -> Vec:
        return cls(items)

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)

    def __getitem__(self, index: int | slice) -> Any:
        return Vec(self.items[index]) if isinstance(index, slice) else self.items[index]

    def _zip(self, other: Any, function: Callable[[Any, Any], Any]) -> Vec:
        if isinstance(other, Vec):
            return Vec(function(a, b) for a, b in zip(self, other, strict=True))
        return Vec(function(a, other) for a in self)

    def __add__(self, other: Any) -> Vec:
        return self._zip(other, _add)

    def __sub__(self, other: Any) -> Vec:
        return self._zip(other, _subtract)

    def __mul__(self, other: Any) -> Vec:
        return self._zip(other, _multiply)

    __rmul__ = __mul__

    def __neg__(self) -> Vec:
        return Vec(-a for a in self)

    def __abs__(self) -> Vec:
        return Vec(abs(a) for a in self)

    def __matmul__(self, vector: Vec) -> Vec:
        return Vec(dot(row, vector) for row in self)

    @property
    def T(self) -> Vec:
        return Vec(Vec(column) for column in zip(*self, strict=True))


def vec(*items: Any) -> Vec:
    return Vec(items)


def columns(array: Any) -> Vec:
    """Splits an array along its last axis into a `Vec`."""
    return Vec(array[..., i] for i in range(array.shape[-1]))


def unstacked(array: Any) -> Any:
    """Converts an array whose first axis is the lanes into nested `Vec`s over its other axes."""
    return array if array.ndim == 1 else Vec(unstacked(array[:, i]) for i in range(array.shape[1]))


def stacked(vector: Vec, xp: Any = jnp) -> jax.Array:
    """Stacks the components along a new last axis. It is the inverse of `columns`."""
    return xp.stack(xp.broadcast_arrays(*vector), -1)


def field(*shape: int) -> Any:
    """Declares a `Record` field of this shape. A field without it is one scalar."""
    return dataclasses.field(metadata={"shape": shape})


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Record:
    """Packs named scalars and vectors into one row, so that one gather fetches them all."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))

    @classmethod
    def _shapes(cls) -> list[tuple[int, ...]]:
        return [f.metadata.get("shape", ()) for f in dataclasses.fields(cls)]  # type: ignore[arg-type]

    @classmethod
    def size(cls) -> int:
        return sum(map(math.prod, cls._shapes()))

    @classmethod
    def unpack(cls, row: Iterable[Scalar]) -> Self:
        scalars = iter(row)
        return cls(*(nest(scalars, shape) for shape in cls._shapes()))

    def pack(self) -> Vec:
        return Vec(jax.tree.leaves(self))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def nest(scalars: Iterator[Scalar], shape: tuple[int, ...]) -> Any:
    """Consumes scalars from an iterator, and arranges them as nested `Vec`s of this shape."""
    return Vec(nest(scalars, shape[1:]) for _ in range(shape[0])) if shape else next(scalars)


# Scalars


def wide_floats() -> bool:
    """Returns whether `jax_enable_x64` is on."""
    return jax.dtypes.canonicalize_dtype(jnp.float64) == jnp.float64


def _select(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    dtype = jnp.result_type(a, b)
    shape = jnp.broadcast_shapes(jnp.shape(condition), jnp.shape(a), jnp.shape(b))

    def full(x: Scalar, dtype: Any) -> Scalar:
        ready = isinstance(x, jax.Array) and x.shape == shape and x.dtype == dtype
        return x if ready else jnp.broadcast_to(jnp.asarray(x, dtype), shape)

    return lax.select(full(condition, bool), full(a, dtype), full(b, dtype))


def select(condition: Scalar, a: Any, b: Any) -> Any:
    """Returns `a` where the condition holds and `b` elsewhere, for any pytree. `b` may be one Python number."""
    if isinstance(b, int | float):
        return jax.tree.map(lambda x: _select(condition, x, b), a)
    return jax.tree.map(lambda x, y: _select(condition, x, y), a, b)


def maximum(a: Scalar, b: Scalar) -> Scalar:
    # This is cheaper than `jnp.maximum`, which handles NaN and halves the derivative at a tie.
    return _select(a > b, a, b)


def minimum(a: Scalar, b: Scalar) -> Scalar:
    return _select(a < b, a, b)


def clip(x: Scalar, low: Scalar, high: Scalar) -> Scalar:
    return _select(x < low, low, _select(x > high, high, x))


def sign(x: Scalar) -> Scalar:
    """Returns -1 where `x` is negative, and 1 elsewhere, also at zero."""
    one = lax.full_like(x, 1)
    return lax.select(x < 0, -one, one)


def reciprocal(x: Scalar, least: Scalar = TINY) -> Scalar:
    """Returns `1 / x`, or 0 with a derivative of 0 where `|x|` is at most `least`."""
    usable = abs(x) > least
    return _select(usable, 1 / _select(usable, x, 1.0), 0.0)


def root(x: Scalar) -> Scalar:
    """Returns the square root, or 0 with a derivative of 0 where `x` is at most `TINY**2`."""
    positive = x > TINY**2
    return _select(positive, lax.sqrt(_select(positive, x, 1.0)), 0.0)


def ratio(a: Scalar, b: Scalar, least: Scalar = TINY) -> Scalar:
    """Returns `a / b`, or 0 where `|b|` is at most `least`."""
    return a * reciprocal(b, least)


def total(items: Iterable[Any]) -> Any:
    """Returns the elementwise sum of the items."""
    return functools.reduce(_add, items)


def least(items: Iterable[Scalar]) -> Scalar:
    """Returns the elementwise minimum of the items."""
    return functools.reduce(minimum, items)


def most(items: Iterable[Scalar]) -> Scalar:
    """Returns the elementwise maximum of the items."""
    return functools.reduce(maximum, items)


def any_of(items: Iterable[Scalar]) -> Scalar:
    return functools.reduce(operator.or_, items)


def all_of(items: Iterable[Scalar]) -> Scalar:
    return functools.reduce(operator.and_, items)


def finite(tree: Any) -> Scalar:
    """Returns whether all leaves are finite, for each lane."""
    return all_of(lax.is_finite(x) for x in jax.tree.leaves(tree))


def nonzero(tree: Any) -> Scalar:
    """Returns whether any leaf is nonzero, for each lane."""
    return any_of(x != 0 for x in jax.tree.leaves(tree))


def best(candidates: Iterable[tuple[Scalar, T]]) -> tuple[Scalar, T]:
    """Selects the (score, value) with the highest score in each lane. The first wins a tie."""
    return functools.reduce(lambda a, b: select(b[0] > a[0], b, a), candidates)


# Vectors


def dot(a: Iterable[Any], b: Iterable[Any]) -> Any:
    return total(_multiply(x, y) for x, y in zip(a, b, strict=True))


def cross(a: Vec, b: Vec) -> Vec:
    return Vec(_subtract(_multiply(a[i], b[j]), _multiply(a[j], b[i])) for i, j in ((1, 2), (2, 0), (0, 1)))


def norm(a: Vec) -> Scalar:
    return root(dot(a, a))


def unit(a: Vec) -> Vec:
    """Normalises a vector, or returns zero if it has no length."""
    return a * reciprocal(norm(a))


def basis(normal: Vec) -> Vec:
    """Completes a unit normal to a right-handed orthonormal basis, with the rows (normal, tangent, tangent)."""
    x, y, z = normal
    side = sign(z)
    scale = -reciprocal(side + z)
    shear = x * y * scale
    return vec(normal, vec(1 + side * x * x * scale, side * shear, -side * x), vec(shear, side + y * y * scale, -y))


def symmetric(upper: Vec) -> Vec:
    """Builds the symmetric 3 × 3 matrix with the entries (xx, yy, zz, xy, xz, yz)."""
    xx, yy, zz, xy, xz, yz = upper
    return vec(vec(xx, xy, xz), vec(xy, yy, yz), vec(xz, yz, zz))


def rotated_tensor(rotation: Vec, tensor: Vec) -> Vec:
    """Computes R T Rᵀ for a symmetric matrix T, and returns the six entries that `symmetric` takes."""
    half = Vec(tensor @ row for row in rotation)
    return Vec(dot(half[i], rotation[j]) for i, j in UPPER)


def inverse(matrix: Vec) -> Vec:
    """Inverts a 3 × 3 matrix by cofactors. The result is zero if its determinant or its diagonal vanishes."""
    # Scaling first keeps the determinant of a millimetre-sized inertia within float32.
    scale = reciprocal(total(abs(matrix[i][i]) for i in range(3)))
    a, b, c = matrix * scale
    cofactors = vec(cross(b, c), cross(c, a), cross(a, b))
    return cofactors.T * ratio(scale, dot(a, cofactors[0]))


# Quaternions


def conjugate(q: Vec) -> Vec:
    return vec(q[0], *-q[1:])


def compose(p: Vec, q: Vec) -> Vec:
    """Returns the Hamilton product `p q`, which is the rotation `q` followed by `p`."""
    return vec(p[0] * q[0] - dot(p[1:], q[1:]), *(q[1:] * p[0] + p[1:] * q[0] + cross(p[1:], q[1:])))


def rotate(q: Vec, v: Vec) -> Vec:
    twice = cross(q[1:], v) * 2
    return v + twice * q[0] + cross(q[1:], twice)


def unrotate(q: Vec, v: Vec) -> Vec:
    """Rotates `v` by the inverse of the unit quaternion `q`."""
    return rotate(conjugate(q), v)


def rotation_matrix(q: Vec) -> Vec:
    w, x, y, z = q
    x2, y2, z2 = x + x, y + y, z + z
    xx, yy, zz, xy, xz, yz, wx, wy, wz = x * x2, y * y2, z * z2, x * y2, x * z2, y * z2, w * x2, w * y2, w * z2
    return vec(
        vec(1 - yy - zz, xy - wz, xz + wy), vec(xy + wz, 1 - xx - zz, yz - wx), vec(xz - wy, yz + wx, 1 - xx - yy)
    )


def turned(q: Vec, angle: Vec) -> Vec:
    """Rotates the orientation `q` by the world-frame rotation vector `angle`, of any length, and normalises it."""
    # A series for tan(angle / 8) and two angle doublings need no trigonometry, and are smooth at zero.
    size = norm(angle)
    angle = angle * (1 - ratio(2 * math.pi * lax.floor(size / (2 * math.pi) + 0.5), size))
    square = dot(angle, angle)
    cosine, sine = 1.0, 1 / 8 + square * (1 / 1536 + square * (1 / 245760 + square * 17 / (315 * 8**7)))
    for _ in range(2):
        cosine, sine = cosine * cosine - sine * sine * square, 2 * cosine * sine
    return unit(compose(vec(cosine, *angle * sine), q))


def exponential(angle: Vec) -> Vec:
    """Converts a rotation vector of any length to a unit quaternion, by the exponential map."""
    # Whole turns are taken off, and the rest is a Taylor series, since a library's sine is not vectorised.
    size = norm(angle)
    turns = lax.floor(size / (2 * math.pi) + 0.5)
    half = angle * (0.5 - ratio(math.pi * turns, size))
    square, cosine, sine = dot(half, half), 1.0, 1.0
    for k in range(11 if size.dtype == "float64" else 6, 0, -1):
        cosine = 1 - square * cosine * (1 / (2 * k * (2 * k - 1)))
        sine = 1 - square * sine * (1 / (2 * k * (2 * k + 1)))
    return vec(cosine, *half * sine) * (1 - 2 * turns + 4 * lax.floor(0.5 * turns))


def logarithm(q: Vec) -> Vec:
    """Converts a unit quaternion to the shortest rotation vector. It is the inverse of `exponential`."""
    axis = q[1:] * sign(q[0])
    square = dot(axis, axis)
    small = square < 1e-8
    size = root(select(small, 1.0, square))
    return axis * select(small, 2 + square / 3, 2 * ratio(lax.atan2(size, abs(q[0])), size))


def kahan_add(value: Any, residual: Any, increment: Any) -> tuple[Any, Any]:
    """Adds to the number `value + residual` by Kahan summation, and returns the new value and residual."""
    increment = increment + residual
    result = value + increment
    return result, lax.stop_gradient(increment - (result - value))


class Pose(NamedTuple):
    """Represents a rigid transform as a position and a unit quaternion."""

    position: Vec
    orientation: Vec

    def then(self, inner: Pose | None) -> Pose:
        """Composes this pose with `inner`, which is expressed in this frame. `None` stands for the identity."""
        if inner is None:
            return self
        return Pose(
            self.position + rotate(self.orientation, inner.position), compose(self.orientation, inner.orientation)
        )

    def inside(self, point: Vec) -> Vec:
        """Transforms a point from the parent frame into this frame."""
        return unrotate(self.orientation, point - self.position)

    def inverted(self) -> Pose:
        return Pose(-unrotate(self.orientation, self.position), conjugate(self.orientation))
