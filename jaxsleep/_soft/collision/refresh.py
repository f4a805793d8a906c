"""Measures the cached soft contacts at the present poses, before and after the search for new ones."""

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
    """Holds the present positions and velocities of a facet's corners, and its radius."""

    position: Vec  # (3, 3)
    velocity: Vec
    radius: Scalar

    @classmethod
    def of(cls, index_map: IndexMap, corners: Array) -> "FacetPoints":
        soft = index_map.worlds.soft
        motion = (Vec(map(unstacked, x)) for x in soft.particles.rows(corners, "position", "velocity").values())
        return cls(next(motion), next(motion), take(soft.materials.radius, index_map.soft_of(corners[0])))


class Lookahead(NamedTuple):
    """Holds the gravity and the time step, which set the margin for speculative contacts."""

    gravity: Vec
    dt: Scalar

    @classmethod
    def of(cls, index_map: IndexMap, bodies: Array) -> "Lookahead":
        return cls(
            *map(unstacked, index_map.worlds.rows(world_of(bodies, index_map.pool.slots), "gravity", "dt").values())
        )

    def margin(self, radius: Scalar, speed: Scalar) -> Scalar:
        """Returns the widest gap that may close within the step."""
        return SOFT_MARGIN * radius + (speed + norm(self.gravity) * self.dt) * self.dt


class _Measurement(NamedTuple):
    """Describes a cached contact at the present poses."""

    gap: Scalar
    lost: Scalar  # its sides have slid or parted
    touching: Scalar
    driven: Scalar  # the other side moves by itself


def _measure(
    spot: SoftContactPoint,
    own: FacetPoints,
    body: Snapshot,
    other: FacetPoints | None,
    is_soft: Scalar,
    lookahead: Lookahead,
) -> _Measurement:
    lever, origin = rotate(body.orientation, spot.anchor), own.position[0]
    point, velocity = (body.position - origin) + body.offset + lever, body.velocity + cross(body.spin, lever)
    radius = own.radius
    if other is not None:
        on_facet = dot([x - origin for x in other.position], spot.anchor), dot(other.velocity, spot.anchor)
        point, velocity, radius = select(is_soft, (*on_facet, radius + other.radius), (point, velocity, radius))
    apart, motion = dot([x - origin for x in own.position], spot.weights) - point, dot(own.velocity, spot.weights)
    height = dot(spot.normal, apart)
    gap, slid = height - radius, norm(apart - spot.normal * height) > DRIFT * radius
    closing = maximum(dot(spot.normal, velocity - motion), 0.0) + norm(lookahead.gravity) * lookahead.dt
    lost = slid | (gap > lookahead.margin(radius, norm(motion) + norm(velocity)))
    return _Measurement(
        gap, lost, gap - closing * lookahead.dt < SOFT_TOUCH * radius, (body.inverse_mass == 0) & nonzero(velocity)
    )


def _measure_rows(index_map: IndexMap, rows: Array, sides: Sides) -> _Measurement:
    worlds = index_map.worlds
    spot = SoftContactPoint.unpack(unstacked(take(worlds.soft.contacts.spot, rows)))
    body = Snapshot.unpack(unstacked(take(worlds.bodies.snapshot, sides.body)))
    other, is_soft = (
        (None, None) if sides.others is None else (FacetPoints.of(index_map, sides.others), used(sides.others[0]))
    )
    own, lookahead = FacetPoints.of(index_map, sides.corners), Lookahead.of(index_map, sides.piece)
    return fused(_measure, spot, own, body, other, is_soft, lookahead)


def is_current(index_map: IndexMap, sides: Sides) -> Array:
    """Returns whether the broad-phase pair of a contact still joins its two sides."""
    pairs = index_map.worlds.pairs
    low, high = pair_ends(index_map.pool, pairs.bodies, sides.pair)
    same = (low == jnp.minimum(sides.piece, sides.body)) & (high == jnp.maximum(sides.piece, sides.body))
    current = jnp.where(
        used(sides.pair), same & has(take(pairs.flags, sides.pair), PairFlag.LIVE), sides.piece == sides.body
    )
    if sides.others is None:
        return current
    return current & (~used(sides.others[0]) | (index_map.piece_of(sides.others[0]) == sides.body))


def refresh_contacts(index_map: IndexMap, listed: Rows) -> dict[str, Array]:
    """Measures the listed contacts again, marks outdated ones as stale, and returns the `flags` and `gap` tables."""
    worlds = index_map.worlds

    def visit(rows: Array, tables: dict[str, Array]) -> dict[str, Array]:
        sides, flags = index_map.sides(rows), take(tables["flags"], rows)
        measured = _measure_rows(index_map, rows, sides)
        edited = has(take(worlds.bodies.pending, jnp.stack([sides.piece, sides.body])), Pending.REFRESH).any(0)
        stale = (measured.lost | edited | ~is_current(index_map, sides)) & ~has(flags, SoftContactFlag.ATTACHED)
        new = {
            "flags": flags & (255 - SoftContactFlag.FRESH) | bits_of((stale, SoftContactFlag.STALE)),
            "gap": measured.gap,
        }
        return {name: put(table, rows, new[name]) for name, table in tables.items()}

    return listed.fold(visit, worlds.soft.contacts.pick("flags", "gap"))


def prune_contacts(index_map: IndexMap, listed: Rows, pairs: Rows, inside: Array) -> tuple[Array, Array]:
    """Frees stale and lost contacts, and marks the pairs of the others as touching.

    It returns the flags of the contacts and of the pairs. `inside` marks the pairs in which a facet overlaps a sensor.
    """
    worlds = index_map.worlds

    def clear_pairs(rows: Array, flags: Array) -> Array:
        kept = take(flags, rows) & (PairFlag.LIVE | PairFlag.SENSOR)
        return put(flags, rows, kept | bits_of((take(inside, rows), PairFlag.INSIDE)))

    def visit(rows: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        sides, flags = index_map.sides(rows), take(carry[0], rows)
        measured = _measure_rows(index_map, rows, sides)
        kept = has(flags, SoftContactFlag.ATTACHED) | ~(has(flags, SoftContactFlag.STALE) | measured.lost)
        pair_flags = PairFlag.LIVE | PairFlag.TOUCHING | bits_of((measured.driven, PairFlag.RESTLESS))
        pair = only(kept & measured.touching & holds(worlds.bodies.alive, sides.body), sides.pair)
        flags = flags & (255 - SoftContactFlag.IDLE) | bits_of(
            (~measured.touching & ~has(flags, SoftContactFlag.ATTACHED), SoftContactFlag.IDLE)
        )
        return put(carry[0], rows, jnp.where(kept, flags, 0)), combine("max", carry[1], pair, pair_flags)

    return listed.fold(visit, (worlds.soft.contacts.flags, pairs.fold(clear_pairs, worlds.pairs.flags)))
