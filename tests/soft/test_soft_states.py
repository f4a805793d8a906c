"""Soft bodies with other features: old files, batches, meshes, hulls, joints, the viewer and other backends."""

from pathlib import Path

import jax
import numpy as np
import pytest
from pytest import approx

import jaxsleep as js
from jaxsleep._pipeline.frames import default_frame
from jaxsleep._viewer.soft import piece_slots, surface
from support.programs import stays_on_the_device

G = 9.81
VERSION_4 = Path(__file__).parents[1] / "formats" / "version_4.jaxsleep"


def yard():
    """On a height field, a cloth covers a hull, and a servo holds up a rope with a load."""
    scene = js.Scene()
    scene.add_body(js.HeightField(np.zeros((3, 3)), 4), name="ground")
    scene.add_body(js.ConvexHull(0.2 * np.indices((2, 2, 2)).reshape(3, -1).T - (0.1, 0.1, 0)), name="hull")
    scene.add_soft_body(js.Cloth.sheet(0.4, (0.01, 0.02, 0.25), 6), tear_strain=1, name="cloth")
    car, load = scene.add_body(js.Sphere(0.05), [(2, 0, 2.05), (2, 0, 0.95)], mass=[1, 3], name=["car", "load"])
    servo = js.SliderJoint((0, 0, 1), motor=js.Motor(stiffness=1000, damping=100))
    scene.add_joint(servo, None, car, anchor=(2, 0, 2), name="servo")
    rope = scene.add_soft_body(js.Rope.line((2, 0, 2), (2, 0, 1), 6, stiffness=2000), mass=0.2, name="rope")
    scene.add_attachment(rope, 0, car)
    scene.add_attachment(rope, -1, load)
    return scene.build()


def test_file_of_version_4_opens_and_is_drawn():
    state = js.load(VERSION_4)
    assert not state.bodies.awake.any() and state.particles.mass.sum() == approx(1.2)
    assert js.get_soft_body(state, "rope").reaction[0, 2] == approx(3.2 * G, rel=0.01)
    recording = jax.tree.map(lambda x: np.asarray(x)[None], default_frame(state))
    assert piece_slots(recording) == [2, 5] and [len(surface(recording, 0, slot)[1]) for slot in (2, 5)] == [50, 60]
    assert np.ptp(surface(recording, 0, 5)[0][:, 0]) == approx(2 * 0.005, rel=0.15)
    assert "0 of 5 awake" in js.show(state)._repr_html_()


@pytest.mark.slow
def test_each_world_of_a_batch_hangs_by_its_own_stiffness_and_agrees_with_its_twin():
    stiffness = np.float32([2000, 500, 1e5, 2000])
    end = js.advance(jax.vmap(lambda k: js.set_soft_body(yard(), "rope", stiffness=k))(stiffness), 2400)
    js.check(end)
    assert not end.bodies.awake.any() and (end.particles.position[0] == end.particles.position[3]).all()
    assert js.get_joint(end, "servo").position == approx(-4.2 * G / 1000, rel=0.02)
    assert 0.95 - js.get_body(end, "load").position[:, 2] == approx(4.2 * G / 1000 + 3.1 * G / stiffness, abs=0.002)
    assert js.contact_force(end, "ground")[:, 2] == approx(-9 * G, rel=0.01)
    assert end.particles.position[:, :36, 2].min() > 0 and end.particles.position[:, :36, 2].max() > 0.2


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_soft_bodies_lower_for_accelerators_without_callbacks(platform):
    text = jax.jit(js.step).trace(js.replicate(yard(), 4)).lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.while" in text and stays_on_the_device(text)


@pytest.mark.slow
def test_scene_built_under_vmap_in_float64_lowers_stage_by_stage():
    def build_and_step(half):
        scene = js.Scene()
        scene.add_ground()
        scene.add_soft_body(js.Cloth.sheet(half, vertices=3), mass=half, pinned=[0], tear_strain=1)
        state = scene.build()
        for name in js.stages.__all__:
            state = getattr(js.stages, name)(state)
        return state.particles.position

    with jax.enable_x64():
        assert jax.jit(jax.vmap(build_and_step)).lower(np.array([0.3, 0.5])).out_info.dtype == "float64"
