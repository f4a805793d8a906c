"""Reduces the triangles of a mesh that lie near a shape to the few with which it gets manifolds.

The triangle of highest priority comes first. The others are chosen by farthest-point sampling in position and normal,
so that a box on a fine mesh stands on its corners and still collides with a wall.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import FAR, FEATURE_MARGIN, RECYCLE_MOTION, SWIFT, TRIANGLES
from jaxsleep._collision.collider_poses import MountedShape, RankedPairs, shape_pair
from jaxsleep._geometry.bvh import FAN, Items, SweptAABB, rows_of, traverse_bvh
from jaxsleep._geometry.bvh_culling import CullingProbe
from jaxsleep._geometry.gjk import ShapeCast, sweep, triangle_normal
from jaxsleep._geometry.kinds import Kinds, bounding_radius, is_smooth, is_sphere
from jaxsleep._geometry.manifolds.convex_clip import highest_row
from jaxsleep._geometry.manifolds.types import PROBE_DEPTH
from jaxsleep._geometry.support import GeometryContext, ShapePair, aabb_half_extents
from jaxsleep._geometry.support_faces import is_internal_edge
from jaxsleep._runtime.access import only, put, take, used
from jaxsleep._runtime.lists import Rows, arange, count_up
from jaxsleep._runtime.math import (
    Scalar,
    Vec,
    all_of,
    any_of,
    cross,
    dot,
    minimum,
    norm,
    ratio,
    rotate,
    select,
    unrotate,
    unstacked,
)
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import world_of
from jaxsleep._state.flags import IDLE, WATCHING, PairFlag, has
from jaxsleep._state.manifold import near_margin
from jaxsleep._state.state import State, geometry_of, pair_capacity, with_pairs

_GROUPS = 4  # of eight triangles, that a pair looks at in each round
_CENTER_BONUS = 1.0  # priority of the triangle that touches below the centre; the others might all lie to one side
_PERSISTENCE_BONUS = 0.1  # priority of a triangle that has a manifold already, and so has a warm start


class _MeshApproach(NamedTuple):
    """Describes the motion of a shape over the step, in the mesh's frame."""

    shapes: ShapePair
    motion: Vec  # m, of the shape over the step
    reach: Scalar  # m; a triangle within this gap might be touched, even without that motion
    fast: Scalar  # it moves far enough to need a shape cast


class _Candidate(NamedTuple):
    """Describes a triangle that may get a manifold."""

    priority: Scalar  # -FAR for none
    triangle: Scalar
    descriptor: Vec  # its normal, and its position on the shape in bounding radii


def _approach(
    _: Kinds, mesh: MountedShape, shape: MountedShape, gravity: Vec, dt: Scalar
) -> tuple[_MeshApproach, SweptAABB]:
    shapes, a, b = shape_pair(mesh, shape), mesh.body, shape.body
    velocity = (
        b.velocity - a.velocity - cross(a.spin, a.to(b)) + cross(b.spin - a.spin, rotate(b.orientation, shape.origin))
    )
    motion, width = unrotate(mesh.orientation, velocity + b.acceleration * (0.5 * dt)) * dt, minimum(a.width, b.width)
    corner = select(is_sphere(shapes.second.kind), 0 * dt, bounding_radius(shapes.second.kind, shapes.second.size))
    margin = (
        near_margin(width, gravity, dt) + RECYCLE_MOTION * width + minimum(norm(b.spin - a.spin) * dt, 1.0) * corner
    )
    beam = SweptAABB.of(shapes.center, aabb_half_extents(shapes.second, shapes.rotation) + margin, motion)
    return _MeshApproach(shapes, motion, margin + minimum(norm(motion), width), norm(motion) > SWIFT * width), beam


def _is_under_center(shapes: ShapePair) -> Scalar:
    assert shapes.first.corners is not None
    a, b, c = (corner - shapes.center for corner in shapes.first.corners[:3])
    return all_of(dot(cross(x, y), cross(b - a, c - a)) >= 0 for x, y in ((a, b), (b, c), (c, a)))


def _rate_triangle(kinds: Kinds, near: _MeshApproach, path: ShapeCast, triangle: Scalar, held: Vec) -> _Candidate:
    """Gives a triangle its priority, from its time of impact or else from its gap."""
    shapes, start, hit = near.shapes, path.start, near.fast & (path.time <= 1)
    at, internal_edge = select(hit, path.at, start), is_internal_edge(kinds, shapes, start.normal)
    # Beside an internal edge, the neighbour has the contact. A tilted face may yet hang over this triangle.
    smooth = is_smooth(shapes.second.kind)
    beside = internal_edge & (start.gap > 0) & (smooth | (dot(start.normal, triangle_normal(shapes)) < 0.9))
    closeness = -start.gap * ratio(10 * FEATURE_MARGIN, shapes.tolerance) - select(
        internal_edge, 1 + 0 * start.gap, 0.0
    )
    priority = select(hit, 0.5 * (1 - path.time), select((start.gap < near.reach) & ~beside, closeness, -FAR))
    place = at.point * ratio(1.0, bounding_radius(shapes.second.kind, shapes.second.size))
    persistence = select(any_of(own == triangle for own in held), _PERSISTENCE_BONUS + 0 * priority, 0.0)
    central = select(_is_under_center(shapes) & (start.gap < shapes.tolerance), _CENTER_BONUS + 0 * priority, 0.0)
    return _Candidate(priority + persistence + central, triangle, Vec([*at.normal, *place]))


def _update_distances(_: Kinds, candidates: _Candidate, distance: Scalar, last: _Candidate) -> tuple[Scalar, Scalar]:
    """Updates each candidate's distance from the chosen triangles, and returns it with the candidate's new score."""
    taken = candidates.triangle == last.triangle
    distance = select(taken, -2 * FAR, minimum(distance, norm(candidates.descriptor - last.descriptor)))
    return distance, candidates.priority + distance


def _farthest_point_sample(geometry: GeometryContext, candidates: _Candidate) -> _Candidate:
    """Moves the best candidates to the first rows of (candidate, lane) tables, and clears the others."""

    def pick(k: Array, state: Any) -> Any:
        chosen, distance, scores = state
        last = rows_of(jax.tree.map(jnp.ravel, candidates), highest_row(scores))
        last = last._replace(priority=jnp.where(scores.max(0) > -FAR / 2, last.priority, -FAR))
        chosen = jax.tree.map(lambda table, row: table.at[k].set(row), chosen, last)
        return chosen, *geometry.run(_update_distances, candidates, distance, last)

    blank = candidates._replace(priority=jnp.full_like(candidates.priority, -FAR))
    return count_up(TRIANGLES, pick, (blank, jnp.full_like(blank.priority, 2), candidates.priority))[0]


def _select_triangles(
    geometry: GeometryContext, near: _MeshApproach, beam: SweptAABB, live: Array, held: Array
) -> Array:
    """Traverses the mesh's BVH, and returns the chosen triangles as a (TRIANGLES, lane) array padded with -1."""
    like, lanes = near.reach, len(live)
    tables = geometry.assets.meshes(like.dtype)

    def visit(items: Items, candidates: _Candidate) -> _Candidate:
        own = rows_of(near, items.lane)
        own = own._replace(shapes=own.shapes._replace(first=geometry.triangle(own.shapes.first, items.leaf)))
        depth, limit = -PROBE_DEPTH * own.shapes.tolerance, own.fast.astype(like.dtype)
        path = sweep(geometry, own.shapes, used(items.lane), own.motion, limit, depth, own.reach)
        rated = geometry.run(_rate_triangle, own, path, items.leaf, unstacked(take(held.T, items.lane)))
        place = only(used(items.place), items.place + TRIANGLES * lanes)
        return jax.tree.map(lambda table, x: put(table.ravel(), place, x).reshape(table.shape), candidates, rated)

    zeros = jnp.zeros((TRIANGLES + _GROUPS * FAN, lanes), like.dtype)
    found = traverse_bvh(
        tables.bvh,
        jnp.where(live, take(jnp.asarray(tables.roots), near.shapes.first.asset), -1),
        CullingProbe(beam, near.shapes, near.motion, near.reach),
        lambda _: jnp.ones_like(like),
        visit,
        _Candidate(zeros - FAR, zeros.astype("int32"), Vec([zeros] * 6)),
        groups=_GROUPS,
        finish=lambda candidates: _farthest_point_sample(geometry, candidates),
    )
    return jnp.where(found.priority > -FAR / 2, found.triangle, -1)[:TRIANGLES]


def _assign_rows(held: Array, chosen: Array) -> Array:
    """Assigns rows to the chosen triangles. Each keeps its row, or takes the first that is free."""
    same = (held[:, None] == chosen[None]) & (chosen >= 0)[None]
    stays, new = same.any(1), (chosen >= 0) & ~same.any(0)
    free_rank, new_rank = (jnp.cumsum(mask, 0, dtype="int32") for mask in (~stays, new))
    arrives = jnp.where((free_rank[:, None] == new_rank[None]) & new[None], chosen[None], IDLE).max(1)
    assigned = jnp.where(stays, held, arrives)
    return jnp.where((arange(TRIANGLES) == 0)[:, None] & (chosen[:1] < 0), WATCHING, assigned)


def choose_triangles(original: State, pool: Pool, listed: Rows, stale: Rows) -> tuple[State, Rows]:
    """Chooses triangles anew for each pair with a stale row, and lists the rows that are stale afterwards."""
    worlds = lax.stop_gradient(original)
    pairs, capacity, geometry = worlds.pairs, pair_capacity(worlds), geometry_of(worlds)

    def siblings(rows: Array) -> Array:
        slots = take(pairs.siblings, rows).T
        return only(used(rows)[None] & (slots >= 0), slots + (world_of(rows, capacity) * capacity)[None])

    def choose(rows: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        triangles, flags = carry
        both = RankedPairs.of(pool, pairs, worlds.colliders.kind, rows).mounted(
            worlds.colliders, worlds.bodies.snapshot, worlds.bodies.center_of_mass
        )
        gravity, dt = (unstacked(take(x, world_of(rows, capacity))) for x in (worlds.gravity, worlds.dt))
        group = siblings(rows)
        held, old = take(triangles, group), take(flags, group)
        assigned = _assign_rows(
            held, _select_triangles(geometry, *geometry.run(_approach, *both, gravity, dt), used(rows), held)
        )
        # A row that gets another triangle must not warm start from the forces of the last.
        new = jnp.where(assigned == held, old, old & (PairFlag.LIVE | PairFlag.SENSOR)) & (255 - PairFlag.STALE)
        return put(triangles, group, assigned), put(
            flags, group, jnp.where(assigned == IDLE, new, new | PairFlag.STALE)
        )

    due = stale.fold(lambda rows, due: put(due, siblings(rows)[0], True), jnp.zeros(pairs.flags.shape[0], bool))
    triangles, flags = listed.filter(lambda rows: take(due, rows)).fold(choose, (pairs.triangle, pairs.flags))
    stale = listed.filter(lambda rows: has(take(flags, rows), PairFlag.STALE))
    return with_pairs(original, triangle=triangles, flags=flags), stale
