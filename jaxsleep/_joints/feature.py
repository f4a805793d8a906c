"""Plugs joints into the step. Each joint is an edge of the island graph."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsleep._joints.passes import joint_passes
from jaxsleep._runtime.access import only, take
from jaxsleep._runtime.kernel import Groups
from jaxsleep._runtime.lists import Rows, arange, when
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import holds, pooled_rows
from jaxsleep._state.feature import Feature, SolverContext, SolverPasses
from jaxsleep._state.joints import AXES, JointKind
from jaxsleep._state.state import State, has_articulations, with_multibody


class JointFeature(Feature):
    """Implements the hooks of the step for joints."""

    articulated = True

    def list_edges(self, worlds: State, pool: Pool, mask: Array) -> Rows:
        alive = worlds.multibody.joints.alive
        return pool.listed(alive & holds(mask, self.edge_ends(worlds, pool, arange(alive.shape[0]))).any(0))

    def edge_ends(self, worlds: State, pool: Pool, rows: Array) -> Array:
        return pooled_rows(worlds.multibody.joints.bodies, rows, pool.worlds, pool.slots).T

    def is_restless(self, worlds: State, pool: Pool, rows: Array) -> Array:
        return take(worlds.multibody.joints.restless, rows)

    def supported_ends(self, worlds: State, pool: Pool, rows: Array) -> Array:
        ends = self.edge_ends(worlds, pool, rows)
        fixed = ~holds(worlds.bodies.mobile, ends).all(0) & (take(worlds.multibody.joints.kind, rows) < JointKind.FREE)
        return only(fixed[None], ends)

    def stop(self, state: State, stopped: Array, worlds: int, needed: Any) -> State:
        if not has_articulations(state):
            return state
        multibody, slots = state.multibody, stopped.shape[0] // worlds

        def is_stopped(bodies: Array) -> Array:
            return holds(stopped, pooled_rows(bodies, arange(bodies.shape[0]), worlds, slots))

        def zeroed(tables: tuple[Array, Array]) -> tuple[Array, Array]:
            axes, whole = (
                jnp.repeat(is_stopped(multibody.joints.bodies)[:, 1], AXES),
                is_stopped(multibody.articulations.links).any(1),
            )
            return jnp.where(axes, 0, tables[0]), jnp.where(whole[:, None, None, None], 0, tables[1])

        velocity, twists = when(needed, zeroed, (multibody.axes.velocity, multibody.articulations.twists))
        return with_multibody(state, axes={"velocity": velocity}, articulations={"twists": twists})

    def links(self, worlds: State) -> Array | None:
        return worlds.multibody.links.articulation >= 0 if has_articulations(worlds) else None

    def solver_passes(self, worlds: State, pool: Pool, solver: SolverContext) -> SolverPasses:
        return joint_passes(worlds, pool, solver)

    def with_solution(self, worlds: State, tables: Groups) -> State:
        worlds = with_multibody(worlds, joints=tables["joint"], axes=tables["axis"])
        if not has_articulations(worlds):
            return worlds
        twists = tables["noted"]["twist"]
        return with_multibody(
            worlds, articulations={"twists": twists.reshape(worlds.multibody.articulations.twists.shape)}
        )


JOINT_FEATURE = JointFeature()
