"""What a scene knows of a model that was added to it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsleep._state.arguments import suggestion
from jaxsleep._state.describe import counted
from jaxsleep._state.handles import Body, Joint, Site


class Keyframe(NamedTuple):
    qpos: np.ndarray
    qvel: np.ndarray
    ctrl: np.ndarray
    mocap_pos: np.ndarray
    mocap_quat: np.ndarray
    time: float


class Keyframes(dict[str | int, Keyframe]):
    """By name, and also by number."""

    def __missing__(self, key: Any) -> Keyframe:
        if isinstance(key, int | np.integer) and -len(self) <= key < len(self):
            return list(self.values())[key]
        raise KeyError(f"the model has no keyframe {key!r}.{suggestion(str(key), map(str, self))}")


class Places(NamedTuple):
    """The joints of one kind: their rows, and where they start in `qpos` and in `qvel`."""

    rows: Any  # slots for free joints
    qpos: np.ndarray
    qvel: np.ndarray


class Controls(NamedTuple):
    """Each writes `scale * control + offset` into one entry of the drives."""

    entry: np.ndarray  # of the control vector
    axis: np.ndarray
    column: np.ndarray
    scale: np.ndarray
    offset: np.ndarray
    range: np.ndarray  # (2,), to which the control is clamped


class Layout(NamedTuple):
    frame: np.ndarray  # (7,), the pose of the file's world
    sizes: tuple[int, int, int]  # of qpos, qvel and the controls
    scalar: Places  # whose rows are those of axes
    ball: Places
    free: Places
    controls: Controls
    slots: int  # the scene had at least so many, and so many joints
    joints: int


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Handles for the contents of a file, in MuJoCo's order, so that its ids index them. It is static under `jit`."""

    bodies: Body  # the first, MuJoCo's world, has index -1
    joints: Joint  # a free joint has index -1
    sites: Site
    equalities: Joint  # a connect or a weld is a joint; the others have index -1
    actuators: tuple[str | None, ...]  # their names
    control_range: np.ndarray  # (control, 2); infinite without a limit
    keyframes: Keyframes
    _layout: Layout

    def __repr__(self) -> str:
        counts = counted(len(self.bodies) - 1, "body", "bodies"), counted(len(self.joints), "joint", "joints")
        return f"Model({', '.join(counts)}, {counted(len(self.actuators), 'actuator', 'actuators')})"
