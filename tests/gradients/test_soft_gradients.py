"""Derivatives through soft bodies. One compilation serves all."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

import jaxsleep as js

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("soft gradients")]

G, STEPS = 9.81, 240
START = {"stiffness": 200.0, "mass": 1.0, "pin": 0.0, "speed": 1.0}
TOP, HEM = np.arange(4, 25, 5), np.arange(0, 25, 5)


@pytest.fixture(scope="module")
def outcomes():
    """A square metre hangs from its top edge, and another slides over the ground."""
    scene, flat = js.Scene(), js.Cloth.sheet(0.5, vertices=5)
    scene.add_ground()
    upright = js.Cloth(flat.vertices[:, [0, 2, 1]] + (0, 5, 2), flat.faces, stiffness=200)
    curtain = scene.add_soft_body(upright, pinned=TOP, linear_damping=30, tear_strain=5)
    rug = scene.add_soft_body(js.Cloth.sheet(0.5, (0, 0, 0.005), 5), linear_damping=0)
    asleep = js.advance(scene.build(), 480)
    assert not asleep.bodies.awake.any()

    def outcome(p):
        state = js.set_soft_body(asleep, curtain, stiffness=p["stiffness"], mass=p["mass"])
        state = js.set_soft_body(
            state, curtain, vertices=TOP, position=upright.vertices[TOP].astype("float32") + p["pin"]
        )
        state = js.advance(js.set_soft_body(state, rug, velocity=jnp.array([p["speed"], 0, 0])), STEPS)
        values = jnp.stack([state.particles.position[HEM, 2].mean(), js.get_body(state, rug).position[0]])
        return values, values

    run = jax.jit(jax.jacrev(outcome, has_aux=True))
    return lambda **changes: jax.device_get(run(jax.tree.map(np.float32, START | changes)))


def test_curtain_stretches_by_half_its_weight_over_its_stiffness_and_follows_its_pins(outcomes):
    slopes, (hem, _) = outcomes()
    stretch = G / 2 / 200
    assert 1.5 - hem == approx(stretch, rel=0.02)
    assert [slopes[name][0] for name in ("stiffness", "mass", "pin")] == approx([stretch / 200, -stretch, 1], rel=0.03)


def test_rug_slides_as_far_as_its_friction_allows(outcomes):
    slopes, (_, reach) = outcomes()
    assert (reach, slopes["speed"][1]) == approx((1 / (2 * 0.5 * G), 1 / (0.5 * G)), rel=0.03)


def test_descent_recovers_the_stiffness_from_the_height_of_the_hem(outcomes):
    seen, guess, optimiser = 1.5 - G / 2 / 120, jnp.log(400.0), optax.sgd(0.3)
    memory = optimiser.init(guess)
    for _ in range(25):
        slopes, (hem, _) = outcomes(stiffness=np.exp(guess))
        gradient = 2 * (hem - seen) * slopes["stiffness"][0] * np.exp(guess) / (1.5 - seen) ** 2
        change, memory = optimiser.update(gradient, memory)
        guess += change
    assert np.exp(guess) == approx(120, rel=0.05)
