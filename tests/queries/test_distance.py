"""`distance` against an optimiser, a convex hull and closed forms."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

import jaxsleep as js
from support.reference_geometry import core, distance
from support.worlds import CUBE, World, awake, one_cube, replaced, run, stack, turn

CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))
SHAPES = {"box": js.Box, "capsule": lambda size: js.Capsule(*size[:2]), "sphere": lambda size: js.Sphere(size[0])}


def signed_distance(kinds, sizes, rotation, center):
    (a, radius_a), (b, radius_b) = map(core, kinds, sizes)
    if "box" in kinds:  # other cores have no inside
        differences = (CORNERS * a)[:, None] - ((CORNERS * b) @ rotation.T + center)[None]
        if (outside := ConvexHull(differences.reshape(-1, 3), qhull_options="QJ").equations[:, 3].max()) < 0:
            return outside - radius_a - radius_b
    return distance(kinds, sizes, rotation, center)[0]


def random_pair(kinds, seed, spread):
    random, world = np.random.default_rng(seed), World(None)
    sizes = [random.uniform(0.1, 0.4, 3) * (1, kind != "sphere", kind == "box") for kind in kinds]
    turns, places = Rotation.random(2, rng=random), random.normal(size=(2, 3)) * spread
    for i, kind in enumerate(kinds):
        world.add(SHAPES[kind](sizes[i]), places[i], orientation=turns[i].as_quat(scalar_first=True))
    relative = (turns[0].inv() * turns[1]).as_matrix(), turns[0].inv().apply(places[1] - places[0])
    return world.build(), signed_distance(kinds, sizes, *relative)


PAIRS = list(itertools.combinations_with_replacement(SHAPES, 2))


@pytest.mark.parametrize("kinds", PAIRS)
@given(seed=st.integers(0, 2**31), spread=st.sampled_from([0.1, 0.3, 10]))
def test_distance_is_exact_and_symmetric_at_any_range(kinds, seed, spread):
    state, expected = random_pair(kinds, seed, spread)
    assert np.asarray(js.distance(state, [0, 1], [1, 0])) == approx([expected] * 2, abs=1e-4)


@jax.jit
@jax.grad
def gradient(fields, state):
    return js.distance(with_fields(state, fields), 0, 1)


def with_fields(state, fields):
    bodies = state.bodies.replace(position=fields[0], orientation=fields[1])
    return state.replace(bodies=bodies, colliders=state.colliders.replace(size=fields[2]))


def fields_of(state):
    return jax.device_get([state.bodies.position, state.bodies.orientation, state.colliders.size])


@pytest.mark.parametrize("kinds", PAIRS)
@pytest.mark.parametrize("spread", [0.1, 0.4, 2])
def test_gradient_in_poses_and_sizes_agrees_with_differences(kinds, spread):
    state, _ = random_pair(kinds, 1, spread)
    fields, random = fields_of(state), np.random.default_rng(0)
    change = [random.normal(size=x.shape) * (x != 0) for x in fields]
    above, below = (
        float(js.distance(with_fields(state, [x + step * d for x, d in zip(fields, change, strict=True)]), 0, 1))
        for step in (3e-4, -3e-4)
    )
    found = sum((np.asarray(g) * d).sum() for g, d in zip(gradient(fields, state), change, strict=True))
    assert found == approx((above - below) / 6e-4, rel=0.01, abs=5e-3)


@pytest.mark.parametrize("gap", [-0.05, 0, 0.3, 100])
@pytest.mark.parametrize("shape", [CUBE, js.Sphere(0.1), js.Capsule(0.1, 0.1)])
def test_aligned_bodies_are_pulled_straight_together(shape, gap):
    world = World(None)
    world.add(shape, [(0, 0, 0), (0.2 + gap, 0, 0)])
    state = world.build()
    gradients = jax.device_get(gradient(fields_of(state), state))
    assert float(js.distance(state, 0, 1)) == approx(gap, abs=1e-5)
    assert gradients[0][:2] == approx(np.array([(-1, 0, 0), (1, 0, 0)]), abs=1e-4)
    assert all(np.isfinite(x).all() for x in gradients)


@pytest.mark.slow
def test_second_derivative_follows_the_closest_point_along_a_capsule():
    world = World(None)
    world.add(js.Capsule(0.1, 1), (0, 0, 0))
    world.add(js.Sphere(0.1), (2, 0, 0.3))
    hessian = jax.jit(jax.hessian(lambda at: js.distance(replaced(world.build(), "position", 1, at), 0, 1)))
    assert np.asarray(hessian(jnp.array([2, 0, 0.3]))) == approx(np.diag([0, 1 / 2, 0]), abs=1e-4)


def test_distance_to_a_plane_is_the_height_of_the_lowest_point():
    world = World()
    world.add(CUBE, (0, 0, 1), orientation=turn("x", 45))
    world.add(js.Capsule(0.1, 0.2), (5, 0, 0), orientation=turn("y", 60))
    world.add(js.Plane((0, 0, -1)), (0, 0, 3))
    world.add(js.Plane((1, 0, 0)), (-9, 0, 0))
    expected = [1 - 0.1 * 2**0.5, -0.2, 3, -np.inf]
    assert np.asarray(js.distance(world.build(), [1, 2, 3, 4], 0)) == approx(expected, abs=1e-5)


def test_distance_sees_an_edit_at_once_in_each_world_and_gives_zero_for_no_body():
    asleep = run(one_cube(), 1)
    lifted = js.set_body(asleep, 1, position=(0, 0, 2.1), wake=False)
    assert np.asarray(js.distance(stack([asleep, lifted]), 0, [1, -1])) == approx(np.array([(0, 0), (2, 0)]), abs=1e-3)
    assert not awake(lifted)
    with pytest.raises(ValueError, match="broadcast"):
        js.distance(asleep, [0, 1], [0, 1, 1])
    with pytest.raises(js.InvalidHandle):
        js.distance(asleep, 0, 2)
