"""The interval of a ray's line that lies inside a half-space, a slab, a ball or a tube."""

from typing import NamedTuple

from jaxsleep._base.constants import FAR
from jaxsleep._runtime.math import Scalar, Vec, dot, maximum, minimum, ratio, root, select, sign, vec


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


def in_slab(ray: Ray, axis: int, half: Scalar) -> Stretch:
    along, across = ray.direction[axis], ray.origin[axis]
    side, inside = sign(along), abs(across) <= half
    enter, leave = (ratio(end * side - across, along, 1e-12) for end in (-half, half))
    level = select(inside, -FAR + 0 * half, FAR)
    normal = Vec(-side if i == axis else 0 * side for i in range(3))
    enter, leave = select(abs(along) > 1e-12, (enter, leave), (level, -level))
    return Stretch(enter, leave, normal)


def in_ball(ray: Ray, scale: Vec) -> Stretch:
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


def in_sphere(ray: Ray, radius: Scalar, height: Scalar) -> Stretch:
    """Intersects a sphere whose centre lies at this height on the z axis."""
    return in_ball(ray._replace(origin=ray.origin - vec(0.0, 0.0, height)), Vec([ratio(1.0, radius)] * 3))


def in_tube(ray: Ray, radius: Scalar, half: Scalar) -> Stretch:
    """Intersects a cylinder about z, as an infinite one within a slab."""
    inverse = ratio(1.0, radius)
    return in_ball(ray, vec(inverse, inverse, 0 * ray.origin[0])).within(in_slab(ray, 2, half))
