"""Finds the sleeping islands that a derivative reaches, which then move in its replay of the step.

A frozen body would have a derivative of zero. So the derivative of a sleeping island is that of a step at its frozen
state. That is linear, so an island whose tangents or cotangents are all zero is left out, with no error.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import SUPPORT_SLOPE
from jaxsleep._runtime.access import only, put, take
from jaxsleep._runtime.kernel import is_float
from jaxsleep._runtime.lists import Rows, arange, when
from jaxsleep._runtime.math import any_of, columns, dot, nonzero, norm, rotate
from jaxsleep._runtime.pool import Pool
from jaxsleep._sleep.detect_writes import is_running
from jaxsleep._sleep.islands import touched_by, whole_islands
from jaxsleep._state.active import Active, owners, pair_ends, pairs_of, pooled_rows, swapped, world_of
from jaxsleep._state.actuation import ACTUATION_TABLES
from jaxsleep._state.feature import Feature, Features
from jaxsleep._state.flags import PairFlag, has
from jaxsleep._state.joints import AXES
from jaxsleep._state.records import Manifold, Snapshot
from jaxsleep._state.state import State

# The float columns of bodies that a step writes with a derivative. A cotangent in any other only passes through it.
_STEPPED = "position", "residual", "orientation", "velocity", "angular_velocity", "push", "snapshot"


def _floats(tree: Any) -> list[Array]:
    return [x for x in jax.tree.leaves(tree) if is_float(x) and 0 not in x.shape]


def _in_rows(tree: Any, rows: Array) -> Array:
    """Returns whether each of these rows of the float tables is not all zero."""
    found = ((take(x, rows) != 0).any(tuple(range(1, x.ndim))) for x in _floats(tree))
    return any_of([jnp.zeros(rows.shape, bool), *found])


def _in_worlds(pool: Pool, tree: Any) -> Array:
    """Returns whether the float tables are not all zero in each world."""
    found = ((x != 0).reshape(pool.worlds, -1).any(1) for x in _floats(tree))
    return any_of([jnp.zeros(pool.worlds, bool), *found])


def _owners_of_features(vector: State, pool: Pool) -> list[Array]:
    """Lists the bodies whose joints, particles, actuators or the like have an entry in the vector."""

    def bodies_of(table: Any, slots: Array, repeats: int = 1) -> Array:
        rows = arange(slots.shape[0] * repeats)
        return only(_in_rows(table, rows), pooled_rows(slots, rows // repeats, pool.worlds, pool.slots))

    found = [bodies_of(table, table.body) for name in ACTUATION_TABLES if (table := getattr(vector, name))]
    if (multibody := vector.multibody) is not None and multibody.joints.kind.size:
        for ends in multibody.joints.bodies.T:
            found += [bodies_of(multibody.joints, ends), bodies_of(multibody.axes, ends, AXES)]
        if multibody.articulations.alive.size:
            found.append(bodies_of(multibody.articulations, multibody.articulations.links.max(1)))
    return found


def reached_islands(worlds: State, pool: Pool, features: Features, vector: State, reverse: bool) -> Array:
    """Marks the sleeping islands that a tangent of the state affects, or that affect a cotangent of the next one."""
    bodies, running = worlds.bodies, pool.spread(is_running(worlds))
    asleep = bodies.mobile & ~bodies.awake & running

    def mark_bodies(rows: Array, marked: Array) -> Array:
        own = vector.bodies.pick(*_STEPPED) if reverse else vector.bodies
        return put(marked, only(_in_rows(own, rows), rows), True)

    def mark_pairs(rows: Array, marked: Array) -> Array:
        acts = has(take(worlds.pairs.flags, rows), PairFlag.NEAR) & _in_rows(vector.pairs, rows)
        return put(marked, only(acts[None], pair_ends(pool, worlds.pairs.bodies, rows)), True)

    def spread_from_obstacles(marked: Array) -> Array:
        obstacles = marked & ~bodies.mobile
        marked |= touched_by(worlds, pool, features, pairs_of(worlds, pool, obstacles), obstacles)
        if worlds.segments is None:
            return marked
        pulled = pooled_rows(worlds.segments.body, arange(worlds.segments.body.shape[0]), pool.worlds, pool.slots)
        return put(marked, only(take(pool.by_world(obstacles).any(1), world_of(pulled, pool.slots)), pulled), True)

    def find(marked: Array) -> Array:
        candidates = asleep if reverse else asleep | (bodies.alive & ~bodies.mobile & running)
        marked = Rows.of(candidates, pool.width).fold(mark_bodies, marked)
        marked = pairs_of(worlds, pool, asleep & ~marked).fold(mark_pairs, marked)
        for rows in _owners_of_features(vector, pool):
            marked = put(marked, rows, True)
        for proxies in features.proxies(worlds):
            marked |= proxies & pool.spread(_in_worlds(pool, vector.soft))
        if not reverse:
            parts = arange(worlds.colliders.kind.shape[0])
            marked = put(marked, owners(pool, worlds.colliders, only(_in_rows(vector.colliders, parts), parts)), True)
            marked = when((marked & ~bodies.mobile).any(), spread_from_obstacles, marked)
            marked |= pool.spread(_in_worlds(pool, (vector.gravity, vector.dt, vector.user)))
        return whole_islands(pool, bodies.island, marked & asleep)

    return when(asleep.any(), find, jnp.zeros(pool.size, bool))


def _parked(worlds: State, pool: Pool, active: Active) -> Array:
    """Marks the islands that could not have fallen asleep by themselves, because they lack support or are not slow."""
    bodies, pairs = worlds.bodies, worlds.pairs

    def find_support(rows: Array, supported: Array) -> Array:
        ends = swapped(pair_ends(pool, pairs.bodies, rows), take(pairs.flipped, rows))
        a, b = (Snapshot.unpack(columns(side)) for side in take(bodies.snapshot, ends))
        normal = rotate(a.orientation, Manifold.unpack(columns(take(pairs.manifold, rows))).normal)
        pull = b.acceleration - a.acceleration
        bears = has(take(pairs.flags, rows), PairFlag.TOUCHING) & (dot(normal, pull) < -SUPPORT_SLOPE * norm(pull))
        for proxies in active.features.proxies(worlds):  # the pair of a proxy has no normal
            bears |= has(take(pairs.flags, rows), PairFlag.TOUCHING) & take(proxies, ends).any(0)
        return put(supported, only((bears & ~take(bodies.mobile, ends).all(0))[None], ends), True)

    def find_hanging(feature: Feature, rows: Array, supported: Array) -> Array:
        return put(supported, feature.supported_ends(worlds, pool, rows), True)

    def find_held(rows: Array, held: Array) -> Array:
        now = Snapshot.unpack(columns(take(bodies.snapshot, rows)))
        fast = norm(now.velocity) + norm(now.spin) * now.radius > 2 * take(
            worlds.sleep.linear, world_of(rows, pool.slots)
        )
        return put(held, only((nonzero(now.acceleration) & ~take(supported, rows)) | fast, rows), True)

    supported = any_of([active.pairs.fold(find_support, jnp.zeros(pool.size, bool)), *active.features.pinned(worlds)])
    for edges in active.edges:
        supported = edges.rows.fold(functools.partial(find_hanging, edges.feature), supported)
    supported = whole_islands(pool, bodies.island, supported)
    return whole_islands(pool, bodies.island, active.bodies.fold(find_held, jnp.zeros(pool.size, bool)))


def at_rest(worlds: State, pool: Pool, active: Active, sleepers: Array) -> Array:
    """Keeps those of the listed sleepers that are not parked."""
    worlds = lax.stop_gradient(worlds)
    return when(sleepers.any(), lambda sleepers: sleepers & ~_parked(worlds, pool, active), sleepers)


def moving_bodies(worlds: State, pool: Pool, active: Active) -> Array:
    """Marks the active bodies that the solver moves. In the derivative of a single stage, all sleepers at rest do."""
    bodies = worlds.bodies
    moving = bodies.awake & active.mask
    return (
        moving | at_rest(worlds, pool, active, bodies.mobile & active.mask & ~moving)
        if pool.mode.derivative
        else moving
    )
