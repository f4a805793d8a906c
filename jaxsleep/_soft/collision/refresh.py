"""Measures the contacts that are kept, before and after the search for new ones."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsleep._base.constants import DRIFT, SOFT_MARGIN, SOFT_TOUCH
from jaxsleep._runtime.access import combine, only, put, take, used
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.lists import Rows
from jaxsleep._runtime.math import Scalar, Vec, cross, dot, maximum, nonzero, norm, rotate, select, unstacked
from jaxsleep._soft.indexing import IndexMap, Sides
from jaxsleep._state.active import holds, pair_ends, world_of
from jaxsleep._state.flags import PairFlag, Pending, bits_of, has
from jaxsleep._state.records import Snapshot
from jaxsleep._state.soft import SoftContactFlag, SoftContactPoint


class FacetPoints(NamedTuple):
    """A facet as it is now."""

    position: Vec  # (3, 3)
    velocity: Vec
    radius: Scalar

    @classmethod
    def of(cls, index_map: IndexMap, corners: Array) -> "FacetPoints":
        soft = index_map.worlds.soft
        motion = (Vec(map(unstacked, x)) for x in soft.particles.rows(corners, "position", "velocity").values())
        return cls(next(motion), next(motion), take(soft.materials.radius, index_map.soft_of(corners[0])))


class Clock(NamedTuple):
    gravity: Vec
    dt: Scalar

    @classmethod
    def of(cls, index_map: IndexMap, bodies: Array) -> "Clock":
        return cls(
            *map(unstacked, index_map.worlds.rows(world_of(bodies, index_map.pool.slots), "gravity", "dt").values())
        )

    def reach(self, radius: Scalar, speed: Scalar) -> Scalar:
        """The widest gap that may close within the step."""
        return SOFT_MARGIN * radius + (speed + norm(self.gravity) * self.dt) * self.dt


class _Gauge(NamedTuple):
    gap: Scalar
    lost: Scalar  # its sides have slid or parted
    touching: Scalar
    driven: Scalar  # the other side moves by itself


def _measure(
    spot: SoftContactPoint, own: FacetPoints, body: Snapshot, other: FacetPoints | None, is_soft: Scalar, clock: Clock
) -> _Gauge:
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


def _gauge(index_map: IndexMap, rows: Array, sides: Sides) -> _Gauge:
    worlds = index_map.worlds
    spot = SoftContactPoint.unpack(unstacked(take(worlds.soft.contacts.spot, rows)))
    body = Snapshot.unpack(unstacked(take(worlds.bodies.snapshot, sides.body)))
    other, is_soft = (
        (None, None) if sides.others is None else (FacetPoints.of(index_map, sides.others), used(sides.others[0]))
    )
    own, clock = FacetPoints.of(index_map, sides.corners), Clock.of(index_map, sides.piece)
    return fused(_measure, spot, own, body, other, is_soft, clock)


def is_current(index_map: IndexMap, sides: Sides) -> Array:
    """Whether the pair of a contact still joins its two sides."""
    pairs = index_map.worlds.pairs
    low, high = pair_ends(index_map.pool, pairs.bodies, sides.pair)
    same = (low == jnp.minimum(sides.piece, sides.body)) & (high == jnp.maximum(sides.piece, sides.body))
    current = jnp.where(
        used(sides.pair), same & has(take(pairs.flags, sides.pair), PairFlag.LIVE), sides.piece == sides.body
    )
    if sides.others is None:
        return current
    return current & (~used(sides.others[0]) | (index_map.piece_of(sides.others[0]) == sides.body))


def review(index_map: IndexMap, listed: Rows) -> dict[str, Array]:
    """The `flags` and `gap` of the contacts that were kept from the last step."""
    worlds = index_map.worlds

    def visit(rows: Array, tables: dict[str, Array]) -> dict[str, Array]:
        sides, flags = index_map.sides(rows), take(tables["flags"], rows)
        gauge = _gauge(index_map, rows, sides)
        edited = has(take(worlds.bodies.pending, jnp.stack([sides.piece, sides.body])), Pending.REFRESH).any(0)
        stale = (gauge.lost | edited | ~is_current(index_map, sides)) & ~has(flags, SoftContactFlag.TIED)
        new = {
            "flags": flags & (255 - SoftContactFlag.FRESH) | bits_of((stale, SoftContactFlag.STALE)),
            "gap": gauge.gap,
        }
        return {name: put(table, rows, new[name]) for name, table in tables.items()}

    return listed.fold(visit, worlds.soft.contacts.pick("flags", "gap"))


def settle(index_map: IndexMap, listed: Rows, pairs: Rows, inside: Array) -> tuple[Array, Array]:
    """Frees the contacts that are of no use, and tells their pairs of the others. Returns the flags of both."""
    worlds = index_map.worlds

    def forget(rows: Array, flags: Array) -> Array:
        kept = take(flags, rows) & (PairFlag.LIVE | PairFlag.SENSOR)
        return put(flags, rows, kept | bits_of((take(inside, rows), PairFlag.INSIDE)))

    def visit(rows: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        sides, flags = index_map.sides(rows), take(carry[0], rows)
        gauge = _gauge(index_map, rows, sides)
        kept = has(flags, SoftContactFlag.TIED) | ~(has(flags, SoftContactFlag.STALE) | gauge.lost)
        told = PairFlag.LIVE | PairFlag.TOUCHING | bits_of((gauge.driven, PairFlag.RESTLESS))
        pair = only(kept & gauge.touching & holds(worlds.bodies.alive, sides.body), sides.pair)
        flags = flags & (255 - SoftContactFlag.IDLE) | bits_of(
            (~gauge.touching & ~has(flags, SoftContactFlag.TIED), SoftContactFlag.IDLE)
        )
        return put(carry[0], rows, jnp.where(kept, flags, 0)), combine("max", carry[1], pair, told)

    return listed.fold(visit, (worlds.soft.contacts.flags, pairs.fold(forget, worlds.pairs.flags)))
