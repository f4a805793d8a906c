"""J and M⁻¹Jᵀ of a contact: from the twists of its two sides to the relative one, and from an impulse back."""

from typing import Any, Self

from jaxsleep._runtime.math import UPPER, Record, Scalar, Vec, cross, dot, field, symmetric, vec
from jaxsleep._solver.spatial_inverse_mass import SpatialInverseMass
from jaxsleep._state.records import Snapshot

_ORDER = (0, 4, 5, 1, 2, 3)  # of the three forces and three moments: the pressing ones first


class _ContactFrame(Record):
    axes: Vec = field(3, 3)  # the normal and two tangents
    levers: Vec = field(2, 3)

    def relative(self, twists: Vec) -> tuple[Vec, Vec]:
        """The pressing and sliding halves."""
        a, b = (twist[:3] + cross(twist[3:], lever) for twist, lever in zip(twists, self.levers, strict=True))
        linear, angular = self.axes @ (b - a), self.axes @ (twists[1][3:] - twists[0][3:])
        return vec(linear[0], *angular[1:]), vec(*linear[1:], angular[0])

    def wrenches(self, pressing: Vec, sliding: Vec | None = None) -> Vec:
        """About each side's centre of mass. The first side gets the opposite."""
        normal, tangent, other = self.axes
        impulse, moment = normal * pressing[0], tangent * pressing[1] + other * pressing[2]
        if sliding is not None:
            impulse, moment = impulse + tangent * sliding[0] + other * sliding[1], moment + normal * sliding[2]
        return Vec(vec(*impulse, *cross(lever, impulse) + moment) for lever in self.levers)


def _blocks(sides: list[dict[tuple[int, int], Scalar]]) -> tuple[Vec, Vec, Vec]:
    entries = {at: sides[0][at] + sides[1][at] for at in sides[0]}
    coupling = Vec(Vec(entries[j, 3 + i] for j in range(3)) for i in range(3))
    return Vec(entries[at] for at in UPPER), coupling, Vec(entries[3 + i, 3 + j] for i, j in UPPER)


class FreeJacobian(_ContactFrame):
    """Between free bodies."""

    inverse_mass: Vec = field(2)
    inverse_inertia: Vec = field(2, 6)

    @classmethod
    def of(cls, axes: Vec, levers: Vec, a: Snapshot, b: Snapshot, solver: Any) -> Self:
        return cls(axes, levers, vec(a.inverse_mass, b.inverse_mass), solver.inverse_inertia)

    def respond(self, tally: str, pressing: Vec, sliding: Vec | None = None) -> dict[str, Vec]:
        """The change of both twists."""
        sides = zip(self.wrenches(pressing, sliding), self.inverse_mass, self.inverse_inertia, strict=True)
        a, b = (vec(*wrench[:3] * mass, *symmetric(inertia) @ wrench[3:]) for wrench, mass, inertia in sides)
        return {"twist": vec(-a, b)}

    def compliance(self, shares: Vec) -> tuple[Vec, Vec, Vec]:
        """J M⁻¹Jᵀ in blocks: pressing, sliding from pressing, and sliding. Each side has 1 / share of its mass."""

        def side(lever: Vec, mass: Scalar, inertia: Vec, share: Scalar) -> dict[tuple[int, int], Scalar]:
            arms = [*(cross(lever, axis) for axis in self.axes), *self.axes]
            turns = [symmetric(inertia * share) @ arm for arm in arms]
            entries = {(i, j): dot(arms[_ORDER[i]], turns[_ORDER[j]]) for i in range(6) for j in range(i, 6)}
            return entries | {(i, i): entries[i, i] + mass * share for i in range(6) if _ORDER[i] < 3}

        return _blocks(list(map(side, self.levers, self.inverse_mass, self.inverse_inertia, shares)))


class ArticulatedJacobian(_ContactFrame):
    """Between bodies of which either may be a link of an articulation."""

    responses: Vec = field(2, SpatialInverseMass.size())

    @classmethod
    def of(cls, axes: Vec, levers: Vec, a: Snapshot, b: Snapshot, solver: Any) -> Self:
        return cls(axes, levers, solver.response)

    def respond(self, tally: str, pressing: Vec, sliding: Vec | None = None) -> dict[str, Vec]:
        """Also the impulses themselves, for the table called `tally`."""
        a, b = self.wrenches(pressing, sliding)
        wrenches = vec(-a, b)
        return {
            "twist": Vec(map(SpatialInverseMass.to, map(SpatialInverseMass.unpack, self.responses), wrenches)),
            tally: wrenches,
        }

    def compliance(self, shares: Vec) -> tuple[Vec, Vec, Vec]:
        def side(lever: Vec, response: Vec, share: Scalar) -> dict[tuple[int, int], Scalar]:
            rows = [*(vec(*axis, *cross(lever, axis)) for axis in self.axes), *(vec(*0 * x, *x) for x in self.axes)]
            answers = [SpatialInverseMass.unpack(response * share).to(row) for row in rows]
            return {(i, j): dot(rows[_ORDER[i]], answers[_ORDER[j]]) for i in range(6) for j in range(i, 6)}

        return _blocks(list(map(side, self.levers, self.responses, shares)))


ContactJacobian = FreeJacobian | ArticulatedJacobian
