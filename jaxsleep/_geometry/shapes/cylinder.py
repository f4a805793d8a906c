"""Defines the cylinder, whose sizes are (radius, radius, half height)."""

import dataclasses
import math
from typing import Any

import jax

from jaxsleep._base.rules import POSITIVE
from jaxsleep._geometry.ray_intervals import in_tube
from jaxsleep._geometry.shapes.revolution import cap, cap_corner, rim_curvature, side
from jaxsleep._geometry.shapes.shape_type import Face, FaceCorner, Shape, ShapeType
from jaxsleep._runtime.math import (
    Vec,
    norm,
    select,
    sign,
    unit,
    vec,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cylinder(Shape):
    """Describes a cylinder of this `radius` that reaches `half_height` metres each way along z."""

    radius: Any
    half_height: Any


def _mass(radius: Any, _: Any, half: Any) -> tuple[Any, ...]:
    transverse = radius * radius / 4 + half * half / 3
    return 2 * math.pi * radius * radius * half, transverse, transverse, radius * radius / 2


def _face(_: Vec, direction: Vec) -> Face:
    return select(abs(direction[2]) > norm(direction[:2]), cap(direction), side(direction))


def _face_corner(size: Vec, face: Face, corner: FaceCorner) -> Vec:
    on_side = vec(*corner.azimuth, corner.square[0]) * size + corner.aside
    return select(face.flat, cap_corner(size, face, corner), on_side)


CYLINDER = ShapeType(
    number=4,
    public=Cylinder,
    arguments={"radius": POSITIVE, "half_height": POSITIVE},
    size=lambda xp, radius, half: xp.stack([radius, radius, half], -1),
    shown=(0, 2),
    mass=_mass,
    support=lambda size, direction: vec(*unit(direction[:2]) * size[0], size[2] * sign(direction[2])),
    ray=lambda size, ray: in_tube(ray, size[0], size[2]),
    face=_face,
    face_corner=_face_corner,
    curvature=rim_curvature,
    extent=lambda size, direction: size[0] * norm(direction[:2]) + abs(size[2] * direction[2]),
    rimmed=True,
)
