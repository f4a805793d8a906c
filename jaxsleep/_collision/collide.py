"""The collision stage."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._active import Active, rigid_pairs
from jaxsleep._collision.broad import update_pairs
from jaxsleep._collision.materials import mix_materials
from jaxsleep._collision.narrow import generate_again, generate_manifolds
from jaxsleep._collision.recycle import recycle_manifolds
from jaxsleep._collision.seams import remove_ghosts
from jaxsleep._collision.snapshots import take_snapshots
from jaxsleep._collision.touching.search import find_touches
from jaxsleep._collision.triangles import choose_triangles
from jaxsleep._flags import Contact, Past, bits_of, has
from jaxsleep._pool.access import take
from jaxsleep._pool.pool import Pool
from jaxsleep._state import State, with_ledger, with_pairs, with_soft


def bits_of_floats(x: Array) -> Array:
    return lax.stop_gradient(x).view(f"uint{8 * x.dtype.itemsize}")


class Found(NamedTuple):
    """The choices of a collision stage, from which its derivative starts."""

    bodies: Array
    colliders: Any
    triangle: Any
    flags: Array  # before any manifold was made
    moments: Array  # the bits of the times from which `generate_again` starts
    touches: Any  # of soft bodies, with the bits of their spots

    @classmethod
    def of(
        cls, worlds: State, flags: Array, moments: Array, bits: Callable[[Array], Array] = bits_of_floats
    ) -> "Found":
        pairs, touches = worlds.pairs, None
        if worlds.soft is not None:
            touches = worlds.soft.touches.pick("flags", "other", "facet", "pair") | {
                "spot": bits(worlds.soft.touches.spot)
            }
        return cls(pairs.bodies, pairs.colliders, pairs.triangle, flags, bits(moments), touches)

    def written_into(self, worlds: State) -> State:
        columns = self._asdict()
        if (touches := columns.pop("touches")) is not None:
            worlds = with_soft(worlds, touches=touches | {"spot": touches["spot"].view(worlds.dt.dtype)})
        return with_pairs(worlds, impact_time=columns.pop("moments").view(worlds.dt.dtype), **columns)


def remember_contacts(worlds: State, pool: Pool, running: Array) -> State:
    """Events are what differs from this."""
    flags = worlds.pairs.flags
    now = bits_of((has(flags, Contact.TOUCHING | Contact.INSIDE), Past.MET), (has(flags, Contact.SENSOR), Past.SENSOR))
    past = jnp.where(running[:, None], pool.by_world(now), pool.by_world(worlds.pairs.past))
    worlds = with_pairs(worlds, past=past.ravel())
    return with_ledger(worlds, eventful=worlds.ledger.eventful | running)


def collide(worlds: State, pool: Pool, active: Active) -> tuple[State, Active, Found]:
    """Brings the pairs of the listed bodies up to date, and moves nothing."""
    worlds = take_snapshots(worlds, pool, active.bodies)
    worlds, active = update_pairs(worlds, pool, active)
    if worlds.soft is not None:
        worlds = find_touches(worlds, pool, active)
    pairs = rigid_pairs(worlds, pool, active.pairs)
    worlds, stale = recycle_manifolds(worlds, pool, pairs)
    if worlds.pairs.triangle is not None:
        worlds, stale = choose_triangles(worlds, pool, pairs, stale)
    flags, (worlds, moments) = worlds.pairs.flags, generate_manifolds(worlds, pool, stale)
    worlds = remove_ghosts(mix_materials(worlds, pool, pairs), pool, pairs, stale)
    return worlds, active, Found.of(worlds, flags, moments)


def collide_again(worlds: State, pool: Pool, active: Active) -> State:
    """The part of `collide` that has derivatives, for worlds into which its `Found` was written."""
    stale = active.pairs.filter(lambda rows: has(take(worlds.pairs.flags, rows), Contact.STALE))
    worlds = generate_again(take_snapshots(worlds, pool, active.bodies), pool, stale)
    return mix_materials(worlds, pool, rigid_pairs(worlds, pool, active.pairs))
