"""Decides which colliders may form a pair. A filter is three words: a layer, a mask, and the bits of a role.

In a scene with joints, these are followed by the slot of the collider's body and that body's collision exclusions.
"""

import jax.numpy as jnp
from jax import Array

from jaxsleep._geometry.kinds import is_scenery
from jaxsleep._runtime.access import take
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import owners
from jaxsleep._state.flags import Kind, bits_of, has
from jaxsleep._state.joints import Multibody
from jaxsleep._state.state import State

DYNAMIC = 1
MOVABLE = 2  # dynamic or kinematic
SENSOR = 4
CONVEX = 8  # neither a plane nor a mesh


def filters(worlds: State, pool: Pool, rows: Array) -> Array:
    """Returns the filters of these colliders, with the words along a new last axis."""
    own = worlds.colliders.rows(rows, "kind", "sensor", "collision_layer", "collision_mask")
    bodies = owners(pool, worlds.colliders, rows)
    kind = take(worlds.bodies.kind, bodies)
    role = bits_of(
        (kind == Kind.DYNAMIC, DYNAMIC),
        (kind != Kind.STATIC, MOVABLE),
        (own["sensor"], SENSOR),
        (~is_scenery(own["kind"]), CONVEX),
    )
    words = jnp.stack([own["collision_layer"], own["collision_mask"], role.astype("uint32")], -1)
    if worlds.multibody is None:
        return words
    slots = [(bodies % pool.slots)[..., None], take(worlds.multibody.links.exclusions, bodies)]
    return jnp.concatenate([words, *(x.astype("uint32") for x in slots)], -1)


def filter_words(multibody: Multibody | None) -> int:
    """Returns the number of words in a filter."""
    return 3 if multibody is None else 4 + multibody.links.exclusions.shape[-1]


def _either(both: Array, bit: int) -> Array:
    return has(both[0, ..., 2] | both[1, ..., 2], bit)


def senses(both: Array) -> Array:
    """Tells whether either collider is a sensor. `both` holds their filters, with the shape (2, lane, word)."""
    return _either(both, SENSOR)


def may_pair(both: Array) -> Array:
    """Tells whether the layers, masks, exclusions and roles of two filters allow a pair."""
    a, b = both
    layers = ((a[..., 0] & b[..., 1]) != 0) & ((b[..., 0] & a[..., 1]) != 0)
    if both.shape[-1] > 3:
        layers &= (a[..., 3:4] != b[..., 4:]).all(-1) & (b[..., 3:4] != a[..., 4:]).all(-1)
    return layers & _either(both, CONVEX) & (_either(both, DYNAMIC) | (senses(both) & _either(both, MOVABLE)))
