"""The first hit on a shape, or the least gap to it, whether it is convex or a mesh of many triangles."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxsleep._geometry.assets import WHOLE
from jaxsleep._geometry.bvh import Beam, Items, Probe, keep_lowest, rows_of, traverse_bvh
from jaxsleep._geometry.kinds import has_meshes, is_mesh
from jaxsleep._geometry.ray_cast import shoot
from jaxsleep._geometry.ray_intervals import Ray
from jaxsleep._geometry.support import GeometryContext, Solid
from jaxsleep._runtime.access import take, used
from jaxsleep._runtime.math import Vec, select

T = TypeVar("T")


class Nearest(NamedTuple):
    score: Array  # a time or a gap; infinite if there is none within the bound
    triangle: Array
    details: Any


def nearest_piece(
    geometry: GeometryContext,
    solid: Solid,
    live: Array,
    probe: Callable[[], Probe],
    bound: Array,
    question: T,
    ask: Callable[[Solid, T, Array, Array], tuple[Array, Any]],
) -> Nearest:
    """`ask(piece, question, live, bound)` scores one convex piece for each lane. Returns the lowest score."""
    if not has_meshes(geometry.kinds):
        score, details = ask(solid, question, live, bound)
        return Nearest(jnp.where(live & (score < bound), score, jnp.inf), jnp.zeros_like(solid.asset), details)

    def answer(lane: Array, triangle: Array, bounds: Array) -> Nearest:
        piece, own, limit = rows_of((solid, question, bounds), lane)
        score, details = ask(geometry.triangle(piece, triangle), own, used(lane), limit)
        return Nearest(score, triangle, details)

    def visit(items: Items, kept: Nearest) -> Nearest:
        return keep_lowest(items, answer(items.lane, items.leaf, kept.score), kept)

    answer = jax.jit(answer)  # traced once for both uses
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(answer, solid.asset, solid.asset, bound))
    tables = geometry.assets.meshes(bound.dtype)
    roots = jnp.where(live, jnp.where(is_mesh(solid.kind), take(jnp.asarray(tables.roots), solid.asset), WHOLE), -1)
    found = traverse_bvh(tables.bvh, roots, probe(), lambda kept: kept.score, visit, blank._replace(score=bound))
    return found._replace(score=select(found.score < bound, found.score, jnp.inf))


def first_entry(geometry: GeometryContext, solid: Solid, ray: Ray, live: Array, bound: Array, inside: float) -> Nearest:
    """Its details are the normal. A ray that starts inside a convex shape scores `inside`."""

    def ask(piece: Solid, ray: Ray, live: Array, _: Array) -> tuple[Array, Vec]:
        time, normal = shoot(geometry, piece, ray, live)
        return jnp.where(time < 0, inside, time), normal

    return nearest_piece(
        geometry, solid, live, lambda: Beam.of(ray.origin, 0 * ray.origin, ray.direction), bound, ray, ask
    )
