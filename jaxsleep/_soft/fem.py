"""Computes the FEM forces of cells, which are linear segments, triangles or tetrahedra.

F is a cell's deformation gradient, held as one column for each of its d dimensions. The stiffness of each energy stays
bounded at any strain, which `chebyshev.py` relies on.
"""

from typing import Any

from jaxsleep._base.constants import VISCOUS_FRACTION
from jaxsleep._runtime.kernel import Groups, kernel
from jaxsleep._runtime.math import Scalar, Vec, cross, dot, maximum, reciprocal, root, total, unit, vec


def deformation_gradient(corners: Vec, gradients: Vec) -> Vec:
    """Returns F = Σᵢ (xᵢ − x₀) gᵢᵀ, where gᵢ is the rest gradient of the shape function of corner i."""
    edges = [corner - corners[0] for corner in corners[1:]]
    return Vec(dot(edges, column) for column in gradients.T)


def strain_tensor(columns: Vec) -> Vec:
    """Returns S = FᵀF − I, which is twice the Green strain."""
    return Vec(Vec(dot(a, b) - float(i == j) for j, b in enumerate(columns)) for i, a in enumerate(columns))


def _rotation(columns: Vec) -> Vec:
    """Returns R of the polar decomposition F = R U, in closed form, for a segment or a triangle."""
    if len(columns) == 1:
        return vec(unit(columns[0]))
    a, b = columns
    aa, ab, bb = dot(a, a), dot(a, b), dot(b, b)
    area = root(aa * bb - ab * ab + 1e-6)  # a triangle that is crushed flat has no side to spring back to
    scale = reciprocal(area * root(aa + bb + 2 * area))
    return vec(a * (bb + area) - b * ab, b * (aa + area) - a * ab) * scale


def _neo_hookean(columns: Vec, bulk: Scalar) -> Vec:
    """Returns the first Piola–Kirchhoff stress P of Smith, de Goes and Kim's stable neo-Hookean model, over 2μ.

    `bulk` is (λ + μ) / 2μ.
    """
    # P / 2μ = F / 2 + (bulk (det F − 1) / growth − 1 / 2) cof F, with growth = max(0.4 |cof F|² − 0.6, 1).
    a, b, c = columns
    cofactors = vec(cross(b, c), cross(c, a), cross(a, b))
    # Without this divisor, faces that have grown would make the volume stiffer without bound.
    growth = maximum(0.4 * total(dot(x, x) for x in cofactors) - 0.6, 1.0)
    return columns * 0.5 + cofactors * (bulk * (dot(a, cofactors[0]) - 1) * reciprocal(growth) - 0.5)


def _viscous(columns: Vec, memory: Vec) -> Vec:
    """Returns the viscoelastic stress per unit modulus, which resists the change of strain since the recent past."""
    # P = FLEETING F (S − memory) / 2s, where s = max(1 + tr(S + memory) / 2, 1) bounds the stiffness under stretch.
    strain = strain_tensor(columns)
    stretched = maximum(1 + 0.5 * total(strain[i][i] + memory[i][i] for i in range(len(columns))), 1.0)
    return Vec(dot(columns, row) for row in (strain - memory) * (0.5 * VISCOUS_FRACTION * reciprocal(stretched)))


@kernel(reads={"corner": "position", "cell": "gradients memory modulus bulk viscous"}, writes={"corner": "force"})
def cell_forces(corner: Any, cell: Any) -> Groups:
    """Computes the forces on a cell's corners: corotational for segments and triangles, and neo-Hookean for solids.

    `modulus` is the rest measure times the stiffness, or for a solid times 2μ.
    """
    # P = modulus (P_elastic + viscous P_viscous), where P_elastic = F − R for d < 3.
    # The forces are fᵢ = −P gᵢ for i = 1 … d, and f₀ = −Σ fᵢ.
    columns = deformation_gradient(corner.position, cell.gradients)
    elastic = _neo_hookean(columns, cell.bulk) if len(columns) == 3 else columns - _rotation(columns)
    stress = (elastic + _viscous(columns, cell.memory) * cell.viscous) * cell.modulus
    nodal = [dot(stress, row) for row in cell.gradients]
    return {"corner": {"force": vec(total(nodal), *(-force for force in nodal))}}
