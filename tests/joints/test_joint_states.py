"""Joints through all that takes a whole state: old files, more room, stages, float64 and other backends."""

import functools
from pathlib import Path

import jax
import numpy as np
import pytest
from pytest import approx

import jaxsleep as js
from support.programs import stays_on_the_device

G = 9.81
VERSION_3 = Path(__file__).parents[1] / "formats" / "version_3.jaxsleep"


def hoist(stiffness=400.0):
    """A servo in reduced coordinates holds 1 kg, from which 3 kg hang on a rod."""
    scene = js.Scene()
    car, load = scene.add_body(js.Sphere(0.05), [(0, 0, 2), (0, 0, 1)], mass=[1, 3], name=["car", "load"])
    motor = js.Motor(stiffness=stiffness, damping=80)
    scene.add_joint(js.SliderJoint((0, 0, 1), motor=motor), None, car, anchor=(0, 0, 2), name="servo")
    scene.add_joint(js.DistanceJoint(), car, load, anchor=(0, 0, 2), name="rod")
    scene.add_site(load, (0, 0, -0.05), name="hook")
    return scene.build()


def sag(state):
    return 0.95 - js.get_site(state, "hook").position[..., 2]


def test_file_of_version_3_opens():
    state = js.load(VERSION_3)
    assert state.steps == 720 and not state.bodies.awake.any()
    assert sag(state) == approx(4 * G / 400, abs=1e-3)
    assert js.get_joint(state, "rod").reaction[2] == approx(3 * G, rel=0.01)


@pytest.mark.slow
def test_file_of_version_3_goes_on_with_more_room_and_stage_by_stage():
    state = js.resize(js.load(VERSION_3), js.Capacity(spare_bodies=2, spare_colliders=1))
    state = js.remove_joint(state, "rod")
    for _ in range(480):
        state = functools.reduce(lambda state, name: getattr(js.stages, name)(state), js.stages.__all__, state)
    js.check(state)
    assert js.get_joint(state, "servo").position == approx(-G / 400, abs=1e-3)
    assert js.get_body(state, "load").velocity[2] == approx(-2 * G, rel=1e-3)


@pytest.mark.slow
def test_scenes_built_under_vmap_in_float64_sag_by_their_own_gains():
    with jax.enable_x64():
        gains = np.array([400.0, 800.0, 1600.0])
        end = js.advance(jax.vmap(hoist)(gains), 720)
        assert end.bodies.position.dtype == "float64" and not end.bodies.awake.any()
        assert np.asarray(sag(end)) == approx(4 * G / gains, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_joints_lower_for_accelerators_without_callbacks(platform):
    def command(state):
        return js.step(js.set_joint(state, "servo", target=0.1, position=0.0))

    text = jax.jit(jax.vmap(command)).trace(js.replicate(hoist(), 4)).lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.while" in text and stays_on_the_device(text)
