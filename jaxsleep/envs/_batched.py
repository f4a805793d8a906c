"""Runs an environment in a batch of worlds, with time limits and automatic resets."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.config import whole_number
from jaxsleep._state.batch import where
from jaxsleep._state.state import State, batch_shape
from jaxsleep.envs._env import Env, EnvState, ended_by_faults

_OWN = "steps", "truncation", "time_out", "episode_done", "episode_metrics", "final_obs", "next"  # entries of `info`


def _split(keys: Array) -> tuple[Array, Array]:
    both = jax.vmap(jax.random.split)(keys)
    return both[:, 0], both[:, 1]


def _task_part(state: EnvState) -> EnvState:
    return state.replace(info={name: x for name, x in state.info.items() if name not in _OWN})


class BatchedEnv:
    """Steps all worlds together. Each holds the start of its next episode ready, so a reset only copies that world.

    New starts are drawn for all worlds at once, whenever one of them ends and has used its own already.
    """

    def __init__(self, env: Env, episode_length: int, action_repeat: int, worlds: State | None) -> None:
        self.unwrapped, self._worlds = env, worlds
        self.episode_length = whole_number("episode_length", episode_length, 1)
        self.action_repeat = whole_number("action_repeat", action_repeat, 1)

    def __getattr__(self, name: str) -> Any:
        return getattr(super().__getattribute__("unwrapped"), name)

    def _draw(self, keys: Array) -> EnvState:
        def draw(initial: State | None, key: Array) -> EnvState:
            env = copy.copy(self.unwrapped)
            if initial is not None:
                env.initial = initial
            return ended_by_faults(env.reset(key))

        if self._worlds is not None and batch_shape(self._worlds) != keys.shape[:1]:
            raise ValueError(f"randomization_fn made {batch_shape(self._worlds)} worlds for {len(keys)} keys")
        return jax.vmap(draw)(self._worlds, keys)

    def reset(self, keys: Array) -> EnvState:
        """Begins an episode for each key."""
        if keys.ndim != 2 - jnp.issubdtype(keys.dtype, jax.dtypes.prng_key):
            raise ValueError("reset takes a key for each world. Make them with jax.random.split(key, worlds).")
        keys, own = _split(keys)
        state = self._draw(own)
        if taken := state.info.keys() & set(_OWN):
            raise ValueError(f"the wrapper for training writes info[{taken.pop()!r}]. Give the task's another name.")
        zero = jnp.zeros_like(state.reward)
        info: dict[str, Any] = dict.fromkeys(("steps", "truncation", "time_out", "episode_done"), zero)
        info["episode_metrics"] = jax.tree.map(jnp.zeros_like, state.metrics) | {"sum_reward": zero, "length": zero}
        info["next"] = {
            "start": lax.stop_gradient((state.data, state.obs, state.info)),
            "used": zero == 0,
            "keys": keys,
        }
        return state.replace(info=state.info | info | {"final_obs": state.obs})

    def advance(self, state: EnvState, actions: Array) -> EnvState:
        """Takes a step in each world, and resets none."""

        def step(state: EnvState, action: Array) -> EnvState:
            return ended_by_faults(self.unwrapped.step(state.replace(metrics=state.metrics | {"fault": 0.0}), action))

        def repeat(before: EnvState, _: None) -> tuple[EnvState, None]:
            after = jax.vmap(step)(before, actions)
            reward = before.reward + jnp.where(before.done > 0, 0, after.reward)
            metrics = after.metrics | {"fault": jnp.maximum(before.metrics["fault"], after.metrics["fault"])}
            return after.replace(reward=reward, done=jnp.maximum(before.done, after.done), metrics=metrics), None

        zero, old = jnp.zeros_like(state.reward), state.info
        new = _task_part(state).replace(reward=zero, done=zero, metrics=state.metrics | {"fault": zero})
        new = (repeat(new, None) if self.action_repeat == 1 else lax.scan(repeat, new, length=self.action_repeat))[0]
        before = jnp.where(old["episode_done"] > 0, 0, old["steps"])  # Brax reads an episode's length after its end
        steps = before + self.action_repeat
        truncation = jnp.where(steps >= self.episode_length, 1 - new.done, 0)
        done, length = new.done + truncation, zero + self.action_repeat
        gains = new.metrics | {"sum_reward": new.reward, "length": length}

        def total(name: str, x: Array) -> Array:
            return jnp.where(lax.expand_dims(before > 0, range(1, x.ndim)), x, 0) + gains[name]

        info = {"steps": steps, "truncation": truncation, "time_out": truncation, "episode_done": done}
        sums = {name: total(name, x) for name, x in old["episode_metrics"].items()}
        return new.replace(done=done, info=old | new.info | info | {"episode_metrics": sums, "final_obs": new.obs})

    def restart(self, state: EnvState, ended: Array) -> EnvState:
        """Gives the `ended` worlds the data, the observation and the task's `info` of a new episode."""

        def refill(ready: dict[str, Any]) -> dict[str, Any]:
            keys, own = _split(ready["keys"])
            first = self._draw(own)
            start = lax.stop_gradient((first.data, first.obs, first.info))
            return {"start": start, "used": jnp.zeros_like(ended), "keys": keys}

        # XLA would copy the starts through a branch, but it leaves them in place in a loop.
        ready = lax.while_loop(lambda x: (x["used"] & ended).any(), refill, lax.stop_gradient(state.info["next"]))
        data, *first = ready["start"]

        def choose(new: Array, old: Array) -> Array:
            return lax.select(lax.broadcast_in_dim(ended, old.shape, (0,)), new, old)

        obs, info = jax.tree.map(choose, first, [state.obs, {name: state.info[name] for name in first[1]}])
        info["next"] = ready | {"used": ready["used"] | ended}
        info["episode_done"] = jnp.where(ended, 1, state.info["episode_done"])
        return state.replace(data=where(ended, data, state.data), obs=obs, info=state.info | info)

    def step(self, state: EnvState, actions: Array) -> EnvState:
        """Steps each world. One that is `done` begins anew, and `info["final_obs"]` is its last observation."""
        state = self.advance(state, actions)
        return self.restart(state, state.done > 0)


def wrap_for_training(
    env: Env,
    episode_length: int | None = None,
    action_repeat: int = 1,
    randomization_fn: Callable[[State], State] | None = None,
) -> BatchedEnv:
    """Batches an environment, truncates its episodes and resets those that end. It is a `wrap_env_fn` for Brax.

    Args:
        episode_length: By default that of the environment.
        randomization_fn: Maps `env.initial` to a batch with a world for each key of `reset`, which holds for all its
            episodes.
    """
    if not isinstance(env, Env):
        raise TypeError(f"env must be an Env, such as envs.make returns, got {type(env).__name__}")
    worlds = None if randomization_fn is None else randomization_fn(env.initial)
    if not (worlds is None or isinstance(worlds, State)):
        raise TypeError("randomization_fn must return a batched State alone, without in_axes. Make it with jax.vmap.")
    return BatchedEnv(env, env.episode_length if episode_length is None else episode_length, action_repeat, worlds)
