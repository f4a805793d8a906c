"""The passes of the articulated-body algorithm, in the form that finds changes of speed from impulses.

For a DOF with the unit twist S, let I and p be the articulated-body inertia of its subtree and the impulse on that, and
let δ be the change of its parent's twist. With the axis's piece τ = a − m Δ (see `active_set`):

    U = I S        D = Sᵀ U + m        Δ = (a + Sᵀ p − Uᵀ δ) / D = e − Uᵀ δ / D

The parent then sees the inertia I − U Uᵀ / D and the impulse p − U e. A locked axis has 1 / D = 0, and its Δ as e.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsleep._joints.active_set import AxisMode, Piece
from jaxsleep._joints.articulation.load import zeros
from jaxsleep._joints.articulation.records import Factor
from jaxsleep._joints.compliant_axes import CompliantLaw, substep_law, unpacked_law
from jaxsleep._runtime.kernel import Groups, Kernel, kernel
from jaxsleep._runtime.math import Vec, dot, maximum, nonzero, reciprocal, select, total, vec
from jaxsleep._solver.spatial import RigidInertia, SpatialMatrix, moved_twist, moved_wrench
from jaxsleep._state.joints import Drive


class Solve:
    """Names the purposes of a solve, by the tables from which each takes its pieces."""

    LOADING = "law"  # no bound acts
    IN_MODES = "law mode"
    DAMPING = "law damped"  # the forces are those that have been found; see `prepare_damping`


def piece_of(solve: str, row: Any) -> Piece:
    if solve == Solve.DAMPING:
        return Piece(row.damped[0] > 0, *row.damped[1:])
    law = unpacked_law(row.law)
    return law.free_piece() if solve == Solve.LOADING else law.piece(AxisMode.unpack(row.mode))


@kernel(reads={"system": "unsettled delassus"}, writes={"system": "unsettled delassus"})
def begin_factorising(system: Any) -> Groups:
    return {"system": jax.tree.map(jnp.zeros_like, vars(system))}


def _factorise(solve: str, dof: Any) -> Groups:
    piece, (slide, turn) = piece_of(solve, dof), (dof.motion[:3], dof.motion[3:])
    inertia = SpatialMatrix.unpack(dof.child_inertia).plus_rigid(RigidInertia.unpack(dof.rigid))
    momentum = inertia.times(dof.motion)
    # Rounding must not make a pivot negative, where a heavy load has been taken out of a light link's inertia.
    size = dot(slide, slide) * total(inertia.linear[:3]) + dot(turn, turn) * total(inertia.angular[:3])
    own = maximum(dot(dof.motion, momentum), 2 * jnp.finfo(size.dtype).eps * size)
    inverse = select(piece.locked, 0 * own, reciprocal(own + piece.mass))
    new: Groups = {
        "dof": {"factor": Factor(momentum, inverse, own).pack(), "child_inertia": zeros(own, SpatialMatrix.size())},
        "parent": {"child_inertia": inertia.plus_outer(momentum, momentum * -inverse).moved_inertia(dof.shift).pack()},
    }
    if solve == Solve.LOADING:
        new["parent"]["held"] = dof.held
    if hasattr(dof, "rates"):
        # A unit pull of each tendon goes like an impulse. With its lever y on each DOF, J M⁻¹ Jᵀ = Σ y yᵀ / D.
        felt = dof.child_pulls + dof.pulls if hasattr(dof, "pulls") else dof.child_pulls
        levers = dof.rates + felt @ dof.motion
        answers = levers * inverse
        pulls = (moved_wrench(p - momentum * x, dof.shift) for p, x in zip(felt, answers, strict=True))
        new["dof"] |= {"levers": levers, "child_pulls": Vec([zeros(own, 6)] * len(levers))}
        new["parent"]["child_pulls"] = Vec(pulls)
        new["system"] = {"delassus": Vec(answers * y for y in levers)}
    return new


def factorise(solve: str) -> Kernel:
    """Makes the pass that takes inertias to the roots, which is repeated only if a mode has changed.

    While loading, it also counts the held links of each subtree.
    """
    held = " held" * (solve == Solve.LOADING)
    reads = {"dof": f"{solve} motion shift rigid child_inertia rates pulls child_pulls{held}"}
    writes = {"dof": "factor child_inertia levers child_pulls"}
    adds = {"parent": "child_inertia child_pulls" + held, "system": "delassus"}
    return kernel(reads=reads, writes=writes, adds=adds)(_factorise).given(solve)


def _eliminate(solve: str, dof: Any) -> Groups:
    piece, factor, load = piece_of(solve, dof), Factor.unpack(dof.factor), dof.load + dof.child_load
    along = dot(dof.motion, load)
    change = select(piece.locked, piece.target, (piece.impulse + along) * factor.inverse)
    new: Groups = {
        "dof": {"free": vec(change, along), "child_load": zeros(along, 6)},
        "parent": {"child_load": moved_wrench(load - factor.momentum * change, dof.shift)},
    }
    return new | ({"system": {"unloaded": dof.levers * change}} if hasattr(dof, "levers") else {})


def eliminate(solve: str) -> Kernel:
    """Makes the pass that takes the impulses to the roots."""
    return kernel(
        reads={"dof": f"{solve} factor motion shift load child_load levers"},
        writes={"dof": "free child_load"},
        adds={"parent": "child_load", "system": "unloaded"},
    )(_eliminate).given(solve)


def _propagated(dof: Any, parent: Any, system: Any) -> dict[str, Any]:
    """Finds a DOF's change of speed, and the impulse τ = Sᵀ U Δ + Uᵀ δ − Sᵀ p that its axis applies."""
    factor, jump, (free, along) = Factor.unpack(dof.factor), moved_twist(parent.jump, dof.shift), dof.free
    felt = dot(factor.momentum, jump)
    felt = felt - dot(dof.levers, system.pull) if hasattr(dof, "levers") else felt
    change = free - felt * factor.inverse
    return {
        "jump": jump + dof.motion * change,
        "speed": change - unpacked_law(dof.law).stop,
        "impulse": factor.inertia * change + felt - along,
    }


_PROPAGATED = "factor free law motion shift levers"


@kernel(
    reads={"dof": _PROPAGATED + " held", "parent": "jump response", "system": "pull"},
    writes={"dof": "jump speed before impulse response", "system": "unsettled"},
)
def propagate_response(dof: Any, parent: Any, system: Any = None) -> Groups:
    """Solves for the kicks, and finds the inverse inertia Ω that an impulse meets at each pivot.

    With P = 1 − S Uᵀ / D, it is Ω = P Ω_parent Pᵀ + n S Sᵀ / D. The true one has n = 1. Here n counts the held links
    that this DOF moves, whose constraints are swept without seeing each other. By the Cauchy–Schwarz inequality they
    then cannot overshoot, and a limb's own DOFs are not shared at all.
    """
    new, factor = _propagated(dof, parent, system), Factor.unpack(dof.factor)
    response, gain = SpatialMatrix.unpack(parent.response).moved_response(dof.shift), factor.momentum * factor.inverse
    answer = response.times(gain)
    half = dof.motion * (0.5 * (dot(gain, answer) + maximum(dof.held, 1.0) * factor.inverse)) - answer
    response = response.plus_outer(dof.motion, half).plus_outer(half, dof.motion)
    return {
        "dof": new | {"before": new["speed"], "response": response.pack()},
        "system": {"unsettled": lax.full_like(dof.held, 1)},
    }


def _propagate(impact: bool, dof: Any, parent: Any, lane: Any, system: Any = None) -> Groups:
    new, law = _propagated(dof, parent, system), unpacked_law(dof.law)
    found = law, AxisMode.unpack(dof.mode), Factor.unpack(dof.factor).inertia, new["speed"] + law.stop, new["impulse"]
    new["mode"] = type(law).next_mode(*lax.stop_gradient(found), lane.releases).pack()
    if impact:
        new |= {name: select(system.waits > 0, getattr(dof, name), new[name]) for name in ("jump", "speed", "mode")}
    return {"dof": new, "system": {"unsettled": nonzero(new["mode"] - dof.mode).astype(law.stop.dtype)}}


def propagate(impact: bool) -> Kernel:
    """Makes the pass away from the roots, which checks each mode. An articulation `waits` in the impacts of others."""
    reads = {"dof": _PROPAGATED + " mode" + " jump speed" * impact, "parent": "jump", "lane": "releases"}
    return kernel(
        reads=reads | {"system": "pull" + " waits" * impact},
        writes={"dof": "jump speed impulse mode"},
        adds={"system": "unsettled"},
    )(_propagate).given(impact)


@kernel(reads={"dof": "drive compliance law mode speed impulse", "lane": "substep"}, writes={"dof": "damped undamped"})
def prepare_damping(dof: Any, lane: Any) -> Groups:
    """Prepares the solve in which MuJoCo's integrators make damping implicit, after the constraints."""
    law, drive, mode = CompliantLaw.unpack(dof.law), Drive.unpack(dof.drive), AxisMode.unpack(dof.mode)
    locked, *piece = law.damped(dof.compliance, drive, mode, dof.speed + law.stop, dof.impulse, lane.substep)
    return {"dof": {"damped": vec(locked.astype(dof.speed.dtype), *piece), "undamped": dof.speed}}


@kernel(reads={"dof": _PROPAGATED, "parent": "jump", "system": "pull"}, writes={"dof": "jump speed"})
def propagate_damping(dof: Any, parent: Any, system: Any = None) -> Groups:
    return {"dof": {name: x for name, x in _propagated(dof, parent, system).items() if name != "impulse"}}


@kernel(
    reads={"dof": "drive compliance position travel speed force mode", "lane": "substep begins"},
    writes={"dof": "law load mode"},
    adds={"system": "unsettled"},
)
def prepare_substep(substeps: int, dof: Any, lane: Any) -> Groups:
    own, position = getattr(dof, "compliance", None), dof.position + dof.travel * lane.substep
    law = substep_law(own, Drive.unpack(dof.drive), position, dof.speed, lane.substep, lane.substep * substeps)
    mode = law.plausible(AxisMode.unpack(dof.mode)).pack()
    stale = lane.begins | nonzero(mode - dof.mode) | (own is not None)  # compliant masses change with the position
    return {
        "dof": {"law": law.pack(), "load": dof.force * lane.substep, "mode": mode},
        "system": {"unsettled": stale.astype(dof.speed.dtype)},
    }


@kernel(reads={"dof": "drive position travel speed law", "lane": "substep"}, writes={"dof": "law travel"})
def prepare_relaxation(dof: Any, lane: Any) -> Groups:
    """Moves an axis through the substep. Its `travel` is divided by the length of that."""
    travel = dof.travel + dof.speed
    law = unpacked_law(dof.law).relaxed(Drive.unpack(dof.drive), dof.position + travel * lane.substep, lane.substep)
    return {"dof": {"law": law.pack(), "travel": travel}}
