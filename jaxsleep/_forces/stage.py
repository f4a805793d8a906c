"""Adds the forces of routes, fluids and adhesion to the moving bodies, and drives the axes of stepped actuators.

These forces are explicit: they are found once, from the poses and velocities at the start of the step.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._base.constants import ACTIVATION_REST, FAR
from jaxsleep._forces.actuators import driven, force_of, next_activation, servo_of
from jaxsleep._forces.drag import drag_wrench
from jaxsleep._forces.segments import SEGMENT, SIDES, measure_segment
from jaxsleep._runtime.access import only, take, used
from jaxsleep._runtime.kernel import Groups, Kernel, kernel
from jaxsleep._runtime.lists import Rows, arange
from jaxsleep._runtime.loop import Pass, Visit
from jaxsleep._runtime.math import Scalar, Vec, clip, cross, maximum, minimum, ratio, select, total, vec
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import Active, holds, pair_ends, part_ends, pooled_rows, rigid_pairs, swapped, world_of
from jaxsleep._state.actuation import Segments
from jaxsleep._state.geoms import GeomFinder
from jaxsleep._state.joints import Drive
from jaxsleep._state.manifold import measure, touch_margin
from jaxsleep._state.records import Manifold, Snapshot
from jaxsleep._state.state import State, with_bodies, with_multibody

_ALIASES = ("sides", "body"), ("pushed", "body")


def _pushed(wrench: Vec, snapshot: Vec) -> dict[str, Vec]:
    """Returns what a wrench adds to a body's `push`, and to the acceleration in its snapshot."""
    now = Snapshot.unpack(snapshot)
    change = jax.tree.map(jnp.zeros_like, now).replace(acceleration=wrench[:3] * now.inverse_mass)
    return {"push": wrench, "snapshot": change.pack()}


def _all_pushed(wrenches: Vec, snapshots: Vec) -> dict[str, Vec]:
    each = list(map(_pushed, wrenches, snapshots))
    return {name: Vec(x[name] for x in each) for name in each[0]}


@kernel(
    reads={"segment": SEGMENT, "sides": SIDES, "lane": "present"},
    writes={"segment": "pulls"},
    adds={"route": "stretch"},
)
def _measure(segment: Any, sides: Any, lane: Any) -> Groups:
    stretch = measure_segment(segment, sides, lane.present)
    return {"segment": {"pulls": stretch.pulls}, "route": {"stretch": vec(stretch.length, stretch.speed)}}


@kernel(
    reads={
        "actuator": "control activation gain bias timing kinds early ranges gear period muscle",
        "axis": "drive position velocity",
        "route": "stretch",
        "world": "dt",
        "lane": "on_axis on_route adheres",
    },
    writes={"actuator": "activation", "axis": "drive"},
    adds={"route": "force", "body": "quiet_time adhesion"},
)
def _actuate(actuator: Any, world: Any, lane: Any, axis: Any = None, route: Any = None) -> Groups:
    stretch = select(lane.on_route, route.stretch, 0.0) if route else vec(0 * world.dt, 0 * world.dt)
    stretch = select(lane.on_axis, vec(axis.position, axis.velocity), stretch) if axis else stretch
    (length, speed), activation = stretch * actuator.gear, next_activation(actuator, world.dt)
    force = force_of(actuator, length, speed, world.dt) * actuator.gear
    changing = abs(activation - actuator.activation) > ACTIVATION_REST * world.dt
    body = {"quiet_time": select(changing, 0 * force - FAR, 0.0), "adhesion": select(lane.adheres, force, 0.0)}
    new: Groups = {"actuator": {"activation": activation}, "body": body}
    if axis:
        drive = driven(Drive.unpack(axis.drive), servo_of(actuator, length, speed, world.dt), actuator.gear)
        new["axis"] = {"drive": drive.pack()}
    return new | ({"route": {"force": force}} if route else {})


@kernel(
    reads={"segment": "pulls", "route": "spring stretch force", "pushed": "snapshot"}, adds={"pushed": "push snapshot"}
)
def _pull(segment: Any, route: Any, pushed: Any) -> Groups:
    (stiffness, damping, *slack), (length, speed) = route.spring, route.stretch
    force = route.force - stiffness * (length - clip(length, *slack)) - damping * speed
    return {"pushed": _all_pushed(segment.pulls * force, pushed.snapshot)}


@kernel(
    reads={"drag": "frame size fluid ellipsoid origin_damping", "body": SIDES + " snapshot"},
    adds={"body": "push snapshot"},
)
def _resist(drag: Any, body: Any) -> Groups:
    return {"body": _pushed(drag_wrench(drag, body), body.snapshot)}


def _sticky_points(pair: Any, sides: Any, geoms: Any) -> tuple[Any, Vec]:
    """Measures a manifold, and gives 1 for each point that lies within the gap of its geoms."""
    (a, b), manifold = map(Snapshot.unpack, sides.snapshot), Manifold.unpack(pair.manifold)
    measured, reach = measure(manifold, a, b), touch_margin(minimum(a.width, b.width))
    reach = maximum(reach, geoms.margins[0][1] + geoms.margins[1][1]) if geoms else reach
    near = ((gap < reach) & (valid > 0) for gap, valid in zip(measured.gaps, manifold.valid, strict=True))
    return measured, Vec(x.astype(reach.dtype) for x in near)


_STICKY = {"pair": "manifold", "geoms": "margins"}


@kernel(reads=_STICKY | {"sides": "snapshot"}, adds={"sides": "points"})
def _count_points(pair: Any, sides: Any, geoms: Any = None) -> Groups:
    return {"sides": {"points": Vec([total(_sticky_points(pair, sides, geoms)[1])] * 2)}}


@kernel(reads=_STICKY | {"sides": "snapshot adhesion points"}, adds={"pushed": "push snapshot"})
def _adhere(pair: Any, sides: Any, geoms: Any = None) -> Groups:
    """Shares the adhesion of each body equally among its contact points."""
    measured, near = _sticky_points(pair, sides, geoms)
    each: Scalar = total(map(ratio, sides.adhesion, sides.points))
    force = measured.normal * (-each * total(near))
    torque = cross(total(lever * x for lever, x in zip(measured.levers, near, strict=True)), measured.normal * -each)
    wrenches = vec(-vec(*force, *torque + cross(measured.between, force)), vec(*force, *torque))
    return {"pushed": _all_pushed(wrenches, sides.snapshot)}


def segment_pass(
    work: Kernel, segments: Segments, pool: Pool, moving: Array, wanted: Array, rows_of: Callable[..., Visit], more: Any
) -> Pass:
    """Visits the `wanted` segments that act. `rows_of(more, rows, bodies)` adds to their own rows and lane values."""

    def locate(context: Any, k: Array, _: Array) -> Visit:
        listed, bodies, more = context
        bodies = pooled_rows(bodies, rows := listed.chunk(k), pool.worlds, pool.slots).T
        index, lane = rows_of(more, rows, bodies)[:2]
        return Visit(index | {"segment": rows, "sides": bodies}, (lane or {}) | {"present": used(bodies).T})

    listed = _acting(pool, moving, segments.body, wanted)
    return Pass.over(listed, work, locate, (listed, segments.bodies, more), clashes=True)


def _acting(pool: Pool, moving: Array, body: Array, wanted: Any = True, always: Any = False) -> Rows:
    """Lists the `wanted` rows whose body moves. Adhesion `always` acts, since its own body may be static."""
    moves = holds(moving, pooled_rows(body, arange(body.shape[0]), pool.worlds, pool.slots))
    return pool.listed(wanted & (moves | always))


def _route_passes(worlds: State, pool: Pool, moving: Array) -> list[Pass]:
    routes = pool.per_world(worlds.routes.spring)

    def rows_of(more: Any, rows: Array, bodies: Array) -> Visit:
        route, moving = more
        pushed = only(holds(moving, bodies[:3]), bodies[:3])
        return Visit({"route": pooled_rows(route, rows, pool.worlds, routes), "pushed": pushed})

    route = worlds.segments.route
    measuring = segment_pass(_measure, worlds.segments, pool, moving, route >= 0, rows_of, (route, moving))
    return [measuring, measuring.replace(kernel=_pull)]


def _actuator_pass(worlds: State, pool: Pool, moving: Array) -> Pass:
    counts = {"body": pool.slots}
    counts |= {"axis": pool.per_world(worlds.multibody.axes.position)} if worlds.multibody else {}
    counts |= {"route": pool.per_world(worlds.routes.spring)} if worlds.routes else {}

    def locate(context: Any, k: Array, _: Array) -> Visit:
        listed, table = context
        rows = listed.chunk(k)
        index: dict[str, Any] = {name: pooled_rows(table[name], rows, pool.worlds, x) for name, x in counts.items()}
        index |= {"actuator": rows, "world": world_of(rows, pool.per_world(table["body"]))}
        lane = {f"on_{name}": take(table[name], rows) >= 0 for name in ("axis", "route")}
        return Visit(index, lane | {"adheres": take(table["adheres"], rows)})

    listed = _acting(pool, moving, worlds.actuators.body, worlds.actuators.stepped, worlds.actuators.adheres)
    table = worlds.actuators.pick("body", "axis", "route", "adheres")
    return Pass.over(listed, _actuate, locate, (listed, table))


def _drag_pass(worlds: State, pool: Pool, moving: Array) -> Pass:
    def locate(context: Any, k: Array, _: Array) -> Visit:
        rows = context[0].chunk(k)
        return Visit({"drag": rows, "body": pooled_rows(context[1], rows, pool.worlds, pool.slots)})

    listed = _acting(pool, moving, worlds.drags.body)
    return Pass.over(listed, _resist, locate, (listed, worlds.drags.body))


def _adhesion_passes(worlds: State, pool: Pool, active: Active, moving: Array) -> list[Pass]:
    def locate(context: Any, k: Array, _: Array) -> Visit:
        listed, pairs, finder, moving = context
        rows = listed.chunk(k)
        ends = swapped(pair_ends(pool, pairs.bodies, rows), take(pairs.flipped, rows))
        index = {"pair": rows, "sides": ends, "pushed": only(holds(moving, ends), ends)}
        return Visit(index | ({"geoms": finder.deciding(pool, part_ends(pool, pairs, rows))} if finder else {}))

    listed, fixed = rigid_pairs(worlds, pool, active), lax.stop_gradient(worlds)
    context = listed, fixed.pairs, GeomFinder.of(fixed), moving
    counting = Pass.over(listed, _count_points, locate, context, clashes=True)
    return [counting, counting.replace(kernel=_adhere)]


def apply_forces(worlds: State, pool: Pool, active: Active, moving: Array) -> State:
    """Runs before the solver. It adds nothing to a scene without such forces."""
    static, bodies, moving = worlds.static, worlds.bodies, moving & worlds.bodies.mobile
    if not (worlds.routes or worlds.drags or static.stepped_actuators):
        return worlds
    routes = _route_passes(worlds, pool, moving) if worlds.routes else []
    work = routes[:1] + ([_actuator_pass(worlds, pool, moving)] if static.stepped_actuators else []) + routes[1:]
    work += [_drag_pass(worlds, pool, moving)] if worlds.drags else []
    work += _adhesion_passes(worlds, pool, active, moving) if static.adhesion else []

    def zeros(like: Array, *shape: int) -> Array:
        return jnp.zeros((like.shape[0], *shape), worlds.dt.dtype)

    sums = {"adhesion": zeros(bodies.mass), "points": zeros(bodies.mass)}
    tables = {"body": bodies.tables() | sums, "world": vars(worlds), "pair": worlds.pairs.tables()}
    optional = {"actuator": worlds.actuators, "drag": worlds.drags, "geoms": lax.stop_gradient(worlds.geoms)}
    optional["axis"] = worlds.multibody and worlds.multibody.axes
    tables |= {name: table.tables() for name, table in optional.items() if table}
    if worlds.routes:
        spring = worlds.routes.spring
        tables["route"] = {"spring": spring, "stretch": zeros(spring, 2), "force": zeros(spring)}
        tables["segment"] = worlds.segments.tables() | {"pulls": zeros(worlds.segments.kind, 3, 6)}
    changed = pool.for_each(*(step.replace(aliases=_ALIASES) for step in work), **tables)
    worlds = with_bodies(worlds, **{name: x for name, x in changed["body"].items() if name not in sums})
    if "axis" in changed:
        worlds = with_multibody(worlds, axes=changed["axis"])
    return (
        worlds.replace(actuators=worlds.actuators.replace(**changed["actuator"])) if "actuator" in changed else worlds
    )
