"""Slow is not at rest: sleep changes no outcome."""

import numpy as np
import pytest
from pytest import approx

import jaxsleep as js
from support import mechanisms
from support.programs import ROOT
from support.worlds import G, World, awake, one_cube, position, run, slope, turn, velocity


@pytest.mark.parametrize(("degrees", "speed"), [(0.04, 0), (0.004, 0), (0.04, 0.002), (0.04, 0.004), (0.04, 0.006)])
def test_ball_rolls_down_a_slight_slope_even_if_it_first_rolls_up(degrees, speed):
    normal, uphill, _ = slope(degrees)
    world = World(normal=normal)
    world.add(js.Sphere(0.1), 0.1 * normal, velocity=speed * uphill, angular_velocity=(0, 10 * speed, 0))
    expected = 5 / 14 * G * np.sin(np.radians(degrees)) * 60**2 - speed * 60
    assert -position(run(world.build(), 60), 1) @ uphill == approx(expected, rel=0.02)


@pytest.mark.parametrize("gravity", [0.0057, 0.0005])
def test_box_that_leans_past_tipping_falls_in_weak_gravity(gravity):
    lean, world = np.arctan(0.1) + np.radians(10), World(gravity=(0, 0, -gravity))
    world.add(js.Box((0.1, 0.3, 1)), (0, 0, np.cos(lean) + 0.1 * np.sin(lean)), orientation=turn("y", np.degrees(lean)))
    assert position(run(world.build(), 5 / gravity**0.5), 1)[2] < 0.2


def test_twins_that_meet_slowly_in_space_go_on_together():
    world = World(None, gravity=(0, 0, 0))
    world.add(js.Box((0.5, 0.5, 0.5)), [(0, 0, 0), (1.1, 0, 0)], velocity=[(0.08, 0, 0), (0, 0, 0)])
    assert velocity(run(world.build(), 10), [0, 1])[:, 0] == approx(0.04, rel=0.02)


@pytest.mark.parametrize("speed", [0.045, 0.0001])
def test_puck_glides_on_over_ice(speed):
    assert position(run(one_cube(0, velocity=(speed, 0, 0)), 60), 1)[0] == approx(60 * speed, rel=0.02)


@pytest.mark.slow
@pytest.mark.xdist_group("mechanisms")
@pytest.mark.parametrize("reduced", [False, True])
def test_weight_on_a_dashpot_reaches_its_stop_and_sleeps_there(reduced):
    scene = js.Scene()
    weight = scene.add_body(js.Box((0.1, 0.1, 0.1)), (0, 0, 1), mass=10)
    dashpot = js.SliderJoint((0, 0, 1), damping=2500, limits=(-0.5, 0.5))
    scene.add_joint(dashpot, None, weight, anchor=(0, 0, 1), reduced=reduced)
    end = run(scene.build(), 15)
    assert position(end, 0)[2] == approx(0.5, abs=2e-3) and not awake(end)


@pytest.mark.slow
@pytest.mark.xdist_group("mechanisms")
@pytest.mark.parametrize("reduced", [False, True])
def test_damped_lid_sinks_until_it_hangs(reduced):
    scene = js.Scene()
    lid = scene.add_body(js.Box((0.05, 0.05, 0.005)), (0.05, 0, 1), mass=1)
    hinge = scene.add_joint(js.HingeJoint((0, 1, 0), damping=5), None, lid, anchor=(0, 0, 1), reduced=reduced)
    assert js.get_joint(run(scene.build(), 120), hinge).position == approx(np.pi / 2, abs=0.005)


@pytest.mark.slow
@pytest.mark.xdist_group("mechanisms")
def test_damped_arm_sags_as_it_does_in_mujoco(tmp_path):
    mujoco = pytest.importorskip("mujoco")
    spec = mujoco.MjSpec.from_file(str(ROOT / "examples" / "warehouse_arm.xml"))
    for item in [*spec.actuators, *spec.keys]:
        spec.delete(item)
    for joint in spec.joints:
        joint.damping[0] = 300
    theirs = mujoco.MjData(spec.compile())
    (tmp_path / "arm.xml").write_text(spec.to_xml())
    theirs.qpos[1] = 0.02
    scene = js.load_model(tmp_path / "arm.xml")
    state = js.set_coordinates(scene.build(), scene.models[0], qpos=theirs.qpos)
    mujoco.mj_step(theirs.model, theirs, round(20 / theirs.model.opt.timestep))
    assert theirs.qpos[1] > 1
    assert js.get_coordinates(run(state, 20), scene.models[0])[0][1] == approx(theirs.qpos[1], rel=0.02)


@pytest.mark.slow
@pytest.mark.xdist_group("mechanisms")
def test_random_damped_mechanisms_end_in_the_same_place_with_and_without_sleep():
    apart, slept = mechanisms.survey(range(24))
    assert apart.max() < 1e-3 and slept.any()
