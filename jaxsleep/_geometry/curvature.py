"""Differentiates a contact that GJK has found: how its normal turns and its points move with the poses and sizes.

Near a contact, each shape is modelled by its support point and its radii of curvature. A straight edge has a very large
radius. One Newton step of length zero on that model gives the implicit derivative of the normal, and changes no value.
"""

from typing import Any, NamedTuple

import jax
from jax import lax

from jaxsleep._geometry.kinds import FACET, Kinds, by_kind, cases_of, has_asset, is_plane
from jaxsleep._geometry.support import ShapePair, Solid
from jaxsleep._runtime.math import Scalar, Vec, basis, dot, ratio, reciprocal, select, symmetric, unit, vec


def change(tree: Any) -> Any:
    """Returns zeros that have the derivative of the argument."""
    return jax.tree.map(lambda x: x - lax.stop_gradient(x), tree)


def support_shift(kinds: Kinds, solid: Solid, point: Vec, direction: Vec, turn: Vec) -> Vec:
    """Returns how far the core's support `point` moves over its curved surface when `direction` changes by `turn`."""
    return by_kind(kinds, solid.kind, 0 * turn, cases_of("curvature", solid.size, point, direction, turn))


class CurvedSide(NamedTuple):
    """Models one shape of a pair by its curvature at the contact.

    Points and normals are along the axes of the first shape, and points are measured from the centre of the second.
    """

    kinds: Kinds
    shapes: ShapePair
    number: int
    normal: Vec  # as it was found
    kinks: Vec

    def _local(self, shapes: ShapePair, point: Vec) -> tuple[Solid, Vec, Vec]:
        solid, direction = (shapes.second if self.number else shapes.first), shapes.outwards(self.normal)[self.number]
        point = shapes.rotation.T @ point if self.number else point + shapes.center
        return solid, point - direction * solid.radius, direction

    def _slide(self, point: Vec, turn: Vec, straight: Any) -> Vec:
        along_edges = select(straight, symmetric(self.kinks) @ turn, 0.0)
        return support_shift(self.kinds, *self._local(lax.stop_gradient(self.shapes), point), turn) + along_edges

    def curvature_times(self, point: Vec, turn: Vec) -> Vec:
        """Multiplies a vector by the matrix of the core's radii of curvature."""
        rotation = lax.stop_gradient(self.shapes.rotation)
        return rotation @ self._slide(point, rotation.T @ turn, True) if self.number else self._slide(point, turn, True)

    def shift(self, point: Vec, normal: Vec, straight: Any) -> Vec:
        """Returns the `change` of a support point on the surface. It slides along edges only if `straight`."""
        shapes, (fixed, core, _) = self.shapes, self._local(lax.stop_gradient(self.shapes), point)
        solid, direction = (shapes.second if self.number else shapes.first), shapes.outwards(normal)[self.number]
        size = select(solid.radius > 0, vec(*fixed.size[:2], solid.size[1]), solid.size)
        rigid = is_plane(solid.kind) | has_asset(solid.kind) | (solid.kind == FACET)
        scale = Vec(select(rigid, 1.0, 1 + ratio(change(x), lax.stop_gradient(x))) for x in size)
        moved = (core + self._slide(point, change(scale * direction), straight)) * scale + direction * solid.radius
        return change(shapes.rotation @ moved if self.number else moved - shapes.center)


def turning_normal(
    first: CurvedSide, second: CurvedSide, point: Vec, gap: Scalar, locked: Scalar, flipped: Scalar
) -> Vec:
    """Returns the normal with its implicit derivative. `point` is on the second shape, and `gap` from the first."""
    shapes, normal, own = first.shapes, first.normal, point - first.normal * gap
    _, u, v = basis(normal)
    apart = gap + lax.stop_gradient(shapes.first.radius + shapes.second.radius)
    bent = [first.curvature_times(own, t) + second.curvature_times(point, t) + t * apart for t in (u, v)]
    uu, uv, vv = dot(u, bent[0]), dot(u, bent[1]), dot(v, bent[1])
    residual = second.shift(point, normal, True) - first.shift(own, normal, True)
    x, y = dot(residual, u), dot(residual, v)
    inverse = reciprocal(uu * vv - uv * uv, lax.stop_gradient(shapes.tolerance) ** 2 * 1e-2)
    free = (u * (vv * x - uv * y) + v * (uu * y - uv * x)) * inverse
    with_second = change(shapes.rotation @ (lax.stop_gradient(shapes.rotation).T @ normal))
    with_first = select(is_plane(shapes.first.kind), change(shapes.first.size), 0.0)
    return normal + change(unit(normal + select(locked, select(flipped, with_second, with_first), free)))
