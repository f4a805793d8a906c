"""Fits each proxy, the body that stands for a piece, to the particles of that piece."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import SOFT_MARGIN
from jaxsleep._runtime.access import add, combine, only, put, take
from jaxsleep._runtime.lists import arange
from jaxsleep._runtime.math import columns, norm
from jaxsleep._soft.indexing import IndexMap
from jaxsleep._state.active import holds, world_of
from jaxsleep._state.state import State, has_parts, with_bodies, with_soft


def fit_pieces(index_map: IndexMap, chosen: Array, *, listed: bool) -> State:
    """Updates the mass, centre of mass, velocity and AABB of the proxies in a mask.

    A piece with a fast particle or a moving pin may not sleep in this step. If `listed`, only the particles of the
    chosen pieces are visited. That takes a loop of dynamic length, which has no reverse-mode derivative.
    """
    worlds, pool = index_map
    bodies, particles, materials = worlds.bodies, worlds.soft.particles, worlds.soft.materials
    chosen &= worlds.soft.proxies.soft >= 0
    clusters = index_map.clusters(index_map.having(chosen), faces=False) if listed else None

    def over_particles(body: Callable[[Array, Array, Any], Any], carry: Any) -> Any:
        def visit(rows: Array, carry: Any) -> Any:
            piece = index_map.piece_of(rows)
            return body(rows, only(holds(chosen, piece), piece), carry)

        if clusters is None:
            return visit(arange(particles.soft.shape[0]), carry)
        return clusters.fold(
            lambda rows, carry: visit(index_map.corners(index_map.facets_in(rows).ravel())[0], carry), carry
        )

    def sum_moments(rows: Array, piece: Array, sums: Array) -> Array:
        own, origin = (
            particles.rows(rows, "position", "velocity", "share"),
            lax.stop_gradient(take(bodies.position, piece)),
        )
        values = jnp.concatenate([own["position"] - origin, own["velocity"], jnp.ones_like(own["share"])[:, None]], 1)
        return add(sums, piece, values * own["share"][:, None])

    sums = over_particles(sum_moments, jnp.zeros((pool.size, 7), worlds.dt.dtype))
    share, soft = sums[:, 6], index_map.soft_of_pieces(arange(pool.size))
    means = sums[:, :6] / jnp.where(share > 0, share, 1)[:, None]
    center = lax.stop_gradient(bodies.position) + means[:, :3]

    def max_extents(rows: Array, piece: Array, maxima: Array) -> Array:
        own, world = (
            lax.stop_gradient(particles.rows(rows, "position", "velocity", "pinned")),
            world_of(piece, pool.slots),
        )
        mass_center, dt = lax.stop_gradient((take(center, piece), take(worlds.dt, world)))
        speed = norm(columns(own["velocity"]))
        fast = speed > jnp.where(own["pinned"], 0, take(worlds.sleep.linear, world))
        flags = jnp.stack([fast, own["pinned"]], 1).astype(speed.dtype)
        return combine(
            "max",
            maxima,
            piece,
            jnp.concatenate([abs(own["position"] - mass_center) + (speed * dt)[:, None], flags], 1),
        )

    maxima = over_particles(max_extents, jnp.zeros((pool.size, 5), worlds.dt.dtype))
    size = maxima[:, :3] + lax.stop_gradient((1 + SOFT_MARGIN) * take(materials.radius, soft))[:, None]
    new = {"position": center, "velocity": means[:, 3:], "mass": share * take(materials.mass, soft)}
    new |= {"residual": 0 * size, "quiet_time": jnp.where(maxima[:, 3] > 0, -1, bodies.quiet_time)}
    if has_parts(worlds):
        new["bounds"] = jnp.concatenate([0 * size, jnp.stack([norm(columns(size)), 2 * size.min(1)], 1)], 1)
    new = {n: jnp.where(lax.expand_dims(chosen, range(1, x.ndim)), x, getattr(bodies, n)) for n, x in new.items()}
    own = pool.slot_numbers() + pool.spread(arange(pool.worlds) * pool.parts)
    sizes = put(worlds.colliders.size, only(chosen, own), size)
    worlds = with_soft(worlds, proxies={"pinned": jnp.where(chosen, maxima[:, 4] > 0, worlds.soft.proxies.pinned)})
    return with_bodies(worlds.replace(colliders=worlds.colliders.replace(size=sizes)), **new)
