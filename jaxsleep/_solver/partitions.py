"""Divides the bodies of a large world into shares that no constraint joins, so that threads can solve them at once.

A share's tables also fit in the second cache. Two islands belong to one share if a contact between them is solved,
which it is before they touch.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._runtime.access import only, put, scratch, take, used
from jaxsleep._runtime.graph.union_find import components
from jaxsleep._runtime.lists import Rows, arange, count_up, when
from jaxsleep._runtime.math import any_of
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import (
    Active,
    EdgeLists,
    has_end_in,
    holds,
    island_rows,
    pair_ends,
    with_ends,
)
from jaxsleep._state.flags import PairFlag, has
from jaxsleep._state.state import State

_BODIES = 400  # that move, in each share
_MOST = 64  # shares; each fills a few tables of all bodies


class _Sorted(NamedTuple):
    """A list, and the same sorted by share if there are several."""

    whole: Rows
    rows: Rows
    ends: Array

    def part(self, share: Array, several: Array) -> Rows:
        def keep(rows: Array, kept: Rows) -> Rows:
            return kept.append(rows, used(rows))

        first = jnp.where(share > 0, take(self.ends, share - 1), 0)
        own = self.whole.fold(keep, self.whole.cleared(), ~several)
        return count_up(take(self.ends, share) - first, lambda k, own: keep(self.rows.chunk(first + k), own), own)


class Shares(NamedTuple):
    number: Array
    bodies: _Sorted
    pairs: _Sorted

    def rows(self, share: Array) -> tuple[Rows, Rows]:
        """The bodies and the pairs of one."""
        return self.bodies.part(share, self.number > 1), self.pairs.part(share, self.number > 1)


def _share_of_each(worlds: State, pool: Pool, active: Active, bodies: Rows, moving: Array, count: Array) -> Array:
    """Joins the islands further, and gives equally many of the results to each share."""
    pairs, dynamic = worlds.pairs, moving & worlds.bodies.mobile

    def is_bridge(rows: Array) -> Array:
        near = (take(pairs.colour, rows) >= 0) & ~has(take(pairs.flags, rows), PairFlag.TOUCHING)
        return any_of([near, *(has_end_in(worlds, pool, mask, rows) for mask in active.features.proxies(worlds))])

    def joined(mask: Array, ends_of: Callable[[Array], Array], rows: Array) -> Array:
        ends = ends_of(rows)
        return only(holds(mask, ends).all(0)[None], ends)

    def start(rows: Array, parent: Array) -> Array:
        label = island_rows(pool, worlds.bodies.island, rows)
        return put(parent, rows, jnp.where(holds(dynamic, rows) & holds(dynamic, label) & (label < rows), label, rows))

    bridges = functools.partial(joined, dynamic, functools.partial(pair_ends, pool, pairs.bodies))
    edges: EdgeLists = [(active.pairs.filter(is_bridge), bridges)]
    edges += [(rows, functools.partial(joined, moving, ends)) for rows, ends in with_ends(worlds, pool, active.edges)]
    root = components(bodies.fold(start, scratch((pool.size,), "int32")), bodies, edges)
    roots = bodies.filter(lambda rows: take(root, rows) == rows)

    def number(k: Array, share: Array) -> Array:
        return put(share, roots.chunk(k), lax.div((k * pool.width + arange(pool.width)) * count, roots.count))

    of_root = count_up(roots.chunks, number, scratch((pool.size,), "int32"))
    return bodies.fold(
        lambda rows, share: put(share, rows, take(of_root, take(root, rows))), scratch((pool.size,), "int32")
    )


def divide(
    worlds: State, pool: Pool, active: Active, bodies: Rows, moving: Array, ends: Callable[[Array], Array]
) -> Shares:
    """`bodies` lists those that are `moving`, and `ends` gives the bodies that each pair moves."""
    number = jnp.clip(bodies.count // _BODIES, 1, _MOST)
    blank = scratch((pool.size,), "int32")
    share = when(number > 1, lambda _: _share_of_each(worlds, pool, active, bodies, moving, number), blank)

    def of_pair(rows: Array) -> Array:
        return only(take(worlds.pairs.colour, rows) >= 0, take(share, ends(rows).min(0)))

    def sort(rows: Rows, key: Callable[[Array], Array]) -> _Sorted:
        return _Sorted(rows, *rows.replace(count=jnp.where(number > 1, rows.count, 0)).sort(key, _MOST))

    return Shares(number, sort(bodies, functools.partial(take, share)), sort(active.pairs, of_pair))
