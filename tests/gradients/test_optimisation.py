"""Float64, checkpoints, second derivatives and a control problem, on balls alone because those compile fastest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx
from scipy.optimize import minimize

import jaxsleep as js

pytestmark = pytest.mark.slow


def test_optimal_push_of_one_ball_into_another_is_found_in_float64():
    """Zhong, Han and Brikis (2022), with values from the exact collision time."""
    with jax.enable_x64():
        scene = js.Scene(1 / 480, (0, 0, 0))
        scene.add_body(js.Sphere(0.2), [(-2, -2, 0), (-1, -1, 0)], mass=1, friction=0, restitution=1)
        start = scene.build()

        @jax.checkpoint
        def push(state, force):
            return js.apply_force(state, 0, jnp.append(force, 0.0))

        @jax.jit
        @jax.value_and_grad
        def loss(forces):
            # The gradient of a vmap in which the state is not mapped.
            end = jax.vmap(lambda row: js.advance(start, 480, before_step=push, inputs=row))(forces.reshape(1, 480, 2))
            return (end.bodies.position[0, 1] ** 2).sum() + 0.1 * (forces**2).sum() / 480

        value, gradient = loss(np.full(960, 3.0))
        assert gradient.dtype == "float64" and float(value) == approx(2.0591, rel=0.02)
        best = minimize(lambda u: jax.device_get(loss(u)), np.full(960, 3.0), jac=True, method="L-BFGS-B", tol=1e-5)
        assert best.fun == approx(1.3965, rel=0.02)


def test_hessian_of_a_bounce_under_vmap_is_that_of_the_exact_motion():
    def exact(height, restitution):
        fall = jnp.sqrt(2 * height / 9.81)
        return restitution * 9.81 * fall * (0.5 - fall) - 9.81 / 2 * (0.5 - fall) ** 2

    def simulated(height, restitution):
        scene = js.Scene(1 / 480)
        scene.add_ground(friction=0)
        scene.add_body(js.Sphere(0.1), jnp.array([0, 0, 0.1 + height]), restitution=restitution)
        return js.advance(scene.build(), 240).bodies.position[1, 2] - 0.1

    def hessians(function):
        return np.asarray(jax.jit(jax.vmap(jax.hessian(lambda x: function(*x))))(np.float32([(0.5, 0.8), (0.4, 0.6)])))

    assert hessians(simulated) == approx(hessians(exact), rel=0.02, abs=0.02)
