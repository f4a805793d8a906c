"""Turns the arguments of `Scene.add_joint` into rows."""

from typing import Any

import numpy as np

from jaxsleep._base.rules import NOT_NEGATIVE, VECTOR, Rule
from jaxsleep._edits.joints.parameters import by_axis, read_joint, with_writes
from jaxsleep._joints.types import JOINTS
from jaxsleep._runtime.math import Pose, columns, compose, conjugate, stacked, vec
from jaxsleep._scene.joints.plan import JointForm, joint_rows
from jaxsleep._state.arguments import Reader, Values, is_traced, namespace
from jaxsleep._state.joints import JointKind

_AXIS = Rule((3,), "finite and not zero", lambda axis: (axis != 0).any(-1))


def unit_rows(rows: Any) -> Any:
    """Normalises vectors along the last axis."""
    return rows / (rows * rows).sum(-1, keepdims=True) ** 0.5


def axis_orientation(axis: Any) -> Any:
    """Returns quaternions that rotate the x axis onto these axes."""
    xp, (x, y, z) = namespace(axis), columns(unit_rows(axis))
    # Half a turn about z comes first for those that point backwards, for which the shortest turn is ill defined.
    backwards, forwards = xp.stack([y, z, 0 * x, 1 - x], -1), xp.stack([1 + x, 0 * x, -z, y], -1)
    return unit_rows(xp.where((x < 0)[..., None], backwards, forwards))


def packed_pose(pose: Pose) -> Any:
    return stacked(vec(*pose.position, *pose.orientation), namespace(pose))


def _length_keywords(reader: Reader, joint: Any, given: Values, anchors: list[Any]) -> Values:
    """Returns the drive keywords that the length of a distance joint stands for."""
    built = ((anchors[1] - anchors[0]) ** 2).sum(-1) ** 0.5
    length = built if joint.length is None else reader.numbers("length", joint.length, NOT_NEGATIVE)
    gains = given["stiffness"], given["damping"], given["friction"]
    is_rod = joint.limits is None and joint.motor is None and not (is_traced(gains) or np.any(gains))
    if is_rod:
        reader.require("length", length, length > 0, "positive; give it a child_anchor away from the anchor")
    return {"rest": length, "target": length} | (
        {"limits": namespace(length).stack([length] * 2, -1)} if is_rod else {}
    )


def read_joints(
    reader: Reader,
    joint: Any,
    bodies: np.ndarray,
    poses: list[Pose],
    anchor: Any,
    child_anchor: Any,
    reduced: Any,
    collide: Any,
) -> Values:
    """Checks the arguments, and returns rows as `joint_rows` does.

    `poses` are those of the parents and of the children, as built.
    """
    if not isinstance(joint, JOINTS):
        raise TypeError(f"joint must be one such as HingeJoint((0, 1, 0)) or BallJoint(), got {joint!r}")
    if not isinstance(reduced, bool | np.bool_ | None):
        raise TypeError(f"reduced must be True, False or None, got {reduced!r}")
    if (wrong := (bodies[:, 1] < 0) | (bodies[:, 0] == bodies[:, 1])).any():
        raise ValueError(f"{reader.describe(int(wrong.argmax()))} needs a child that is a body, and is not its parent")
    kind = next(kind for kind, own in enumerate(JOINTS) if isinstance(joint, own))
    given = read_joint(reader, {name: x for name, x in vars(joint).items() if name not in ("axis", "length")})
    anchors = [reader.numbers("anchor", anchor, VECTOR)] * 2
    if kind == JointKind.DISTANCE:
        origin = stacked(poses[1].position, namespace(poses))
        anchors[1] = origin if child_anchor is None else reader.numbers("child_anchor", child_anchor, VECTOR)
        given |= _length_keywords(reader, joint, given, anchors)
    elif child_anchor is not None:
        raise TypeError(f"{reader.describe(0)} is a {JointKind.NAMES[kind]}, which has one anchor and no child_anchor")

    turn = columns(axis_orientation(reader.numbers("axis", getattr(joint, "axis", (1, 0, 0)), _AXIS)))
    frames = [
        packed_pose(Pose(pose.inside(columns(at)), compose(conjugate(pose.orientation), turn)))
        for pose, at in zip(poses, anchors, strict=True)
    ]
    form = (
        JointForm.REDUCED if reduced else JointForm.EITHER if getattr(joint, "motor", None) is None else JointForm.MOTOR
    )
    by_impulses = kind == JointKind.DISTANCE or (reduced is not None and not reduced)
    rows = joint_rows(
        kind, bodies, JointForm.IMPULSES if by_impulses else form, frames=namespace(frames).stack(frames, 1)
    )
    exclusions = ~np.asarray(reader.flags("collide", kind == JointKind.DISTANCE if collide is None else collide))
    return rows | {
        "drive": with_writes(rows["drive"], by_axis(given, rows["kind"])),
        "exclusions": exclusions & (bodies[:, 0] >= 0),
    }
