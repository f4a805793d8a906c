"""Runs the collision stage: snapshots, the broad phase, the narrow phase, materials and ghost contact removal."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._collision.broad_phase import update_pairs
from jaxsleep._collision.manifold_cache import recycle_manifolds
from jaxsleep._collision.materials import mix_materials
from jaxsleep._collision.mesh_contacts import choose_triangles
from jaxsleep._collision.narrow_phase import generate_manifolds, replay_manifolds
from jaxsleep._collision.seams import remove_ghost_contacts
from jaxsleep._collision.snapshots import take_snapshots
from jaxsleep._runtime.access import only, put, take
from jaxsleep._runtime.math import columns
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import Active, EdgeLists, has_end_in, pair_ends, rigid_pairs, with_ends
from jaxsleep._state.feature import Features
from jaxsleep._state.flags import PairFlag, Past, bits_of, has
from jaxsleep._state.records import Manifold
from jaxsleep._state.state import State, with_ledger, with_pairs


class CollisionChoices(NamedTuple):
    """Records the discrete choices of a collision stage, from which its derivative starts."""

    bodies: Array
    colliders: Any
    triangle: Any
    flags: Array  # before any manifold was computed
    toi_estimates: Array  # the estimated times of impact from which `replay_manifolds` starts
    features: tuple[Any, ...]  # the `contact_choices` of each feature

    @classmethod
    def of(cls, worlds: State, features: Features, flags: Array, toi_estimates: Array) -> "CollisionChoices":
        pairs, choices = worlds.pairs, tuple(feature.contact_choices(worlds) for feature in features)
        return cls(pairs.bodies, pairs.colliders, pairs.triangle, flags, toi_estimates, choices)

    def written_into(self, worlds: State, features: Features) -> State:
        columns = self._asdict()
        for feature, choices in zip(features, columns.pop("features"), strict=True):
            worlds = feature.with_contact_choices(worlds, choices)
        return with_pairs(worlds, impact_time=columns.pop("toi_estimates"), **columns)


def remember_contacts(worlds: State, pool: Pool, running: Array) -> State:
    """Records which pairs touch before a step, so that the events can be found by comparison."""
    flags = worlds.pairs.flags
    now = bits_of(
        (has(flags, PairFlag.TOUCHING | PairFlag.INSIDE), Past.MET), (has(flags, PairFlag.SENSOR), Past.SENSOR)
    )
    past = jnp.where(running[:, None], pool.by_world(now), pool.by_world(worlds.pairs.past))
    worlds = with_pairs(worlds, past=past.ravel())
    return with_ledger(worlds, eventful=worlds.ledger.eventful | running)


def collide(worlds: State, pool: Pool, active: Active) -> tuple[State, Active, CollisionChoices]:
    """Brings the pairs of the listed bodies up to date, and moves nothing."""
    worlds = take_snapshots(worlds, pool, active.bodies)
    worlds, active = update_pairs(worlds, pool, active)
    for feature in active.features:
        worlds = feature.collide(worlds, pool, active.mask, active.pairs)
    pairs = rigid_pairs(worlds, pool, active)
    worlds, stale = recycle_manifolds(worlds, pool, pairs)
    if worlds.pairs.triangle is not None:
        worlds, stale = choose_triangles(worlds, pool, pairs, stale)
    flags, (worlds, toi_estimates) = worlds.pairs.flags, generate_manifolds(worlds, pool, stale)
    worlds = remove_ghost_contacts(mix_materials(worlds, pool, pairs), pool, pairs, stale)
    return worlds, active, CollisionChoices.of(worlds, active.features, flags, toi_estimates)


def collide_again(worlds: State, pool: Pool, active: Active, sleepers: Array) -> State:
    """Replays the differentiable part of `collide`, on worlds into which its `CollisionChoices` were written.

    The round shapes of the listed `sleepers` get new manifolds, as they would in each step if they were awake.
    """
    fixed, pairs = lax.stop_gradient(worlds), rigid_pairs(worlds, pool, active)

    def mark_ends(ends_of: Callable[[Array], Array], rows: Array, mask: Array) -> Array:
        return put(mask, ends_of(rows), True)

    def find_stale(rows: Array, table: Array) -> tuple[Array, Array]:
        flags, manifold = take(table, rows), Manifold.unpack(columns(take(fixed.pairs.manifold, rows)))
        renewed = has_end_in(fixed, pool, sleepers, rows) & manifold.is_round & has(flags, PairFlag.NEAR)
        return put(table, only(renewed, rows), flags | PairFlag.STALE), renewed | has(flags, PairFlag.STALE)

    involved = active.mask  # the obstacles have derivatives too
    contacts: EdgeLists = [(active.pairs, functools.partial(pair_ends, pool, fixed.pairs.bodies))]
    for rows, ends_of in (*contacts, *with_ends(fixed, pool, active.edges)):
        involved = rows.fold(functools.partial(mark_ends, ends_of), involved)
    flags, stale = pairs.sift(find_stale, fixed.pairs.flags)
    worlds = take_snapshots(with_pairs(worlds, flags=flags), pool, pool.listed(involved))
    return mix_materials(replay_manifolds(worlds, pool, stale), pool, pairs)
