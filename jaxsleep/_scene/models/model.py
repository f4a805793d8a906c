"""Defines `Model`, through which a program refers to the contents of a loaded file."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsleep._state.arguments import suggestion
from jaxsleep._state.describe import counted
from jaxsleep._state.handles import Body, Joint, Site


class Keyframe(NamedTuple):
    """Holds one of MuJoCo's keyframes, in MuJoCo's layout."""

    qpos: np.ndarray
    qvel: np.ndarray
    ctrl: np.ndarray
    mocap_pos: np.ndarray
    mocap_quat: np.ndarray
    time: float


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


class ControlMap(NamedTuple):
    """Maps each control to one entry of the drives, which is set to `scale * control + offset`."""

    entry: np.ndarray  # of the control vector
    axis: np.ndarray
    column: np.ndarray
    scale: np.ndarray
    offset: np.ndarray
    range: np.ndarray  # (2,), to which the control is clamped


class CoordinateLayout(NamedTuple):
    """Relates MuJoCo's `qpos`, `qvel` and `ctrl` to the tables of a state."""

    frame: np.ndarray  # (7,), the pose of the file's world
    sizes: tuple[int, int, int]  # of qpos, qvel and the controls
    scalar: JointAddresses  # hinges and sliders; their rows index the table of axes
    ball: JointAddresses
    free: JointAddresses
    controls: ControlMap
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
    actuators: tuple[str | None, ...]  # their names
    control_range: np.ndarray  # (control, 2); infinite without a limit
    keyframes: Keyframes
    _layout: CoordinateLayout

    def __repr__(self) -> str:
        counts = counted(len(self.bodies) - 1, "body", "bodies"), counted(len(self.joints), "joint", "joints")
        return f"Model({', '.join(counts)}, {counted(len(self.actuators), 'actuator', 'actuators')})"
