"""Defines the kernels that prepare, solve and store contacts, as soft constraints with Coulomb friction.

A manifold has four normal rows and three friction rows. All are functions of one relative twist at its origin, with the
normal part u_n and the friction part u_f (see `contact_jacobian`). Point i lies at (x_i, y_i) along the tangents, so
its normal speed is d_i·u_n with d_i = (1, y_i, −x_i). Only a `ContactJacobian` knows what the two sides are. Gaps are
divided by the length h of a substep, so the sweeps need no time step.
"""

from typing import Any

from jaxsleep._base.constants import (
    ARC_MOST,
    BIAS_RATE,
    BIAS_SPEED,
    FAR,
    FIRM_CHANGE,
    FIRM_RATE,
    IMPULSE_SCALE,
    NORMAL_ROUNDS,
    POINTS,
    SLENDER,
    WARM_GROWTH,
)
from jaxsleep._runtime.kernel import Groups, kernel
from jaxsleep._runtime.math import (
    Record,
    Scalar,
    Vec,
    basis,
    clip,
    cross,
    dot,
    field,
    least,
    maximum,
    minimum,
    most,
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
from jaxsleep._state.flags import PairFlag, has
from jaxsleep._state.manifold import WorldManifold, arc_acceleration, measure, touch_margin
from jaxsleep._state.mixing import MIXES
from jaxsleep._state.records import Load, Manifold, Material, Snapshot

_LEAST_ARM = 1e-6  # m; keeps the torsional row of a single point finite


class NormalRows(Record):
    """Holds the non-penetration constraints of a manifold, one for each point."""

    x: Vec = field(POINTS)  # m, along the tangents
    y: Vec = field(POINTS)
    gaps: Vec = field(POINTS)  # m/s, the gaps at the start of the step, divided by h
    arc_speeds: Vec = field(POINTS)  # m/s that each point's speed gains per substep by moving on an arc
    delassus: Vec = field(6)  # K_nn, symmetric
    kinematic: Vec = field(3)  # the part of u_n that static and kinematic sides cause

    def at_points(self, twist: Vec) -> Vec:
        """Computes each point's normal speed d_i·u_n from the normal part of a relative twist."""
        return self.y * twist[1] - self.x * twist[2] + twist[0]

    def resultant(self, impulses: Vec) -> Vec:
        """Computes the normal part of the impulse at the origin, Σ λ_i d_i."""
        return vec(total(impulses), dot(impulses, self.y), -dot(impulses, self.x))

    def center_of_pressure(self, impulses: Vec) -> tuple[Vec, Scalar, Scalar]:
        """Returns each point's fraction of the normal impulse, and the x and y of the centre of pressure."""
        weights = impulses * reciprocal(total(impulses))
        return weights, dot(weights, self.x), dot(weights, self.y)


class FrictionRows(Record):
    """Holds the friction constraints of a manifold: two tangential rows and one torsional row."""

    delassus: Vec = field(6)  # K_ff, symmetric
    coupling: Vec = field(3, 3)  # K_fn
    kinematic: Vec = field(3)  # the part of u_f that static and kinematic sides and a surface velocity cause
    coefficient: Scalar  # μ


class ContactImpulses(Record):
    """Holds the accumulated impulses of a manifold."""

    normal: Vec = field(POINTS)  # N s
    friction: Vec = field(3)  # N s along the tangents, and N m s about the normal through the origin


def kinematic_twist(jacobian: ContactJacobian, a: Snapshot, b: Snapshot) -> tuple[Vec, Vec]:
    """Returns the part of the relative twist that static and kinematic sides cause."""
    return jacobian.relative_twist(Vec(select(x.inverse_mass == 0, vec(*x.velocity, *x.spin), 0.0) for x in (a, b)))


def _firmness(old: Scalar, impulse: Scalar, a: Snapshot, b: Snapshot, substep: Scalar, world: Any) -> Scalar:
    """Updates a contact's firmness φ, which goes from 0 to 1 as its load nears that at which a tower buckles."""
    # The load is that of n = λ / (m |g| h) bodies, with the lighter one's mass m. A tower of n bodies buckles when its
    # slenderness S = n³ |g| h² / width reaches 2.9.
    #   φ ← clip(φ + FIRM_CHANGE (min(S / SLENDER, 4) − 1 − φ), 0, 1)
    gravity_speed = norm(world.gravity) * substep
    stack_height = minimum(ratio(impulse * maximum(a.inverse_mass, b.inverse_mass), gravity_speed), 1e6)
    slenderness = ratio(stack_height * stack_height * stack_height * gravity_speed * substep, minimum(a.width, b.width))
    # It follows slowly, because a firmer spring raises the load, which would raise the firmness again.
    return select(impulse > 0, clip(old + FIRM_CHANGE * (minimum(slenderness / SLENDER, 4.0) - 1 - old), 0.0, 1.0), 0.0)


def _rolling_velocity(manifold: Manifold, measured: WorldManifold, spin: Vec, warm: Load) -> Vec:
    """Computes the velocity of a round shape's centre of pressure along the plane, relative to its centre of mass.

    Forces act where that point will be in the middle of the step. At its present place they would lag, and feed any
    rocking.
    """
    # v = (1 − n nᵀ) (ω × c), where c is the mean of the points' centres of curvature, weighted by their loads.
    force, normal = total(warm.normal), measured.normal
    centers = Vec(lever + normal * radius for lever, radius in zip(measured.levers, manifold.radii, strict=True))
    velocity = cross(spin, select(force > 0, dot(centers, warm.normal * reciprocal(force)), centers[0]))
    return select(manifold.is_round, velocity - normal * dot(normal, velocity), 0.0)


@kernel(
    reads={
        "pair": "manifold flags impact_time warm material firmness",
        "sides": "snapshot",
        "world": "gravity dt",
        "solver": "inverse_inertia response",
        "lane": "first_splits second_splits has_impact jointed",
    },
    writes={"rows": "jacobian normal_rows friction_rows clearance exempt impulses", "pair": "firmness"},
    adds={"solver": "free impulse"},
)
def load_contact(
    jacobian_type: type[ContactJacobian],
    substeps: int,
    mix: str,
    rolls: bool,
    pair: Any,
    sides: Any,
    world: Any,
    lane: Any,
    solver: Any,
) -> Groups:
    """Builds the constraint rows of a manifold, and loads its warm start.

    `clearance` holds the gaps that the substeps start from. `exempt` is FAR for a point that flies towards an impact in
    a later step, and so must keep its speed.
    """
    # clearance_i = gap_i / h, and arc_speeds_i = h × (the acceleration of gap i on its arc).
    # Warm start from the last substep's force f:  λ = h f,  free ← free − M⁻¹ Jᵀ λ
    a, b = map(Snapshot.unpack, sides.snapshot)
    rate, substep = substeps * reciprocal(world.dt), world.dt / substeps
    manifold = Manifold.unpack(pair.manifold)
    measured = measure(manifold, a, b, select(has(pair.flags, PairFlag.HIT), maximum(pair.impact_time, 0.0), 0.0))
    axes = basis(measured.normal)
    # The friction rows act at the height of the deepest point.
    first = measured.levers[0]
    heights = Vec(
        select(gap < FAR / 2, dot(axes[0], r - first), 0.0)
        for gap, r in zip(measured.gaps, measured.levers, strict=True)
    )
    origin, warm = first + axes[0] * least(heights), Load.unpack(pair.warm * substep)
    # The arcs fade by 1 / (1 + (θ / ARC_MOST)⁴) with the turn θ per step. An impact changes the spins, so it has none.
    turn = (dot(a.spin, a.spin) + dot(b.spin, b.spin)) * (world.dt * world.dt / ARC_MOST**2)
    flatness = maximum(ratio(most(manifold.radii), 2 * b.radius), 1.0)  # the contact rolls this many times further
    turn = turn * flatness * flatness
    arc_weight = select(lane.has_impact, 0 * turn, reciprocal(1 + turn * turn))
    if rolls:
        ahead = _rolling_velocity(manifold, measured, b.spin, warm) * (0.5 * world.dt * arc_weight)
        origin = origin + ahead
    jacobian = jacobian_type.of(axes, vec(measured.between + origin, origin), a, b, solver)
    kinematic = kinematic_twist(jacobian, a, b)
    if rolls:  # the arcs already hold the speed that moving the origin adds
        kinematic = vec(kinematic[0][0] - dot(axes[0], cross(b.spin - a.spin, ahead)), *kinematic[0][1:]), kinematic[1]
    delassus = jacobian.delassus(vec(lane.first_splits, lane.second_splits))
    x, y = (Vec(dot(axis, lever - first) for lever in measured.levers) for axis in axes[1:])
    # If a point's straight path hits the plane but its pair has no impact, the true path misses, so the row is dropped.
    hits, margin = measured.hits(world), touch_margin(minimum(a.width, b.width))
    gaps = Vec(
        select(hit & ~has(pair.flags, PairFlag.HIT) & (gap > margin), FAR, gap * rate)
        for hit, gap in zip(hits, measured.gaps, strict=True)
    )
    # Between two free bodies, an arc that closes a gap would push with outdated levers, which adds energy.
    exact = manifold.is_round | (a.inverse_mass == 0) | (b.inverse_mass == 0)
    arcs = Vec(select(exact, x, maximum(x, 0.0)) for x in arc_acceleration(manifold, measured, a, b))
    arc_speeds = arcs * (substep * arc_weight)
    normal_rows = NormalRows(x, y, gaps, arc_speeds, delassus[0], kinematic[0])
    exempt = Vec(
        select(fast & ~hit, FAR + 0 * rate, 0.0) for fast, hit in zip(measured.closing_fast(world), hits, strict=True)
    )
    slip, friction = kinematic[1], MIXES[mix](a.friction, b.friction)
    if hasattr(pair, "material"):
        own = Material.unpack(pair.material)
        slip, friction = slip - vec(*axes[1:] @ own.velocity, 0.0), own.friction
    friction_rows = FrictionRows(delassus[2], delassus[1], slip, friction)

    _, center_x, center_y = normal_rows.center_of_pressure(warm.normal)
    along, across = axes[1:] @ warm.friction
    impulses = ContactImpulses(warm.normal, vec(along, across, warm.twist + center_x * across - center_y * along))
    warm_start = jacobian.apply_impulse("impulse", normal_rows.resultant(impulses.normal), impulses.friction)
    rows = {"jacobian": jacobian.pack(), "normal_rows": normal_rows.pack(), "friction_rows": friction_rows.pack()}
    rows |= {"clearance": gaps, "exempt": exempt}
    firmness = select(lane.jointed, 0 * rate, _firmness(pair.firmness, total(warm.normal), a, b, substep, world))
    return {
        "rows": rows | {"impulses": impulses.pack()},
        "pair": {"firmness": firmness},
        "solver": {"free": -warm_start.pop("twist")} | warm_start,
    }


def _solve_normal(rows: NormalRows, twist: Vec, old: Vec, biases: Vec, impulse_scale: float = 0) -> Vec:
    """Runs projected Gauss-Seidel over the points, so that no `speed + bias` stays negative."""
    # With the impulse scale s, the bias b_i and the effective mass m_i = 1 / (d_iᵀ K_nn d_i):
    #   λ_i ← max(0, (1 − s) (λ_i − m_i (d_i·u_n + b_i))),  u_n ← u_n + K_nn d_i Δλ_i
    directions = [vec(1.0, y, -x) for x, y in zip(rows.x, rows.y, strict=True)]
    responses = [symmetric(rows.delassus) @ direction for direction in directions]
    masses = [reciprocal(dot(d, r)) for d, r in zip(directions, responses, strict=True)]
    new = list(old)
    for i in list(range(POINTS)) * NORMAL_ROUNDS:
        trial = new[i] - masses[i] * (dot(directions[i], twist) + biases[i])
        trial = maximum(trial * (1 - impulse_scale) if impulse_scale else trial, 0.0)
        twist, new[i] = twist + responses[i] * (trial - new[i]), trial
    return Vec(new)


def _solve_friction(normal_rows: NormalRows, rows: FrictionRows, twist: Vec, old: Vec, normal: Vec) -> Vec:
    """Solves Coulomb friction at the centre of pressure. Force and torque share one limit, as under a real patch."""
    # The centre of pressure is (x, y), and ρ is the root mean square distance of the load from it. There, the impulse F
    # and the twist u = u_f become
    #   z = (F₀, F₁, (F₂ − x F₁ + y F₀) / ρ),  w = (u₀ − y u₂, u₁ + x u₂, ρ u₂)
    # With K_ff moved there too, and m = 1 / max(K₀₀ + |K₀₁|, K₁₁ + |K₀₁|, ρ² K₂₂):
    #   z ← z − m w, projected onto the ball |z| ≤ μ Σ λ_i
    weights, x, y = normal_rows.center_of_pressure(normal)
    arm = root(
        dot(weights, (normal_rows.x - x) * (normal_rows.x - x) + (normal_rows.y - y) * (normal_rows.y - y))
        + _LEAST_ARM**2
    )
    limit = rows.coefficient * total(normal)
    xx, yy, zz, xy, xz, yz = rows.delassus
    shear = abs(xy + x * xz - y * yz - x * y * zz)
    # One mass for all three rows makes sliding friction oppose the motion exactly.
    mass = reciprocal(most((xx - y * (2 * xz - y * zz) + shear, yy + x * (2 * yz + x * zz) + shear, arm * arm * zz)))
    torque = clip(ratio(old[2] - x * old[1] + y * old[0], arm), -limit, limit)
    trial = vec(old[0], old[1], torque) - vec(twist[0] - y * twist[2], twist[1] + x * twist[2], arm * twist[2]) * mass
    size = norm(trial)
    along, across, torque = trial * select(size < limit, 1.0, ratio(limit, size))
    return vec(along, across, torque * arm + x * across - y * along)


def _gaps(jacobian: ContactJacobian, rows: NormalRows, clearance: Vec, solver: Any, lane: Any) -> Vec:
    """Computes the present gaps, divided by h, without running collision detection again."""
    # After k substeps: g_i = clearance_i + d_i·(J travel + k kinematic) + arc_speeds_i k² / 2
    straight = clearance + rows.at_points(jacobian.relative_twist(solver.travel)[0] + rows.kinematic * lane.elapsed)
    return straight + rows.arc_speeds * (0.5 * lane.elapsed * lane.elapsed)


def sweep_with_friction(
    jacobian_type: type[ContactJacobian], impulse_table: str, rows: Any, solver: Any, old: ContactImpulses, biases: Vec
) -> tuple[ContactImpulses, dict[str, Vec]]:
    """Solves a manifold's normal rows and then its friction rows. Returns the impulses, and what to add to `solver`."""
    # Friction sees the new normal impulses: u_f ← u_f + K_fn Σ Δλ_i d_i. Then V ← V + M⁻¹ Jᵀ Δλ.
    jacobian = jacobian_type.unpack(rows.jacobian)
    normal_rows, friction_rows = NormalRows.unpack(rows.normal_rows), FrictionRows.unpack(rows.friction_rows)
    normal_twist, slip = jacobian.relative_twist(solver.twist)
    normal = _solve_normal(normal_rows, normal_twist + normal_rows.kinematic, old.normal, biases)
    resultant = normal_rows.resultant(normal - old.normal)
    slip = slip + friction_rows.kinematic + friction_rows.coupling @ resultant
    friction = _solve_friction(normal_rows, friction_rows, slip, old.friction, normal)
    return ContactImpulses(normal, friction), jacobian.apply_impulse(impulse_table, resultant, friction - old.friction)


def _soft_sweep(
    jacobian_type: type[ContactJacobian],
    rate: float,
    impulse_scale: float,
    blend: Scalar,
    rows: Any,
    solver: Any,
    lane: Any,
) -> Groups:
    """Solves the normal rows as soft constraints, and applies the fraction `blend` of the change, or all for `None`."""
    # After k substeps, with the bias rate β, a gap is speculative and an overlap is pushed out:
    #   b_i = (g_i if g_i > 0, else max(β g_i, −BIAS_SPEED)) + arc_speeds_i (k + ½)
    jacobian = jacobian_type.unpack(rows.jacobian)
    normal_rows, old = NormalRows.unpack(rows.normal_rows), ContactImpulses.unpack(rows.impulses)
    gaps = _gaps(jacobian, normal_rows, rows.clearance, solver, lane)
    biases = Vec(select(gap > 0, gap, maximum(rate * gap, -BIAS_SPEED)) for gap in gaps)
    biases = biases + normal_rows.arc_speeds * (lane.elapsed + 0.5)
    # The impulse scale acts across a gap too. Otherwise gaps would close exactly, and rounding would switch it on.
    normal = _solve_normal(
        normal_rows, jacobian.relative_twist(solver.twist)[0] + normal_rows.kinematic, old.normal, biases, impulse_scale
    )
    normal = normal if blend is None else old.normal + (normal - old.normal) * blend
    change = jacobian.apply_impulse("impulse", normal_rows.resultant(normal - old.normal))
    return {"rows": {"impulses": old.replace(normal=normal).pack()}, "solver": change}


_SOFT_READS = {"rows": "jacobian normal_rows clearance impulses", "solver": "twist travel", "lane": "elapsed"}


@kernel(reads=_SOFT_READS, writes={"rows": "impulses"}, adds={"solver": "twist impulse"})
def solve_biased(jacobian_type: type[ContactJacobian], rows: Any, solver: Any, lane: Any) -> Groups:
    """Runs the biased sweep, in which overlaps act as springs and gaps may close. Friction here would topple stacks."""
    # The equations of `_soft_sweep` and `_solve_normal` hold, with β = BIAS_RATE and s = IMPULSE_SCALE.
    return _soft_sweep(jacobian_type, BIAS_RATE, IMPULSE_SCALE, None, rows, solver, lane)


@kernel(reads=_SOFT_READS | {"pair": "firmness"}, writes={"rows": "impulses"}, adds={"solver": "twist impulse"})
def solve_stiffening(jacobian_type: type[ContactJacobian], rows: Any, solver: Any, pair: Any, lane: Any) -> Groups:
    """Runs a further biased sweep for contacts under a large load. Each such sweep adds as much stiffness."""
    # λ ← λ + φ (λ* − λ), where φ is the firmness and λ* the result of a biased sweep with β = FIRM_RATE and s = 0.
    return _soft_sweep(jacobian_type, FIRM_RATE, 0, pair.firmness, rows, solver, lane)


@kernel(
    reads={
        "rows": "jacobian normal_rows friction_rows clearance exempt impulses",
        "solver": "twist travel",
        "lane": "elapsed",
    },
    writes={"rows": "impulses"},
    adds={"rows": "total", "solver": "twist impulse"},
)
def relax(jacobian_type: type[ContactJacobian], rows: Any, solver: Any, lane: Any) -> Groups:
    """Runs the relaxation sweep, which has friction but no springs, and so removes the energy that they added."""
    # After k substeps, this one included: b_i = max(g_i, 0) + arc_speeds_i (k − ½) + exempt_i, and s = 0.
    normal_rows = NormalRows.unpack(rows.normal_rows)
    gaps = _gaps(jacobian_type.unpack(rows.jacobian), normal_rows, rows.clearance, solver, lane)
    biases = Vec(maximum(gap, 0.0) for gap in gaps)
    biases = biases + normal_rows.arc_speeds * (lane.elapsed - 0.5) + rows.exempt
    impulses, change = sweep_with_friction(
        jacobian_type, "impulse", rows, solver, ContactImpulses.unpack(rows.impulses), biases
    )
    return {"rows": {"impulses": impulses.pack(), "total": impulses.pack()}, "solver": change}


@kernel(
    reads={"rows": "jacobian normal_rows impulses total", "pair": "warm", "world": "gravity dt", "lane": "has_impact"},
    writes={"pair": "warm load"},
)
def store_contact(
    jacobian_type: type[ContactJacobian], substeps: int, rows: Any, pair: Any, world: Any, lane: Any
) -> Groups:
    """Stores a manifold's impulses as forces, with friction in the world frame and at the centre of pressure."""
    # warm = λ / h for the last substep, and load = Σ λ / dt over all substeps and impact waves.
    axes, normal_rows = jacobian_type.unpack(rows.jacobian).axes, NormalRows.unpack(rows.normal_rows)

    def load(impulses: ContactImpulses) -> Vec:
        (along, across, torque), (_, x, y) = impulses.friction, normal_rows.center_of_pressure(impulses.normal)
        return Load(impulses.normal, axes[1] * along + axes[2] * across, torque - x * across + y * along).pack()

    warm = load(ContactImpulses.unpack(rows.impulses)) * (substeps * reciprocal(world.dt))
    # The rest of an impact that the substeps absorbed is no lasting force, and would throw a heavy body back. So after
    # an impact, the normal force is at most WARM_GROWTH (f + |g| / K_nn[0, 0]), with the last step's force f.
    force, before = total(warm[:POINTS]), total(pair.warm[:POINTS])
    allowed = WARM_GROWTH * (before + ratio(norm(world.gravity), normal_rows.delassus[0]))
    warm = warm * select(lane.has_impact & (force > allowed), ratio(allowed, force), 1.0)
    return {"pair": {"warm": warm, "load": load(ContactImpulses.unpack(rows.total)) * reciprocal(world.dt)}}
