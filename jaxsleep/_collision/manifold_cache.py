"""Reuses a pair's manifold for as long as the relative pose of its bodies hardly changes."""

from typing import Any

from jax import Array

from jaxsleep._base.constants import RECYCLE_MOTION, TURN_MOST
from jaxsleep._runtime.access import put, take
from jaxsleep._runtime.kernel import Groups
from jaxsleep._runtime.lists import Rows
from jaxsleep._runtime.math import compose, conjugate, minimum, norm, select, unrotate
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import pair_ends, swapped, world_of
from jaxsleep._state.flags import IDLE, PairFlag, Pending, has
from jaxsleep._state.geoms import are_compliant, has_compliance
from jaxsleep._state.manifold import classify, measure, turning_rate
from jaxsleep._state.records import CachedPose, Manifold, Snapshot
from jaxsleep._state.state import State, pair_capacity, with_pairs


def anchor_of(reference: Snapshot, incident: Snapshot) -> CachedPose:
    """Returns the relative pose of two bodies, against which later motion is measured."""
    turn = compose(conjugate(reference.orientation), incident.orientation)
    frame = select(reference.radius >= incident.radius, reference.orientation, incident.orientation)
    return CachedPose(unrotate(frame, reference.to(incident)), turn)


def _recycle(pair: Any, sides: Any, world: Any) -> Groups:
    a, b = map(Snapshot.unpack, sides.snapshot)
    manifold, then, now = Manifold.unpack(pair.manifold), CachedPose.unpack(pair.anchor), anchor_of(a, b)
    radius = minimum(a.radius, b.radius)
    motion = norm(now.position - then.position) + 2 * norm(now.orientation - then.orientation) * radius
    if hasattr(pair, "triangle"):  # triangles that the pair has no manifold for may be hit too
        ahead = (norm(b.velocity - a.velocity) + norm(b.spin - a.spin) * radius) * world.dt
        motion = motion + select(pair.siblings[0] >= 0, ahead, 0.0)
    measured = measure(manifold, a, b)._replace(compliant=getattr(pair, "compliant", None))
    flags = classify(measured, a, b, world, manifold.valid[0] < 0, pair.flags)
    stale = (
        has(pair.flags, PairFlag.STALE)
        | has(sides.pending[0] | sides.pending[1], Pending.REFRESH)
        | (motion > RECYCLE_MOTION * minimum(a.width, b.width))
        | manifold.is_round  # a curved surface turns the normal with every motion
        | has(flags, PairFlag.HIT)
        | (turning_rate(a, b) * world.dt > TURN_MOST)
        | (has(pair.flags, PairFlag.NEAR) & ~has(flags, PairFlag.NEAR))  # its forces must be forgotten
    )
    flags = select(stale, pair.flags | PairFlag.STALE, flags)
    return {"lane": {"flags": select(pair.triangle == IDLE, pair.flags, flags) if hasattr(pair, "triangle") else flags}}


def recycle_manifolds(worlds: State, pool: Pool, listed: Rows) -> tuple[State, Rows]:
    """Classifies the pairs whose manifolds still hold, and lists the others, which are stale."""
    pairs = worlds.pairs

    def recycle(rows: Array, flags: Array) -> tuple[Array, Array]:
        ends = swapped(pair_ends(pool, pairs.bodies, rows), take(pairs.flipped, rows))
        own = {"flags": take(flags, rows)}
        if has_compliance(worlds):
            own["compliant"] = are_compliant(with_pairs(worlds, flags=flags), pool, rows)
        new = pool.lanes(
            _recycle,
            pair=pairs.rows(rows, "manifold", "anchor", "triangle", "siblings") | own,
            sides=worlds.bodies.rows(ends, "snapshot", "pending"),
            world=worlds.rows(world_of(rows, pair_capacity(worlds)), "gravity", "dt"),
        )
        return put(flags, rows, new["flags"]), has(new["flags"], PairFlag.STALE)

    flags, stale = listed.for_kernels().sift(recycle, pairs.flags, grain=pool.grain(16))
    return with_pairs(worlds, flags=flags), stale.replace(dense=listed.dense)
