"""The kernels for contacts.

All seven rows of a manifold are functions of one relative twist, taken at its origin. Its *pressing* half is the
speed along the normal and the two rates of tilt, and its *sliding* half the two tangential speeds and the spin about
the normal. Only a `ContactJacobian` knows what the two sides are. Lengths along the normal are divided by the length
of a substep, so the sweeps need no time step.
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
from jaxsleep._state.manifold import Measure, measure, swing, touch_margin
from jaxsleep._state.mixing import MIXES
from jaxsleep._state.records import Load, Manifold, Material, Snapshot

_LEAST_ARM = 1e-6  # m; keeps the twist row of a single point finite


class Pressing(Record):
    x: Vec = field(POINTS)  # m, along the tangents
    y: Vec = field(POINTS)
    gaps: Vec = field(POINTS)
    swings: Vec = field(POINTS)  # m/s, what turning adds to their speeds in each substep
    compliance: Vec = field(6)
    drift: Vec = field(3)  # the relative twist that static and kinematic sides cause

    def at_points(self, pressing: Vec) -> Vec:
        return self.y * pressing[1] - self.x * pressing[2] + pressing[0]

    def resultant(self, impulses: Vec) -> Vec:
        return vec(total(impulses), dot(impulses, self.y), -dot(impulses, self.x))

    def center(self, impulses: Vec) -> tuple[Vec, Scalar, Scalar]:
        """The share of each point, and the centre of pressure."""
        weights = impulses * reciprocal(total(impulses))
        return weights, dot(weights, self.x), dot(weights, self.y)


class Sliding(Record):
    compliance: Vec = field(6)
    coupling: Vec = field(3, 3)
    drift: Vec = field(3)
    friction: Scalar


class Impulses(Record):
    normal: Vec = field(POINTS)  # N s
    sliding: Vec = field(3)  # about the origin


def _firmness(old: Scalar, impulse: Scalar, a: Snapshot, b: Snapshot, substep: Scalar, world: Any) -> Scalar:
    """From 0 to 1 as a contact's load nears that at which a tower of n bodies buckles: n³ g h² / width is 2.9 there."""
    fall = norm(world.gravity) * substep
    storeys = minimum(ratio(impulse * maximum(a.inverse_mass, b.inverse_mass), fall), 1e6)
    slenderness = ratio(storeys * storeys * storeys * fall * substep, minimum(a.width, b.width))
    # It follows slowly, or a firmer spring would raise the load, and that the firmness.
    return select(impulse > 0, clip(old + FIRM_CHANGE * (minimum(slenderness / SLENDER, 4.0) - 1 - old), 0.0, 1.0), 0.0)


def _roll(manifold: Manifold, measured: Measure, spin: Vec, warm: Load) -> Vec:
    """How fast the centre of pressure moves along the plane as a round shape turns, against its centre of mass.

    Forces act where it will be in the middle of the step. Where it is now, they would lag, and feed any rocking.
    """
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
        "lane": "first_share second_share struck jointed",
    },
    writes={"rows": "link pressing sliding clearance exempt impulses", "pair": "firmness"},
    adds={"solver": "free impulse"},
)
def load_contact(
    form: type[ContactJacobian],
    substeps: int,
    mix: str,
    rolls: bool,
    pair: Any,
    sides: Any,
    world: Any,
    lane: Any,
    solver: Any,
) -> Groups:
    """`clearance` is the gaps that the substeps see. `exempt` is FAR for a point that flies towards an impact in a
    later step, and so must keep its speed.
    """
    a, b = map(Snapshot.unpack, sides.snapshot)
    rate, substep = substeps * reciprocal(world.dt), world.dt / substeps
    manifold = Manifold.unpack(pair.manifold)
    measured = measure(manifold, a, b, select(has(pair.flags, PairFlag.HIT), maximum(pair.impact_time, 0.0), 0.0))
    axes = basis(measured.normal)
    # The tangential rows act at the height of the deepest point.
    first = measured.levers[0]
    heights = Vec(
        select(gap < FAR / 2, dot(axes[0], r - first), 0.0)
        for gap, r in zip(measured.gaps, measured.levers, strict=True)
    )
    origin, warm = first + axes[0] * least(heights), Load.unpack(pair.warm * substep)
    # An impact changes the spins, and the arcs with them.
    turn = (dot(a.spin, a.spin) + dot(b.spin, b.spin)) * (world.dt * world.dt / ARC_MOST**2)
    flatness = maximum(ratio(most(manifold.radii), 2 * b.radius), 1.0)  # the contact rolls so much further
    turn = turn * flatness * flatness
    arcs = select(lane.struck, 0 * turn, reciprocal(1 + turn * turn))
    if rolls:
        ahead = _roll(manifold, measured, b.spin, warm) * (0.5 * world.dt * arcs)
        origin = origin + ahead
    link = form.of(axes, vec(measured.between + origin, origin), a, b, solver)
    drift = link.relative(Vec(select(side.inverse_mass == 0, vec(*side.velocity, *side.spin), 0.0) for side in (a, b)))
    if rolls:  # the swings already have what that adds to the speeds
        drift = vec(drift[0][0] - dot(axes[0], cross(b.spin - a.spin, ahead)), *drift[0][1:]), drift[1]
    compliance = link.compliance(vec(lane.first_share, lane.second_share))
    x, y = (Vec(dot(axis, lever - first) for lever in measured.levers) for axis in axes[1:])
    # Where a line meets the plane in a pair without an impact, the true path passes by.
    hits, margin = measured.hits(world), touch_margin(minimum(a.width, b.width))
    gaps = Vec(
        select(hit & ~has(pair.flags, PairFlag.HIT) & (gap > margin), FAR, gap * rate)
        for hit, gap in zip(hits, measured.gaps, strict=True)
    )
    # Between two free bodies, an arc that closes a gap would push with outdated levers, which adds energy.
    exact = manifold.is_round | (a.inverse_mass == 0) | (b.inverse_mass == 0)
    swings = Vec(select(exact, x, maximum(x, 0.0)) for x in swing(manifold, measured, a, b)) * (substep * arcs)
    pressing = Pressing(x, y, gaps, swings, compliance[0], drift[0])
    exempt = Vec(
        select(fast & ~hit, FAR + 0 * rate, 0.0) for fast, hit in zip(measured.closing_fast(world), hits, strict=True)
    )
    slip, friction = drift[1], MIXES[mix](a.friction, b.friction)
    if hasattr(pair, "material"):
        own = Material.unpack(pair.material)
        slip, friction = slip - vec(*axes[1:] @ own.velocity, 0.0), own.friction
    sliding = Sliding(compliance[2], compliance[1], slip, friction)

    _, center_x, center_y = pressing.center(warm.normal)
    along, across = axes[1:] @ warm.friction
    impulses = Impulses(warm.normal, vec(along, across, warm.twist + center_x * across - center_y * along))
    warm_start = link.respond("impulse", pressing.resultant(impulses.normal), impulses.sliding)
    rows = {"link": link.pack(), "pressing": pressing.pack(), "sliding": sliding.pack()}
    rows |= {"clearance": gaps, "exempt": exempt}
    firmness = select(lane.jointed, 0 * rate, _firmness(pair.firmness, total(warm.normal), a, b, substep, world))
    return {
        "rows": rows | {"impulses": impulses.pack()},
        "pair": {"firmness": firmness},
        "solver": {"free": -warm_start.pop("twist")} | warm_start,
    }


def _solve_normal(rows: Pressing, twist: Vec, old: Vec, biases: Vec, leak: float = 0) -> Vec:
    """Gauss-Seidel over the points: the impulses that keep each `speed + bias` from being negative."""
    directions = [vec(1.0, y, -x) for x, y in zip(rows.x, rows.y, strict=True)]
    responses = [symmetric(rows.compliance) @ direction for direction in directions]
    masses = [reciprocal(dot(d, r)) for d, r in zip(directions, responses, strict=True)]
    new = list(old)
    for i in list(range(POINTS)) * NORMAL_ROUNDS:
        wanted = new[i] - masses[i] * (dot(directions[i], twist) + biases[i])
        wanted = maximum(wanted * (1 - leak) if leak else wanted, 0.0)
        twist, new[i] = twist + responses[i] * (wanted - new[i]), wanted
    return Vec(new)


def _solve_friction(pressing: Pressing, rows: Sliding, twist: Vec, old: Vec, normal: Vec) -> Vec:
    """Friction at the centre of pressure. Force and twisting torque share one limit, as they do under a real patch."""
    weights, x, y = pressing.center(normal)
    arm = root(dot(weights, (pressing.x - x) * (pressing.x - x) + (pressing.y - y) * (pressing.y - y)) + _LEAST_ARM**2)
    limit = rows.friction * total(normal)
    xx, yy, zz, xy, xz, yz = rows.compliance
    shear = abs(xy + x * xz - y * yz - x * y * zz)
    # One mass for all three rows makes sliding friction oppose the motion exactly.
    mass = reciprocal(most((xx - y * (2 * xz - y * zz) + shear, yy + x * (2 * yz + x * zz) + shear, arm * arm * zz)))
    torque = clip(ratio(old[2] - x * old[1] + y * old[0], arm), -limit, limit)
    wanted = vec(old[0], old[1], torque) - vec(twist[0] - y * twist[2], twist[1] + x * twist[2], arm * twist[2]) * mass
    size = norm(wanted)
    along, across, torque = wanted * select(size < limit, 1.0, ratio(limit, size))
    return vec(along, across, torque * arm + x * across - y * along)


def _gaps(link: ContactJacobian, rows: Pressing, clearance: Vec, solver: Any, lane: Any) -> Vec:
    straight = clearance + rows.at_points(link.relative(solver.travel)[0] + rows.drift * lane.elapsed)
    return straight + rows.swings * (0.5 * lane.elapsed * lane.elapsed)


def sweep_with_friction(
    form: type[ContactJacobian], tally: str, rows: Any, solver: Any, old: Impulses, biases: Vec
) -> tuple[Impulses, dict[str, Vec]]:
    link, pressing, sliding = form.unpack(rows.link), Pressing.unpack(rows.pressing), Sliding.unpack(rows.sliding)
    approach, slip = link.relative(solver.twist)
    normal = _solve_normal(pressing, approach + pressing.drift, old.normal, biases)
    pressed = pressing.resultant(normal - old.normal)
    friction = _solve_friction(
        pressing, sliding, slip + sliding.drift + sliding.coupling @ pressed, old.sliding, normal
    )
    return Impulses(normal, friction), link.respond(tally, pressed, friction - old.sliding)


def _spring(
    form: type[ContactJacobian], rate: float, leak: float, share: Scalar, rows: Any, solver: Any, lane: Any
) -> Groups:
    link, pressing, old = form.unpack(rows.link), Pressing.unpack(rows.pressing), Impulses.unpack(rows.impulses)
    gaps = _gaps(link, pressing, rows.clearance, solver, lane)
    biases = Vec(select(gap > 0, gap, maximum(rate * gap, -BIAS_SPEED)) for gap in gaps)
    biases = biases + pressing.swings * (lane.elapsed + 0.5)
    # It leaks across a gap too. Otherwise it would close gaps exactly, and rounding would decide whether it leaks.
    normal = _solve_normal(pressing, link.relative(solver.twist)[0] + pressing.drift, old.normal, biases, leak)
    normal = normal if share is None else old.normal + (normal - old.normal) * share
    change = link.respond("impulse", pressing.resultant(normal - old.normal))
    return {"rows": {"impulses": old.replace(normal=normal).pack()}, "solver": change}


_SPRING = {"rows": "link pressing clearance impulses", "solver": "twist travel", "lane": "elapsed"}


@kernel(reads=_SPRING, writes={"rows": "impulses"}, adds={"solver": "twist impulse"})
def solve_biased(form: type[ContactJacobian], rows: Any, solver: Any, lane: Any) -> Groups:
    """The biased sweep: overlaps act as springs, and gaps may close. Friction here would topple stacks."""
    return _spring(form, BIAS_RATE, IMPULSE_SCALE, None, rows, solver, lane)


@kernel(reads=_SPRING | {"pair": "firmness"}, writes={"rows": "impulses"}, adds={"solver": "twist impulse"})
def stiffen(form: type[ContactJacobian], rows: Any, solver: Any, pair: Any, lane: Any) -> Groups:
    """A further biased sweep, for contacts under a large load. Each adds as much stiffness, and none leaks."""
    return _spring(form, FIRM_RATE, 0, pair.firmness, rows, solver, lane)


@kernel(
    reads={"rows": "link pressing sliding clearance exempt impulses", "solver": "twist travel", "lane": "elapsed"},
    writes={"rows": "impulses"},
    adds={"rows": "total", "solver": "twist impulse"},
)
def relax(form: type[ContactJacobian], rows: Any, solver: Any, lane: Any) -> Groups:
    """The sweep without springs, which takes their energy out again, and with friction."""
    pressing = Pressing.unpack(rows.pressing)
    biases = Vec(maximum(gap, 0.0) for gap in _gaps(form.unpack(rows.link), pressing, rows.clearance, solver, lane))
    biases = biases + pressing.swings * (lane.elapsed - 0.5) + rows.exempt
    impulses, change = sweep_with_friction(form, "impulse", rows, solver, Impulses.unpack(rows.impulses), biases)
    return {"rows": {"impulses": impulses.pack(), "total": impulses.pack()}, "solver": change}


@kernel(
    reads={"rows": "link pressing impulses total", "pair": "warm", "world": "gravity dt", "lane": "struck"},
    writes={"pair": "warm load"},
)
def store_contact(form: type[ContactJacobian], substeps: int, rows: Any, pair: Any, world: Any, lane: Any) -> Groups:
    axes, pressing = form.unpack(rows.link).axes, Pressing.unpack(rows.pressing)

    def load(impulses: Impulses) -> Vec:
        (along, across, torque), (_, x, y) = impulses.sliding, pressing.center(impulses.normal)
        return Load(impulses.normal, axes[1] * along + axes[2] * across, torque - x * across + y * along).pack()

    warm = load(Impulses.unpack(rows.impulses)) * (substeps * reciprocal(world.dt))
    # What the substeps still had to stop of an impact is no lasting force. Kept, it would throw a heavy body back.
    force, before = total(warm[:POINTS]), total(pair.warm[:POINTS])
    allowed = WARM_GROWTH * (before + ratio(norm(world.gravity), pressing.compliance[0]))
    warm = warm * select(lane.struck & (force > allowed), ratio(allowed, force), 1.0)
    return {"pair": {"warm": warm, "load": load(Impulses.unpack(rows.total)) * reciprocal(world.dt)}}
