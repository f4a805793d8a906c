"""Solves the tasks among boxes with scripted policies, which read only the observations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsleep import envs

pytestmark = pytest.mark.slow


def episodes(name, policy):
    env = envs.make(name, objects=100)

    def step(state, _):
        state = env.step(state, policy(state.obs))
        return state, state.metrics | {"awake": state.data.bodies.awake[env.boxes].sum()}

    def episode(key):
        return jax.lax.scan(step, env.reset(key), length=env.episode_length)[1]

    metrics = jax.tree.map(np.asarray, jax.jit(jax.vmap(episode))(jax.random.split(jax.random.key(0), 32)))
    assert not metrics["fault"].any() and not metrics["success"][:, 0].any() and not metrics["awake"][:, 0].any()
    return metrics


def test_gripper_that_descends_closes_and_rises_lifts_its_box_and_wakes_no_other():
    def policy(obs):
        offset, height, opening = 0.2 * obs[:3], 0.2 * obs[3], obs[11:13].mean()
        aligned, around = jnp.linalg.norm(offset[:2]) < 0.01, jnp.linalg.norm(offset) < 0.02
        gripped = around & (opening < -0.3) & (abs(obs[16:18].sum()) < 0.1)  # the fingers have come to rest
        up = jnp.where(gripped, 0.2 - height, jnp.where(aligned, offset[2], 0))
        return jnp.append(20 * jnp.append(offset[:2], up), jnp.where(around, -1.0, 1.0))

    metrics = episodes("Pick", policy)
    assert metrics["success"][:, -1].all() and metrics["awake"].max() == 1


def test_rod_that_stays_behind_the_puck_brings_it_nearer_and_wakes_few_boxes():
    def policy(obs):
        goal, rod = 0.5 * obs[:2], 0.2 * obs[2:4]
        ahead = goal / jnp.linalg.norm(goal)
        aside = rod - ahead * (rod @ ahead)
        return ahead * jnp.minimum(0.5, 5 * jnp.linalg.norm(goal)) - 30 * aside

    metrics = episodes("Push", policy)
    assert np.median(metrics["distance"].min(1)) < 0.1 and 0 < metrics["awake"].mean() < 4


def test_observation_ends_with_the_four_nearest_boxes():
    env = envs.make("Push", objects=100)
    data = jax.jit(env.reset)(jax.random.key(0)).data
    for seed in range(8):
        places = np.random.default_rng(seed).normal(size=data.bodies.position.shape).astype("float32")
        obs = env.observe(data.replace(bodies=data.bodies.replace(position=jnp.asarray(places))))
        nearest = sorted(places[env.boxes] - places[env.puck], key=np.linalg.norm)[:4]
        assert 0.2 * obs[-12:] == pytest.approx(np.ravel(nearest), abs=1e-5)
