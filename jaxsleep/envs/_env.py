"""Defines the base class of environments, and their state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxsleep._base.config import whole_number
from jaxsleep._pipeline.rollout import advance
from jaxsleep._state.state import State, batch_shape, check_state

Score = tuple[Any, Any, dict[str, Any]]  # the reward, whether the episode ends, and metrics


class EnvState(struct.PyTreeNode):
    """Holds the state of an environment. `reward`, `done` and each of the `metrics` are floats."""

    data: State
    obs: Any
    reward: Array
    done: Array
    metrics: dict[str, Array]
    info: dict[str, Any]


def ended_by_faults(state: EnvState) -> EnvState:
    """Ends the episode of a world that has a status bit, or any result that is not finite, and counts it as a fault.

    Its reward is 0, and so is each number that was not finite, so that it cannot spoil a trainer's statistics.
    """
    results = state.obs, state.reward, state.metrics
    finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(results)]).all()
    obs, reward, metrics = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, jnp.zeros_like(x)), results)
    fault = (state.data.status != 0) | ~finite | (metrics.get("fault", 0) > 0)
    return state.replace(
        obs=obs,
        reward=jnp.where(fault, 0, reward),
        done=jnp.where(fault, 1, state.done),
        metrics=metrics | {"fault": fault.astype(reward.dtype)},
    )


class Env:
    """Is the base class of a task. `reset` and `step` are pure functions of one world.

    A subclass passes its built scene to `__init__`, and defines `act`, `observe` and `score`, and usually `start`. What
    else an episode needs to know, such as a goal, goes into `data.user`.

    Args:
        initial: The state that `start` gets.
        n_substeps: The steps of the simulation for each action.
        episode_length: The actions after which `wrap_for_training` and `vector` truncate an episode.
        action_range: The least and the greatest action, as a pair or as a pair for each entry.
        randomize: `randomize(data, key)` returns the world with other masses, frictions or the like, for each episode.
    """

    def __init__(
        self,
        initial: State,
        action_size: int,
        *,
        n_substeps: int = 1,
        episode_length: int = 1000,
        action_range: Any = (-1, 1),
        randomize: Callable[[State, Array], State] | None = None,
    ) -> None:
        check_state(initial)
        if batch_shape(initial):
            raise ValueError("an environment is one world. Pass scene.build(), and batch it with wrap_for_training.")
        if not (randomize is None or callable(randomize)):
            raise TypeError(f"randomize must be a function of the state and a key, got {randomize!r}")
        self.initial, self.randomize = initial, randomize
        self.action_size = whole_number("action_size", action_size, 1)
        self.n_substeps = whole_number("n_substeps", n_substeps, 1)
        self.episode_length = whole_number("episode_length", episode_length, 1)
        self.action_range = np.broadcast_to(np.asarray(action_range, "float32"), (self.action_size, 2))
        self.sim_dt = float(initial.dt)
        self.dt = self.sim_dt * self.n_substeps

    def start(self, data: State, key: Array) -> State:
        """Returns the first state of an episode."""
        return data

    def act(self, data: State, action: Array) -> State:
        """Sets the controls, which then hold for `n_substeps` steps."""
        raise NotImplementedError(f"{type(self).__name__} must define act(data, action), which returns the new data")

    def observe(self, data: State) -> Any:
        """Returns an array, or a dict of them."""
        raise NotImplementedError(f"{type(self).__name__} must define observe(data), which returns the observation")

    def score(self, before: State, action: Array, after: State) -> Score:
        """Returns the reward of a step, whether it ends the episode, and a dict of metrics."""
        raise NotImplementedError(
            f"{type(self).__name__} must define score(before, action, after), which returns (reward, done, metrics)"
        )

    @property
    def observation_size(self) -> Any:
        """Returns the length of an observation, or the shapes in a dict of them."""
        obs = jax.eval_shape(self.reset, jax.random.key(0)).obs
        return jax.tree.map(lambda x: x.shape, obs) if isinstance(obs, dict) else obs.shape[-1]

    @property
    def unwrapped(self) -> "Env":
        return self

    def _result(self, data: State, score: Score, info: dict[str, Any]) -> EnvState:
        if not (isinstance(score, tuple) and len(score) == 3 and isinstance(score[2], dict)):
            raise TypeError("score must return (reward, done, metrics), of which the last is a dict that may be empty")
        reward, done, metrics = jax.tree.map(lambda x: jnp.asarray(x).astype(data.dt.dtype), score)
        if reward.shape or done.shape:
            raise ValueError(f"score must return one reward and one done, got shapes {reward.shape} and {done.shape}")
        return ended_by_faults(EnvState(data, self.observe(data), reward, done, metrics, info))

    def reset(self, key: Array) -> EnvState:
        """Begins an episode."""
        first, second = jax.random.split(key)
        data = self.start(self.initial if self.randomize is None else self.randomize(self.initial, first), second)
        score = jax.eval_shape(self.score, data, jnp.zeros(self.action_size, data.dt.dtype), data)
        return self._result(data, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), score), {})

    def step(self, state: EnvState, action: Any) -> EnvState:
        """Applies an action for `dt` seconds. It does not reset an episode that ends."""
        if batch_shape(state.data):
            raise ValueError("step takes one world. For a batch, use jax.vmap(env.step) or wrap_for_training(env).")
        if (action := jnp.asarray(action, state.data.dt.dtype)).shape != (self.action_size,):
            raise ValueError(f"action must have the shape {(self.action_size,)}, got {action.shape}")
        data = advance(self.act(state.data, action), self.n_substeps)
        result = self._result(data, self.score(state.data, action, data), dict(state.info))
        return result.replace(metrics=state.metrics | result.metrics)  # a wrapper may have added some
