"""Holds the rules about an axis's `Drive` that articulations and chains share, apart from its impulse."""

from collections.abc import Sequence

from jax import lax

from jaxsleep._base.constants import LIMIT_MARGIN, MOTOR_REST
from jaxsleep._runtime.math import Scalar, Vec, basis, dot, maximum, norm, reciprocal, select, unit, vec
from jaxsleep._state.joints import Drive

_AS_VECTORS = "rest", "force", "target", "target_velocity", "feed_forward"


def limit_axes(whole: Drive, position: Vec, speed: Vec, dt: Scalar) -> tuple[Scalar, Vec]:
    """Returns whether a ball joint is near its limit, and three axes of which the first is the angle that it bounds."""
    near = norm(position) + 2 * norm(speed) * dt + LIMIT_MARGIN > whole.upper
    return near, basis(lax.stop_gradient(unit(select(norm(position) > 1e-6, position, speed + vec(1e-6, 0.0, 0.0)))))


def drive_along(direction: Vec, own: Drive, turns: Sequence[Drive], upper: Scalar) -> Drive:
    """Returns the drive of a ball joint about any direction, from the drives of its three turning axes."""
    return own.replace(upper=upper, **{name: dot(direction, (vars(x)[name] for x in turns)) for name in _AS_VECTORS})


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


def stabilised(drive: Drive, armature: Scalar, dt: Scalar) -> Drive:
    """Gives a drive that armature, and damps the zigzag, which a varying tension would otherwise pump up."""
    lacking = maximum(armature - drive.armature, 0.0)
    return drive.replace(armature=drive.armature + lacking, damping=drive.damping + lacking * reciprocal(dt))
