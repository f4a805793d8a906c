"""Defines the tables of joints and sites. Shapes are given for one world, and -1 stands for no row.

Every joint has seven *axes*: three that slide along its frame, three that turn about it, and one derived from others,
which is the whole angle of a ball joint or the length of a tendon. An axis whose limits are equal is locked.
"""

from typing import Any

from jax import Array

from jaxsleep._runtime.math import Record, Scalar
from jaxsleep._state.node import Node

AXES = 7
SLIDE, TURN, DERIVED = 0, 3, 6  # a slider moves along x, and a hinge turns about it


class JointKind:
    """Names the values of `Joints.kind`. The numbers are part of the file format."""

    FIXED, HINGE, SLIDER, BALL, DISTANCE = range(5)
    # Users have no handles for these.
    FREE = 5  # the root of a floating articulation; its axes are those of the world, through the centre of mass
    TIE = 6  # only an island edge, whose derived axis may be a tendon
    NAMES = ("FixedJoint", "HingeJoint", "SliderJoint", "BallJoint", "DistanceJoint")
    MOVING = ((), (TURN,), (SLIDE,), (3, 4, 5), (SLIDE,), tuple(range(6)), ())  # the axes that take springs and motors
    MAIN = (DERIVED, TURN, SLIDE, DERIVED, SLIDE, DERIVED, DERIVED)  # the one that takes limits, and is the `position`


class Drive(Record):
    """Holds the spring, friction, limits and motor of one axis, in m and N or in rad and N m."""

    stiffness: Scalar
    damping: Scalar
    rest: Scalar
    friction: Scalar
    armature: Scalar
    lower: Scalar
    upper: Scalar
    force: Scalar
    motor_stiffness: Scalar
    motor_damping: Scalar
    target: Scalar
    target_velocity: Scalar
    feed_forward: Scalar  # a force that is part of the motor's
    least_force: Scalar
    most_force: Scalar
    max_speed: Scalar  # that the axis keeps to while it has a motor


DRIVE_FIELDS = tuple(Drive.__annotations__)


class Joints(Node):
    """Has a row for each joint."""

    kind: Array  # (joint,), a JointKind
    alive: Array  # (joint,)
    articulation: Array  # (joint,), or -1 if it acts through impulses
    bodies: Array  # (joint, 2), the slots of the parent and the child; -1 is the world
    frames: Array  # (joint, 2, 7), a position and an orientation in each of those
    exclusion: Array  # (joint,), its column in the child's `Links.exclusions`
    reaction: Array  # (joint, 6), N and N m about the anchor, on the child, averaged over the last step
    restless: Array  # (joint,), whether it was driven or strained in the last step


class Axes(Node):
    """Has `AXES` consecutive rows for each joint."""

    drive: Array  # (axis, Drive)
    # A ball joint's position is a rotation vector. With impulses, these two only count a hinge's turns, and hold the
    # lag of a locked axis behind a kinematic body.
    position: Array  # (axis,)
    velocity: Array  # (axis,)
    # (axis, 4), forces of the last substep: of the limit, the friction and the motor; and that of a chain's equation,
    # or the acceleration of an axis in an articulation
    warm: Array
    compliance: Any = None  # (axis, AxisCompliance); only with a model file's compliant joints


class Articulations(Node):
    """Holds the joints in reduced coordinates. Each is a *node*, and articulations that a tendon couples share a row.

    The *coordinates* are the axes that an articulation uses: first its degrees of freedom (DOFs), and then tendons.
    """

    alive: Array  # (articulation,)
    breakable: Array  # (articulation,), whether its joints also have chains, to fall back on when one is removed
    joints: Array  # (articulation, node), parents first
    links: Array  # (articulation, node), the slot that each carries; -1 if another joint of that body follows
    above: Array  # (articulation, node), the node before it
    ancestry: Array  # (articulation, node, node), whether the second moves the first
    carriers: Array  # (articulation, node), the last DOF that moves it
    coordinates: Array  # (articulation, coordinate), node * AXES + axis; -1 for a tendon
    axes: Array  # (articulation, coordinate), their rows
    coupling: Array  # (articulation, derived, DOF); a tendon's length is this sum,
    curved: Array  # (articulation, derived), less a polynomial in this degree of freedom,
    curve: Array  # (articulation, derived, 6), with its origin and then its coefficients
    twists: Array  # (articulation, node, 2, 6), of the link and of a root's base, when the links were last placed


class Chains(Node):
    """Holds the joints that act through impulses, in runs in which each shares a body with the next."""

    joints: Array  # (chain, place)
    forward: Array  # (chain, place), whether the run enters at the parent
    closed: Array  # (chain,)


class Links(Node):
    """Holds the further columns that bodies have in a scene with joints or collision exclusions."""

    articulation: Array  # (body,)
    exclusions: Array  # (body, column), the slots that it does not collide with


class Multibody(Node):
    """Groups the tables of joints."""

    joints: Joints
    axes: Axes
    articulations: Articulations
    chains: Chains
    links: Links


class Sites(Node):
    """Has a row for each site, which is a frame fixed to a body or to the world."""

    body: Array  # (site,); -1 is the world
    pose: Array  # (site, 7), in its frame
