"""Defines `Model`, through which a program refers to the contents of a loaded file."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsleep._scene.models.file import ModelFile
from jaxsleep._state.arguments import suggestion
from jaxsleep._state.describe import counted
from jaxsleep._state.handles import Body, Joint, Part, Site


class Keyframe(NamedTuple):
    """Holds one of MuJoCo's keyframes, in MuJoCo's layout."""

    qpos: np.ndarray
    qvel: np.ndarray
    ctrl: np.ndarray
    mocap_pos: np.ndarray
    mocap_quat: np.ndarray
    time: float
    act: np.ndarray


class Keyframes(dict[str | int, Keyframe]):
    """Looks up keyframes by name or by number."""

    def __missing__(self, key: Any) -> Keyframe:
        if isinstance(key, int | np.integer) and -len(self) <= key < len(self):
            return list(self.values())[key]
        raise KeyError(f"the model has no keyframe {key!r}.{suggestion(str(key), map(str, self))}")


class JointAddresses(NamedTuple):
    """Gives the rows of the joints of one kind, and where each starts in `qpos` and in `qvel`."""

    rows: Any  # body slots for free joints
    qpos: np.ndarray
    qvel: np.ndarray


class CoordinateLayout(NamedTuple):
    """Relates MuJoCo's `qpos`, `qvel` and `ctrl` to the tables of a state."""

    frame: np.ndarray  # (7,), the pose of the file's world
    sizes: tuple[int, int, int]  # of qpos, qvel and the controls
    scalar: JointAddresses  # hinges and sliders; their rows index the table of axes
    ball: JointAddresses
    free: JointAddresses
    actuators: slice  # their rows
    controls: np.ndarray  # the entry of `ctrl` for each,
    clamps: np.ndarray  # and the range that it is kept in
    motors: np.ndarray  # (2,) for each actuator that is a linear motor: its number, and the row of its axis
    tendons: np.ndarray  # (2,) for each tendon: the row of its joint, and its route, or -1
    slots: int  # the least number of body slots in a state that holds the model
    joints: int  # the least number of joints in such a state


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Holds handles for the contents of a file, indexed by MuJoCo's ids. It is static under `jit`."""

    bodies: Body  # the first, MuJoCo's world, has index -1
    joints: Joint  # a free joint has index -1
    sites: Site
    equalities: Joint  # a connect or a weld is a joint; the others have index -1
    geoms: tuple[Part, ...]  # one that is only drawn has a body with index -1
    actuators: tuple[str | None, ...]  # their names
    sensors: tuple[str | None, ...]  # likewise
    qpos0: np.ndarray
    joint_range: np.ndarray  # (joint, 2); zeros without a limit
    control_range: np.ndarray  # (control, 2); infinite without a limit
    keyframes: Keyframes
    _layout: CoordinateLayout
    _file: ModelFile

    def __repr__(self) -> str:
        counts = counted(len(self.bodies) - 1, "body", "bodies"), counted(len(self.joints), "joint", "joints")
        return f"Model({', '.join(counts)}, {counted(len(self.actuators), 'actuator', 'actuators')})"
