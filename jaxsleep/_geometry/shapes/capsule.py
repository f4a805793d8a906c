"""Defines the capsule, whose sizes are (radius, half height, 0) and whose core is its segment."""

import dataclasses
import math
from typing import Any

import jax

from jaxsleep._base.rules import NOT_NEGATIVE, POSITIVE
from jaxsleep._geometry.ray_intervals import Ray, RayInterval, in_sphere, in_tube
from jaxsleep._geometry.shapes.revolution import side
from jaxsleep._geometry.shapes.shape_type import Face, FaceCorner, Shape, ShapeType
from jaxsleep._runtime.math import (
    Vec,
    sign,
    vec,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Capsule(Shape):
    """Describes all points within `radius` metres of a segment that reaches `half_height` metres each way along z."""

    radius: Any
    half_height: Any


def capsule_mass(radius: Any, half: Any, _: Any) -> tuple[Any, ...]:
    """Returns the volume and the principal moments per unit mass, as those of a cylinder plus two hemispheres."""
    cylinder_share = half / (half + 2 / 3 * radius)  # of the mass
    axial = radius * radius * (cylinder_share / 2 + (1 - cylinder_share) * 2 / 5)
    caps = 2 / 5 * radius * radius + half * half + 3 / 4 * radius * half
    transverse = cylinder_share * (radius * radius / 4 + half * half / 3) + (1 - cylinder_share) * caps
    return math.pi * radius * radius * (2 * half + 4 / 3 * radius), transverse, transverse, axial


def _ray(size: Vec, ray: Ray) -> RayInterval:
    radius, half, _ = size
    return in_sphere(ray, radius, half).union(in_sphere(ray, radius, -half)).union(in_tube(ray, radius, half))


def _face_corner(size: Vec, _: Face, corner: FaceCorner) -> Vec:
    zero = 0 * corner.azimuth[0]
    return vec(zero, zero, corner.square[0] * size[1]) + corner.aside


CAPSULE = ShapeType(
    number=2,
    public=Capsule,
    arguments={"radius": POSITIVE, "half_height": NOT_NEGATIVE},
    size=lambda xp, radius, half: xp.stack([radius, half, xp.zeros_like(half)], -1),
    shown=(0, 1),
    mass=capsule_mass,
    support=lambda size, direction: vec(0 * size[0], 0 * size[0], size[1] * sign(direction[2])),
    ray=_ray,
    face=lambda _, direction: side(direction),
    face_corner=_face_corner,
    rounded=True,
)
