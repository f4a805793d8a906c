"""Plugs soft bodies into the step. Each piece has a proxy body, and each attachment is an edge of the island graph."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsleep._runtime.access import only, take
from jaxsleep._runtime.kernel import Groups
from jaxsleep._runtime.lists import Rows, arange, when
from jaxsleep._runtime.pool import Pool
from jaxsleep._soft.collision.mid_phase import find_soft_contacts
from jaxsleep._soft.finish import finish_soft
from jaxsleep._soft.passes import soft_passes
from jaxsleep._state.active import holds, pooled_rows
from jaxsleep._state.feature import Feature, SolverContext, SolverPasses
from jaxsleep._state.state import State, with_soft


class SoftFeature(Feature):
    """Implements the hooks of the step for soft bodies."""

    def list_edges(self, worlds: State, pool: Pool, mask: Array) -> Rows:
        attached = Rows.of(worlds.soft.particles.holder >= 0, pool.width)
        return attached.filter(lambda rows: holds(mask, self.edge_ends(worlds, pool, rows)).any(0))

    def edge_ends(self, worlds: State, pool: Pool, rows: Array) -> Array:
        tables = worlds.soft.particles.pick("piece", "holder").values()
        return jnp.stack([pooled_rows(table, rows, pool.worlds, pool.slots) for table in tables])

    def is_restless(self, worlds: State, pool: Pool, rows: Array) -> Array:
        return take(worlds.bodies.awake & ~worlds.bodies.dynamic, self.edge_ends(worlds, pool, rows)[1])

    def supported_ends(self, worlds: State, pool: Pool, rows: Array) -> Array:
        piece, holder = self.edge_ends(worlds, pool, rows)
        return only(~take(worlds.bodies.mobile, holder), piece)

    def stop(self, state: State, stopped: Array, worlds: int, needed: Any) -> State:
        piece = state.soft.particles.piece.reshape(worlds, -1)

        def zeroed(velocity: Array) -> Array:
            rows = only(piece >= 0, piece + (arange(worlds) * (stopped.shape[0] // worlds))[:, None]).ravel()
            return jnp.where(holds(stopped, rows)[:, None], 0, velocity)

        return with_soft(state, particles={"velocity": when(needed, zeroed, state.soft.particles.velocity)})

    def proxies(self, worlds: State) -> Array:
        return worlds.soft.proxies.soft >= 0

    def pinned(self, worlds: State) -> Array:
        return worlds.soft.proxies.pinned

    def begin(self, worlds: State, running: Array) -> State:
        if not worlds.static.soft.tears:
            return worlds
        running = jnp.repeat(running, len(worlds.static.soft.bodies))
        return with_soft(worlds, materials={"torn": jnp.where(running[:, None], -1, worlds.soft.materials.torn)})

    def collide(self, worlds: State, pool: Pool, mask: Array, pairs: Rows) -> State:
        return find_soft_contacts(worlds, pool, mask, pairs)

    def solver_passes(self, worlds: State, pool: Pool, solver: SolverContext) -> SolverPasses:
        return soft_passes(worlds, pool, solver)

    def with_solution(self, worlds: State, tables: Groups) -> State:
        fem_meshes = {name: fem_mesh.replace(**tables[name]) for name, fem_mesh in worlds.soft.fem_meshes.items()}
        worlds = worlds.replace(soft=worlds.soft.replace(fem_meshes=fem_meshes))
        return with_soft(worlds, particles=tables["particle"], contacts=tables["contact"])

    def finish(self, worlds: State, pool: Pool, moving: Array, choices: Any = None) -> State:
        return finish_soft(worlds, pool, moving, choices)

    def contact_choices(self, worlds: State) -> dict[str, Array]:
        return worlds.soft.contacts.pick("flags", "other", "facet", "pair", "spot")

    def with_contact_choices(self, worlds: State, choices: dict[str, Array]) -> State:
        return with_soft(worlds, contacts=choices)

    def finish_choices(self, worlds: State) -> Array:
        return worlds.soft.materials.torn


SOFT_FEATURE = SoftFeature()
