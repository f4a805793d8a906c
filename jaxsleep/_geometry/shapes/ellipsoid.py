"""Defines the ellipsoid, whose sizes are its radii."""

import dataclasses
import math
from typing import Any

import jax

from jaxsleep._base.rules import POSITIVE_VECTOR
from jaxsleep._geometry.ray_intervals import in_ball
from jaxsleep._geometry.shapes.shape_type import Shape, ShapeType
from jaxsleep._runtime.math import (
    Vec,
    dot,
    norm,
    ratio,
    reciprocal,
    unit,
    vec,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ellipsoid(Shape):
    """Describes a ball stretched to these `radii` along x, y and z."""

    radii: Any


def _mass(x: Any, y: Any, z: Any) -> tuple[Any, ...]:
    return 4 / 3 * math.pi * x * y * z, *vec(y * y + z * z, x * x + z * z, x * x + y * y) * (1 / 5)


def _curvature(size: Vec, _: Vec, direction: Vec, turn: Vec) -> Vec:
    """Differentiates the support point p = R²d / |Rd|, which gives (R² − p pᵀ) δd / |Rd|."""
    inverse = reciprocal(norm(size * direction))
    point = size * size * direction * inverse
    return (size * size * turn - point * dot(point, turn)) * inverse


ELLIPSOID = ShapeType(
    number=6,
    public=Ellipsoid,
    arguments={"radii": POSITIVE_VECTOR},
    size=lambda _, radii: radii,
    mass=_mass,
    support=lambda size, direction: size * unit(size * direction),
    ray=lambda size, ray: in_ball(ray, Vec(ratio(1.0, x) for x in size)),
    curvature=_curvature,
    smooth=True,
)
