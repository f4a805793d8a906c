"""Places the kernels of articulations among the solver's passes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import COMPLIANT_SLACK, FILE_WHIP_TURN, LINK_SLACK, MODE_ROUNDS, WHIP_TURN
from jaxsleep._forces.stage import segment_pass
from jaxsleep._joints.active_set import if_unsettled, releasing, until_settled
from jaxsleep._joints.articulation import aba, coupling, load, records, store, tendons
from jaxsleep._joints.articulation.aba import Solve
from jaxsleep._joints.articulation.schedule import ArticulationSchedule, schedule_articulations
from jaxsleep._runtime.access import Block, Index, LaneBlocks, Span, integer, only, scratch, take, used
from jaxsleep._runtime.kernel import Groups, Kernel, merged
from jaxsleep._runtime.lists import arange
from jaxsleep._runtime.loop import Pass, Rounds, Visit
from jaxsleep._runtime.pool import Mode, Pool
from jaxsleep._state.feature import SolverContext, SolverPasses
from jaxsleep._state.geoms import has_rigid_contacts
from jaxsleep._state.joints import AXES, DERIVED, TURN
from jaxsleep._state.state import State, has_compliant_chains

_ALIASES = ("above", "node"), ("parent", "dof")
_USUAL_ROUNDS = 2  # of the active set; among thousands of robots, some joint always changes its mode


class _Place(NamedTuple):
    """One chunk: a row of the tables of nodes or of DOFs, and the group that it belongs to."""

    row: Array
    group: Array
    own: dict[str, Array]  # that row of the schedule
    system: dict[str, Array]
    native: bool

    def other(self, name: str, table: dict[str, Array]) -> Index:
        """Addresses the row of a table that each lane names, which is the last for nowhere."""
        last = jnp.asarray(next(iter(table.values())).shape[0], "int32")
        rows = jnp.minimum(self.own[name], last)
        return Block(rows[0]) if len(rows) == 1 else LaneBlocks(rows, self.system["alike"] if self.native else None)


def _at_node(schedule: ArticulationSchedule, at: _Place, variant: str) -> Visit:
    own = at.own
    rows: dict[str, Index] = {"node": Block(at.row), "dof": at.other("carrier", schedule.dof)}
    rows |= {"above": at.other("above" if variant == "backward" else "source", schedule.node)}
    rows |= {
        "joint": own["joint"],
        "noted": only(used(own["noted"]), own["noted"] + int(variant == "base")),
        "solver": own["solver"],
        "body": own["link"],
    }
    rows |= {
        "sides": own["base" if variant == "base" else "link"],
        "world": only(used(own["joint"]), at.system["world"]),
    }
    rows |= {
        "system": Block(at.group),
        "axis": only(used(own["wide"])[None], own["wide"][None] * AXES + arange(AXES)[:, None]),
    }
    lane = {
        "has_link": used(own["link"]),
        "has_base": used(own["base"]),
        "is_root": own["is_root"],
        "held": own["held"],
    }
    return Visit(rows, lane)


def _at_dof(schedule: ArticulationSchedule, at: _Place, variant: str) -> Visit:
    own, axis = at.own, at.own["axis"]
    rows: dict[str, Index] = {"dof": Block(at.row), "parent": at.other("parent", schedule.dof), "axis": axis}
    rows |= {
        "node": at.other("owner", schedule.node),
        "system": Block(at.group),
        "joint": only(used(axis), axis // AXES),
    }
    rows |= {"world": at.system["world"], "island": at.system["island"]}
    if variant == "ball":
        first = axis - own["number"] + TURN
        rows["axis"] = only(own["ball"][None], first[None] + arange(DERIVED - TURN + 1)[:, None])
    lane = {name: x for name, x in own.items() if name in ("ball", "first", "turns", "coupling", "curve")}
    lane |= {"active": used(axis), "axis": own["number"], "substep": at.system["substep"]}
    return Visit(rows, lane | {"struck": used(at.system["island"])})


class _Maker(NamedTuple):
    """Makes the passes for one schedule."""

    schedule: ArticulationSchedule
    mode: Mode
    nodes: int  # in each group
    dofs: int
    tendons: int

    def over(self, listed: str, kernel: Kernel, variant: str = "", rounds: int = 1) -> Pass:
        """Visits a list with the parents first, or with the children first if its variant is "backward"."""
        of_nodes, native = listed in ("nodes", "roots", "held", "wide"), self.mode.native
        size, visit = (self.nodes, _at_node) if of_nodes else (self.dofs + self.tendons, _at_dof)

        def locate(schedule: ArticulationSchedule, k: Array, turn: Array) -> Visit:
            order = schedule.lists[listed]
            row = take(order.index, Block(order.count - 1 - k if variant == "backward" else k))
            group = lax.div(row, integer(size))
            own = {name: take(x, Block(row)) for name, x in (schedule.node if of_nodes else schedule.dof).items()}
            system = {name: take(x, Block(group)) for name, x in schedule.system.items()}
            rows, lane, _ = visit(schedule, _Place(row, group, own, system, native), variant)
            begins = {"begins": jnp.full(system["world"].shape, turn == 0)}
            return Visit(rows, (lane or {}) | begins | releasing(turn, rounds, system["world"]))

        order = self.schedule.lists[listed]
        return Pass.over(order, kernel, locate, self.schedule, aliases=_ALIASES)

    def each_group(self, kernel: Kernel, rounds: int = 1) -> Pass:
        """Visits whole articulations, with the rows of all their tendons."""
        size, first, count = self.dofs + self.tendons, self.dofs, self.tendons

        def locate(islands: Array, k: Array, turn: Array) -> Visit:
            island = take(islands, Block(k))
            rows: dict[str, Index] = {
                "system": Block(k),
                "dof": Span(k * integer(size) + integer(first), count),
                "island": island,
            }
            return Visit(rows, {"struck": used(island)} | releasing(turn, rounds, island))

        islands = self.schedule.system["island"]
        return Pass(kernel, locate, islands, self.schedule.groups, islands.shape[0], dense=not self.mode.native)

    def solve(self, solve: str, impact: bool = False, rounds: int = 1) -> tuple[Pass | Rounds, ...]:
        """Runs the articulated-body algorithm once, for one of the purposes that `Solve` names."""
        factors: Any = (self.over("dofs", aba.factorise(solve), "backward"),)
        if solve != Solve.LOADING:
            factors = self.each_group(aba.begin_factorising), *factors
        if solve == Solve.IN_MODES and self.mode.native:  # in a wide chunk some lane nearly always needs them
            factors = (if_unsettled("system", self.schedule.groups, *factors),)
        pulls = (self.each_group(tendons.solve_tendons(solve, impact), rounds),) if self.tendons else ()
        down = {Solve.LOADING: aba.propagate_response, Solve.DAMPING: aba.propagate_damping}.get(solve)
        up = self.over("dofs", aba.eliminate(solve), "backward")
        return *factors, up, *pulls, self.over("dofs", down or aba.propagate(impact), rounds=rounds)

    def damp(self) -> tuple[Pass | Rounds, ...]:
        """Adds the damping that comes after the constraints."""
        give = self.over("held", coupling.give_twist)
        return self.over("coordinates", aba.prepare_damping), *self.solve(Solve.DAMPING), give

    def settle(self, **how: bool) -> tuple[Pass | Rounds, ...]:
        """Takes in the impulses on the held links, solves until no mode changes, and gives those links their twists."""
        rounds = until_settled("system", self.schedule.groups, *self.solve(Solve.IN_MODES, rounds=MODE_ROUNDS))
        return (
            self.over("held", coupling.take_impulse("impulse", **how)),
            rounds.replace(afresh=True, usual=_USUAL_ROUNDS * self.mode.avoids_waits),
            self.over("held", coupling.give_twist),
        )

    def blank(self, shapes: records.Shapes, size: int, zeroed: bool, dtype: Any) -> dict[str, Array]:
        """Makes scratch tables with so many rows for each group."""
        (limit, width), rows = (
            self.schedule.system["world"].shape,
            self.schedule.groups * integer(size) if zeroed else 0,
        )
        return {name: scratch((limit * size + 1, *shape, width), dtype, rows) for name, shape in shapes.items()}

    def tables(self, dtype: Any, compliant: bool, later: bool) -> Groups:
        blank = functools.partial(self.blank, dtype=dtype)
        return {
            "node": blank(records.NODE_TABLES, self.nodes, False) | blank(records.NODE_SUMS, self.nodes, True),
            "dof": blank(records.dof_tables(self.tendons, compliant, later), self.dofs + self.tendons, False),
            "system": blank(records.system_tables(self.tendons), 1, True),
        }


def _spatial_tendons(worlds: State, pool: Pool, solver: SolverContext, make: _Maker) -> SolverPasses:
    """Adds the segments of spatial tendons to the sums over DOFs that make up other tendons."""
    segments, count = worlds.segments, make.tendons
    if not (count and segments):
        return SolverPasses({})

    def rows_of(more: Any, rows: Array, bodies: Array) -> Visit:
        solver_rows, places = more
        seats = only(used(bodies[:3]), take(solver_rows, bodies[:3]))
        first = only(used(seats), jnp.broadcast_to(arange(3)[:, None], seats.shape)).min(0)
        return Visit({"solver": seats}, {"place": take(places, rows), "measures": first[:, None] == arange(3)[None]})

    more, measure = (solver.solver_rows, segments.tendon), tendons.measure_path.given(count)
    measuring = segment_pass(measure, segments, pool, solver.moving, segments.tendon >= 0, rows_of, more)
    pulls = make.blank({"pulls": (count, 6)}, make.dofs + count, True, worlds.dt.dtype)
    tables = {"segment": segments.tables(), "solver": {"pulls": solver.body_table(count * tendons.PULL)}, "dof": pulls}
    return SolverPasses(tables, load=(measuring, make.over("nodes", tendons.take_pulls)))


def articulation_passes(worlds: State, pool: Pool, solver: SolverContext, held: Array) -> SolverPasses:
    """`held` marks the bodies that other constraints act on."""
    table, substeps = worlds.multibody.articulations, worlds.static.substeps
    schedule = schedule_articulations(lax.stop_gradient(worlds), pool, solver, held)
    make = _Maker(schedule, pool.mode, table.above.shape[1], *table.coupling.shape[:0:-1])
    over, later = make.over, worlds.static.damps_later and not has_rigid_contacts(worlds)
    predicts = substeps > 1 or has_rigid_contacts(worlds)  # otherwise it integrates as its file says

    def with_tendons(passes: Callable[[], tuple[Pass, ...]]) -> tuple[Pass, ...]:
        return passes() if make.tendons else ()

    (warm_start, *solve), spatial = make.settle(fresh=True), _spatial_tendons(worlds, pool, solver, make)
    tables = merged(make.tables(worlds.dt.dtype, worlds.multibody.axes.compliance is not None, later), spatial.tables)
    sizes = {"node": make.nodes, "dof": make.dofs + make.tendons, "system": 1}
    return SolverPasses(
        tables | {"noted": {"twist": table.twists.reshape(-1, 6)}},
        load=(
            over("coordinates", load.gather_axis.given(later)),
            over("balls", load.align_ball, "ball"),
            over("roots", load.load_base.given(substeps), "base"),
            over("nodes", load.load_link.given(substeps, predicts)),
            over("dofs", load.orient_dof),
            *spatial.load,
            *with_tendons(lambda: (over("dofs", tendons.measure_tendons), make.each_group(tendons.load_tendons))),
            over("coordinates", load.prepare_impacts),
            *make.solve(Solve.LOADING),
            over("held", coupling.give_response.given(LINK_SLACK if has_rigid_contacts(worlds) else COMPLIANT_SLACK)),
            over("held", coupling.give_twist),
            *([over("held", coupling.give_curving)] if has_compliant_chains(worlds) else []),
        ),
        impact=(
            make.each_group(coupling.note_wave),
            over("held", coupling.take_impulse("impact_impulse", final=True)),
            *make.solve(Solve.IN_MODES, impact=True),
            over("held", coupling.give_twist),
        ),
        rewind=(over("coordinates", coupling.rewind_axis),),
        # In later substeps, the solver's warm start predicts the twists of the links well enough for one sweep.
        accelerate=(
            over("coordinates", aba.prepare_substep.given(substeps)),
            warm_start,
            *(solve if substeps == 1 else [Rounds(1, tuple(solve), later=0)]),
        ),
        biased=make.settle(),
        move=(over("coordinates", aba.prepare_relaxation),),
        relax=make.settle(final=True) + (make.damp() if later else ()),
        store=(
            over("coordinates", store.store_axis.given(substeps)),
            *with_tendons(lambda: (over("tendons", store.store_tendon),)),
            over("roots", store.move_base, "base"),
            over("roots", store.note_moving_base),
            over("nodes", store.move_link.given(substeps)),
            over("nodes", store.sum_subtree, "backward"),
            over("roots", store.find_correction.given(WHIP_TURN if predicts else FILE_WHIP_TURN)),
            over("nodes", store.store_link),
            over("dofs", store.scale_axis),
            over("wide", store.store_wide_joint),
        ),
        extents=tuple((group, schedule.groups * integer(size)) for group, size in sizes.items()),
    )
