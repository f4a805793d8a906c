"""Allocates and frees rows of the pair table, and appends the pairs that find none to the backlog."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsleep._base.constants import TRIANGLES
from jaxsleep._geometry.kinds import is_mesh
from jaxsleep._runtime.access import combine, only, put, take, used
from jaxsleep._runtime.lists import Rows, arange, ranks_in_runs
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import owners, swapped, world_of
from jaxsleep._state.bodies import Colliders
from jaxsleep._state.flags import IDLE, WATCHING, PairFlag, Past, bits_of
from jaxsleep._state.state import Ledger, State, with_pairs

_COLUMNS = "bodies", "flags", "colour", "free", "past", "past_bodies", "colliders", "triangle", "siblings"


def rows_wanted(pool: Pool, colliders: Colliders, ends: Array, wanted: Array) -> Array:
    """Returns a (lane, row) mask of the rows that pairs of colliders need. A pair with a mesh needs several."""
    if pool.crowding == 1:
        return wanted[:, None]
    return wanted[:, None] & (is_mesh(take(colliders.kind, ends)).any(0)[:, None] | (arange(TRIANGLES)[None] == 0))


class PairTable(NamedTuple):
    """Holds the tables that the broad phase changes. The lanes that its methods get must be grouped by world."""

    columns: dict[str, Array]
    ledger: Ledger
    backlog: Array
    listed: Rows

    @classmethod
    def of(cls, worlds: State, listed: Rows) -> "PairTable":
        return cls(worlds.pairs.pick(*_COLUMNS), worlds.ledger, worlds.backlog, listed)

    def written_into(self, worlds: State) -> State:
        return with_pairs(worlds.replace(ledger=self.ledger, backlog=self.backlog), **self.columns)

    def release(self, pool: Pool, rows: Array, gone: Array, removed: Array) -> "PairTable":
        """Pushes the rows that are `gone` onto the free stack, and records them for the events."""
        old, capacity = self.columns, pool.per_world(self.columns["flags"])
        world, freed = world_of(rows, capacity), only(gone, rows)
        top = world * capacity + take(self.ledger.pairs, world) - 1 - ranks_in_runs(world, gone)
        new = {
            "free": put(old["free"], only(gone, top), rows - world * capacity),
            "flags": put(old["flags"], freed, 0),
            "colour": put(old["colour"], freed, -1),
            "past": combine("add", old["past"], freed, Past.FREED | bits_of((removed, Past.REMOVED))),
            "past_bodies": put(old["past_bodies"], freed, take(old["bodies"], rows)),
        }
        ledger = self.ledger.replace(pairs=combine("add", self.ledger.pairs, only(gone, world), -1))
        return self._replace(columns=old | new, ledger=ledger)

    def admit(
        self, pool: Pool, colliders: Colliders, ends: Array, wanted: Array, sensor: Array
    ) -> tuple["PairTable", Array]:
        """Gives pairs of colliders all the rows that they need, or none. Also returns which pairs got them."""
        old, capacity, world = self.columns, pool.per_world(self.columns["flags"]), world_of(ends[0], pool.parts)
        wanted, bodies = rows_wanted(pool, colliders, ends, wanted), owners(pool, colliders, ends)
        worlds = jnp.broadcast_to(world[:, None], wanted.shape)
        top = take(self.ledger.pairs, worlds) + ranks_in_runs(worlds.ravel(), wanted.ravel()).reshape(wanted.shape)
        fits = wanted & (~wanted | (top < capacity)).all(1, keepdims=True)
        slot = take(old["free"], worlds * capacity + top)
        rows = only(fits, worlds * capacity + slot)
        ledger = self.ledger.replace(
            pairs=combine("add", self.ledger.pairs, only(fits, worlds), 1),
            pair_reach=combine("max", self.ledger.pair_reach, only(fits, worlds), slot + 1),
        )

        def in_order(ends: Array, per_world: int) -> Array:
            return (swapped(ends, bodies[0] > bodies[1]).T - (world * per_world)[:, None])[:, None]

        flags = PairFlag.LIVE | PairFlag.STALE | bits_of((sensor, PairFlag.SENSOR))
        new = {"bodies": in_order(bodies, pool.slots), "flags": flags[:, None]}
        if old["colliders"] is not None:
            new["colliders"] = in_order(ends, pool.parts)
        if old["triangle"] is not None:
            new["triangle"] = jnp.where(wanted[:, 1:2], jnp.where(arange(TRIANGLES)[None] == 0, WATCHING, IDLE), 0)
            new["siblings"] = jnp.where(wanted[:, 1:2], slot, -1)[:, None]
        columns = old | {name: put(old[name], rows, x) for name, x in new.items()}
        listed = self.listed.append(rows.ravel(), used(rows).ravel())
        return PairTable(columns, ledger, self.backlog, listed), fits[:, 0]

    def add_to_backlog(self, pool: Pool, ends: Array, wanted: Array) -> tuple["PairTable", Array]:
        """Appends pairs of colliders to the backlog. Also returns which pairs found room."""
        room, world = pool.per_world(self.backlog), world_of(ends[0], pool.parts)
        place = take(self.ledger.backlog, world) + ranks_in_runs(world, wanted)
        fits = wanted & (place < room)
        return self._replace(
            backlog=put(self.backlog, only(fits, world * room + place), ends.T - (world * pool.parts)[:, None]),
            ledger=self.ledger.replace(backlog=combine("add", self.ledger.backlog, only(fits, world), 1)),
        ), fits
