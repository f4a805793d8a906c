"""Freezes the island of a body whose numbers cannot be simulated, before they spread."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.status import Status
from jaxsleep._runtime.pool import Pool
from jaxsleep._sleep.islands import whole_islands
from jaxsleep._state.active import Active
from jaxsleep._state.flags import Health, Pending
from jaxsleep._state.state import State, with_bodies, with_fault


def quarantine(worlds: State, pool: Pool, active: Active) -> State:
    """Freezes the islands of the active bodies that are broken, and records the fault in each world's status."""
    bodies = lax.stop_gradient(worlds.bodies)
    broken = active.mask & bodies.alive & (bodies.health == Health.BROKEN)

    def freeze(carry: tuple[dict[str, Array], Array]) -> tuple[dict[str, Array], Array]:
        old, _ = carry
        frozen = whole_islands(pool, bodies.island, broken)
        invalid = (bodies.mass <= 0) | (bodies.orientation == 0).all(1)
        masks = pool.by_world(broken & ~invalid), pool.by_world(broken & invalid)
        new = {
            "awake": old["awake"] & ~frozen,
            "health": jnp.maximum(old["health"], frozen.astype(old["health"].dtype) * Health.FROZEN),
            "pending": old["pending"] | frozen.astype("uint8") * Pending.VISIT,
        }
        return new, jnp.stack([jnp.where(m.any(1), m.argmax(1).astype("int32"), -1) for m in masks])

    nobody = jnp.full((2, pool.worlds), -1, "int32")
    changes, first_bodies = pool.if_needed(broken.any(), freeze, (bodies.pick("awake", "health", "pending"), nobody))
    for bit, first_broken in zip((Status.NON_FINITE, Status.INVALID_VALUE), first_bodies, strict=True):
        worlds = with_fault(worlds, bit, first_broken >= 0, first_broken)
    return with_bodies(worlds, **changes)
