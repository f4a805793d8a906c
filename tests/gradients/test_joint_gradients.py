"""Derivatives through joints, in a batch. One compilation serves all."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

import jaxsleep as js

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("joint gradients")]

G, STEPS = 9.81, 120
TIME = STEPS / 240
START = {"target": 0.1, "stiffness": 400.0, "mass": 2.0, "control": 0.5, "angle": 0.05, "push": 8.0}
PUSHER = """<mujoco><worldbody><body pos="0 9 0.1"><joint name="x" type="slide" axis="1 0 0"/>
<geom size="0.05" mass="1" friction="0"/></body></worldbody>
<actuator><motor joint="x" gear="10"/></actuator></mujoco>"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    (path := tmp_path_factory.mktemp("pusher") / "pusher.xml").write_text(PUSHER)
    scene, ball, stations = js.Scene(), js.Sphere(0.05), []
    for y, reduced in enumerate((False, True)):
        lift, bob, brake = scene.add_body(ball, [(0, y, 2), (2, y, 1), (4, y, 2)], mass=1)
        join = functools.partial(scene.add_joint, parent=None, reduced=reduced)
        servo = join(js.SliderJoint((0, 0, 1), motor=js.Motor(stiffness=400, damping=50)), child=lift, anchor=(0, y, 2))
        swing = join(js.HingeJoint((0, 1, 0)), child=bob, anchor=(2, y, 2))
        stations.append(
            (lift, servo, swing, join(js.SliderJoint((1, 0, 0), friction=3), child=brake, anchor=(4, y, 2)))
        )
    lifts, servos, swings, brakes = map(list, zip(*stations, strict=True))
    model, puck = scene.add_model(path), scene.add_body(ball, (0.1, 9, 0.1), mass=4, gravity_scale=0, friction=0)
    asleep = js.advance(scene.build(), 480)
    assert not asleep.bodies.awake.any()

    def outcome(p):
        state = js.set_joint(
            js.set_body(asleep, lifts, mass=p["mass"]), servos, target=p["target"], motor_stiffness=p["stiffness"]
        )
        state = js.set_joint(js.set_joint(state, swings, position=p["angle"]), brakes, force=p["push"])
        state = js.advance(js.set_control(state, model, p["control"][None]), STEPS)
        return jnp.append(js.get_joint(state, servos + swings + brakes).position, js.get_body(state, puck).position[0])

    start = jax.tree.map(np.float32, START)
    return jax.jit(jax.jacrev(outcome))(start)


def test_servo_follows_its_target_and_sags_by_weight_over_stiffness(outcomes):
    def position(target, stiffness, mass):
        """Of a damped oscillator that starts at rest, with the sag of 1 kg."""
        (a, b), rest = np.roots([mass, 50, stiffness]), target - mass * G / stiffness
        return (rest + (-G / 400 - rest) * (a * np.exp(b * TIME) - b * np.exp(a * TIME)) / (a - b)).real

    at = {name: START[name] for name in ("target", "stiffness", "mass")}
    for name, value in at.items():
        exact = (position(**at | {name: value * 1.001}) - position(**at | {name: value * 0.999})) / (0.002 * value)
        assert outcomes[name][:2] == approx(exact, rel=0.02)


def test_pendulum_answers_its_first_angle_with_a_cosine(outcomes):
    assert outcomes["angle"][2:4] == approx(np.cos(np.sqrt(G / 1.001) * TIME), abs=0.005)


def test_slider_with_dry_friction_answers_its_force(outcomes):
    assert outcomes["push"][4:6] == approx(TIME**2 / 2, rel=0.02)


def test_control_reaches_a_sleeping_body_through_a_link(outcomes):
    assert outcomes["control"][6] == approx(10 / (1 + 4) * TIME**2 / 2, rel=0.02)
