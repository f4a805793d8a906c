"""Builds the passes that run the solver's kernels over the bodies and the pairs of a schedule."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsleep._base.constants import COLOURS, IMPACT_WAVES, USUAL_COLOURS
from jaxsleep._runtime.access import Block, Index, Span, only, put, scratch, take, used
from jaxsleep._runtime.kernel import Kernel
from jaxsleep._runtime.lists import arange, count_up, when
from jaxsleep._runtime.loop import Pass, Visit
from jaxsleep._runtime.math import any_of
from jaxsleep._runtime.pool import Pool
from jaxsleep._solver.schedule import Schedule
from jaxsleep._state.active import holds, island_rows, pair_ends, part_ends, swapped, world_of
from jaxsleep._state.compliance import ContactModel
from jaxsleep._state.geoms import GeomFinder, has_compliance, has_rigid_contacts
from jaxsleep._state.state import Pairs, State, has_articulations, pair_capacity


def _ends(pool: Pool, columns: dict[str, Array], rows: Array) -> Array:
    """Returns the (2, lane) bodies of these pairs, with the reference body first."""
    return swapped(pair_ends(pool, columns["bodies"], rows), take(columns["flipped"], rows))


def _is_jointed(jointed: tuple[Array, ...], bodies: Array) -> Array:
    return any_of(holds(mask, bodies) for mask in jointed) if jointed else jnp.zeros(bodies.shape, bool)


def _usual_chunks(worlds: State, pool: Pool, schedule: Schedule) -> int:
    """Allows for one pair per body in `USUAL_COLOURS`. With mixed contacts, a chunk past the end is another kind's."""
    if not pool.mode.avoids_waits or worlds.static.contacts == ContactModel.MIXED:
        return 0
    return min(schedule.bodies.limit - 1 + USUAL_COLOURS[has_articulations(worlds)], schedule.pairs.limit)


class PassBuilder(NamedTuple):
    """Turns kernels into passes, by telling each chunk its rows in every group of tables. See `solve` for those."""

    worlds: State
    pool: Pool
    schedule: Schedule
    solver_rows: Array  # (chunk, 2, lane), the solver's rows of each pair's bodies
    islands: Array  # (chunk, lane), the `island` row of each pair with an impact; nowhere between two islands
    usual: int = 0  # chunks of pairs; see `Pass`
    jointed: tuple[Array, ...] = ()  # masks of the bodies that joints hold

    @classmethod
    def of(cls, worlds: State, pool: Pool, schedule: Schedule) -> "PassBuilder":
        columns, shape = worlds.pairs.pick("bodies", "flipped"), (schedule.pairs.limit, 2, pool.width)

        def find_solver_rows(k: Array, solver_rows: Array) -> Array:
            ends = _ends(pool, columns, schedule.pairs.chunk(k))
            return put(solver_rows, Block(k), only(used(ends), take(schedule.solver_rows, ends)))

        def find_islands(solver_rows: Array, k: Array, islands: Array) -> Array:
            ends = only(used(take(solver_rows, Block(k))), _ends(pool, columns, schedule.pairs.chunk(k)))
            a, b = island_rows(pool, worlds.bodies.island, ends)
            return put(islands, Block(k), schedule.impact_rows(only((a == b) | ~used(a) | ~used(b), jnp.minimum(a, b))))

        def find_rest(tables: tuple[Array, Array]) -> tuple[Array, Array]:
            solver_rows = count_up(rest, lambda k, table: find_solver_rows(usual + k, table), tables[0])
            return solver_rows, count_up(
                schedule.impact_chunks, functools.partial(find_islands, solver_rows), tables[1]
            )

        usual = _usual_chunks(worlds, pool, schedule)
        rest, tables = schedule.pairs.chunks - usual, (scratch(shape, "int32"), scratch(shape[::2], "int32"))
        if not usual:
            return cls(worlds, pool, schedule, *find_rest(tables))
        tables = count_up(usual, find_solver_rows, tables[0]), tables[1]
        return cls(worlds, pool, schedule, *when((rest > 0) | (schedule.impact_chunks > 0), find_rest, tables), usual)

    @property
    def has_impact(self) -> Array:
        return self.schedule.impact_chunks > 0

    def body_table(self, columns: int, zeroed: bool = True) -> Array:
        """Makes a table for the solver's bodies. Its last row stays zero, for every body that contacts cannot move."""
        bodies, width = self.schedule.bodies, self.pool.width
        return scratch(
            (bodies.limit * width + 1, columns), self.worlds.dt.dtype, bodies.chunks * width if zeroed else 0
        )

    def pair_table(self, columns: int, zeroed: bool) -> Array:
        """Makes a (chunk, column, lane) table for the scheduled pairs."""
        pairs = self.schedule.pairs
        return scratch((pairs.limit, columns, self.pool.width), self.worlds.dt.dtype, pairs.chunks if zeroed else 0)

    def each_body(self, kernel: Kernel, by_island: bool = False) -> Pass:
        """Visits the moving bodies. The `island` row is the body's own, or with `by_island` that of its label."""
        pool, bodies = self.pool, self.schedule.bodies

        def locate(context: Any, k: Array, wave: Array) -> Visit:
            schedule, island, jointed = context
            solver_rows: Index
            rows, solver_rows = schedule.bodies.chunk(k), Span(k * pool.width, pool.width)
            if pool.mode.native and not kernel.elementwise:  # gathers and scatters transpose faster than slices do
                solver_rows = k * pool.width + arange(pool.width)
            label = island_rows(pool, island, rows)
            hit = only(used(label), take(schedule.first_hit, label))
            index = {"body": rows, "first_hit": hit, "world": world_of(rows, pool.slots), "solver": solver_rows}
            index["island"] = schedule.impact_rows(label) if by_island else solver_rows
            last = jnp.full(pool.width, wave == IMPACT_WAVES - 1)
            return Visit(index, {"has_impact": used(hit), "jointed": _is_jointed(jointed, rows), "last": last})

        context = self.schedule, self.worlds.bodies.island, self.jointed
        return Pass.over(bodies, kernel, locate, context, light=True)

    def each_struck(self, kernel: Kernel) -> Pass:
        """Visits the moving bodies with the `island` rows of their labels, if any island has an impact."""
        return self.each_body(kernel, by_island=True).only_if(self.has_impact)

    def each_pair(self, kernel: Kernel) -> Pass:
        """Visits the scheduled pairs with access to the state's tables, to load or store them."""
        pool, pairs, dtype, capacity = self.pool, self.schedule.pairs, self.worlds.dt.dtype, pair_capacity(self.worlds)

        def locate(context: Any, k: Array, _: Array) -> Visit:
            schedule, solver_rows, islands, columns, jointed, finder = context
            rows = schedule.pairs.chunk(k)
            ends, shared = _ends(pool, columns, rows), take(columns["colour"], rows) == COLOURS - 1
            splits = jnp.where(shared[None], take(schedule.splits, ends), 1).astype(dtype)
            has_impact = (k < schedule.impact_chunks) & used(take(islands, Block(k)))
            parts = part_ends(pool, Pairs(**dict.fromkeys(Pairs.__annotations__) | columns), rows)
            index = {"pair": rows, "sides": ends, "parts": parts, "world": world_of(rows, capacity)}
            index |= {"geoms": finder.deciding(pool, parts)} if finder and "geoms" in dict(kernel.reads) else {}
            lane = {"first_splits": splits[0], "second_splits": splits[1], "has_impact": has_impact}
            lane["jointed"] = _is_jointed(jointed, ends).any(0)
            return Visit(index | {"rows": Block(k), "solver": take(solver_rows, Block(k))}, lane)

        columns = self.worlds.pairs.pick("bodies", "colliders", "flipped", "colour")
        context = self.schedule, self.solver_rows, self.islands, columns, self.jointed, GeomFinder.of(self.worlds)
        return Pass.over(pairs, kernel, locate, context, usual=self.usual)

    def rigid(self, every: Pass) -> Pass:
        """Narrows a pass over all pairs to the rigid ones."""
        return every.only_first(self.schedule.rigid_chunks) if has_compliance(self.worlds) else every

    def compliant(self, every: Pass) -> Pass:
        """Narrows it to the compliant ones."""
        return every.without_first(self.schedule.rigid_chunks) if has_rigid_contacts(self.worlds) else every

    def each_impact(self, kernel: Kernel) -> Pass:
        """Visits the pairs that have a body in an island with an impact."""
        pool = self.pool

        def locate(context: Any, k: Array, wave: Array) -> Visit:
            pairs, solver_rows, islands, bodies, jointed = context
            lane = {"first": jnp.full(pool.width, wave == 0)}
            lane["jointed"] = _is_jointed(jointed, pair_ends(pool, bodies, pairs.chunk(k))).any(0)
            return Visit(
                {"rows": Block(k), "solver": take(solver_rows, Block(k)), "island": take(islands, Block(k))}, lane
            )

        context = self.schedule.pairs, self.solver_rows, self.islands, self.worlds.pairs.bodies, self.jointed
        return Pass(kernel, locate, context, self.schedule.impact_chunks, self.schedule.pairs.limit)

    def each_firm(self, kernel: Kernel, chunks: tuple[Array, Array], sweeps: int) -> Pass:
        """Visits a range of firm pairs, which bear a large load, in each of so many `sweeps` of a substep."""
        pairs, (first, last), width = self.schedule.pairs, chunks, self.pool.width
        dtype = self.worlds.dt.dtype

        def locate(context: Any, k: Array, sweeps_done: Array) -> Visit:
            (pairs, solver_rows, _), k = context, context[2] + k
            rows, (substep, sweep) = pairs.chunk(k), jnp.divmod(sweeps_done, sweeps)
            lane = {"elapsed": jnp.full(width, substep), "sweep": jnp.where(used(rows), sweep, sweeps)}
            lane = {name: x.astype(dtype) for name, x in lane.items()}
            return Visit({"rows": Block(k), "pair": rows, "solver": take(solver_rows, Block(k))}, lane)

        return Pass(kernel, locate, (pairs, self.solver_rows, first), last - first, pairs.limit)

    def sweep(self, kernel: Kernel, moved: int = 0) -> Pass:
        """Visits all pairs in a substep. `moved` is 1 if the substep has integrated positions already."""
        width, dtype, pairs = self.pool.width, self.worlds.dt.dtype, self.schedule.pairs

        def locate(solver_rows: Array, k: Array, substep: Array) -> Visit:
            elapsed = jnp.full(width, (substep + moved).astype(dtype))
            return Visit({"rows": Block(k), "solver": take(solver_rows, Block(k))}, {"elapsed": elapsed})

        return Pass.over(pairs, kernel, locate, self.solver_rows, usual=self.usual)
