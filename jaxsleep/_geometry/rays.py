"""Where a ray enters a shape, in closed form. Each convex shape holds one stretch of the ray's line."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsleep._constants import FAR
from jaxsleep._geometry.kinds import FACET, Geometry
from jaxsleep._geometry.support import TRIANGLE, Kinds, Kit, Solid, by_kind
from jaxsleep._math import Scalar, Vec, cross, dot, least, maximum, minimum, ratio, root, select, sign, unit, vec
from jaxsleep._pool.lanes import fused

_SHALLOW = 0.2  # sine; the skin of a facet is no thicker for a ray that is shallower
_SEAM = 1e-5  # of a triangle; its edges reach this much further, so that no ray slips between two


class Ray(NamedTuple):
    origin: Vec
    direction: Vec

    def at(self, time: Scalar) -> Vec:
        return self.origin + self.direction * time


class Stretch(NamedTuple):
    enter: Scalar  # in multiples of the direction; there is no stretch if this comes after the other
    leave: Scalar
    normal: Vec  # where it enters, of any length

    def within(self, other: "Stretch") -> "Stretch":
        later = other.enter > self.enter
        return select(later, other, self)._replace(leave=minimum(self.leave, other.leave))

    def joined(self, other: "Stretch") -> "Stretch":
        a, b = (select(s.enter <= s.leave, s, s._replace(enter=FAR, leave=-FAR)) for s in (self, other))
        return select(b.enter < a.enter, b, a)._replace(leave=maximum(a.leave, b.leave))


def below(ray: Ray, normal: Vec, offset: Scalar) -> Stretch:
    height, rise = dot(normal, ray.origin) - offset, dot(normal, ray.direction)
    time, level = -ratio(height, rise, 1e-12), abs(rise) <= 1e-12
    enter = select(level, sign(height - 1e-30) * FAR, select(rise < 0, time, -FAR))
    return Stretch(enter, select(level | (rise < 0), FAR, time), normal)


def _slab(ray: Ray, axis: int, half: Scalar) -> Stretch:
    along, across = ray.direction[axis], ray.origin[axis]
    side, inside = sign(along), abs(across) <= half
    enter, leave = (ratio(end * side - across, along, 1e-12) for end in (-half, half))
    level = select(inside, -FAR + 0 * half, FAR)
    normal = Vec(-side if i == axis else 0 * side for i in range(3))
    enter, leave = select(abs(along) > 1e-12, (enter, leave), (level, -level))
    return Stretch(enter, leave, normal)


def _ball(ray: Ray, scale: Vec) -> Stretch:
    """Of the points that have a length of at most 1 when they are scaled."""
    origin, direction = ray.origin * scale, ray.direction * scale
    square = dot(direction, direction)
    middle = -ratio(dot(origin, direction), square, 1e-20)
    nearest = origin + direction * middle  # measuring from here loses no digits far away
    room = 1 - dot(nearest, nearest)
    half = select(square > 1e-20, root(ratio(room, square, 1e-20)), FAR)
    return Stretch(
        select(room >= 0, middle - half, FAR),
        middle + half - select(room >= 0, 0 * half, 2 * FAR),
        (nearest - direction * half) * scale,
    )


def _cone(ray: Ray, radius: Scalar, half: Scalar) -> Stretch:
    # From the point nearest to the tip, where the two roots meet and would otherwise lose half their digits.
    start = -ratio(dot(ray.origin - vec(0.0, 0.0, half), ray.direction), dot(ray.direction, ray.direction))
    slope, (x, y, z), (u, v, w) = ratio(radius, 2 * half), ray.at(start), ray.direction
    z, w = (half - z) * slope, -w * slope  # the radius at the ray's height, and its rate
    a, b, c = u * u + v * v - w * w, x * u + y * v - z * w, x * x + y * y - z * z
    square = b * b - a * c
    q = -b - sign(b) * root(square)
    one, other = select(abs(a) > 1e-12, ratio(q, a, 1e-12), sign(q) * FAR), ratio(c, q)
    low, high = minimum(one, other), maximum(one, other)
    # A steep ray crosses both halves of the double cone, and stays in the lower one at one end.
    enter, leave = select(a >= -1e-12, (low, high), select(w > 0, (high, FAR + 0 * a), (-FAR + 0 * a, low)))
    enter = select((square < 0) & (a > 0), FAR, enter)
    normal = vec(x + u * enter, y + v * enter, maximum(z + w * enter, 1e-6 * radius) * slope)
    return Stretch(start + enter, start + leave, normal).within(_slab(ray, 2, half))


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
    inverse = Vec(ratio(1.0, x) for x in size)

    def tube(half: Scalar) -> Stretch:
        return _ball(ray, vec(inverse[0], inverse[0], zero)).within(_slab(ray, 2, half))

    def ball(height: Scalar) -> Stretch:
        return _ball(ray._replace(origin=ray.origin - vec(0.0, 0.0, height)), Vec([inverse[0]] * 3))

    def facet() -> Stretch:
        """The ray is tested against its middle, so that none slips between two, and enters by its skin."""
        middle = _triangle(ray, solid.corners)  # type: ignore[arg-type]
        return middle._replace(enter=middle.enter - solid.skin / maximum(abs(ray.direction[2]), _SHALLOW))

    cases = {
        FACET: facet,
        Geometry.PLANE: lambda: below(ray, size, 0.0),
        Geometry.BOX: lambda: functools.reduce(Stretch.within, (_slab(ray, i, size[i]) for i in range(3))),
        Geometry.CAPSULE: lambda: ball(size[1]).joined(ball(-size[1])).joined(tube(size[1])),
        Geometry.SPHERE: lambda: ball(zero),
        Geometry.CYLINDER: lambda: tube(size[2]),
        Geometry.CONE: lambda: _cone(ray, size[0], size[2]),
        Geometry.ELLIPSOID: lambda: _ball(ray, inverse),
        Geometry.HULL: lambda: in_hull,
        TRIANGLE: lambda: _triangle(ray, solid.corners),  # type: ignore[arg-type]
    }
    return by_kind(kinds, solid.kind, Stretch(zero + FAR, zero - FAR, 0 * size), cases)


def entry(kinds: Kinds, solid: Solid, ray: Ray, in_hull: Stretch | None) -> tuple[Scalar, Vec]:
    """When the ray enters: negative if it starts inside, and infinite for a miss. Also the normal there."""
    enter, leave, normal = stretch_in(kinds, solid, ray, in_hull)
    return select((enter <= leave) & (leave > 0) & (enter < FAR / 2), enter, jnp.inf), normal


def _behind_planes(ray: Ray, planes: Vec, stretch: Stretch) -> Stretch:
    return functools.reduce(Stretch.within, (below(ray, plane[:3], plane[3]) for plane in planes), stretch)


def shoot(kit: Kit, solid: Solid, ray: Ray, live: Array) -> tuple[Array, Vec]:
    """`entry` for arrays of lanes."""
    in_hull, far = None, jnp.full_like(ray.origin[0], FAR)
    if Geometry.HULL in kit.kinds:

        def narrow(planes: Vec, _: Array, stretch: Stretch) -> Stretch:
            return fused(_behind_planes, ray, planes, stretch)

        in_hull = kit.over_hull(solid, live, True, narrow, Stretch(-far, far, ray.direction))
    return kit.run(entry, solid, ray, in_hull)
