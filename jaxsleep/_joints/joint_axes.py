"""Computes the coordinates and axes of one joint from the poses and twists of its two bodies."""

import math
from typing import NamedTuple

from jax import lax

from jaxsleep._runtime.math import (
    Pose,
    Scalar,
    Vec,
    basis,
    compose,
    conjugate,
    cross,
    dot,
    logarithm,
    nonzero,
    norm,
    reciprocal,
    rotate,
    rotation_matrix,
    select,
    turned,
    unit,
    vec,
)
from jaxsleep._state.joints import JointKind


class JointSide(NamedTuple):
    """Holds the motion of one of a joint's bodies, and the joint's frame in that body."""

    position: Vec  # m
    offset: Vec  # m, from there to the centre of mass
    orientation: Vec
    center: Vec  # m, the centre of mass in the body's frame
    twist: Vec
    frame: Pose

    @property
    def lever(self) -> Vec:
        """Returns the vector from the centre of mass to the anchor, in the world frame."""
        return rotate(self.orientation, self.frame.position - self.center)

    def after(self, time: Scalar) -> "JointSide":
        """Extrapolates the pose over `time`, at a constant twist."""
        travel = self.twist * time
        return self._replace(offset=self.offset + travel[:3], orientation=turned(self.orientation, travel[3:]))


class Relation(NamedTuple):
    """Holds a joint's coordinates and the terms of its Jacobian, in the world frame."""

    position: Vec  # of the seven axes
    sliding: Vec  # (3, 3), their directions
    turning: Vec
    levers: Vec  # (2, 3), m, from each centre of mass to the child's anchor
    curvature: Vec  # (6,), the acceleration of the axes at constant twists

    @property
    def tilt(self) -> Vec:
        """Returns the weights with which the turning axes sum to the derived one."""
        return unit(self.position[3:6])

    def speeds(self, a: Vec, b: Vec) -> Vec:
        """Returns the speeds of the seven axes, for these twists of the two sides."""
        linear = b[:3] + cross(b[3:], self.levers[1]) - a[:3] - cross(a[3:], self.levers[0])
        angular = self.turning @ (b[3:] - a[3:])
        return vec(*self.sliding @ linear, *angular, dot(self.tilt, angular))


def _turns(kind: Scalar, turn: Vec, last: Scalar) -> Vec:
    """Returns the three angular coordinates of a relative rotation.

    A hinge's angle is unwrapped to be nearest `last`.
    """
    w, x, y, z = turn
    angle = 2 * lax.atan2(x, select((w == 0) & (x == 0), 1.0, w))
    angle = angle + 2 * math.pi * lax.round(lax.stop_gradient(last - angle) * (0.5 / math.pi))
    return select(kind == JointKind.HINGE, vec(angle, 2 * (w * y - x * z), 2 * (x * y + w * z)), logarithm(turn))


def relation(kind: Scalar, a: JointSide, b: JointSide, last_angle: Scalar) -> Relation:
    """Measures the joint between the parent `a` and the child `b`. `last_angle` unwraps a hinge's angle."""
    first, second = (compose(side.orientation, side.frame.orientation) for side in (a, b))
    apart = ((b.position - a.position) - a.lever) + (b.offset - a.offset + b.lever)
    spin_a, spin_b, ranged = a.twist[3:], b.twist[3:], (kind == JointKind.DISTANCE) & nonzero(apart)
    length, fixed = norm(apart), rotation_matrix(first).T
    sliding = select(ranged, basis(unit(apart)), fixed)
    turning = select(kind == JointKind.BALL, rotation_matrix(second).T, fixed)
    angles = _turns(kind, compose(conjugate(first), second), last_angle)

    parting = b.twist[:3] + cross(spin_b, b.lever) - a.twist[:3] - cross(spin_a, a.lever)
    spin = select(ranged, cross(apart, parting) * reciprocal(length * length), spin_a)  # of the sliding axes
    bend = cross(spin_b, cross(spin_b, b.lever)) - cross(spin_a, cross(spin_a, a.lever))
    bend = bend + cross(spin, cross(spin, apart) - parting * 2)
    return Relation(
        vec(*sliding @ apart, *angles, select(kind == JointKind.BALL, norm(angles), 0.0)),
        sliding,
        turning,
        vec(a.lever + select(ranged, 0 * apart, apart), b.lever),
        vec(*sliding @ bend, *turning @ cross(spin_b, spin_a)),
    )
