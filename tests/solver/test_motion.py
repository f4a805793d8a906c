"""Free flight, friction, bounces and stacks, against the closed forms of mechanics."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.spatial.transform import Rotation

import jaxsleep as js
from support.worlds import (
    CUBE,
    NO_SLEEP,
    G,
    World,
    awake,
    cube_on_slope,
    history,
    one_cube,
    position,
    run,
    slope,
    turn,
    velocity,
)


def test_free_fall_covers_half_g_t_squared():
    assert 10 - position(run(one_cube(position=(0, 0, 10)), 0.5), 1)[2] == approx(G * 0.5**2 / 2, rel=0.005)


def test_gravity_scale_force_and_torque_accelerate():
    state = run(one_cube(position=(0, 0, 10), gravity_scale=-0.5, mass=2, force=(3, 0, 0), torque=(0, 0, 0.01)), 1)
    assert velocity(state, 1) == approx((1.5, 0, G / 2), rel=1e-3)
    assert state.bodies.angular_velocity[1, 2] == approx(0.01 / (2 * 0.2**2 / 6), rel=1e-3)


def test_damping_decays_exponentially():
    state = one_cube(
        position=(0, 0, 5),
        gravity_scale=0,
        velocity=(2, 0, 0),
        angular_velocity=(0, 3, 0),
        linear_damping=1,
        angular_damping=2,
    )
    cube = js.get_body(run(state, 1), 1)
    assert (cube.velocity[0], cube.angular_velocity[1]) == approx((2 * np.exp(-1), 3 * np.exp(-2)), rel=1e-3)


@pytest.mark.parametrize("degrees", [0, 45, 200])
@pytest.mark.parametrize("start", [0, 500])
def test_sliding_cube_stops_where_friction_predicts(degrees, start):
    direction = np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), 0])
    origin = np.array([start, start, 0.1])
    travel = position(run(one_cube(position=origin, velocity=2 * direction), 1), 1) - origin
    assert travel @ direction == approx(2**2 / (2 * 0.5 * G), rel=0.02)
    assert np.linalg.norm(np.cross(travel, direction)) < 1e-3


def test_friction_mixes_geometrically():
    assert position(run(one_cube(0.9, friction=0.1, velocity=(2, 0, 0)), 1), 1)[0] == approx(
        2**2 / (2 * 0.3 * G), rel=0.02
    )


def test_spinning_cube_is_braked_at_its_corners():
    state = run(one_cube(angular_velocity=(0, 0, 20)), 0.1)
    assert 20 - state.bodies.angular_velocity[1, 2] == approx(0.1 * 0.5 * G * 0.1 * 2**0.5 / (0.2**2 / 6), rel=0.02)


def test_slow_motion_is_not_rounded_away_far_from_the_origin():
    state = one_cube(0, position=(500, 0, 0.1), velocity=(0.002, 0, 0), settings={"sleep": NO_SLEEP})
    assert position(run(state, 5), 1)[0] - 500 == approx(0.01, rel=0.02)


def test_friction_holds_a_cube_on_a_slope():
    state, uphill = cube_on_slope(20, 0.5, sleep=NO_SLEEP)
    assert abs(position(run(state, 5), 1) @ uphill) < 1e-3


def test_cube_slides_down_a_slippery_slope():
    state, uphill = cube_on_slope(20, 0.1, sleep=NO_SLEEP)
    assert -velocity(run(state, 1), 1) @ uphill == approx(
        G * (np.sin(np.radians(20)) - 0.1 * np.cos(np.radians(20))), rel=0.02
    )


def test_ball_rolls_down_at_five_sevenths():
    normal, uphill, _ = slope(30)
    world = World(normal=normal)
    ball = world.add(js.Sphere(0.1), 0.1 * normal)
    assert -velocity(run(world.build(), 1), ball) @ uphill == approx(5 / 7 * G / 2, rel=0.02)


@pytest.mark.parametrize("shape", [js.Sphere(0.1), CUBE])
@pytest.mark.parametrize("restitution", [0, 0.8])
@pytest.mark.parametrize("drop", [1, 1.004, 1.009, 1.013])  # the impact falls at different places within a step
def test_bounce_rises_by_restitution_squared(shape, restitution, drop):
    world = World()
    body = world.add(shape, (0, 0, 0.1 + drop), restitution=restitution)
    _, frames = history(js.advance(world.build(), 112), 120, every=2)
    assert frames["position"][:, body, 2].max() - 0.1 == approx(restitution**2 * drop, rel=0.02, abs=1e-3)


@pytest.mark.parametrize("speed", [0.2, 5])
def test_elastic_twins_swap_velocities(speed):
    world = World(None, gravity=(0, 0, 0))
    world.add(js.Sphere(0.1), [(0, 0, 0), (0.3, 0, 0)], velocity=[(speed, 0, 0), (0, 0, 0)], restitution=1)
    first, second = velocity(run(world.build(), 1), [0, 1])
    assert (first[0], second[0]) == approx((0, speed), abs=0.02 * speed)
    assert first + second == approx((speed, 0, 0), abs=1e-5)


def _momentum_and_energy(state, bodies):
    body = js.get_body(state, bodies)
    rotation = Rotation.from_quat(body.orientation, scalar_first=True).as_matrix()
    spin, speed, mass = (np.asarray(x, float) for x in (body.angular_velocity, body.velocity, body.mass))
    own = np.einsum("bij,bjk,blk,bl->bi", rotation, body.inertia, rotation, spin)
    center = np.asarray(body.position) + np.einsum("bij,bj->bi", rotation, body.center_of_mass)
    linear = mass[:, None] * speed
    return linear.sum(0), (own + np.cross(center, linear)).sum(0), ((own * spin).sum() + (linear * speed).sum()) / 2


def test_box_flips_about_its_middle_axis_and_keeps_momentum_and_energy():
    world = World(None, gravity=(0, 0, 0))
    box = world.add(js.Box((0.05, 0.1, 0.2)), (0, 0, 0), angular_velocity=(0.1, 5, 0.1))
    start = world.build()
    end, frames = history(start, 1200, every=20)
    assert Rotation.from_quat(frames["orientation"][:, box], scalar_first=True).apply((0, 1, 0))[:, 1].min() < -0.9
    (_, before, energy), (_, after, energy_after) = _momentum_and_energy(start, [box]), _momentum_and_energy(end, [box])
    assert np.linalg.norm(after - before) < 0.03 * np.linalg.norm(before)
    assert energy_after == approx(energy, rel=0.03)


def test_thin_rod_gains_no_energy_at_high_spin():
    world = World(None, gravity=(0, 0, 0))
    rod = world.add(js.Capsule(0.005, 0.5), (0, 0, 0), angular_velocity=(40, 10, 100))
    start = world.build()
    assert _momentum_and_energy(run(start, 5), [rod])[2] == approx(_momentum_and_energy(start, [rod])[2], rel=0.03)


def test_body_turns_about_its_centre_of_mass():
    state = one_cube(position=(0, 0, 5), gravity_scale=0, center_of_mass=(0.05, 0, 0), angular_velocity=(0, 0, np.pi))
    assert position(run(state, 1), 1) == approx((0.1, 0, 5), abs=1e-4)


@given(st.integers(0, 2**31), st.sampled_from([0, 0.5, 1]))
def test_collisions_keep_momentum_and_gain_no_energy(seed, restitution):
    random, world = np.random.default_rng(seed), World(None, gravity=(0, 0, 0))
    shapes = (js.Box(random.uniform(0.05, 0.15, 3)), js.Sphere(0.1), js.Capsule(0.06, 0.1))
    for side in (-1, 1):
        spot = (0.3 * side, *random.uniform(-0.04, 0.04, 2))
        motion = {"velocity": (-side * random.uniform(0.5, 2), 0, 0), "angular_velocity": random.uniform(-2, 2, 3)}
        world.add(
            shapes[random.integers(3)],
            spot,
            orientation=random.normal(size=4),
            restitution=restitution,
            friction=0.5 * (restitution < 1),
            mass=random.uniform(1, 3),
            **motion,
        )
    start = world.build()
    end = run(start, 0.6)
    before, after = _momentum_and_energy(start, [0, 1]), _momentum_and_energy(end, [0, 1])
    assert abs(velocity(end, 0) - velocity(start, 0)).max() > 0.05
    assert after[0] == approx(before[0], abs=1e-4)
    assert after[1] == approx(before[1], abs=5e-3)
    assert after[2] == approx(before[2], rel=0.02) if restitution == 1 else after[2] < before[2]


@pytest.mark.parametrize("seed", range(4))
def test_tower_of_twenty_stands_and_hardly_sags(seed):
    spots = np.column_stack([np.random.default_rng(seed).uniform(-1e-3, 1e-3, (20, 2)), 0.05 + 0.1 * np.arange(20)])
    world = World(sleep=NO_SLEEP)
    top = world.add(js.Box((0.05, 0.05, 0.05)), spots)[-1]
    end = position(run(world.build(), 10), top)
    assert 1.95 - end[2] < 0.01 * 2
    assert np.linalg.norm(end[:2]) < 0.025


@pytest.mark.parametrize(
    ("width", "dt", "far"),
    [
        (0.01, 1 / 240, 0),
        (0.1, 1 / 240, 0),
        (1, 1 / 240, 0),
        (10, 1 / 240, 0),
        (0.2, 1 / 60, 0),
        (10, 1 / 60, 0),
        (0.01, 1 / 240, 500),
        (0.2, 1 / 60, 500),
    ],
)
def test_three_cubes_rest_at_their_height_and_sleep(width, dt, far):
    world = World(None, dt=dt)
    world.add(js.Plane(), (0, 0, far))
    top = world.add(js.Box([width / 2] * 3), [(far, far, far + width * (0.5 + 1.005 * i)) for i in range(3)])[-1]
    state = run(world.build(), 2)
    assert position(state, top) - far == approx((0, 0, 2.5 * width), abs=0.02 * width)
    assert not awake(state)


def test_heavy_cube_rests_on_a_light_one():
    world = World()
    world.cube()
    heavy = world.cube((0, 0, 0.3), mass=100)
    state = run(world.build(), 3)
    assert 0.3 - position(state, heavy)[2] < 0.005
    assert not awake(state)


@pytest.mark.parametrize("mass", [1, 8])
def test_heavy_cube_lands_on_a_light_one_without_bouncing_or_skidding(mass):
    world = World()
    world.cube()
    top = world.cube((0, 0, 1), mass=mass)
    end, frames = history(js.advance(world.build(), 91), 60)
    assert frames["position"][:, top, 2].max() < 0.301
    assert position(end, top) == approx((0, 0, 0.3), abs=1e-3)


EDGE_UP = 0.1 * 2**0.5
LYING_X, LYING_Y = turn("y", 90), turn("x", 90)


@pytest.mark.parametrize(
    ("below", "below_turn", "above", "above_turn", "height"),
    [
        (CUBE, turn("x", 0), js.Box((0.2, 0.04, 0.04)), turn("x", 0), 0.14),
        (CUBE, turn("x", 0), CUBE, turn("z", 45), 0.2),
        (js.Capsule(0.05, 0.2), LYING_X, js.Capsule(0.05, 0.2), LYING_Y, 0.1),
        (CUBE, turn("x", 45), CUBE, turn("y", 45), 2 * EDGE_UP),
        (CUBE, turn("x", 0), js.Capsule(0.05, 0.3), LYING_X, 0.15),
        (CUBE, turn("x", 0), js.Capsule(0.05, 0.05), LYING_Y, 0.15),
        (CUBE, turn("x", 0), js.Sphere(0.07), turn("x", 0), 0.17),
        (js.Plane(), turn("x", 0), js.Capsule(0.05, 0.2), LYING_X, 0.05),
        (js.Sphere(0.2), turn("x", 0), js.Box((0.1, 0.1, 0.02)), turn("x", 0), 0.22),
    ],
)
def test_shape_rests_at_its_geometric_height(below, below_turn, above, above_turn, height):
    world = World(None)
    world.add(below, (0, 0, 0), orientation=below_turn, kind="static")
    body = world.add(above, (0, 0, height + 0.001), orientation=above_turn)
    state = run(world.build(), 2)
    assert position(state, body) == approx((0, 0, height), abs=1e-3)
    assert not awake(state)


@pytest.mark.parametrize(("shape", "orientation"), [(CUBE, turn("x", 0)), (js.Capsule(0.1, 0.2), LYING_X)])
@pytest.mark.parametrize("overhang", [-0.01, 0.01])
def test_body_tips_exactly_when_its_centre_passes_the_edge(shape, orientation, overhang):
    world = World(None)
    world.add(js.Box((0.5, 0.5, 0.5)), (-0.5, 0, -0.5), kind="static")
    body = world.add(shape, (overhang, 0, 0.1), orientation=orientation)
    assert (position(run(world.build(), 3), body)[2] < -1) == (overhang > 0)


def test_cube_slides_over_the_seams_of_a_floor():
    world = World(None)
    world.add(js.Box((0.25, 0.5, 0.1)), [(0.5 * i, 0, -0.1) for i in range(6)], kind="static", friction=0)
    cube = world.cube(velocity=(2, 0, 0))
    assert velocity(run(world.build(), 1), cube) == approx((2, 0, 0), abs=0.01)


def test_overlapping_cubes_part_gently_and_stay_awake_until_then():
    world = World(None, gravity=(0, 0, 0), sleep=js.Sleep(time=0.01))
    world.cube([(0, 0, 0), (0.1, 0, 0)])
    _, frames = history(world.build(), 120)
    apart = np.r_[0.1, frames["position"][:, 1, 0] - frames["position"][:, 0, 0]]
    assert np.diff(apart).max() * 240 < 3
    assert apart[-1] > 0.19
    assert frames["awake"][apart[1:] < 0.19, :2].all()


def test_kinematic_body_ignores_gravity_and_contacts():
    world = World()
    paddle = world.cube((0, 0, 0.05), kind="kinematic", velocity=(1, 0, 0), angular_velocity=(0, 0, np.pi))
    world.cube((0.5, 0, 0.1), mass=100)
    body = js.get_body(run(world.build(), 1), paddle)
    assert body.position == approx((1, 0, 0.05), abs=1e-5)
    assert abs(body.orientation) == approx((0, 0, 0, 1), abs=1e-4)


def test_one_body_carries_more_neighbours_than_there_are_colours():
    world = World()
    tray = world.add(js.Box((0.6, 0.6, 0.02)), (0, 0, 0.02), mass=5)
    load = world.cube([(0.22 * (i % 5 - 2), 0.22 * (i // 5 - 2), 0.141) for i in range(22)])
    state = run(world.build(), 2)
    assert position(state, load)[:, 2] == approx(0.14, abs=2e-3)
    assert js.contact_force(state, tray, 0)[2] == approx(27 * G, rel=0.02)
    assert not awake(state)
