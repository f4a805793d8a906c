"""Actuators, spatial tendons and fluids, each against MuJoCo."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from pytest import approx

import jaxsleep as js
from support.beside_mujoco import Twins

pytestmark = pytest.mark.xdist_group("actuators")

HINGE = '<joint name="{0}" axis="0 1 0" damping="0.05"/><geom pos="0.2 0 0"/><site name="{0}" pos="0.3 0.02 0.05"/>'
FREE = '<freejoint name="{0}"/><geom pos="0.02 0 0"/><site name="{0}" pos="0.05 0.02 0" euler="10 20 30"/>'
BALL = HINGE.replace('axis="0 1 0"', 'type="ball"')
ARM = HINGE.replace('name="{0}"', 'name="{0} base"') + f'<body pos="0.4 0 0" euler="20 0 0">{BALL}</body>'
PATH = '<spatial name="{0}" %s><site site="{0} post"/>%s<site site="{0}"/></spatial>'
WRAP = '<geom geom="{0} %s" %s/>'
SIDE = 'sidesite="{0} side"'
# Each case has the content of its body, its actuator, and its tendon.
CASES = {
    "motor": (HINGE, '<motor joint="{0}" gear="2" forcerange="-0.3 0.4" damping="0.1" armature="0.01"/>', ""),
    "servo": (HINGE, '<position joint="{0}" kp="5" kv="0.2"/>', ""),
    "lagging": (HINGE, '<position joint="{0}" kp="20" kv="2" timeconst=".02"/>', ""),
    "filter": (HINGE, '<general joint="{0}" dyntype="filter" dynprm="0.05" actearly="true"/>', ""),
    "integrator": (HINGE, '<intvelocity joint="{0}" kp="5" actrange="-1 1"/>', ""),
    "damper": (HINGE, '<damper joint="{0}" kv="1" ctrlrange="0 1"/>', ""),
    "cylinder": (HINGE, '<cylinder joint="{0}" timeconst="0.1" area="2" bias="0.1 0.2 -0.1"/>', ""),
    "muscle": (HINGE, '<muscle joint="{0}" lengthrange="-0.3 0.3" range="0.6 1.4" force="3" tausmooth="0.2"/>', ""),
    "off": (HINGE, '<motor joint="{0}" group="3"/>', ""),
    "ball": (BALL, '<position joint="{0}" gear="0.6 0 0.8" kp="0.1"/>', ""),
    "ball in parent": (ARM, '<motor jointinparent="{0}" gear="0.1 0.2 0"/>', ""),
    "free": (FREE, '<motor joint="{0}" gear="1 2 3 0.01 0.02 0"/>', ""),
    "thruster": (FREE, '<motor site="{0}" gear="0 0 2 0 0 0.01"/>', ""),
    "cartesian": (ARM, '<position site="{0}" refsite="{0} post" gear="0 0.6 0.8 0 0 0" kp="3"/>', ""),
    "relative": (ARM, '<position site="{0}" refsite="{0} base" gear="1 0 0 0 0 0.1"/>', ""),
    "crank": (HINGE, '<position cranksite="{0}" slidersite="{0} post" cranklength="0.9" kp="4"/>', ""),
    "string": (FREE, '<motor tendon="{0}" gear="3"/>', PATH % ('stiffness="20" damping="1" springlength="0 0.4"', "")),
    "sphere": (HINGE, '<muscle tendon="{0}" lengthrange="0.4 0.9"/>', PATH % ("", WRAP % ("sphere", ""))),
    "sphere by side": (HINGE, '<motor tendon="{0}"/>', PATH % ("", WRAP % ("sphere", SIDE))),
    "drum": (HINGE, '<motor tendon="{0}"/>', PATH % ("", WRAP % ("drum", ""))),
    "drum by side": (HINGE, '<motor tendon="{0}"/>', PATH % ('stiffness="5"', WRAP % ("drum", SIDE))),
    "ring": (HINGE, '<motor tendon="{0}"/>', PATH % ("", WRAP % ("ring", 'sidesite="{0} hub"'))),
    "pulley": (
        ARM,
        '<motor tendon="{0}"/>',
        PATH % ("", '<site site="{0} base"/><pulley divisor="2"/><site site="{0} side"/>'),
    ),
    "rope": (FREE, "", PATH % ('range="0 0.55" solreflimit="0.1 1"', "")),
    "fin": (FREE + '<geom type="box" size=".2 .1 .01" euler="0 20 0" fluidshape="ellipsoid"/>', "", ""),
    "paddle": (HINGE + '<geom type="box" size=".2 .3 .01" density="100"/>', "", ""),
}
POSTS = """<site name="{0} post" pos="-0.3 {1} 0.1" euler="0 80 0"/><site name="{0} side" pos="0 {1} -0.3"/>
<geom name="{0} sphere" size="0.12" pos="0 {1} 0.03"/><site name="{0} hub" pos="0 {1} 0.3"/>
<geom name="{0} drum" type="cylinder" size="0.12 1" pos="0 {1} 0.03" euler="80 0 0"/>
<geom name="{0} ring" type="cylinder" size="0.05 1" pos="0 {1} 0.3" euler="90 0 0"/>"""
SUCTION = """<geom name="ceiling" size="0.1" pos="0 -1 0.155" contype="1"/>
<body name="sucker" pos="0 -1 0"><joint type="slide"/><geom conaffinity="1" gap="0.02"/></body>"""
TIED = """<body name="tied" pos="0 -2 0"><joint name="a" type="slide"/><geom/><site name="a"/>
<body pos="0.3 0 0"><joint name="b" axis="0 1 0"/><geom pos="0.1 0 0"/><site name="b" pos="0.1 0 0.1"/></body></body>"""


def joined(column):
    return "".join(parts[column].format(name) for name, parts in CASES.items())


BODIES = "".join(
    POSTS.format(name, i) + f'<body name="{name}" pos="0 {i} 0">{parts[0].format(name)}</body>'
    for i, (name, parts) in enumerate(CASES.items())
)
WORKSHOP = f"""<mujoco><option gravity="0 0 -2" density="30" viscosity="0.01" wind="1 0 0.5" actuatorgroupdisable="3"/>
<default><geom size="0.05" contype="0" conaffinity="0"/></default><worldbody>{BODIES}{SUCTION}{TIED}</worldbody>
<tendon>{joined(2)}<fixed name="a"><joint joint="a" coef="2"/></fixed><spatial name="b"><site site="a"/><site site="b"/>
</spatial></tendon><equality><tendon tendon1="a" tendon2="b" polycoef="0 3 0 0 0"/></equality>
<actuator>{joined(1)}<adhesion body="sucker" ctrlrange="0 1" gain="5"/></actuator></mujoco>"""
ACTUATORS = [name for name, parts in CASES.items() if parts[1]]


@pytest.fixture(scope="module")
def twins():
    return Twins.of(WORKSHOP)


@pytest.fixture(scope="module")
def ended(twins):
    state, data = twins.at_random(0, 0.2)
    data.ctrl[-1], data.qpos[twins.m.jnt_qposadr[twins.m.body("sucker").jntadr]] = 1, 0
    state, data = twins.posed(data.qpos, data.qvel / 4, data.ctrl, data.act)
    return twins.run(state, data, 0.4), data


@pytest.mark.parametrize("seed", range(5))
def test_lengths_speeds_and_forces_are_mujocos_in_any_state(twins, seed):
    state, data = twins.at_random(seed)
    view = js.get_actuators(state, twins.model)
    for name in ("length", "velocity", "force"):
        ours, theirs = (
            dict(zip(ACTUATORS, x.tolist(), strict=False))
            for x in (vars(view)[name], getattr(data, f"actuator_{name}"))
        )
        assert ours | {"off": 0} == approx(theirs | {"off": 0}, rel=2e-3, abs=2e-3), name
    assert view.gain == approx(twins.m.actuator_gainprm) and view.bias == approx(twins.m.actuator_biasprm)


@pytest.mark.parametrize("name", [*CASES, "sucker", "tied"])
def test_body_moves_as_in_mujoco(twins, ended, name):
    ours, theirs = twins.of_body(name, *ended)
    assert ours == approx(theirs, abs=0.01 if name == "rope" else 0.005)


def test_activations_follow_mujocos(twins, ended):
    assert js.get_actuators(ended[0], twins.model).activation[twins.m.actuator_actadr >= 0] == approx(
        ended[1].act, abs=1e-4
    )


def test_m3_lagging_servo_reaches_its_target_and_sleeps(twins):
    control = np.eye(twins.m.nu)[ACTUATORS.index("lagging")]
    state = js.advance(js.set_control(twins.state.replace(gravity=(0, 0, 0)), twins.model, control), 1000)
    assert js.get_joint(state, "lagging").position == approx(1, abs=0.01) and not js.get_body(state, "lagging").awake
    assert js.get_body(js.set_control(state, twins.model, control / 2), "lagging").awake


def test_integrating_actuator_keeps_its_body_awake(twins):
    control = 0.002 * np.eye(twins.m.nu)[row := ACTUATORS.index("integrator")]
    state = js.advance(js.set_control(twins.state.replace(gravity=(0, 0, 0)), twins.model, control), 5000)
    assert js.get_actuators(state, twins.model).activation[row] == approx(0.02, rel=1e-3)


@pytest.mark.slow
def test_gains_differ_by_world_and_have_gradients(twins):
    names, model = ["servo", "lagging", "muscle", "drum"], twins.model
    start, view = js.set_control(twins.state, model, np.full(twins.m.nu, 0.5)), js.get_actuators(twins.state, model)
    scaled = np.isin(ACTUATORS + [""], names)[:, None] & (np.arange(10) == np.where(view.gain[:, 2], 2, 0)[:, None])

    def angles(scale):
        state = js.set_actuators(start, model, gain=jnp.where(scaled, view.gain * scale, view.gain))
        return js.get_joint(js.advance(state, 50), names).position

    def theirs(scale):
        m, data = twins.m.__copy__(), mujoco.MjData(twins.m)
        m.actuator_gainprm[scaled], data.ctrl = m.actuator_gainprm[scaled] * scale, 0.5
        mujoco.mj_step(m, data, 50)
        return np.concatenate([data.joint(name).qpos for name in names])

    assert jax.vmap(angles)(jnp.array([0.5, 1, 2])) == approx(np.array([theirs(x) for x in (0.5, 1, 2)]), abs=2e-3)
    assert jax.jacrev(angles)(1.0) == approx((theirs(1.001) - theirs(0.999)) / 0.002, rel=0.02)


def test_wrong_settings_are_explained(twins):
    with pytest.raises(TypeError, match="unknown keyword 'gains'.*'gain'"):
        js.set_actuators(twins.state, twins.model, gains=1)
    with pytest.raises(ValueError, match=rf"gain .* must have shape \({twins.m.nu}, 10\)"):
        js.set_actuators(twins.state, twins.model, gain=np.ones(3))


@pytest.mark.slow
def test_bounded_servo_with_strong_damping_presses_on_the_floor_as_in_mujoco():
    link = '<joint name="j" axis="0 1 0"/><geom type="box" size="0.2 0.02 0.02" pos="0.2 0 0"/>'
    twins = Twins.of(f"""<mujoco><worldbody><geom type="plane" size="1 1 1"/><body pos="0 0 0.05">{link}</body>
    </worldbody><actuator><position joint="j" kp="200" kv="20" forcerange="-9 9"/></actuator></mujoco>""")
    state, data = twins.posed(control=0.5)
    assert js.get_coordinates(twins.run(state, data, 0.5), twins.model)[0] == approx(data.qpos, abs=1e-3)
