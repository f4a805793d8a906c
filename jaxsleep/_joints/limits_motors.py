"""Computes the impulses of springs, motors, friction and limits on an axis, for articulations and chains alike.

Springs, dampers and motors are linear, and so enter a system's matrix, which keeps them stable at any gain. Limits,
friction and motors that may saturate are *bounded*, and are found by projected sweeps. Below, h is the substep.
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
    """Names the three kinds of sweep, which are the same as for contacts."""

    IMPACT, BIASED, RELAX = range(3)


class Linear(NamedTuple):
    """Describes a linear drive by its impulse over one substep.

    That impulse is `pull + inertia * old speed - (inertia + drag) * new speed`.
    """

    pull: Scalar
    drag: Scalar
    inertia: Scalar

    @property
    def mass(self) -> Scalar:
        """Returns what the drive adds to the diagonal of the mass matrix."""
        return self.inertia + self.drag

    def wanted(self, old_speed: Scalar) -> Scalar:
        """Returns the impulse if the new speed is zero."""
        return self.pull + self.inertia * old_speed

    def explicit(self, speed: Scalar) -> Scalar:
        """Returns the impulse if the speed does not change."""
        return self.pull - self.drag * speed


def _linear(force: Scalar, stiffness: Scalar, damping: Scalar, armature: Scalar, substep: Scalar) -> Linear:
    # pull = h f, drag = h c and inertia = armature + h² k / 2, for the force f, the damping c and the stiffness k. As
    # inertia, a spring's stiffness keeps it stable without the damping that an implicit Euler step would add.
    return Linear(force * substep, damping * substep, armature + 0.5 * substep * substep * stiffness)


def spring(drive: Drive, position: Scalar, substep: Scalar) -> Linear:
    """Returns the passive part of a drive: its spring, damper, armature and constant force."""
    force = drive.force + drive.stiffness * (drive.rest - position)
    return _linear(force, drive.stiffness, drive.damping, drive.armature, substep)


def motor(drive: Drive, position: Scalar, substep: Scalar) -> Linear:
    """Returns the PD motor of a drive, with its feed-forward force and without its force limits."""
    force = (
        drive.feed_forward
        + drive.motor_stiffness * (drive.target - position)
        + drive.motor_damping * drive.target_velocity
    )
    return _linear(force, drive.motor_stiffness, drive.motor_damping, 0.0, substep)


def within_force(drive: Drive, impulse: Scalar, substep: Scalar) -> Scalar:
    """Clamps a motor's impulse to its force limits."""
    return clip(impulse, drive.least_force * substep, drive.most_force * substep)


def may_saturate(drive: Drive, position: Scalar, speed: Scalar, substep: Scalar, shaken: Scalar) -> Scalar:
    """Returns whether a motor is bounded in this step: it exceeds its force limit, or an impact may take it there."""
    own = motor(drive, position, substep)
    impulse, limited = own.explicit(speed), (drive.least_force > -FAR) | (drive.most_force < FAR)
    return limited & (own.mass > 0) & (shaken | (within_force(drive, impulse, substep) != impulse))


def is_busy(drive: Drive, position: Scalar, speed: Scalar, dt: Scalar, saturates: Scalar) -> Scalar:
    """Returns whether an axis is likely to need a bounded impulse."""
    room = minimum(position - drive.lower, drive.upper - position)
    return saturates | (drive.friction > 0) | (room < LIMIT_MARGIN + 2 * abs(speed) * dt)


def shared_compliance(compliance: Array, busy: Array) -> Array:
    """Bounds a Delassus matrix by a diagonal one, by Gershgorin's theorem, so that Jacobi sweeps cannot overshoot."""
    # cᵢ = Σⱼ |Aᵢⱼ| √(Aᵢᵢ / Aⱼⱼ), over the busy axes j and over i itself.
    own = jnp.diagonal(compliance, axis1=-2, axis2=-1)
    scale = root(own)
    weights = select(busy, reciprocal(scale), 0.0)
    return scale * (abs(compliance) * weights[..., None, :]).sum(-1) + select(busy, 0.0, own)


class Bounded(NamedTuple):
    """Holds what the sweeps of one substep need to know of an axis."""

    drive: Drive
    compliance: Scalar
    saturates: Scalar
    wanted: Scalar  # by the motor; see `Linear`
    substep: Scalar

    def swept(self, position: Scalar, speed: Scalar, old: Vec, sweep: SweepKind) -> Vec:
        """Updates the impulses of the limit, the friction and the motor.

        The last two have no time to act in an impact.
        """
        drive, compliance, substep = self.drive, self.compliance, self.substep
        mass, (limit, friction, actuation) = reciprocal(compliance), old
        if sweep is not SweepKind.IMPACT:
            # In turn, with the compliance c and the speed u, which is updated after each:
            #   motor: λ ← clamp((wanted − gain (u − c λ)) / (1 + gain c), h least_force, h most_force), if it saturates
            #   friction: λ ← clamp(λ − u / c, −h friction, h friction)
            gain = motor(drive, position, substep).mass
            actuation = (self.wanted - gain * (speed - compliance * actuation)) * reciprocal(1 + gain * compliance)
            actuation = select(self.saturates, within_force(drive, actuation, substep), 0.0)
            speed = speed + compliance * (actuation - old[2])
            friction = clip(friction - mass * speed, -drive.friction * substep, drive.friction * substep)
            speed = speed + compliance * (friction - old[1])

        def allowed(gap: Scalar) -> Scalar:
            gap = gap * reciprocal(substep)
            return select(gap > 0, gap, maximum(BIAS_RATE * gap, -BIAS_SPEED) if sweep is SweepKind.BIASED else 0.0)

        # Limits: λ ← max(λ − (u + b(q − lower)) / c, 0) + min(λ − (u − b(upper − q)) / c, 0), at the position q.
        # For a gap g > 0, b(g) = g / h. Otherwise b = 0, except in the biased sweep, where
        # b(g) = max(BIAS_RATE g / h, −BIAS_SPEED) and λ is then scaled by 1 − IMPULSE_SCALE.
        limit = maximum(limit - mass * (speed + allowed(position - drive.lower)), 0.0) + minimum(
            limit - mass * (speed - allowed(drive.upper - position)), 0.0
        )
        return vec(limit * (1 - IMPULSE_SCALE) if sweep is SweepKind.BIASED else limit, friction, actuation)


SWEEPS = {sweep: functools.partial(Bounded.swept, sweep=sweep) for sweep in SweepKind}


def stabilising_armature(force: Scalar, length: Scalar, dt: Scalar, own: Scalar) -> Scalar:
    """Returns the armature that an axis needs to swing stably under tension, when its geometry is found once per step.

    It is zero except for light links under a heavy load, and slows only their zigzag mode.
    """
    # The geometric stiffness is force × length, and ω dt ≤ 2 needs an inertia of at least force × length × dt² / 4.
    return lax.stop_gradient(maximum(0.25 * force * length * dt * dt - own, 0.0))


def is_driven(drive: Drive, speed: Scalar) -> Scalar:
    """Returns whether an axis is pushed, or its motor has yet to arrive.

    Under a load a motor rests beside its target, so the remaining distance is estimated from the speed.
    """
    pushed = (drive.force != 0) | (drive.feed_forward != 0) | (drive.target_velocity * drive.motor_damping != 0)
    lag = maximum(drive.motor_damping + drive.damping, 0.5 * drive.motor_stiffness)  # over the stiffness, in seconds
    return pushed | ((drive.motor_stiffness > 0) & (abs(speed) * lag > MOTOR_REST * drive.motor_stiffness))
