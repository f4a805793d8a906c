"""Joints that hold, floating robots that keep their momentum, and contacts that converge on articulations."""

import json
import sys
import warnings
from pathlib import Path

import jax
import mujoco
import numpy as np
import pytest
from pytest import approx
from scipy.spatial.transform import Rotation

import jaxsleep as js
from support.beside_mujoco import Twins, needs_go1
from support.joint_scenes import G, both_ways
from support.programs import ROOT, WITH_XLA, python, stays_on_the_device
from support.robots import GRIPPER, MOCAP_HAND, links_in_a_row, random_tree

pytestmark = pytest.mark.xdist_group("robots")
GO1 = ROOT.parent / "shared" / "data" / "go1" / "go1.xml"


def loaded(folder, text, name="robot.xml", **keywords):
    (path := folder / name).write_text(text)
    with warnings.catch_warnings(action="ignore"):
        return js.load_model(path, **keywords)


def track(state, steps, every):
    """Returns the last state, and the positions of all bodies after every so many steps."""
    places = []
    for _ in range(steps // every):
        places.append(np.asarray((state := js.advance(state, every)).bodies.position))
    js.check(state)
    return state, np.array(places)


def momenta(state, links):
    view = jax.device_get(js.get_body(state, links))
    axes = Rotation.from_quat(view.orientation, scalar_first=True).as_matrix()
    spins = axes @ view.inertia @ axes.mT @ view.angular_velocity[..., None]
    linear = view.mass[:, None] * view.velocity
    return linear.sum(0), (np.cross(view.position, linear) + spins[..., 0]).sum(0)


@pytest.mark.parametrize(("stiffness", "damping"), [(30, 3), (300, 10), (3000, 30), (3000, 3)])
@pytest.mark.slow
def test_floating_robot_does_not_swim(stiffness, damping):
    scene, random = js.Scene(dt=0.002, gravity=(0, 0, 0)), np.random.default_rng(0)
    links = scene.add_body(js.Box((0.15, 0.02, 0.02)), [(0.3 * i, 0, 0) for i in (-1, 0, 1)], mass=1, collision_mask=0)
    motor = js.Motor(stiffness=stiffness, damping=damping)
    joints = [
        scene.add_joint(js.HingeJoint(axis, motor=motor), links[i], links[i + 1], anchor=(0.3 * i - 0.15, 0, 0))
        for i, axis in enumerate([(0, 0, 1), (0, 1, 0)])
    ]
    state = scene.build()
    for _ in range(50):
        state = js.advance(js.set_joint(state, joints, target=random.uniform(-1.5, 1.5, 2)), 50)
        assert np.linalg.norm(js.get_body(state, links).position.mean(0)) < 0.005
        assert np.concatenate(momenta(state, links)) == approx(np.zeros(6), abs=0.005)
    assert np.abs(js.get_joint(state, joints).position).max() > 0.1


@both_ways
@pytest.mark.parametrize("stiffness", [10, 1e4])
@pytest.mark.slow
def test_light_finger_rests_at_its_limits_under_strong_servos(stiffness, reduced):
    scene, hinge = js.Scene(dt=0.002), js.HingeJoint((0, 1, 0), limits=(-0.5, 0.5), motor=js.Motor(stiffness=stiffness))
    links, joints = links_in_a_row(scene, hinge, 0.04, [0.02] * 3, reduced)
    state = js.advance(js.set_joint(scene.build(), joints, target=np.array([1.5, -1.5, 1.5])), 1000)
    assert js.get_joint(state, joints).position == approx((0.5, -0.5, 0.5), abs=0.02)
    assert not js.get_body(state, links).awake.any()


@pytest.mark.parametrize("force", [5, 30, 50])
@pytest.mark.slow
def test_pads_of_a_gripper_with_mimic_joints_stay_parallel_and_hold_a_block(tmp_path, force):
    scene = loaded(tmp_path, GRIPPER, "gripper.urdf")
    block = scene.add_body(js.Box((0.02, 0.01, 0.01)), (0, 0, 0.08), mass=0.1, friction=1, gravity_scale=0)
    # Each pad goes on a circle of 6 cm, and the motor drives both.
    state = js.set_joint(scene.build(), "drive", motor_damping=10, target_velocity=1, max_force=2 * force * 0.06)
    state = js.advance(state, 500)
    held = np.asarray(js.get_body(state, block).position)
    state = js.advance(js.set_body(state, block, gravity_scale=1), 1000)
    tilts = 2 * np.arcsin(js.get_body(state, ["left_pad", "right_pad"]).orientation[:, 2])
    assert np.abs(tilts).max() < 0.02 and abs(tilts[0] - tilts[1]) < 0.02
    assert abs(js.contact_force(state, block, "left_pad")[0]) == approx(force, rel=0.05)
    assert js.get_body(state, block).position == approx(held, abs=2e-4)


@both_ways
def test_light_chain_that_is_let_go_level_keeps_its_heavy_end(reduced):
    scene = js.Scene()
    links, _ = links_in_a_row(scene, js.HingeJoint((0, 1, 0)), 0.1, [0.1] * 11 + [100], reduced)
    _, places = track(scene.build(), 1200, 2)
    reach = np.linalg.norm(places[:, links[-1].index], axis=1)
    assert reach.max() < 1.155 and places[:, links[-1].index, 2].min() < -1.14  # 1.15 m is the straight chain
    assert places[:, links[-1].index, 2].max() < 0.01


@both_ways
def test_limits_of_a_falling_chain_hold(reduced):
    scene = js.Scene()
    _, joints = links_in_a_row(scene, js.HingeJoint((0, 1, 0), limits=(-0.1, 0.1)), 0.1, [0.1] * 12, reduced)
    state = scene.build()
    for _ in range(240):
        assert np.abs(js.get_joint(state := js.advance(state, 2), joints).position).max() < 0.12
    assert js.get_joint(state, joints).position == approx(np.full(12, 0.1), abs=0.002)


@both_ways
@pytest.mark.parametrize("bound", ["friction", "motor"])
def test_twice_the_needed_friction_or_motor_force_holds_a_chain_level(bound, reduced):
    scene, torque = js.Scene(), 2 * 1.2 * G * 0.6
    settings = {"friction": torque} if bound == "friction" else {"motor": js.Motor(damping=1e6, max_force=torque)}
    links, _ = links_in_a_row(scene, js.HingeJoint((0, 1, 0), **settings), 0.1, [0.1] * 12, reduced)
    assert np.abs(track(scene.build(), 720, 8)[1][:, links[-1].index, 2]).max() < 0.01


@pytest.mark.slow
def test_hand_that_is_welded_to_a_mocap_body_lifts_its_cube(tmp_path):
    scene = loaded(tmp_path, MOCAP_HAND, contacts="rigid")
    state = js.advance(js.set_control(scene.build(), scene.models[0], [20, 20]), 250)
    for i in range(1, 21):
        state = js.advance(js.set_body(state, "mocap", position=(0, 0, 0.1 + 0.01 * i)), 25)
    view = js.get_body(js.advance(state, 250), ["hand", "cube"])
    assert view.position == approx(np.array([(0, 0, 0.3), (0, 0, 0.22)]), abs=0.002)


@pytest.mark.slow
def test_cube_slips_in_a_compliant_hand_as_far_as_in_mujoco():
    twins = Twins.of(MOCAP_HAND)
    state, data = twins.posed(control=20)
    state = twins.run(state, data, 0.5)
    for height in 0.1 + 0.01 * np.arange(1, 21):
        data.mocap_pos[0, 2] = height
        state = twins.run(js.set_body(state, "mocap", position=(0, 0, height)), data, 0.05)
    cube = js.get_body(twins.run(state, data, 0.5), "cube").position
    assert cube == approx(data.body("cube").xpos, abs=5e-4) and cube[2] > 0.2


def standing_go1(slope, contacts):
    gravity = G * np.sin(slope), 0, -G * np.cos(slope)
    with warnings.catch_warnings(action="ignore"):
        scene = js.load_model(GO1, sleep=js.Sleep(enabled=False), gravity=gravity, contacts=contacts)
    model = scene.models[0]
    home = model.keyframes["home"]
    state = js.set_control(js.set_coordinates(scene.build(), model, home.qpos), model, home.ctrl)
    return js.advance(state, 1000), model


@needs_go1
@pytest.mark.parametrize("slope", [0, 0.2])
@pytest.mark.slow
def test_quadruped_on_the_contacts_of_its_file_creeps_as_far_as_in_mujoco(slope):
    (state, model), m = standing_go1(slope, "file"), mujoco.MjModel.from_xml_path(str(GO1))
    m.opt.gravity, m.opt.iterations, data = np.asarray(state.gravity), 100, mujoco.MjData(m)
    mujoco.mj_resetDataKeyframe(m, data, m.key("home").id)
    mujoco.mj_step(m, data, 6000)
    assert js.get_coordinates(js.advance(state, 5000), model)[0][:3] == approx(data.qpos[:3], abs=1e-3)


@needs_go1
@pytest.mark.parametrize("slope", [0, 0.2])
@pytest.mark.slow
def test_quadruped_stands_without_creeping(slope):
    state, _ = standing_go1(slope, "rigid")
    later = js.advance(state, 5000)
    assert js.get_body(later, "trunk").position[2] > 0.2
    assert later.bodies.position == approx(np.asarray(state.bodies.position), abs=1e-4)
    assert not js.advance(later.replace(sleep=js.Sleep()), 500).bodies.awake.any()


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_random_tree_moves_freely_as_in_mujoco(tmp_path, seed):
    random = np.random.default_rng(seed)
    scene = loaded(tmp_path, text := random_tree(random), solver_substeps=4)
    m, model = mujoco.MjModel.from_xml_string(text), scene.models[0]
    m.opt.timestep, m.opt.integrator = m.opt.timestep / 4, mujoco.mjtIntegrator.mjINT_RK4
    data = mujoco.MjData(m)
    mujoco.mj_integratePos(m, data.qpos, random.normal(size=m.nv), 0.5)
    data.qvel = random.normal(size=m.nv)
    state = js.advance(js.set_coordinates(scene.build(), model, data.qpos, data.qvel), 300)
    mujoco.mj_step(m, data, 1200)
    mujoco.mj_kinematics(m, data)
    assert js.get_body(state, model.bodies[1:]).position == approx(data.xpos[1:], abs=0.002)
    assert js.get_coordinates(state, model)[1] == approx(data.qvel, abs=0.01 * np.abs(data.qvel).max())


@both_ways
@pytest.mark.parametrize("joint", [js.HingeJoint((0, 1, 0)), js.BallJoint()], ids=["hinges", "balls"])
def test_whip_gains_no_energy(joint, reduced):
    scene = js.Scene()
    links, _ = links_in_a_row(scene, joint, 0.1, [0.1] * 12, reduced)
    state = scene.build()
    for _ in range(150):
        view = jax.device_get(js.get_body(state := js.advance(state, 16), links))
        assert (G * view.position[:, 2] + (view.velocity**2).sum(1) / 2).mean() < 0.01 * G


@both_ways
@pytest.mark.parametrize("seed", range(6))
def test_random_row_of_links_keeps_its_limits_and_gains_no_energy(seed, reduced):
    random, scene = np.random.default_rng(seed), js.Scene()
    masses, most = 10 ** random.uniform(-1.5, 0.5, 12), random.uniform(0.05, 0.6, 12)
    links, joints = links_in_a_row(scene, js.HingeJoint((0, 1, 0)), 0.1, masses, reduced)
    brakes = {name: random.choice([0, 0.1, 3], 12) * random.random(12) for name in ("friction", "max_force")}
    state = js.set_joint(scene.build(), joints, limits=np.c_[-most, most], motor_damping=1000, **brakes)
    for _ in range(120):
        view = jax.device_get(js.get_body(state := js.advance(state, 4), links))
        kinetic = (view.velocity**2).sum(1) + view.angular_velocity[:, 1] ** 2 * (0.1**2 + 0.02**2) / 12
        assert masses @ (G * view.position[:, 2] + kinetic / 2) < 0.01 * masses.sum() * G
        assert (np.abs(js.get_joint(state, joints).position) < most + 0.02).all()


@pytest.mark.slow
def test_robots_of_many_shapes_move_in_one_scene_as_they_do_alone(tmp_path):
    together, alone = js.Scene(dt=0.001), []
    for seed in range(7):  # more shapes than get lanes of their own
        scene = loaded(tmp_path, random_tree(np.random.default_rng(seed)))
        together.add_model(tmp_path / "robot.xml")
        alone.append(js.get_coordinates(js.advance(scene.build(), 300), scene.models[0])[0])
    state = js.advance(together.build(), 300)
    for model, qpos in zip(together.models, alone, strict=True):
        assert js.get_coordinates(state, model)[0] == approx(np.asarray(qpos), abs=1e-4)


def gripping(folder):
    """The gripper closes on a block, and a chain falls into its limits."""
    scene = loaded(folder, GRIPPER, "gripper.urdf")
    scene.add_body(js.Box((0.02, 0.01, 0.01)), (0, 0, 0.08), mass=0.1, friction=1, gravity_scale=0)
    links_in_a_row(scene, js.HingeJoint((0, 1, 0), limits=(-0.1, 0.1)), 0.1, [0.1] * 2, False)
    return js.set_joint(scene.build(), "drive", motor_damping=10, target_velocity=1, max_force=1)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_robots_lower_for_accelerators(tmp_path, platform):
    traced = jax.jit(jax.vmap(js.step)).trace(js.replicate(gripping(tmp_path), 64))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.while" in text and stays_on_the_device(text)


@pytest.mark.slow
def test_program_for_accelerators_moves_robots_as_native_code_does(tmp_path):
    theirs = json.loads(python(__file__, str(tmp_path), **WITH_XLA))
    assert js.advance(gripping(tmp_path), 150).bodies.position == approx(np.array(theirs), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_gradient_of_a_random_tree_agrees_with_differences_in_mujoco(tmp_path, seed):
    random = np.random.default_rng(seed)
    scene = loaded(tmp_path, text := random_tree(random))
    m, model, start = mujoco.MjModel.from_xml_string(text), scene.models[0], scene.build()
    m.opt.integrator, (qvel, direction) = mujoco.mjtIntegrator.mjINT_RK4, random.normal(size=(2, m.nv))

    def ours(qvel):
        end = js.advance(js.set_coordinates(start, model, None, qvel), 200)
        return js.get_body(end, model.bodies[-1]).position.sum()

    def theirs(qvel):
        data = mujoco.MjData(m)
        data.qvel = qvel
        mujoco.mj_step(m, data, 200)
        mujoco.mj_kinematics(m, data)
        return data.xpos[-1].sum()

    difference = (theirs(qvel + 1e-5 * direction) - theirs(qvel - 1e-5 * direction)) / 2e-5
    assert np.asarray(jax.grad(ours)(qvel.astype("float32"))) @ direction == approx(difference, rel=0.01, abs=1e-3)


if __name__ == "__main__":
    print(json.dumps(js.advance(gripping(Path(sys.argv[1])), 150).bodies.position.tolist()))


HIP = """<robot name="leg">{}<joint name="hip" type="continuous"><parent link="base"/><child link="hip"/>
<origin xyz="0.1 0 0"/><axis xyz="1 0 0"/></joint><joint name="knee" type="continuous"><parent link="hip"/>
<child link="thigh"/><origin xyz="0 0.02 0"/><axis xyz="1 0 0"/></joint></robot>""".format(
    "".join(
        f"""<link name="{name}"><inertial><mass value="0.1"/><inertia ixx="1e-4" iyy="1e-4" izz="1e-4" ixy="0" ixz="0"
        iyz="0"/></inertial><collision><geometry><box size="{size}"/></geometry></collision></link>"""
        for name, size in {"base": "0.2 0.2 0.2", "hip": "0.04 0.04 0.04", "thigh": "0.04 0.04 0.04"}.items()
    )
)


def test_links_of_a_urdf_that_overlap_as_it_is_built_leave_each_other_alone(tmp_path):
    state = loaded(tmp_path, HIP, "robot.urdf", gravity=(0, 0, 0)).build()
    state = js.advance(js.set_joint(state, ["hip", "knee"], velocity=[0, 1]), 100)
    assert js.get_joint(state, ["hip", "knee"]).velocity == approx([0, 1], abs=1e-3)
