"""Manifolds against distances found by an optimiser."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.spatial.transform import Rotation

from jaxsleep._geometry.bvh import SweptAABB
from jaxsleep._geometry.bvh_culling import CullingProbe
from jaxsleep._geometry.kinds import SHAPE_TYPES
from jaxsleep._geometry.manifolds.box_sat import box_box
from jaxsleep._geometry.manifolds.sphere_capsule import box_capsule, box_sphere, round_round
from jaxsleep._geometry.manifolds.types import Placement
from jaxsleep._geometry.support import ShapePair, Solid
from jaxsleep._runtime.codegen.program import ScalarProgram
from jaxsleep._runtime.math import Vec
from support.reference_geometry import distance
from support.shape_scenes import CONVEX, extent

pytestmark = pytest.mark.xdist_group("geometry")


@functools.cache
def compiled(pairing):
    def deepest(numbers):
        first, second, x, y, z, center = (Vec(numbers[i : i + 3]) for i in range(0, 18, 3))
        patch = pairing(Placement(first, second, Vec([x, y, z]), center, numbers[18]))
        return [jax.numpy.asarray(leaf, "float32") for leaf in jax.tree.leaves(patch)]

    program = ScalarProgram.trace(deepest, ["float32"] * 19)

    def run(*parts):
        given = dict(enumerate(np.concatenate(parts, dtype="float32"))) | program.constants
        return np.array(program.execute(given.get), float)

    return run


def manifold(pairing, first, second, rotation, center):
    """The normal out of the first shape, and the gap at each valid point."""
    numbers = compiled(pairing)(first, second, rotation.ravel(), center, [1e-3])
    normal, offset, (radius, flipped, _) = numbers[:3], numbers[3], numbers[-3:]
    points, valid = np.split(numbers[4:-3], [3 * (len(numbers) - 7) // 4])
    points = points.reshape(-1, 3)[valid > 0]
    moved = (points - center) @ rotation if flipped else points @ rotation.T + center
    return -rotation @ normal if flipped else normal, moved @ normal - offset - radius


@pytest.mark.parametrize(
    ("pairing", "kinds"),
    [
        (box_box, ("box", "box")),
        (box_capsule, ("box", "capsule")),
        (box_sphere, ("box", "sphere")),
        (round_round, ("capsule", "capsule")),
        (round_round, ("capsule", "sphere")),
    ],
)
@settings(max_examples=20)
@given(seed=st.integers(0, 2**31))
def test_shapes_that_just_overlap_report_that_depth(pairing, kinds, seed):
    random, depth = np.random.default_rng(seed), 0.003
    sizes = [
        random.uniform(0.1, 0.4, 3) * {"box": 1, "capsule": (1, 1, 0), "sphere": (1, 0, 0)}[kind] for kind in kinds
    ]
    rotation, center = Rotation.random(rng=random).as_matrix(), Rotation.random(rng=random).apply((0, 0, 1.7))
    gap, direction = distance(kinds, sizes, rotation, center)
    center = center - direction * gap
    # Just touching. Press them together along the manifold's own normal, which at a corner is one of many.
    normal, _ = manifold(pairing, *sizes, rotation, center - direction * depth)
    assert distance(kinds, sizes, rotation, center + normal * 0.01)[0] > 0.009
    _, gaps = manifold(pairing, *sizes, rotation, center - direction * depth)
    assert gaps.min() == approx(-depth * (normal @ direction), abs=1.5e-3)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("box", (0.1, 0.15, 0.07)),
        ("sphere", (0.1, 0, 0)),
        ("capsule", (0.06, 0.12, 0)),
        ("cylinder", (0.1, 0.1, 0.15)),
        ("cone", (0.12, 0.12, 0.1)),
        ("ellipsoid", (0.15, 0.12, 0.06)),
    ],
)
@settings(max_examples=4)
@given(seed=st.integers(0, 2**31))
def test_outline_keeps_each_box_that_the_shape_could_reach_and_drops_distant_ones(name, size, seed):
    random, margin = np.random.default_rng(seed), 0.01
    rotation, center, motion = (
        Rotation.random(rng=random).as_matrix(),
        random.normal(size=3),
        random.normal(size=3) / 20,
    )
    ways, aside = (Rotation.random(500, rng=random).apply((0, 0, 1)) for _ in range(2))
    # The slope of the extent is the furthest point.
    surface = np.stack([extent(CONVEX[name], ways + d) - extent(CONVEX[name], ways - d) for d in 1e-6 * np.eye(3)], 1)
    if name in ("sphere", "capsule"):  # their extents are written for unit vectors
        surface += 2e-6 * size[0] * ways
    surface = surface / 2e-6 @ rotation.T + center

    def lanes(x):
        return Vec(map(lanes, x)) if np.ndim(x) else jax.numpy.full(500, x, "float32")

    solid = Solid(
        jax.numpy.full(500, next(x.number for x in SHAPE_TYPES if x.name.lower() == name.lower())), lanes(size), None
    )
    everything = SweptAABB.of(lanes(center), lanes((9, 9, 9)), lanes(motion))
    outline = CullingProbe(
        everything, ShapePair(None, solid, lanes(rotation), lanes(center), None), lanes(motion), lanes(margin)
    )

    def kept(points):
        corners = np.c_[points, -points] - random.uniform(0, 0.02, (500, 6))
        return np.isfinite(outline.score(Vec(jax.numpy.asarray(corners.T, "float32"))))

    assert kept(surface + 0.99 * margin * aside).all() and kept(surface + random.random((500, 1)) * motion).all()
    assert not kept(center + (0.3 + np.linalg.norm(motion)) * ways).any()
