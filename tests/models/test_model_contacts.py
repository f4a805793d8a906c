"""Contacts, limits and equalities as a model file gives them. MuJoCo gives each right value."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from pytest import approx

import jaxsleep as js
from support.beside_mujoco import Twins

pytestmark = pytest.mark.xdist_group("model_contacts")
G = 9.81

# Each case has a floor of its own, and a body that starts 5 cm above it: the attributes of the two geoms.
CASES = {
    "plain": ("", ""),
    "priority": ('friction="0.4" priority="1"', 'friction="1"'),
    "greater friction": ('friction="0.2"', 'friction="0.5"'),
    "frictionless": ('condim="1"', 'condim="1"'),
    "frictionless by priority": ("", 'condim="1" priority="2"'),
    "soft": ('solref="0.08 1"', 'solref="0.04 0.5" solimp="0.5 0.8 0.02 0.3 3"'),
    "soft by priority": ('solref="0.1 1" solimp="0.1 0.7 0.05 0.5 1.5" priority="1"', ""),
    "bouncy": ("", 'solref="-3000 -10"'),
    "margin": ('margin="0.02" friction="0.3"', 'margin="0.01" gap="0.03" friction="0.3"'),
    "paired": ('contype="0" conaffinity="0"', 'contype="0" conaffinity="0"'),
    "paired over the geoms": ('friction="2"', 'solref="0.2 1"'),
    "rolling": ('friction="1 0.05 0.03"', 'type="sphere" condim="6" friction="1 0 0"'),
    "not rolling": ('friction="1 0.05 0.03"', 'type="sphere"'),
}
SLIDING = [name for name in CASES if name != "rolling"]
LANES = "".join(
    f'<geom name="floor {name}" size="9 0.4 0.5" pos="0 {i} -0.5" {floor}/>'
    f'<body name="{name}" pos="0 {i} 0.15"><freejoint/><geom name="foot {name}" mass="1" {own}/></body>'
    for i, (name, (floor, own)) in enumerate(CASES.items())
)
PAIRS = """<pair geom1="floor paired" geom2="foot paired" friction="0.3 0.3"/>
<pair geom1="floor paired over the geoms" geom2="foot paired over the geoms" friction="0.2 0.2" margin="0.01"/>"""
MECHANISMS = """
<body name="limit" pos="0 -1 1"><joint axis="0 1 0" range="-10 10" solreflimit="0.1 1"/><geom pos="0.3 0 0"/></body>
<body name="outside" pos="0 -2 1"><joint axis="0 1 0" range="30 70" margin="0.1"/><geom pos="0.3 0 0"/></body>
<body name="cone" pos="0 -3 1"><joint type="ball" range="0 20" solreflimit="0.1 1"/><geom pos="0.3 0 0"/></body>
<body name="creeping" pos="0 -4 1"><joint type="slide" frictionloss="99" solimpfriction="0.5 0.5 1"/><geom/></body>
<body name="hung" pos="0 -5 1"><freejoint/><geom/></body>
<body name="welded" pos="0 -6 1"><freejoint/><geom pos="0.2 0 0"/></body>
<body name="geared" pos="0 -7 1"><joint name="gear" type="slide"/><geom/></body>
<body name="damped" pos="0 -8 1"><joint type="free" damping="1"/><geom type="sphere" pos="0.2 0 0" mass="1"/></body>
<body name="unslept" pos="0 -9 1" sleep="init"><freejoint/><geom/></body>"""
EQUALITIES = """<connect body1="hung" anchor="0 0 0.3" solref="0.2 1"/><weld body1="welded" solref="0.1 1"/>
<joint joint1="gear" solref="0.2 0.5" solimp="0.5 0.5 1"/>"""


def yard(options=""):
    return f"""<mujoco><option {options}/><default><geom type="box" size="0.1 0.1 0.1"/></default>
    <worldbody>{LANES}{MECHANISMS}</worldbody><contact>{PAIRS}</contact><equality>{EQUALITIES}</equality></mujoco>"""


def thrown(twins, seconds=0.5):
    """Every body on a floor starts at 2 m/s along it."""
    qvel = np.zeros(twins.m.nv)
    qvel[: 6 * len(CASES) : 6] = 2
    state, data = twins.posed(qvel=qvel)
    return twins, twins.run(state, data, seconds), data


@pytest.fixture(scope="module")
def twins():
    return Twins.of(yard())


@pytest.fixture(scope="module")
def ended(twins):
    return thrown(twins)


@pytest.mark.parametrize("name", SLIDING)
def test_body_lands_and_slides_as_in_mujoco(ended, name):
    ours, theirs = ended[0].of_body(name, *ended[1:])
    assert ours[:3] == approx(theirs[:3], abs=0.02) and ours[2] == approx(theirs[2], abs=0.002)


def test_one_geoms_condim_brings_out_the_others_rolling_friction(ended):
    """It does not share a cone with the sliding friction, so it has the value of mechanics: μ g / 1.4 r."""
    early, late = (js.get_body(x, "rolling").velocity[0] for x in (thrown(ended[0], 0.3)[1], ended[1]))
    assert (early - late) / 0.2 == approx(0.03 * G / 0.14, rel=0.02)


@pytest.mark.parametrize("name", ["limit", "outside", "cone", "creeping", "hung", "welded", "geared", "unslept"])
def test_mechanism_gives_way_as_in_mujoco(ended, name):
    ours, theirs = ended[0].of_body(name, *ended[1:])
    assert ours == approx(theirs, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("options", ['cone="elliptic" impratio="3"', 'solmix="series" fricmix="min"'])
def test_other_cones_and_mixing_rules(options):
    twins, state, data = thrown(Twins.of(yard(options)))
    for name in SLIDING:
        ours, theirs = twins.of_body(name, state, data)
        assert ours[:3] == approx(theirs[:3], abs=0.02), name


def test_m1_and_m2_feet_stand_on_their_pair_and_priority_decides_friction(twins):
    state = js.advance(twins.state, 250).replace(gravity=(7, 0, -G))
    early = js.advance(state, 100)
    speeds = [js.get_body(x, ["paired", "priority"]).velocity[:, 0] for x in (early, js.advance(early, 250))]
    assert (speeds[1] - speeds[0]) / 0.5 == approx([7 - 0.3 * G, 3.08], abs=0.1)
    assert js.get_body(early, "paired").position[2] == approx(0.1, abs=0.003)


def test_m6_free_joint_is_damped_at_its_origin(twins):
    state, data = twins.posed()
    ours, theirs = twins.of_body("damped", twins.run(state, data, 1), data)
    assert ours == approx(theirs, abs=0.01) and np.degrees(2 * np.arccos(ours[3])) == approx(37, abs=1)


def test_resting_bodies_sleep_at_the_depth_of_their_springs(twins):
    state, data = twins.posed()
    state = twins.run(state, data, 2)
    view = js.get_body(state, ["plain", "soft by priority", "margin"])
    assert not view.awake.any()
    assert view.position[:, 2] == approx(
        [data.body(x).xpos[2] for x in ("plain", "soft by priority", "margin")], abs=2e-4
    )
    assert js.contact_force(state, "foot plain", "floor plain") == approx([0, 0, G], abs=0.01)
    assert not js.contact_force(state, "foot plain", "foot soft").any()


def test_geoms_are_edited_by_name_and_by_world(twins):
    def slid(friction):
        state = js.set_collider(js.advance(twins.state, 150), "floor priority", friction=friction)
        return js.get_body(js.advance(js.set_body(state, "priority", velocity=(2, 0, 0)), 150), "priority").velocity[0]

    assert [slid(0.1), slid(0.3)] == approx([2 - 0.03 * G, 2 - 0.09 * G], abs=0.1)
    part = twins.model.geoms[twins.m.geom("foot soft").id]
    assert js.get_body(js.set_collider(twins.state, part, friction=0.25), "soft").friction == 0.25
    with pytest.raises(ValueError, match="'foot sofd' is not a geom.*'foot soft'"):
        js.set_collider(twins.state, "foot sofd", friction=1)


def test_restitution_sets_the_damping_of_a_compliant_contact(twins):
    state = js.set_body(
        twins.state, "not rolling", position=(0, len(CASES) - 1, 0.1), velocity=(0, 0, -2), restitution=0.8
    )
    assert js.get_body(js.advance(state.replace(gravity=(0, 0, 0)), 100), "not rolling").velocity[2] == approx(
        1.6, abs=0.1
    )


def test_state_with_a_models_tables_is_saved_whole(ended, tmp_path):
    js.save(ended[1], tmp_path / "yard")
    loaded = js.load(tmp_path / "yard")
    assert loaded.static == ended[1].static
    assert jax.tree.all(jax.tree.map(np.array_equal, js.advance(loaded, 5), js.advance(ended[1], 5)))


@pytest.mark.slow
def test_rigid_contacts_keep_the_pairs_and_the_mixing_rules_but_do_not_give_way():
    twins, state, _ = thrown(Twins.of(yard(), contacts="rigid"), 0.3)
    view = js.get_body(state, ["paired", "priority", "frictionless", "soft by priority"])
    assert view.position[:, 2] == approx(0.1, abs=2e-4)
    assert view.velocity[:3, 0] == approx(2 - np.array([0.3, 0.4, 0]) * G * 0.3, abs=0.02)
    assert twins.of_body("limit", state, _)[0] == approx(np.radians(10), abs=1e-3)


@pytest.mark.slow
def test_m9_and_bodies_from_no_file_keep_their_rigid_contacts():
    scene = js.Scene(dt=0.002)
    scene.add_model('<mujoco><worldbody><geom type="plane" size="1 1 1" condim="1"/></worldbody></mujoco>')
    puck = '<body name="puck" pos="0 0 0.1"><freejoint/><geom size="0.1" condim="1" solref="0.2 1"/></body>'
    scene.add_model(f"<mujoco><worldbody>{puck}</worldbody></mujoco>")
    scene.add_body(js.Sphere(0.1), (0, 1, 0.6), restitution=0.5, name="ball")
    state = js.advance(js.set_body(scene.build(), "puck", velocity=(1, 0, 0)), round(1.5 * (1 / G) ** 0.5 / 0.002))
    view = js.get_body(state, ["puck", "ball"])
    assert view.velocity[0, 0] == approx(1, abs=1e-4) and view.position[0, 2] < 0.095
    assert view.position[1, 2] == approx(0.1 + 0.5 * 0.5**2, abs=0.003)


@pytest.mark.slow
def test_gradient_through_a_compliant_landing_is_mujocos(twins):
    def height(speed):
        state = js.set_body(twins.state, "soft", velocity=jnp.array([0, 0, 1.0]) * speed)
        return js.get_body(js.advance(state, 60), "soft").position[2]

    def theirs(speed):
        data = mujoco.MjData(twins.m)
        data.qvel[twins.m.body("soft").dofadr[0] + 2] = speed
        mujoco.mj_step(twins.m, data, 60)
        return data.qpos[twins.m.jnt_qposadr[twins.m.body("soft").jntadr[0]] + 2]

    assert jax.grad(height)(-1.0) == approx((theirs(-1 + 1e-5) - theirs(-1 - 1e-5)) / 2e-5, rel=0.05)


@pytest.mark.slow
def test_base_link_that_is_sunk_in_the_floor_or_just_touches_it_turns_as_in_mujoco():
    link = '<joint/><geom type="capsule" size="0.03 0.07" pos="0.002 0 0"/><geom size="0.05" pos="0.3 0 0.2"/>'
    bodies = f'<body name="sunk" pos="0 0 0.07">{link}</body><body name="flush" pos="0 1 0.1000001">{link}</body>'
    twins = Twins.of(f'<mujoco><worldbody><geom type="plane" size="1 1 1"/>{bodies}</worldbody></mujoco>')
    state, data = twins.posed(qvel=6)
    qpos, qvel = js.get_coordinates(twins.run(state, data, 0.5), twins.model)
    assert qpos == approx(data.qpos, abs=0.05) and qvel == approx(data.qvel, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("options", ['timestep="0.002"', 'timestep="0.01"', 'timestep="0.01" integrator="RK4"'])
@pytest.mark.parametrize("mixed", [False, True], ids=["alone", "beside a rigid body"])
def test_stacks_come_to_rest_at_mujocos_height_and_sleep(options, mixed):
    box = '<freejoint/><geom type="box" size="0.03 0.03 0.03" mass="0.2"/>'
    places = [(k + 0.002 * (i % 2), 0.03 + 0.0602 * i) for k, height in enumerate((3, 8)) for i in range(height)]
    bodies = "".join(f'<body pos="{x} 0 {z}">{box}</body>' for x, z in places)
    text = f'<mujoco><option {options}/><worldbody><geom type="plane" size="1 1 1"/>{bodies}</worldbody></mujoco>'
    scene, m = js.load_model(text), mujoco.MjModel.from_xml_string(text)
    if mixed:
        scene.add_body(js.Box((0.1, 0.1, 0.1)), (0, 1, 0.1))
    state, data = Twins(scene.build(), scene.models[0], m).posed()
    state = Twins(state, scene.models[0], m).run(state, data, 6)
    assert not state.bodies.awake.any()
    assert js.get_coordinates(state, scene.models[0])[0] == approx(data.qpos, abs=3e-3)
