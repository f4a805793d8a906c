"""Implements short-horizon actor-critic, after Xu, Makoviychuk, Narang, Ramos, Matusik, Garg and Macklin.

The actor descends the gradient of a few steps' rewards through the simulator, plus a critic's value of the rest.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxsleep import envs
from training.loop import Learner
from training.networks import Layers, Moments, Policy, apply_layers, lambda_returns, make_layers


@jax.custom_vjp
def _clip_gradient(x: Array, limit: Array) -> Array:
    """Is the identity. On the way back it limits each row to `limit` times the median length."""
    return x


def _clipped(limit: Array, gradient: Array) -> tuple[Array, None]:
    gradient = jnp.nan_to_num(gradient, posinf=0, neginf=0)
    lengths = jnp.linalg.norm(gradient, axis=-1, keepdims=True)
    return gradient * jnp.minimum(1, limit * jnp.median(lengths) / (lengths + 1e-20)), None


_clip_gradient.defvjp(lambda x, limit: (x, limit), _clipped)


class _Replay(NamedTuple):
    """Is a ring buffer of the latest short rollouts, each of one world. Its arrays are (rollout, time, ...)."""

    steps: dict[str, Array]
    added: Array

    @classmethod
    def blank(cls, room: int, horizon: int, size: int) -> "_Replay":
        steps = {name: jnp.zeros((room, horizon, size)) for name in ("obs", "final_obs")}
        return cls(steps | {name: jnp.zeros((room, horizon)) for name in ("reward", "done", "failed")}, jnp.int32(0))

    def joined_by(self, steps: dict[str, Array]) -> "_Replay":
        rows = (self.added + jnp.arange(steps["done"].shape[1])) % len(self.steps["done"])
        joined = {name: old.at[rows].set(steps[name].swapaxes(0, 1)) for name, old in self.steps.items()}
        return _Replay(joined, self.added + len(rows))

    def sample(self, key: Array, count: int) -> dict[str, Array]:
        """Returns (time, rollout, ...) arrays, as an update records them."""
        rows = jax.random.randint(key, (count,), 0, jnp.minimum(self.added, len(self.steps["done"])))
        return {name: x[rows].swapaxes(0, 1) for name, x in self.steps.items()}


@dataclasses.dataclass(frozen=True)
class SHAC:
    """Holds the settings. `begin` and `update` are what `train` calls."""

    worlds: int = 64
    horizon: int = 4  # over more actions, the gradients through a robot's footfalls are mostly noise
    episode_length: int | None = 250  # a robot on its back teaches nothing, and Ant's episode does not end there
    noise: float = 0.08  # fixed, since the gradients would shrink it and leave little exploration
    rate: float = 2e-3
    critic_rate: float = 3e-4
    critic_steps: int = 12
    critic_batch: int = 64  # rollouts
    recalled: int = 64  # updates whose rollouts the critic is fitted to; on the latest alone it follows their noise
    lag: float = 0.2  # the share of the old critic that the actor's critic keeps
    discount: float = 0.99
    mix: float = 0.95
    outlier: float = 6  # a world's gradient in an action counts up to so many times the median
    width: int = 64
    critic_width: int = 128

    @property
    def optimiser(self) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(1), optax.scale_by_adam(0.7, 0.95))

    def begin(self, env: envs.Env, key: Array) -> Learner:
        keys, sizes = jax.random.split(key), (env.observation_size, self.width, self.width)
        actor = make_layers(keys[0], (*sizes, env.action_size), 0.01)
        critic = make_layers(keys[1], (sizes[0], self.critic_width, self.critic_width, 1), 0.01)
        weights = {"actor": actor, "critic": critic, "slow_critic": critic}
        replay = _Replay.blank(self.recalled * self.worlds, self.horizon, sizes[0])
        memories = self.optimiser.init(actor), self.optimiser.init(critic), replay
        return Learner(weights, memories, Moments.blank(sizes[0]))

    def _value(self, critic: Layers, obs: Array) -> Array:
        return apply_layers(critic, obs)[..., 0] / (1 - self.discount)

    def _descend(self, weights: Any, memory: Any, gradient: Any, rate: Array) -> tuple[Any, Any]:
        direction, memory = self.optimiser.update(gradient, memory)
        return optax.tree.add_scale(weights, -rate, direction), memory

    def update(self, env: Any, learner: Learner, state: envs.EnvState, key: Array, left: Array) -> tuple[Any, ...]:
        """Returns the learner, the state and the steps that it took. `left` is the share of the run still to come."""
        (weights, memories, moments), keys = learner, jax.random.split(key)

        def returns(steps: dict[str, Array], mix: float) -> Array:
            later = self._value(weights["slow_critic"], moments.normalise(steps["final_obs"])) * (1 - steps["failed"])
            return lambda_returns(steps["reward"], later, steps["done"], self.discount, mix)

        def loss(actor: Layers) -> tuple[Array, Any]:
            policy = Policy(actor, moments, jnp.asarray(env.action_range))

            def act(state: envs.EnvState, noise: Array) -> tuple[envs.EnvState, dict[str, Array]]:
                obs = moments.normalise(jax.lax.stop_gradient(state.obs))  # it learns faster without this feedback
                sample = apply_layers(policy.layers, obs) + self.noise * noise
                after = env.step(state, policy.squash(_clip_gradient(sample, jnp.float32(self.outlier))))
                return after, Learner.record(state, after)

            noise = jax.random.normal(keys[0], (self.horizon, self.worlds, env.action_size))
            end, steps = jax.lax.scan(act, state, noise)
            begins = jnp.concatenate([jnp.ones((1, self.worlds)), steps["done"][:-1]])
            return -(returns(steps, 1) * begins).mean(), (end, steps)

        gradient, (state, steps) = jax.grad(loss, has_aux=True)(weights["actor"])
        actor, actor_memory = self._descend(weights["actor"], memories[0], gradient, self.rate * left)
        replay = memories[2].joined_by(steps)

        def error(critic: Layers, batch: dict[str, Array]) -> Array:
            values = self._value(critic, moments.normalise(batch["obs"]))
            return (((values - returns(batch, self.mix)) * (1 - self.discount)) ** 2).mean()

        def fit(carry: tuple[Layers, Any], key: Array) -> tuple[tuple[Layers, Any], None]:
            gradient = jax.grad(error)(carry[0], replay.sample(key, self.critic_batch))
            return self._descend(*carry, gradient, self.critic_rate * left), None

        start = weights["critic"], memories[1]
        (critic, critic_memory), _ = jax.lax.scan(fit, start, jax.random.split(keys[1], self.critic_steps))
        slow = optax.incremental_update(weights["slow_critic"], critic, self.lag)
        weights = {"actor": actor, "critic": critic, "slow_critic": slow}
        memories = actor_memory, critic_memory, replay
        return Learner(weights, memories, moments.updated(steps["obs"])), state, steps
