"""Stops a body whose centre the solver has carried through a surface.

Manifolds foresee the impacts of free flight. They cannot foresee where a body goes that bounces or is struck within the
step, so this looks back along the way of each body that went far. The body keeps its speed, and hits in the next step.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsleep._active import Active, listed_parts, owners, pair_ends, rigid_pairs
from jaxsleep._collision.filters import may_pair, senses
from jaxsleep._collision.placing import parts_at
from jaxsleep._collision.tree import search
from jaxsleep._constants import SWIFT
from jaxsleep._geometry.nearest import first_entry
from jaxsleep._geometry.rays import Ray
from jaxsleep._geometry.support import Kinds
from jaxsleep._math import Pose, Scalar, Vec, dot, maximum, norm, ratio, stacked, unstacked
from jaxsleep._pool.access import combine, only, put, take, used
from jaxsleep._pool.pool import Pool
from jaxsleep._records import Material, Snapshot
from jaxsleep._state import State, has_parts, has_trees, kit_of, with_bodies


def _ray(_: Kinds, ends: tuple[Vec, Vec], frames: tuple[Pose, Pose], part: Pose | None) -> Ray:
    start, end = (frame.then(part).inside(point) for frame, point in zip(frames, ends, strict=True))
    return Ray(start, end - start)


def _hooked(worlds: State, pool: Pool, active: Active) -> Array:
    """The bodies that a hook lets pass through something."""

    def mark(rows: Array, hooked: Array) -> Array:
        muted = Material.unpack(unstacked(take(worlds.pairs.material, rows))).muted > 0
        return put(hooked, only(muted[None], pair_ends(pool, worlds.pairs.bodies, rows)), True)

    return rigid_pairs(worlds, pool, active.pairs).fold(mark, jnp.zeros(pool.size, bool)) & worlds.bodies.mobile


def stop_tunnelling(worlds: State, pool: Pool, active: Active) -> State:
    if pool.mode.derivative:
        return worlds
    bodies, colliders, kit = worlds.bodies, worlds.colliders, kit_of(worlds)
    watched = bodies.mobile & ~_hooked(worlds, pool, active) if worlds.static.hooks.names else bodies.mobile
    if has_trees(worlds):  # a link cannot be moved by itself
        watched &= worlds.rig.links.tree < 0
    if worlds.soft is not None:
        watched &= worlds.soft.pieces.soft < 0

    def way(parts: Array) -> tuple[tuple[Pose, Pose], Scalar]:
        """The poses of the colliders' bodies before and after the step, and how far they may go unseen."""
        rows = owners(pool, colliders, parts)
        before = Snapshot.unpack(unstacked(take(bodies.snapshot, rows)))
        after = Pose(*map(unstacked, bodies.rows(rows, "position", "orientation").values()))
        return (Pose(before.position, before.orientation), after), SWIFT * before.width

    def centres(parts: Array) -> tuple[Vec, Vec, Any]:
        (before, after), leeway = way(parts)
        pose = parts_at(colliders, parts).pose
        return before.then(pose).position, after.then(pose).position, leeway

    def went_far(parts: Array) -> Array:
        start, end, leeway = centres(parts)
        present = True if colliders.used is None else take(colliders.used, parts)
        return present & take(watched, owners(pool, colliders, parts)) & (dot(end - start, end - start) > leeway**2)

    def cross(own: Array, other: Array, shares: Array) -> Array:
        ends = jnp.stack([own, other])
        both, rows = take(worlds.tree.paired_filter, ends), owners(pool, colliders, ends)
        blocks = may_pair(both) & ~senses(both) & (~take(bodies.mobile, rows[1]) | take(bodies.ccd, rows).any(0))
        (start, end, leeway), part = centres(own), parts_at(colliders, other)
        ray = kit.run(_ray, (start, end), way(other)[0], part.pose)
        live = used(own) & blocks & (rows[0] != rows[1])
        if worlds.soft is not None:
            live &= take(worlds.soft.pieces.soft, rows[1]) < 0
        time = first_entry(kit, part.solid, ray, live, jnp.ones_like(leeway), jnp.inf).score
        return combine("min", shares, rows[0], maximum(time - ratio(leeway, norm(ray.direction)), 0.0))

    def look(parts: Array, shares: Array) -> Array:
        start, end = map(stacked, centres(parts)[:2])
        boxes = jnp.concatenate([jnp.minimum(start, end), -jnp.maximum(start, end)], 1)
        return search(pool, worlds.tree, parts, boxes, cross, shares)

    def hold_back(parts: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (positions, shares), rows = carry, owners(pool, colliders, parts)
        share, start = take(shares, rows), take(bodies.snapshot, rows)[:, :3]
        positions = put(positions, only(share < 1, rows), start + (take(positions, rows) - start) * share[:, None])
        return positions, put(shares, rows, 1) if has_parts(worlds) else shares  # once, however many parts it has

    swift = listed_parts(worlds, pool, active).filter(went_far, grain=pool.grain(32))
    shares = swift.fold(look, jnp.ones_like(bodies.mass))
    return with_bodies(worlds, position=swift.fold(hold_back, (bodies.position, shares))[0])
