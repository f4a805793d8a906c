"""Reads and writes a model's part of a state in MuJoCo's layout and frames."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsleep._base.rules import Rule
from jaxsleep._base.status import Status
from jaxsleep._edits.body_rows import differs, unless_rounding
from jaxsleep._edits.joints.api import rotation_vectors
from jaxsleep._edits.joints.articulations import MOTION, merged, place_links, rows_at
from jaxsleep._edits.wake import PendingWake, wake_neighbours
from jaxsleep._edits.write import edit
from jaxsleep._runtime.access import only, put
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.math import (
    Pose,
    Vec,
    columns,
    compose,
    conjugate,
    cross,
    exponential,
    rotate,
    stacked,
    unit,
    unrotate,
    vec,
)
from jaxsleep._scene.models.model import CoordinateLayout, Model
from jaxsleep._state.arguments import Reader
from jaxsleep._state.batch import per_world
from jaxsleep._state.handles import Body
from jaxsleep._state.joints import AXES, TURN
from jaxsleep._state.state import State, check_state, has_articulations, has_joints, with_fault, with_multibody


def layout_of(state: State, model: Model) -> CoordinateLayout:
    """Returns the model's coordinate layout, after checking that the state is large enough to hold the model."""
    check_state(state)
    if not isinstance(model, Model):
        raise TypeError(f"model must be what add_model returned, or scene.models[0], got {type(model).__name__}")
    layout, joints = model._layout, state.multibody.joints.kind.shape[-1] if has_joints(state) else 0
    actuators = 0 if state.actuators is None else state.actuators.gear.shape[-1]
    if layout.slots > state.bodies.alive.shape[-1] or layout.joints > joints or layout.actuators.stop > actuators:
        raise ValueError(f"this state was not built with {model!r}. Use a model of its own scene.")
    return layout


def _span(starts: np.ndarray, size: int) -> np.ndarray:
    return starts[:, None] + np.arange(size, dtype="int32")


def _frame(state: State, layout: CoordinateLayout) -> Pose:
    frame = columns(layout.frame.astype(state.dt.dtype))
    return Pose(frame[:3], frame[3:])


# A free joint's qvel holds the velocity of the body's origin, and the angular velocity in the body's own frame.


def _from_body(frame: Pose, body: dict[str, Vec]) -> tuple[Vec, Vec]:
    orientation, angular_velocity = unit(body["orientation"]), body["angular_velocity"]
    velocity = body["velocity"] - cross(angular_velocity, rotate(orientation, body["center_of_mass"]))
    qpos = vec(*frame.inside(body["position"]), *compose(conjugate(frame.orientation), orientation))
    return qpos, vec(*unrotate(frame.orientation, velocity), *unrotate(orientation, angular_velocity))


def _to_body(frame: Pose, center: Vec, qpos: Vec, qvel: Vec) -> tuple[Vec, ...]:
    pose = frame.then(Pose(qpos[:3], unit(qpos[3:])))
    angular_velocity = rotate(pose.orientation, qvel[3:])
    return (
        *pose,
        rotate(frame.orientation, qvel[:3]) + cross(angular_velocity, rotate(pose.orientation, center)),
        angular_velocity,
    )


@per_world
def _get(state: State, model: Model) -> tuple[Array, Array]:
    layout = model._layout
    (scalar, ball, free), (qpos, qvel) = layout[2:5], (jnp.zeros(n, state.dt.dtype) for n in layout.sizes[:2])
    if len(scalar.rows):
        axes = state.multibody.axes
        qpos, qvel = (
            qpos.at[scalar.qpos].set(axes.position[scalar.rows]),
            qvel.at[scalar.qvel].set(axes.velocity[scalar.rows]),
        )
    if len(ball.rows):
        axes, rows = state.multibody.axes, _span(ball.rows * AXES + TURN, 3)
        qpos = qpos.at[_span(ball.qpos, 4)].set(stacked(fused(exponential, columns(axes.position[rows]))))
        qvel = qvel.at[_span(ball.qvel, 3)].set(axes.velocity[rows])
    if len(free.rows):
        body = {name: columns(x) for name, x in state.bodies.rows(free.rows, *MOTION, "center_of_mass").items()}
        pose, twist = map(stacked, fused(_from_body, _frame(state, layout), body))
        qpos, qvel = qpos.at[_span(free.qpos, 7)].set(pose), qvel.at[_span(free.qvel, 6)].set(twist)
    return qpos, qvel


def get_coordinates(state: State, model: Model) -> tuple[Array, Array]:
    """Returns a model's `(qpos, qvel)` in MuJoCo's layout.

    Free joints are expressed in the frame at which the model was added.
    """
    layout_of(state, model)
    return _get(state, model)


@per_world
def _set(state: State, model: Model, qpos: Array | None, qvel: Array | None, wake: Array) -> PendingWake:
    layout, now = model._layout, _get(state, model)
    (scalar, ball, free), given = (
        layout[2:5],
        [old if x is None else x for x, old in zip((qpos, qvel), now, strict=True)],
    )
    quaternions = given[0][np.concatenate([_span(ball.qpos, 4), _span(free.qpos + 3, 4)])]
    valid = jnp.isfinite(jnp.concatenate(given)).all() & (quaternions != 0).any(1).all()
    state = with_fault(state, Status.INVALID_VALUE, ~valid)
    qpos, qvel = (jnp.where(valid, x, old) for x, old in zip(given, now, strict=True))

    result, moved = PendingWake(state, None, None), jnp.zeros(0, bool)
    if len(free.rows):
        old = state.bodies.rows(free.rows, *MOTION, "center_of_mass")
        own = map(columns, (old.pop("center_of_mass"), qpos[_span(free.qpos, 7)], qvel[_span(free.qvel, 6)]))
        values = zip(MOTION, map(stacked, fused(_to_body, _frame(state, layout), *own)), strict=True)
        new = {name: unless_rounding(jnp, x, old[name]) for name, x in values}
        moved = jnp.stack([differs(new[name], old[name]) for name in MOTION]).any(0)
        result = edit(state, Body.first(free.rows), new, jnp.broadcast_to(wake, moved.shape))
    if not has_articulations(state):
        return result

    state, rows = result.state, jnp.concatenate([scalar.rows, _span(ball.rows * AXES + TURN, 3).ravel()])
    old, ball_angles = state.multibody.axes.rows(rows, "position", "velocity"), jnp.zeros(0, state.dt.dtype)
    if len(ball.rows):
        ball_angles = unless_rounding(
            jnp, rotation_vectors(qpos[_span(ball.qpos, 4)]), old["position"][len(scalar.rows) :].reshape(-1, 3)
        )
    new = {"position": jnp.concatenate([qpos[scalar.qpos], ball_angles.ravel()])}
    new["velocity"] = qvel[np.concatenate([scalar.qvel, _span(ball.qvel, 3).ravel()])]
    state = with_multibody(
        state, axes={name: put(vars(state.multibody.axes)[name], rows, x) for name, x in new.items()}
    )
    articulations = rows_at(
        jnp.concatenate(
            [state.multibody.joints.articulation[rows // AXES], state.multibody.links.articulation[free.rows]]
        )
    )
    changed = jnp.concatenate([(new["position"] != old["position"]) | (new["velocity"] != old["velocity"]), moved])
    masks = (
        put(jnp.zeros_like(state.multibody.articulations.alive), only(x, articulations), True)
        for x in (True, changed, wake)
    )
    return merged(result, place_links(state, *masks))


def vector_of(state: State, name: str, value: Any, size: int) -> Any:
    return Reader(state.dt.dtype, (), lambda _: "the model").numbers(name, value, Rule((size,)))[0]


def flag_of(state: State, wake: Any) -> Any:
    return Reader(state.dt.dtype, (), lambda _: "this call").flags("wake", wake)[0]


def set_coordinates(state: State, model: Model, qpos: Any, qvel: Any = None, *, wake: Any = True) -> State:
    """Sets a model's `qpos` and `qvel`, which teleports its bodies and wakes those that change.

    Passing `None` for either vector keeps its value.
    """
    layout = layout_of(state, model)
    vectors = zip(("qpos", "qvel"), (qpos, qvel), layout.sizes, strict=False)
    qpos, qvel = (None if x is None else vector_of(state, name, x, size) for name, x, size in vectors)
    if isinstance(qpos, np.ndarray):
        for start in (*layout.ball.qpos, *layout.free.qpos + 3):
            if not qpos[start : start + 4].any():
                raise ValueError(f"qpos[{start}:{start + 4}] is a quaternion (w, x, y, z), so it cannot be zero")
    return wake_neighbours(_set(state, model, qpos, qvel, flag_of(state, wake)))
