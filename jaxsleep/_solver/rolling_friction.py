"""The kernels for rolling and torsional friction. They run only while some collider has either.

Each is a torque against the relative spin, of at most its coefficient times the normal force.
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
from jaxsleep._solver.contact_solver import Impulses, Pressing, Sliding
from jaxsleep._state.mixing import RESISTANCES
from jaxsleep._state.records import Material
from jaxsleep._state.state import State


def resists_rolling(worlds: State, listed: Rows) -> Array:
    """Whether one of the listed pairs may have rolling or torsional friction."""

    def look(rows: Array, found: Array) -> Array:
        return (
            found
            | (used(rows) & nonzero(Material.unpack(unstacked(take(worlds.pairs.material, rows))).resistance)).any()
        )

    found = any_of((x > 0).any() for x in worlds.colliders.pick(*RESISTANCES).values())
    return listed.fold(look, found) if worlds.static.hooks.modify_contact else found


def within(torque: Vec, limits: Vec) -> Vec:
    """For a torque about the normal and the two tangents, and limits for rolling and for twisting."""
    return vec(clip(torque[0], -limits[1], limits[1]), *torque[1:] * minimum(ratio(limits[0], norm(torque[1:])), 1.0))


def coefficients(parts: Any) -> Vec:
    """Of two colliders. They mix by maximum, so that a ball with either slows down on any floor."""
    return vec(maximum(*parts.rolling_friction), maximum(*parts.torsional_friction))


def _respond(link: ContactJacobian, torque: Vec) -> dict[str, Vec]:
    zero: Scalar = 0 * torque[0]
    return link.respond("impulse", vec(zero, *torque[1:]), vec(zero, zero, torque[0]))


@kernel(
    reads={
        "rows": "link impulses",
        "pair": "material flipped torque",
        "parts": "rolling_friction torsional_friction",
        "world": "dt",
    },
    writes={"rows": "resistance torque"},
    adds={"solver": "free impulse"},
)
def load_rolling(form: type[ContactJacobian], substeps: int, rows: Any, pair: Any, parts: Any, world: Any) -> Groups:
    link = form.unpack(rows.link)
    resistance = Material.unpack(pair.material).resistance if hasattr(pair, "material") else coefficients(parts)
    torque = link.axes @ select(pair.flipped, -pair.torque, pair.torque) * (world.dt / substeps)
    torque = within(torque, resistance * total(Impulses.unpack(rows.impulses).normal))
    warm_start = _respond(link, torque)
    return {
        "rows": {"resistance": resistance, "torque": torque},
        "solver": {"free": -warm_start.pop("twist")} | warm_start,
    }


@kernel(
    reads={"rows": "link pressing sliding impulses resistance torque", "solver": "twist"},
    writes={"rows": "torque"},
    adds={"solver": "twist impulse"},
)
def resist(form: type[ContactJacobian], rows: Any, solver: Any) -> Groups:
    link, pressing, sliding = form.unpack(rows.link), Pressing.unpack(rows.pressing), Sliding.unpack(rows.sliding)
    (approach, slip), (_, yy, zz, _, _, yz) = link.relative(solver.twist), pressing.compliance
    # One mass for both tangents makes the torque oppose the rolling exactly.
    rolling = (approach + pressing.drift)[1:] * reciprocal(maximum(yy, zz) + abs(yz))
    wanted = rows.torque - vec(ratio(slip[2] + sliding.drift[2], sliding.compliance[2]), *rolling)
    torque = within(wanted, rows.resistance * total(Impulses.unpack(rows.impulses).normal))
    return {"rows": {"torque": torque}, "solver": _respond(link, torque - rows.torque)}


@kernel(reads={"rows": "link torque", "pair": "flipped", "world": "dt"}, writes={"pair": "torque"})
def store_rolling(form: type[ContactJacobian], substeps: int, rows: Any, pair: Any, world: Any) -> Groups:
    torque = form.unpack(rows.link).axes.T @ rows.torque * (substeps * reciprocal(world.dt))
    return {"pair": {"torque": select(pair.flipped, -torque, torque)}}
