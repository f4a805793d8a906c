"""Inserts a new contact point into one of its facet's rows, unless the cached points make it redundant.

The narrow phase finds one point at a time. Where a face lies flat on something that point is arbitrary, so cached
points persist until they slide, and a new one must be deeper than they are.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import FAR, SOFT_TOUCH
from jaxsleep._runtime.access import only, put, take, used
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.lists import ranks_among_equals
from jaxsleep._runtime.math import Scalar, Vec, any_of, best, dot, select, stacked, total, unstacked
from jaxsleep._soft.collision.narrow_phase import FacetContact
from jaxsleep._soft.indexing import contacts_of
from jaxsleep._state.flags import bits_of, has
from jaxsleep._state.soft import FACET_CONTACTS, SoftContactFlag, SoftContactPoint

Tables = dict[str, Array]  # these columns of `SoftContacts`
COLUMNS = "flags", "other", "facet", "pair", "spot", "gap"

_ALIKE = 0.5  # the cosine between two normals, above which they may belong to the same contact
_SAME_PLACE = 0.1  # the L1 distance between barycentric weights, below which two points are the same


class SoftCandidate(NamedTuple):
    """Holds a result of the narrow phase, with the collider, facet and pair that it belongs to."""

    closest: FacetContact
    other: Scalar
    facet: Scalar
    pair: Scalar
    vertex_gap: Scalar  # the least gap of the facet's vertices to the same collider


def _choose(candidate: SoftCandidate, cached: dict[str, Vec]) -> tuple[Scalar, Scalar, Scalar]:
    """Returns whether to cache a candidate, in which of its facet's rows, and with what flags."""
    new = candidate.closest
    # A unique point gets almost no tolerance, or a ball would sink by it on each new face, and be thrown out again.
    tolerance = select(new.unique, 1e-3 * new.radius, SOFT_TOUCH * new.radius)
    rows, covered, crossed = [], [], []
    for k in range(FACET_CONTACTS):
        flags, gap, spot = cached["flags"][k], cached["gap"][k], SoftContactPoint.unpack(cached["spot"][k])
        free, stale, cosine = (
            ~has(flags, SoftContactFlag.USED),
            has(flags, SoftContactFlag.STALE),
            dot(spot.normal, new.spot.normal),
        )
        same = ~free & (cached["other"][k] == candidate.other)
        alike, distance = same & (cosine > _ALIKE), total(abs(spot.weights - new.spot.weights))
        near = (same & new.unique) | (alike & (distance < _SAME_PLACE))
        covered.append(alike & ~stale & (gap < new.gap + tolerance))
        # Once the middle of a thin body has passed through, the nearest way out is on the wrong side. The cached point
        # still has the right normal, and so is kept.
        crossed.append(
            same
            & ~stale
            & (cached["facet"][k] == candidate.facet)
            & (cosine < -_ALIKE)
            & (gap + new.gap < -1.5 * new.radius)
        )
        score = select(
            near, 4 * FAR, select(alike & stale, 3 * FAR + 0 * gap, select(free | stale, 2 * FAR + 0 * gap, gap))
        )
        replaces = select(near, ~has(flags, SoftContactFlag.FRESH) | (new.gap < gap), free | stale | (new.gap < gap))
        inherits = (near | (alike & stale)) & ~has(flags, SoftContactFlag.NEW)
        rows.append(
            (
                select(has(flags, SoftContactFlag.ATTACHED), -FAR, score),
                (0 * candidate.other + k, near, replaces, inherits),
            )
        )
    _, (row, near, replaces, inherits) = best(rows)
    adds = near | (~any_of(covered) & (new.gap < candidate.vertex_gap - tolerance))
    return (
        replaces & adds & ~any_of(crossed),
        row,
        SoftContactFlag.USED | SoftContactFlag.FRESH | bits_of((~inherits, SoftContactFlag.NEW)),
    )


def insert_contacts(tables: Tables, facets: Array, candidate: SoftCandidate) -> Tables:
    """Inserts candidates into the cache. Those for the same facet take turns, in the order of their lanes."""
    rows, waiting = contacts_of(facets), only(candidate.closest.found, facets)
    turns = jnp.where(used(waiting), ranks_among_equals(waiting), -1)
    values = {"other": candidate.other, "facet": candidate.facet, "pair": candidate.pair, "gap": candidate.closest.gap}
    values["spot"] = stacked(candidate.closest.spot.pack())

    def insert_turn(state: tuple[Array, Tables]) -> tuple[Array, Tables]:
        turn, tables = state
        cached = {name: unstacked(take(table, rows)) for name, table in tables.items() if name != "pair"}
        write, row, flags = fused(_choose, candidate, cached)
        target = only(write & (turns == turn), rows[:, 0] + row)
        return turn + 1, {name: put(tables[name], target, x) for name, x in (values | {"flags": flags}).items()}

    return lax.while_loop(lambda state: (turns >= state[0]).any(), insert_turn, (jnp.int32(0), tables))[1]
