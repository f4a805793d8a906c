"""Defines the joints that users pass to `Scene.add_joint`.

Their numbers may be traced, and arrays give each joint its own value.
"""

import dataclasses
import math
from typing import Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Motor:
    """Pushes with `stiffness * (target - position) + damping * (target_velocity - velocity)`, up to `max_force`.

    The targets start at rest where the joint was built, and `set_joint` moves them.
    """

    stiffness: Any = 0
    damping: Any = 0
    max_force: Any = math.inf


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Moving:
    """Holds the settings of all joints that can move, in m and N or in rad and N m."""

    limits: Any = None  # (lower, upper); either may be infinite
    motor: Motor | None = None
    stiffness: Any = 0  # of a spring
    damping: Any = 0
    friction: Any = 0  # dry; the greatest force that it holds
    armature: Any = 0  # the inertia of a drive, kg or kg m²


@dataclasses.dataclass(frozen=True)
class HingeJoint(_Moving):
    """Turns about `axis`. Its position is 0 as built, and its spring pulls towards `rest`."""

    axis: Any
    rest: Any = dataclasses.field(default=0, kw_only=True)


@dataclasses.dataclass(frozen=True)
class SliderJoint(_Moving):
    """Slides along `axis`. Its position is 0 as built, and its spring pulls towards `rest`."""

    axis: Any
    rest: Any = dataclasses.field(default=0, kw_only=True)


@dataclasses.dataclass(frozen=True)
class BallJoint(_Moving):
    """Turns about any axis. Its position is the angle from the pose as built, which `limits=(0, angle)` bounds."""


@dataclasses.dataclass(frozen=True)
class FixedJoint:
    """Holds two bodies as they were built."""


@dataclasses.dataclass(frozen=True)
class DistanceJoint(_Moving):
    """Acts on the distance between two anchors. `length` is that as built, unless it is given.

    By itself it is a rod of that length. With `limits=(0, length)` it is a rope, and with a `stiffness` a spring.
    """

    length: Any = None


JOINTS = FixedJoint, HingeJoint, SliderJoint, BallJoint, DistanceJoint  # by `JointKind`
