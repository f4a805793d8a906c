"""Packs the chains that move into chunks, and places the kernels of all joints among the solver's passes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import MODE_ROUNDS
from jaxsleep._joints import chain_solver
from jaxsleep._joints.active_set import releasing, until_settled
from jaxsleep._joints.articulation.passes import articulation_passes
from jaxsleep._runtime.access import Block, combine, only, put, scratch, take, used
from jaxsleep._runtime.kernel import Kernel
from jaxsleep._runtime.lists import Rows, arange, ceil_divide, count_up
from jaxsleep._runtime.loop import Pass, Visit
from jaxsleep._runtime.math import any_of
from jaxsleep._runtime.pool import Pool
from jaxsleep._solver import integrate
from jaxsleep._solver.spatial import SpatialMatrix
from jaxsleep._state.active import holds, island_rows, pair_ends, pooled_rows, world_of
from jaxsleep._state.feature import SolverContext, SolverPasses
from jaxsleep._state.joints import AXES
from jaxsleep._state.state import State, has_articulations, has_compliant_chains

# In native code, a longer chain gets a chunk to itself, because idle lanes would cost too much.
_MOST_JOINTS = 48


class _Chunks(NamedTuple):
    """Holds, for each chunk of chains, its rows in each group of tables and its values per lane."""

    group: str  # of the scratch tables
    chunks: Array
    rows: dict[str, Array]
    lane: dict[str, Array]

    @classmethod
    def of(cls, group: str, listed: Rows, locate: Callable[[Array], Visit]) -> "_Chunks":
        def blank(x: Any) -> Array:
            return scratch((listed.limit, *x.shape), x.dtype)

        def note(k: Array, tables: Any) -> Any:
            return jax.tree.map(lambda table, x: put(table, Block(k), x), tables, locate(listed.chunk(k)))

        tables = count_up(listed.chunks, note, jax.tree.map(blank, jax.eval_shape(locate, listed.chunk(jnp.int32(0)))))
        return cls(group, listed.chunks, tables.rows, tables.lane)

    def blank(self, shapes: dict[str, tuple[int, ...]], dtype: Any) -> dict[str, Array]:
        return {
            name: scratch((*self.rows["world"].shape, *shape), dtype, self.chunks) for name, shape in shapes.items()
        }

    def run(self, kernel: Kernel, moved: int = 0, rounds: int = 1) -> Pass:
        group = self.group

        def locate(context: Any, k: Array, turn: Array) -> Visit:
            rows, lane = jax.tree.map(lambda table: take(table, Block(k)), context)
            elapsed = jnp.full(rows["world"].shape, turn + moved, lane["shares"].dtype)
            return Visit(rows | {group: Block(k)}, lane | {"elapsed": elapsed} | releasing(turn, rounds, elapsed))

        return Pass(kernel, locate, (self.rows, self.lane), self.chunks, self.rows["world"].shape[0])


def _listed(pool: Pool, mask: Array, joints: int) -> Rows:
    if pool.mode.native:
        return Rows.of(mask, pool.width if joints <= _MOST_JOINTS else 1)
    return Rows.of(mask, ceil_divide(len(mask), ceil_divide(len(mask), pool.width)))


class _Finder(NamedTuple):
    """Maps rows of the joint tables to those of the bodies, the islands and the solver."""

    worlds: State
    pool: Pool
    context: SolverContext

    def follow(self, table: Array, rows: Array, into: Array) -> Array:
        return pooled_rows(table, rows, self.pool.worlds, into.shape[0] // self.pool.worlds)

    def seats(self, bodies: Array) -> Array:
        """Returns the solver's rows of these bodies."""
        return only(used(bodies), take(self.context.solver_rows, bodies))

    def struck_island(self, bodies: Array) -> Array:
        """Returns the solver's row of the island of the moving bodies along the last axis, if it has an impact."""
        label = island_rows(self.pool, self.worlds.bodies.island, only(used(self.seats(bodies)), bodies)).min(-1)
        return self.context.impact_rows(label)

    def ends(self, joints: Array) -> Array:
        return self.follow(self.worlds.multibody.joints.bodies, joints, self.context.solver_rows)

    def acting(self, joints: Array) -> Array:
        """Keeps the joints that act through impulses on a moving body, and have no mobile end that stays still."""
        table, ends = self.worlds.multibody.joints, self.ends(joints)
        moves = used(self.seats(ends))
        waits = (holds(self.worlds.bodies.mobile, ends) & ~moves).any(-1)
        return only(
            holds(table.alive, joints) & (take(table.articulation, joints) < 0) & moves.any(-1) & ~waits, joints
        )

    def chain_joints(self, rows: Array) -> Array:
        multibody = self.worlds.multibody
        return self.acting(self.follow(multibody.chains.joints, rows, multibody.joints.kind))

    def visits(self, listed: Rows) -> Array:
        """Counts how often chains pass through or end at each body, which is its mass-splitting factor."""

        def count(rows: Array, visits: Array) -> Array:
            joints = self.chain_joints(rows)
            ends, forward = self.ends(joints), take(self.worlds.multibody.chains.forward, rows)
            entry, exit = (jnp.where(forward, ends[..., i], ends[..., 1 - i]) for i in range(2))
            starts = ~jnp.pad(used(joints)[:, :-1], ((0, 0), (1, 0)))
            return combine("add", visits, jnp.stack([only(starts, entry), exit]), 1)

        return listed.fold(count, jnp.zeros(self.pool.size, "int32"))

    def chain(self, visits: Array, rows: Array) -> Visit:
        """Returns the rows and lane values for a chunk of chains."""
        multibody, joints = self.worlds.multibody, self.chain_joints(rows)
        ends = self.ends(joints)
        axes = only(used(joints)[..., None], joints[..., None] * AXES + arange(AXES)[None, None])
        world = world_of(rows, multibody.chains.closed.shape[0] // self.pool.worlds)
        lane = multibody.chains.rows(rows, "forward", "closed") | {
            "active": used(joints),
            "moves": used(self.seats(ends)),
        }
        index: dict[str, Any] = {"joint": joints, "axis": axes, "sides": ends, "world": world}
        island, shares = self.struck_island(ends), take(visits, ends).astype(self.worlds.dt.dtype)
        return Visit(
            index | {"solver": self.seats(ends), "island": island}, lane | {"struck": used(island), "shares": shares}
        )


def _chain_passes(finder: _Finder) -> tuple[SolverPasses, Array]:
    """Returns the passes of the chains, and a mask of the bodies that they act on."""
    worlds, pool, context = finder
    table, substeps = worlds.multibody.chains, worlds.static.substeps
    listed = _listed(pool, used(finder.chain_joints(arange(table.closed.shape[0]))).any(1), table.joints.shape[1])
    visits = finder.visits(listed)
    chunks = _Chunks.of("chain", listed, lambda rows: finder.chain(visits, rows))

    apply = context.each_body(integrate.apply_deferred).only_if(listed.count > 0)
    settle = until_settled("chain", listed.chunks, chunks.run(chain_solver.solve_chain("impulse"), rounds=MODE_ROUNDS))
    work = SolverPasses(
        {
            "chain": chunks.blank(
                chain_solver.scratch_shapes(table, worlds.multibody.axes.compliance is not None), worlds.dt.dtype
            )
        },
        load=(chunks.run(chain_solver.load_chain.given(substeps)),),
        impact=(chunks.run(chain_solver.prepare_impact), chunks.run(chain_solver.solve_chain("impact_impulse")), apply),
        biased=(chunks.run(chain_solver.prepare_sweep.given(True, substeps)), settle, apply),
        relax=(chunks.run(chain_solver.prepare_sweep.given(False, substeps), moved=1), settle, apply),
        store=(chunks.run(chain_solver.store_chain),),
        extents=(("chain", listed.chunks),),
    )
    return work, visits > 0


def joint_passes(worlds: State, pool: Pool, context: SolverContext) -> SolverPasses:
    """Schedules the chains and then the articulations, which come last in each sweep to take in all impulses."""
    finder, multibody, body_table = (
        _Finder(lax.stop_gradient(worlds), pool, context),
        worlds.multibody,
        context.body_table,
    )
    solver = {name: body_table(6) for name in ("deferred", "impulse", "impact_impulse")}
    solver |= {"response": body_table(SpatialMatrix.size())}
    solver |= {"curving": body_table(6)} if has_compliant_chains(worlds) else {}
    tables = {"joint": multibody.joints.tables(), "axis": multibody.axes.tables(), "solver": solver}
    by_chains = by_articulations = SolverPasses({})
    held = jnp.zeros(pool.size, bool)
    if multibody.chains.closed.size:
        by_chains, held = _chain_passes(finder)
    if has_articulations(worlds):

        def mark(rows: Array, marked: Array) -> Array:
            solved = only(take(worlds.pairs.colour, rows) >= 0, rows)
            return put(marked, pair_ends(pool, worlds.pairs.bodies, solved), True)

        by_articulations = articulation_passes(
            worlds, pool, context, context.pairs.fold(mark, any_of([held, *context.held]))
        )
    passes = (
        SolverPasses(tables, jointed=(held | (multibody.links.articulation >= 0),))
        .then(by_chains)
        .then(by_articulations)
    )
    return passes._replace(load=(context.each_body(integrate.load_response), *passes.load))
