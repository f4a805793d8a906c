"""Defines the kernels for compliant contacts, which give way as those of a model file do; see `compliance`.

Each point of a manifold has three rows, and a friction cone of its own. Its tangential impulses are divided by their
coefficients of friction and its tangential speeds multiplied by them, so the cone has a slope of 1. In those units,
the impulses λ minimise λᵀ (W + R) λ / 2 + λ · (u − target) within the cone, for the Delassus matrix W and the speeds u
that the point would have without them. Nothing acts before a gap has closed, so these contacts have no impacts.
"""

import math
from collections.abc import Callable
from typing import Any

from jax import lax

from jaxsleep._base.constants import FAR, LEAST_GIVE, NORMAL_ROUNDS, POINTS, ROUNDING_DEPTH, STACK_SWEEPS, STACKED_LOAD
from jaxsleep._runtime.kernel import Groups, Kernel, kernel
from jaxsleep._runtime.math import (
    Record,
    Scalar,
    Vec,
    all_of,
    clip,
    dot,
    field,
    inverse,
    least,
    maximum,
    minimum,
    norm,
    ratio,
    reciprocal,
    root,
    select,
    symmetric,
    total,
    vec,
)
from jaxsleep._solver.contact_jacobian import ContactJacobian
from jaxsleep._solver.contact_solver import ContactImpulses, FrictionRows, NormalRows, kinematic_twist
from jaxsleep._state.compliance import Compliance, mixed_contact
from jaxsleep._state.manifold import contact_axes, measure
from jaxsleep._state.records import Load, Manifold, Material, Snapshot


class CompliantRows(Record):
    """Holds what a manifold's points share."""

    compliance: Vec = field(Compliance.size())  # its weight gives the R of an edge of a pyramid, or of a cone's normal
    slopes: Vec = field(2)  # the coefficients of friction along the tangents
    friction_give: Scalar  # the R of an elliptic cone's tangents, over that of its normal
    stiffness: Scalar  # k h²
    damping: Scalar  # b h
    substep: Scalar
    least_give: Scalar


class PointTargets(Record):
    """Holds the constraints of a manifold's points for one substep."""

    speeds: Vec = field(POINTS, 3)  # the first is -FAR across a gap
    give: Vec = field(POINTS)


def _at_point(x: Scalar, y: Scalar, slopes: Vec, normal: Vec, slip: Vec) -> Vec:
    """Computes a point's speeds from the relative twist at the origin."""
    along, across = slip[0] - y * slip[2], slip[1] + x * slip[2]
    return vec(normal[0] + y * normal[1] - x * normal[2], along * slopes[0], across * slopes[1])


def _at_origin(x: Scalar, y: Scalar, slopes: Vec, impulse: Vec) -> tuple[Vec, Vec]:
    """Computes the normal part and the friction part of a point's impulse, which is the transpose of that."""
    along, across = impulse[1] * slopes[0], impulse[2] * slopes[1]
    return vec(impulse[0], y * impulse[0], -x * impulse[0]), vec(along, across, x * across - y * along)


def _summed(rows: NormalRows, slopes: Vec, impulses: Vec) -> ContactImpulses:
    friction = (_at_origin(x, y, slopes, own)[1] for x, y, own in zip(rows.x, rows.y, impulses, strict=True))
    return ContactImpulses(impulses.T[0], total(friction))


def _clamped(elliptic: bool, impulse: Vec) -> Vec:
    """Scales a point's friction down until it lies in the cone."""
    size = norm(impulse[1:]) if elliptic else abs(impulse[1]) + abs(impulse[2])
    return vec(impulse[0], *impulse[1:] * select(size > impulse[0], ratio(impulse[0], size), 1.0))


def _is_stacked(force: Scalar, a: Snapshot, b: Snapshot, gravity: Vec) -> Scalar:
    """Returns whether a contact joins two free bodies, or carries more than one."""
    heavy = force * maximum(a.inverse_mass, b.inverse_mass) > STACKED_LOAD * norm(gravity)
    return heavy | ((force > 0) & (minimum(a.inverse_mass, b.inverse_mass) > 0))


def _bouncing(restitution: Scalar, stiffness: Scalar, damping: Scalar) -> Scalar:
    """Returns the damping with which a spring has this restitution, if there is any."""
    # The damping ratio is ζ = −ln e / √(π² + ln² e), and −ln e is close to 4 (1 − √e) / (1 + √e).
    decay = 4 * ratio(1 - root(restitution), 1 + root(restitution))
    return select(restitution > 0, 2 * decay * root(ratio(stiffness, math.pi**2 + decay * decay)), damping)


@kernel(
    reads={
        "pair": "manifold warm material",
        "sides": "snapshot",
        "geoms": "surface contact",
        "world": "dt gravity",
        "solver": "inverse_inertia response",
        "lane": "first_splits second_splits jointed",
    },
    writes={"rows": "jacobian normal_rows friction_rows compliant_rows points impulses", "pair": "firmness"},
    adds={"solver": "free impulse"},
)
def load_compliant(
    jacobian_type: type[ContactJacobian],
    substeps: int,
    elliptic: bool,
    pair: Any,
    sides: Any,
    geoms: Any,
    world: Any,
    lane: Any,
    solver: Any,
) -> Groups:
    """Builds the constraint rows of a manifold, and loads its warm start. They act halfway between the surfaces."""
    (a, b), substep = map(Snapshot.unpack, sides.snapshot), world.dt / substeps
    manifold, material, mixed = Manifold.unpack(pair.manifold), Material.unpack(pair.material), mixed_contact(geoms)
    measured, compliance = measure(manifold, a, b), mixed.compliance
    axes, first = contact_axes(manifold, measured.normal, measured.levers), measured.levers[0]
    deepest = least(measured.gaps)
    origin = first + axes[0] * select(deepest < FAR / 2, 0.5 * (deepest - compliance.margin) - measured.gaps[0], 0.0)
    jacobian = jacobian_type.of(axes, vec(measured.between + origin, origin), a, b, solver)
    kinematic, delassus = kinematic_twist(jacobian, a, b), jacobian.delassus(vec(lane.first_splits, lane.second_splits))
    x, y = (Vec(dot(axis, lever - first) for lever in measured.levers) for axis in axes[1:])
    normal_rows = NormalRows(x, y, measured.gaps * reciprocal(substep), 0 * x, delassus[0], kinematic[0])
    slip, mu = kinematic[1] - vec(*axes[1:] @ material.velocity, 0.0), material.friction

    # A pyramid has 2 (dimension − 1) edges with R = 2 μ² (1 + μ²) R₀ / impratio. Four of them stand for all here.
    ratio_of_gives = select(mu > 0, ratio(mu * mu, mixed.friction_impedance), 1.0)
    edge = select(mu > 0, ratio_of_gives * (1 + mu * mu) * ratio(4.0, maximum(mixed.dimension, 3.0) - 1), 4.0)
    stiffness, damping = compliance.gains(world.dt)
    damping = _bouncing(material.restitution, stiffness, damping)
    compliance = compliance if elliptic else compliance.replace(weight=compliance.weight * edge)
    slopes = vec(mu, mu * mixed.anisotropy)
    # Along a direction in which a link cannot move, the impulse would otherwise grow from step to step.
    square = maximum(*(select(side.inverse_mass > 0, side.radius**2, 0.0) for side in (a, b)))
    (along_normal, *tilting), (*sliding, twisting) = delassus[0][:3], delassus[2][:3]
    least_give = lax.stop_gradient(LEAST_GIVE * (along_normal + total(sliding) + square * (total(tilting) + twisting)))
    gains = stiffness * substep**2, damping * substep
    own = CompliantRows(compliance.pack(), slopes, ratio_of_gives, *gains, substep, least_give)

    # The points share the last step's friction, and its twist, as they shared the pressure.
    warm = Load.unpack(pair.warm * substep)
    weights, center_x, center_y = normal_rows.center_of_pressure(warm.normal)
    (along, across), arms = axes[1:] @ warm.friction, (x - center_x, y - center_y)
    twist = ratio(warm.twist, dot(weights, arms[0] * arms[0] + arms[1] * arms[1]), 1e-10)
    shares = (arms[1] * -twist + along) * reciprocal(slopes[0]), (arms[0] * twist + across) * reciprocal(slopes[1])
    points = Vec(_clamped(elliptic, x) for x in vec(warm.normal, *(share * weights for share in shares)).T)
    impulses = _summed(normal_rows, slopes, points)
    warm_start = jacobian.apply_impulse("impulse", normal_rows.resultant(impulses.normal), impulses.friction)
    rows: dict[str, Any] = {"jacobian": jacobian, "normal_rows": normal_rows, "compliant_rows": own}
    rows |= {"impulses": impulses, "friction_rows": FrictionRows(delassus[2], delassus[1], slip, mu)}
    stacked = ~lane.jointed & _is_stacked(total(Load.unpack(pair.warm).normal), a, b, world.gravity)
    return {
        "rows": {name: record.pack() for name, record in rows.items()} | {"points": Vec(x for p in points for x in p)},
        "pair": {"firmness": lax.stop_gradient(select(stacked, minimum(1.25 * own.damping, 1.0), 0.0))},
        "solver": {"free": -warm_start.pop("twist")} | warm_start,
    }


_ROWS = "jacobian normal_rows friction_rows compliant_rows"


def _unpacked(jacobian_type: type[ContactJacobian], rows: Any) -> tuple[Any, NormalRows, FrictionRows, CompliantRows]:
    return (
        jacobian_type.unpack(rows.jacobian),
        NormalRows.unpack(rows.normal_rows),
        FrictionRows.unpack(rows.friction_rows),
        CompliantRows.unpack(rows.compliant_rows),
    )


@kernel(reads={"rows": _ROWS, "solver": "twist travel", "lane": "elapsed"}, writes={"rows": "point_targets"})
def aim(jacobian_type: type[ContactJacobian], rows: Any, solver: Any, lane: Any) -> Groups:
    """Sets the speeds that the points aim at, from their gaps and speeds at the start of a substep."""
    # target = (1 − b h) u − k h d g, with the gap g along the normal only
    jacobian, normal_rows, friction_rows, own = _unpacked(jacobian_type, rows)
    (normal, slip), compliance = jacobian.relative_twist(solver.twist), Compliance.unpack(own.compliance)
    travel = jacobian.relative_twist(solver.travel)[0] + normal_rows.kinematic * lane.elapsed
    twist = normal + normal_rows.kinematic, slip + friction_rows.kinematic

    def target(x: Scalar, y: Scalar, gap: Scalar) -> Vec:
        depth = minimum(gap + ratio(ROUNDING_DEPTH, own.substep), 0.0)
        closed = depth < 0
        impedance, kept = compliance.impedance(depth * own.substep), _at_point(x, y, own.slopes, *twist)
        kept = kept * (1 - own.damping)
        speeds = vec(select(closed, kept[0] - own.stiffness * impedance * depth, -FAR), *kept[1:])
        return vec(speeds, maximum(compliance.give(impedance), own.least_give))

    gaps = normal_rows.gaps + normal_rows.at_points(travel)
    return {"rows": {"point_targets": PointTargets(*Vec(map(target, normal_rows.x, normal_rows.y, gaps)).T).pack()}}


def _in_pyramid(delassus: Vec, give: Scalar, impulse: Vec, lacking: Vec) -> Vec:
    """Runs projected Gauss-Seidel over the four edges (1, ±1, 0) and (1, 0, ±1), from their least-squares shares."""
    first = clip(0.5 * impulse[0], abs(impulse[1]), maximum(impulse[0] - abs(impulse[2]), abs(impulse[1])))
    edges = [(j, side) for j in (1, 2) for side in (1, -1)]
    shares = {(j, side): 0.5 * ((first if j == 1 else impulse[0] - first) + side * impulse[j]) for j, side in edges}
    for j, side in edges * 2:
        response = delassus[0] + delassus[j] * side
        mass = reciprocal(response[0] + side * response[j] + give)
        new = maximum(shares[j, side] + mass * (lacking[0] + side * lacking[j] - give * shares[j, side]), 0.0)
        lacking, shares[j, side] = lacking - response * (new - shares[j, side]), new
    return vec(total(shares.values()), *(shares[j, 1] - shares[j, -1] for j in (1, 2)))


def _in_cone(matrix: Vec, impulse: Vec, residual: Vec) -> Vec:
    """Takes steps of projected gradient descent, in a diagonal metric that bounds the `matrix` W + R."""
    coupling = ratio(norm(matrix[0][1:]), root(matrix[0][0] * maximum(matrix[1][1], matrix[2][2])))
    normal = matrix[0][0] * (1 + coupling)
    tangent = maximum(matrix[1][1], matrix[2][2]) * (1 + coupling) + abs(matrix[1][2])
    for _ in range(3):
        height, slip = impulse[0] + ratio(residual[0], normal), impulse[1:] + residual[1:] * reciprocal(tangent)
        size = norm(slip)
        rim = maximum(ratio(normal * height + tangent * size, normal + tangent), 0.0)
        new = select(size < height, vec(height, *slip), vec(rim, *slip * ratio(rim, size)))
        impulse, residual = new, residual - matrix @ (new - impulse)
    return impulse


def _point_solver(elliptic: bool, delassus: Vec, give: Scalar, ratio_of_gives: Scalar) -> Callable[[Vec, Vec], Vec]:
    """Returns the function from a point's impulse and the speeds that it lacks to a better impulse.

    That is exact if the point sticks.
    """
    gives = vec(give, *[give * ratio_of_gives] * 2) if elliptic else vec(0.25 * give, *[0.5 * give] * 2)
    matrix = Vec(Vec(x + gives[i] if i == j else x for j, x in enumerate(row)) for i, row in enumerate(delassus))
    scales = Vec(lax.stop_gradient(reciprocal(root(matrix[i][i]))) for i in range(3))
    masses = inverse(Vec(row * scales * scale for row, scale in zip(matrix, scales, strict=True)))

    def improved(impulse: Vec, lacking: Vec) -> Vec:
        residual = lacking - gives * impulse
        stuck = impulse + (masses @ (residual * scales)) * scales
        if elliptic:
            return select(norm(stuck[1:]) < stuck[0], stuck, _in_cone(matrix, impulse, residual))
        inside = all_of(2 * abs(x) < stuck[0] for x in stuck[1:])
        return select(inside, stuck, _in_pyramid(delassus, give, impulse, lacking))

    return improved


def _sweep(
    jacobian_type: type[ContactJacobian], elliptic: bool, last: bool, rows: Any, solver: Any, acts: Scalar = True
) -> Groups:
    jacobian, normal_rows, friction_rows, own = _unpacked(jacobian_type, rows)
    targets, (normal, slip) = PointTargets.unpack(rows.point_targets), jacobian.relative_twist(solver.twist)
    twist = vec(normal + normal_rows.kinematic, slip + friction_rows.kinematic)
    k_nn, k_fn, k_ff = symmetric(normal_rows.delassus), friction_rows.coupling, symmetric(friction_rows.delassus)

    def prepared(x: Scalar, y: Scalar, give: Scalar) -> tuple[Vec, Any]:
        along, across = vec(1.0, 0.0, -y) * own.slopes[0], vec(0.0, 1.0, x) * own.slopes[1]
        responses = vec(
            vec(k_nn @ vec(1.0, y, -x), k_fn @ vec(1.0, y, -x)), *(vec(k_fn.T @ t, k_ff @ t) for t in (along, across))
        )
        delassus = Vec(_at_point(x, y, own.slopes, *response) for response in responses)
        return responses, _point_solver(elliptic, delassus, give, own.friction_give)

    points = [rows.points[3 * i : 3 * i + 3] for i in range(POINTS)]
    solvers = list(map(prepared, normal_rows.x, normal_rows.y, targets.give))
    for i in list(range(POINTS)) * NORMAL_ROUNDS:
        (responses, improved), closed = solvers[i], targets.speeds[i][0] > -FAR / 2
        lacking = targets.speeds[i] - _at_point(normal_rows.x[i], normal_rows.y[i], own.slopes, *twist)
        new = select(closed, improved(points[i], select(closed, lacking, 0.0)), 0.0)
        twist, points[i] = twist + total(r * x for r, x in zip(responses, new - points[i], strict=True)), new
    if acts is not True:
        points = [select(acts, point, rows.points[3 * i : 3 * i + 3]) for i, point in enumerate(points)]
    old, impulses = ContactImpulses.unpack(rows.impulses), _summed(normal_rows, own.slopes, Vec(points))
    change = normal_rows.resultant(impulses.normal - old.normal), impulses.friction - old.friction
    stored = {"points": Vec(x for point in points for x in point), "impulses": impulses.pack()}
    return {
        "rows": stored | ({"total": impulses.pack()} if last else {}),
        "solver": jacobian.apply_impulse("impulse", *change),
    }


def solve_compliant(jacobian_type: type[ContactJacobian], elliptic: bool, last: bool) -> Kernel:
    """Makes one sweep. The `last` of a substep adds its impulses to those of the step."""
    return kernel(
        reads={"rows": _ROWS + " point_targets points impulses", "solver": "twist"},
        writes={"rows": "points impulses"},
        adds={"rows": "total" * last, "solver": "twist impulse"},
    )(_sweep).given(jacobian_type, elliptic, last)


@kernel(
    reads={"rows": _ROWS + " point_targets points impulses", "solver": "twist", "pair": "firmness", "lane": "sweep"},
    writes={"rows": "points impulses unsettled"},
    adds={"solver": "twist impulse"},
)
def solve_stacked(
    jacobian_type: type[ContactJacobian], elliptic: bool, rows: Any, solver: Any, pair: Any, lane: Any
) -> Groups:
    """Runs one of the further sweeps of a stack. Each contact takes the fraction of them that its firmness says."""
    left = pair.firmness * STACK_SWEEPS - lane.sweep
    new = _sweep(jacobian_type, elliptic, False, rows, solver, left > 0)
    return new | {"rows": new["rows"] | {"unsettled": vec((left > 1).astype(left.dtype))}}
