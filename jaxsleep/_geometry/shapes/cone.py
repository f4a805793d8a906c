"""Defines the cone, whose sizes are (radius, radius, half height)."""

import dataclasses
import math
from typing import Any

import jax

from jaxsleep._base.constants import FAR
from jaxsleep._base.rules import POSITIVE
from jaxsleep._geometry.ray_intervals import Ray, RayInterval, in_slab
from jaxsleep._geometry.shapes.revolution import azimuth, cap, cap_corner, rim_curvature
from jaxsleep._geometry.shapes.shape_type import Face, FaceCorner, Shape, ShapeType
from jaxsleep._runtime.math import (
    Scalar,
    Vec,
    dot,
    maximum,
    minimum,
    norm,
    ratio,
    root,
    select,
    sign,
    unit,
    vec,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cone(Shape):
    """Describes a cone with its tip `half_height` metres up z, and its base of this `radius` as far down."""

    radius: Any
    half_height: Any


def _mass(radius: Any, _: Any, half: Any) -> tuple[Any, ...]:
    transverse = 3 / 20 * (radius * radius + half * half)
    return 2 / 3 * math.pi * radius * radius * half, transverse, transverse, 3 / 10 * radius * radius


def _support(size: Vec, direction: Vec) -> Vec:
    zero, at_apex = 0 * size[0], 2 * size[2] * direction[2] > size[0] * norm(direction[:2])
    return select(at_apex, vec(zero, zero, size[2]), vec(*unit(direction[:2]) * size[0], -size[2]))


def _ray(size: Vec, ray: Ray) -> RayInterval:
    """Solves the quadratic of the infinite double cone, and clips the result to the slab between base and tip."""
    radius, _, half = size
    # Start at the point nearest to the tip, where the two roots meet and would otherwise lose half their digits.
    start = -ratio(dot(ray.origin - vec(0.0, 0.0, half), ray.direction), dot(ray.direction, ray.direction))
    slope, (x, y, z), (u, v, w) = ratio(radius, 2 * half), ray.at(start), ray.direction
    z, w = (half - z) * slope, -w * slope  # the radius at the ray's height, and its rate
    a, b, c = u * u + v * v - w * w, x * u + y * v - z * w, x * x + y * y - z * z
    discriminant = b * b - a * c
    q = -b - sign(b) * root(discriminant)
    one, other = select(abs(a) > 1e-12, ratio(q, a, 1e-12), sign(q) * FAR), ratio(c, q)
    low, high = minimum(one, other), maximum(one, other)
    # A steep ray crosses both halves of the double cone, and stays in the lower one at one end.
    enter, leave = select(a >= -1e-12, (low, high), select(w > 0, (high, FAR + 0 * a), (-FAR + 0 * a, low)))
    enter = select((discriminant < 0) & (a > 0), FAR, enter)
    normal = vec(x + u * enter, y + v * enter, maximum(z + w * enter, 1e-6 * radius) * slope)
    return RayInterval(start + enter, start + leave, normal).intersection(in_slab(ray, 2, half))


def _face(size: Vec, direction: Vec) -> Face:
    base = cap(direction)
    slant = Face(unit(vec(*azimuth(direction) * (2 * size[2]), size[0])), ~base.flat)
    return select(-direction[2] > dot(direction, slant.normal), base, slant)


def _face_corner(size: Vec, face: Face, corner: FaceCorner) -> Vec:
    height = corner.square[0]
    on_side = vec(*corner.azimuth * ((1 - height) / 2), height) * size + corner.aside
    return select(face.flat, cap_corner(size, face, corner), on_side)


def _extent(size: Vec, direction: Vec) -> Scalar:
    radial, axial = size[0] * norm(direction[:2]), size[2] * direction[2]
    return maximum(axial, radial - axial)


CONE = ShapeType(
    number=5,
    public=Cone,
    arguments={"radius": POSITIVE, "half_height": POSITIVE},
    size=lambda xp, radius, half: xp.stack([radius, radius, half], -1),
    shown=(0, 2),
    mass=_mass,
    centroid_height=lambda _, __, half: -half / 2,
    support=_support,
    ray=_ray,
    face=_face,
    face_corner=_face_corner,
    curvature=rim_curvature,
    extent=_extent,
    rimmed=True,
)
