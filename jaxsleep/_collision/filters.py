"""Which colliders may form a pair. A filter is three words: a layer, a mask, and the bits of a role."""

import jax.numpy as jnp
from jax import Array

from jaxsleep._active import owners
from jaxsleep._geometry.kinds import is_scenery
from jaxsleep._pool.access import take
from jaxsleep._pool.pool import Pool
from jaxsleep._state import Kind, State, bits_of, has

DYNAMIC = 1
MOVABLE = 2  # dynamic or kinematic
SENSOR = 4
CONVEX = 8  # neither a plane nor a mesh


def filters(worlds: State, pool: Pool, rows: Array) -> Array:
    """Those of these colliders, along a new last axis."""
    own = worlds.colliders.rows(rows, "kind", "sensor", "collision_layer", "collision_mask")
    kind = take(worlds.bodies.kind, owners(pool, worlds.colliders, rows))
    role = bits_of(
        (kind == Kind.DYNAMIC, DYNAMIC),
        (kind != Kind.STATIC, MOVABLE),
        (own["sensor"], SENSOR),
        (~is_scenery(own["kind"]), CONVEX),
    )
    return jnp.stack([own["collision_layer"], own["collision_mask"], role.astype("uint32")], -1)


def _either(both: Array, bit: int) -> Array:
    return has(both[0, ..., 2] | both[1, ..., 2], bit)


def senses(both: Array) -> Array:
    """`both` has the shape (2, lane, 3)."""
    return _either(both, SENSOR)


def may_pair(both: Array) -> Array:
    a, b = both
    layers = ((a[..., 0] & b[..., 1]) != 0) & ((b[..., 0] & a[..., 1]) != 0)
    return layers & _either(both, CONVEX) & (_either(both, DYNAMIC) | (senses(both) & _either(both, MOVABLE)))
