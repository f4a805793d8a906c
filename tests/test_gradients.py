"""Derivatives against closed forms, with sleep left on. Each mode is compiled once, for every leaf and every scene."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

import jaxsleep as js
from worlds import CUBE, NO_SLEEP, PILLAR, RIDER, G, World, awake, crates, one_cube, poses, position, run, towers

MOST_STEPS = 480


def simulate(state, steps):
    return js.advance(state, MOST_STEPS, until=lambda now: now.steps >= state.steps + steps)


def measure(state, steps, weights):
    end = simulate(state, steps)
    return (end.bodies.position * weights[0]).sum() + (end.bodies.velocity * weights[1]).sum(), end


reverse = jax.jit(jax.grad(measure, has_aux=True, allow_int=True))


@jax.jit
def forward(state, tangent, steps, weights):
    return jax.jvp(lambda state: measure(state, steps, weights)[0], (state,), (tangent,))[1]


def weights_of(body, position=(0, 0, 0), velocity=(0, 0, 0)):
    weights = np.zeros((2, 24, 3), "float32")
    weights[:, body] = position, velocity
    return weights


def zero_tangent(state):
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype if x.dtype.kind == "f" else jax.dtypes.float0), state)


def derivatives(state, seconds, weights, *changes):
    """In reverse and forward mode, along each change, which is a table, a field and an index into it."""
    steps = round(seconds / float(state.dt))
    assert steps <= MOST_STEPS
    gradient, _ = reverse(state, steps, weights)
    results = []
    for table, name, index in changes:
        tangent = zero_tangent(state)
        getattr(getattr(tangent, table), name)[index] = 1
        pulled = float(np.asarray(getattr(getattr(gradient, table), name))[index].sum())
        assert float(forward(state, tangent, steps, weights)) == approx(pulled, rel=2e-3, abs=1e-4)
        results.append(pulled)
    return results


@pytest.mark.parametrize("scene", ["falling", "falling without friction", "towers"])
def test_every_entry_of_the_gradient_is_finite(scene):
    state = run(towers(), 1) if scene == "towers" else one_cube(0.5 * (scene == "falling"), position=(0, 0, 10))
    gradient, _ = reverse(state, 60, np.ones((2, 24, 3), "float32"))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient) if leaf.dtype != jax.dtypes.float0)


def test_height_in_free_fall_follows_the_initial_height_gravity_and_dt():
    state, weights = one_cube(position=(0, 0, 10)), weights_of(1, position=(0, 0, 1))
    assert derivatives(state, 0.5, weights, ("bodies", "position", (1, 2))) == approx([1], rel=1e-5)
    gradient, _ = reverse(state, 120, weights)
    assert (gradient.gravity[2], gradient.dt) == approx((0.5**2 / 2, -G * 0.5 * 120), rel=0.01)


def test_sleeping_cube_has_the_gradient_of_an_awake_one():
    state = run(one_cube(0), 1)
    assert not awake(state)
    changes = ("bodies", "velocity", (1, 0)), ("bodies", "force", (1, 0))
    assert derivatives(state, 2, weights_of(1, position=(1, 0, 0)), *changes) == approx([2, 2**2 / 2], rel=0.02)


def test_stopping_distance_follows_speed_and_friction():
    changes = ("bodies", "velocity", (1, 0)), ("colliders", "friction", slice(0, 2))
    found = derivatives(one_cube(velocity=(2, 0, 0)), 1.5, weights_of(1, position=(1, 0, 0)), *changes)
    assert found == approx([2 / (0.5 * G), -(2**2) / (2 * 0.5**2 * G)], rel=0.02)


def test_struck_sleeper_leaves_slower_the_heavier_it_is():
    world = World(0)
    world.add(js.Sphere(0.1), [(0, 0, 0.1), (1.2, 0, 0.1)], mass=1, friction=0, velocity=[(1, 0, 0), (0, 0, 0)])
    assert derivatives(world.build(), 1.5, weights_of(2, velocity=(1, 0, 0)), ("bodies", "mass", 2)) == approx(
        [-0.25], rel=0.02
    )


@pytest.mark.parametrize("height", [1, 1.001, 1.002, 1.003])
def test_bounce_mirrors_the_derivative_wherever_in_a_step_it_falls(height):
    world = World(0, dt=1 / 480, gravity=(0, 0, 0))
    world.add(js.Sphere(0.1), (-1, 0, height), velocity=(2, 0, -2), mass=1, restitution=1)
    state, changes = world.build(), (("bodies", "position", (1, 2)), ("bodies", "velocity", (1, 2)))
    assert position(run(state, 1), 1)[2] == approx(2.2 - height, rel=1e-3)
    assert derivatives(state, 1, weights_of(1, position=(0, 0, 1)), *changes) == approx([-1, -1], rel=0.02)


def test_two_bounces_under_gravity_have_the_gradient_of_the_exact_motion():
    """Zhong, Han and Brikis (2022), with values from the exact collision times."""
    world = World(0, dt=1 / 480, gravity=(0, 0, -9.8))
    world.add(js.Sphere(0.1), (-0.5, 0, 1), velocity=(5, 0, -5), mass=1, restitution=0.92, friction=0)
    world.add(js.Plane((-1, 0, 0)), (1.75, 0, 0))
    miss = position(run(world.build(), 0.6), 1) - (-2, 0, 1.5)
    changes = [("bodies", name, (1, axis)) for name in ("position", "velocity") for axis in (0, 2)]
    assert miss @ miss == approx(8.3161, rel=0.02)
    assert derivatives(world.build(), 0.6, weights_of(1, position=2 * miss), *changes) == approx(
        [-5.2771, 0.2163, -3.1663, -0.2122], rel=0.02
    )


def test_resting_height_follows_the_half_extent_through_an_edit_that_changes_nothing():
    state = run(one_cube(), 1)
    _, pull_back = jax.vjp(
        lambda half: js.set_body(state, 1, shape=js.Box(half)).colliders.size, jnp.array(CUBE.half_extents)
    )
    state = js.set_body(state, 1, shape=CUBE)
    gradient, _ = reverse(state, 240, weights_of(1, position=(0, 0, 1)))
    assert not awake(state)
    assert pull_back(gradient.colliders.size)[0] == approx((0, 0, 1), abs=0.02)


def test_parked_rider_hangs_under_differentiation_too():
    state = js.remove(js.advance(crates(), 400), PILLAR, wake=False)
    _, end = reverse(state, 60, weights_of(RIDER))
    assert position(end, RIDER).tolist() == position(state, RIDER).tolist()


def test_differentiated_run_has_the_values_of_a_plain_one_and_the_same_sleep_mask():
    state = js.set_body(towers(sleep=NO_SLEEP), 21, position=(-0.25, -0.3, 0.08), velocity=(0, 1, 0))
    for ours, plain in zip(poses(reverse(state, 90, weights_of(0))[1]), poses(js.advance(state, 90)), strict=True):
        assert ours == approx(plain, abs=1e-5)
    assert not awake(reverse(towers(), 240, weights_of(0))[1])


@pytest.mark.xdist_group("other")
def test_grad_of_vmap_of_step_with_one_leaf_mapped():
    world = World(None, slots=1, shapes=())
    world.add(js.Sphere(0.1), (0, 0, 0))
    state = world.build()
    speeds = jax.grad(lambda g: (jax.vmap(lambda g: js.step(state.replace(gravity=g)))(g).bodies.velocity ** 2).sum())
    gravity = np.float32([(0, 0, -10), (1, 2, 3)])
    assert speeds(gravity) == approx(2 * gravity / 240**2, rel=1e-4)
