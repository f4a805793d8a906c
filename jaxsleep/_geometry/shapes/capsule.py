"""The capsule. Its sizes are (radius, half height, 0), and its core is its segment."""

import dataclasses
import math
from typing import Any

import jax

from jaxsleep._base.rules import NOT_NEGATIVE, POSITIVE
from jaxsleep._geometry.ray_intervals import Ray, Stretch, in_sphere, in_tube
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
    """All points within `radius` metres of a segment that reaches `half_height` metres each way along z."""

    radius: Any
    half_height: Any


def capsule_mass(radius: Any, half: Any, _: Any) -> tuple[Any, ...]:
    """Sums a cylinder and two hemispheres."""
    tube = half / (half + 2 / 3 * radius)  # the cylinder's share of the mass
    along = radius * radius * (tube / 2 + (1 - tube) * 2 / 5)
    caps = 2 / 5 * radius * radius + half * half + 3 / 4 * radius * half
    across = tube * (radius * radius / 4 + half * half / 3) + (1 - tube) * caps
    return math.pi * radius * radius * (2 * half + 4 / 3 * radius), across, across, along


def _ray(size: Vec, ray: Ray) -> Stretch:
    radius, half, _ = size
    return in_sphere(ray, radius, half).joined(in_sphere(ray, radius, -half)).joined(in_tube(ray, radius, half))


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
