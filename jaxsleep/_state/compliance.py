"""Defines compliant constraints, which give way as those of a model file do, and the tables of that file's geoms.

A row with the violation r and the speed v aims at the acceleration a = −b v − k d r, where the impedance d(r) lies
between 0 and 1. It applies the force (a − its true acceleration) / R, with R = w (1 − d) / d for an inverse mass w that
the file's compiler estimates. This is MuJoCo's model; docs/internals/models.md has the whole of it.
"""

from typing import Any, NamedTuple

from jax import Array, lax

from jaxsleep._runtime.math import Record, Scalar, Vec, clip, field, maximum, minimum, ratio, reciprocal, root, select
from jaxsleep._state.node import Node

EXPLICIT = 2.0**40  # the priority of an explicit pair
_IMPEDANCES = 1e-4, 1 - 1e-4  # the least and the most


class ContactModel:
    """Names the values of `Static.contacts`."""

    RIGID, MIXED, COMPLIANT = NAMES = "rigid", "mixed", "compliant"


def _power(x: Scalar, exponent: Scalar) -> Scalar:
    """Raises a fraction to a power below 16, exactly for whole quarters. A library's power is not vectorised."""
    factors, result = [root(root(x)), root(x), x], 1.0
    for _ in range(3):
        factors.append(factors[-1] * factors[-1])
    for place, factor in reversed(list(enumerate(factors, -2))):
        result, exponent = select(exponent >= 2.0**place, (result * factor, exponent - 2.0**place), (result, exponent))
    return result * (1 + (factors[0] - 1) * minimum(4 * exponent, 1.0))


class Compliance(Record):
    """Says how a contact, a limit or an equality gives way."""

    reference: Vec = field(2)  # `solref`: a time constant and a damping ratio, or minus a stiffness and a damping
    shape: Vec = field(5)  # `solimp`: d(0), d(width), the width, and the midpoint and the power of the curve between
    margin: Scalar  # m or rad; it acts this much earlier
    weight: Scalar  # w, in 1/kg or 1/(kg m²)

    def impedance(self, violation: Scalar) -> Scalar:
        first, last = (clip(x, *_IMPEDANCES) for x in self.shape[:2])
        width, middle, power = self.shape[2], clip(self.shape[3], *_IMPEDANCES), maximum(self.shape[4], 1.0)
        x = minimum(ratio(abs(violation), width), 1.0)
        early = x < middle
        span, x = select(early, (middle, x), (1 - middle, 1 - x))
        y = span * _power(ratio(x, span), power)
        return first + (last - first) * select(width > 1e-12, select(early, y, 1 - y), 0.5)

    def gains(self, dt: Scalar) -> tuple[Scalar, Scalar]:
        """Returns k and b. A time constant below two steps would be unstable, so it is raised to that."""
        (time, damping), scale = self.reference, reciprocal(clip(self.shape[1], *_IMPEDANCES))
        rate = reciprocal(maximum(time, 2 * dt))
        frequency = ratio(rate, damping)
        k, b = select(time > 0, (frequency * frequency, 2 * rate), (-time, -damping))
        return k * scale * scale, b * scale

    def give(self, impedance: Scalar) -> Scalar:
        """Returns R."""
        return self.weight * (reciprocal(impedance) - 1)


class AxisCompliance(Record):
    """Holds the compliance of an axis's limits or lock, and of its dry friction. Zeros make either rigid."""

    limit: Vec = field(Compliance.size())
    friction_give: Scalar  # R
    friction_damping: Scalar  # b, in 1/s
    # The fractions of its damping, its motor's damping and its stiffnesses that the file's integrator takes explicitly.
    explicit: Vec = field(3)
    later: Vec = field(2)  # 1 for each damping that it makes implicit only after it has found the constraints' forces


class GeomSurface(Record):
    """Holds what decides the friction of a geom's contacts, beside the columns of its collider."""

    priority: Scalar  # the higher one decides alone
    dimension: Scalar  # `condim`: 1 without friction, 3 with sliding, 4 with torsional, and 6 with rolling friction too
    friction: Vec = field(3)  # of an explicit pair; of a geom, that which only the other's higher dimension brings out


class GeomContact(Record):
    """Holds what decides how a geom's contacts give way. The margin, weight and gap of two geoms add up."""

    compliance: Vec = field(Compliance.size())
    in_series: Scalar  # 1 if it mixes as springs in series do, and 0 if by the mean
    friction_impedance: Scalar  # `impratio`
    anisotropy: Scalar  # the friction along the second tangent, over that along the first


class Geoms(Node):
    """Has a row for each geom of a model file, and for each explicit pair, which stands for both of its geoms.

    Row 0 serves all colliders that come from no file.
    """

    compliant: Array  # (geom,)
    surface: Array  # (geom, GeomSurface)
    contact: Array  # (geom, GeomContact)
    partners: Array  # (geom, column), the geoms that it forms an explicit pair with, or -1; one of the two lists it
    pairs: Array  # (geom, column), the rows of those pairs
    margins: Any = None  # (geom, 3), m: its margin, its gap, and the most of their sum in any of its pairs; only if any


class MixedContact(NamedTuple):
    """Holds the compliance of a pair."""

    compliance: Compliance
    dimension: Scalar
    friction_impedance: Scalar
    anisotropy: Scalar


def _harmonic(a: Scalar, b: Scalar) -> Scalar:
    return ratio(2 * a * b, a + b)


def _in_series(a: Compliance, b: Compliance) -> tuple[Vec, Vec]:
    """Mixes the stiffnesses and impedances by harmonic means, and the damping ratios by their shares of strain."""

    def spring(own: Compliance) -> tuple[Scalar, Scalar]:
        time, damping = own.reference
        return select(time > 0, (reciprocal(time * damping) ** 2, damping), (-time, ratio(-damping, 2 * root(-time))))

    (first, one), (second, other) = spring(a), spring(b)
    stiffness, damping = _harmonic(first, second), ratio(second * one + first * other, first + second)
    standard = Vec([reciprocal(root(stiffness) * damping), damping])
    direct = Vec([-stiffness, -2 * root(stiffness) * damping])
    shape = Vec([*map(_harmonic, a.shape[:2], b.shape[:2]), *(a.shape[2:] + b.shape[2:]) * 0.5])
    return select((a.reference[0] > 0) & (b.reference[0] > 0), standard, direct), shape


def by_priority(surfaces: list[GeomSurface], values: Any, mixed: Any) -> Any:
    """Returns the one of two `values` whose geom has the higher priority, or what is `mixed` from both."""
    a, b = (surface.priority for surface in surfaces)
    return select(a > b, values[0], select(b > a, values[1], mixed))


def dimension_of(surfaces: list[GeomSurface]) -> Scalar:
    both = [surface.dimension for surface in surfaces]
    return by_priority(surfaces, both, maximum(*both))


def mixed_contact(geoms: Any) -> MixedContact:
    """Mixes the `surface` and `contact` rows of two geoms. Nothing in them has a derivative."""
    surfaces, contacts = lax.stop_gradient((geoms.surface, geoms.contact))
    surfaces, (one, other) = list(map(GeomSurface.unpack, surfaces)), map(GeomContact.unpack, contacts)
    a, b = Compliance.unpack(one.compliance), Compliance.unpack(other.compliance)
    standard = (a.reference[0] > 0) & (b.reference[0] > 0)
    mean = select(standard, (a.reference + b.reference) * 0.5, Vec(map(minimum, a.reference, b.reference)))
    mixed = select(one.in_series + other.in_series > 0, _in_series(a, b), (mean, (a.shape + b.shape) * 0.5))
    reference, shape = by_priority(surfaces, [(x.reference, x.shape) for x in (a, b)], mixed)
    return MixedContact(
        Compliance(reference, shape, a.margin + b.margin, a.weight + b.weight),
        dimension_of(surfaces),
        maximum(one.friction_impedance, other.friction_impedance),
        one.anisotropy,
    )
