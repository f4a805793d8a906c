"""Measures the segments of routes. A segment's *pulls* are the wrenches by which its length grows with the twists."""

import math
from typing import Any, NamedTuple

from jax import lax

from jaxsleep._runtime.math import (
    Pose,
    Scalar,
    Vec,
    basis,
    clip,
    compose,
    conjugate,
    cross,
    dot,
    logarithm,
    norm,
    ratio,
    root,
    rotate,
    select,
    total,
    unit,
    vec,
)
from jaxsleep._state.actuation import SegmentKind

SEGMENT, SIDES = "kind frames gear side weight", "position orientation center_of_mass velocity angular_velocity"
_BISECTIONS = 14  # for the point at which a tendon touches the inside of a ring


class Stretch(NamedTuple):
    length: Scalar
    speed: Scalar
    pulls: Vec  # (3, 6), about the centres of mass of the first three bodies


def _wedge(a: Vec, b: Vec) -> Scalar:
    return a[0] * b[1] - a[1] * b[0]


def _around(start: Vec, end: Vec, radius: Scalar, side: Vec, has_side: Scalar) -> tuple[Scalar, Vec, Vec, Scalar]:
    """Wraps a path in the plane around a circle. Returns whether it touches, its two tangent points, and the arc."""

    def tangent(point: Vec, turn: float) -> Vec:
        square = dot(point, point)
        return (point * radius + vec(-point[1], point[0]) * (turn * root(square - radius * radius))) * ratio(
            radius, square
        )

    def path(turn: float) -> tuple[Scalar, tuple[Vec, Vec, Scalar]]:
        first, last = tangent(start, turn), tangent(end, -turn)
        angle = lax.atan2(turn * _wedge(first, last), dot(first, last) + 1e-12)
        angle = select(angle < 0, angle + 2 * math.pi, angle)
        # Tangents that cross each other make a loop.
        loops = (_wedge(first - start, end - start) * _wedge(first - start, last - start) < 0) & (
            _wedge(last - end, start - end) * _wedge(last - end, first - end) < 0
        )
        score = select(has_side, dot(unit(first + last), unit(side)), -ratio(norm(first - last), radius))
        return select(~loops, score, -9.0), (first, last, angle * radius)

    (left, one), (right, other), line = path(1), path(-1), end - start
    nearest = start + line * clip(ratio(-dot(line, start), dot(line, line)), 0.0, 1.0)
    blocked = (norm(nearest) < radius) | (has_side & (dot(side, nearest) < 0))
    outside = (norm(start) > radius) & (norm(end) > radius) & ((left > -9) | (right > -9))
    return blocked & outside, *select(left > right, one, other)


def _through(start: Vec, end: Vec, radius: Scalar) -> tuple[Scalar, Vec, Vec, Scalar]:
    """Likewise leads a path through a circle. It bends where the radius bisects its angle."""
    line, fraction = end - start, 0.5 + 0 * radius
    nearest = start + line * clip(ratio(-dot(line, start), dot(line, line)), 0.0, 1.0)
    for k in range(_BISECTIONS):
        point = unit(start + line * fraction) * radius
        further = _wedge(point, unit(start - point) + unit(end - point)) * _wedge(start, end) > 0
        fraction = lax.stop_gradient(select(further, fraction + 0.5 ** (k + 2), fraction - 0.5 ** (k + 2)))
    point = unit(start + line * fraction) * radius
    return norm(nearest) > radius, point, point, 0 * radius


def _tendon(segment: Any, frames: list[Pose]) -> tuple[Scalar, Vec, Vec]:
    """Returns the length of a path between two sites, and the points towards which it leaves them."""
    wrap, radius = frames[1], segment.gear[0]
    start, end, side = (wrap.inside(frames[i].position) for i in (0, 2, 3))
    # Around a sphere the path stays in a plane through the centre. Around a cylinder it is a helix.
    normal, zero = cross(unit(start), unit(end)), 0 * radius
    normal = select(norm(normal) > 1e-6, unit(normal), basis(unit(start))[1])
    upright = vec(vec(1 + zero, zero, zero), vec(zero, 1 + zero, zero), vec(zero, zero, 1 + zero))
    axes = select(segment.kind == SegmentKind.SPHERE, vec(unit(start), cross(normal, unit(start)), normal), upright)
    start, end, side = axes @ start, axes @ end, axes @ side
    outer = _around(start[:2], end[:2], radius, side[:2], segment.side > 0)
    touches, first, last, arc = select(segment.side < 0, _through(start[:2], end[:2], radius), outer)
    before, after = norm(first - start[:2]), norm(end[:2] - last)
    slope = ratio(end[2] - start[2], before + arc + after)
    points = vec(*first, start[2] + slope * before), vec(*last, end[2] - slope * after)
    first, last = (wrap.position + rotate(wrap.orientation, axes.T @ x) for x in points)
    wrapped = (before + arc + after) * root(1 + slope * slope), first, last
    straight = norm(frames[2].position - frames[0].position), frames[2].position, frames[0].position
    return select(touches & (segment.kind != SegmentKind.STRAIGHT), wrapped, straight)


def measure_segment(segment: Any, sides: Any, present: Vec) -> Stretch:
    """`sides` holds the four bodies, and `present` is false for the world."""
    zero = 0 * segment.weight
    upright = Pose(Vec([zero] * 3), vec(1 + zero, zero, zero, zero))
    bodies = [
        select(x, Pose(p, unit(q)), upright) for x, p, q in zip(present, sides.position, sides.orientation, strict=True)
    ]
    frames = [body.then(Pose(own[:3], own[3:])) for body, own in zip(bodies, segment.frames, strict=True)]
    start, end, nothing = frames[0].position, frames[2].position, upright.position

    # Each kind gives its length, a force and a torque at the third frame, and a force and a torque at the first.
    length, leaving, arriving = _tendon(segment, frames)
    tendon = length, unit(end - arriving), nothing, unit(start - leaving), nothing

    force, torque = (rotate(frames[3].orientation, segment.gear[i : i + 3]) for i in (0, 3))
    angle = logarithm(compose(conjugate(frames[0].orientation), frames[2].orientation))
    length = dot(segment.gear, vec(*frames[0].inside(end), *angle))
    offset = select(segment.kind == SegmentKind.OFFSET, length, 0.0), force, torque, -force, -torque

    axis, arm = rotate(frames[0].orientation, vec(zero, zero, 1 + zero)), end - start
    along = dot(axis, arm)
    rod = root(along * along + segment.gear[0] ** 2 - dot(arm, arm))
    force = axis + (arm - axis * along) * ratio(1.0, rod)
    crank = along - rod, force, nothing, -force, cross(axis, arm) * (1 - ratio(along, rod))

    others = select(segment.kind == SegmentKind.CRANK, crank, offset)
    length, force, torque, back, counter = select(segment.kind < SegmentKind.OFFSET, tendon, others)
    centers = [
        body.position + rotate(body.orientation, x) for body, x in zip(bodies, sides.center_of_mass, strict=True)
    ]
    # The second body takes whatever balances the other two.
    balance = -(torque + counter + cross(end - centers[1], force) + cross(start - centers[1], back))
    pulls = vec(
        vec(*back, *counter + cross(start - centers[0], back)),
        vec(*-(force + back), *balance),
        vec(*force, *torque + cross(end - centers[2], force)),
    )
    pulls = Vec(select(x, pull * segment.weight, 0.0) for x, pull in zip(present[:3], pulls, strict=True))
    twists = (select(present[i], vec(*sides.velocity[i], *sides.angular_velocity[i]), 0.0) for i in range(3))
    return Stretch(length * segment.weight, total(map(dot, pulls, twists)), pulls)
