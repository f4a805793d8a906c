"""Runs a trainer with a progress bar, and evaluates and records its policy."""

import functools
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxsleep as js
from jaxsleep import envs
from training.networks import Moments, Policy

with warnings.catch_warnings(action="ignore"):  # of a notebook without ipywidgets
    from tqdm.auto import tqdm


class Learner(NamedTuple):
    weights: dict[str, Any]
    memory: Any  # the optimiser's
    moments: Moments

    @staticmethod
    def record(before: envs.EnvState, after: envs.EnvState) -> dict[str, Array]:
        """Returns what the trainers keep of a step."""
        step = {"obs": before.obs, "final_obs": after.info["final_obs"], "reward": after.reward, "done": after.done}
        return step | {
            "failed": after.done - after.info["truncation"],
            "return": after.info["episode_metrics"]["sum_reward"],
        }


class Point(NamedTuple):
    """Is a point of a learning curve."""

    samples: int
    seconds: float  # compiling included
    mean_return: float  # of the latest episodes, with the noise and the length that they have in training
    policy: Policy


def train(
    env: envs.Env, trainer: Any, samples: float | None = None, seconds: float | None = None, seed: int = 0
) -> list[Point]:
    """Trains for so many samples or seconds, whichever comes first. The last point has the final policy."""
    began, keys = time.perf_counter(), jax.random.split(jax.random.key(seed), 3)
    length = min(env.episode_length, trainer.episode_length or env.episode_length)
    batch = envs.wrap_for_training(env, length)
    learner, state = trainer.begin(env, keys[0]), jax.jit(batch.reset)(jax.random.split(keys[1], trainer.worlds))
    # Episodes that all began together would all be at the same stage in each update.
    state.info["steps"] = jnp.floor(jnp.linspace(0, length, trainer.worlds, endpoint=False))

    @functools.partial(jax.jit, donate_argnums=1)
    def update(learner: Learner, state: envs.EnvState, number: int, left: float) -> tuple[Any, ...]:
        learner, state, steps = trainer.update(batch, learner, state, jax.random.fold_in(keys[2], number), left)
        return learner, state, steps["return"], steps["done"]

    curve, returns, spent, size = [], [], 0.0, trainer.worlds * trainer.horizon
    with tqdm(total=1, bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}", disable=None) as bar:
        while spent < 1:
            learner, state, sums, done = update(learner, state, len(curve), 1 - spent)
            returns = [*returns, *np.asarray(sums)[np.asarray(done) > 0]][-trainer.worlds :]
            policy = Policy(learner.weights["actor"], learner.moments, jnp.asarray(env.action_range))
            mean = float(np.mean(returns)) if returns else np.nan
            curve.append(now := Point((len(curve) + 1) * size, time.perf_counter() - began, mean, policy))
            spent = min(max(now.samples / (samples or np.inf), now.seconds / (seconds or np.inf)), 1)
            bar.set_postfix_str(f"{now.samples:,} samples, return {mean:.0f}", refresh=False)
            bar.update(spent - bar.n)
    return curve


def evaluator(env: envs.Env, episodes: int = 32) -> Callable[[Policy], dict[str, float]]:
    """Returns a function that gives a policy's mean `return` without noise, and the mean of each last metric."""
    batch = envs.wrap_for_training(env)

    @jax.jit
    def run(policy: Policy) -> dict[str, Array]:
        def step(carry: tuple[envs.EnvState, Array, Any], _: None) -> tuple[Any, None]:
            state, over, results = carry
            state = batch.step(state, policy(state.obs))
            new = state.metrics | {"return": results["return"] + state.reward}
            results = jax.tree.map(functools.partial(jnp.where, over), results, new)
            return (state, over | (state.done > 0), results), None

        state = batch.reset(jax.random.split(jax.random.key(1000), episodes))
        start = state, state.done > 0, state.metrics | {"return": state.reward}
        return jax.tree.map(jnp.mean, jax.lax.scan(step, start, length=env.episode_length)[0][2])

    return lambda policy: jax.tree.map(float, run(policy))


def replay(env: envs.Env, policy: Policy, actions: int = 300) -> Any:
    """Records the start of one episode, for `js.show`."""

    def act(data: js.State, step: Array) -> js.State:
        return jax.lax.cond(step % env.n_substeps == 0, lambda: env.act(data, policy(env.observe(data))), lambda: data)

    data, steps = jax.jit(env.reset)(jax.random.key(0)).data, min(actions, env.episode_length) * env.n_substeps
    return js.show(*js.rollout(data, steps, before_step=act, every=env.n_substeps))
