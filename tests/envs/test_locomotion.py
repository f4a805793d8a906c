"""Compares the running tasks with Gymnasium's own, from the same states and under the same actions."""

import functools

import gymnasium
import jax
import mujoco
import numpy as np
import pytest
from pytest import approx

import jaxsleep as js
from jaxsleep import envs

pytestmark = pytest.mark.xdist_group("envs")

SLOW = pytest.mark.slow
NAMES = ["Hopper", *(pytest.param(name, marks=SLOW) for name in ("Walker2d", "HalfCheetah", "Ant", "Humanoid"))]
STEPS = 256


@functools.cache
def ours(name):
    env = envs.make(name)

    def step(qpos, qvel, action):
        state = env.reset(jax.random.key(0))
        before = js.set_coordinates(state.data, env.model, qpos, qvel)
        return env.step(state.replace(data=before), action)

    return env, jax.jit(jax.vmap(step))


def recorded(name):
    """Random actions of half the range."""
    theirs, random, rows = gymnasium.make(f"{name}-v5").unwrapped, np.random.default_rng(0), []
    theirs.reset(seed=0)
    for _ in range(STEPS):
        mujoco.mj_forward(theirs.model, theirs.data)
        start = theirs.data.qpos.copy(), theirs.data.qvel.copy()
        action = random.uniform(theirs.action_space.low, theirs.action_space.high) / 2
        obs, reward, done, *_ = theirs.step(action)
        rows.append((*start, action, obs, reward, done))
        if done:
            theirs.reset()
    return theirs, [np.array(column, "float32") for column in zip(*rows, strict=True)]


@pytest.mark.parametrize("name", NAMES)
def test_sizes_ranges_and_times_are_gymnasiums(name):
    env, theirs = ours(name)[0], gymnasium.make(f"{name}-v5")
    assert (env.observation_size,) == theirs.observation_space.shape
    assert approx(np.array([theirs.action_space.low, theirs.action_space.high])) == env.action_range.T
    assert (env.dt, env.episode_length) == approx((theirs.unwrapped.dt, theirs.spec.max_episode_steps))


@pytest.mark.parametrize("name", NAMES)
def test_step_gives_gymnasiums_observation_reward_and_ending(name):
    """The integrators differ, and a contact may begin a substep apart. So most steps agree closely, and all roughly."""
    env, step = ours(name)
    theirs, (qpos, qvel, actions, obs, rewards, done) = recorded(name)
    state, positions = step(qpos, qvel, actions), theirs.model.nq - env.hidden
    errors = abs(np.asarray(state.obs) - obs)
    assert errors[:, :positions].max() < 0.05 and np.median(errors[:, :positions].max(1)) < 0.01
    speeds = slice(positions, positions + theirs.model.nv)
    assert np.linalg.norm(errors[:, speeds]) < 0.1 * np.linalg.norm(obs[:, speeds])
    assert np.percentile(abs(state.reward - rewards), 90) < 0.05
    assert (state.done != done).sum() <= 1 and (done.any() or name in ("HalfCheetah", "Ant"))


@pytest.mark.parametrize("name", NAMES)
def test_score_of_gymnasiums_own_motion_is_its_reward_and_ending(name):
    """Without the simulator between them they agree to rounding, apart from the contacts, which are taken out."""
    env, theirs = ours(name)[0], gymnasium.make(f"{name}-v5").unwrapped
    random, rows = np.random.default_rng(1), []

    def jump(control, _):
        theirs.data.ctrl[:] = control
        theirs.set_state(*after)

    theirs.do_simulation = jump
    for _ in range(STEPS):
        before, after = (
            (theirs.init_qpos + random.normal(0, 0.3, theirs.model.nq), random.normal(0, 8, theirs.model.nv))
            for _ in range(2)
        )
        for qpos, _ in (before, after):
            mujoco.mj_normalizeQuat(theirs.model, qpos)
        theirs.set_state(*before)
        obs, reward, done, *_ = theirs.step(action := random.uniform(-1, 1, env.action_size))
        rows.append((*before, *after, action, obs, reward, done))
    *given, obs, rewards, done = (np.array(column, "float32") for column in zip(*rows, strict=True))

    def score(*given):
        before, after = (js.set_coordinates(env.initial, env.model, *given[i : i + 2]) for i in (0, 2))
        after = env.act(after, given[4])
        return env.observe(after), *env.score(before, given[4], after)[:2]

    found = jax.jit(jax.vmap(score))(*given)
    assert found[0] == approx(obs, rel=1e-3, abs=1e-3) and found[1] == approx(rewards, rel=1e-4, abs=1e-3)
    assert (np.asarray(found[2]) == (done > 0)).all() and (0 < done.mean() < 1 or name == "HalfCheetah")


@SLOW
@pytest.mark.parametrize("name", ["Ant", "Humanoid"])
def test_contact_wrenches_of_a_robot_at_rest_are_gymnasiums(name):
    config = {"contact_force_range": (-1e3, 1e3)} if name == "Ant" else {}
    env, theirs = envs.make(name, **config), gymnasium.make(f"{name}-v5", **config).unwrapped
    theirs.reset(seed=0)
    for _ in range(600):
        obs = theirs.step(np.zeros(env.action_size))[0]
    state = jax.jit(env.reset)(jax.random.key(0))
    state = state.replace(data=js.set_coordinates(state.data, env.model, theirs.data.qpos, theirs.data.qvel))
    for _ in range(10):
        state = jax.jit(env.step)(state, np.zeros(env.action_size, "float32"))
    assert np.linalg.norm(state.obs[-78:] - obs[-78:]) < 0.05 * np.linalg.norm(obs[-78:])


@pytest.mark.parametrize("name", NAMES)
def test_first_observations_have_gymnasiums_distribution(name):
    env, theirs = ours(name)[0], gymnasium.make(f"{name}-v5")
    found = np.asarray(jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), 1024)).obs)
    expected, scale = np.array([theirs.reset(seed=i)[0] for i in range(1024)]), env.config.reset_noise_scale
    own = np.arange(len(env.model.qpos0) - env.hidden + theirs.unwrapped.model.nv)
    own = np.delete(own, 1) if env.hidden == 2 else own  # Gymnasium's first quaternion is not normalised
    assert found.mean(0)[own] == approx(expected.mean(0)[own], abs=0.2 * scale)
    assert found.std(0)[own] == approx(expected.std(0)[own], rel=0.12)


@SLOW
@pytest.mark.parametrize("name", envs.NAMES)
def test_gradient_of_a_return_in_the_actions_is_that_of_differences(name):
    env = envs.make(name, **{"objects": 12} if name in ("Push", "Pick") else {})
    start = jax.jit(env.reset)(jax.random.key(0))
    actions, direction = np.random.default_rng(0).normal(size=(2, 2, env.action_size))

    @jax.jit
    @jax.value_and_grad
    def total(amount):
        def step(state, action):
            return (state := env.step(state, action)), state.reward

        return jax.lax.scan(step, start, np.float32(0.1 * actions) + amount * np.float32(direction))[1].sum()

    # The return has a kink wherever a joint reaches its limit, so the gradient is averaged over the interval.
    values, slopes = np.array([total(amount) for amount in np.linspace(-0.01, 0.01, 41, dtype="float32")]).T
    difference = (values[-1] - values[0]) / 0.02
    assert np.trapezoid(slopes) / 40 == approx(difference, rel=0.02) and abs(difference) > 1e-3
