"""What the manifold functions take and return, and the helpers that they share."""

from typing import Any, NamedTuple

from jaxsleep._runtime.math import Scalar, Vec, dot, maximum, minimum, ratio, reciprocal, select

PROBE_DEPTH = 3.0  # tolerances added to the gap of a probe, so that the shapes clearly overlap when it closes


class Placement(NamedTuple):
    """Two shapes, with the second given in the frame of the first."""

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
    """A manifold in the frames of its shapes: a plane in the reference one, and up to four points in the other."""

    normal: Vec
    offset: Scalar
    points: list[Vec]
    valid: list[Any]
    radius: Scalar = 0.0  # or a `Vec` with one for each point
    flipped: Any = False  # the second shape is the reference
    # The shapes have no point of contact along this normal. Its one point only tells when it is worth looking again.
    probe: Any = False


def clip_line(start: Vec, direction: Vec, low: Vec, high: Vec, first: Scalar, last: Scalar) -> tuple[Scalar, Scalar]:
    """The part of `start + t * direction`, for t in [first, last], that is inside a box. Empty if first > last."""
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
    """The closest points `s * a` and `offset + t * b` of two segments with unit directions, as (s, t)."""

    def within(x: Scalar, reach: Scalar) -> Scalar:
        return minimum(maximum(x, -reach), reach)

    cosine, along_a, along_b = dot(a, b), dot(a, offset), dot(b, offset)
    s = within(ratio(along_a - cosine * along_b, 1 - cosine * cosine, 1e-6), a_reach)
    t = within(s * cosine - along_b, b_reach)
    return within(along_a + t * cosine, a_reach), t
