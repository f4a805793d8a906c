"""Decides which colliders may form a pair. A filter is three words: a layer, a mask, and the bits of a role.

In a scene with joints, these are followed by the slot of the collider's body and that body's collision exclusions.
In one with explicit pairs, the last words are the collider's geom and that geom's partners.
"""

import jax.numpy as jnp
from jax import Array

from jaxsleep._geometry.kinds import is_scenery
from jaxsleep._runtime.access import take
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import owners
from jaxsleep._state.compliance import Geoms
from jaxsleep._state.flags import Kind, bits_of, has
from jaxsleep._state.geoms import GeomFinder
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
    words = [jnp.stack([own["collision_layer"], own["collision_mask"], role.astype("uint32")], -1)]
    if worlds.multibody is not None:
        words += [(bodies % pool.slots)[..., None], take(worlds.multibody.links.exclusions, bodies)]
    if _pair_words(worlds.geoms) and (finder := GeomFinder.of(worlds)):
        words += [take(finder.geom, rows)[..., None], take(finder.partners, finder.own(pool, rows))]
    return jnp.concatenate([x.astype("uint32") for x in words], -1) if len(words) > 1 else words[0]


def _pair_words(geoms: Geoms | None) -> int:
    return 1 + geoms.partners.shape[-1] if geoms is not None and geoms.partners.shape[-1] else 0


def filter_words(multibody: Multibody | None, geoms: Geoms | None) -> int:
    """Returns the number of words in a filter."""
    return (3 if multibody is None else 4 + multibody.links.exclusions.shape[-1]) + _pair_words(geoms)


def _names_other(a: Array, b: Array) -> Array:
    """Tells whether the first word of either is among the further words of the other."""
    return (a[..., :1] == b[..., 1:]).any(-1) | (b[..., :1] == a[..., 1:]).any(-1)


def may_collide(worlds: State, own: Array) -> Array:
    """Tells whether colliders with these (lane, word) filters may form any pair."""
    return (own[:, :2] != 0).all(1) | (own[:, -_pair_words(worlds.geoms)] != 0 if _pair_words(worlds.geoms) else False)


def _either(both: Array, bit: int) -> Array:
    return has(both[0, ..., 2] | both[1, ..., 2], bit)


def senses(both: Array) -> Array:
    """Tells whether either collider is a sensor. `both` holds their filters, with the shape (2, lane, word)."""
    return _either(both, SENSOR)


def may_pair(worlds: State, both: Array) -> Array:
    """Tells whether two filters allow a pair. An explicit pair overrules the layers, the masks and the exclusions."""
    (a, b), split = both, both.shape[-1] - _pair_words(worlds.geoms)
    layers = ((a[..., 0] & b[..., 1]) != 0) & ((b[..., 0] & a[..., 1]) != 0)
    if split > 3:
        layers &= ~_names_other(a[..., 3:split], b[..., 3:split])
    if split < both.shape[-1]:
        layers |= _names_other(a[..., split:], b[..., split:])
    return layers & _either(both, CONVEX) & (_either(both, DYNAMIC) | (senses(both) & _either(both, MOVABLE)))
