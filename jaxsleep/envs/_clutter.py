"""Defines two tasks for a gantry above a field of boxes, of which only those that it touches are awake."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsleep._base.config import Capacity, whole_number
from jaxsleep._edits.bodies import set_body
from jaxsleep._edits.joints.api import get_joint, set_joint
from jaxsleep._geometry.shapes.box import Box
from jaxsleep._geometry.shapes.capsule import Capsule
from jaxsleep._geometry.shapes.sphere import Sphere
from jaxsleep._joints.types import Motor, SliderJoint
from jaxsleep._pipeline.rollout import advance
from jaxsleep._scene.scene import Scene
from jaxsleep._state.state import State
from jaxsleep.envs._env import Env, Score

_HALF, _PITCH = 0.03, 0.2  # m, of a box and of their grid
_SEEN = 4  # boxes in an observation, the nearest first
_SPEED = 0.5  # m/s, of the gantry at an action of 1
_PARKED = 0.3  # m, the height at which a gantry is built


def _length(x: Array) -> Array:
    """Returns a distance whose derivative is finite at zero."""
    return jnp.sqrt((x * x).sum(-1) + 1e-8)


class _Field(Env):
    """Lays out the boxes. They are the same in each episode, and have fallen asleep once and for all."""

    def _scene(self, objects: int) -> Scene:
        side = math.ceil(math.sqrt(whole_number("objects", objects, _SEEN)))
        grid = np.stack(np.divmod(np.arange(objects), side), 1)
        self.spots = np.float32(_PITCH * (grid - grid.max(0) / 2))
        scene = Scene(capacity=Capacity(contacts=objects + 96))
        scene.add_ground()
        turns = np.random.default_rng(0).uniform(-0.15, 0.15, objects)
        orientation = np.stack([np.cos(turns), 0 * turns, 0 * turns, np.sin(turns)], 1)
        places = np.c_[self.spots, np.full(objects, _HALF)]
        self.boxes = np.asarray(scene.add_body(Box((_HALF,) * 3), places, orientation=orientation, mass=0.2).index)
        self.joints: list[str] = []
        return scene

    def _slide(self, scene: Scene, name: str, parent: Any, child: Any, axis: Any, **keywords: Any) -> None:
        """Adds a joint whose motor follows a speed."""
        joint = SliderJoint(axis, motor=Motor(damping=400, max_force=keywords.pop("max_force", 40)), **keywords)
        scene.add_joint(joint, parent, child, anchor=(0, 0, _PARKED), name=name)
        self.joints.append(name)

    def _gantry(self, scene: Scene, tool: Any, **height: Any) -> None:
        """Lets a body at the parking place travel along x, y and z."""
        carriages = scene.add_body(Sphere(0.01), [(0, 0, _PARKED)] * 2, mass=1, gravity_scale=0, collision_mask=0)
        self._slide(scene, "x", None, carriages[0], (1, 0, 0))
        self._slide(scene, "y", carriages[0], carriages[1], (0, 1, 0))
        self._slide(scene, "z", carriages[1], tool, (0, 0, 1), **height)

    def _nearest(self, data: State, point: Array) -> Array:
        """Returns the offsets of the nearest boxes, in grid steps."""
        offsets = data.bodies.position[self.boxes[0] : self.boxes[-1] + 1] - point[None]
        x, y, z = lax.stop_gradient(offsets).astype("float32").T
        # Positive floats sort like their bits. With the box's number in the last of those, plain minima find the
        # nearest, which is far quicker than sorting or `argmin`.
        low = np.int32(2 ** len(x).bit_length() - 1)
        keys, chosen = (x * x + y * y + z * z).view("int32") & ~low | np.arange(len(x), dtype="int32"), [jnp.int32(-1)]
        for _ in range(_SEEN):
            chosen.append(jnp.where(keys > chosen[-1], keys, np.iinfo("int32").max).min())
        return offsets[jnp.stack(chosen[1:]) & low].ravel() / _PITCH


class Push(_Field):
    """A rod pushes a puck through the boxes, to a goal 0.5 m away. The action is the rod's velocity along x and y."""

    def __init__(self, objects: int = 300, *, episode_length: int = 150, randomize: Any = None) -> None:
        scene = self._scene(objects)
        far = self.spots.max(0) + 1
        self.puck = int(scene.add_body(Box((0.05, 0.05, 0.025)), (*far, 0.025), mass=0.5, name="puck").index)
        rod = scene.add_body(Capsule(0.015, 0.05), (0, 0, _PARKED), mass=1, gravity_scale=0, name="rod")
        self._gantry(scene, rod)
        self.rod = int(rod.index)
        keywords = {"n_substeps": 8, "episode_length": episode_length, "randomize": randomize}
        super().__init__(advance(scene.build(), 240), 2, **keywords)

    def start(self, data: State, key: Array) -> State:
        keys, dtype = jax.random.split(key), data.dt.dtype
        place = jax.random.choice(keys[0], jnp.asarray(self.spots, dtype)) + _PITCH / 2
        angle = jax.random.uniform(keys[1], (), dtype, 0, 2 * np.pi)
        # The rod starts in the next free crossing of the grid, behind the puck.
        heading = jnp.stack([jnp.cos(angle), jnp.sin(angle)])
        rod = jnp.append(place - _PITCH * jnp.round(heading), 0.07 - _PARKED)
        data = set_joint(set_body(data, self.puck, position=jnp.append(place, 0.025)), self.joints, position=rod)
        return data.replace(user={"goal": place + 0.5 * heading})

    def act(self, data: State, action: Array) -> State:
        return set_joint(data, self.joints[:2], target_velocity=_SPEED * jnp.clip(action, -1, 1))

    def _offsets(self, data: State) -> tuple[Array, Array]:
        puck = data.bodies.position[self.puck, :2]
        return data.user["goal"] - puck, data.bodies.position[self.rod, :2] - puck

    def observe(self, data: State) -> Array:
        bodies, (goal, rod) = data.bodies, self._offsets(data)
        w, _, _, z = bodies.orientation[self.puck]
        speeds = bodies.velocity[np.array([self.puck, self.rod]), :2].ravel() / _SPEED
        turn = jnp.stack([w * w - z * z, 2 * w * z])
        return jnp.concatenate(
            [goal / 0.5, rod / _PITCH, speeds, turn, self._nearest(data, bodies.position[self.puck])]
        )

    def score(self, before: State, action: Array, after: State) -> Score:
        goal, rod = self._offsets(after)
        miss = _length(goal)
        behind = _length(rod + 0.06 * goal / (miss + 0.02))
        return 1 - miss / 0.5 - behind, False, {"distance": miss, "success": miss < 0.05}


class Pick(_Field):
    """A gripper lifts one of the boxes to a height of 0.2 m. The action is its velocity, and the speed of opening."""

    def __init__(self, objects: int = 300, *, episode_length: int = 100, randomize: Any = None) -> None:
        scene = self._scene(objects)
        palm = scene.add_body(Box((0.02, 0.06, 0.01)), (0, 0, _PARKED), mass=1, gravity_scale=0, name="palm")
        self._gantry(scene, palm, limits=(0.085 - _PARKED, 0.1))
        for name, side in (("left", 1), ("right", -1)):
            keywords: dict[str, Any] = {"mass": 0.1, "gravity_scale": 0, "friction": 2, "name": name}
            finger = scene.add_body(Box((0.015, 0.005, 0.035)), (0, 0.06 * side, _PARKED - 0.045), **keywords)
            self._slide(scene, name, palm, finger, (0, side, 0), limits=(-0.05, 0), max_force=10)
        self.palm = int(palm.index)
        keywords = {"n_substeps": 8, "episode_length": episode_length, "randomize": randomize}
        super().__init__(advance(scene.build(), 240), 4, **keywords)

    def start(self, data: State, key: Array) -> State:
        keys = jax.random.split(key)
        box = jax.random.choice(keys[0], self.boxes)
        above = data.bodies.position[box, :2] + jax.random.uniform(keys[1], (2,), data.dt.dtype, -0.15, 0.15)
        return set_joint(data, self.joints[:3], position=jnp.append(above, -0.1)).replace(user={"box": box})

    def act(self, data: State, action: Array) -> State:
        speeds = jnp.clip(action, -1, 1)[np.array([0, 1, 2, 3, 3])] * np.array([_SPEED] * 3 + [0.2] * 2, action.dtype)
        return set_joint(data, self.joints, target_velocity=speeds)

    def _grip(self, data: State) -> Array:
        """Returns the point between the fingers."""
        return data.bodies.position[self.palm].at[2].add(-0.055)

    def observe(self, data: State) -> Array:
        box, joints, grip = data.user["box"], get_joint(data, self.joints), self._grip(data)
        place, turn, velocity = (x[box] for x in data.bodies.pick("position", "orientation", "velocity").values())
        own = joints.position[3:] / 0.05, joints.velocity / _SPEED, self._nearest(data, grip)
        return jnp.concatenate([(place - grip) / _PITCH, place[2:] / _PITCH, turn, velocity / _SPEED, *own])

    def score(self, before: State, action: Array, after: State) -> Score:
        place = after.bodies.position[after.user["box"]]
        reach, miss = _length(place - self._grip(after)), abs(place[2] - 0.2)
        reward = 0.5 * (1 - jnp.tanh(10 * reach)) + (1 - miss / (0.2 - _HALF))
        return reward, False, {"distance": reach, "success": (miss < 0.03) & (reach < 0.05)}
