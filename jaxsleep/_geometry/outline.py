"""A probe for tree searches that follows a shape more closely than an upright box does."""

from typing import NamedTuple

import numpy as np

from jaxsleep._geometry.hierarchy import Beam
from jaxsleep._geometry.kinds import Geometry, is_round, reach
from jaxsleep._geometry.support import Duo, Solid
from jaxsleep._math import Scalar, Vec, clip, dot, maximum, minimum, norm, ratio, select, unit, vec


def _has_rim(shape: Solid) -> Scalar:
    return (shape.kind == Geometry.CYLINDER) | (shape.kind == Geometry.CONE)


def _nearest_within(shape: Solid, point: Vec) -> Vec:
    """The nearest point of the shape's core, or of a cylinder or a box around it."""
    size = select(is_round(shape.kind), vec(0 * point[0], 0 * point[0], shape.size[1]), shape.size)
    boxed = Vec(clip(x, -limit, limit) for x, limit in zip(point, size, strict=True))
    around = point[:2] * minimum(ratio(size[0], norm(point[:2])), 1.0)
    return select(_has_rim(shape), vec(*around, boxed[2]), boxed)


def _extent(shape: Solid, way: Vec) -> Scalar:
    radial, axial = shape.size[0] * norm(way[:2]), shape.size[2] * way[2]
    rimmed = select(shape.kind == Geometry.CONE, maximum(axial, radial - axial), radial + abs(axial))
    return select(_has_rim(shape), rimmed, reach(shape.kind, shape.size, way))


class Outline(NamedTuple):
    """A beam that passes over the boxes which a plane parts from the duo's second shape. On a fine mesh, half are."""

    beam: Beam
    duo: Duo
    motion: Vec  # m; a box that the shape might meet on this way is kept
    margin: Scalar  # m; so is one this near

    def score(self, box: Vec) -> Scalar:
        duo, half = self.duo, (box[:3] + box[3:]) * -0.5
        point = duo.rotation.T @ (box[:3] + half - duo.center)
        way = unit(point - _nearest_within(duo.second, point))
        turned = duo.rotation @ way
        gap = dot(way, point) - _extent(duo.second, way) - dot(abs(turned), half)
        return select(gap > maximum(self.margin, dot(turned, self.motion)), np.inf, self.beam.score(box))
