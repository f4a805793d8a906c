"""Checks that the functions of each analytic `ShapeType` agree, so that a shape is tested by being registered."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from jaxsleep._geometry.kinds import SHAPE_TYPES
from jaxsleep._geometry.ray_intervals import Ray
from jaxsleep._geometry.shapes.shape_type import FaceCorner
from jaxsleep._runtime.math import columns, stacked

pytestmark = pytest.mark.xdist_group("geometry")

LANES = 2**16  # in every call, so that all share their compilations
SOLIDS = [shape for shape in SHAPE_TYPES if not shape.has_asset and not shape.unbounded]


def for_each(shapes):
    """Runs a test for each of these shapes, with a few seeds."""
    each = pytest.mark.parametrize("shape", shapes, ids=lambda shape: shape.name)
    return lambda test: each(settings(max_examples=3)(given(seed=st.integers(0, 2**31))(test)))


def lanes(x):
    return columns(np.broadcast_to(x, (LANES, np.shape(x)[-1])).astype("float32"))


def array(vector):
    return np.asarray(stacked(vector, np), float)


def normalised(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def inner(a, b):
    return (a * b).sum(-1)


def sample(shape, seed):
    """Returns a generator, the sizes of a shape with random arguments, and random unit directions."""
    random = np.random.default_rng(seed)
    size = shape.size(np, *(random.uniform(0.1, 0.4, (1, *rule.shape)) for rule in shape.arguments.values()))[0]
    return random, size, normalised(random.normal(size=(LANES, 3)))


def support(shape, size, directions):
    """Returns the furthest points of the whole shape, which for a rounded one lie a radius beyond its core."""
    core = array(shape.support(lanes(size), lanes(directions))) if shape.support else 0
    return core + shape.rounded * size[0] * directions


def stretch(shape, size, origins, directions):
    enter, leave, normal = shape.ray(lanes(size), Ray(lanes(origins), lanes(directions)))
    return np.asarray(enter, float), np.asarray(leave, float), array(normal)


def centroid(shape, size):
    return np.array([0, 0, shape.centroid_height(*size) if shape.centroid_height else 0])


def half_box(shape, size):
    return size[0] + np.array([0, 0, size[1]]) if shape.rounded else size


@for_each(SOLIDS)
def test_ray_through_a_support_point_towards_the_centroid_enters_there(shape, seed):
    _, size, directions = sample(shape, seed)
    points = support(shape, size, directions)
    inward = normalised(centroid(shape, size) - points)
    enter, leave, _ = stretch(shape, size, points - inward, inward)
    assert abs(enter - 1).max() < 1e-4 and (leave > enter).all()
    assert (abs(points) < half_box(shape, size) + 1e-6).all()


@for_each(SOLIDS)
def test_plane_where_a_ray_enters_supports_the_shape(shape, seed):
    _, size, directions = sample(shape, seed)
    origins = centroid(shape, size) + directions
    enter, _, normals = stretch(shape, size, origins, -directions)
    points, normals = origins - directions * enter[:, None], normalised(normals)
    # Where two surfaces join smoothly, rounding may choose the normal of either, which is off by up to a milliradian.
    assert abs(inner(support(shape, size, normals) - points, normals)).max() < 1e-3


@for_each(SOLIDS)
def test_mass_agrees_with_a_monte_carlo_integral_over_chords(shape, seed):
    """Lines along z cross the box around the shape. Each stands for a column, with a random point of its chord."""
    random, size, _ = sample(shape, seed)
    half = half_box(shape, size)
    points = random.uniform(-1, 1, (LANES, 3)) * half * (1, 1, 0)
    enter, leave, _ = stretch(shape, size, points, np.array([0, 0, 1]))
    chords = np.maximum(leave - enter, 0)
    points[:, 2] = np.where(chords > 0, enter, 0) + random.random(LANES) * chords
    arms = points - centroid(shape, size)
    spread = np.einsum("n,ni,nj->ij", chords / chords.sum(), arms, arms)
    inertia = np.trace(spread) * np.eye(3) - spread

    # Each bound is about five standard errors.
    volume, *moments = shape.mass(*size)
    assert volume == approx(chords.mean() * 4 * half[0] * half[1], rel=0.025)
    assert np.average(arms, 0, chords) / half == approx(0, abs=0.015)
    assert moments == approx(np.diag(inertia), rel=0.025)
    assert inertia[np.triu_indices(3, 1)] == approx(0, abs=0.015 * max(moments))


@for_each([shape for shape in SOLIDS if shape.extent])
def test_extent_is_the_height_of_the_support_point(shape, seed):
    _, size, directions = sample(shape, seed)
    extents = np.asarray(shape.extent(lanes(size), lanes(directions)))
    assert abs(extents - inner(support(shape, size, directions), directions)).max() < 1e-5


@for_each([shape for shape in SOLIDS if shape.face])
def test_outline_of_a_face_lies_in_the_supporting_plane_of_its_normal_and_holds_the_support_point(shape, seed):
    _, size, directions = sample(shape, seed)
    directions[abs(directions[:, 2]) > 0.999] = 1, 0, 0  # along z there is no azimuth
    face = shape.face(lanes(size), lanes(directions))
    normals, azimuth = array(face.normal), lanes(normalised(directions[:, :2]))
    squares, angles = [(1, 1), (-1, 1), (-1, -1)] + [(1, -1)] * 5, np.arange(8) * np.pi / 4
    asked = [
        FaceCorner(lanes([np.cos(angle), np.sin(angle)]), lanes(square), azimuth, lanes([0, 0, 0]))
        for angle, square in zip(angles, squares, strict=True)
    ]
    corners = np.array([array(shape.face_corner(lanes(size), face, corner)) for corner in asked])
    tops, tips = (array(shape.support(lanes(size), lanes(x))) for x in (normals, directions))
    assert abs(inner(corners - tops, normals)).max() < 1e-5
    assert abs(inner(corners - tips, directions).max(0)).max() < 1e-5


@for_each([shape for shape in SOLIDS if shape.curvature])
def test_curvature_is_the_derivative_of_the_support_point(shape, seed):
    random, size, directions = sample(shape, seed)
    turns, step = normalised(np.cross(directions, random.normal(size=(LANES, 3)))), 1e-3
    above, points, below = (support(shape, size, directions + turns * x) for x in (step, 0, -step))
    found = array(shape.curvature(*map(lanes, (size, points, directions, turns))))
    # The support point jumps across a flat face or a straight side, and races around a rim that is nearly level.
    smooth = (np.linalg.norm(above - below, axis=1) < 5 * step) & (abs(directions[:, 2]) < 0.99)
    assert smooth.mean() > 0.9 and abs(found - (above - below) / (2 * step))[smooth].max() < 0.01
