"""Finds the rows of `Geoms` that decide a pair's contacts, and whether those are compliant."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsleep._runtime.access import NOWHERE, integer, only, take, used
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import pair_ends, part_ends, world_of
from jaxsleep._state.compliance import ContactModel, Geoms
from jaxsleep._state.flags import PairFlag, has
from jaxsleep._state.state import State


class GeomFinder(NamedTuple):
    """Holds the tables that lead from colliders to their geoms."""

    geom: Array
    partners: Array
    pairs: Array

    @classmethod
    def of(cls, worlds: State) -> "GeomFinder | None":
        geoms: Geoms | None = worlds.geoms
        return None if geoms is None else cls(worlds.colliders.geom, geoms.partners, geoms.pairs)

    def own(self, pool: Pool, parts: Array) -> Array:
        """Returns the pooled rows of these colliders' geoms."""
        first = world_of(parts, pool.parts) * integer(pool.per_world(self.partners))
        return only(used(parts), first + take(self.geom, parts))

    def deciding(self, pool: Pool, parts: Array) -> Array:
        """Returns the (2, lane) rows for pairs of colliders: those of their geoms, or an explicit pair's twice."""
        rows = self.own(pool, parts)
        if not self.partners.shape[1]:
            return rows
        numbers = take(self.geom, parts)
        listed = only(take(self.partners, rows) == numbers[::-1, :, None], take(self.pairs, rows)).min((0, 2))
        return only(used(rows), jnp.where((listed != NOWHERE)[None], rows - numbers + listed[None], rows))


def are_compliant(worlds: State, pool: Pool, rows: Array) -> Array:
    """Marks the compliant pairs, which are those whose dynamic bodies all have compliant geoms."""
    solid = ~has(take(worlds.pairs.flags, rows), PairFlag.SENSOR)
    if worlds.static.contacts == ContactModel.COMPLIANT:
        return solid
    finder = GeomFinder.of(worlds)
    assert finder is not None
    own = take(worlds.geoms.compliant, finder.own(pool, part_ends(pool, worlds.pairs, rows)))
    return solid & (own | ~take(worlds.bodies.dynamic, pair_ends(pool, worlds.pairs.bodies, rows))).all(0)


def has_compliance(state: State) -> bool:
    return state.static.contacts != ContactModel.RIGID


def has_rigid_contacts(state: State) -> bool:
    return state.static.contacts != ContactModel.COMPLIANT
