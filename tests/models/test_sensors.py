"""Each type of sensor against `mj_forward`, and a policy that reads ours."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

import jaxsleep as js
from support.beside_mujoco import GO1, Twins, needs_go1

pytestmark = pytest.mark.xdist_group("sensors")
G = 9.81

AT_SITE = "accelerometer", "velocimeter", "gyro", "force", "torque", "magnetometer", "rangefinder"
FRAMES = "pos", "quat", "xaxis", "yaxis", "zaxis", "linvel", "angvel"
OBJECTS = {"site": "tip", "body": "hand", "xbody": "hand", "geom": "hand", "camera": "eye"}
TERMS = "pos", "vel", "limitpos", "limitvel", "limitfrc", "actuatorfrc"
IN_MOTION = [
    *(f'{kind} site="{site}"' for kind in AT_SITE for site in ("tip", "wrist", "stand", "loop")),
    *(
        f'frame{kind} objtype="{x}" objname="{name}"'
        for kind in (*FRAMES, "linacc", "angacc")
        for x, name in OBJECTS.items()
    ),
    *(f'frame{kind} objtype="site" objname="tip" reftype="body" refname="crate"' for kind in FRAMES),
    *(f'joint{kind} joint="elbow"' for kind in TERMS),
    *(f'tendon{kind} tendon="{name}"' for kind in TERMS for name in ("belt", "cord")),
    *(f'actuator{kind} actuator="{name}"' for kind in ("pos", "vel", "frc") for name in ("servo", "winch")),
    *(f'subtree{kind} body="{name}"' for kind in ("com", "linvel", "angmom") for name in ("trunk", "hand")),
    *('ballquat joint="wrist"', 'ballangvel joint="wrist"', "clock", "e_kinetic", "e_potential"),
    *('gyro site="tip" cutoff="0.2"', 'rangefinder site="stand" data="dist dir origin point normal"'),
    *(f'insidesite objtype="site" objname="tip" site="{site}"' for site in ("zone", "stand")),
]
ALL = 'data="found force dist pos normal tangent linvel"'
IN_CONTACT = [
    *(f'touch site="{site}"' for site in ("sole", "corner", "lid", "shell")),
    *(f'{kind} site="sole"' for kind in ("accelerometer", "force", "torque")),
    f'contact geom1="ball" geom2="crate" {ALL} num="2"',
    f'contact body1="crate" body2="ball" {ALL}',
    'contact geom1="floor" subtree2="crate" data="found force torque pos" reduce="netforce"',
    'contact geom2="floor" data="found dist pos" reduce="mindist"',
    'contact body1="crate" data="found force normal" reduce="maxforce"',
    'contact site="corner" data="found dist"',
    'contact body1="link" geom2="floor" data="found force"',
]
RIG = f"""<mujoco><default><geom size="0.05"/><site size="0.02"/></default><worldbody>
<geom name="floor" type="plane" size="0 0 1"/><site name="zone" type="box" size="3 3 1" pos="0 0 2"/>
<body pos="2 0 1"><geom/><site name="stand" euler="160 0 0"/>
  <body pos="0 0 0.2"><joint axis="1 0 0"/><geom pos="0 0.2 0"/><site name="loop" euler="180 0 0"/>
    <body name="link" pos="0 0.4 0"><joint axis="1 0 0"/><joint type="slide" axis="0 1 0"/><geom pos="0 0.2 0"/></body>
</body></body>
<body name="trunk" pos="0 0 2"><freejoint/><geom type="box" size="0.1 0.2 0.05"/><site name="anchor" pos="0 0 0.2"/>
  <body pos="0.3 0 0"><joint name="elbow" axis="0 1 0" range="-5 5" stiffness="2" armature="0.01"/><geom pos="0.1 0 0"/>
    <body name="hand" pos="0.3 0 0"><joint name="wrist" type="ball" damping="0.01"/><site name="wrist" euler="170 0 9"/>
      <geom name="hand" type="box" size="0.04 0.05 0.06" pos="0.1 0.02 0" euler="10 20 30"/>
      <camera name="eye" pos="0 0 1"/><site name="tip" pos="0.2 0.05 0" euler="150 20 0"/></body></body></body>
<body name="crate" pos="0 2 0.1"><freejoint/><geom name="crate" type="box" size="0.2 0.2 0.1" mass="2"/>
  <site name="sole" type="box" size="0.3 0.3 0.02" pos="0 0 -0.1"/><site name="corner" pos="0.2 0.2 -0.1"/>
  <site name="lid" type="cylinder" size="0.2 0.01" pos="0 0 0.13"/></body>
<body name="ball" pos="0.1 2.05 0.25"><joint type="slide"/><geom name="ball" mass="1"/>
  <site name="shell" size="0.06"/></body>
</worldbody><equality><connect body1="link" anchor="0 0.4 0" solref="0.1 1"/></equality>
<tendon><fixed name="belt" range="-0.05 0.05"><joint joint="elbow" coef="0.5"/></fixed>
<spatial name="cord" range="0 0.7" solreflimit="0.1 1"><site site="anchor"/><site site="tip"/></spatial></tendon>
<actuator><position name="servo" joint="elbow" kp="3" gear="2"/><motor name="winch" tendon="cord"/>
<motor tendon="belt"/></actuator>
<sensor>{"".join(f'<{x} name="{i}"/>' for i, x in enumerate(IN_MOTION + IN_CONTACT))}</sensor></mujoco>"""


@pytest.fixture(scope="module")
def twins():
    return Twins.of(RIG)


def differing(twins, state, data, wanted, tolerance, least=0.1):
    """Lists the sensors that are further from MuJoCo's than this fraction of their size plus `least`."""
    ours = np.split(np.asarray(js.get_sensors(state, twins.model)), twins.m.sensor_adr[1:])
    pairs = zip(IN_MOTION + IN_CONTACT, ours, np.split(data.sensordata, twins.m.sensor_adr[1:]), strict=True)
    return [x for x in pairs if x[0] in wanted and not abs(x[1] - x[2]).max() <= tolerance * (least + abs(x[2]).max())]


@pytest.mark.parametrize("seed", range(4))
def test_sensors_of_a_robot_in_any_state(twins, seed):
    data = twins.at_random(seed, 0.3)[1]
    data.qpos[:3], data.qpos[-8:] = data.qpos[:3] / 50, twins.m.qpos0[-8:]  # the loop stays nearly closed
    state, data = twins.posed(data.qpos, data.qvel, data.ctrl)
    forces = [x for x in IN_MOTION if x.split()[0].endswith(("acc", "limitfrc", "accelerometer", "force", "torque"))]
    assert differing(twins, state, data, set(IN_MOTION) - set(forces), 1e-4) == []
    assert differing(twins, state, data, forces, 0.02, 1) == []


@pytest.mark.parametrize("seconds", [0.02, 2], ids=["settling", "asleep"])
def test_sensors_of_contacts(twins, seconds):
    state, data = twins.posed()
    state = twins.run(state, data, seconds)
    placed, data = twins.posed(*js.get_coordinates(state, twins.model))
    assert js.get_body(state, "crate").awake == (seconds < 1)
    assert differing(twins, state, data, IN_CONTACT, 0.05 if seconds < 1 else 0.02) == []
    assert differing(twins, placed, data, IN_CONTACT, 0.02) == []


def test_one_sensor_by_name_and_of_a_batch(twins):
    state, data = twins.at_random(0)
    name = str(IN_MOTION.index('gyro site="tip"'))
    assert js.get_sensor(js.replicate(state, 2), twins.model, name) == approx(
        np.stack([data.sensor(name).data] * 2), abs=1e-5
    )
    with pytest.raises(ValueError, match="no sensor 'gyro'"):
        js.get_sensor(state, twins.model, "gyro")


@pytest.mark.slow
def test_sensors_have_mujocos_derivatives(twins):
    state, data = twins.posed()
    twins.run(state, data, 0.3)
    qpos, qvel, change = data.qpos.copy(), data.qvel.copy(), np.random.default_rng(0).normal(size=twins.m.nv)
    wanted = 'accelerometer site="tip"', 'velocimeter site="tip"', 'touch site="sole"', 'torque site="wrist"'
    rows = np.flatnonzero(np.repeat(np.isin(IN_MOTION + IN_CONTACT, wanted), twins.m.sensor_dim))

    def ours(x):
        state = js.set_coordinates(twins.state, twins.model, qpos, qvel + x * change)
        return js.get_sensors(state, twins.model)[rows]

    theirs = [twins.posed(qpos, qvel + x * change)[1].sensordata[rows] for x in (-1e-6, 1e-6)]
    assert jax.jacrev(ours)(0.0) == approx((theirs[1] - theirs[0]) / 2e-6, rel=0.1, abs=0.1)


def test_sensor_that_is_not_simulated_is_an_error_only_when_it_is_read():
    text = """<mujoco><worldbody><geom name="a" size="1"/><body><freejoint/><geom name="b" size="1"/></body></worldbody>
    <sensor><distance name="gap" geom1="a" geom2="b"/><clock name="clock"/></sensor></mujoco>"""
    with pytest.warns(UserWarning, match="cannot be read.*'gap'"):
        state, model, _ = Twins.of(text)
    assert js.get_sensor(state.replace(time=2), model, "clock").tolist() == [2]
    with pytest.raises(ValueError, match=r"'gap'.*ignore=\('sensor_types',\)"):
        js.get_sensors(state, model)
    state, model, _ = Twins.of(text, ignore="sensor_types")
    assert js.get_sensors(state.replace(time=2), model).tolist() == [0, 2]


@needs_go1
@pytest.mark.slow
def test_m5_go1_walks_and_turns_with_its_policy():
    scene, policy = js.load_model(GO1 / "go1.xml"), dict(np.load(GO1 / "policy.npz"))
    model, home = scene.models[0], scene.models[0].keyframes["home"].qpos

    def act(carry, command):
        state, action = carry
        velocity, spin, (w, x, y, z) = (js.get_sensor(state, model, x) for x in ("local_linvel", "gyro", "orientation"))
        down, (qpos, qvel) = (
            -jnp.array([2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)]),
            js.get_coordinates(state, model),
        )
        layer = (
            jnp.concatenate([velocity, spin, down, qpos[7:] - home[7:], qvel[6:], action, command]) - policy["mean"]
        ) * policy["scale"]
        for i in range(4):
            layer = (jax.nn.silu(layer) if i else layer) @ policy[f"W{i}"] + policy[f"b{i}"]
        action = jnp.tanh(layer[:12])
        return (js.advance(js.set_control(state, model, home[7:] + action / 2), 5), action), (velocity[0], spin[2])

    def walk(command):
        start = js.set_coordinates(scene.build(), model, home), jnp.zeros(12)
        return jnp.stack(jax.lax.scan(act, start, jnp.tile(command, (400, 1)))[1])[:, 100:].mean(1)

    (speed, _), (_, turning) = jax.jit(jax.vmap(walk))(jnp.array([[1.0, 0, 0], [0, 0, 1]]))
    print(f"{speed:.3f} m/s, {turning:.3f} rad/s")
    assert (speed, turning) == approx((1.01, 0.84), abs=0.1)
