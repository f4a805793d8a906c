"""Defines the kernels for impacts, which are solved in *waves* before the substeps.

A wave solves the simultaneous impacts of each island at once, by Newton's law of restitution. An elastic contact that
neither approaches nor bears a load is left out of it, and so has an impact of its own in the next wave. That carries an
impact through touching bodies, as in the generalised reflections of Smith and others.

An impulse is applied at the start of the step, and the travel that it causes before its time of impact is taken back.
Times are counted in substeps, and lengths are divided by the length h of a substep. In the equations, point i has the
gap g_i and the normal speed u_i, which grows by a in each substep. The restitution is e, and the wave's time is t.
"""

from typing import Any

from jaxsleep._base.constants import (
    CRUSH_DEPTH,
    FAR,
    IMPACT_LEAST,
    IMPACT_SKIN,
    LOAD_LEAST,
    MOST_EXTRAPOLATION,
    POINTS,
    RATTLES,
    ROUNDING_WORK,
)
from jaxsleep._runtime.kernel import Groups, kernel
from jaxsleep._runtime.math import (
    Record,
    Scalar,
    Vec,
    clip,
    dot,
    field,
    maximum,
    minimum,
    norm,
    ratio,
    reciprocal,
    rotated_tensor,
    rotation_matrix,
    select,
    symmetric,
    total,
    turned,
    vec,
)
from jaxsleep._solver.contact_jacobian import ContactJacobian
from jaxsleep._solver.contact_solver import ContactImpulses, FrictionRows, NormalRows, sweep_with_friction
from jaxsleep._solver.lead_in import Lead, lead_time
from jaxsleep._state.manifold import impact_speed, time_to_close, touch_margin
from jaxsleep._state.records import Material, Snapshot


class ImpactParameters(Record):
    """Holds the numbers that decide whether a manifold's points hit, and how they bounce."""

    restitution: Scalar
    threshold: Scalar  # m/s; a slower approach is no impact
    acceleration: Scalar  # m/s that its points gain in each substep, without contacts
    width: Scalar  # m/s, that of the smaller body, divided by h
    margin: Scalar  # m/s; points within this gap meet at the same time
    loaded: Scalar  # 1 if it bears a load, or 0
    skin: Scalar  # m/s, the gap that an impact leaves, divided by h

    def gaps_at(self, gaps: Vec, speeds: Vec, time: Scalar) -> Vec:
        """Extrapolates the gaps in free flight, less the skin."""
        # g_i(t) = g_i + u_i t + a t² / 2 − skin
        return gaps + (speeds + 0.5 * self.acceleration * time) * time - self.skin


class Wave(Record):
    """Holds the time of an island's wave, as a weighted mean. Both fields are zero if it has no wave."""

    weight: Scalar
    weighted_time: Scalar  # substeps; the weighted sum of the times of its impacts

    @property
    def time(self) -> Scalar:
        return ratio(self.weighted_time, self.weight)


class PreImpact(Record):
    """Holds the relative velocities of a manifold before a wave."""

    speeds: Vec = field(POINTS)  # m/s, at the start of the step
    gained: Vec = field(POINTS)  # m/s that they gain until the bounce, or until the island's first impact
    slip: Vec = field(3)  # u_f


class WaveWork(Record):
    """Sums the products of a wave's impulses λ with speeds over an island. The work of s λ is s (linear + s square)."""

    wanted: Scalar  # J; the normal impulses times the changes of speed that their targets ask for
    reached: Scalar  # J; the same with the changes that they achieved
    linear: Scalar  # J; λᵀu
    square: Scalar  # J; λᵀ J M⁻¹ Jᵀ λ / 2
    jointed: Scalar  # N s, the normal impulses on bodies with joints


@kernel(
    reads={"body": "snapshot", "first_hit": "impact_time", "world": "dt", "lane": "has_impact jointed"},
    writes={"solver": "inverse_inertia turn", "island": "next lead"},
)
def prepare_first_impact(substeps: int, body: Any, first_hit: Any, world: Any, lane: Any) -> Groups:
    """Sets the time of each island's first wave, and turns the inertias of its bodies to that time.

    The inertia of a thin body must match its levers closely. A body with joints is not turned.
    """
    # With the first impact T seconds into the step: turn = ω max(T, 0),  R = exp(turn),  I⁻¹ ← R I⁻¹ Rᵀ,  t = T / h
    now, time = Snapshot.unpack(body.snapshot), select(lane.has_impact, first_hit.impact_time, 0.0)
    turn = now.spin * select(lane.jointed, 0 * time, maximum(time, 0.0))
    inverse = rotated_tensor(rotation_matrix(turned(vec(1.0, 0.0, 0.0, 0.0), turn)), symmetric(now.inverse_inertia))
    first = Wave(select(lane.has_impact, 1 + 0 * time, 0.0), time * substeps * reciprocal(world.dt))
    return {
        "solver": {"inverse_inertia": select(lane.has_impact, inverse, now.inverse_inertia), "turn": turn},
        "island": {
            "next": first.pack(),
            "lead": Lead(clip(first.weighted_time, 0.0, substeps), *[0 * time] * 3).pack(),
        },
    }


@kernel(
    reads={"rows": "jacobian normal_rows impulses", "pair": "material", "sides": "snapshot", "world": "gravity dt"},
    writes={"rows": "impact bounces"},
)
def load_impact(
    jacobian_type: type[ContactJacobian], substeps: int, rows: Any, sides: Any, world: Any, pair: Any = None
) -> Groups:
    """Computes the `ImpactParameters` of a manifold, and zeroes its counts of bounces."""
    # It bears a load if its warm start holds back enough speed:
    #   K_nn[0, 0] Σ λ_i > LOAD_LEAST |gravity| h + IMPACT_LEAST
    (a, b), substep = map(Snapshot.unpack, sides.snapshot), world.dt / substeps
    normal, width = jacobian_type.unpack(rows.jacobian).axes[0], minimum(a.width, b.width)
    acceleration, least_load = dot(normal, b.acceleration - a.acceleration), LOAD_LEAST * norm(world.gravity) * substep
    change = total(ContactImpulses.unpack(rows.impulses).normal) * NormalRows.unpack(rows.normal_rows).delassus[0]
    restitution = Material.unpack(pair.material).restitution if pair else maximum(a.restitution, b.restitution)
    impact = ImpactParameters(
        restitution=restitution,
        threshold=impact_speed(normal, acceleration, restitution > 0, world),
        acceleration=acceleration * substep,
        width=ratio(width, substep),
        margin=ratio(touch_margin(width), substep),
        loaded=select(change > least_load + IMPACT_LEAST, 1 + 0 * substep, 0.0),
        skin=select(
            restitution > 0, 0.0, IMPACT_SKIN * substep * (norm(world.gravity) - abs(dot(normal, world.gravity)))
        ),
    )
    return {"rows": {"impact": impact.pack(), "bounces": Vec([0 * substep] * POINTS)}}


@kernel(reads={"solver": "twist", "island": "next lead"}, writes={"solver": "before", "island": "wave next work lead"})
def begin_wave(solver: Any, island: Any) -> Groups:
    """Saves the twists, makes the next wave the present one, and zeroes the island's sums."""
    zero, wave, lead = 0 * island.next[0], Wave.unpack(island.next), Lead.unpack(island.lead)
    wave = wave.replace(weighted_time=wave.weighted_time + wave.weight * lead.delay)
    blank = {"next": Vec([zero] * Wave.size()), "work": Vec([zero] * WaveWork.size())}
    return {
        "solver": {"before": solver.twist},
        "island": blank | {"wave": wave.pack(), "lead": lead.replace(held_back=zero).pack()},
    }


def _speeds(jacobian: ContactJacobian, rows: Any, solver: Any) -> tuple[Vec, Vec]:
    """Returns the normal speeds u_i of the points, and the friction part u_f of the relative twist."""
    normal_rows, (normal_twist, slip) = NormalRows.unpack(rows.normal_rows), jacobian.relative_twist(solver.twist)
    speeds = normal_rows.at_points(normal_twist + normal_rows.kinematic)
    return speeds, slip + FrictionRows.unpack(rows.friction_rows).kinematic


def _gaps(jacobian: ContactJacobian, rows: Any, solver: Any) -> Vec:
    """Returns the gaps at time 0 from which the present speeds give the true gaps at any time after the last wave."""
    normal_rows = NormalRows.unpack(rows.normal_rows)
    return normal_rows.gaps + normal_rows.at_points(jacobian.relative_twist(solver.travel)[0])


@kernel(
    reads={"rows": "jacobian normal_rows friction_rows impact", "solver": "twist travel", "island": "next"},
    adds={"island": "lead"},
)
def sum_delay(jacobian_type: type[ContactJacobian], rows: Any, solver: Any, island: Any) -> Groups:
    """Adds a manifold's terms to the delay of its island's first wave; see `lead_in`."""
    jacobian, impact = jacobian_type.unpack(rows.jacobian), ImpactParameters.unpack(rows.impact)
    speeds, gaps = _speeds(jacobian, rows, solver)[0], _gaps(jacobian, rows, solver)
    # Over the time t, a steady force adds as much to a gap as `lead_contact` took from it at time 0.
    added, time = NormalRows.unpack(rows.normal_rows).gaps - gaps - impact.skin, Wave.unpack(island.next).time
    points = zip(speeds, impact.gaps_at(gaps, speeds, time) - added, added, strict=True)
    sums = Vec(select((u < -impact.threshold) & (gap < impact.margin), vec(x, -u), 0.0) for u, gap, x in points).T
    return {"island": {"lead": Lead(0 * time, 0 * time, *map(total, sums)).pack()}}


@kernel(
    reads={
        "rows": "jacobian normal_rows friction_rows impact bounces",
        "solver": "twist travel",
        "island": "wave lead",
    },
    writes={"rows": "targets pre_impact impact_impulses bounces"},
)
def set_targets(jacobian_type: type[ContactJacobian], substeps: int, rows: Any, solver: Any, island: Any) -> Groups:
    """Sets the least speed that each point may have after this wave, carried back to the start of the step."""
    # A point that hits obeys Newton's law at its time of impact, when it has gained Δ = a (t + e / 2):
    #   target_i = −e (u_i + Δ) − Δ
    # One that is inelastic, loaded or rattling may only close its gap by the end of the step. It has yet to gain
    # Δ = a t₁, for the time t₁ of `lead_in`:
    #   target_i = −max(g_i(t), 0) / max(N − t, 1) − Δ
    # Any other point is left out, with target_i = −FAR.
    jacobian = jacobian_type.unpack(rows.jacobian)
    impact, wave = ImpactParameters.unpack(rows.impact), Wave.unpack(island.wave)
    (speeds, slip), gaps, time = _speeds(jacobian, rows, solver), _gaps(jacobian, rows, solver), wave.time
    live, elastic = wave.weight > 0, impact.restitution > 0
    inverse_time_left = reciprocal(maximum(substeps - time, 1.0))
    # A substep moves a body with its final velocity. The true one is half a substep ahead, and a bounce mirrors that.
    gained, led = impact.acceleration * (time + 0.5 * impact.restitution), impact.acceleration * lead_time(island)

    def target(speed: Scalar, gap: Scalar, final: Scalar, bounces: Scalar) -> Vec:
        arrive = -maximum(gap, 0.0) * inverse_time_left
        meets = select(elastic, gap < impact.margin, (arrive > 1e-3 * speed) | (gap < 0.5 * impact.skin))
        hit = live & meets & (speed < -impact.threshold) & (final < 0)
        holds = live & (~elastic | (impact.loaded > 0) | (bounces >= RATTLES))
        least = select(hit, -impact.restitution * (speed + gained) - gained, select(holds, arrive - led, -FAR))
        return vec(least, select(hit, gained, led), select(hit, bounces + 1, bounces))

    times = (impact.gaps_at(gaps, speeds, time), impact.gaps_at(gaps, speeds, substeps))
    targets, gains, bounces = Vec(map(target, speeds, *times, rows.bounces)).T
    new = {"targets": targets, "pre_impact": PreImpact(speeds, gains, slip).pack(), "bounces": bounces}
    return {"rows": new | {"impact_impulses": Vec([0 * time] * ContactImpulses.size())}}


@kernel(
    reads={"rows": "jacobian normal_rows friction_rows targets impact_impulses", "solver": "twist"},
    writes={"rows": "impact_impulses"},
    adds={"solver": "twist impact_impulse"},
)
def solve_impact(jacobian_type: type[ContactJacobian], rows: Any, solver: Any) -> Groups:
    """Runs one sweep of a wave, with friction. Its impulses do not warm start anything."""
    # λ_i ← max(0, λ_i − m_i (u_i − target_i)), and then friction as in the relaxation sweep.
    impulses, change = sweep_with_friction(
        jacobian_type, "impact_impulse", rows, solver, ContactImpulses.unpack(rows.impact_impulses), -rows.targets
    )
    return {"rows": {"impact_impulses": impulses.pack()}, "solver": change}


@kernel(
    reads={
        "rows": "jacobian normal_rows friction_rows targets pre_impact impact_impulses",
        "solver": "twist",
        "lane": "jointed",
    },
    adds={"island": "work"},
)
def sum_work(jacobian_type: type[ContactJacobian], rows: Any, solver: Any, lane: Any) -> Groups:
    """Adds a manifold's terms to the `WaveWork` of its island."""
    # With the speeds u⁻ before the wave and u⁺ after it, and the friction impulse F:
    #   wanted = Σ λ_i (target_i − u_i⁻),  reached = Σ λ_i (u_i⁺ − u_i⁻)
    #   linear = Σ λ_i (u_i⁻ + Δ_i) + F·u_f⁻,  square = (reached + F·(u_f⁺ − u_f⁻)) / 2
    impact_impulses, before = ContactImpulses.unpack(rows.impact_impulses), PreImpact.unpack(rows.pre_impact)
    speeds, slip = _speeds(jacobian_type.unpack(rows.jacobian), rows, solver)
    reached = dot(impact_impulses.normal, speeds - before.speeds)
    work = WaveWork(
        wanted=dot(impact_impulses.normal, Vec(select(x > -FAR / 2, x, 0.0) for x in rows.targets) - before.speeds),
        reached=reached,
        linear=dot(impact_impulses.normal, before.speeds + before.gained) + dot(impact_impulses.friction, before.slip),
        square=0.5 * (reached + dot(impact_impulses.friction, slip - before.slip)),
        jointed=select(lane.jointed, total(impact_impulses.normal), 0.0),
    )
    return {"island": {"work": work.pack()}}


@kernel(
    reads={"rows": "jacobian normal_rows impact_impulses", "island": "work", "lane": "first"},
    adds={"rows": "total", "solver": "twist impact_impulse"},
)
def rescale(jacobian_type: type[ContactJacobian], rows: Any, island: Any, lane: Any) -> Groups:
    """Scales all impulses of an island's wave by one factor, which conserves momentum.

    Sweeps hardly converge where a light body is caught between heavy ones. So after the first wave, a line search
    extrapolates until the targets are met on average. It never goes so far that the wave adds energy, as Newton's law
    does by itself with friction or with unequal restitutions.
    """
    # s = clip(wanted / reached, 1, MOST_EXTRAPOLATION), or 1 in the first wave and with joints.
    # The work s (linear + s square) must not be positive, so s ← min(s, max(0, −(1 + ROUNDING_WORK) linear / square)).
    # Then V ← V + (s − 1) M⁻¹ Jᵀ λ.
    work, impact_impulses = WaveWork.unpack(island.work), ContactImpulses.unpack(rows.impact_impulses)
    extrapolated = clip(ratio(work.wanted, work.reached), 1.0, MOST_EXTRAPOLATION)
    energy_limit = maximum(-(1 + ROUNDING_WORK) * ratio(work.linear, work.square), 0.0)
    scale = select(lane.first | (work.jointed > 0), 1.0, extrapolated)
    scale = select((energy_limit < scale) & (reciprocal(work.square) > 0), energy_limit, scale)
    resultant = NormalRows.unpack(rows.normal_rows).resultant(impact_impulses.normal)
    change = jacobian_type.unpack(rows.jacobian).apply_impulse(
        "impact_impulse", resultant * (scale - 1), impact_impulses.friction * (scale - 1)
    )
    return {"rows": {"total": rows.impact_impulses * scale}, "solver": change}


@kernel(reads={"solver": "twist before", "island": "wave", "lane": "last"}, adds={"solver": "free travel"})
def rewind(solver: Any, island: Any, lane: Any) -> Groups:
    """Takes back the travel that a wave causes before its time, and keeps the wave out of the warm start.

    A body that the last wave speeds up may sink into its neighbour, and the next step can take back only one step of
    that. So for such a body a negative time counts as 0.
    """
    # With ΔV = twist − before:  free ← free + ΔV,  travel ← travel − t ΔV
    change, time = solver.twist - solver.before, Wave.unpack(island.wave).time
    time = select(lane.last & (dot(change[:3], (solver.twist + solver.before)[:3]) > 0), maximum(time, 0.0), time)
    return {"solver": {"free": change, "travel": -change * time}}


@kernel(
    reads={"rows": "jacobian normal_rows friction_rows impact bounces", "solver": "twist travel", "island": "wave"},
    writes={"rows": "clearance exempt"},
    adds={"island": "next"},
)
def predict_next_wave(
    jacobian_type: type[ContactJacobian], substeps: int, rows: Any, solver: Any, island: Any
) -> Groups:
    """Asks for another wave if an elastic point hits within the step, or if an inelastic one would sink too deep.

    If no wave comes, the substeps leave an elastic point alone, so that it bounces in the next step.
    """
    # The next wave is at Σ w_i t_i / Σ w_i over those points, where w_i = −u_i, and t_i solves g_i(t_i) = 0, clipped to
    # the range from t to N.
    jacobian = jacobian_type.unpack(rows.jacobian)
    impact, time = ImpactParameters.unpack(rows.impact), Wave.unpack(island.wave).time
    speeds, gaps, elastic = _speeds(jacobian, rows, solver)[0], _gaps(jacobian, rows, solver), impact.restitution > 0

    def point(speed: Scalar, gap: Scalar, now: Scalar, final: Scalar, start: Scalar, bounces: Scalar) -> Vec:
        fast = speed < -impact.threshold
        hit, crushed = fast & (final < 0), final < minimum(now, 0.0) - CRUSH_DEPTH * impact.width
        hit_time = clip(time_to_close(select(hit, gap, 0.0), speed, impact.acceleration), time, substeps)
        weight = select(hit & (elastic | crushed), -speed, 0.0)
        waits = hit & elastic & (bounces == 0) & (impact.loaded == 0)
        return vec(weight, weight * hit_time, select(waits, FAR, start), select(fast & ~hit, FAR + 0 * gap, 0.0))

    times = (impact.gaps_at(gaps, speeds, time), impact.gaps_at(gaps, speeds, substeps))
    starts = NormalRows.unpack(rows.normal_rows).gaps
    weights, weighted_times, clearance, exempt = Vec(map(point, speeds, gaps, *times, starts, rows.bounces)).T
    return {
        "rows": {"clearance": clearance, "exempt": exempt},
        "island": {"next": Wave(total(weights), total(weighted_times)).pack()},
    }
