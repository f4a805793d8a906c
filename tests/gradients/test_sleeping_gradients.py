"""Derivatives of runs that sleep, and of impacts under friction. They share the compilations of `test_gradients`."""

import jax
import numpy as np
import pytest
from pytest import approx
from test_gradients import derivatives, reverse, weights_of

import jaxsleep as js
from support.worlds import BALL, NO_SLEEP, G, World, awake, run, same_bits, towers

FRICTION, DT, GAP = 0.5, 1 / 240, 0.2


def struck(speed, mass=1, restitution=0):
    """Cube 1 slides at cube 2, which sleeps `GAP` ahead."""
    world = World(FRICTION)
    world.cube([(0, 0, 0.1), (0.2 + GAP, 0, 0.1)], mass=[1, mass], friction=FRICTION, restitution=restitution)
    state = run(world.build(), 1)
    assert not awake(state)
    return js.set_body(state, 1, velocity=(speed, 0, 0))


def speeds_for_ten_moments(speed):
    """The impact comes a tenth of a step later with each."""
    first = (speed - np.sqrt(speed**2 - 2 * FRICTION * G * GAP)) / (FRICTION * G)
    times = first + DT * np.arange(10) / 10
    return GAP / times + FRICTION * G * times / 2


def reach_slopes(state, seconds=1.0, body=2):
    changes = ("bodies", "velocity", (1, 0)), ("bodies", "position", (1, 0))
    return derivatives(state, seconds, weights_of(body, position=(1, 0, 0)), *changes)


@pytest.mark.parametrize("first", [2, 3, 4])
def test_n1_reach_of_a_struck_twin_follows_the_speed_at_any_moment_of_the_step(first):
    """They go on together at half of √(v² − 2 μ g d), so the reach is (v² − 2 μ g d) / 8 μ g."""
    for speed in speeds_for_ten_moments(first):
        assert reach_slopes(struck(speed)) == approx([speed / (4 * FRICTION * G), 1 / 4], rel=0.02)


@pytest.mark.parametrize(("mass", "restitution"), [(3, 0), (1, 0.5), (2, 0.9)])
def test_reach_of_a_heavier_or_bouncing_cube_follows_the_speed_at_any_moment(mass, restitution):
    share = (1 + restitution) / (1 + mass)
    for speed in speeds_for_ten_moments(3):
        found = reach_slopes(struck(speed, mass=mass, restitution=restitution))
        assert found[0] == approx(share**2 * speed / (FRICTION * G), rel=0.02)
        # The start changes little for the heavy cube, so a few micrometres of error within a step are 3% of it.
        assert found[1] == approx(share**2, rel=0.02 if restitution else 0.04)


def test_cube_that_slides_into_a_wall_comes_back_by_the_square_of_its_restitution():
    for speed in speeds_for_ten_moments(3):
        world = World(FRICTION)
        world.cube(friction=FRICTION)
        world.add(js.Plane((-1, 0, 0)), (0.1 + GAP, 0, 0), friction=0, restitution=0.6)
        state = js.set_body(run(world.build(), 1), 1, velocity=(speed, 0, 0))
        assert reach_slopes(state, body=1) == approx([-0.36 * speed / (FRICTION * G), -0.36], rel=0.02)


def test_cube_that_lands_while_it_moves_sideways_loses_friction_times_its_fall():
    """Friction takes μ g of speed per second since the throw, whenever it lands, so it stops after v / μ g."""
    for fall in 0.1 + DT * np.arange(10) / 10:
        world = World(FRICTION)
        world.cube((0, 0, 0.1 + G * fall**2 / 2), friction=FRICTION, velocity=(2, 0, 0))
        changes = ("bodies", "velocity", (1, 0)), ("bodies", "position", (1, 2))
        found = derivatives(world.build(), 1, weights_of(1, position=(1, 0, 0)), *changes)
        # The reach is v T + (v − μ g T)² / 2 μ g = v² / 2 μ g + μ h.
        assert found == approx([2 / (FRICTION * G), FRICTION], rel=0.02)


def test_differentiated_run_equals_the_plain_one_in_every_bit():
    state = js.set_body(run(towers(), 1), BALL, position=(-0.25, -0.3, 0.08), velocity=(0, 1, 0))
    for steps in (1, 90, 480):
        end, plain = reverse(state, steps, np.ones((2, 24, 3), "float32"))[1], js.advance(state, steps)
        assert same_bits(end, plain) and same_bits(js.events(end), js.events(plain))
        assert 0 < len(awake(plain)) <= 6


def shuffleboard(seed, **settings):
    """A puck slides into a sleeping one, and both come to rest. Two more and a stack are never touched."""
    random, world = np.random.default_rng(seed), World(0.4, **settings)
    for x, y in ((0, 0), (random.uniform(0.4, 0.6), 0), (0, 1), (1, 1)):
        size = random.uniform(0.08, 0.12)
        keywords = {"mass": random.uniform(0.5, 2), "friction": random.uniform(0.3, 0.6) * (y == 0 or x == 0)}
        world.add(js.Box((0.1, size, 0.05)), (x, y, 0.05), restitution=random.uniform(0, 0.5), **keywords)
    world.cube([(0, -1, 0.1), (0.01, -1, 0.3)])
    return js.set_body(run(world.build(), 1), 1, velocity=(random.uniform(2, 3), 0, 0))


@pytest.mark.parametrize("seed", range(8))
def test_islands_that_wake_and_fall_asleep_have_the_gradient_of_the_same_scene_without_sleep(seed):
    weights, found = (np.random.default_rng(seed).normal(size=(2, 24, 3)) * [[[1]], [[0]]]).astype("float32"), []
    for state in (shuffleboard(seed), shuffleboard(seed, sleep=NO_SLEEP)):
        gradient, end = reverse(state, 480, weights)
        tables = gradient.bodies.pick("position", "velocity", "force", "mass"), gradient.colliders.friction
        found.append((len(awake(state)), len(awake(end)), jax.tree.leaves((tables, gradient.gravity))))
    assert [x[:2] for x in found] == [(1, 0), (6, 6)]
    for ours, dense in zip(found[0][2], found[1][2], strict=True):
        assert np.linalg.norm(ours - dense) < 0.01 * np.linalg.norm(dense)


def test_island_that_no_derivative_reaches_is_left_out():
    """Its warm start is spoilt, which only a replay of that island would bring to light."""
    state = shuffleboard(0)
    spoilt = np.where((np.asarray(state.pairs.bodies) > 4).any(1)[:, None], np.inf, state.pairs.warm)
    state = state.replace(pairs=state.pairs.replace(warm=spoilt))
    pushed = derivatives(state, 0.5, weights_of(4, position=(1, 0, 0)), ("bodies", "velocity", (4, 0)))
    gradient = reverse(state, 120, weights_of(4, position=(1, 0, 0)))[0]
    assert pushed == approx([0.5], rel=0.01) and np.isfinite(gradient.gravity).all()
    assert not np.isfinite(reverse(state, 120, weights_of(6, position=(1, 0, 0)))[0].gravity).all()
