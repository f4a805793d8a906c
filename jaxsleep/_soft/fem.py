"""The forces of cells. F is the gradient of a cell's deformation, as one column for each of its d dimensions.

The stiffness of each energy stays bounded at any strain, which `flexing.py` relies on.
"""

from typing import Any

from jaxsleep._base.constants import FLEETING
from jaxsleep._runtime.kernel import Groups, kernel
from jaxsleep._runtime.math import Scalar, Vec, cross, dot, maximum, reciprocal, root, total, unit, vec


def deformation(corners: Vec, gradients: Vec) -> Vec:
    edges = [corner - corners[0] for corner in corners[1:]]
    return Vec(dot(edges, column) for column in gradients.T)


def strain_of(columns: Vec) -> Vec:
    """FᵀF - I."""
    return Vec(Vec(dot(a, b) - float(i == j) for j, b in enumerate(columns)) for i, a in enumerate(columns))


def _rotation(columns: Vec) -> Vec:
    """The nearest F without strain, of a segment or a triangle."""
    if len(columns) == 1:
        return vec(unit(columns[0]))
    a, b = columns
    aa, ab, bb = dot(a, a), dot(a, b), dot(b, b)
    area = root(aa * bb - ab * ab + 1e-6)  # a triangle that is crushed flat has no side to spring back to
    scale = reciprocal(area * root(aa + bb + 2 * area))
    return vec(a * (bb + area) - b * ab, b * (aa + area) - a * ab) * scale


def _neo_hookean(columns: Vec, bulk: Scalar) -> Vec:
    """The stress of Smith, de Goes and Kim's stable variant over 2μ, for a `bulk` of (λ + μ) / 2μ."""
    a, b, c = columns
    cofactors = vec(cross(b, c), cross(c, a), cross(a, b))
    # Faces that have grown would make the volume stiffer without bound.
    grown = maximum(0.4 * total(dot(x, x) for x in cofactors) - 0.6, 1.0)
    return columns * 0.5 + cofactors * (bulk * (dot(a, cofactors[0]) - 1) * reciprocal(grown) - 0.5)


def _viscous(columns: Vec, memory: Vec) -> Vec:
    """A further stiffness, against the change of strain since the recent past."""
    strain = strain_of(columns)
    stretched = maximum(1 + 0.5 * total(strain[i][i] + memory[i][i] for i in range(len(columns))), 1.0)
    return Vec(dot(columns, row) for row in (strain - memory) * (0.5 * FLEETING * reciprocal(stretched)))


@kernel(reads={"corner": "position", "cell": "gradients memory modulus bulk viscous"}, writes={"corner": "force"})
def cell_forces(corner: Any, cell: Any) -> Groups:
    """`modulus` is the measure times the stiffness, or for a solid times 2μ."""
    columns = deformation(corner.position, cell.gradients)
    elastic = _neo_hookean(columns, cell.bulk) if len(columns) == 3 else columns - _rotation(columns)
    stress = (elastic + _viscous(columns, cell.memory) * cell.viscous) * cell.modulus
    pulls = [dot(stress, row) for row in cell.gradients]
    return {"corner": {"force": vec(total(pulls), *(-pull for pull in pulls))}}
