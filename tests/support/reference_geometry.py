"""Distances and times of impact in float64, found by convex optimisation instead of the library's algorithms."""

import numpy as np
from scipy.optimize import lsq_linear


def core(kind, size):
    """Returns the half extents of a box, capsule or sphere without its rounding, and the radius of that rounding."""
    return (size, 0) if kind == "box" else (np.array([1e-9, 1e-9, size[1] + 1e-9]), size[0])


def distance(kinds, sizes, rotation, center):
    """Returns the gap and the direction between two shapes whose cores are apart, by bounded least squares."""
    (a, radius_a), (b, radius_b) = map(core, kinds, sizes)
    limits = np.r_[a, b]
    closest = lsq_linear(np.hstack([np.eye(3), -rotation]), center, (-limits, limits), method="bvls", tol=1e-14)
    return np.linalg.norm(closest.fun) - radius_a - radius_b, -closest.fun / np.linalg.norm(closest.fun)


def _maximise(function, shape):
    """Returns the maxima of an array of concave functions on [-100, 100], and their places, by shrinking a grid.

    The function takes the points of the grid on a new first axis.
    """
    best, grid = np.zeros(shape), np.linspace(-100, 100, 9).reshape(-1, *[1] * len(shape))
    for _ in range(30):
        values = function(points := best + grid)
        best, grid = np.take_along_axis(points, values.argmax(0)[None], 0)[0], grid / 4
    return values.max(0), best


def drop(gap, count):
    """Returns how far each of `count` convex shapes falls along z until it meets another, and the normal there.

    `gap` gives their separations along (..., count, 3) unit vectors. The one along n closes after a fall of
    gap(n) / n_z, and they meet when the last has closed. That fall is a concave function of the slopes of n.
    """

    def normal(u, v):
        upward = np.stack(np.broadcast_arrays(u, v, 1.0), -1)
        return upward / np.linalg.norm(upward, axis=-1, keepdims=True)

    def over_v(u):
        return _maximise(lambda v: gap(n := normal(u, v)) / n[..., 2], u.shape)

    fall, u = _maximise(lambda u: over_v(u)[0], (count,))
    return fall, normal(u, over_v(u)[1])
