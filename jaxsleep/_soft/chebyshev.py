"""Computes the mean force on each particle over a substep, by Chebyshev-stabilised integration.

An explicit step is stable only while the substep is shorter than the fastest vibration. So the net force is filtered by
a damped Chebyshev polynomial in the stiffness matrix, at one evaluation of the cells for each degree. That acts like
extra mass on the fastest vibrations alone. Momentum, slow motions and every state of rest stay exact, and n rounds are
stable at n² times the stiffness.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import CHEBYSHEV_DAMPING, CHEBYSHEV_ROUNDS, CHEBYSHEV_SHORTENING
from jaxsleep._runtime import lanes
from jaxsleep._runtime.access import add, take
from jaxsleep._runtime.lists import arange, when
from jaxsleep._runtime.math import total
from jaxsleep._runtime.repeat import repeat
from jaxsleep._soft.fem import cell_forces
from jaxsleep._soft.masses import moduli, rounds_needed

Arrays = dict[str, Any]


def join_lanes(table: Array) -> Array:
    """Joins a (lane, ..., cell) table of several soft bodies into the (..., lane × cell) table of one."""
    return jnp.moveaxis(table, 0, -2).reshape(*table.shape[1:-1], len(table) * table.shape[-1])


def corners_of(table: Array, members: int) -> Array:
    """Joins tables of corners like `join_lanes`, and offsets each lane's corners to its own members."""
    return join_lanes(table + (arange(len(table)) * members)[:, None, None])


def _bending(hinges: Array, weights: Array, stiffness: Array, position: Array) -> Array:
    """Returns the forces fᵢ = −k wᵢ Σⱼ wⱼ xⱼ of the quadratic bending energy k |Σ w x|² / 2, for which Σ w = 0."""
    first, *others = take(position, hinges)
    bend = total((x - first) * w[:, None] for x, w in zip(others, weights[1:], strict=True)) * stiffness[:, None]
    return add(jnp.zeros_like(position), hinges, -weights[..., None] * bend[None])


def _round(j: Array, carry: tuple[Array, Array], moving: Arrays, fixed: Arrays) -> Any:
    """Takes one step of the three-term Chebyshev recurrence. A soft body that needs fewer rounds keeps its result."""
    # The net force at the trial position is r(u) = f + f_elastic(x + A u), with A = h² / (m CHEBYSHEV_SHORTENING).
    now, before = carry
    shift = now * moving["compliance"][:, None]
    groups = {"corner": {"position": take(moving["position"] + shift, fixed["cells"])}, "cell": moving["cell"]}
    elastic = lanes.apply(cell_forces, {"corner": 1}, groups)["corner"]["force"]
    force = add(moving["force"], fixed["cells"], elastic)
    if "hinges" in fixed:
        hinges = fixed["hinges"], moving["hinge_weights"], moving["stiff_bending"]
        force = when(fixed["any_stiff"], lambda force: force + _bending(*hinges, shift), force)

    # For n rounds, let θ = CHEBYSHEV_DAMPING / n, c(j) = cosh jθ and gain = sinh θ / (n tanh nθ).
    # From u(0) = u(−1) = 0,
    #   u(j + 1) = (2 c(j) (gain r(u(j)) + cosh θ u(j)) − c(j − 1) u(j − 1)) / c(j + 1), with 1 for the 2 at j = 0.
    # For a linear force with the stiffness matrix K, and Z = K A, that gives
    #   u(n) = Z⁻¹ (1 − Tₙ(cosh θ − gain Z) / Tₙ(cosh θ)) r(0), which tends to r(0) for slow modes.
    rounds, twice = fixed["rounds"], jnp.where(j == 0, 1, 2).astype(now.dtype)
    angle, degree = CHEBYSHEV_DAMPING / rounds, j.astype(now.dtype)
    last, this, following = (jnp.cosh((degree + i) * angle) for i in (-1, 0, 1))
    gain = jnp.sinh(angle) / (rounds * math.tanh(CHEBYSHEV_DAMPING))
    factors = twice * this / following * gain, twice * this / following * jnp.cosh(angle), -last / following
    idled = (jnp.where(degree < rounds, x, idle) for x, idle in zip(factors, (0, 1, 0), strict=True))
    terms = zip(idled, (force, now, before), strict=True)
    return total(factor[:, None, None] * x.reshape(len(rounds), -1, 3) for factor, x in terms).reshape(-1, 3), now


def mean_forces(
    reverse: bool,
    fem_mesh: Arrays,
    materials: Arrays,
    substep: Array,
    position: Array,
    force: Array,
    inverse_mass: Array,
) -> Array:
    """Returns the filtered net force on each member of a chunk of soft bodies.

    The last three arguments have a row for each member. `force` is the sum of all forces but the elastic ones.
    """
    (_, corners, cells), members = fem_mesh["cells"].shape, len(position) // len(substep)
    materials = materials | {"mass": jnp.where(materials["mass"] > 0, materials["mass"], 1)}  # in an idle lane
    rounds, stiff = rounds_needed(jnp, corners - 1, *lax.stop_gradient((materials, substep)))
    # `finish_soft` reports a soft body that is too stiff. Here it is softened until it is stable.
    softening, rounds = jnp.minimum(CHEBYSHEV_ROUNDS / rounds, 1) ** 2, jnp.fmin(rounds, CHEBYSHEV_ROUNDS)
    modulus, bulk = moduli(corners - 1, materials)
    cell = {name: jnp.moveaxis(join_lanes(fem_mesh[name]), -1, 0) for name in ("gradients", "memory")}
    cell["modulus"] = join_lanes(fem_mesh["measure"] * (modulus * softening)[:, None])
    cell["bulk"] = jnp.repeat(bulk, cells)
    cell["viscous"] = jnp.repeat((materials["internal_damping"] > 0).astype(force.dtype), cells)
    moving = {
        "position": position,
        "cell": cell,
        "compliance": inverse_mass * jnp.repeat(substep**2 / CHEBYSHEV_SHORTENING, members),
    }
    fixed = {"cells": corners_of(fem_mesh["cells"], members), "rounds": rounds}
    if count := fem_mesh["hinges"].shape[-1]:
        bending, weights = materials["bending"] * softening, join_lanes(fem_mesh["hinge_weights"])
        fixed |= {"hinges": corners_of(fem_mesh["hinges"], members), "any_stiff": stiff.any()}
        moving |= {"hinge_weights": weights, "stiff_bending": jnp.repeat(jnp.where(stiff, bending, 0), count)}
        force = force + _bending(fixed["hinges"], weights, jnp.repeat(bending, count), position)
    start, max_rounds = (jnp.zeros_like(force),) * 2, rounds.max().astype("int32")
    return repeat(reverse, _round, CHEBYSHEV_ROUNDS, max_rounds, start, moving | {"force": force}, fixed)[0]
