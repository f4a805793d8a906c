"""Impacts add no energy, travel through touching bodies, and keep the energy that restitution 1 promises."""

import numpy as np
import pytest
from pytest import approx
from scipy.spatial.transform import Rotation

import jaxsleep as js
from support import closed_rooms
from support.closed_rooms import energies, rise
from support.shape_scenes import Yard
from support.worlds import G, World, history, run, stack, turn, velocity

SPACE = {"gravity": (0, 0, 0)}
STEEL = 7800


def dice(seed, height, restitution=0):
    random, scene = np.random.default_rng(seed), js.Scene()
    scene.add_ground()
    spots = 0.036 * np.indices((4, 4, 4)).reshape(3, -1).T + (0, 0, height)
    scene.add_body(js.Box((0.01, 0.01, 0.01)), spots, orientation=random.normal(size=(64, 4)), restitution=restitution)
    return scene.build()


def test_dice_that_fall_in_a_heap_gain_no_energy_and_fall_asleep():
    batch = stack([dice(seed, height, seed % 2 / 2) for seed in range(4) for height in (1, 2, 3)])
    end, energy = energies(batch, 1440)
    assert rise(energy).max() < 0.01
    assert not end.status.any() and not end.bodies.awake.any()


def test_five_cubes_that_collide_at_once_gain_no_energy():
    world = World()
    spots = 0.22 * np.array([(1, 1, 3), (1, 2, 2), (2, 1, 3), (2, 2, 2), (3, 1, 2)])
    speeds = [(13, 9, -7), (-7, -5, -3), (-13, 4, 4), (-5, 3, -3), (-14, 5, 10)]
    world.add(js.Box((0.04, 0.04, 0.04)), spots, velocity=speeds)
    assert rise(energies(world.build(), 480)[1]) < 0.01


def spinning_cubes(seed, **surface):
    random, world = np.random.default_rng(seed), World(None, **SPACE)
    axes = random.normal(size=(2, 3))
    motion = {"velocity": [(2.5, 0, 0), (-2.5, 0, 0)], "angular_velocity": 400 * (axes.T / np.hypot.reduce(axes.T)).T}
    world.add(js.Box((0.04, 0.04, 0.04)), [(-0.1, 0, 0), (0.1, 0, 0)], **motion, **surface)
    return world.build()


def test_cubes_that_meet_at_high_spin_gain_no_energy():
    end, energy = energies(stack([spinning_cubes(seed) for seed in range(60)]), 60)
    assert rise(energy).max() < 0.01
    assert (end.bodies.velocity[:, 0, 0] < 2).all()


def test_elastic_cubes_that_meet_at_high_spin_keep_their_energy():
    _, energy = energies(stack([spinning_cubes(seed, restitution=1, friction=0) for seed in range(60)]), 60)
    assert energy[:, -1] == approx(energy[:, 0], rel=0.02)


@pytest.mark.parametrize("speed", [1, 4])
@pytest.mark.parametrize("gap", [0, 0.001])
@pytest.mark.parametrize(
    ("balls", "radius", "away"), [(4, 0.05, 0.1), (4, 0.05, 3), (4, 0.006, 0.1), (20, 0.05, 0.1), (22, 0.05, 0.11)]
)
def test_blow_travels_through_a_row_of_balls(speed, gap, balls, radius, away):
    """Those that wait for long are asleep."""
    world, elastic = World(None, **SPACE), {"friction": 0, "restitution": 1}
    world.add(js.Sphere(radius), (-2 * radius - away, 0, 0), velocity=(speed, 0, 0), **elastic)
    world.add(js.Sphere(radius), [((2 * radius + gap) * i, 0, 0) for i in range(balls)], **elastic)
    end = run(world.build(), away / speed + 0.2)
    assert velocity(end, slice(balls + 1))[:, 0] == approx([0] * balls + [speed], abs=0.01 * speed)


@pytest.mark.parametrize("speed", [0.02, 0.1, 2])
@pytest.mark.parametrize("reduced", [False, True])
@pytest.mark.slow
@pytest.mark.xdist_group("mechanisms")
def test_hanging_cradle_passes_on_even_a_slow_blow(speed, reduced):
    scene, spots = js.Scene(), np.array([(0.04 * i, 0, 0) for i in range(5)])
    balls = scene.add_body(js.Sphere(0.02), spots, restitution=1, friction=0)
    joints = scene.add_joint(js.HingeJoint((0, 1, 0)), None, balls, anchor=spots + (0, 0, 1), reduced=reduced)
    end = js.advance(js.set_joint(scene.build(), joints[0], velocity=-speed), 3)
    assert velocity(end, slice(5))[:, 0] == approx([0, 0, 0, 0, speed], abs=0.02 * speed)


def test_two_balls_in_send_two_balls_out():
    world = World(None, **SPACE)
    spots, speeds = [(x, 0, 0) for x in (-0.3, -0.2, 0, 0.1, 0.2)], [(x, 0, 0) for x in (2, 2, 0, 0, 0)]
    world.add(js.Sphere(0.05), spots, velocity=speeds, friction=0, restitution=1)
    assert velocity(run(world.build(), 0.2), slice(5))[:, 0] == approx([0, 0, 0, 2, 2], abs=0.02)


def test_light_ball_on_a_heavy_one_leaves_at_three_times_their_speed():
    world = World(0)
    world.add(js.Sphere(0.05), [(0, 0, 0.55), (0, 0, 0.65)], mass=[100, 0.1], restitution=1)
    frames = history(world.build(), 90)[1]
    assert frames["velocity"][:, 2, 2].max() == approx(3 * (2 * G * 0.5) ** 0.5, rel=0.02)


def tumbling_cube(seed):
    random, world = np.random.default_rng(seed), World(0)
    motion = {"orientation": random.normal(size=4), "angular_velocity": 3 * random.normal(size=3)}
    world.cube((0, 0, random.uniform(0.5, 2)), friction=0, restitution=1, **motion)
    return world.build()


@pytest.mark.slow
def test_elastic_cube_tumbles_for_half_a_minute_and_keeps_its_energy():
    _, energy = energies(stack([tumbling_cube(seed) for seed in range(12)]), 7200)
    assert (energy[:, -1] > 0.9 * energy[:, 0]).all() and rise(energy).max() < 0.01


@pytest.mark.parametrize("shape", [js.Sphere(0.02), js.Box((0.02, 0.02, 0.02))])
@pytest.mark.parametrize("restitution", [0, 0.8])
@pytest.mark.parametrize("speed", [10, 40])
@pytest.mark.parametrize("away", [0.1, 0.11, 0.12, 0.13])  # the blow falls at different places within a step
def test_struck_body_stays_before_a_dynamic_plate_and_momentum_holds(shape, restitution, speed, away):
    world = World(None, **SPACE)
    world.add(js.Box((0.05, 0.05, 0.05)), (-0.07 - away, 0, 0), velocity=(speed, 0, 0), density=STEEL)
    world.add(shape, (0, 0, 0), restitution=restitution)
    world.add(js.Box((0.005, 0.15, 0.15)), (0.06, 0, 0), density=STEEL)
    end, frames = history(world.build(), 24)
    assert (frames["position"][:, 2, :1] - frames["position"][:, :2, 0] > 0.015).all()
    assert end.bodies.mass[:3] @ velocity(end, slice(3))[:, 0] == approx(7.8 * speed, rel=1e-3)


def test_struck_rod_does_not_pass_through_one_that_lies_across_its_way():
    world = World(None, **SPACE)
    world.add(js.Sphere(0.05), (-0.11, 0, 0), velocity=(30, 0, 0), density=STEEL)
    world.add(js.Capsule(0.005, 0.3), (0, 0, 0), restitution=1)
    world.add(js.Capsule(0.005, 0.3), (0.05, 0.1, 0.2), orientation=turn("x", 90))
    assert velocity(js.advance(world.build(), 3), 2)[0] > 1


@pytest.mark.parametrize("spin", [30, 100, 400, 1000])
@pytest.mark.parametrize("degrees", [0, 100, 200])
def test_whirling_rod_hits_a_thin_post(spin, degrees):
    world = World(None, **SPACE)
    world.add(js.Box((0.25, 0.005, 0.005)), (0, 0, 0), orientation=turn("z", degrees), angular_velocity=(0, 0, spin))
    world.add(js.Capsule(0.005, 0.2), (0.16, 0.16, 0), kind="static")
    end = js.advance(world.build(), int(np.pi / spin * 240) + 1)
    assert end.bodies.angular_velocity[0, 2] < 0.5 * spin


@pytest.mark.parametrize("spin", [100, 1000, 10_000])
def test_free_body_turns_by_its_spin(spin):
    world = World(None, **SPACE)
    world.add(js.Box((0.1, 0.2, 0.05)), (0, 0, 0), angular_velocity=(0, 0, spin))
    end = js.advance(world.build(), 3)
    assert abs(end.bodies.orientation[0] @ turn("z", np.degrees(3 * spin / 240))) == approx(1, abs=1e-5)


@pytest.mark.xdist_group("yard")
@pytest.mark.parametrize("spin", [200, 1000])
def test_wheel_rolls_on_at_full_speed(spin):
    yard = Yard()
    motion = {"velocity": (0.05 * spin, 0, 0), "angular_velocity": (0, spin, 0)}
    yard.add(js.Cylinder(0.05, 0.02), (0, 0, 0.05), orientation=turn("x", 90), **motion)
    end, frames = history(yard.build(), 240, every=4)
    assert end.bodies.angular_velocity[1, 1] == approx(spin, rel=0.01)
    assert frames["velocity"][:, 1, 0] == approx(0.05 * spin, rel=0.01) and frames["position"][:, 1, 2].max() < 0.052


@pytest.mark.xdist_group("yard")
@pytest.mark.parametrize("spin", [200, 400, 600, 800, 1000])
def test_leaning_top_keeps_its_spin_and_precesses_as_a_gyroscope_does(spin):
    yard, lean = Yard(1), np.radians(10)
    axis = np.array([np.sin(lean), 0, np.cos(lean)])
    pose = {"orientation": turn("y", 190), "angular_velocity": spin * axis}
    yard.add(js.Cone(0.06, 0.02), 0.02 * axis, friction=1, **pose)
    end = run(yard.build(), 1)
    x, y, z = Rotation.from_quat(end.bodies.orientation[1], scalar_first=True).apply((0, 0, -1))
    assert np.linalg.norm(end.bodies.angular_velocity[1]) == approx(spin, rel=0.02)
    assert z == approx(np.cos(lean), rel=0.01)
    assert np.arctan2(y, x) == approx(G * 0.03 / (0.3 * 0.06**2 * spin), rel=0.1)  # m g l / (I ω)


@pytest.mark.xdist_group("yard")
@pytest.mark.parametrize("spin", [5, 15, 30])
def test_cone_that_rolls_in_circles_gains_no_energy(spin):
    yard, half_angle = Yard(), np.arctan(0.05 / 0.6)
    lying = turn("y", 90 + np.degrees(half_angle))
    yard.add(js.Cone(0.05, 0.3), (0, 0, 0.3 * np.sin(half_angle)), orientation=lying, angular_velocity=(3 * spin, 0, 0))
    assert rise(energies(yard.build(), 720)[1]) < 0.01


@pytest.mark.slow
def test_random_bodies_gain_no_energy_and_stay_in_a_closed_room():
    gain, beyond, status = closed_rooms.survey(range(24))
    assert gain.max() < 0.01 and beyond.max() < closed_rooms.WALL and not status.any()
