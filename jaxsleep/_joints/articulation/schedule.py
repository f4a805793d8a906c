"""Packs the articulations that move into groups of lanes, and lists the chunks of their nodes and their DOFs.

Row `g * n + j` of a scratch table, where articulations have room for `n` nodes or coordinates, holds number `j` of each
lane in group `g`. Its last row is zero, and stands for no parent. Native code groups articulations of one topology, so
that all lanes find their parent in one row, and a small robot takes no turns for a large one.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsleep._joints.kinematics import bases_of
from jaxsleep._runtime.access import NOWHERE, Span, integer, only, put, scratch, take, used
from jaxsleep._runtime.lists import WORD, Rows, arange, ceil_divide, count_chunks
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import holds, island_rows, pooled_rows, world_of
from jaxsleep._state.feature import SolverContext
from jaxsleep._state.joints import AXES, DERIVED, TURN, Articulations, JointKind
from jaxsleep._state.state import State

_TOPOLOGIES = 4  # that get groups of their own; any further ones share the last, which is slower

Tables = dict[str, Array]


class ArticulationSchedule(NamedTuple):
    groups: Any  # how many there are; static on an accelerator
    system: Tables  # (group, lane): rows of other tables, and values for the lanes
    node: Tables  # likewise for each node, and for each coordinate
    dof: Tables
    lists: dict[str, Rows]  # of the rows of `node` or `dof` that each kind of pass visits, parents first


def _listed(worlds: State, pool: Pool, solver: SolverContext) -> Rows:
    table = worlds.multibody.articulations
    count = table.alive.shape[0]
    lead = pooled_rows(table.links.max(1), arange(count), pool.worlds, pool.slots)
    moves = table.alive & used(lead) & used(take(solver.solver_rows, lead))
    if not pool.mode.native:
        return Rows.of(moves, ceil_divide(count, ceil_divide(count, pool.width))).replace(dense=True)
    if worlds.static.solitary:
        return Rows.of(moves, 1)

    def digest(rows: Array, keys: Array) -> Array:
        words = jnp.concatenate([take(table.above, rows), take(table.coordinates, rows) // AXES], 1) + 2
        factors = (2 * arange(words.shape[1]) + 1) * 40503 % 65521
        return put(keys, rows, (words * (factors * factors)[None]).sum(1, dtype="int32") & (2**30 - 1))

    listed = Rows.of(moves, pool.width)
    keys, bucket = listed.fold(digest, jnp.full(count, -1, "int32")), jnp.full(count, _TOPOLOGIES - 1, "int32")
    for number in range(_TOPOLOGIES - 1):
        chosen = (keys == keys.max()) & (keys >= 0)
        keys, bucket = jnp.where(chosen, -1, keys), jnp.where(chosen, number, bucket)
    return listed.sort(lambda rows: take(bucket, rows), _TOPOLOGIES)[0]


def _picked(table: Array, index: Array) -> Array:
    """Takes these entries of each lane's row, and -1 for -1."""
    return jnp.where(index >= 0, jnp.take_along_axis(table, jnp.maximum(index, 0), 1, mode="clip"), -1)


def _topology(table: Articulations, rows: Array) -> Tables:
    """Finds the DOF that carries each node, and the parent of each DOF. Idle lanes copy the first."""
    rows, dofs = jnp.where(used(rows), rows, rows[0]), integer(table.coupling.shape[-1])
    above, carrier, owner = take(table.above, rows), take(table.carriers, rows), take(table.coordinates, rows) // AXES
    first = owner != jnp.pad(owner[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    parent = jnp.where(first, _picked(carrier, _picked(above, owner)), arange(owner.shape[1])[None] - 1)
    parent = jnp.where((owner >= 0) & (arange(owner.shape[1]) < dofs)[None], parent, -1)
    return {"above": above, "carrier": carrier, "owner": owner, "parent": parent, "first": first}


def _describe(worlds: State, pool: Pool, solver: SolverContext, held: Array, substep: Array, rows: Array) -> Any:
    """Returns the (lane, node) and (lane, coordinate) tables of one group, and what each list takes of them."""
    multibody, table = worlds.multibody, worlds.multibody.articulations
    nodes, dofs, shape = table.above.shape[1], integer(table.coupling.shape[2]), _topology(table, rows)

    def follow(own: Array, into: Array) -> Array:
        return pooled_rows(own, rows, pool.worlds, pool.per_world(into))

    def solver_rows(bodies: Array) -> Array:
        return only(used(bodies), take(solver.solver_rows, bodies))

    joints, links = follow(table.joints, multibody.joints.kind), follow(table.links, held)
    world, kind = world_of(rows, pool.per_world(table.alive)), take(multibody.joints.kind, joints)
    is_root, bases = (
        used(joints) & (shape["above"] < 0),
        bases_of(shape["above"], kind, take(multibody.joints.bodies, joints)),
    )
    wide = used(joints) & ((kind == JointKind.BALL) | (kind == JointKind.FREE))
    node = {
        "joint": joints,
        "link": links,
        "solver": solver_rows(links),
        "held": holds(held, links),
        "is_root": is_root,
    }
    node |= {"base": only(is_root & (bases >= 0), world[:, None] * pool.slots + bases), "wide": only(wide, joints)}
    node |= {"noted": only(used(joints), 2 * (rows[:, None] * integer(nodes) + arange(nodes)[None]))}
    node |= {name: shape[name] for name in ("above", "carrier")}

    axes, owner = follow(table.axes, multibody.axes.position), shape["owner"]
    is_dof, axis = used(axes) & (arange(axes.shape[1]) < dofs)[None], lax.rem(axes, jnp.int32(AXES))
    is_ball = is_dof & (_picked(kind.astype("int32"), owner) == JointKind.BALL)
    dof = {"axis": axes, "number": jnp.where(is_dof, axis, DERIVED), "ball": is_ball, "turns": is_dof & (axis >= TURN)}
    dof |= {name: shape[name] for name in ("owner", "parent", "first")}
    if table.coupling.shape[1]:
        weights = jnp.pad(take(table.coupling, rows).swapaxes(1, 2), ((0, 0), (0, table.coupling.shape[1]), (0, 0)))
        curved = jnp.maximum(take(table.curved, rows), 0)[:, None] == arange(axes.shape[1])[None, :, None]
        dof |= {"coupling": weights, "curve": jnp.where(curved[..., None], take(table.curve, rows)[:, None], 0)}

    label = island_rows(pool, worlds.bodies.island, only(used(node["solver"]), links)).min(1)
    alike = jnp.stack([(x == x[:1]).all() for x in shape.values()]).all()
    system = {"world": world, "island": solver.impact_rows(label), "substep": take(substep, world), "alike": alike}
    # A solve takes all tendons of a group at once, so each needs its row filled in.
    is_tendon = jnp.broadcast_to((arange(axes.shape[1]) >= dofs)[None], axes.shape)
    visited = {"nodes": used(joints), "roots": is_root, "held": node["held"], "wide": wide}
    visited |= {"dofs": is_dof, "balls": is_ball, "tendons": is_tendon, "coordinates": is_dof | is_tendon}
    return system, node, dof, {name: x.any(0) for name, x in visited.items()}


def _all_rows(table: Articulations, groups: int, names: Iterable[str]) -> dict[str, Rows]:
    """Makes lists of a static length. Kernels mask their lanes, so they may visit a row that no lane needs."""
    nodes, (tendons, dofs) = table.above.shape[1], table.coupling.shape[1:]
    coordinates = np.arange(groups * (dofs + tendons), dtype="int32").reshape(groups, -1)
    rows = {"dofs": coordinates[:, :dofs], "balls": coordinates[:, :dofs], "tendons": coordinates[:, dofs:]}
    rows["coordinates"] = coordinates
    chosen = {name: rows.get(name, np.arange(groups * nodes, dtype="int32")).ravel() for name in names}
    return {name: Rows(jnp.pad(x, (0, WORD)), jnp.int32(x.size), 1, dense=True) for name, x in chosen.items()}


def schedule_articulations(worlds: State, pool: Pool, solver: SolverContext, held: Array) -> ArticulationSchedule:
    """`held` marks the bodies that other constraints act on."""
    listed, substep = _listed(worlds, pool, solver), worlds.dt / worlds.static.substeps

    @jax.jit  # so that it is traced once for both uses
    def describe(group: Array) -> Any:
        system, node, dof, visited = _describe(worlds, pool, solver, held, substep, listed.chunk(group))
        sizes = node["joint"].shape[1], dof["axis"].shape[1]

        def in_table(index: Array, size: int) -> Array:
            return jnp.where(index >= 0, group * integer(size) + index, NOWHERE)

        node |= {"source": in_table(jnp.where(node["is_root"], arange(sizes[0])[None], node["above"]), sizes[0])}
        node |= {"above": in_table(node["above"], sizes[0]), "carrier": in_table(node["carrier"], sizes[1])}
        dof |= {"owner": in_table(dof["owner"], sizes[0]), "parent": in_table(dof["parent"], sizes[1])}
        return jax.tree.map(lambda x: x[None], system), *jax.tree.map(lambda x: x.swapaxes(0, 1), (node, dof)), visited

    def note(group: Array, carry: Any) -> Any:
        *tables, visited = describe(group)
        tables = jax.tree.map(
            lambda table, x: put(table, Span(group * integer(x.shape[0]), x.shape[0]), x), carry[0], tables
        )
        return tables, {
            n: carry[1][n].append(group * integer(x.shape[0]) + arange(x.shape[0]), x) for n, x in visited.items()
        }

    *like, visited = jax.eval_shape(describe, jnp.int32(0))
    room = listed.limit + (listed.width == 1)  # so that a symbolic size is known to hold one group
    blank = jax.tree.map(lambda x: scratch((room * x.shape[0], *x.shape[1:]), x.dtype), like)
    lists = {name: Rows.empty(listed.limit * x.shape[0], 1) for name, x in visited.items()}
    tables, lists = count_chunks(listed.chunks, note, (blank, lists))
    if listed.dense:
        lists = _all_rows(worlds.multibody.articulations, listed.limit, lists)
    return ArticulationSchedule(listed.chunks, *tables, lists)  # type: ignore[call-arg]
