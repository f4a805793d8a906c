"""Defines the running tasks, with the observations, rewards and endings of version 5 of Gymnasium's."""

import math
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsleep._base.config import Capacity, Sleep
from jaxsleep._scene.load_model import load_model
from jaxsleep._scene.models.controls import get_actuators, set_control
from jaxsleep._scene.models.coordinates import get_coordinates, set_coordinates
from jaxsleep._state.arguments import suggestion
from jaxsleep._state.state import State
from jaxsleep.envs import _spatial
from jaxsleep.envs._env import Env, Score
from jaxsleep.envs._optional import require_gymnasium

_COMMON = {
    "forward_reward_weight": 1.0,
    "exclude_current_positions_from_observation": True,
    "episode_length": 1000,
    "randomize": None,
    "solver_substeps": None,
}
_MORTAL = {"healthy_reward": 1.0, "terminate_when_unhealthy": True}


def _within(x: Array, bounds: Any) -> Array:
    return ((bounds[0] < x) & (x < bounds[1])).all()


def _capacity(m: Any) -> Capacity:
    """Has room for all pairs that a model's filters allow, if those are few. Resets and wrenches pay for each row."""
    allowed = (m.geom_contype[:, None] & m.geom_conaffinity) != 0
    most = int(np.triu(allowed | allowed.T, 1).sum()) + m.npair
    return Capacity(contacts=most) if 0 < most <= 4 * m.ngeom and not m.nhfield else Capacity()


class _Runner(Env):
    """Rewards a robot for its speed along x. Its `config` holds Gymnasium's keywords."""

    defaults: dict[str, Any]
    hidden = 1  # leading entries of qpos that tell where it is on the ground
    fastest = math.inf  # the greatest entry of qvel in an observation
    normal_speeds = False  # whether the noise of the first qvel is normal, and not uniform

    def __init__(self, **config: Any) -> None:
        known = _COMMON | self.defaults
        for name in config.keys() - known.keys():
            raise TypeError(f"unknown keyword {name!r} for {type(self).__name__}.{suggestion(name, known)}")
        self.config = c = SimpleNamespace(**known | config)
        installed = require_gymnasium() / "envs" / "mujoco" / "assets" / c.xml_file
        path = installed if installed.exists() else Path(c.xml_file).expanduser()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*'settotalmass' is deprecated")  # in Gymnasium's own cheetah
            scene = load_model(path, sleep=Sleep(enabled=False), solver_substeps=c.solver_substeps)
        self.model = scene.models[0]
        scene._capacity = _capacity(self.model._file.model)
        self.slots = np.asarray(self.model.bodies.index)[1:]
        keywords = {"n_substeps": c.frame_skip, "episode_length": c.episode_length, "randomize": c.randomize}
        ranges = self.model.control_range
        super().__init__(scene.build(), len(ranges), action_range=ranges, **keywords)

    def start(self, data: State, key: Array) -> State:
        qpos, qvel = get_coordinates(data, self.model)
        keys, scale = jax.random.split(key), self.config.reset_noise_scale
        qpos += scale * jax.random.uniform(keys[0], qpos.shape, qpos.dtype, -1, 1)
        if self.normal_speeds:
            qvel += scale * jax.random.normal(keys[1], qvel.shape, qvel.dtype)
        else:
            qvel += scale * jax.random.uniform(keys[1], qvel.shape, qvel.dtype, -1, 1)
        return set_coordinates(data, self.model, qpos, qvel)

    def act(self, data: State, action: Array) -> State:
        return set_control(data, self.model, action)

    def observe(self, data: State) -> Array:
        qpos, qvel = get_coordinates(data, self.model)
        hidden = self.hidden if self.config.exclude_current_positions_from_observation else 0
        parts = qpos[hidden:], jnp.clip(qvel, -self.fastest, self.fastest), *self.further_observations(data)
        return jnp.concatenate([x.ravel() for x in parts])

    def further_observations(self, data: State) -> list[Array]:
        return []

    def progress(self, data: State) -> Array:
        return get_coordinates(data, self.model)[0][0]

    def is_healthy(self, qpos: Array, qvel: Array) -> Array:
        raise NotImplementedError

    def further_rewards(self, data: State) -> dict[str, Array]:
        return {}

    def score(self, before: State, action: Array, after: State) -> Score:
        c, speed = self.config, (self.progress(after) - self.progress(before)) / (after.dt * self.n_substeps)
        rewards = {
            "reward_forward": c.forward_reward_weight * speed,
            "reward_ctrl": -c.ctrl_cost_weight * (action**2).sum(),
        }
        done = jnp.bool_(False)
        if "healthy_reward" in self.defaults:
            healthy = self.is_healthy(*get_coordinates(after, self.model))
            rewards["reward_survive"] = c.healthy_reward * healthy.astype(speed.dtype)
            done = ~healthy & bool(c.terminate_when_unhealthy)
        rewards |= self.further_rewards(after)
        return sum(rewards.values()), done, rewards | {"x_velocity": speed}


class Walker2d(_Runner):
    fastest = 10
    defaults = _MORTAL | {
        "xml_file": "walker2d_v5.xml",
        "frame_skip": 4,
        "ctrl_cost_weight": 1e-3,
        "reset_noise_scale": 5e-3,
        "healthy_z_range": (0.8, 2.0),
        "healthy_angle_range": (-1.0, 1.0),
    }

    def is_healthy(self, qpos: Array, qvel: Array) -> Array:
        return _within(qpos[1], self.config.healthy_z_range) & _within(qpos[2], self.config.healthy_angle_range)


class Hopper(Walker2d):
    defaults = Walker2d.defaults | {
        "xml_file": "hopper.xml",
        "healthy_z_range": (0.7, math.inf),
        "healthy_angle_range": (-0.2, 0.2),
        "healthy_state_range": (-100.0, 100.0),
    }

    def is_healthy(self, qpos: Array, qvel: Array) -> Array:
        return super().is_healthy(qpos, qvel) & _within(jnp.append(qpos[2:], qvel), self.config.healthy_state_range)


class HalfCheetah(_Runner):
    normal_speeds = True
    defaults = {"xml_file": "half_cheetah.xml", "frame_skip": 5, "ctrl_cost_weight": 0.1, "reset_noise_scale": 0.1}


class Ant(_Runner):
    hidden, normal_speeds = 2, True
    defaults = _MORTAL | {
        "xml_file": "ant.xml",
        "frame_skip": 5,
        "ctrl_cost_weight": 0.5,
        "reset_noise_scale": 0.1,
        "healthy_z_range": (0.2, 1.0),
        "contact_cost_weight": 5e-4,
        "contact_force_range": (-1.0, 1.0),
        "include_cfrc_ext_in_observation": True,
    }

    def _contacts(self, data: State) -> Array:
        return jnp.clip(_spatial.wrenches(data, self.slots), *self.config.contact_force_range)

    def further_observations(self, data: State) -> list[Array]:
        return [self._contacts(data)] if self.config.include_cfrc_ext_in_observation else []

    def is_healthy(self, qpos: Array, qvel: Array) -> Array:
        return _within(qpos[2], self.config.healthy_z_range)

    def further_rewards(self, data: State) -> dict[str, Array]:
        return {"reward_contact": -self.config.contact_cost_weight * (self._contacts(data) ** 2).sum()}


class Humanoid(_Runner):
    hidden = 2
    defaults = _MORTAL | {
        "xml_file": "humanoid.xml",
        "frame_skip": 5,
        "forward_reward_weight": 1.25,
        "ctrl_cost_weight": 0.1,
        "reset_noise_scale": 1e-2,
        "healthy_reward": 5.0,
        "healthy_z_range": (1.0, 2.0),
        "contact_cost_weight": 5e-7,
        "contact_cost_range": (-math.inf, 10.0),
        **{f"include_{name}_in_observation": True for name in ("cinert", "cvel", "qfrc_actuator", "cfrc_ext")},
    }

    def _joint_forces(self, data: State, _: np.ndarray) -> Array:
        m, force = self.model._file.model, get_actuators(data, self.model).force
        dofs, gears = m.jnt_dofadr[m.actuator_trnid[:, 0]], m.actuator_gear[:, 0].astype(force.dtype)
        return jnp.zeros(m.nv, force.dtype).at[dofs].add(force * gears)[6:]

    def further_observations(self, data: State) -> list[Array]:
        parts = {"cinert": _spatial.inertias, "cvel": _spatial.twists, "qfrc_actuator": self._joint_forces}
        parts["cfrc_ext"] = _spatial.wrenches
        return [x(data, self.slots) for name, x in parts.items() if vars(self.config)[f"include_{name}_in_observation"]]

    def progress(self, data: State) -> Array:
        return _spatial.center_of_mass(data, self.slots)[0]

    def is_healthy(self, qpos: Array, qvel: Array) -> Array:
        return _within(qpos[2], self.config.healthy_z_range)

    def further_rewards(self, data: State) -> dict[str, Array]:
        cost = self.config.contact_cost_weight * (_spatial.wrenches(data, self.slots) ** 2).sum()
        return {"reward_contact": -jnp.clip(cost, *self.config.contact_cost_range)}
