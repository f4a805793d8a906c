"""Defines the inverse spatial inertia that bodies have in a scene with joints."""

from jaxsleep._runtime.math import UPPER, Record, Scalar, Vec, field, symmetric, vec

# The (row, column) of each stored entry, in the order of the packed record.
ENTRIES = (*UPPER, *((i + 3, j + 3) for i, j in UPPER), *((i, j + 3) for i in range(3) for j in range(3)))


class SpatialInverseMass(Record):
    """Holds M⁻¹ as any symmetric 6 × 6 matrix, which a link of an articulation needs."""

    linear: Vec = field(6)  # 1/kg, symmetric
    angular: Vec = field(6)  # 1/(kg m²), symmetric
    coupling: Vec = field(3, 3)  # 1/(kg m), from angular impulse to linear velocity

    @classmethod
    def of_free_body(cls, inverse_mass: Scalar, inverse_inertia: Vec) -> "SpatialInverseMass":
        zeros = Vec([0 * inverse_mass] * 3)
        return cls(vec(*[inverse_mass] * 3, *zeros), inverse_inertia, Vec([zeros] * 3))

    def to(self, wrench: Vec) -> Vec:
        """Returns the change of twist that a wrench causes."""
        # For the wrench (p, m): Δv = linear p + coupling m,  Δω = couplingᵀ p + angular m
        force, torque = wrench[:3], wrench[3:]
        linear = symmetric(self.linear) @ force + self.coupling @ torque
        return vec(*linear, *symmetric(self.angular) @ torque + self.coupling.T @ force)
