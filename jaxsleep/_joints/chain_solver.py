"""Solves chains of impulse joints directly, by block-tridiagonal Cholesky factorisation.

Each lane is a chain, and the second axis of each array is the place of a joint in it. A chain's Delassus matrix A = J
M⁻¹ Jᵀ couples each joint to its two neighbours only. So the solve takes linear time, and a light chain does not stretch
under a heavy load. Chains that meet at a body split its mass.

Below, h is the substep, V the bodies' twists, u the axes' speeds, and C the diagonal compliance of the rows. The
*direct* impulses λ are those of the locked axes and linear drives. The table `held` has the bounded ones.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsleep._base.constants import BIAS_SPEED, JOINT_RATE, JOINT_STRAIN, LOOP_SLACK, ROUNDING_SLACK
from jaxsleep._joints import limits_motors
from jaxsleep._joints.dense import diagonal, inverse_cholesky, or_identity, pose_of, product, times
from jaxsleep._joints.joint_axes import JointSide, Relation, relation
from jaxsleep._joints.limits_motors import Bounded, SweepKind
from jaxsleep._runtime.kernel import Groups, kernel
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.math import (
    Scalar,
    Vec,
    clip,
    columns,
    cross,
    nonzero,
    norm,
    reciprocal,
    select,
    stacked,
    total,
    vec,
)
from jaxsleep._solver.impact_solver import Wave
from jaxsleep._solver.spatial_inverse_mass import ENTRIES
from jaxsleep._state.flags import Kind
from jaxsleep._state.joints import AXES, DERIVED, TURN, Chains, Drive, JointKind
from jaxsleep._state.records import Snapshot

_PLACES = np.array([[ENTRIES.index((min(i, j), max(i, j))) for j in range(6)] for i in range(6)], "int32")
_LIGHTEST = 1e-6  # of its effective mass; the least drive mass of an axis, which keeps its compliance finite
_FASTEST = 4 * BIAS_SPEED  # m/s or rad/s; the fastest that a position error is corrected


def scratch_shapes(chains: Chains) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each scratch table, for one lane."""
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("jacobian", "answers"), (2, 6, 6))
    shapes |= dict.fromkeys(("own", "lower", "factor", "pivot"), (6, 6))
    shapes |= dict.fromkeys(("give", "curvature", "drift", "speed", "pull", "direct"), (6,))
    shapes |= dict.fromkeys(("position", "compliance", "saturates", "wanted"), (AXES,))
    shapes |= {"drive": (AXES, Drive.size()), "substep": (1,), "tilt": (3,), "total": (6,)}
    shapes |= dict.fromkeys(("held", "impact_impulses"), (AXES, 3))
    return {name: (chains.joints.shape[-1], *shape) for name, shape in shapes.items()}


def _relations(kind: Scalar, a: JointSide, b: JointSide, angle: Scalar, lead: Scalar) -> Relation:
    """Returns the present coordinates, with the axes of the moment at which the substeps' forces act on average."""
    later = relation(kind, a.after(lead), b.after(lead), angle)
    return later._replace(position=relation(kind, a, b, angle).position)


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


def _substitute(system: Any, speeds: Array) -> Array:
    """Solves (A + C) x = `speeds` for the impulses x, by block forward and back substitution."""

    # With Pᵢ = `pivot` and Fᵢ = `factor`: yᵢ = Pᵢ bᵢ − Fᵢ yᵢ₋₁, then zᵢ = yᵢ − Fᵢ₊₁ᵀ zᵢ₊₁, and xᵢ = Pᵢᵀ zᵢ.
    def eliminate(previous: Array, own: Array, factor: Array) -> Array:
        return own - times(factor, previous)

    forward = _scan_chain(eliminate, times(system.pivot, speeds), system.factor)
    return times(system.pivot.mT, _scan_chain(eliminate, forward, _after(system.factor).mT, reverse=True))


def _with_derived(tilt: Array, values: Array) -> Array:
    """Appends the derived axis to values of the other six."""
    return jnp.concatenate([values, jnp.sum(tilt * values[..., TURN:], -1)[..., None]], -1)


def _on_rows(tilt: Array, impulses: Array) -> Array:
    """Maps impulses on all seven axes to the six rows of the matrix. It is the transpose of `_with_derived`."""
    return impulses[..., :DERIVED] + jnp.concatenate([0 * tilt, tilt * impulses[..., DERIVED:]], -1)


def _speeds(jacobian: Array, twists: Array) -> Array:
    """Returns J V, summed over the two sides of each joint."""
    return jnp.sum(times(jacobian, twists), 2)


def _on_sides(matrices: Array, impulses: Array) -> Array:
    """Applies the transpose of each side's matrix to a joint's impulses, such as Jᵀ λ."""
    return jnp.sum(matrices * impulses[:, :, None, :, None], 3)


class _AxisRows(NamedTuple):
    """Holds the linear drives of the six axes that are rows of the matrix."""

    locked: Array
    pull: Array
    inertia: Array
    mass: Array

    @classmethod
    def of(cls, drive: Drive, position: Array, substep: Array, saturates: Array) -> "_AxisRows":
        spring, motor = limits_motors.spring(drive, position, substep), limits_motors.motor(drive, position, substep)
        pull = select(motor.mass > 0, motor.pull, limits_motors.within_force(drive, motor.pull, substep))
        own = [(spring.pull, pull), (spring.inertia, motor.inertia), (spring.mass, motor.mass)]
        return cls(
            *(x[..., :DERIVED] for x in (drive.lower == drive.upper, *(a + select(saturates, 0.0, b) for a, b in own)))
        )


def _least_armature(kind: Array, related: Relation, moves: Array, force: Array, own: Array, dt: Array) -> Array:
    """Returns the least armature of each axis that keeps it stable under the joint's last reaction force."""
    levers = total(select(moves[..., i], norm(lever), 0.0) for i, lever in enumerate(related.levers))
    across = select(kind == JointKind.DISTANCE, 4 * reciprocal(related.position[0], 1e-4), 0.0)
    lengths = stacked(vec(0 * across, across, across, levers, levers, levers))
    lacking = limits_motors.stabilising_armature(
        norm(columns(force))[..., None], lengths, dt[..., None], reciprocal(own)
    )
    return jnp.pad(lacking, ((0, 0), (0, 0), (0, 1)))


@kernel(
    reads={
        "joint": "kind frames reaction",
        "axis": "drive position warm",
        "sides": "snapshot center_of_mass kind",
        "body": "push",
        "solver": "response",
        "world": "dt",
        "lane": "active moves forward closed shares struck",
    },
    writes={
        "chain": "jacobian answers own lower factor pivot give curvature drift speed direct position compliance "
        "saturates drive substep tilt held",
        "joint": "restless",
    },
    adds={"solver": "free impulse"},
    whole=True,
)
def load_chain(
    substeps: int, joint: Any, axis: Any, sides: Any, body: Any, solver: Any, world: Any, lane: Any
) -> Groups:
    """Assembles and factorises each chain's matrix, and warm starts its joints."""
    dt, now = jnp.broadcast_to(world.dt[:, None], lane.active.shape), Snapshot.unpack(columns(sides.snapshot))
    twists = select((sides.kind != Kind.STATIC)[..., None], stacked(vec(*now.velocity, *now.spin)), 0.0)
    substep, struck = (dt / substeps)[..., None], lane.struck[..., None]

    def side(i: int) -> JointSide:
        position, offset, orientation = (Vec(x[..., i] for x in v) for v in (now.position, now.offset, now.orientation))
        center, frame = columns(sides.center_of_mass[:, :, i]), pose_of(joint.frames[:, :, i])
        return JointSide(position, offset, or_identity(orientation), center, columns(twists[:, :, i]), frame)

    related = fused(_relations, joint.kind, side(0), side(1), axis.position[..., TURN], (dt - dt / substeps) / 2)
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

    position, tilt, scale = stacked(related.position), stacked(related.tilt), jnp.diagonal(own, axis1=2, axis2=3)
    drive, speed = Drive.unpack(columns(axis.drive)), _speeds(jacobian, twists)
    lacking = _least_armature(joint.kind, related, lane.moves, joint.reaction[..., :3], scale, dt)
    drive, speeds = drive.replace(armature=jnp.maximum(drive.armature, lacking)), _with_derived(tilt, speed)
    saturates = limits_motors.may_saturate(
        drive, position, speeds, substep, struck | (body.push != 0).any((2, 3))[..., None]
    )
    rows, scale = _AxisRows.of(drive, position, substep, saturates), select(scale > 0, scale, 1.0)
    central = jnp.concatenate([jnp.sum(solver.response[..., :3], 2), scale[..., TURN:]], -1)  # without what levers add
    slack = ROUNDING_SLACK * scale + select(lane.closed[:, None, None], LOOP_SLACK * central, 0.0)
    # `give` is C: a small regularisation for a locked axis, and that plus 1 / (the drive's mass) for any other.
    give = select(rows.locked, slack, slack + scale * reciprocal(jnp.maximum(rows.mass * scale, _LIGHTEST)))
    matrix = own + diagonal(give)

    # Block-tridiagonal Cholesky: Lᵢ Lᵢᵀ = Dᵢ + Cᵢ − (Bᵢ Pᵢ₋₁ᵀ) (Bᵢ Pᵢ₋₁ᵀ)ᵀ, with Pᵢ = Lᵢ⁻¹ and Fᵢ = Pᵢ Bᵢ Pᵢ₋₁ᵀ.
    def factorise(last: Array, block: Array, low: Array, least: Array) -> Array:
        return inverse_cholesky(block - product(part := product(low, last.mT), part.mT), least)

    pivot, local = _scan_chain(factorise, matrix, lower, give), inverse_cholesky(matrix, give)

    # A bounded axis sees the compliance C (D + C)⁻¹ D, which includes the response of the other axes of its joint.
    # Neighbouring joints may push at the same time, so that compliance is doubled if there are any.
    alone = give[..., None] * product(local.mT, product(local, own))
    alone = _with_derived(tilt[:, :, None], _with_derived(tilt[:, :, None], alone).mT)
    crowd = 1 + (_before(lane.active) | _after(lane.active)).astype(dt.dtype)[..., None]
    opens = drive.lower != drive.upper
    busy = opens & limits_motors.is_busy(drive, position, speeds, dt[..., None], saturates)
    actuation = limits_motors.within_force(
        drive, limits_motors.motor(drive, position, substep).explicit(speeds), substep
    )
    limit, friction, _, direct = columns(axis.warm * substep[..., None])
    held = select(opens[..., None], stacked(vec(limit, friction, select(saturates, actuation, 0.0))), 0.0)
    direct = direct[..., :DERIVED]
    # Warm start: the rigid solver applies `twist − free`, so M⁻¹ Jᵀ times these impulses is taken from `free`.
    impulses = direct + _on_rows(tilt, held.sum(-1))
    system = {
        "jacobian": jacobian,
        "answers": answers,
        "own": own,
        "lower": lower,
        "factor": product(pivot, product(lower, _before(pivot).mT)),
        "pivot": pivot,
        "give": give,
        "curvature": select(struck, 0.0, stacked(related.curvature) * substep),
        "drift": _speeds(jacobian, select(lane.moves[..., None], 0.0, twists)),
        "speed": speed,
        "direct": direct,
        "position": position,
        "compliance": select(opens, limits_motors.shared_compliance(alone, busy) * crowd, 0.0),
        "saturates": saturates.astype(dt.dtype),
        "drive": stacked(drive.pack()),
        "substep": substep,
        "tilt": tilt,
        "held": held,
    }
    strained = (~opens & (abs(position - drive.lower) > JOINT_STRAIN)).any(-1)
    carried = (~lane.moves & nonzero(columns(twists))).any(-1)
    return {
        "chain": system,
        "joint": {"restless": strained | carried | limits_motors.is_driven(drive, speeds).any(-1)},
        "solver": {"free": -_on_sides(answers, impulses), "impulse": _on_sides(jacobian, impulses)},
    }


def _positions(substeps: int, chain: Any, travel: Array, elapsed: Array) -> Array:
    """Extrapolates the joint coordinates to second order, after `elapsed` substeps."""
    # After k of n substeps, q = q₀ + h (J travel + k drift + k (k − n + 1) curvature / 2). `drift` is the speed from
    # bodies that the solver does not move, and `curvature` is the change of speed per substep at constant twists.
    bend = chain.curvature * (0.5 * elapsed * (elapsed - (substeps - 1)))
    way = _speeds(chain.jacobian, travel) + chain.drift * elapsed + bend
    return chain.position + _with_derived(chain.tilt, way) * chain.substep


_SYSTEM = (
    "jacobian answers own lower factor pivot give curvature drift position compliance saturates drive substep tilt"
)


def _solve_and_sweep(
    sweep: SweepKind, dense: bool, chain: Any, wanted: Array, position: Array, speed: Array, lacking: Array, held: Array
) -> tuple[Array, ...]:
    """Solves for the speed changes that are `lacking`, and then sweeps the bounded axes once.

    It returns the change of all impulses, the change of the direct ones, the new bounded impulses, and the new speeds.
    """

    def caused(impulses: Array) -> Array:
        return (
            times(chain.own, impulses) + times(chain.lower, _before(impulses)) + _after(times(chain.lower.mT, impulses))
        )

    # Δ = (A + C)⁻¹ lacking. The bounded axes are then swept at the speeds u + A Δ, and their impulses change by e.
    change = _substitute(chain, lacking)
    bounded = Bounded(Drive.unpack(columns(chain.drive)), chain.compliance, chain.saturates > 0, wanted, chain.substep)
    new = stacked(
        fused(
            limits_motors.SWEEPS[sweep],
            bounded,
            position,
            _with_derived(chain.tilt, speed + caused(change)),
            columns(held),
        )
    )
    new = select((chain.compliance > 0)[..., None], new, 0.0)
    extra = _on_rows(chain.tilt, (new - held).sum(-1))
    # The direct impulses respond to e, so what remains of it is e − (A + C)⁻¹ A e = (A + C)⁻¹ C e.
    left = chain.give * extra
    change += (
        _substitute(chain, left)
        if dense
        else lax.cond((left != 0).any(), lambda x: _substitute(chain, x), lambda x: x, left)
    )
    return change, change - extra, new, speed + caused(change)


@kernel(
    reads={"chain": _SYSTEM + " speed impact_impulses total", "solver": "twist", "island": "wave"},
    writes={"chain": "speed impact_impulses total"},
    adds={"solver": "deferred impact_impulse"},
    whole=True,
)
def solve_chain_impact(dense: bool, chain: Any, solver: Any, island: Any) -> Groups:
    """Passes an impact wave through the locked axes and the limits of the chains in its island."""
    drive, struck = Drive.unpack(columns(chain.drive)), Wave.unpack(columns(island.wave)).weight[..., None] > 0
    # (A + C) Δ = −u on the locked axes and 0 on the others, with u = J V + drift. Then V ← V + M⁻¹ Jᵀ Δ, deferred.
    speed = _speeds(chain.jacobian, solver.twist) + chain.drift
    lacking = select(struck & (drive.lower == drive.upper)[..., :DERIVED], -speed, 0.0)
    change, _, impact_impulses, speed = _solve_and_sweep(
        SweepKind.IMPACT, dense, chain, chain.position, chain.position, speed, lacking, chain.impact_impulses
    )
    change = select(struck, change, 0.0)
    return {
        "chain": {
            "speed": select(struck, speed, chain.speed),
            "impact_impulses": select(struck[..., None], impact_impulses, chain.impact_impulses),
            "total": chain.total + change,
        },
        "solver": {"deferred": _on_sides(chain.answers, change), "impact_impulse": _on_sides(chain.jacobian, change)},
    }


@kernel(
    reads={"chain": _SYSTEM + " speed pull wanted direct held total", "solver": "twist travel", "lane": "elapsed"},
    writes={"chain": "speed pull wanted direct held total"},
    adds={"solver": "deferred impulse"},
    whole=True,
)
def sweep_chain(sweep: SweepKind, substeps: int, dense: bool, chain: Any, solver: Any, lane: Any) -> Groups:
    """Runs the biased or the relaxation sweep of one substep over each chain."""
    drive, elapsed, pushes = Drive.unpack(columns(chain.drive)), lane.elapsed[:, None, None], sweep is SweepKind.BIASED
    position = _positions(substeps, chain, solver.travel, elapsed)
    # A velocity is that of the middle of the substep which it moves the body through.
    moment = elapsed + (0.5 if pushes else -0.5) - (substeps - 1) / 2
    rows = _AxisRows.of(drive, position, chain.substep, chain.saturates > 0)
    speed = _speeds(chain.jacobian, solver.twist) + chain.drift
    bent = speed + chain.curvature * moment
    # (A + C) Δ = r, and V ← V + M⁻¹ Jᵀ Δ, deferred. With u = J V + drift, the rows of r are
    #   locked: −(u + curvature × moment + error), where error = 0 when relaxing, and when biased
    #     error = clamp(JOINT_RATE (q − lower) / h, ±_FASTEST) + C λ
    #   others: C (pull − mass u − λ), where `pull` includes inertia × the speed after the last substep; see `Linear`
    pull, wanted, error = chain.pull, chain.wanted, 0.0
    if pushes:
        pull = rows.pull + rows.inertia * chain.speed
        wanted = limits_motors.motor(drive, position, chain.substep).wanted(_with_derived(chain.tilt, chain.speed))
        error = (position - drive.lower)[..., :DERIVED] * (JOINT_RATE * reciprocal(chain.substep))
        error = clip(error, -_FASTEST, _FASTEST) + chain.give * chain.direct
    lacking = select(rows.locked, -(bent + error), (pull - rows.mass * speed - chain.direct) * chain.give)
    change, direct, held, after = _solve_and_sweep(sweep, dense, chain, wanted, position, bent, lacking, chain.held)
    direct += chain.direct
    new = {"speed": chain.speed, "pull": pull, "wanted": wanted, "direct": direct, "held": held, "total": chain.total}
    if not pushes:
        new |= {"speed": after - bent + speed, "total": chain.total + direct + _on_rows(chain.tilt, held.sum(-1))}
    return {
        "chain": new,
        "solver": {"deferred": _on_sides(chain.answers, change), "impulse": _on_sides(chain.jacobian, change)},
    }


@kernel(
    reads={"chain": "jacobian position drive substep saturates speed tilt wanted direct held total", "world": "dt"},
    writes={"axis": "position warm", "joint": "reaction"},
    whole=True,
)
def store_chain(chain: Any, world: Any) -> Groups:
    """Writes back the joint coordinates, the forces for the next warm start, and the reactions."""
    # warm = the last impulses / h. The reaction is Σ impulses / dt over the step, turned into the world frame. A motor
    # that does not saturate is part of λ, so its impulse is recovered as wanted − mass u.
    drive, (limit, friction, bounded) = Drive.unpack(columns(chain.drive)), columns(chain.held)
    actuation = chain.wanted - limits_motors.motor(drive, chain.position, chain.substep).mass * _with_derived(
        chain.tilt, chain.speed
    )
    actuation = select(chain.saturates > 0, bounded, limits_motors.within_force(drive, actuation, chain.substep))
    warm = vec(limit, friction, actuation, jnp.pad(chain.direct, ((0, 0), (0, 0), (0, 1)))) * reciprocal(chain.substep)
    forces, child = chain.total * reciprocal(world.dt)[:, None, None], chain.jacobian[:, :, 1]
    reaction = [times(child[..., at, at].mT, forces[..., at]) for at in (slice(TURN), slice(TURN, None))]
    new = {
        "axis": {"position": chain.position, "warm": stacked(warm)},
        "joint": {"reaction": jnp.concatenate(reaction, -1)},
    }
    return {key: {name: select(jnp.isfinite(x), x, 0.0) for name, x in group.items()} for key, group in new.items()}
