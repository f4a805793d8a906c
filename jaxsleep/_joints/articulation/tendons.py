"""Solves the tendons of articulations directly, by a Schur complement. A mimic joint or an equality is a locked tendon.

The passes towards the roots have summed their Delassus matrix G, and their changes of speed g without a pull.
Each tendon's piece λ = a − m Δ, with Δ = g + G λ, gives (1 + m G) λ = a − m g. A locked one has a very large m.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import TENDON_SLACK
from jaxsleep._joints.active_set import AxisLaw, AxisMode
from jaxsleep._joints.articulation.load import zeros
from jaxsleep._runtime.kernel import Groups, Kernel, kernel
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.lists import arange
from jaxsleep._runtime.math import Scalar, Vec, reciprocal, select


@kernel(
    reads={"dof": "position initial", "lane": "coupling curve"},
    writes={"dof": "rates child_pulls"},
    adds={"system": "length lengthening"},
)
def measure_tendons(dof: Any, lane: Any) -> Groups:
    """Adds a DOF's part of each tendon's length, which is a weighted sum less a quartic in one DOF."""

    def part(weight: Scalar, curve: Vec) -> Vec:
        origin, a, b, c, d, e = curve
        x = dof.position - origin
        length = weight * dof.position - (a + x * (b + x * (c + x * (d + x * e))))
        return Vec([length, weight - (b + x * (2 * c + x * (3 * d + x * 4 * e)))])

    lengths, rates = Vec(map(part, lane.coupling, lane.curve)).T
    return {
        "dof": {"rates": rates, "child_pulls": Vec([zeros(dof.position, 6)] * len(rates))},
        "system": {"length": lengths, "lengthening": rates * dof.initial},
    }


@kernel(reads={"system": "length lengthening"}, writes={"dof": "position initial"}, whole=True)
def load_tendons(system: Any) -> Groups:
    return {"dof": {"position": system.length, "initial": system.lengthening}}


def _solved(matrix: Array, vector: Array) -> Array:
    """Solves (row, column, lane) systems by Gauss–Jordan elimination. Their pivots are at least 1, but for rounding."""
    rows = arange(len(vector))

    def eliminate(table: Array, j: Array) -> tuple[Array, None]:
        row, column = (lax.dynamic_index_in_dim(table, j, axis, allow_negative_indices=False) for axis in (0, 1))
        row = row / jnp.maximum(lax.dynamic_index_in_dim(row, j, 1, allow_negative_indices=False), 0.5)
        return jnp.where((rows == j)[:, None, None], row, table - column * row), None

    return lax.scan(eliminate, jnp.concatenate([matrix, vector[:, None]], 1), rows)[0][:, -1]


def _row(loading: bool, law: AxisLaw, mode: AxisMode, slack: Scalar) -> tuple[Scalar, Scalar]:
    piece, stiff = law.free_piece() if loading else law.piece(mode), reciprocal(slack)
    return select(piece.locked, (stiff * piece.target, stiff), (piece.impulse, piece.mass))


def _solve_tendons(loading: bool, impact: bool, dof: Any, system: Any, lane: Any) -> Groups:
    law, mode = AxisLaw.unpack(dof.law.swapaxes(0, 1)), AxisMode.unpack(Vec(dof.mode.swapaxes(0, 1)))
    delassus, eye = system.delassus, jnp.eye(len(dof.law), dtype=dof.law.dtype)[..., None]
    own = (delassus * eye).sum(1)
    slack = lax.stop_gradient(TENDON_SLACK * own if loading else system.slack)
    impulse, mass = fused(_row, law, mode, slack, options=(loading,))
    pull = _solved(eye + mass[:, None] * delassus, impulse - mass * system.unloaded)
    change = system.unloaded + (delassus * pull[None]).sum(1)
    new, sums = {"speed": change - law.stop, "impulse": pull}, {"pull": pull, "unloaded": jnp.zeros_like(pull)}
    if loading:
        return {"dof": new | {"before": new["speed"]}, "system": sums | {"slack": slack}}
    found = lax.stop_gradient((law, mode, reciprocal(own + slack), change, pull))
    new["mode"] = jnp.stack(list(fused(AxisLaw.checked, *found, lane.releases[None]).pack()), 1)
    if impact:
        new["speed"] = jnp.where(system.waits[None] > 0, dof.speed, new["speed"])
        new["mode"] = jnp.where(system.waits[None, None] > 0, dof.mode, new["mode"])
    return {"dof": new, "system": sums | {"unsettled": (new["mode"] != dof.mode).any((0, 1)).astype(pull.dtype)}}


def solve_tendons(loading: bool, impact: bool) -> Kernel:
    """Makes the pass that finds the tendons' pulls. While `loading`, it also notes the slack of their locks."""
    if loading:
        reads = {"dof": "law mode", "system": "delassus unloaded", "lane": "releases"}
        writes = {"dof": "speed impulse before", "system": "unloaded pull slack"}
    else:
        reads = {"dof": "law mode speed", "system": "delassus unloaded slack waits", "lane": "releases"}
        writes = {"dof": "speed impulse mode", "system": "unloaded pull unsettled"}
    return kernel(reads=reads, writes=writes, whole=True)(_solve_tendons).given(loading, impact)
