"""How a body answers an impulse in a scene with joints: by any symmetric 6 x 6 matrix, as a link of an articulation does."""

from jaxsleep._runtime.math import UPPER, Record, Scalar, Vec, field, symmetric, vec

# The stored entries of that matrix.
ENTRIES = (*UPPER, *((i + 3, j + 3) for i, j in UPPER), *((i, j + 3) for i in range(3) for j in range(3)))


class SpatialInverseMass(Record):
    linear: Vec = field(6)  # 1/kg, symmetric
    angular: Vec = field(6)  # 1/(kg m²), symmetric
    coupling: Vec = field(3, 3)

    @classmethod
    def of_free_body(cls, inverse_mass: Scalar, inverse_inertia: Vec) -> "SpatialInverseMass":
        zeros = Vec([0 * inverse_mass] * 3)
        return cls(vec(*[inverse_mass] * 3, *zeros), inverse_inertia, Vec([zeros] * 3))

    def to(self, wrench: Vec) -> Vec:
        force, torque = wrench[:3], wrench[3:]
        linear = symmetric(self.linear) @ force + self.coupling @ torque
        return vec(*linear, *symmetric(self.angular) @ torque + self.coupling.T @ force)
