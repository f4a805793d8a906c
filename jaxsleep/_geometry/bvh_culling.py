"""Culls the nodes of a BVH with a separating axis, which bounds a shape more tightly than its AABB does."""

from typing import NamedTuple

import numpy as np

from jaxsleep._geometry.bvh import SweptAABB
from jaxsleep._geometry.kinds import ALL_KINDS, by_kind, cases_of, has_rim, is_round, reach
from jaxsleep._geometry.support import ShapePair, Solid
from jaxsleep._runtime.math import Scalar, Vec, clip, dot, maximum, minimum, norm, ratio, select, unit, vec


def _closest_on_bound(shape: Solid, point: Vec) -> Vec:
    """Returns the closest point on the shape's core, or on its bounding cylinder or box."""
    size = select(is_round(shape.kind), vec(0 * point[0], 0 * point[0], shape.size[1]), shape.size)
    boxed = Vec(clip(x, -limit, limit) for x, limit in zip(point, size, strict=True))
    around = point[:2] * minimum(ratio(size[0], norm(point[:2])), 1.0)
    return select(has_rim(shape.kind), vec(*around, boxed[2]), boxed)


def _extent(shape: Solid, axis: Vec) -> Scalar:
    return by_kind(ALL_KINDS, shape.kind, reach(shape.kind, shape.size, axis), cases_of("extent", shape.size, axis))


class CullingProbe(NamedTuple):
    """Scores as a `SweptAABB` does, but skips each AABB that a plane separates from the pair's second shape.

    On a fine mesh, that culls half of them.
    """

    beam: SweptAABB
    shapes: ShapePair
    motion: Vec  # m; an AABB that the shape might meet during this motion is kept
    margin: Scalar  # m; so is one this near

    def score(self, box: Vec) -> Scalar:
        shapes, half = self.shapes, (box[:3] + box[3:]) * -0.5
        point = shapes.rotation.T @ (box[:3] + half - shapes.center)
        axis = unit(point - _closest_on_bound(shapes.second, point))
        mesh_axis = shapes.rotation @ axis
        gap = dot(axis, point) - _extent(shapes.second, axis) - dot(abs(mesh_axis), half)
        return select(gap > maximum(self.margin, dot(mesh_axis, self.motion)), np.inf, self.beam.score(box))
