"""Environments for reinforcement learning, with MuJoCo Playground's conventions and a Gymnasium vector interface."""

from jaxsleep.envs._batched import wrap_for_training
from jaxsleep.envs._env import Env, EnvState
from jaxsleep.envs._registry import NAMES, make, vector

__all__ = ["NAMES", "Env", "EnvState", "make", "vector", "wrap_for_training"]
