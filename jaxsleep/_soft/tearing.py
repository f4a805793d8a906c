"""Tears a soft body by splitting one particle of its most strained edge. Cells stay whole, so no mass is lost."""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.status import Status
from jaxsleep._runtime.access import Span, only, put, take, used
from jaxsleep._runtime.graph.union_find import components
from jaxsleep._runtime.lists import Rows, arange, when
from jaxsleep._runtime.math import columns, norm
from jaxsleep._runtime.pool import Pool
from jaxsleep._soft.indexing import IndexMap
from jaxsleep._soft.masses import lump_masses
from jaxsleep._state.active import holds, world_of
from jaxsleep._state.flags import Pending
from jaxsleep._state.soft import CLUSTER
from jaxsleep._state.state import State, with_bodies, with_fault, with_soft

Arrays = dict[str, Any]


def _worst_edge(fem_mesh: Arrays, members: Arrays, limit: Array) -> tuple[Array, Array]:
    """Finds the most strained edge of one soft body, and returns the member to split, or -1, and the cells to move.

    The cells that move to the new particle are those beyond the plane through the member, normal to the edge. If that
    would leave it no cell, only the edge's own cell moves. `members` has a row for each member.
    """
    cells, real, position, rest = fem_mesh["cells"], fem_mesh["measure"] > 0, members["position"], members["rest"]
    counts = jnp.zeros(len(rest), "int32").at[cells].add(real[None].astype("int32"))
    ends = jnp.stack([cells[jnp.array(x)] for x in zip(*itertools.combinations(range(len(cells)), 2), strict=True)])
    now, before = (norm(columns(take(x, ends[1]) - take(x, ends[0]))) for x in (position, rest))
    strain = jnp.where(real[None] & (take(counts, ends).max(0) > 1), now / jnp.where(real[None], before, 1) - 1, -1)
    worst = strain.argmax().astype("int32")
    edge = ends.reshape(2, -1)[:, worst]

    def beyond(member: Array, other: Array) -> Array:
        around = (cells == member).any(0) & real
        ahead = ((take(rest, cells).mean(0) - rest[member][None]) * (rest[other] - rest[member])[None]).sum(1) > 0
        alone = arange(len(real)) == worst % len(real)
        return jnp.where((around & ~ahead).any(), around & (ahead | alone), alone)

    sides = jnp.stack([beyond(*edge), beyond(*edge[::-1])])
    side = jnp.minimum(sides.sum(1, dtype="int32"), counts[edge] - sides.sum(1, dtype="int32")).argmax()
    return jnp.where(strain.max() > limit, edge[side], -1), sides[side]


def _split(fem_mesh: Arrays, member: Array, new: Array, leaving: Array) -> Arrays:
    """Reconnects the `leaving` cells and their hinges to the `new` member, and disables the hinges across the tear."""
    cells, hinges, sides = fem_mesh["cells"], fem_mesh["hinges"], fem_mesh["hinge_cells"]
    had, left = take((cells == member).any(0), sides), take(leaving, sides)
    broken = had.all(0) & (left[0] != left[1])
    return {
        "cells": jnp.where(leaving[None] & (cells == member), new, cells),
        "hinges": jnp.where(left.any(0)[None] & (hinges == member), new, hinges),
        "hinge_weights": jnp.where(broken[None], 0, fem_mesh["hinge_weights"]),
    }


def _cut_off(fem_mesh: Arrays, member: Array, new: Array) -> Array:
    """Returns a mask of the smaller component, by union-find, if the split has disconnected `member` from `new`."""
    cells, size = fem_mesh["cells"], len(fem_mesh["members"])
    edges = Rows.of(fem_mesh["measure"] > 0, cells.shape[1])

    def ends(corner: int, rows: Array) -> Array:
        return only(used(rows)[None], take(cells.T, rows).T[jnp.array([0, corner])])

    nodes = Rows.of(fem_mesh["members"] >= 0, size)
    root = components(arange(size), nodes, [(edges, functools.partial(ends, i)) for i in range(1, len(cells))])
    a, b = root == root[member], root == root[new]
    return jnp.where(a.sum() < b.sum(), a, b) & (root[member] != root[new])


def _copied(tables: Arrays, source: Array, target: Array) -> Arrays:
    return {name: put(table, target, take(table, source)) for name, table in tables.items()}


def _tear(pool: Pool, name: str, rows: Array, worlds: State) -> State:
    """Tears the one soft body in `rows`. It takes a spare particle, and a free slot if a piece comes off."""
    index_map, soft, (row,) = IndexMap(worlds, pool), worlds.soft, rows
    table, count = soft.fem_meshes[name], index_map.per_world(soft.particles.soft)
    fem_mesh, world = table.rows(row, *table.tables()), world_of(row, index_map.per_world(table.soft))
    number, own = (
        index_map.follow(table.soft, row, soft.materials.mass),
        index_map.follow(table.members, row, soft.particles.soft),
    )
    member, leaving = _worst_edge(
        fem_mesh, soft.particles.rows(own, "position", "rest"), soft.materials.tear_strain[number]
    )

    spare = take(soft.particles.soft, Span(world * count, count)) < 0
    lacking = (member >= 0) & ~spare.any()
    worlds = with_fault(
        worlds, Status.BODY_OVERFLOW, (arange(pool.worlds) == world) & lacking, take(soft.particles.piece, own[member])
    )
    tears, new, added = (member >= 0) & ~lacking, used(own).sum(dtype="int32"), spare.argmax().astype("int32")
    source, target, old = own[member], only(tears, world * count + added), fem_mesh["members"][member]
    changes = _split(fem_mesh, member, new, leaving & tears)
    changes["members"] = put(fem_mesh["members"], only(tears, new), added)
    fem_mesh, own = fem_mesh | changes, put(own, only(tears, new), target)
    shares, rates = lump_masses(jnp, fem_mesh)

    particles = _copied(
        soft.particles.pick("position", "residual", "velocity", "rest", "soft", "piece"), source, target
    )
    particles |= {
        "member": put(soft.particles.member, target, new),
        "share": put(soft.particles.share, only(tears, own), shares),
    }
    faces = Span(world * index_map.per_world(soft.facets.cell), worlds.static.soft.faces)
    corners, cell = soft.facets.rows(faces, "particles", "cell").values()
    corners = jnp.where((corners == old) & (tears & take(leaving, cell))[:, None], added, corners)
    clusters = soft.materials.clusters
    place = number * math.prod(clusters.shape[1:]) + worlds.static.soft.face_clusters * CLUSTER + new
    materials = {
        "clusters": put(clusters.ravel(), only(tears, place), worlds.static.soft.faces + added).reshape(clusters.shape)
    }
    materials |= {
        n: put(getattr(soft.materials, n), only(tears, number), x)
        for n, x in (("rates", rates), ("torn", jnp.stack([old, added])))
    }

    # Without a free slot, the two sides stay one node of the island graph.
    free = ~take(worlds.bodies.alive, world * pool.slots + arange(pool.slots))
    parted = when(tears & free.any(), lambda _: _cut_off(fem_mesh, member, new), jnp.zeros(len(own), bool))
    slot, parent = free.argmax().astype("int32"), take(soft.particles.piece, source)
    particles["piece"] = put(particles["piece"], only(parted, own), slot)
    fem_meshes = soft.fem_meshes | {
        name: table.replace(**{n: put(getattr(table, n), row, x) for n, x in changes.items()})
    }
    worlds = worlds.replace(soft=soft.replace(fem_meshes=fem_meshes))
    worlds = with_soft(
        worlds,
        particles=particles,
        materials=materials,
        facets={"particles": put(soft.facets.particles, faces, corners)},
    )
    return _with_piece(worlds, pool, world, parent, slot, parted.any())


def _with_piece(worlds: State, pool: Pool, world: Array, parent: Array, slot: Array, happens: Array) -> State:
    """Makes the proxy of a new piece, by copying its parent's body and collider into a free slot."""
    bodies, colliders = worlds.bodies, worlds.colliders
    source, target = world * pool.slots + parent, only(happens, world * pool.slots + slot)
    new = _copied({name: x for name, x in bodies.tables().items() if name != "generation"}, source, target)
    new["pending"] = put(new["pending"], target, Pending.VISIT | Pending.REFRESH)
    new["quiet_time"] = put(new["quiet_time"], jnp.stack([only(happens, source), target]), -1)
    part = only(happens, world * pool.parts + slot)
    parts = _copied(colliders.tables(), world * pool.parts + parent, part)
    parts |= {"body": put(parts["body"], part, slot)} if "body" in parts else {}
    worlds = with_soft(worlds, proxies=_copied(worlds.soft.proxies.tables(), source, target))
    return with_bodies(worlds.replace(colliders=colliders.replace(**parts)), **new)


def replay_tears(worlds: State, pool: Pool, torn: Array) -> State:
    """Replays the differentiable part of `tear`: each new particle starts as a copy of the one it was split from."""
    particles = worlds.soft.particles
    source, target = IndexMap(worlds, pool).follow(torn, arange(torn.shape[0]), particles.soft).T
    return with_soft(worlds, particles=_copied(particles.pick("position", "velocity"), source, target))


def tear(original: State, pool: Pool, moving: Array) -> State:
    """Splits at most one particle of each soft body that moved and is strained beyond its `tear_strain`."""
    worlds = lax.stop_gradient(original)
    index_map = IndexMap(worlds, pool)
    chosen = index_map.having(moving) & (worlds.soft.materials.tear_strain < jnp.inf)
    for name, fem_mesh in worlds.soft.fem_meshes.items():
        listed = Rows.of(holds(chosen, index_map.follow(fem_mesh.soft, arange(fem_mesh.soft.shape[0]), chosen)), 1)

        def is_strained(rows: Array, name: str = name, worlds: State = worlds) -> Array:
            soft, table = worlds.soft, worlds.soft.fem_meshes[name]
            own = soft.particles.rows(index_map.follow(table.members, rows[0], soft.particles.soft), "position", "rest")
            limit = take(soft.materials.tear_strain, index_map.follow(table.soft, rows[0], chosen))
            return (_worst_edge(table.rows(rows[0], "cells", "measure"), own, limit)[0] >= 0)[None]

        worlds = listed.filter(is_strained).fold(functools.partial(_tear, pool, name), worlds)
    if not pool.mode.derivative:
        return worlds

    def with_derivative(new: Array, old: Array) -> Array:
        return new + (old - lax.stop_gradient(old)) if jnp.issubdtype(new.dtype, jnp.floating) else new

    return jax.tree.map(with_derivative, worlds, replay_tears(original, pool, worlds.soft.materials.torn))
