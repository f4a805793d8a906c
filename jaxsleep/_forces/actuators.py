"""Computes the activations and forces of actuators, with MuJoCo's parameters. `actuator` is a row of `Actuators`."""

from typing import Any, NamedTuple

from jax import lax

from jaxsleep._runtime.math import Scalar, Vec, clip, maximum, ratio, reciprocal, select
from jaxsleep._state.actuation import Dynamics, Response
from jaxsleep._state.joints import Drive


class Servo(NamedTuple):
    """Describes the force `constant − stiffness × length − damping × speed`."""

    constant: Scalar
    stiffness: Scalar
    damping: Scalar


def _muscle(actuator: Any, own: Vec, length: Scalar, speed: Scalar) -> tuple[Scalar, Scalar]:
    """Returns the force of a fully active muscle, and its passive force, from its force-length-velocity curves."""
    (shortest, longest, acceleration), (first, last, peak, scale, least, most, fastest, passive, lengthening) = (
        actuator.muscle,
        own[:9],
    )
    peak, per_rest_length = select(peak < 0, ratio(scale, acceleration), peak), ratio(last - first, longest - shortest)
    length, speed = first + (length - shortest) * per_rest_length, ratio(speed * per_rest_length, fastest)
    # Each flank of the bump about the rest length is two parabolas, which meet at x = 1.
    x = 2 * ratio(length - 1, select(length < 1, least, most) - 1)
    bump = select(x < 1, 1 - 0.5 * x * x, 0.5 * maximum(2 - x, 0.0) ** 2)
    reserve = lengthening - 1
    by_speed = select(
        speed < 0, maximum(speed + 1, 0.0) ** 2, lengthening - ratio(maximum(reserve - speed, 0.0) ** 2, reserve)
    )
    stretch = select(length > 1, select(x < 1, 0.5 * x * x, x - 0.5), 0.0)
    return -peak * bump * by_speed, -peak * passive * stretch


def next_activation(actuator: Any, dt: Scalar) -> Scalar:
    """Integrates an activation over one step."""
    kind, now, (rising, falling, smoothing) = actuator.kinds[0], actuator.activation, actuator.timing
    lacking = select(kind == Dynamics.MUSCLE, clip(actuator.control, 0.0, 1.0), actuator.control) - now
    # A muscle rises and falls at rates that depend on its activation, and may blend the two by a quintic step.
    factor, x = 0.5 + 1.5 * clip(now, 0.0, 1.0), clip(ratio(lacking, smoothing) + 0.5, 0.0, 1.0)
    blend = select(smoothing > 0, x * x * x * (10 + x * (6 * x - 15)), (lacking > 0).astype(x.dtype))
    time = select(kind == Dynamics.MUSCLE, rising * factor * blend + ratio(falling, factor) * (1 - blend), rising)
    rate = dt * reciprocal(maximum(time, 1e-9))
    change = lacking * select(kind == Dynamics.EXACT_FILTER, 1 - lax.exp(-rate), rate)
    new = now + select(kind == Dynamics.INTEGRATOR, actuator.control * dt, change)
    return select(kind != Dynamics.NONE, clip(new, *actuator.ranges[1]), 0.0)


def servo_of(actuator: Any, length: Scalar, speed: Scalar, dt: Scalar) -> Servo:
    """Returns the law of an actuator's force near this length and speed, which include its gear."""
    (dynamics, gain_kind, bias_kind), gain, bias = actuator.kinds, actuator.gain, actuator.bias
    activation = select(actuator.early, next_activation(actuator, dt), actuator.activation)
    drive = select(dynamics == Dynamics.NONE, actuator.control, activation)
    active, passive = _muscle(actuator, gain, length, speed)[0], _muscle(actuator, bias, length, speed)[1]
    terms = select(
        gain_kind == Response.AFFINE, gain[:3], Vec([select(gain_kind == Response.MUSCLE, active, gain[0]), 0.0, 0.0])
    )
    passive = Vec([select(bias_kind == Response.MUSCLE, passive, 0.0), 0.0, 0.0])
    constant, by_length, by_speed = terms * drive + select(bias_kind == Response.AFFINE, bias[:3], passive)
    # A servo on a circle aims at the nearest turn of its target.
    turns = lax.floor(ratio(ratio(-constant, by_length) - length, actuator.period) + 0.5)
    return Servo(constant + by_length * turns * actuator.period, -by_length, -by_speed)


def force_of(actuator: Any, length: Scalar, speed: Scalar, dt: Scalar) -> Scalar:
    """Returns an actuator's force in the same units."""
    servo = servo_of(actuator, length, speed, dt)
    force = clip(servo.constant - servo.stiffness * length - servo.damping * speed, *actuator.ranges[0])
    return select(actuator.gear != 0, force, 0.0)


def driven(drive: Drive, servo: Servo, gear: Scalar) -> Drive:
    """Makes a servo the motor of an axis, which is integrated implicitly.

    The constant becomes a target if it can, because a plain force keeps an island awake.
    """
    force, stiffness, damping = servo.constant * gear, servo.stiffness * gear * gear, servo.damping * gear * gear
    target, speed = ratio(force, stiffness, 1e-9), select(abs(stiffness) <= 1e-9, ratio(force, damping, 1e-9), 0.0)
    rest = select((abs(stiffness) <= 1e-9) & (abs(damping) <= 1e-9), force, 0.0)
    return drive.replace(
        motor_stiffness=stiffness, motor_damping=damping, target=target, target_velocity=speed, feed_forward=rest
    )
