"""Presents a batch of worlds as a Gymnasium vector environment."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import error, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from jax import Array

from jaxsleep._base.config import whole_number
from jaxsleep.envs._batched import wrap_for_training
from jaxsleep.envs._env import Env, EnvState


def _space(obs: Any) -> spaces.Space[Any]:
    if isinstance(obs, dict):
        return spaces.Dict({name: _space(x) for name, x in obs.items()})
    return spaces.Box(-np.inf, np.inf, obs.shape, obs.dtype.type)


class GymnasiumVector(VectorEnv[Any, Any, Any]):
    """Takes and returns NumPy arrays. As in Gymnasium, the step after the end of an episode resets that world."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, "render_modes": []}

    def __init__(self, env: Env, worlds: int) -> None:
        self.num_envs, self._batch = whole_number("worlds", worlds, 1), wrap_for_training(env)
        self.single_observation_space = _space(jax.eval_shape(env.reset, jax.random.key(0)).obs)
        self.single_action_space = spaces.Box(*env.action_range.T)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._state: EnvState | None = None
        self._begin = jax.jit(lambda seeds: self._batch.reset(jax.vmap(jax.random.wrap_key_data)(seeds)))
        self._advance = jax.jit(self._advance_or_restart, donate_argnums=0)
        self._restart = jax.jit(self._restarted, donate_argnums=0)

    @property
    def data(self) -> Any:
        """Returns a copy of the batched `State`."""
        return jax.tree.map(jnp.copy, self._running().data)

    def _running(self) -> EnvState:
        if self._state is None:
            raise error.ResetNeeded("call reset() first")
        return self._state

    def _restarted(self, state: EnvState, ended: Array) -> EnvState:
        def cleared(x: Array) -> Array:
            return jnp.where(jax.lax.expand_dims(ended, range(1, x.ndim)), 0, x)

        state = self._batch.restart(state, ended)
        reward, done, metrics = jax.tree.map(cleared, (state.reward, state.done, state.metrics))
        info = state.info | {"truncation": cleared(state.info["truncation"])}
        return state.replace(reward=reward, done=done, metrics=metrics, info=info)

    def _advance_or_restart(self, state: EnvState, actions: Array) -> EnvState:
        return self._restarted(self._batch.advance(state, actions), state.done > 0)

    def reset(self, *, seed: int | Sequence[int] | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Begins new episodes, in all worlds or in those of `options["reset_mask"]`."""
        if (mask := (options or {}).get("reset_mask")) is not None:
            if seed is not None or np.shape(mask) != (self.num_envs,):
                raise ValueError(f"reset_mask must be {self.num_envs} booleans, and cannot go with a seed")
            self._state = self._restart(self._running(), np.asarray(mask, bool))
        else:
            if seed is not None:
                self._np_random_seed = seed  # type: ignore[assignment]
                self._np_random = np.random.default_rng(seed)
            self._state = self._begin(self.np_random.integers(2**32, size=(self.num_envs, 2), dtype="uint32"))
        return jax.tree.map(np.array, self._state.obs), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if (actions := np.asarray(actions, "float32")).shape != self.action_space.shape:
            raise ValueError(f"actions must have the shape {self.action_space.shape}, got {actions.shape}")
        state = self._state = self._advance(self._running(), actions)
        results = state.obs, state.reward, state.done, state.info["truncation"], state.metrics
        obs, reward, done, truncation, metrics = jax.tree.map(np.array, results)
        masks = {f"_{name}": np.ones(self.num_envs, bool) for name in metrics}
        return obs, reward.astype(float), done > truncation, truncation > 0, metrics | masks
