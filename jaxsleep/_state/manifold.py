"""Evaluates a manifold at the present poses: gaps, approach speeds and the time of impact."""

from typing import Any, NamedTuple

from jaxsleep._base.constants import (
    DEEP_OVERLAP,
    FAR,
    IMPACT_ACROSS,
    IMPACT_LEAST,
    IMPACT_STEPS,
    NEAR_MARGIN,
    NEAR_MOST,
    TOUCH_MARGIN,
    TOUCH_MOST,
)
from jaxsleep._runtime.math import (
    Scalar,
    Vec,
    any_of,
    clip,
    cross,
    dot,
    least,
    maximum,
    minimum,
    nonzero,
    norm,
    ratio,
    root,
    rotate,
    rotation_matrix,
    select,
    total,
    unit,
    vec,
)
from jaxsleep._state.flags import PairFlag, bits_of, has
from jaxsleep._state.records import Manifold, Snapshot


def impact_speed(normal: Vec, acceleration: Scalar, elastic: Scalar, world: Any) -> Scalar:
    """Returns the least approach speed that counts as an impact.

    A resting point could close more slowly than this, but hardly across gravity, so an elastic one has a lower
    threshold there.
    """
    gravity = norm(world.gravity)
    gravity = select(elastic, maximum(abs(dot(normal, world.gravity)), IMPACT_ACROSS * gravity), gravity)
    return IMPACT_STEPS * world.dt * maximum(gravity, abs(acceleration)) + IMPACT_LEAST


def time_to_close(gap: Scalar, speed: Scalar, acceleration: Scalar) -> Scalar:
    """Returns the time at which a gap closes under constant acceleration."""
    # The root of g + u t + a t² / 2 = 0, in the form that is stable as a → 0: t = 2 g / (√(u² − 2 a g) − u)
    return ratio(2 * gap, root(speed * speed - 2 * acceleration * gap) - speed)


class WorldManifold(NamedTuple):
    """Holds a manifold in the world frame, with each point's gap and normal speed at the start of the step."""

    normal: Vec
    between: Vec  # m, from the reference body's centre of mass to the incident one's
    levers: Vec  # (point, 3), m, from the incident centre of mass to each point on its surface
    gaps: Vec  # m; FAR for a point that is not valid
    speeds: Vec  # m/s; negative when closing
    acceleration: Scalar  # m/s², without contacts
    elastic: Scalar  # whether either body has a restitution above 0
    compliant: Scalar = None  # whether it gives way, and so has no impacts; `None` in a scene without such pairs

    def impact_speed(self, world: Any) -> Scalar:
        return impact_speed(self.normal, self.acceleration, self.elastic, world)

    def gaps_at(self, time: Scalar) -> Vec:
        return self.gaps + (self.speeds + 0.5 * self.acceleration * time) * time

    def closing_fast(self, world: Any) -> Vec:
        """Returns whether each point closes faster than a resting one could."""
        return Vec(speed < -self.impact_speed(world) for speed in self.speeds)

    def hits(self, world: Any) -> Vec:
        """Returns whether each point has an impact within the step."""
        pairs = zip(self.closing_fast(world), self.gaps_at(world.dt), strict=True)
        return Vec(self.if_rigid(fast & (gap < 0)) for fast, gap in pairs)

    def if_rigid(self, condition: Scalar) -> Scalar:
        return condition if self.compliant is None else condition & ~self.compliant

    def impact_time(self, world: Any) -> Scalar:
        """Returns the first time of impact, or dt. It is negative for a point that sank in since the last step."""

        def when(hit: Scalar, gap: Scalar, speed: Scalar) -> Scalar:
            time = time_to_close(select(hit, gap, 0.0), speed, self.acceleration)
            return select(hit, clip(time, -world.dt, world.dt), world.dt)

        return least(map(when, self.hits(world), self.gaps, self.speeds))


def measure(manifold: Manifold, reference: Snapshot, incident: Snapshot, lead: Scalar | None = None) -> WorldManifold:
    """Evaluates a manifold. With a `lead`, it uses the poses that many seconds into the step, at a time of impact."""
    a, b = (reference, incident) if lead is None else (reference.after(lead), incident.after(lead))
    normal, between, rotation = rotate(a.orientation, manifold.normal), a.to(b), rotation_matrix(b.orientation)
    levers = manifold.on_surface((rotation @ point for point in manifold.points), normal)
    base_gap, tilt = dot(normal, between) - manifold.offset, cross(normal, b.spin - a.spin)
    base_speed = dot(normal, b.velocity - a.velocity) - dot(between, cross(normal, a.spin))
    gaps = Vec(
        select(valid != 0, base_gap + dot(normal, r), FAR) for valid, r in zip(manifold.valid, levers, strict=True)
    )
    speeds = Vec(base_speed + dot(tilt, lever) for lever in levers)
    acceleration = dot(normal, b.acceleration - a.acceleration)
    if lead is not None:
        gaps = gaps - (speeds + 0.5 * acceleration * lead) * lead
    return WorldManifold(normal, between, levers, gaps, speeds, acceleration, maximum(a.restitution, b.restitution) > 0)


def contact_axes(manifold: Manifold, normal: Vec, levers: Vec) -> Vec:
    """Returns the normal and MuJoCo's tangents, to which its friction pyramid is aligned.

    The first lies along a capsule, and otherwise towards the y axis, or the z axis if the normal is near that.
    """
    along, zero = levers[1] - levers[0], 0 * normal[0]
    along = along - normal * dot(normal, along)
    has_axis = manifold.is_round & (manifold.valid[1] != 0) & (manifold.valid[2] == 0) & (dot(along, along) > 1e-10)
    hint = select(abs(normal[1]) < 0.5, vec(zero, 1 + zero, zero), vec(zero, zero, 1 + zero))
    tangent = unit(select(has_axis, along, hint - normal * dot(normal, hint)))
    return vec(normal, tangent, cross(normal, tangent))


def arc_acceleration(manifold: Manifold, measured: WorldManifold, a: Snapshot, b: Snapshot) -> Vec:
    """Returns what rotation adds to the acceleration of each gap, in m/s²: a corner moves on an arc, not on a line."""
    normal = measured.normal
    own = cross(b.spin, cross(b.spin, normal))
    # The plane turns with the reference body. Against a rounded shape it is made anew in each step instead.
    spin = select(manifold.is_round, 0 * a.spin, a.spin)
    turning = cross(spin, normal)
    bend = cross(spin, turning)
    base = dot(bend, measured.between) + 2 * dot(turning, b.velocity - a.velocity)
    along = own + bend + cross(turning, b.spin) * 2
    return Vec(base + dot(along, lever) for lever in measured.levers) + manifold.radii * dot(own, normal)


def turning_rate(a: Snapshot, b: Snapshot) -> Scalar:
    """Returns how fast rotation outdates a manifold, in rad/s. A centred sphere's spin does not move its surface."""
    return total(select(2 * side.radius > side.width, norm(side.spin), 0.0) for side in (a, b))


def near_margin(width: Scalar, gravity: Vec, dt: Scalar) -> Scalar:
    """Returns the speculative distance in metres, within which a pair at rest is solved."""
    return minimum(NEAR_MARGIN * width, NEAR_MOST) + norm(gravity) * dt * dt


def touch_margin(width: Scalar) -> Scalar:
    """Returns the distance in metres within which a pair touches."""
    return minimum(TOUCH_MARGIN * width, TOUCH_MOST)


def classify(measured: WorldManifold, a: Snapshot, b: Snapshot, world: Any, probe: Scalar, old: Scalar) -> Scalar:
    """Returns the `PairFlag` bits of a live pair that had the `old` ones. Even a probe or a sensor may be a HIT."""
    width, now = minimum(a.width, b.width), least(measured.gaps)
    closest = minimum(now, least(measured.gaps_at(world.dt)))
    # Either body may be stopped dead within the step, so their own speeds count, not only the relative one.
    margin = near_margin(width, world.gravity, world.dt) + (norm(a.velocity) + norm(b.velocity)) * world.dt
    driven = any_of((side.inverse_mass == 0) & nonzero((side.velocity, side.spin)) for side in (a, b))
    sensor, hit = has(old, PairFlag.SENSOR), any_of(measured.hits(world))
    solid = ~probe & ~sensor
    return PairFlag.LIVE | bits_of(
        (solid & (closest < margin), PairFlag.NEAR),
        (solid & (closest < touch_margin(width)), PairFlag.TOUCHING),
        (hit, PairFlag.HIT),
        (measured.if_rigid(now < -DEEP_OVERLAP * width) | driven, PairFlag.RESTLESS),
        (sensor, PairFlag.SENSOR),
        (sensor & ((now < 0) | (hit & ~probe)), PairFlag.INSIDE),
    )
