"""Loaded models, with MuJoCo as the reference."""

import re
import warnings

import mujoco
import numpy as np
import pytest
from pytest import approx
from scipy.spatial.transform import Rotation

import jaxsleep as js
from jaxsleep.__main__ import main
from support.programs import ROOT

pytestmark = pytest.mark.xdist_group("models")

MODELS = ROOT.parent / "shared" / "data" / "models"
needs_models = pytest.mark.skipif(not MODELS.exists(), reason="MuJoCo's models are not in ../shared/data")
ARM, G = ROOT / "examples" / "warehouse_arm.xml", 9.81

# Each mechanism has a lane of its own along y. MuJoCo's constraints are made as hard as it allows.
GADGETS = f"""
<mujoco>
  <include file="{ARM}"/>
  <option timestep="0.001"/>
  <default>
    <geom size="0.05"/>
    <equality solref="0.002 1" solimp="0.999 0.9999 0.001"/>
    <tendon solreflimit="0.002 1"/>
    <default class="cube"><geom type="box" size="0.1 0.1 0.1"/></default>
  </default>
  <worldbody>
    <site name="post" pos="1 2 3" quat="0 1 0 0"/>
    <body name="tumbler" pos="0 2 9" euler="0.3 0.2 0.1">
      <joint type="free" damping="0.001"/>
      <inertial pos="0.02 0.03 0.01" quat="0.9 0.1 0.3 0.2" mass="2" diaginertia="0.02 0.03 0.04"/>
      <geom rgba="1 0 0 1"/>
      <body name="knob" pos="0.3 0 0.1" euler="0 0.5 0">
        <joint name="ball" type="ball" pos="-0.1 0 0" stiffness="0.5" damping="0.01" armature="0.001"/>
        <geom type="capsule" fromto="0 0 0 0.1 0.1 0" size="0.03"/>
        <body name="empty" pos="0.1 0.1 0">
          <body name="probe" pos="0.1 0 0">
            <joint name="slide" type="slide" axis="-1 2 0.5" ref="0.1" springref="0.15" stiffness="40"/>
            <joint name="twist" axis="-1 0 0" pos="0 0.05 0" ref="0.4" damping="0.01"/>
            <geom/><site name="tip" pos="0.05 0 0.02" euler="0 0 1"/>
          </body>
        </body>
      </body>
    </body>
    <body pos="0 4 2"><joint name="a" axis="0 1 0"/><geom pos="0.3 0 0"/></body>
    <body pos="0 4.5 2" gravcomp="0.5"><joint name="b" axis="0 1 0" ref="0.2"/><geom pos="0.2 0 0"/></body>
    <body pos="0 5 2"><joint name="c" type="slide" axis="0 0 1" frictionloss="1"/><geom/></body>
    <body pos="0 5.5 2"><joint name="d" type="slide" axis="0 0 1" actuatorfrcrange="-3 3"/><geom/></body>
    <body name="crank" pos="0 7 2"><joint name="crank" axis="0 1 0"/><geom pos="0.1 0 -0.1"/>
      <body name="rod" pos="0.2 0 -0.2"><joint name="rod" axis="0 1 0"/><geom pos="0.25 0 0"/></body>
    </body>
    <body name="rocker" pos="0.5 7 2"><joint name="rocker" axis="0 1 0"/><geom pos="0.1 0 -0.1"/></body>
    <body name="handle" mocap="true" pos="0 9 2"><geom contype="0" conaffinity="0"/>
      <body name="rider" pos="0 0 0.3"><geom/></body>
    </body>
    <body name="welded" pos="0.3 9 2" euler="0.2 0 0.4"><freejoint/><geom/></body>
    <geom name="ice" class="cube" size="2 0.4 0.1" pos="0 11 -0.1" condim="1" friction="0.9"/>
    <body name="skate" pos="0 10.8 0.1"><freejoint/><geom class="cube" condim="1"/></body>
    <body name="boot" pos="0 11.2 0.1"><freejoint/><geom class="cube" friction="0.2"/></body>
    <geom name="shelf" class="cube" size="1 0.4 0.1" pos="0 13 -0.1" contype="2" conaffinity="0"/>
    <body name="caught" pos="-0.5 13 0.1"><freejoint/><geom class="cube" contype="0" conaffinity="6"/></body>
    <body name="missed" pos="0 13 0.1"><freejoint/><geom class="cube" contype="2" conaffinity="1"/></body>
    <body name="excluded" pos="-0.5 13 0.3"><freejoint/><geom class="cube" contype="4" conaffinity="0"/></body>
  </worldbody>
  <contact><exclude body1="caught" body2="excluded"/></contact>
  <tendon>
    <fixed name="cord" range="-0.1 0.05" stiffness="20" damping="0.5" springlength="0.02">
      <joint joint="c" coef="-1"/><joint joint="d" coef="0.5"/>
    </fixed>
  </tendon>
  <equality>
    <joint joint1="a" joint2="b" polycoef="0 0.5 0.2 0 0"/>
    <connect name="pin" body1="rod" body2="rocker" anchor="0.5 0 0"/>
    <weld name="grasp" body1="welded" body2="handle" anchor="0.1 0 0"/>
  </equality>
  <actuator>
    <position joint="twist" kp="0.3" gear="2" ctrlrange="-0.2 0.2"/>
    <velocity joint="twist" kv="0.02"/>
    <motor joint="d" gear="-20"/>
    <motor joint="slide" forcerange="-0.1 0.05"/>
  </actuator>
  <keyframe><key name="start" time="2"/></keyframe>
</mujoco>
"""


def loaded(path, **keywords):
    scene = js.load_model(path, **keywords)
    return scene.build(), scene.models[0], mujoco.MjModel.from_xml_path(str(path))


def run(state, seconds):
    for _ in range(round(seconds / float(state.dt))):
        state = js.step(state)
    js.check(state)
    return state


def posed(m, qpos, qvel=None, control=0):
    data = mujoco.MjData(m)
    data.qpos, data.qvel, data.ctrl = qpos, np.zeros(m.nv) if qvel is None else qvel, control
    mujoco.mj_forward(m, data)
    return data


@pytest.fixture(scope="module")
def gadgets(tmp_path_factory):
    (path := tmp_path_factory.mktemp("gadgets") / "gadgets.xml").write_text(GADGETS)
    return loaded(path, contacts="rigid")


def matrices(quaternions):
    return Rotation.from_quat(np.asarray(quaternions), scalar_first=True).as_matrix().reshape(-1, 9)


def check_inertias(state, model, m):
    view, axes = js.get_body(state, model.bodies[1:]), matrices(m.body_iquat[1:]).reshape(-1, 3, 3)
    assert view.mass == approx(m.body_mass[1:], rel=1e-4, abs=1e-8)
    assert view.center_of_mass == approx(m.body_ipos[1:], abs=1e-6)
    assert view.inertia == approx(axes * m.body_inertia[1:, None] @ axes.mT, rel=1e-4, abs=1e-8)


def test_model_keeps_order_names_inertias_colours_and_keyframes(gadgets):
    state, model, m = gadgets
    check_inertias(*gadgets)
    assert js.get_coordinates(state, model)[0] == approx(m.qpos0, abs=1e-6) and state.dt == approx(0.001)
    assert js.get_body(state, "knob").mass == js.get_body(state, model.bodies[m.body("knob").id]).mass
    assert js.get_joint(state, [model.joints[m.joint("twist").id], "slide"]).position == approx((0.4, 0.1))
    assert state.bodies.color[model.bodies[m.body("tumbler").id].index].tolist() == [255, 0, 0, 255]
    assert model.keyframes["start"].time == 2 and model.keyframes[0].qpos == approx(m.qpos0)
    assert model.actuators[7] == "gripper" and model.control_range[8:10].tolist() == [[-0.2, 0.2], [-np.inf, np.inf]]


@pytest.mark.parametrize("seed", range(3))
def test_any_coordinates_give_mujocos_poses_and_velocities_and_come_back(gadgets, seed):
    (state, model, m), random = gadgets, np.random.default_rng(seed)
    mujoco.mj_integratePos(m, qpos := m.qpos0.copy(), random.normal(size=m.nv), 0.7)
    data = posed(m, qpos, qvel := random.normal(size=m.nv))
    state = js.set_coordinates(state, model, qpos, qvel)
    bodies, sites = js.get_body(state, model.bodies[1:]), js.get_site(state, model.sites)
    assert bodies.position == approx(data.xpos[1:], abs=1e-5) and sites.position == approx(data.site_xpos, abs=1e-5)
    assert matrices(bodies.orientation) == approx(data.xmat[1:], abs=1e-5)
    assert matrices(sites.orientation) == approx(data.site_xmat, abs=1e-5)
    mujoco.mj_objectVelocity(m, data, mujoco.mjtObj.mjOBJ_SITE, m.site("tip").id, twist := np.zeros(6), 0)
    assert np.r_[js.get_site(state, "tip").angular_velocity, js.get_site(state, "tip").velocity] == approx(
        twist, abs=1e-4
    )
    assert np.concatenate(js.get_coordinates(state, model)) == approx(np.r_[qpos, qvel], abs=1e-5)


def test_trees_tendons_equalities_and_actuators_move_as_in_mujoco(gadgets):
    (state, model, m), qvel = gadgets, np.zeros(gadgets[2].nv)
    tumbling = slice(m.body("tumbler").dofadr[0], m.joint("a").dofadr[0])
    qvel[tumbling] = np.random.default_rng(0).normal(size=11) * 2
    control = np.r_[0.2, 0.1, 0, 0.3, 0, 0.1, 0.1, 0.02, 0.5, 1, -0.7, 1]
    data, fine = posed(m := m.__copy__(), m.qpos0, qvel, control), 10
    m.opt.timestep /= fine
    state = js.set_control(js.set_coordinates(state, model, None, qvel), model, control)
    for _ in range(5):
        state = run(state, 0.1)
        mujoco.mj_step(m, data, 100 * fine)
        assert js.get_coordinates(state, model)[0] == approx(data.qpos, abs=0.01)


def test_arm_holds_its_tip_where_mujoco_does_and_sleeps_under_a_repeated_control(gadgets):
    (state, model, m), pose = gadgets, [0.4, 0.9, -0.3, 0.8, 0.5, 0.6, 0.2]
    data = posed(m, np.r_[pose, m.qpos0[7:]], control=np.r_[pose, np.zeros(5)])
    assert m.body("link1").subtreemass == approx(18)
    state = run(js.set_control(js.set_coordinates(state, model, data.qpos), model, data.ctrl), 1.2)
    aimed = data.site("grip").xpos.copy()
    mujoco.mj_step(m, data, 1200)
    assert js.get_site(state, "grip").position == approx(data.site("grip").xpos, abs=1e-4)
    assert np.linalg.norm(aimed - data.site("grip").xpos) > 0.005  # it does sag
    assert not js.get_body(js.set_control(state, model, data.ctrl), "hand").awake
    assert js.get_body(js.set_control(state, model, data.ctrl + 1e-3), "hand").awake


def test_friction_is_the_greater_unless_both_geoms_are_frictionless(gadgets):
    state = run(js.set_body(gadgets[0], ["skate", "boot"], velocity=(2, 0, 0)), 0.1)
    view = js.get_body(state, ["skate", "boot", "ice"])
    assert view.velocity[:2, 0] == approx((2, 2 - 0.9 * G * 0.1), rel=0.01) and view.friction == approx((1, 0.2, 0.9))


def test_mocap_body_carries_what_rides_on_it_and_what_is_welded_to_it(gadgets):
    state = run(js.set_body(gadgets[0], "handle", velocity=(0, 0, 1)), 0.2)
    assert js.get_body(state, ["rider", "welded"]).position == approx(np.array([(0, 9, 2.5), (0.3, 9, 2.2)]), abs=1e-3)
    assert js.get_body(run(js.remove_joint(state, "grasp"), 0.1), "welded").velocity[2] == approx(1 - G / 10, abs=0.01)


def test_tree_of_a_model_is_removed_whole_or_not_at_all(gadgets):
    state = gadgets[0]
    for edit in (
        lambda: js.remove_joint(state, "ball"),
        lambda: js.remove(state, "knob"),
        lambda: js.remove(state, "base"),
    ):
        with pytest.raises(ValueError, match="cannot be taken apart"):
            edit()
    state = run(js.remove(state, ["tumbler", "knob", "empty", "probe"]), 0.01)
    assert not js.is_valid(state, "knob") and not js.get_site(state, "tip").position.any()


def test_wrong_vectors_are_explained(gadgets):
    state, model, m = gadgets
    with pytest.raises(ValueError, match=r"control of the model must have shape \(12,\)"):
        js.set_control(state, model, [0, 1])
    with pytest.raises(ValueError, match="quaternion"):
        js.set_coordinates(state, model, np.zeros(m.nq))
    with pytest.raises(TypeError, match="scene.models"):
        js.get_coordinates(state, m)


def test_models_take_a_pose_and_a_prefix_and_a_clash_changes_nothing():
    scene = js.Scene()
    with warnings.catch_warnings(action="error"):
        scene.add_model(ARM)
    with pytest.raises(ValueError, match="warehouse_arm.xml.*already taken.*prefix"):
        scene.add_model(ARM)
    second = scene.add_model(ARM, (1, 2, 0), orientation=(1, 0, 1, 0), prefix="other/")
    state = js.set_coordinates(scene.build(), second, np.zeros(9))
    assert len(state.bodies.mass) == 20 and scene.models[1] is second
    assert js.get_site(state, ["grip", "other/grip"]).position == approx(
        np.array([(0, 0, 1.35), (2.35, 2, 0)]), abs=1e-5
    )


def test_urdf_with_a_mesh_and_a_height_field_become_shapes_in_their_places(tmp_path):
    corners = "".join(f"v {x} {y} {z}\n" for x, y, z in [(1, 0, 0), (1.2, 0, 0), (1, 0.2, 0), (1, 0, 0.2)])
    (tmp_path / "wedge.obj").write_text(corners + "f 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n")
    (tmp_path / "a.urdf").write_text(
        '<robot name="r"><link name="stand"/><link name="arm"><collision><geometry><mesh filename="wedge.obj"/>'
        '</geometry></collision></link><joint name="turn" type="revolute"><parent link="stand"/><child link="arm"/>'
        '<axis xyz="0 0 1"/><limit lower="-1" upper="2" effort="7" velocity="1"/></joint></robot>'
    )
    (tmp_path / "b.xml").write_text(
        '<mujoco><asset><hfield name="h" nrow="2" ncol="3" size="2 1 0.5 0.1" elevation="0 0.5 1 0 0.25 0.5"/></asset>'
        '<worldbody><geom type="hfield" hfield="h" pos="0 5 0"/></worldbody></mujoco>'
    )
    scene = js.Scene()
    with pytest.warns(UserWarning, match="a.urdf.*without mass.*'arm'") as caught:
        scene.add_model(tmp_path / "a.urdf"), scene.add_model(tmp_path / "b.xml")
    state, m = scene.build(), mujoco.MjModel.from_xml_path(str(tmp_path / "b.xml"))
    view, origins = (
        js.get_joint(state, "turn"),
        np.array([(1.05, 0.05, 1), (2, 5.999, 1), (1.999, 4.001, 1)]) - (0.001, 0, 0),
    )
    assert [w.filename for w in caught] == [__file__] and (*view.limits, view.max_force) == (-1, 2, 7)
    theirs = [mujoco.mj_rayHfield(m, posed(m, []), 0, at, np.array([0, 0, -1.0])) for at in origins[1:]]
    assert js.cast_ray(state, origins, (0, 0, -1)).distance == approx([0.899, *theirs], abs=2e-3)


@needs_models
@pytest.mark.slow
def test_humanoid_moves_as_in_mujoco_and_sleeps_once_it_has_fallen(tmp_path, capsys):
    text = (MODELS / "humanoid.xml").read_text("utf-8").replace('<option timestep="0.005"/>', "")
    options = '<option timestep="0.0002" integrator="implicitfast"><flag limit="disable" contact="disable"/></option>'
    (tmp_path / "loose.xml").write_text(re.sub("(?=<visual>)", options, text))
    (state, model, m), random = loaded(tmp_path / "loose.xml"), np.random.default_rng(0)
    check_inertias(state, model, m)
    data = posed(m, m.qpos0)
    for _ in range(10):
        data.ctrl = random.uniform(-1, 1, m.nu)
        state = run(js.set_control(state, model, data.ctrl), 0.025)
        mujoco.mj_step(m, data, 125)
        assert js.get_coordinates(state, model)[0] == approx(data.qpos, abs=0.02)

    options = "--contacts", "rigid", "--seconds", "10", "--html", str(tmp_path / "run.html")
    main(["run", str(MODELS / "humanoid.xml"), *options])
    output = capsys.readouterr()
    assert re.search(r" 1\.0\d s +16 awake.*10\.00 s +0 awake", output.out, re.S) and not output.err
    assert "0 of 16 awake" in (tmp_path / "run.html").read_text("utf-8")


def tilts_and_wakes(name, seconds):
    state, model, _ = loaded(MODELS / name)
    views = [js.get_body(state, model.bodies[1:])]
    for _ in range(4 * seconds):
        views.append(js.get_body(state := js.advance(state, round(0.25 / float(state.dt))), model.bodies[1:]))
    js.check(state)
    upright = np.array([matrices(view.orientation)[:, 8] for view in views])
    return upright, *(np.array([getattr(view, name) for view in views]) for name in ("awake", "position"))


@needs_models
@pytest.mark.slow
def test_dominoes_all_fall_and_only_the_wave_is_awake():
    upright, awake, _ = tilts_and_wakes("dominos.xml", 12)
    fallen = upright < 0.7
    assert fallen[40].sum() == 96 and not awake[48].any()
    assert awake[4].sum() < 15 and (fallen[16] & ~awake[16]).sum() >= 15


@needs_models
@pytest.mark.slow
def test_stonehenge_stands_asleep_until_the_ball_arrives():
    _, awake, position = tilts_and_wakes("stonehenge.xml", 6)
    assert awake[:, 0].all() and not awake[4:15, 1:].any() and awake[18, 1:].any()
    assert position[14, 1:] == approx(position[0, 1:], abs=0.01) and abs(position[24] - position[0])[1:].max() > 1
