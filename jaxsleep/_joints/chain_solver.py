"""The kernels for joints that act through impulses. Each lane is a chain, and arrays go on with its places.

The equations of a chain couple each joint to its two neighbours only. They are solved directly, in time linear in their
number, so a light chain does not stretch under a heavy load. Chains that meet at a body share its mass.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsleep._base.constants import BIAS_SPEED, JOINT_RATE, JOINT_STRAIN, LOOP_SLACK, ROUNDING_SLACK
from jaxsleep._joints import limits_motors
from jaxsleep._joints.dense import diagonal, pose_of, product, times, upright, whitening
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
_LIGHTEST = 1e-6  # of its own mass; what an axis on which nothing acts is given in the matrix
_FASTEST = 4 * BIAS_SPEED  # m/s or rad/s, at which an error is corrected


def scratch_shapes(chains: Chains) -> dict[str, tuple[int, ...]]:
    """Of one lane."""
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("jacobian", "answers"), (2, 6, 6))
    shapes |= dict.fromkeys(("own", "lower", "factor", "pivot"), (6, 6))
    shapes |= dict.fromkeys(("give", "curvature", "drift", "speed", "pull", "direct"), (6,))
    shapes |= dict.fromkeys(("position", "compliance", "saturates", "wanted"), (AXES,))
    shapes |= {"drive": (AXES, Drive.size()), "substep": (1,), "tilt": (3,), "total": (6,)}
    shapes |= dict.fromkeys(("held", "impact_impulses"), (AXES, 3))
    return {name: (chains.joints.shape[-1], *shape) for name, shape in shapes.items()}


def _relations(kind: Scalar, a: JointSide, b: JointSide, angle: Scalar, lead: Scalar) -> Relation:
    """The positions of now, with the directions of the moment at which the substeps' forces act on average."""
    later = relation(kind, a.after(lead), b.after(lead), angle)
    return later._replace(position=relation(kind, a, b, angle).position)


def _jacobian(related: Relation) -> Array:
    """(chain, place, side, axis, 6)"""

    def rows(lever: Vec) -> Array:
        slides = [vec(*axis, *cross(lever, axis)) for axis in related.sliding]
        return jnp.stack([stacked(row) for row in slides + [vec(*0 * axis, *axis) for axis in related.turning]], -2)

    return jnp.stack([-rows(related.levers[0]), rows(related.levers[1])], 2)


def _before(values: Array) -> Array:
    return jnp.concatenate([jnp.zeros_like(values[:, :1]), values[:, :-1]], 1)


def _after(values: Array) -> Array:
    return jnp.concatenate([values[:, 1:], jnp.zeros_like(values[:, :1])], 1)


def _along(body: Any, *arrays: Array, reverse: bool = False) -> Array:
    """`result[i] = body(result[i - 1], *(x[i] for x in arrays))`, shaped like the first array."""

    def visit(previous: Array, items: tuple[Array, ...]) -> tuple[Array, Array]:
        return (result := body(previous, *items)), result

    items = tuple(x.swapaxes(0, 1) for x in arrays)
    return lax.scan(visit, jnp.zeros_like(items[0][0]), items, reverse=reverse)[1].swapaxes(0, 1)


def _solved(system: Any, speeds: Array) -> Array:
    """The impulses that cause these changes of speed, by the blocks of a Cholesky factor."""

    def eliminate(previous: Array, own: Array, factor: Array) -> Array:
        return own - times(factor, previous)

    forward = _along(eliminate, times(system.pivot, speeds), system.factor)
    return times(system.pivot.mT, _along(eliminate, forward, _after(system.factor).mT, reverse=True))


def _with_derived(tilt: Array, values: Array) -> Array:
    return jnp.concatenate([values, jnp.sum(tilt * values[..., TURN:], -1)[..., None]], -1)


def _on_rows(tilt: Array, impulses: Array) -> Array:
    return impulses[..., :DERIVED] + jnp.concatenate([0 * tilt, tilt * impulses[..., DERIVED:]], -1)


def _speeds(jacobian: Array, twists: Array) -> Array:
    return jnp.sum(times(jacobian, twists), 2)


def _on_sides(matrices: Array, impulses: Array) -> Array:
    return jnp.sum(matrices * impulses[:, :, None, :, None], 3)


class _AxisRows(NamedTuple):
    """The linear drives of the six axes that are rows of the matrix."""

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


def _steadying(kind: Array, related: Relation, moves: Array, force: Array, own: Array, dt: Array) -> Array:
    levers = total(select(moves[..., i], norm(lever), 0.0) for i, lever in enumerate(related.levers))
    across = select(kind == JointKind.DISTANCE, 4 * reciprocal(related.position[0], 1e-4), 0.0)
    lengths = stacked(vec(0 * across, across, across, levers, levers, levers))
    lacking = limits_motors.steadying(norm(columns(force))[..., None], lengths, dt[..., None], reciprocal(own))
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
    dt, now = jnp.broadcast_to(world.dt[:, None], lane.active.shape), Snapshot.unpack(columns(sides.snapshot))
    twists = select((sides.kind != Kind.STATIC)[..., None], stacked(vec(*now.velocity, *now.spin)), 0.0)
    substep, struck = (dt / substeps)[..., None], lane.struck[..., None]

    def side(i: int) -> JointSide:
        position, offset, orientation = (Vec(x[..., i] for x in v) for v in (now.position, now.offset, now.orientation))
        center, frame = columns(sides.center_of_mass[:, :, i]), pose_of(joint.frames[:, :, i])
        return JointSide(position, offset, upright(orientation), center, columns(twists[:, :, i]), frame)

    related = fused(_relations, joint.kind, side(0), side(1), axis.position[..., TURN], (dt - dt / substeps) / 2)
    jacobian = select(lane.active[:, :, None, None, None], _jacobian(related), 0.0)
    answers = product(jacobian, solver.response[..., _PLACES])
    shared = answers * lane.shares[..., None, None]
    own = jnp.sum(product(shared, jacobian.mT), 2)
    forward = lane.forward[..., None, None]
    leaving = _before(select(forward, jacobian[:, :, 1], jacobian[:, :, 0]))
    lower = product(select(forward, shared[:, :, 0], shared[:, :, 1]), leaving.mT)

    position, tilt, scale = stacked(related.position), stacked(related.tilt), jnp.diagonal(own, axis1=2, axis2=3)
    drive, speed = Drive.unpack(columns(axis.drive)), _speeds(jacobian, twists)
    lacking = _steadying(joint.kind, related, lane.moves, joint.reaction[..., :3], scale, dt)
    drive, speeds = drive.replace(armature=jnp.maximum(drive.armature, lacking)), _with_derived(tilt, speed)
    saturates = limits_motors.may_saturate(
        drive, position, speeds, substep, struck | (body.push != 0).any((2, 3))[..., None]
    )
    rows, scale = _AxisRows.of(drive, position, substep, saturates), select(scale > 0, scale, 1.0)
    central = jnp.concatenate([jnp.sum(solver.response[..., :3], 2), scale[..., TURN:]], -1)  # without what levers add
    slack = ROUNDING_SLACK * scale + select(lane.closed[:, None, None], LOOP_SLACK * central, 0.0)
    give = select(rows.locked, slack, slack + scale * reciprocal(jnp.maximum(rows.mass * scale, _LIGHTEST)))
    matrix = own + diagonal(give)

    def factorise(last: Array, block: Array, low: Array, least: Array) -> Array:
        return whitening(block - product(part := product(low, last.mT), part.mT), least)

    pivot, local = _along(factorise, matrix, lower, give), whitening(matrix, give)

    # A bounded axis knows the other axes of its joint. Of the neighbours it only knows that they may push too.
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
    bend = chain.curvature * (0.5 * elapsed * (elapsed - (substeps - 1)))
    way = _speeds(chain.jacobian, travel) + chain.drift * elapsed + bend
    return chain.position + _with_derived(chain.tilt, way) * chain.substep


_SYSTEM = (
    "jacobian answers own lower factor pivot give curvature drift position compliance saturates drive substep tilt"
)


def _swept(
    sweep: SweepKind, dense: bool, chain: Any, wanted: Array, position: Array, speed: Array, lacking: Array, held: Array
) -> tuple[Array, ...]:
    """Solves for the speeds that are `lacking`, and then sweeps the bounded axes.

    Returns the change of all impulses, that of the direct ones, the bounded ones, and the speeds.
    """

    def caused(impulses: Array) -> Array:
        return (
            times(chain.own, impulses) + times(chain.lower, _before(impulses)) + _after(times(chain.lower.mT, impulses))
        )

    change = _solved(chain, lacking)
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
    # The other axes answer it, so that what is left of it solves these equations.
    left = chain.give * extra
    change += (
        _solved(chain, left) if dense else lax.cond((left != 0).any(), lambda x: _solved(chain, x), lambda x: x, left)
    )
    return change, change - extra, new, speed + caused(change)


@kernel(
    reads={"chain": _SYSTEM + " speed impact_impulses total", "solver": "twist", "island": "wave"},
    writes={"chain": "speed impact_impulses total"},
    adds={"solver": "deferred impact_impulse"},
    whole=True,
)
def strike_chain(dense: bool, chain: Any, solver: Any, island: Any) -> Groups:
    drive, struck = Drive.unpack(columns(chain.drive)), Wave.unpack(columns(island.wave)).weight[..., None] > 0
    speed = _speeds(chain.jacobian, solver.twist) + chain.drift
    lacking = select(struck & (drive.lower == drive.upper)[..., :DERIVED], -speed, 0.0)
    change, _, impact_impulses, speed = _swept(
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
    drive, elapsed, pushes = Drive.unpack(columns(chain.drive)), lane.elapsed[:, None, None], sweep is SweepKind.BIASED
    position = _positions(substeps, chain, solver.travel, elapsed)
    # A velocity is that of the middle of the substep which it moves the body through.
    moment = elapsed + (0.5 if pushes else -0.5) - (substeps - 1) / 2
    rows = _AxisRows.of(drive, position, chain.substep, chain.saturates > 0)
    speed = _speeds(chain.jacobian, solver.twist) + chain.drift
    bent = speed + chain.curvature * moment
    pull, wanted, error = chain.pull, chain.wanted, 0.0
    if pushes:
        pull = rows.pull + rows.inertia * chain.speed
        wanted = limits_motors.motor(drive, position, chain.substep).wanted(_with_derived(chain.tilt, chain.speed))
        error = (position - drive.lower)[..., :DERIVED] * (JOINT_RATE * reciprocal(chain.substep))
        error = clip(error, -_FASTEST, _FASTEST) + chain.give * chain.direct
    lacking = select(rows.locked, -(bent + error), (pull - rows.mass * speed - chain.direct) * chain.give)
    change, direct, held, after = _swept(sweep, dense, chain, wanted, position, bent, lacking, chain.held)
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
