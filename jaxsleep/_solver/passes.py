"""Runs the solver's kernels over the bodies and the pairs of a schedule."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsleep._base.constants import COLOURS, FIRM_SWEEPS, IMPACT_WAVES
from jaxsleep._runtime.access import Block, Span, only, put, scratch, take, used
from jaxsleep._runtime.kernel import Kernel
from jaxsleep._runtime.lists import count_up
from jaxsleep._runtime.loop import Pass, Visit
from jaxsleep._runtime.math import any_of
from jaxsleep._runtime.pool import Pool
from jaxsleep._solver.schedule import Schedule
from jaxsleep._state.active import holds, island_rows, pair_ends, part_ends, swapped, world_of
from jaxsleep._state.state import Pairs, State, pair_capacity


def _ends(pool: Pool, columns: dict[str, Array], rows: Array) -> Array:
    """With the reference body first."""
    return swapped(pair_ends(pool, columns["bodies"], rows), take(columns["flipped"], rows))


def _is_jointed(jointed: tuple[Array, ...], bodies: Array) -> Array:
    return any_of(holds(mask, bodies) for mask in jointed) if jointed else jnp.zeros(bodies.shape, bool)


class Passes(NamedTuple):
    """The group `solver` is the solver's rows of bodies. The group `island` has such a row for each island's label."""

    worlds: State
    pool: Pool
    schedule: Schedule
    seats: Array  # (chunk, 2, lane), the solver's rows of each pair's bodies
    islands: Array  # (chunk, lane), in the chunks with impacts; nowhere for a pair between two islands
    jointed: tuple[Array, ...] = ()  # masks of the bodies that cannot move by themselves

    @classmethod
    def of(cls, worlds: State, pool: Pool, schedule: Schedule) -> "Passes":
        columns, shape = worlds.pairs.pick("bodies", "flipped"), (schedule.pairs.limit, 2, pool.width)

        def find_seats(k: Array, seats: Array) -> Array:
            ends = _ends(pool, columns, schedule.pairs.chunk(k))
            return put(seats, Block(k), only(used(ends), take(schedule.place, ends)))

        def find_islands(k: Array, islands: Array) -> Array:
            ends = only(used(take(seats, Block(k))), _ends(pool, columns, schedule.pairs.chunk(k)))
            a, b = island_rows(pool, worlds.bodies.island, ends)
            return put(
                islands, Block(k), schedule.struck_seats(only((a == b) | ~used(a) | ~used(b), jnp.minimum(a, b)))
            )

        seats = count_up(schedule.pairs.chunks, find_seats, scratch(shape, "int32"))
        islands = count_up(schedule.impact_chunks, find_islands, scratch(shape[::2], "int32"))
        return cls(worlds, pool, schedule, seats, islands)

    @property
    def struck(self) -> Array:
        return self.schedule.impact_chunks > 0

    def body_table(self, columns: int, blank: bool = True) -> Array:
        """The last row is zero and never written, and stands for every body that contacts cannot move."""
        bodies, width = self.schedule.bodies, self.pool.width
        return scratch((bodies.limit * width + 1, columns), self.worlds.dt.dtype, bodies.chunks * width if blank else 0)

    def pair_table(self, columns: int, blank: bool) -> Array:
        pairs = self.schedule.pairs
        return scratch((pairs.limit, columns, self.pool.width), self.worlds.dt.dtype, pairs.chunks if blank else 0)

    def each_body(self, kernel: Kernel, by_island: bool = False) -> Pass:
        """Its `island` is the body's own row, unless it goes `by_island`."""
        pool, bodies = self.pool, self.schedule.bodies

        def locate(context: Any, k: Array, wave: Array) -> Visit:
            schedule, island, jointed = context
            rows, seats = schedule.bodies.chunk(k), Span(k * pool.width, pool.width)
            label = island_rows(pool, island, rows)
            hit = only(used(label), take(schedule.first_hit, label))
            index = {"body": rows, "moment": hit, "world": world_of(rows, pool.slots), "solver": seats}
            index["island"] = schedule.struck_seats(label) if by_island else seats
            last = jnp.full(pool.width, wave == IMPACT_WAVES - 1)
            return Visit(index, {"struck": used(hit), "jointed": _is_jointed(jointed, rows), "last": last})

        context = self.schedule, self.worlds.bodies.island, self.jointed
        return Pass(kernel, locate, context, bodies.chunks, bodies.limit, single=bodies.single)

    def each_pair(self, kernel: Kernel) -> Pass:
        pool, pairs, dtype, capacity = self.pool, self.schedule.pairs, self.worlds.dt.dtype, pair_capacity(self.worlds)

        def locate(context: Any, k: Array, _: Array) -> Visit:
            schedule, seats, islands, columns, jointed = context
            rows = schedule.pairs.chunk(k)
            ends, shared = _ends(pool, columns, rows), take(columns["colour"], rows) == COLOURS - 1
            shares = jnp.where(shared[None], take(schedule.shares, ends), 1).astype(dtype)
            struck = (k < schedule.impact_chunks) & used(take(islands, Block(k)))
            parts = part_ends(pool, Pairs(**dict.fromkeys(Pairs.__annotations__) | columns), rows)
            index = {"pair": rows, "sides": ends, "parts": parts, "world": world_of(rows, capacity)}
            lane = {"first_share": shares[0], "second_share": shares[1], "struck": struck}
            lane["jointed"] = _is_jointed(jointed, ends).any(0)
            return Visit(index | {"rows": Block(k), "solver": take(seats, Block(k))}, lane)

        columns = self.worlds.pairs.pick("bodies", "colliders", "flipped", "colour")
        context = self.schedule, self.seats, self.islands, columns, self.jointed
        return Pass(kernel, locate, context, pairs.chunks, pairs.limit)

    def each_impact(self, kernel: Kernel) -> Pass:
        pool = self.pool

        def locate(context: Any, k: Array, wave: Array) -> Visit:
            pairs, seats, islands, bodies, jointed = context
            lane = {"first": jnp.full(pool.width, wave == 0)}
            lane["jointed"] = _is_jointed(jointed, pair_ends(pool, bodies, pairs.chunk(k))).any(0)
            return Visit({"rows": Block(k), "solver": take(seats, Block(k)), "island": take(islands, Block(k))}, lane)

        context = self.schedule.pairs, self.seats, self.islands, self.worlds.pairs.bodies, self.jointed
        return Pass(kernel, locate, context, self.schedule.impact_chunks, self.schedule.pairs.limit)

    def each_firm(self, kernel: Kernel) -> Pass:
        pairs, (first, last), width = self.schedule.pairs, self.schedule.firm_chunks, self.pool.width
        dtype = self.worlds.dt.dtype

        def locate(context: Any, k: Array, turn: Array) -> Visit:
            (pairs, seats, _), k = context, context[2] + k
            lane = {"elapsed": jnp.full(width, (turn // FIRM_SWEEPS).astype(dtype))}
            return Visit({"rows": Block(k), "pair": pairs.chunk(k), "solver": take(seats, Block(k))}, lane)

        return Pass(kernel, locate, (pairs, self.seats, first), last - first, pairs.limit)

    def sweep(self, kernel: Kernel, moved: int = 0) -> Pass:
        width, dtype, pairs = self.pool.width, self.worlds.dt.dtype, self.schedule.pairs

        def locate(seats: Array, k: Array, substep: Array) -> Visit:
            elapsed = jnp.full(width, (substep + moved).astype(dtype))
            return Visit({"rows": Block(k), "solver": take(seats, Block(k))}, {"elapsed": elapsed})

        return Pass(kernel, locate, self.seats, pairs.chunks, pairs.limit)
