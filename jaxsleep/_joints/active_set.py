"""The primal-dual active-set method for the limits, dry friction and bounded motors of joint axes.

An axis applies an impulse τ(Δ) that is piecewise linear in its change of speed Δ. Its mode picks one piece, in which
it is either locked at a known Δ or applies τ = impulse − mass Δ. A direct solve takes in all such pieces exactly, at
any ratio of masses or gains. Then each axis checks its piece, and the solve is repeated until none changes.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import BIAS_SPEED, FAR, JOINT_RATE, MODE_ROUNDS, MODE_TOLERANCE, RELEASING_ROUNDS
from jaxsleep._runtime.kernel import Groups
from jaxsleep._runtime.lists import arange
from jaxsleep._runtime.loop import Pass, Rounds
from jaxsleep._runtime.math import Record, Scalar, clip, maximum, minimum, ratio, reciprocal, select, vec
from jaxsleep._state.joints import Drive


class AxisMode(Record):
    """Holds the sign of each bounded impulse of an axis, or zero."""

    limit: Scalar  # 1 at the lower limit, and -1 at the upper one; half of that if it only stands still near one
    friction: Scalar  # 0 while it sticks
    motor: Scalar  # 0 unless it is saturated

    @classmethod
    def of_forces(cls, drive: Drive, limit: Scalar, friction: Scalar, motor: Scalar) -> "AxisMode":
        """Recovers the mode from the forces of the last step."""
        slack = 1e-4 * abs(motor)
        return cls(
            sign_beyond(limit, 0.0, 0.0),
            sign_beyond(friction * 1.0001, -drive.friction, drive.friction),
            sign_beyond(motor, drive.least_force + slack, drive.most_force - slack),
        )


def sign_beyond(x: Scalar, low: Scalar, high: Scalar) -> Scalar:
    return (x > high).astype(x.dtype) - (x < low).astype(x.dtype)


class Piece(NamedTuple):
    """One linear piece of τ(Δ)."""

    locked: Scalar
    target: Scalar  # Δ, if it is locked
    impulse: Scalar
    mass: Scalar


class AxisLaw(Record):
    """Holds τ(Δ) for one solve. Impulses are in N s or N m s, and changes of speed in m/s or rad/s."""

    spring: Scalar  # the spring, the damper and the armature apply this, less `spring_mass` Δ
    spring_mass: Scalar
    motor: Scalar  # likewise, within the next two
    motor_mass: Scalar
    least_motor: Scalar
    most_motor: Scalar
    friction: Scalar  # the largest impulse of dry friction
    stop: Scalar  # the Δ that stops the axis
    least: Scalar  # the limits keep Δ within these two
    most: Scalar

    @classmethod
    def of_substep(cls, drive: Drive, position: Scalar, speed: Scalar, substep: Scalar) -> "AxisLaw":
        """Integrates dampers implicitly. As inertia, a stiffness is stable without the damping that this would add."""
        half_square = 0.5 * substep * substep
        spring = drive.force + drive.stiffness * (drive.rest - position) - drive.damping * speed
        motor = drive.feed_forward + drive.motor_stiffness * (drive.target - position)
        motor = motor + drive.motor_damping * (drive.target_velocity - speed)
        return cls(
            spring * substep,
            drive.armature + drive.damping * substep + drive.stiffness * half_square,
            motor * substep,
            drive.motor_damping * substep + drive.motor_stiffness * half_square,
            drive.least_force * substep,
            drive.most_force * substep,
            drive.friction * substep,
            -speed,
            *_limits(drive, position, speed, substep, True),
        )

    @classmethod
    def of_impact(cls, drive: Drive, position: Scalar, speed: Scalar, substep: Scalar) -> "AxisLaw":
        """Leaves out what has no time to act in an impact, which is any bounded force."""
        law, zero = cls.of_substep(drive, position, speed, substep).relaxed(drive, position, substep), 0 * speed
        bounded = (drive.least_force > -FAR) | (drive.most_force < FAR)
        idle = dict.fromkeys(("spring", "motor", "friction"), zero)
        bounds = {name: select(bounded, zero, vars(law)[name]) for name in ("motor_mass", "least_motor", "most_motor")}
        return law.replace(**idle, **bounds)

    def relaxed(self, drive: Drive, position: Scalar, substep: Scalar) -> "AxisLaw":
        """Updates the limits for a new position, without a bias that would leave the axis with speed."""
        least, most = _limits(drive, position, -self.stop, substep, False)
        return self.replace(least=least, most=most)

    def plausible(self, mode: AxisMode) -> AxisMode:
        """Releases a limit that would pull the axis towards itself, as after a jump of the position."""
        towards = select(mode.limit > 0, -self.least, self.most)
        return mode.replace(
            limit=select(towards > maximum(-mode.limit * self.stop, 0.0) + 0.1, 0 * towards, mode.limit)
        )

    def motor_impulse(self, change: Scalar) -> Scalar:
        return clip(self.motor - self.motor_mass * change, self.least_motor, self.most_motor)

    def piece(self, mode: AxisMode) -> Piece:
        limited, linear = (mode.limit != 0) | (self.least == self.most), mode.motor == 0
        motor = select(linear, self.motor, select(mode.motor > 0, self.most_motor, self.least_motor))
        stop = select(limited, clip(self.stop, self.least, self.most), self.stop)
        return Piece(
            limited | ((mode.friction == 0) & (self.friction > 0)),
            select(mode.limit == 1, self.least, select(mode.limit == -1, self.most, stop)),
            self.spring + motor + mode.friction * self.friction,
            self.spring_mass + select(linear, self.motor_mass, 0.0),
        )

    def free_piece(self) -> Piece:
        """Returns the piece in which no bound acts. It gives the largest response that an impulse can meet."""
        return Piece(self.least == self.most, self.least, self.spring + self.motor, self.spring_mass + self.motor_mass)

    def next_mode(self, mode: AxisMode, inertia: Scalar, change: Scalar, impulse: Scalar, releases: Scalar) -> AxisMode:
        """Solves the axis alone, against an `inertia` to which this `impulse` has given this `change`.

        The mode stays if that finds the same change. Unless it `releases`, a mode can only become stiffer, so that the
        iteration ends. A limit that would pull then stops its axis instead, which cannot add energy.
        """
        # mass Δ = momentum + friction + motor(Δ)
        mass, momentum = inertia + self.spring_mass, inertia * change - impulse + self.spring
        holding = mass * self.stop - momentum - self.motor_impulse(self.stop)
        momentum = momentum + clip(holding, -self.friction, self.friction)
        motor = ratio(self.motor * mass - self.motor_mass * momentum, mass + self.motor_mass)
        bounded, inverse = clip(motor, self.least_motor, self.most_motor), reciprocal(mass)
        free = (momentum + bounded) * inverse
        signs = vec(
            -sign_beyond(select(mode.limit == 0, change, free), self.least, self.most),
            sign_beyond(holding, -self.friction, self.friction),
            sign_beyond(motor, self.least_motor, self.most_motor),
        )
        # Other axes may add to the inertia, so a sign passes through zero, and only a real violation locks a limit.
        new = AxisMode(*(select(sign * old < 0, 0.0, sign) for sign, old in zip(signs, mode.pack(), strict=True)))
        new = new.replace(friction=select(mode.limit == 0, signs[1], new.friction))
        stiffer = AxisMode(
            select((mode.limit == 0) | (new.limit == mode.limit), new.limit, clip(mode.limit, -0.5, 0.5)),
            select(new.friction == mode.friction, mode.friction, 0.0),
            select(new.motor == mode.motor, mode.motor, 0.0),
        )
        tolerance = MODE_TOLERANCE * (1 + abs(change) + abs(self.stop) + 0.1 * (abs(impulse) + abs(bounded)) * inverse)
        return select(abs(clip(free, self.least, self.most) - change) > tolerance, select(releases, new, stiffer), mode)

    def checked(self, mode: AxisMode, inertia: Scalar, change: Scalar, impulse: Scalar, releases: Scalar) -> AxisMode:
        """Is `next_mode` for a solve that gives locked axes some slack, which is no reason to release them."""
        piece = self.piece(mode)
        return self.next_mode(mode, inertia, select(piece.locked, piece.target, change), impulse, releases)

    def split(self, mode: AxisMode, change: Scalar, impulse: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        """Divides the whole impulse of an axis among its limit, its friction and its motor."""
        motor = self.motor_impulse(change)
        rest = impulse - motor - (self.spring - self.spring_mass * change)
        friction = select(mode.friction == 0, clip(rest, -self.friction, self.friction), mode.friction * self.friction)
        return select(mode.limit * (rest - friction) > 0, rest - friction, 0.0), friction, motor


def _limits(drive: Drive, position: Scalar, speed: Scalar, substep: Scalar, biased: bool) -> tuple[Scalar, Scalar]:
    """Lets a gap to a limit close within the substep. With a bias, a violation shrinks by `JOINT_RATE`."""
    rate = reciprocal(substep)

    def escape(gap: Scalar) -> Scalar:
        return minimum(-JOINT_RATE * gap * rate, 4 * BIAS_SPEED) if biased else 0 * gap

    below, above = position - drive.lower, drive.upper - position
    least, most = select(below > 0, -below * rate, escape(below)), select(above > 0, above * rate, -escape(above))
    locked = select(below > 0, most, least)
    fastest = select((drive.motor_stiffness > 0) | (drive.motor_damping > 0), drive.max_speed, jnp.inf)
    least, most = maximum(least, -fastest), minimum(most, fastest)
    least, most = select(drive.lower == drive.upper, (locked, locked), (least, maximum(least, most)))
    return least - speed, most - speed


def releasing(turn: Array, rounds: int, like: Array) -> dict[str, Array]:
    """Tells each lane whether this run of a pass, of which there are so many in a sweep, may release an axis."""
    return {"releases": jnp.full(like.shape, lax.rem(turn, jnp.int32(rounds)) < RELEASING_ROUNDS)}


def _any_unsettled(group: str, chunks: Array, tables: Groups) -> Array:
    flags = tables[group]["unsettled"]
    return ((arange(flags.shape[0]) < chunks)[:, None] & (flags > 0)).any()


def until_settled(group: str, chunks: Array, *work: Pass | Rounds) -> Rounds:
    """Runs the passes, and repeats them while a lane in the first chunks of this group is `unsettled`."""
    return Rounds(MODE_ROUNDS, work, chunks > 0, functools.partial(_any_unsettled, group), chunks)


def if_unsettled(group: str, chunks: Array, *work: Pass) -> Rounds:
    """Runs the passes once if such a lane is `unsettled`."""
    return Rounds(1, work, None, functools.partial(_any_unsettled, group), chunks)
