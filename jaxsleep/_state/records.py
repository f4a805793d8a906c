"""Defines the packed rows that the stages hand to each other through the state."""

from collections.abc import Iterable

from jaxsleep._base.constants import POINTS
from jaxsleep._runtime.math import Record, Scalar, Vec, field, turned


class Snapshot(Record):
    """Holds all that a contact needs to know of a body at the start of a step, in the world frame."""

    position: Vec = field(3)  # m
    offset: Vec = field(3)  # m, from there to the centre of mass; kept apart so that it keeps its precision
    orientation: Vec = field(4)
    velocity: Vec = field(3)  # m/s
    spin: Vec = field(3)  # rad/s
    acceleration: Vec = field(3)  # m/s², without contacts
    inverse_inertia: Vec = field(6)  # 1/(kg m²), symmetric
    inverse_mass: Scalar  # 1/kg; 0 for a body that contacts cannot move
    radius: Scalar  # m, of the bounding sphere about the centre of mass
    width: Scalar  # m, the smallest extent
    friction: Scalar
    restitution: Scalar  # of its first part

    def after(self, time: Scalar) -> "Snapshot":
        """Moves the pose through `time` seconds of free flight, and keeps the velocities."""
        travel = (self.velocity + self.acceleration * (0.5 * time)) * time
        return self.replace(offset=self.offset + travel, orientation=turned(self.orientation, self.spin * time))

    def to(self, other: "Snapshot") -> Vec:
        """Returns the vector from this centre of mass to the other's, without losing digits far from the origin."""
        return (other.position - self.position) + (other.offset - self.offset)


class Manifold(Record):
    """Holds a plane fixed in the *reference* body, and points fixed in the *incident* one. It suits small motions."""

    normal: Vec = field(3)  # out of the reference body, in its frame
    offset: Scalar  # m, of the plane from that body's centre of mass
    points: Vec = field(POINTS, 3)  # m, from the incident body's centre of mass, in its frame
    radii: Vec = field(POINTS)  # m; the incident surface lies this far from each point. They differ along a cone.
    valid: Vec = field(POINTS)  # 1 or 0; or -1 for a probe, which is never solved

    @property
    def is_round(self) -> Scalar:
        return self.radii[0] > 0

    def on_surface(self, points: Iterable[Vec], normal: Vec) -> Vec:
        """Moves its points by their radii onto the incident surface. They and the normal may be in any one frame."""
        return Vec(point - normal * radius for point, radius in zip(points, self.radii, strict=True))


class CachedPose(Record):
    """Holds the pose of a pair's smaller body in the frame of the larger, when their manifold was computed."""

    position: Vec = field(3)
    orientation: Vec = field(4)


class Material(Record):
    """Holds the mixed surface properties of a pair, as the hooks left them."""

    friction: Scalar
    restitution: Scalar
    velocity: Vec = field(3)  # m/s, at which friction drags the incident body over the other
    muted: Scalar  # 1 if a hook turned the contact off, or 0
    resistance: Vec = field(2)  # m, the rolling and the torsional friction


class Load(Record):
    """Holds the forces that a manifold exerts on its incident body."""

    normal: Vec = field(POINTS)  # N
    friction: Vec = field(3)  # N, in the world frame, at the centre of pressure
    twist: Scalar  # N m, about the normal
