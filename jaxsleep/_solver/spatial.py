"""Spatial algebra along the axes of the world. A twist or a wrench is its linear part and then its angular part."""

from jaxsleep._runtime.math import (
    UPPER,
    Record,
    Scalar,
    Vec,
    cross,
    dot,
    field,
    rotated_tensor,
    rotation_matrix,
    symmetric,
    vec,
)

# The (row, column) of each entry of a packed `SpatialMatrix`.
ENTRIES = (*UPPER, *((i + 3, j + 3) for i, j in UPPER), *((i, j + 3) for i in range(3) for j in range(3)))


def moved_twist(twist: Vec, lever: Vec) -> Vec:
    """Takes a twist at the point that lies at this lever from its own."""
    return vec(*twist[:3] + cross(twist[3:], lever), *twist[3:])


def moved_wrench(wrench: Vec, lever: Vec) -> Vec:
    """Takes a wrench about the point from which its own lies at this lever."""
    return vec(*wrench[:3], *wrench[3:] + cross(lever, wrench[:3]))


class LinkInertia(Record):
    """The inertia of a rigid body about its centre of mass."""

    mass: Scalar  # kg
    tensor: Vec = field(6)  # kg m², symmetric

    @classmethod
    def of(cls, orientation: Vec, mass: Scalar, per_mass: Vec) -> "LinkInertia":
        return cls(mass, rotated_tensor(rotation_matrix(orientation), symmetric(per_mass * mass)))

    def times(self, twist: Vec) -> Vec:
        return vec(*twist[:3] * self.mass, *symmetric(self.tensor) @ twist[3:])

    def tensor_about(self, lever: Vec) -> Vec:
        """Applies the parallel-axis theorem."""
        square = dot(lever, lever)
        return self.tensor + Vec((square if i == j else 0.0) - lever[i] * lever[j] for i, j in UPPER) * self.mass


class RigidInertia(Record):
    """The inertia of rigid bodies about any point, in a form that can be added up."""

    mass: Scalar  # kg
    moment: Vec = field(3)  # kg m, the mass times the lever to its centre
    tensor: Vec = field(6)  # kg m², symmetric


class SpatialMatrix(Record):
    """A symmetric 6 × 6 matrix [[A, B], [Bᵀ, C]], which is a spatial inertia or the inverse of one."""

    linear: Vec = field(6)  # A, symmetric
    angular: Vec = field(6)  # C, symmetric
    coupling: Vec = field(3, 3)  # B

    @classmethod
    def of_free_body(cls, inverse_mass: Scalar, inverse_inertia: Vec) -> "SpatialMatrix":
        """Makes the inverse inertia of one rigid body, about its centre of mass."""
        zeros = Vec([0 * inverse_mass] * 3)
        return cls(vec(*[inverse_mass] * 3, *zeros), inverse_inertia, Vec([zeros] * 3))

    def times(self, x: Vec) -> Vec:
        linear = symmetric(self.linear) @ x[:3] + self.coupling @ x[3:]
        return vec(*linear, *symmetric(self.angular) @ x[3:] + self.coupling.T @ x[:3])

    def plus_rigid(self, rigid: RigidInertia) -> "SpatialMatrix":
        (x, y, z), ((a, b, c), (d, e, f), (g, h, i)) = rigid.moment, self.coupling
        coupling = vec(vec(a, b + z, c - y), vec(d - z, e, f + x), vec(g + y, h - x, i))
        return SpatialMatrix(
            vec(*self.linear[:3] + rigid.mass, *self.linear[3:]), self.angular + rigid.tensor, coupling
        )

    def plus_outer(self, a: Vec, b: Vec) -> "SpatialMatrix":
        """Adds the upper triangle of a bᵀ. Such terms must add up to a symmetric matrix."""
        linear, angular = (Vec(a[k + i] * b[k + j] for i, j in UPPER) for k in (0, 3))
        return SpatialMatrix(
            self.linear + linear, self.angular + angular, self.coupling + Vec(b[3:] * x for x in a[:3])
        )

    def moved_inertia(self, lever: Vec) -> "SpatialMatrix":
        """Takes an inertia about the point from which its own lies at the lever r. With R = [r]×, that is as follows.

        B' = B − A R, and C' = C + R B' − Bᵀ R.
        """
        coupling = Vec(b + cross(lever, a) for a, b in zip(symmetric(self.linear), self.coupling, strict=True))
        new, old = (Vec(cross(lever, column) for column in x.T) for x in (coupling, self.coupling))
        return SpatialMatrix(self.linear, self.angular + Vec(new[j][i] + old[i][j] for i, j in UPPER), coupling)

    def moved_response(self, lever: Vec) -> "SpatialMatrix":
        """Takes an inverse inertia at the point that lies at this lever from its own, by the dual of that rule."""
        dual = SpatialMatrix(self.angular, self.linear, self.coupling.T).moved_inertia(-lever)
        return SpatialMatrix(dual.angular, dual.linear, dual.coupling.T)
