"""Computes the interval of a ray's line that lies inside a half-space, a slab, an ellipsoid or a cylinder."""

from typing import NamedTuple

from jaxsleep._base.constants import FAR
from jaxsleep._runtime.math import Scalar, Vec, dot, maximum, minimum, ratio, root, select, sign, vec


class Ray(NamedTuple):
    """Describes the points `origin + time * direction`. The direction may have any length."""

    origin: Vec
    direction: Vec

    def at(self, time: Scalar) -> Vec:
        return self.origin + self.direction * time


class RayInterval(NamedTuple):
    """Holds the times at which a ray's line enters and leaves a convex shape."""

    enter: Scalar  # in multiples of the direction; the interval is empty if this comes after `leave`
    leave: Scalar
    normal: Vec  # where it enters, of any length

    def intersection(self, other: "RayInterval") -> "RayInterval":
        later = other.enter > self.enter
        return select(later, other, self)._replace(leave=minimum(self.leave, other.leave))

    def union(self, other: "RayInterval") -> "RayInterval":
        """Returns the smallest interval that covers both."""
        a, b = (select(s.enter <= s.leave, s, s._replace(enter=FAR, leave=-FAR)) for s in (self, other))
        return select(b.enter < a.enter, b, a)._replace(leave=maximum(a.leave, b.leave))


def below(ray: Ray, normal: Vec, offset: Scalar) -> RayInterval:
    """Intersects a ray with the half-space `dot(normal, x) <= offset`."""
    height, rise = dot(normal, ray.origin) - offset, dot(normal, ray.direction)
    time, level = -ratio(height, rise, 1e-12), abs(rise) <= 1e-12
    enter = select(level, sign(height - 1e-30) * FAR, select(rise < 0, time, -FAR))
    return RayInterval(enter, select(level | (rise < 0), FAR, time), normal)


def in_slab(ray: Ray, axis: int, half: Scalar) -> RayInterval:
    """Intersects a ray with the slab that reaches `half` each way along a coordinate axis."""
    along, across = ray.direction[axis], ray.origin[axis]
    side, inside = sign(along), abs(across) <= half
    enter, leave = (ratio(end * side - across, along, 1e-12) for end in (-half, half))
    level = select(inside, -FAR + 0 * half, FAR)
    normal = Vec(-side if i == axis else 0 * side for i in range(3))
    enter, leave = select(abs(along) > 1e-12, (enter, leave), (level, -level))
    return RayInterval(enter, leave, normal)


def in_ball(ray: Ray, scale: Vec) -> RayInterval:
    """Intersects a ray with the ellipsoid of the points whose length is at most 1 when multiplied by `scale`."""
    origin, direction = ray.origin * scale, ray.direction * scale
    square = dot(direction, direction)
    middle = -ratio(dot(origin, direction), square, 1e-20)
    nearest = origin + direction * middle  # measuring from here loses no digits far away
    room = 1 - dot(nearest, nearest)
    half = select(square > 1e-20, root(ratio(room, square, 1e-20)), FAR)
    return RayInterval(
        select(room >= 0, middle - half, FAR),
        middle + half - select(room >= 0, 0 * half, 2 * FAR),
        (nearest - direction * half) * scale,
    )


def in_sphere(ray: Ray, radius: Scalar, height: Scalar) -> RayInterval:
    """Intersects a ray with a sphere whose centre lies at this height on the z axis."""
    return in_ball(ray._replace(origin=ray.origin - vec(0.0, 0.0, height)), Vec([ratio(1.0, radius)] * 3))


def in_tube(ray: Ray, radius: Scalar, half: Scalar) -> RayInterval:
    """Intersects a ray with a cylinder about z, as an infinite cylinder within a slab."""
    inverse = ratio(1.0, radius)
    return in_ball(ray, vec(inverse, inverse, 0 * ray.origin[0])).intersection(in_slab(ray, 2, half))
