"""Evaluates the support function of any convex shape, and of a mesh's triangle.

Spheres and capsules are a *core* with a radius around it. For all other shapes the core is the shape itself.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxsleep._geometry.assets import Assets
from jaxsleep._geometry.convex_hull import BLOCK
from jaxsleep._geometry.kinds import FACET, TRIANGLE, Kinds, by_kind, cases_of, has_meshes, is_plane, is_round, reach
from jaxsleep._geometry.shapes.polytopes import HULL
from jaxsleep._runtime.access import take
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.lists import count_up
from jaxsleep._runtime.math import (
    Scalar,
    Vec,
    best,
    clip,
    cross,
    dot,
    minimum,
    most,
    select,
    sign,
    total,
    unit,
    unstacked,
    vec,
)

T = TypeVar("T")


class Solid(NamedTuple):
    """Describes one convex shape in its own frame. A mesh takes part as one of its triangles."""

    kind: Scalar
    size: Vec
    asset: Scalar
    corners: Vec | None = None  # (6, 3), of a mesh's triangle, and its neighbours' far vertices across each edge
    skin: Scalar = None  # m, around a facet in a query

    @property
    def radius(self) -> Scalar:
        return select(is_round(self.kind), self.size[0], 0.0 if self.skin is None else self.skin)


class ShapePair(NamedTuple):
    """Holds two shapes, with the second posed in the frame of the first. Only the first may be a plane or triangle."""

    first: Solid
    second: Solid
    rotation: Vec  # (3, 3)
    center: Vec  # m
    tolerance: Scalar  # m; lengths that differ by less are a tie

    def outwards(self, normal: Vec) -> tuple[Vec, Vec]:
        """Converts a normal from the first shape to the second into the outward direction of each, in its own frame."""
        return normal, -(self.rotation.T @ normal)


def aabb_half_extents(solid: Solid, rotation: Vec) -> Vec:
    """Returns the half extents of an AABB around a rotated shape."""
    return Vec(reach(solid.kind, solid.size, row) for row in rotation)


def least_gap(shapes: ShapePair, motion: Vec) -> Scalar:
    """Returns a lower bound on the gap while the second shape moves, by SAT on the oriented bounding boxes of both."""
    one, first, second = 1 + 0 * shapes.tolerance, shapes.first, shapes.second
    own, other = Vec(Vec(one * float(i == k) for k in range(3)) for i in range(3)), shapes.rotation.T

    def beyond(solid: Solid, point: Vec) -> Vec:
        half = select(is_round(solid.kind), own[2] * solid.size[1], solid.size)
        return Vec(x - clip(x, -h, h) for x, h in zip(point, half, strict=True))

    def gap(axis: Vec) -> Scalar:
        normal = select(is_plane(first.kind), first.size, axis * sign(dot(axis, shapes.center)))
        extents = (
            reach(solid.kind, solid.size, x) for solid, x in zip(shapes[:2], shapes.outwards(normal), strict=True)
        )
        return dot(normal, shapes.center) + minimum(dot(normal, motion), 0.0) - total(extents)

    corners = beyond(first, shapes.center), shapes.rotation @ beyond(second, other @ shapes.center)
    return most(map(gap, (*own, *other, *map(unit, (*corners, *(cross(a, b) for a in own for b in other))))))


def support_point(kinds: Kinds, solid: Solid, direction: Vec, hull_point: Vec | None) -> Vec:
    """Returns the support point of the core in a direction. That of a hull is passed in, as `hull_point`."""
    size, corners = solid.size, solid.corners or Vec(())
    zero = 0 * size[0]
    cases = {
        **cases_of("support", size, direction),
        HULL.number: lambda: hull_point,
        (*TRIANGLE, FACET): lambda: best((dot(corner - corners[0], direction), corner) for corner in corners[:3])[1],
    }
    return by_kind(kinds, solid.kind, vec(zero, zero, zero), cases)


def _support_in_block(query: Vec, rows: Vec, start: Scalar, top: tuple[Scalar, Any]) -> tuple[Scalar, Any]:
    return best([top, *((dot(row, query), (start + i, row)) for i, row in enumerate(rows))])


class GeometryContext(NamedTuple):
    """Holds what is static about the shapes of a scene. Its methods work on arrays of lanes."""

    kinds: Kinds
    assets: Assets

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs `function(kinds, *arguments)`, which is written for one lane, in all lanes."""
        return fused(function, *arguments, options=(self.kinds,))

    def fold_hull_blocks(
        self, solid: Solid, live: Array, planes: bool, body: Callable[[Vec, Array, T], T], carry: T
    ) -> T:
        """Runs `carry = body(rows, first row, carry)` on each block of the hulls' vertices or planes."""
        tables = self.assets.hulls(solid.size[0].dtype)
        table = jnp.asarray(tables.planes if planes else tables.vertices)
        first, count = take(jnp.asarray(tables.blocks[:, 2:] if planes else tables.blocks[:, :2]), solid.asset).T

        def visit(k: Array, carry: T) -> T:
            block = first + jnp.minimum(k, count - 1)
            return body(unstacked(take(table, block)), block * BLOCK, carry)

        return count_up(jnp.where(live & (solid.kind == HULL.number), count, 0).max(), visit, carry)

    def hull_support(self, solid: Solid, live: Array, query: Vec) -> tuple[Array, Vec]:
        """Returns the row and the value of the hull's vertex that has the largest dot product with `query`.

        A query of four numbers searches the hull's planes instead.
        """
        start = jnp.full_like(query[0], -jnp.inf), (jnp.zeros_like(solid.asset), query)

        def search(rows: Vec, first: Array, top: Any) -> Any:
            return fused(_support_in_block, query, rows, first, top)

        return self.fold_hull_blocks(solid, live, len(query) == 4, search, start)[1]

    def hull_supports(self, shapes: ShapePair, live: Array, queries: tuple[Vec, ...]) -> Any:
        """Runs `hull_support` on both shapes, and returns their two rows and two values: `None` without hulls."""
        if HULL.number not in self.kinds:
            return (None, None), (None, None)
        solids = Solid(*shapes.first[:3]), Solid(*shapes.second[:3])
        sides_and_queries = zip(solids, (live, live), queries, strict=True)
        found = self.hull_support(*jax.tree.map(lambda a, b: jnp.concatenate([a, b]), *sides_and_queries))
        sides = (jax.tree.map(lambda x, i=i: x.reshape(2, -1)[i], found) for i in range(2))
        return tuple(zip(*sides, strict=True))

    def triangle(self, solid: Solid, triangle: Array) -> Solid:
        """Replaces a mesh by one of its triangles. Other shapes stay what they are."""
        if not has_meshes(self.kinds):
            return solid
        tables = self.assets.meshes(solid.size[0].dtype)
        points = take(jnp.asarray(tables.vertices), take(jnp.asarray(tables.triangles), triangle))
        corners = Vec(Vec(points[..., i, j] for j in range(3)) for i in range(6))
        return solid._replace(
            corners=corners if solid.skin is None else select(solid.kind == FACET, solid.corners, corners)
        )
