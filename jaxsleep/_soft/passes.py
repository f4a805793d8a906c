"""Packs moving soft bodies and their contacts into chunks, and places their kernels among the solver's passes."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import IDLE_CLAIM
from jaxsleep._runtime.access import NOWHERE, Block, Span, add, add_by_lane, only, put, scratch, take, used
from jaxsleep._runtime.kernel import Kernel
from jaxsleep._runtime.lists import Rows, arange, count_up
from jaxsleep._runtime.loop import Pass, Visit
from jaxsleep._runtime.math import columns, norm
from jaxsleep._runtime.pool import Pool
from jaxsleep._soft import contact_solver, particle_solver
from jaxsleep._soft.collision.refresh import is_current
from jaxsleep._soft.indexing import IndexMap
from jaxsleep._solver import integrate
from jaxsleep._solver.spatial import SpatialMatrix
from jaxsleep._state.active import holds, world_of
from jaxsleep._state.feature import SolverContext, SolverPasses
from jaxsleep._state.flags import has
from jaxsleep._state.soft import SoftContactFlag
from jaxsleep._state.state import State


class SoftSchedule(NamedTuple):
    """Lists the FEM meshes and the soft contacts that are solved in this step."""

    moving: Array  # (body,)
    fem_meshes: dict[str, Rows]
    contacts: Rows


def _plan(worlds: State, pool: Pool, moving: Array) -> SoftSchedule:
    worlds = lax.stop_gradient(worlds)
    index_map, soft, moving = IndexMap(worlds, pool), worlds.soft, moving & worlds.bodies.mobile
    chosen, fem_meshes = index_map.having(moving), {}
    for name, fem_mesh in sorted(soft.fem_meshes.items()):
        count = fem_mesh.soft.size
        width = 1 if pool.mode.native else count
        fem_meshes[name] = Rows.of(holds(chosen, index_map.follow(fem_mesh.soft, arange(count), chosen)), width)

    def is_solved(rows: Array) -> Array:
        sides, attached = index_map.sides(rows), has(take(soft.contacts.flags, rows), SoftContactFlag.ATTACHED)
        obstacle = ~take(worlds.bodies.mobile, sides.body) & (take(soft.proxies.soft, sides.body) < 0)
        return (
            holds(moving, sides.piece)
            & (take(moving, sides.body) | obstacle)
            & (attached | is_current(index_map, sides))
        )

    return SoftSchedule(
        moving, fem_meshes, index_map.contacts_in(index_map.clusters(chosen), soft.contacts.flags).filter(is_solved)
    )


def _fem_mesh_pass(index_map: IndexMap, plan: SoftSchedule, name: str, start: int, kernel: Kernel) -> Pass:
    """Runs a kernel over the listed FEM meshes of one dimension, whose solver particles begin at row `start`.

    The kernel's group `fem_mesh` is the group of tables called `name`.
    """
    worlds, pool = index_map
    soft, listed = worlds.soft, plan.fem_meshes[name]
    fem_mesh, members = soft.fem_meshes[name], soft.fem_meshes[name].members.shape[1]

    def locate(context: Any, k: Array, _: Array) -> Visit:
        listed, index_map, moving = context[0], IndexMap(context[1], pool), context[2]
        soft, rows, size = index_map.worlds.soft, listed.chunk(k), listed.width * members
        own = index_map.follow(soft.fem_meshes[name].members, rows, soft.particles.soft).ravel()
        index = {
            "particle": own,
            "body": index_map.piece_of(own),
            name: rows,
            "solver_particle": Span(start + k * size, size),
        }
        index["soft"] = index_map.follow(soft.fem_meshes[name].soft, rows, soft.materials.mass)
        index["world"] = world_of(rows, index_map.per_world(fem_mesh.soft))
        return Visit(index, {"moves": holds(moving, index_map.piece_of(own))})

    return Pass(kernel.renamed("fem_mesh", name), locate, (listed, worlds, plan.moving), listed.chunks, listed.limit)


def _index_contacts(index_map: IndexMap, plan: SoftSchedule, solver_rows: Array, starts: list[int]) -> Any:
    """Returns the rows that each chunk of contacts uses in each group of tables, and the sums for mass splitting.

    Each contact has a *claim* on the masses that it moves, which is 1 unless it is idle. The second result has five
    columns for each solver particle, all weighted by its barycentric coordinates: the net force of its contacts in the
    last substep, the sum of their magnitudes, and the sum of their claims. The third is the sum of the claims on each
    rigid body.
    """
    worlds, pool = index_map
    soft, first = worlds.soft, jnp.full(worlds.soft.materials.mass.size, NOWHERE, "int32")
    for (name, listed), start in zip(plan.fem_meshes.items(), starts, strict=False):
        fem_mesh, size = soft.fem_meshes[name], listed.limit * listed.width
        places = start + arange(size) * fem_mesh.members.shape[1]
        first = put(first, index_map.follow(fem_mesh.soft, listed.span(jnp.int32(0), size), first), places)

    def locate(rows: Array) -> tuple[dict[str, Array], Array]:
        sides, spot = index_map.sides(rows), take(soft.contacts.spot, rows)
        corners = sides.corners if sides.others is None else jnp.concatenate([sides.corners, sides.others])
        weights = jnp.where(used(corners), spot.T[: len(corners)], 0)
        solver_particles = only(
            weights > 0, take(first, index_map.soft_of(corners)) + take(soft.particles.member, corners)
        )
        rigid = only(used(sides.body) & (take(soft.proxies.soft, sides.body) < 0), sides.body)
        world = world_of(sides.piece, pool.slots)
        own = only(used(sides.piece), sides.piece + world * (pool.parts - pool.slots))
        index = {
            "contact": rows,
            "particle": corners,
            "solver_particle": solver_particles,
            "body": sides.body,
            "world": world,
        }
        index |= {"solver": only(used(rigid), take(solver_rows, rigid)), "rigid": rigid}
        index |= {"soft": index_map.soft_of_pieces(jnp.stack([sides.piece, sides.body]))}
        claim = jnp.where(has(take(soft.contacts.flags, rows), SoftContactFlag.IDLE), IDLE_CLAIM, 1).astype(
            weights.dtype
        )
        return index | {"surfaces": jnp.stack([own, sides.collider]), "claim": claim}, weights

    def index_chunk(k: Array, carry: Any) -> Any:
        (tables, shares, counts), (index, weights) = carry, locate(plan.contacts.chunk(k))
        tables = jax.tree.map(lambda table, x: put(table, Block(k), x), tables, index)
        rows, claim = index["contact"], index["claim"][None, :, None]
        force = jnp.where(
            has(take(soft.contacts.flags, rows), SoftContactFlag.NEW)[:, None], 0, take(soft.contacts.warm, rows)
        )
        signs = jnp.where(arange(len(weights)) < 3, 1, -1).astype(force.dtype)[:, None, None]
        magnitudes = jnp.broadcast_to(norm(columns(force))[None, :, None], (*weights.shape, 1))
        sums = (
            jnp.concatenate([force[None] * signs, magnitudes, jnp.broadcast_to(claim, magnitudes.shape)], -1)
            * weights[..., None]
        )
        return tables, add_by_lane(shares, index["solver_particle"], sums), add(counts, index["rigid"], index["claim"])

    like = jax.eval_shape(locate, plan.contacts.chunk(jnp.int32(0)))[0]
    tables = jax.tree.map(lambda x: scratch((plan.contacts.limit, *x.shape), x.dtype), like)
    blank = tables, jnp.zeros((starts[-1] + 1, 5), worlds.dt.dtype), jnp.zeros(pool.size, worlds.dt.dtype)
    return count_up(plan.contacts.chunks, index_chunk, blank)


def soft_passes(worlds: State, pool: Pool, solver: SolverContext) -> SolverPasses:
    """Schedules the elastic forces and the contacts of the soft bodies that move."""
    plan = _plan(worlds, pool, solver.moving)
    index_map, soft, substeps = IndexMap(lax.stop_gradient(worlds), pool), worlds.soft, worlds.static.substeps
    sizes = (x.limit * x.width * soft.fem_meshes[name].members.shape[1] for name, x in plan.fem_meshes.items())
    starts, width, dtype = [0, *itertools.accumulate(sizes)], plan.contacts.width, worlds.dt.dtype
    indices = _index_contacts(index_map, plan, solver.solver_rows, starts)

    def each_soft(kernel: Kernel) -> tuple[Pass, ...]:
        return tuple(
            _fem_mesh_pass(index_map, plan, *where, kernel) for where in zip(plan.fem_meshes, starts, strict=False)
        )

    def locate(indices: Any, k: Array, substep: Array) -> Visit:
        tables, shares, counts = indices
        index = jax.tree.map(lambda table: take(table, Block(k)), tables)
        rigid, claim = index.pop("rigid"), index.pop("claim")
        lane = {
            "rigid": used(rigid),
            "moves": used(index["solver"]),
            "elapsed": jnp.full(width, substep + 1, shares.dtype),
        }
        sums = take(shares, index["solver_particle"]).swapaxes(0, 1)
        lane |= {
            "loads": sums[..., :4],
            "shares": sums[..., 4] / claim[:, None],
            "body_shares": take(counts, rigid) / claim,
        }
        return Visit(index | {"soft_row": Block(k)}, lane)

    def each_contact(kernel: Kernel) -> Pass:
        return Pass(kernel, locate, indices, plan.contacts.chunks, plan.contacts.limit, clashes=True)

    deferred = solver.each_body(integrate.apply_deferred)
    deferred = deferred.replace(chunks=jnp.where(plan.contacts.count > 0, deferred.chunks, 0))

    def sweep(biased: bool) -> tuple[Pass, ...]:
        return (
            each_contact(contact_solver.sweep_contact(biased, solver.articulated)),
            deferred,
            *each_soft(particle_solver.apply_impulses(biased)),
        )

    # The last solver particle is never written, and stands for the corners that a contact does not use.
    solver_particles = {name: jnp.zeros((starts[-1] + 1, 3), dtype) for name in particle_solver.PARTICLE_VECTORS}
    solver_particles |= {name: jnp.zeros(starts[-1] + 1, dtype) for name in particle_solver.PARTICLE_SCALARS}
    sizes_of = {
        "constraint": contact_solver.SoftConstraint.size(),
        "response": SpatialMatrix.size(),
        "weights": indices[0]["solver_particle"].shape[1],
    }
    sizes_of |= dict.fromkeys(("separation", "impulse", "total", "torque"), 3)
    tables = {name: fem_mesh.tables() for name, fem_mesh in soft.fem_meshes.items()}
    tables |= {
        "soft_row": {
            name: scratch((plan.contacts.limit, size, width), dtype, plan.contacts.chunks)
            for name, size in sizes_of.items()
        }
    }
    tables |= {
        "solver_particle": solver_particles,
        "solver": {"deferred": solver.body_table(6)},
        "contact": soft.contacts.tables(),
        "surfaces": worlds.colliders.tables(),
    }
    tables |= {"particle": soft.particles.tables(), "soft": soft.materials.tables()}
    return SolverPasses(
        tables,
        load=(
            *each_soft(particle_solver.load_particles.given(substeps)),
            each_contact(contact_solver.load_contact.given(substeps, worlds.static.friction_mix)),
        ),
        accelerate=each_soft(particle_solver.accelerate_particles.given(substeps)),
        biased=sweep(True),
        held=(indices[2] > 0,),
        extents=(("soft_row", plan.contacts.chunks),),
        relax=(
            each_contact(contact_solver.resist_rolling).only_if(solver.rolls),
            deferred.only_if(solver.rolls),
            *sweep(False),
        ),
        store=(
            each_contact(contact_solver.store_contact.given(substeps)),
            *each_soft(particle_solver.store_particles.given(substeps)),
        ),
    )
