"""Defines the box, whose sizes are its half extents."""

import dataclasses
import functools
from typing import Any

import jax

from jaxsleep._base.rules import POSITIVE_VECTOR
from jaxsleep._geometry.axes import largest_axis, roll_from, roll_to
from jaxsleep._geometry.ray_intervals import Ray, RayInterval, in_slab
from jaxsleep._geometry.shapes.shape_type import Face, FaceCorner, Shape, ShapeType
from jaxsleep._runtime.math import (
    Vec,
    select,
    sign,
    vec,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Box(Shape):
    """Describes a box that reaches `half_extents` metres from its origin along x, y and z."""

    half_extents: Any


def box_mass(x: Any, y: Any, z: Any) -> tuple[Any, ...]:
    """Returns the volume of a box with these half extents, and its principal moments of inertia per unit mass."""
    return 8 * x * y * z, *vec(y * y + z * z, x * x + z * z, x * x + y * y) * (1 / 3)


def _ray(size: Vec, ray: Ray) -> RayInterval:
    """Intersects a ray with the box by the slab method."""
    return functools.reduce(RayInterval.intersection, (in_slab(ray, i, size[i]) for i in range(3)))


def _face(_: Vec, direction: Vec) -> Face:
    return Face(Vec(map(select, largest_axis(abs(direction)), map(sign, direction), [0] * 3)), 0 * direction[0] == 0)


def _face_corner(size: Vec, face: Face, corner: FaceCorner) -> Vec:
    axis = largest_axis(abs(face.normal))
    return roll_from(axis, vec(*corner.square, roll_to(axis, face.normal)[2])) * size


BOX = ShapeType(
    number=1,
    public=Box,
    arguments={"half_extents": POSITIVE_VECTOR},
    size=lambda _, half_extents: half_extents,
    mass=box_mass,
    support=lambda size, direction: size * Vec(map(sign, direction)),
    ray=_ray,
    face=_face,
    face_corner=_face_corner,
    polyhedral=True,
)
