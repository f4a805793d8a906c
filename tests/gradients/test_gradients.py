"""Derivatives against closed forms, with sleep left on. Each mode is compiled once, for every leaf and every scene."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx
from scipy.integrate import solve_ivp

import jaxsleep as js
from support.worlds import (
    ALL_SHAPES,
    CUBE,
    NO_SLEEP,
    PILLAR,
    RIDER,
    G,
    World,
    awake,
    crates,
    one_cube,
    poses,
    position,
    run,
    towers,
    turn,
)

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


def two_bounces(velocity=(5, 0, -5)):
    """Zhong, Han and Brikis (2022). The values for this and the next task are from the exact collision times."""
    world = World(0, dt=1 / 480, gravity=(0, 0, -9.8))
    world.add(js.Sphere(0.1), (-0.5, 0, 1), velocity=velocity, mass=1, restitution=0.92, friction=0)
    world.add(js.Plane((-1, 0, 0)), (1.75, 0, 0))
    return world.build(), position(run(world.build(), 0.6), 1) - (-2, 0, 1.5)


def test_two_bounces_under_gravity_have_the_gradient_of_the_exact_motion():
    state, miss = two_bounces()
    changes = [("bodies", name, (1, axis)) for name in ("position", "velocity") for axis in (0, 2)]
    assert miss @ miss == approx(8.3161, rel=0.02)
    assert derivatives(state, 0.6, weights_of(1, position=2 * miss), *changes) == approx(
        [-5.2771, 0.2163, -3.1663, -0.2122], rel=0.02
    )


def test_descent_through_two_bounces_finds_the_throw():
    throw = np.array([5.0, 0, -5])
    for _ in range(20):
        state, miss = two_bounces(throw)
        throw -= np.asarray(reverse(state, 288, weights_of(1, position=2 * miss))[0].bodies.velocity)[1]
    assert throw == approx((10.196, 0, -4.091), rel=0.02)


def test_ball_pushed_into_another_has_the_gradient_of_the_exact_motion():
    world = World(None, dt=1 / 480, gravity=(0, 0, 0))
    world.add(
        js.Sphere(0.2), [(-2, -2, 0), (-1, -1, 0)], mass=1, friction=0, restitution=1, force=[(3, 3, 0), (0, 0, 0)]
    )
    end = position(run(world.build(), 1), 1)
    changes = [
        ("bodies", name, (body, axis)) for name in ("position", "velocity") for body in (0, 1) for axis in (0, 1)
    ]
    assert end @ end + 0.1 * 18 == approx(2.0591, rel=0.02)
    assert derivatives(world.build(), 1, weights_of(1, position=2 * end), *changes) == approx(
        np.repeat([-0.3987, -0.3213, -0.4978, -0.2221], 2), rel=0.02
    )


@pytest.mark.parametrize("spin", [0.5, 2, 3.5])
def test_tipping_box_has_the_gradient_of_a_pendulum_about_its_edge(spin):
    """It stands on an edge, 10° past its balance. While it stays on that edge, θ'' = (3 g / 4 r) sin θ."""
    reach, start, seconds = 0.1 * 2**0.5, np.radians(10), 0.1

    def ahead(spin):
        swing = solve_ivp(
            lambda _, y: (y[1], 3 * G / (4 * reach) * np.sin(y[0])), (0, seconds), (start, spin), rtol=1e-9
        )
        return reach * np.sin(swing.y[0, -1])

    center, tangent = reach * np.array([[np.sin(start), 0, np.cos(start)], [np.cos(start), 0, -np.sin(start)]])
    state = one_cube(2, center, orientation=turn("y", 55), velocity=spin * tangent, angular_velocity=(0, spin, 0))
    gradient = reverse(state, 24, weights_of(1, position=(1, 0, 0)))[0].bodies
    found = np.asarray(gradient.velocity)[1] @ tangent + np.asarray(gradient.angular_velocity)[1, 1]
    assert found == approx((ahead(spin + 1e-3) - ahead(spin - 1e-3)) / 2e-3, rel=0.02)


def random_scene(seed):
    """A box, a ball and a capsule that are thrown together, and at the ground."""
    random, world = np.random.default_rng(seed), World(gravity=(0.3, -0.2, -G), sleep=NO_SLEEP)
    for shape, spot in zip(ALL_SHAPES[1:], random.permutation([(-0.3, 0), (0.2, 0.2), (0.2, -0.2)]), strict=True):
        keywords = {name: random.uniform(0.1, 0.7) for name in ("friction", "restitution", "linear_damping")}
        keywords |= {name: random.normal(size=3) for name in ("angular_velocity", "force")}
        keywords |= {name: random.normal(0, 0.01, 3) for name in ("torque", "center_of_mass")}
        keywords |= {"orientation": random.normal(size=4), "velocity": (*-3 * spot, 0), "mass": random.uniform(0.5, 2)}
        world.add(shape, (*spot, random.uniform(0.2, 0.35)), **keywords)
    return world.build()


def numbers_of(state):
    bodies = "position orientation velocity angular_velocity force torque mass inertia center_of_mass linear_damping"
    tables = state.bodies.pick(*bodies.split()), state.colliders.pick("size", "friction", "restitution")
    return jax.device_get((*tables, state.pick("gravity", "dt")))


def differences(seed, changes, weights, step):
    """In float64, along the change of each table by itself."""

    def value(which, step):
        tables, structure = jax.tree.flatten(numbers_of(state))
        tables[which] = tables[which] + step * changes[which]
        bodies, colliders, world = structure.unflatten(tables)
        moved = state.replace(bodies=state.bodies.replace(**bodies), colliders=state.colliders.replace(**colliders))
        return (np.asarray(js.advance(moved.replace(**world), 80).bodies.position) * weights[0]).sum()

    with jax.enable_x64():
        state = random_scene(seed)
        return np.array([value(i, step) - value(i, -step) for i in range(len(changes))]) / (2 * step)


@pytest.mark.slow
def test_random_scenes_agree_with_float64_differences_away_from_changes_of_contact():
    errors = []
    for seed in range(10):
        random, state = np.random.default_rng(seed), random_scene(seed)
        weights = (random.normal(size=(2, 24, 3)) * [[[1]], [[0]]]).astype("float32")
        changes = [x * random.normal(size=x.shape) for x in jax.tree.leaves(numbers_of(state))]
        fine, coarse = (differences(seed, changes, weights, step) for step in (1e-10, 1e-5))
        gradient, end = reverse(state, 80, weights)
        assert end.ledger.pair_reach > 3  # they met
        if np.linalg.norm(fine - coarse) < 2e-3 * np.linalg.norm(fine):
            found = [(g * d).sum() for g, d in zip(jax.tree.leaves(numbers_of(gradient)), changes, strict=True)]
            errors.append(np.linalg.norm(found - fine) / np.linalg.norm(fine))
    assert len(errors) >= 7 and max(errors) < 0.01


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
