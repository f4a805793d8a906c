"""Files from public packages, and unusual ones that users have written."""

import importlib.metadata
import warnings
from pathlib import Path
from xml.etree import ElementTree

import jax
import mujoco
import numpy as np
import pytest
from pytest import approx

import jaxsleep as js
from support.beside_mujoco import Twins

pytestmark = pytest.mark.slow


def installed(package, ending):
    if not list(importlib.metadata.distributions(name=package)):
        pytest.skip(f"it needs `pip install --no-deps {package}`")
    return next(Path(file.locate()) for file in importlib.metadata.files(package) if str(file).endswith(ending))


def test_m4_ant_leaves_a_start_outside_its_limits_as_in_mujoco():
    twins = Twins.of(installed("gymnasium", "/ant.xml").read_text("utf-8"))
    state, data = twins.posed(control=np.random.default_rng(0).uniform(-1, 1, twins.m.nu))
    assert js.get_coordinates(twins.run(state, data, 0.05), twins.model)[0] == approx(data.qpos, abs=0.05)
    assert abs(data.qpos - twins.m.qpos0).max() > 0.3


@pytest.mark.parametrize("ending", ["urdf/panda.urdf", "urdf/ur5_robot.urdf", "urdf/a1.urdf", "robots/solo12.urdf"])
def test_real_urdf_has_the_masses_and_the_limits_that_it_states(ending):
    robot = ElementTree.parse(path := installed("example-robot-data", ending)).getroot()
    with warnings.catch_warnings(action="ignore"):
        state = js.load_model(path).build()
    masses = {x.get("name"): float(x.find("inertial/mass").get("value")) for x in robot.findall("link[inertial]")}
    assert js.get_body(state, list(masses)).mass == approx(list(masses.values()), abs=1.1e-3)
    limits = {x.get("name"): x.find("limit").attrib for x in robot.findall("joint[@type='revolute']")}
    stated = np.array([[float(x[key]) for key in ("lower", "upper", "velocity")] for x in limits.values()])
    view = js.get_joint(state, list(limits))
    assert np.c_[view.limits, view.max_speed] == approx(stated) and len(state.static.visuals.meshes) > 2
    js.check(state := js.advance(state, 100))
    position = js.get_joint(state, list(limits)).position
    assert ((stated[:, 0] - 0.01 < position) & (position < stated[:, 1] + 0.01)).all()


def test_force_of_an_overlap_that_a_link_cannot_leave_stays_bounded(monkeypatch):
    """The thighs lie within the hull of the base. To a contact, a link of 150 g weighs at most 75 t."""
    monkeypatch.setattr("jaxsleep._scene.models.bodies.overlapping_links", lambda _: [])
    with warnings.catch_warnings(action="ignore"):
        state = js.load_model(installed("example-robot-data", "robots/solo12.urdf")).build()
    js.check(state := js.advance(state, 500))
    assert 0 < abs(js.contacts(state).force).max() < 100 * 75e3 * 2 / (state.dt / 4)  # 100 pushes at 2 m/s


def test_m8_gravity_compensation_is_off_with_the_passive_forces():
    flags = '<option><flag spring="disable" damper="disable"/></option>'
    body = '<body name="a" gravcomp="1"><freejoint/><geom size="0.1"/></body>'
    twins = Twins.of(f"<mujoco>{flags}<worldbody>{body}</worldbody></mujoco>")
    state, data = twins.posed()
    ours, theirs = twins.of_body("a", twins.run(state, data, 0.5), data)
    assert ours == approx(theirs, abs=1e-4) and ours[2] < -1


def test_m10_flat_mesh_plane_on_a_mocap_child_and_no_actuators():
    twins = Twins.of("""<mujoco>
    <asset><mesh name="flat" inertia="shell" vertex="0 0 0 1 0 0 0 1 0 1 1 0" face="0 1 2 1 3 2"/></asset><worldbody>
    <geom type="mesh" mesh="flat" contype="0" conaffinity="0"/>
    <body mocap="true" pos="0 0 1"><body pos="0 0 0.5"><geom type="plane" size="1 1 1"/></body></body>
    <body name="a" pos="0 0 1.7"><freejoint/><geom size="0.1"/></body></worldbody></mujoco>""")
    state = jax.jit(js.set_control)(twins.state, twins.model, np.zeros(0, "float32"))
    data = mujoco.MjData(twins.m)
    ours, theirs = twins.of_body("a", twins.run(state, data, 0.5), data)
    assert ours == approx(theirs, abs=1e-3) and ours[2] == approx(1.6, abs=0.01)


def test_m12_urdf_joint_starts_at_zero_and_its_motor_keeps_to_its_speed():
    inertial = '<inertial><mass value="1"/><inertia ixx="1" iyy="1" izz="1" ixy="0" ixz="0" iyz="0"/></inertial>'
    state = js.load_model(f"""<robot name="r"><link name="a"/><link name="b">{inertial}</link>
    <joint name="j" type="prismatic"><parent link="a"/><child link="b"/><limit upper="0.04" velocity="0.1" effort="99"/>
    </joint></robot>""").build()
    state = js.set_joint(state, "j", target=1, motor_stiffness=1e3, motor_damping=10)
    early, late = (js.get_joint(js.advance(state, round(x / float(state.dt))), "j") for x in (0.2, 1))
    assert early.limits == approx((0, 0.04)) and (early.velocity, early.position) == approx((0.1, 0.02), rel=0.02)
    assert late.position == approx(0.04, abs=1e-4)
