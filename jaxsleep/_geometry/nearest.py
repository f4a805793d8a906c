"""Finds the first hit on a shape, or the least gap to it, whether it is convex or a mesh of many triangles."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxsleep._geometry.assets import WHOLE
from jaxsleep._geometry.bvh import Items, Probe, SweptAABB, keep_lowest, rows_of, traverse_bvh
from jaxsleep._geometry.kinds import has_meshes, is_mesh
from jaxsleep._geometry.ray_cast import ray_entry_lanes
from jaxsleep._geometry.ray_intervals import Ray
from jaxsleep._geometry.support import GeometryContext, Solid
from jaxsleep._runtime.access import take, used
from jaxsleep._runtime.math import Vec, select

T = TypeVar("T")


class BestCandidate(NamedTuple):
    """Holds the lowest score that a query found on a shape, and the triangle that has it."""

    score: Array  # a time or a gap; infinite if there is none within the bound
    triangle: Array
    details: Any


def nearest_convex(
    geometry: GeometryContext,
    solid: Solid,
    live: Array,
    probe: Callable[[], Probe],
    bound: Array,
    query: T,
    evaluate: Callable[[Solid, T, Array, Array], tuple[Array, Any]],
) -> BestCandidate:
    """Returns the lowest score over a convex shape, or over the triangles of a mesh by traversing its BVH.

    `evaluate(convex, query, live, bound)` scores one convex shape or triangle in each lane, and adds any details.
    """
    if not has_meshes(geometry.kinds):
        score, details = evaluate(solid, query, live, bound)
        return BestCandidate(jnp.where(live & (score < bound), score, jnp.inf), jnp.zeros_like(solid.asset), details)

    def score_leaf(lane: Array, triangle: Array, bounds: Array) -> BestCandidate:
        convex, own, limit = rows_of((solid, query, bounds), lane)
        score, details = evaluate(geometry.triangle(convex, triangle), own, used(lane), limit)
        return BestCandidate(score, triangle, details)

    def visit(items: Items, kept: BestCandidate) -> BestCandidate:
        return keep_lowest(items, score_leaf(items.lane, items.leaf, kept.score), kept)

    score_leaf = jax.jit(score_leaf)  # traced once for both uses
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(score_leaf, solid.asset, solid.asset, bound))
    tables = geometry.assets.meshes(bound.dtype)
    roots = jnp.where(live, jnp.where(is_mesh(solid.kind), take(jnp.asarray(tables.roots), solid.asset), WHOLE), -1)
    found = traverse_bvh(tables.bvh, roots, probe(), lambda kept: kept.score, visit, blank._replace(score=bound))
    return found._replace(score=select(found.score < bound, found.score, jnp.inf))


def first_entry(
    geometry: GeometryContext, solid: Solid, ray: Ray, live: Array, bound: Array, inside: float
) -> BestCandidate:
    """Casts a ray against any shape. The details are the normal. A ray from inside a convex shape scores `inside`."""

    def evaluate(convex: Solid, ray: Ray, live: Array, _: Array) -> tuple[Array, Vec]:
        time, normal = ray_entry_lanes(geometry, convex, ray, live)
        return jnp.where(time < 0, inside, time), normal

    return nearest_convex(
        geometry, solid, live, lambda: SweptAABB.of(ray.origin, 0 * ray.origin, ray.direction), bound, ray, evaluate
    )
