"""All features at once, through the public names alone: a robot on a mesh pushes a cloth."""

import jax
import numpy as np
import pytest
from pytest import approx

import jaxsleep as js

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("combined")]

PLOUGH = """<mujoco><option timestep="0.004"/><worldbody>
<body name="blade" pos="-0.2 0 0.052"><joint name="rail" type="slide" axis="1 0 0"/>
<geom type="box" size="0.02 0.3 0.05" mass="1"/></body></worldbody>
<actuator><velocity joint="rail" kv="500"/></actuator></mujoco>"""
FLOOR = js.Mesh([(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)], [(0, 1, 2), (0, 2, 3)])
SPEEDS, STEPS, GAP = np.array([0, 0.2, 0.3], "float32"), 100, 0.02  # m/s; and m, between the blade and the cloth


@pytest.fixture(scope="module")
def yard(tmp_path_factory):
    (path := tmp_path_factory.mktemp("models") / "plough.xml").write_text(PLOUGH)
    scene = js.load_model(path)
    scene.add_body(FLOOR, kind="static")
    cloth = scene.add_soft_body(js.Cloth.sheet((0.15, 0.15), (0, 0, 0.011), 4, radius=0.01), mass=0.2)
    state = js.advance(scene.build(), 500)
    assert not state.bodies.awake.any()

    def plough(state, speed):
        return js.advance(js.set_control(state, scene.models[0], speed[None]), STEPS)

    return state, cloth, plough


def hem(state, cloth):
    return js.get_soft_body(state, cloth).position[..., :4, 0].mean(-1)


def test_a_batch_is_pushed_saved_and_shown(yard, tmp_path):
    start, cloth, plough = yard
    batch = jax.jit(jax.vmap(plough, (None, 0)))(start, SPEEDS)
    js.check(batch)
    assert batch.particles.awake.any(1).tolist() == [False, True, True]
    assert hem(batch, cloth) - hem(start, cloth) == approx(np.maximum(SPEEDS * batch.dt * STEPS - GAP, 0), abs=5e-3)

    js.save(batch, tmp_path / "batch.jaxsleep")
    (end, frames), (again, _) = (js.rollout(x, 20, every=5) for x in (js.load(tmp_path / "batch.jaxsleep"), batch))
    assert np.array_equal(end.particles.position, again.particles.position)
    js.show(end, frames, world=2).save(tmp_path / "replay.html")
    assert "<html" in (tmp_path / "replay.html").read_text()


def test_the_hem_goes_further_by_the_time_for_which_a_faster_blade_pushes(yard):
    start, cloth, plough = yard
    slopes = jax.jit(jax.vmap(jax.grad(lambda speed: hem(plough(start, speed), cloth))))(SPEEDS)
    assert slopes == approx(np.array([0, 1, 1]) * float(start.dt) * STEPS, abs=0.04)
