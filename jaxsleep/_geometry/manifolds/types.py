"""Defines the arguments and results of the manifold functions, and the helpers that they share."""

from typing import Any, NamedTuple

from jaxsleep._runtime.math import Scalar, Vec, dot, maximum, minimum, ratio, reciprocal, select

PROBE_DEPTH = 3.0  # tolerances added to the gap of a probe, so that the shapes clearly overlap when it closes


class Placement(NamedTuple):
    """Holds the sizes of two shapes, and the pose of the second in the frame of the first."""

    first: Vec  # sizes
    second: Vec
    rotation: Vec  # (3, 3)
    center: Vec  # m
    tolerance: Scalar  # m; lengths that differ by less are a tie

    def to_first(self, point: Vec) -> Vec:
        return self.center + self.rotation @ point

    def reversed(self) -> "Placement":
        return Placement(self.second, self.first, self.rotation.T, -(self.rotation.T @ self.center), self.tolerance)


class LocalManifold(NamedTuple):
    """Holds a manifold in its shapes' frames: a plane in the reference one, and up to four points in the incident."""

    normal: Vec
    offset: Scalar
    points: list[Vec]
    valid: list[Any]
    radius: Scalar = 0.0  # or a `Vec` with one for each point
    flipped: Any = False  # the second shape is the reference
    # A probe has no point of contact along this normal. Its one point only tells when to compute the manifold again.
    probe: Any = False


def clip_line(start: Vec, direction: Vec, low: Vec, high: Vec, first: Scalar, last: Scalar) -> tuple[Scalar, Scalar]:
    """Clips `start + t * direction`, for t in [first, last], to an AABB by the Liang–Barsky method.

    Returns the new range of t, which is empty if first > last.
    """
    for origin, slope, below, above in zip(start, direction, low, high, strict=True):
        inverse = reciprocal(slope, 1e-6 * (above - below))
        a, b = (below - origin) * inverse, (above - origin) * inverse
        parallel, inside = inverse == 0, (origin >= below) & (origin <= above)
        first, last = (
            select(parallel, first, maximum(first, minimum(a, b))),
            select(parallel, select(inside, last, first - 1), minimum(last, maximum(a, b))),
        )
    return first, last


def closest_on_segments(offset: Vec, a: Vec, a_reach: Scalar, b: Vec, b_reach: Scalar) -> tuple[Scalar, Scalar]:
    """Returns (s, t) for the closest points `s * a` and `offset + t * b` of two segments with unit directions."""

    def clamp(x: Scalar, reach: Scalar) -> Scalar:
        return minimum(maximum(x, -reach), reach)

    cosine, along_a, along_b = dot(a, b), dot(a, offset), dot(b, offset)
    s = clamp(ratio(along_a - cosine * along_b, 1 - cosine * cosine, 1e-6), a_reach)
    t = clamp(s * cosine - along_b, b_reach)
    return clamp(along_a + t * cosine, a_reach), t
