"""Runs the collision stage: snapshots, the broad phase, the narrow phase, materials and ghost contact removal."""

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
from jaxsleep._runtime.access import take
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import Active, rigid_pairs
from jaxsleep._state.feature import Features
from jaxsleep._state.flags import PairFlag, Past, bits_of, has
from jaxsleep._state.state import State, with_ledger, with_pairs


def bits_of_floats(x: Array) -> Array:
    """Reinterprets floats as unsigned integers, which have no derivative."""
    return lax.stop_gradient(x).view(f"uint{8 * x.dtype.itemsize}")


class CollisionChoices(NamedTuple):
    """Records the discrete choices of a collision stage, from which its derivative starts."""

    bodies: Array
    colliders: Any
    triangle: Any
    flags: Array  # before any manifold was computed
    toi_estimates: Array  # the bits of the estimated times of impact from which `replay_manifolds` starts
    features: tuple[Any, ...]  # the `contact_choices` of each feature

    @classmethod
    def of(
        cls,
        worlds: State,
        features: Features,
        flags: Array,
        toi_estimates: Array,
        bits: Callable[[Array], Array] = bits_of_floats,
    ) -> "CollisionChoices":
        pairs, choices = worlds.pairs, tuple(feature.contact_choices(worlds, bits) for feature in features)
        return cls(pairs.bodies, pairs.colliders, pairs.triangle, flags, bits(toi_estimates), choices)

    def written_into(self, worlds: State, features: Features) -> State:
        columns = self._asdict()
        for feature, choices in zip(features, columns.pop("features"), strict=True):
            worlds = feature.with_contact_choices(worlds, choices)
        return with_pairs(worlds, impact_time=columns.pop("toi_estimates").view(worlds.dt.dtype), **columns)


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


def collide_again(worlds: State, pool: Pool, active: Active) -> State:
    """Replays the differentiable part of `collide`, on worlds into which its `CollisionChoices` were written."""
    stale = active.pairs.filter(lambda rows: has(take(worlds.pairs.flags, rows), PairFlag.STALE))
    worlds = replay_manifolds(take_snapshots(worlds, pool, active.bodies), pool, stale)
    return mix_materials(worlds, pool, rigid_pairs(worlds, pool, active))
