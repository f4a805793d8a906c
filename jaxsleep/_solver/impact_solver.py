"""The kernels for impacts, which are solved in *waves* before the substeps.

A wave solves the impacts of one moment in each island at once, by Newton's law of restitution. An elastic contact that
neither approaches nor bears a load is left out of it, and so has an impact of its own in the next wave. That carries a
impact_impulse through touching bodies, as in the generalised reflections of Smith and others.

An impulse is applied at the start of the step, and the travel that it causes before its moment is taken back. Times
are counted in substeps, and lengths are divided by the length of a substep.
"""

from typing import Any

from jaxsleep._base.constants import (
    CRUSH_DEPTH,
    FAR,
    IMPACT_LEAST,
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
from jaxsleep._solver.contact_solver import Impulses, Pressing, Sliding, sweep_with_friction
from jaxsleep._state.manifold import impact_speed, time_to_close, touch_margin
from jaxsleep._state.records import Material, Snapshot


class Impact(Record):
    """What decides the impacts of a manifold."""

    restitution: Scalar
    threshold: Scalar  # m/s; a slower approach is no impact
    acceleration: Scalar  # m/s that its points gain in each substep, without contacts
    width: Scalar
    margin: Scalar  # points within this gap meet at the same moment
    loaded: Scalar  # 1 or 0

    def gaps_at(self, gaps: Vec, speeds: Vec, time: Scalar) -> Vec:
        return gaps + (speeds + 0.5 * self.acceleration * time) * time


class Wave(Record):
    """Of an island. Both are zero if it has none."""

    weight: Scalar
    moment: Scalar  # the weighted sum of the times of its impacts

    @property
    def time(self) -> Scalar:
        return ratio(self.moment, self.weight)


class Approach(Record):
    """Of a manifold before a wave."""

    speeds: Vec = field(POINTS)  # m/s, at the start of the step
    gained: Vec = field(POINTS)  # m/s, by the moment of the wave
    slip: Vec = field(3)


class Sums(Record):
    """Products of a wave's impulses λ with speeds, over an island. The work of sλ is s (linear + s square)."""

    wanted: Scalar  # J; of the normal rows, with the changes that their targets ask for
    reached: Scalar  # J; with the changes that they got
    linear: Scalar  # J; λᵀu
    square: Scalar  # J; λᵀ J M⁻¹ Jᵀ λ / 2
    jointed: Scalar  # N s, on bodies with joints


@kernel(
    reads={"body": "snapshot", "moment": "impact_time", "world": "dt", "lane": "struck jointed"},
    writes={"solver": "inverse_inertia turn", "island": "next"},
)
def reach_impact(substeps: int, body: Any, moment: Any, world: Any, lane: Any) -> Groups:
    """Turns a body's inertia to the first impact of its island. That of a thin body must match its levers closely."""
    now, time = Snapshot.unpack(body.snapshot), select(lane.struck, moment.impact_time, 0.0)
    turn = now.spin * select(lane.jointed, 0 * time, maximum(time, 0.0))
    inverse = rotated_tensor(rotation_matrix(turned(vec(1.0, 0.0, 0.0, 0.0), turn)), symmetric(now.inverse_inertia))
    first = Wave(select(lane.struck, 1 + 0 * time, 0.0), time * substeps * reciprocal(world.dt))
    return {
        "solver": {"inverse_inertia": select(lane.struck, inverse, now.inverse_inertia), "turn": turn},
        "island": {"next": first.pack()},
    }


@kernel(
    reads={"rows": "link pressing impulses", "pair": "material", "sides": "snapshot", "world": "gravity dt"},
    writes={"rows": "impact bounces"},
)
def load_impact(
    form: type[ContactJacobian], substeps: int, rows: Any, sides: Any, world: Any, pair: Any = None
) -> Groups:
    (a, b), substep = map(Snapshot.unpack, sides.snapshot), world.dt / substeps
    normal, width = form.unpack(rows.link).axes[0], minimum(a.width, b.width)
    acceleration, least_load = dot(normal, b.acceleration - a.acceleration), LOAD_LEAST * norm(world.gravity) * substep
    change = total(Impulses.unpack(rows.impulses).normal) * Pressing.unpack(rows.pressing).compliance[0]
    restitution = Material.unpack(pair.material).restitution if pair else maximum(a.restitution, b.restitution)
    impact = Impact(
        restitution=restitution,
        threshold=impact_speed(normal, acceleration, restitution > 0, world),
        acceleration=acceleration * substep,
        width=ratio(width, substep),
        margin=ratio(touch_margin(width), substep),
        loaded=select(change > least_load + IMPACT_LEAST, 1 + 0 * substep, 0.0),
    )
    return {"rows": {"impact": impact.pack(), "bounces": Vec([0 * substep] * POINTS)}}


@kernel(reads={"solver": "twist", "island": "next"}, writes={"solver": "before", "island": "wave next sums"})
def begin_wave(solver: Any, island: Any) -> Groups:
    zero = 0 * island.next[0]
    return {
        "solver": {"before": solver.twist},
        "island": {"wave": island.next, "next": Vec([zero] * Wave.size()), "sums": Vec([zero] * Sums.size())},
    }


def _speeds(link: ContactJacobian, rows: Any, solver: Any) -> tuple[Vec, Vec]:
    """Of the points along the normal, and the sliding half of the relative twist."""
    pressing, (approach, slip) = Pressing.unpack(rows.pressing), link.relative(solver.twist)
    return pressing.at_points(approach + pressing.drift), slip + Sliding.unpack(rows.sliding).drift


def _gaps(link: ContactJacobian, rows: Any, solver: Any) -> Vec:
    """From which the present speeds lead to the true gaps, at any time after the last wave."""
    pressing = Pressing.unpack(rows.pressing)
    return pressing.gaps + pressing.at_points(link.relative(solver.travel)[0])


@kernel(
    reads={"rows": "link pressing sliding impact bounces", "solver": "twist travel", "island": "wave"},
    writes={"rows": "targets approach impact_impulses bounces"},
)
def aim(form: type[ContactJacobian], substeps: int, rows: Any, solver: Any, island: Any) -> Groups:
    """Sets the least speed that each point may have after this wave, carried back to the start of the step."""
    link, impact, wave = form.unpack(rows.link), Impact.unpack(rows.impact), Wave.unpack(island.wave)
    (speeds, slip), gaps, time = _speeds(link, rows, solver), _gaps(link, rows, solver), wave.time
    live, elastic, hurry = wave.weight > 0, impact.restitution > 0, reciprocal(maximum(substeps - time, 1.0))
    # A substep moves a body with its final velocity. The true one is half a substep ahead, and a bounce mirrors that.
    gained = impact.acceleration * (time + 0.5 * impact.restitution)

    def target(speed: Scalar, gap: Scalar, final: Scalar, bounces: Scalar) -> Vec:
        arrive = -maximum(gap, 0.0) * hurry
        meets = select(elastic, gap < impact.margin, arrive > 1e-3 * speed)
        hit = live & meets & (speed < -impact.threshold) & (final < 0)
        holds = live & (~elastic | (impact.loaded > 0) | (bounces >= RATTLES))
        least = select(hit, -impact.restitution * (speed + gained) - gained, select(holds, arrive, -FAR))
        return vec(least, select(hit, gained, 0.0), select(hit, bounces + 1, bounces))

    times = (impact.gaps_at(gaps, speeds, time), impact.gaps_at(gaps, speeds, substeps))
    targets, gains, bounces = Vec(map(target, speeds, *times, rows.bounces)).T
    new = {"targets": targets, "approach": Approach(speeds, gains, slip).pack(), "bounces": bounces}
    return {"rows": new | {"impact_impulses": Vec([0 * time] * Impulses.size())}}


@kernel(
    reads={"rows": "link pressing sliding targets impact_impulses", "solver": "twist"},
    writes={"rows": "impact_impulses"},
    adds={"solver": "twist impact_impulse"},
)
def strike(form: type[ContactJacobian], rows: Any, solver: Any) -> Groups:
    """One sweep of a wave. Its impulses do not warm start anything."""
    impulses, change = sweep_with_friction(
        form, "impact_impulse", rows, solver, Impulses.unpack(rows.impact_impulses), -rows.targets
    )
    return {"rows": {"impact_impulses": impulses.pack()}, "solver": change}


@kernel(
    reads={"rows": "link pressing sliding targets approach impact_impulses", "solver": "twist", "lane": "jointed"},
    adds={"island": "sums"},
)
def weigh(form: type[ContactJacobian], rows: Any, solver: Any, lane: Any) -> Groups:
    impact_impulses, before = Impulses.unpack(rows.impact_impulses), Approach.unpack(rows.approach)
    speeds, slip = _speeds(form.unpack(rows.link), rows, solver)
    reached = dot(impact_impulses.normal, speeds - before.speeds)
    sums = Sums(
        wanted=dot(impact_impulses.normal, Vec(select(x > -FAR / 2, x, 0.0) for x in rows.targets) - before.speeds),
        reached=reached,
        linear=dot(impact_impulses.normal, before.speeds + before.gained) + dot(impact_impulses.sliding, before.slip),
        square=0.5 * (reached + dot(impact_impulses.sliding, slip - before.slip)),
        jointed=select(lane.jointed, total(impact_impulses.normal), 0.0),
    )
    return {"island": {"sums": sums.pack()}}


@kernel(
    reads={"rows": "link pressing impact_impulses", "island": "sums", "lane": "first"},
    adds={"rows": "total", "solver": "twist impact_impulse"},
)
def rescale(form: type[ContactJacobian], rows: Any, island: Any, lane: Any) -> Groups:
    """Scales all impulses of an island's wave by one factor, which keeps its momentum.

    Sweeps hardly converge where a light body is caught between heavy ones. So after the first wave, a line search goes
    on until the targets are met on average. It never goes so far that the wave adds energy, as Newton's law does by
    itself with friction or with unequal restitutions.
    """
    sums, impact_impulses = Sums.unpack(island.sums), Impulses.unpack(rows.impact_impulses)
    further = clip(ratio(sums.wanted, sums.reached), 1.0, MOST_EXTRAPOLATION)
    passive = maximum(-(1 + ROUNDING_WORK) * ratio(sums.linear, sums.square), 0.0)
    scale = select(lane.first | (sums.jointed > 0), 1.0, further)
    scale = select((passive < scale) & (reciprocal(sums.square) > 0), passive, scale)
    pressed = Pressing.unpack(rows.pressing).resultant(impact_impulses.normal)
    change = form.unpack(rows.link).respond(
        "impact_impulse", pressed * (scale - 1), impact_impulses.sliding * (scale - 1)
    )
    return {"rows": {"total": rows.impact_impulses * scale}, "solver": change}


@kernel(reads={"solver": "twist before", "island": "wave", "lane": "last"}, adds={"solver": "free travel"})
def rewind(solver: Any, island: Any, lane: Any) -> Groups:
    """Takes back the travel that a wave causes before its moment.

    A body that the last wave speeds up may sink into the next one, and the next step can take back only one step of
    that. So it makes up for no time before this step.
    """
    jump, time = solver.twist - solver.before, Wave.unpack(island.wave).time
    time = select(lane.last & (dot(jump[:3], (solver.twist + solver.before)[:3]) > 0), maximum(time, 0.0), time)
    return {"solver": {"free": jump, "travel": -jump * time}}


@kernel(
    reads={"rows": "link pressing sliding impact bounces", "solver": "twist travel", "island": "wave"},
    writes={"rows": "clearance exempt"},
    adds={"island": "next"},
)
def foresee(form: type[ContactJacobian], substeps: int, rows: Any, solver: Any, island: Any) -> Groups:
    """Asks for another wave if an elastic point hits, or if another one would be crushed.

    If none comes, the substeps leave an elastic point alone, so that it bounces in the next step.
    """
    link, impact, time = form.unpack(rows.link), Impact.unpack(rows.impact), Wave.unpack(island.wave).time
    speeds, gaps, elastic = _speeds(link, rows, solver)[0], _gaps(link, rows, solver), impact.restitution > 0

    def point(speed: Scalar, gap: Scalar, now: Scalar, final: Scalar, start: Scalar, bounces: Scalar) -> Vec:
        fast = speed < -impact.threshold
        hit, crushed = fast & (final < 0), final < minimum(now, 0.0) - CRUSH_DEPTH * impact.width
        moment = clip(time_to_close(select(hit, gap, 0.0), speed, impact.acceleration), time, substeps)
        weight = select(hit & (elastic | crushed), -speed, 0.0)
        waits = hit & elastic & (bounces == 0) & (impact.loaded == 0)
        return vec(weight, weight * moment, select(waits, FAR, start), select(fast & ~hit, FAR + 0 * gap, 0.0))

    times = (impact.gaps_at(gaps, speeds, time), impact.gaps_at(gaps, speeds, substeps))
    starts = Pressing.unpack(rows.pressing).gaps
    weights, moments, clearance, exempt = Vec(map(point, speeds, gaps, *times, starts, rows.bounces)).T
    return {
        "rows": {"clearance": clearance, "exempt": exempt},
        "island": {"next": Wave(total(weights), total(moments)).pack()},
    }
