"""Continuous collision, at dt = 1/60 without gravity."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import jaxsleep as js
from support.shape_scenes import FIELD, FLOOR, ROCK, Yard
from support.worlds import World, history, position, velocity

pytestmark = pytest.mark.xdist_group("yard")

SPACE = {"dt": 1 / 60, "gravity": (0, 0, 0)}
BALL, SHEET = js.Sphere(0.02), js.Box((1, 1, 0.01))
BULLETS = {
    "ball": BALL,
    "cube": js.Box((0.02, 0.02, 0.02)),
    "capsule": js.Capsule(0.01, 0.05),
    "cylinder": js.Cylinder(0.02, 0.03),
    "rock": ROCK,
    "dumbbell": [js.Collider(BALL, (x, 0, 0)) for x in (-0.05, 0.05)],
}
WALLS = {
    "box": SHEET,
    "disc": js.Cylinder(1, 0.01),
    "mesh": FLOOR,
    "field": FIELD,
    "tiles": [js.Collider(js.Box((0.5, 1, 0.01)), (x, 0, 0)) for x in (-0.5, 0.5)],
}


def heights(state, slot, steps=6):
    return history(state, steps)[1]["position"][:, slot, 2]


@pytest.mark.parametrize("wall", WALLS)
@pytest.mark.parametrize("bullet", BULLETS)
@settings(max_examples=4)
@given(seed=st.integers(0, 2**31))
def test_nothing_passes_a_static_wall(bullet, wall, seed):
    random, yard = np.random.default_rng(seed), Yard(None, **SPACE)
    yard.add(WALLS[wall], (0, 0, 0), kind="static")
    start, aim = random.uniform((-0.3, -0.3, 1), (0.3, 0.3, 6)), random.uniform(-0.3, 0.3, 3) * (1, 1, 0)
    motion = {
        "velocity": 200 * (aim - start) / np.linalg.norm(aim - start),
        "angular_velocity": 10 * random.normal(size=3),
    }
    yard.add(BULLETS[bullet], start, orientation=random.normal(size=4), restitution=random.uniform(), **motion)
    path = history(yard.build(), 8)[1]["position"][:, 1]
    below = np.flatnonzero(path[:, 2] < 0)
    assert not len(below) or np.hypot(*path[below[0], :2]) > 1  # it may skid off the edge


@pytest.mark.parametrize("wall", ["box", "disc", "tiles"])
@pytest.mark.parametrize("bullet", ["ball", "cube", "cylinder"])
@pytest.mark.parametrize("start", [1.7, 3.3, 5])
def test_passing_beside_a_wall_does_not_touch_it(bullet, wall, start):
    yard = Yard(None, **SPACE)
    yard.add(WALLS[wall], (0, 0, 0), kind="static")
    slant = np.array([0.6, 0, -0.8])
    yard.add(BULLETS[bullet], (1.07, 0, start), velocity=(0, 0, -200))
    yard.add(BULLETS[bullet], np.array([1.1, 0.1, 0.02]) - slant * start, velocity=200 * slant)
    state = js.advance(yard.build(), 3)
    assert velocity(state, [1, 2]) == approx(200 * np.array([(0, 0, -1), slant]), abs=1e-3)
    assert position(state, 1)[2] == approx(start - 10, abs=1e-3)


@pytest.mark.parametrize("wall", ["box", "disc", "tiles"])
@pytest.mark.parametrize("bullet", BULLETS)
@pytest.mark.parametrize("wall_speed", [0, 100])
def test_bullet_with_ccd_does_not_pass_a_dynamic_wall_and_momentum_holds(bullet, wall, wall_speed):
    yard = Yard(None, **SPACE)
    yard.add(WALLS[wall], (0, 0, 0), mass=10, velocity=(0, 0, wall_speed))
    yard.add(BULLETS[bullet], (0, 0, 4), velocity=(0, 0, -200), mass=0.1, ccd=True)
    state, frames = history(yard.build(), 4)
    assert (frames["position"][:, 1, 2] > frames["position"][:, 0, 2]).all()
    assert velocity(state, [0, 1])[:, 2] @ (10, 0.1) == approx(10 * wall_speed - 20, abs=0.01)


@pytest.mark.parametrize("wall", WALLS)
def test_ball_that_is_struck_within_a_step_does_not_pass_the_wall_behind_it(wall):
    yard = Yard(None, **SPACE)
    yard.add(WALLS[wall], (0, 0, 0), kind="static")
    yard.add(BALL, [(0.1, 0.1, 0.5), (0.1, 0.1, 1)], velocity=[(0, 0, 0), (0, 0, -200)], restitution=1)
    assert heights(yard.build(), slice(1, 3)).min() > 0


@pytest.mark.xdist_group("standard")
def test_ball_that_bounces_between_two_walls_stays_between_them_at_full_speed():
    world = World(None, **SPACE)
    world.add(SHEET, [(0, 0, -0.2), (0, 0, 0.2)], kind="static")
    world.add(BALL, (0, 0, 0), velocity=(0, 0, 200), restitution=1)
    state, frames = history(world.build(), 40)
    assert abs(frames["position"][:, 2, 2]).max() < 0.19 and abs(velocity(state, 2)[2]) == approx(200, rel=1e-3)


@pytest.mark.xdist_group("standard")
@pytest.mark.parametrize("direction", [(1, 1, 0), (1, 1, 1), (1, 0.9, 0)])
def test_cube_that_flies_corner_to_corner_at_another_is_stopped(direction):
    world = World(None, **SPACE)
    world.add(js.Box((0.1, 0.1, 0.1)), (0, 0, 0), mass=1)
    world.add(js.Box((0.1, 0.1, 0.1)), -np.array(direction), velocity=100 * np.array(direction), mass=1)
    assert velocity(js.advance(world.build(), 1), 0) @ direction > 10


@pytest.mark.xdist_group("standard")
def test_fast_bounce_in_the_open_loses_no_time():
    world = World(0, **SPACE)
    world.add(BALL, (0, 0, 1.02), velocity=(60, 0, -120), restitution=1)
    assert position(js.advance(world.build(), 1), 1) == approx([1, 0, 1.02], abs=1e-3)
