"""Places the links of one world's articulations by forward kinematics, after an edit of their coordinates or bases."""

from types import SimpleNamespace

import jax.numpy as jnp
from jax import Array

from jaxsleep._base.status import Status
from jaxsleep._edits.body_rows import differs, keep_bits
from jaxsleep._edits.wake import PendingWake, slots_mask
from jaxsleep._edits.write import edit, read_rows, report_fault
from jaxsleep._joints.dense import or_identity
from jaxsleep._joints.kinematics import Skeleton, as_motions, bases_of, with_derived
from jaxsleep._runtime.access import only, or_zero, put, take
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.math import Pose, Vec, any_of, columns, dot, norm, rotate, stacked, unit
from jaxsleep._state.active import holds
from jaxsleep._state.arguments import Values
from jaxsleep._state.handles import ANY_GENERATION, Body, look_up
from jaxsleep._state.joints import AXES, DERIVED, TURN, JointKind
from jaxsleep._state.state import State, has_articulations, with_multibody

MOTION = "position", "orientation", "velocity", "angular_velocity"


def rows_at(index: Array) -> Array:
    """Converts indices in which -1 means none to rows that gathers and scatters skip."""
    return only(index >= 0, index)


def gathered(table: Array, index: Array) -> Array:
    """Gathers rows of a table, with zeros for -1."""
    return or_zero(take(table, rows_at(index)), rows_at(index))


def _skeleton(state: State) -> tuple[Skeleton, Array]:
    """Returns the skeleton of all articulations, and the slots that their root nodes start from."""
    articulations = state.multibody.articulations
    joint = SimpleNamespace(
        **{name: gathered(x, articulations.joints) for name, x in state.multibody.joints.tables().items()}
    )
    bases = jnp.where(articulations.joints >= 0, bases_of(articulations.above, joint.kind, joint.bodies), -1)
    return Skeleton(articulations, joint), bases


def _base(position: Vec, orientation: Vec, center: Vec) -> tuple[Pose, Vec]:
    orientation = unit(or_identity(orientation))
    return Pose(position, orientation), position + rotate(orientation, center)


def place_links(state: State, touched: Array, changed: Array, wake: Array) -> PendingWake:
    """Recomputes the poses and twists of links from their coordinates. The masks are over the articulations.

    One that is `touched` but not `changed` keeps its values bit for bit, and takes only the new derivatives.
    """
    (skeleton, bases), bodies, axes, articulations = (
        _skeleton(state),
        state.bodies,
        state.multibody.axes,
        state.multibody.articulations,
    )
    base = {name: gathered(getattr(bodies, name), bases) for name in (*MOTION, "center_of_mass")}
    origin, dofs = skeleton.origin(base["position"]), articulations.axes[:, : skeleton.dofs]
    poses, pivots = fused(
        _base, *map(columns, (base["position"] - origin, base["orientation"], base["center_of_mass"]))
    )
    floats, own = (skeleton.joint.kind == JointKind.FREE)[..., None], jnp.concatenate([base[n] for n in MOTION[2:]], -1)
    position = gathered(axes.position, dofs)
    velocity = skeleton.by_dof(jnp.where(floats, own, skeleton.by_node(gathered(axes.velocity, dofs))))
    placed = skeleton.placed(position, poses, gathered(bodies.center_of_mass, articulations.links))
    motions = skeleton.own_motions(skeleton.motions(placed), velocity) + as_motions(
        articulations.twists[:, :, 1], pivots
    )
    twists = jnp.where(floats, own, skeleton.twists(placed, motions))
    position, rates = skeleton.derived(position)

    touched &= articulations.alive
    twists = keep_bits(jnp, ~changed, twists, articulations.twists[:, :, 0])
    angle, spin = (columns(skeleton.by_node(x[:, : skeleton.dofs])[..., TURN:]) for x in (position, velocity))
    balls = jnp.where(skeleton.joint.kind == JointKind.BALL, articulations.joints * AXES + DERIVED, -1)
    rows = only(touched[:, None], rows_at(jnp.concatenate([articulations.axes, balls], 1)))
    new = {
        "position": jnp.concatenate([position, norm(angle)], 1),
        "velocity": jnp.concatenate([with_derived(rates, velocity), dot(unit(angle), spin)], 1),
    }
    new = {
        name: put(vars(axes)[name], rows, keep_bits(jnp, ~changed, x, take(vars(axes)[name], rows)))
        for name, x in new.items()
    }
    noted = articulations.twists.at[:, :, 0].set(
        jnp.where(touched[:, None, None], twists, articulations.twists[:, :, 0])
    )
    state = with_multibody(state, axes=new, articulations={"twists": noted})

    links = jnp.where(touched[:, None] & ~floats[..., 0], articulations.links, -1)
    values = origin + stacked(placed.pose.position), stacked(placed.pose.orientation), twists[..., :3], twists[..., 3:]
    given = {
        name: keep_bits(jnp, ~changed, x, gathered(getattr(bodies, name), links)).reshape(links.size, -1)
        for name, x in zip(MOTION, values, strict=True)
    }
    given["orientation"] = stacked(or_identity(columns(given["orientation"])))
    return edit(
        state, Body(links.ravel(), jnp.full(links.size, ANY_GENERATION)), given, jnp.repeat(wake, links.shape[1])
    )


def merged(first: PendingWake, second: PendingWake) -> PendingWake:
    """Combines the disturbances of two edits in a row."""
    masks = ([x for x in both if x is not None] for both in zip(first[1:], second[1:], strict=True))
    return PendingWake(second.state, *(any_of(x) if x else None for x in masks))


def _changes(state: State, handle: Body, given: Values) -> tuple[Array, dict[str, Array]]:
    rows = only(look_up(state, handle)[0], jnp.asarray(handle.index))
    old = read_rows(state, rows)
    return rows, {name: differs(given[name], old[name]) for name in (*MOTION, "kind") if name in given}


def breaks_articulation(state: State, handle: Body, given: Values) -> Array:
    """Marks the rows of an edit that would change a link's kind, or move a link other than a floating root."""
    (rows, changes), joints = _changes(state, handle, given), state.multibody.joints
    roots = slots_mask(state.bodies, only(joints.alive & (joints.kind == JointKind.FREE), joints.bodies[:, 1]))
    nothing = jnp.zeros(len(rows), bool)
    retyped = changes.pop("kind", nothing)
    return holds(state.multibody.links.articulation >= 0, rows) & (
        retyped | (any_of([nothing, *changes.values()]) & ~take(roots, rows))
    )


def concerns_articulations(state: State, given: Values) -> bool:
    """Returns whether an edit with these keywords can affect an articulation."""
    return has_articulations(state) and not given.keys().isdisjoint((*MOTION, "kind"))


def articulations_on(state: State, rows: Array) -> Array:
    """Returns a mask of the articulations whose base or floating root is among these slots."""
    return holds(slots_mask(state.bodies, rows), rows_at(_skeleton(state)[1])).any(1)


def edit_with_articulations(state: State, handle: Body, given: Values, wake: Array) -> PendingWake:
    """Applies `edit`, and then moves the links along with any base or floating root that it has moved."""
    if not concerns_articulations(state, given):
        return edit(state, handle, given, wake)
    wrong = breaks_articulation(state, handle, given)
    state, handle = (
        report_fault(state, Status.INVALID_VALUE, wrong, handle.index),
        Body(jnp.where(wrong, -1, handle.index), handle.generation),
    )
    (rows, changes), first = _changes(state, handle, given), edit(state, handle, given, wake)
    changes.pop("kind", None)
    if not changes:
        return first
    # The next step finds that a base has changed its speed, and lets the links lag behind.
    is_root = take(state.multibody.links.articulation, rows) >= 0
    moved = any_of(x & (is_root | (name in MOTION[:2])) for name, x in changes.items())
    touched = is_root | (not changes.keys().isdisjoint(MOTION[:2]))
    return merged(
        first, place_links(first.state, *(articulations_on(state, only(x, rows)) for x in (touched, moved, wake)))
    )
