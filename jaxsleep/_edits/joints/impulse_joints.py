"""Reads and sets the coordinates of one world's impulse joints, which follow from the motion of their bodies."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._edits.joints.articulations import MOTION, gathered, rows_at
from jaxsleep._edits.wake import PendingWake, slots_mask
from jaxsleep._edits.write import edit
from jaxsleep._joints.dense import or_identity, pose_of
from jaxsleep._joints.joint_axes import JointSide, relation
from jaxsleep._runtime.access import only, put, take, used
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.lists import arange
from jaxsleep._runtime.math import (
    Pose,
    Scalar,
    Vec,
    columns,
    compose,
    conjugate,
    cross,
    exponential,
    rotate,
    select,
    stacked,
    unit,
    unrotate,
    vec,
)
from jaxsleep._state.active import holds
from jaxsleep._state.flags import Kind
from jaxsleep._state.handles import ANY_GENERATION, Body
from jaxsleep._state.joints import AXES, DERIVED, TURN, JointKind
from jaxsleep._state.state import State


def _side(body: dict[str, Vec], frame: Pose) -> JointSide:
    orientation, center = unit(or_identity(body["orientation"])), body["center_of_mass"]
    twist = vec(*body["velocity"], *body["angular_velocity"])
    return JointSide(body["position"], rotate(orientation, center), orientation, center, twist, frame)


def _ends(state: State, motion: dict[str, Array], rows: Array) -> list[tuple[dict[str, Vec], Pose]]:
    bodies, frames = take(state.multibody.joints.bodies, rows), take(state.multibody.joints.frames, rows)
    tables = motion | state.bodies.pick("center_of_mass")
    for name in MOTION[2:]:  # a static body's velocity is only that of its surface, as on a conveyor belt
        tables[name] = jnp.where((state.bodies.kind == Kind.STATIC)[:, None], 0, tables[name])
    return [
        ({n: columns(gathered(x, bodies[:, i])) for n, x in tables.items()}, pose_of(frames[:, i])) for i in range(2)
    ]


def _measured(kind: Scalar, ends: list[tuple[dict[str, Vec], Pose]], angle: Scalar) -> tuple[Vec, Vec]:
    a, b = (_side(*end) for end in ends)
    related = relation(kind, a, b, angle)
    return related.position, related.speeds(a.twist, b.twist)


def measure_joints(state: State, rows: Array) -> tuple[Array, Array]:
    """Returns the (joint, axis) positions and velocities of these joints."""
    ends, angle = _ends(state, state.bodies.pick(*MOTION), rows), take(state.multibody.axes.position[TURN::AXES], rows)
    position, velocity = fused(_measured, take(state.multibody.joints.kind, rows), ends, angle)
    return stacked(position), stacked(velocity)


def _subtree(state: State, row: Array) -> tuple[Array, Array]:
    """Flood-fills a mask of the bodies that hang on a joint's child, and returns whether anything else holds them."""
    joints, bodies = state.multibody.joints, state.bodies
    ends = only((joints.alive & (arange(len(joints.kind)) != row))[:, None], rows_at(joints.bodies))

    def spread(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        grown = put(carry[0], only(holds(carry[0], ends).any(1, keepdims=True), ends), True) & bodies.dynamic
        return grown, (grown != carry[0]).any()

    parent, child = take(joints.bodies, row)
    mask, _ = lax.while_loop(lambda carry: carry[1], spread, (slots_mask(bodies, child), jnp.bool_(True)))
    inside = holds(mask, ends)
    held = (inside.any(1) & ~inside.all(1) & (joints.kind != JointKind.FREE)).any()
    return mask, held | holds(mask, rows_at(parent)) | ~mask.any()


def _child_motion(
    kind: Scalar, ends: list[tuple[dict[str, Vec], Pose]], angle: Scalar, position: Vec, velocity: Vec
) -> tuple[Vec, ...]:
    """Computes the rigid motion of the child that gives a joint these coordinates.

    It returns the anchor, the translation, rotation and twist about the anchor, and the parent's twist there.
    """
    a, b = (_side(*end) for end in ends)
    related = relation(kind, a, b, angle)
    way, speed = (
        position[:DERIVED] - related.position[:DERIVED],
        (velocity - related.speeds(a.twist, b.twist))[:DERIVED],
    )
    frame = compose(a.orientation, a.frame.orientation)
    within = compose(exponential(position[3:6]), conjugate(exponential(related.position[3:6])))
    turn = select(
        kind == JointKind.BALL,
        compose(compose(frame, within), conjugate(frame)),
        exponential(related.turning.T @ way[3:]),
    )
    twist = vec(*related.sliding.T @ speed[:3], *rotate(turn, related.turning.T @ speed[3:]))
    anchor = b.position + b.offset + b.lever
    base = vec(*a.twist[:3] + cross(a.twist[3:], anchor - a.position - a.offset), *a.twist[3:])
    return anchor, related.sliding.T @ way[:3], turn, twist, base


def _moved_body(body: dict[str, Vec], anchor: Vec, shift: Vec, turn: Vec, twist: Vec, base: Vec) -> dict[str, Vec]:
    """Applies that motion to a body.

    Its twist relative to the parent turns with it, so all joints keep their speeds.
    """
    arm, orientation = body["position"] - anchor, compose(turn, body["orientation"])
    lever = rotate(turn, arm) + rotate(orientation, body["center_of_mass"])
    own = body["velocity"] - base[:3] - cross(base[3:], unrotate(turn, lever)), body["angular_velocity"] - base[3:]
    change = [rotate(turn, x) - x for x in own]
    change[0] += cross(base[3:], shift + lever - unrotate(turn, lever))
    values = (
        body["position"] + (shift + (rotate(turn, arm) - arm)),
        orientation,
        body["velocity"] + change[0] + twist[:3] + cross(twist[3:], lever),
        body["angular_velocity"] + change[1] + twist[3:],
    )
    return dict(zip(MOTION, values, strict=True))


def move_joints(
    state: State, rows: Array, writes: dict[str, tuple[Array, Array]], wake: Array
) -> tuple[PendingWake, Array]:
    """Sets the coordinates of one joint at a time, by rigidly moving all that hangs on it.

    It also returns a mask of the joints that cannot move, because a loop or an immobile body holds their child.
    """

    def move(motion: dict[str, Array], joint: Any) -> tuple[dict[str, Array], Any]:
        row, wanted = joint
        kind, angle = (
            take(state.multibody.joints.kind, row[None]),
            take(state.multibody.axes.position[TURN::AXES], row[None]),
        )
        ends, (mask, held) = _ends(state, motion, row[None]), _subtree(state, row)
        now = zip(("position", "velocity"), map(stacked, fused(_measured, kind, ends, angle)), strict=True)
        new = [jnp.where(wanted[name][0][None], wanted[name][1][None], x) if name in wanted else x for name, x in now]
        body = {name: columns(x) for name, x in (motion | state.bodies.pick("center_of_mass")).items()}
        moved = fused(_moved_body, body, *fused(_child_motion, kind, ends, angle, *map(columns, new)))
        mask &= used(row) & ~held
        return {n: jnp.where(mask[:, None], stacked(moved[n]), x) for n, x in motion.items()}, (mask, used(row) & held)

    motion, (masks, held) = lax.scan(move, state.bodies.pick(*MOTION), (rows, writes))
    slots = jnp.where(masks.any(0), arange(len(state.bodies.alive)), -1)
    return edit(state, Body(slots, jnp.full_like(slots, ANY_GENERATION)), motion, (masks & wake[:, None]).any(0)), held
