"""Defines the public functions that read and change existing bodies."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxsleep._base.rules import VECTOR
from jaxsleep._base.status import Status
from jaxsleep._edits.body_rows import per_row
from jaxsleep._edits.joints.articulations import breaks_articulation, concerns_articulations, edit_with_articulations
from jaxsleep._edits.shape_rows import is_simple, read_body
from jaxsleep._edits.soft.proxies import PIECE_KEYWORDS, add_particle_velocity, is_piece, rigid_only
from jaxsleep._edits.wake import islands_of, wake_neighbours, with_woken
from jaxsleep._edits.write import park, read_rows, report_fault, resolve
from jaxsleep._geometry.assets import Asset
from jaxsleep._geometry.kinds import SHAPE_TYPES, is_scenery
from jaxsleep._geometry.shapes.box import BOX
from jaxsleep._geometry.shapes.polytopes import MESH
from jaxsleep._runtime.access import add, only, put, take
from jaxsleep._runtime.math import columns, cross, inverse, rotate, stacked, symmetric, unit, unrotate
from jaxsleep._sleep.detect_writes import fingerprint
from jaxsleep._state.arguments import Reader, Values, is_known, is_traced
from jaxsleep._state.batch import per_world
from jaxsleep._state.bodies import KEYWORD_COLUMNS, WRITABLE
from jaxsleep._state.devices import spans_hosts
from jaxsleep._state.flags import Kind
from jaxsleep._state.handles import Body, look_up, require_distinct, select_bodies
from jaxsleep._state.state import State, check_state, has_parts, with_bodies


class BodyView(struct.PyTreeNode):
    """Holds the result of `get_body`: the numeric keywords of `set_body`, and `size`, `island` and `alive`.

    `kind` is 0 for dynamic, 1 for static and 2 for kinematic. `inertia` is a 3 × 3 matrix in kg m², in the body frame.
    The values of a collider are those of part 0. `size` holds half extents, but (radius, half height, 0) for a capsule
    or a sphere, and the normal for a plane.
    """

    __annotations__ = dict.fromkeys((*KEYWORD_COLUMNS, "density", "size", "island", "alive"), Array)

    if TYPE_CHECKING:

        def __init__(self, **fields: Array) -> None: ...
        def __getattr__(self, name: str) -> Array: ...


@per_world
def _view(state: State, handle: Body) -> BodyView:
    exists, _ = look_up(state, jax.tree.map(jnp.ravel, handle))
    rows = read_rows(state, jnp.ravel(handle.index))
    tensor = symmetric(columns(rows["inertia"] * rows["mass"][:, None]))
    rows |= {"inertia": jnp.stack(list(map(stacked, tensor)), 1), "density": rows["mass"] / rows["volume"]}

    def shaped(x: Array) -> Array:
        return jnp.where(per_row(exists, x), x, jnp.zeros_like(x)).reshape(jnp.shape(handle.index) + x.shape[1:])

    return BodyView(**{name: shaped(rows[name]) for name in BodyView.__annotations__})


def get_body(state: State, body: Any) -> BodyView:
    """Reads bodies, given as a handle, a name, an index, or a list or array of these. Index -1 gives zeros.

    The result has an attribute for each numeric keyword of `set_body`, and `size`, `awake`, `island` and `alive`.
    """
    check_state(state)
    chosen = select_bodies(state, body, masks=False)
    return _view(state, jax.tree.map(lambda x: x.reshape(chosen.shape), chosen.handle))


def read_keywords(state: State, reader: Reader, keywords: Values) -> Values:
    """Parses body keywords into rows, and checks them against what this state was built for."""
    for name in ("name", "color"):
        if name in keywords:
            raise TypeError(f"{name} of {reader.describe(0)} can only be given when the scene is built, to add_body")

    def find(asset: Asset) -> int:
        if asset not in state.static.assets.items:
            raise ValueError(
                f"shape of {reader.describe(0)} is a {asset!r}, which the scene was built without. "
                "Such geometry is static: register it with Scene.add_shape."
            )
        return state.static.assets.items.index(asset)

    given = read_body(reader, keywords, ("wake",), find)
    if "shape_index" in given:
        if not (count := state.shapes["kind"].shape[-2]):
            raise ValueError(f"shape of {reader.describe(0)} is an integer, but Scene.add_shape registered no shapes")
        index = given["shape_index"]
        reader.require("shape", index, (index >= 0) & (index < count), f"one of the {count} integers from add_shape")
    if "parts" not in given:
        return given
    if lacking := set(np.unique(given["parts"]["kind"]).tolist()) - set(state.static.geometries):
        kind = SHAPE_TYPES[lacking.pop()].name
        raise ValueError(
            f"shape of {reader.describe(0)} is a {kind}, but the scene was built without one. "
            f"Register any {kind} with Scene.add_shape."
        )
    if not is_simple(given["parts"]) and not has_parts(state):
        raise ValueError(
            f"shape of {reader.describe(0)} is compound, but the scene was built without parts. "
            "Register it with Scene.add_shape, or build with Capacity(spare_colliders=...)."
        )
    return given


def reject_dynamic_scenery(reader: Reader, kind: Any, geometry: Any) -> None:
    """Raises if a dynamic body has a scenery shape, such as a plane or a mesh.

    `geometry` holds the kinds of shape as (body, part). Traced values are not checked.
    """
    if is_traced((kind, geometry)):
        return
    concave = ", which may be concave (for a dynamic body, use a ConvexHull, or a list of convex Colliders)"
    for shape in (shape for shape in SHAPE_TYPES if shape.scenery):
        solid = (kind != Kind.DYNAMIC) | (geometry != shape.number).all(1)
        wants = f'"static" or "kinematic", since it is a {shape.name}{concave if shape is MESH else ""}'
        reader.require("kind", np.full(solid.shape, "dynamic"), solid, wants)


def reject_scenery_edit(state: State, handle: Body, reader: Reader, given: Values) -> None:
    """Raises if an edit leaves a dynamic body with a scenery shape. Only the first world is checked."""
    tables = state.bodies.kind, *state.colliders.pick("kind", "body", "used").values()
    if not given.keys() & {"kind", "parts"} or "shape_index" in given:
        return
    if is_traced((handle, tables)) or spans_hosts(tables) or is_traced(given.get("kind")):
        return
    kinds, geometry, body, used = (x if x is None else np.asarray(x).reshape(-1, x.shape[-1])[0] for x in tables)
    worst = geometry
    if body is not None:
        worst, scenery = np.full(len(kinds), BOX.number), used & is_scenery(geometry)
        worst[body[scenery]] = geometry[scenery]
    geometry = given["parts"]["kind"] if "parts" in given else worst[handle.index][:, None]
    reject_dynamic_scenery(
        reader, np.where(handle.index < 0, Kind.STATIC, given.get("kind", kinds[handle.index])), geometry
    )


_edit, _forces_link = per_world(edit_with_articulations), per_world(breaks_articulation)


def _reject_link_edit(state: State, handle: Body, reader: Reader, given: Values) -> None:
    """Raises if an edit sets the motion or the kind of a link of an articulation."""
    if concerns_articulations(state, given) and is_known(forced := _forces_link(state, handle, given)):
        for *_, row in np.argwhere(forced):
            raise ValueError(
                f"{reader.describe(row)} is a link of a reduced-coordinate articulation, "
                "which sets its motion and its kind. "
                "Use set_joint or set_coordinates, move the articulation's base, or add its joints with reduced=False."
            )


def set_body(state: State, body: Any, *, wake: Any = True, **keywords: Any) -> State:
    """Changes bodies, and wakes what that affects unless `wake` is False. An omitted keyword keeps its value.

    `body` is a handle, a name, an index, a list or array of these, or a boolean mask over all slots.

    Keywords, in SI units and the world frame:
        shape, position, orientation (w, x, y, z), velocity, angular_velocity, force, torque, kind ("dynamic", "static"
        or "kinematic"), gravity_scale, linear_damping and angular_damping (1/s), mass or density, center_of_mass and
        inertia (both in the body frame), friction, rolling_friction and torsional_friction (both in m), restitution,
        ccd, sensor, collision_layer, collision_mask, can_sleep, awake, user_data.
    """
    check_state(state)
    handle, _, reader = select_bodies(state, body)
    require_distinct(handle.index, reader)
    given = read_keywords(state, reader, keywords)
    reject_scenery_edit(state, handle, reader, given)
    _reject_link_edit(state, handle, reader, given)
    if refused := [name for name, value in keywords.items() if name not in PIECE_KEYWORDS and value is not None]:
        state, handle = rigid_only(state, handle, reader, f"takes no {refused[0]} from set_body")
    awake = given.pop("awake", None)
    state = wake_neighbours(_edit(state, handle, given, reader.flags("wake", wake)))
    if awake is None:
        return state
    woken, parked = (Body(jnp.where(flag, handle.index, -1), handle.generation) for flag in (awake, ~awake))
    return _put_to_sleep(_wake_up(state, woken), parked)


def _moment(state: State, rows: Array, point: Array | None, vector: Array) -> Array:
    """Returns the moment about the centre of mass of `vector` acting at the world `point`, or zero without one."""
    if point is None:
        return jnp.zeros_like(vector)
    body = {
        name: columns(x) for name, x in state.bodies.rows(rows, "position", "orientation", "center_of_mass").items()
    }
    lever = columns(point) - body["position"] - rotate(unit(body["orientation"]), body["center_of_mass"])
    return stacked(cross(lever, columns(vector)))


def _dynamic_rows(state: State, handle: Body) -> tuple[State, Array]:
    state, rows = resolve(state, handle)
    return state, only(take(state.bodies.dynamic, rows), rows)


def _reject_soft_torques(state: State, rows: Array, moment: Array) -> tuple[State, Array]:
    """Reports and drops the rows that apply a moment to a soft body, which takes loads only as a whole."""
    if state.soft is None:
        return state, rows
    wrong = is_piece(state, rows) & (moment != 0).any(1)
    return report_fault(state, Status.INVALID_VALUE, wrong, rows), only(~wrong, rows)


def _keep_awake(state: State, rows: Array) -> State:
    """Wakes these bodies' islands, and keeps them from sleeping in the next step."""
    return with_woken(
        with_bodies(state, quiet_time=put(state.bodies.quiet_time, rows, -1)), islands_of(state.bodies, rows)
    )


@per_world
def _apply_force(state: State, handle: Body, force: Array, torque: Array, point: Array | None) -> State:
    state, rows = _dynamic_rows(state, handle)
    push = jnp.concatenate([force, torque + _moment(state, rows, point, force)], 1)
    state, rows = _reject_soft_torques(state, rows, push[:, 3:])
    return _keep_awake(with_bodies(state, push=add(state.bodies.push, rows, push)), only((push != 0).any(1), rows))


def apply_force(state: State, body: Any, force: Any, *, torque: Any = None, point: Any = None) -> State:
    """Pushes dynamic bodies during the next step only, in N and N m. Calls add up, and any force but zero wakes.

    The force acts at the world `point`, or without one at the centre of mass.
    """
    check_state(state)
    handle, _, reader = select_bodies(state, body)
    force, torque = (
        reader.numbers("force", force, VECTOR),
        reader.numbers("torque", (0, 0, 0) if torque is None else torque, VECTOR),
    )
    return _apply_force(state, handle, force, torque, None if point is None else reader.numbers("point", point, VECTOR))


@per_world
def _apply_impulse(state: State, handle: Body, impulse: Array, point: Array | None) -> State:
    state, rows = _dynamic_rows(state, handle)
    state, rows = _reject_soft_torques(state, rows, _moment(state, rows, point, impulse))
    bodies, old = state.bodies, state.bodies.rows(rows, *WRITABLE, "inertia", "seen")
    orientation, per_mass = unit(columns(old["orientation"])), impulse / old["mass"][:, None]
    moment = unrotate(orientation, columns(_moment(state, rows, point, per_mass)))
    spin = stacked(rotate(orientation, inverse(symmetric(columns(old["inertia"]))) @ moment))
    bodies = bodies.replace(
        velocity=add(bodies.velocity, rows, per_mass), angular_velocity=add(bodies.angular_velocity, rows, spin)
    )
    if state.soft is not None:
        state = add_particle_velocity(state, add(jnp.zeros_like(bodies.velocity), rows, per_mass))
    # Renew only the fingerprints that were current, so that the next step still detects an earlier `replace`.
    noticed = only((fingerprint(old) == old["seen"]).all(1), rows)
    state = state.replace(
        bodies=bodies.replace(seen=put(bodies.seen, noticed, fingerprint(bodies.rows(rows, *WRITABLE))))
    )
    return _keep_awake(state, only((impulse != 0).any(1), rows))


def apply_impulse(state: State, body: Any, impulse: Any, *, point: Any = None) -> State:
    """Changes the velocity of dynamic bodies now, by an impulse in N s at the world `point` or the centre of mass."""
    check_state(state)
    handle, _, reader = select_bodies(state, body)
    point = None if point is None else reader.numbers("point", point, VECTOR)
    return _apply_impulse(state, handle, reader.numbers("impulse", impulse, VECTOR), point)


@per_world
def _wake_up(state: State, handle: Body) -> State:
    state, rows = resolve(state, handle)
    woken = islands_of(state.bodies, rows)
    quiet_time = jnp.where(woken, jnp.minimum(state.bodies.quiet_time, 0), state.bodies.quiet_time)
    return with_woken(with_bodies(state, quiet_time=quiet_time), woken)


def wake_up(state: State, body: Any) -> State:
    """Wakes the whole islands of these bodies, and restarts their sleep timers."""
    check_state(state)
    return _wake_up(state, select_bodies(state, body).handle)


@per_world
def _put_to_sleep(state: State, handle: Body) -> State:
    return park(*resolve(state, handle))


def put_to_sleep(state: State, body: Any) -> State:
    """Stops the whole islands of these bodies where they are. An island with a `can_sleep=False` body is left alone."""
    check_state(state)
    return _put_to_sleep(state, select_bodies(state, body).handle)
