"""Rigid-body physics in pure JAX, in which resting things cost nothing."""

from jaxsleep._batch import replicate, where
from jaxsleep._config import Capacity, Sleep
from jaxsleep._edits.handles import Body
from jaxsleep._geometry.shapes import Box, Capsule, Plane, Sphere
from jaxsleep._rollout import advance, rollout
from jaxsleep._scene import Scene
from jaxsleep._state import State
from jaxsleep._status import Status
from jaxsleep._step import step
