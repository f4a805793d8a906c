"""Measures the touches that are kept, before and after the search for new ones."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsleep._active import holds, pair_ends, world_of
from jaxsleep._constants import DRIFT, SOFT_MARGIN, SOFT_TOUCH
from jaxsleep._flags import Contact, Pending, bits_of, has
from jaxsleep._math import Scalar, Vec, cross, dot, maximum, nonzero, norm, rotate, select, unstacked
from jaxsleep._matter import Spot, Touch
from jaxsleep._pool.access import combine, only, put, take, used
from jaxsleep._pool.lanes import fused
from jaxsleep._pool.lists import Rows
from jaxsleep._records import Snapshot
from jaxsleep._soft.rows import Atlas, Sides


class Patch(NamedTuple):
    """A facet as it is now."""

    position: Vec  # (3, 3)
    velocity: Vec
    radius: Scalar

    @classmethod
    def of(cls, atlas: Atlas, corners: Array) -> "Patch":
        soft = atlas.worlds.soft
        motion = (Vec(map(unstacked, x)) for x in soft.particles.rows(corners, "position", "velocity").values())
        return cls(next(motion), next(motion), take(soft.matter.radius, atlas.soft_of(corners[0])))


class Clock(NamedTuple):
    gravity: Vec
    dt: Scalar

    @classmethod
    def of(cls, atlas: Atlas, bodies: Array) -> "Clock":
        return cls(*map(unstacked, atlas.worlds.rows(world_of(bodies, atlas.pool.slots), "gravity", "dt").values()))

    def reach(self, radius: Scalar, speed: Scalar) -> Scalar:
        """The widest gap that may close within the step."""
        return SOFT_MARGIN * radius + (speed + norm(self.gravity) * self.dt) * self.dt


class _Gauge(NamedTuple):
    gap: Scalar
    lost: Scalar  # its sides have slid or parted
    touching: Scalar
    driven: Scalar  # the other side moves by itself


def _measure(spot: Spot, own: Patch, body: Snapshot, other: Patch | None, is_soft: Scalar, clock: Clock) -> _Gauge:
    lever, origin = rotate(body.orientation, spot.anchor), own.position[0]
    point, velocity = (body.position - origin) + body.offset + lever, body.velocity + cross(body.spin, lever)
    radius = own.radius
    if other is not None:
        on_facet = dot([x - origin for x in other.position], spot.anchor), dot(other.velocity, spot.anchor)
        point, velocity, radius = select(is_soft, (*on_facet, radius + other.radius), (point, velocity, radius))
    apart, motion = dot([x - origin for x in own.position], spot.weights) - point, dot(own.velocity, spot.weights)
    height = dot(spot.normal, apart)
    gap, slid = height - radius, norm(apart - spot.normal * height) > DRIFT * radius
    closing = maximum(dot(spot.normal, velocity - motion), 0.0) + norm(clock.gravity) * clock.dt
    lost = slid | (gap > clock.reach(radius, norm(motion) + norm(velocity)))
    return _Gauge(
        gap, lost, gap - closing * clock.dt < SOFT_TOUCH * radius, (body.inverse_mass == 0) & nonzero(velocity)
    )


def _gauge(atlas: Atlas, rows: Array, sides: Sides) -> _Gauge:
    worlds = atlas.worlds
    spot = Spot.unpack(unstacked(take(worlds.soft.touches.spot, rows)))
    body = Snapshot.unpack(unstacked(take(worlds.bodies.snapshot, sides.body)))
    other, is_soft = (None, None) if sides.others is None else (Patch.of(atlas, sides.others), used(sides.others[0]))
    own, clock = Patch.of(atlas, sides.corners), Clock.of(atlas, sides.piece)
    return fused(_measure, spot, own, body, other, is_soft, clock)


def is_current(atlas: Atlas, sides: Sides) -> Array:
    """Whether the pair of a touch still joins its two sides."""
    pairs = atlas.worlds.pairs
    low, high = pair_ends(atlas.pool, pairs.bodies, sides.pair)
    same = (low == jnp.minimum(sides.piece, sides.body)) & (high == jnp.maximum(sides.piece, sides.body))
    current = jnp.where(
        used(sides.pair), same & has(take(pairs.flags, sides.pair), Contact.LIVE), sides.piece == sides.body
    )
    if sides.others is None:
        return current
    return current & (~used(sides.others[0]) | (atlas.piece_of(sides.others[0]) == sides.body))


def review(atlas: Atlas, listed: Rows) -> dict[str, Array]:
    """The `flags` and `gap` of the touches that were kept from the last step."""
    worlds = atlas.worlds

    def visit(rows: Array, tables: dict[str, Array]) -> dict[str, Array]:
        sides, flags = atlas.sides(rows), take(tables["flags"], rows)
        gauge = _gauge(atlas, rows, sides)
        edited = has(take(worlds.bodies.pending, jnp.stack([sides.piece, sides.body])), Pending.REFRESH).any(0)
        stale = (gauge.lost | edited | ~is_current(atlas, sides)) & ~has(flags, Touch.TIED)
        new = {"flags": flags & (255 - Touch.FRESH) | bits_of((stale, Touch.STALE)), "gap": gauge.gap}
        return {name: put(table, rows, new[name]) for name, table in tables.items()}

    return listed.fold(visit, worlds.soft.touches.pick("flags", "gap"))


def settle(atlas: Atlas, listed: Rows, pairs: Rows, inside: Array) -> tuple[Array, Array]:
    """Frees the touches that are of no use, and tells their pairs of the others. Returns the flags of both."""
    worlds = atlas.worlds

    def forget(rows: Array, flags: Array) -> Array:
        kept = take(flags, rows) & (Contact.LIVE | Contact.SENSOR)
        return put(flags, rows, kept | bits_of((take(inside, rows), Contact.INSIDE)))

    def visit(rows: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        sides, flags = atlas.sides(rows), take(carry[0], rows)
        gauge = _gauge(atlas, rows, sides)
        kept = has(flags, Touch.TIED) | ~(has(flags, Touch.STALE) | gauge.lost)
        told = Contact.LIVE | Contact.TOUCHING | bits_of((gauge.driven, Contact.RESTLESS))
        pair = only(kept & gauge.touching & holds(worlds.bodies.alive, sides.body), sides.pair)
        flags = flags & (255 - Touch.IDLE) | bits_of((~gauge.touching & ~has(flags, Touch.TIED), Touch.IDLE))
        return put(carry[0], rows, jnp.where(kept, flags, 0)), combine("max", carry[1], pair, told)

    return listed.fold(visit, (worlds.soft.touches.flags, pairs.fold(forget, worlds.pairs.flags)))
