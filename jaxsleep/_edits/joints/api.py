"""Implements the public functions that read, change and remove joints."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxsleep._base.constants import FAR
from jaxsleep._base.status import InvalidHandle, Status
from jaxsleep._edits.body_rows import differs, per_row
from jaxsleep._edits.joints.articulations import merged, place_links, rows_at
from jaxsleep._edits.joints.impulse_joints import measure_joints, move_joints
from jaxsleep._edits.joints.parameters import (
    MAIN,
    MOVING,
    by_axis,
    read_joint,
    require_applicable,
    with_writes,
    wrong_values,
)
from jaxsleep._edits.joints.remove import in_model_articulations, remove_rows, wake_bodies
from jaxsleep._edits.wake import PendingWake, wake_neighbours
from jaxsleep._edits.write import report_fault
from jaxsleep._runtime.access import only, put, take, used
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.lists import arange
from jaxsleep._runtime.math import Vec, columns, exponential, logarithm, stacked, unit
from jaxsleep._state.active import holds
from jaxsleep._state.arguments import Reader, Values, is_known
from jaxsleep._state.batch import per_world
from jaxsleep._state.handles import Joint, label, require_distinct, select_rows
from jaxsleep._state.joints import AXES, DERIVED, TURN, Drive, JointKind
from jaxsleep._state.state import State, check_state, has_articulations, has_joints, with_fault, with_multibody


class JointView(struct.PyTreeNode):
    """Holds the result of `get_joint`: the keywords of `set_joint`, and the forces that the joint exerts."""

    position: Array  # m or rad; a ball joint's is its whole angle
    velocity: Array
    rotation: Array  # (4,), of the joint's frame in the child against that in the parent
    spin: Array  # (3,), rad/s, along the axes of the frame in the child
    reaction: Array  # (3,), N, on the child, averaged over the last step in which it moved
    reaction_torque: Array  # (3,), N m, about the anchor
    motor_force: Array  # N or N m
    target: Array
    target_velocity: Array
    force: Array
    limits: Array  # (2,)
    rest: Array
    stiffness: Array
    damping: Array
    friction: Array
    armature: Array
    motor_stiffness: Array
    motor_damping: Array
    max_force: Array
    max_speed: Array
    reduced: Array
    parent: Array  # a slot, or -1 for the world
    child: Array


def _select(state: State, joint: Any) -> tuple[Array, Reader]:
    """Returns flat joint indices and an argument reader. It raises for a joint that is known to exist in no world."""
    check_state(state)
    if not has_joints(state):
        raise ValueError("this scene has no joints. Add them before build(), with add_joint or add_model.")
    joints, names = state.multibody.joints, state.static.joint_names
    index, reader = select_rows(Joint, names, joint, joints.kind.shape[-1], state.dt.dtype)
    if is_known((index, joints.alive, joints.kind)):
        alive, kind = (np.asarray(x).reshape(-1, x.shape[-1]) for x in (joints.alive, joints.kind))
        exists: Any = (alive & (kind < JointKind.FREE)).any(0)
        if (gone := (index >= 0) & ~exists[index]).any():
            raise InvalidHandle(f"{label('joint', names, index[gone][0])} was removed, or never existed")
    return index, reader


def _look_up(state: State, index: Array) -> Array:
    joints = state.multibody.joints
    return only(
        (index >= 0) & (index < len(joints.kind)) & take(joints.alive & (joints.kind < JointKind.FREE), index), index
    )


def _resolve(state: State, index: Array) -> tuple[State, Array]:
    rows = _look_up(state, index)
    return with_fault(state, Status.INVALID_HANDLE, (~used(rows) & (index != -1)).any()), rows


def _refuse(state: State, wrong: Array, rows: Array) -> tuple[State, Array]:
    child = take(state.multibody.joints.bodies, rows)[:, 1]
    return report_fault(state, Status.INVALID_VALUE, wrong & used(rows), child), only(~wrong, rows)


def _axes_of(rows: Array) -> Array:
    return only(used(rows)[:, None], rows[:, None] * AXES + arange(AXES)[None])


def _coordinates(state: State, rows: Array) -> tuple[Array, Array]:
    stored = state.multibody.axes.rows(_axes_of(rows), "position", "velocity")
    if not state.multibody.chains.closed.size:
        return stored["position"], stored["velocity"]
    reduced, (position, velocity) = (
        (take(state.multibody.joints.articulation, rows) >= 0)[:, None],
        measure_joints(state, rows),
    )
    return jnp.where(reduced, stored["position"], position), jnp.where(reduced, stored["velocity"], velocity)


@per_world
def _view(state: State, index: Array) -> JointView:
    rows = _look_up(state, index.ravel())
    joint, axes = (
        state.multibody.joints.rows(rows, *vars(state.multibody.joints)),
        state.multibody.axes.rows(_axes_of(rows), "drive", "warm"),
    )
    (position, velocity), drive = _coordinates(state, rows), Drive.unpack(columns(axes["drive"]))
    main, moving = (take(jnp.asarray(table), joint["kind"].astype("int32")) for table in (MAIN, MOVING))

    def of_main(x: Array) -> Array:
        return jnp.where(main, x, 0).sum(1)

    def unbounded(x: Array) -> Array:
        return jnp.where(abs(x) >= FAR, jnp.sign(x) * jnp.inf, x)

    values = {name: of_main(getattr(drive, name)) for name in ("target", "target_velocity", "force", "rest")}
    for name in (
        "stiffness",
        "damping",
        "friction",
        "armature",
        "motor_stiffness",
        "motor_damping",
        "most_force",
        "max_speed",
    ):
        values[name] = unbounded(jnp.where(moving, getattr(drive, name), 0).max(1))
    values |= {
        "position": of_main(position),
        "velocity": of_main(velocity),
        "rotation": stacked(fused(exponential, columns(position[:, TURN:DERIVED]))),
        "spin": velocity[:, TURN:DERIVED],
        "reaction": joint["reaction"][:, :3],
        "reaction_torque": joint["reaction"][:, 3:],
        "motor_force": of_main(axes["warm"][..., 2]),
        "limits": unbounded(jnp.stack([of_main(drive.lower), of_main(drive.upper)], 1)),
        "max_force": values.pop("most_force"),
        "reduced": joint["articulation"] >= 0,
        "parent": joint["bodies"][:, 0],
        "child": joint["bodies"][:, 1],
    }
    values = {name: jnp.where(per_row(used(rows), x), x, jnp.zeros_like(x)) for name, x in values.items()}
    return JointView(**{name: x.reshape(index.shape + x.shape[1:]) for name, x in values.items()})


def get_joint(state: State, joint: Any) -> JointView:
    """Reads joints, given as a handle, a name, an index, or a list or array of these. Index -1 gives zeros.

    The result has `position` and `velocity`, the `reaction` force and `reaction_torque` on the child, `motor_force`,
    and the settings of `set_joint`. Forces are right while the joint sleeps too.
    """
    index, reader = _select(state, joint)
    return _view(state, index.reshape(reader.bodies))  # type: ignore[arg-type]


def rotation_vectors(quaternions: Array) -> Array:
    """Converts quaternions, which need not have unit length, to rotation vectors."""
    return stacked(fused(_rotation_vector, columns(quaternions)))


def _rotation_vector(quaternion: Vec) -> Vec:
    return logarithm(unit(quaternion))


@per_world
def _set(state: State, index: Array, given: Values, wake: Array) -> tuple[PendingWake, Array]:
    state, rows = _resolve(state, index)
    kind = take(state.multibody.joints.kind, rows).astype("int32")
    state, rows = _refuse(state, wrong_values(jnp, given, kind), rows)
    writes = by_axis({name: rotation_vectors(x) if "rotation" in name else x for name, x in given.items()}, kind)
    moves: Values = {name: writes.pop(name) for name in ("position", "velocity") if name in writes}
    axes, at, joint = state.multibody.axes, _axes_of(rows), state.multibody.joints.rows(rows, "bodies", "articulation")
    if writes:
        drive = with_writes(before := take(axes.drive, at), writes)
        state = with_multibody(state, axes={"drive": put(axes.drive, at, drive)})
        state = wake_bodies(
            state, only((used(rows) & wake & differs(drive, before))[:, None], rows_at(joint["bodies"])).ravel()
        )
    result, held = PendingWake(state, None, None), jnp.zeros(len(rows), bool)
    if not moves:
        return result, held

    if state.multibody.chains.closed.size:
        result, held = move_joints(state, only(joint["articulation"] < 0, rows), moves, wake)
    state, at = _refuse(result.state, held, rows)[0], only(~held[:, None], at)
    old = axes.rows(at, *moves)
    new = {name: jnp.where(mask, x, old[name]) for name, (mask, x) in moves.items()}
    result = result._replace(
        state=with_multibody(state, axes={name: put(vars(axes)[name], at, x) for name, x in new.items()})
    )
    if not has_articulations(state):
        return result, held
    changed = jnp.stack([differs(new[name], old[name]) for name in moves]).any(0)
    articulations = (only(used(rows) & flags, rows_at(joint["articulation"])) for flags in (True, changed, wake))
    masks = (put(jnp.zeros_like(state.multibody.articulations.alive), x, True) for x in articulations)
    return merged(result, place_links(result.state, *masks)), held


def set_joint(state: State, joint: Any, *, wake: Any = True, **keywords: Any) -> State:
    """Changes joints, and wakes those that really change unless `wake` is False. An omitted keyword keeps its value.

    Keywords, in m and N or in rad and N m:
        position and velocity, which move the links at once; target and target_velocity, for the motor; force, which
        acts until it is set again. A ball joint has instead rotation and target_rotation (w, x, y, z), and spin,
        target_spin and torque, along axes that turn with its child.
        limits, rest, stiffness, damping, friction, armature; motor, or motor_stiffness, motor_damping and max_force;
        max_speed, to which a joint with a motor keeps.
    """
    index, reader = _select(state, joint)
    require_distinct(index, reader)
    given, kinds = read_joint(reader, keywords), state.multibody.joints.kind
    if is_known((index, kinds)):
        require_applicable(reader, given, np.asarray(kinds).reshape(-1, kinds.shape[-1])[0, index])
    edit, held = _set(state, index, given, reader.flags("wake", wake))
    if given.keys() & {"position", "velocity", "rotation", "spin"} and is_known(held) and np.any(held):
        raise ValueError(
            f"{reader.describe(np.argwhere(held)[0, -1])} cannot be moved by itself, because its child is not dynamic "
            "or is also held in another way. Drive it with a motor, or move the bodies with set_body."
        )
    return wake_neighbours(edit)


@per_world
def _remove(state: State, index: Array, wake: Array) -> tuple[State, Array]:
    state, rows = _resolve(state, index)
    wrong = holds(in_model_articulations(state), rows)
    state, rows = _refuse(state, wrong, rows)
    masks = (put(jnp.zeros_like(state.multibody.joints.alive), x, True) for x in (rows, only(wake, rows)))
    return remove_rows(state, *masks), wrong


def remove_joint(state: State, joint: Any, *, wake: Any = True) -> State:
    """Removes joints, and wakes what they held. The other joints of a broken articulation become impulse joints."""
    index, reader = _select(state, joint)
    state, wrong = _remove(state, index, reader.flags("wake", wake))
    if is_known(wrong) and np.any(wrong):
        raise ValueError(
            f"{reader.describe(np.argwhere(wrong)[0, -1])} is part of a model's articulation, "
            "which cannot be taken apart. Make it a weld or connect equality in the file, or add it with add_joint."
        )
    return state
