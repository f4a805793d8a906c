"""A probe for tree searches that follows a shape more closely than an upright box does."""

from typing import NamedTuple

import numpy as np

from jaxsleep._geometry.bvh import Beam
from jaxsleep._geometry.kinds import ALL_KINDS, by_kind, cases_of, has_rim, is_round, reach
from jaxsleep._geometry.support import ShapePair, Solid
from jaxsleep._runtime.math import Scalar, Vec, clip, dot, maximum, minimum, norm, ratio, select, unit, vec


def _nearest_within(shape: Solid, point: Vec) -> Vec:
    """The nearest point of the shape's core, or of a cylinder or a box around it."""
    size = select(is_round(shape.kind), vec(0 * point[0], 0 * point[0], shape.size[1]), shape.size)
    boxed = Vec(clip(x, -limit, limit) for x, limit in zip(point, size, strict=True))
    around = point[:2] * minimum(ratio(size[0], norm(point[:2])), 1.0)
    return select(has_rim(shape.kind), vec(*around, boxed[2]), boxed)


def _extent(shape: Solid, way: Vec) -> Scalar:
    return by_kind(ALL_KINDS, shape.kind, reach(shape.kind, shape.size, way), cases_of("extent", shape.size, way))


class CullingProbe(NamedTuple):
    """A beam that passes over the boxes which a plane parts from the shapes's second shape. On a fine mesh, half are."""

    beam: Beam
    shapes: ShapePair
    motion: Vec  # m; a box that the shape might meet on this way is kept
    margin: Scalar  # m; so is one this near

    def score(self, box: Vec) -> Scalar:
        shapes, half = self.shapes, (box[:3] + box[3:]) * -0.5
        point = shapes.rotation.T @ (box[:3] + half - shapes.center)
        way = unit(point - _nearest_within(shapes.second, point))
        turned = shapes.rotation @ way
        gap = dot(way, point) - _extent(shapes.second, way) - dot(abs(turned), half)
        return select(gap > maximum(self.margin, dot(turned, self.motion)), np.inf, self.beam.score(box))
