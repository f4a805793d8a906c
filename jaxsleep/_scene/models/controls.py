"""Reads and sets the controls, activations and gains of a model's actuators."""

from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxsleep._base.rules import Rule
from jaxsleep._base.status import Status
from jaxsleep._edits.body_rows import differs
from jaxsleep._edits.joints.articulations import gathered, rows_at
from jaxsleep._edits.joints.remove import wake_bodies
from jaxsleep._forces.actuators import Servo, driven, force_of
from jaxsleep._forces.segments import SEGMENT, SIDES, Stretch, measure_segment
from jaxsleep._runtime.access import add, only, put
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.math import Scalar, Vec, clip, columns, select, stacked, unstacked, vec
from jaxsleep._scene.models.coordinates import flag_of, layout_of, vector_of
from jaxsleep._scene.models.model import Model
from jaxsleep._state.actuation import PARAMETERS, Response
from jaxsleep._state.arguments import Reader, Values, suggestion
from jaxsleep._state.batch import per_world
from jaxsleep._state.joints import Drive
from jaxsleep._state.state import State, with_fault, with_multibody

_SETTABLE = {"activation": (), "gain": (PARAMETERS,), "bias": (PARAMETERS,)}


class ActuatorView(struct.PyTreeNode):
    """Holds the result of `get_actuators`, with a row for each actuator."""

    force: Array
    length: Array
    velocity: Array
    activation: Array  # 0 without activation dynamics
    gain: Array  # (10,), MuJoCo's `gainprm`
    bias: Array  # (10,), its `biasprm`


def _stretch(segment: Values, sides: Values, present: Vec) -> Stretch:
    return measure_segment(SimpleNamespace(**segment), SimpleNamespace(**sides), present)


def segment_stretches(state: State) -> Stretch:
    """Measures all segments of one world."""
    segments = state.segments
    own = {name: unstacked(x) for name, x in segments.pick(*SEGMENT.split()).items()}
    sides = {name: unstacked(x) for name, x in state.bodies.rows(rows_at(segments.bodies), *SIDES.split()).items()}
    return fused(_stretch, own, sides, unstacked(segments.bodies >= 0))


def route_stretches(state: State) -> Array:
    """Returns the length and the speed of each route of one world."""
    stretches = stacked(vec(*segment_stretches(state)[:2]))
    return add(jnp.zeros((len(state.routes.body), 2), stretches.dtype), rows_at(state.segments.route), stretches)


def _own(state: State, model: Model) -> Values:
    return {name: x[model._layout.actuators] for name, x in state.actuators.tables().items()}


def _force(own: Values, length: Scalar, speed: Scalar, dt: Scalar) -> Scalar:
    return force_of(SimpleNamespace(**own), length, speed, dt)


def actuator_view(state: State, model: Model) -> ActuatorView:
    """Is `get_actuators` for one world."""
    if not model.actuators:
        return ActuatorView(*jnp.zeros((4, 0), state.dt.dtype), *jnp.zeros((2, 0, PARAMETERS), state.dt.dtype))
    own = _own(state, model)
    stretch = jnp.zeros((len(own["gear"]), 2), state.dt.dtype)
    if state.multibody is not None and state.multibody.axes.position.size:
        stretch += gathered(jnp.stack([state.multibody.axes.position, state.multibody.axes.velocity], 1), own["axis"])
    if state.routes is not None:
        stretch += gathered(route_stretches(state), own["route"])
    length, speed = columns(stretch) * own["gear"]
    force = fused(_force, jax.tree.map(unstacked, own), length, speed, state.dt)
    return ActuatorView(force, length, speed, own["activation"], own["gain"], own["bias"])


_view = per_world(actuator_view)


def get_actuators(state: State, model: Model) -> ActuatorView:
    """Returns the `force`, `length`, `velocity`, `activation`, `gain` and `bias` of a model's actuators."""
    layout_of(state, model)
    return _view(state, model)


def _retuned(own: Values, drive: Vec) -> Vec:
    """Returns the drive of an actuator that needs no work in a step."""
    bias = select(own["kinds"][2] == Response.AFFINE, own["bias"][:3], 0.0)
    servo = Servo(own["gain"][0] * own["control"] + bias[0], -bias[1], -bias[2])
    return driven(Drive.unpack(drive), servo, own["gear"]).pack()


def _aimed(own: Values, drive: Vec) -> Vec:
    """Changes only what a control stands for, and keeps whatever else `set_joint` has set."""
    old, new = Drive.unpack(drive), Drive.unpack(_retuned(own, drive))
    by_position, by_speed = new.motor_stiffness != 0, (new.motor_stiffness == 0) & (new.motor_damping != 0)
    return old.replace(
        target=select(by_position, new.target, old.target),
        target_velocity=select(by_speed, new.target_velocity, old.target_velocity),
        feed_forward=new.feed_forward,
    ).pack()


@per_world
def _write(state: State, model: Model, given: Values, wake: Array) -> State:
    """Writes columns of the actuators, except for values that are not finite, and wakes the bodies that it changes."""
    rows, old = model._layout.actuators, _own(state, model)
    finite = {name: jnp.isfinite(x) for name, x in given.items()}
    state = with_fault(state, Status.INVALID_VALUE, ~jnp.stack([x.all() for x in finite.values()]).all())
    new = {name: jnp.where(finite[name], x, old[name]) for name, x in given.items()}
    changed = jnp.stack([differs(x, old[name]) for name, x in new.items()]).any(0)
    state = state.replace(
        actuators=state.actuators.replace(
            **{name: vars(state.actuators)[name].at[rows].set(x) for name, x in new.items()}
        )
    )
    if len(linear := model._layout.motors):
        own = {
            name: unstacked((old | new)[name][linear[:, 0]]) for name in ("control", "gain", "bias", "gear", "kinds")
        }
        table, how = state.multibody.axes.drive, _retuned if given.keys() & {"gain", "bias"} else _aimed
        drive = stacked(fused(how, own, columns(table[linear[:, 1]])))
        changed = changed.at[linear[:, 0]].max(differs(drive, table[linear[:, 1]]))
        state = with_multibody(state, axes={"drive": put(table, jnp.asarray(linear[:, 1]), drive)})
    return wake_bodies(state, only(wake & changed, rows_at(old["body"])))


def set_actuators(state: State, model: Model, *, wake: Any = True, **keywords: Any) -> State:
    """Sets the `activation`, `gain` or `bias` of a model's actuators, each with a row per actuator.

    Under `jax.vmap` they can differ by world. A change wakes the bodies that they drive.
    """
    layout_of(state, model)
    reader, given = Reader(state.dt.dtype, (), lambda _: "the model's actuators"), {}
    for name, value in keywords.items():
        if name not in _SETTABLE:
            raise TypeError(f"unknown keyword {name!r} for actuators.{suggestion(name, (*_SETTABLE, 'wake'))}")
        if value is not None:
            given[name] = reader.numbers(name, value, Rule((len(model.actuators), *_SETTABLE[name])))[0]
    return _write(state, model, given, flag_of(state, wake)) if given and model.actuators else state


@per_world
def _control(state: State, model: Model, control: Array, wake: Array) -> State:
    layout = model._layout
    given = clip(control[layout.controls], *layout.clamps.astype(control.dtype).T)
    return _write(state, model, {"control": given}, wake)


def set_control(state: State, model: Model, control: Any, *, wake: Any = True) -> State:
    """Sets MuJoCo's `ctrl`, clamped to `model.control_range`.

    The control holds until it is set again. A change wakes the bodies that it drives.
    """
    control = vector_of(state, "control", control, layout_of(state, model).sizes[2])
    return _control(state, model, control, flag_of(state, wake)) if model.actuators else state
