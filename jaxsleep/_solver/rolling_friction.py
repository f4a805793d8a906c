"""Defines the kernels for rolling and torsional friction. They run only while some collider has either.

Each is a torque against the relative spin, of at most its coefficient times the normal force. The coefficients μ_r and
μ_t are lengths. The table `torque` holds the angular impulse τ about the normal and the two tangents.
"""

from typing import Any

from jax import Array

from jaxsleep._runtime.access import take, used
from jaxsleep._runtime.kernel import Groups, kernel
from jaxsleep._runtime.lists import Rows
from jaxsleep._runtime.math import (
    Scalar,
    Vec,
    any_of,
    clip,
    maximum,
    minimum,
    nonzero,
    norm,
    ratio,
    reciprocal,
    select,
    total,
    unstacked,
    vec,
)
from jaxsleep._solver.contact_jacobian import ContactJacobian
from jaxsleep._solver.contact_solver import ContactImpulses, FrictionRows, NormalRows
from jaxsleep._state.mixing import RESISTANCES
from jaxsleep._state.records import Material
from jaxsleep._state.state import State


def resists_rolling(worlds: State, listed: Rows) -> Array:
    """Returns whether one of the listed pairs may have rolling or torsional friction."""

    def check(rows: Array, found: Array) -> Array:
        return (
            found
            | (used(rows) & nonzero(Material.unpack(unstacked(take(worlds.pairs.material, rows))).resistance)).any()
        )

    found = any_of((x > 0).any() for x in worlds.colliders.pick(*RESISTANCES).values())
    return listed.fold(check, found) if worlds.static.hooks.modify_contact or worlds.geoms else found


def clamp_torque(torque: Vec, limits: Vec) -> Vec:
    """Clamps a torque about the normal and the two tangents to the limits for rolling and for torsion."""
    # |(τ₁, τ₂)| ≤ limits[0],  |τ₀| ≤ limits[1]
    return vec(clip(torque[0], -limits[1], limits[1]), *torque[1:] * minimum(ratio(limits[0], norm(torque[1:])), 1.0))


def mixed_resistances(parts: Any) -> Vec:
    """Mixes μ_r and μ_t of two colliders by their maximum, so that a ball with either slows down on any floor."""
    return vec(maximum(*parts.rolling_friction), maximum(*parts.torsional_friction))


def _apply_torque(jacobian: ContactJacobian, torque: Vec) -> dict[str, Vec]:
    zero: Scalar = 0 * torque[0]
    return jacobian.apply_impulse("impulse", vec(zero, *torque[1:]), vec(zero, zero, torque[0]))


@kernel(
    reads={
        "rows": "jacobian impulses",
        "pair": "material flipped torque",
        "parts": "rolling_friction torsional_friction",
        "world": "dt",
    },
    writes={"rows": "resistance torque"},
    adds={"solver": "free impulse"},
)
def load_rolling(
    jacobian_type: type[ContactJacobian], substeps: int, rows: Any, pair: Any, parts: Any, world: Any
) -> Groups:
    """Loads a pair's coefficients, and warm starts from the torque of the last substep."""
    # τ = h torque, within (μ_r, μ_t) Σ λ_i,  free ← free − M⁻¹ Jᵀ τ
    jacobian = jacobian_type.unpack(rows.jacobian)
    resistance = Material.unpack(pair.material).resistance if hasattr(pair, "material") else mixed_resistances(parts)
    torque = jacobian.axes @ select(pair.flipped, -pair.torque, pair.torque) * (world.dt / substeps)
    torque = clamp_torque(torque, resistance * total(ContactImpulses.unpack(rows.impulses).normal))
    warm_start = _apply_torque(jacobian, torque)
    return {
        "rows": {"resistance": resistance, "torque": torque},
        "solver": {"free": -warm_start.pop("twist")} | warm_start,
    }


@kernel(
    reads={"rows": "jacobian normal_rows friction_rows impulses resistance torque", "solver": "twist"},
    writes={"rows": "torque"},
    adds={"solver": "twist impulse"},
)
def solve_rolling(jacobian_type: type[ContactJacobian], rows: Any, solver: Any) -> Groups:
    """Runs one sweep of rolling and torsional friction."""
    # With the relative spin ω about the axes, and m = 1 / (max(K_nn[1, 1], K_nn[2, 2]) + |K_nn[1, 2]|):
    #   τ ← τ − (ω₀ / K_ff[2, 2], m ω₁, m ω₂), within (μ_r, μ_t) Σ λ_i,  V ← V + M⁻¹ Jᵀ Δτ
    jacobian = jacobian_type.unpack(rows.jacobian)
    normal_rows, friction_rows = NormalRows.unpack(rows.normal_rows), FrictionRows.unpack(rows.friction_rows)
    (normal_twist, slip), (_, yy, zz, _, _, yz) = jacobian.relative_twist(solver.twist), normal_rows.delassus
    # One mass for both tangents makes the torque oppose the rolling exactly.
    rolling = (normal_twist + normal_rows.kinematic)[1:] * reciprocal(maximum(yy, zz) + abs(yz))
    trial = rows.torque - vec(ratio(slip[2] + friction_rows.kinematic[2], friction_rows.delassus[2]), *rolling)
    torque = clamp_torque(trial, rows.resistance * total(ContactImpulses.unpack(rows.impulses).normal))
    return {"rows": {"torque": torque}, "solver": _apply_torque(jacobian, torque - rows.torque)}


@kernel(reads={"rows": "jacobian torque", "pair": "flipped", "world": "dt"}, writes={"pair": "torque"})
def store_rolling(jacobian_type: type[ContactJacobian], substeps: int, rows: Any, pair: Any, world: Any) -> Groups:
    """Stores the last substep's torque on the pair's second body, in the world frame."""
    # torque = τ / h
    torque = jacobian_type.unpack(rows.jacobian).axes.T @ rows.torque * (substeps * reciprocal(world.dt))
    return {"pair": {"torque": select(pair.flipped, -torque, torque)}}
