"""Extends the active-set method to axes whose limits, locks and dry friction are compliant.

While such a constraint acts, it is one more spring of its axis: τ = m (target − Δ), with the mass m = 1 / R.
"""

from typing import Any

from jaxsleep._base.constants import COMPLIANT_TOLERANCE, FAR
from jaxsleep._joints.active_set import AxisLaw, AxisMode, Piece, sign_beyond
from jaxsleep._runtime.math import Scalar, Vec, clip, maximum, minimum, reciprocal, select
from jaxsleep._state.compliance import AxisCompliance, Compliance
from jaxsleep._state.joints import Drive


def _later_masses(axis: AxisCompliance, drive: Drive, substep: Scalar) -> Vec:
    return axis.later * Vec([drive.damping, drive.motor_damping]) * substep


class CompliantLaw(AxisLaw):
    """Holds τ(Δ) in a scene with compliant axes. A mass of zero leaves its constraint rigid."""

    limit_mass: Scalar  # `least` or `most` is then its target while it is violated
    friction_mass: Scalar
    creep: Scalar  # the target of the friction

    @classmethod
    def of(cls, law: AxisLaw, own: Vec, drive: Drive, position: Scalar, substep: Scalar, dt: Scalar) -> "CompliantLaw":
        """Softens the law of a substep, by an axis's packed `AxisCompliance`."""
        axis, speed, locked = AxisCompliance.unpack(own), -law.stop, drive.lower == drive.upper
        limit = Compliance.unpack(axis.limit)
        limit = limit.replace(weight=select(drive.max_speed >= FAR, limit.weight, 0.0))  # only a rigid limit has one
        below, above = position - drive.lower - limit.margin, drive.upper - position - limit.margin
        lower, violation = locked | (below < above), select(locked, below, minimum(minimum(below, above), 0.0))
        impedance, (stiffness, damping) = limit.impedance(violation), limit.gains(dt)
        target = (damping * speed + stiffness * impedance * select(lower, violation, -violation)) * -substep
        least = select(locked | (lower & (violation < 0)), target, -FAR)
        most = select(locked | (~lower & (violation < 0)), target, FAR)
        least, most = select(limit.weight > 0, (least, most), (law.least, law.most))
        law = law.replace(least=least, most=most)
        # What is explicit adds nothing to the mass, as long as the axis's own mass keeps that stable.
        inertia = reciprocal(Compliance.unpack(axis.limit).weight)
        half_square, later = 0.5 * substep * substep * axis.explicit[2], _later_masses(axis, drive, substep)
        spring = minimum(axis.explicit[0] * drive.damping * substep + drive.stiffness * half_square, inertia)
        motor = minimum(axis.explicit[1] * drive.motor_damping * substep + drive.motor_stiffness * half_square, inertia)
        motor_mass = maximum(law.motor_mass - motor - later[1], 0.0)  # an impact has left out a bounded motor's
        law = law.replace(spring_mass=law.spring_mass - spring - later[0], motor_mass=motor_mass)
        creep, grip = -minimum(axis.friction_damping * substep, 1.0) * speed, reciprocal(axis.friction_give)
        masses = reciprocal(limit.give(impedance)), select(law.friction > 0, grip, 0.0)
        return cls(*law.pack(), *masses, creep)  # type: ignore[call-arg]

    def damped(self, own: Vec, drive: Drive, mode: AxisMode, change: Scalar, impulse: Scalar, substep: Scalar) -> Piece:
        """Returns the piece that keeps the `impulse` which was found for this `change`, and adds the later damping."""
        spring, motor = _later_masses(AxisCompliance.unpack(own), drive, substep)
        mass, later = (
            self.spring_mass + select(mode.motor == 0, self.motor_mass, 0.0),
            select(mode.motor == 0, motor, 0.0),
        )
        return Piece(self.piece(mode).locked, change, impulse + mass * change, mass + spring + later)

    def for_impact(self) -> "CompliantLaw":
        """Leaves out the limits, which have no time to act. A lock passes on as much as it would in a substep."""
        free = select(self.least == self.most, 0 * self.stop, FAR)
        least, most = select(self.limit_mass > 0, (-free, free), (self.least, self.most))
        return self.replace(least=least, most=most)

    def _folded(self, mode: AxisMode) -> tuple[AxisLaw, AxisMode]:
        """Returns the rigid law and mode that act the same as this mode."""
        soft, sliding = self.limit_mass > 0, self.friction_mass > 0
        acts = soft & ((mode.limit != 0) | (self.least == self.most))
        mass, target = select(acts, (self.limit_mass, select(mode.limit < 0, self.most, self.least)), 0.0)
        grip = select(mode.friction == 0, self.friction_mass, 0.0)
        friction = select(sliding, grip * self.creep + mode.friction * self.friction, 0.0)
        law = AxisLaw.unpack(self.pack()).replace(
            spring=self.spring + mass * target + friction,
            spring_mass=self.spring_mass + mass + grip,
            friction=select(sliding, 0 * mass, self.friction),
            least=select(soft, -FAR + 0 * mass, self.least),
            most=select(soft, FAR + 0 * mass, self.most),
        )
        return law, AxisMode(select(~soft, mode.limit, 0.0), select(~sliding, mode.friction, 0.0), mode.motor)

    def _violated(self) -> Scalar:
        """Returns 1 beyond the lower limit, -1 beyond the upper one, and otherwise 0."""
        return (self.least > -FAR / 2).astype(self.stop.dtype) - (self.most < FAR / 2).astype(self.stop.dtype)

    def relaxed(self, drive: Drive, position: Scalar, substep: Scalar) -> AxisLaw:
        return select(self.limit_mass > 0, self, super().relaxed(drive, position, substep))

    def plausible(self, mode: AxisMode) -> AxisMode:
        side = self._violated()
        pushes = (side * select(side < 0, self.most, self.least) > 0) | (side * mode.limit > 0)
        return select(self.limit_mass > 0, mode.replace(limit=select(pushes, side, 0.0)), super().plausible(mode))

    def piece(self, mode: AxisMode) -> Piece:
        law, rigid = self._folded(mode)
        return law.piece(rigid)

    def free_piece(self) -> Piece:
        zero = 0 * self.stop
        return self.replace(friction_mass=zero)._folded(AxisMode(zero, zero, zero))[0].free_piece()

    def next_mode(self, mode: AxisMode, inertia: Scalar, change: Scalar, impulse: Scalar, releases: Scalar) -> AxisMode:
        law, rigid = self._folded(mode)
        new, side = law.next_mode(rigid, inertia, change, impulse, releases), self._violated()
        tolerance = COMPLIANT_TOLERANCE * (1 + abs(change) + abs(self.stop))
        pressing = side * (select(side < 0, self.most, self.least) - change)
        limit = select(select(mode.limit == 0, pressing > tolerance, ~releases | (pressing > -tolerance)), side, 0.0)
        # A sign passes through zero, as in the rigid law.
        holding, slack = self.friction_mass * (self.creep - change), self.friction_mass * tolerance
        starts = select(releases, sign_beyond(holding, -self.friction - slack, self.friction + slack), 0.0)
        goes_on = select(mode.friction * holding > self.friction - slack, mode.friction, 0.0)
        return AxisMode(
            select(self.limit_mass > 0, limit, new.limit),
            select(self.friction_mass > 0, select(mode.friction == 0, starts, goes_on), new.friction),
            new.motor,
        )

    def split(self, mode: AxisMode, change: Scalar, impulse: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        limit, friction, motor = super().split(mode, change, impulse)
        holding = clip(self.friction_mass * (self.creep - change), -self.friction, self.friction)
        pressing = self.limit_mass * (select(mode.limit < 0, self.most, self.least) - change)
        acts = (mode.limit * pressing > 0) | (self.least == self.most)
        return (
            select(self.limit_mass > 0, select(acts, pressing, 0.0), limit),
            select(self.friction_mass > 0, holding, friction),
            motor,
        )


def law_type(compliant: bool) -> type[AxisLaw]:
    return CompliantLaw if compliant else AxisLaw


def unpacked_law(row: Any) -> AxisLaw:
    """Unpacks either kind of law."""
    return law_type(len(row) > AxisLaw.size()).unpack(row)


def substep_law(own: Vec | None, drive: Drive, position: Scalar, speed: Scalar, substep: Scalar, dt: Scalar) -> AxisLaw:
    """Makes the law of a substep. `own` is the axis's `AxisCompliance`, if the scene has any."""
    law = AxisLaw.of_substep(drive, position, speed, substep)
    return law if own is None else CompliantLaw.of(law, own, drive, position, substep, dt)


def impact_law(own: Vec | None, drive: Drive, position: Scalar, speed: Scalar, substep: Scalar) -> AxisLaw:
    """Makes the law of an impact likewise."""
    law = AxisLaw.of_impact(drive, position, speed, substep)
    return law if own is None else CompliantLaw.of(law, own, drive, position, substep, substep).for_impact()
