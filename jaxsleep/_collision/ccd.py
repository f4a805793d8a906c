"""Runs CCD by motion clamping: takes back the travel with which the solver has carried a body through another.

Speculative contacts predict the impacts of free flight. They cannot predict the path of a body that bounces or is
struck within the step, so its shape is cast along that path afterwards. If it sinks deep into something, both islands
go back to that time of impact. They keep their velocities, and the next step predicts the impact.

A shape cast does not rotate the shapes, and a light body can be squeezed by a heavy one. So as a last resort, a ray
cast keeps the centre of a body from crossing the surface of a static or kinematic one.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsleep._base.constants import SWIFT
from jaxsleep._collision.collider_poses import MountedShape, parts_at, shape_pair
from jaxsleep._collision.dynamic_bvh import search
from jaxsleep._collision.filters import may_pair, senses
from jaxsleep._geometry.bvh import SweptAABB
from jaxsleep._geometry.gjk import sweep
from jaxsleep._geometry.kinds import is_height_field
from jaxsleep._geometry.nearest import first_entry, nearest_convex
from jaxsleep._geometry.ray_intervals import Ray
from jaxsleep._geometry.support import ShapePair, Solid, aabb_half_extents
from jaxsleep._runtime.access import combine, only, put, take, used
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.lists import Rows, when
from jaxsleep._runtime.math import (
    Pose,
    Scalar,
    Vec,
    dot,
    maximum,
    minimum,
    norm,
    ratio,
    root,
    rotate,
    rotation_matrix,
    select,
    stacked,
    unit,
    unrotate,
    unstacked,
)
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import Active, holds, island_rows, listed_parts, owners, pair_ends, rigid_pairs
from jaxsleep._state.flags import PairFlag, has
from jaxsleep._state.records import Material, Snapshot
from jaxsleep._state.state import State, geometry_of, with_bodies


class _SweptCollider(NamedTuple):
    """Describes the motion of a collider over the step."""

    before: MountedShape
    pose: Pose  # of its body after the step
    dt: Scalar

    @classmethod
    def of(cls, worlds: State, pool: Pool, parts: Array) -> "_SweptCollider":
        rows = owners(pool, worlds.colliders, parts)
        snapshot, center, *pose = map(
            unstacked, worlds.bodies.rows(rows, "snapshot", "center_of_mass", "position", "orientation").values()
        )
        before = MountedShape(parts_at(worlds.colliders, parts), Snapshot.unpack(snapshot), center)
        return cls(before, Pose(*pose), take(worlds.dt, rows // pool.slots))

    @property
    def frames(self) -> tuple[Pose, Pose]:
        """Returns the pose of the shape before and after the step."""
        start, part = self.before.body, self.before.part.pose
        return Pose(start.position, start.orientation).then(part), self.pose.then(part)

    @property
    def after(self) -> MountedShape:
        orientation = unit(self.pose.orientation)
        offset = rotate(orientation, self.before.center_of_mass)
        body = self.before.body.replace(position=self.pose.position, offset=offset, orientation=orientation)
        return self.before._replace(body=body)

    @property
    def travel(self) -> Vec:
        """Returns the displacement of the centre of mass."""
        return self.before.body.to(self.after.body)

    @property
    def allowance(self) -> Scalar:
        return SWIFT * self.before.body.width

    @property
    def is_deflected(self) -> Scalar:
        """Tells whether the body ended far from where free flight would have taken it."""
        start = self.before.body
        change = self.travel - (start.velocity + start.acceleration * (0.5 * self.dt)) * self.dt
        return dot(change, change) > self.allowance**2


def _went_far(swept: _SweptCollider) -> Scalar:
    start, end = (frame.position for frame in swept.frames)
    return swept.is_deflected | (dot(end - start, end - start) > swept.allowance**2)


def _swept_aabb(swept: _SweptCollider) -> Vec:
    start, end = (frame.position for frame in swept.frames)
    half = select(
        swept.is_deflected, aabb_half_extents(swept.before.part.solid, rotation_matrix(swept.after.orientation)), 0.0
    )
    return Vec([*(Vec(map(minimum, start, end)) - half), *(-Vec(map(maximum, start, end)) - half)])


def _centre_ray(own: _SweptCollider, other: _SweptCollider) -> Ray:
    start, end = (frame.inside(mine.position) for frame, mine in zip(other.frames, own.frames, strict=True))
    return Ray(start, end - start)


def _cast_setup(own: _SweptCollider, other: _SweptCollider) -> tuple[ShapePair, Vec, Scalar, Scalar]:
    """Sets up a shape cast from the initial positions, with the final orientations.

    Returns the shapes, their relative motion, how deep they may sink, and whether `own` was deflected.
    """
    shapes, motion = shape_pair(other.after, own.after), unrotate(other.after.orientation, own.travel - other.travel)
    return (
        shapes._replace(center=shapes.center - motion),
        motion,
        minimum(own.allowance, other.allowance),
        own.is_deflected,
    )


def _ray_cast_toi(worlds: State, own: _SweptCollider, other: _SweptCollider, live: Array) -> Array:
    """Returns the fraction of the step for which a collider's centre stays clear of the other shape, by a ray cast."""
    ray = fused(_centre_ray, own, other)
    live &= ~is_height_field(other.before.part.solid.kind) | (ray.direction[2] < 0)  # what is below may rise
    time = first_entry(geometry_of(worlds), other.before.part.solid, ray, live, jnp.ones_like(own.dt), jnp.inf).score
    return maximum(time - ratio(own.allowance, norm(ray.direction)), 0.0)


def _shape_cast_toi(worlds: State, own: _SweptCollider, other: _SweptCollider, live: Array) -> Array:
    """Returns the time of impact of a deflected collider as a fraction of the step, by a shape cast."""
    geometry, (shapes, motion, depth, deflected) = geometry_of(worlds), fused(_cast_setup, own, other)

    def evaluate(convex: Solid, query: Any, live: Array, bound: Array) -> tuple[Array, None]:
        shapes, motion, depth = query
        path = sweep(geometry, shapes._replace(first=convex), live, motion, bound, -depth)
        return jnp.where((path.time - 1) * dot(path.at.normal, motion) > depth / 2, path.time, jnp.inf), None

    def beam() -> SweptAABB:
        return SweptAABB.of(shapes.center, aabb_half_extents(shapes.second, shapes.rotation), motion)

    return nearest_convex(
        geometry, shapes.first, live & deflected, beam, jnp.ones_like(depth), (shapes, motion, depth), evaluate
    ).score


def _clamped(start: Snapshot, position: Vec, velocity: Vec, fraction: Scalar) -> tuple[Vec, Vec]:
    """Moves a body back to a fraction of its travel. If that lifts it, its kinetic energy pays for the height."""
    back = (start.position - position) * (1 - fraction)
    return position + back, velocity * root(
        1 + minimum(ratio(2 * dot(start.acceleration, back), dot(velocity, velocity)), 0.0)
    )


def _marked(worlds: State, pool: Pool, pairs: Rows, test: Any) -> Array:
    """Returns a mask of the bodies of the pairs that pass a test."""

    def mark(rows: Array, marked: Array) -> Array:
        return put(marked, pair_ends(pool, worlds.pairs.bodies, rows), True)

    return pairs.filter(test, grain=pool.grain(256)).fold(mark, jnp.zeros(pool.size, bool))


def _clampable(worlds: State, pool: Pool, active: Active) -> Array:
    """Returns a mask of the bodies that may be clamped.

    A link or a proxy cannot be moved by itself, and a hook may let a body pass through something.
    """

    def is_muted(rows: Array) -> Array:
        return Material.unpack(unstacked(take(worlds.pairs.material, rows))).muted > 0

    clampable = worlds.bodies.mobile
    if worlds.static.hooks.names:
        clampable &= ~_marked(worlds, pool, rigid_pairs(worlds, pool, active), is_muted)
    for placed in (*active.features.links(worlds), *active.features.proxies(worlds)):
        clampable &= ~placed
    return clampable


def clamp_motion(worlds: State, pool: Pool, active: Active) -> State:
    """Moves each body that has tunnelled back to its time of impact. A derivative skips this stage."""
    if pool.mode.derivative:
        return worlds
    bodies, colliders, clampable = worlds.bodies, worlds.colliders, _clampable(worlds, pool, active)
    squeezed = _marked(worlds, pool, active.pairs, lambda rows: has(take(worlds.pairs.flags, rows), PairFlag.RESTLESS))

    def may_tunnel(parts: Array) -> Array:
        rows, present = owners(pool, colliders, parts), True if colliders.used is None else take(colliders.used, parts)
        return (
            present
            & take(clampable, rows)
            & (take(squeezed, rows) | fused(_went_far, _SweptCollider.of(worlds, pool, parts)))
        )

    def test_pairs(own: Array, other: Array, fractions: tuple[Array, Array]) -> tuple[Array, Array]:
        """Lowers the fractions of their travel that bodies keep, and that islands keep, for a chunk of candidates."""
        ends = jnp.stack([own, other])
        both, rows = take(worlds.bvh.paired_filter, ends), owners(pool, colliders, ends)
        live = used(own) & may_pair(worlds, both) & ~senses(both) & (rows[0] != rows[1])
        for proxies in active.features.proxies(worlds):
            live &= ~take(proxies, rows[1])
        both_swept = _SweptCollider.of(worlds, pool, own), _SweptCollider.of(worlds, pool, other)
        ray_toi = _ray_cast_toi(
            worlds, *both_swept, live & (~take(bodies.mobile, rows[1]) | take(bodies.ccd, rows).any(0))
        )
        shape_toi, labels = _shape_cast_toi(worlds, *both_swept, live), island_rows(pool, bodies.island, rows)
        of_bodies = combine("min", fractions[0], rows[0], jnp.minimum(ray_toi, shape_toi))
        return of_bodies, combine("min", fractions[1], labels, jnp.stack([shape_toi, shape_toi]))

    def query(parts: Array, fractions: tuple[Array, Array]) -> tuple[Array, Array]:
        return search(
            pool,
            worlds.bvh,
            parts,
            stacked(fused(_swept_aabb, _SweptCollider.of(worlds, pool, parts))),
            test_pairs,
            fractions,
        )

    def clamp(motion: tuple[Array, Array]) -> tuple[Array, Array]:
        of_bodies, of_islands = candidates.sparse().fold(
            query, (jnp.ones_like(bodies.mass), jnp.ones_like(bodies.mass))
        )
        needed = ((of_bodies < 1) | (of_islands < 1)).any()

        def release(rows: Array, of_islands: Array) -> Array:
            return put(of_islands, only(~take(clampable, rows), island_rows(pool, bodies.island, rows)), 1)

        def move_back(rows: Array, motion: tuple[Array, Array]) -> tuple[Array, Array]:
            fraction = jnp.minimum(take(of_bodies, rows), take(of_islands, island_rows(pool, bodies.island, rows)))
            start, *old = (unstacked(take(x, rows)) for x in (bodies.snapshot, *motion))
            held, new = (
                only(holds(clampable, rows) & (fraction < 1), rows),
                fused(_clamped, Snapshot.unpack(start), *old, fraction),
            )
            return put(motion[0], held, stacked(new[0])), put(motion[1], held, stacked(new[1]))

        of_islands = active.bodies.fold(release, of_islands, needed)
        return active.bodies.fold(move_back, motion, needed)

    candidates = listed_parts(worlds, pool, active).filter(may_tunnel, grain=pool.grain(32))
    position, velocity = when(candidates.count > 0, clamp, (bodies.position, bodies.velocity))
    return with_bodies(worlds, position=position, velocity=velocity)
