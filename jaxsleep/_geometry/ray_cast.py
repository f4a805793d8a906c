"""Casts a ray against one shape in closed form. A convex shape contains one interval of the ray's line."""

import functools

import jax.numpy as jnp
from jax import Array

from jaxsleep._base.constants import FAR
from jaxsleep._geometry.kinds import FACET, TRIANGLE, Kinds, by_kind, cases_of
from jaxsleep._geometry.ray_intervals import Ray, RayInterval, below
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


def _triangle(ray: Ray, corners: Vec) -> RayInterval:
    a, b = corners[1] - corners[0], corners[2] - corners[0]
    normal = cross(a, b)
    facing = unit(normal) * -sign(dot(normal, ray.direction))
    time = below(Ray(ray.origin - corners[0], ray.direction), facing, 0.0).enter
    point, square = (ray.origin - corners[0]) + ray.direction * time, dot(normal, normal)
    u, v = dot(cross(point, b), normal), dot(cross(a, point), normal)
    slack = _SEAM * square + 4e-7 * abs(time) * root(square * (dot(a, a) + dot(b, b)) * dot(*[ray.direction] * 2))
    return RayInterval(select(least((u, v, square - u - v)) >= -slack, time, FAR), time, facing)


def ray_interval(kinds: Kinds, solid: Solid, ray: Ray, in_hull: RayInterval | None) -> RayInterval:
    """Returns the interval of a ray, given in the shape's frame, that is inside it. A hull's interval is passed in."""
    size, zero = solid.size, 0 * ray.origin[0]

    def facet() -> RayInterval:
        """Tests the ray against the mid-surface, so that it cannot slip between facets, and enters it at the skin."""
        middle = _triangle(ray, solid.corners)  # type: ignore[arg-type]
        return middle._replace(enter=middle.enter - solid.skin / maximum(abs(ray.direction[2]), _SHALLOW))

    cases = {
        FACET: facet,
        **cases_of("ray", size, ray),
        HULL.number: lambda: in_hull,
        TRIANGLE: lambda: _triangle(ray, solid.corners),  # type: ignore[arg-type]
    }
    return by_kind(kinds, solid.kind, RayInterval(zero + FAR, zero - FAR, 0 * size), cases)


def ray_entry(kinds: Kinds, solid: Solid, ray: Ray, in_hull: RayInterval | None) -> tuple[Scalar, Vec]:
    """Returns the time of entry and the normal there. The time is negative from inside, and infinite for a miss."""
    enter, leave, normal = ray_interval(kinds, solid, ray, in_hull)
    return select((enter <= leave) & (leave > 0) & (enter < FAR / 2), enter, jnp.inf), normal


def _clip_to_planes(ray: Ray, planes: Vec, interval: RayInterval) -> RayInterval:
    return functools.reduce(RayInterval.intersection, (below(ray, plane[:3], plane[3]) for plane in planes), interval)


def ray_entry_lanes(geometry: GeometryContext, solid: Solid, ray: Ray, live: Array) -> tuple[Array, Vec]:
    """Runs `ray_entry` on arrays of lanes, after clipping the ray against the planes of any hull."""
    in_hull, far = None, jnp.full_like(ray.origin[0], FAR)
    if HULL.number in geometry.kinds:

        def clip_block(planes: Vec, _: Array, interval: RayInterval) -> RayInterval:
            return fused(_clip_to_planes, ray, planes, interval)

        in_hull = geometry.fold_hull_blocks(solid, live, True, clip_block, RayInterval(-far, far, ray.direction))
    return geometry.run(ray_entry, solid, ray, in_hull)
