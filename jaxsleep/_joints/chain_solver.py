"""Solves chains of impulse joints directly, by block-tridiagonal Cholesky factorisation.

Each lane is a chain, and the second axis of each array is the place of a joint in it. A chain's Delassus matrix A = J
M⁻¹ Jᵀ couples each joint to its two neighbours only. So the solve takes linear time, and a light chain does not stretch
under a heavy load. Chains that meet at a body split its mass.

Below, h is the substep, V the bodies' twists, u the axes' speeds, λ their impulses, and C the diagonal compliance of
the rows. All six axes of a joint are rows, and C follows from their modes; see `active_set`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsleep._base.constants import CATCH_UP_TIME, JOINT_STRAIN, LOOP_SLACK, ROUNDING_SLACK
from jaxsleep._joints.active_set import AxisLaw, AxisMode
from jaxsleep._joints.compliant_axes import CompliantLaw, impact_law, law_type, substep_law, unpacked_law
from jaxsleep._joints.dense import diagonal, inverse_cholesky, or_identity, pose_of, product, times
from jaxsleep._joints.drives import drive_along, is_driven, limit_axes, stabilised, stabilising_armature
from jaxsleep._joints.joint_axes import JointSide, Relation, relation
from jaxsleep._runtime.kernel import Groups, Kernel, kernel
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.math import (
    Scalar,
    Vec,
    columns,
    cross,
    maximum,
    nonzero,
    norm,
    reciprocal,
    select,
    stacked,
    total,
    vec,
)
from jaxsleep._solver.impact_solver import Wave
from jaxsleep._solver.spatial import ENTRIES
from jaxsleep._state.compliance import AxisCompliance, Compliance
from jaxsleep._state.flags import Kind, Pending, has
from jaxsleep._state.joints import DERIVED, TURN, Chains, Drive, JointKind
from jaxsleep._state.records import Snapshot

_PLACES = np.array([[ENTRIES.index((min(i, j), max(i, j))) for j in range(6)] for i in range(6)], "int32")
_LIGHTEST = 1e-6  # of its effective mass; the least drive mass of an axis, which keeps its compliance finite


def scratch_shapes(chains: Chains, compliant: bool) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each scratch table, for one lane."""
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("jacobian", "answers"), (2, 6, 6))
    shapes |= dict.fromkeys(("own", "lower", "factor", "pivot"), (6, 6))
    shapes |= dict.fromkeys(("scale", "slack", "give", "curvature", "drift", "position", "initial", "speed"), (6,))
    shapes |= dict.fromkeys(("impulse", "impact_impulse", "total"), (6,))
    shapes |= {"drive": (6, Drive.size()), "law": (6, law_type(compliant).size()), "mode": (6, AxisMode.size())}
    shapes |= {"substep": (1,), "axes": (3, 3), "kept": (6, 2)}
    shapes |= {"compliance": (6, AxisCompliance.size())} if compliant else {}
    return {name: (chains.joints.shape[-1], *shape) for name, shape in shapes.items()} | {"unsettled": ()}


def _measure(
    kind: Scalar, a: JointSide, b: JointSide, angle: Scalar, drives: list[Drive], dt: Scalar, lead: Scalar
) -> tuple[Relation, list[Drive], Vec]:
    """Returns the present coordinates, with the axes of the moment at which the substeps' forces act on average.

    The turning axes of a ball joint near its limit are turned, so it also returns their drives and that rotation.
    """
    related, position = relation(kind, a.after(lead), b.after(lead), angle), relation(kind, a, b, angle).position
    turns, whole = drives[TURN:DERIVED], drives[DERIVED]
    near, axes = limit_axes(whole, position[TURN:DERIVED], related.turning @ (b.twist[3:] - a.twist[3:]), dt)
    near, uppers = near & (kind == JointKind.BALL), (whole.upper, turns[1].upper, turns[2].upper)
    along = [drive_along(axes[i], turns[i], turns, uppers[i]) for i in range(3)]
    axes = select(near, axes, Vec(Vec(0 * dt + float(i == j) for j in range(3)) for i in range(3)))
    related = related._replace(
        position=vec(*position[:TURN], *axes @ position[TURN:DERIVED]),
        turning=Vec(related.turning.T @ axis for axis in axes),
        curvature=vec(*related.curvature[:TURN], *axes @ related.curvature[TURN:]),
    )
    return related, drives[:TURN] + select(near, along, turns), axes


def _jacobian(related: Relation) -> Array:
    """Returns the constraint Jacobian J, with the shape (chain, place, side, axis, 6)."""

    def rows(lever: Vec) -> Array:
        slides = [vec(*axis, *cross(lever, axis)) for axis in related.sliding]
        return jnp.stack([stacked(row) for row in slides + [vec(*0 * axis, *axis) for axis in related.turning]], -2)

    return jnp.stack([-rows(related.levers[0]), rows(related.levers[1])], 2)


def _before(values: Array) -> Array:
    """Returns the value of the previous joint in each chain, and zero for the first."""
    return jnp.concatenate([jnp.zeros_like(values[:, :1]), values[:, :-1]], 1)


def _after(values: Array) -> Array:
    """Returns the value of the next joint in each chain, and zero for the last."""
    return jnp.concatenate([values[:, 1:], jnp.zeros_like(values[:, :1])], 1)


def _scan_chain(body: Any, *arrays: Array, reverse: bool = False) -> Array:
    """Scans along chains: `result[i] = body(result[i - 1], *(x[i] for x in arrays))`, shaped like the first array."""

    def visit(previous: Array, items: tuple[Array, ...]) -> tuple[Array, Array]:
        return (result := body(previous, *items)), result

    items = tuple(x.swapaxes(0, 1) for x in arrays)
    return lax.scan(visit, jnp.zeros_like(items[0][0]), items, reverse=reverse)[1].swapaxes(0, 1)


def _factorised(chain: Any, give: Array) -> tuple[Array, Array]:
    """Factorises A + C, and returns the pivots P and the factors F."""

    # Block-tridiagonal Cholesky: Lᵢ Lᵢᵀ = Dᵢ + Cᵢ − (Bᵢ Pᵢ₋₁ᵀ) (Bᵢ Pᵢ₋₁ᵀ)ᵀ, with Pᵢ = Lᵢ⁻¹ and Fᵢ = Pᵢ Bᵢ Pᵢ₋₁ᵀ.
    def factorise(last: Array, block: Array, low: Array, least: Array) -> Array:
        return inverse_cholesky(block - product(part := product(low, last.mT), part.mT), least)

    pivot = _scan_chain(factorise, chain.own + diagonal(give), chain.lower, give)
    return pivot, product(pivot, product(chain.lower, _before(pivot).mT))


def _substitute(pivot: Array, factor: Array, speeds: Array) -> Array:
    """Solves (A + C) x = `speeds` for the impulses x, by block forward and back substitution."""

    # yᵢ = Pᵢ bᵢ − Fᵢ yᵢ₋₁, then zᵢ = yᵢ − Fᵢ₊₁ᵀ zᵢ₊₁, and xᵢ = Pᵢᵀ zᵢ.
    def eliminate(previous: Array, own: Array, factor: Array) -> Array:
        return own - times(factor, previous)

    forward = _scan_chain(eliminate, times(pivot, speeds), factor)
    return times(pivot.mT, _scan_chain(eliminate, forward, _after(factor).mT, reverse=True))


def _turned(axes: Array, values: Array) -> Array:
    """Rotates the last three of six values."""
    return jnp.concatenate([values[..., :TURN], times(axes, values[..., TURN:])], -1)


def _speeds(jacobian: Array, twists: Array) -> Array:
    """Returns J V, summed over the two sides of each joint."""
    return jnp.sum(times(jacobian, twists), 2)


def _on_sides(matrices: Array, impulses: Array) -> Array:
    """Applies the transpose of each side's matrix to a joint's impulses, such as Jᵀ λ."""
    return jnp.sum(matrices * impulses[:, :, None, :, None], 3)


def _least_armature(kind: Array, related: Relation, moves: Array, force: Array, own: Array, dt: Array) -> Array:
    """Returns the least armature of each axis that keeps it stable under the joint's last reaction force."""
    levers = total(select(moves[..., i], norm(lever), 0.0) for i, lever in enumerate(related.levers))
    across = select(kind == JointKind.DISTANCE, 4 * reciprocal(related.position[0], 1e-4), 0.0)
    lengths = stacked(vec(0 * across, across, across, levers, levers, levers))
    return stabilising_armature(norm(columns(force))[..., None], lengths, dt[..., None], reciprocal(own))


def _catching_up(
    drive: Drive, locked: Scalar, position: Scalar, last: Scalar, speed: Scalar, placed: Scalar, dt: Scalar
) -> tuple[Scalar, Scalar, Vec]:
    """Lets a rigidly `locked` axis follow a kinematic body that was `placed` elsewhere, with critical damping.

    The bias would close that gap without any velocity, so friction could not take along what the other body holds. It
    returns the lag that the axis may have, its speed during this step, and the position and speed to store.
    """
    error, lag = position - drive.lower, last - drive.lower
    lag = select(placed, error, select(lag * error > 0, select(abs(lag) < abs(error), lag, error), 0.0))
    lag, speed = select(locked, (lag, speed), 0.0)
    # x(t) = (x + (v + x / τ) t) exp(−t / τ)
    rate = reciprocal(maximum(2 * dt, CATCH_UP_TIME))
    decay, push = lax.exp(-rate * dt), speed + lag * rate
    later = (lag + push * dt) * decay
    kept = vec(select(locked, drive.lower + later, position), (speed - push * rate * dt) * decay)
    return lag, (later - lag) * reciprocal(dt), kept


@kernel(
    reads={
        "joint": "kind frames reaction",
        "axis": "drive compliance position velocity warm",
        "sides": "snapshot center_of_mass kind pending",
        "solver": "response curving",
        "world": "dt",
        "lane": "active moves forward closed shares struck",
    },
    writes={
        "chain": "jacobian answers own lower scale slack curvature drift position initial speed impulse drive mode "
        "substep axes kept compliance",
        "joint": "restless",
    },
    adds={"solver": "free impulse"},
    whole=True,
)
def load_chain(substeps: int, joint: Any, axis: Any, sides: Any, solver: Any, world: Any, lane: Any) -> Groups:
    """Assembles each chain's matrix, and warm starts its joints."""
    dt, now = jnp.broadcast_to(world.dt[:, None], lane.active.shape), Snapshot.unpack(columns(sides.snapshot))
    twists = select((sides.kind != Kind.STATIC)[..., None], stacked(vec(*now.velocity, *now.spin)), 0.0)
    substep, struck = (dt / substeps)[..., None], lane.struck[..., None]

    def side(i: int) -> JointSide:
        position, offset, orientation = (Vec(x[..., i] for x in v) for v in (now.position, now.offset, now.orientation))
        center, frame = columns(sides.center_of_mass[:, :, i]), pose_of(joint.frames[:, :, i])
        return JointSide(position, offset, or_identity(orientation), center, columns(twists[:, :, i]), frame)

    drives = [Drive.unpack(columns(axis.drive[:, :, i])) for i in range(DERIVED + 1)]
    angle, lead = axis.position[..., TURN], (dt - dt / substeps) / 2
    related, drives, turn = fused(_measure, joint.kind, side(0), side(1), angle, drives, dt, lead)
    jacobian = select(lane.active[:, :, None, None, None], _jacobian(related), 0.0)
    # `answers` is J M⁻¹. With s chains at a body, the Delassus blocks of joint i are
    #   own: Dᵢ = Σ s Jᵢ M⁻¹ Jᵢᵀ, over its two bodies
    #   lower: Bᵢ = s Jᵢ M⁻¹ Jᵢ₋₁ᵀ, at the body that it shares with joint i − 1
    answers = product(jacobian, solver.response[..., _PLACES])
    shared = answers * lane.shares[..., None, None]
    own = jnp.sum(product(shared, jacobian.mT), 2)
    forward = lane.forward[..., None, None]
    leaving = _before(select(forward, jacobian[:, :, 1], jacobian[:, :, 0]))
    lower = product(select(forward, shared[:, :, 0], shared[:, :, 1]), leaving.mT)

    position, scale = stacked(related.position), jnp.diagonal(own, axis1=2, axis2=3)
    drive, speed = jax.tree.map(lambda *x: jnp.stack(x, -1), *drives), _speeds(jacobian, twists)
    lacking = _least_armature(joint.kind, related, lane.moves, joint.reaction[..., :3], scale, dt)
    drive, scale = stabilised(drive, lacking, dt[..., None]), select(scale > 0, scale, 1.0)
    central = jnp.concatenate([jnp.sum(solver.response[..., :3], 2), scale[..., TURN:]], -1)  # without what levers add
    # Warm start: the rigid solver applies `twist − free`, so M⁻¹ Jᵀ times these impulses is taken from `free`.
    (*forces, warm), axes = columns(axis.warm[:, :, :DERIVED]), jnp.stack(list(map(stacked, turn)), -2)
    impulses = _turned(axes, warm * substep)
    placed = (has(sides.pending, Pending.REFRESH) & (sides.kind == Kind.KINEMATIC)).any(-1)[..., None]
    last = axis.position[..., :DERIVED], axis.velocity[..., :DERIVED]
    compliance = lax.stop_gradient(axis.compliance[:, :, :DERIVED]) if hasattr(axis, "compliance") else None
    rigid, curvature = drive.lower == drive.upper, stacked(related.curvature)
    if compliance is not None:
        gives = Compliance.unpack(AxisCompliance.unpack(columns(compliance)).limit).weight > 0
        rigid, curvature = rigid & ~gives, curvature + select(gives, _speeds(jacobian, solver.curving), 0.0)
    lag, closing, kept = fused(_catching_up, drive, rigid, position, *last, placed, dt[..., None])
    system = {
        "kept": stacked(kept),
        "jacobian": jacobian,
        "answers": answers,
        "own": own,
        "lower": lower,
        "scale": scale,
        "slack": ROUNDING_SLACK * scale + select(lane.closed[:, None, None], LOOP_SLACK * central, 0.0),
        "curvature": select(struck, 0.0, curvature * substep),
        "drift": _speeds(jacobian, select(lane.moves[..., None], 0.0, twists)) - closing,
        "position": position - lag,
        "initial": speed,
        "speed": speed,
        "impulse": impulses,
        "drive": stacked(drive.pack()),
        "mode": lax.stop_gradient(stacked(AxisMode.of_forces(drive, *forces).pack())),
        "substep": substep,
        "axes": axes,
    }
    strained = (rigid & (abs(position - drive.lower) > JOINT_STRAIN)).any(-1)
    carried = (~lane.moves & nonzero(columns(twists))).any(-1)
    return {
        "chain": system | ({} if compliance is None else {"compliance": compliance}),
        "joint": {"restless": strained | carried | is_driven(drive, speed).any(-1)},
        "solver": {"free": -_on_sides(answers, impulses), "impulse": _on_sides(jacobian, impulses)},
    }


def _positions(substeps: int, chain: Any, travel: Array, elapsed: Array) -> Array:
    """Extrapolates the joint coordinates to second order, after `elapsed` substeps."""
    # After k of n substeps, q = q₀ + h (J travel + k drift + k (k − n + 1) curvature / 2). `drift` is the speed from
    # bodies that the solver does not move, and `curvature` is the change of speed per substep at constant twists.
    bend = chain.curvature * (0.5 * elapsed * (elapsed - (substeps - 1)))
    return chain.position + (_speeds(chain.jacobian, travel) + chain.drift * elapsed + bend) * chain.substep


def _unpacked(chain: Any) -> tuple[AxisLaw, AxisMode]:
    return unpacked_law(columns(chain.law)), AxisMode.unpack(columns(chain.mode))


def _compliance(chain: Any) -> Vec | None:
    return columns(chain.compliance) if hasattr(chain, "compliance") else None


@kernel(
    reads={
        "chain": "jacobian drift position initial drive compliance mode substep",
        "solver": "twist",
        "island": "wave",
    },
    writes={"chain": "law mode speed unsettled"},
    whole=True,
)
def prepare_impact(chain: Any, solver: Any, island: Any) -> Groups:
    """Prepares a sweep that passes an impact wave through the chains of its island."""
    law = fused(
        impact_law, _compliance(chain), Drive.unpack(columns(chain.drive)), chain.position, chain.initial, chain.substep
    )
    new = {"law": stacked(law.pack()), "mode": stacked(law.plausible(AxisMode.unpack(columns(chain.mode))).pack())}
    new["unsettled"] = (Wave.unpack(columns(island.wave)).weight > 0).any(1).astype(chain.drift.dtype)
    return {"chain": new | {"speed": _speeds(chain.jacobian, solver.twist) + chain.drift}}


@kernel(
    reads={
        "chain": "jacobian slack curvature drift position speed impulse total drive compliance law mode substep",
        "solver": "twist travel",
        "lane": "elapsed",
    },
    writes={"chain": "law mode speed total unsettled"},
    whole=True,
)
def prepare_sweep(biased: bool, substeps: int, chain: Any, solver: Any, lane: Any) -> Groups:
    """Prepares the biased or the relaxation sweep of one substep."""
    drive, elapsed, (law, mode) = Drive.unpack(columns(chain.drive)), lane.elapsed[:, None, None], _unpacked(chain)
    position, so_far = _positions(substeps, chain, solver.travel, elapsed), chain.total
    # A velocity is that of the middle of the substep which it moves the body through.
    offset = chain.curvature * (elapsed + (0.5 if biased else -0.5) - (substeps - 1) / 2)
    if biased:
        law = fused(
            substep_law, _compliance(chain), drive, position, chain.speed, chain.substep, chain.substep * substeps
        )
        # The slack bounds the stress in redundant rows.
        offset += select(drive.lower == drive.upper, chain.slack * chain.impulse, 0.0)
        mode, so_far = law.plausible(mode), so_far + select(elapsed > 0, chain.impulse, 0.0)
    else:
        law = fused(type(law).relaxed, law, drive, position, chain.substep)
    if isinstance(law, CompliantLaw):  # its targets are changes of speed, and hold for the whole substep
        offset = select(law.limit_mass > 0, chain.curvature if biased else 0 * offset, offset)
    law = law.replace(least=law.least - offset, most=law.most - offset)
    new = {"law": stacked(law.pack()), "mode": stacked(mode.pack()), "total": so_far}
    new |= {"speed": _speeds(chain.jacobian, solver.twist) + chain.drift, "unsettled": jnp.ones_like(lane.elapsed)}
    return {"chain": new}


def _row(law: AxisLaw, mode: AxisMode, scale: Scalar, speed: Scalar, impulse: Scalar) -> tuple[Scalar, Scalar]:
    """Returns the compliance of an axis's piece, and the change of speed that it lacks."""
    # A locked piece lacks target − Δ. Any other, λ = a − m Δ, has the compliance 1 / m and lacks (a − m Δ − λ) / m.
    piece, change = law.piece(mode), speed + law.stop
    give = select(piece.locked, 0.0, scale * reciprocal(maximum(piece.mass * scale, _LIGHTEST)))
    return give, select(piece.locked, piece.target - change, (piece.impulse - piece.mass * change - impulse) * give)


def _solve(table: str, chain: Any, lane: Any) -> Groups:
    (law, mode), impulses, unsettled = _unpacked(chain), getattr(chain, table), chain.unsettled[:, None, None] > 0
    give, lacking = fused(_row, law, mode, chain.scale, chain.speed, impulses)
    give += chain.slack
    pivot, factor = lax.cond(
        (give != chain.give).any(), lambda: _factorised(chain, give), lambda: (chain.pivot, chain.factor)
    )
    # (A + C) Δλ = lacking,  u ← u + A Δλ,  V ← V + M⁻¹ Jᵀ Δλ, deferred
    change = select(unsettled, _substitute(pivot, factor, lacking), 0.0)
    caused = times(chain.own, change) + times(chain.lower, _before(change)) + _after(times(chain.lower.mT, change))
    new = {"give": give, "pivot": pivot, "factor": factor, "speed": chain.speed + caused, table: impulses + change}
    found = lax.stop_gradient((law, mode, reciprocal(chain.scale), new["speed"] + law.stop, new[table]))
    after = stacked(fused(type(law).checked, *found, lane.releases[:, None, None]).pack())
    new["mode"] = select(unsettled[..., None], after, chain.mode)
    new["unsettled"] = (new["mode"] != chain.mode).any((1, 2, 3)).astype(give.dtype)
    return {
        "chain": new,
        "solver": {"deferred": _on_sides(chain.answers, change), table: _on_sides(chain.jacobian, change)},
    }


def solve_chain(table: str) -> Kernel:
    """Makes the pass that solves the unsettled chains in their modes and checks those. `table` sums the impulses."""
    changed = f"give pivot factor speed mode unsettled {table}"
    reads = {"chain": f"jacobian answers own lower scale slack law {changed}", "lane": "releases"}
    return kernel(reads=reads, writes={"chain": changed}, adds={"solver": f"deferred {table}"}, whole=True)(
        _solve
    ).given(table)


@kernel(
    reads={"chain": "jacobian kept substep axes speed law mode impulse impact_impulse total", "world": "dt"},
    writes={"axis": "position velocity warm", "joint": "reaction"},
    whole=True,
)
def store_chain(chain: Any, world: Any) -> Groups:
    """Writes back the joint coordinates, the forces for the next warm start, and the reactions."""
    # warm = the last impulses / h. The reaction is Σ impulses / dt over the step, turned into the world frame.
    law, mode = _unpacked(chain)
    parts = fused(type(law).split, law, mode, chain.speed + law.stop, chain.impulse)
    warm = stacked(vec(*parts, _turned(chain.axes.mT, chain.impulse)) * reciprocal(chain.substep))
    forces = (chain.total + chain.impulse + chain.impact_impulse) * reciprocal(world.dt)[:, None, None]
    child = chain.jacobian[:, :, 1]
    reaction = [times(child[..., at, at].mT, forces[..., at]) for at in (slice(TURN), slice(TURN, None))]
    derived = [(0, 0), (0, 0), (0, 1), (0, 0)]
    position, velocity = columns(jnp.pad(chain.kept, derived))
    new = {
        "axis": {"position": position, "velocity": velocity, "warm": jnp.pad(warm, derived)},
        "joint": {"reaction": jnp.concatenate(reaction, -1)},
    }
    return {key: {name: select(jnp.isfinite(x), x, 0.0) for name, x in group.items()} for key, group in new.items()}
