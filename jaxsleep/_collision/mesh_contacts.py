"""Chooses the few triangles of a mesh that a shape gets manifolds with, however many lie near it.

The most urgent comes first. Each next one is as unlike those before it as can be, in place and in normal, so that a box
on a fine mesh stands on its corners and still feels a wall.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import FAR, FEATURE_MARGIN, RECYCLE_MOTION, SWIFT, TRIANGLES
from jaxsleep._collision.collider_poses import Ends, MountedShape, shape_pair
from jaxsleep._geometry.bvh import FAN, Beam, Items, rows_of, traverse_bvh
from jaxsleep._geometry.bvh_culling import CullingProbe
from jaxsleep._geometry.gjk import ShapeCast, sweep, triangle_normal
from jaxsleep._geometry.kinds import Kinds, bounding_radius, is_smooth, is_sphere
from jaxsleep._geometry.manifolds.convex_clip import highest_row
from jaxsleep._geometry.manifolds.types import PROBE_DEPTH
from jaxsleep._geometry.support import GeometryContext, ShapePair, half_box
from jaxsleep._geometry.support_faces import is_inner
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
_CENTRAL = 1.0  # what the one that touches below the centre gains; the others alone might all lie to one side
_LOYALTY = 0.1  # what a triangle gains by having a manifold already, and so forces to start from


class _MeshApproach(NamedTuple):
    """In the mesh's frame."""

    shapes: ShapePair
    motion: Vec  # m, of the shape over the step
    reach: Scalar  # m; a triangle within this gap might be touched, even without that motion
    swift: Scalar


class _Candidate(NamedTuple):
    urgency: Scalar  # -FAR for none
    triangle: Scalar
    traits: Vec  # its normal, and its place on the shape in radii


def _approach(
    _: Kinds, mesh: MountedShape, shape: MountedShape, gravity: Vec, dt: Scalar
) -> tuple[_MeshApproach, Beam]:
    shapes, a, b = shape_pair(mesh, shape), mesh.body, shape.body
    velocity = (
        b.velocity - a.velocity - cross(a.spin, a.to(b)) + cross(b.spin - a.spin, rotate(b.orientation, shape.origin))
    )
    motion, width = unrotate(mesh.orientation, velocity + b.acceleration * (0.5 * dt)) * dt, minimum(a.width, b.width)
    corner = select(is_sphere(shapes.second.kind), 0 * dt, bounding_radius(shapes.second.kind, shapes.second.size))
    margin = (
        near_margin(width, gravity, dt) + RECYCLE_MOTION * width + minimum(norm(b.spin - a.spin) * dt, 1.0) * corner
    )
    beam = Beam.of(shapes.center, half_box(shapes.second, shapes.rotation) + margin, motion)
    return _MeshApproach(shapes, motion, margin + minimum(norm(motion), width), norm(motion) > SWIFT * width), beam


def _is_under_center(shapes: ShapePair) -> Scalar:
    assert shapes.first.corners is not None
    a, b, c = (corner - shapes.center for corner in shapes.first.corners[:3])
    return all_of(dot(cross(x, y), cross(b - a, c - a)) >= 0 for x, y in ((a, b), (b, c), (c, a)))


def _rate(kinds: Kinds, near: _MeshApproach, path: ShapeCast, triangle: Scalar, held: Vec) -> _Candidate:
    shapes, start, hit = near.shapes, path.start, near.swift & (path.time <= 1)
    at, inner = select(hit, path.at, start), is_inner(kinds, shapes, start.normal)
    # Beside an inner edge, the next triangle has the contact. A tilted face may yet hang over this one.
    smooth = is_smooth(shapes.second.kind)
    beside = inner & (start.gap > 0) & (smooth | (dot(start.normal, triangle_normal(shapes)) < 0.9))
    closeness = -start.gap * ratio(10 * FEATURE_MARGIN, shapes.tolerance) - select(inner, 1 + 0 * start.gap, 0.0)
    urgency = select(hit, 0.5 * (1 - path.time), select((start.gap < near.reach) & ~beside, closeness, -FAR))
    place = at.point * ratio(1.0, bounding_radius(shapes.second.kind, shapes.second.size))
    loyalty = select(any_of(own == triangle for own in held), _LOYALTY + 0 * urgency, 0.0)
    central = select(_is_under_center(shapes) & (start.gap < shapes.tolerance), _CENTRAL + 0 * urgency, 0.0)
    return _Candidate(urgency + loyalty + central, triangle, Vec([*at.normal, *place]))


def _weigh(_: Kinds, candidates: _Candidate, novelty: Scalar, last: _Candidate) -> tuple[Scalar, Scalar]:
    taken = candidates.triangle == last.triangle
    novelty = select(taken, -2 * FAR, minimum(novelty, norm(candidates.traits - last.traits)))
    return novelty, candidates.urgency + novelty


def _most_varied(geometry: GeometryContext, candidates: _Candidate) -> _Candidate:
    """Moves the best to the first rows of (candidate, lane) tables, and clears the others."""

    def pick(k: Array, state: Any) -> Any:
        chosen, novelty, scores = state
        last = rows_of(jax.tree.map(jnp.ravel, candidates), highest_row(scores))
        last = last._replace(urgency=jnp.where(scores.max(0) > -FAR / 2, last.urgency, -FAR))
        chosen = jax.tree.map(lambda table, row: table.at[k].set(row), chosen, last)
        return chosen, *geometry.run(_weigh, candidates, novelty, last)

    blank = candidates._replace(urgency=jnp.full_like(candidates.urgency, -FAR))
    return count_up(TRIANGLES, pick, (blank, jnp.full_like(blank.urgency, 2), candidates.urgency))[0]


def _nearby(geometry: GeometryContext, near: _MeshApproach, beam: Beam, live: Array, held: Array) -> Array:
    """The chosen triangles, as (TRIANGLES, lane), or -1."""
    like, lanes = near.reach, len(live)
    tables = geometry.assets.meshes(like.dtype)

    def visit(items: Items, candidates: _Candidate) -> _Candidate:
        own = rows_of(near, items.lane)
        own = own._replace(shapes=own.shapes._replace(first=geometry.triangle(own.shapes.first, items.leaf)))
        depth, limit = -PROBE_DEPTH * own.shapes.tolerance, own.swift.astype(like.dtype)
        path = sweep(geometry, own.shapes, used(items.lane), own.motion, limit, depth, own.reach)
        rated = geometry.run(_rate, own, path, items.leaf, unstacked(take(held.T, items.lane)))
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
        finish=lambda candidates: _most_varied(geometry, candidates),
    )
    return jnp.where(found.urgency > -FAR / 2, found.triangle, -1)[:TRIANGLES]


def _seat(held: Array, chosen: Array) -> Array:
    """Each chosen triangle keeps its row, or takes the first that is free."""
    same = (held[:, None] == chosen[None]) & (chosen >= 0)[None]
    stays, new = same.any(1), (chosen >= 0) & ~same.any(0)
    free_rank, new_rank = (jnp.cumsum(mask, 0, dtype="int32") for mask in (~stays, new))
    arrives = jnp.where((free_rank[:, None] == new_rank[None]) & new[None], chosen[None], IDLE).max(1)
    seated = jnp.where(stays, held, arrives)
    return jnp.where((arange(TRIANGLES) == 0)[:, None] & (chosen[:1] < 0), WATCHING, seated)


def choose_triangles(original: State, pool: Pool, listed: Rows, stale: Rows) -> tuple[State, Rows]:
    """Chooses anew for each pair with a stale row, and lists the rows that are stale then."""
    worlds = lax.stop_gradient(original)
    pairs, capacity, geometry = worlds.pairs, pair_capacity(worlds), geometry_of(worlds)

    def siblings(rows: Array) -> Array:
        slots = take(pairs.siblings, rows).T
        return only(used(rows)[None] & (slots >= 0), slots + (world_of(rows, capacity) * capacity)[None])

    def choose(rows: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        triangles, flags = carry
        both = Ends.of(pool, pairs, worlds.colliders.kind, rows).mounted(
            worlds.colliders, worlds.bodies.snapshot, worlds.bodies.center_of_mass
        )
        gravity, dt = (unstacked(take(x, world_of(rows, capacity))) for x in (worlds.gravity, worlds.dt))
        group = siblings(rows)
        held, old = take(triangles, group), take(flags, group)
        seated = _seat(held, _nearby(geometry, *geometry.run(_approach, *both, gravity, dt), used(rows), held))
        # A row with another triangle must not start from the forces of the last.
        new = jnp.where(seated == held, old, old & (PairFlag.LIVE | PairFlag.SENSOR)) & (255 - PairFlag.STALE)
        return put(triangles, group, seated), put(flags, group, jnp.where(seated == IDLE, new, new | PairFlag.STALE))

    due = stale.fold(lambda rows, due: put(due, siblings(rows)[0], True), jnp.zeros(pairs.flags.shape[0], bool))
    triangles, flags = listed.filter(lambda rows: take(due, rows)).fold(choose, (pairs.triangle, pairs.flags))
    stale = listed.filter(lambda rows: has(take(flags, rows), PairFlag.STALE))
    return with_pairs(original, triangle=triangles, flags=flags), stale
