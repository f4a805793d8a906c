"""Where a ray enters a shape, in closed form. Each convex shape holds one stretch of the ray's line."""

import functools

import jax.numpy as jnp
from jax import Array

from jaxsleep._base.constants import FAR
from jaxsleep._geometry.kinds import FACET, TRIANGLE, Kinds, by_kind, cases_of
from jaxsleep._geometry.ray_intervals import Ray, Stretch, below
from jaxsleep._geometry.shapes.polytopes import HULL
from jaxsleep._geometry.support import GeometryContext, Solid
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.math import (
    Scalar,
    Vec,
    cross,
    dot,
    least,
    maximum,
    root,
    select,
    sign,
    unit,
)

_SHALLOW = 0.2  # sine; the skin of a facet is no thicker for a ray that is shallower
_SEAM = 1e-5  # of a triangle; its edges reach this much further, so that no ray slips between two


def _triangle(ray: Ray, corners: Vec) -> Stretch:
    a, b = corners[1] - corners[0], corners[2] - corners[0]
    normal = cross(a, b)
    facing = unit(normal) * -sign(dot(normal, ray.direction))
    time = below(Ray(ray.origin - corners[0], ray.direction), facing, 0.0).enter
    point, square = (ray.origin - corners[0]) + ray.direction * time, dot(normal, normal)
    u, v = dot(cross(point, b), normal), dot(cross(a, point), normal)
    slack = _SEAM * square + 4e-7 * abs(time) * root(square * (dot(a, a) + dot(b, b)) * dot(*[ray.direction] * 2))
    return Stretch(select(least((u, v, square - u - v)) >= -slack, time, FAR), time, facing)


def stretch_in(kinds: Kinds, solid: Solid, ray: Ray, in_hull: Stretch | None) -> Stretch:
    """The ray is in the shape's frame. A hull's stretch is given."""
    size, zero = solid.size, 0 * ray.origin[0]

    def facet() -> Stretch:
        """The ray is tested against its middle, so that none slips between two, and enters by its skin."""
        middle = _triangle(ray, solid.corners)  # type: ignore[arg-type]
        return middle._replace(enter=middle.enter - solid.skin / maximum(abs(ray.direction[2]), _SHALLOW))

    cases = {
        FACET: facet,
        **cases_of("ray", size, ray),
        HULL.number: lambda: in_hull,
        TRIANGLE: lambda: _triangle(ray, solid.corners),  # type: ignore[arg-type]
    }
    return by_kind(kinds, solid.kind, Stretch(zero + FAR, zero - FAR, 0 * size), cases)


def entry(kinds: Kinds, solid: Solid, ray: Ray, in_hull: Stretch | None) -> tuple[Scalar, Vec]:
    """When the ray enters: negative if it starts inside, and infinite for a miss. Also the normal there."""
    enter, leave, normal = stretch_in(kinds, solid, ray, in_hull)
    return select((enter <= leave) & (leave > 0) & (enter < FAR / 2), enter, jnp.inf), normal


def _behind_planes(ray: Ray, planes: Vec, stretch: Stretch) -> Stretch:
    return functools.reduce(Stretch.within, (below(ray, plane[:3], plane[3]) for plane in planes), stretch)


def shoot(geometry: GeometryContext, solid: Solid, ray: Ray, live: Array) -> tuple[Array, Vec]:
    """`entry` for arrays of lanes."""
    in_hull, far = None, jnp.full_like(ray.origin[0], FAR)
    if HULL.number in geometry.kinds:

        def narrow(planes: Vec, _: Array, stretch: Stretch) -> Stretch:
            return fused(_behind_planes, ray, planes, stretch)

        in_hull = geometry.over_hull(solid, live, True, narrow, Stretch(-far, far, ray.direction))
    return geometry.run(entry, solid, ray, in_hull)
