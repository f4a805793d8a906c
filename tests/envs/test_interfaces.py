"""The base class, the wrapper for training and the vector interface, on a ball that a force drives through space."""

import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.wrappers import vector as wrappers
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import jaxsleep as js
from jaxsleep import envs
from support.worlds import World

pytestmark = pytest.mark.xdist_group("envs")

WORLDS, LENGTH, DT = 8, 5, 0.1


class Drift(envs.Env):
    """It observes its place and speed along x, earns its speed, and ends beyond 1 m."""

    def __init__(self, **keywords):
        world = World()
        world.add(js.Sphere(0.1), (0, 0, 5), mass=1, gravity_scale=0, can_sleep=False)
        super().__init__(world.build(), 1, n_substeps=24, episode_length=LENGTH, action_range=(-99, 99), **keywords)

    def start(self, data, key):
        return js.set_body(data, 1, position=jnp.array([jax.random.uniform(key, maxval=0.1), 0, 5]))

    def act(self, data, action):
        return js.set_body(data, 1, force=jnp.array([action[0], 0, 0]))

    def observe(self, data):
        return jnp.stack([data.bodies.position[1, 0], data.bodies.velocity[1, 0]])

    def score(self, before, action, after):
        place, speed = self.observe(after)
        return speed, place > 1, {"place": place}


def keys(seed=0):
    return jax.random.split(jax.random.key(seed), WORLDS)


@functools.cache
def batched():
    batch = envs.wrap_for_training(Drift())
    return jax.jit(batch.reset), jax.jit(batch.step)


@functools.cache
def vector():
    return envs.vector(Drift(), WORLDS)


def test_reset_and_step_follow_playgrounds_conventions():
    env = Drift()
    first = jax.jit(env.reset)(jax.random.PRNGKey(0))
    second = jax.jit(env.step)(first, np.float32([2]))
    assert (env.observation_size, env.action_size, env.dt) == approx((2, 1, DT))
    assert jax.tree.map(jax.typeof, first) == jax.tree.map(jax.typeof, second)
    assert (first.reward, first.done, second.done) == (0, 0, 0) and second.metrics.keys() == {"place", "fault"}
    assert float(second.reward) == approx(2 * DT, rel=1e-4)


@given(st.integers(0, 2**31))
def test_each_world_ends_and_begins_anew_by_itself(seed):
    (reset, step), forces = batched(), np.random.default_rng(seed).uniform(0, 20, (12, WORLDS)).astype("float32")
    state, speed, age, total = reset(keys(seed)), *np.zeros((3, WORLDS))
    starts = [*np.asarray(state.obs[:, 0])]
    for force in forces:
        place = np.asarray(state.obs[:, 0]) + speed * DT + force * DT**2 / 2 * (1 + 1 / 96)  # semi-implicit Euler
        state, speed, age = step(state, force[:, None]), speed + force * DT, age + 1
        total, failed = total + speed, np.asarray(state.info["final_obs"][:, 0]) > 1
        done = failed | (age == LENGTH)
        assert state.info["final_obs"] == approx(np.c_[place, speed], abs=1e-3)
        assert state.info["episode_metrics"]["sum_reward"] == approx(total, abs=1e-3)
        assert (state.done == done.astype("float32")).all() and (
            np.asarray(state.info["truncation"]) == done & ~failed
        ).all()
        assert (state.obs[done, 1] == 0).all() and (state.data.steps[done] == 0).all()
        starts += [*np.asarray(state.obs[done, 0])]
        speed, age, total = np.where(done, 0, [speed, age, total])
    assert len(set(starts)) == len(starts) > 2 * WORLDS


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_world_with_a_fault_ends_alone_and_is_counted(bad):
    (reset, step), actions = batched(), np.ones((WORLDS, 1), "float32")
    state = step(reset(keys()), np.where(np.arange(WORLDS)[:, None] == 3, np.float32(bad), actions))
    assert state.done.tolist() == state.metrics["fault"].tolist() == np.eye(WORLDS)[3].tolist()
    assert state.reward[3] == 0 and state.info["truncation"][3] == 0 and np.isfinite(state.info["final_obs"]).all()
    state = step(state, actions)
    assert not state.metrics["fault"].any() and state.reward[3] == approx(DT, rel=1e-4)


def test_worlds_are_randomised_once_or_for_each_episode():
    masses = np.arange(1, WORLDS + 1, dtype="float32")

    def heavier(data, key):
        return js.set_body(data, 1, gravity_scale=-jax.random.uniform(key))

    def weighed(data):
        return jax.vmap(lambda mass: js.set_body(data, 1, mass=mass))(masses)

    batch, scales = envs.wrap_for_training(Drift(randomize=heavier), 2, 2, weighed), []
    state, step = jax.jit(batch.reset)(keys()), jax.jit(batch.step)
    for _ in range(3):
        scales += state.data.bodies.gravity_scale[:, 1].tolist()
        state = step(state, np.ones((WORLDS, 1), "float32"))
        assert state.reward == approx(3 * DT / masses, rel=1e-4) and state.done.all()  # two actions' speeds
    assert len(set(scales)) == 3 * WORLDS


def test_vector_resets_in_the_step_after_an_end_and_works_in_gymnasiums_wrappers():
    env = wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(wrappers.RescaleAction(vector(), -1.0, 1.0)))
    assert isinstance(vector(), gymnasium.vector.VectorEnv) and env.reset(seed=0)[0].shape == (WORLDS, 2)
    actions = np.where(np.arange(WORLDS)[:, None] == 0, 1, 1 / 99).astype("float32")
    _, rewards, terminated, truncated, infos = zip(*(env.step(actions) for _ in range(7)), strict=True)
    assert np.array(rewards)[:, 1] == approx(DT * np.array([1, 2, 3, 4, 5, 0, 1]), abs=1e-3)
    assert np.argwhere(terminated).tolist() == [[1, 0], [4, 0]]
    assert np.argwhere(truncated).tolist() == [[4, world] for world in range(1, WORLDS)]
    assert infos[4]["episode"]["r"][1] == approx(15 * DT, abs=1e-3) and infos[4]["episode"]["l"][1] == LENGTH


def test_vector_repeats_under_a_seed_and_resets_a_mask():
    env, actions = vector(), np.ones((WORLDS, 1))
    first, again, other = (env.reset(seed=seed)[0] for seed in (1, 1, None))
    assert first in env.observation_space and (first == again).all() and (first[:, 0] != other[:, 0]).all()
    env.step(actions)
    mask = np.arange(WORLDS) % 2 == 0
    assert ((env.reset(options={"reset_mask": mask})[0][:, 1] == 0) == mask).all()
    assert env.data.steps.tolist() == np.where(mask, 0, 24).tolist()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: envs.make("Ant-v5"), ValueError, "The names are Hopper"),
        (lambda: envs.make("Hopper", frameskip=2), TypeError, "frame_skip"),
        (lambda: envs.make("Push", objects=2), ValueError, "objects"),
        (lambda: envs.vector(Drift(), 0), ValueError, "worlds"),
        (lambda: envs.vector(Drift(), 2, episode_length=3), TypeError, "constructor"),
        (lambda: envs.vector(Drift(), 2).step(np.zeros((2, 1))), gymnasium.error.ResetNeeded, "reset"),
        (lambda: vector().step(np.zeros(WORLDS)), ValueError, "shape"),
        (lambda: envs.wrap_for_training("Ant"), TypeError, "envs.make"),
        (lambda: envs.wrap_for_training(Drift()).reset(jax.random.key(0)), ValueError, "split"),
        (lambda: envs.wrap_for_training(Drift(), randomization_fn=lambda x: (x, 0)), TypeError, "in_axes"),
        (lambda: envs.Env(World().build(), 1).reset(jax.random.key(0)), NotImplementedError, "score"),
        (lambda: envs.Env(js.replicate(World().build(), 2), 1), ValueError, "one world"),
        (lambda: Drift().step(batched()[0](keys()), np.zeros(1)), ValueError, "vmap"),
    ],
)
def test_bad_input_is_refused_with_its_remedy(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_braxs_ppo_takes_an_environment_and_learns(monkeypatch):
    """Brax 0.14.2 calls a function that JAX has removed, so the test lends it one. It has a single device."""
    train = pytest.importorskip("brax.training.agents.ppo.train").train
    replicated = lambda tree, _: jax.tree.map(lambda x: jnp.asarray(x)[None], tree)  # noqa: E731
    monkeypatch.setattr(jax, "device_put_replicated", replicated, raising=False)
    sizes = {"num_envs": 32, "num_eval_envs": 32, "batch_size": 16, "num_minibatches": 2, "unroll_length": 5}
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        metrics = train(
            Drift(), 8000, episode_length=LENGTH, wrap_env_fn=envs.wrap_for_training, learning_rate=3e-3, **sizes
        )[2]
    # The greatest force of its policy, 1 N, earns 15 DT.
    assert metrics["eval/episode_reward"] > 7.5 * DT and metrics["eval/avg_episode_length"] == LENGTH
