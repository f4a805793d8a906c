"""Solves the tendons of articulations directly, by a Schur complement. A mimic joint or an equality is a locked tendon.

The passes towards the roots have summed their Delassus matrix G, and their changes of speed g without a pull.
Each tendon's piece λ = a − m Δ, with Δ = g + G λ, gives (1 + m G) λ = a − m g. A locked one has a very large m.
"""

from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import TENDON_SLACK
from jaxsleep._forces.segments import SEGMENT, SIDES, measure_segment
from jaxsleep._joints.active_set import AxisMode
from jaxsleep._joints.articulation.aba import Solve, piece_of
from jaxsleep._joints.articulation.load import zeros
from jaxsleep._joints.compliant_axes import unpacked_law
from jaxsleep._runtime.kernel import Groups, Kernel, kernel
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.lists import arange
from jaxsleep._runtime.math import Scalar, Vec, dot, reciprocal, select, vec
from jaxsleep._solver.spatial import moved_wrench

PULL = 7  # numbers that a link holds for each tendon: a wrench, and a part of the length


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


@kernel(reads={"segment": SEGMENT, "sides": SIDES, "lane": "present place measures"}, adds={"solver": "pulls"})
def measure_path(tendons: int, segment: Any, sides: Any, lane: Any) -> Groups:
    """Gives the links at a segment of a spatial tendon its pulls, and the one that `measures` it its length too."""
    stretch = measure_segment(segment, sides, lane.present)
    rows = (vec(*pull, select(x, stretch.length, 0.0)) for pull, x in zip(stretch.pulls, lane.measures, strict=True))
    spread = Vec(Vec(x for i in range(tendons) for x in select(lane.place == i, row, 0.0)) for row in rows)
    return {"solver": {"pulls": spread}}


@kernel(
    reads={"solver": "pulls", "node": "lever twist", "lane": "has_link"},
    adds={"dof": "pulls", "system": "length lengthening"},
)
def take_pulls(solver: Any, node: Any, lane: Any) -> Groups:
    """Hands a link's pulls to the last DOF that moves it."""
    own = select(lane.has_link, solver.pulls, 0.0)
    rows = [own[i : i + PULL] for i in range(0, len(own), PULL)]
    return {
        "dof": {"pulls": Vec(moved_wrench(row[:6], node.lever) for row in rows)},
        "system": {"length": Vec(row[6] for row in rows), "lengthening": Vec(dot(row[:6], node.twist) for row in rows)},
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


def _row(solve: str, tables: dict[str, Any], slack: Scalar) -> tuple[Scalar, Scalar]:
    piece, stiff = piece_of(solve, SimpleNamespace(**tables)), reciprocal(slack)
    return select(piece.locked, (stiff * piece.target, stiff), (piece.impulse, piece.mass))


def _solve_tendons(solve: str, impact: bool, dof: Any, system: Any, lane: Any) -> Groups:
    tables = {name: Vec(getattr(dof, name).swapaxes(0, 1)) for name in solve.split()}
    law, delassus = unpacked_law(tables["law"]), system.delassus
    eye = jnp.eye(len(dof.law), dtype=dof.law.dtype)[..., None]
    own = (delassus * eye).sum(1)
    slack = lax.stop_gradient(TENDON_SLACK * own if solve == Solve.LOADING else system.slack)
    impulse, mass = fused(_row, tables, slack, options=(solve,))
    pull = _solved(eye + mass[:, None] * delassus, impulse - mass * system.unloaded)
    change = system.unloaded + (delassus * pull[None]).sum(1)
    new, sums = {"speed": change - law.stop}, {"pull": pull, "unloaded": jnp.zeros_like(pull)}
    if solve == Solve.DAMPING:
        return {"dof": new, "system": sums}
    new["impulse"] = pull
    if solve == Solve.LOADING:
        return {"dof": new | {"before": new["speed"]}, "system": sums | {"slack": slack}}
    found = lax.stop_gradient((law, AxisMode.unpack(tables["mode"]), reciprocal(own + slack), change, pull))
    new["mode"] = jnp.stack(list(fused(type(law).checked, *found, lane.releases[None]).pack()), 1)
    if impact:
        new["speed"] = jnp.where(system.waits[None] > 0, dof.speed, new["speed"])
        new["mode"] = jnp.where(system.waits[None, None] > 0, dof.mode, new["mode"])
    return {"dof": new, "system": sums | {"unsettled": (new["mode"] != dof.mode).any((0, 1)).astype(pull.dtype)}}


def solve_tendons(solve: str, impact: bool) -> Kernel:
    """Makes the pass that finds the tendons' pulls. While loading, it also notes the slack of their locks."""
    read, written, of_system, for_system = {
        Solve.LOADING: ("", "impulse before", "", "slack"),
        Solve.IN_MODES: ("speed", "impulse mode", "slack waits", "unsettled"),
        Solve.DAMPING: ("", "", "slack", ""),
    }[solve]
    return kernel(
        reads={"dof": f"{solve} {read}", "system": f"delassus unloaded {of_system}", "lane": "releases"},
        writes={"dof": f"speed {written}", "system": f"unloaded pull {for_system}"},
        whole=True,
    )(_solve_tendons).given(solve, impact)
