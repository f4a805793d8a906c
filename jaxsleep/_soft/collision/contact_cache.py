"""Gives a point that was found one of its facet's rows, unless it adds nothing to those that are there.

A search finds one point at a time. Where a face lies flat on something that point is arbitrary, so old points stay
until they slide, and a new one must be deeper than they are.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import FAR, SOFT_TOUCH
from jaxsleep._runtime.access import only, put, take, used
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.lists import arange
from jaxsleep._runtime.math import Scalar, Vec, any_of, best, dot, select, stacked, total, unstacked
from jaxsleep._soft.collision.narrow_phase import FacetContact
from jaxsleep._soft.indexing import contacts_of
from jaxsleep._state.flags import bits_of, has
from jaxsleep._state.soft import FACET_CONTACTS, SoftContactFlag, SoftContactPoint

Tables = dict[str, Array]  # these columns of `Touches`
COLUMNS = "flags", "other", "facet", "pair", "spot", "gap"

_ALIKE = 0.5  # the cosine between the normals of one contact
_SAME_PLACE = 0.1  # the sum of the differences of its weights


class Find(NamedTuple):
    closest: FacetContact
    other: Scalar
    facet: Scalar
    pair: Scalar
    floor: Scalar  # the least gap of the facet's vertices to the same collider


def _choose(find: Find, held: dict[str, Vec]) -> tuple[Scalar, Scalar, Scalar]:
    """Whether to write it, into which row, and with what flags."""
    new = find.closest
    # A ball would sink by the tolerance wherever it rolls onto a face, and be thrown out again.
    tolerance = select(new.unique, 1e-3 * new.radius, SOFT_TOUCH * new.radius)
    rows, covered, crossed = [], [], []
    for k in range(FACET_CONTACTS):
        flags, gap, spot = held["flags"][k], held["gap"][k], SoftContactPoint.unpack(held["spot"][k])
        free, stale, cosine = (
            ~has(flags, SoftContactFlag.USED),
            has(flags, SoftContactFlag.STALE),
            dot(spot.normal, new.spot.normal),
        )
        same = ~free & (held["other"][k] == find.other)
        alike, distance = same & (cosine > _ALIKE), total(abs(spot.weights - new.spot.weights))
        near = (same & new.unique) | (alike & (distance < _SAME_PLACE))
        covered.append(alike & ~stale & (gap < new.gap + tolerance))
        # Once the middle of a thin thing has passed, the nearest way out is through. The old point knows better.
        crossed.append(
            same & ~stale & (held["facet"][k] == find.facet) & (cosine < -_ALIKE) & (gap + new.gap < -1.5 * new.radius)
        )
        score = select(
            near, 4 * FAR, select(alike & stale, 3 * FAR + 0 * gap, select(free | stale, 2 * FAR + 0 * gap, gap))
        )
        beaten = select(near, ~has(flags, SoftContactFlag.FRESH) | (new.gap < gap), free | stale | (new.gap < gap))
        inherits = (near | (alike & stale)) & ~has(flags, SoftContactFlag.NEW)
        rows.append(
            (select(has(flags, SoftContactFlag.TIED), -FAR, score), (0 * find.other + k, near, beaten, inherits))
        )
    _, (row, near, beaten, inherits) = best(rows)
    adds = near | (~any_of(covered) & (new.gap < find.floor - tolerance))
    return (
        beaten & adds & ~any_of(crossed),
        row,
        SoftContactFlag.USED | SoftContactFlag.FRESH | bits_of((~inherits, SoftContactFlag.NEW)),
    )


def keep(tables: Tables, facets: Array, find: Find) -> Tables:
    """Finds for the same facet take turns, in the order of their lanes."""
    lanes, rows = arange(len(facets)), contacts_of(facets)
    before = (facets[:, None] == facets[None]) & (lanes[None] < lanes[:, None]) & find.closest.found[None]
    turns = jnp.where(find.closest.found & used(facets), before.sum(1, dtype="int32"), -1)
    values = {"other": find.other, "facet": find.facet, "pair": find.pair, "gap": find.closest.gap}
    values["spot"] = stacked(find.closest.spot.pack())

    def play(state: tuple[Array, Tables]) -> tuple[Array, Tables]:
        turn, tables = state
        held = {name: unstacked(take(table, rows)) for name, table in tables.items() if name != "pair"}
        write, row, flags = fused(_choose, find, held)
        target = only(write & (turns == turn), rows[:, 0] + row)
        return turn + 1, {name: put(tables[name], target, x) for name, x in (values | {"flags": flags}).items()}

    return lax.while_loop(lambda state: (turns >= state[0]).any(), play, (jnp.int32(0), tables))[1]
