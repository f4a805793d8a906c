"""Applies the Jacobian J of a contact: it maps the twists of two sides to a relative twist, and impulses back.

Side a is the reference body and side b the incident one. The axes are the normal n and the tangents t₁ and t₂, and the
levers r lead from each centre of mass to the contact's origin. Twists and impulses have a *normal part* (along n, about
t₁, about t₂) and a *friction part* (along t₁, along t₂, about n).
"""

from typing import Any, Self

from jaxsleep._runtime.math import UPPER, Record, Scalar, Vec, cross, dot, field, symmetric, vec
from jaxsleep._solver.spatial import SpatialMatrix
from jaxsleep._state.records import Snapshot

_ORDER = (0, 4, 5, 1, 2, 3)  # of three forces and three moments along the axes: the normal part comes first


class _ContactFrame(Record):
    """Holds the axes and levers of a contact, which determine J."""

    axes: Vec = field(3, 3)  # the normal and two tangents
    levers: Vec = field(2, 3)  # m, from each side's centre of mass to the origin

    def relative_twist(self, twists: Vec) -> tuple[Vec, Vec]:
        """Computes J V, as its normal part u_n and its friction part u_f."""
        # With Δv = (v_b + ω_b × r_b) − (v_a + ω_a × r_a) and Δω = ω_b − ω_a:
        #   u_n = (n·Δv, t₁·Δω, t₂·Δω),  u_f = (t₁·Δv, t₂·Δv, n·Δω)
        a, b = (twist[:3] + cross(twist[3:], lever) for twist, lever in zip(twists, self.levers, strict=True))
        linear, angular = self.axes @ (b - a), self.axes @ (twists[1][3:] - twists[0][3:])
        return vec(linear[0], *angular[1:]), vec(*linear[1:], angular[0])

    def wrenches(self, normal_part: Vec, friction_part: Vec | None = None) -> Vec:
        """Computes an impulse's wrench about each side's centre of mass. Jᵀ λ has the first one negated."""
        # With the normal part P and the friction part F, the wrench is (p, r × p + m), where
        #   p = P₀ n + F₀ t₁ + F₁ t₂,  m = P₁ t₁ + P₂ t₂ + F₂ n
        normal, tangent, other = self.axes
        impulse, moment = normal * normal_part[0], tangent * normal_part[1] + other * normal_part[2]
        if friction_part is not None:
            impulse, moment = (
                impulse + tangent * friction_part[0] + other * friction_part[1],
                moment + normal * friction_part[2],
            )
        return Vec(vec(*impulse, *cross(lever, impulse) + moment) for lever in self.levers)


def _blocks(sides: list[dict[tuple[int, int], Scalar]]) -> tuple[Vec, Vec, Vec]:
    """Adds the upper triangles of both sides, and cuts the sum into K_nn, K_fn and K_ff."""
    entries = {at: sides[0][at] + sides[1][at] for at in sides[0]}
    coupling = Vec(Vec(entries[j, 3 + i] for j in range(3)) for i in range(3))
    return Vec(entries[at] for at in UPPER), coupling, Vec(entries[3 + i, 3 + j] for i, j in UPPER)


class FreeJacobian(_ContactFrame):
    """Couples two free bodies, each with a scalar mass and an inertia tensor."""

    inverse_mass: Vec = field(2)  # 1/kg
    inverse_inertia: Vec = field(2, 6)  # 1/(kg m²), symmetric, in the world frame

    @classmethod
    def of(cls, axes: Vec, levers: Vec, a: Snapshot, b: Snapshot, solver: Any) -> Self:
        return cls(axes, levers, vec(a.inverse_mass, b.inverse_mass), solver.inverse_inertia)

    def apply_impulse(self, impulse_table: str, normal_part: Vec, friction_part: Vec | None = None) -> dict[str, Vec]:
        """Returns the change of both twists, M⁻¹ Jᵀ λ."""
        sides = zip(self.wrenches(normal_part, friction_part), self.inverse_mass, self.inverse_inertia, strict=True)
        a, b = (vec(*wrench[:3] * mass, *symmetric(inertia) @ wrench[3:]) for wrench, mass, inertia in sides)
        return {"twist": vec(-a, b)}

    def delassus(self, splits: Vec) -> tuple[Vec, Vec, Vec]:
        """Computes the Delassus blocks K_nn, K_fn and K_ff, with each side's mass divided by its `splits`."""
        # Mass splitting: K = k_a J_a M_a⁻¹ J_aᵀ + k_b J_b M_b⁻¹ J_bᵀ, with the splits k.

        def side(lever: Vec, mass: Scalar, inertia: Vec, split: Scalar) -> dict[tuple[int, int], Scalar]:
            arms = [*(cross(lever, axis) for axis in self.axes), *self.axes]
            spins = [symmetric(inertia * split) @ arm for arm in arms]
            entries = {(i, j): dot(arms[_ORDER[i]], spins[_ORDER[j]]) for i in range(6) for j in range(i, 6)}
            return entries | {(i, i): entries[i, i] + mass * split for i in range(6) if _ORDER[i] < 3}

        return _blocks(list(map(side, self.levers, self.inverse_mass, self.inverse_inertia, splits)))


class ArticulatedJacobian(_ContactFrame):
    """Couples two bodies with full 6 × 6 inverse inertias, so that either may be a link of an articulation."""

    responses: Vec = field(2, SpatialMatrix.size())

    @classmethod
    def of(cls, axes: Vec, levers: Vec, a: Snapshot, b: Snapshot, solver: Any) -> Self:
        return cls(axes, levers, solver.response)

    def apply_impulse(self, impulse_table: str, normal_part: Vec, friction_part: Vec | None = None) -> dict[str, Vec]:
        """Returns the change of both twists, M⁻¹ Jᵀ λ, and the wrenches Jᵀ λ to add to `impulse_table`."""
        a, b = self.wrenches(normal_part, friction_part)
        wrenches = vec(-a, b)
        return {
            "twist": Vec(map(SpatialMatrix.times, map(SpatialMatrix.unpack, self.responses), wrenches)),
            impulse_table: wrenches,
        }

    def delassus(self, splits: Vec) -> tuple[Vec, Vec, Vec]:
        """Computes the same blocks as `FreeJacobian.delassus`."""

        def side(lever: Vec, response: Vec, split: Scalar) -> dict[tuple[int, int], Scalar]:
            rows = [*(vec(*axis, *cross(lever, axis)) for axis in self.axes), *(vec(*0 * x, *x) for x in self.axes)]
            responses = [SpatialMatrix.unpack(response * split).times(row) for row in rows]
            return {(i, j): dot(rows[_ORDER[i]], responses[_ORDER[j]]) for i in range(6) for j in range(i, 6)}

        return _blocks(list(map(side, self.levers, self.responses, splits)))


ContactJacobian = FreeJacobian | ArticulatedJacobian
