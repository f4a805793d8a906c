"""Defines the networks of the trainers, as plain pytrees."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

Layers = list[tuple[Array, Array]]


def make_layers(key: Array, sizes: tuple[int, ...], last_scale: float = 1) -> Layers:
    scales = [2**0.5] * (len(sizes) - 2) + [last_scale]
    keys = jax.random.split(key, len(scales))
    return [
        (jax.nn.initializers.orthogonal(scale)(key, (before, after)), jnp.zeros(after))
        for key, scale, before, after in zip(keys, scales, sizes, sizes[1:], strict=False)
    ]


def apply_layers(layers: Layers, x: Array) -> Array:
    for weights, bias in layers[:-1]:
        x = jnp.tanh(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


class Moments(NamedTuple):
    """Holds the running mean and variance of the observations."""

    count: Array
    mean: Array
    variance: Array

    @classmethod
    def blank(cls, size: int) -> "Moments":
        return cls(jnp.float32(1e-4), jnp.zeros(size), jnp.ones(size))

    def updated(self, batch: Array) -> "Moments":
        batch = batch.reshape(-1, batch.shape[-1])
        share, shift = len(batch) / (self.count + len(batch)), batch.mean(0) - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * batch.var(0)
        return Moments(self.count + len(batch), self.mean + share * shift, variance)

    def normalise(self, obs: Array) -> Array:
        return jnp.clip((obs - self.mean) / jnp.sqrt(self.variance + 1e-4), -10, 10)


class Policy(NamedTuple):
    """Maps an observation to an action within its range. Training adds noise before the `tanh`."""

    layers: Layers
    moments: Moments
    action_range: Array

    def squash(self, x: Array) -> Array:
        low, high = self.action_range.T
        return low + (high - low) * (1 + jnp.tanh(x)) / 2

    def __call__(self, obs: Array) -> Array:
        return self.squash(apply_layers(self.layers, self.moments.normalise(obs)))


def lambda_returns(rewards: Array, next_values: Array, done: Array, discount: float, mix: float) -> Array:
    """Returns the TD(λ) targets of (time, world) arrays. `next_values` must be 0 where an episode has failed."""

    def earlier(later: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        reward, value, done = step
        target = reward + discount * (value + mix * (1 - done) * (later - value))
        return target, target

    return jax.lax.scan(earlier, next_values[-1], (rewards, next_values, done), reverse=True)[1]
