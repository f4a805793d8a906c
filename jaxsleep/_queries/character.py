"""Implements a kinematic character controller, by collide-and-slide with shape casts.

It tries two paths side by side: straight on, and lifted by a step's height. It takes the second if that gets further
and ends on a floor. All sweeps of a move are rounds of one loop, so that they are compiled once.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxsleep._base.rules import NOT_NEGATIVE, VECTOR
from jaxsleep._base.status import Status
from jaxsleep._edits.bodies import apply_impulse, set_body
from jaxsleep._edits.soft.proxies import is_piece
from jaxsleep._edits.write import report_fault, resolve
from jaxsleep._geometry.bvh import rows_of
from jaxsleep._geometry.ray_intervals import Ray
from jaxsleep._geometry.support import aabb_half_extents, support_point
from jaxsleep._queries.closest_points import tolerance_of
from jaxsleep._queries.query_world import (
    QueryFilter,
    QueryView,
    WorldShape,
    kinds_of,
    owner_of,
    query_world_of,
    rigid_shapes_of,
)
from jaxsleep._queries.ray_cast import trace_rays
from jaxsleep._queries.shape_cast import SweepHit, SweepQuery, sweep_shapes
from jaxsleep._runtime.access import only, take, used
from jaxsleep._runtime.lists import arange
from jaxsleep._runtime.math import (
    Pose,
    Scalar,
    Vec,
    clip,
    cross,
    dot,
    finite,
    maximum,
    minimum,
    nonzero,
    norm,
    ratio,
    rotate,
    rotation_matrix,
    select,
    stacked,
    turned,
    unit,
    unrotate,
    unstacked,
    vec,
)
from jaxsleep._state.arguments import is_traced
from jaxsleep._state.batch import per_world
from jaxsleep._state.devices import spans_hosts
from jaxsleep._state.handles import Body, select_bodies
from jaxsleep._state.state import State, check_state

_MOTION = "position", "orientation", "center_of_mass", "velocity", "angular_velocity"
_SKIN = 2.0  # the gap that a character keeps from everything, in tolerances: 1% of its width
# The phases of a move: depenetrate, step up, slide, snap down to the floor, and ride a moving platform.
_RECOVER, _LIFT, _SLIDE, _DROP, _RIDE = range(5)
_ROUNDS = np.array([_RECOVER] * 3 + [_LIFT] + [_SLIDE] * 4 + [_DROP, _RIDE], "int32")


class Collisions(struct.PyTreeNode):
    """Lists what blocked a move, in order. A row that is not `valid` holds zeros, and -1 for its body."""

    valid: Array
    body: Array  # a slot
    point: Array  # (3,), m
    normal: Array  # (3,), out of that body
    floor: Array
    impulse: Array  # (3,), N s, applied to that body


class Move(struct.PyTreeNode):
    """Holds the outcome of `move_and_slide`."""

    velocity: Array  # (3,), m/s: the one asked for, less what was blocked. A platform's is not part of it.
    on_floor: Array
    collisions: Collisions


class _CharacterContext(NamedTuple):
    """Holds what stays the same during a move. Each array has a lane for each path of each character."""

    slot: Array
    world_shape: WorldShape
    up: Vec
    skin: Scalar
    min_floor_cosine: Scalar  # the cosine of the steepest slope
    step_height: Scalar
    lifted: Scalar  # whether this is the second path
    rising: Scalar


class _CharacterPath(NamedTuple):
    """Holds the progress along one path, which each round updates."""

    offset: Vec  # m, the displacement so far
    left: Vec  # m, the remaining motion
    velocity: Vec
    wall: Vec  # the normal of the last wall that was hit
    lift: Scalar  # m
    support: Array  # the slot of the floor at the start, or -1
    on_floor: Scalar


def _horizontal(vector: Vec, up: Vec) -> Vec:
    return vector - up * dot(vector, up)


def _deflected(context: _CharacterContext, vector: Vec, normal: Vec, wall: Vec) -> Vec:
    """Projects a vector onto a wall or a ceiling, or onto its crease with the previous wall.

    A slope that is too steep to walk on acts as a vertical wall, so that it never lifts the character.
    """

    def along(normal: Vec) -> Vec:
        return vector - normal * minimum(dot(vector, normal), 0.0)

    climbs = dot(along(normal), context.up) > maximum(dot(vector, context.up), 0.0)
    result = select(climbs & (dot(normal, context.up) > 0), along(unit(_horizontal(normal, context.up))), along(normal))
    crease = unit(cross(normal, wall))
    return select(
        (dot(result, wall) < -1e-4 * norm(result)) & (dot(normal, wall) < 0.999), crease * dot(vector, crease), result
    )


def _slid(context: _CharacterContext, path: _CharacterPath, rest: Vec, normal: Vec, floor: Scalar) -> _CharacterPath:
    """Redirects the remaining motion and the velocity along the surface that was hit."""
    up, horizontal = context.up, _horizontal(rest, context.up)
    # A floor keeps the horizontal motion, so gravity causes no sliding, and a slope costs no speed.
    rise = -ratio(dot(normal, horizontal), dot(normal, up))
    on_floor = path._replace(
        left=horizontal + up * rise, velocity=path.velocity - up * minimum(dot(path.velocity, up), 0.0)
    )
    left, velocity = (_deflected(context, x, normal, path.wall) for x in (rest, path.velocity))
    return select(floor, on_floor, path._replace(left=left, velocity=velocity, wall=normal))


def _motion_at(state: State, body: Array, point: Vec) -> tuple[Vec, Vec, Vec]:
    """Returns a body's velocity, its angular velocity, and the lever from its centre of mass to a point."""
    own = {name: unstacked(x) for name, x in state.bodies.rows(body, *_MOTION).items()}
    lever = point - own["position"] - rotate(unit(own["orientation"]), own["center_of_mass"])
    return *select(body >= 0, (own["velocity"], own["angular_velocity"]), 0.0), lever


def _platform_displacement(state: State, context: _CharacterContext, path: _CharacterPath) -> Vec:
    """Returns how far the floor carries the character in the coming step."""
    velocity, spin, lever = _motion_at(state, path.support, context.world_shape.pose.position + path.offset)
    return velocity * state.dt + (rotate(turned(vec(1.0, 0.0, 0.0, 0.0), spin * state.dt), lever) - lever)


def _is_floor(
    view: QueryView, context: _CharacterContext, sweep_hit: SweepHit, query_filter: QueryFilter, downward: Scalar
) -> Scalar:
    """Returns whether a hit is walkable.

    A round foot on the edge of a stair has a steep normal, so there a ray tests the tread instead.
    """
    (collider, _, point, normal), up = sweep_hit.ray_hit, context.up
    steep = dot(normal, up) < context.min_floor_cosine
    ray = Ray(point + (up * 4 - unit(_horizontal(normal, up))) * context.skin, -up)
    limit = select(downward & (collider >= 0) & steep & (dot(normal, up) > 0.02), 6 * context.skin, -1.0)
    tread = trace_rays(view, *lax.stop_gradient((ray, limit)), query_filter)
    return (collider >= 0) & (~steep | ((tread.distance > 0) & (dot(tread.normal, up) >= context.min_floor_cosine)))


def _run_phase(
    view: QueryView, context: _CharacterContext, path: _CharacterPath, phase: Scalar
) -> tuple[_CharacterPath, Any]:
    """Performs one round of a move: a shape cast, and the response that its phase calls for."""
    state, (solid, pose), up, skin = view.state, context.world_shape, context.up, context.skin
    recovers, lifts, slides, drops, rides = (phase == k for k in range(5))
    grounded = (path.support >= 0) & ~context.rising
    steepest = norm(_horizontal(path.offset, up)) * ratio(1.0, maximum(context.min_floor_cosine, 0.2))
    depth = select(drops, path.lift + select(grounded, maximum(context.step_height, steepest), 0.0) + skin, 2 * skin)
    motion = select(slides, path.left, select(rides, _platform_displacement(state, context, path), up * -depth))
    motion = select(lifts, up * select(context.lifted & grounded, context.step_height, 0.0), motion)

    # A dynamic body may lean on the character, so only a real overlap with one moves it.
    stuck = select(recovers, vec(skin / 2, -skin), -jnp.inf)
    cast = SweepQuery(WorldShape(solid, Pose(pose.position + path.offset, pose.orientation)), unit(motion), skin, stuck)
    mask, layer = state.colliders.rows(context.slot, "collision_mask", "collision_layer").values()
    query_filter = QueryFilter(mask, layer, jnp.stack([context.slot, jnp.where(rides, path.support, -1)], 1))
    limit = select(used(context.slot) & (norm(motion) > 1e-4 * skin), norm(motion), -1.0)
    sweep_hit = sweep_shapes(view, cast, limit, query_filter)
    (collider, distance, point, normal), floor = (
        sweep_hit.ray_hit,
        _is_floor(view, context, sweep_hit, query_filter, recovers | drops),
    )
    hit, body = collider >= 0, jnp.where(collider >= 0, owner_of(state, collider), -1)
    way = select(hit, cast.direction * distance, motion)
    moved = path._replace(offset=path.offset + way)

    walkable = dot(normal, up) >= context.min_floor_cosine
    out = select(walkable, up * ratio(1.0, dot(normal, up)), normal) * select(
        sweep_hit.stuck, skin - sweep_hit.gap, 0.0
    )
    recovered = path._replace(offset=path.offset + out, support=jnp.where(floor, body, -1))
    slid = select(hit, _slid(context, moved, motion - way, normal, floor), moved._replace(left=0 * motion))
    lands = (
        floor
        & ~context.rising
        & (~context.lifted | (_above_feet(view, context, point) <= context.step_height + 2 * skin))
    )
    landed = moved._replace(velocity=path.velocity - up * minimum(dot(path.velocity, up), 0.0), on_floor=lands)
    after = select(lifts, moved._replace(lift=norm(way)), select(drops, select(lands, landed, path), moved))
    after = select(recovers, recovered, select(slides, slid, after))
    return after, (body, _pushing_point(state, cast, way, sweep_hit, body), normal, floor, path.velocity)


def _above_feet(view: QueryView, context: _CharacterContext, point: Vec) -> Scalar:
    """Returns the height of a point above the character's lowest point."""
    (solid, pose), down = context.world_shape, unrotate(context.world_shape.pose.orientation, -context.up)
    sole = support_point(
        view.kinds, solid._replace(corners=Vec([solid.size] * 3)), down, solid.size * Vec(map(jnp.sign, down))
    )
    return dot(point - pose.position, context.up) + dot(sole, down) + solid.radius


def _pushing_point(state: State, cast: SweepQuery, way: Vec, sweep_hit: SweepHit, body: Array) -> Vec:
    """Chooses where the character pushes a body.

    On a flat face GJK ends at an arbitrary point of contact, so the one opposite the body's centre of mass is taken.
    """
    (solid, pose), (_, _, point, normal) = cast.world_shape, sweep_hit.ray_hit
    center, half = pose.position + way, aabb_half_extents(solid, rotation_matrix(pose.orientation))
    nearest = center - Vec(map(clip, _motion_at(state, body, center)[2], -half, half))
    return select(sweep_hit.flat, nearest + normal * dot(point - nearest, normal), point)


def _sweep_paths(state: State, slots: Array, velocity: Vec) -> tuple[_CharacterPath, Any, _CharacterContext]:
    """Runs all rounds on both paths of each character, and returns the better path, its slide hits and its context."""
    lanes, view = (
        jnp.tile(arange(len(slots)), 2),
        QueryView(state, query_world_of(state), kinds_of(state), state.static.assets),
    )
    slot, velocity = rows_of((slots, velocity), lanes)
    world_shape, (max_slope, step_height) = rigid_shapes_of(state, slot), take(state.bodies.character, slot).T
    skin, zero = _SKIN * lax.stop_gradient(tolerance_of(world_shape.solid)), 0 * max_slope
    up = Vec(zero + x for x in select(nonzero(Vec(state.gravity)), -unit(Vec(state.gravity)), vec(0.0, 0.0, 1.0)))
    lifted, rising = arange(len(lanes)) >= len(slots), dot(velocity, up) * state.dt > 1e-2 * skin
    context = _CharacterContext(slot, world_shape, up, skin, jnp.cos(max_slope) - 1e-4, step_height, lifted, rising)
    start = _CharacterPath(0 * up, velocity * state.dt, velocity, 0 * up, zero, 0 * lanes - 1, zero > 0)
    paths, slide_hits = lax.scan(lambda path, phase: _run_phase(view, context, path, phase), start, _ROUNDS)

    progress = dot(paths.offset, unit(_horizontal(velocity, up))).reshape(2, -1)
    climbs = (
        paths.on_floor[len(slots) :]
        & (paths.lift[len(slots) :] > 0)
        & (progress[1] > progress[0] + 0.01 * skin[: len(slots)])
    )
    chosen = arange(len(slots)) + jnp.where(climbs, len(slots), 0)
    return (
        rows_of(paths, chosen),
        jax.tree.map(lambda x: x[_ROUNDS == _SLIDE][:, chosen], slide_hits),
        rows_of(context, chosen),
    )


@per_world
def _move(state: State, handle: Body, velocity: Array, push_factor: Array) -> tuple[State, Move]:
    shape, (state, slots) = handle.index.shape, resolve(state, jax.tree.map(jnp.ravel, handle))
    able = (take(state.bodies.character, slots)[:, 1] >= 0) & finite(unstacked(velocity)) & (push_factor >= 0)
    state, slots = report_fault(state, Status.INVALID_VALUE, used(slots) & ~able, slots), only(able, slots)
    path, slide_hits, context = _sweep_paths(state, slots, select(used(slots), unstacked(velocity), 0.0))

    each = jnp.tile(arange(len(slots)), (_ROUNDS == _SLIDE).sum())
    body, point, normal, floor, own = jax.tree.map(jnp.ravel, slide_hits)
    carried, factor, mass = rows_of(
        (_platform_displacement(state, context, path) * (1 / state.dt), push_factor, take(state.bodies.mass, slots)),
        each,
    )
    (theirs, spin, lever), other = _motion_at(state, body, point), take(state.bodies.mass, body)
    approach = maximum(dot(theirs + cross(spin, lever) - own - carried, normal), 0.0)
    pushed = (body >= 0) & ~floor & take(state.bodies.dynamic, body)
    impulse = stacked(normal * select(pushed, -factor * mass * other / (mass + other) * approach, 0.0))
    point = stacked(select(body >= 0, point, 0.0))

    position = take(state.bodies.position, slots) + stacked(path.offset)
    state = set_body(state, jnp.where(used(slots), slots, -1), position=position)
    at = point
    if state.soft is not None:  # a soft body takes an impulse as a whole
        at = jnp.where(is_piece(state, body)[:, None], take(state.bodies.position, body), point)
    state = apply_impulse(state, jnp.where(pushed, body, -1), impulse, point=at)
    collisions = Collisions(body >= 0, body, point, stacked(normal), floor, impulse)
    collisions = jax.tree.map(lambda x: x.reshape(-1, len(slots), *x.shape[1:]).swapaxes(0, 1), collisions)
    move = Move(stacked(path.velocity), path.on_floor, collisions)
    return state, jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), move)


def move_and_slide(state: State, body: Any, velocity: Any, *, push_factor: Any = 1.0) -> tuple[State, Move]:
    """Moves characters by `velocity` (m/s) for one `dt`, and returns `(state, move)`. Call it once before each step.

    `move` has `on_floor`, the blocking `collisions`, and the `velocity` that is left. Add gravity to that for the next
    call. Each blocking dynamic body that is not floor gets an impulse of
    `push_factor * M * m / (M + m) * approach speed`.
    """
    check_state(state)
    handle, shape, reader = select_bodies(state, body, masks=False)
    if not is_traced((handle, state.bodies.character)) and not spans_hosts(state.bodies.character):
        heights = np.asarray(state.bodies.character)[..., handle.index, 1].reshape(-1, len(handle.index))
        if (others := ~(heights >= 0).any(0) & (handle.index >= 0)).any():
            raise ValueError(
                f"{reader.describe(int(others.argmax()))} is no character. Add it with Scene.add_character."
            )
    given = reader.numbers("velocity", velocity, VECTOR), reader.numbers("push_factor", push_factor, NOT_NEGATIVE)
    return _move(state, jax.tree.map(lambda x: x.reshape(shape), handle), *given)
