"""Derives lumped masses and stability bounds from the FEM mesh of one soft body.

`xp` is NumPy or `jax.numpy`.
"""

from typing import Any

import numpy as np

from jaxsleep._base.constants import CHEBYSHEV_REACH, SLOW_BENDING, SOLID_MARGIN, VISCOUS_FRACTION


def _scatter_add(xp: Any, size: int, index: Any, values: Any) -> Any:
    """Scatter-adds values into an array of `size` zeros."""
    values = xp.broadcast_to(values, index.shape).ravel()
    return (
        np.bincount(index.ravel(), values, size)
        if xp is np
        else xp.zeros(size, values.dtype).at[index.ravel()].add(values)
    )


def lump_masses(xp: Any, fem_mesh: dict[str, Any]) -> tuple[Any, Any]:
    """Returns each member's share of the lumped mass, and `SoftMaterials.rates` by Gershgorin's theorem."""
    cells, measure, weights, size = (
        fem_mesh["cells"],
        fem_mesh["measure"],
        fem_mesh["hinge_weights"],
        len(fem_mesh["members"]),
    )
    share = _scatter_add(xp, size, cells, measure[None] / (len(cells) * measure.sum()))
    gradients = xp.concatenate([-fem_mesh["gradients"].sum(0, keepdims=True), fem_mesh["gradients"]])
    products = abs((gradients[:, None] * gradients[None]).sum(2))
    if len(cells) == 4:  # a change of volume couples all directions
        lengths = xp.sqrt((gradients**2).sum(1) + 1e-30)
        products = lengths[:, None] * lengths[None]
    # ω² ≤ maxᵢ Σⱼ |Kᵢⱼ| / mᵢ, for the stiffness matrices K of stretching and of bending.
    stretching = _scatter_add(xp, size, cells, products.sum(1) * measure[None])
    bending = _scatter_add(xp, size, fem_mesh["hinges"], abs(weights) * abs(weights).sum(0, keepdims=True))
    return share, xp.stack([(x / xp.where(share > 0, share, 1)).max() for x in (stretching, bending)])


def moduli(dimension: int, materials: dict[str, Any]) -> tuple[Any, Any]:
    """Returns the modulus per unit measure and the bulk ratio (λ + μ) / 2μ, as `cell_forces` takes them."""
    if dimension < 3:
        return materials["stiffness"], 0 * materials["poisson"]
    return materials["stiffness"] / (1 + materials["poisson"]), 0.5 / (1 - 2 * materials["poisson"])


def rounds_needed(xp: Any, dimension: int, materials: dict[str, Any], substep: Any) -> tuple[Any, Any]:
    """Returns the Chebyshev rounds that a substep needs, as floats, and whether bending is so stiff as to join them."""
    # n = ⌈ω h / √CHEBYSHEV_REACH⌉, for the bound ω on the highest frequency and the substep h.
    (modulus, bulk), scale = moduli(dimension, materials), substep**2 / materials["mass"]
    max_modulus = modulus * (SOLID_MARGIN * (bulk + 0.5) + VISCOUS_FRACTION if dimension == 3 else 1 + VISCOUS_FRACTION)
    stretching, bending = (
        x * materials["rates"][..., i] * scale for i, x in enumerate((max_modulus, materials["bending"]))
    )
    stiff = bending > SLOW_BENDING
    return xp.maximum(xp.ceil(xp.sqrt((stretching + xp.where(stiff, bending, 0)) / CHEBYSHEV_REACH)), 1), stiff
