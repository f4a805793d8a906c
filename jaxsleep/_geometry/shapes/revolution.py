"""Computes the support faces and the curvature that solids of revolution about z share."""

from jaxsleep._base.constants import UPRIGHT
from jaxsleep._geometry.shapes.shape_type import Face, FaceCorner
from jaxsleep._runtime.math import (
    Vec,
    dot,
    norm,
    ratio,
    select,
    sign,
    unit,
    vec,
)


def azimuth(direction: Vec) -> Vec:
    """Returns the unit projection of a direction onto the xy plane, or the x axis if the direction is along z."""
    one = 1 + 0 * direction[0]
    return select(norm(direction[:2]) > 1e-3, unit(direction[:2]), vec(one, 0 * one))


def side(direction: Vec) -> Face:
    """Returns the line along the side of a cylinder that faces a direction."""
    zero = 0 * direction[0]
    return Face(vec(*azimuth(direction), zero), ~(zero == 0))


def cap(direction: Vec) -> Face:
    """Returns the flat end that faces a direction."""
    zero = 0 * direction[0]
    return Face(vec(zero, zero, sign(direction[2])), zero == 0)


def cap_corner(size: Vec, face: Face, corner: FaceCorner) -> Vec:
    """Returns a corner of the octagon inscribed in a cap, which has one corner at the deepest point of the rim."""
    (x, y), (cosine, sine) = corner.azimuth, corner.circle
    return vec(x * cosine - y * sine, y * cosine + x * sine, face.normal[2]) * size


def rim_curvature(_: Vec, point: Vec, direction: Vec, turn: Vec) -> Vec:
    """Returns how far a support point moves along its rim: the rim's radius over the sine of the tilt, per radian."""
    around = unit(vec(-direction[1], direction[0], 0 * direction[2]))
    return around * (dot(around, turn) * ratio(norm(point[:2]), norm(direction[:2]), UPRIGHT))
