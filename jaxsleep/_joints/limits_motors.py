"""What springs, motors, friction and limits do to an axis in one substep, in articulations and in chains alike.

Springs, dampers and motors are linear, and so enter a system's matrix, which keeps them stable at any gain. Limits,
friction and motors that may reach their greatest force are *bounded*, and are found by sweeps.
"""

import enum
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import BIAS_RATE, BIAS_SPEED, FAR, IMPULSE_SCALE, LIMIT_MARGIN, MOTOR_REST
from jaxsleep._runtime.math import Scalar, Vec, clip, maximum, minimum, reciprocal, root, select, vec
from jaxsleep._state.joints import Drive


class SweepKind(enum.Enum):
    """As for contacts."""

    IMPACT, BIASED, RELAX = range(3)


class Linear(NamedTuple):
    """Over one substep it gives the impulse `pull + inertia * old speed - (inertia + drag) * new speed`."""

    pull: Scalar
    drag: Scalar
    inertia: Scalar

    @property
    def mass(self) -> Scalar:
        return self.inertia + self.drag

    def wanted(self, old_speed: Scalar) -> Scalar:
        return self.pull + self.inertia * old_speed

    def explicit(self, speed: Scalar) -> Scalar:
        return self.pull - self.drag * speed


def _linear(force: Scalar, stiffness: Scalar, damping: Scalar, armature: Scalar, substep: Scalar) -> Linear:
    # As inertia, a spring's stiffness keeps it stable without the damping that an implicit step would add.
    return Linear(force * substep, damping * substep, armature + 0.5 * substep * substep * stiffness)


def spring(drive: Drive, position: Scalar, substep: Scalar) -> Linear:
    force = drive.force + drive.stiffness * (drive.rest - position)
    return _linear(force, drive.stiffness, drive.damping, drive.armature, substep)


def motor(drive: Drive, position: Scalar, substep: Scalar) -> Linear:
    force = (
        drive.feed_forward
        + drive.motor_stiffness * (drive.target - position)
        + drive.motor_damping * drive.target_velocity
    )
    return _linear(force, drive.motor_stiffness, drive.motor_damping, 0.0, substep)


def within_force(drive: Drive, impulse: Scalar, substep: Scalar) -> Scalar:
    return clip(impulse, drive.least_force * substep, drive.most_force * substep)


def may_saturate(drive: Drive, position: Scalar, speed: Scalar, substep: Scalar, shaken: Scalar) -> Scalar:
    """Whether a motor is bounded in this step: it is at its greatest force, or a blow may bring it there."""
    own = motor(drive, position, substep)
    impulse, limited = own.explicit(speed), (drive.least_force > -FAR) | (drive.most_force < FAR)
    return limited & (own.mass > 0) & (shaken | (within_force(drive, impulse, substep) != impulse))


def is_busy(drive: Drive, position: Scalar, speed: Scalar, dt: Scalar, saturates: Scalar) -> Scalar:
    """Whether an axis is likely to need a bounded impulse."""
    room = minimum(position - drive.lower, drive.upper - position)
    return saturates | (drive.friction > 0) | (room < LIMIT_MARGIN + 2 * abs(speed) * dt)


def shared_compliance(compliance: Array, busy: Array) -> Array:
    """What each axis may assume if all are solved at once. By Gershgorin's theorem they then cannot overshoot."""
    own = jnp.diagonal(compliance, axis1=-2, axis2=-1)
    scale = root(own)
    weights = select(busy, reciprocal(scale), 0.0)
    return scale * (abs(compliance) * weights[..., None, :]).sum(-1) + select(busy, 0.0, own)


class Bounded(NamedTuple):
    """What the sweeps of one substep know of an axis."""

    drive: Drive
    compliance: Scalar
    saturates: Scalar
    wanted: Scalar  # by the motor; see `Linear`
    substep: Scalar

    def swept(self, position: Scalar, speed: Scalar, old: Vec, sweep: SweepKind) -> Vec:
        """The impulses of the limit, the friction and the motor. The last two have no time to act in a blow."""
        drive, compliance, substep = self.drive, self.compliance, self.substep
        mass, (limit, friction, actuation) = reciprocal(compliance), old
        if sweep is not SweepKind.IMPACT:
            gain = motor(drive, position, substep).mass
            actuation = (self.wanted - gain * (speed - compliance * actuation)) * reciprocal(1 + gain * compliance)
            actuation = select(self.saturates, within_force(drive, actuation, substep), 0.0)
            speed = speed + compliance * (actuation - old[2])
            friction = clip(friction - mass * speed, -drive.friction * substep, drive.friction * substep)
            speed = speed + compliance * (friction - old[1])

        def allowed(gap: Scalar) -> Scalar:
            gap = gap * reciprocal(substep)
            return select(gap > 0, gap, maximum(BIAS_RATE * gap, -BIAS_SPEED) if sweep is SweepKind.BIASED else 0.0)

        limit = maximum(limit - mass * (speed + allowed(position - drive.lower)), 0.0) + minimum(
            limit - mass * (speed - allowed(drive.upper - position)), 0.0
        )
        return vec(limit * (1 - IMPULSE_SCALE) if sweep is SweepKind.BIASED else limit, friction, actuation)


SWEEPS = {sweep: functools.partial(Bounded.swept, sweep=sweep) for sweep in SweepKind}


def steadying(force: Scalar, length: Scalar, dt: Scalar, own: Scalar) -> Scalar:
    """The inertia that an axis lacks to swing stably under a tension, when its geometry is found once per step.

    It is zero but for light links under a heavy load, and slows only their zigzag.
    """
    return lax.stop_gradient(maximum(0.25 * force * length * dt * dt - own, 0.0))


def is_driven(drive: Drive, speed: Scalar) -> Scalar:
    """Whether an axis is pushed, or has yet to arrive. Under a load a motor rests beside its target, not on it."""
    pushed = (drive.force != 0) | (drive.feed_forward != 0) | (drive.target_velocity * drive.motor_damping != 0)
    lag = maximum(drive.motor_damping + drive.damping, 0.5 * drive.motor_stiffness)  # over the stiffness, in seconds
    return pushed | ((drive.motor_stiffness > 0) & (abs(speed) * lag > MOTOR_REST * drive.motor_stiffness))
