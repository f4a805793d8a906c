"""What springs, motors, friction and limits do to an axis in one substep, in trees and in paths alike.

Springs, dampers and motors are linear, and so enter a system's matrix, which keeps them stable at any gain. Limits,
friction and motors that may reach their greatest force are *bounded*, and are found by sweeps.
"""

import enum
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._constants import FAR, LEAK, LIMIT_MARGIN, MOTOR_REST, PUSH_RATE, PUSH_SPEED
from jaxsleep._math import Scalar, Vec, clip, maximum, minimum, reciprocal, root, select, vec
from jaxsleep._rig import Law


class Sweep(enum.Enum):
    """As for contacts."""

    STRIKE, PUSH, RELAX = range(3)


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


def spring(law: Law, position: Scalar, substep: Scalar) -> Linear:
    force = law.force + law.stiffness * (law.rest - position)
    return _linear(force, law.stiffness, law.damping, law.armature, substep)


def motor(law: Law, position: Scalar, substep: Scalar) -> Linear:
    force = law.feed + law.motor_stiffness * (law.target - position) + law.motor_damping * law.target_velocity
    return _linear(force, law.motor_stiffness, law.motor_damping, 0.0, substep)


def within_force(law: Law, impulse: Scalar, substep: Scalar) -> Scalar:
    return clip(impulse, law.least_force * substep, law.most_force * substep)


def may_saturate(law: Law, position: Scalar, speed: Scalar, substep: Scalar, shaken: Scalar) -> Scalar:
    """Whether a motor is bounded in this step: it is at its greatest force, or a blow may bring it there."""
    own = motor(law, position, substep)
    impulse, limited = own.explicit(speed), (law.least_force > -FAR) | (law.most_force < FAR)
    return limited & (own.mass > 0) & (shaken | (within_force(law, impulse, substep) != impulse))


def is_busy(law: Law, position: Scalar, speed: Scalar, dt: Scalar, saturates: Scalar) -> Scalar:
    """Whether an axis is likely to need a bounded impulse."""
    room = minimum(position - law.lower, law.upper - position)
    return saturates | (law.friction > 0) | (room < LIMIT_MARGIN + 2 * abs(speed) * dt)


def shared_compliance(compliance: Array, busy: Array) -> Array:
    """What each axis may assume if all are solved at once. By Gershgorin's theorem they then cannot overshoot."""
    own = jnp.diagonal(compliance, axis1=-2, axis2=-1)
    scale = root(own)
    weights = select(busy, reciprocal(scale), 0.0)
    return scale * (abs(compliance) * weights[..., None, :]).sum(-1) + select(busy, 0.0, own)


class Bounded(NamedTuple):
    """What the sweeps of one substep know of an axis."""

    law: Law
    compliance: Scalar
    saturates: Scalar
    wanted: Scalar  # by the motor; see `Linear`
    substep: Scalar

    def swept(self, position: Scalar, speed: Scalar, old: Vec, sweep: Sweep) -> Vec:
        """The impulses of the limit, the friction and the motor. The last two have no time to act in a blow."""
        law, compliance, substep = self.law, self.compliance, self.substep
        mass, (limit, friction, drive) = reciprocal(compliance), old
        if sweep is not Sweep.STRIKE:
            gain = motor(law, position, substep).mass
            drive = (self.wanted - gain * (speed - compliance * drive)) * reciprocal(1 + gain * compliance)
            drive = select(self.saturates, within_force(law, drive, substep), 0.0)
            speed = speed + compliance * (drive - old[2])
            friction = clip(friction - mass * speed, -law.friction * substep, law.friction * substep)
            speed = speed + compliance * (friction - old[1])

        def allowed(gap: Scalar) -> Scalar:
            gap = gap * reciprocal(substep)
            return select(gap > 0, gap, maximum(PUSH_RATE * gap, -PUSH_SPEED) if sweep is Sweep.PUSH else 0.0)

        limit = maximum(limit - mass * (speed + allowed(position - law.lower)), 0.0) + minimum(
            limit - mass * (speed - allowed(law.upper - position)), 0.0
        )
        return vec(limit * (1 - LEAK) if sweep is Sweep.PUSH else limit, friction, drive)


SWEEPS = {sweep: functools.partial(Bounded.swept, sweep=sweep) for sweep in Sweep}


def steadying(force: Scalar, length: Scalar, dt: Scalar, own: Scalar) -> Scalar:
    """The inertia that an axis lacks to swing stably under a tension, when its geometry is found once per step.

    It is zero but for light links under a heavy load, and slows only their zigzag.
    """
    return lax.stop_gradient(maximum(0.25 * force * length * dt * dt - own, 0.0))


def is_driven(law: Law, speed: Scalar) -> Scalar:
    """Whether an axis is pushed, or has yet to arrive. Under a load a motor rests beside its target, not on it."""
    pushed = (law.force != 0) | (law.feed != 0) | (law.target_velocity * law.motor_damping != 0)
    lag = maximum(law.motor_damping + law.damping, 0.5 * law.motor_stiffness)  # over the stiffness, in seconds
    return pushed | ((law.motor_stiffness > 0) & (abs(speed) * lag > MOTOR_REST * law.motor_stiffness))
