"""Implements proximal policy optimisation, after Schulman, Wolski, Dhariwal, Radford and Klimov."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxsleep import envs
from training.loop import Learner
from training.networks import Layers, Moments, Policy, apply_layers, lambda_returns, make_layers


@dataclasses.dataclass(frozen=True)
class PPO:
    """Holds the settings. `begin` and `update` are what `train` calls."""

    worlds: int = 128
    horizon: int = 64  # with half of this, some seeds of Hopper never learn more than one lunge
    episode_length: int | None = None  # a limit in training, where it is below the task's
    epochs: int = 4
    minibatches: int = 16
    rate: float = 1e-3
    discount: float = 0.99
    mix: float = 0.95
    clip: float = 0.2
    width: int = 64

    @property
    def optimiser(self) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(1), optax.scale_by_adam())

    def begin(self, env: envs.Env, key: Array) -> Learner:
        keys, sizes = jax.random.split(key), (env.observation_size, self.width, self.width)
        weights = {
            "actor": make_layers(keys[0], (*sizes, env.action_size), 0.01),
            "critic": make_layers(keys[1], (*sizes, 1)),
            "log_std": jnp.full(env.action_size, -0.5, "float32"),
        }
        return Learner(weights, self.optimiser.init(weights), Moments.blank(sizes[0]))

    def _value(self, critic: Layers, obs: Array) -> Array:
        return apply_layers(critic, obs)[..., 0] / (1 - self.discount)

    def _loss(self, weights: Any, batch: dict[str, Array]) -> Array:
        noise = (batch["sample"] - apply_layers(weights["actor"], batch["obs"])) * jnp.exp(-weights["log_std"])
        ratio = jnp.exp(-(noise**2 / 2 + weights["log_std"]).sum(-1) - batch["log_density"])
        advantage = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
        gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - self.clip, 1 + self.clip) * advantage)
        error = (self._value(weights["critic"], batch["obs"]) - batch["target"]) * (1 - self.discount)
        return (error**2).mean() - gain.mean()

    def update(self, env: Any, learner: Learner, state: envs.EnvState, key: Array, left: Array) -> tuple[Any, ...]:
        """Returns the learner, the state and the steps that it took. `left` is the share of the run still to come."""
        (weights, _, moments), keys = learner, jax.random.split(key)
        policy = Policy(weights["actor"], moments, jnp.asarray(env.action_range))

        def act(state: envs.EnvState, noise: Array) -> tuple[envs.EnvState, dict[str, Array]]:
            sample = apply_layers(policy.layers, moments.normalise(state.obs)) + jnp.exp(weights["log_std"]) * noise
            after = env.step(state, policy.squash(sample))
            return after, Learner.record(state, after) | {"sample": sample}

        noise = jax.random.normal(keys[0], (self.horizon, self.worlds, env.action_size))
        state, steps = jax.lax.scan(act, state, noise)
        obs = moments.normalise(steps["obs"])
        later = self._value(weights["critic"], moments.normalise(steps["final_obs"])) * (1 - steps["failed"])
        target = lambda_returns(steps["reward"], later, steps["done"], self.discount, self.mix)
        data = {"obs": obs, "sample": steps["sample"], "log_density": -(noise**2 / 2 + weights["log_std"]).sum(-1)}
        data |= {"target": target, "advantage": target - self._value(weights["critic"], obs)}
        data, count = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), data), self.horizon * self.worlds

        def descend(carry: tuple[Any, Any], rows: Array) -> tuple[tuple[Any, Any], None]:
            gradient = jax.grad(self._loss)(carry[0], jax.tree.map(lambda x: x[rows], data))
            direction, memory = self.optimiser.update(gradient, carry[1])
            return (optax.tree.add_scale(carry[0], -self.rate * left, direction), memory), None

        orders = jax.vmap(lambda key: jax.random.permutation(key, count))(jax.random.split(keys[1], self.epochs))
        (weights, memory), _ = jax.lax.scan(descend, learner[:2], orders.reshape(-1, count // self.minibatches))
        return Learner(weights, memory, moments.updated(steps["obs"])), state, steps
